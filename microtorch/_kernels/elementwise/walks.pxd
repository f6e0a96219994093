cimport numpy as cnp

from microtorch._kernels.elementwise.compiled cimport Plane


cdef extern from "elementwise/storage.h" nogil:
    enum:
        FLOAT16, BFLOAT16, FLOAT32, FLOAT64, BOOL, UINT8, INT8, INT16, INT32, INT64, OTHER
        SHORT_RUN

    ctypedef struct TileKernels:
        int storage, itemsize
        void (*move)(Plane, Plane, Py_ssize_t, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*widen)(char*, const char*, Py_ssize_t, int) noexcept nogil
        void (*narrow)(char*, const char*, Py_ssize_t, int) noexcept nogil
        void (*sum_rows)(double*, Py_ssize_t, Plane, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*sum_columns)(double*, Plane, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*sum_one_run)(char*, Plane, Py_ssize_t, Py_ssize_t, double) noexcept nogil

cdef enum:
    MOST_OPERANDS = 16
    BUFFER_BYTES = 4096  # several of these stay in the level 1 cache together
    UNBUFFERED_TILE = 1 << 13  # elements: enough to hide the cost of finding a tile, and few enough to share out
    MOST_TOTALS = 512  # sums that one tile adds to

cdef enum Need:  # what a kernel asks of a tile
    ROWS  # the elements of a row are adjacent, or are one element repeated
    FLAT  # so are those of the whole tile
    DENSE  # those of the whole tile are adjacent

cdef struct Dimension:
    Py_ssize_t extent, block, blocks  # a tile takes `block` indices of it
    bint summed
    Py_ssize_t stride[MOST_OPERANDS]

cdef struct Walk:
    int operands, rank, row_axis, column_axis
    bint flat  # every array is one run of adjacent elements, or a single element
    Py_ssize_t size, tiles
    Py_ssize_t summed_tiles  # that many in a row add to the same totals
    Dimension* axes  # the caller's, with room for two more than the arrays have
    char* data[MOST_OPERANDS]
    int storage[MOST_OPERANDS]
    int itemsize[MOST_OPERANDS]

cdef struct WalkTile:
    Py_ssize_t rows, columns
    Plane planes[MOST_OPERANDS]

cdef struct Conversion:  # between how an array is stored and what a kernel works in
    int storage, working
    Py_ssize_t itemsize, working_size

cdef int storage_of(cnp.ndarray array) noexcept
cdef const TileKernels* tile_kernels_for(int storage) noexcept nogil
cdef void start_walk(Walk* walk, Dimension* axes, int rank, const Py_ssize_t* shape) noexcept
cdef void start_flat(Walk* walk, Dimension* axes, Py_ssize_t size) noexcept
cdef int add_array(Walk* walk, cnp.ndarray array) except -1
cdef void add_number(Walk* walk, char* place, const TileKernels* kernels) noexcept
cdef void arrange(Walk* walk, int leader) noexcept
cdef void cut_into_tiles(Walk* walk, Py_ssize_t capacity) noexcept
cdef bint is_direct(const Walk* walk, int operand, const TileKernels* kernels, Need need) noexcept nogil
cdef bint overlaps_itself(const Walk* walk, int operand) noexcept nogil
cdef (size_t, size_t) span_of(const Walk* walk, int operand) noexcept nogil
cdef void locate_tile(const Walk* walk, Py_ssize_t number, WalkTile* tile) noexcept nogil
cdef void move_plane(Plane to, Plane source, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t size) noexcept nogil
cdef Plane load_plane(
    Plane source, Py_ssize_t rows, Py_ssize_t columns, Conversion conversion, char* buffer, char* staging
) noexcept nogil
cdef void store_plane(
    Plane to, Py_ssize_t rows, Py_ssize_t columns, Conversion conversion, char* buffer, char* staging
) noexcept nogil
cdef Plane fetch(
    const Walk* walk, const WalkTile* tile, int operand, const TileKernels* kernels, Need need, char* buffer,
    char* spare
) noexcept nogil
cdef void deliver(
    const Walk* walk, const WalkTile* tile, int operand, const TileKernels* kernels, char* values, char* spare
) noexcept nogil


cdef inline Plane turned(Plane plane) noexcept nogil:
    return Plane(plane.data, plane.step, plane.pitch)


cdef inline bint runs_with(cnp.ndarray array, cnp.ndarray other) noexcept:
    """Whether an array is C-ordered, with the other's shape."""
    cdef int d
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) or array.ndim != other.ndim:
        return False
    for d in range(array.ndim):
        if array.shape[d] != other.shape[d]:
            return False
    return True


cdef inline Py_ssize_t size_of(cnp.ndarray array) noexcept:
    cdef Py_ssize_t size = 1
    cdef int d
    for d in range(array.ndim):
        size *= array.shape[d]
    return size


cdef inline bint is_float(int storage) noexcept nogil:
    return FLOAT16 <= storage <= FLOAT64
