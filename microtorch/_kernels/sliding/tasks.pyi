"""Only other kernels call this module: see tasks.pxd."""
