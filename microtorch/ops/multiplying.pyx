# cython: binding=True
"""The primitive of dense products, whose gradients are that primitive again.

This is compiled because a small model's backward pass is mostly these rules.
"""

from microtorch.core.dtypes import COMPLEX

from microtorch.core.primitive cimport Primitive
from microtorch.core.tensor cimport TensorBase

cdef int COMPLEX_CATEGORY = COMPLEX


def gradient_of_a(grad, TensorBase b, tuple a_shape, alpha, bint trans_a, bint trans_b):
    if b.category == COMPLEX_CATEGORY:
        b, alpha = b.conj(), alpha.conjugate()
    if len(a_shape) == 1:
        if len(b._shape) < 3:
            return grad * b if len(b._shape) == 1 else product(grad, b, alpha, False, not trans_b, None)
        return product(grad.unsqueeze(-2), b, alpha, False, not trans_b, ()).squeeze(0)
    if len(b._shape) == 1:
        grad, b, trans_b = grad.unsqueeze(-1), b.unsqueeze(0), True
    if trans_a:
        return product(b, grad, alpha, trans_b, True, a_shape[:-2])
    return product(grad, b, alpha, False, not trans_b, a_shape[:-2])


def gradient_of_b(grad, TensorBase a, tuple b_shape, alpha, bint trans_a, bint trans_b):
    if len(b_shape) == 1:  # `a @ b` is then `b @ a.mT`
        return gradient_of_a(grad, a, b_shape, alpha, False, not trans_a)
    if a.category == COMPLEX_CATEGORY:
        a, alpha = a.conj(), alpha.conjugate()
    if len(a._shape) == 1:
        grad, a, trans_a = grad.unsqueeze(-2), a.unsqueeze(0), False
    if trans_b:
        return product(grad, a, alpha, True, trans_a, b_shape[:-2])
    return product(a, grad, alpha, not trans_a, False, b_shape[:-2])


def gradient_of_c(grad, beta):
    return grad if beta == 1 else grad * beta.conjugate()


cdef object product(a, b, alpha, bint trans_a, bint trans_b, batch):
    """`alpha * a @ b`, summed down to the batch shape `batch` unless that is None."""
    return matmul.call((a, b, None, alpha, 1, trans_a, trans_b, batch))


GEMM_RULES = {"a": gradient_of_a, "b": gradient_of_b, "c": gradient_of_c}
MATMUL = Primitive("MatMul", "gemm(a, b, c, alpha, beta, trans_a, trans_b, batch)", **GEMM_RULES)
GEMM = Primitive("Gemm", "gemm(a, b, c, alpha, beta, trans_a, trans_b, batch)", **GEMM_RULES)
cdef Primitive matmul = MATMUL
