"""Transforms invert, have the Jacobians that autograd finds, and agree with PyTorch. So do the constraints."""

import math

import numpy as np
import pytest

import microtorch as mt
from microtorch import distributions as d
from probability.families import COVARIANCE, array, with_gradients
from probability.test_families import close

X = np.random.default_rng(0).normal(size=(2, 3, 3))
TRANSFORMS = {
    "exp": lambda t, s: t.ExpTransform(),
    "sigmoid": lambda t, s: t.SigmoidTransform(),
    "softplus": lambda t, s: t.SoftplusTransform(),
    "tanh": lambda t, s: t.TanhTransform(),
    "affine": lambda t, s: t.AffineTransform(1, -2.5),
    "affine vectors": lambda t, s: t.AffineTransform(s, s - 1, event_dim=1),
    "power": lambda t, s: t.ComposeTransform([t.ExpTransform(), t.PowerTransform(s)]),
    "inverse": lambda t, s: t.ComposeTransform([t.ExpTransform(), t.SoftplusTransform().inv], cache_size=1),
    "cdf": lambda t, s: t.CumulativeDistributionTransform(t.Normal(s, 2)),
    "independent": lambda t, s: t.IndependentTransform(t.TanhTransform(), 2),
    "reshape": lambda t, s: t.ComposeTransform([t.ReshapeTransform((3, 3), (9,)), t.SigmoidTransform()]),
    "cat": lambda t, s: t.CatTransform([t.ExpTransform(), t.AffineTransform(0, 3)], -1, [1, 2]),
    "cat within events": lambda t, s: t.CatTransform([t.AffineTransform(0, k, 1) for k in (2, 3)], -1, [1, 2]),
    "stack": lambda t, s: t.StackTransform([t.ExpTransform(), t.TanhTransform()]),
    "stick breaking": lambda t, s: t.StickBreakingTransform(),
    "correlation": lambda t, s: t.CorrCholeskyTransform(),
    "abs": lambda t, s: t.AbsTransform(),
    "softmax": lambda t, s: t.SoftmaxTransform(),
    "lower": lambda t, s: t.LowerCholeskyTransform(),
    "positive definite": lambda t, s: t.PositiveDefiniteTransform(),
}
FREE_PART = {"stick breaking": lambda y: y[..., :-1], "correlation": lambda y: d.utils.tril_matrix_to_vec(y, -1)}


def made(t, name):
    return TRANSFORMS[name](t.distributions, t.tensor([0.5, -1.5, 2.0], dtype=t.float64))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_inverse_shapes_and_jacobian(name):
    transform, x = made(mt, name), mt.tensor(X)
    y = transform(x)
    assert transform.codomain.check(y).all() and transform == transform.inv.inv != d.ReshapeTransform((), ())
    assert transform.forward_shape(x.shape) == y.shape and transform.inverse_shape(y.shape) == x.shape
    close(array(transform(transform.inv(y.clone()))), array(y))
    if transform.bijective:
        close(array(transform.inv(y.clone())), X)
        jacobian = mt.autograd.functional.jacobian(lambda x: FREE_PART.get(name, mt.clone)(transform(x)), x)
        stretch = transform.log_abs_det_jacobian(x, y)
        assert stretch.shape == x.shape[: 3 - transform.domain.event_dim]
        close(stretch.sum().item(), np.linalg.slogdet(array(jacobian).reshape(18, 18))[1])
        close(array(transform.inv.log_abs_det_jacobian(y, x)), -array(stretch))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_matches_pytorch(name, torch):
    results = []
    for t in mt, torch:
        transform, x = made(t, name), t.tensor(X, requires_grad=True)
        parts = [y := transform(x), transform.inv(y + 0)]
        parts += [transform.log_abs_det_jacobian(x, y)] if transform.bijective else []
        ranks = np.array([transform.domain.event_dim, transform.codomain.event_dim])
        results.append([ranks, *(each for part in parts for each in with_gradients(t, part, [x]))])
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs, 1e-8, strict=True)


def test_a_cache_inverts_what_rounding_has_lost():
    x, plain = mt.tensor([30.0]), d.ComposeTransform([d.TanhTransform(), d.AffineTransform(0, 2)])
    cached = plain.with_cache()
    assert cached.inv(cached(x)) is x and plain.inv(plain(x)) == math.inf and cached == plain
    squashed = d.TransformedDistribution(d.Normal(30, 1), cached)
    assert squashed.log_prob(squashed.rsample()).isfinite()


def test_a_users_own_transform():
    class Doubling(d.Transform):
        domain = codomain = d.constraints.real
        bijective, sign = True, 1

        def _call(self, x):
            return 2 * x

        def _inverse(self, y):
            return y / 2

        def log_abs_det_jacobian(self, x, y):
            return mt.full_like(x, math.log(2))

    ours, x = d.TransformedDistribution(d.Normal(0, 1), Doubling()), mt.tensor([0.3, 0.9])
    for method in "log_prob", "cdf", "icdf":
        mt.testing.assert_close(getattr(ours, method)(x), getattr(d.Normal(0, 2), method)(x))
    assert Doubling() != Doubling()


PLAIN = """boolean corr_cholesky lower_cholesky lower_triangular nonnegative nonnegative_integer one_hot positive
positive_definite positive_integer positive_semidefinite real real_vector simplex square symmetric unit_interval"""
CONSTRAINTS = {name: lambda c, name=name: getattr(c, name) for name in PLAIN.split()} | {
    "greater_than": lambda c: c.greater_than(1),
    "greater_than_eq": lambda c: c.greater_than_eq(1),
    "less_than": lambda c: c.less_than(1),
    "interval": lambda c: c.interval(-1, 1),
    "half_open_interval": lambda c: c.half_open_interval(0, 1),
    "integer_interval": lambda c: c.integer_interval(0, 2),
    "multinomial": lambda c: c.multinomial(2),
    "independent": lambda c: c.independent(c.simplex, 1),
    "cat": lambda c: c.cat([c.positive, c.real], -1, [1, 2]),
    "stack": lambda c: c.stack([c.positive, c.real, c.unit_interval], 1),
}
VALUES = np.array(
    [*X, np.eye(3), np.eye(3) + 1, -np.eye(3), np.tril(X[0]), np.full((3, 3), 1 / 3), COVARIANCE[0, :3, :3]]
)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_constraints_and_their_transforms_match_pytorch(name, torch):
    ours, theirs = (CONSTRAINTS[name](t.distributions.constraints) for t in (mt, torch))
    assert (ours.event_dim, ours.is_discrete) == (theirs.event_dim, theirs.is_discrete)
    assert repr(ours).startswith(repr(theirs).removesuffix("()"))
    values = VALUES[:-2] if name == "positive_semidefinite" else VALUES  # where rounding decides for a singular matrix
    assert ours.check(mt.tensor(values)).tolist() == (
        [theirs.check(x).tolist() for x in torch.tensor(values)]  # one by one, or an asymmetric matrix hides the rest
        if "definite" in name
        else theirs.check(torch.tensor(values)).tolist()
    )
    for registry in "biject_to", "transform_to":
        try:
            wanted = getattr(torch.distributions, registry)(theirs)(torch.tensor(X))
        except NotImplementedError:
            with pytest.raises(NotImplementedError, match="no transform"):
                getattr(d, registry)(ours)
        else:
            close(array(got := getattr(d, registry)(ours)(mt.tensor(X))), array(wanted))
            assert ours.check(got).all()


def test_dependent_constraints():
    class Above:
        @d.constraints.dependent_property(is_discrete=False, event_dim=0)
        def support(self):
            return d.constraints.greater_than(2)

    assert d.constraints.is_dependent(Above.support) and Above.support.event_dim == 0
    assert not d.constraints.is_dependent(Above().support) and d.constraints.dependent(event_dim=1).event_dim == 1
