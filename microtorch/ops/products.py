"""Dense matrix products. All are one primitive, whose gradients are that primitive again."""

from typing import Any

from microtorch.core.dtypes import FLOATING, can_cast
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import result_type
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Number, Shape, check_tensors
from microtorch.ops.binding import bind, op
from microtorch.ops.elementwise.primitives import conjugate

__all__ = ["addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "gemm", "matmul", "mm", "mv", "outer"]


def _gradient_of_a(grad: Tensor, b: Tensor, a_shape: Shape, alpha: Number, trans_a: bool, trans_b: bool) -> Tensor:
    if b.dtype.is_complex:
        b, alpha = b.conj(), alpha.conjugate()
    if len(a_shape) == 1:
        if b.ndim < 3:
            return grad * b if b.ndim == 1 else _matmul(grad, b, None, alpha, 1, False, not trans_b, None)
        return _matmul(grad.unsqueeze(-2), b, None, alpha, 1, False, not trans_b, ()).squeeze(0)
    if b.ndim == 1:
        grad, b, trans_b = grad.unsqueeze(-1), b.unsqueeze(0), True
    if trans_a:
        return _matmul(b, grad, None, alpha, 1, trans_b, True, a_shape[:-2])
    return _matmul(grad, b, None, alpha, 1, False, not trans_b, a_shape[:-2])


def _gradient_of_b(grad: Tensor, a: Tensor, b_shape: Shape, alpha: Number, trans_a: bool, trans_b: bool) -> Tensor:
    if len(b_shape) == 1:  # `a @ b` is then `b @ a.mT`
        return _gradient_of_a(grad, a, b_shape, alpha, False, not trans_a)
    if a.dtype.is_complex:
        a, alpha = a.conj(), alpha.conjugate()
    if a.ndim == 1:
        grad, a, trans_a = grad.unsqueeze(-2), a.unsqueeze(0), False
    if trans_b:
        return _matmul(grad, a, None, alpha, 1, True, trans_a, b_shape[:-2])
    return _matmul(a, grad, None, alpha, 1, not trans_a, False, b_shape[:-2])


def _gradient_of_c(grad: Tensor, beta: Number) -> Tensor:
    return grad if beta == 1 else grad * conjugate(beta)


GEMM = "gemm(a, b, c, alpha, beta, trans_a, trans_b, batch)"
GEMM_RULES: dict[str, Any] = {"a": _gradient_of_a, "b": _gradient_of_b, "c": _gradient_of_c}
_matmul, _gemm = Primitive("MatMul", GEMM, **GEMM_RULES), Primitive("Gemm", GEMM, **GEMM_RULES)


@op()
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Return the matrix product. Batch dimensions broadcast; a vector is promoted, and its axis dropped again.

    A broadcast operand's gradient is summed inside the product, with no batch-sized temporary.
    """
    if not isinstance(other, Tensor):
        check_tensors("matmul", other=other)
    return _matmul(input, other, None, 1, 1, False, False, None)


def _matmul_operator(self: Tensor, other: Tensor) -> Tensor:
    return matmul(self, other) if isinstance(other, Tensor) else NotImplemented


bind("__matmul__", _matmul.as_operator(_matmul_operator, None, 1, 1, False, False, None))


def _scaled_product(
    op: str, a: Tensor, b: Tensor, c: Tensor | None, alpha: Any, beta: Any, *rest: bool | Shape | None
) -> Tensor:
    if type(alpha) is int is type(beta):
        return _gemm(a, b, c, alpha, beta, *rest)
    alpha, beta = (x.item() if hasattr(x, "item") else x for x in (alpha, beta))
    if not can_cast(result_type(alpha, beta), a.dtype):
        if a.dtype._category >= FLOATING or isinstance(alpha * beta, complex) or alpha % 1 or beta % 1:
            raise RuntimeError(f"{op}: alpha={alpha!r} and beta={beta!r} do not suit {describe(a)}")
        alpha, beta = int(alpha), int(beta)
    return _gemm(a, b, c, alpha, beta, *rest)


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
    return _gemm(input, weight, bias, 1, 1, False, True, None)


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
    return _matmul(input, mat2, None, 1, 1, False, False, None)


@op()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply two batches of matrices, of one length."""
    _check_ranks("bmm", input, mat2, (3, 3))
    return _matmul(input, mat2, None, 1, 1, False, False, None)


@op(remembered=True)
@composite("mv")
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """Multiply a matrix and a vector."""
    _check_ranks("mv", input, vec, (2, 1))
    return _matmul(input, vec, None, 1, 1, False, False, None)


@op(remembered=True)
@composite("dot")
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """Return the dot product of two vectors, without conjugating either."""
    _check_ranks("dot", input, tensor, (1, 1))
    return _matmul(input, tensor, None, 1, 1, False, False, None)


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
