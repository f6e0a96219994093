"""Random functions follow their distributions, and their generators."""

import copy
import itertools

import numpy as np
import pytest
from scipy import stats

import microtorch

COUNT, UNLIKELY = 20_000, 1e-4
CONTINUOUS = {
    "rand": (lambda x, **g: microtorch.rand_like(x, **g), stats.uniform()),
    "randn": (lambda x, **g: microtorch.randn_like(x, **g), stats.norm()),
    "normal": (lambda x, **g: microtorch.normal(x + 1, 3, **g), stats.norm(1, 3)),
    "uniform_": (lambda x, **g: x.uniform_(-1, 3, **g), stats.uniform(-1, 4)),
    "normal_": (lambda x, **g: x.normal_(2, 0.5, **g), stats.norm(2, 0.5)),
    "exponential_": (lambda x, **g: x.exponential_(4, **g), stats.expon(scale=0.25)),
    "cauchy_": (lambda x, **g: x.cauchy_(1, 3, **g), stats.cauchy(1, 3)),
    "log_normal_": (lambda x, **g: x.log_normal_(1, 0.5, **g), stats.lognorm(0.5, scale=np.e)),
}
DISCRETE = {
    "randint": (lambda x, **g: microtorch.randint_like(x, 4, **g), [0.25] * 4),
    "random_": (lambda x, **g: x.random_(2, **g), [0.5] * 2),
    "randperm": (lambda x, **g: microtorch.randperm(2 * COUNT, device=x.device, **g)[:COUNT] % 2, [0.5] * 2),
    "bernoulli": (lambda x, **g: microtorch.bernoulli(x + 0.2, **g), [0.8, 0.2]),
    "bernoulli_": (lambda x, **g: x.bernoulli_(0.7, **g), [0.3, 0.7]),
    "geometric_": (lambda x, **g: x.long().geometric_(0.4, **g).clamp(max=3) - 1, [0.4, 0.24, 0.36]),
    "poisson": (lambda x, **g: microtorch.poisson(x + 1, **g).clamp(max=2), [1 / np.e, 1 / np.e, 1 - 2 / np.e]),
    "binomial": (lambda x, **g: microtorch.binomial(x + 2, x + 0.25, **g), [9 / 16, 6 / 16, 1 / 16]),
    "multinomial": (lambda x, **g: x.new_tensor([1, 6, 3]).multinomial(COUNT, True, **g), [0.1, 0.6, 0.3]),
    "multinomial-rows": (lambda x, **g: x.new_tensor([1, 3]).expand(COUNT, 2).multinomial(1, **g)[:, 0], [0.25, 0.75]),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name, device):
    draw, distribution = CONTINUOUS[name]
    assert stats.kstest(draw(microtorch.zeros(COUNT, device=device)).cpu().numpy(), distribution.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions(name, device):
    draw, probabilities = DISCRETE[name]
    counts = np.bincount(draw(microtorch.zeros(COUNT, device=device)).long().cpu().numpy())
    assert stats.chisquare(counts, np.multiply(probabilities, COUNT)).pvalue > UNLIKELY


def test_multinomial_without_replacement_draws_in_turn(device):
    p = [0.1, 0.6, 0.3, 0]
    drawn = microtorch.tensor(p, device=device).expand(COUNT, 4).multinomial(2).tolist()
    pairs = list(itertools.permutations(range(3), 2))
    expected = [COUNT * p[i] * p[j] / (1 - p[i]) for i, j in pairs]
    assert stats.chisquare([drawn.count([*pair]) for pair in pairs], expected).pvalue > UNLIKELY


@pytest.mark.parametrize("name", CONTINUOUS | DISCRETE)
def test_a_generator_repeats_itself_and_leaves_the_default_alone(name, device):
    def draw(generator):
        return (CONTINUOUS | DISCRETE)[name][0](microtorch.zeros(COUNT, device=device), generator=generator)

    before, generator = microtorch.get_rng_state(), microtorch.Generator(device).manual_seed(7)
    first, state, twin = draw(generator), generator.get_state(), copy.deepcopy(generator)
    second = draw(generator)
    assert not first.equal(second) and microtorch.get_rng_state().equal(before)
    assert draw(twin).equal(second) and draw(generator.set_state(state)).equal(second)
    assert draw(generator.manual_seed(7)).equal(first)


@pytest.mark.parametrize("dtype", [microtorch.float16, microtorch.bfloat16])
def test_narrow_uniform_numbers_stay_below_one(dtype, device):
    assert 0.99 < microtorch.rand(COUNT, dtype=dtype, device=device).max() < 1


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.cauchy_(0, 0),
        lambda x: x.log_normal_(0, -1),
        lambda x: x.geometric_(1),
        lambda x: microtorch.poisson(x - 2),
        lambda x: microtorch.poisson(x * np.nan),
        lambda x: microtorch.binomial(x, x + 1),
        lambda x: microtorch.binomial(-x, x),
        lambda x: microtorch.normal(x, -x),
    ],
)
def test_bad_parameters_are_refused_and_change_nothing(draw):
    x, before = microtorch.ones(3), microtorch.get_rng_state()
    with pytest.raises(RuntimeError, match=r"^(cauchy_|log_normal_|geometric_|poisson|binomial|normal): "):
        draw(x)
    assert x.tolist() == [1, 1, 1] and microtorch.get_rng_state().equal(before)


def test_fork_rng_restores_the_stream_even_after_an_error():
    before = microtorch.random.get_rng_state()
    with pytest.raises(KeyError), microtorch.random.fork_rng():
        microtorch.random.manual_seed(5)
        raise KeyError
    assert microtorch.get_rng_state().equal(before)
    with microtorch.random.fork_rng(enabled=False):
        microtorch.rand(1)
    assert not microtorch.get_rng_state().equal(before)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(("dtype", "low"), [("bfloat16", 1), ("float16", 9), ("float32", 1e5), ("float64", 1e14)])
def test_uniform_numbers_do_not_round_up_to_the_end(dtype, low, step):
    x = microtorch.empty(COUNT, dtype=getattr(microtorch, dtype))[::step]
    x.uniform_(low, np.float64(low + 1), generator=microtorch.Generator())
    assert x.min().item() == low and x.max().item() < low + 1


@pytest.mark.parametrize("low, high", [(-6e4, 6e4), (0, 1e6), (-7e4, -6e4), (0, float("inf"))])
def test_a_range_that_the_dtype_cannot_hold_is_refused(low, high):
    x = microtorch.zeros(3, dtype=microtorch.float16)
    with pytest.raises(RuntimeError, match="uniform_: the range .* does not fit float16"):
        x.uniform_(low, high)
    assert not x.any()
    with pytest.raises(RuntimeError, match="too few digits for the integers from 2049 up to 2050"):
        x.random_(2049, 2050)
