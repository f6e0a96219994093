"""Running sums and products, whole products, and differences."""

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import axis_of
from microtorch.ops.binding import op
from microtorch.ops.elementwise.primitives import conjugate
from microtorch.ops.moving.joining import cat
from microtorch.ops.reducing.reductions import accumulating, spread

__all__ = ["cumprod", "cumsum", "diff", "prod"]


def _scanned(backend: Backend, name: str, x: Array, axis: int) -> Array:
    """Floats accumulate in double precision, as they do in a sum."""
    wide = x.dtype if x.dtype.kind in "biu" else "complex128" if x.dtype.kind == "c" else "float64"
    wide_x = x.astype(wide, copy=False)
    return backend.xp.asarray(getattr(wide_x, name)(axis, dtype=wide)).astype(x.dtype, copy=False)


_cumsum: Primitive = Primitive(
    "Cumsum",
    lambda backend, x, axis: _scanned(backend, "cumsum", x, axis),
    x=lambda grad, axis: _cumsum(grad.flip(axis), axis).flip(axis),
)
_cumprod = Primitive("Cumprod", lambda backend, x, axis: _scanned(backend, "cumprod", x, axis))
_prod = Primitive("Prod", lambda backend, x, axis: _scanned(backend, "prod", x, axis))


def _shifted(x: Tensor, axis: int, step: int, fill: int) -> Tensor:
    """Each element moved `step` places along the axis, which is negative to move back."""
    extent = x._shape[axis]
    count = min(abs(step), extent)
    filling, kept = x.new_full((), fill).expand(x._shape).narrow(axis, 0, count), extent - count
    return cat([filling, x.narrow(axis, 0, kept)] if step > 0 else [x.narrow(axis, count, kept), filling], axis)


def _products_before(x: Tensor, axis: int) -> Tensor:
    return _cumprod(_shifted(x, axis, 1, 1), axis)


# Neither gradient divides by an element, which may be zero.
@_cumprod.gradient("x")
def _(grad: Tensor, x: Tensor, axis: int) -> Tensor:
    x = conjugate(x)
    factor, step = _shifted(x, axis, -1, 0), 1
    while step < x._shape[axis]:  # solves r[i] = grad[i] + x[i + 1] * r[i + 1], doubling the reach each time
        grad, factor = grad + factor * _shifted(grad, axis, -step, 0), factor * _shifted(factor, axis, -step, 0)
        step *= 2
    return grad * _products_before(x, axis)


@_prod.gradient("x")
def _(grad: Tensor, x: Tensor, axis: int) -> Tensor:
    others = _products_before(x, axis) * _products_before(x.flip(axis), axis).flip(axis)
    return spread(grad, (axis,), x._shape) * conjugate(others)


def _scan(primitive: Primitive, input: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    x, axis = accumulating(input, dtype), axis_of(primitive.name.lower(), dim, input.ndim)
    return primitive(x, axis) if x.ndim else x.clone()


@op(in_place=True)
def cumsum(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the running sums along `dim`. Integers and booleans add up as int64."""
    return _scan(_cumsum, input, dim, dtype)


@op(in_place=True)
def cumprod(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the running products along `dim`."""
    return _scan(_cumprod, input, dim, dtype)


@op()
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Multiply along `dim`, or over everything."""
    if dim is None:
        result = _scan(_prod, input.flatten(), 0, dtype)
        return result.view([1] * input.ndim) if keepdim else result
    result = _scan(_prod, input, dim, dtype)
    return result.unsqueeze(dim) if keepdim and input.ndim else result


@op()
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Subtract each element along `dim` from the next, `n` times over."""
    if n < 0 or not input.ndim:
        raise RuntimeError(f"diff: cannot take differences of order {n} of {describe(input)}")
    x = cat([part for part in (prepend, input, append) if part is not None] if n else [input], dim)
    for _ in range(min(n, x.size(dim))):
        later, earlier = x.narrow(dim, 1, x.size(dim) - 1), x.narrow(dim, 0, x.size(dim) - 1)
        x = later != earlier if x.dtype is dtypes.bool_ else later - earlier
    return x
