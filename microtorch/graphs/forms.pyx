"""A form is an array's shape, strides and dtype, without its values.

It is itself a NumPy array, so code that only asks about layout can take either. All forms lie on one mapping of
zeros that cannot be written, and that takes no memory.
"""

import mmap

import numpy as np

from microtorch.backends import CPU

cimport numpy as cnp
from cpython.ref cimport Py_INCREF

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    # This takes over a reference to the dtype.
    cnp.ndarray PyArray_NewFromDescr(
        type kind, cnp.dtype dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides, void* data, int flags,
        void* parent,
    )

cdef object HOST = CPU, zeros = b""


cpdef cnp.ndarray blank(array):
    """The form of an array on any device."""
    global zeros
    cdef Py_ssize_t before = 0, span = array.itemsize, reach
    for n, stride in zip(array.shape, array.strides):
        reach = max(n - 1, 0) * stride
        before, span = before + max(0, -reach), span + abs(reach)
    if span > len(zeros):
        zeros = mmap.mmap(-1, max(2 * span, 1 << 24), mmap.MAP_PRIVATE, mmap.PROT_READ)
    return np.ndarray(array.shape, array.dtype, zeros, before, array.strides)


cpdef bint is_dense(cnp.ndarray form) noexcept:
    """Whether the elements fill one block of memory from the first of them on, in some order of the axes."""
    cdef Py_ssize_t step = cnp.PyArray_ITEMSIZE(form)
    cdef int d
    while step < cnp.PyArray_NBYTES(form):
        for d in range(form.ndim):
            if form.shape[d] > 1 and form.strides[d] == step:
                step *= form.shape[d]
                break
        else:
            return False
    return step >= cnp.PyArray_NBYTES(form)


cpdef bint has_form(array, cnp.ndarray form) except -1:
    """Strides that are never stepped along do not count."""
    cdef cnp.ndarray x = array if type(array) is cnp.ndarray else blank(array)
    cdef int d
    if x.ndim != form.ndim or not (x.descr is form.descr or cnp.PyArray_EquivArrTypes(x, form)):
        return False
    for d in range(x.ndim):
        if x.shape[d] != form.shape[d] or (x.shape[d] > 1 and x.strides[d] != form.strides[d] and form.size):
            return False
    return True


cpdef empty_as(cnp.ndarray form, backend):
    """A new array of a dense form."""
    if not is_dense(form):
        raise ValueError("expected a dense form")
    if backend is HOST:
        Py_INCREF(form.descr)
        return PyArray_NewFromDescr(cnp.ndarray, form.descr, form.ndim, form.shape, form.strides, NULL, 0, NULL)
    block, strides = backend.xp.empty((<object>form).shape, form.descr), (<object>form).strides
    return block if block.strides == strides else backend.strided(block, block.shape, strides)


cdef laid_out(array, cnp.ndarray form, backend):
    """The array, or a copy in this form. A kernel that declines some values may leave its result another layout."""
    if has_form(array, form) or not is_dense(form):
        return array
    backend.assign(whole := empty_as(form, backend), array)
    return whole
