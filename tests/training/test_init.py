import pytest

import microtorch as mt
from microtorch.nn import functional, init


@pytest.mark.parametrize(("shape", "groups"), [((4, 3, 2), 2), ((2, 5, 3, 4), 1), ((6, 1, 3, 3, 3), 3)])
def test_dirac_matches_pytorch(shape, groups, torch):
    ours, theirs = (t.nn.init.dirac_(t.ones(shape, requires_grad=True), groups).tolist() for t in (mt, torch))
    assert ours == theirs


def test_dirac_passes_the_input_on():
    x, weight = mt.randn(2, 4, 5, 5).double(), init.dirac_(mt.empty(4, 2, 3, 3).double(), 2)
    mt.testing.assert_close(functional.conv2d(x, weight, padding=1, groups=2), x)
    with pytest.raises(ValueError, match="dirac_"):
        init.dirac_(weight, 3)


def test_sparse_zeroes_a_fraction_of_each_column_at_random():
    weight = init.sparse_(mt.empty(10, 2000, requires_grad=True), 0.25, 2)
    zeros = weight == 0
    assert (zeros.sum(0) == 3).all() and (zeros.float().mean(1) - 0.3).abs().max() < 0.05
    assert abs(weight[~zeros].std() - 2) < 0.05
