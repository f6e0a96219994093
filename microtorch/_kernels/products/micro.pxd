# The micro-kernel contract. products/contract.h says what each field means.

cdef extern from "products/contract.h" nogil:
    enum:
        TILE_ROWS
        NATIVE
        FLOAT16
        BFLOAT16

    ctypedef struct Tile:
        Py_ssize_t depth, columns
        const char* a
        const Py_ssize_t* a_rows
        const Py_ssize_t* a_steps
        const char* b
        Py_ssize_t b_step
        char* c
        const Py_ssize_t* c_rows
        const char* addend
        const Py_ssize_t* addend_rows
        bint addend_repeats
        const void* alpha
        const void* beta
        const void* context

    ctypedef struct Staged:
        Py_ssize_t rows, columns, pitch
        const char* sums
        int storage
        char* c
        const Py_ssize_t* c_rows
        const Py_ssize_t* c_columns
        const char* addend
        const Py_ssize_t* addend_rows
        const Py_ssize_t* addend_columns
        const void* alpha
        const void* beta
        const void* context

    ctypedef void (*TileKernel)(const Tile*) noexcept nogil
    ctypedef void (*PackKernel)(
        char*, const char*, const Py_ssize_t*, Py_ssize_t, const Py_ssize_t*, Py_ssize_t, Py_ssize_t
    ) noexcept nogil

    ctypedef struct GemmKernels:
        int itemsize, lanes, vectors
        TileKernel tile[6][4]
        void (*dots)(const Tile*, Py_ssize_t, Py_ssize_t, Py_ssize_t) noexcept nogil
        PackKernel pack[3]
        void (*finish)(const Staged*) noexcept nogil
        void (*accumulate)(char*, const char*, Py_ssize_t) noexcept nogil
        void (*sweep[4])(const Tile*, Py_ssize_t, bint) noexcept nogil
