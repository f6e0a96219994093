"""`interpolate` at the sizes and factors where rounding decides which element is taken."""

import itertools
import math

import numpy as np
import pytest

import microtorch
from microtorch.nn import functional as F

CHANGES = [{"scale_factor": f} for f in (0.7, 1.1, 1.7, 2.05, 2.3)] + [{"size": n} for n in (6, 18, 46, 82)]


@pytest.mark.parametrize("factor, copies", [(1.1, 1), (2.1, 2)])
def test_a_factor_that_keeps_or_doubles_an_image_copies_each_element_evenly(factor, copies):
    x = microtorch.randn(1, 2, 6, 6, requires_grad=True)
    result = F.interpolate(x, scale_factor=factor)
    np.testing.assert_array_equal(result.detach(), x.detach().numpy().repeat(copies, 2).repeat(copies, 3))
    result.sum().backward()
    assert x.grad.unique().tolist() == [copies**2]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
@pytest.mark.parametrize("others", [(), (3,), (190,), (2, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_size_and_factor_matches_pytorch(mode, others, dtype, torch):
    mode = ["linear", "bilinear", "trilinear"][len(others)] if mode == "linear" else mode
    for width, change in itertools.product((2, 6, 10, 14, 23), CHANGES):
        x = np.random.default_rng(0).random((1, 2, *others, width), dtype)
        ours, expected = (t.nn.functional.interpolate(t.tensor(x), mode=mode, **change) for t in (microtorch, torch))
        np.testing.assert_allclose(ours.numpy(), expected.numpy(), 0, 1e-4, err_msg=f"{width}, {change}", strict=True)


def test_a_linear_resizing_to_the_same_size_keeps_infinities():
    x = microtorch.tensor([[[1, math.inf, 2]]])
    assert microtorch.equal(F.interpolate(x, 3, mode="linear"), x)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_images_of_bytes_have_pytorchs_very_bytes(mode, antialias):
    torch = pytest.importorskip("torch")
    image = np.random.default_rng(0).integers(0, 256, (2, 3, 37, 53), np.uint8)
    for change in {"size": (11, 20)}, {"size": (70, 53)}, {"scale_factor": 1.7}, {"size": 3, "align_corners": True}:
        expected = torch.nn.functional.interpolate(torch.tensor(image), mode=mode, antialias=antialias, **change)
        result = F.interpolate(microtorch.tensor(image), mode=mode, antialias=antialias, **change)
        np.testing.assert_array_equal(result.numpy(), expected.numpy(), strict=True)
