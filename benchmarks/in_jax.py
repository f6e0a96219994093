"""The losses of training.py and models.py again, in JAX. Each takes its model's parameters, in their order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Work
from products import normal, random_graph
from training import LEARNING_RATE, Problem, initial_value, labels

import microtorch

Loss = tuple[Any, ...]  # a function of the parameters and the data, and then that data


def step_of(problem: Problem, loss: Callable[..., Any], *arrays: np.ndarray) -> Work:
    """A step of Adam as one XLA program, from the same starting values as the problem's."""
    shapes = [tuple(parameter.shape) for parameter in problem(microtorch)[0].parameters()]
    parameters = [jnp.asarray(initial_value(shape, index)) for index, shape in enumerate(shapes)]
    data = [jnp.asarray(array) for array in arrays]

    def update(state: Any, *data: Any) -> Any:
        ps, ms, vs, n = state
        gs = jax.grad(loss)(ps, *data)
        ms = [0.9 * m + 0.1 * g for m, g in zip(ms, gs)]
        vs = [0.999 * v + 0.001 * g * g for v, g in zip(vs, gs)]
        rate, unbias = LEARNING_RATE / (1 - 0.9**n), 1 / (1 - 0.999**n)
        ps = [p - rate * m / (jnp.sqrt(v * unbias) + 1e-8) for p, m, v in zip(ps, ms, vs)]
        return (ps, ms, vs, n + 1), gs[0]

    compiled = jax.jit(update, donate_argnums=0)
    state = parameters, *([jnp.zeros_like(p) for p in parameters] for _ in range(2)), jnp.float32(1)

    def step() -> Any:
        nonlocal state
        state, first_gradient = compiled(state, *data)
        return first_gradient.block_until_ready()

    return step


def stack(ps: list[Any], x: Any, activation: Any = None) -> Any:
    for w, b in zip(ps[:-2:2], ps[1:-2:2]):
        x = activation(x @ w.T + b)
    return x @ ps[-2].T + ps[-1]


def cross_entropy(scores: Any, y: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(scores), y[..., None], -1).mean()


def normalized(x: Any, weight: Any, bias: Any, axes: Any = -1) -> Any:
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5) * weight + bias


batch_norm = partial(normalized, axes=(0, 1, 2))


def convolve(x: Any, w: Any, stride: int = 1) -> Any:
    """Images have their channels last, as XLA prefers."""
    padding, layouts = [(w.shape[-1] // 2,) * 2] * 2, ("NHWC", "OIHW", "NHWC")
    groups = x.shape[-1] // w.shape[1]
    return jax.lax.conv_general_dilated(x, w, (stride,) * 2, padding, None, None, layouts, groups)


def images(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    return np.moveaxis(normal(shape), 1, -1), labels(10, shape[0])


def attend(*parts: Any) -> Any:
    mixed = jax.nn.dot_product_attention(*parts, is_causal=True)
    return mixed.reshape(*mixed.shape[:2], -1)


def perceptron(widths: list[int], batch: int) -> Loss:
    def loss(ps: list[Any], x: Any, y: Any) -> Any:
        return cross_entropy(stack(ps, x, jax.nn.relu), y)

    return loss, normal((batch, widths[0])), labels(widths[-1], batch)


def cnn(_channels: int, batch: int) -> Loss:
    def loss(ps: list[Any], x: Any, y: Any) -> Any:
        for w, b in (ps[:2], ps[2:4]):
            x = jax.nn.relu(convolve(x, w) + b)
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return cross_entropy(stack(ps[4:], jnp.moveaxis(x, -1, 1).reshape(batch, -1)), y)

    return loss, *images(batch, 1, 28, 28)


def gpt(depth: int, _width: int, heads: int, length: int, batch: int) -> Loss:
    def loss(ps: list[Any], tokens: Any, y: Any) -> Any:
        x = ps[0][tokens]
        for own in (ps[1 + 12 * i : 13 + 12 * i] for i in range(depth)):
            parts = jnp.split(stack(own[2:4], normalized(x, *own[:2])), 3, -1)
            x += stack(own[4:6], attend(*(part.reshape(batch, length, heads, -1) for part in parts)))
            x += stack(own[8:], normalized(x, *own[6:8]), partial(jax.nn.gelu, approximate=False))
        return cross_entropy(stack(ps[-2:], x), y)

    return loss, *(labels(65, batch, length, seed=seed) for seed in (0, 1))


def lstm(width: int, length: int, batch: int) -> Loss:
    def loss(ps: list[Any], x: Any, y: Any) -> Any:
        def cell(state: Any, gates: Any) -> Any:
            enter, forget, new, leave = jnp.split(gates + state[0] @ ps[1].T, 4, -1)
            memory = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(leave) * jnp.tanh(memory)
            return (hidden, memory), hidden

        outputs = jax.lax.scan(cell, (jnp.zeros((batch, width)),) * 2, x @ ps[0].T + ps[2] + ps[3])[1]
        return ((outputs - y) ** 2).mean()

    return loss, *(normal((length, batch, width), seed) for seed in (0, 99))


def pinn(_widths: list[int], points: int) -> Loss:
    def loss(ps: list[Any], x: Any) -> Any:
        u = partial(stack, ps, activation=jnp.tanh)
        slope = jax.grad(lambda x: u(x).sum())
        return ((jax.grad(lambda x: slope(x).sum())(x) + u(x)) ** 2).mean()

    return loss, normal((points, 1))


def gcn(nodes: int, features: int, _hidden: int) -> Loss:
    def loss(ps: list[Any], x: Any, y: Any, rows: Any, columns: Any, values: Any) -> Any:
        def spread(x: Any) -> Any:
            return jax.ops.segment_sum(values[:, None] * x[columns], rows, nodes, indices_are_sorted=True)

        return cross_entropy(spread(stack(ps[2:], jax.nn.relu(spread(stack(ps[:2], x))))), y)

    graph = (random_graph(nodes, 10) / 10).astype("float32").tocoo()
    return loss, normal((nodes, features)), labels(8, nodes), graph.row, graph.col, graph.data


def resnet() -> Loss:
    def loss(ps: list[Any], x: Any, y: Any) -> Any:
        take = iter(ps).__next__
        x = convolve(x, take()) + take()
        for stride in (1, 2, 1, 2, 1):
            inner = jax.nn.relu(batch_norm(convolve(x, take(), stride), take(), take()))
            inner = batch_norm(convolve(inner, take()), take(), take())
            x = jax.nn.relu(inner + (convolve(x, take(), stride) if stride > 1 else x))
        return cross_entropy(stack(ps[-2:], x.mean((1, 2))), y)

    return loss, *images(32, 3, 32, 32)


def mobile() -> Loss:
    def loss(ps: list[Any], x: Any, y: Any) -> Any:
        take = iter(ps).__next__
        x = convolve(x, take(), 2) + take()
        for stride in (2, 1, 2):
            x = jax.nn.hard_swish(batch_norm(convolve(x, take()), take(), take()))
            x = jax.nn.hard_swish(batch_norm(convolve(x, take(), stride), take(), take()))
            x = batch_norm(convolve(x, take()), take(), take())
        return cross_entropy(stack(ps[-2:], x.mean((1, 2))), y)

    return loss, *images(32, 3, 64, 64)


def llama() -> Loss:
    angles = np.tile(np.outer(np.arange(128), 10000 ** -(np.arange(0, 32, 2) / 32)), 2)[:, None].astype("float32")

    def normed(x: Any, weight: Any) -> Any:
        return weight * (x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6))

    def rotated(x: Any) -> Any:
        return x * np.cos(angles) + jnp.concatenate((-x[..., 16:], x[..., :16]), -1) * np.sin(angles)

    def loss(ps: list[Any], tokens: Any, y: Any) -> Any:
        x = ps[0][tokens]
        for scales, *projections, out, gate, up, down in (ps[1:9], ps[9:17]):
            q, k, v = ((normed(x, scales[0]) @ w.T).reshape(8, 128, 6, -1) for w in projections)
            x += attend(rotated(q), rotated(k), v) @ out.T
            h = normed(x, scales[1])
            x += (jax.nn.silu(h @ gate.T) * (h @ up.T)) @ down.T
        return cross_entropy(stack(ps[-2:], x), y)

    return loss, *(labels(2000, 8, 128, seed=seed) for seed in (0, 1))


def policy() -> Loss:
    def loss(ps: list[Any], states: Any, actions: Any, gains: Any, old: Any) -> Any:
        mean, log_deviation = jnp.split(stack(ps[:6], states, jnp.tanh), 2, axis=-1)
        log_density = (-((actions - mean) ** 2) / (2 * jnp.exp(log_deviation) ** 2) - log_deviation).sum(-1)
        ratio, advantage = jnp.exp(0.1 * log_density - old), (gains - gains.mean()) / (gains.std(ddof=1) + 1e-8)
        clipped = jnp.maximum(-advantage * ratio, -advantage * ratio.clip(0.8, 1.2)).mean()
        values = stack(ps[6:], states, jnp.tanh)[:, 0]
        return clipped + 0.5 * ((values - gains) ** 2).mean() - 0.01 * log_deviation.mean()

    return loss, *(normal(shape, seed) for seed, shape in enumerate([(64, 17), (64, 6), (64,), (64,)]))


def ode() -> Loss:
    def loss(ps: list[Any], start: Any, h: float = 0.05) -> Any:
        f, y = partial(stack, ps, activation=jnp.tanh), start
        for _ in range(20):
            a = f(y)
            b = f(y + h / 2 * a)
            c = f(y + h / 2 * b)
            y = y + h / 6 * (a + 2 * b + 2 * c + f(y + h * c))
        return jnp.abs(y + start).mean()

    return loss, normal((20, 2))


def recommender() -> Loss:
    def loss(ps: list[Any], users: Any, items: Any, liked: Any) -> Any:
        u, i = ps[0][users], ps[1][items]
        scores = stack(ps[2:], jnp.concatenate([u, i, u * i], 1), jax.nn.relu)[:, 0]
        return (jax.nn.softplus(scores) - liked * scores).mean()

    return loss, *(labels(n, 1024, seed=n) for n in (20_000, 10_000, 2))


def messages() -> Loss:
    def loss(ps: list[Any], x: Any, source: Any, target: Any) -> Any:
        sent = stack(ps[:4], jnp.concatenate([x[source], x[target]], -1), jax.nn.silu)
        received = jnp.zeros_like(x).at[target].add(sent)
        return (stack(ps[4:], jnp.concatenate([x, received], -1), jax.nn.silu) ** 2).mean()

    return loss, normal((3000, 64)), *labels(3000, 2, 20_000)
