"""Post-ops: what a fused product does to its sums before it stores them. Names and meanings are oneDNN's."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from microtorch.backends.reference.fused import Step
from microtorch.core.tensor import Tensor
from microtorch.fused.operands import Spec, TypeLike
from microtorch.ops.activations import elu, gelu, leaky_relu, logsigmoid
from microtorch.ops.comparison import where

# Each elementwise function's defaults for alpha and beta, as far as it takes them.
ELTWISE: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("tanh", "logistic", "gelu_erf", "gelu_tanh", "mish", "abs", "exp", "log", "sqrt"), ()),
    **{"square": (), "round": (), "relu": (0,), "elu": (1,), "swish": (1,), "soft_relu": (1,)},
    **{"hardsigmoid": (1 / 6, 0.5), "hardswish": (1 / 6, 0.5), "linear": (1, 0), "pow": (1, 1)},
    "clip": (-math.inf, math.inf),
}
BINARY = ("add", "sub", "mul", "div", "min", "max", "eq", "ne", "lt", "le", "gt", "ge")
PYTORCH_NAMES = {"sigmoid": "logistic", "gelu": "gelu_erf", "silu": "swish", "softplus": "soft_relu"}


@dataclass(frozen=True)
class Eltwise:
    """A function of each element, with up to two parameters. Its name alone stands for it with their defaults."""

    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        self._step()

    def _step(self) -> Step:
        name = PYTORCH_NAMES.get(self.name, self.name)
        if name not in ELTWISE:
            raise ValueError(f"Eltwise: name is {self.name!r}, not one of {', '.join(ELTWISE)}")
        defaults, given = ELTWISE[name], {"alpha": self.alpha, "beta": self.beta}
        if unused := [key for key, value in list(given.items())[len(defaults) :] if value is not None]:
            raise ValueError(f"Eltwise: {name} takes no {unused[0]}")
        alpha, beta = (float(d if value is None else value) for value, d in zip(given.values(), (*defaults, 0, 0)))
        if (name == "clip" and not alpha <= beta) or (name == "soft_relu" and alpha == 0):
            raise ValueError(f"Eltwise: {name} needs {'alpha <= beta' if name == 'clip' else 'an alpha other than 0'}")
        return "leaky_relu" if name == "relu" and alpha else name, alpha, beta


@dataclass(frozen=True, eq=False)
class Binary:
    """`x <name> operand`, where the operand broadcasts to the result. A comparison gives 0 or 1."""

    name: str
    operand: Tensor | Spec | float

    def __post_init__(self) -> None:
        if self.name not in BINARY:
            raise ValueError(f"Binary: name is {self.name!r}, not one of {', '.join(BINARY)}")


@dataclass(frozen=True, eq=False)
class PRelu:
    """`x` where it is positive and otherwise `x * weight`, where the weight broadcasts to the result."""

    weight: Tensor | Spec | float


@dataclass(frozen=True)
class Sum:
    """Adds `scale * (out - zero_point)`, for what `out` held before. `dtype` reads it as another type of its size."""

    scale: float = 1.0
    zero_point: int = 0
    dtype: TypeLike | None = None


PostOp = Eltwise | Binary | PRelu | Sum | str


def _comparison(name: str) -> Callable[..., Tensor]:
    """The result stays in the graph, with a gradient of zero, as that of `round` does."""
    return lambda x, y, a, b: where(x.new_zeros((), dtype=bool), x, getattr(x, name)(y).to(x.dtype))


# Each step again, in ops, for while a graph is being recorded: functions of the values, an operand, alpha and beta.
COMPOSED: dict[str, Callable[..., Tensor]] = {
    **{name: _comparison(name) for name in BINARY[6:]},
    "relu": lambda x, y, a, b: x.relu(),
    "leaky_relu": lambda x, y, a, b: leaky_relu(x, a),
    "elu": lambda x, y, a, b: elu(x, a),
    "tanh": lambda x, y, a, b: x.tanh(),
    "logistic": lambda x, y, a, b: x.sigmoid(),
    "gelu_erf": lambda x, y, a, b: gelu(x),
    "gelu_tanh": lambda x, y, a, b: gelu(x, "tanh"),
    "swish": lambda x, y, a, b: x * (a * x).sigmoid(),
    "mish": lambda x, y, a, b: x * (-logsigmoid(-x)).tanh(),
    "soft_relu": lambda x, y, a, b: logsigmoid(-a * x) / -a,
    "hardsigmoid": lambda x, y, a, b: (a * x + b).clamp(0, 1),
    "hardswish": lambda x, y, a, b: x * (a * x + b).clamp(0, 1),
    "abs": lambda x, y, a, b: x.abs(),
    "exp": lambda x, y, a, b: x.exp(),
    "log": lambda x, y, a, b: x.log(),
    "sqrt": lambda x, y, a, b: x.sqrt(),
    "square": lambda x, y, a, b: x * x,
    "round": lambda x, y, a, b: x.round(),
    "linear": lambda x, y, a, b: a * x + b,
    "pow": lambda x, y, a, b: a * x**b,
    "clip": lambda x, y, a, b: x.clamp(a, b),
    "add": lambda x, y, a, b: x + y,
    "sub": lambda x, y, a, b: x - y,
    "mul": lambda x, y, a, b: x * y,
    "div": lambda x, y, a, b: x / y,
    "min": lambda x, y, a, b: x.minimum(y),
    "max": lambda x, y, a, b: x.maximum(y),
    "prelu": lambda x, y, a, b: where(x > 0, x, x * y),
    "dropout": lambda x, y, a, b: where(y != 0, x * b, 0),
}
