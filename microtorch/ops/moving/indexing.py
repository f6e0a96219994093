"""`tensor[index]`, to read and to assign.

Integers, slices, None and Ellipsis are applied first, and give a view. Index tensors then gather from that view.
"""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from microtorch._kernels.moving.views import basic_index
from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.ops.arguments import Operand, Shape, check_tensors
from microtorch.ops.binding import method, op
from microtorch.ops.making.creation import tensor
from microtorch.ops.moving.mutation import PLAIN_NUMBERS, Alteration, filling, write

__all__ = ["index_put"]

ALL = slice(None)
PLAIN = (int, type(None))
NO_NUMBERS = {type(None), slice, type(...)}
BASIC = {int, *NO_NUMBERS}
LONGEST_TUPLE = 31  # items in a list that PyTorch may read as a tuple
reads_lists_as_pytorch = False  # the launcher sets it
WORTH_ONE_PASS = 1 << 14  # elements: on fewer, writing some twice takes less time than working out the margins


def _unsliced(backend: Backend, x: Array, index: tuple[Any, ...], shape: Shape) -> Array:
    """Zeros, but for `x` where the basic index names."""
    if x.size >= WORTH_ONE_PASS:
        items = [item for item in index if item is not None]
        items[items.index(...) : items.index(...) + 1] = [ALL] * (len(shape) + 1 - len(items))
        spans = [range(n)[at] if type(at) is slice else range(at % n, at % n + 1) for at, n in zip(items, shape)]
        if all(span.step == 1 for span in spans):
            return backend.pad(x.reshape([len(span) for span in spans]), shape, tuple(span.start for span in spans))
    whole = backend.full(x.dtype, shape, 0)
    backend.assign(whole[index], x)
    return whole


def _slices_spread(backend: Backend, values: Array, axis: int, index: Array, wraps: bool, shape: Shape) -> Array:
    whole = backend.full(values.dtype, shape, 0)
    backend.scatter(whole, axis, index, values, wraps, True, True, True)
    return whole


def _accumulate(backend: Backend, x: Array, values: Array, *indices: Any, is_new: bool = False) -> None:
    backend.put(x, values, indices, True)


def _assign(backend: Backend, x: Array, values: Array, *indices: Any, is_new: bool = False) -> None:
    backend.put(x, values, indices, False)


def _picks_spread(backend: Backend, values: Array, shape: Shape, *indices: Any) -> Array:
    whole = backend.full(values.dtype, shape, 0)
    _accumulate(backend, whole, values, *indices)
    return whole


# A basic index ends in an Ellipsis, without which NumPy would give a scalar for a view of one element.
slice_view: Primitive = Primitive(
    "Slice",
    lambda backend, x, index: x[index],
    view=True,
    x=lambda grad, index, x_shape: unslice(grad, index, x_shape),
)
unslice: Primitive = Primitive("Unslice", _unsliced, x=lambda grad, index: slice_view(grad, index))
take_slices: Primitive = Primitive(
    "IndexSelect",
    "take(x, axis, index, wraps)",
    inspects=True,
    x=lambda grad, axis, index, wraps, x_shape: spread_slices(grad, axis, index, wraps, x_shape),
)
spread_slices: Primitive = Primitive(
    "SpreadSlices",
    _slices_spread,
    name="IndexAdd",
    inspects=True,
    values=lambda grad, axis, index, wraps: take_slices(grad, axis, index, wraps),
)
pick: Primitive = Primitive(
    "Index",
    "pick(x, *indices)",
    inspects=True,
    x=lambda grad, indices, x_shape: _spread_picks(grad, x_shape, *indices),
)
_spread_picks: Primitive = Primitive(
    "SpreadPicks", _picks_spread, name="IndexAdd", inspects=True, values=lambda grad, indices: pick(grad, *indices)
)
PUT: Alteration = Alteration(
    "IndexPut",
    _assign,
    x=lambda grad, arguments: PUT.on_a_copy(grad, filling("index_put", grad, 0), *arguments),
    values=lambda grad, arguments: pick(grad, *arguments),
)
ACCUMULATE = Alteration(
    "IndexAccumulate", _accumulate, "Add", x=lambda grad: grad, values=lambda grad, arguments: pick(grad, *arguments)
)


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
        if type(item) is list and NO_NUMBERS.intersection(map(type, item)):
            raise IndexError("index: a list stands for one tensor; for several dimensions, write x[tuple(parts)]")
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
    if not item.ndim and item.dtype is not dtypes.bool_ and item._batch is None:
        return int(item)
    return item.to(source.device) if item._backend is not source._backend and item._backend.kind == "cpu" else item


def _read_list(index: list[Any]) -> Any:
    """A list that is the whole index. To PyTorch, a short one that holds more than numbers is a tuple."""
    kinds = set(map(type, index)) - {int} if len(index) <= LONGEST_TUPLE else ()
    if any(issubclass(kind, (Tensor, np.ndarray, Sequence, *NO_NUMBERS)) for kind in kinds):
        if reads_lists_as_pytorch:
            return tuple(index)
        if NO_NUMBERS.isdisjoint(kinds):  # or it is refused
            advice = "write x[tuple(parts)] for that, or x[tensor(parts)]"
            warnings.warn(f"index: this list is one tensor here, but a tuple in PyTorch; {advice}", stacklevel=3)
    return index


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
    basic = basic_index(index)
    if basic is None:
        return _gathered(self, _read_list(index) if type(index) is list else index)
    return slice_view(self, basic)


@remembered
def _gathered(source: Tensor, index: Any) -> Tensor:
    if type(index) is Tensor and index.dtype is dtypes.int64 and index._shape and source._shape:
        return take_slices(source, 0, _read_item(source, index), True)
    view, gathering = _split(source, index)
    if not gathering:
        return view
    places = [i for i, item in enumerate(gathering) if isinstance(item, Tensor)]
    only, ellipses = gathering[places[0]], sum(item is ... for item in gathering)
    if len(places) > 1 or only.dtype is dtypes.bool_ or ellipses > 1 or len(gathering) - ellipses > view.ndim:
        return pick(view, *gathering)
    after_ellipsis = any(item is ... for item in gathering[: places[0]])
    return take_slices(view, places[0] + (view.ndim - len(gathering)) * after_ellipsis, only, True)


def _values_for(destination: Tensor, value: Any) -> Tensor:
    """What is assigned, as a tensor without leading dimensions of size 1."""
    if type(value) in PLAIN_NUMBERS:
        return filling("setitem", destination, value)
    values = value if isinstance(value, Tensor) else tensor(value, dtype=destination.dtype, device=destination.device)
    while values._shape and values._shape[0] == 1:
        values = values[0]
    return values


@method
def __setitem__(self: Tensor, index: Any, value: Operand) -> None:
    basic = basic_index(index)
    if basic is None:
        _set(self, _read_list(index) if type(index) is list else index, value)
    else:
        write("setitem", slice_view(self, basic), _values_for(self, value))


@remembered
def _set(destination: Tensor, index: Any, value: Operand) -> None:
    view, gathering = _split(destination, index)
    values = _values_for(destination, value)
    if gathering:
        PUT.in_place("setitem", view, values.type_as(view), *gathering)
    else:
        write("setitem", view, values)


def _check_places(indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> None:
    if not isinstance(indices, list | tuple):
        raise TypeError(f"index_put: indices must be a tuple of tensors, not {type_name(indices)}")
    if accumulate:
        check_tensors("index_put", values=values)


@op(remembered=True)
def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """Return a copy with `values` assigned at `indices` or, with `accumulate`, added each time that one is named."""
    _check_places(indices, values, accumulate)
    places = [_read_item(input, item) for item in indices]
    if accumulate:
        return ACCUMULATE.on_a_copy(input, values.type_as(input), *places)
    if places and all(isinstance(item, Tensor) for item in places):
        return PUT.on_a_copy(input, _values_for(input, values).type_as(input), *places)
    result = input.clone()
    result[tuple(places)] = values
    return result


@method
@remembered
def index_put_(self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put`, in place."""
    _check_places(indices, values, accumulate)
    if accumulate:
        ACCUMULATE.in_place("index_put", self, values.type_as(self), *[_read_item(self, item) for item in indices])
    else:
        self[tuple(indices)] = values
    return self
