"""Only other kernels call this module: see lines.pxd."""
