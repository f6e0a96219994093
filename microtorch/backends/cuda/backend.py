"""The CUDA backend: the reference, with cuBLAS and fused kernels in front wherever they apply."""

from typing import Any

from microtorch.backends.common.arrays import Array
from microtorch.backends.common.fused import Coded, Finish
from microtorch.backends.common.sparse import Rows
from microtorch.backends.cuda.making import CudaSampling
from microtorch.backends.cuda.moving import CudaMoving
from microtorch.backends.cuda.normalization import CudaNormalization
from microtorch.backends.cuda.sequences import CudaSequences
from microtorch.backends.cuda.sliding import CudaSliding
from microtorch.backends.cuda.sparse import CudaSparse
from microtorch.backends.cuda.updates import CudaUpdates


class Cuda(CudaSequences, CudaSliding, CudaNormalization, CudaUpdates, CudaMoving, CudaSampling, CudaSparse):
    """One base for each family of kernels. `Gpu` gives it a device."""

    # The rest are reference forms that would wait for the host, or go wrong in a graph.

    def row_numbers(self, rows: Rows) -> Array:
        return self.xp.searchsorted(rows.pointers, self.xp.arange(len(rows.indices)), "right") - 1

    def argsort(self, x: Array, axis: int, descending: bool) -> Array:
        if self.capture is not None:
            raise RuntimeError("sorting may wait for the GPU, so it cannot be done while a graph is being captured")
        return super().argsort(x, axis, descending)

    def _scipy(self, name: str) -> Any:
        if self.capture is not None:  # cuFFT's plans, for one, live in a cache that may drop them before a replay
            raise RuntimeError(f"CuPy's {name} cannot be used while a graph is being captured")
        return super()._scipy(name)

    def fused_matmul(self, src: Coded, weights: Coded, finish: Finish, round_src: bool) -> tuple[Array, Array]:
        if self.capture is not None and finish.seed:
            raise RuntimeError("a fused product's dropout or stochastic rounding would repeat at each replay")
        return super().fused_matmul(src, weights, finish, round_src)
