"""Fused and quantised products beside microtorch's own plain float32 product.

The peers are that product with the weights stored in each of the two orders, and the faster one counts.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from harness import OURS, Case, Work, main
from products import normal

import microtorch
from microtorch import fused, quant

Tensor = microtorch.Tensor


def beside_float32(
    name: str, target: float, operands: Callable[[], tuple[Tensor, Tensor]], ours: Callable[[], Work], tolerance: float
) -> Case:
    def plain(transposed: bool) -> Work:
        a, weight = operands()
        b = weight.T if transposed else weight.T.contiguous()
        return lambda: a @ b

    builders = {"float32": partial(plain, False), "float32_transposed": partial(plain, True), OURS: ours}
    return Case(f"fused/{name}", target, builders, tolerance)


def floats(m: int, k: int, n: int) -> tuple[Tensor, Tensor]:
    return microtorch.from_numpy(normal((m, k))), microtorch.from_numpy(normal((n, k), 1)) / k**0.5


def low_bit(
    name: str, target: float, sizes: tuple[int, int, int], dtype: str, group: int | None, **options: Any
) -> Case:
    """Float32 in and out. The peers multiply by the same weights, dequantised."""

    def operands() -> tuple[Tensor, Tensor]:
        a, weight = floats(*sizes)
        return a, quant.quantize(weight, dtype, group).dequantize()

    def ours() -> Work:
        a, weight = floats(*sizes)
        return partial(fused.Plan(fused.Spec(a.shape), quant.quantize(weight, dtype, group).mT, **options), a)

    return beside_float32(name, target, operands, ours, 2e-2 if options else 1e-5)


def integers(target: float, m: int, k: int, n: int) -> Case:
    def codes() -> list[Tensor]:
        rng = np.random.default_rng(0)
        return [microtorch.from_numpy(rng.integers(-128, 128, shape, np.int8)) for shape in ((m, k), (n, k))]

    def ours() -> Work:
        a, weight = codes()
        return partial(fused.Plan(fused.Spec(a.shape, "int8"), weight.T), a)

    return beside_float32("int8", target, lambda: tuple(x.float() for x in codes()), ours, 1e-6)


class Timed:
    """A result that is timed as it is, but checked after steps that are not timed."""

    def __init__(self, result: Tensor, finish: Callable[[Tensor], Tensor]) -> None:
        self.detach = lambda: finish(result)


def activation(name: str, function: Callable[[Tensor], Tensor], m: int, k: int, n: int) -> Case:
    """No plan, so both sides pack the weights each time. The peer does the product alone: 10% more is 0.91x."""

    def build(is_fused: bool) -> Work:
        (a, weight), bias = floats(m, k, n), microtorch.from_numpy(normal((n,), 2))
        if is_fused:
            return lambda: fused.matmul(a, weight.T, bias, post_ops=[name])
        return lambda: Timed(a @ weight.T, lambda y: function(y + bias))

    return Case(f"fused/bias-{name}", 0.91, {"product_alone": partial(build, False), OURS: partial(build, True)})


VECTOR, BATCH = (1, 4096, 4096), (128, 1024, 1024)
CASES = [
    low_bit("int4-vector", 4, VECTOR, "int4", 32),
    low_bit("int4-vector-rounded", 4, VECTOR, "int4", 32, quantize_src=True),
    integers(1.5, *BATCH),
    low_bit("int8-rounded", 1.5, BATCH, "int8", None, quantize_src=True),
    activation("relu", microtorch.relu, *BATCH),
    activation("gelu", microtorch.nn.functional.gelu, *BATCH),
]

if __name__ == "__main__":
    sys.exit(main(CASES))
