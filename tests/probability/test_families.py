"""Every family agrees with SciPy and PyTorch, and its samples with its own density and moments."""

import copy
import math
import pickle

import numpy as np
import pytest
from scipy import integrate, special, stats
from tapes import watched

import microtorch as mt
from microtorch import distributions as d
from microtorch.distributions import constraints
from probability.families import COVARIANCE, FAMILIES, LOC, SCALE, WEIGHTS, array, made, with_gradients

COUNT, UNLIKELY = 20_000, 1e-4
each_family = pytest.mark.parametrize("name", FAMILIES)
STATISTICS = ["mean", "mode", "variance", "stddev", "probs", "logits", "entropy", "enumerate_support"]
STATISTICS += ["covariance_matrix", "precision_matrix", "scale_tril"]
NOT_COMPARED = {
    ("Kumaraswamy", "mode"): "PyTorch's is NaN even where there is a peak",
    ("GeneralizedPareto", "log_prob"): "PyTorch's raises in float64",
    ("GeneralizedPareto", "cdf"): "likewise",
    ("GeneralizedPareto", "icdf"): "likewise",
    ("Gamma", "cdf"): "PyTorch has no gradient for the concentration",
    ("Chi2", "cdf"): "likewise",
    ("InverseGamma", "cdf"): "likewise",
}


def close(actual, desired, tolerance=1e-9, **options):
    np.testing.assert_allclose(actual, desired, rtol=tolerance, atol=tolerance, **options)


def found(distribution, attribute, *arguments):
    """An attribute's value, or a method's result, or None if the family has none."""
    try:
        value = getattr(distribution, attribute)
        return value(*arguments) if callable(value) else value
    except (AttributeError, NotImplementedError):
        return None


def built(name, parameters):
    rest, arguments = iter(parameters), FAMILIES[name][0].items()
    return getattr(d, name.partition("-")[0])(
        **{k: next(rest) if isinstance(x, np.ndarray) else x for k, x in arguments}
    )


def test_no_family_is_left_out(torch):
    theirs = [name for name in torch.distributions.__all__ if isinstance(getattr(torch.distributions, name), type)]
    assert [name for name in torch.distributions.__all__ if not hasattr(d, name)] == []
    untested = {name for name in theirs if issubclass(getattr(d, name), d.Distribution)} - set(FAMILIES)
    assert untested == {
        "Distribution",
        "ExponentialFamily",
        "Independent",
        "MixtureSameFamily",
        "TransformedDistribution",
    }
    for name in theirs:
        module = getattr(torch.distributions, name).__module__.replace("torch", "microtorch")
        assert getattr(__import__(module, fromlist=[name]), name) is getattr(d, name)


@each_family
def test_values_and_gradients_match_pytorch(name, device, torch):
    (ours, our_leaves), (theirs, their_leaves) = made(mt, name, device=device), made(torch, name)
    for attribute in "batch_shape", "event_shape", "has_rsample", "has_enumerate_support":
        assert getattr(ours, attribute) == getattr(theirs, attribute)
    assert (ours.support.is_discrete, ours.support.event_dim) == (theirs.support.is_discrete, theirs.support.event_dim)
    x = array(ours.sample((2,)))
    assert x.dtype == array(theirs.sample()).dtype
    calls = [*[(each,) for each in STATISTICS], ("log_prob", x), ("cdf", x), ("icdf", np.array([[0.2], [0.9]]))]
    for attribute, *values in calls:
        if (name, attribute) in NOT_COMPARED or (
            wanted := found(theirs, attribute, *map(torch.tensor, values))
        ) is None:
            continue
        got = found(ours, attribute, *[mt.tensor(each, device=device) for each in values])
        assert got is not None and got.shape == wanted.shape, attribute
        pairs = zip(with_gradients(mt, got, our_leaves), with_gradients(torch, wanted, their_leaves))
        for number, (a, b) in enumerate(pairs):
            if number and (name.split("-")[0] in ("MultivariateNormal", "Wishart")) and a.ndim > 1 and a.shape[-2] == 4:
                a, b = (np.tril(g if "factor" in name else g + g.mT) for g in (a, b))  # along the valid matrices
            known = ~np.isnan(b) | (number == 0)  # PyTorch's gradient can be NaN beside a masked element
            close(a[known], b[known], 1e-6 if name in ("VonMises", "Multinomial") else 1e-8, err_msg=attribute)


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name][1]])
def test_matches_scipy(name):
    ours, twin = made(mt, name)[0], FAMILIES[name][1](*FAMILIES[name][0].values())
    x, shares = ours.sample((COUNT,)), np.array([[0.01], [0.4], [0.95]])
    few, is_discrete = x[:5], ours.support.is_discrete
    close(array(ours.log_prob(few)), (twin.logpmf if is_discrete else twin.logpdf)(array(few)))
    for got, wanted in [
        (None if name == "Cauchy" else ours.variance, twin.var()),
        (ours.mean, twin.mean()),
        (found(ours, "entropy"), twin.entropy()),
        (found(ours, "cdf", few), twin.cdf(array(few))),
        (found(ours, "icdf", mt.tensor(shares)), twin.ppf(shares)),
    ]:
        if got is not None:
            close(array(got), wanted, 1e-7)
    quantiles = twin.cdf(array(x))
    if is_discrete:  # spread over each step, which makes them uniform too
        quantiles -= np.random.default_rng(0).random(x.shape) * twin.pmf(array(x))
    assert (stats.kstest(quantiles, "uniform").pvalue > UNLIKELY).all()


def assert_mean_is(samples, wanted):
    error = 4.5 * samples.std(0) / len(samples) ** 0.5
    assert (abs(samples.mean(0) - wanted) <= error + 1e-9).all()


@pytest.mark.parametrize("name", [name for name in FAMILIES if not FAMILIES[name][1]])
def test_samples_follow_the_density(name):
    """A density that is the samples' own, and sums to one, gives their ratio to a nearby one a mean of 1."""
    ours, nearby = made(mt, name)[0], made(mt, name, change=lambda x: 0.96 * x)[0]
    x = ours.sample((COUNT // 4,))
    assert_mean_is(array((nearby.log_prob(x) - ours.log_prob(x)).exp()), 1)
    if (entropy := found(ours, "entropy")) is not None:
        assert_mean_is(-array(ours.log_prob(x)), array(entropy))
    if name == "VonMises":
        assert_mean_is(array((x - ours.mean).cos()), 1 - array(ours.variance))
    elif (mean := found(ours, "mean")) is not None and not name.startswith("Categorical"):
        assert_mean_is(array(x), array(mean))
        assert_mean_is(array((x - mean) ** 2), array(ours.variance))


@pytest.mark.parametrize("name", [name for name in FAMILIES if "Straight" not in name])
def test_the_gradient_through_samples_is_that_of_their_mean(name):
    """The other estimate of that gradient needs only the density, and the two differ by noise alone."""
    ours, leaves = made(mt, name)
    if not ours.has_rsample:
        with pytest.raises(NotImplementedError, match="rsample"):
            ours.rsample()
        return
    gaps = []
    for _ in range(20):
        x = ours.rsample((100,))
        score = x.atan().reshape(100, 3, -1)[..., 0]
        if name in ("Uniform", "Pareto", "GeneralizedPareto"):  # whose supports move, which the density cannot tell
            other = ours.icdf(mt.rand(100, 3, dtype=mt.float64)).atan()
        else:
            other = (score - score.mean(0)).detach() * ours.log_prob(x.detach())
        grads = mt.autograd.grad((score - other).mean(), leaves, retain_graph=True)
        gaps.append([array(g).sum() for g in grads])
    assert_mean_is(np.array(gaps), 0)


@pytest.mark.parametrize("shape", [0.05, 0.9, 7.0, 300.0, 1e5, 1e7])
def test_a_gamma_sample_moves_as_its_quantile_does(shape):
    a = mt.full((50,), shape, dtype=mt.float64, requires_grad=True)
    x = d.Gamma(a, 1).rsample()
    (slope,) = mt.autograd.grad(x.sum(), a, create_graph=True)
    above, below = (special.gammaincinv(shape * k, special.gammainc(shape, array(x))) for k in (1 + 1e-6, 1 - 1e-6))
    np.testing.assert_allclose(array(slope), (above - below) / (2e-6 * shape), rtol=1e-6)
    if 0.1 < shape < 10:
        above, below = (special.gammaincinv(shape + h, special.gammainc(shape, array(x))) for h in (1e-3, -1e-3))
        close(array(mt.autograd.grad(slope.sum(), a)[0]), (above - 2 * array(x) + below) * 1e6, 1e-5)


@each_family
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_shapes_dtypes_expanding_and_copies(name, dtype, device):
    if dtype == "bfloat16" and ("Multivariate" in name or name == "Wishart"):
        pytest.skip("matrices are not factorised in 16 bits")
    ours = made(mt, name, dtype, device, validate_args=dtype == "float32")[0]
    lazy = [each for each in ("probs", "logits", "covariance_matrix", "scale_tril") if found(ours, each) is not None]
    wide, event = ours.expand((2, 3)), tuple(ours.event_shape)
    assert type(wide) is type(ours) and wide.batch_shape == (2, 3) and ours.batch_shape == (3,)
    assert all(getattr(wide, each).shape == (2, *getattr(ours, each).shape) for each in lazy)
    for shape in (), (5, 1), (0,):
        x = wide.sample(shape)
        assert x.shape == (*shape, 2, 3, *event) and not x.requires_grad
        assert x.dtype is (mt.int64 if name.startswith("Categorical") else getattr(mt, dtype))
        assert wide.log_prob(x).shape == (*shape, 2, 3) and wide.log_prob(x).dtype is getattr(mt, dtype)
        mt.testing.assert_close(wide.log_prob(x), ours.log_prob(x), equal_nan=dtype == "bfloat16")
    for attribute, rest in ("mean", event), ("variance", event), ("mode", event), ("entropy", ()):
        assert (value := found(wide, attribute)) is None or value.shape == (2, 3, *rest), attribute
    x = ours.sample()
    assert repr(ours).startswith(type(ours).__name__) and ours.support.check(x).shape == (3,)
    mt.testing.assert_close(pickle.loads(pickle.dumps(ours)).log_prob(x), ours.log_prob(x), equal_nan=True)


@each_family
def test_all_of_it_is_calls_that_replay_and_read_no_value(name):
    _, leaves = made(mt, name)

    def run(*parameters):
        ours = built(name, parameters)
        return ours.log_prob(ours.sample((2,)))

    others, tape = made(mt, name, change=lambda x: 0.9 * x)[1], watched(lambda: run(*leaves))
    mt.manual_seed(1)
    replayed = tape.replay(zip(leaves, others))(tape.result)
    mt.manual_seed(1)
    assert replayed.equal(run(*others))
    with pytest.raises(RuntimeError, match=r"expected a valid"):
        tape.replay((x, x * math.nan) for x in leaves)


@each_family
def test_bad_parameters_and_values_are_refused(name):
    with pytest.raises(ValueError, match="to satisfy the constraint"):
        made(mt, name, change=lambda x: x * np.nan)
    ours = made(mt, name)[0]
    x = ours.sample((2,))
    with pytest.raises(ValueError, match="expected value"):
        ours.log_prob(x * math.nan)
    with pytest.raises(ValueError, match="does not fit"):
        ours.log_prob(x[:, :2])
    with pytest.raises(ValueError, match="must be a Tensor"):
        ours.log_prob(1.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: d.Normal(0, 0),
        lambda: d.Normal([0], 1),
        lambda: d.Uniform(1, 1),
        lambda: d.Bernoulli(),
        lambda: d.Bernoulli(0.5, 0.5),
        lambda: d.Bernoulli(0.5).log_prob(mt.tensor(0.5)),
        lambda: d.Geometric(0.0),
        lambda: d.Binomial(2.5, 0.5),
        lambda: d.Categorical(mt.tensor(1.0)),
        lambda: d.Categorical(mt.tensor([-1.0, 2])),
        lambda: d.Categorical(logits=mt.full((2,), -math.inf)),
        lambda: d.Categorical(mt.ones(2)).log_prob(mt.tensor(2)),
        lambda: d.MultivariateNormal(mt.zeros(2), mt.ones(2, 2)),
        lambda: d.MultivariateNormal(mt.zeros(2), mt.eye(3)),
        lambda: d.MultivariateNormal(mt.zeros(2), scale_tril=mt.ones(2, 2)),
        lambda: d.Wishart(1, mt.eye(2)),
        lambda: d.Independent(d.Normal(0, 1), 1),
        lambda: d.MixtureSameFamily(d.Categorical(mt.ones(2)), d.Normal(mt.zeros(3), 1)),
        lambda: d.TransformedDistribution(d.Normal(0, 1), d.StickBreakingTransform()),
    ],
)
def test_what_makes_no_sense_is_refused(make):
    with pytest.raises(ValueError):
        make()


def test_validation_can_be_switched_off(monkeypatch):
    assert d.Normal(0, -1, validate_args=False).scale == -1
    monkeypatch.setattr(d.Distribution, "_validate_args", True)
    d.Distribution.set_default_validate_args(False)
    assert not any(call[0].inspects for call in watched(lambda: d.Normal(0, -1).log_prob(mt.zeros(1))).calls)
    with pytest.raises(ValueError):
        d.Normal(0, -1, validate_args=True)


def test_masked_classes_are_never_drawn_and_leave_gradients_finite():
    logits = mt.tensor([0.3, -math.inf, 1.0], requires_grad=True)
    ours, other = d.Categorical(logits=logits), d.Categorical(logits=mt.zeros(3))
    assert (ours.sample((1000,)) != 1).all()
    close(ours.entropy().item(), stats.entropy(special.softmax([0.3, 1])), 1e-6)
    (ours.entropy() + ours.log_prob(mt.tensor(2)) + d.kl_divergence(ours, other)).backward()
    assert logits.grad.isfinite().all() and logits.grad[1] == 0


def test_the_ends_of_the_range():
    sure = d.Bernoulli(logits=mt.tensor([-math.inf, math.inf]))
    assert sure.log_prob(mt.tensor([[0.0], [1]])).tolist() == [[0, -math.inf], [-math.inf, 0]]
    assert sure.entropy().tolist() == [0, 0] and d.Geometric(1.0).log_prob(mt.tensor(0.0)) == 0
    assert d.Poisson(0.0).log_prob(mt.tensor(0.0)) == 0 and d.NegativeBinomial(0, 0.5).sample() == 0
    assert d.Categorical(mt.rand(8, 100_000)).sample().shape == (8,)
    assert d.Categorical(mt.ones(0, 3)).sample((2,)).shape == (2, 0)
    for whole in d.Gamma(mt.tensor(2), 1.0), d.VonMises(mt.tensor(0), 1.0):
        with pytest.raises(NotImplementedError, match="floating-point"):
            whole.sample()
    tiny = d.Beta(1e-3, 3e-3)
    x = tiny.sample((COUNT,))
    assert tiny.log_prob(x).isfinite().all() and abs(x.mean() - 0.25) < 0.02
    x = d.Dirichlet(mt.full((3,), 1e-4)).sample((1000,))
    assert constraints.simplex.check(x).all() and (x.amax(-1) > 0.9).float().mean() > 0.99
    close(d.Kumaraswamy(2, 3).mode.item(), 0.2**0.5, 1e-6)


@pytest.mark.parametrize("logit", [-200, -0.26, -0.24, -1e-4, 0, 2e-3, 0.2, 3, 200])
def test_the_continuous_bernoulli_is_accurate_everywhere(logit):
    def integral(weight, end=1):
        return integrate.quad(lambda x: weight(x) * math.exp(logit * x - max(logit, 0)), 0, end, epsabs=0)[0]

    logits = mt.tensor(float(logit), dtype=mt.float64, requires_grad=True)
    ours, total = d.ContinuousBernoulli(logits=logits), integral(lambda x: 1)
    mean = integral(lambda x: x) / total
    variance, median = integral(lambda x: (x - mean) ** 2) / total, ours.icdf(mt.tensor(0.5).double())
    slope = mt.autograd.grad(ours.mean, logits)[0]
    close([x.item() for x in (ours.mean, ours.variance, slope, ours.cdf(median))], [mean, variance, variance, 0.5])
    close(integral(lambda x: 1, median.item()) / total, 0.5)


COMPOUNDS = {
    "independent": lambda t, x, s: t.Independent(t.Normal(x, s), 1),
    "mixture": lambda t, x, s: t.MixtureSameFamily(t.Categorical(s), t.Normal(x, s)),
    "mixture with shared weights": lambda t, x, s: t.MixtureSameFamily(t.Categorical(s[0]), t.Laplace(x, s)),
    "mixture of vectors": lambda t, x, s: t.MixtureSameFamily(t.Categorical(s[:, 0]), t.Independent(t.Normal(x, s), 1)),
    "squashed": lambda t, x, s: t.TransformedDistribution(t.Normal(x / 5, s / 5), [t.TanhTransform(cache_size=1)]),
    "falling": lambda t, x, s: t.TransformedDistribution(
        t.Gumbel(x[0], 1), [t.AffineTransform(x, -s), t.SoftplusTransform()]
    ),
    "regrouped": lambda t, x, s: t.TransformedDistribution(
        t.Normal(x, s), [t.ExpTransform(), t.AffineTransform(1, 2, 1)]
    ),
    "reshaped": lambda t, x, s: t.TransformedDistribution(t.Normal(x, s), t.ReshapeTransform((4,), (2, 2))),
}


@pytest.mark.parametrize("name", COMPOUNDS)
def test_distributions_made_from_others(name, torch):
    results, x = [], None
    for t in mt, torch:
        leaves = [t.tensor(each, requires_grad=True) for each in (WEIGHTS - 2, WEIGHTS[::-1].copy())]
        one = COMPOUNDS[name](t.distributions, *leaves)
        x = array(one.sample((2,))) if x is None else x
        wide = one.expand((2, *one.batch_shape))
        assert wide.sample((5,)).shape == (5, *x.shape)
        parts = [wide.log_prob(t.tensor(x)), *(found(one, each) for each in ("mean", "variance", "entropy"))]
        parts += [] if one.event_shape else [one.cdf(t.tensor(x)), found(one, "icdf", t.tensor(0.25).double())]
        results.append([each for part in parts if part is not None for each in with_gradients(t, part, leaves)])
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs, 1e-8, strict=True)


def test_a_mixtures_samples_follow_it():
    ours = d.MixtureSameFamily(
        d.Categorical(mt.tensor(WEIGHTS[:2, :3])), d.Normal(mt.tensor(3 * LOC), mt.tensor(SCALE))
    )
    assert (stats.kstest(array(ours.cdf(ours.sample((COUNT,)))), "uniform").pvalue > UNLIKELY).all()


def test_vectors_and_matrices_match_scipy():
    x, matrix, covariance = WEIGHTS[0], COVARIANCE[1], COVARIANCE[0]
    for ours, twin, value in [
        (
            d.MultivariateNormal(mt.tensor(x / 2), mt.tensor(covariance)),
            stats.multivariate_normal(x / 2, covariance),
            x,
        ),
        (d.Wishart(6.5, mt.tensor(covariance)), stats.wishart(6.5, covariance), matrix),
        (d.Dirichlet(mt.tensor(WEIGHTS[2])), stats.dirichlet(WEIGHTS[2]), x / 10),
    ]:
        close([ours.log_prob(mt.tensor(value)).item(), ours.entropy().item()], [twin.logpdf(value), twin.entropy()])


@pytest.mark.parametrize("name", ["Normal", "Categorical-logits", "Beta", "ContinuousBernoulli", "Multinomial"])
def test_on_each_backend(name, each_backend):
    (ours, leaves), (plain, plain_leaves) = made(mt, name, device=each_backend), made(mt, name)
    x = ours.sample((4,))
    assert x.device.type == each_backend
    close(
        *(np.concatenate([g.ravel() for g in with_gradients(mt, one.log_prob(y) + one.entropy(), tensors)])
        for one, y, tensors in [(ours, x, leaves), (plain, x.cpu(), plain_leaves)])
    )  # fmt: skip


@each_family
def test_under_vmap_and_in_forward_mode(name):
    ours, leaves = made(mt, name)
    x, last = ours.sample((2,)), leaves[-1]

    def log_prob(parameter, value):
        return built(name, [*leaves[:-1], parameter]).log_prob(value)

    mt.testing.assert_close(mt.func.vmap(log_prob)(mt.stack([last, last]), x), ours.log_prob(x))
    slope = mt.func.jvp(lambda parameter: log_prob(parameter, x).sum(), (last,), (last,))[1]
    mt.testing.assert_close(slope, (mt.autograd.grad(ours.log_prob(x).sum(), last)[0] * last).sum())
    with pytest.raises(ValueError, match="to satisfy the constraint"):
        mt.func.vmap(log_prob)(mt.stack([last, last * math.nan]), x)


def test_a_policy_exports_to_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")

    class Policy(mt.nn.Module):
        def forward(self, x):
            choices = d.Categorical(logits=x)
            return choices.mode, choices.entropy(), d.Normal(x, x.exp()).log_prob(2 * x)

    mt.onnx.export(Policy(), (mt.zeros(2, 3),), tmp_path / "policy.onnx", input_names=["x"])
    x = mt.randn(2, 3)
    for got, wanted in zip(runtime.InferenceSession(tmp_path / "policy.onnx").run(None, {"x": array(x)}), Policy()(x)):
        close(got, array(wanted), 1e-5)


def test_a_lazy_parameter_keeps_its_history_though_first_used_to_sample():
    ours = d.Categorical(logits=mt.zeros(3, requires_grad=True))
    with mt.no_grad():
        ours.sample()
    assert ours.probs.requires_grad


def test_a_users_own_families():
    class Waiting(d.ExponentialFamily):
        arg_constraints, support, _mean_carrier_measure = {"rate": constraints.positive}, constraints.positive, 0
        _natural_params = property(lambda self: (-self.rate,))

        def __init__(self, rate):
            self.rate = rate
            super().__init__(rate.shape)

        def _log_normalizer(self, x):
            return -(-x).log()

    class Shifted(d.Normal):
        def __init__(self, loc):
            super().__init__(loc + 1, 1)

    class Bare(d.Distribution):
        pass

    rate = mt.tensor(SCALE, requires_grad=True)
    for use in (lambda kind: kind(rate).entropy()), (lambda kind: d.kl_divergence(kind(rate), kind(rate**2))):
        close(*(with_gradients(mt, use(kind), [rate]) for kind in (Waiting, d.Exponential)))
    for each in Waiting(rate), Shifted(rate):
        with pytest.raises(NotImplementedError, match="expand"):
            each.expand((2, 3))
    with pytest.warns(UserWarning, match="Bare has no arg_constraints"):
        assert copy.deepcopy(Bare()).batch_shape == ()


def test_the_example_learns_to_balance_the_pole():
    pytest.importorskip("gymnasium")
    import train_cartpole

    assert train_cartpole.train(rounds=60, seed=0) >= 475


def test_a_generalised_pareto_that_is_uniform_has_its_density_at_both_ends():
    np.testing.assert_allclose(array(d.GeneralizedPareto(0, 2, -1).log_prob(mt.tensor([0, 1, 2.0]))), -math.log(2))
