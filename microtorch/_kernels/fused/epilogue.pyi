"""Only other kernels call this module: see epilogue.pxd."""
