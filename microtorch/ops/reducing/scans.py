"""Running sums and products, whole products, and differences."""

from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.ops.arguments import Shape, axis_of
from microtorch.ops.binding import op
from microtorch.ops.elementwise.primitives import conjugate
from microtorch.ops.moving.joining import cat
from microtorch.ops.reducing.reductions import accumulating, reduce_exactly

__all__ = ["cumprod", "cumsum", "diff", "prod"]


_cumsum: Primitive = Primitive(
    "Cumsum",
    "scan(x, axis, multiplies, backwards)",
    x=lambda grad, axis, backwards: _cumsum(grad, axis, False, not backwards),
)
_cumprod = Primitive("Cumprod", "scan(x, axis, multiplies, backwards)")
_cumprod_backward = Primitive("CumprodBackward", "cumprod_backward(grad, x, axis)")
_prod = Primitive("Prod", "reduce(x, axes, keepdim, how)")
_prod_backward = Primitive("ProdBackward", "prod_backward(grad, x, axis)")


def shifted(x: Tensor, axis: int, step: int, fill: float) -> Tensor:
    """Each element moved `step` places along the axis, which is negative to move back."""
    extent = x._shape[axis]
    count = min(abs(step), extent)
    filling, kept = x.new_full((), fill).expand(x._shape).narrow(axis, 0, count), extent - count
    return cat([filling, x.narrow(axis, 0, kept)] if step > 0 else [x.narrow(axis, count, kept), filling], axis)


def sums_from_the_end(terms: Tensor, factor: Tensor, axis: int) -> Tensor:
    """Solve `r[i] = terms[i] + factor[i] * r[i + 1]`, doubling the reach each time."""
    step = 1
    while step < terms._shape[axis]:
        terms, factor = terms + factor * shifted(terms, axis, -step, 0), factor * shifted(factor, axis, -step, 0)
        step *= 2
    return terms


def _products_before(x: Tensor, axis: int) -> Tensor:
    return _cumprod(shifted(x, axis, 1, 1), axis, True, False)


# The backend's gradients have no history, so for a second backward pass they give way to ops.
@_cumprod.gradient("x")
def _(grad: Tensor, x: Tensor, axis: int) -> Tensor:
    x = conjugate(x)
    if not is_grad_enabled():
        return _cumprod_backward(grad, x, axis)
    return sums_from_the_end(grad, shifted(x, axis, -1, 0), axis) * _products_before(x, axis)


@_prod.gradient("x")
def _(grad: Tensor, x: Tensor, axes: Shape) -> Tensor:
    lines, axis = (conjugate(x), axes[0]) if len(axes) == 1 else (conjugate(x).flatten(), 0)
    grad = grad if grad.ndim == lines.ndim else grad.unsqueeze(axis) if len(axes) == 1 else grad.reshape(1)
    if not is_grad_enabled():
        return _prod_backward(grad, lines, axis).view(x._shape)
    others = _products_before(lines, axis) * _products_before(lines.flip(axis), axis).flip(axis)
    return (grad * others).reshape(x._shape)


@op(in_place=True, remembered=True)
def cumsum(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the running sums along `dim`. Integers and booleans add up as int64."""
    x, axis = accumulating(input, dtype), axis_of("cumsum", dim, input.ndim)
    return _cumsum(x, axis, False, False) if x.ndim else x.clone()


@op(in_place=True, remembered=True)
def cumprod(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the running products along `dim`."""
    x, axis = accumulating(input, dtype), axis_of("cumprod", dim, input.ndim)
    return _cumprod(x, axis, True, False) if x.ndim else x.clone()


@op(remembered=True)
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Multiply along `dim`, or over everything."""
    x, rank = input if dtype is None else input.to(dtype), input.ndim
    axes = tuple(range(rank)) if dim is None else (axis_of("prod", dim, rank),)[:rank]
    if x.dtype._category >= dtypes.FLOATING:
        return _prod(x, axes, keepdim, "prod")
    return reduce_exactly("prod", x, axes, keepdim, "prod").to(dtype or dtypes.int64)


@op(remembered=True)
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Subtract each element along `dim` from the next, `n` times over."""
    if n < 0 or not input.ndim:
        raise RuntimeError(f"diff: cannot take differences of order {n} of {describe(input)}")
    parts = [part for part in (prepend, input, append) if part is not None] if n else [input]
    axis = axis_of("diff", dim, input.ndim)
    x = input.contiguous() if len(parts) == 1 and n and input._shape[axis] else cat(parts, axis)
    before = (slice(None),) * axis
    for _ in range(min(n, x._shape[axis])):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later != earlier if x.dtype is dtypes.bool_ else later - earlier
    return x
