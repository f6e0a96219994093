# cython: binding=True
"""Shorter ways through neighbours in a `Sequential`, taken where no hook or patch could notice.

A `Linear` and the activation after it are one op. A `ReLU` runs after the `MaxPool2d` that follows it, on fewer values.
This is compiled because it runs for every layer at every step.
"""

from microtorch.backends import CPU
from microtorch.backends.common.fused import Finish, plain
from microtorch.core import dtypes
from microtorch.core.seam import SPARSE
from microtorch.core.tensor import Tensor
from microtorch.formulas import activations, arithmetic, elementary
from microtorch.nn.modules.activations import ReLU, Sigmoid, Tanh
from microtorch.nn.modules.linear import Linear
from microtorch.nn.modules.pooling import MaxPool2d
from microtorch.ops.elementwise.primitives import primitive_of
from microtorch.ops.multiplying import GEMM_RULES
from microtorch.ops.products import linear

from microtorch.core.primitive cimport Primitive
from microtorch.core.tensor cimport TensorBase

LEAST_RESULT = 1 << 18  # a smaller result is still in cache when the activation reads it, so a post-op saves nothing
cdef tuple FLOATS = (dtypes.float32, dtypes.float64)
cdef set PLAIN = {Linear, ReLU, Tanh, Sigmoid, MaxPool2d}
# By their methods, so that one that has been replaced is not mistaken for the original.
cdef object CALL = Linear.__call__, LINEAR = Linear.forward, RELU = ReLU.forward, MAX_POOL = MaxPool2d.forward
cdef dict ACTIVATIONS = {RELU: activations.relu, Tanh.forward: elementary.tanh, Sigmoid.forward: activations.sigmoid}
# Each of these takes the result's gradient and the result.
cdef dict SLOPES = {formula: primitive_of(formula.gradient("x").formula) for formula in ACTIVATIONS.values()}


def _forward(backend, a, b, c, alpha, beta, trans_a, trans_b, then):
    """It has Gemm's arguments so that it can have its rules, but they are always those of a `Linear`."""
    if a.size * len(b) >= LEAST_RESULT * a.shape[-1] and backend is CPU and _suits_post_ops(a, b, c):
        src, skipped = plain(a), int(c is None)
        steps = [(arithmetic.add, 0, 0), (then, 0, 0)]
        finish = Finish((*a.shape[:-1], len(b)), src.format, steps[skipped:], [c, None][skipped:])
        return backend.fused_matmul(src, plain(b.T), finish, False)[0]
    result = backend.gemm(a, b, c, alpha, beta, trans_a, trans_b, None)
    return backend.elementwise(then)(result, out=result)


def _suits_post_ops(x, weight, bias):
    fits = bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype)
    return fits and x.size > 0 and x.ndim <= 4 and weight.shape[1:] == x.shape[-1:] and weight.dtype == x.dtype


cdef Primitive _activated_linear = Primitive(
    "ActivatedGemm", _forward, name="Gemm", grad=lambda grad, result, then: SLOPES[then](grad, result), **GEMM_RULES
)
SPARSE.rules["ActivatedGemm"] = lambda _, a, b, c, *rest: primitive_of(rest[-1])(linear(a, b, c))

# It saves its input, since the result stands for the pooling's, which may be changed in place.
_late_relu = Primitive("LateRelu", activations.relu, name="Relu", x=lambda grad, x: SLOPES[activations.relu](grad, x))


def run_in_turn(modules, x):
    """Pass `x` through the modules, as `Sequential` does."""
    held = None  # a module that waits to see what follows it
    for module in modules:
        kind = type(module)
        as_built = kind in PLAIN and kind.__call__ is CALL and "forward" not in module.__dict__
        forward = kind.forward if as_built and not (module._forward_pre_hooks or module._forward_hooks) else None
        if held is not None:
            first, held = held, None
            if type(first) is Linear:
                weight, bias = first.weight, first.bias
                if forward in ACTIVATIONS and weight.ndim == 2 and (bias is None or bias.ndim == 1):
                    x = _activated_linear.call((x, weight, bias, 1, 1, False, True, ACTIVATIONS[forward]))
                    continue
            elif forward is MAX_POOL and not module.return_indices and module.dilation == 1:  # so no window is empty
                x = _late_relu(module.forward(x))
                continue
            x = first.forward(x)
        waits = forward is LINEAR or (forward is RELU and not module.inplace)
        if waits and type(x) is Tensor and len((<TensorBase>x)._shape) > 1 and (<TensorBase>x).dtype in FLOATS:
            held = module
        else:
            x = module(x)
    return x if held is None else held.forward(x)
