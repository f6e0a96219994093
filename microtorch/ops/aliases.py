"""PyTorch's second names for ops."""

from microtorch.ops.arithmetic import abs, div, mul, neg, sub, trunc
from microtorch.ops.comparison import ge, gt, le, lt, ne
from microtorch.ops.elementary import acos, asin, atan, atan2
from microtorch.ops.extrema import clamp
from microtorch.ops.joining import cat
from microtorch.ops.views import movedim, transpose

__all__ = [
    "absolute", "arccos", "arcsin", "arctan", "arctan2", "clip", "concat", "concatenate", "divide", "fix", "greater",
    "greater_equal", "less", "less_equal", "moveaxis", "multiply", "negative", "not_equal", "subtract", "swapdims",
]  # fmt: skip

absolute, negative, subtract, multiply, divide, fix, clip = abs, neg, sub, mul, div, trunc, clamp
greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
arccos, arcsin, arctan, arctan2 = acos, asin, atan, atan2
concat, concatenate, moveaxis, swapdims = cat, cat, movedim, transpose
