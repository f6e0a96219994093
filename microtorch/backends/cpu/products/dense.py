"""Products on the CPU's kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from microtorch._kernels.products import dense as products
from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend


def matmul(
    a: Array,
    b: Array,
    trans_a: bool = False,
    trans_b: bool = False,
    batch: Shape | None = None,
    addend: Array = None,
    alpha: complex = 1,
    beta: complex = 1,
) -> Array:
    result = products.matmul(a, b, trans_a, trans_b, batch, addend, alpha, beta)
    if result is not None:
        return result
    result = _by_parts(partial(products.matmul, trans_a=trans_a, trans_b=trans_b, batch=batch), a, b)
    return CPU._scale_and_add(result, addend, alpha, beta).astype(a.dtype, copy=False)


def contract(a: Array, b: Array, out: Array, addend: Array = None, alpha: complex = 1, beta: complex = 1) -> Array:
    if products.contract(a, b, out, addend, alpha, beta) is None:
        result = _by_parts(lambda x, y: products.contract(x, y, np.empty(out.shape, x.dtype)), a, b)
        out[...] = CPU._scale_and_add(result, addend, alpha, beta)
    return out


def _by_parts(product: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """A product in a dtype that has no kernels: four real ones for complex numbers, int32 for narrow integers."""
    if a.dtype.kind in "iu":
        return product(a.astype(np.int32), b.astype(np.int32))
    if a.dtype.kind != "c":
        raise NotImplementedError(f"not implemented for {a.dtype}")
    result = product(a.real, b.real).astype(a.dtype)
    result.real -= product(a.imag, b.imag)
    result.imag = product(a.real, b.imag) + product(a.imag, b.real)
    return result


gemm = products.in_front_of(partial(Backend.gemm, CPU))
