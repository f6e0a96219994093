"""Every emitter, at every dtype that its op takes, gives a file that ONNX Runtime loads and runs as we do."""

import numpy as np
import pytest

import microtorch
from microtorch import nn
from microtorch.nn import functional

pytest.importorskip("onnx", reason="the onnx extra is not installed")
runtime = pytest.importorskip("onnxruntime")

DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
METHODS = [
    "abs", "acos", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp", "floor", "log", "neg", "relu",
    "round", "sigmoid", "sign", "sgn", "sin", "sinh", "sqrt", "tan", "tanh", "rsqrt", "square", "bitwise_not", "clone",
    "tril", "triu", "sum", "mean", "amax", "amin", "any", "all", "argmax", "argmin",
]  # fmt: skip
PAIRED = [
    "add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or",
    "bitwise_xor", "pow",
]  # fmt: skip
FUNCTIONS = {
    **{name: lambda x, name=name: getattr(x, name)() for name in METHODS},
    **{name: lambda x, name=name: getattr(x, name)(x.flip(0)) for name in PAIRED},
    **{f"{name} 2": lambda x, name=name: getattr(x, name)(2) for name in ("add", "mul", "eq", "lt", "pow")},
    **{name: getattr(functional, name) for name in ("gelu", "silu", "elu", "leaky_relu", "softplus")},
    "acosh": lambda x: (x + 1).acosh(),
    "a number beyond the type": lambda x: (x < 300) & (x != -1) & (x >= -(2**40)),
    "a number beyond float16": lambda x: x * 1e-3 * 70000 / 70000,
    "norm": lambda x: x.norm(3, -1),
    "where": lambda x: microtorch.where(x.flip(1) > 0, x, x.flip(2)),
    "masked_fill": lambda x: x.masked_fill(x.flip(1) > 0, 1),
    "clamp": lambda x: x.clamp(1, 2) + x.clamp(min=1) + x.clamp(max=1),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1),
    "cumsum": lambda x: x.cumsum(1),
    "views": lambda x: x.permute(2, 0, 1).transpose(0, 1).reshape(-1, 4)[1:, None, ::2].expand(-1, 2, -1),
    "joins": lambda x: microtorch.stack([*microtorch.cat(x.split([1, 3], 1)[::-1], 1).unbind(2)]),
    "indices": lambda x: x[:, [2, 0]].gather(2, microtorch.tensor([[[1, 0]]])),
    "embedding": lambda x: functional.embedding(microtorch.tensor([1, 0]), x[0]),
    "in place": lambda x: x.clone().copy_(x[0]),
    "pad": lambda x: functional.pad(x, (1, 2), value=1),
    "matmul": lambda x: x @ x.mT,
    "linear": lambda x: functional.linear(x[0], x[1], x[0, 0]),
    "scaled product": lambda x: microtorch.baddbmm(x, x, x, alpha=2, beta=3),
    "einsum": lambda x: microtorch.einsum("bij,bkj,ckl->il", x, x, x),
    "diagonal": lambda x: microtorch.einsum("bii->bi", x),
    "conv": lambda x: functional.conv1d(x, x[:, :, :2], x[:, 0, 0]),
    "conv_transpose": lambda x: functional.conv_transpose1d(x, x.transpose(0, 1), stride=2),
    "max_pool": lambda x: functional.max_pool1d(x, 2),
    "layer_norm": lambda x: functional.layer_norm(x, (4,), x[0, 0], x[0, 1]),
    "group_norm": lambda x: functional.group_norm(x, 2),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    "masked attention": lambda x: functional.scaled_dot_product_attention(x, x, x, x > 0.5),
}


class Typed(nn.Module):
    """It takes and returns float64, which holds these values in every dtype, since NumPy has no bfloat16 to feed."""

    def __init__(self, dtype, functions):
        super().__init__()
        self.dtype, self.functions = dtype, functions

    def forward(self, x):
        return [function(x.to(self.dtype)).double() for function in self.functions]


def is_defined(function, x):
    try:
        function(x)
    except (RuntimeError, TypeError, OverflowError):
        return False
    return True


def fits_opset(name, opset):
    """ONNX gained bitwise operators in opset 18, and Trilu in 14."""
    return opset >= 18 or not (name.startswith("bitwise") or name in ("tril", "triu"))


@pytest.mark.parametrize("opset", [13, 18, 20, 23])
@pytest.mark.parametrize("dtype_name", DTYPES)
@pytest.mark.filterwarnings("ignore:onnx.export. for ONNX Runtime")
def test_every_op_runs_in_the_runtime(dtype_name, opset):
    dtype = getattr(microtorch, dtype_name)
    x = (microtorch.rand(2, 4, 4) if dtype.is_floating_point else microtorch.randint(4, (2, 4, 4))).double()
    names = [name for name in FUNCTIONS if fits_opset(name, opset) and is_defined(FUNCTIONS[name], x.to(dtype))]
    model = Typed(dtype, [FUNCTIONS[name] for name in names])
    exported = microtorch.onnx.export(model, x, dynamic_axes={}, opset_version=opset)
    results = runtime.InferenceSession(exported.SerializeToString()).run(None, {"input": x.numpy()})
    # A graph rounds after each node, where an op rounds once.
    tolerance = 8 * microtorch.finfo(dtype).eps if dtype.is_floating_point and dtype.itemsize == 2 else 1e-5
    assert len(names) > 30
    for name, found, wanted in zip(names, results, model(x), strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), tolerance, tolerance, err_msg=name)


def test_a_loss_of_precision_is_announced():
    x = microtorch.rand(2, 3).double()
    with pytest.warns(UserWarning, match="computes float64 Erf in float32"):
        microtorch.onnx.export(Typed(microtorch.float64, [microtorch.erf]), x)


@pytest.mark.filterwarnings("error:onnx.export")
def test_large_integers_keep_every_bit():
    x, model = microtorch.tensor([[2**62 + 1, -(2**62)]]), nn.ReLU()
    session = runtime.InferenceSession(microtorch.onnx.export(model, x).SerializeToString())
    assert session.run(None, {"input": x.numpy()})[0].tolist() == [[2**62 + 1, 0]]


def test_complex_numbers_are_refused():
    with pytest.raises(NotImplementedError, match="no arithmetic on complex64"):
        microtorch.onnx.export(nn.Tanh(), microtorch.ones(2, dtype=microtorch.complex64))
