"""What keeps the package readable: no circle of imports, one meaning for a name, and folders of a size to take in."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import microtorch

PACKAGE = Path(microtorch.__file__).parent
SOURCES = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd", ".h")]
PYTORCH_HAS_TWO = {"autocast", "GradScaler"}  # in `amp`, and in their older form in `cuda.amp`
PYTORCH_HAS_TWO |= {"Transform"}  # a distribution's has PyTorch's name, and the seam's is internal
PYTORCH_HAS_TWO |= {"Fold", "Identity"}  # layers, but also a reduction in our kernels, and a way of pruning


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_module_imports_itself_by_way_of_others():
    imports = {module_of(path): set() for path in SOURCES}
    for path in [each for each in SOURCES if each.suffix != ".pxd"]:  # which only declares
        for source, names in re.findall(r"^from (microtorch\S*) c?import (\([^)]*\)|[^#\n]*)", path.read_text(), re.M):
            named = [f"{source}.{name}" for name in re.findall(r"(?<!as )\b(?!as\b)\w+", names)] or [source]
            imports[module_of(path)] |= {name if name in imports else source for name in named}
    assert "microtorch.core.tensor" in imports["microtorch.core.engine"]
    graphlib.TopologicalSorter(imports).prepare()


def test_no_two_classes_or_structs_have_one_name():
    homes = defaultdict(set)
    for path in SOURCES:
        for found in re.finditer(r"^(?:cdef )?(?:class|struct) (\w+)|^} (\w+);", path.read_text(), re.M):
            homes[found[1] or found[2]].add(module_of(path))
    assert not {name: places for name, places in homes.items() if len(places) > 1 and name not in PYTORCH_HAS_TWO}


def test_no_folder_has_many_more_than_25_modules():
    folders = defaultdict(set)
    for path in [*SOURCES, *Path(__file__).parents[1].rglob("*.py")]:
        folders[path.parent].add(path.stem)
    assert not [folder for folder, modules in folders.items() if len(modules) > 27]
