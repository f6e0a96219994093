"""With `use_pytorch_numbers`, each case gives what PyTorch gives, and leaves the stream where PyTorch leaves it."""

import copy
import pickle
import random

import numpy as np
import pytest

import microtorch


@pytest.fixture(autouse=True)
def pytorch_numbers():
    microtorch.random.use_pytorch_numbers()
    yield
    microtorch.random.use_pytorch_numbers(False)


def flat(value):
    if isinstance(value, list | tuple):
        return np.concatenate([np.zeros(0), *map(flat, value)])
    if hasattr(value, "state_dict"):
        return flat(list(value.state_dict().values()))
    if hasattr(value, "is_complex") and value.is_complex():
        return flat([value.real, value.imag])
    return np.ravel(value.detach().double().numpy() if hasattr(value, "detach") else value)


class Noise:
    def __init__(self, library):
        self.rand = library.rand

    def __len__(self):
        return 7

    def __getitem__(self, i):
        return i, self.rand(()).item(), np.random.rand(), random.random()


def outcome(t, case):
    F, D, data = t.nn.functional, t.distributions, t.utils.data
    names = {"t": t, "nn": t.nn, "init": t.nn.init, "F": F, "D": D, "data": data, "noise": Noise(t)}
    names |= {"x": t.linspace(-2, 2, 240).view(3, 5, 16), "p": t.linspace(0.05, 0.95, 24).view(4, 6)}
    names |= {"g": t.Generator().manual_seed(2**40 + 1), "passes": lambda loader: [list(loader), list(loader)]}
    t.manual_seed(7)
    return flat([eval(case, names), t.rand(2), t.randn(1), t.rand(2, generator=names["g"])])


EXACT = """
t.rand(1500), t.rand(1500, dtype=t.float64), t.rand(3000, dtype=t.bfloat16), t.rand(9000, dtype=t.float16)
t.empty(1501).uniform_(-0.123, 0.123), t.empty(4, 5).t().uniform_(), t.empty(6, 6)[::2].uniform_(), t.rand(0)
t.rand(3, dtype=t.complex64), t.rand_like(x.transpose(0, 2)), t.rand(3, generator=t.Generator())
[t.randint(-3, high, (1100,)) for high in (-2, 9, 2**28 - 4, 2**28 - 3, 2**40)], t.randint_like(x, 9)
[t.empty(9, dtype=dtype).random_() for dtype in (t.int64, t.uint8, t.bool, t.float32, t.float64)]
t.empty(3000).uniform_(1e5, 1e5 + 1), t.randperm(0), t.randperm(1), t.randperm(3000), t.randperm(9, generator=g)
t.randint(1000, (2000,), dtype=t.bfloat16), t.empty(900, dtype=t.float16).random_(5000), t.empty(9).random_(2**30)
t.empty(1500).bernoulli_(0.3), p.bernoulli(), p.double().bernoulli(), p[0].expand(3, 6).bernoulli()
t.empty(2, 4, 6).bernoulli_(p), t.empty(9, 9).t().bernoulli_(0.5), t.empty(50).geometric_(0.2)
p.multinomial(1), p.multinomial(1, True), p.multinomial(4), p.multinomial(600, True), p[0].multinomial(2)
t.poisson(t.linspace(0, 60, 300))
passes(data.DataLoader(range(20), 3, shuffle=True)), passes(data.DataLoader(range(9), 4, shuffle=True, generator=g))
[list(part) for part in data.random_split(range(10), [3, 7])], passes(data.SubsetRandomSampler(range(5, 15)))
[passes(data.RandomSampler(range(9), r, n, source)) for r in (False, True) for n in (4, 70) for source in (None, g)]
[passes(data.WeightedRandomSampler(p[0], 4, replacement)) for replacement in (False, True)]
list(data.DistributedSampler(range(11), 3, 1, seed=5))
passes(data.DataLoader(noise, 2, shuffle=True, num_workers=2))
list(zip(*[data.DataLoader(range(7), 2, shuffle=True, num_workers=n) for n in (1, 0, 1)]))
passes(data.DataLoader(noise, 2, shuffle=True, num_workers=2, persistent_workers=True))
"""
ROUNDED = """
[t.randn(n, dtype=dtype) for n in (1, 2, 15, 16, 37, 1024, 1030, 2100) for dtype in (t.float32, t.float64)]
t.empty(40).normal_(3, 2), t.empty(5, 7).t().normal_(), t.empty(8, 8)[:, :4].normal_(), t.randn(9, dtype=t.complex64)
t.randn_like(x.transpose(0, 1)), t.randn_like(x[..., :8]), t.randn_like(p[:1].expand(4, 6))
t.normal(x, 2.0), t.normal(p, p), t.normal(1.0, 2.0, (20,)), t.normal(1.0, p)
t.empty(1100).exponential_(2), t.empty(30).cauchy_(), t.empty(31).log_normal_(0, 1), F.gumbel_softmax(x)
F.dropout(x, 0.3), F.dropout(x.transpose(0, 1), 0.3), F.dropout(x.double(), 0.9), F.dropout(x.clone(), inplace=True)
F.dropout1d(x), F.dropout2d(x[..., None]), F.dropout3d(x[..., None]), F.alpha_dropout(x, 0.2, True)
F.scaled_dot_product_attention(x, x, x, dropout_p=0.3, is_causal=True)
F.scaled_dot_product_attention(x.view(1, 6, 5, 8), *[x.view(1, 2, 15, 8)] * 2, dropout_p=0.3, enable_gqa=True)
nn.Linear(5, 7), nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose1d(3, 4, 5), nn.Bilinear(2, 3, 4), nn.GRUCell(3, 4)
nn.Embedding(9, 4, padding_idx=1), nn.EmbeddingBag(9, 4), nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2)
nn.MultiheadAttention(8, 2, add_bias_kv=True, kdim=3), nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
nn.LazyLinear(3)(x), nn.utils.spectral_norm(nn.Linear(4, 20)), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
F.dropout(nn.LSTM(16, 4, 2, dropout=0.5, batch_first=True)(x)[0]), nn.GRU(16, 4, 3, dropout=0.2)(x)[0]
F.dropout(nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2], True), True)[0])
nn.GRU(16, 3, 2, dropout=0.5)(nn.utils.rnn.pack_sequence([x[0, :n] for n in t.randint(1, 6, (40,))], False))[1]
[nn.utils.rnn.pack_sequence([x[0, :n] for n in t.randint(1, k, (m,))], False)[2] for m in (16, 17, 99) for k in (2, 6)]
[nn.TransformerEncoderLayer(16, 2, 8, 0.3, batch_first=b, norm_first=n)(x) for b in (0, 1) for n in (0, 1)]
nn.TransformerDecoderLayer(16, 2, 8, 0.3, batch_first=True)(x, x), nn.MultiheadAttention(16, 2, 0.3)(x, x, x)
[f(t.empty(6, 7)) for f in (init.xavier_normal_, init.kaiming_normal_, init.xavier_uniform_, init.orthogonal_)]
init.orthogonal_(t.empty(9, 2, 2), 2), init.sparse_(t.empty(7, 3), 0.4)
[init.trunc_normal_(t.empty(40), 0.5, 2, a, b) for a, b in [(-2, 2), (-90, 90), (0, 0.1), (4, 6), (0, 1.5), (0, 1.7)]]
D.Normal(p, 2).sample((3,)), D.Normal(p, 2).rsample(), D.Uniform(p, 2).sample(), D.Bernoulli(p).sample((2,))
D.Categorical(p).sample(), D.Categorical(logits=p).sample((5,)), D.OneHotCategorical(p).sample((2,))
D.Gamma(4 * p, 2).sample(), D.Beta(p, 3 * p).sample(), D.Dirichlet(3 * p).sample((2,)), D.Poisson(p).sample()
D.MultivariateNormal(p, t.eye(6)).sample((2,)), D.LogNormal(p, 1).sample(), D.Chi2(p).sample()
D.Exponential(p).sample(), D.Laplace(p, 1).sample(), D.Cauchy(p, 1).sample(), D.Gumbel(p, 1).sample()
D.Weibull(p, 2).sample(), D.Pareto(p, 3).sample(), D.Kumaraswamy(p + 1, 3).sample()
D.StudentT(p + 2).sample(), D.Geometric(p).sample(), D.Multinomial(9, p).sample()
D.RelaxedBernoulli(t.tensor(0.5), p).sample(), D.RelaxedOneHotCategorical(t.tensor(0.5), p).sample()
"""


@pytest.mark.parametrize("case", EXACT.strip().splitlines())
def test_the_same_bits(torch, case):
    np.testing.assert_array_equal(outcome(microtorch, case), outcome(torch, case))


@pytest.mark.parametrize("case", ROUNDED.strip().splitlines())
def test_the_same_numbers_but_for_rounding(torch, case):
    np.testing.assert_allclose(outcome(microtorch, case), outcome(torch, case), rtol=2e-5, atol=5e-6)


def test_normal_numbers_of_16_bits(torch):
    case = "[t.randn(n, dtype=dtype) for n in (5, 32, 37) for dtype in (t.float16, t.bfloat16)]"
    np.testing.assert_allclose(outcome(microtorch, case), outcome(torch, case), rtol=2**-7)


def test_the_words_are_those_of_numpys_twister():
    microtorch.manual_seed(11)
    words = np.random.RandomState(11).randint(0, 2**32, 2000, np.uint32)
    np.testing.assert_array_equal(microtorch.rand(2000).numpy(), words % 2**24 / 2**24)


def test_states_pass_between_the_libraries(torch):
    for first, second in [(torch, microtorch), (microtorch, torch)]:
        first.manual_seed(3)
        first.rand(700), first.randn(1)  # the second leaves a number waiting
        second.set_rng_state(second.tensor(first.get_rng_state().numpy()))
        assert second.initial_seed() == 3
        np.testing.assert_allclose(*[flat([t.randn(3), t.rand(700)]) for t in (first, second)], rtol=1e-6)


def test_a_generator_can_be_copied_and_refuses_a_false_state():
    generator = microtorch.Generator().manual_seed(5)
    microtorch.randn(1, generator=generator)
    twins = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))]
    with pytest.raises(RuntimeError, match="not the state of a generator"):
        generator.set_state(microtorch.zeros(5056, dtype=microtorch.uint8))
    assert len({tuple(microtorch.randn(3, generator=g).tolist()) for g in [generator, *twins]}) == 1


def test_our_own_numbers_come_back():
    microtorch.random.use_pytorch_numbers(False)
    microtorch.manual_seed(4)
    expected = np.random.Generator(np.random.SFC64(4)).random(5, np.float32)
    np.testing.assert_array_equal(microtorch.rand(5).numpy(), expected)


def test_a_checkpointed_part_draws_the_same_mask_again():
    x = microtorch.ones(99, requires_grad=True)
    y = microtorch.utils.checkpoint.checkpoint(microtorch.nn.functional.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert microtorch.equal(x.grad, y)


@pytest.mark.parametrize("wrap", [microtorch.capture, microtorch.compile])
def test_a_replayed_step_goes_on_with_the_stream(wrap):
    def step(x):
        noise = microtorch.randn_like(x.t()).t() + microtorch.randn(3) + microtorch.randperm(3)
        return microtorch.nn.functional.dropout((x + noise).t(), 0.4), microtorch.rand(5, 7).multinomial(1)

    def results(step):
        microtorch.manual_seed(1)
        return flat([*(step(microtorch.ones(9, 3)) for _ in range(6)), microtorch.rand(1)])

    wrapped = wrap(step)
    for _ in range(2):  # the second time, seeding must reach what has been captured
        np.testing.assert_allclose(results(wrapped), results(step), rtol=1e-6)


def test_a_gpus_draws_leave_the_stream_alone(as_cuda, on_host):
    as_cuda(on_host)
    expected = microtorch.rand(3, generator=microtorch.Generator().manual_seed(0))
    first, second = (microtorch.rand(9, device="cuda").cpu() for _ in range(2))
    assert microtorch.equal(microtorch.rand(3), expected) and not microtorch.equal(first, second)
