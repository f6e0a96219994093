"""Write the API reference from the docstrings. With --pin, also accept today's public names and signatures.

The test suite checks that both files are current.
"""

import inspect
import sys
from collections.abc import Iterator
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
REFERENCE, PINNED = ROOT / "docs" / "reference.md", ROOT / "tests" / "fixtures" / "public_names.txt"
SUBMODULES = """
accelerator amp autograd autograd.forward_ad autograd.function autograd.functional backends.cuda backends.cudnn
backends.mps compiler contraction cuda cuda.amp distributed distributions distributions.constraint_registry
distributions.constraints distributions.utils fft func fused linalg nn nn.functional nn.init nn.parallel nn.utils
nn.utils.parametrizations nn.utils.parametrize nn.utils.prune nn.utils.rnn onnx onnx.backend optim optim.lr_scheduler
optim.swa_utils overrides storage profiler quant random signal signal.windows sparse special testing utils
utils.checkpoint utils.data
"""
MODULES = ["microtorch", *(f"microtorch.{name}" for name in SUBMODULES.split())]
HEADING = """# API reference

`make reference` writes this page from the docstrings. What is not here is internal, and may change in any release.
Most ops also take `out=`. A module's inherited methods are under the class that defines them.
"""


def members(module_name: str) -> dict[str, Any]:
    module = import_module(module_name)
    names = vars(module).get("__all__") or [name for name in dir(module) if not name.startswith("_")]
    found = {name: getattr(module, name) for name in sorted(names, key=lambda name: (name.lower(), name))}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def attributes(cls: type, public: set[int]) -> dict[str, Any]:
    """The methods and properties that a class has, but for those that a public base lists."""
    if issubclass(cls, Enum):
        return dict(cls.__members__)
    listed = {base for parent in cls.__mro__[1:] if id(parent) in public for base in parent.__mro__}
    own = [base for base in cls.__mro__ if base.__module__.startswith("microtorch") and base not in listed]
    names = {name for base in own for name in vars(base) if not name.startswith("_") and hasattr(cls, name)}
    names -= {name for base in listed for name in vars(base)} - {"forward", "step"}  # whose arguments vary
    found = {name: getattr(cls, name) for name in sorted(names)}
    return {name: value for name, value in found.items() if inspect.isroutine(value) or inspect.isdatadescriptor(value)}


class Shown(str):
    __repr__ = str.__str__


def parameters(value: Any, is_method: bool = False) -> str:
    """The signature without its annotations, whose spelling varies between versions of Python."""
    if inspect.isclass(value):
        makers = [vars(base)[name] for base in value.__mro__ for name in ("__init__", "__new__") if name in vars(base)]
        return parameters(getattr(makers[0], "__func__", makers[0]), True) if not issubclass(value, Enum) else ""
    owner = getattr(value, "__objclass__", value)  # a compiled method has no module of its own
    is_function = inspect.isroutine(value) and callable(value)  # a lazy property passes for a routine
    if not is_function or not (getattr(owner, "__module__", None) or "").startswith("microtorch"):
        return ""
    listed = [
        each.replace(
            annotation=each.empty,
            default=Shown(each.default.__name__) if inspect.isroutine(each.default) else each.default,
        )
        for each in inspect.signature(value).parameters.values()
    ]
    return str(inspect.Signature(listed[is_method:]))


def entries() -> Iterator[tuple[str, str, str, Any]]:
    """Each public thing: its module, its name there, its parameters, and itself."""
    public = {id(value) for module in MODULES for value in members(module).values()}
    seen = set()
    for module in MODULES:
        for name, value in members(module).items():
            yield module, name, parameters(value), value
            if inspect.isclass(value) and value not in seen:
                seen.add(value)
                for key, member in attributes(value, public).items():
                    unbound = not isinstance(inspect.getattr_static(value, key), staticmethod | classmethod)
                    yield module, f"{name}.{key}", parameters(member, unbound), member


def pinned() -> str:
    return "".join(f"{module}.{name}{signature}\n" for module, name, signature, _ in entries())


def description(value: Any) -> str:
    """Its own docstring: not a base's, nor the signature that a dataclass or a named tuple makes up."""
    text = value.__doc__ if inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, property) else ""
    return "" if not text or text.startswith(f"{getattr(value, '__name__', '')}(") else inspect.cleandoc(text)


def reference() -> str:
    links = ", ".join(f"[{module}](#{module.replace('.', '')})" for module in MODULES)
    lines, everything = [HEADING, links], list(entries())
    functions = {inspect.unwrap(value) for _, name, _, value in everything if "." not in name and callable(value)}
    for module in MODULES:
        lines += ["", f"## {module}", "", inspect.cleandoc(import_module(module).__doc__ or ""), ""]
        as_methods = []
        for _, name, signature, value in (entry for entry in everything if entry[0] == module):
            owner, _, key = name.rpartition(".")
            if owner == "Tensor" and callable(value) and inspect.unwrap(value) in functions:
                as_methods.append(f"`{key}`")
            elif key != "forward" or description(value):
                indent = "  " * bool(owner)
                text = f"`{key}{signature}`" + (f": {description(value)}" if description(value) else "")
                first, *rest = text.splitlines()
                lines += [f"{indent}- {first}", *(f"{indent}  {line}".rstrip() for line in rest)]
        if as_methods:
            lines += ["", f"These are also methods of `Tensor`, where `_` means in place: {' '.join(as_methods)}."]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    if "--pin" in sys.argv:
        PINNED.write_text(pinned())
