"""Post-ops: what a fused product does to its sums before it stores them. Names and meanings are oneDNN's."""

import math
from dataclasses import dataclass

from microtorch.core.tensor import Tensor
from microtorch.formulas.post_ops import ACTIVATIONS, COMPARISONS
from microtorch.fused.operands import Spec, TypeLike

Named = tuple[str, float, float]  # a post-op's name, alpha and beta

# Each elementwise function's defaults for alpha and beta, as far as it takes them.
ELTWISE: dict[str, tuple[float, ...]] = {
    **{
        name: tuple((getattr(formula.body, "__kwdefaults__", None) or {}).values())
        for name, formula in ACTIVATIONS.items()
    },
    **dict.fromkeys(("tanh", "logistic", "gelu_erf", "abs", "exp", "log", "sqrt"), ()),
    **{"square": (), "round": (), "relu": (0,), "swish": (1,), "soft_relu": (1,)},
    **{"hardsigmoid": (1 / 6, 0.5), "hardswish": (1 / 6, 0.5), "linear": (1, 0), "pow": (1, 1)},
    "clip": (-math.inf, math.inf),
}
BINARY = ("add", "sub", "mul", "div", "min", "max", *COMPARISONS)
PYTORCH_NAMES = {"sigmoid": "logistic", "gelu": "gelu_erf", "silu": "swish", "softplus": "soft_relu"}


@dataclass(frozen=True)
class Eltwise:
    """A function of each element, with up to two parameters. Its name alone stands for it with their defaults."""

    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        self._step()

    def _step(self) -> Named:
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
