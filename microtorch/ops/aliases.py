"""PyTorch's second names for ops."""

from microtorch.ops.elementwise.arithmetic import abs, div, mul, neg, sub, trunc
from microtorch.ops.elementwise.bounds import clamp
from microtorch.ops.elementwise.comparison import ge, gt, le, lt, ne
from microtorch.ops.elementwise.elementary import acos, asin, atan, atan2
from microtorch.ops.moving.joining import cat
from microtorch.ops.moving.views import movedim, transpose

__all__ = [
    "absolute", "arccos", "arcsin", "arctan", "arctan2", "clip", "concat", "concatenate", "divide", "fix", "greater",
    "greater_equal", "less", "less_equal", "moveaxis", "multiply", "negative", "not_equal", "subtract", "swapdims",
]  # fmt: skip

absolute, negative, subtract, multiply, divide, fix, clip = abs, neg, sub, mul, div, trunc, clamp
greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
arccos, arcsin, arctan, arctan2 = acos, asin, atan, atan2
concat, concatenate, moveaxis, swapdims = cat, cat, movedim, transpose
