"""The less common layers beside PyTorch's, the lazy ones, and the functions that draw."""

import copy
import pickle

import numpy as np
import pytest
from scipy import special
from twins import assert_same_initialisation, assert_same_results_and_gradients, normal

import microtorch as mt
from microtorch import nn
from microtorch.nn import functional as F

LINES, IMAGES, VOLUMES = normal(2, 4, 6), normal(2, 4, 6, 4), normal(2, 2, 4, 5, 4)
BY_RANK = {1: LINES, 2: IMAGES, 3: VOLUMES}
A, B, C = (normal(4, 3, seed=seed) for seed in range(3))
SIGNS, LABELS = np.array([1, -1, -1, 1]), np.array([2, 0, 1, 1])
PADS = ("Zero", "Reflection", "Replication", "Circular")
LAYERS = [
    *((name, (), [IMAGES]) for name in ("Softmax2d", "Tanhshrink", "Softsign", "Hardshrink")),
    *((name, (0.25,), [IMAGES]) for name in ("CELU", "Softshrink", "AlphaDropout", "FeatureAlphaDropout", "RReLU")),
    *((name, (2,), [IMAGES]) for name in ("Softmin", "PixelUnshuffle", "ChannelShuffle", "Unfold")),
    *((f"{kind}Pool3d", (2,), [VOLUMES]) for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")),
    *((f"Upsampling{kind}2d", (None, 2), [IMAGES]) for kind in ("Nearest", "Bilinear")),
    *((f"{kind}Pad{n}d", (1,), [x]) for kind in PADS for n, x in BY_RANK.items()),
    *((f"ConstantPad{n}d", ((1, 2) * n, 0.5), [x]) for n, x in BY_RANK.items()),
    *((f"LPPool{n}d", (2, 3, 2, True), [x]) for n, x in BY_RANK.items()),
    ("LPPool1d", (np.inf, 2), [LINES]), ("Threshold", (0.1, 3), [A]), ("Dropout3d", (0.3,), [VOLUMES]),
    ("Fold", ((3, 4), 2), [LINES]), ("LocalResponseNorm", (2, 0.5), [IMAGES]), ("Bilinear", (3, 3, 2), [A, B]),
    ("CosineSimilarity", (0,), [A, B]), ("PairwiseDistance", (3, 0.1, True), [A, B]),
    ("EmbeddingBag", (3, 2, None, 2, False, "max"), [LABELS, np.array([0, 1, 1])]),
    ("EmbeddingBag", (3, 2, None, 2, False, "mean", False, None, True, 0), [LABELS, np.array([0, 3, 4])]),
    ("AdaptiveLogSoftmaxWithLoss", (3, 9, [2, 3, 6], 1.2, True), [A, np.array([7, 0, 2, 4])]),
    ("PoissonNLLLoss", (False, True), [abs(A), abs(B) * 3]), ("GaussianNLLLoss", (), [A, B, abs(C)]),
    ("SoftMarginLoss", (), [A[:, 0], SIGNS]), ("HingeEmbeddingLoss", (), [A[:, 0], SIGNS]),
    ("MarginRankingLoss", (0.5,), [A[:, 0], B[:, 0], SIGNS]), ("CosineEmbeddingLoss", (), [A, B, SIGNS]),
    ("MultiMarginLoss", (2, 0.5), [A, LABELS]), ("MultiLabelMarginLoss", (), [A, np.array([[1, -1, 0]] * 4)]),
    ("MultiLabelSoftMarginLoss", (), [A, special.expit(B)]), ("TripletMarginLoss", (2, 1, 0.1, True), [A, B, C]),
    ("TripletMarginWithDistanceLoss", (), [A, B, C]),
    ("CTCLoss", (1, "sum"), [normal(5, 2, 3), np.array([2, 2, 0]), np.array([5, 3]), np.array([2, 1])]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "settings", "inputs"), LAYERS, ids=[name for name, _, _ in LAYERS])
def test_layers_print_store_and_compute_as_pytorchs(torch, device, name, settings, inputs):
    def build(t):
        layer = getattr(t.nn, name)(*settings).eval()
        if name == "TripletMarginWithDistanceLoss":
            layer.distance_function = t.nn.PairwiseDistance(1)
        return layer

    assert_same_results_and_gradients(torch, build, lambda t, layer, put: layer(*map(put, inputs)), device)


@pytest.mark.parametrize("rank", BY_RANK)
def test_unpooling_puts_each_maximum_back(rank):
    x = mt.tensor(BY_RANK[rank])
    values, indices = getattr(nn, f"MaxPool{rank}d")(2, return_indices=True)(x)
    back = getattr(nn, f"MaxUnpool{rank}d")(2)(values, indices, x.shape)
    assert ((back == x) | (back == 0)).all() and back.count_nonzero() == values.numel()


@pytest.mark.parametrize("rank", [2, 3])
def test_fractional_pooling_draws_windows_for_each_plane(rank):
    x = mt.arange(11.0**rank).view([11] * rank).expand(3, 20, *[11] * rank)
    values, indices = getattr(nn, f"FractionalMaxPool{rank}d")(2, output_ratio=0.5, return_indices=True)(x)
    assert values.shape == (3, 20, *[5] * rank) and values.equal(indices.float())
    assert len(values.flatten(0, 1).unique(dim=0)) > 3 and (values.flatten(2)[..., -1] == x.max()).all()


@pytest.mark.parametrize("rank", BY_RANK)
def test_instance_norms_running_statistics(torch, device, rank):
    def use(t, layer, put):
        x = put(BY_RANK[rank])
        return layer(x), layer(x[0] * 2), layer.eval()(x), layer.running_mean, layer.running_var

    def build(t):
        return getattr(t.nn, f"InstanceNorm{rank}d")(BY_RANK[rank].shape[1], affine=True, track_running_stats=True)

    assert_same_results_and_gradients(torch, build, use, device)


def test_adaptive_softmax_gives_a_distribution_that_agrees_with_its_loss():
    layer, x, labels = nn.AdaptiveLogSoftmaxWithLoss(8, 9, [2, 5], 2), mt.randn(4, 8), mt.tensor([0, 8, 3, 1])
    logs = layer.log_prob(x)
    mt.testing.assert_close(logs.exp().sum(1), mt.ones(4))
    mt.testing.assert_close(layer(x, labels).output, logs[mt.arange(4), labels])
    with pytest.raises(RuntimeError, match="below 9"):
        layer(x, labels + 1)


def test_new_layers_start_as_pytorchs(torch):
    assert_same_initialisation(torch, lambda t: t.nn.ModuleList([t.nn.Bilinear(9, 4, 99), t.nn.EmbeddingBag(50, 40)]))


def test_attention_as_a_function_with_every_option(torch):
    found = []
    for t in (mt, torch):
        shapes = [(3, 2, 4), (5, 2, 6), (5, 2, 2), (12,), (4, 4), (4,), (4, 4), (4, 6), (4, 2), (4, 5, 2), (4, 5, 2)]
        q, k, v, bias, out, out_bias, *rest = (t.tensor(normal(*shape, seed=i)) for i, shape in enumerate(shapes))
        names = ["q_proj_weight", "k_proj_weight", "v_proj_weight", "static_k", "static_v"]
        options = dict(zip(names, rest), use_separate_proj_weight=True, attn_mask=t.tensor(normal(3, 5)))
        attend = t.nn.functional.multi_head_attention_forward
        found.append(attend(q, k, v, 4, 2, None, bias, None, None, True, 0.0, out, out_bias, **options))
    for ours, theirs in zip(*found):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12)


def test_gumbel_softmax_draws_by_the_probabilities_and_passes_the_soft_gradient():
    logits, gradients = mt.tensor([0.1, 0.2, 0.7]).log().repeat(20_000, 1).requires_grad_(), []
    for hard in (False, True):
        mt.manual_seed(0)
        draws = F.gumbel_softmax(logits, 0.5, hard)
        gradients += mt.autograd.grad(draws[:, 0].sum(), logits)
    assert set(draws.unique().tolist()) == {0, 1} and gradients[0].equal(gradients[1]) and gradients[0].any()
    np.testing.assert_allclose(draws.mean(0).tolist(), [0.1, 0.2, 0.7], atol=0.012)


def test_the_dropouts_and_random_slopes_have_their_distributions():
    mt.manual_seed(0)
    x = mt.randn(100, 200, 2, 1, 2)
    for function in (F.alpha_dropout, F.feature_alpha_dropout):
        y = function(x, 0.3, True)
        dropped = y == y.flatten().mode().values
        assert abs(y.mean()) < 0.02 and abs(y.var() - 1) < 0.03 and abs(dropped.float().mean() - 0.3) < 0.015
        assert dropped.flatten(2).all(2).equal(dropped.flatten(2).any(2)) == (function is F.feature_alpha_dropout)
    kept = (F.dropout3d(x, 0.25) / x).flatten(2)
    assert kept.std(2).max() < 1e-6 and abs(kept.mean() - 1) < 0.02 and abs((kept == 0).float().mean() - 0.25) < 0.015
    slopes = F.rrelu(x, 0.1, 0.5, True) / x
    assert (slopes[x > 0] == 1).all()
    np.testing.assert_allclose(slopes[x < 0].quantile(mt.tensor([0, 0.5, 1])).tolist(), [0.1, 0.3, 0.5], atol=0.01)


def test_ctc_takes_impossible_classes_and_refuses_a_second_derivative():
    logs = mt.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0]]).log().requires_grad_()
    loss = F.ctc_loss(logs, mt.tensor([1]), mt.tensor(2), mt.tensor(1))
    (grad,) = mt.autograd.grad(loss, logs, create_graph=True)
    assert loss.item() == pytest.approx(-np.log(0.75)) and grad.isfinite().all()
    assert F.ctc_loss(logs, mt.tensor([2]), (2,), (1,)).isinf()
    with pytest.raises(NotImplementedError, match="ctc_loss"):
        grad.sum().backward()


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_on_exact_pixels_and_far_outside(torch, mode, padding):
    places = np.array([-3, -1, -0.5, 0, 0.5, 1, 1.5, 1e6 + 0.25])
    grid = np.stack(np.meshgrid(places, places), -1)[None]

    def use(t, _, put):
        return t.nn.functional.grid_sample(put(normal(1, 2, 3, 5)), put(grid), mode, padding, True)

    assert_same_results_and_gradients(torch, lambda t: t.nn.Identity(), use, "cpu")
    wild = mt.tensor([[[[np.nan, 0], [np.inf, -np.inf], [1e38, 0]]]])
    assert F.grid_sample(mt.ones(1, 1, 2, 2), wild, mode, padding).shape == (1, 1, 1, 3)


LAZY = [
    ("Linear", (5,), 6, LINES),
    *((f"{kind}{n}d", (6, 2, 1, 0), x.shape[1], x) for kind in ("Conv", "ConvTranspose") for n, x in BY_RANK.items()),
    *((f"{kind}Norm{n}d", (0.1,), x.shape[1], x) for kind in ("Batch", "Instance") for n, x in BY_RANK.items()),
]


@pytest.mark.parametrize(("name", "settings", "size", "x"), LAZY, ids=[name for name, *_ in LAZY])
def test_a_lazy_layer_becomes_the_ordinary_one(name, settings, size, x):
    lazy = pickle.loads(pickle.dumps(copy.deepcopy(getattr(nn, f"Lazy{name}")(*settings).double())))
    parameters, x = list(lazy.parameters()), mt.tensor(x)
    assert parameters and all(isinstance(p, nn.UninitializedParameter) for p in parameters)
    mt.manual_seed(0)
    result = lazy(x)
    mt.manual_seed(0)
    options = {"affine": True, "track_running_stats": True} if "Instance" in name else {}
    plain = getattr(nn, name)(size, *settings, dtype=mt.float64, **options)
    assert type(lazy) is type(plain) and repr(lazy) == repr(plain) and result.equal(plain(x))
    assert all(a is b and type(a) is nn.Parameter for a, b in zip(parameters, lazy.parameters(), strict=True))

    loaded = getattr(nn, f"Lazy{name}")(*settings, dtype=mt.float64)
    loaded.load_state_dict(loaded.state_dict())
    loaded.load_state_dict(plain.state_dict())
    assert loaded.eval()(x).equal(plain.eval()(x))


def test_a_lazy_layer_stays_lazy_when_its_load_or_its_first_call_fails():
    layer = nn.LazyConv1d(4, 2, groups=2)
    with pytest.raises(RuntimeError, match="Missing"):
        layer.load_state_dict({"weight": mt.ones(4, 1, 2)})
    with pytest.raises(RuntimeError, match="2 groups"):
        layer(mt.ones(1, 3, 5))
    with pytest.raises(RuntimeError, match="no shape yet"):
        layer.weight.numel()
    assert layer(mt.ones(1, 6, 5)).shape == (1, 4, 4) and layer.weight.shape == (4, 3, 2)


def test_buffers_by_assignment_and_replacing_a_submodule():
    model = nn.Sequential(nn.Sequential(nn.ReLU()))
    model.kept, model.scratch = nn.Buffer(mt.ones(2)), nn.Buffer(mt.ones(2), persistent=False)
    model.set_submodule("0.0", nn.Tanh(), strict=True)
    assert list(model.type(mt.float64).state_dict()) == ["kept"] and model.scratch.dtype is mt.float64
    assert type(model[0][0]) is nn.Tanh and model.to_empty(device="cpu").kept.shape == (2,)
    with pytest.raises(AttributeError):
        model.set_submodule("0.1", nn.Tanh(), strict=True)


@pytest.mark.parametrize(
    ("lazy", "loaded"), [(lambda: nn.LazyLinear(3), nn.Linear(4, 3)), (nn.LazyBatchNorm1d, nn.BatchNorm1d(4))]
)
def test_a_lazy_layer_keeps_to_the_size_that_it_has_loaded(lazy, loaded):
    (layer := lazy()).load_state_dict(loaded.state_dict())
    with pytest.raises(RuntimeError, match="does not suit the loaded weight"):
        layer(mt.ones(2, 5))
    layer(mt.ones(2, 4))
    assert repr(layer) == repr(loaded)


def test_the_dropouts_that_were_released_as_kinds_of_dropout_still_are():
    others = nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout
    assert [kind for kind in others if issubclass(kind, nn.Dropout)] == [nn.Dropout1d, nn.Dropout2d]


def test_sync_batch_norm_takes_any_number_of_dimensions():
    x = mt.tensor(normal(4, 3, 2, 1, 1, 2)).float()
    assert nn.SyncBatchNorm(3)(x).allclose(nn.BatchNorm1d(3)(x.flatten(2)).view_as(x), atol=1e-6)


def test_losses_keep_small_terms_and_fractions():
    logits = mt.tensor([[-12.0, -13.0]])
    found = F.multilabel_soft_margin_loss(logits, mt.zeros(1, 2))
    assert found.item() == pytest.approx(np.log1p(np.exp([-12, -13])).mean(), rel=1e-5)
    assert F.gaussian_nll_loss(mt.tensor([1]), mt.tensor([1]), 0.5).item() == pytest.approx(np.log(0.5) / 2)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_outside_the_classes_is_refused(label):
    with pytest.raises(RuntimeError, match="ctc_loss: targets must be classes from 0 to 2"):
        F.ctc_loss(mt.zeros(4, 1, 3), mt.tensor([[label]]), [4], [1])
