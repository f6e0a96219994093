"""Sharing values with `scipy.sparse`, which loads on first use."""

from importlib import import_module
from typing import Any

import numpy as np

from microtorch.core.attributes import layout
from microtorch.core.tensor import Tensor
from microtorch.sparse.construction import from_parts
from microtorch.sparse.conversion import convert, shown_indices
from microtorch.sparse.entries import check_sparse, pattern_of, values_of
from microtorch.sparse.storage import BSC, BSR, COO


def from_scipy(matrix: Any) -> Tensor:
    """Return a SciPy sparse array or matrix as a tensor in the same layout, or else in COO.

    The indices are copied. The values are shared, if the indices are sorted and distinct.
    """
    if not import_module("scipy.sparse").issparse(matrix):
        raise TypeError(f"from_scipy: expected a SciPy sparse array or matrix, got {type(matrix).__name__}")
    if matrix.format in ("csr", "csc", "bsr") and matrix.ndim == 2:
        used = slice(matrix.indptr[-1])  # SciPy may keep spare room at the end
        indices = matrix.indptr, matrix.indices[used]
        return from_parts(layout[f"sparse_{matrix.format}"], indices, matrix.data[used], matrix.shape)
    matrix = matrix.tocoo(copy=False)
    return from_parts(COO, [np.stack(matrix.coords)], matrix.data, matrix.shape)


def to_scipy(input: Tensor) -> Any:
    """Return a SciPy sparse array that shares this tensor's values, and has read-only indices.

    SciPy has no BSC, which becomes a copy in BSR.
    """
    check_sparse("to_scipy", input)
    if input.layout is BSC:
        input = convert("to_scipy", input, BSR)
    values, pattern = values_of(input).numpy(), pattern_of(input)
    indices = shown_indices(pattern)
    parts = (values, tuple(indices[0])) if input.layout is COO else (values, *indices[::-1])
    kind = getattr(import_module("scipy.sparse"), input.layout.name.removeprefix("sparse_") + "_array")
    matrix = kind(parts, shape=input._shape, copy=False)
    matrix.data = values  # SciPy copies a small view of a large array
    matrix.has_canonical_format = input.layout is not COO or not pattern.by_columns
    return matrix
