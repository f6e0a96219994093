"""Distributions over vectors and matrices that have a covariance."""

import math
from typing import Any

from microtorch import linalg
from microtorch.core.tensor import Tensor, describe
from microtorch.distributions import constraints
from microtorch.distributions.constraints import independent, positive, positive_definite, real_vector
from microtorch.distributions.continuous import LOG_ROOT_2PI
from microtorch.distributions.distribution import SCALAR, Distribution, ExponentialFamily, Shape, Value, alias
from microtorch.distributions.gammas import log_beta, log_standard_gamma, standard_gamma
from microtorch.distributions.transforms import CorrCholeskyTransform
from microtorch.distributions.utils import broadcast_all, lazy_property, tril_matrix_to_vec
from microtorch.ops import arange, broadcast_shapes, eye
from microtorch.ops.elementwise.pointwise import pointwise
from microtorch.ops.making.sampling import randn
from microtorch.ops.moving.rearranging import pad

__all__ = ["LKJCholesky", "LowRankMultivariateNormal", "MultivariateNormal", "Wishart"]

_log_span = pointwise("log_span", lambda b: log_beta(b, b) + (2 * b - 1) * math.log(2))  # of (1 - r * r) ** (b - 1)


def _identity_like(x: Tensor) -> Tensor:
    return eye(x._shape[-1], dtype=x.dtype, device=x.device)


def _solved(lower: Tensor, columns: Tensor) -> Tensor:
    return linalg.solve_triangular(lower, columns, upper=False)


def _log_diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1).log()


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ matrices.mT if matrices.ndim == 2 else (matrices @ vectors.unsqueeze(-1)).squeeze(-1)


class Covariant(Distribution):
    """What follows from a covariance's Cholesky factor. That is not expanded, so a batch that shares one pays once."""

    arg_constraints: Any = {
        "covariance_matrix": positive_definite,
        "precision_matrix": positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    _unbroadcasted_scale_tril: Any

    def _batched(self, matrices: Tensor) -> Tensor:
        return matrices.expand(*self._batch_shape, -1, -1)

    scale_tril: Any = lazy_property(lambda self: self._batched(self._unbroadcasted_scale_tril))

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._batched(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        inverse = _solved(self._unbroadcasted_scale_tril, _identity_like(self._unbroadcasted_scale_tril))
        return self._batched(inverse.mT @ inverse)

    def _take_matrix(self, *matrices: Tensor | None) -> tuple[str, Tensor]:
        """Keep the one that is given, in the order of `arg_constraints`, and return it with its name."""
        given = [(name, x) for name, x in zip(Covariant.arg_constraints, matrices) if x is not None]
        if len(given) != 1:
            raise ValueError(f"{type(self).__name__}: expected exactly one of {', '.join(Covariant.arg_constraints)}")
        name, matrix = given[0]
        if matrix.ndim < 2 or matrix._shape[-1] != matrix._shape[-2]:
            raise ValueError(f"{type(self).__name__}: {name} must be square matrices, got {describe(matrix)}")
        setattr(self, name, matrix)
        return name, matrix

    def _factorise(self, name: str, matrix: Tensor) -> None:
        """This comes after validation, which has the clearer error."""
        setattr(self, name, self._batched(matrix))
        if name == "precision_matrix":  # factorised from its last corner, so that the inverse's factor is a lower one
            matrix = _solved(linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT, _identity_like(matrix))
        self._unbroadcasted_scale_tril = linalg.cholesky(matrix) if name == "covariance_matrix" else matrix

    def _half_log_det(self) -> Tensor:
        return _log_diagonal(self._unbroadcasted_scale_tril).sum(-1)

    def _squared_lengths(self, columns: Tensor) -> Tensor:
        """`x @ precision_matrix @ x`, for each column `x`."""
        return _solved(self._unbroadcasted_scale_tril, columns).square().sum(-2)

    def _trace_against(self, other: "Covariant") -> Tensor:
        """That of this covariance times the other's precision."""
        return other._squared_lengths(self._unbroadcasted_scale_tril).sum(-1)

    def _precision_diagonal(self) -> Tensor:
        return self._squared_lengths(_identity_like(self._unbroadcasted_scale_tril))


class Gaussian(Covariant):
    support, has_rsample = real_vector, True
    mean = mode = alias("loc")
    loc: Tensor
    _shared_rank: int  # of the covariance's own batch

    def _place(self, loc: Tensor, size: int, batch: Shape, validate_args: bool | None) -> None:
        if loc._shape[-1:] != (size,):
            raise ValueError(f"{type(self).__name__}: loc must be vectors of {size} elements, got {describe(loc)}")
        self.loc, self._shared_rank = loc.expand(*broadcast_shapes(loc._shape[:-1], batch), size), len(batch)
        Distribution.__init__(self, self.loc._shape[:-1], (size,), validate_args)

    def _squared_distance(self, value: Tensor) -> Tensor:
        """Mahalanobis's. All the vectors that share a covariance are solved for at once, as columns."""
        gaps = value - self.loc
        cut = gaps.ndim - 1 - self._shared_rank
        columns = gaps.reshape(math.prod(gaps._shape[:cut]), *gaps._shape[cut:]).movedim(0, -1)
        return self._squared_lengths(columns).movedim(-1, 0).reshape(gaps._shape[:-1])

    def log_prob(self, value: Tensor) -> Tensor:
        scale = self._half_log_det() + self._event_shape[0] * LOG_ROOT_2PI
        return -0.5 * self._squared_distance(self._checked(value)) - scale

    def entropy(self) -> Tensor:
        return (self._half_log_det() + self._event_shape[0] * (0.5 + LOG_ROOT_2PI)).expand(self._batch_shape)


class MultivariateNormal(Gaussian):
    """Normal vectors, given their covariance, its inverse, or its lower Cholesky factor, which is the quickest."""

    arg_constraints = {"loc": real_vector, **Covariant.arg_constraints}
    variance = property(lambda self: self._unbroadcasted_scale_tril.square().sum(-1).expand(self.loc._shape))

    def __init__(
        self, loc: Tensor, covariance_matrix: Tensor | None = None, precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None, validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        name, matrix = self._take_matrix(covariance_matrix, precision_matrix, scale_tril)
        self._place(loc, matrix._shape[-1], matrix._shape[:-2], validate_args)
        self._factorise(name, matrix)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.loc + _times(self._unbroadcasted_scale_tril, self._normal(sample_shape, self.loc))


class LowRankMultivariateNormal(Gaussian):
    """Normal vectors of covariance `cov_factor @ cov_factor.T + diag(cov_diag)`, which is formed only on request."""

    arg_constraints = {
        "loc": real_vector,
        "cov_factor": independent(real_vector, 1),
        "cov_diag": independent(positive, 1),
    }
    variance = property(lambda self: (self._factor.square().sum(-1) + self._diagonal).expand(self.loc._shape))
    covariance_matrix: Any = lazy_property(lambda self: self._batched(self._dense()))
    _unbroadcasted_scale_tril = lazy_property(lambda self: linalg.cholesky(self._dense()))

    def __init__(self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None) -> None:
        if cov_factor.ndim < 2 or cov_diag._shape[-1:] != cov_factor._shape[-2:-1]:
            got = f"{describe(cov_factor)} and {describe(cov_diag)}"
            raise ValueError(
                f"LowRankMultivariateNormal: expected cov_factor (*, n, rank) and cov_diag (*, n), got {got}"
            )
        self.cov_factor, self.cov_diag = self._factor, self._diagonal = cov_factor, cov_diag
        batch = broadcast_shapes(cov_factor._shape[:-2], cov_diag._shape[:-1])
        self._place(loc, cov_diag._shape[-1], batch, validate_args)
        self.cov_factor, self.cov_diag = self._batched(cov_factor), cov_diag.expand(self.loc._shape)
        # By Woodbury's identity, the precision is diag(1 / cov_diag) - correction.T @ correction.
        scaled = cov_factor.mT / cov_diag.unsqueeze(-2)
        self._capacitance_tril = linalg.cholesky(scaled @ cov_factor + _identity_like(cov_factor))
        self._correction = _solved(self._capacitance_tril, scaled)

    def _dense(self) -> Tensor:
        return self._factor @ self._factor.mT + self._diagonal.diag_embed()

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        shape = (*sample_shape, *self._batch_shape, self._factor._shape[-1])
        shared = _times(self._factor, randn(shape, dtype=self.loc.dtype, device=self.loc.device))
        return (self.loc + shared).addcmul(self._diagonal.sqrt(), self._normal(sample_shape, self.loc))

    def _half_log_det(self) -> Tensor:
        return _log_diagonal(self._capacitance_tril).sum(-1) + self._diagonal.log().sum(-1) / 2

    def _squared_lengths(self, columns: Tensor) -> Tensor:
        return (columns.square() / self._diagonal.unsqueeze(-1)).sum(-2) - (self._correction @ columns).square().sum(-2)

    def _trace_against(self, other: Covariant) -> Tensor:
        return other._squared_lengths(self._factor).sum(-1) + (self._diagonal * other._precision_diagonal()).sum(-1)

    def _precision_diagonal(self) -> Tensor:
        return 1 / self._diagonal - self._correction.square().sum(-2)


class Wishart(Covariant, ExponentialFamily):
    """The sum of the outer products of `df` normal vectors of this covariance."""

    arg_constraints = property(
        lambda self: {"df": constraints.greater_than(self._event_shape[0] - 1), **Covariant.arg_constraints}
    )
    support, has_rsample = positive_definite, True
    mean = property(lambda self: self.df[..., None, None] * self.covariance_matrix)

    def __init__(
        self, df: Value, covariance_matrix: Tensor | None = None, precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None, validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        name, matrix = self._take_matrix(covariance_matrix, precision_matrix, scale_tril)
        df = df if isinstance(df, Tensor) else matrix.new_full((), df)
        self.df = df.to(matrix.dtype).expand(broadcast_shapes(df._shape, matrix._shape[:-2]))
        super().__init__(self.df._shape, matrix._shape[-2:], validate_args)
        self._factorise(name, matrix)

    @property
    def mode(self) -> Tensor:
        excess = self.df[..., None, None] - self._event_shape[0] - 1
        return excess.masked_fill(excess <= 0, math.nan) * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        each = self.covariance_matrix.diagonal(0, -2, -1)
        return self.df[..., None, None] * (self.covariance_matrix.square() + each[..., None] * each[..., None, :])

    def _shapes(self) -> Tensor:
        """Those of the gamma numbers in Bartlett's decomposition."""
        return (self.df[..., None] - arange(self._event_shape[0], device=self.df.device)) / 2

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        squares = 2 * standard_gamma(self._shapes().expand(self._extended_shape(sample_shape)[:-1]))
        factor = self._unbroadcasted_scale_tril @ (
            self._normal(sample_shape, self.df).tril(-1) + squares.sqrt().diag_embed()
        )
        return factor @ factor.mT

    def _log_density(self, log_det: Tensor, trace: Tensor) -> Tensor:
        """From a matrix's log-determinant, and the trace of its product with the precision."""
        n = self._event_shape[0]
        scale = self._shapes().lgamma().sum(-1) + self.df * (self._half_log_det() + n * math.log(2) / 2)
        return ((self.df - n - 1) * log_det - trace) / 2 - scale - n * (n - 1) / 4 * math.log(math.pi)

    def log_prob(self, value: Tensor) -> Tensor:
        factor = linalg.cholesky(self._checked(value))
        return self._log_density(2 * _log_diagonal(factor).sum(-1), self._squared_lengths(factor).sum(-1))

    def _expected_log_prob(self, other: "Wishart") -> Tensor:
        log_det = (self._shapes().digamma() + math.log(2)).sum(-1) + 2 * self._half_log_det()
        return other._log_density(log_det, self.df * self._trace_against(other))

    def entropy(self) -> Tensor:
        return -self._expected_log_prob(self)


class LKJCholesky(Distribution):
    """Cholesky factors of correlation matrices, whose density goes as `det ** (concentration - 1)`.

    The partial correlations are independent, and each is a `Beta` over (-1, 1) (Lewandowski, Kurowicka and Joe, 2009).
    """

    arg_constraints = {"concentration": positive}
    support = constraints.corr_cholesky

    def __init__(self, dim: int, concentration: Value = 1.0, validate_args: bool | None = None) -> None:
        if dim < 2:
            raise ValueError(f"LKJCholesky: dim must be 2 or more, got {dim}")
        self.dim, (self.concentration,) = dim, broadcast_all(concentration)
        super().__init__(self.concentration._shape, (dim, dim), validate_args)

    def _by_column(self) -> tuple[Tensor, Tensor]:
        """How many partial correlations each column has, and their concentration."""
        counts = arange(self.dim - 1, 0, -1, dtype=self.concentration.dtype, device=self.concentration.device)
        return counts, self.concentration[..., None] + (counts - 1) / 2

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        columns = pad(self._by_column()[1].detach(), (0, 1)).unsqueeze(-2)
        shapes = tril_matrix_to_vec(columns.expand(self._extended_shape(sample_shape)), -1)
        return CorrCholeskyTransform()(((log_standard_gamma(shapes) - log_standard_gamma(shapes)) / 2).to(shapes.dtype))

    def log_prob(self, value: Tensor) -> Tensor:
        counts, shapes = self._by_column()
        powers = 2 * self.concentration[..., None] + counts - 3
        return (powers * _log_diagonal(self._checked(value))[..., 1:] - counts * _log_span(shapes)).sum(-1)
