"""ONNX has no operator for some of these primitives, so each is exported as several."""

import io

import numpy as np
import pytest

import microtorch
from microtorch.nn import Module, functional

FUNCTIONS = {
    **{
        mode: lambda x, mode=mode: functional.pad(x, (2, 1, -1, 1), mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "filled": lambda x: functional.pad(x, (0, 2), value=3),
    "repeat_interleave": lambda x: x.repeat_interleave(3, 0).repeat_interleave(2),
    "one_hot": lambda x: functional.one_hot(x.argmax(-1), 6),
    "take_along_dim": lambda x: x.take_along_dim(x.argmax(2, True) - 5, 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_exported_graph_gives_the_same_at_another_batch_size(name):
    onnx = pytest.importorskip("onnx", reason="exporting needs onnx")
    evaluator = pytest.importorskip("onnx.reference", reason="exporting needs onnx").ReferenceEvaluator
    model, file = type("Model", (Module,), {"forward": lambda self, x: FUNCTIONS[name](x)})(), io.BytesIO()
    microtorch.onnx.export(model, (microtorch.randn(3, 4, 5),), file, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    x = microtorch.randn(7, 4, 5)
    (found,) = evaluator(onnx.load_from_string(file.getvalue())).run(None, {"x": x.numpy()})
    np.testing.assert_array_equal(found, model(x).numpy(), strict=True)
