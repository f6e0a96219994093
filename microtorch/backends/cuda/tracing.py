"""Writing a formula as C++, by calling it with symbols in place of arrays.

So each formula in backends/reference/formulas.py is one fused kernel, with no twin to keep in step.
"""

import math
import struct
from collections.abc import Callable
from functools import cache, partial, partialmethod
from typing import Any

from microtorch.backends.reference.formulas import Formula

SAME_IN_C = """sqrt exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh floor ceil trunc rint fmod copysign hypot
    erf erfc erfinv maximum minimum sign isfinite isnan isinf"""
CALLS = {name: name for name in SAME_IN_C.split()} | {"power": "pow", "absolute": "fabs", "abs": "fabs"}
CALLS |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*", "true_divide": "/"}
COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
LOGIC = {"bitwise_and": "&&", "bitwise_or": "||"}


class Untraceable(Exception):
    """The formula does something that has no translation, so it runs in reference form."""


class Symbol:
    """A value in the kernel: a real number of its type `C`, or a truth value."""

    def __init__(self, tracer: "Tracer", text: str, is_truth: bool = False) -> None:
        self.tracer, self.text, self.is_truth = tracer, text, is_truth

    def __getattr__(self, name: str) -> Any:
        raise Untraceable(name)

    def __bool__(self) -> bool:
        raise Untraceable("a branch on a value")

    def _apply(self, name: str, *others: Any) -> "Symbol":
        return self.tracer.apply(name, self, *others)

    def _reflect(self, name: str, other: Any) -> "Symbol":
        return self.tracer.apply(name, other, self)


for _method, _name in {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "true_divide", "pow": "power", "mod": "remainder",
    "floordiv": "floor_divide", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "invert",
    "neg": "negative", "abs": "absolute", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal",
}.items():  # fmt: skip
    setattr(Symbol, f"__{_method}__", partialmethod(Symbol._apply, _name))
    setattr(Symbol, f"__r{_method}__", partialmethod(Symbol._reflect, _name))


def _real(value: Any) -> str:
    if isinstance(value, Symbol):
        return f"C({value.text})" if value.is_truth else value.text
    if not isinstance(value, int | float):
        raise Untraceable(type(value).__name__)
    if math.isfinite(value):
        return f"C({float(value)!r})"
    return f"C(__uint_as_float({struct.unpack('=I', struct.pack('=f', value))[0]}u))"


class Tracer:
    """Stands for the array module, and for its special functions. Each call adds a line."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.special, self.inf, self.nan, self.pi = self, math.inf, math.nan, math.pi

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        return partial(self.apply, name)

    def apply(self, name: str, *operands: Any, **options: Any) -> Symbol:
        truths = [isinstance(x, Symbol) and x.is_truth for x in operands]
        values = [_real(x) for x in operands]
        # NumPy would give another dtype than C's unless a real symbol takes part.
        real = [isinstance(x, Symbol) and not x.is_truth for x in operands]
        if options:
            raise Untraceable(f"{name} with keywords")
        if name in LOGIC and all(truths):
            return self.define(f" {LOGIC[name]} ".join(x.text for x in operands), True)
        if name == "invert" and all(truths):
            return self.define(f"!{operands[0].text}", True)
        if name == "where" and truths[0] and any(real[1:]):
            return self.define(f"{operands[0].text} ? {values[1]} : {values[2]}", False)
        if name in ARITHMETIC | COMPARISONS and any(real):
            return self.define(f" {(ARITHMETIC | COMPARISONS)[name]} ".join(values), name in COMPARISONS)
        if name == "negative" and all(real):
            return self.define(f"-{values[0]}", False)
        if name in CALLS and any(real):
            return self.define(f"{CALLS[name]}({', '.join(values)})", name.startswith("is"))
        raise Untraceable(name)

    def define(self, expression: str, is_truth: bool) -> Symbol:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {'bool' if is_truth else 'C'} {name} = {expression};")
        return Symbol(self, name, is_truth)


@cache
def trace(formula: Formula, arity: int) -> tuple[str, bool] | None:
    """The source of `struct Formula`, and whether it gives truth values; None if it has no translation."""
    tracer = Tracer()
    try:
        result = formula(tracer, *(Symbol(tracer, f"x[{i}]") for i in range(arity)))
    except (Untraceable, TypeError):
        return None
    head = f"template <class C> static DEVICE {'bool' if result.is_truth else 'C'} of(const C *x)"
    return f"struct Formula {{ {head} {{ {' '.join(tracer.lines)} return {result.text}; }} }};", result.is_truth
