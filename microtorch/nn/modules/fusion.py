"""Running a `Linear` and the activation after it as one fused product, where that is faster and cannot be noticed."""

import math
from collections.abc import Sequence
from typing import Any

from microtorch.backends import CPU, Array, Backend
from microtorch.backends.reference.formats import plain
from microtorch.backends.reference.fused import Finish
from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.primitive import Primitive, is_intercepted
from microtorch.core.tensor import Tensor
from microtorch.nn.modules.activations import ReLU, Sigmoid, Tanh
from microtorch.nn.modules.linear import Linear
from microtorch.nn.modules.module import Module
from microtorch.ops.activations import _relu_backward, _sigmoid_backward, _tanh_backward
from microtorch.ops.products import _gradient_of_a, _gradient_of_b

LEAST_INPUT = 1 << 12  # elements below which a model is not even searched for pairs
LEAST_RESULT = 1 << 18  # a smaller result is still in cache when the activation reads it, so fusing saves nothing
# The activations whose gradients follow from their results: each one's post-op, and its gradient.
ACTIVATIONS: dict[type, tuple[str, Primitive]] = {
    ReLU: ("relu", _relu_backward),
    Tanh: ("tanh", _tanh_backward),
    Sigmoid: ("logistic", _sigmoid_backward),
}
FORWARDS: dict[type, Any] = {kind: kind.forward for kind in (Linear, ReLU, Tanh, Sigmoid)}


def _forward(backend: Backend, x: Array, weight: Array, bias: Array, activation: type) -> Array:
    src, skipped = plain(x), int(bias is None)
    steps = [("add", 0, 0), (ACTIVATIONS[activation][0], 0, 0)]
    finish = Finish((*x.shape[:-1], len(weight)), src.format, steps[skipped:], [bias, None][skipped:])
    return backend.fused_matmul(src, plain(weight.T), finish, False)[0]


_activated_linear = Primitive("Gemm", _forward)


@_activated_linear.gradient("x", "weight", "bias")
def _(grad: Tensor, result: Tensor, x: Tensor, weight: Tensor, activation: type, needs: Sequence[bool]) -> Any:
    grad = ACTIVATIONS[activation][1](grad, result)
    return (
        _gradient_of_a(grad, weight, x._shape, 1, False, True) if needs[0] else None,
        _gradient_of_b(grad, x, weight._shape, 1, False, True) if needs[1] else None,
        grad if needs[2] else None,
    )


def _is_unwatched(module: Module) -> bool:
    """Whether calling the module would run its class's own `forward` and nothing else."""
    hooked = any(value for name, value in vars(module).items() if name.endswith("_hooks"))
    return not hooked and getattr(module.forward, "__func__", None) is FORWARDS[type(module)]


def _is_worth_fusing(x: Any, layer: Linear, activation: Module) -> bool:
    if not isinstance(x, Tensor) or math.prod(x._shape[:-1]) * layer.out_features < LEAST_RESULT:
        return False
    weight, bias = layer.weight, layer.bias
    return (
        2 <= x.ndim <= 4
        and weight._shape[1:] == x._shape[-1:]
        and (bias is None or bias._shape == weight._shape[:1])
        and x.dtype in (dtypes.float32, dtypes.float64)
        and all(
            t is None or (t.dtype is x.dtype and t._backend is CPU and t.layout is layout.strided)
            for t in (x, weight, bias)
        )
        and _is_unwatched(layer)
        and _is_unwatched(activation)
        and not is_intercepted()
    )


def run_in_turn(modules: list[Any], x: Any) -> Any:
    """Pass `x` through the modules, as `Sequential` does."""
    place = 0
    while place < len(modules):
        module, following = modules[place], modules[min(place + 1, len(modules) - 1)]
        if type(module) is Linear and type(following) in ACTIVATIONS and _is_worth_fusing(x, module, following):
            x, place = _activated_linear(x, module.weight, module.bias, type(following)), place + 2
        else:
            x, place = module(x), place + 1
    return x
