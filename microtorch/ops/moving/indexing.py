"""`tensor[index]`, to read and to assign.

Integers, slices, None and Ellipsis are applied first, and give a view. Index tensors then gather from that view.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.ops.arguments import Operand, Shape, check_tensors, widened
from microtorch.ops.binding import method, op
from microtorch.ops.making.creation import tensor
from microtorch.ops.moving.mutation import is_recorded, write

__all__ = ["index_put"]

ALL = slice(None)
PLAIN = (int, type(None))
BASIC = {*PLAIN, slice, type(...)}


def _unsliced(backend: Backend, x: Array, index: tuple[Any, ...], shape: Shape) -> Array:
    whole = backend.xp.zeros(shape, x.dtype)
    backend.assign(whole[index], x)
    return whole


def _scattered(backend: Backend, values: Array, shape: Shape, *indices: Any) -> Array:
    whole = backend.xp.zeros(shape, values.dtype)
    _accumulated(backend, whole, values, *indices)
    return whole


def _slices_spread(backend: Backend, values: Array, axis: int, index: Array, wraps: bool, shape: Shape) -> Array:
    whole = backend.xp.zeros(shape, values.dtype)
    backend.add_slices(whole, axis, index, values, wraps)
    return whole


def _assigned(backend: Backend, x: Array, values: Array, *indices: Any) -> None:
    x[backend.checked(x, indices)] = values


def _accumulated(backend: Backend, x: Array, values: Array, *indices: Any) -> None:
    backend.scatter_add(x, backend.checked(x, indices), values)


def _replaced(backend: Backend, x: Array, values: Array, *indices: Any) -> Array:
    whole = backend.copy(x)
    _assigned(backend, whole, values, *indices)
    return whole


# A basic index ends in an Ellipsis, without which NumPy would give a scalar for a view of one element.
slice_view: Primitive = Primitive(
    "Slice",
    lambda backend, x, index: x[index],
    view=True,
    x=lambda grad, index, x_shape: _unslice(grad, index, x_shape),
)
_unslice: Primitive = Primitive("Unslice", _unsliced, x=lambda grad, index: slice_view(grad, index))
take_slices: Primitive = Primitive(
    "IndexSelect",
    "take(x, axis, index, wraps)",
    x=lambda grad, axis, index, wraps, x_shape: spread_slices(grad, axis, index, wraps, x_shape),
)
spread_slices: Primitive = Primitive(
    "SpreadSlices",
    _slices_spread,
    name="IndexAdd",
    values=lambda grad, axis, index, wraps: take_slices(grad, axis, index, wraps),
)
_gather: Primitive = Primitive(
    "Index",
    lambda backend, x, *indices: x[backend.checked(x, indices)],
    inspects=True,
    x=lambda grad, indices, x_shape: _scatter(grad, x_shape, *indices),
)
_scatter: Primitive = Primitive(
    "SpreadElements", _scattered, name="IndexAdd", values=lambda grad, indices: _gather(grad, *indices)
)
_put: Primitive = Primitive(
    "IndexPut",
    _replaced,
    x=lambda grad, indices: _put(grad, 0, *indices),
    values=lambda grad, indices: _gather(grad, *indices),
)
_put_in_place = Primitive("IndexPut_", _assigned, writes="x", labelled=True, inspects=True)
_add_in_place = Primitive("IndexAccumulate_", _accumulated, writes="x", labelled=True, inspects=True)


def _read_item(source: Tensor, item: Any) -> Any:
    """One part of an index as None, Ellipsis, a slice, an int, or an integer or boolean tensor."""
    if item is None or item is ... or type(item) is int:
        return item
    if type(item) is slice:
        if item.step is None and type(item.start) in PLAIN and type(item.stop) in PLAIN:
            return item
        if item.step is not None and item.step <= 0:
            raise ValueError(f"index: a slice's step must be greater than zero, got {item.step}; use flip()")
        return slice(*(None if n is None else operator.index(n) for n in (item.start, item.stop, item.step)))
    if isinstance(item, list | tuple | range | np.ndarray | np.bool_ | bool):
        item = tensor(item)
        item = item if item.numel() or item.dtype is dtypes.bool_ else item.long()
    if not isinstance(item, Tensor):
        if not hasattr(item, "__index__"):
            raise IndexError(f"index: expected integers, slices, None, Ellipsis or tensors, got {type_name(item)}")
        return operator.index(item)
    if item.dtype not in (dtypes.int64, dtypes.int32, dtypes.uint8, dtypes.bool_):
        raise IndexError(f"index: a tensor used as an index must be int64, int32 or bool, got {describe(item)}")
    if item.dtype is dtypes.uint8:
        item = item.bool()
    if not item.ndim and item.dtype is not dtypes.bool_:
        return int(item)
    return item.to(source.device) if item._backend is not source._backend and item._backend.kind == "cpu" else item


def _split(source: Tensor, index: Any) -> tuple[Tensor, list[Any]]:
    """Apply the basic parts of an index. Return that view, and what is left to gather from it."""
    items = [_read_item(source, item) for item in (index if isinstance(index, tuple) else (index,))]
    if BASIC.issuperset(map(type, items)):
        return slice_view(source, tuple(items) if ... in items else (*items, ...)), []
    basic: list[Any] = []
    gathering = []
    for item in items:
        if isinstance(item, Tensor):
            basic += [ALL] * (item.ndim if item.dtype is dtypes.bool_ else 1)
        else:
            basic.append(item)
        if type(item) is not int:
            gathering.append(item if isinstance(item, Tensor) or item is ... else ALL)
    # An Ellipsis that spans nothing would still part NumPy's indices.
    if ... in basic and len(basic) - basic.count(None) > source.ndim:
        gathering = [item for item in gathering if item is not ...]
    if all(item is ... or item == ALL for item in basic):
        return source, gathering
    return slice_view(source, tuple(basic) if ... in basic else (*basic, ...)), gathering


@method
def __getitem__(self: Tensor, index: Any) -> Tensor:
    if type(index) is int:
        return slice_view(self, (index, ...))
    if type(index) is Tensor and index.dtype is dtypes.int64 and index._shape and self._shape:
        return take_slices(self, 0, _read_item(self, index), True)
    view, gathering = _split(self, index)
    if not gathering:
        return view
    places = [i for i, item in enumerate(gathering) if isinstance(item, Tensor)]
    only, ellipses = gathering[places[0]], sum(item is ... for item in gathering)
    if len(places) > 1 or only.dtype is dtypes.bool_ or ellipses > 1 or len(gathering) - ellipses > view.ndim:
        return _gather(view, *gathering)
    after_ellipsis = any(item is ... for item in gathering[: places[0]])
    return take_slices(view, places[0] + (view.ndim - len(gathering)) * after_ellipsis, only, True)


@method
def __setitem__(self: Tensor, index: Any, value: Operand) -> None:
    view, gathering = _split(self, index)
    values = value if isinstance(value, Tensor) else tensor(value, dtype=self.dtype, device=self.device)
    while values.ndim and values._shape[0] == 1:
        values = values[0]
    if not gathering:
        write("setitem", view, values)
        return
    values = values.to(self.device, self.dtype)
    if is_recorded(view, values):
        write("setitem", view, _put(view, values, *gathering), history_is_whole=True)
    else:
        _put_in_place("setitem", view, values, *gathering)


@op()
def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """Return a copy with `values` assigned at `indices` or, with `accumulate`, added each time that one is named."""
    return index_put_(input.clone(), indices, values, accumulate)


@method
def index_put_(self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put`, in place."""
    if not isinstance(indices, list | tuple):
        raise TypeError(f"index_put: indices must be a tuple of tensors, not {type_name(indices)}")
    if not accumulate:
        self[tuple(indices)] = values
        return self
    check_tensors("index_put", values=values)
    places, values = [_read_item(self, item) for item in indices], values.to(self)
    if is_recorded(self, values):
        return self.add_(_scatter(widened(values), self._shape, *places))
    _add_in_place("index_put", self, values, *places)
    return self
