# Inline helpers for describing NumPy arrays to kernels.

cimport numpy as cnp

cdef enum:
    MOST_AXES = 64  # NumPy's own limit
    OPERANDS = 4

cdef enum:  # the element types of simd/variants.h
    F32, F64, I32, I64

cdef struct Axis:
    Py_ssize_t extent
    Py_ssize_t stride[OPERANDS]  # bytes, for each array that the axis runs through

cdef struct Axes:  # several axes walked as one index, the last fastest
    int rank
    Py_ssize_t size
    Axis axis[MOST_AXES]


cdef inline Py_ssize_t quotient(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    """`a // b`. Many processors take several times as long over 64 bits, which shows in small ops."""
    return a // b if <size_t>(a | b) >> 32 else <Py_ssize_t>(<unsigned int>a // <unsigned int>b)


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return 1 if 0 < a <= b else quotient(a + b - 1, b)


cdef inline Py_ssize_t round_up(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return ceil_div(a, b) * b


cdef inline void clear_axes(Axes* axes) noexcept nogil:
    axes.rank = 0
    axes.size = 1


cdef inline void add_axis(Axes* axes, const Axis* axis) noexcept nogil:
    """Append an axis, merging it into the last one where every array's strides allow."""
    cdef int i
    if axis.extent == 1:
        return
    axes.size *= axis.extent
    cdef Py_ssize_t extent = axis.extent
    cdef bint merges = axes.rank > 0
    for i in range(OPERANDS):
        merges = merges and axes.axis[axes.rank - 1].stride[i] == axis.stride[i] * extent
    if merges:
        axes.rank -= 1
        extent *= axes.axis[axes.rank].extent
    axes.axis[axes.rank] = axis[0]
    axes.axis[axes.rank].extent = extent
    axes.rank += 1


cdef inline Py_ssize_t inner_stride(const Axes* axes, int operand) noexcept nogil:
    return axes.axis[axes.rank - 1].stride[operand] if axes.rank else 0


cdef inline Py_ssize_t inner_extent(const Axes* axes) noexcept nogil:
    return axes.axis[axes.rank - 1].extent if axes.rank else 1


cdef inline void locate(const Axes* axes, Py_ssize_t index, Py_ssize_t* offsets) noexcept nogil:
    """Find the byte offset of one index in every operand."""
    cdef int d, i
    cdef Py_ssize_t position
    for i in range(OPERANDS):
        offsets[i] = 0
    for d in range(axes.rank - 1, -1, -1):
        position = index
        if index < axes.axis[d].extent:
            index = 0
        else:
            index = quotient(index, axes.axis[d].extent)
            position -= index * axes.axis[d].extent
        for i in range(OPERANDS):
            offsets[i] += position * axes.axis[d].stride[i]


cdef inline void list_offsets(
    const Axes* axes, int operand, Py_ssize_t start, Py_ssize_t count, Py_ssize_t* table
) noexcept nogil:
    """Fill `table` with one operand's byte offsets for `count` indices from `start`."""
    cdef Py_ssize_t first[OPERANDS]
    cdef Py_ssize_t stride = inner_stride(axes, operand), extent = inner_extent(axes), i, offset
    cdef Py_ssize_t run = count if axes.rank < 2 else extent - start % extent
    while count > 0:
        run, offset = min(run, count), start * stride
        if axes.rank > 1:
            locate(axes, start, first)
            offset = first[operand]
        for i in range(run):
            table[i] = offset
            offset += stride
        table += run
        start += run
        count -= run
        run = extent


cdef inline int real_type(cnp.ndarray array) noexcept:
    """F32 or F64, or -1 for any other dtype."""
    cdef int number = cnp.PyArray_TYPE(array)
    return F32 if number == cnp.NPY_FLOAT32 else F64 if number == cnp.NPY_FLOAT64 else -1


cdef inline cnp.ndarray new_array(int rank, const Py_ssize_t* shape, cnp.ndarray like):
    """An uninitialised C-ordered array with the dtype of `like`."""
    return cnp.PyArray_EMPTY(rank, <cnp.npy_intp*>shape, cnp.PyArray_TYPE(like), 0)


cdef inline Py_ssize_t extent_from_end(cnp.ndarray array, int back) noexcept:
    """The extent of axis `-back`, as broadcasting sees it."""
    return array.shape[array.ndim - back] if back <= array.ndim else 1


cdef inline Py_ssize_t stride_from_end(cnp.ndarray array, int back) noexcept:
    return array.strides[array.ndim - back] if extent_from_end(array, back) != 1 else 0
