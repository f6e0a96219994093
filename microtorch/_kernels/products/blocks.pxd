# Small products within one task, for kernels that have other work to do on each block while it is in cache.

from microtorch._kernels.arrays cimport quotient
from microtorch._kernels.products.micro cimport NATIVE, TILE_ROWS, GemmKernels, Tile


cdef extern from * nogil:
    void __builtin_prefetch(const void* address, int to_write, int locality)

cdef enum:
    BLOCK_DEPTH = 256  # the most steps of K in one call, which bounds the offset tables on the stack
    SWEPT_ROWS = 72  # the most rows in one call: a multiple of both heights of tile, 6 and 8
    PANEL_COLUMNS = 64  # of the widest tile

cdef extern from "products/matrix.h":
    ctypedef struct Matrix:  # element (i, j) is at data + i * down + j * across
        char* data
        Py_ssize_t down, across


cdef inline Matrix from_element(Matrix matrix, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return Matrix(matrix.data + row * matrix.down + column * matrix.across, matrix.down, matrix.across)


cdef inline Matrix turned(Matrix matrix) noexcept nogil:
    return Matrix(matrix.data, matrix.across, matrix.down)


cdef inline void prefetch(Matrix matrix, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    """Fetch short rows that lie far apart into the cache, because the processor would not foresee them."""
    cdef Py_ssize_t i, line
    for i in range(rows if 0 < matrix.across <= 8 else 0):
        for line in range(0, columns * matrix.across, 64):
            __builtin_prefetch(matrix.data + i * matrix.down + line, 0, 2)


cdef inline Py_ssize_t panel_width(const GemmKernels* kernels) noexcept nogil:
    return kernels.lanes * kernels.vectors


cdef inline void count_in(Py_ssize_t stride, Py_ssize_t count, Py_ssize_t* table) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        table[i] = i * stride


cdef inline void pack_panel(
    const GemmKernels* kernels, Matrix panel, Matrix source, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    """Copy up to `panel_width` columns to a panel, whose columns are adjacent, and pad them to whole vectors."""
    cdef Py_ssize_t lanes[PANEL_COLUMNS]
    cdef Py_ssize_t steps[BLOCK_DEPTH]
    cdef Py_ssize_t row = 0
    count_in(source.across, columns, lanes)
    count_in(source.down, min(rows, <Py_ssize_t>BLOCK_DEPTH), steps)
    while row < rows:
        kernels.pack[NATIVE](
            panel.data + row * panel.down, source.data + row * source.down, lanes, columns, steps,
            min(rows - row, <Py_ssize_t>BLOCK_DEPTH), panel.down // kernels.itemsize,
        )
        row += BLOCK_DEPTH


cdef inline void multiply_panel(
    const GemmKernels* kernels, Matrix c, Matrix a, Matrix panel, Py_ssize_t rows, Py_ssize_t depth,
    Py_ssize_t columns, bint adds, double alpha=1,
) noexcept nogil:
    """Set `c`, whose columns are adjacent, to `alpha * a @ panel`, or with `adds` add that to it.

    The panel may have any number of columns, which are adjacent and can be read to the end of their last vector.
    """
    cdef Py_ssize_t a_rows[SWEPT_ROWS]
    cdef Py_ssize_t c_rows[SWEPT_ROWS]
    cdef Py_ssize_t steps[BLOCK_DEPTH]
    cdef Py_ssize_t row, tall, step, vectors, column = 0, width = panel_width(kernels)
    cdef Py_ssize_t tallest = min(rows, <Py_ssize_t>(TILE_ROWS if kernels.sweep[0] == NULL else SWEPT_ROWS))
    cdef double[2] wide = [alpha, 1]
    cdef float[2] narrow = [<float>alpha, 1]
    count_in(a.down, tallest, a_rows)
    count_in(c.down, tallest, c_rows)
    count_in(a.across, min(depth, <Py_ssize_t>BLOCK_DEPTH), steps)
    cdef Tile tile
    tile.a_rows, tile.a_steps, tile.c_rows, tile.addend_rows = a_rows, steps, c_rows, c_rows
    tile.b_step, tile.addend_repeats = panel.down, False
    tile.alpha = <void*>narrow if kernels.itemsize == 4 else <void*>wide
    tile.beta = <const char*>tile.alpha + kernels.itemsize
    while column < columns:
        tile.columns, step = min(width, columns - column), 0
        vectors = kernels.vectors - 1 if tile.columns == width else quotient(tile.columns - 1, kernels.lanes)
        while step == 0 or step < depth:  # once even for an empty sum
            tile.depth, tile.b = min(depth - step, <Py_ssize_t>BLOCK_DEPTH), panel.data + step * panel.down
            row = 0
            while row < rows:
                # A row or two have too few sums to hide their latency, so a short remainder is split evenly.
                tall = rows - row
                tall = tall if tall <= tallest else tall // 2 if tall <= tallest + 4 else tallest
                tile.a, tile.c = from_element(a, row, step).data, c.data + row * c.down
                tile.addend = tile.c if adds or step else NULL
                if kernels.sweep[0] == NULL:
                    kernels.tile[tall - 1][vectors](&tile)
                else:
                    kernels.sweep[vectors](&tile, tall, a.across == kernels.itemsize)
                row += tall
            step += BLOCK_DEPTH
        column += width
        c.data, panel.data = c.data + width * kernels.itemsize, panel.data + width * kernels.itemsize
