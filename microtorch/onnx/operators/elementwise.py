"""Elementwise operators."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from microtorch import ops
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.nn import functional
from microtorch.onnx.operators.table import operator
from microtorch.onnx.tensors import dtype_of
from microtorch.ops.arguments import widened
from microtorch.ops.elementwise.bounds import maximum, minimum

SAME_NAME = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Neg Reciprocal
Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh"""


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Identity": lambda x: x,
    "Sign": lambda x: ops.where(x.isnan(), x, x.sign()),
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b if a.dtype.is_floating_point else a.div(b, rounding_mode="trunc"),
    "Mod": lambda a, b, *, fmod=0: a.fmod(b) if fmod else a % b,
    "Sum": lambda *xs: functools.reduce(ops.add, xs),
    "Mean": lambda *xs: functools.reduce(ops.add, xs) / len(xs),
    "Max": lambda *xs: functools.reduce(maximum, xs),
    "Min": lambda *xs: functools.reduce(minimum, xs),
    "Equal": lambda a, b: a == b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    **dict.fromkeys(["Not", "BitwiseNot"], lambda x: ~x),
    **dict.fromkeys(["And", "BitwiseAnd"], lambda a, b: a & b),
    **dict.fromkeys(["Or", "BitwiseOr"], lambda a, b: a | b),
    **dict.fromkeys(["Xor", "BitwiseXor"], lambda a, b: a ^ b),
    "IsInf": lambda x, *, detect_negative=1, detect_positive=1: (
        (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)
    ),
    "Where": lambda condition, a, b: ops.where(condition, a, b),
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: ops.where(x < 0, x * slope, x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: ops.where(x > alpha, x, 0),
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Celu": lambda x, *, alpha=1.0: x.relu() + alpha * (x.clamp(max=0) / alpha).expm1(),
    "Selu": lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * functional.elu(x, alpha),
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate),
    "Softplus": lambda x: functional.softplus(x, threshold=math.inf),
    "Softsign": lambda x: x / (1 + x.abs()),
    "Mish": lambda x: x * functional.softplus(x).tanh(),
    "Swish": lambda x, *, alpha=1.0: x * (alpha * x).sigmoid(),
    "SwiGLU": lambda a, b, *, alpha=1.0: a * (alpha * a).sigmoid() * b,
    "GeGLU": lambda a, b, *, approximate="none": (functional.gelu(widened(a), approximate) * b).to(a.dtype),
    "Shrink": lambda x, *, bias=0.0, lambd=0.5: ops.where(x.abs() > lambd, x - bias * x.sign(), 0).to(x.dtype),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
}


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    function = getattr(Tensor, name.lower())
    return lambda x: function(x)


for _name, _function in ({name: _unary(name) for name in SAME_NAME.split()} | FORMULAS).items():
    operator(_name)(_function)


@operator("Pow", frozen=[1])
def power(x: Tensor, exponent: Tensor) -> Tensor:
    """The result has the base's type. A lone exponent goes in as a number, since a square then has a quick route."""
    if not x.dtype.is_floating_point:
        return (x.double() ** exponent if exponent.dtype.is_floating_point else x**exponent).to(x.dtype)
    is_number = not exponent.ndim and not exponent.requires_grad
    if exponent.numel() == 1 and abs(exponent.item()) == 0.5:  # a square root, which differs at -inf and at -0
        x = ops.where(x == -math.inf, math.inf, x + 0.0)
    return (x ** (exponent.item() if is_number else exponent)).to(x.dtype)


@operator("Clip", frozen=[1, 2])
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """A bound that is left out is the type's last finite number."""
    limits: Any = (dtypes.finfo if x.dtype.is_floating_point else dtypes.iinfo)(x.dtype)
    bounds = limits.min if min is None else min, limits.max if max is None else max
    return x.clamp(*(bound if isinstance(bound, Tensor) else x.new_tensor(bound) for bound in bounds))


@operator("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << amount if direction == "LEFT" else x >> amount


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.view(dtype_of(to)).view(x._shape)


def saturated(x: Tensor, dtype: dtypes.dtype, saturate: int = 1) -> Tensor:
    """Convert. To an 8-bit float, `saturate` takes what is too large to the largest finite value."""
    if dtype.is_floating_point and dtype.itemsize == 1 and saturate:
        x = x.float().clamp(dtypes.finfo(dtype).min, dtypes.finfo(dtype).max)
    return x.to(dtype)


# `round_mode` applies only to a type that is refused at load.
@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return saturated(x, dtype_of(to), saturate)


@operator("CastLike", frozen=[1])
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return saturated(x, like.dtype, saturate)


@operator("Dropout", frozen=[1], most_outputs=2, settles=False)
def dropout(
    x: Tensor, ratio: Any = None, training_mode: Tensor | None = None, *, seed: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    """It drops only if the graph says so. `seed` is refused where it would count: the stream is our own."""
    if training_mode is None or not training_mode.item() or not (rate := 0.5 if ratio is None else ratio.item()):
        return (x, ops.ones_like(x, dtype=dtypes.bool_)) if outputs > 1 else (x,)
    if seed:
        raise NotImplementedError("Dropout: seed is not supported in training mode; use microtorch.manual_seed")
    scale = functional.dropout(ops.ones_like(x), rate)
    return x * scale, scale != 0
