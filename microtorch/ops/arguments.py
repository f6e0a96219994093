"""Reading the arguments that many ops share."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

from microtorch._kernels.making.reading import integers_of as integers_of
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor, describe, type_name

Number = int | float | complex
Operand = Tensor | Number
Dims = int | Sequence[int] | None
Shape = tuple[int, ...]


@cache
def largest_in(dtype: dtypes.dtype) -> float:
    """The largest finite number of a floating-point dtype."""
    return dtypes.finfo(dtype).max


def axis_of(op: str, dim: int, rank: int) -> int:
    """A dimension counted from the front. A tensor without dimensions takes 0 and -1, as if it had one."""
    if type(dim) is int and -rank <= dim < rank:
        return dim % rank
    dim, count = operator.index(dim), rank or 1
    if not -count <= dim < count:
        raise IndexError(f"{op}: dimension out of range (expected {-count} to {count - 1}, got {dim})")
    return dim % count


def axes_of(op: str, dims: Dims, rank: int) -> Shape:
    """The ascending axes to reduce. None and an empty sequence both mean all."""
    if dims is None:
        return tuple(range(rank))
    if type(dims) is int and rank:
        return (axis_of(op, dims, rank),)
    axes = [axis_of(op, dim, rank) for dim in (dims if isinstance(dims, Sequence) else (dims,))]
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"{op}: a dimension appears more than once in {dims}")
    return tuple(sorted(axes) if axes and rank else range(rank))


def is_empty(dims: Dims) -> bool:
    """Whether this is a sequence of nothing. Comparing with `()` would fail for a NumPy integer."""
    return isinstance(dims, tuple | list) and not dims


def check_tensors(op: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a Tensor, not {type_name(value)}")


def check_floating(op: str, input: Tensor) -> None:
    if not isinstance(input, Tensor):
        check_tensors(op, input=input)
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"{op}: expected a floating-point tensor, got {describe(input)}")


def check_real(op: str, *operands: Operand) -> None:
    if any(x.dtype.is_complex if isinstance(x, Tensor) else isinstance(x, complex) for x in operands):
        raise NotImplementedError(f"{op}: not implemented for complex numbers")


def check_one_dtype(op: str, input: Tensor, other: Tensor) -> None:
    if not isinstance(other, Tensor):
        raise TypeError(f"{op}: expected a Tensor, got {type_name(other)}")
    if other.dtype is not input.dtype:
        raise RuntimeError(f"{op}: expected one dtype, got {describe(input)} and {describe(other)}")


def broadcasts_to(x: Tensor, shape: Shape) -> bool:
    return x.ndim <= len(shape) and all(n in (1, m) for n, m in zip(x._shape[::-1], shape[::-1]))


def check_index(op: str, index: Tensor) -> None:
    check_tensors(op, index=index)
    if index.dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError(f"{op}: expected an int64 or int32 index, got {describe(index)}")


def widened(x: Any) -> Any:
    """A 16-bit float tensor as float32, for an op of several steps that should round once."""
    return x.float() if isinstance(x, Tensor) and x.dtype.itemsize == 2 and x.dtype.is_floating_point else x


def narrowed(result: Tensor, like: Tensor) -> Tensor:
    """Undo `widened(like)` on a result computed from it."""
    return result if result.dtype is like.dtype else result.to(like.dtype)
