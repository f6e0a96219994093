import numpy as np
from scipy import special

from table.row import Row, call, x

INDICES = np.array([[0, 3, 1], [3, 3, 2]])
SEEN = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0]], bool)  # the second query sees nothing
Q, K, V = x(2, 3, 2), x(2, 4, 2), x(2, 4, 3)
HIDDEN, WIDTH = 2, 3


def attention(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        key, value = (np.repeat(part, query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = query @ key.swapaxes(-1, -2) * (scale or query.shape[-1] ** -0.5)
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
    powers = np.exp(scores) * (np.tri(*scores.shape[-2:]) if is_causal else 1)
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300) @ value


def layer(kind):
    """A one-layer network as a function of its input, state and weights."""

    def function(library, input, state, weights, **options):
        module = getattr(library.nn, kind)(weights[0].shape[1], state[-1].shape[-1], **options)
        for (name, _), weight in zip(list(module.named_parameters()), weights, strict=True):
            delattr(module, name)
            setattr(module, name, weight)
        output, last = module(input, tuple(state) if kind == "LSTM" else state[0])
        return (output, *last) if kind == "LSTM" else (output, last)

    def reference(input, state, weights, nonlinearity="tanh", bias=True, proj_size=0):
        w_ih, w_hh, b_ih, b_hh = weights[:4] if bias else (*weights[:2], 0, 0)
        h, c, outputs, size = state[0][0], state[-1][0], [], state[-1].shape[-1]
        for row in input:
            given, sums = row @ w_ih.T + b_ih, h @ w_hh.T + b_hh
            if kind == "LSTM":
                i, f, g, o = np.split(given + sums, 4, -1)
                c = special.expit(f) * c + special.expit(i) * np.tanh(g)
                h = special.expit(o) * np.tanh(c) @ (weights[-1].T if proj_size else np.eye(size))
            elif kind == "GRU":
                r, z, _ = np.split(special.expit(given + sums), 3, -1)
                h = (1 - z) * np.tanh(given[..., -size:] + r * sums[..., -size:]) + z * h
            else:
                h = np.tanh(given + sums) if nonlinearity == "tanh" else np.maximum(given + sums, 0)
            outputs.append(h)
        return (np.stack(outputs), h[None], c[None])[: 1 + len(state)]

    def sample(*batch, width=WIDTH, **options):
        rows, size = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * HIDDEN, options.get("proj_size", HIDDEN)
        shapes = [(rows, WIDTH), (rows, size)] + [(rows,)] * 2 * options.get("bias", True)
        weights = [x(*shape, low=-1, high=1) for shape in shapes + [(size, HIDDEN)] * (size != HIDDEN)]
        state = [x(1, *batch, size)] + [x(1, *batch, HIDDEN)] * (kind == "LSTM")
        return call(x(3, *batch, width), state, weights, **options)

    def large(length, batch, width, size):
        rows = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * size
        weights = [x(*shape, low=-0.05, high=0.05) for shape in [(rows, width), (rows, size), (rows,), (rows,)]]
        return call(x(length, batch, width), [x(1, batch, size)] * (1 + (kind == "LSTM")), weights)

    extra = {"RNN": [sample(2, nonlinearity="relu")], "GRU": [], "LSTM": [sample(1, proj_size=1)]}[kind]
    return Row(
        f"nn.{kind}",
        reference,
        [sample(2), sample(bias=False), *extra],
        function=function,
        large=[large(35, 20, 100, 200), large(100, 1, 40, 64)],
        bad=[(sample(2, width=4), RuntimeError, r"\(6, 4\).*weight_ih_l0"), (sample(2, 2), ValueError, "2-D or 3-D")],
    )


ROWS = [
    Row(
        "nn.functional.embedding",
        lambda indices, weight: weight[indices],
        [call(indices, x(5, 3)) for indices in (INDICES, INDICES.astype(np.int32), np.array(4), INDICES[:0])],
        bad=[
            (call(INDICES, x(3, 2)), IndexError, "index 3 .* (3 rows|size 3)"),
            (call(-INDICES, x(5, 2)), IndexError, "index -3"),
            (call(-INDICES.astype(np.int32), x(5, 2)), IndexError, "index -3"),
            (call(x(2), x(5, 2)), RuntimeError, "int64 or int32.*float64"),
            (call(INDICES, x(5)), RuntimeError, "matrix"),
            (call(INDICES, x(5, 2), padding_idx=5), AssertionError, "padding_idx 5"),
        ],
    ),
    Row(
        "nn.functional.scaled_dot_product_attention",
        attention,
        [
            call(Q, K, V),
            call(Q, K, V, is_causal=True, scale=0.3),
            call(x(5, 2), x(3, 2), x(3, 1), is_causal=True),
            call(Q, K, V, SEEN),
            call(Q, K, V, x(3, 4)),
            call(Q, K, V, x(2, 1, 4)),
            call(x(2, 2), x(4, 2), x(4, 2), SEEN[:2]),
            call(x(2, 1, 3, 2), x(2, 2, 2), x(1, 2, 1)),
            call(x(4, 3, 1), x(2, 2, 1), x(2, 2, 1), x(4, 1, 2), enable_gqa=True),
            call(x(1, 6, 3, 1), x(1, 2, 2, 1), x(1, 3, 2, 1), enable_gqa=True),
            call(x(3, 2), x(0, 2), x(0, 2)),
        ],
        bad=[
            (call(Q, x(2, 4, 3), V), RuntimeError, r"as wide.*\(2, 4, 3\)"),
            (call(Q, K, x(2, 5, 3)), RuntimeError, r"one value.*\(2, 5, 3\)"),
            (call(Q, x(3, 4, 2), x(3, 4, 2)), RuntimeError, "do not broadcast"),
            (call(x(3, 3, 2), K, V, enable_gqa=True), RuntimeError, "must divide"),
            (call(x(2), K, V), RuntimeError, "2 dimensions"),
            (call(Q, K, V, SEEN.T), RuntimeError, r"\(4, 3\).*\(2, 3, 4\)"),
            (call(Q, K, V, SEEN.astype(np.int64)), RuntimeError, "int64"),
            (call(Q, K, np.ones((2, 4, 3), np.float32)), RuntimeError, "dtypes differ"),
        ],
        large=[
            call(*[x(4, 6, 197, 64)] * 3),
            call(x(2, 8, 300, 48), x(2, 2, 300, 48), x(2, 2, 300, 48), is_causal=True, enable_gqa=True),
            call(*[x(32, 3, 49, 32)] * 3, x(3, 49, 49)),
            call(x(2, 12, 1, 64), x(2, 12, 700, 64), x(2, 12, 700, 64)),
        ],
    ),
    *map(layer, ["RNN", "GRU", "LSTM"]),
]
