"""Writing formulas as C for the CPU's vectors, which the build compiles, and as C++ for CUDA, which NVRTC does."""

import math
import struct
from typing import NamedTuple

from microtorch.formulas.formula import TABLE, Formula


class Target(NamedTuple):
    """How one language writes things. `spelling` is the attribute of a formula that holds its own way, if any."""

    spelling: str
    number: str
    truth: str
    constant: str
    truth_as_number: str


SIMD = Target("simd", "V", "VI", "splat({})", "(V)({} & (VI)splat(1))")
CUDA = Target("cuda", "C", "bool", "C({})", "C({})")


class Untranslatable(Exception):
    """The formula calls an opcode that the target cannot spell, so it runs in reference form."""


class _Writer:
    """Writes a formula's calls as statements, one for each opcode. A value is its text, and whether it is a truth."""

    def __init__(self, target: Target) -> None:
        self.target, self.cost = target, 0
        self.names: dict[str, str] = {}  # by expression, so that each is computed once
        self.statements: list[str] = []

    def text_of(self, value: tuple[str, bool] | float, as_truth: bool) -> str:
        text, is_truth = (
            value if isinstance(value, tuple) else (self.target.constant.format(self.literal(value)), False)
        )
        if is_truth == as_truth:
            return text
        return f"({text} != 0)" if as_truth else self.target.truth_as_number.format(text)

    def literal(self, number: float) -> str:
        if math.isfinite(number):
            return repr(float(number))
        if self.target is CUDA:  # whose kernels include no header
            return f"__uint_as_float({struct.unpack('=I', struct.pack('=f', number))[0]}u)"
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"

    def call(self, formula: Formula, *operands: tuple[str, bool] | float) -> tuple[str, bool]:
        spelling = getattr(formula, self.target.spelling)
        if spelling is None:
            if formula.body is None:
                raise Untranslatable(formula.name)
            return formula.program.run(operands, self.call)
        expression = spelling.format(*(self.text_of(x, i < formula.conditions) for i, x in enumerate(operands)))
        if expression not in self.names:
            name = self.names[expression] = f"v{len(self.names)}"
            kind = self.target.truth if formula.is_truth else self.target.number
            self.statements.append(f"const {kind} {name} = {expression};")
            self.cost += formula.cost
        return self.names[expression], formula.is_truth


def translate(formula: Formula, target: Target) -> tuple[str, int] | None:
    """The body of a function from the numbers `x[i]` to a number, and its cost; None if there is no translation."""
    writer = _Writer(target)
    try:
        result = writer.call(formula, *((f"x[{i}]", False) for i in range(len(formula.parameters))))
    except Untranslatable:
        return None
    return " ".join([*writer.statements, f"return {writer.text_of(result, False)};"]), writer.cost


def with_gradients() -> list[Formula]:
    """The table's formulas, and those of their first gradients."""
    gradients = (each.gradient(variable) for each in TABLE.values() for variable in each.variables)
    return list(dict.fromkeys([*TABLE.values(), *(gradient.formula for gradient in gradients if gradient)]))


def simd_header() -> str:
    """The macro that lists every formula for _kernels/elementwise/formulas.h."""
    lines = ["/* Written by the build, from microtorch/formulas. */\n#define EACH_FORMULA(DO)"]
    for formula in with_gradients():
        if found := translate(formula, SIMD):
            lines.append(f"DO({formula.name}, {len(formula.parameters)}, {found[1]}, {found[0]})")
    return " \\\n    ".join(lines) + "\n"
