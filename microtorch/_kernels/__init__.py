"""Compiled CPU kernels: arrays in, arrays out. Nothing here knows of Tensor."""
