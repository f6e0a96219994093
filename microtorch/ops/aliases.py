"""PyTorch's second names for ops."""

from microtorch.ops.elementwise.arithmetic import abs, div, mul, neg, sub, trunc
from microtorch.ops.elementwise.bounds import clamp
from microtorch.ops.elementwise.comparison import ge, gt, le, lt, ne
from microtorch.ops.elementwise.elementary import acos, acosh, asin, asinh, atan, atan2, atanh
from microtorch.ops.moving.joining import cat, chunk, split, vstack
from microtorch.ops.moving.views import movedim, transpose
from microtorch.ops.products import outer

__all__ = [
    "absolute", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "clip", "concat",
    "concatenate", "divide", "fix", "ger", "greater", "greater_equal", "less", "less_equal", "moveaxis", "multiply",
    "negative", "not_equal", "row_stack", "subtract", "swapdims", "unsafe_chunk", "unsafe_split",
]  # fmt: skip

absolute, negative, subtract, multiply, divide, fix, clip = abs, neg, sub, mul, div, trunc, clamp
greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
arccos, arcsin, arctan, arctan2 = acos, asin, atan, atan2
concat, concatenate, moveaxis, swapdims = cat, cat, movedim, transpose
arccosh, arcsinh, arctanh = acosh, asinh, atanh
ger, row_stack, unsafe_chunk, unsafe_split = outer, vstack, chunk, split
