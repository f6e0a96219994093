"""Results that are contiguous whatever their operands' layout. Scripts call `view` on them, so they must stay so."""

import pytest

import microtorch as mt
from microtorch.nn import functional as F

INDEX = mt.tensor([1, 0])
CONTIGUOUS = {
    "cat": lambda x: mt.cat([x, x], 1),
    "stack": lambda x: mt.stack([x, x], 1),
    "flip": lambda x: x.flip(2),
    "roll": lambda x: x.roll((1, 2), (2, 3)),
    **{mode: lambda x, mode=mode: F.pad(x, (1, 1, 2, 2), mode) for mode in ("constant", "reflect", "circular")},
    "index_add": lambda x: x.index_add(0, INDEX, x),
    "scatter_add": lambda x: x.scatter_add(0, INDEX.view(2, 1, 1, 1).expand_as(x), x),
    "index_select": lambda x: x.index_select(0, INDEX),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "group_norm": lambda x: F.group_norm(x, 2),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "softmax": lambda x: x.softmax(1),
    "diff": lambda x: x.diff(dim=2),
    "masked_fill": lambda x: x.contiguous().masked_fill(x > 0, 1),
}


@pytest.mark.parametrize("side", [4, 70])
@pytest.mark.parametrize("name", CONTIGUOUS)
def test_images_with_their_channels_last_give_a_contiguous_result(name, side):
    images = mt.randn(2, side, side, 16).permute(0, 3, 1, 2)
    result = CONTIGUOUS[name](images)
    assert result.is_contiguous() and mt.allclose(result, CONTIGUOUS[name](images.contiguous()), atol=1e-5)
