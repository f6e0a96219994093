"""The one file that calls CuPy and cuBLAS, and so the one that needs a GPU to be tested. Keep it thin."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cublas  # CuPy's own wrappers refuse to run while a graph is being captured

from microtorch.backends.common.arrays import Array
from microtorch.backends.cuda.backend import Cuda
from microtorch.backends.cuda.capturing import Capture
from microtorch.backends.cuda.compiling import THREADS, Kernel, compile_for
from microtorch.backends.cuda.planning import BlasCall
from microtorch.backends.cuda.precision import matmul

runtime, COMPUTE = cupy.cuda.runtime, cublas.ComputeType
WORKSPACE = 32 << 20  # the most that cuBLAS's manual recommends for any GPU
BLAS_TYPES = {  # the data's type, the sums', and that of the real and imaginary parts of alpha and beta
    "float16": (runtime.CUDA_R_16F, COMPUTE.COMPUTE_32F, ctypes.c_float),
    "bfloat16": (runtime.CUDA_R_16BF, COMPUTE.COMPUTE_32F, ctypes.c_float),
    "float32": (runtime.CUDA_R_32F, COMPUTE.COMPUTE_32F, ctypes.c_float),
    "float64": (runtime.CUDA_R_64F, COMPUTE.COMPUTE_64F, ctypes.c_double),
    "complex64": (runtime.CUDA_C_32F, COMPUTE.COMPUTE_32F, ctypes.c_float),
    "complex128": (runtime.CUDA_C_64F, COMPUTE.COMPUTE_64F, ctypes.c_double),
}


@lru_cache(maxsize=256)
def blas_settings(dtype: np.dtype, alpha: complex, beta: complex, tf32: bool) -> tuple[int, int, Any, Any]:
    data, compute, part = BLAS_TYPES[dtype.name]
    if tf32 and dtype.name in ("float32", "complex64"):
        compute = COMPUTE.COMPUTE_32F_FAST_TF32
    return data, int(compute), (part * 2)(alpha.real, alpha.imag), (part * 2)(beta.real, beta.imag)


class Gpu(Cuda):
    def __init__(self, index: int) -> None:
        runtime.setDevice(index)
        super().__init__(cupy, "cuda", index)
        self.pool = cupy.get_default_memory_pool()
        self._capability = int(cupy.cuda.Device(index).compute_capability)
        self._functions: dict[Kernel, Any] = {}
        self._handles: dict[tuple[int, int], tuple[int, Any]] = {}
        self._capture_stream = cupy.cuda.Stream(non_blocking=True)
        self.synchronize()  # the note of faults is zeroed before any other stream can use it

    def make_current(self) -> None:
        runtime.setDevice(self.index)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def storage(self, array: Array) -> range:
        return range(array.data.mem.ptr, array.data.mem.ptr + array.data.mem.size)

    def from_host(self, array: np.ndarray) -> Array:
        if self.capture is not None and array.ndim:
            raise RuntimeError("data cannot be copied to the GPU while a graph is being captured; copy it before")
        return cupy.asarray(array)

    def fetch(self, array: Array) -> np.ndarray:
        return array.get()

    def strided(self, array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        # view() gives it a `base`, by which the engine knows that it does not own its memory.
        return cupy.ndarray(tuple(shape), array.dtype, array.data, tuple(strides)).view()

    def synchronize(self) -> None:
        if self.capture is None:
            runtime.deviceSynchronize()
        self.raise_fault()

    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        if (found := self._functions.get(kernel)) is None:
            module = cupy.cuda.Module()
            module.load(compile_for(self._capability, [kernel]))
            found = self._functions[kernel] = module.get_function("kernel_0"), np.dtype(f"V{kernel.size}")
        # A NumPy array of one element is passed by value.
        found[0]((blocks,), (THREADS,), (np.frombuffer(arguments, found[1]),))

    def _handle(self) -> int:
        """One for each thread and stream, with a workspace of its own: cuBLAS must not allocate in a graph."""
        stream = cupy.cuda.get_current_stream().ptr
        key = threading.get_ident(), stream
        if key not in self._handles:
            workspace, handle = self.pool.malloc(WORKSPACE), cublas.create()
            cublas.set_stream(handle, stream)  # first, since it resets the workspace
            cublas.set_workspace(handle, workspace.ptr, WORKSPACE)
            cublas.set_math_mode(handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
            self._handles[key] = handle, workspace
        return self._handles[key][0]

    def call_blas(self, call: BlasCall, dtype: np.dtype, a: int, b: int, c: int, alpha: complex, beta: complex) -> None:
        data, compute, scale, keep = blas_settings(dtype, alpha, beta, matmul.allow_tf32)
        _, trans_a, trans_b, m, n, k, lda, ldb, ldc, stride_a, stride_b, stride_c, batch = call
        head = self._handle(), int(trans_a), int(trans_b), m, n, k, ctypes.addressof(scale), a, data, lda
        keep_at, algorithm = ctypes.addressof(keep), cublas.GemmAlgo.DEFAULT
        if batch == 1:
            cublas.gemm_ex(*head, b, data, ldb, keep_at, c, data, ldc, compute, algorithm)
        else:
            cublas.gemm_strided_batched_ex(
                *head, stride_a, b, data, ldb, stride_b, keep_at, c, data, ldc, stride_c, batch, compute, algorithm
            )

    @contextmanager
    def recording(self, recorded: list[Any], stream: Any = None) -> Iterator[None]:
        """Capture the block's launches. On success, `recorded` gains CuPy's graph and its `Capture`."""
        capture, stream = Capture(self, self.pool.malloc), stream or self._capture_stream
        self.synchronize()

        def allocate(size: int) -> Any:
            lease = capture.lease(size)
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(lease.block.ptr, size, lease, self.index), 0)

        with stream:
            self._handle()
            with cupy.cuda.using_allocator(allocate):
                stream.begin_capture()  # CuPy's relaxed mode, which allows allocating and loading kernels
                self.capture = capture
                try:
                    yield
                finally:
                    self.capture = None
                    graph = stream.end_capture()
        recorded += [graph, capture]
