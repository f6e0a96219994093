"""Embedding: what its row in the op table does not reach."""

import numpy as np
import pytest
from twins import assert_same_initialisation, assert_same_results_and_gradients, normal

import microtorch
from microtorch import nn
from microtorch.nn.functional import embedding

INDICES = np.array([[0, 3, 1], [3, 3, 5]])
OPTIONS = [
    {},
    {"padding_idx": -3},
    {"max_norm": 1.5},
    {"max_norm": 2.0, "norm_type": 1.0, "padding_idx": 0},
    {"scale_grad_by_freq": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options_match_pytorch_to_second_order(torch, device, options):
    def use(library, layer, put):
        rows = layer(put(INDICES))
        (slope,) = library.autograd.grad(rows.sin().sum(), layer.weight, create_graph=True)
        # PyTorch's second derivative leaves out the division by frequency.
        return rows, slope.detach() if layer.scale_grad_by_freq else slope, layer.weight.detach()

    assert_same_results_and_gradients(torch, lambda t: t.nn.Embedding(6, 4, **options), use, device)


def test_initialisation_matches_pytorch(torch):
    assert_same_initialisation(torch, lambda t: t.nn.Embedding(50, 40))


def test_only_a_new_table_has_its_padding_row_cleared():
    assert nn.Embedding(3, 2, padding_idx=-1).weight.any(1).tolist() == [True, True, False]
    table = microtorch.ones(3, 2)
    layer = nn.Embedding.from_pretrained(table, padding_idx=0)
    assert layer.weight.equal(microtorch.ones(3, 2))
    assert not layer.weight.requires_grad
    assert nn.Embedding.from_pretrained(table, freeze=False).weight.requires_grad


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_each_row_of_the_gradient_is_summed_in_order(instruction_set, threads):
    microtorch.set_num_threads(threads)
    indices, grad = np.random.default_rng(0).integers(50, size=(40, 30)), normal(30, 40, 77).astype("float32")
    weight, expected = microtorch.zeros(53, 77, requires_grad=True), np.zeros((53, 77), "float32")
    embedding(microtorch.tensor(indices), weight).backward(microtorch.tensor(grad).transpose(0, 1))
    np.add.at(expected, indices, grad.swapaxes(0, 1))
    np.testing.assert_array_equal(weight.grad.numpy(), expected)


def test_a_refused_lookup_leaves_the_table_as_it_was(device):
    layer = nn.Embedding.from_pretrained(microtorch.ones(3, 4, device=device), max_norm=1)
    with pytest.raises(IndexError, match="index -1"):
        layer(microtorch.tensor([0, -1], device=device))
    assert (layer.weight == 1).all()


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}], ids=str)
@pytest.mark.parametrize("indices", [INDICES, INDICES[:0], np.array(3)], ids=np.shape)
def test_a_sparse_gradient_stores_the_rows_of_the_dense_one_that_were_looked_up(indices, options):
    dense, sparse = (microtorch.tensor(normal(7, 4), requires_grad=True) for _ in range(2))
    for weight in (dense, sparse, dense, sparse):  # the second gradient is added to the first
        embedding(microtorch.tensor(indices), weight, sparse=weight is sparse, **options).square().sum().backward()
    assert sparse.grad.is_sparse and sparse.grad._nnz() == 4 * len({*indices.flat} - {options.get("padding_idx")})
    np.testing.assert_allclose(sparse.grad.to_dense().numpy(), dense.grad.numpy())
