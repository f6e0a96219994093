"""Compile every .pyx file in the package, with OpenMP where the compiler has it."""

import os
import re
import sys
import sysconfig
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

KERNELS = Path("microtorch/_kernels")
FORMULA_LIST = Path("build/generated/formula_list.h")
# No -march=native: kernels are built for each instruction set and chosen at import.
# No -ffast-math, and no automatic fusing: either would make results depend on how work is divided.
FLAGS = ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"]
FLAGS += ["-fno-plt"]  # a small op makes hundreds of calls into Python's library
# These make GCC interleave independent chains of arithmetic, as Clang does unasked.
INTERLEAVING = ["-fschedule-insns", "-fsched-pressure"]
if not re.search(r"(^|\s)-O", os.environ.get("CFLAGS", "")):
    FLAGS = ["-O2", "-g0", *FLAGS]  # in place of Python's own -O3 -g
OPENMP_FLAGS = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]  # the second is Apple's
MACROS = [("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION")]
# Without `binding`, methods are CPython's own descriptors, which check the type of `self`. Cython's do not.
COMMON_DIRECTIVES = {"language_level": 3, "auto_pickle": False, "binding": False}
COMMON_DIRECTIVES |= {"embedsignature": True, "embedsignature.format": "clinic"}  # for `inspect.signature`
DIRECTIVES = {  # by package
    "microtorch._kernels": {"boundscheck": False, "wraparound": False, "cdivision": True, "initializedcheck": False},
    **{f"microtorch.{package}": {"nonecheck": True} for package in ("core", "graphs", "ops", "nn", "compiler")},
}


class Build(build_ext):
    def run(self) -> None:
        given = self.build_lib
        if self.editable_mode:  # pip names a new folder at each install, which would compile everything again
            self.build_lib = f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
        super().run()
        self.build_lib = given

    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        write_formula_list()
        self.translate()
        runtime = next(module for module in self.extensions if module.name.endswith(".runtime"))
        compiling, runtime.extra_link_args = self.find_openmp()
        runtime.extra_compile_args = FLAGS + compiling
        formulas = next(module for module in self.extensions if module.name.endswith(".compiled"))
        formulas.depends.append(str(FORMULA_LIST))
        formulas.extra_compile_args = FLAGS + INTERLEAVING * self.accepts(
            "int probe;\n", [*INTERLEAVING, "-Werror"], []
        )
        # The longest go first, so that none finishes alone.
        self.extensions.sort(key=lambda module: (module is not formulas, -os.path.getsize(module.sources[0])))
        super().build_extensions()

    def translate(self) -> None:
        """Turn Cython into C: here and not in `setup`, so that an sdist holds no generated files."""
        for package, directives in DIRECTIVES.items():
            modules = {module.name: module for module in self.extensions if module.name.startswith(package)}
            for translated in cythonize(
                list(modules.values()),
                build_dir="build",
                nthreads=self.parallel,
                compiler_directives=COMMON_DIRECTIVES | directives,
            ):
                modules[translated.name].sources = translated.sources

    def accepts(self, code: str, compiling: list[str], linking: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(code)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compiling)
                self.compiler.link_shared_object(objects, "probe.so", folder, extra_postargs=linking)
            except (CompileError, LinkError):
                return False
        return True

    def find_openmp(self) -> tuple[list[str], list[str]]:
        for flags in OPENMP_FLAGS:
            if self.accepts("#include <omp.h>\nint threads(void) { return omp_get_max_threads(); }\n", *flags):
                return flags
        print("microtorch: this compiler has no OpenMP, so the kernels will run on one thread", file=sys.stderr)
        return [], []


def write_formula_list() -> None:
    """Write the table of formulas as C. An unchanged file is left alone, so that nothing is compiled again."""
    package = sys.modules["microtorch"] = ModuleType(
        "microtorch"
    )  # the real one needs the kernels that are being built
    package.__path__ = ["microtorch"]
    text = import_module("microtorch.formulas.sources").simd_header()
    FORMULA_LIST.parent.mkdir(parents=True, exist_ok=True)
    if not FORMULA_LIST.exists() or FORMULA_LIST.read_text() != text:
        FORMULA_LIST.write_text(text)


def headers(file: Path) -> set[Path]:
    """The headers of ours that a file names, directly or through one another."""
    found, unread = set(), [file]
    while unread:
        naming = unread.pop()
        names = re.findall(r'"([\w/]+\.h)"', naming.read_text())
        new = {path for name in names for path in (naming.parent / name, KERNELS / name) if path.exists()} - found
        unread += new
        found |= new
    return found


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[np.get_include(), str(KERNELS), str(FORMULA_LIST.parent)],
        define_macros=list(MACROS),
        extra_compile_args=FLAGS,
        depends=sorted(map(str, headers(source))),
    )


if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(
        ext_modules=[extension(source) for source in sorted(Path("microtorch").rglob("*.pyx"))],
        cmdclass={"build_ext": Build},
    )
