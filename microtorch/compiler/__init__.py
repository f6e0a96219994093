"""Running a program faster than op by op: `compile`, `capture`, and `explain` for what they did."""

from microtorch.compiler.capturing import capture
from microtorch.compiler.compiling import compile
from microtorch.compiler.report import explain

__all__ = ["capture", "compile", "explain"]
