"""The CUDA backend's own Python and C++, run on host memory.

CuPy, cuBLAS and the GPU take no part, so nothing that passes here is evidence that they work.
"""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from microtorch.backends.cuda import (
    capturing,
    elementwise,
    faults,
    making,
    moving,
    normalization,
    reducing,
    sequences,
    sliding,
    updates,
)
from microtorch.backends.cuda.backend import Cuda
from microtorch.backends.cuda.compiling import FLOAT_TYPES, source_of
from microtorch.formulas import arithmetic
from microtorch.formulas.sources import with_gradients

FORMULAS = with_gradients()
FLAGS = ["-std=c++17", "-O0", "-U_FORTIFY_SOURCE", "-fPIC", f"-I{Path(__file__).parent}"]


def every_kernel():
    found = [updates.COUNT_STEPS, capturing.STORE, faults.check_kernel("Index")]
    found += [making.draw_kernel("Integers", type) for type in ("Index", "int")]
    found += map(moving.scatter_kernel, moving.SCATTERED)
    for name, type in FLOAT_TYPES.items():
        dtype, sums = np.dtype(name), [(type, type), (type, "double"), ("double", type)]
        found += [elementwise.map_kernel(formula, type) for formula in FORMULAS if elementwise.source_for(formula)]
        found += [reducing.sum_kernel(arithmetic.copy, *pair) for pair in sums]
        found += [reducing.line_kernel(name, type) for name in ("Softmax", "SoftmaxBackward", "CrossEntropy")]
        found += [updates.update_kernel(work, type) for work in (*updates.RULES, "Scale", "Squares")]
        found += [faults.check_kernel(type), making.draw_kernel("DropoutMask", type)]
        found += [sliding.sliding_kernel(name, dtype) for name in sliding.FIELDS]
        if dtype.itemsize < 8:
            found += [normalization.normalizing_kernel(name, dtype) for name in normalization.FIELDS]
        if dtype.itemsize > 2:
            found += [making.draw_kernel(name, type) for name in ("Uniform", "Normal")]
            found += [sequences.gates_kernel(name, dtype) for name in ("Gates", "GatesBackward")]
            found.append(sequences.attention_kernel(dtype))
    return list(dict.fromkeys(found))


def column_major_gemm(call, dtype, a, b, c, alpha, beta):
    """cublasGemmStridedBatchedEx as its manual defines it, on raw addresses, with its checks of arguments."""

    def matrices(address, rows, columns, leading, stride, transposed=False):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert leading >= max(rows, 1) and stride >= 0
        extent = (call.batch - 1) * stride + (columns - 1) * leading + rows
        memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
        strides = [step * dtype.itemsize for step in (stride, 1, leading)]
        array = np.ndarray((call.batch, rows, columns), dtype, memory, 0, strides)
        return array.swapaxes(1, 2) if transposed else array

    assert min(call.m, call.n, call.k, call.batch) > 0
    assert call.batch == 1 or call.stride_c >= call.ldc * call.n
    wide = np.complex128 if dtype.kind == "c" else np.float64
    left = matrices(a, call.m, call.k, call.lda, call.stride_a, call.trans_a).astype(wide)
    right = matrices(b, call.k, call.n, call.ldb, call.stride_b, call.trans_b).astype(wide)
    out = matrices(c, call.m, call.n, call.ldc, call.stride_c)
    out[...] = alpha * (left @ right) + (beta * out.astype(wide) if beta else 0)


class OnHost(Cuda):
    """Keeps what it launched in `launches`. Until `build` is called it can only multiply."""

    def __init__(self):
        super().__init__(np, "cuda", 0)
        self.launches, self.waits = [], 0
        self.watch(np.empty(3, np.uint64))

    def build(self, compiler, folder):
        self._compiler, self._folder, self._entries = compiler, folder, {}
        # Most of the time that one more kernel takes to compile would go to the shim's headers.
        subprocess.run(
            [compiler, *FLAGS, "-c", Path(__file__).with_name("shim.h"), "-o", folder / "shim.h.gch"], check=True
        )
        self._compile(every_kernel())
        return self

    def _compile(self, kernels):
        entries = [
            f'extern "C" void entry_{i}(const void *job) {{ ((const scope_{i}::Job *)job)->run(); }}\n'
            for i in range(len(kernels))
        ]
        source, library = (self._folder / f"kernels{len(self._entries)}.{suffix}" for suffix in ("cpp", "so"))
        source.write_text(f'#include "shim.h"\n{source_of(kernels)}\n{"".join(entries)}')
        subprocess.run([self._compiler, *FLAGS, "-shared", source, "-o", library], check=True)
        loaded = ctypes.CDLL(str(library))
        self._entries |= {kernel: (loaded, getattr(loaded, f"entry_{i}")) for i, kernel in enumerate(kernels)}

    def launch(self, kernel, blocks, arguments):
        self.launches.append((self.launch, kernel, blocks, arguments))
        if kernel not in self._entries:  # that of a formula outside the table
            self._compile([kernel])
        library, entry = self._entries[kernel]
        assert not library.launch(entry, blocks, arguments), "threads disagree on a barrier"

    def call_blas(self, *arguments):
        self.launches.append((self.call_blas, *arguments))
        column_major_gemm(*arguments)

    def from_host(self, array):
        return array.copy()

    def upload(self, table):
        return np.frombuffer(table, np.uint8).copy()

    def fetch(self, array):
        self.waits += 1
        return array.copy()

    def make_current(self):
        pass

    def synchronize(self):
        self.refuse_in_capture()
        self.raise_fault()
