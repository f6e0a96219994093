"""Elementwise functions, each in one short form that runs on NumPy and CuPy alike.

A formula `f(xp, a, b)` becomes `backend.f(a, b, out=None)`. Its operands broadcast, and are arrays of one dtype
or Python numbers. It never sees 16-bit floats: those are computed in float32 and rounded once.
"""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

Formula = Callable[..., Any]
SQRT_HALF = math.sqrt(0.5)
SQRT_2_OVER_PI = math.sqrt(2 / math.pi)


def ufunc(name: str) -> Formula:
    return lambda xp, *operands: getattr(xp, name)(*operands)


def special(xp: Any) -> Any:
    """SciPy's special functions, or CuPy's twins. They are slow to import, so that waits for their first use."""
    if hasattr(xp, "special"):  # the tracer that writes CUDA kernels
        return xp.special
    return import_module("scipy.special" if xp.__name__ == "numpy" else "cupyx.scipy.special")


def normal_cdf(xp: Any, x: Any) -> Any:
    return 0.5 * special(xp).erfc(-SQRT_HALF * x)


def normal_density(xp: Any, x: Any) -> Any:
    return xp.exp(-0.5 * x * x) * (0.5 * SQRT_2_OVER_PI)


FORMULAS: dict[str, Formula] = {
    # Arithmetic
    "copy": lambda xp, a: a.copy(order="K"),
    "neg": ufunc("negative"),
    "add": ufunc("add"),
    "sub": ufunc("subtract"),
    "mul": ufunc("multiply"),
    "div": ufunc("true_divide"),
    "add_product": lambda xp, a, b, c: a + b * c,
    "pow": ufunc("power"),
    "floor_divide": ufunc("floor_divide"),
    "remainder": ufunc("remainder"),
    "fmod": ufunc("fmod"),
    "abs": ufunc("absolute"),
    "sgn": lambda xp, a: xp.where(a == a, xp.sign(a), 0),
    "conj": ufunc("conjugate"),
    "trunc": ufunc("trunc"),
    "floor": ufunc("floor"),
    "ceil": ufunc("ceil"),
    "round": ufunc("rint"),
    "maximum": ufunc("maximum"),
    "minimum": ufunc("minimum"),
    "choose": lambda xp, a, b, condition: xp.where(condition != 0, a, b),
    "clamp": lambda xp, x, low, high: xp.minimum(xp.maximum(x, low), high),
    # Elementary functions
    "sqrt": ufunc("sqrt"),
    "exp": ufunc("exp"),
    "log": ufunc("log"),
    "rsqrt": lambda xp, x: 1 / xp.sqrt(x),
    "expm1": ufunc("expm1"),
    "log1p": ufunc("log1p"),
    "log2": ufunc("log2"),
    "log10": ufunc("log10"),
    "sin": ufunc("sin"),
    "cos": ufunc("cos"),
    "tan": ufunc("tan"),
    "asin": ufunc("arcsin"),
    "acos": ufunc("arccos"),
    "atan": ufunc("arctan"),
    "atan2": ufunc("arctan2"),
    "sinh": ufunc("sinh"),
    "cosh": ufunc("cosh"),
    "asinh": ufunc("arcsinh"),
    "acosh": ufunc("arccosh"),
    "atanh": ufunc("arctanh"),
    "erf": lambda xp, x: special(xp).erf(x),
    "erfc": lambda xp, x: special(xp).erfc(x),
    "erfinv": lambda xp, x: special(xp).erfinv(x),
    # Comparisons and logic
    "eq": ufunc("equal"),
    "ne": ufunc("not_equal"),
    "lt": ufunc("less"),
    "le": ufunc("less_equal"),
    "gt": ufunc("greater"),
    "ge": ufunc("greater_equal"),
    "isfinite": ufunc("isfinite"),
    "bitwise_not": ufunc("invert"),
    "bitwise_and": ufunc("bitwise_and"),
    "bitwise_or": ufunc("bitwise_or"),
    "bitwise_xor": ufunc("bitwise_xor"),
    "bitwise_left_shift": ufunc("left_shift"),
    "bitwise_right_shift": ufunc("right_shift"),
    # Activations. A gradient takes the incoming gradient, then the result (ReLU, tanh, sigmoid) or the input.
    "relu": lambda xp, x: xp.maximum(x, 0),
    "relu_backward": lambda xp, grad, y: xp.where(y <= 0, 0, grad),
    "tanh": ufunc("tanh"),
    "tanh_backward": lambda xp, grad, y: grad * (1 - y * y),
    "sigmoid": lambda xp, x: 1 / (1 + xp.exp(-x)),
    "sigmoid_backward": lambda xp, grad, y: grad * (1 - y) * y,
    "silu": lambda xp, x: x / (1 + xp.exp(-x)),
    "silu_backward": lambda xp, grad, x: grad * (1 + x / (1 + xp.exp(x))) / (1 + xp.exp(-x)),
    "leaky_relu": lambda xp, x, slope: xp.where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda xp, grad, x, slope: xp.where(x > 0, grad, grad * slope),
    "elu": lambda xp, x, alpha: xp.where(x > 0, x, alpha * xp.expm1(x)),
    "elu_backward": lambda xp, grad, x, alpha: xp.where(x > 0, grad, grad * alpha * xp.exp(x)),
    "softplus": lambda xp, x: xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x))),
    "binary_cross_entropy": lambda xp, p, y: (y - 1) * xp.maximum(xp.log1p(-p), -100) - y * xp.maximum(xp.log(p), -100),
    "gelu": lambda xp, x: x * normal_cdf(xp, x),
    "gelu_backward": lambda xp, grad, x: grad * (normal_cdf(xp, x) + x * normal_density(xp, x)),
}
