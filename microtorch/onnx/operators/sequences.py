"""Recurrent layers and attention."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from microtorch import ops
from microtorch.backends.common.sequences import Unrolling
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor, describe
from microtorch.nn import functional
from microtorch.onnx.operators.table import OPERATORS, integers, operator
from microtorch.onnx.tensors import dtype_of
from microtorch.ops.arguments import widened
from microtorch.ops.sequences.recurrent import recur

Activations = list[Callable[[Tensor], Tensor]]
ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")
USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
GATE_ORDERS = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}  # where each of our gates is among ONNX's


def _activations(names: Sequence[str], **settings: Sequence[float]) -> Activations:
    """Each function that has an `alpha` or a `beta` takes the next of those that were given."""
    left, functions = {key: list(values) for key, values in settings.items()}, Activations()
    for name in names:
        if name not in ACTIVATIONS:
            raise NotImplementedError(f"not implemented for the activation {name!r}")
        function = OPERATORS[name].function
        given = {key: left[key].pop(0) for key in inspect.signature(function).parameters if left.get(key)}
        functions.append(functools.partial(function, **given))
    return functions


class Gates(NamedTuple):
    """One direction of a layer in any of ONNX's forms. A step takes the input's share of the gates, and the state."""

    functions: Activations
    clip: float | None
    r: Tensor
    bias: Tensor
    peepholes: Tensor | None
    linear_before_reset: int

    def _gate(self, number: int, x: Tensor) -> Tensor:
        return self.functions[number](x if self.clip is None else x.clamp(-self.clip, self.clip))

    def step(self, given: Tensor, hidden: Tensor, cell: Tensor | None = None) -> list[Tensor]:
        sums, n = functional.linear(hidden, self.r, self.bias), hidden.size(1)
        if cell is not None:
            into, out, forget, fresh = (given + sums).chunk(4, 1)
            p = (0, 0, 0) if self.peepholes is None else self.peepholes.chunk(3)
            cell = self._gate(0, forget + p[2] * cell) * cell + self._gate(0, into + p[0] * cell) * self._gate(1, fresh)
            return [self._gate(0, out + p[1] * cell) * self.functions[2](cell), cell]
        if len(self.r) == n:
            return [self._gate(0, given + sums)]
        update, reset, _ = self._gate(0, given + sums).chunk(3, 1)
        if self.linear_before_reset:
            past = reset * sums[:, -n:]
        else:
            past = functional.linear(reset * hidden, self.r[-n:], self.bias[-n:])
        return [self._gate(1, given[:, -n:] + past).lerp(hidden, update)]


def _recurrent(kind: str) -> Callable[..., tuple[Tensor, ...]]:
    def layer(
        x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, lengths: Tensor | None = None,
        hidden: Tensor | None = None, cell: Tensor | None = None, peepholes: Tensor | None = None, *,
        activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (), activations: Sequence[str] = (),
        clip: float | None = None, direction: Literal["forward", "reverse", "bidirectional"] = "forward",
        hidden_size: int | None = None, input_forget: Literal[0] = 0, layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        """The forms that `nn`'s layers have run on their kernel, and the rest a step at a time."""
        ways, width = [direction == "reverse", True][: 1 + (direction == "bidirectional")], len(USUAL[kind])
        x, size, names = x.transpose(0, layout), hidden_size or r.size(-1), list(activations or USUAL[kind] * 2)
        (steps, batch, features), rows = x._shape, len(GATE_ORDERS[kind]) * size
        b = w.new_zeros(len(ways), 2 * rows) if b is None else b
        start = [x.new_zeros(len(ways), batch, size) if s is None else s.transpose(0, layout) for s in (hidden, cell)]
        wanted = [(rows, features), (rows, size), (2 * rows,), (batch, size), (batch, size)]
        for part, shape in zip([w, r, b, *start], wanted):
            if part._shape != (len(ways), *shape) or part.dtype is not x.dtype:
                raise RuntimeError(f"{kind}: {describe(part)} does not suit {describe(x)} and {size} hidden units")
        is_ragged = lengths is not None and integers(lengths) != [steps] * batch
        is_plain = not is_ragged and clip is None and peepholes is None and (kind != "GRU" or linear_before_reset)
        functions, results = _activations(names, alpha=activation_alpha, beta=activation_beta), []
        for way, back in enumerate(ways):
            own, state = slice(way * width, (way + 1) * width), [s[way] for s in start[: 1 + (kind == "LSTM")]]
            weights = [w[way], r[way], *b[way].chunk(2)]
            if is_plain and names[own] in (USUAL[kind], ["Relu"]):
                ours = [ops.cat([each.narrow(0, i * size, size) for i in GATE_ORDERS[kind]]) for each in weights]
                run = Unrolling(f"RNN_{names[way].upper()}" if kind == "RNN" else kind, [batch] * steps, back)
                y, *state = recur(run, x.flatten(0, 1), state, [*ours, None])
                results.append([y.view(steps, batch, size), *state])
                continue
            holes, ys = None if peepholes is None else peepholes[way], []
            gates = Gates(functions[own], clip, weights[1], weights[3], holes, linear_before_reset)
            for time, given in list(enumerate(functional.linear(x, weights[0], weights[2])))[:: -1 if back else 1]:
                new = gates.step(given, *state)
                live = None if lengths is None or not is_ragged else (lengths > time)[:, None]
                state = new if live is None else [ops.where(live, *pair) for pair in zip(new, state)]
                ys.append(new[0] if live is None else ops.where(live, new[0], 0))
            results.append([ops.stack(ys[:: -1 if back else 1]), *state])
        ys, *finals = map(list, zip(*results))
        y = ops.stack(ys, 1)
        return y.permute(2, 0, 1, 3) if layout else y, *(ops.stack(parts, layout) for parts in finals)

    return layer


for _kind in USUAL:
    operator(_kind, most_outputs=2 + (_kind == "LSTM"))(_recurrent(_kind))


def _heads_first(x: Tensor, heads: int | None) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(2, (heads, -1)).transpose(1, 2)


def _hidden(mask: Tensor | None, seen: Tensor) -> Tensor:
    """A mask of either kind that also hides what is not `seen`."""
    return seen if mask is None else mask & seen if mask.dtype is dtypes.bool_ else ops.where(seen, mask, -math.inf)


@operator("Attention", most_outputs=4)
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, past_key: Tensor | None = None,
    past_value: Tensor | None = None, lengths: Tensor | None = None, *, is_causal: int = 0,
    kv_num_heads: int | None = None, left_window_size: int = -1, q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0, right_window_size: int = -1, scale: float | None = None,
    softcap: float = 0, softmax_precision: int = 0, outputs: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The scores are held whole only if they are capped or asked for. Softmax is never narrower than float32."""
    q, k, v = map(_heads_first, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    if past_key is not None or past_value is not None:
        k, v = ops.cat([past_key, k], 2), ops.cat([past_value, v], 2)  # type: ignore[list-item]
    keys, before = ops.arange(k.size(2), device=k.device), 0 if past_key is None else past_key.size(2)
    if mask is not None and mask.size(-1) < len(keys):
        mask = functional.pad(mask, [0, len(keys) - mask.size(-1)], value=-math.inf if mask.is_floating_point() else 0)
    places = ops.arange(before, before + q.size(2), device=q.device)[:, None]
    if lengths is not None:
        mask, places = _hidden(mask, keys < lengths.view(-1, 1, 1, 1)), places + lengths.view(-1, 1, 1, 1) - q.size(2)
    fuses = outputs < 4 and not softcap and (not softmax_precision or dtype_of(softmax_precision).itemsize <= 4)
    causal = bool(is_causal and fuses and not before and lengths is None)  # the kernel skips what that hides
    if (ahead := 0 if is_causal else right_window_size) >= 0 and not causal:
        mask = _hidden(mask, keys <= places + ahead)
    if left_window_size >= 0:
        mask = _hidden(mask, keys >= places - left_window_size)
    stages = []
    if fuses:
        y = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
    else:
        spread, values = (widened(x).repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
        raw = widened(q) * (q.size(3) ** -0.5 if scale is None else scale) @ spread.mT
        capped = scores = softcap * (raw / softcap).tanh() if softcap else raw
        if mask is not None:
            scores = _hidden(scores, mask) if mask.dtype is dtypes.bool_ else scores + mask
        blind = (scores == -math.inf).all(-1, True)  # a query that sees no key gives zeros
        wide = dtypes.promote_types(scores.dtype, dtype_of(softmax_precision or 1))
        weights = scores.masked_fill(blind, 0).to(wide).softmax(-1).masked_fill(blind, 0).to(values.dtype)
        y, stages = (weights @ values).to(q.dtype), [(raw, capped, scores, weights)[qk_matmul_output_mode].to(q.dtype)]
    return y if query.ndim == 4 else y.transpose(1, 2).flatten(2), k, v, *stages


@operator("RotaryEmbedding", frozen=[1, 2])
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *, interleaved: int = 0,
    num_heads: int | None = None, rotary_embedding_dim: int = 0,
) -> Tensor:  # fmt: skip
    heads = _heads_first(x, num_heads)
    count, axis = rotary_embedding_dim or heads.size(3), -1 if interleaved else -2
    cos, sin = ((table if positions is None else table[positions]).unsqueeze(1) for table in (cos, sin))
    a, b = heads[..., :count].unflatten(3, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    y = ops.cat([ops.stack([cos * a - sin * b, sin * a + cos * b], axis).flatten(3), heads[..., count:]], 3)
    return y if x.ndim == 4 else y.transpose(1, 2).flatten(2)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:  # fmt: skip
    places = ops.arange(update.size(axis), device=cache.device).view(-1, *[1] * (cache.ndim - 1 - axis % cache.ndim))
    places = places if starts is None else places + starts.view(-1, *[1] * (cache.ndim - 1))
    return cache.scatter(axis, (places % cache.size(axis) if mode == "circular" else places).expand_as(update), update)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: int = 0) -> Tensor:
    times = ops.arange(x.size(time_axis), device=x.device)[:, None]
    sources = ops.where(times < lengths, lengths - 1 - times, times).transpose(batch_axis, 1)
    return x.gather(time_axis, sources[(..., *[None] * (x.ndim - 2))].expand_as(x))
