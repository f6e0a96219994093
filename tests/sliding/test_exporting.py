"""Pooling and resizing as ONNX Runtime computes them once they are exported."""

import numpy as np
import pytest

import microtorch
from microtorch import nn
from microtorch.nn import functional as F

runtime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnx")


class Doubling(nn.Module):
    def forward(self, x):
        return F.interpolate(x, (2 * x.shape[2], 3 * x.shape[3]))


AT_ANY_SIZE = [
    nn.AvgPool2d(2),
    nn.AvgPool2d(3, 1, 1),
    nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    nn.AvgPool2d(2, 1, divisor_override=3),
    nn.Upsample(scale_factor=2),
    nn.Upsample(scale_factor=(3, 1), mode="nearest-exact"),
    Doubling(),
    nn.AdaptiveAvgPool2d(1),
]
AT_ONE_SIZE = [
    nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    nn.AvgPool2d(4, (3, 4), (1, 2), ceil_mode=True, count_include_pad=False),
    nn.AvgPool2d(3, 3, ceil_mode=True, divisor_override=2),
    nn.AvgPool2d((8, 10)),
    nn.AdaptiveAvgPool2d((3, 7)),
    nn.AdaptiveMaxPool2d((3, 5)),
    nn.AdaptiveMaxPool2d(2),
    nn.Upsample((5, 13)),
    nn.Upsample(scale_factor=1.5, mode="bilinear"),
    nn.Sequential(nn.Flatten(0, 1), nn.AvgPool2d(2), nn.MaxPool2d(2)),
]


def check(layer, example, x, **options):
    session = runtime.InferenceSession(microtorch.onnx.export(layer, example, **options).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], layer(x).numpy(), 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("layer", AT_ANY_SIZE + AT_ONE_SIZE, ids=repr)
def test_a_layer_exports_with_an_open_batch(layer):
    check(layer, microtorch.randn(2, 3, 8, 10), microtorch.randn(5, 3, 8, 10))


@pytest.mark.parametrize("layer", AT_ANY_SIZE, ids=repr)
def test_a_layer_exports_with_open_planes(layer):
    check(layer, microtorch.randn(2, 3, 8, 10), microtorch.randn(2, 3, 13, 22), dynamic_axes={"input": [2, 3]})


@pytest.mark.parametrize(
    "layer", [nn.AdaptiveAvgPool2d(2), nn.AdaptiveMaxPool2d(3), nn.Upsample(scale_factor=2, mode="bilinear")], ids=repr
)
def test_taps_that_follow_an_open_size_are_refused(layer):
    x = microtorch.randn(2, 3, 8, 10)
    expected = layer(x)
    with pytest.raises(NotImplementedError, match=r"onnx\.export"):
        microtorch.onnx.export(layer, x, dynamic_axes={"input": [2, 3]})
    assert microtorch.equal(layer(x), expected)
