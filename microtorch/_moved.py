"""Where modules have moved to. A pickle names the module that defined each class and function when it was written."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

OPS_BY_FAMILY = {  # each of these was once directly in `ops`
    "elementwise": "activations arithmetic comparison complex_parts elementary",
    "making": "creation distributions sampling typed",
    "moving": "broadcasting conversion diagonals embedding gathering indexing joining mutation rearranging views",
    "objects": "exchange printing protocols",
    "reducing": "counting extrema losses normalization ordering reductions scans statistics",
    "sequences": "attention recurrent",
    "sliding": "convolution pooling resizing",
}
MOVED = {  # from an old module to those that now hold what it did
    **{f"ops.{name}": f"ops.{family}.{name}" for family, names in OPS_BY_FAMILY.items() for name in names.split()},
    "ops.activations": "ops.elementwise.activations ops.reducing.softmax",
    "ops.extrema": "ops.reducing.extrema ops.elementwise.bounds",
    "ops.statistics": "ops.reducing.statistics ops.reducing.softmax ops.reducing.reductions ops.elementwise.bounds",
    "ops.reductions": "ops.reducing.reductions ops.reducing.extrema",
    "ops.counting": "ops.reducing.counting ops.reducing.reductions",
    "ops.composed_activations": "ops.elementwise.activations",
    "ops.pointwise_losses": "ops.elementwise.losses",
    "nn.stateless": "nn.functional",
    "_passing": "_defaults compiler.compiling",
    "backends.reference.formats": "backends.common.fused",
    "backends.reference.semirings": "backends.common.semirings",
    "backends.reference.windows": "backends.common.sliding",
}


class Forwarding:
    """Python asks this last, for a module that it could not find. An old one is made to look in its new homes."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "microtorch" and rest in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.partition(".")[2]].split():
            found = vars(import_module(f"microtorch.{home}"))
            vars(module).update({name: value for name, value in found.items() if not name.startswith("__")})


sys.meta_path.append(Forwarding())
