"""Invertible maps with the determinants of their Jacobians, from which a `TransformedDistribution` has its density."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add
from typing import Any, Self

from microtorch import linalg
from microtorch.core import dtypes
from microtorch.core.attributes import Size
from microtorch.core.tensor import Tensor
from microtorch.distributions import constraints
from microtorch.distributions.constraints import Constraint, independent
from microtorch.distributions.distribution import Distribution, Shape, Value
from microtorch.distributions.utils import (
    _sum_rightmost,
    broadcast_all,
    inside_unit_interval,
    triangle_side,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)
from microtorch.formulas import activations, elementary
from microtorch.ops import arange, broadcast_shapes, cat, eye, full_like, stack
from microtorch.ops.elementwise.activations import logsigmoid, softplus
from microtorch.ops.elementwise.pointwise import pointwise
from microtorch.ops.moving.rearranging import pad

__all__ = [
    "AbsTransform", "AffineTransform", "CatTransform", "ComposeTransform", "CorrCholeskyTransform",
    "CumulativeDistributionTransform", "ExpTransform", "IndependentTransform", "LowerCholeskyTransform",
    "PositiveDefiniteTransform", "PowerTransform", "ReshapeTransform", "SigmoidTransform", "SoftmaxTransform",
    "SoftplusTransform", "StackTransform", "StickBreakingTransform", "TanhTransform", "Transform", "identity_transform",
]  # fmt: skip

_sigmoid_slope = pointwise("log_slope_of_sigmoid", lambda x: activations.logsigmoid(x) + activations.logsigmoid(-x))
_tanh_slope = pointwise("log_slope_of_tanh", lambda x: 2 * (math.log(2) + x + activations.logsigmoid(-2 * x)))
_power_slope = pointwise("log_slope_of_power", lambda x, y, exponent: elementary.log(abs(exponent * y / x)))
_unsoftplus = pointwise("inverse_of_softplus", lambda y: y + elementary.log(-elementary.expm1(-y)))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return a is b or bool((a == b).all())
    return a == b


class Transform:
    """A map from `domain` to `codomain`. A subclass defines those, `_call`, `_inverse` and `log_abs_det_jacobian`.

    With `cache_size=1` it remembers its last pair of tensors, so the inverse of that result is exact and free.
    """

    bijective: Any = False
    domain: Any
    codomain: Any
    _settings: tuple[str, ...] | None = None  # the attributes by which two of one class are equal, if any can be

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"{type(self).__name__}: cache_size must be 0 or 1, got {cache_size}")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = None, None

    @property
    def event_dim(self) -> int:
        """The number of dimensions that are mapped together, if the domain and the codomain agree on it."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ValueError(f"{type(self).__name__}: use domain.event_dim or codomain.event_dim, which differ")
        return self.domain.event_dim

    @property
    def inv(self) -> "Transform":
        """The inverse map, which shares this one's cache."""
        return _InverseTransform(self)

    @property
    def sign(self) -> Any:
        """That of the slope, for a monotonic map of numbers."""
        raise NotImplementedError(f"{type(self).__name__} has no sign")

    def with_cache(self, cache_size: int = 1) -> Self:
        """Return the same map with this `cache_size`."""
        if cache_size == self._cache_size:
            return self
        other = copy.copy(self)
        Transform.__init__(other, cache_size)
        return other

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if x is not (pair := self._cached_x_y)[0]:
            pair = self._cached_x_y = x, self._call(x)
        return pair[1]

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        if y is not (pair := self._cached_x_y)[1]:
            pair = self._cached_x_y = self._inverse(y), y
        return pair[0]

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _call()")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _inverse()")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """Return `log |det dy/dx|` for each event, given an input and its result."""
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian()")

    def forward_shape(self, shape: Shape) -> Shape:
        """Return the shape of the result for an input of this shape."""
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        """Return the shape of the input for a result of this shape."""
        return shape

    def _ending(self, shape: Shape, count: int) -> tuple[Shape, Shape]:
        """A shape, cut before its last `count` dimensions."""
        if len(shape) < count:
            raise ValueError(f"{type(self).__name__}: expected at least {count} dimensions, got {tuple(shape)}")
        return shape[: len(shape) - count], shape[len(shape) - count :]

    def __eq__(self, other: object) -> bool:
        if self._settings is None or type(other) is not type(self):
            return self is other
        return all(_same(getattr(self, name), getattr(other, name)) for name in self._settings)

    def __hash__(self) -> int:
        return id(self if self._settings is None else type(self))

    def __repr__(self) -> str:
        inner = [getattr(self, name) for name in self._settings or ()]
        return f"{type(self).__name__}({', '.join(repr(x) for x in inner if isinstance(x, Transform | list))})"


class _InverseTransform(Transform):
    _settings = ("_inv",)
    domain = property(lambda self: self._inv.codomain)
    codomain = property(lambda self: self._inv.domain)
    bijective = property(lambda self: self._inv.bijective)
    sign = property(lambda self: self._inv.sign)
    inv = property(lambda self: self._inv)

    def __init__(self, transform: Transform) -> None:
        self._inv, self._cache_size = transform, transform._cache_size

    def with_cache(self, cache_size: int = 1) -> Any:
        return self._inv.with_cache(cache_size).inv

    def __call__(self, x: Tensor) -> Tensor:
        return self._inv._inv_call(x)

    def _inv_call(self, y: Tensor) -> Tensor:
        return self._inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._inv.forward_shape(shape)


def with_event_dim(constraint: Constraint, event_dim: int) -> Constraint:
    return independent(constraint, event_dim - constraint.event_dim) if event_dim > constraint.event_dim else constraint


def rank_change(transform: Transform) -> int:
    return transform.codomain.event_dim - transform.domain.event_dim


class ComposeTransform(Transform):
    """Maps, one after another."""

    _settings = ("parts",)
    bijective = property(lambda self: all(part.bijective for part in self.parts))
    sign = property(lambda self: math.prod(part.sign for part in self.parts))
    inv = property(lambda self: ComposeTransform([part.inv for part in reversed(self.parts)]))

    def __init__(self, parts: Iterable[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = [part.with_cache(cache_size) for part in parts] if cache_size else list(parts)
        needed = change = 0  # the least rank of an input's event, and what the parts so far have added to it
        for part in self.parts:
            needed, change = max(needed, part.domain.event_dim - change), change + rank_change(part)
        self.domain = with_event_dim(self.parts[0].domain, needed) if self.parts else constraints.real
        self.codomain = with_event_dim(self.parts[-1].codomain, needed + change) if self.parts else constraints.real

    def with_cache(self, cache_size: int = 1) -> Any:
        return ComposeTransform([part.with_cache(cache_size) for part in self.parts], cache_size)

    def __call__(self, x: Tensor) -> Tensor:
        return reduce(lambda value, part: part(value), self.parts, x)

    def _inv_call(self, y: Tensor) -> Tensor:
        return self.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms, rank = [], self.domain.event_dim
        for count, part in enumerate(self.parts, 1):
            following = y if count == len(self.parts) else part(x)
            terms.append(_sum_rightmost(part.log_abs_det_jacobian(x, following), rank - part.domain.event_dim))
            x, rank = following, rank + rank_change(part)
        return reduce(add, terms) if terms else full_like(x, 0)

    def forward_shape(self, shape: Shape) -> Shape:
        return reduce(lambda shape, part: part.forward_shape(shape), self.parts, shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return reduce(lambda shape, part: part.inverse_shape(shape), reversed(self.parts), shape)


identity_transform = ComposeTransform([])


class IndependentTransform(ComposeTransform):
    """Another map, with this many more dimensions counted as part of an event."""

    _settings = ("base_transform", "reinterpreted_batch_ndims")  # type: ignore[assignment]
    inv = property(lambda self: IndependentTransform(self.base_transform.inv, self.reinterpreted_batch_ndims))

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__([base_transform], cache_size)
        self.base_transform, self.reinterpreted_batch_ndims = self.parts[0], reinterpreted_batch_ndims
        self.domain, self.codomain = (independent(x, reinterpreted_batch_ndims) for x in (self.domain, self.codomain))

    def with_cache(self, cache_size: int = 1) -> Any:
        base = self.base_transform.with_cache(cache_size)
        return IndependentTransform(base, self.reinterpreted_batch_ndims, cache_size)


class ReshapeTransform(Transform):
    """Gives the last dimensions, of `in_shape`, the shape `out_shape`."""

    bijective, _settings = True, ("in_shape", "out_shape")

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if self.in_shape.numel() != self.out_shape.numel():
            raise ValueError(f"ReshapeTransform: {tuple(in_shape)} and {tuple(out_shape)} differ in size")
        self.domain, self.codomain = (independent(constraints.real, len(shape)) for shape in (in_shape, out_shape))

    def _swapped(self, shape: Shape, old: Size, new: Size) -> Size:
        batch, event = self._ending(shape, len(old))
        if tuple(event) != old:
            raise ValueError(f"ReshapeTransform: expected a shape that ends in {tuple(old)}, got {tuple(shape)}")
        return Size((*batch, *new))

    def forward_shape(self, shape: Shape) -> Shape:
        return self._swapped(shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._swapped(shape, self.out_shape, self.in_shape)

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(self._ending(x.shape, len(self.in_shape))[0])


class _Rising(Transform):
    """An increasing map of the real numbers."""

    bijective, sign, domain, _settings = True, 1, constraints.real, ()


class ExpTransform(_Rising):
    """`y = exp(x)`."""

    codomain = constraints.positive
    _call, _inverse = staticmethod(Tensor.exp), staticmethod(Tensor.log)  # type: ignore[assignment]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(_Rising):
    """`y = sigmoid(x)`, which is kept from reaching 0 and 1."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return inside_unit_interval(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return inside_unit_interval(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _sigmoid_slope(x)


class SoftplusTransform(_Rising):
    """`y = log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return _unsoftplus(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x)


class TanhTransform(_Rising):
    """`y = tanh(x)`. Rounding takes a large `x` to 1, whose inverse is infinite: use `cache_size=1`."""

    codomain = constraints.interval(-1.0, 1.0)
    _call, _inverse = staticmethod(Tensor.tanh), staticmethod(Tensor.atanh)  # type: ignore[assignment]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _tanh_slope(x)


class CumulativeDistributionTransform(_Rising):
    """`y = distribution.cdf(x)`, as a copula needs."""

    codomain, _settings = constraints.unit_interval, ("distribution",)  # type: ignore[assignment]

    def __init__(self, distribution: Distribution, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution, self.domain = distribution, distribution.support

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)


class _Broadcasting(Transform):
    """A map of numbers, whose settings broadcast with its input."""

    bijective = True
    _settings: tuple[str, ...]

    def forward_shape(self, shape: Shape) -> Shape:
        others = {getattr(getattr(self, name), "_shape", ()) for name in self._settings} - {(), tuple(shape)}
        return broadcast_shapes(shape, *others) if others else shape

    inverse_shape = forward_shape


class PowerTransform(_Broadcasting):
    """`y = x ** exponent`."""

    domain = codomain = constraints.positive
    sign, _settings = property(lambda self: self.exponent.sign()), ("exponent",)

    def __init__(self, exponent: Value, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = broadcast_all(exponent)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent.to(dtypes.promote_types(self.exponent.dtype, y.dtype)))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _power_slope(x, y, self.exponent)


class AffineTransform(_Broadcasting):
    """`y = loc + scale * x`, for events of `event_dim` dimensions."""

    _settings = ("loc", "scale", "event_dim")

    def __init__(self, loc: Value, scale: Value, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = with_event_dim(constraints.real, event_dim)

    @property
    def sign(self) -> Any:
        return self.scale.sign() if isinstance(self.scale, Tensor) else int(self.scale > 0) - int(self.scale < 0)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        scale = self.scale if isinstance(self.scale, Tensor) else x.new_full((), self.scale)
        return _sum_rightmost(scale.abs().log().expand(self.forward_shape(x._shape)), self.event_dim)


class AbsTransform(Transform):
    """`y = |x|`, whose inverse gives the positive `x`."""

    domain, codomain, _settings = constraints.real, constraints.positive, ()

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class SoftmaxTransform(Transform):
    """`y = softmax(x)`. It is no bijection, so it suits optimisation but gives no density."""

    domain, codomain, _settings = constraints.real_vector, constraints.simplex, ()

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


def _log_counts(x: Tensor) -> Tensor:
    """The logarithms of n, n - 1 and so on down to 1, for vectors of n elements."""
    return arange(x._shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()


class StickBreakingTransform(Transform):
    """From n numbers to n + 1 probabilities: each in turn takes a share of what is left. Zeros give equal parts."""

    bijective, domain, codomain, _settings = True, constraints.real_vector, constraints.simplex, ()

    def _logs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Of each share, and of what is left after it."""
        odds = x - _log_counts(x)
        return logsigmoid(odds), logsigmoid(-odds).cumsum(-1)

    def _call(self, x: Tensor) -> Tensor:
        shares, left = self._logs(x)
        return (pad(shares, (0, 1)) + pad(left, (1, 0))).exp().clamp(min=dtypes.finfo(shares.dtype).tiny)

    def _inverse(self, y: Tensor) -> Tensor:
        left = y[..., 1:].flip(-1).cumsum(-1).flip(-1).clamp(min=dtypes.finfo(y.dtype).tiny)
        return y[..., :-1].log() - left.log() + _log_counts(left)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return add(*self._logs(x)).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return Size((*self._ending(shape, 1)[0], shape[-1] + 1))

    def inverse_shape(self, shape: Shape) -> Shape:
        return Size((*self._ending(shape, 1)[0], shape[-1] - 1))


def _on_diagonal(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return x.tril(-1) + function(x.diagonal(0, -2, -1)).diag_embed()


class LowerCholeskyTransform(Transform):
    """A matrix's lower triangle, with the exponential of its diagonal."""

    domain, codomain, _settings = independent(constraints.real, 2), constraints.lower_cholesky, ()

    def _call(self, x: Tensor) -> Tensor:
        return _on_diagonal(Tensor.exp, x)

    def _inverse(self, y: Tensor) -> Tensor:
        return _on_diagonal(Tensor.log, y)


class PositiveDefiniteTransform(Transform):
    """The result of `LowerCholeskyTransform`, times its transpose."""

    domain, codomain, _settings = independent(constraints.real, 2), constraints.positive_definite, ()

    def _call(self, x: Tensor) -> Tensor:
        return (factor := _on_diagonal(Tensor.exp, x)) @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return _on_diagonal(Tensor.log, linalg.cholesky(y))


class CorrCholeskyTransform(Transform):
    """From n (n - 1) / 2 numbers to the Cholesky factor of a correlation matrix. Their tanh are its partial ones."""

    bijective, domain, codomain, _settings = True, constraints.real_vector, constraints.corr_cholesky, ()

    def _logs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Of the part of a row's squared length that each element leaves, and of what those before it have left."""
        leaves = vec_to_tril_matrix(_tanh_slope(x), -1)
        return leaves, leaves.cumsum(-1) - leaves

    def _call(self, x: Tensor) -> Tensor:
        partial = vec_to_tril_matrix(x.tanh(), -1)
        return (partial + eye(partial._shape[-1], dtype=x.dtype, device=x.device)) * (self._logs(x)[1] / 2).exp()

    def _inverse(self, y: Tensor) -> Tensor:
        left = tril_matrix_to_vec(y.square().flip(-1).cumsum(-1).flip(-1), -1)
        return (tril_matrix_to_vec(y, -1) / left.sqrt()).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        leaves, left = self._logs(x)
        return (leaves + left.tril(-1) / 2).sum((-2, -1))

    def forward_shape(self, shape: Shape) -> Shape:
        return Size((*self._ending(shape, 1)[0], *[triangle_side(shape[-1]) + 1] * 2))

    def inverse_shape(self, shape: Shape) -> Shape:
        batch, (rows, columns) = self._ending(shape, 2)
        if rows != columns:
            raise ValueError(f"CorrCholeskyTransform: expected square matrices, got {tuple(shape)}")
        return Size((*batch, rows * (rows - 1) // 2))


class _Piecewise(Transform):
    """A map for each piece along `dim`. A subclass says how to cut a tensor, and to join the pieces."""

    bijective = property(lambda self: all(part.bijective for part in self.transforms))
    _cut: Callable[[Tensor], Sequence[Tensor]]
    _join: Any

    def __init__(self, tseq: Iterable[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim = list(tseq), dim

    def _pieces(self, *tensors: Tensor) -> Iterable[tuple[Any, ...]]:
        return zip(self.transforms, *map(self._cut, tensors), strict=True)

    def _call(self, x: Tensor) -> Tensor:
        return self._join([part(piece) for part, piece in self._pieces(x)], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._join([part.inv(piece) for part, piece in self._pieces(y)], self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        rank, dim = self.event_dim, self.dim % x.ndim
        terms = [
            _sum_rightmost(part.log_abs_det_jacobian(a, b), rank - part.event_dim) for part, a, b in self._pieces(x, y)
        ]
        return self._join(terms, dim) if dim < x.ndim - rank else reduce(add, terms)


class CatTransform(_Piecewise):
    """One map for each run of `lengths` along `dim`."""

    _join, _settings = staticmethod(cat), ("transforms", "dim", "lengths")

    def __init__(
        self, tseq: Iterable[Transform], dim: int = 0, lengths: Iterable[int] | None = None, cache_size: int = 0
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.lengths = [1] * len(self.transforms) if lengths is None else list(lengths)
        self.length = sum(self.lengths)
        self.domain = constraints.cat([part.domain for part in self.transforms], dim, self.lengths)
        self.codomain = constraints.cat([part.codomain for part in self.transforms], dim, self.lengths)

    def _cut(self, x: Tensor) -> Sequence[Tensor]:
        return x.split(self.lengths, self.dim)


class StackTransform(_Piecewise):
    """One map for each index along `dim`."""

    _join, _settings = staticmethod(stack), ("transforms", "dim")

    def __init__(self, tseq: Iterable[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(tseq, dim, cache_size)
        self.domain = constraints.stack([part.domain for part in self.transforms], dim)
        self.codomain = constraints.stack([part.codomain for part in self.transforms], dim)

    def _cut(self, x: Tensor) -> Sequence[Tensor]:
        return x.unbind(self.dim)
