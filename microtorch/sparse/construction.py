"""Making sparse tensors from their parts. Structure is checked here, once, on private copies of the indices."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.sparse import Rows
from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike, layout
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Shape, integers_of
from microtorch.ops.making.creation import as_tensor, empty
from microtorch.sparse.entries import STRIDED, arranged, assemble, assemble_flat, collect, placed_on
from microtorch.sparse.storage import BSC, BSR, COO, CSC, CSR, INDEX_NAMES, INT64, Pattern, spread

__all__ = [
    "sparse_bsc_tensor", "sparse_bsr_tensor", "sparse_compressed_tensor", "sparse_coo_tensor", "sparse_csc_tensor",
    "sparse_csr_tensor",
]  # fmt: skip

Size = Sequence[int] | None

_copied_indices = Primitive(
    "ReadIndices", lambda backend, x: x.astype(INT64, "C"), labelled=True, inspects=True, opaque=True
)


class SparseOptions(TypedDict, total=False):
    """What every constructor takes by keyword. Structure is always checked, whatever `check_invariants` says."""

    dtype: dtypes.dtype | None
    device: DeviceLike
    requires_grad: bool
    pin_memory: bool
    check_invariants: bool | None


def _read_values(op: str, values: Any, rank: int, options: SparseOptions) -> Tensor:
    if unknown := options.keys() - SparseOptions.__optional_keys__:
        raise TypeError(f"{op}: unexpected keyword argument {min(unknown)!r}")
    values = as_tensor(values, options.get("dtype"), options.get("device"))
    if values.layout is not STRIDED or values.ndim < rank:
        raise RuntimeError(f"{op}: values must be a strided {rank}-D tensor, got {describe(values)}")
    if values.ndim > rank:
        raise NotImplementedError(f"{op}: batch and dense dimensions are not supported; values is {describe(values)}")
    # A computed tensor may later gain history in place, which a sparse tensor that shared it would miss.
    return values if values.is_leaf else values.clone()


def _read_indices(op: str, name: str, given: Any, rank: int, values: Tensor) -> tuple[Array, np.dtype]:
    """A private int64 copy, and the dtype to show it in."""
    is_ready = isinstance(given, Tensor) and given._backend is values._backend
    indices = given if is_ready else as_tensor(given, device=values.device)
    is_integer = indices.dtype._category < dtypes.FLOATING and indices.dtype is not dtypes.bool_
    if indices.layout is not STRIDED or indices.ndim != rank or (indices.numel() and not is_integer):
        raise RuntimeError(f"{op}: {name} must be a strided {rank}-D tensor of integers, got {describe(indices)}")
    shown = np.dtype(np.int32) if indices.dtype is dtypes.int32 else INT64
    return _copied_indices(op, indices), shown


def _read_size(op: str, size: Sequence[int], rank: int) -> Shape:
    shape = integers_of(op, (size,))
    if len(shape) != rank or not shape or min(shape) < 0:
        raise RuntimeError(f"{op}: size must be {rank or 'one or more'} numbers, none negative, got {shape}")
    check_size(op, shape)
    return shape


def check_size(op: str, shape: Shape) -> None:
    if math.prod(filter(None, shape)) >= 2**63:
        raise RuntimeError(f"{op}: size {shape} overflows: a tensor has fewer than 2**63 elements")


def check_blocks(op: str, block: Shape, shape: Shape) -> None:
    if len(block) != 2 or min(block) < 1:
        raise RuntimeError(f"{op}: blocksize must be two positive numbers, got {block}")
    for axis, (n, extent) in enumerate(zip(shape, block)):
        if n % extent:
            raise RuntimeError(f"{op}: blocks of {block} do not divide size {shape}, at dimension {axis}")


def _extent(indices: Array) -> int:
    return max(0, int(indices.max()) + 1) if indices.size else 0


def _check_range(op: str, name: str, indices: Array, limit: int) -> None:
    """`name` has a place for the position."""
    if indices.size and int(indices.view(np.uint64).max()) >= limit:  # which a negative number then is too
        at = int(((indices < 0) | (indices >= limit)).argmax())
        raise RuntimeError(f"{op}: {name.format(at)} is {int(indices[at])}, which is out of range for size {limit}")


def _check_pointers(op: str, name: str, pointers: Array, count: int, entries: int) -> None:
    if len(pointers) != count + 1:
        raise RuntimeError(f"{op}: {name} must have {count + 1} elements, but has {len(pointers)}")
    if pointers[0] != 0:
        raise RuntimeError(f"{op}: {name}[0] is {int(pointers[0])}, but must be 0")
    if (falls := pointers[1:] < pointers[:-1]).any():
        at = int(falls.argmax()) + 1
        raise RuntimeError(f"{op}: {name}[{at}] is {int(pointers[at])}, less than the {int(pointers[at - 1])} before")
    if pointers[-1] != entries:
        raise RuntimeError(f"{op}: {name}[{count}] is {int(pointers[-1])}, but must be the number of values, {entries}")


def _is_canonical(backend: Backend, rows: Rows) -> bool:
    rises = backend.xp.ones(len(rows.indices) + 1, bool)
    rises[1:-1] = rows.indices[1:] > rows.indices[:-1]
    rises[rows.pointers] = True
    return bool(rises.all())


def _compressed(op: str, layout: layout, pointers: Any, indices: Any, values: Any, size: Size, options: Any) -> Tensor:
    step, names = -1 if layout in (CSC, BSC) else 1, INDEX_NAMES[layout]
    values = _read_values(op, values, 3 if layout in (BSR, BSC) else 1, options)
    pointers, pointer_dtype = _read_indices(op, names[0], pointers, 1, values)
    indices, index_dtype = _read_indices(op, names[1], indices, 1, values)
    backend, block, shown = values._backend, values._shape[1:], np.promote_types(pointer_dtype, index_dtype)
    cell = block or (1, 1)
    if size is None:
        size = [n * extent for n, extent in zip((max(len(pointers), 1) - 1, _extent(indices))[::step], cell)]
    shape = _read_size(op, size, 2)
    check_blocks(op, cell, shape)
    grid = (shape[0] // cell[0], shape[1] // cell[1])[::step]
    if len(indices) != len(values):
        raise RuntimeError(f"{op}: {names[1]} has {len(indices)} elements, but there are {len(values)} values")
    _check_pointers(op, names[0], pointers, grid[0], len(values))
    _check_range(op, names[1] + "[{}]", indices, grid[1])

    rows = Rows(pointers, indices, grid[1])
    if _is_canonical(backend, rows):
        result = assemble(values, Pattern(backend, layout, shape, rows, shown, block))
    else:
        cells, places = arranged(op, backend, (backend.row_numbers(rows), indices), grid, CSR, shown, ())
        pattern = Pattern(backend, layout, shape, cells.structure, shown, block)
        values = placed_on(values.reshape(-1), spread(backend, places, math.prod(block)), pattern)
        result = assemble_flat(values, pattern)
    return result.requires_grad_() if options.get("requires_grad") else result


def sparse_csr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Size = None, **options: Unpack[SparseOptions]
) -> Tensor:
    """Return a matrix whose row `i` has the columns and values from `crow_indices[i]` up to `crow_indices[i + 1]`.

    The indices are copied. The values are shared, unless they have history, or some columns are out of order or
    repeated: those are sorted, and their values summed. Gradients flow back to `values`.
    """
    return _compressed("sparse_csr_tensor", CSR, crow_indices, col_indices, values, size, options)


def sparse_csc_tensor(
    ccol_indices: Any, row_indices: Any, values: Any, size: Size = None, **options: Unpack[SparseOptions]
) -> Tensor:
    """Return a matrix that is stored column by column. See `sparse_csr_tensor`."""
    return _compressed("sparse_csc_tensor", CSC, ccol_indices, row_indices, values, size, options)


def sparse_bsr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Size = None, **options: Unpack[SparseOptions]
) -> Tensor:
    """Return a CSR matrix of dense blocks. `values` is `(blocks, height, width)`, and the indices count blocks."""
    return _compressed("sparse_bsr_tensor", BSR, crow_indices, col_indices, values, size, options)


def sparse_bsc_tensor(
    ccol_indices: Any, row_indices: Any, values: Any, size: Size = None, **options: Unpack[SparseOptions]
) -> Tensor:
    """Return a CSC matrix of dense blocks. `values` is `(blocks, height, width)`, and the indices count blocks."""
    return _compressed("sparse_bsc_tensor", BSC, ccol_indices, row_indices, values, size, options)


def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Size = None,
    *,
    layout: layout | None = None,
    **options: Unpack[SparseOptions],
) -> Tensor:
    """Return a matrix in whichever of the four compressed layouts is named."""
    if layout is None or layout not in (CSR, CSC, BSR, BSC):
        raise RuntimeError(f"sparse_compressed_tensor: expected a compressed layout, got {layout}")
    return _compressed("sparse_compressed_tensor", layout, compressed_indices, plain_indices, values, size, options)


def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Size = None,
    *,
    is_coalesced: bool | None = None,
    **options: Unpack[SparseOptions],
) -> Tensor:
    """Return a tensor with `values[k]` at the coordinates `indices[:, k]`, or with only `size`, an empty one.

    It is coalesced at once: entries are sorted, and repeated ones summed.
    """
    op = "sparse_coo_tensor"
    if indices is None and values is None and size is not None:
        indices, values = empty(len(size), 0), []
    elif indices is None or values is None:
        raise TypeError(f"{op}: expected indices and values, or only a size")
    values = _read_values(op, values, 1, options)
    at, _ = _read_indices(op, "indices", indices, 2, values)
    shape = _read_size(op, [_extent(along) for along in at] if size is None else size, len(at))
    if at.shape[1] != len(values):
        raise RuntimeError(f"{op}: indices has {at.shape[1]} columns, but there are {len(values)} values")
    along_axes = tuple([at[axis] for axis in range(len(shape))])
    for axis, n in enumerate(shape):
        _check_range(op, f"indices[{axis}, {{}}]", along_axes[axis], n)
    result = collect(op, values, along_axes, shape, COO, INT64)
    return result.requires_grad_() if options.get("requires_grad") else result


def from_parts(layout: layout, indices: Sequence[Any], values: Any, shape: Sequence[int]) -> Tensor:
    """Return a checked tensor in any layout, given the index arrays that `INDEX_NAMES` lists."""
    if len(indices) != len(INDEX_NAMES[layout]):
        raise RuntimeError(f"a {layout.name} tensor needs {' and '.join(INDEX_NAMES[layout])}")
    if layout is COO:
        return sparse_coo_tensor(indices[0], values, shape)
    return _compressed(f"{layout.name}_tensor", layout, indices[0], indices[1], values, shape, {})
