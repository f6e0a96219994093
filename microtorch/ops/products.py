"""Dense matrix products. All are the one primitive in multiplying.pyx."""

from typing import Any

from microtorch.core.dtypes import FLOATING, can_cast
from microtorch.core.promotion import result_type
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Number, Shape, check_tensors
from microtorch.ops.binding import bind, method, op
from microtorch.ops.multiplying import GEMM, MATMUL

__all__ = ["addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "gemm", "matmul", "mm", "mv", "outer"]


@op()
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Return the matrix product. Batch dimensions broadcast; a vector is promoted, and its axis dropped again.

    A broadcast operand's gradient is summed inside the product, with no batch-sized temporary.
    """
    if not isinstance(other, Tensor):
        check_tensors("matmul", other=other)
    return MATMUL(input, other, None, 1, 1, False, False, None)


def _matmul_operator(self: Tensor, other: Tensor) -> Tensor:
    return matmul(self, other) if isinstance(other, Tensor) else NotImplemented


bind("__matmul__", MATMUL.as_operator(_matmul_operator, None, 1, 1, False, False, None))


@method
def __rmatmul__(self: Tensor, other: Tensor) -> Tensor:
    return matmul(other, self) if isinstance(other, Tensor) else NotImplemented


def _scaled_product(
    op: str, a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any, *rest: bool | Shape | None
) -> Tensor:
    if type(alpha) is int is type(beta):
        return GEMM(a, b, c, alpha, beta, *rest)
    alpha, beta = (x.item() if hasattr(x, "item") else x for x in (alpha, beta))
    if not can_cast(result_type(alpha, beta), a.dtype):
        if a.dtype._category >= FLOATING or isinstance(alpha * beta, complex) or alpha % 1 or beta % 1:
            raise RuntimeError(f"{op}: alpha={alpha!r} and beta={beta!r} do not suit {describe(a)}")
        alpha, beta = int(alpha), int(beta)
    return GEMM(a, b, c, alpha, beta, *rest)


@op(is_method=False, remembered=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: Number = 1.0,
    beta: Number = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    """Return `alpha * A' @ B' + beta * C` as one node, "Gemm": ONNX's operator of that name.

    `a` has one dimension or more, and `trans_a` swaps its last two. `b` is a matrix. `c` broadcasts to the result,
    and is not read when `beta` is 0.
    """
    check_tensors("gemm", b=b, c=a if c is None else c)
    if b.ndim != 2:
        raise RuntimeError(f"gemm: b must be a matrix, got {describe(b)}")
    return _scaled_product("gemm", a, b, c, alpha, beta, bool(trans_a), bool(trans_b), None)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `input @ weight.T + bias`, as one "Gemm" node."""
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))):
        check_tensors("linear", input=input, weight=weight, bias=bias)
    if weight.ndim > 2:
        raise RuntimeError(f"linear: weight must be a matrix or a vector, got {describe(weight)}")
    return GEMM(input, weight, bias, 1, 1, False, True, None)


def _check_ranks(op: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> None:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        check_tensors(op, the_first_factor=a, the_second_factor=b)
    if (a.ndim, b.ndim) != ranks:
        raise RuntimeError(f"{op}: expected {ranks[0]}-D and {ranks[1]}-D tensors, got {describe(a)} and {describe(b)}")
    if a.ndim == 3 and a._shape[0] != b._shape[0]:
        raise RuntimeError(f"{op}: the batch sizes differ, in {describe(a)} and {describe(b)}")


@op()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply two matrices."""
    _check_ranks("mm", input, mat2, (2, 2))
    return MATMUL(input, mat2, None, 1, 1, False, False, None)


@op()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply two batches of matrices, of one length."""
    _check_ranks("bmm", input, mat2, (3, 3))
    return MATMUL(input, mat2, None, 1, 1, False, False, None)


@op(remembered=True)
@composite("mv")
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """Multiply a matrix and a vector."""
    _check_ranks("mv", input, vec, (2, 1))
    return MATMUL(input, vec, None, 1, 1, False, False, None)


@op(remembered=True)
@composite("dot")
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """Return the dot product of two vectors, without conjugating either."""
    _check_ranks("dot", input, tensor, (1, 1))
    return MATMUL(input, tensor, None, 1, 1, False, False, None)


@op("ger", remembered=True)
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """Return the matrix of every product of an element of each vector."""
    _check_ranks("outer", input, vec2, (1, 1))
    return input.unsqueeze(1) * vec2


@op(in_place=True, remembered=True)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """Return `beta * input + alpha * mat1 @ mat2`. `input` is not read when `beta` is 0."""
    _check_ranks("addmm", mat1, mat2, (2, 2))
    return _scaled_product("addmm", mat1, mat2, input, alpha, beta, False, False, None)


@op(in_place=True, remembered=True)
@composite("addmv")
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """Return `beta * input + alpha * mat @ vec`. `input` is not read when `beta` is 0."""
    _check_ranks("addmv", mat, vec, (2, 1))
    return _scaled_product("addmv", mat, vec, input, alpha, beta, False, False, None)


@op(in_place=True, remembered=True)
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """Return `beta * input + alpha * bmm(batch1, batch2)`. `input` is not read when `beta` is 0."""
    _check_ranks("baddbmm", batch1, batch2, (3, 3))
    return _scaled_product("baddbmm", batch1, batch2, input, alpha, beta, False, False, None)


@op(in_place=True, remembered=True)
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """Return `beta * input + alpha * bmm(batch1, batch2).sum(0)`. `input` is not read when `beta` is 0."""
    _check_ranks("addbmm", batch1, batch2, (3, 3))
    return _scaled_product("addbmm", batch1, batch2, input, alpha, beta, False, False, ())
