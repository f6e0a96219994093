"""Shorter ways through neighbours in a `Sequential`, taken where no hook or patch could notice.

A `Linear` and the activation after it are one op. A `ReLU` runs after the `MaxPool2d` that follows it, on fewer values.
"""

from collections.abc import Iterable
from typing import Any

from microtorch.backends import CPU, Array, Backend
from microtorch.backends.reference.arrays import Shape
from microtorch.backends.reference.formats import plain
from microtorch.backends.reference.fused import Finish
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive, is_intercepted
from microtorch.core.tensor import Tensor
from microtorch.nn.modules.activations import ReLU, Sigmoid, Tanh
from microtorch.nn.modules.linear import Linear
from microtorch.nn.modules.pooling import MaxPool2d
from microtorch.ops.activations import _relu_backward, _sigmoid_backward, _tanh_backward
from microtorch.ops.products import _gradient_of_a, _gradient_of_b, linear

LEAST_RESULT = 1 << 18  # a smaller result is still in cache when the activation reads it, so a post-op saves nothing
FLOATS = (dtypes.float32, dtypes.float64)


class Activation:
    """One whose gradient follows from its result."""

    def __init__(self, name: str, post_op: str, gradient: Primitive) -> None:
        self.name, self.backward_name, self.post_op, self.gradient = name, f"{name}_backward", post_op, gradient


PLAIN = {Linear, ReLU, Tanh, Sigmoid, MaxPool2d}
# By their methods, so that one that has been replaced is not mistaken for the original.
CALL, LINEAR, RELU, MAX_POOL = Linear.__call__, Linear.forward, ReLU.forward, MaxPool2d.forward
ACTIVATIONS = {
    RELU: Activation("relu", "relu", _relu_backward),
    Tanh.forward: Activation("tanh", "tanh", _tanh_backward),
    Sigmoid.forward: Activation("sigmoid", "logistic", _sigmoid_backward),
}


def _forward(backend: Backend, x: Array, weight: Array, bias: Array, activation: Activation) -> Array:
    if x.size * len(weight) >= LEAST_RESULT * x.shape[-1] and backend is CPU and _suits_post_ops(x, weight, bias):
        src, skipped = plain(x), int(bias is None)
        steps = [("add", 0, 0), (activation.post_op, 0, 0)]
        finish = Finish((*x.shape[:-1], len(weight)), src.format, steps[skipped:], [bias, None][skipped:])
        return backend.fused_matmul(src, plain(weight.T), finish, False)[0]
    result = backend.gemm(x, weight, bias, 1, 1, False, True, None)
    return getattr(backend, activation.name)(result, out=result)


def _suits_post_ops(x: Array, weight: Array, bias: Array) -> bool:
    fits = bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype)
    return fits and x.size > 0 and x.ndim <= 4 and weight.shape[1:] == x.shape[-1:] and weight.dtype == x.dtype


def _gradients(
    backend: Backend,
    shapes: tuple[Any, ...],
    grad: Array,
    result: Array,
    x: Array,
    weight: Array,
    bias: None,
    activation: Activation,
) -> tuple[Array, Array, Array]:
    grad, gemm = getattr(backend, activation.backward_name)(grad, result), backend.gemm
    return (
        shapes[0] and gemm(grad, weight, None, 1, 1, False, False, None),
        shapes[1] and gemm(grad, x, None, 1, 1, True, False, ()),
        shapes[2] and backend.sum(grad, (0,) if grad.ndim == 2 else tuple(range(grad.ndim - 1)), False),
    )


_activated_linear = Primitive(
    "Gemm",
    _forward,
    bias=lambda grad, result, activation: activation.gradient(grad, result),
    at_once=_gradients,
)
_activated_linear.sparse_form = lambda x, weight, bias, activation: getattr(linear(x, weight, bias), activation.name)()


@_activated_linear.gradient("x")
def _(grad: Tensor, result: Tensor, weight: Tensor, x_shape: Shape, activation: Activation) -> Tensor:
    return _gradient_of_a(activation.gradient(grad, result), weight, x_shape, 1, False, True)


@_activated_linear.gradient("weight")
def _(grad: Tensor, result: Tensor, x: Tensor, weight_shape: Shape, activation: Activation) -> Tensor:
    return _gradient_of_b(activation.gradient(grad, result), x, weight_shape, 1, False, True)


# It saves its input, since the result stands for the pooling's, which may be changed in place.
_late_relu = Primitive("Relu", "relu(x)", x=lambda grad, x: _relu_backward(grad, x))


def run_in_turn(modules: Iterable[Any], x: Any) -> Any:
    """Pass `x` through the modules, as `Sequential` does."""
    held: Any = None  # a module that waits to see what follows it
    fuses = not is_intercepted()
    for module in modules:
        kind = type(module)
        as_built = fuses and kind in PLAIN and kind.__call__ is CALL and "forward" not in module.__dict__
        forward = kind.forward if as_built and not (module._forward_pre_hooks or module._forward_hooks) else None
        if held is not None:
            first, held = held, None
            if type(first) is Linear:
                weight, bias = first.weight, first.bias
                if forward in ACTIVATIONS and weight.ndim == 2 and (bias is None or bias.ndim == 1):
                    x = _activated_linear(x, weight, bias, ACTIVATIONS[forward])
                    continue
            elif forward is MAX_POOL and not module.return_indices and module.dilation == 1:  # so no window is empty
                x = _late_relu(module.forward(x))
                continue
            x = first.forward(x)
        waits = forward is LINEAR or (forward is RELU and not module.inplace)
        if waits and type(x) is Tensor and x.ndim > 1 and x.dtype in FLOATS:
            held = module
        else:
            x = module(x)
    return x if held is None else held.forward(x)
