"""Reading a sparse tensor's parts, and changing its layout, dtype, device or orientation."""

from collections.abc import Sequence
from typing import Any

from microtorch.backends import CPU, Array, Backend
from microtorch.core.attributes import layout as Layout
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Shape, check_tensors, integers_of
from microtorch.ops.binding import attribute, bind, method
from microtorch.ops.moving import conversion
from microtorch.sparse.construction import check_blocks
from microtorch.sparse.entries import (
    STRIDED,
    as_rows,
    assemble,
    check_sparse,
    collect,
    coordinates_of,
    flat_values,
    for_sparse,
    on_patterns,
    oriented,
    pattern_of,
    place,
    rule_for,
    take,
    values_of,
    values_on,
)
from microtorch.sparse.storage import BSC, BSR, COO, CSC, CSR, INDEX_NAMES, INT64, Coordinates, Pattern


@attribute
def is_sparse(self: Tensor) -> bool:
    """Whether the layout is COO. As in PyTorch, the compressed layouts do not count."""
    return self.layout is COO


@attribute
def is_sparse_csr(self: Tensor) -> bool:
    """Whether the layout is CSR."""
    return self.layout is CSR


@method
def sparse_dim(self: Tensor) -> int:
    """Return the number of sparse dimensions: all of a sparse tensor's."""
    return 0 if self.layout is STRIDED else self.ndim


@method
def dense_dim(self: Tensor) -> int:
    """Return the number of dense dimensions: all of a strided tensor's."""
    return self.ndim if self.layout is STRIDED else 0


@method
def _nnz(self: Tensor) -> int:
    """Return the number of stored entries, or of stored blocks."""
    return check_sparse("_nnz", self).count


@method
def values(self: Tensor) -> Tensor:
    """Return a view of a sparse tensor's stored values."""
    check_sparse("values", self)
    return values_of(self)


@method
def _values(self: Tensor) -> Tensor:
    """Return the stored values, without history."""
    return values(self.detach())


def shown_indices(pattern: Pattern) -> list[Array]:
    """Read-only copies of the index arrays. No kernel reads them, so even a forced write does no harm."""
    key, derived = ("shown", pattern.index_dtype, pattern.by_columns), pattern.structure.derived
    if key not in derived:
        derived[key] = pattern.index_arrays()
        for array in derived[key] if pattern.backend is CPU else ():
            array.flags.writeable = False
    return [array.view() for array in derived[key]]


_shown = Primitive("Indices", lambda backend, x, which: shown_indices(x.pattern)[which], sparse=True)


def _bind_indices(name: str, meaning: str) -> None:
    def read(self: Tensor) -> Tensor:
        names = INDEX_NAMES.get(self.layout, ())
        if name not in names:
            raise RuntimeError(f"{name}: a {self.layout.name} tensor has {' and '.join(names) or 'no indices'}")
        return _shown(self, names.index(name))

    read.__name__, read.__doc__ = name, f"Return {meaning}, read-only."
    bind(name, read)


_bind_indices("indices", "a COO tensor's coordinates, a column for each entry")
_bind_indices("crow_indices", "where each row's entries start in a CSR or BSR matrix, and where the last ends")
_bind_indices("col_indices", "the column of each entry of a CSR or BSR matrix")
_bind_indices("ccol_indices", "where each column's entries start in a CSC or BSC matrix, and where the last ends")
_bind_indices("row_indices", "the row of each entry of a CSC or BSC matrix")


@method
def _indices(self: Tensor) -> Tensor:
    """Return `indices()`."""
    return self.indices()


def _check_coo(op: str, input: Tensor) -> None:
    if input.layout is not COO:
        raise RuntimeError(f"{op}: expected a sparse_coo tensor, got {describe(input)}")


@method
def is_coalesced(self: Tensor) -> bool:
    """Return whether a COO tensor's entries are in row-major order, which only transposing disturbs."""
    _check_coo("is_coalesced", self)
    return not pattern_of(self).by_columns


@method
def coalesce(self: Tensor) -> Tensor:
    """Return a COO tensor with its entries in row-major order."""
    _check_coo("coalesce", self)
    return self if is_coalesced(self) else _rearranged("coalesce", self, COO, ())


@method
def _coalesced_(self: Tensor, coalesced: bool) -> Tensor:
    """Libraries tell PyTorch by this that the entries are in order. Here that is always known."""
    _check_coo("_coalesced_", self)
    return self


@for_sparse("to_dense")
def _(self: Tensor) -> Tensor:
    return place(flat_values(self), coordinates_of("to_dense", pattern_of(self)), self._shape, None)


_entries = Primitive(
    "FindEntries", lambda backend, x: tuple(backend.argwhere(x).T), labelled=True, inspects=True, opaque=True
)


def _between_coo_and_csr(backend: Backend, old: Pattern) -> Pattern:
    if old.layout is COO:
        return Pattern(backend, CSR, old.shape, old.rows()[0], INT64)
    indices = backend.xp.empty((2, old.count), INT64)
    indices[0], indices[1] = backend.row_numbers(old.structure), old.structure.indices
    return Pattern(backend, COO, old.shape, Coordinates(indices), INT64)


def _whole_rows(backend: Backend, rows: Array, shape: Shape) -> Pattern:
    indices = backend.xp.empty((2, len(rows), shape[1]), INT64)
    indices[0], indices[1] = rows[:, None], backend.xp.arange(shape[1])
    return Pattern(backend, COO, shape, Coordinates(indices.reshape(2, len(rows) * shape[1])), INT64)


_relaid = on_patterns("BetweenCooAndCsr", _between_coo_and_csr)
_row_pattern = Primitive("WholeRows", _whole_rows, inspects=True, opaque=True)


@method
def _as_rows_of(self: Tensor, shape: Shape, rows: Tensor) -> Tensor:
    """The COO matrix of this shape that has this matrix's rows at these places, which ascend."""
    return assemble(self.flatten(), _row_pattern(rows, shape))


def _rearranged(op: str, input: Tensor, layout: Layout, block: Shape) -> Tensor:
    if input.layout is STRIDED:
        at = _entries(op, input)
        return collect(op, take(input, at), at, input._shape, layout, INT64, block)
    old = pattern_of(input)
    if layout in (CSR, CSC) and old.layout is not COO:
        rows, values, by_columns = as_rows(input)
        rows, values = oriented(rows, values, by_columns != (layout is CSC))
        return assemble(values, Pattern(old.backend, layout, old.shape, rows, old.index_dtype))
    if not (block or old.block or old.by_columns or layout is CSC):  # between COO and CSR, the order stays
        return assemble(values_of(input).clone(), _relaid(op, old.backend, old))
    at = coordinates_of(op, old)
    return collect(op, flat_values(input).clone(), at, old.shape, layout, old.index_dtype, block)


def convert(op: str, input: Tensor, layout: Layout, blocksize: Sequence[int] | int | None = None) -> Tensor:
    """The tensor in a sparse layout: itself, or else a copy."""
    if layout not in INDEX_NAMES:
        raise RuntimeError(f"{op}: expected a sparse layout, got {layout}")
    if input.ndim != 2 and (layout is not COO or not input.ndim):
        kind = NotImplementedError if input.ndim > 2 else RuntimeError
        raise kind(f"{op}: {layout.name} cannot hold {input.ndim} dimensions, got {describe(input)}")
    old_block = () if input.layout is STRIDED else pattern_of(input).block
    block: Shape = ()
    if layout in (BSR, BSC):
        given = (blocksize, blocksize) if isinstance(blocksize, int) else blocksize
        block = old_block if given is None else integers_of(op, (given,))
        check_blocks(op, block, input._shape)
    elif blocksize is not None:
        raise RuntimeError(f"{op}: {layout.name} has no blocks, but blocksize is {blocksize}")
    return input if (input.layout, old_block) == (layout, block) else _rearranged(op, input, layout, block)


@method
def to_sparse(
    self: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: Layout | None = None,
    blocksize: Sequence[int] | None = None,
    dense_dim: int | None = None,
) -> Tensor:
    """Return the tensor in a sparse layout, COO by default. A strided tensor's zeros are dropped; stored ones stay."""
    if dense_dim or sparse_dim not in (None, self.ndim):
        raise NotImplementedError("to_sparse: dense dimensions are not supported; every dimension must be sparse")
    return convert("to_sparse", self, COO if layout is None else layout, blocksize)


@method
def to_sparse_coo(self: Tensor) -> Tensor:
    """Return the tensor in the COO layout."""
    return convert("to_sparse_coo", self, COO)


@method
def to_sparse_csr(self: Tensor, dense_dim: int | None = None) -> Tensor:
    """Return the matrix in the CSR layout."""
    return to_sparse(self, layout=CSR, dense_dim=dense_dim)


@method
def to_sparse_csc(self: Tensor, dense_dim: int | None = None) -> Tensor:
    """Return the matrix in the CSC layout."""
    return to_sparse(self, layout=CSC, dense_dim=dense_dim)


@method
def to_sparse_bsr(self: Tensor, blocksize: Sequence[int], dense_dim: int | None = None) -> Tensor:
    """Return the matrix in the BSR layout, with every block that holds an entry."""
    return to_sparse(self, layout=BSR, blocksize=blocksize, dense_dim=dense_dim)


@method
def to_sparse_bsc(self: Tensor, blocksize: Sequence[int], dense_dim: int | None = None) -> Tensor:
    """Return the matrix in the BSC layout, with every block that holds an entry."""
    return to_sparse(self, layout=BSC, blocksize=blocksize, dense_dim=dense_dim)


@method
def sparse_mask(self: Tensor, mask: Tensor) -> Tensor:
    """Return this tensor's elements at the stored entries of `mask`, in its layout."""
    check_tensors("sparse_mask", mask=mask)
    pattern = check_sparse("sparse_mask", mask)
    if self._shape != mask._shape or self._backend is not mask._backend:
        raise RuntimeError(f"sparse_mask: {describe(self)} does not match the mask, {describe(mask)}")
    found = values_on(self, pattern)
    return assemble(found if self.layout is STRIDED else found.clone(), pattern)


@rule_for("Permute")
def _permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    pattern, values = pattern_of(x), values_of(x)
    if sorted(order) != list(range(x.ndim)):
        raise RuntimeError(f"permute: {tuple(order)} is not an order of the dimensions of {describe(x)}")
    if list(order) == sorted(order):
        return assemble(values, pattern)
    if x.ndim == 2:
        return assemble(values.mT if pattern.block else values, pattern.transposed())
    at, shape = (tuple(each[axis] for axis in order) for each in (coordinates_of("permute", pattern), x._shape))
    return collect("permute", values.clone(), at, shape, COO, INT64)


@rule_for("Transpose")
def _transposed(x: Tensor, i: int, j: int) -> Tensor:
    return _permuted(x, [j if axis == i else i if axis == j else axis for axis in range(x.ndim)])


@rule_for("Move")
def _moved(x: Tensor, target: Any) -> Tensor:
    return assemble(conversion._move(values_of(x), target), pattern_of(x).moved(target))
