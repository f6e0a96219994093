"""The differentiable steps between a sparse tensor and its values, from which the other ops are composed."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.sparse import Rows, flat_positions
from microtorch.core.attributes import layout
from microtorch.core.primitive import Primitive
from microtorch.core.seam import SPARSE, composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Shape, check_tensors
from microtorch.ops.binding import BOUND, bind
from microtorch.sparse.storage import COO, CSC, CSR, Pattern, SparseArray, arrange, spread

STRIDED = layout.strided
F = TypeVar("F", bound=Callable[..., Any])
Index = tuple[Array, ...]


def _placed(backend: Backend, values: Array, index: Index, shape: Shape, base: Array) -> Array:
    """Zeros, or a broadcast copy of `base`, with `values` added at `index`."""
    if base is None:
        whole = backend.full(values.dtype, shape, 0)
    else:
        whole = backend.contiguous_copy(base if base.shape == shape else backend.xp.broadcast_to(base, shape))
    backend.scatter_add(whole.reshape(-1), flat_positions(index, shape), values)
    return whole


def _taken(backend: Backend, x: Array, index: Index) -> Array:
    return backend.take(x.reshape(-1), 0, flat_positions(index, x.shape)) if x.flags.c_contiguous else x[index]


stored_values: Primitive = Primitive(
    "Values",
    lambda backend, x, pattern: x.values,
    view=True,
    sparse=True,
    x=lambda grad, pattern: assemble(grad, pattern),
)
assemble: Primitive = Primitive(
    "Sparse",
    lambda backend, values, pattern: SparseArray(pattern, values),
    view=True,
    values=lambda grad, pattern: values_on(grad, pattern),
)
take: Primitive = Primitive("Take", _taken, x=lambda grad, index, x_shape: place(grad, index, x_shape, None))
place: Primitive = Primitive("Place", _placed, values=lambda grad, index: take(grad, index), base=lambda grad: grad)
reorder = Primitive(
    "Reorder", "reorder(x, order)", name="Take", x=lambda grad, order: place(grad, (order,), grad._shape, None)
)


def on_patterns(key: str, forward: Callable[..., Any] | str) -> Primitive:
    """A primitive whose operands and results are patterns or index arrays, which are constants and not tensors.

    Its first two arguments are the name of the op that it serves and the backend.
    """
    return Primitive(key, forward, creates=True, labelled=True, opaque=True)


_coordinates = on_patterns("Coordinates", lambda backend, pattern: pattern.coordinates())
_transposed_rows = on_patterns("TransposeRows", "transposed(rows)")
arranged = on_patterns("Arrange", arrange)


def coordinates_of(op: str, pattern: Pattern) -> Index:
    return _coordinates(op, pattern.backend, pattern)


def check_sparse(op: str, input: Tensor) -> Pattern:
    check_tensors(op, input=input)
    if input.layout is STRIDED:
        raise RuntimeError(f"{op}: expected a sparse tensor, got a strided one, {describe(input)}")
    return input._array.pattern


def pattern_of(x: Tensor) -> Pattern:
    return x._array.pattern


def values_of(x: Tensor) -> Tensor:
    return stored_values(x, x._array.pattern)


def flat_values(x: Tensor) -> Tensor:
    values = values_of(x)
    return values.reshape(-1) if values.ndim > 1 else values


def assemble_flat(values: Tensor, pattern: Pattern) -> Tensor:
    return assemble(values.reshape(pattern.value_shape) if pattern.block else values, pattern)


def placed_on(values: Tensor, places: Array, pattern: Pattern, base: Tensor | None = None) -> Tensor:
    """The flattened values of a pattern, where each of these adds up at its place."""
    return values if places is None else place(values, (places,), (math.prod(pattern.value_shape),), base)


def collect(
    op: str, values: Tensor, at: Index, shape: Shape, layout: layout, index_dtype: np.dtype, block: Shape = ()
) -> Tensor:
    """The sparse tensor with these values at these coordinates, which may repeat and come in any order."""
    pattern, places = arranged(op, values._backend, at, shape, layout, index_dtype, block)
    return assemble_flat(placed_on(values, places, pattern), pattern)


def _unite(backend: Backend, a: Pattern, b: Pattern) -> tuple[Pattern, Array, Array]:
    """A pattern like `a` that covers both, and the places in it of the flattened values of each."""
    index_dtype = np.promote_types(a.index_dtype, b.index_dtype)
    if a.layout is not COO and (a.layout, a.block) == (b.layout, b.block):
        rows, *places = backend.sparse_union(a.structure, b.structure)
        a_places, b_places = (spread(backend, part, math.prod(a.block)) for part in places)
        return Pattern(backend, a.layout, a.shape, rows, index_dtype, a.block), a_places, b_places
    if {a.layout, b.layout} == {CSR, CSC}:
        turned, order = backend.transposed(b.structure)
        rows, a_places, turned_places = backend.sparse_union(a.structure, turned)
        b_places = backend.xp.empty_like(turned_places)
        b_places[order] = turned_places
        return Pattern(backend, a.layout, a.shape, rows, index_dtype), a_places, b_places
    both = tuple(backend.xp.concatenate(pair) for pair in zip(a.coordinates(), b.coordinates()))
    union, found = arrange(backend, both, a.shape, a.layout, index_dtype, a.block)
    found, count = backend.xp.arange(union.count) if found is None else found, math.prod(a.value_shape)
    return union, found[:count], found[count:]


united = on_patterns("Unite", _unite)


def values_on(x: Tensor, pattern: Pattern) -> Tensor:
    """The elements of any tensor at a pattern's entries. A strided one may broadcast to the pattern's shape."""
    if x.layout is STRIDED:
        if not x.ndim:
            return x.expand(pattern.value_shape)
        at = coordinates_of("Take", pattern)[-x.ndim :]
        values = take(x, tuple(along * 0 if n == 1 else along for along, n in zip(at, x._shape)))
    elif pattern.matches(pattern_of(x)):
        return values_of(x)
    else:
        union, wanted, given = united("Take", pattern.backend, pattern, pattern_of(x))
        values = take(placed_on(flat_values(x), given, union), (wanted,))
    return values.reshape(pattern.value_shape) if pattern.block else values


def as_rows(x: Tensor) -> tuple[Rows, Tensor, bool]:
    """A sparse matrix as compressed rows and their values, and whether those describe its transpose."""
    pattern = x._array.pattern
    (rows, order), values = pattern.rows(), stored_values(x, pattern)
    if order is not None:
        values = reorder((values.mT if pattern.by_columns else values).reshape(-1), order)
    return rows, values, pattern.by_columns


def oriented(rows: Rows, values: Tensor, transposed: bool) -> tuple[Rows, Tensor]:
    """The rows and values of a matrix, or of its transpose."""
    if not transposed:
        return rows, values
    rows, order = _transposed_rows("Transpose", values._backend, rows)
    return rows, reorder(values, order)


def rule_for(*keys: str) -> Callable[[F], F]:
    """Let the decorated function stand in for the operations of these keys, when an operand is sparse."""

    def register(function: F) -> F:
        SPARSE.rules.update(dict.fromkeys(keys, lambda _, /, *args, **kwargs: function(*args, **kwargs)))
        return function

    return register


def for_sparse(name: str) -> Callable[[F], F]:
    """`rule_for` one of Tensor's methods, which becomes a composite for it."""
    bind(name, composite(f"Tensor.{name}")(BOUND[name]))

    def register(function: F) -> F:
        function.__qualname__ = name  # which Python gives in the error for a wrong argument
        return rule_for(f"Tensor.{name}")(function)

    return register
