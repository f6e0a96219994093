"""What a row of the op table holds."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = ("float64", "float32", *HALVES)
COMPLEX = ("complex128", "complex64")
INTEGERS = ("int64", "int32")
REALS = FLOATS + INTEGERS
NUMBERS = REALS + COMPLEX


class x:
    """An operand of this shape, drawn from [low, high] in the dtype under test. Gradients are checked for each.

    An operand that is a NumPy array becomes a tensor as it is, and takes no gradient.
    """

    def __init__(self, *shape, low=-2.0, high=2.0, grad=True):
        self.shape, self.low, self.high, self.grad = shape, low, high, grad

    def draw(self, rng, dtype):
        if dtype.kind in "biu":
            return np.asarray(rng.integers(np.ceil(self.low), 3 * self.high + 1, self.shape)).astype(dtype)
        values = np.asarray(rng.uniform(self.low, self.high, self.shape))
        return np.asarray(values + 1j * rng.uniform(-1, 1, self.shape) if dtype.kind == "c" else values).astype(dtype)

    def __repr__(self):
        return f"x{self.shape}"


def positive(*shape):
    return x(*shape, low=0.5)


class call:
    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def __repr__(self):
        return f"call({self.args}, {self.kwargs})"


def substitute(sample, convert):
    """The sample's arguments, with `convert(operand)` in place of each operand."""

    def visit(value):
        if isinstance(value, x | np.ndarray):
            return convert(value)
        return type(value)(map(visit, value)) if isinstance(value, list | tuple) else value

    return visit(sample.args), {key: visit(value) for key, value in sample.kwargs.items()}


@dataclass
class Row:
    name: str  # where the op is, under microtorch and torch alike: "add", "nn.functional.gelu", "Tensor.expand"
    reference: Callable[..., Any]  # takes the same arguments, with NumPy arrays in double precision
    samples: Sequence[call]
    dtypes: Sequence[str] = FLOATS
    bad: Sequence[tuple[call, type[Exception], str]] = ()  # the type is PyTorch's; the pattern is in our message
    order: int = 2  # of the gradients to check
    function: Callable[..., Any] | None = None  # (library, *args), where `name` is not enough to call it
    in_pytorch: bool = True
    variant: str = ""  # tells rows of one op apart
    large: Sequence[call] = ()  # for benchmarks/every_op.py, where a sample that is merely grown would not be typical
    family: str = ""  # the module that lists the row

    @property
    def is_on_gpus(self):
        """CuPy lacks a few functions, which a GPU therefore refuses."""
        return not re.search(r"airy_ai|_polynomial_|ldl_", self.name)

    def bind(self, library):
        if self.function is None:
            return attrgetter(self.name)(library)
        return lambda *args, **kwargs: self.function(library, *args, **kwargs)

    def __str__(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name
