"""The rarer products, each a few steps around a common one."""

from microtorch.core.promotion import result_type
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Number, broadcasts_to, check_tensors
from microtorch.ops.binding import op
from microtorch.ops.elementwise.arithmetic import scaled
from microtorch.ops.products import outer

__all__ = ["addr", "inner", "kron", "vdot"]


@op(remembered=True)
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """Return the dot product of two vectors, with the first conjugated."""
    return input.conj().dot(other)


@op(remembered=True)
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Sum the products along the last dimension of each, for every pair of their other indices."""
    check_tensors("inner", other=other)
    if not input.ndim or not other.ndim:
        return input * other
    if input._shape[-1] != other._shape[-1]:
        raise RuntimeError(f"inner: the last dimensions differ, in {describe(input)} and {describe(other)}")
    if input.ndim == other.ndim == 1:
        return input.dot(other)
    rows = other.flatten(0, -2) if other.ndim > 1 else other.unsqueeze(0)
    return (input @ rows.T).reshape(input._shape[:-1] + other._shape[:-1])


@op(remembered=True)
def kron(input: Tensor, other: Tensor) -> Tensor:
    """Return the Kronecker product: a copy of `other` for each element of `input`, scaled by it."""
    check_tensors("kron", other=other)
    rank = max(input.ndim, other.ndim)
    blocks, within = ((1,) * (rank - x.ndim) + x._shape for x in (input, other))
    product = input.view([m for n in blocks for m in (n, 1)]) * other.view([m for n in within for m in (1, n)])
    return product.reshape([n * m for n, m in zip(blocks, within)])


@op(in_place=True, remembered=True)
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """Return `beta * input + alpha * outer(vec1, vec2)`. `input` is not read when `beta` is 0."""
    product = outer(vec1, vec2)
    if not broadcasts_to(input, product._shape):
        raise RuntimeError(f"addr: {describe(input)} does not broadcast to the product, {describe(product)}")
    start = input.expand(product._shape)
    if beta != 1:
        start = (
            scaled("addr", start, beta, result_type(start, product))
            if beta
            else start.masked_fill(input.new_ones((), dtype=bool), 0)
        )
    return start.add(product, alpha=alpha)
