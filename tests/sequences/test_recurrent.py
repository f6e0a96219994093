"""Recurrent layers, their kernels, and packed sequences."""

import numpy as np
import pytest
from twins import assert_same_initialisation, assert_same_loss_curve, assert_same_results_and_gradients, flatten, normal

import microtorch
from microtorch import nn
from microtorch.autograd import gradcheck, gradgradcheck
from microtorch.backends import CPU, Backend
from microtorch.backends.common.sequences import GATE_COUNTS, Unrolling
from microtorch.nn.utils import rnn
from microtorch.ops.sequences.recurrent import _backward, _forward

KINDS = ["RNN", "GRU", "LSTM"]
LENGTHS = [2, 5, 1, 4]
LAYERS = [(kind, options) for kind in KINDS for options in ({}, {"num_layers": 2, "bidirectional": True})] + [
    ("RNN", {"nonlinearity": "relu", "batch_first": True}),
    ("GRU", {"bias": False, "batch_first": True, "bidirectional": True}),
    ("LSTM", {"proj_size": 3, "num_layers": 2, "bidirectional": True}),
    ("LSTM", {"dropout": 1, "num_layers": 2}),
]


@pytest.mark.parametrize("form", ["zero state", "batched", "unbatched", "packed"])
@pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)
def test_layers_match_pytorch(torch, device, kind, options, form):
    def use(library, layer, put):
        batch, count = () if form == "unbatched" else (4,), layer.num_layers * (1 + layer.bidirectional)
        x = put(normal(*((*batch, 5) if layer.batch_first else (5, *batch)), 6))
        if form == "zero state":
            return layer(x)
        state = put(normal(count, *batch, layer.proj_size or 7, seed=1))
        state = (state, put(normal(count, *batch, 7, seed=2))) if kind == "LSTM" else state
        if form != "packed":
            return layer(x, state)
        utils = library.nn.utils.rnn
        output, last = layer(utils.pack_padded_sequence(x, LENGTHS, layer.batch_first, enforce_sorted=False), state)
        return output, utils.pad_packed_sequence(output, layer.batch_first), last

    assert_same_results_and_gradients(torch, lambda library: getattr(library.nn, kind)(6, 7, **options), use, device)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    "arguments", [("RNNCell",), ("RNNCell", False, "relu"), ("GRUCell",), ("LSTMCell",), ("LSTMCell", False)], ids=str
)
def test_cells_match_pytorch(torch, device, arguments, batch):
    def use(_, cell, put):
        return cell(put(normal(*batch, 4)), cell(put(normal(*batch, 4, seed=1))))

    kind, *options = arguments
    assert_same_results_and_gradients(torch, lambda library: getattr(library.nn, kind)(4, 5, *options), use, device)


def test_initialisation_matches_pytorch(torch):
    assert_same_initialisation(torch, lambda t: t.nn.ModuleList([t.nn.LSTM(9, 64, proj_size=8), t.nn.GRUCell(9, 99)]))


def passes(backend, mode, sizes, size, dtype, reverse):
    rows, gates, batch = sum(sizes), GATE_COUNTS[mode] * size, sizes[0]
    shapes = [(rows, 3), (batch, size), (batch, size), (gates, 3), (gates, size), (gates,), (gates,), (rows, size)]
    x, h, c, w_ih, w_hh, b_ih, b_hh, grad = (normal(*shape, seed=i).astype(dtype) for i, shape in enumerate(shapes))
    run, w_hh = Unrolling(mode, sizes, reverse), w_hh / (2 * size**0.5)
    results = _forward(backend, x, h, c if mode == "LSTM" else None, w_ih, w_hh, b_ih, b_hh, run)
    return flatten([results, _backward(backend, x, w_ih, w_hh, run, [True] * 7, *results[3:], grad, c, h)])


# Tails of vectors and tiles, several bands of sequences, and several blocks of units and of depth.
SHAPES = [([1], 1), ([7, 7, 3, 1], 19), ([41, 38, 9], 70), ([3, 2, 2], 264), ([0, 0], 5)]


@pytest.mark.parametrize("mode", GATE_COUNTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_kernels_match_the_reference(instruction_set, mode, dtype, tolerance):
    for reverse, (sizes, size) in enumerate(SHAPES):
        arguments = mode, sizes, size, dtype, bool(reverse % 2)
        for got, wanted in zip(passes(CPU, *arguments), passes(Backend(np, "cpu", None), *arguments), strict=True):
            np.testing.assert_allclose(got, wanted, 0, tolerance * np.abs(wanted).max(initial=1), strict=True)


@pytest.mark.parametrize(("sizes", "size"), [([40, 40, 31, 5], 48), ([5, 5, 4], 256)], ids=["sequences", "units"])
def test_bits_do_not_depend_on_how_threads_share_the_work(sizes, size):
    found = []
    for threads in (1, 2, 3):
        microtorch.set_num_threads(threads)
        found.append([x.tobytes() for mode in ("GRU", "LSTM") for x in passes(CPU, mode, sizes, size, "float32", True)])
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives_through_packed_bidirectional_layers(device, kind):
    layer = getattr(nn, kind)(1, 2, bidirectional=True).to(device, microtorch.float64)
    x = microtorch.tensor(normal(3, 2, 1), device=device, requires_grad=True)

    def function(x):
        output, last = layer(rnn.pack_padded_sequence(x, [1, 3], enforce_sorted=False))
        return output.data, *flatten(last)

    assert gradcheck(function, [x])
    assert gradgradcheck(function, [x])


def test_a_recorded_gradient_equals_the_fused_one_when_inputs_depend_on_each_other(device):
    cell = nn.GRUCell(3, 3).to(device, microtorch.float64)
    h = cell.weight_hh[:2].tanh()
    loss = cell(h, cell(h, h)).sum()
    fused, recorded = (microtorch.autograd.grad(loss, cell.weight_hh, None, True, flag)[0] for flag in (False, True))
    assert recorded.requires_grad
    assert microtorch.allclose(fused, recorded, 0, 1e-13)


def test_the_graph_does_not_grow_with_the_length_and_the_output_may_be_changed():
    def nodes(node):
        return 0 if node is None else 1 + sum(nodes(source) for source, _ in node.next_functions)

    layer = nn.LSTM(2, 3)
    short, long = (layer(microtorch.ones(length, 1, 2))[0] for length in (2, 50))
    assert nodes(short.grad_fn) == nodes(long.grad_fn)
    (once,) = microtorch.autograd.grad(long.sum(), layer.weight_hh_l0, retain_graph=True)
    assert microtorch.autograd.grad(long.mul_(2).sum(), layer.weight_hh_l0)[0].equal(2 * once)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_stays_in_its_sequence_and_an_empty_batch_works(device, kind):
    layer, x = getattr(nn, kind)(2, 3).to(device), microtorch.ones(3, 2, 2, device=device)
    x[1, 0, 0] = float("nan")
    assert layer(x)[0].isnan().all(2).tolist() == [[False, False], [True, False], [True, False]]
    layer(x[:, :0])[0].sum().backward()
    assert not layer.weight_hh_l0.grad.any()


def test_dropout_acts_only_while_training(device):
    layer, x = nn.GRU(2, 8, 2, dropout=0.5).to(device), microtorch.ones(3, 2, 2, device=device)
    assert not layer(x)[0].equal(layer(x)[0])
    assert layer.eval()(x)[0].equal(layer(x)[0])
    with pytest.warns(UserWarning, match="num_layers=1"):
        nn.GRU(2, 8, dropout=0.5)


@pytest.mark.parametrize("batch_first", [False, True])
def test_padding_and_packing_match_pytorch(torch, device, batch_first):
    def use(library, _, put):
        utils, parts = library.nn.utils.rnn, [put(normal(n, 2, 3, seed=n)) for n in LENGTHS]
        padded = utils.pad_sequence(parts, batch_first, -1.0)
        packed = utils.pack_padded_sequence(padded, library.tensor(LENGTHS), batch_first, False)
        return [
            padded,
            packed,
            utils.pad_sequence(parts, batch_first, padding_side="left"),
            utils.pad_packed_sequence(packed, batch_first, 2.0, total_length=7),
            utils.unpad_sequence(padded.clone(), library.tensor(LENGTHS), batch_first),  # PyTorch transposes it
            utils.unpack_sequence(utils.pack_sequence(parts[1:3])),
            utils.pad_sequence([put(np.arange(n)) for n in LENGTHS], batch_first, 9),
        ]

    assert_same_results_and_gradients(torch, lambda library: library.nn.Identity(), use, device)


def packed(t, sizes):
    return t.nn.utils.rnn.PackedSequence(t.ones(3, 2), t.tensor(sizes))


BAD = [
    (lambda t: t.nn.LSTM(2, 0), ValueError, "positive"),
    (lambda t: t.nn.LSTM(2, 3, dropout=2), ValueError, "dropout"),
    (lambda t: t.nn.LSTM(2, 3, proj_size=3), ValueError, "proj_size"),
    (lambda t: t.nn.GRU(2, 3, proj_size=1), ValueError, "proj_size"),
    (lambda t: t.nn.RNN(2, 3, nonlinearity="gelu"), ValueError, "gelu"),
    (lambda t: t.nn.GRU(2, 3)(t.ones(0, 1, 2)), RuntimeError, "a step or more"),
    (lambda t: t.nn.GRU(2, 3)(t.ones(4, 1, 2).double()), ValueError, "float64.*float32"),
    (lambda t: t.nn.GRU(2, 3)(t.ones(4, 1, 2), t.ones(1, 2, 3)), RuntimeError, r"\(1, 1, 3\).*\(1, 2, 3\)"),
    (lambda t: t.nn.GRU(2, 3)(t.ones(4, 2), t.ones(1, 1, 3)), RuntimeError, r"\(1, 3\)"),
    (lambda t: t.nn.GRUCell(2, 3)(t.ones(4, 2), t.ones(1, 3)), RuntimeError, r"\(4, 3\)"),
    (lambda t: t.nn.LSTMCell(2, 3)(t.ones(4, 1, 2)), ValueError, "1-D or 2-D"),
    (lambda t: t.nn.utils.rnn.pack_padded_sequence(t.ones(3, 2), [1, 2]), RuntimeError, "sorted"),
    (lambda t: t.nn.utils.rnn.pack_padded_sequence(t.ones(3, 2), [1, 0]), RuntimeError, "from 1 to 3"),
    (lambda t: t.nn.utils.rnn.pack_padded_sequence(t.ones(3, 2), [1]), RuntimeError, "a length for each"),
    (lambda t: t.nn.utils.rnn.pad_packed_sequence(packed(t, [2, 1]), total_length=1), ValueError, "2 steps"),
    (lambda t: t.nn.utils.rnn.pad_sequence([]), RuntimeError, "no sequences"),
]


@pytest.mark.parametrize(("attempt", "kind", "pattern"), BAD)
def test_bad_input_is_refused(attempt, kind, pattern):
    with pytest.raises(kind, match=pattern):
        attempt(microtorch)


def test_pytorch_refuses_the_same_input(torch):
    for attempt, kind, _ in BAD:
        with pytest.raises(kind):
            attempt(torch)


@pytest.mark.parametrize("sizes", [[1, 2], [2, 2], [4, -1], []])
def test_batch_sizes_that_do_not_fit_the_data_are_refused(sizes):
    with pytest.raises(RuntimeError, match="batch_sizes"):
        nn.LSTM(2, 3)(packed(microtorch, sizes))


def test_the_loss_curve_of_an_lstm_follows_pytorch(torch, device):
    def loss(library, model, step, place):
        """Repeat the input of the step before."""
        x = library.tensor(normal(12, 16, 3, seed=step), dtype=library.float32, device=place)
        return library.nn.functional.mse_loss(model[1](model[0](x)[0])[1:], x[:-1])

    assert_same_loss_curve(
        torch, lambda t: t.nn.ModuleList([t.nn.LSTM(3, 24, 2), t.nn.Linear(24, 3)]), loss, device, 50
    )


def test_a_cell_of_ones_own_gets_pytorchs_weights(torch):
    ours, theirs = (t.nn.RNNCellBase(2, 3, False, num_chunks=5) for t in (microtorch, torch))
    assert repr(ours) == repr(theirs) and ours.bias_ih is None
    assert [(name, x.shape) for name, x in ours.named_parameters()] == [("weight_ih", (15, 2)), ("weight_hh", (15, 3))]
