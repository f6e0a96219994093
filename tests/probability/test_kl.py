"""Divergences agree with integrals of the densities, and with PyTorch."""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate

import microtorch as mt
from microtorch import distributions as d
from probability.families import FAMILIES, array, made, with_gradients
from probability.test_families import assert_mean_is, close

# The ranges of these lie inside one another in some pairs, and not in others.
SCALARS = {
    "Normal": [(0.4, 0.8), (-1, 2)],
    "Laplace": [(0.4, 0.8), (-1, 2)],
    "Gumbel": [(0.4, 0.8), (-1, 2)],
    "Cauchy": [(0.4, 0.8), (-1, 2)],
    "Exponential": [(0.7,), (2,)],
    "Gamma": [(1.5, 0.7), (3, 2)],
    "InverseGamma": [(3, 0.7), (4, 2)],
    "Weibull": [(1.5, 2), (2, 1.2)],
    "LogNormal": [(0.4, 0.5), (-1, 0.7)],
    "HalfNormal": [(0.7,), (2,)],
    "Pareto": [(0.1, 5), (0.5, 7)],
    "Beta": [(1.5, 2), (3, 1.2)],
    "ContinuousBernoulli": [(0.3,), (0.8,)],
    "Uniform": [(0.2, 0.7), (-1, 3)],
}


def has_rule(t, p, q):
    try:
        t.distributions.kl_divergence(p, q)
    except NotImplementedError:
        return False
    return True


def scalar(t, name, parameters):
    return getattr(t.distributions, name)(*(t.tensor(x, dtype=t.float64) for x in parameters))


def ends(distribution):
    support = distribution.support
    return float(getattr(support, "lower_bound", -math.inf)), float(getattr(support, "upper_bound", math.inf))


def by_quadrature(p, q):
    (low, high), (least, most) = ends(p), ends(q)
    if low < least or high > most:
        return math.inf
    # The trapezoid rule, after a change of variable that flattens the ends and draws in the tails.
    x = np.sinh(np.linspace(-1, 1, 20_001) * (25 if isinstance(p, d.Cauchy) else 5.5))
    x = mt.tensor(
        x
        if low == -math.inf
        else low + np.exp(x / 4)
        if high == math.inf
        else low + (high - low) / (1 + np.exp(-x / 4))
    )
    logs = p.log_prob(x)
    return integrate.trapezoid(array((logs.exp() * (logs - q.log_prob(x))).where(logs > -200, 0)), array(x))


@pytest.mark.parametrize("name", SCALARS)
def test_agrees_with_quadrature(name):
    count = 0
    for other in SCALARS:
        for a, b in itertools.product(SCALARS[name], SCALARS[other]):
            if has_rule(mt, p := scalar(mt, name, a), q := scalar(mt, other, b)):
                close(d.kl_divergence(p, q).item(), by_quadrature(p, q), 1e-5, err_msg=f"{p} and {q}")
                count += 1
    assert count >= 4


def test_has_every_pair_that_pytorch_has(torch):
    for p, q in torch.distributions.kl._KL_REGISTRY:
        if p.__name__ in FAMILIES:
            assert has_rule(mt, made(mt, p.__name__)[0], made(mt, q.__name__)[0]), (p, q)


OTHERS = "Bernoulli Binomial Geometric Poisson Categorical OneHotCategorical Dirichlet MultivariateNormal Wishart"
GAUSSIANS = [name for name in FAMILIES if "MultivariateNormal" in name]
PAIRS = [(name, name) for name in FAMILIES if name.partition("-")[0] in OTHERS.split() and name not in GAUSSIANS]
PAIRS += [*itertools.product(GAUSSIANS[2:], GAUSSIANS), ("Bernoulli", "Poisson"), ("Categorical", "Categorical-logits")]
UNLIKE = {"Weibull": "PyTorch needs the parameters to be equal", "Wishart": "PyTorch's disagrees with sampling"}


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_agrees_with_sampling(first, second):
    p, q = made(mt, first)[0], made(mt, second, change=lambda x: 0.85 * x ** (1.5 if "Categ" in second else 1))[0]
    x = p.sample((4000,))
    assert_mean_is(array(p.log_prob(x) - q.log_prob(x)), array(d.kl_divergence(p, q)))


@pytest.mark.parametrize(
    ("first", "second"), [pair for pair in [*PAIRS, *zip(SCALARS, SCALARS)] if pair[0] not in UNLIKE]
)
def test_values_and_gradients_match_pytorch(first, second, torch):
    results = []
    for t in mt, torch:
        (p, leaves), (q, _) = made(t, first), made(t, second, change=lambda x: 0.85 * x)
        divergence = t.distributions.kl_divergence(p.expand((2, 3)), q.expand((2, 3)))
        results.append(with_gradients(t, divergence, leaves))
    for ours, theirs in zip(*results, strict=True):
        close(*(np.tril(x) if x.shape == (4, 4) else x for x in (ours, theirs)), 1e-8, strict=True)


def test_outcomes_that_one_side_rules_out():
    p, q = mt.tensor([0, 1, 0.5, 0.5]), mt.tensor([0.0, 1, 0, 1])
    for make in d.Bernoulli, lambda x: d.Categorical(mt.stack([x, 1 - x], -1)):
        assert d.kl_divergence(make(p), make(q)).tolist() == [0, 0, math.inf, math.inf]
    close(d.kl_divergence(d.Bernoulli(0.5), d.Bernoulli(logits=200.0)).item(), 100 - math.log(2), 1e-6)
    assert d.kl_divergence(d.Binomial(3, 0.5), d.Binomial(2, 0.5)) == math.inf
    with pytest.raises(RuntimeError, match="more trials"):
        d.kl_divergence(d.Binomial(2, 0.5), d.Binomial(3, 0.5))


def test_the_nearest_rule_is_used():
    class Wide(d.Normal):
        pass

    normal, wide = d.Normal(mt.zeros(2), 1), Wide(mt.zeros(2), 2)
    each = d.kl_divergence(normal, wide)
    assert d.kl_divergence(d.Independent(normal, 1), d.Independent(wide, 1)) == each.sum() > 0
    d.register_kl(Wide, d.Normal)(lambda p, q: "first")
    d.register_kl(d.Normal, Wide)(lambda p, q: "second")
    assert d.kl_divergence(normal, wide) == "second"
    with pytest.warns(RuntimeWarning, match="two rules"):
        assert d.kl_divergence(wide, wide) == "first"
    for p, q in (normal, d.Poisson(1)), (d.LogNormal(0, 1), d.HalfNormal(1)), (d.StudentT(1), d.StudentT(2)):
        with pytest.raises(NotImplementedError, match="no rule for"):
            d.kl_divergence(p, q)
