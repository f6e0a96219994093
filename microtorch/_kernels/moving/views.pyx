"""Views of arrays, made without the Python code that NumPy has for them. Each declines what it finds wrong."""

cimport numpy as cnp
from cpython.ref cimport Py_INCREF

from microtorch._kernels.arrays cimport MOST_AXES

cnp.import_array()


cdef extern from "Python.h":
    ctypedef struct PySliceObject:
        void* start
        void* stop
        void* step

cdef struct ViewLayout:
    int rank
    Py_ssize_t offset
    Py_ssize_t shape[MOST_AXES]
    Py_ssize_t strides[MOST_AXES]


cdef cnp.ndarray view_of(cnp.ndarray x, const ViewLayout* g):
    Py_INCREF(x.descr)
    cdef cnp.ndarray view = PyArray_NewFromDescr(
        &PyArray_Type, x.descr, g.rank, g.shape, g.strides, x.data + g.offset,
        cnp.PyArray_FLAGS(x) & cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    Py_INCREF(x)
    PyArray_SetBaseObject(view, x)
    return view


cdef bint take_shape(ViewLayout* g, shape) except -1:
    """Start a view from its shape, and return whether that can be one."""
    g.rank, g.offset = 0, 0
    for extent in shape:
        if g.rank == MOST_AXES or extent < 0:
            return False
        g.shape[g.rank] = extent
        g.rank += 1
    return True


cdef void keep_axes(ViewLayout* g, cnp.ndarray x, int but, int nor) noexcept:
    """Start a view from the axes of `x`, without two of them."""
    cdef int d
    g.rank, g.offset = 0, 0
    for d in range(x.ndim):
        if d != but and d != nor:
            g.shape[g.rank], g.strides[g.rank] = x.shape[d], x.strides[d]
            g.rank += 1


def address(cnp.ndarray array not None):
    return <size_t>array.data


def strided(cnp.ndarray array not None, shape, strides):
    """The view from the array's first element. The caller answers for its staying within the array's memory."""
    cdef ViewLayout g
    cdef int d
    if not take_shape(&g, shape) or len(strides) != g.rank:
        return None
    for d in range(g.rank):
        g.strides[d] = strides[d]
    return view_of(array, &g)


def expand(cnp.ndarray x not None, shape):
    cdef ViewLayout g
    if not take_shape(&g, shape) or g.rank < x.ndim:
        return None
    cdef int extra = g.rank - x.ndim, d
    for d in range(g.rank):
        if d >= extra and x.shape[d - extra] == g.shape[d]:
            g.strides[d] = x.strides[d - extra]
        elif d < extra or x.shape[d - extra] == 1:
            g.strides[d] = 0
        else:
            return None
    return view_of(x, &g)


def view(cnp.ndarray x not None, shape):
    """The elements in another shape, if the strides allow a view."""
    cdef ViewLayout g
    if not take_shape(&g, shape):
        return None
    cdef double size = 1  # which cannot overflow
    cdef int source = x.ndim, d
    for d in range(g.rank):
        size *= g.shape[d]
    if not 0 < size == cnp.PyArray_SIZE(x) < 2.0 ** 53:
        return None
    # From the last axis back, each new one takes its share of a run of old ones that are evenly spaced.
    cdef Py_ssize_t left = 1, stride = cnp.PyArray_ITEMSIZE(x)
    cdef bint adjacent = cnp.PyArray_IS_C_CONTIGUOUS(x)
    for d in range(g.rank - 1, -1, -1):
        while not adjacent and source and (left == 1 or left % g.shape[d]):
            source -= 1
            if left == 1 and x.shape[source] != 1:
                stride = x.strides[source]
            elif x.shape[source] != 1 and x.strides[source] != left * stride:
                return None
            left *= x.shape[source]
        g.strides[d], stride = stride, stride * g.shape[d]
        left = left if adjacent else left // g.shape[d]
    return view_of(x, &g)


def diagonal(cnp.ndarray x not None, Py_ssize_t offset, int i, int j):
    cdef ViewLayout g
    if not (0 <= i < x.ndim and 0 <= j < x.ndim and i != j and -x.shape[i] < offset < x.shape[j]):
        return None
    cdef Py_ssize_t row = max(-offset, 0), column = max(offset, 0)
    keep_axes(&g, x, i, j)
    g.shape[g.rank], g.strides[g.rank] = min(x.shape[i] - row, x.shape[j] - column), x.strides[i] + x.strides[j]
    g.rank, g.offset = g.rank + 1, row * x.strides[i] + column * x.strides[j]
    return view_of(x, &g)


def unfold(cnp.ndarray x not None, int axis, Py_ssize_t size, step):
    cdef ViewLayout g
    if not (0 <= axis < x.ndim < MOST_AXES and 0 <= size <= x.shape[axis] and 0 < step <= x.shape[axis]):
        return None
    keep_axes(&g, x, -1, -1)
    g.shape[axis], g.shape[g.rank], g.strides[g.rank] = (x.shape[axis] - size) // step + 1, size, x.strides[axis]
    g.strides[axis], g.rank = x.strides[axis] * (step if g.shape[axis] > 1 else 1), g.rank + 1
    return view_of(x, &g)


def split(cnp.ndarray x not None, int axis, sizes):
    cdef ViewLayout g
    cdef Py_ssize_t size, start = 0
    if not 0 <= axis < x.ndim:
        return None
    keep_axes(&g, x, -1, -1)
    pieces = []
    for size in sizes:
        if not 0 <= size <= x.shape[axis] - start:
            return None
        g.shape[axis], g.offset = size, start * x.strides[axis] if size else 0
        pieces.append(view_of(x, &g))
        start += size
    return tuple(pieces)


def unbind(cnp.ndarray x not None, int axis):
    cdef ViewLayout g
    cdef Py_ssize_t i
    if not 0 <= axis < x.ndim:
        return None
    keep_axes(&g, x, axis, -1)
    slices = []
    for i in range(x.shape[axis]):
        g.offset = i * x.strides[axis]
        slices.append(view_of(x, &g))
    return tuple(slices)


cdef inline bint is_plain(void* bound) noexcept:
    return <object>bound is None or type(<object>bound) is int


def basic_index(index):
    """An index as a tuple with an Ellipsis, if all else in it is None, Python's integers and forward slices of them."""
    cdef tuple items = index if type(index) is tuple else (index,)
    cdef PySliceObject* part
    cdef bint has_ellipsis = False
    for item in items:
        if type(item) is slice:
            part = <PySliceObject*>item
            if not (is_plain(part.start) and is_plain(part.stop) and is_plain(part.step)):
                return None
            if <object>part.step is not None and <object>part.step <= 0:
                return None
        elif item is Ellipsis:
            has_ellipsis = True
        elif not is_plain(<void*>item):
            return None
    return items if has_ellipsis else items + (Ellipsis,)
