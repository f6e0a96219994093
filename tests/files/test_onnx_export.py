"""Exported models pass the checker, and give our results in ONNX Runtime at sizes that were never traced."""

import io

import numpy as np
import pytest
import train_cnn
import train_gpt
import train_mlp

import microtorch
from microtorch import nn
from microtorch._transforms.trees import leaves

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")
runtime = pytest.importorskip("onnxruntime")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def assert_exports(model, example, *others, tolerance=1e-5, **options):
    file = io.BytesIO()
    microtorch.onnx.export(model, (example,), file, **options)
    exported = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(exported, full_check=True)
    session = runtime.InferenceSession(file.getvalue())
    for x in (example, *others):
        with microtorch.no_grad():
            results = [y.numpy() for y in leaves(model.eval()(x.clone()))]
        for found, wanted in zip(session.run(None, {exported.graph.input[0].name: x.numpy()}), results, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(found, wanted, 0, tolerance * np.abs(wanted).max())
    return exported


def kinds(exported):
    return [node.op_type for node in exported.graph.node]


@pytest.mark.parametrize("opset", [11, 13, 17, None])
def test_the_examples_export(opset):
    images = [microtorch.rand(batch, 1, 28, 28) for batch in (1, 2, 9)]
    assert kinds(assert_exports(train_mlp.make_model(), *images, opset_version=opset)).count("Gemm") == 4
    cnn = train_cnn.make_model()
    cnn(images[2])  # so that any running statistics have moved
    assert_exports(cnn, *images, opset_version=opset)
    tokens = [microtorch.randint(65, shape) for shape in [(1, 64), (7, 10), (2, 1)]]
    axes = {"tokens": {0: "batch", 1: "length"}}
    gpt = assert_exports(
        train_gpt.GPT(65, depth=2), *tokens, opset_version=opset, input_names=["tokens"], dynamic_axes=axes
    )
    assert [dim.dim_param or dim.dim_value for dim in gpt.graph.output[0].type.tensor_type.shape.dim] == [
        "batch",
        "length",
        65,
    ]


class Recurrent(nn.Module):
    """Returns the outputs and the final state, from a start that depends on the input if it is `primed`."""

    def __init__(self, layer, primed):
        super().__init__()
        self.layer, self.primed = layer, primed

    def forward(self, x):
        first = self.layer(x)
        is_cell = isinstance(self.layer, nn.RNNCellBase)
        results = self.layer(x, first if is_cell else first[1]) if self.primed else first
        return tuple(leaves(results))


@pytest.mark.parametrize("primed", [False, True])
@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True), [(2, 5, 3), (1, 9, 3), (7, 1, 3)]),
        (lambda: nn.GRU(3, 4, 2, bias=False), [(5, 2, 3), (11, 3, 3)]),
        (lambda: nn.GRU(3, 4, bidirectional=True), [(5, 3), (2, 3)]),
        (lambda: nn.RNN(3, 4, 1, "relu", bidirectional=True), [(5, 2, 3), (1, 1, 3)]),
        (lambda: nn.LSTM(3, 4, proj_size=2), [(3, 2, 3)]),
        (lambda: nn.LSTMCell(3, 4), [(2, 3), (5, 3)]),
        (lambda: nn.GRUCell(3, 4), [(2, 3), (5, 3)]),
        (lambda: nn.RNNCell(3, 4, bias=False), [(2, 3), (5, 3)]),
    ],
)
def test_recurrent_layers_export_and_load_again(make, shapes, primed):
    model, examples = Recurrent(make(), primed), [microtorch.randn(shape) for shape in shapes]
    axes = {"x": list(range(len(shapes[0]) - 1))} if len(shapes) > 1 else {"x": [1]}
    loaded = microtorch.onnx.load(assert_exports(model, *examples, input_names=["x"], dynamic_axes=axes))
    for each in (model, loaded):
        sum(y.square().sum() for y in leaves(each(examples[-1]))).backward()
    for name, parameter in model.named_parameters():
        microtorch.testing.assert_close(
            getattr(loaded, name.replace(".", "_")).grad, parameter.grad, atol=1e-4, rtol=1e-4
        )


def residual(x):
    y = x * 2
    y += x
    return nn.functional.relu(y, inplace=True).detach() / x.shape[0]


MODELS = {
    "in place": lambda: Calls(residual),
    "slices": lambda: Calls(lambda x: microtorch.cat([x[:, -1, None, ::2], x[:, :1, 1::2].flip(0)], 1)[: len(x) - 1]),
    "made inside": lambda: Calls(lambda x: microtorch.stack([x, microtorch.ones(x.shape).tril()]).clamp(max=0.5)),
    "masks": lambda: Calls(lambda x: x.masked_fill((x > 0) & (x != 1), -2).softmax(1).amax(-1) + x.argmax(3)),
    "statistics": lambda: Calls(
        lambda x: (x - x.mean()) / x.std(1, keepdim=True) + x.norm(dim=2, keepdim=True).rsqrt()
    ),
    "extremes": lambda: Calls(lambda x: x.max(1).values + x.min(1, True).indices[:, 0] + x.argmin() + x.logsumexp(1)),
    "counts": lambda: Calls(lambda x: (x > 0).sum(1) + x.count_nonzero(1) + (x > 1).any(1) + x.log().nansum(1)),
    "norms": lambda: Calls(lambda x: sum(x.norm(p, 1) for p in (0, 1, 3, -np.inf)) + x.var(1) + x.cumsum(2)[:, 0]),
    "distances": lambda: Calls(
        lambda x: microtorch.cdist(x, x[0, 0]) + microtorch.cosine_similarity(x, x + 1, 3)[..., None]
    ),
    "einsum": lambda: Calls(lambda x: microtorch.einsum("bijk,bljk->bil", x, x)),
    "padding": lambda: Calls(lambda x: nn.functional.pad(x, (1, 2, 0, 1), value=3)),
    "autoencoder": lambda: nn.Sequential(
        *(nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.GroupNorm(3, 6), nn.SiLU()),
        *(nn.ConvTranspose2d(6, 2, 3, 2, 1, 1), nn.BatchNorm2d(2), nn.LeakyReLU()),
    ),
    "pooling": lambda: nn.Sequential(
        nn.Conv2d(4, 4, 2, padding="same"),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.AvgPool2d(2, 1),
        nn.AdaptiveAvgPool2d(1),
    ),
    "encoder": lambda: nn.Sequential(
        nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.RMSNorm(8)
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("error:onnx.export")
def test_other_models_export_with_an_open_batch(name):
    assert_exports(MODELS[name](), microtorch.randn(2, 4, 6, 8), microtorch.randn(11, 4, 6, 8))


def test_linear_is_gemm_at_any_rank_where_the_opset_allows():
    layer, x = nn.Linear(3, 4), microtorch.randn(2, 5, 3)
    assert "MatMul" in kinds(assert_exports(layer, x))
    exported = microtorch.onnx.export(layer, x, opset_version=29)
    assert kinds(exported) == ["Gemm", "Identity"]
    again = microtorch.onnx.load(exported)
    assert list(again.state_dict()) == ["weight", "bias"] and microtorch.equal(again(x), layer(x))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint8"])
@pytest.mark.parametrize("group_size", [None, 48])
def test_a_quantised_layer_is_matmul_n_bits(dtype, group_size):
    model = microtorch.quant.quantize_model(
        nn.Sequential(nn.Linear(101, 64), nn.ReLU(), nn.Linear(64, 3)), dtype, group_size
    )
    assert kinds(assert_exports(model, microtorch.randn(2, 101), microtorch.randn(7, 101))).count("MatMulNBits") == 2


def test_a_model_with_a_fixed_batch_says_so():
    model, x = Calls(lambda x: x.view(2, 3) + 1), microtorch.randn(2, 3)
    with pytest.warns(UserWarning, match="batch size is fixed"):
        assert_exports(model, x)
    with pytest.raises(NotImplementedError, match="other sizes"):
        microtorch.onnx.export(model, x, dynamic_axes={"input": [0]})


@pytest.mark.parametrize(
    ("model", "width"),
    [
        (Calls(lambda x: x[..., : x.shape[-1] // 4]), 11),
        (Calls(lambda x: x.chunk(4, -1)[0]), 12),
        (nn.MaxPool2d(3, 2, ceil_mode=True), 9),
        (nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.Flatten(2)), 11),
    ],
)
def test_a_rounded_size_is_not_taken_for_a_constant(model, width):
    x = microtorch.randn(2, 1, 9, width)
    with pytest.raises(NotImplementedError, match="round a size"):
        microtorch.onnx.export(model, x, dynamic_axes={"input": [3]})
    assert_exports(model, x, microtorch.randn(7, 1, 9, width))


def test_an_integer_that_was_read_in_python_is_noticed_in_a_batch_of_one():
    with pytest.raises(NotImplementedError, match=r"item\(\)"):
        microtorch.onnx.export(Calls(lambda x: x * x[0, 0].item()), microtorch.tensor([[1, 2, 3]]))


@pytest.mark.parametrize("spec", [{0: "rows", 1: None}, {0: "rows", 1: 3}, ["rows", None]])
def test_dynamic_shapes_leave_unnamed_axes_fixed(spec):
    exported = assert_exports(nn.Linear(3, 2), microtorch.randn(2, 3), microtorch.randn(9, 3), dynamic_shapes=(spec,))
    assert [dim.dim_param or dim.dim_value for dim in exported.graph.input[0].type.tensor_type.shape.dim] == ["rows", 3]


@pytest.mark.parametrize(
    ("function", "options", "error", "pattern"),
    [
        (abs, {"dynamic_shapes": {"x": {0: "rows"}}}, ValueError, "dynamic_shapes must be a tuple"),
        (abs, {"dynamic_shapes": (None, None)}, ValueError, "dynamic_shapes must be a tuple"),
        (abs, {"input_names": "x"}, TypeError, "a list of names"),
        (abs, {"input_names": ["x"], "output_names": ["x"]}, ValueError, "must all differ"),
        (lambda x: None, {}, ValueError, "returns no tensor"),
        (lambda x: x / len(x) ** 0.5, {"dynamic_axes": {"input": [0]}}, NotImplementedError, "Div depends on the open"),
    ],
)
def test_bad_arguments_are_named(function, options, error, pattern):
    with pytest.raises(error, match=pattern):
        microtorch.onnx.export(Calls(function), microtorch.ones(2, 3), **options)


def test_a_quantised_layer_in_float64_is_written_as_floats():
    with pytest.warns(UserWarning, match="written as floats"):
        assert_exports(
            microtorch.quant.quantize_model(nn.Linear(32, 3), "int8").double(), microtorch.randn(2, 32).double()
        )


def written_through_a_view(x):
    x[0] = 1
    return x * 2


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda x: x.cumprod(0).erfinv(), "Cumprod, Erfinv"),
        (lambda x: x * x[0, 0].item(), r"item\(\)"),
        (lambda x: x / x.max().item(), r"item\(\)"),
        (lambda x: nn.functional.max_pool1d(x, 2, return_indices=True), "indices"),
        (lambda x: x + microtorch.randn_like(x), "random"),
        (written_through_a_view, "through a view"),
    ],
)
def test_what_cannot_be_exported_leaves_file_and_model_alone(tmp_path, function, pattern):
    model, path = Calls(function), tmp_path / "model.onnx"
    path.write_text("before")
    with pytest.raises(NotImplementedError, match=pattern):
        microtorch.onnx.export(model, microtorch.rand(2, 3), path)
    assert path.read_text() == "before" and model.training
