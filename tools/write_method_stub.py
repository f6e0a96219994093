"""Write the stub that types the methods which `ops` gives to Tensor. The test suite checks that it is current."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import microtorch
from microtorch._lazy import METHODS
from microtorch.ops.binding import BOUND

STUB = Path(microtorch.__file__).parent / "core" / "methods.pyi"
HEADER = """# Written by `make stubs` from the ops' own signatures.
# fmt: off
# ruff: noqa: E501
# mypy: disable-error-code="override, misc"
import builtins
from collections.abc import Iterator
from typing import Any

from microtorch.core.tensor import Tensor

class TensorMethods:
"""


def type_name(annotation: Any) -> str:
    """Tensors and Python's simple types are named. `core` cannot import the others, which belong to higher layers."""
    text = inspect.formatannotation(annotation).replace("microtorch.Tensor", "Tensor").replace("collections.abc.", "")
    words = set(re.findall(r"[\w.]+", text))
    if not words <= {"Tensor", "None", "int", "float", "complex", "bool", "str", "tuple", "list", "Iterator", "..."}:
        return "Any"
    return re.sub(r"\b(int|float|bool)\b", r"builtins.\1", text)  # the methods of these names hide the types


def declaration(name: str, member: Any) -> str:
    is_property = isinstance(member, property)
    signature = inspect.signature(member.fget if is_property else member)
    parts, starred = ["self"], False
    for parameter in list(signature.parameters.values())[1:]:
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            parts.append("*")
        starred = starred or stars == "*" or parameter.kind is parameter.KEYWORD_ONLY
        default = "" if parameter.default is parameter.empty else " = ..."
        parts.append(f"{stars}{parameter.name}: {type_name(parameter.annotation)}{default}")
    line = f"    def {name}({', '.join(parts)}) -> {type_name(signature.return_annotation)}: ...\n"
    return "    @property\n" + line if is_property else line


def stub() -> str:
    for module in set(METHODS.values()):
        import_module(module)
    return HEADER + "".join(declaration(name, member) for name, member in sorted(BOUND.items()))


if __name__ == "__main__":
    STUB.write_text(stub())
