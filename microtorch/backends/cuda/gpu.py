"""The one file that calls CuPy and cuBLAS, and so the one that needs a GPU to be tested. Keep it thin."""

import ctypes
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import attrgetter
from typing import Any

import cupy
import numpy as np
from nvmath.bindings import cublas  # CuPy's own wrappers refuse to run while a graph is being captured

from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.cuda.backend import Cuda
from microtorch.backends.cuda.capturing import Capture
from microtorch.backends.cuda.compiling import THREADS, Kernel, compile_for
from microtorch.backends.cuda.planning import BlasCall
from microtorch.backends.cuda.precision import matmul

driver, runtime, COMPUTE = cupy.cuda.driver, cupy.cuda.runtime, cublas.ComputeType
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


class _Thread(threading.local):
    """What each thread has of its own."""

    def __init__(self, index: int) -> None:
        runtime.setDevice(index)  # which gives the thread the context that a launch needs
        self.current_stream = cupy.cuda.get_current_stream
        self.capture: Capture | None = None
        self.handle = 0  # cuBLAS's
        self.stream: Any = None  # that the handle was last given
        self.workspace: Any = None  # for that stream


class Gpu(Cuda):
    address: Any = staticmethod(attrgetter("data.ptr"))
    capture: Any = property(attrgetter("_thread.capture"))

    def __init__(self, index: int) -> None:
        runtime.setDevice(index)
        super().__init__(cupy, "cuda", index)
        self.pool = cupy.get_default_memory_pool()
        self._capability = int(cupy.cuda.Device(index).compute_capability)
        self._functions: dict[Kernel, Any] = {}
        self._thread = _Thread(index)
        self._capture_stream, self._side_stream = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        self._recording = threading.Lock()  # one stream serves every capture, so the pool can reuse their memory
        self.watch(np.frombuffer(cupy.cuda.alloc_pinned_memory(24), np.uint64, 3))

    def make_current(self) -> None:
        runtime.setDevice(self.index)

    def full(self, dtype: np.dtype, shape: Shape, number: complex) -> Array:
        array = super().full(dtype, shape, number)
        if number == 0 and any(dtype.type(number).tobytes()):  # CuPy fills with zero bytes for -0.0 too
            cupy.copyto(array, dtype.type(number))
        return array

    def storage(self, array: Array) -> range:
        memory, owner = array.data.mem, array if array.base is None else array.base
        is_padded = isinstance(memory, cupy.cuda.memory.PooledMemory) and owner.data.ptr == memory.ptr
        return range(memory.ptr, memory.ptr + (owner.nbytes if is_padded else memory.size))

    def from_host(self, array: np.ndarray) -> Array:
        if not array.ndim:
            return self.full(array.dtype, (), array.flat[0])
        if self.capture is not None:
            raise RuntimeError("data cannot be copied to the GPU while a graph is being captured; copy it before")
        return cupy.asarray(array)

    def upload(self, table: bytes) -> Array:
        with cupy.cuda.get_current_stream() if self.capture is None else self._side_stream as stream:
            array = cupy.ndarray(len(table), np.uint8, self.pool.malloc(len(table)))
            array.set(np.frombuffer(table, np.uint8), stream)
            stream.synchronize()
        return array

    def fetch(self, array: Array) -> np.ndarray:
        return array.get()

    def strided(self, array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        # The new array cannot name the old one as its base, so its memory must tell how long the storage is.
        data = array.data
        if isinstance(data.mem, cupy.cuda.memory.PooledMemory):
            data = self._pointer(data.mem.ptr, len(self.storage(array)), data.mem) + (data.ptr - data.mem.ptr)
        # view() gives it a `base`, by which the engine knows that it does not own its memory.
        return cupy.ndarray(tuple(shape), array.dtype, data, tuple(strides)).view()

    def _pointer(self, address: int, size: int, owner: Any) -> Any:
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, self.index), 0)

    def synchronize(self) -> None:
        self.refuse_in_capture()
        runtime.deviceSynchronize()
        self.raise_fault()

    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        stream = self._thread.current_stream()
        if (function := self._functions.get(kernel)) is None:
            module = cupy.cuda.Module()
            module.load(compile_for(self._capability, [kernel]))
            function = self._functions[kernel] = module.get_function("kernel_0")
        job = ctypes.c_char_p(arguments)  # its own address is that of a list of the kernel's one argument
        driver.launchKernel(function.ptr, blocks, 1, 1, THREADS, 1, 1, 0, stream.ptr, ctypes.addressof(job), 0)

    def _handle(self) -> int:
        """This thread's, on its current stream. It is given a workspace, since cuBLAS must not allocate in a graph."""
        own = self._thread
        stream = own.current_stream()
        if own.stream is not stream:
            if not own.handle:
                own.handle = cublas.create()
                weakref.finalize(threading.current_thread(), cublas.destroy, own.handle).atexit = False
                cublas.set_math_mode(own.handle, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)
            own.stream = own.workspace = None  # the pool keeps the last one for work on its own stream
            own.workspace = cupy.cuda.alloc(WORKSPACE)
            cublas.set_stream(own.handle, stream.ptr)  # first, since it resets the workspace
            cublas.set_workspace(own.handle, own.workspace.ptr, WORKSPACE)
            own.stream = stream
        return own.handle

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
            lease = capture.lease(size, self._thread.current_stream().ptr)
            return self._pointer(lease.block.ptr, size, lease)

        self._handle()  # since making one is not allowed in a graph
        with self._recording, stream, cupy.cuda.using_allocator(allocate):
            stream.begin_capture()  # CuPy's relaxed mode, which allows allocating and loading kernels
            self._thread.capture, self._thread.stream = capture, None  # so that the graph has a workspace of its own
            try:
                yield
            finally:
                self._thread.capture = self._thread.stream = self._thread.workspace = None
                graph = stream.end_capture()
        recorded += [graph, capture]
