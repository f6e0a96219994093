"""Compile every .pyx file in the package, with OpenMP where the compiler has it.

MICROTORCH_BUILD=native builds the kernels for this processor's best instruction set alone, and `none` builds nothing.
"""

import gc
import os
import re
import subprocess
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
from setuptools.modified import newer_group

WANTED = os.environ.get("MICROTORCH_BUILD")
KERNELS = Path("microtorch/_kernels")
GENERATED = Path("build/generated")
FORMULA_LIST, INSTRUCTION_SETS = GENERATED / "formula_list.h", GENERATED / "instruction_sets.h"
EVERY_SET = '#define BUILT_FOR ""\n'
FEATURES = {  # what a processor needs for each of the wider sets in simd/variants.h, the best first
    "avx512": {"__AVX512F__", "__AVX512DQ__", "__AVX512BW__", "__AVX512VL__"},
    "avx2": {"__AVX2__", "__FMA__"},
}
SYSTEM_HEADERS = "#define PY_SSIZE_T_CLEAN\n#include <Python.h>\n#ifdef __x86_64__\n#include <immintrin.h>\n#endif\n"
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
KERNEL_DIRECTIVES = {"boundscheck": False, "wraparound": False, "cdivision": True, "initializedcheck": False}
OTHER_DIRECTIVES = {"nonecheck": True}


class Build(build_ext):
    def run(self) -> None:
        given = self.build_lib
        if self.editable_mode:  # pip names a new folder at each install, which would compile everything again
            self.build_lib = f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
        super().run()
        self.build_lib = given

    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        write_header(FORMULA_LIST, formula_list())
        write_header(INSTRUCTION_SETS, self.instruction_sets())
        self.translate()
        runtime, formulas = (
            next(module for module in self.extensions if module.name.endswith(name))
            for name in (".runtime", ".compiled")
        )
        if (macros := self.macros()) and "__clang__" not in macros:  # so it is GCC
            formulas.extra_compile_args += INTERLEAVING
            if WANTED == "native":
                self.hurry()
        compiling, runtime.extra_link_args = self.find_openmp()
        runtime.extra_compile_args += compiling
        # The longest go first, so that none finishes alone.
        self.extensions.sort(key=lambda module: (module is not formulas, -os.path.getsize(module.sources[0])))
        super().build_extensions()

    def build_extension(self, module: Extension) -> None:
        if newer_group([*module.sources, *module.depends], self.get_ext_fullpath(module.name), "newer"):
            say(f"[{self.extensions.index(module) + 1:2}/{len(self.extensions)}] compiling {module.name}")
        super().build_extension(module)

    def instruction_sets(self) -> str:
        """The header that names the one set to build, if any. A build that already has them all keeps them."""
        is_whole = INSTRUCTION_SETS.exists() and INSTRUCTION_SETS.read_text() == EVERY_SET
        if WANTED == "native" and not is_whole:
            for name, features in FEATURES.items():
                if features <= self.macros("-march=native"):
                    return f'#define BUILT_FOR "{name}"\n#define ONLY_{name.upper()}\n'
        return EVERY_SET

    def translate(self) -> None:
        """Turn Cython into C: here and not in `setup`, so that an sdist holds no generated files."""
        kernels = [module for module in self.extensions if module.name.startswith("microtorch._kernels")]
        others = [module for module in self.extensions if module not in kernels]
        for modules, directives in ((kernels, KERNEL_DIRECTIVES), (others, OTHER_DIRECTIVES)):
            translated = cythonize(
                modules, build_dir="build", nthreads=self.parallel, compiler_directives=COMMON_DIRECTIVES | directives
            )
            sources = {module.name: module.sources for module in translated}
            for module in modules:
                module.sources = sources[module.name]

    def hurry(self) -> None:
        """Have GCC make the same code sooner: it looks for no warnings, and parses the system's large headers once."""
        header = Path(self.build_temp, "system.h")
        write_header(header, SYSTEM_HEADERS)
        places = [f"-I{folder}" for folder in self.include_dirs]
        self.spawn([*self.compiler.compiler_so, *places, *FLAGS, "-xc-header", str(header), "-o", f"{header}.gch"])
        for module in self.extensions:
            module.extra_compile_args += ["-w", "-ftrack-macro-expansion=0"]
            if str(KERNELS / "simd/variants.h") in module.depends:
                module.extra_compile_args += ["-include", str(header)]

    def macros(self, *flags: str) -> set[str]:
        """The words in the macros that the compiler defines itself. There are none if it refuses the flags."""
        asking = [*self.compiler.compiler_so, *flags, "-dM", "-E", "-xc", os.devnull]
        return set(subprocess.run(asking, capture_output=True, text=True).stdout.split())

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
        say("this compiler has no OpenMP, so the kernels will run on one thread")
        return [], []


def say(progress: str) -> None:
    sys.stderr.write(f"microtorch: {progress}\n")  # in one write, since several threads report


def formula_list() -> str:
    """The table of formulas, as C."""
    package = sys.modules["microtorch"] = ModuleType("microtorch")  # the real one needs the kernels
    package.__path__ = ["microtorch"]
    return import_module("microtorch.formulas.sources").simd_header()


def write_header(path: Path, text: str) -> None:
    """An unchanged file is left alone, so that nothing is compiled again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def headers(file: Path) -> set[Path]:
    """The headers of ours that a file names, directly or through one another."""
    found, unread = set(), [file]
    while unread:
        naming = unread.pop()
        names = re.findall(r'"([\w/]+\.h)"', naming.read_text())
        new = {path for name in names for path in (naming.parent / name, KERNELS / name) if path.exists()} - found
        unread += new
        found |= new | {FORMULA_LIST, INSTRUCTION_SETS} & {GENERATED / name for name in names}
    return found


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[np.get_include(), str(KERNELS), str(GENERATED)],
        define_macros=list(MACROS),
        extra_compile_args=list(FLAGS),
        depends=sorted(map(str, headers(source))),
    )


if __name__ == "__main__":  # Cython's worker processes may import this file
    gc.disable()  # Cython would spend a quarter of its time collecting
    sources = [] if WANTED == "none" else sorted(Path("microtorch").rglob("*.pyx"))
    setup(ext_modules=[extension(source) for source in sources], cmdclass={"build_ext": Build})
