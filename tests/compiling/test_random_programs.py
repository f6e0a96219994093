"""Seeded random programs of formulas, views, writes, products and sums give eager mode's results and effects."""

import random

import numpy as np
import pytest

import microtorch as mt
from microtorch.nn import functional

CALLS = 6
UNARY = [
    mt.tanh, mt.sin, mt.relu, mt.neg, mt.sigmoid, mt.clone, functional.gelu, lambda x: x * 0.5, lambda x: x * 1,
    lambda x: 1 - x, lambda x: x / 3, lambda x: x.clamp(-1, 1), lambda x: x.detach(), lambda x: x.contiguous(),
    lambda x: x.softmax(-1), lambda x: x.cumsum(0), lambda x: functional.dropout(x, 0.25), lambda x: x.t(),
    lambda x: x.view_as(x), lambda x: x.flip(0), lambda x: x.reshape(-1).reshape(x.shape), lambda x: x[:, :],
    lambda x: x.sum(0, keepdim=True).expand_as(x), lambda x: x - x.mean(1, keepdim=True), lambda x: x * x.mean(),
    lambda x: x + mt.ones_like(x), lambda x: mt.zeros_like(x), lambda x: (x + 0j).real, lambda x: x[1] + x,
    lambda x: functional.layer_norm(x, x.shape[-1:], eps=0.1), lambda x: mt.cat(x.chunk(2)[::-1]),
]  # fmt: skip
BINARY = [
    mt.add, mt.sub, mt.mul, lambda a, b: a / (b * b + 1), lambda a, b: mt.where(a > 0.123, a, b * 0.5),
    lambda a, b: a @ b / len(a), lambda a, b: (a @ b.t() + a).tanh(), lambda a, b: a * (b < 0.321),
    lambda a, b: functional.linear(a, b, a[0]).sigmoid(), lambda a, b: mt.lerp(a, b, 0.25),
]  # fmt: skip
WRITES = [
    lambda a, b: a.add_(b), lambda a, b: a.mul_(0.5), lambda a, b: a.copy_(b), lambda a, b: a.tanh_(),
    lambda a, b: a[0].sub_(b[1]), lambda a, b: a.t().add_(b.sin()), lambda a, b: a.zero_(),
    lambda a, b: a.__setitem__((slice(None), 1), 2.0), lambda a, b: a.masked_fill_(b > 0.777, 0.25),
]  # fmt: skip


def program(seed, learns):
    """A function of three square matrices and a fourth that it holds. Where it learns, it writes only to copies."""
    choose, steps = random.Random(seed), []
    for count in range(4, choose.randint(8, 30)):
        kind = choose.choices([UNARY, BINARY, WRITES], [4, 4, 1 if learns else 2])[0]
        places = [max(0, count - 1 - int(choose.expovariate(0.4))), choose.randrange(count)]
        steps.append((kind, choose.choice(kind), places))
    wanted = [len(steps) + 3, *choose.sample(range(len(steps) + 4), 2)]

    def run(held, *arguments):
        values = [held, *arguments]
        for kind, function, places in steps:
            a, b = (values[place] for place in places)
            if kind is WRITES:
                a = a.clone() if learns or 0 in a.stride() else a
                function(a, b)
            values.append(a if kind is WRITES else function(a) if kind is UNARY else function(a, b))
        return [values[place] for place in wanted]

    return run


def history(seed, size, learns, mode):
    """Everything that can be seen after each call. Some results are kept across calls, and some are not."""
    dtype = np.float32 if size < 10 else np.float64  # long sums and steep gradients magnify rounding
    rng, run, seen, kept = np.random.default_rng(seed), program(seed, learns), [], []

    def matrix():
        return mt.tensor(rng.standard_normal((size, size), dtype), requires_grad=learns)

    held, steady = matrix(), matrix()

    def forward(*arguments):
        return run(held, *arguments)

    def step(*arguments):
        results = forward(*arguments)
        if learns:
            held.grad = None
            (sum(x.sin().sum() for x in results) + held.sum()).backward()
        return results

    forward = mt.compile(forward) if mode == "compile" else forward
    step = mt.capture(step) if mode == "capture" else step
    mt.manual_seed(seed)
    for call in range(CALLS):
        fresh = matrix()
        arguments = [steady, fresh, fresh.detach() if seed % 3 == 0 and call > 3 else matrix()]
        results = step(*arguments)
        tensors = [*results, held, *arguments]
        seen += [x.detach().clone() for x in tensors] + [x.grad.clone() for x in tensors[3:] if x.grad is not None]
        kept += results[: seed % 4] if learns else []  # without learning, they may be views that later calls write to
        del results, tensors
    return [x.detach().numpy() for x in seen + kept]


@pytest.mark.filterwarnings("error:capture")
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize(("size", "seeds"), [(4, range(120)), (60, range(120, 140)), (200, range(140, 146))])
def test_random_programs(size, seeds, learns):
    for seed in seeds:
        expected = history(seed, size, learns, "eager")
        for mode in ("compile", "capture"):
            for found, wanted in zip(history(seed, size, learns, mode), expected, strict=True):
                scale = np.abs(wanted).max(initial=1)
                np.testing.assert_allclose(
                    found, wanted, 0, (1e-4 if size < 10 else 1e-9) * scale, err_msg=f"{mode}, seed {seed}"
                )
