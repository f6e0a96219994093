cimport cython
cimport numpy as cnp
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, Py_TYPE
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_SET_ITEM
from libc.stdint cimport int64_t, uint64_t

from microtorch.core.debts cimport Debt


cdef extern from * nogil:
    """
    #ifndef MICROTORCH_THREAD_STATE
    #define MICROTORCH_THREAD_STATE
    #include <stdint.h>
    typedef struct { int no_grad; void *transforms; uint64_t hidden; } ThreadState;
    #endif
    """
    ctypedef struct ThreadState:
        bint no_grad
        void* transforms  # the list of those that the thread has entered, outermost first, or null
        uint64_t hidden  # a bit for each of them that is not to see calls, while a rule runs


@cython.final
cdef class Version:
    cdef Py_ssize_t count
    cdef int64_t changed_at  # by `clock`

    cdef void advance(self) noexcept


@cython.final
@cython.no_gc
cdef class Pending:
    cdef cnp.ndarray form
    cdef object array
    cdef Debt debt  # if its recorder has left it uncomputed
    cdef Py_ssize_t number  # among its recorder's values
    cdef bint writeable, is_shared  # the last: it is a view, or has one
    cdef bint is_outside  # it is a view of an array that was there before


cdef class Recorder:
    cdef bint defers
    cdef unsigned long thread

    cpdef bint start(self) except -1
    cpdef stop(self)
    cpdef bint is_watching(self) except -1
    cpdef compute(self, primitive, tuple arguments, tuple arrays, backend, tuple written)
    cpdef settle(self)
    cpdef TensorBase note(self, TensorBase tensor, str use)


cdef class Node:
    cdef object __weakref__
    cdef Recorder recorder  # the one that deferred the op, and so defers its backward pass too
    cdef tuple edges  # for each argument of the op: where its gradient goes, or None
    cdef int outputs
    cdef dict hooks  # output number -> {key: hook}
    cdef dict retained  # output number -> weak reference to a tensor that keeps its gradient
    cdef dict _metadata

    cdef int check(self) except -1
    cdef list run(self, list grads, list needs)
    cdef int release(self) except -1


@cython.final
cdef class AccumulateGrad(Node):
    cdef object leaf
    cdef dict after_hooks


@cython.final
cdef class Edge:
    cdef Node node
    cdef int output
    cdef tuple shape
    cdef object dtype, backend


cdef class TensorBase:
    cdef object __weakref__
    cdef object _array  # or a `Pending`, which Python's attribute of this name never gives
    cdef object _backend, dtype, layout, ndim  # Python reads these two lines' fields too: see `show_fields`
    cdef tuple _shape
    cdef readonly TensorBase _base
    cdef readonly TensorBase _batch  # under vmap, a tensor stands for each slice of this one, and holds the first
    cdef readonly object _level  # and this is that call of vmap
    cdef public dict _tangents  # by level of forward mode, or None. Aliases share it, so it is replaced, not changed
    cdef object size_object
    cdef Version version
    cdef Py_ssize_t history_version  # a view's history is stale once its base has changed
    cdef Edge edge
    cdef TensorBase gradient
    cdef int category  # the dtype's
    cdef readonly int _replacements  # how often a module has put another tensor in its place
    cdef bint tracked, category_is_float, untracked_view

    cdef int hold(self, array, backend) except -1
    cdef bint needs_grad(self) except -1
    cdef Edge gradient_edge(self)
    cdef int attach(self, Node node, int output) except -1
    cdef TensorBase alias(self)
    cdef int count_change(self) except -1


cdef Recorder recorder  # the one at work in this process, or None

cdef ThreadState* thread_state() noexcept
cdef object values_of(array)
cdef int64_t clock() noexcept
cpdef TensorBase wrap(array, backend)


cdef inline void put(tuple fresh, Py_ssize_t index, value) noexcept:
    """Fill an empty place of a tuple from `PyTuple_New`. A comprehension would build a list first, and grow it."""
    Py_INCREF(value)
    PyTuple_SET_ITEM(fresh, index, value)


cdef inline bint is_tensor(value) noexcept:
    """Most other arguments are of built-in types, which one flag tells from any subclass of ours."""
    return Py_TYPE(value).tp_flags & Py_TPFLAGS_HEAPTYPE and isinstance(value, TensorBase)


cdef inline object form_of(TensorBase tensor):
    """An array with the tensor's shape, strides and dtype, which is not to be read: the values may not exist yet."""
    return (<Pending>tensor._array).form if type(tensor._array) is Pending else tensor._array


cdef inline TensorBase noted(TensorBase tensor, str use):
    """Tell any recorder of a use that calls no primitive. Return the tensor that holds this one's `grad`."""
    return tensor if recorder is None else recorder.note(tensor, use)


cdef inline bint same_shape(tuple a, tuple b) except -1:
    return a is b or a == b
