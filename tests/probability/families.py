"""Each family of distributions, with parameters for a batch of three, and SciPy's twin where it has one."""

import numpy as np
from scipy import stats

LOC, SCALE, SHAPE = np.array([-0.7, 0.2, 1.5]), np.array([0.6, 1.3, 2.1]), np.array([0.8, 2.5, 6.0])
PROBS, LOGITS = np.array([0.15, 0.55, 0.9]), np.array([-2.0, 0.1, 1.2])
WEIGHTS = np.array([[1.0, 2, 3, 4], [5, 1, 1, 2], [0.5, 3, 2, 0.7]])
FACTOR = np.random.default_rng(0).normal(size=(3, 4, 2))
COVARIANCE = FACTOR @ FACTOR.mT + np.eye(4)

# By name: the class, its arguments, and a function of the same that gives SciPy's distribution.
FAMILIES = {
    "Normal": ({"loc": LOC, "scale": SCALE}, stats.norm),
    "Laplace": ({"loc": LOC, "scale": SCALE}, stats.laplace),
    "Cauchy": ({"loc": LOC, "scale": SCALE}, stats.cauchy),
    "Gumbel": ({"loc": LOC, "scale": SCALE}, stats.gumbel_r),
    "Uniform": ({"low": LOC, "high": LOC + SCALE}, lambda low, high: stats.uniform(low, high - low)),
    "Exponential": ({"rate": SCALE}, lambda rate: stats.expon(scale=1 / rate)),
    "Weibull": ({"scale": SCALE, "concentration": SHAPE + 1}, lambda s, c: stats.weibull_min(c, scale=s)),
    "Pareto": ({"scale": SCALE, "alpha": SHAPE + 2}, lambda s, a: stats.pareto(a, scale=s)),
    "GeneralizedPareto": (
        {"loc": LOC, "scale": SCALE, "concentration": np.array([-0.4, 0.05, 0.3])},
        lambda m, s, c: stats.genpareto(c, m, s),
    ),
    "Kumaraswamy": ({"concentration1": SHAPE, "concentration0": SCALE}, None),
    "VonMises": ({"loc": LOC, "concentration": SHAPE}, None),
    "Gamma": ({"concentration": SHAPE, "rate": SCALE}, lambda a, r: stats.gamma(a, scale=1 / r)),
    "Chi2": ({"df": SHAPE}, stats.chi2),
    "InverseGamma": ({"concentration": SHAPE + 2, "rate": SCALE}, lambda a, r: stats.invgamma(a, scale=r)),
    "Beta": ({"concentration1": SHAPE, "concentration0": SCALE}, stats.beta),
    "StudentT": ({"df": SHAPE + 2, "loc": LOC, "scale": SCALE}, stats.t),
    "FisherSnedecor": ({"df1": SHAPE + 2, "df2": SCALE + 5}, stats.f),
    "LogNormal": ({"loc": LOC, "scale": SCALE}, lambda m, s: stats.lognorm(s, scale=np.exp(m))),
    "HalfNormal": ({"scale": SCALE}, lambda s: stats.halfnorm(scale=s)),
    "HalfCauchy": ({"scale": SCALE}, lambda s: stats.halfcauchy(scale=s)),
    "ContinuousBernoulli": ({"probs": PROBS}, None),
    "ContinuousBernoulli-logits": ({"logits": -SCALE / 3}, lambda t: stats.truncexpon(-t, scale=-1 / t)),
    "RelaxedBernoulli": ({"temperature": np.array(0.7), "probs": PROBS}, None),
    "Bernoulli": ({"probs": PROBS}, stats.bernoulli),
    "Bernoulli-logits": ({"logits": LOGITS}, lambda t: stats.bernoulli(stats.logistic.cdf(t))),
    "Binomial": ({"total_count": 7, "probs": PROBS}, stats.binom),
    "Binomial-logits": ({"total_count": 5, "logits": LOGITS}, lambda n, t: stats.binom(n, stats.logistic.cdf(t))),
    "NegativeBinomial": ({"total_count": SHAPE, "probs": PROBS}, lambda n, p: stats.nbinom(n, 1 - p)),
    "Geometric": ({"probs": PROBS}, lambda p: stats.geom(p, loc=-1)),
    "Geometric-logits": ({"logits": LOGITS}, lambda t: stats.geom(stats.logistic.cdf(t), loc=-1)),
    "Poisson": ({"rate": SHAPE + 0.1}, stats.poisson),
    "Categorical": ({"probs": WEIGHTS}, None),
    "Categorical-logits": ({"logits": WEIGHTS / 2}, None),
    "OneHotCategorical": ({"probs": WEIGHTS}, None),
    "OneHotCategoricalStraightThrough": ({"logits": WEIGHTS / 2}, None),
    "Multinomial": ({"total_count": 6, "probs": WEIGHTS}, None),
    "RelaxedOneHotCategorical": ({"temperature": np.array(0.7), "logits": WEIGHTS / 2}, None),
    "Dirichlet": ({"concentration": WEIGHTS}, None),
    "LogisticNormal": ({"loc": WEIGHTS / 5, "scale": WEIGHTS[::-1] / 4}, None),
    "MultivariateNormal": ({"loc": WEIGHTS, "covariance_matrix": COVARIANCE}, None),
    "MultivariateNormal-precision": ({"loc": WEIGHTS[0], "precision_matrix": COVARIANCE}, None),
    "MultivariateNormal-factor": ({"loc": WEIGHTS, "scale_tril": np.linalg.cholesky(COVARIANCE[0])}, None),
    "LowRankMultivariateNormal": ({"loc": WEIGHTS, "cov_factor": FACTOR, "cov_diag": WEIGHTS[1]}, None),
    "Wishart": ({"df": SHAPE + 5, "covariance_matrix": COVARIANCE}, None),
    "LKJCholesky": ({"dim": 4, "concentration": SHAPE}, None),
}


def made(t, name, dtype="float64", device="cpu", change=lambda x: x, **options):
    """The distribution in a library, and its parameters, which require grad."""
    arguments = {
        key: t.tensor(np.array(change(x)), dtype=getattr(t, dtype), device=device, requires_grad=True)
        if isinstance(x, np.ndarray)
        else x
        for key, x in FAMILIES[name][0].items()
    }
    leaves = [x for x in arguments.values() if isinstance(x, t.Tensor)]
    return getattr(t.distributions, name.partition("-")[0])(**arguments, **options), leaves


def array(x):
    return x.detach().cpu().numpy()


def with_gradients(t, result, leaves):
    """A result, then the gradients of a weighted sum of its finite elements."""
    weights = t.tensor(np.random.default_rng(1).normal(size=tuple(result.shape)), device=result.device)
    total = (result * weights)[result.isfinite()].sum()
    grads = t.autograd.grad(total, leaves, retain_graph=True, allow_unused=True) if total.requires_grad else []
    grads = grads or [None] * len(leaves)
    return [array(result), *(np.zeros(tuple(x.shape)) if g is None else array(g) for x, g in zip(leaves, grads))]
