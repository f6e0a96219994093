"""Only other kernels call this module: see thin.pxd."""
