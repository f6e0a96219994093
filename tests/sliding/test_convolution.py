"""Convolution, pooling and resizing at sizes that reach the kernels' edges, and their layers beside PyTorch's."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from table import convolution as naive

import microtorch
from microtorch import nn
from microtorch._kernels import runtime
from microtorch.backends import CPU, Backend
from microtorch.backends.common.sliding import Slide
from microtorch.backends.reference.sliding import convolution
from microtorch.nn import functional as F

REFERENCE = Backend(np, "cpu", None)


def whole_numbers(rng, shape, dtype):
    """Their products add up exactly in any order, so results must be equal."""
    return rng.integers(-3, 4, shape).astype(dtype)


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2, 3]))
    kernel, stride, padding, dilation = (
        draw(st.tuples(*[st.integers(low, high)] * rank)) for low, high in [(1, 4), (1, 3), (0, 4), (1, 3)]
    )
    extents = [max(1, (k - 1) * d + 1 - 2 * p) + draw(st.integers(0, 36)) for k, p, d in zip(kernel, padding, dilation)]
    inputs, outputs = (draw(st.sampled_from([1, 2, 3, 7, 16, 35])) for _ in range(2))
    shapes = (draw(st.integers(1, 3)), groups * inputs, *extents), (groups * outputs, inputs, *kernel)
    return shapes, (stride, padding, dilation, groups)


def check_convolution(shapes, arguments, dtype):
    """Compare with a sum over taps, and check each gradient by the identity that makes it the transpose."""
    rng = np.random.default_rng(0)
    arrays = [whole_numbers(rng, shape, dtype) for shape in (*shapes, shapes[1][:1])]
    x, weight, bias = (microtorch.tensor(array, requires_grad=True) for array in arrays)
    result = getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, *arguments)
    assert result.is_contiguous()
    np.testing.assert_array_equal(result.numpy(force=True), naive.convolution(*arrays, *arguments))
    seed = whole_numbers(rng, result.shape, dtype)
    result.backward(microtorch.tensor(seed))
    for i, grad in enumerate([x.grad, weight.grad]):
        moved = [rng.integers(1, 1000, a.shape) if j == i else a for j, a in enumerate(arrays[:2])]
        expected = (naive.convolution(*(a.astype(float) for a in moved), None, *arguments) * seed).sum()
        assert (grad.numpy().astype(float) * moved[i]).sum() == expected


@settings(max_examples=120)
@given(convolutions(), st.sampled_from(["float32", "float64"]), st.sampled_from(runtime.INSTRUCTION_SETS))
def test_convolution_is_exact_in_any_geometry(problem, dtype, instruction_set):
    runtime.set_instruction_set(instruction_set)
    check_convolution(*problem, dtype)


@pytest.mark.parametrize("outputs", [2, 16])
def test_the_reference_may_take_samples_in_batches(monkeypatch, outputs):
    monkeypatch.setattr(convolution, "MOST_WINDOW_ELEMENTS", 1500)
    for method in ("convolve", "convolve_transposed", "convolve_weight"):
        monkeypatch.setitem(vars(CPU), method, getattr(REFERENCE, method))
    check_convolution([(5, 4, 7, 6), (outputs, 2, 3, 3)], (2, 1, 1, 2), "float32")


@pytest.mark.parametrize("size", [3, 5, 7])
def test_winograd_tiles_keep_float32_accuracy(size):
    arrays = [microtorch.rand(8, 64, 16, 16), microtorch.randn(48, 64, size, size), microtorch.randn(8, 48, 16, 16)]
    found = []
    for dtype in (microtorch.float32, microtorch.float64):
        x, weight, seed = (array.to(dtype).requires_grad_() for array in arrays)
        result = F.conv2d(x, weight, padding=size // 2)
        found.append([result, *microtorch.autograd.grad(result, (x, weight), seed)])
    assert all((narrow - wide).norm() < 1e-6 * wide.norm() for narrow, wide in zip(*found))


@pytest.mark.parametrize("height, width", [(3, 3), (5, 5), (7, 7), (3, 5), (8, 4), (6, 10)])
def test_a_pixel_reaches_only_the_windows_that_hold_it(height, width):
    x, weight = microtorch.zeros(4, 16, 32, 32, requires_grad=True), microtorch.randn(16, 16, height, width)
    seed = microtorch.zeros_like(F.conv2d(x, weight))
    for sample, (row, column) in enumerate([(12, 12), (12, 13), (13, 12), (13, 13)]):  # each place in a square
        x.data[sample, :, row, column] = seed[sample, :, row, column] = 1e9 * microtorch.rand(16)
    result = F.conv2d(x, weight)
    for found in (result, *microtorch.autograd.grad(result, x, seed)):
        assert (found.count_nonzero((2, 3)) == height * width).all()


def test_there_is_no_im2col_buffer():
    x, layer = microtorch.randn(8, 8, 48, 48, requires_grad=True), nn.Conv2d(8, 8, 7, padding=3)
    tracemalloc.start()
    layer(x).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.numel() * 4 < peak < 6 * x.numel() * 4  # the windows would take 49 times the input


@pytest.mark.parametrize(
    ("channels", "outputs", "groups", "stride"),
    [(1, 20, 1, 1), (32, 48, 1, 1), (24, 40, 1, 2), (18, 18, 18, 1), (9, 2, 1, 2)],
)
def test_results_do_not_depend_on_the_thread_count(channels, outputs, groups, stride):
    model = nn.Sequential(
        nn.Conv2d(channels, outputs, 3, stride, 1, groups=groups),
        nn.BatchNorm2d(outputs),
        nn.MaxPool2d(3, 2),
        nn.AvgPool2d(2),
    )
    x = microtorch.randn(9, channels, 21, 19, requires_grad=True)
    found = []
    for threads in (1, 2, 3):
        microtorch.set_num_threads(threads)
        result = model(x)
        found.append([result, *microtorch.autograd.grad((result**3).sum(), [x, *model.parameters()])])
    assert all(microtorch.equal(a, b) for other in found[1:] for a, b in zip(found[0], other))


@pytest.mark.parametrize(("channels", "outputs"), [(1, 1), (2, 20), (32, 32)])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(channels, outputs, value):
    x, weight = np.ones((6, channels, 12, 12), "float32"), np.ones((outputs, channels, 3, 3), "float32")
    x[1, 0, 4, 5] = value
    kernel = microtorch.tensor(weight, requires_grad=True)
    result = F.conv2d(microtorch.tensor(x), kernel, padding=1)
    result.sum().backward()
    np.testing.assert_array_equal(kernel.grad[:, 0].numpy(), value)
    assert kernel.grad[:, 1:].isfinite().all()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result.numpy(force=True), naive.convolution(x, weight, padding=1))


@settings(max_examples=60)
@given(st.data(), st.integers(1, 2))
def test_windows_read_what_their_slides_say(data, rank):
    slide = st.builds(
        Slide, st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(-6, 6)
    )
    slides = data.draw(st.tuples(*[slide] * rank))
    x = np.arange(2 * 5**rank, dtype="float32").reshape(2, *[5] * rank)
    wide = np.pad(x, [(0, 0)] + [(30, 30)] * rank, constant_values=-1)
    for backend in (CPU, REFERENCE):
        windows = backend.windows(x, slides, -1)
        for at in np.ndindex(windows.shape[1:]):
            place = [30 + i * s.stride + k * s.dilation - s.padding for i, k, s in zip(at, at[rank:], slides)]
            assert (windows[:, *at] == wide[:, *place]).all()


def test_max_pooling_breaks_ties_as_pytorch_does(torch):
    x = np.random.default_rng(0).choice([-np.inf, np.nan, 0, 1], (2, 3, 9, 21), p=[0.7, 0.06, 0.12, 0.12])
    ours, theirs = (t.nn.functional.max_pool2d(t.tensor(x), 3, 2, 1, return_indices=True) for t in (microtorch, torch))
    for a, b in zip(ours, theirs):
        np.testing.assert_array_equal(a.numpy(), b.numpy(), strict=True)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(2, 2, 3),
        nn.ConvTranspose2d(2, 2, 3),
        nn.MaxPool2d(2),
        nn.AvgPool2d(2),
        nn.BatchNorm2d(2),
        nn.Upsample(8),
    ],
    ids=repr,
)
def test_results_are_contiguous_and_may_be_changed_in_place(layer):
    x = microtorch.randn(3, 4, 4, 2).permute(0, 3, 1, 2).requires_grad_()
    (expected,) = microtorch.autograd.grad(layer(x).relu().sum(), x)
    layer(x).relu_().view(3, -1).sum().backward()
    assert microtorch.equal(x.grad, expected)


def test_channel_dropout_drops_whole_channels():
    x, layer = microtorch.ones(40, 50, 2, 3), nn.Dropout2d(0.2)
    planes = layer(x).view(2000, 6).numpy()
    assert (planes == planes[:, :1]).all()
    assert set(planes[:, 0]) == {0, 1.25}
    assert 0.17 < (planes == 0).mean() < 0.23
    assert layer.eval()(x) is x
    assert F.dropout1d(microtorch.ones(50, 4)).std(1).max() == 0


LAYERS = [
    (lambda nn: nn.Conv1d(4, 6, 3, 2, 1, groups=2), (2, 4, 9)),
    (lambda nn: nn.Conv1d(2, 3, 4, padding="same", padding_mode="circular"), (2, 9)),
    (lambda nn: nn.Conv2d(2, 3, (3, 2), padding=(1, 2), dilation=2, bias=False, padding_mode="reflect"), (2, 2, 6, 5)),
    (lambda nn: nn.Conv2d(2, 3, 3, padding="same", padding_mode="replicate"), (2, 6, 5)),
    (lambda nn: nn.Conv3d(2, 3, 2, padding="valid"), (1, 2, 3, 4, 3)),
    (lambda nn: nn.ConvTranspose1d(4, 6, 3, 2, groups=2, bias=False), (2, 4, 5)),
    (lambda nn: nn.ConvTranspose2d(2, 3, 3, 2, 1, 1, dilation=2), (2, 2, 4, 3)),
    (lambda nn: nn.MaxPool1d(3, 2, 1, ceil_mode=True), (2, 2, 8)),
    (lambda nn: nn.MaxPool2d((2, 3), dilation=2), (2, 2, 8, 9)),
    (lambda nn: nn.AvgPool1d(3, padding=1, count_include_pad=False), (2, 2, 8)),
    (lambda nn: nn.AvgPool2d(3, 2, ceil_mode=True, divisor_override=2), (2, 2, 8, 9)),
    (lambda nn: nn.AdaptiveAvgPool1d(3), (2, 2, 8)),
    (lambda nn: nn.AdaptiveAvgPool2d((None, 4)), (2, 2, 3, 9)),
    (lambda nn: nn.AdaptiveMaxPool1d(3), (2, 2, 8)),
    (lambda nn: nn.AdaptiveMaxPool2d(4), (2, 2, 7, 9)),
    (lambda nn: nn.Upsample(scale_factor=2), (2, 2, 3, 4)),
    (lambda nn: nn.Upsample((5, 7), mode="bilinear", align_corners=True), (2, 2, 3, 4)),
    (lambda nn: nn.Unflatten(1, (2, -1)), (2, 6)),
    (lambda nn: nn.Dropout2d(0.0), (2, 2, 3, 4)),
    (lambda nn: nn.LayerNorm((3, 4)), (2, 3, 4)),
    (lambda nn: nn.LayerNorm(4, 0.1, bias=False), (2, 3, 4)),
    (lambda nn: nn.RMSNorm(5), (2, 5)),
    (lambda nn: nn.GroupNorm(2, 6), (2, 6, 5)),
    (lambda nn: nn.BatchNorm1d(3, momentum=None), (4, 3)),
    (lambda nn: nn.BatchNorm2d(3, momentum=0.3), (2, 3, 4, 5)),
    (lambda nn: nn.BatchNorm2d(3, affine=False, track_running_stats=False), (2, 3, 4, 5)),
]


def twins(make, torch):
    """The same float64 model in both libraries."""
    ours, theirs = make(nn).double(), make(torch.nn).double()
    theirs.load_state_dict({name: torch.tensor(value.numpy()) for name, value in ours.state_dict().items()})
    return ours, theirs


@pytest.mark.parametrize(("make", "shape"), LAYERS, ids=[repr(make(nn)) for make, _ in LAYERS])
def test_layers_match_pytorch_in_repr_state_and_both_modes(make, shape, torch):
    ours, theirs = twins(make, torch)
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for step, training in enumerate([True, True, True, False]):
        x = np.random.default_rng(step).normal(step, size=shape)
        results = ours.train(training)(microtorch.tensor(x)), theirs.train(training)(torch.tensor(x))
        for a, b in [results, *zip(ours.buffers(), theirs.buffers(), strict=True)]:
            np.testing.assert_allclose(a.numpy(force=True), b.numpy(force=True), atol=1e-12, strict=True)


@pytest.mark.parametrize("make", [lambda nn: nn.Conv2d(40, 600, 3, groups=2), lambda nn: nn.ConvTranspose2d(8, 600, 2)])
def test_initial_weights_have_pytorchs_range(make, torch):
    for a, b in zip(make(nn).parameters(), make(torch.nn).parameters(), strict=True):
        assert [a.min().item(), a.max().item()] == pytest.approx([b.min().item(), b.max().item()], rel=0.05)


def test_a_transposed_layer_takes_an_output_size():
    layer, x = nn.ConvTranspose2d(1, 1, 3, 2, 1), microtorch.randn(1, 1, 4, 4)
    assert layer(x, output_size=(1, 1, 8, 7)).shape == layer(x, [8, 7]).shape == (1, 1, 8, 7)
    with pytest.raises(ValueError, match=r"\[7, 7\].*\(9, 7\)"):
        layer(x, (9, 7))


@pytest.mark.parametrize(
    "arguments",
    [{"groups": 3}, {"padding": "full"}, {"padding": "same", "stride": 2}, {"padding_mode": "mirror"}],
    ids=str,
)
def test_a_layer_refuses_bad_settings(arguments):
    with pytest.raises(ValueError, match="Conv2d"):
        nn.Conv2d(4, 4, 3, **arguments)


def classifier(nn):
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32 * 9, 4)),
    )


def autoencoder(nn):
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.GroupNorm(4, 16), nn.ReLU()),
        *(nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), nn.ReLU(), nn.ConvTranspose2d(8, 1, 4, 2, 1), nn.Sigmoid()),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 2e-3)])
@pytest.mark.parametrize("make", [classifier, autoencoder])
def test_loss_curves_follow_pytorchs(make, dtype, tolerance, torch):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=(30, 16))
    images = (0.7 * (rng.random((4, 1, 12, 12)) > 0.5)[labels] + 0.3 * rng.random((30, 16, 1, 12, 12))).astype(dtype)
    curves = []
    for library, model in zip((microtorch, torch), twins(make, torch)):
        optimizer = library.optim.Adam(
            model.to(getattr(library, dtype)).parameters(), 1e-2 if make is autoencoder else 2e-3
        )
        curves.append([])
        for x, y in zip(library.tensor(images), library.tensor(labels)):
            functional = library.nn.functional
            loss = functional.cross_entropy(model(x), y) if make is classifier else functional.mse_loss(model(x), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curves[-1].append(loss.item())
    assert curves[0][-1] < 0.6 * curves[0][0]
    np.testing.assert_allclose(*curves, tolerance)


@pytest.mark.parametrize("shape", [(2, 2, 5), (1, 4, 4, 5), (3, 16, 16, 16), (1, 2, 2, 3, 2)], ids=str)
@pytest.mark.parametrize("stride, padding, dilation, groups", [(1, 0, 1, 1), (1, 1, 1, 1), (2, 1, 1, 2), (2, 0, 2, 1)])
def test_an_infinite_weight_reaches_only_the_elements_under_it(shape, stride, padding, dilation, groups, each_backend):
    rng, (samples, channels, *extents) = np.random.default_rng(0), shape
    x, rank, width = rng.uniform(1, 2, shape).astype("float32"), len(extents), channels // groups
    weight = rng.uniform(1, 2, (channels, width, *[3] * rank)).astype("float32")
    weight.flat[0] = weight.flat[-1] = np.inf

    whole = np.zeros((samples, channels, *((n - 1) * stride + 2 * dilation + 1 for n in extents)))
    for source, target, *tap in np.ndindex(weight.shape):
        under = (slice(k * dilation, k * dilation + n * stride - stride + 1, stride) for k, n in zip(tap, extents))
        whole[:, source // width * width + target, *under] += x[:, source] * weight[source, target, *tap]
    expected = whole[:, :, *(slice(padding, n - padding) for n in whole.shape[2:])]

    x, weight = (microtorch.tensor(array, device=each_backend) for array in (x, weight))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    transposed = getattr(microtorch, f"conv_transpose{rank}d")(x, weight, **options)
    image = microtorch.ones_like(transposed, requires_grad=True)
    getattr(microtorch, f"conv{rank}d")(image, weight, **options).backward(x)
    for found in (transposed, image.grad):
        np.testing.assert_allclose(found.cpu().numpy(), expected, 1e-5)
