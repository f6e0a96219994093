"""Only other kernels call this module: see batches.pxd."""
