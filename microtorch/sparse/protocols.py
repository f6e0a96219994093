"""A sparse tensor as a Python object and as a parameter: printing, pickling, and changes in place."""

from itertools import islice
from typing import Any

from microtorch.backends import Backend
from microtorch.core.attributes import layout
from microtorch.core.primitive import Primitive
from microtorch.core.seam import SPARSE, Operation
from microtorch.core.stepping import UPDATES
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Operand
from microtorch.ops.binding import method
from microtorch.ops.moving.mutation import check_writable, is_recorded
from microtorch.ops.objects.printing import format_notes, format_values
from microtorch.ops.objects.protocols import _rebuild
from microtorch.sparse.construction import from_parts
from microtorch.sparse.conversion import convert
from microtorch.sparse.entries import STRIDED, assemble, for_sparse, pattern_of, rule_for, values_on
from microtorch.sparse.storage import INDEX_NAMES, SparseArray


@for_sparse("__repr__")
def _(self: Tensor) -> str:
    parts = {name: getattr(self, name)() for name in INDEX_NAMES[self.layout]} | {"values": self._values()}
    lines = [f"{name}=tensor({format_values(part, f'tensor({name}=tensor(')})" for name, part in parts.items()]
    notes = [f"size={self._shape}", f"nnz={self._nnz()}", f"layout={self.layout}", *format_notes(self)]
    return "tensor(" + ",\n       ".join([*lines, ", ".join(dict.fromkeys(notes))]) + ")"


def _rebuild_sparse(
    kind: type[Tensor], name: str, indices: list[Any], values: Tensor, shape: Any, requires_grad: bool
) -> Tensor:
    return _rebuild(kind, from_parts(layout[name], indices, values, shape), "", requires_grad)


@for_sparse("__reduce__")
def _(self: Tensor) -> tuple[Any, ...]:
    indices = [self._backend.to_host(array) for array in pattern_of(self).index_arrays()]
    parts = type(self), self.layout.name, indices, self._values(), self._shape, self.requires_grad
    return _rebuild_sparse, parts, self.__getstate__()


@for_sparse("data_ptr")
def _(self: Tensor) -> int:
    return self._values().data_ptr()


@for_sparse("is_contiguous")
def _(self: Tensor, *args: Any, **kwargs: Any) -> bool:
    return False


@for_sparse("fill_")
def _(self: Tensor, value: Operand) -> Tensor:
    check_writable("fill_", self, is_recorded(self, value))
    self._values().fill_(value)
    return self


@for_sparse("zero_")
def _(self: Tensor) -> Tensor:
    return self.fill_(0)


@method
def _with_values(self: Tensor, values: Tensor) -> Tensor:
    """A tensor with this one's pattern."""
    pattern = pattern_of(self)
    return assemble(values, pattern if values._backend is self._backend else pattern.moved(values._backend))


def _take_entries(backend: Backend, destination: SparseArray, source: SparseArray) -> None:
    destination.pattern, destination.values = source.pattern, backend.cast(source.values, destination.dtype)


_replace_entries = Primitive("ReplaceEntries", _take_entries, writes="destination", sparse=True, labelled=True)


@rule_for("Write")
def _write(op: str, self: Tensor, source: Tensor) -> None:
    """Take another sparse tensor's values, and its pattern too if that differs."""
    if source.layout is STRIDED or source._shape != self._shape:
        raise RuntimeError(f"{op}: cannot write {describe(source)} into {describe(self)}")
    storage = self._array
    source = convert(op, source, self.layout, storage.pattern.block or None)
    if storage.pattern.matches(pattern_of(source)):
        self._values().copy_(source._values())
    else:
        _replace_entries(op, self, source)


def _stepped_with(x: Tensor, parameter: Tensor, op: str, is_gradient: bool) -> Tensor:
    """The strided tensor that an optimiser's kernel takes for this part of a row."""
    if not x.ndim or x.layout is parameter.layout is STRIDED:
        return x
    if is_gradient:
        return x.detach().to_dense() if parameter.layout is STRIDED else values_on(x.detach(), pattern_of(parameter))
    if STRIDED not in (x.layout, parameter.layout) and pattern_of(x).matches(pattern_of(parameter)):
        return x._values()
    raise RuntimeError(f"{op}: the state, {describe(x)}, does not have the pattern of {describe(parameter)}")


def _update(update: Operation, rule: str, groups: tuple[Any, ...], *tensors: Tensor) -> None:
    rest = iter(tensors)
    rows = [list(islice(rest, width)) for _, count, width in groups for _ in range(count)]
    update(rule, groups, *[_stepped_with(x, row[0], rule, i == 1) for row in rows for i, x in enumerate(row)])


SPARSE.rules.update({update.key: _update for update in UPDATES.values()})
