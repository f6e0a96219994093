"""Products with sparse operands. Large blocks run on the dense tiles, and all else becomes compressed rows."""

import math
from typing import Any

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.sparse import Rows
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops import products
from microtorch.ops.arguments import Number, Shape, check_tensors
from microtorch.ops.binding import op
from microtorch.ops.elementwise.primitives import conjugate
from microtorch.ops.linking import FILLS_A_TILE, has_linked_kernel, linked_product
from microtorch.ops.multiplying import GEMM
from microtorch.sparse.arithmetic import check_fits
from microtorch.sparse.construction import check_size
from microtorch.sparse.conversion import convert
from microtorch.sparse.entries import (
    STRIDED,
    as_rows,
    assemble,
    check_sparse,
    on_patterns,
    oriented,
    pattern_of,
    place,
    rule_for,
    stored_values,
    values_of,
)
from microtorch.sparse.storage import BSC, BSR, COO, CSC, CSR, Pattern

COMPUTED = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)


def _times(x: Tensor, factor: Number) -> Tensor:
    return x if factor == 1 else x * factor


_product: Primitive = Primitive(
    "SparseMatMul",
    "sparse_product(rows, values, transposed, dense, addend, alpha, beta)",
    values=lambda grad, rows, transposed, dense, alpha: _times(
        sample(rows, conjugate(dense), grad) if transposed else sample(rows, grad, conjugate(dense)), conjugate(alpha)
    ),
    dense=lambda grad, rows, values, transposed, alpha: _product(
        rows, conjugate(values), not transposed, grad, None, conjugate(alpha), 1
    ),
    addend=lambda grad, beta: _times(grad, conjugate(beta)),
)
sample: Primitive = Primitive(
    "SampledMatMul",
    "sampled_product(rows, left, right)",
    left=lambda grad, rows, right: _product(rows, grad, False, conjugate(right), None, 1, 1),
    right=lambda grad, rows, left: _product(rows, grad, True, conjugate(left), None, 1, 1),
)


def _multiply(backend: Backend, a: Rows, a_values: Array, b: Rows, b_values: Array, found: list[Rows]) -> Array:
    """The values of `A @ B`. Its rows are left in `found`."""
    rows, values = backend.sparse_multiply(a, a_values, b, b_values)
    found.append(rows)
    return values


def _sampled(left: tuple[Rows, Tensor, bool], right: tuple[Rows, Tensor, bool], mask: Rows) -> Tensor:
    """`left' @ right'.T` at the mask's entries."""
    return _masked(*oriented(*left), *oriented(*right), mask)


_sparse_product = Primitive(
    "SparseSparseMatMul",
    _multiply,
    name="SparseMatMul",
    a_values=lambda grad, a, b, b_values, found: _sampled((found[0], grad, False), (b, conjugate(b_values), False), a),
    b_values=lambda grad, a, b, a_values, found: _sampled((a, conjugate(a_values), True), (found[0], grad, True), b),
)
_masked = Primitive(
    "MaskedMatMul",
    "masked_product(a, a_values, b, b_values, mask)",
    name="SampledMatMul",
    a_values=lambda grad, a, b, b_values, mask: _sampled((mask, grad, False), (b, conjugate(b_values), True), a),
    b_values=lambda grad, a, b, a_values, mask: _sampled((mask, grad, True), (a, conjugate(a_values), True), b),
)
_ignored = Primitive(
    "Ignored", lambda backend, x: backend.xp.zeros(x.shape, x.dtype), name="Mul", x=lambda grad: grad * 0
)


def _weighted(x: Tensor, beta: Number) -> Tensor:
    """`beta * x`, where a beta of zero ignores even NaN."""
    if beta != 0:
        return _times(x, beta)
    return _ignored(x) if x.layout is STRIDED else assemble(_ignored(values_of(x)), pattern_of(x))


def is_narrow(op: str, *operands: Tensor) -> bool:
    """Check that the operands have one dtype, and return whether it must be computed in float32."""
    dtype = operands[0].dtype
    if any(x.dtype is not dtype for x in operands):
        raise RuntimeError(f"{op}: expected operands of one dtype, got {', '.join(map(describe, operands))}")
    if dtype not in COMPUTED and not dtype.is_floating_point:
        raise NotImplementedError(f"{op}: not implemented for sparse tensors of {dtype}; convert them with float()")
    return dtype not in COMPUTED


def as_columns(batch: Tensor) -> Tensor:
    """A vector as a column, or a batch of matrices side by side."""
    if batch.ndim < 3:
        return batch if batch.ndim == 2 else batch.unsqueeze(1)
    *sizes, rows, columns = batch._shape
    return batch.permute(-2, *range(len(sizes)), -1).reshape(rows, math.prod(sizes) * columns)


def from_columns(matrix: Tensor, shape: Shape) -> Tensor:
    """Undo `as_columns`, for a tensor of this shape, on a matrix that may have other rows."""
    if len(shape) < 3:
        return matrix if len(shape) == 2 else matrix.squeeze(1)
    return matrix.reshape(len(matrix), *shape[:-2], shape[-1]).permute(*range(1, len(shape) - 1), 0, -1).contiguous()


def _with_dense(a: Tensor, trans_a: bool, b: Tensor, c: Tensor | None, alpha: Number, beta: Number) -> Tensor:
    rows, values, by_columns = as_rows(a)
    return _product(rows, values, by_columns != trans_a, b, c, alpha if values._shape[0] else 1, beta)


def _is_tiled(x: Tensor) -> bool:
    """Whether this is a matrix whose blocks are multiplied whole."""
    if x.layout not in (BSR, BSC) or not has_linked_kernel(x):
        return False
    return min(pattern_of(x).block) >= FILLS_A_TILE and pattern_of(x).count > 0


def _by_blocks(a: Tensor, dense: Tensor, on_left: bool) -> Tensor:
    """`a @ dense`, or else `dense @ a`, for matrices."""
    pattern = pattern_of(a)
    (rows, columns), (height, width), values = pattern.cells(), pattern.block, values_of(a)
    down, across = a._shape[0] // height, a._shape[1] // width
    if on_left:
        strips = dense.unflatten(0, (across, width))
        return linked_product(values, None, strips, columns, rows, down, ("pij", "pjn", "pin")).flatten(0, 1)
    strips = dense.unflatten(1, (down, height))
    return linked_product(strips, rows, values, None, columns, across, ("mpi", "pij", "mpj")).flatten(1)


def _narrow(backend: Backend, *matrices: Rows) -> tuple[list[Rows], Array]:
    """The matrices without the columns that none of them uses, and the columns that are left."""
    used = backend.xp.unique(backend.xp.concatenate([rows.indices for rows in matrices]))
    return [Rows(rows.pointers, backend.xp.searchsorted(used, rows.indices), len(used)) for rows in matrices], used


_narrowed = on_patterns("DropEmptyColumns", _narrow)


def _is_hollow(*matrices: Rows) -> bool:
    """Whether a workspace with an element for each column would outweigh the matrices, and not fit in the cache."""
    return matrices[0].width > 8 * sum(len(rows.indices) + rows.count for rows in matrices) + 65536


def _both_sparse(a: Tensor, b: Tensor, alpha: Number) -> Tensor:
    """`alpha * a @ b`, in CSR."""
    backend, shape, found, used = a._backend, (a._shape[0], b._shape[1]), list[Rows](), None
    check_size("matmul", shape)
    (left, a_values, a_turned), (right, b_values, b_turned) = as_rows(a), as_rows(b)
    if b_turned and not a_turned and _is_hollow(left, right):
        (left, right), _ = _narrowed("matmul", backend, left, right)
    (left, a_values), (right, b_values) = oriented(left, a_values, a_turned), oriented(right, b_values, b_turned)
    if _is_hollow(right):
        (right,), used = _narrowed("matmul", backend, right)
    values = _sparse_product(left, a_values, right, b_values, found)
    rows = found[0] if used is None else Rows(found[0].pointers, used[found[0].indices], shape[1])
    index_dtype = np.promote_types(pattern_of(a).index_dtype, pattern_of(b).index_dtype)
    return assemble(_times(values, alpha), Pattern(backend, CSR, shape, rows, index_dtype))


def _check_factors(op: str, a: Tensor, b: Tensor) -> None:
    if any(x.layout is not STRIDED and x.ndim != 2 for x in (a, b)):
        raise NotImplementedError(f"{op}: a sparse factor must be a matrix, got {describe(a)} and {describe(b)}")
    if not a.ndim or not b.ndim or a._shape[-1] != b._shape[max(b.ndim - 2, 0)]:
        raise RuntimeError(f"{op}: {describe(a)} and {describe(b)} cannot be multiplied")


@rule_for("MatMul", "Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: Number, beta: Number, trans_a: bool, trans_b: bool, batch: Any
) -> Tensor:
    """`alpha * a' @ b' + beta * c`, where any of the three is sparse."""
    if (  # the usual case, with the least delay
        (a.layout is CSR or (a.layout is COO and not a._array.pattern.by_columns and b.ndim == 2 == a.ndim))
        and b.layout is STRIDED
        and c is None
        and alpha == 1
        and not (trans_a or trans_b)
        and a._shape[1:] == b._shape[:-1]
        and a.dtype is b.dtype in COMPUTED
    ):
        pattern = a._array.pattern
        return _product(pattern.rows()[0], stored_values(a, pattern), False, b, None, 1, 1)

    op = "matmul" if c is None else "addmm"
    if is_narrow(op, a, b, *(() if c is None else (c,))):
        wide = _gemm(a.float(), b.float(), c if c is None else c.float(), alpha, beta, trans_a, trans_b, batch)
        return wide.to(a.dtype)
    a, b = a.mT if trans_a and a.ndim > 1 else a, b.mT if trans_b and b.ndim > 1 else b
    _check_factors(op, a, b)
    if a.layout is STRIDED and b.layout is STRIDED:
        result = GEMM(a, b, None, alpha, 1, False, False, batch)
    elif b.layout is STRIDED and _is_tiled(a):
        result = from_columns(_times(_by_blocks(a, as_columns(b), True), alpha), b._shape)
    elif b.layout is STRIDED:
        if c is not None and c.layout is STRIDED and b.ndim == 2:
            check_fits(op, c, (a._shape[0], b._shape[1]))
            return _with_dense(a, False, b, c, alpha, beta)
        result = from_columns(_with_dense(a, False, as_columns(b), None, alpha, 1), b._shape)
    elif a.layout is STRIDED:
        rows = a.reshape(math.prod(a._shape[:-1]), a._shape[-1])
        if _is_tiled(b):
            result = _times(_by_blocks(b, rows, False), alpha)
        else:
            result = _with_dense(b, True, rows.mT, None, alpha, 1).mT.contiguous()
        result = result.view(*a._shape[:-1], b._shape[1])
    else:
        result = _both_sparse(a, b, alpha)
        if c is None:
            return convert(op, result, COO) if a.layout is b.layout is COO else result
        if c.layout is not STRIDED:
            c = convert(op, c, CSC if c.layout in (CSC, BSC) else COO if c.layout is COO else CSR)
    if c is None:
        return result
    check_fits(op, c, result._shape)
    return _weighted(c, beta) + result


_unlowered_mm = composite("sparse.mm")(products.mm)


@op(is_method=False)
def mm(mat1: Tensor, mat2: Tensor, reduce: str = "sum") -> Tensor:
    """Multiply two matrices in any layouts. With `reduce="mean"`, each row is divided by its number of entries."""
    if reduce not in ("sum", "mean"):
        raise NotImplementedError(f"sparse.mm: reduce must be 'sum' or 'mean', not {reduce!r}")
    check_tensors("sparse.mm", mat2=mat2)
    lowers = reduce == "sum" and STRIDED in (mat1.layout, mat2.layout)  # under autocast, as in PyTorch
    result = products.mm(mat1, mat2) if lowers else _unlowered_mm(mat1, mat2)
    if reduce == "sum":
        return result
    pattern = check_sparse("sparse.mm", mat1)
    counts = assemble(mat1.new_ones(pattern.value_shape, dtype=dtypes.int64), pattern).sum(1).to_dense()
    return result * (1 / (counts + (counts == 0)).to(dtypes.float64)).to(result.dtype).unsqueeze(1)


@op(is_method=False)
def spmm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply a sparse matrix by another matrix: an older name for `mm`."""
    return products.mm(input, mat2)


@op(is_method=False)
def addmm(mat: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """Return `beta * mat + alpha * mat1 @ mat2`, which is sparse only if all three are."""
    return products.addmm(mat, mat1, mat2, beta=beta, alpha=alpha)


@op(is_method=False)
@composite("sampled_addmm")
def sampled_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """Return `beta * input + alpha * mat1 @ mat2` at the stored entries of `input` only. The factors are strided."""
    op = "sampled_addmm"
    pattern = check_sparse(op, input)
    check_tensors(op, mat1=mat1, mat2=mat2)
    if any(x.layout is not STRIDED or x.ndim != 2 for x in (mat1, mat2)):
        raise RuntimeError(f"{op}: the factors must be strided matrices, got {describe(mat1)} and {describe(mat2)}")
    _check_factors(op, mat1, mat2)
    check_fits(op, input, (mat1._shape[0], mat2._shape[1]))
    if not input.dtype.is_complex and np.iscomplexobj(alpha * beta):
        raise RuntimeError(f"{op}: alpha={alpha!r} and beta={beta!r} do not suit {describe(input)}")
    if is_narrow(op, input, mat1, mat2):
        return sampled_addmm(input.float(), mat1.float(), mat2.float(), beta=beta, alpha=alpha).to(input.dtype)
    if _is_tiled(input):
        (down, across), (height, width) = pattern.cells(), pattern.block
        left, right = mat1.unflatten(0, (-1, height)), mat2.unflatten(1, (-1, width))
        values = linked_product(left, down, right, across, None, pattern.count, ("pik", "kpj", "pij"))
    elif pattern.by_columns:
        return sampled_addmm(input.mT, mat2.mT, mat1.mT, beta=beta, alpha=alpha).mT
    else:
        rows, order = pattern.rows()
        values = sample(rows, mat1, mat2.mT)
        if order is not None:
            values = place(values, (order,), values._shape, None).view(pattern.value_shape)
    return assemble(_weighted(values_of(input), beta) + _times(values, alpha), pattern)
