cimport numpy as cnp

from microtorch._kernels.elementwise.compiled cimport Plane
from microtorch._kernels.elementwise.walks cimport (
    FLOAT32, FLOAT64, INT64, OTHER, Conversion, Walk, is_float, storage_of,
)
from microtorch._kernels.jobs cimport Job


cdef extern from "reducing/lines.h" nogil:
    enum:
        MOST_LINE_OPERANDS

    ctypedef struct LineBlock:
        Py_ssize_t lines, length
        int across
        Plane planes[MOST_LINE_OPERANDS]
        const void* settings
        char* spare
        Py_ssize_t task
        int starts_task

    ctypedef int (*LineKernel)(const LineBlock*) noexcept nogil

cdef enum Lanes:  # where a kernel can have its vectors
    ALONG_ONLY
    EITHER_WAY
    BEST_ACROSS

cdef struct LineNeeds:  # what a kernel asks of its job
    Lanes lanes
    double nanoseconds  # for each element
    size_t settings_bytes, spare_bytes
    Py_ssize_t most_in_a_task  # lines, for a kernel that adds up across them; zero leaves that to the thread count

cdef struct LineOperand:
    Conversion conversion
    Py_ssize_t length, step
    Py_ssize_t buffer_at  # in a worker's scratch space, or -1 if it is used where it lies

cdef struct LineWalk:
    Walk walk  # over the other axes: a tile is one row, with a column for each line
    LineKernel kernel
    void* settings
    LineOperand operands[MOST_LINE_OPERANDS]
    int inputs
    bint across
    Py_ssize_t share, tasks, staging_at, spare_at, worker_bytes

cdef Job line_job(LineKernel kernel, tuple inputs, tuple results, int axis, LineNeeds needs)
cdef bint run_lines(void* state, char* scratch, int threads) noexcept nogil
cdef cnp.ndarray new_lines(cnp.ndarray like, int axis, Py_ssize_t length, int storage)
cdef cnp.ndarray new_stored(int rank, const Py_ssize_t* shape, cnp.ndarray like, int storage)


cdef inline int working_storage(int storage) noexcept nogil:
    return INT64 if not is_float(storage) else FLOAT64 if storage == FLOAT64 else FLOAT32


cdef inline Conversion conversion_of(cnp.ndarray array, int working) noexcept:
    return Conversion(storage_of(array), working, cnp.PyArray_ITEMSIZE(array), 4 if working == FLOAT32 else 8)


cdef inline bint has_lines(cnp.ndarray x, int axis) noexcept:
    """Whether an array has this axis, some elements, and a type that a line can be made of."""
    return 0 <= axis < x.ndim and storage_of(x) != OTHER and cnp.PyArray_SIZE(x) > 0


cdef inline bint has_float_lines(cnp.ndarray x, int axis) noexcept:
    return has_lines(x, axis) and is_float(storage_of(x))


cdef inline bint is_row_of(cnp.ndarray array, int storage, Py_ssize_t size) noexcept:
    """Whether an array holds just so many adjacent elements of this type."""
    return storage_of(array) == storage and cnp.PyArray_IS_C_CONTIGUOUS(array) and cnp.PyArray_SIZE(array) == size


cdef inline double read_real(const char* data, Py_ssize_t i, bint is_double) noexcept nogil:
    return (<const double*>data)[i] if is_double else (<const float*>data)[i]


cdef inline void write_real(char* data, Py_ssize_t i, bint is_double, double value) noexcept nogil:
    if is_double:
        (<double*>data)[i] = value
    else:
        (<float*>data)[i] = <float>value


cdef inline char* data_of(cnp.ndarray array) noexcept:
    """Null for None."""
    return NULL if array is None else <char*>cnp.PyArray_DATA(array)
