"""Joining tensors, and cutting them into views. Each is the other's gradient, in one node."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from microtorch.backends.common.arrays import along
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.ops.arguments import Shape, axis_of, integers_of
from microtorch.ops.binding import bind, op
from microtorch.ops.moving.indexing import slice_view

__all__ = [
    "cat", "chunk", "column_stack", "hstack", "narrow", "select", "split", "stack", "tensor_split", "unbind", "vstack",
]  # fmt: skip

Grads = tuple[Tensor | None, ...]

_split = Primitive("Split", "split(x, axis, sizes)", outputs=None, view=True)
_unbind = Primitive("Unbind", "unbind(x, axis)", outputs=None, view=True)
_cat = Primitive(
    "Cat",
    lambda backend, axis, *parts: backend.concatenate(parts, axis),
    parts=lambda grad, axis, parts_shape: _split(grad, axis, tuple([shape[axis] for shape in parts_shape])),
)
_stack = Primitive("Stack", "stack(axis, *parts)", parts=lambda grad, axis: _unbind(grad, axis))


def _zero_like(grads: Grads) -> Tensor:
    """What stands, once expanded, for the gradient of a piece that was not used."""
    return next(grad for grad in grads if grad is not None).new_zeros(())


@_split.gradient("x")
def _(grad: Grads, axis: int, sizes: Shape, x_shape: Shape) -> Tensor:
    if any(part is None for part in grad):
        zero, before, after = _zero_like(grad), x_shape[:axis], x_shape[axis + 1 :]
        grad = tuple(zero.expand(*before, n, *after) if part is None else part for part, n in zip(grad, sizes))
    return _cat(axis, *grad)


@_unbind.gradient("x")
def _(grad: Grads, axis: int, x_shape: Shape) -> Tensor:
    if any(part is None for part in grad):
        zeros = _zero_like(grad).expand(x_shape[:axis] + x_shape[axis + 1 :])
        grad = tuple(zeros if part is None else part for part in grad)
    return _stack(axis, *grad)


def _of_one_dtype(op: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{op}: expected a list or tuple of tensors, got {type_name(tensors)}")
    if not tensors:
        raise (ValueError if op == "cat" else RuntimeError)(f"{op}: expected at least one tensor")
    dtype = getattr(tensors[0], "dtype", None)
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.dtype is not dtype:
            return _promoted(op, tensors)
    return tensors


def _promoted(op: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    for i, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: expected a Tensor at position {i}, got {type_name(tensor)}")
    dtype = functools.reduce(dtypes.promote_types, [tensor.dtype for tensor in tensors])
    return [tensor.to(dtype) for tensor in tensors]


@op(is_method=False, remembered=True)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a dimension that they have. An empty vector joins anything."""
    tensors = _of_one_dtype("cat", tensors)
    first = next((tensor for tensor in tensors if tensor._shape != (0,)), None)
    if first is None:
        return _cat(0, *tensors)
    if not first._shape:
        raise RuntimeError("cat: a tensor without dimensions cannot be concatenated; use stack()")
    axis = axis_of("cat", dim, first.ndim)
    before, after = first._shape[:axis], first._shape[axis + 1 :]
    parts, suitable = list(tensors), first._shape
    for i, part in enumerate(parts):
        if (shape := part._shape) is suitable:  # tensors of one shape mostly share its tuple
            continue
        if shape == (0,):
            parts[i] = part.view(*before, 0, *after)
        elif len(shape) <= axis or shape[:axis] != before or shape[axis + 1 :] != after:
            raise RuntimeError(
                f"cat: sizes must match except in dimension {dim}, got {describe(first)} and {describe(part)} at {i}"
            )
    return _cat(axis, *parts)


@op(is_method=False, remembered=True)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    tensors = _of_one_dtype("stack", tensors)
    shape = tensors[0]._shape
    for i, part in enumerate(tensors):
        if part._shape is not shape and part._shape != shape:
            raise RuntimeError(f"stack: expected one shape, got {describe(tensors[0])} and {describe(part)} at {i}")
    return _stack(axis_of("stack", dim, len(shape) + 1), *tensors)


@op(is_method=False, remembered=True)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join vectors end to end, or anything larger along its second dimension."""
    parts = [x if x.ndim else x.view(1) for x in _of_one_dtype("hstack", tensors)]
    return cat(parts, min(parts[0].ndim - 1, 1))


@op(is_method=False, remembered=True)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first dimension, with each vector as one row."""
    return cat([x if x.ndim > 1 else x.view(1, x.numel()) for x in _of_one_dtype("vstack", tensors)])


@op(is_method=False, remembered=True)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second dimension, with each vector as one column."""
    return cat([x if x.ndim > 1 else x.view(x.numel(), 1) for x in _of_one_dtype("column_stack", tensors)], 1)


def _extent(op: str, input: Tensor, dim: int) -> tuple[int, int]:
    """The axis to cut, and its size."""
    if not input._shape:
        raise (IndexError if op in ("select", "unbind") else RuntimeError)(f"{op}: the tensor has no dimensions")
    axis = axis_of(op, dim, input.ndim)
    return axis, input._shape[axis]


@remembered
def _split_method(self: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut into views of one size, of which the last may be smaller, or of the sizes listed."""
    axis, extent = _extent("split", self, dim)
    if isinstance(split_size, list | tuple):
        sizes = integers_of("split", (split_size,))
    else:
        size = operator.index(split_size)
        if size < 0 or (extent and not size):
            raise RuntimeError(f"split: cannot cut {describe(self)} into pieces of size {size}")
        sizes = (size,) * (extent // size) + (extent % size,) * (extent % size > 0) if extent else (0,)
    if sum(sizes) != extent or min(sizes, default=0) < 0:
        raise RuntimeError(f"split: sizes {sizes} do not add up to dimension {dim} of {describe(self)}")
    return _split(self, axis, sizes)


bind("split", _split_method)


@op(is_method=False, remembered=True)
def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut into views of one size, of which the last may be smaller, or of the sizes listed."""
    return _split_method(tensor, split_size_or_sections, dim)


@op(remembered=True)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut into at most `chunks` views of one size, of which the last may be smaller."""
    axis, extent = _extent("chunk", input, dim)
    if chunks <= 0:
        raise RuntimeError(f"chunk: chunks must be greater than 0, got {chunks}")
    if extent % chunks == 0:
        return _split(input, axis, (extent // chunks,) * chunks)
    return _split_method(input, -(-extent // chunks), axis)


@op(remembered=True)
def tensor_split(
    input: Tensor, indices_or_sections: Any = None, dim: int = 0, *, indices: Any = None, sections: Any = None
) -> tuple[Tensor, ...]:
    """Cut into this many views, whose sizes differ by at most one, or at the indices listed."""
    axis, extent = _extent("tensor_split", input, dim)
    if len(choices := [x for x in (indices_or_sections, indices, sections) if x is not None]) != 1:
        raise TypeError("tensor_split: expected either indices or a number of sections")
    given = choices[0].tolist() if isinstance(choices[0], Tensor) else choices[0]
    if isinstance(given, Sequence):
        return tuple(input[along(axis, slice(*ends))] for ends in itertools.pairwise((0, *given, extent)))
    if given <= 0:
        raise RuntimeError(f"tensor_split: the number of sections must be greater than 0, got {given}")
    return _split(input, axis, tuple(extent // given + (i < extent % given) for i in range(given)))


@op(remembered=True)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Return every slice along `dim`, as a view without that dimension."""
    return _unbind(input, _extent("unbind", input, dim)[0])


@op(remembered=True)
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """Return one slice along `dim`, as a view without that dimension."""
    return slice_view(input, (*along(_extent("select", input, dim)[0], operator.index(index)), ...))


@op(remembered=True)
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Return a view of `length` slices along `dim`, from `start`."""
    axis, extent = _extent("narrow", input, dim)
    start, length = operator.index(start), operator.index(length)
    if not -extent <= start <= extent:
        raise IndexError(f"narrow: start {start} is out of range for dimension {dim} of {describe(input)}")
    first = start + extent if start < 0 else start
    if not 0 <= length <= extent - first:
        raise RuntimeError(f"narrow: length {length} from {start} does not fit dimension {dim} of {describe(input)}")
    return slice_view(input, (*along(axis, slice(first, first + length)), ...))
