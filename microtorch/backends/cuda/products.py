"""Products through cuBLAS. Integer ones keep their reference form, which CuPy has kernels of its own for."""

import math

from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.cuda.elementwise import Maps
from microtorch.backends.cuda.launching import check_count, float_type
from microtorch.backends.cuda.planning import BlasPlan, plan_contraction, plan_matmul


def _suits_blas(a: Array, *others: Array) -> bool:
    for other in others:
        if other is not None and other.dtype != a.dtype:
            raise ValueError("operands must have the same dtype")
    if float_type(a.dtype) or a.dtype.kind == "c":
        return True
    if a.dtype.kind not in "iu":
        raise NotImplementedError(f"not implemented for {a.dtype}")
    return False


class CudaProducts(Maps):
    def matmul(
        self,
        a: Array,
        b: Array,
        trans_a: bool = False,
        trans_b: bool = False,
        batch: Shape | None = None,
        addend: Array = None,
        alpha: complex = 1,
        beta: complex = 1,
    ) -> Array:
        shape, plan = plan_matmul(a.itemsize, (a.shape, a.strides), (b.shape, b.strides), trans_a, trans_b, batch)
        if not _suits_blas(a, b, addend):
            check_count("each array of an integer product", max(a.size, b.size, math.prod(shape)))
            return super().matmul(a, b, trans_a, trans_b, batch, addend, alpha, beta)
        return self._follow(plan, a, b, self.xp.ndarray(shape, a.dtype), addend, alpha, beta)

    def multiply_into(self, out: Array, a: Array, b: Array, trans_b: bool, adds: bool = False) -> None:
        """Put or add the product of two float matrices in the first rows of a contiguous one."""
        _, plan = plan_matmul(a.itemsize, (a.shape, a.strides), (b.shape, b.strides), False, trans_b, None)
        self._follow(plan, a, b, out, out if adds else None, 1, 1)

    def contract(
        self, a: Array, b: Array, out: Array, addend: Array = None, alpha: complex = 1, beta: complex = 1
    ) -> Array:
        plan = plan_contraction(a.itemsize, (a.shape, a.strides), (b.shape, b.strides), (out.shape, out.strides))
        if not _suits_blas(a, b, out, addend):
            check_count("each array of an integer product", max(a.size, b.size, out.size))
            return super().contract(a, b, out, addend, alpha, beta)
        return self._follow(plan, a, b, out, addend, alpha, beta)

    def _follow(
        self, plan: BlasPlan, a: Array, b: Array, out: Array, addend: Array, alpha: complex, beta: complex
    ) -> Array:
        if addend is not None and (
            addend.ndim > out.ndim or any(n not in (1, m) for n, m in zip(addend.shape[::-1], out.shape[::-1]))
        ):
            raise ValueError(f"cannot broadcast {addend.shape} to the result, {out.shape}")
        if addend is None or beta == 0:
            beta = 0  # so cuBLAS does not read the result
        elif addend is not out:
            self.assign(out, addend)
        if plan.call is None:
            if beta:
                return self.mul(out, beta, out=out)
            out.fill(0)
            return out
        for_a, for_b, for_c = plan.copies
        if for_a:
            a = self.strided(a, *for_a).copy()
        if for_b:
            b = self.strided(b, *for_b).copy()
        c = out
        if for_c:
            view = self.strided(out, *for_c)
            c = view.copy() if beta else self.xp.ndarray(view.shape, view.dtype)
        if plan.call.swapped:
            a, b = b, a
        self.call_blas(plan.call, c.dtype, self.address(a), self.address(b), self.address(c), alpha, beta)
        if for_c:
            view[...] = c
        return out
