"""Powers and exponentials of matrices, chains of products, and products of vectors."""

import math
import operator
from collections.abc import Sequence

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.linalg.checks import check_matrices, identity
from microtorch.linalg.elimination import inv
from microtorch.ops.arguments import axis_of, check_one_dtype, check_tensors, narrowed, widened
from microtorch.ops.binding import op
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.moving.arranging import adjoint
from microtorch.ops.moving.joining import cat, stack

__all__ = ["cross", "diagonal", "matrix_exp", "matrix_power", "multi_dot", "vander", "vecdot"]


def _exponential(backend: Backend, a: Array) -> Array:
    """Halve each matrix until its norm is below 1, sum Taylor's series, and square the sum as many times.

    The series is one in the fourth power, whose coefficients are cubics, which saves most of its products.
    """
    xp, multiply = backend.xp, backend.matmul
    norms = abs(a).sum(-2, keepdims=True).max(-1, keepdims=True) if a.size else xp.zeros((1, 1))
    halvings = xp.frexp(xp.where(xp.isfinite(norms), norms, 0))[1].clip(0)
    powers = [xp.eye(a.shape[-1], dtype=a.dtype), backend.mul(a, (0.5**halvings).astype(a.dtype))]
    while len(powers) < 5:
        powers.append(multiply(powers[-1], powers[1]))
    total = None
    for start in range(16 if norms.itemsize == 8 else 8, -1, -4):
        cubic = powers[0] / math.factorial(start)
        for i in (1, 2, 3):
            cubic = backend.add_product(cubic, powers[i], 1 / math.factorial(start + i))
        total = cubic if total is None else multiply(total, powers[4], False, False, None, cubic)
    for step in range(int(halvings.max())):
        total = backend.where(halvings > step, multiply(total, total), total)
    return total


_exp = Primitive("MatrixExp", _exponential, inspects=True)


@_exp.gradient("a")
def _(grad: Tensor, a: Tensor) -> Tensor:
    """The derivative along `grad` is a corner of the exponential of a block matrix. A large one would cost halvings."""
    n, a, size = a._shape[-1], adjoint(a), grad.detach().abs().sum((-2, -1), True)
    size = where(size > 0, size, 1)
    return _exp(cat([cat([a, grad / size], -1), cat([a.new_zeros(a._shape), a], -1)], -2))[..., :n, n:] * size


@op()
def matrix_exp(input: Tensor) -> Tensor:
    """Return the exponential of each matrix: the sum of `matrix_power(input, k) / k!`."""
    check_matrices("linalg.matrix_exp", widened(input))
    return narrowed(_exp(widened(input)), input)


@op()
def matrix_power(input: Tensor, n: int) -> Tensor:
    """Return the product of `n` copies of each matrix, or for a negative `n`, of its inverse."""
    if input.ndim < 2 or input._shape[-1] != input._shape[-2]:
        raise RuntimeError(f"linalg.matrix_power: expected square matrices, got {describe(input)}")
    if (n := operator.index(n)) == 0:
        always = input.new_ones((), dtype=dtypes.bool_)  # so that the result has a gradient, of zero
        return where(always, identity(input._shape[-1], input), input)
    result = base = inv(input) if n < 0 else input.clone() if n == 1 else input
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@op(is_method=False)
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """Multiply two or more matrices, in the order that takes least work. The first and last may be vectors."""
    for x in tensors:
        check_tensors("linalg.multi_dot", each=x)
    if len(tensors) < 2 or any(x.ndim not in (2, 1 + (0 < i < len(tensors) - 1)) for i, x in enumerate(tensors)):
        raise RuntimeError(f"linalg.multi_dot: expected two or more matrices, got {', '.join(map(describe, tensors))}")
    sides = [math.prod(tensors[0]._shape[:-1]), *(x._shape[0] for x in tensors[1:]), math.prod(tensors[-1]._shape[1:])]
    best = {(i, i + 1): (0, i) for i in range(len(tensors))}  # for a run of factors: the least work, and where to cut
    for length in range(2, len(sides)):
        for i, j in enumerate(range(length, len(sides))):
            cuts = range(i + 1, j)
            best[i, j] = min((best[i, k][0] + best[k, j][0] + sides[i] * sides[k] * sides[j], k) for k in cuts)

    def product(i: int, j: int) -> Tensor:
        return tensors[i] if j == i + 1 else product(i, best[i, j][1]) @ product(best[i, j][1], j)

    return product(0, len(tensors))


@op(is_method=False, remembered=True)
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """Return the cross products of the vectors of three elements along `dim`. Other dimensions broadcast."""
    check_one_dtype("linalg.cross", input, other)
    axis = axis_of("linalg.cross", dim, input.ndim)
    if input.ndim != other.ndim or not input._shape[axis : axis + 1] == other._shape[axis : axis + 1] == (3,):
        raise RuntimeError(f"linalg.cross: expected size 3 at dim {dim} of {describe(input)} and {describe(other)}")
    a, b = input.unbind(axis), other.unbind(axis)
    return stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis)


@op(is_method=False, remembered=True)
@composite("vecdot")
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """Return the sums of `x.conj() * y` along `dim`."""
    check_one_dtype("linalg.vecdot", x, y)
    return (x.conj() * y).sum(dim)


@op(is_method=False)
def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """Return the powers from 0 to `N - 1` of each element, along a new last dimension."""
    x = x if x.ndim else x[None]
    if (N := x._shape[-1] if N is None else N) < 1:
        raise RuntimeError(f"linalg.vander: N must be positive, got {N} for {describe(x)}")
    return cat([x.new_ones(*x._shape, 1), x[..., None].expand(*x._shape, N - 1)], -1).cumprod(-1)


@op(is_method=False)
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Return a view of the diagonal of each matrix."""
    return A.diagonal(offset, dim1, dim2)
