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


MIXED = {
    "comparison": lambda a, b: a == b,
    "integers": lambda a, b: (9 * a).long() + (9 * b).long(),
    "halves": lambda a, b: a.bfloat16() * b.bfloat16(),
    "complex": lambda a, b: a.cfloat() * b.cfloat(),
    "where": lambda a, b: mt.where(a > 0.5, a, b),
    "atan2": mt.atan2,
    "weighted loss": lambda a, b: F.binary_cross_entropy(a, b, b[0], reduction="none"),
}


@pytest.mark.parametrize("wrapped", [lambda function: function, mt.compile, mt.capture])
@pytest.mark.parametrize("name", MIXED)
def test_a_transposed_operand_beside_a_plain_one_gives_a_contiguous_result(name, wrapped):
    a, b, function = mt.rand(40, 50).t(), mt.rand(50, 40), wrapped(MIXED[name])
    for _ in range(6):
        assert mt.equal(function(a, b).view(-1), MIXED[name](a.contiguous(), b).view(-1))
    assert MIXED[name](a, a).t().is_contiguous() and (a + b).t().is_contiguous()
