"""New arrays on the CPU's kernels."""

from microtorch._kernels.making.filling import eye, full, ramp

__all__ = ["eye", "full", "ramp"]
