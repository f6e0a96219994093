"""Sums by index, running sums and losses' means of more terms than a 16-bit float can count."""

import numpy as np
import pytest

import microtorch
from microtorch.nn import functional as F

COUNT = 3072  # both dtypes hold it, but adding ones stalls at 256 in bfloat16 and at 2048 in float16
ROWS = 70_000  # above the largest float16


@pytest.fixture(params=["float16", "bfloat16"])
def dtype(request):
    return getattr(microtorch, request.param)


def gradient(function, x):
    result = function(x.requires_grad_())
    return microtorch.autograd.grad(result, x, microtorch.ones_like(result))[0]


def through_a_changed_base(x):
    base = x.clone()
    view = base.expand(COUNT)
    base.mul_(1)
    return view


def duplicates(ones, first):
    return microtorch.sparse_coo_tensor(first[None], ones, (1,))


# Each takes one zero, COUNT ones and COUNT indices of 0, and has COUNT as its largest result.
SUMS = {
    "scatter_add": lambda zero, ones, first: zero.scatter_add(0, first, ones),
    "scatter_add_": lambda zero, ones, first: zero.scatter_add_(0, first, ones),
    "scatter": lambda zero, ones, first: zero.scatter(0, first, 1, reduce="add"),
    "index_add": lambda zero, ones, first: zero.index_add(0, first, ones),
    "index_add_": lambda zero, ones, first: zero.index_add_(0, first, ones / 2, alpha=2),
    "index_put": lambda zero, ones, first: zero.index_put((first,), ones, True),
    "index_put, recorded": lambda zero, ones, first: zero.index_put((first,), ones.requires_grad_(), True),
    "bincount": lambda zero, ones, first: first.bincount(ones),
    "cumsum": lambda zero, ones, first: ones.cumsum(0),
    "trace": lambda zero, ones, first: ones.expand(COUNT, COUNT).trace(),
    "coalesce": lambda zero, ones, first: duplicates(ones, first).coalesce().values(),
    "to_dense": lambda zero, ones, first: duplicates(ones, first).to_dense(),
    "sparse sum": lambda zero, ones, first: ones[None].to_sparse().sum(1).to_dense(),
    "sparse product": lambda zero, ones, first: ones[None].cpu().to_sparse() @ ones.cpu(),  # a GPU's needs cuSPARSE
    "sparse scaling": lambda zero, ones, first: gradient(lambda x: (ones[None].to_sparse() * x).to_dense(), zero),
    "gather": lambda zero, ones, first: gradient(lambda x: x.gather(0, first), zero),
    "take": lambda zero, ones, first: gradient(lambda x: x.take(first), zero),
    "take_along_dim": lambda zero, ones, first: gradient(lambda x: x.take_along_dim(first, 0), zero),
    "index_select": lambda zero, ones, first: gradient(lambda x: x.index_select(0, first), zero),
    "two indices": lambda zero, ones, first: gradient(lambda x: x[None][first, first], zero),
    "embedding": lambda zero, ones, first: gradient(lambda x: F.embedding(first, x[None]), zero),
    "repeat": lambda zero, ones, first: gradient(lambda x: x.repeat(COUNT), zero),
    "repeat_interleave": lambda zero, ones, first: gradient(lambda x: x.repeat_interleave(COUNT), zero),
    "pad": lambda zero, ones, first: gradient(lambda x: F.pad(x[None], (COUNT - 1, 0), "replicate"), zero),
    "unfold": lambda zero, ones, first: gradient(lambda x: x.unfold(0, COUNT, 1), ones.repeat(2)),
    "changed base": lambda zero, ones, first: gradient(through_a_changed_base, zero),
    "cumsum's gradient": lambda zero, ones, first: gradient(lambda x: x.cumsum(0), ones),
    "adaptive_avg_pool": lambda zero, ones, first: gradient(lambda x: F.adaptive_avg_pool1d(x[None], COUNT), zero),
    "adaptive_max_pool": lambda zero, ones, first: gradient(lambda x: F.adaptive_max_pool1d(x[None], COUNT), zero),
    "max_pool": lambda zero, ones, first: gradient(
        lambda x: F.max_pool1d(x[None], COUNT, 1), microtorch.cat([ones, zero + 2, ones])
    ),
    "nearest": lambda zero, ones, first: gradient(lambda x: F.interpolate(x[None, None], 2 * COUNT - 1), ones[:2]),
    "linear": lambda zero, ones, first: gradient(lambda x: F.interpolate(x[None, None], COUNT, mode="linear"), zero),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_add_in_float32(name, dtype, each_backend):
    zero, ones = (microtorch.full((n,), value, dtype=dtype, device=each_backend) for n, value in [(1, 0), (COUNT, 1)])
    assert SUMS[name](zero, ones, ones.long() - 1).max().item() == COUNT


def test_a_sum_by_index_may_pass_through_values_that_overflow():
    start, first = microtorch.tensor([-60000.0]).half(), microtorch.zeros(2, dtype=microtorch.int64)
    terms = microtorch.tensor([60000.0, 60000.0]).half().requires_grad_()
    assert start.index_put((first,), terms, True).item() == 60000
    assert start.index_add(0, first[:1], terms[:1], alpha=2).item() == 60000


def test_an_embedding_divides_by_frequencies_that_overflow(dtype):
    first = microtorch.zeros(2**17, dtype=microtorch.int64)
    found = gradient(lambda x: F.embedding(first, x, scale_grad_by_freq=True), microtorch.zeros(1, 1, dtype=dtype))
    assert found.item() == 1


# Each takes scores and probabilities of one shape, a label for each row and a weight for each class.
LOSSES = {
    "cross_entropy": lambda F, x, p, labels, w: F.cross_entropy(x, labels),
    "cross_entropy, smoothed": lambda F, x, p, labels, w: F.cross_entropy(x, labels, label_smoothing=0.1),
    "cross_entropy, ignoring": lambda F, x, p, labels, w: F.cross_entropy(x, labels, ignore_index=0),
    "cross_entropy, weighted": lambda F, x, p, labels, w: F.cross_entropy(x, labels, w, None, 0, label_smoothing=0.1),
    "cross_entropy, of shares": lambda F, x, p, labels, w: F.cross_entropy(x, p, w, label_smoothing=0.1),
    "cross_entropy, of a plane": lambda F, x, p, labels, w: F.cross_entropy(x.T[None], labels[None], w),
    "nll_loss": lambda F, x, p, labels, w: F.nll_loss(x, labels),
    "nll_loss, weighted": lambda F, x, p, labels, w: F.nll_loss(x, labels, w, ignore_index=0),
    "mse_loss": lambda F, x, p, labels, w: F.mse_loss(x, p),
    "mse_loss, weighted": lambda F, x, p, labels, w: F.mse_loss(x, p, weight=w.expand_as(x)),
    "mse_loss, of an outlier": lambda F, x, p, labels, w: F.mse_loss(x, p + 300 * (p == p.max())),
    "l1_loss": lambda F, x, p, labels, w: F.l1_loss(x, p),
    "l1_loss, weighted": lambda F, x, p, labels, w: F.l1_loss(x, p, weight=w.expand_as(x)),
    "huber_loss": lambda F, x, p, labels, w: F.huber_loss(x, p, weight=w.expand_as(x)),
    "smooth_l1_loss": lambda F, x, p, labels, w: F.smooth_l1_loss(x, p),
    "binary_cross_entropy": lambda F, x, p, labels, w: F.binary_cross_entropy(-x / 4, p, w),
    "with_logits": lambda F, x, p, labels, w: F.binary_cross_entropy_with_logits(x, p, w, pos_weight=w),
    "kl_div": lambda F, x, p, labels, w: F.kl_div(x, p),
    "kl_div, batchmean": lambda F, x, p, labels, w: F.kl_div(x, p, reduction="batchmean"),
}


@pytest.mark.filterwarnings("ignore:reduction")  # PyTorch's advice about kl_div
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_mean_loss_and_its_gradient_match_double_precision(name, dtype, create_graph, torch):
    rng, limits, found = np.random.default_rng(0), microtorch.finfo(dtype), []
    scores, shares = rng.integers(-24, -8, (ROWS, 6)) / 8, rng.integers(1, 6, (ROWS, 6)) / 8  # exact in both dtypes
    shares[0, 0], labels = 1, rng.integers(6, size=ROWS)
    for library, computed_in in ((microtorch, dtype), (torch, torch.float64)):
        x, p, weights = (library.tensor(a).to(computed_in) for a in (scores, shares, np.arange(2, 8) / 2))
        loss = LOSSES[name](library.nn.functional, x.requires_grad_(), p, library.tensor(labels), weights)
        # As under a GradScaler, a large seed keeps the gradients among the normal numbers.
        (grad,) = library.autograd.grad(loss, x, library.full_like(loss, 2**14), create_graph=create_graph)
        assert loss.dtype is grad.dtype is computed_in
        found.append([part.detach().double().numpy() for part in (loss, grad)])
    for ours, expected in zip(*found):
        np.testing.assert_allclose(ours, expected, 0, 2 * limits.eps * abs(expected).max())


def test_the_smoothed_cross_entropy_of_even_scores_is_the_logarithm_of_their_number(dtype):
    scores, labels = microtorch.zeros(ROWS, 6, dtype=dtype), microtorch.arange(ROWS) % 6
    assert F.cross_entropy(scores, labels, label_smoothing=0.1) == microtorch.tensor(np.log(6)).to(dtype)
