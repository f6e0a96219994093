"""The passes that normalise channels. Only backends call them, so they have no gradients."""

from microtorch.formulas.formula import define

# Folding the centre into the shift would save a step, but a large one would then swamp the result.
standardized = define(
    "standardized",
    lambda *, x, centre, factor, shift: (x - centre) * factor + shift,
    simd="vfma({0} - {1}, {2}, {3})",
    cost=2,
)
standardized_slope = define(
    "standardized_slope",
    lambda *, x, incoming, centre, factor, slope, shift: incoming * factor + ((x - centre) * slope + shift),
    simd="vfma({1}, {3}, vfma({0} - {2}, {4}, {5}))",
    cost=2,
)
