"""Attention's kernels, its memory and its dropout, and the layers that are built on it."""

import math
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numpy as np
import pytest
from twins import assert_same_initialisation, assert_same_loss_curve, assert_same_results_and_gradients, normal

import microtorch
from microtorch import nn
from microtorch._kernels import memory
from microtorch.autograd import gradcheck, gradgradcheck
from microtorch.backends import CPU, Backend
from microtorch.backends.common.sequences import AttentionOptions
from microtorch.nn.functional import scaled_dot_product_attention as attention

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_gpt.py"
# Queries, keys, and the widths of keys and values: tails of vectors, and several blocks of each.
SHAPES = [(1, 1, 1, 1), (19, 7, 5, 3), (70, 133, 16, 67), (261, 200, 3, 8), (9, 20, 300, 260), (523, 110, 9, 64)]
MASKS = {
    "none": lambda rows, keys, dtype: None,
    "boolean": lambda rows, keys, dtype: (normal(rows, keys) > 0) & (np.arange(rows) != 2)[:, None],
    "transposed": lambda rows, keys, dtype: (normal(keys, rows) > 0).T,
    "padding": lambda rows, keys, dtype: np.arange(keys) >= np.reshape([0, keys * 3 // 4], (2, 1, 1)),
    "bias": lambda rows, keys, dtype: normal(2, rows, keys).astype(dtype) * 9,
    "by query": lambda rows, keys, dtype: normal(rows, 1) > 0,
}


def passes(backend, shape, mask, causal, dropout, dtype):
    rows, keys, depth, value_depth = shape
    shapes = [(rows, 2, depth), (keys, 1, depth), (keys, 2, value_depth), (rows, 2, value_depth)]
    *parts, grad = (normal(*size, seed=i).astype(dtype).swapaxes(0, 1) for i, size in enumerate(shapes))
    seeds = np.random.default_rng(0).integers(-(2**31), 2**31, (2, rows, 1), np.int32) if dropout else None
    arguments = *parts, MASKS[mask](rows, keys, dtype), seeds, AttentionOptions(causal, depth**-0.5, dropout, True)
    with np.errstate(divide="ignore"):
        result, statistics = backend.attend(*arguments)
        grads = backend.attend_backward(*arguments, result, statistics, grad, mask == "bias")
        return [x for x in (result, *grads) if x is not None]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_kernels_match_the_reference(instruction_set, mask, dtype, tolerance):
    for shape in SHAPES:
        for causal, dropout in [(False, 0), (True, 0.3)]:
            arguments = shape, mask, causal, dropout, dtype
            for got, wanted in zip(passes(CPU, *arguments), passes(Backend(np, "cpu", None), *arguments), strict=True):
                np.testing.assert_allclose(got, wanted, 0, tolerance * np.abs(wanted).max(initial=1), strict=True)


def formula(query, key, value, mask, causal):
    """Attention and the gradients of its sum against the query's first column, in float64."""
    query, key, value = leaves = [x.detach().double().requires_grad_() for x in (query, key, value)]
    scores = query @ key.mT / query.shape[-1] ** 0.5
    scores = scores + mask.double() if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    later = microtorch.ones(scores.shape[-2:]).triu(1).bool() & causal
    result = scores.masked_fill(later, -math.inf).softmax(-1) @ value
    return result, *microtorch.autograd.grad(result, leaves, query.detach()[..., :1].expand(result.shape))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2), ("float32", 1e-5), ("float64", 1e-13)]
)
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 70])
def test_grouped_heads_and_few_queries_in_every_dtype(instruction_set, rows, dtype, tolerance):
    cases = [(1, 230, 72, 147), (70 if rows == 1 else 5, 101, 19, 16), (2, 3, 1, 1)]
    for case, (groups, keys, depth, value_depth) in enumerate(cases):
        shapes = [(groups, 4, rows, depth), (groups, 1, keys, depth), (groups, 1, keys, value_depth), (4, rows, keys)]
        *parts, bias = (
            microtorch.tensor(normal(*shape, seed=i), dtype=getattr(microtorch, dtype))
            for i, shape in enumerate(shapes)
        )
        parts[1] = parts[1].mT.contiguous().mT if rows == 2 else parts[1]
        mask, causal = [bias, (bias > 0) | (microtorch.arange(keys) == 0), bias.float()][case], rows == 3
        wanted, inferred = formula(*parts, mask, causal), attention(*parts, mask, is_causal=causal)
        result = attention(*[x.requires_grad_() for x in parts], mask, is_causal=causal)
        grads = microtorch.autograd.grad(result, parts, parts[0].detach()[..., :1].expand(result.shape))
        for got, exact in zip((inferred, result, *grads), (wanted[0], *wanted), strict=True):
            assert got.dtype is parts[0].dtype and got.shape == exact.shape
            assert (got.double() - exact).abs().max() <= tolerance * exact.abs().max().clamp(min=1)


@pytest.mark.parametrize("mask_shape", [(9,), (2, 1, 1, 9), (6, 1, 9)])
def test_grouped_heads_of_one_query_equal_repeated_ones(device, mask_shape):
    shapes = [(2, 6, 1, 5), (2, 2, 9, 5), (2, 2, 9, 4), mask_shape]
    query, key, value, mask = leaves = [
        microtorch.tensor(normal(*x), device=device, requires_grad=True) for x in shapes
    ]
    found = []
    for counts in [(3, 3), (1, 1), (1, 3), (3, 1)]:
        microtorch.manual_seed(0)
        repeated = [x.repeat_interleave(count, 1) for x, count in zip((key, value), counts)]
        result = attention(query, *repeated, mask, 0.3, enable_gqa=True)
        found.append([result, *microtorch.autograd.grad(result.square().sum(), leaves)])
    assert all(
        a.shape == b.shape and microtorch.allclose(a, b, 0, 1e-12) for each in found for a, b in zip(each, found[0])
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_bits_do_not_depend_on_the_thread_count(dtype):
    found = []
    for threads in (1, 2, 3):
        microtorch.set_num_threads(threads)
        found.append([x.tobytes() for x in passes(CPU, (300, 300, 8, 8), "boolean", True, 0.1, dtype)])
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("dtype", [microtorch.float32, microtorch.bfloat16])
def test_grouped_heads_share_one_gradient_of_their_keys(dtype):
    query = microtorch.ones(1, 32, 8, 16, dtype=dtype, requires_grad=True)
    key = microtorch.ones(1, 2, 4096, 16, dtype=dtype, requires_grad=True)
    before = memory.usage()[0]
    microtorch.autograd.grad(attention(query, key, key, enable_gqa=True).sum(), [query, key])
    assert memory.usage()[1] - before < 8 * key.numel() * 4


@pytest.mark.parametrize("options", ["causal", "bias", "key bias"])
def test_long_sequences_match_pytorch(torch, device, options):
    def use(library, _, put):
        q, k, v = (put(normal(2, heads, n, 12, seed=n + heads)) for heads, n in [(4, 270), (2, 150), (1, 150)])
        mask = None if options == "causal" else put(normal(270 if options == "bias" else 1, 150))
        function = library.nn.functional.scaled_dot_product_attention
        return function(q, k, v, mask, is_causal=mask is None, enable_gqa=True)

    assert_same_results_and_gradients(torch, lambda library: library.nn.Identity(), use, device)


@pytest.mark.parametrize("case", ["plain", "causal with dropout", "boolean mask", "mask with gradient"])
def test_memory_is_linear_in_the_length(case):
    def peak(length):
        q, k, v = (microtorch.randn(1, length, 8, requires_grad=True) for _ in range(3))
        options = {
            "causal with dropout": {"is_causal": True, "dropout_p": 0.1},
            "boolean mask": {"attn_mask": (microtorch.rand(length) > 0.5).expand(length, length)},
            "mask with gradient": {"attn_mask": microtorch.zeros(length, requires_grad=True)},
        }.get(case, {})
        before = memory.usage()[0]
        attention(q, k, v, **options).sum().backward()
        return memory.usage()[1] - before

    short, long = peak(1024), peak(4096)
    assert 4096 * 8 * 4 < long < min(4.5 * short, 4096**2 * 4 / 4)


@pytest.mark.parametrize("length", [2, 40])
@pytest.mark.parametrize("hidden", [False, -math.inf])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_fully_masked_row_gives_zeros_and_finite_gradients(device, length, hidden, create_graph):
    parts = [microtorch.randn(2, length, 4, device=device, requires_grad=True) for _ in range(3)]
    mask = microtorch.full((length, length), True if hidden is False else 0.0, device=device)
    mask[1] = hidden
    result = attention(*parts, mask)
    grads = microtorch.autograd.grad(result.sum(), parts, create_graph=create_graph)
    assert result[:, 0].all()
    assert not result[:, 1].any()
    assert not grads[0][:, 1].any()
    assert all(grad.isfinite().all() for grad in grads)


def test_a_row_of_hugely_negative_scores_has_the_gradient_of_a_plain_mean(device):
    q, value = microtorch.zeros(5, 2, device=device), microtorch.ones(5, 2, device=device, requires_grad=True)
    attention(q, q, value, microtorch.full((5, 5), -1e30, device=device)).sum().backward()
    assert microtorch.allclose(value.grad, microtorch.ones_like(value))


def test_nan_spreads_from_a_query_to_its_own_row_alone(device):
    q, k = microtorch.ones(2, 20, 3, device=device).unbind()
    q[4, 0] = math.nan
    assert attention(q, k, k, is_causal=True).isnan().all(1).tolist() == [i == 4 for i in range(20)]


def test_dropout_drops_weights_independently_and_keeps_their_mean(device):
    q, identity = microtorch.zeros(2, 200, 1, device=device), microtorch.eye(200, device=device)
    first, second = (attention(q, q, identity, dropout_p=0.25).cpu().numpy() * 200 for _ in range(2))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert abs(first.mean() - 1) < 0.01
    for a, b in [(first, second), first, (first[:, 1:], first[:, :-1]), (first[..., 1:], first[..., :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02
    assert not attention(q, q, identity, dropout_p=1).any()
    with pytest.raises(RuntimeError, match="dropout_p"):
        attention(q, q, q, dropout_p=1.5)


def test_gradients_of_every_order_drop_the_same_weights(device):
    def function(*parts):
        microtorch.manual_seed(1)
        return attention(*parts, dropout_p=0.4, is_causal=True)

    parts = [microtorch.tensor(normal(4, 2, seed=seed), device=device, requires_grad=True) for seed in range(3)]
    assert gradcheck(function, parts)
    assert gradgradcheck(function, parts)
    fused, recorded = (microtorch.autograd.grad(function(*parts).sum(), parts, create_graph=flag) for flag in (0, 1))
    assert all(microtorch.allclose(a, b, 0, 1e-13) for a, b in zip(fused, recorded))


def test_heads_merge_again_without_a_copy():
    x = microtorch.ones(2, 9, 4, 8)
    assert attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()
    assert attention(x, x, x).is_contiguous()


HEADS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 3, "vdim": 5, "add_bias_kv": True},
    {"add_zero_attn": True, "add_bias_kv": True, "batch_first": True},
]


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("options", HEADS, ids=str)
def test_multihead_attention_matches_pytorch(torch, device, options, batch):
    def use(_, layer, put):
        def sequence(length, width):
            return put(normal(*((*batch, length) if layer.batch_first else (length, *batch)), width, seed=width))

        q, k, v = sequence(4, 8), sequence(5, layer.kdim), sequence(5, layer.vdim)
        padding, causal = put(np.arange(5) > normal(*batch, 1) + 3), put(~np.tri(4, 5, dtype=bool))
        return [
            layer(q, k, v),
            layer(q, k, v, padding, attn_mask=causal, average_attn_weights=False),
            layer(q, k, v, padding, False, causal, is_causal=True),
            layer(q, k, v, padding, False, put(np.eye(4, 5, 1, dtype=bool)), is_causal=True),
            layer(q, k, v, put(normal(*batch, 5)), False, put(normal(2 * math.prod(batch), 4, 5))),
            layer(q, q, q, need_weights=False) if layer.kdim == 8 else None,
        ]

    assert_same_results_and_gradients(torch, lambda t: t.nn.MultiheadAttention(8, 2, **options), use, device)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "norm_first": True, "activation": "gelu"}, {"bias": False}], ids=str
)
def test_the_transformer_matches_pytorch(torch, device, options):
    def use(library, model, put):
        source, target = (put(normal(*((3, n) if model.batch_first else (n, 3)), 8, seed=n)) for n in (5, 4))
        causal = library.nn.Transformer.generate_square_subsequent_mask(4, source.device, library.float64)
        padding, hidden = put(np.arange(5) > np.c_[[4, 2, 3]]), put(np.eye(5, dtype=bool))
        return [
            model(source, target, tgt_mask=causal),
            model(source, target, hidden, causal < 0, hidden[1:], padding, padding[:, :4], padding),
            model(source[0], target[0], put(normal(*[len(source[0])] * 2))),
        ]

    assert_same_results_and_gradients(torch, lambda t: t.nn.Transformer(8, 2, 2, 2, 6, 0.0, **options), use, device)


def test_initialisation_matches_pytorch(torch):
    assert_same_initialisation(torch, lambda t: t.nn.MultiheadAttention(128, 2, add_bias_kv=True, kdim=9))
    assert_same_initialisation(torch, lambda t: t.nn.TransformerDecoderLayer(64, 2, 128))
    assert_same_initialisation(torch, lambda t: t.nn.Transformer(64, 2, 1, 1, 128, batch_first=True))


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_layer_drops_weights_only_while_training(device, need_weights):
    layer, x = nn.MultiheadAttention(4, 2, 0.5).to(device), microtorch.randn(6, 4, device=device)
    assert not layer(x, x, x, None, need_weights)[0].equal(layer(x, x, x, None, need_weights)[0])
    assert layer.eval()(x, x, x, None, need_weights)[0].equal(layer(x, x, x, None, need_weights)[0])


def attend_with(t, key=(5, 3, 4), **options):
    return t.nn.MultiheadAttention(4, 2)(t.ones(5, 3, 4), t.ones(key), t.ones(5, 3, 4), **options)


BAD = [
    (lambda t: t.nn.MultiheadAttention(5, 2), AssertionError, "divisible"),
    (lambda t: t.nn.MultiheadAttention(4, 0), ValueError, "num_heads=0"),
    (lambda t: attend_with(t, (6, 3, 4)), AssertionError, r"\(6, 3, 4\)"),
    (lambda t: attend_with(t, is_causal=True), RuntimeError, "attn_mask"),
    (lambda t: attend_with(t, attn_mask=t.ones(3, 5, 5)), RuntimeError, r"\(6, 5, 5\)"),
    (lambda t: attend_with(t, attn_mask=t.ones(5, 5).long()), AssertionError, "int64"),
    (lambda t: attend_with(t, key_padding_mask=t.ones(5, 3)), AssertionError, r"\(3, 5\)"),
    (lambda t: t.nn.TransformerEncoderLayer(4, 2, activation="tanh"), RuntimeError, "tanh"),
    (
        lambda t: t.nn.Transformer(4, 2, 1, 1, 4, batch_first=True)(t.ones(2, 3, 4), t.ones(1, 3, 4)),
        RuntimeError,
        "one",
    ),
]


@pytest.mark.parametrize(("attempt", "kind", "pattern"), BAD)
def test_bad_input_is_refused(attempt, kind, pattern):
    with pytest.raises(kind, match=pattern):
        attempt(microtorch)


def test_pytorch_refuses_the_same_input(torch):
    for attempt, kind, _ in BAD:
        with pytest.raises(kind):
            attempt(torch)


@pytest.fixture
def example(monkeypatch):
    """Loads the GPT example with only its import changed."""
    pytest.importorskip("tqdm", reason="the examples need tqdm")

    def load(library):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "microtorch", library)
            patch.setitem(sys.modules, "microtorch.nn", library.nn)
            spec = spec_from_file_location("train_gpt", EXAMPLE)
            module = module_from_spec(spec)
            spec.loader.exec_module(module)
        return module

    return load


def test_the_loss_curve_of_a_gpt_follows_pytorch(torch, device, example):
    scripts = {library: example(library) for library in (microtorch, torch)}
    text = np.tile(np.random.default_rng(0).integers(11, size=30), 10)

    def loss(library, model, step, place):
        starts = np.random.default_rng(step).integers(200, size=8)
        return scripts[library].loss_at(model, *(library.tensor(x, device=place) for x in (text, starts)))

    assert_same_loss_curve(torch, lambda library: scripts[library].GPT(11, 2, 2, 32, 20), loss, device)


def test_the_example_runs_on_a_file(example, tmp_path, monkeypatch, capsys):
    path = tmp_path / "text.txt"
    path.write_text("æbc " * 200, encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--data", str(path), "--steps", "8", "--sample", "70"])
    example(microtorch).main()
    report, _, sample = capsys.readouterr().out.splitlines()
    assert float(report.split()[2]) < math.log(4)
    assert len(sample) == 71
    assert set(sample) == set("æbc ")
    path.write_text("too short")
    with pytest.raises(SystemExit, match="too short"):
        example(microtorch).main()
