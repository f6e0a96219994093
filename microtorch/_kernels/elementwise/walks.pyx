"""Walking several arrays of one broadcast shape together, whatever their strides and types.

The axes are sorted into the order of one array's memory, and merged where every array allows. Two of them are then cut
into tiles. A kernel gets a tile where it lies if it can, and otherwise a copy in a buffer, gathered and widened.
Tiles follow from shapes and strides alone, so nothing that is computed on them depends on the thread count.
"""

cimport numpy as cnp
from libc.stdlib cimport labs

from microtorch._kernels.arrays cimport ceil_div, quotient
from microtorch._kernels.runtime cimport instruction_set

cnp.import_array()


cdef extern from "elementwise/tiles.h" nogil:
    const TileKernels* tile_kernels[3][2]
    void widen_integers(char* to, const char* source, Py_ssize_t count, int storage)
    void narrow_integers(char* to, const char* source, Py_ssize_t count, int storage)

ctypedef void (*Converter)(char*, const char*, Py_ssize_t, int) noexcept nogil

cdef enum:
    SHORT_AXIS = 8  # elements, which fill no vector
    SMALL_TILE = 64  # elements, on which finding a tile takes longer than computing it


cdef int storage_of(cnp.ndarray array) noexcept:
    cdef int number = cnp.PyArray_TYPE(array), size = cnp.PyArray_ITEMSIZE(array)
    if number == cnp.NPY_FLOAT32 or number == cnp.NPY_FLOAT64 or number == cnp.NPY_FLOAT16:
        return FLOAT32 if size == 4 else FLOAT64 if size == 8 else FLOAT16
    if cnp.PyTypeNum_ISSIGNED(number):
        return INT64 if size == 8 else INT32 if size == 4 else INT16 if size == 2 else INT8
    if cnp.PyTypeNum_ISUSERDEF(number) and size == 2:  # ml_dtypes has no other type of that size
        return BFLOAT16
    return BOOL if number == cnp.NPY_BOOL else UINT8 if number == cnp.NPY_UINT8 else OTHER


cdef const TileKernels* tile_kernels_for(int storage) noexcept nogil:
    """Those of the type in which numbers of this storage are computed."""
    return tile_kernels[instruction_set()][storage == FLOAT64]


cdef void start_walk(Walk* walk, Dimension* axes, int rank, const Py_ssize_t* shape) noexcept:
    cdef int d
    walk.operands, walk.rank, walk.axes, walk.size, walk.flat = 0, rank, axes, 1, False
    for d in range(rank):
        axes[d].extent, axes[d].summed = shape[d], False
        walk.size *= shape[d]


cdef void start_flat(Walk* walk, Dimension* axes, Py_ssize_t size) noexcept:
    """Start a walk whose arrays are C-ordered with this size, or have no axes. This usual case needs no sorting."""
    walk.operands, walk.rank, walk.axes, walk.size, walk.flat = 0, 2, axes, size, True
    axes[0].extent, axes[0].summed, axes[1].extent, axes[1].summed = 1, False, size, False


cdef int add_array(Walk* walk, cnp.ndarray array) except -1:
    """Add an operand, which must broadcast to the walk's shape."""
    cdef int i = walk.operands, extra = walk.rank - array.ndim, d
    cdef Py_ssize_t extent
    walk.data[i], walk.storage[i], walk.itemsize[i] = array.data, storage_of(array), cnp.PyArray_ITEMSIZE(array)
    walk.operands += 1
    if walk.flat:
        walk.axes[0].stride[i], walk.axes[1].stride[i] = 0, walk.itemsize[i] if array.ndim else 0
        return 0
    if extra < 0:
        raise ValueError(f"cannot broadcast {(<object>array).shape} to {walk.rank} dimensions")
    for d in range(walk.rank):
        extent = array.shape[d - extra] if d >= extra else 1
        if extent != 1 and extent != walk.axes[d].extent:
            raise ValueError(f"sizes {extent} and {walk.axes[d].extent} do not broadcast at dimension {d}")
        walk.axes[d].stride[i] = array.strides[d - extra] if extent != 1 else 0
    return 0


cdef void add_number(Walk* walk, char* place, const TileKernels* kernels) noexcept:
    cdef int i = walk.operands, d
    for d in range(walk.rank):
        walk.axes[d].stride[i] = 0
    walk.data[i], walk.storage[i], walk.itemsize[i] = place, kernels.storage, kernels.itemsize
    walk.operands += 1


cdef inline void copy_axis(const Walk* walk, Dimension* to, const Dimension* source) noexcept:
    cdef int i
    to.extent, to.summed = source.extent, source.summed
    for i in range(walk.operands):
        to.stride[i] = source.stride[i]


cdef inline size_t distance(const Dimension* axis, int leader) noexcept:
    """An axis along which the leader repeats counts as its outermost."""
    return <size_t>labs(axis.stride[leader]) - 1


cdef void arrange(Walk* walk, int leader) noexcept:
    """Put the axes in the order of one operand's memory, and merge neighbours. At least two remain."""
    cdef Dimension* axes = walk.axes
    cdef Dimension held
    cdef int rank = 0, d, place, i
    cdef bint merges, in_order
    if walk.flat:
        return
    for d in range(walk.rank):
        in_order = d == 0 or distance(&axes[d - 1], leader) >= distance(&axes[d], leader)
        if rank == d and axes[d].extent != 1 and in_order:
            rank += 1  # it is in its place already
        elif axes[d].extent != 1:
            copy_axis(walk, &held, &axes[d])
            place = rank
            while place and distance(&axes[place - 1], leader) < distance(&held, leader):
                copy_axis(walk, &axes[place], &axes[place - 1])
                place -= 1
            copy_axis(walk, &axes[place], &held)
            rank += 1
    walk.rank = 0
    for d in range(rank):
        place = walk.rank - 1
        merges = walk.rank > 0 and axes[place].summed == axes[d].summed
        for i in range(walk.operands):
            merges = merges and axes[place].stride[i] == axes[d].stride[i] * axes[d].extent
        if merges:
            axes[d].extent *= axes[place].extent
        else:
            walk.rank += 1
        if walk.rank - 1 != d:
            copy_axis(walk, &axes[walk.rank - 1], &axes[d])
    while walk.rank < 2:
        if walk.rank:
            copy_axis(walk, &axes[1], &axes[0])
        axes[0].extent, axes[0].summed = 1, True
        for i in range(walk.operands):
            axes[0].stride[i] = 0
        walk.rank += 1


cdef int longest_axis(const Walk* walk, int excluded) noexcept:
    cdef int d, found = excluded == 0
    for d in range(walk.rank):
        if d != excluded and walk.axes[d].extent >= walk.axes[found].extent:
            found = d
    return found


cdef bint choose_axes(Walk* walk, bint sums) noexcept:
    """Pick the rows and columns of tiles. Return whether an operand lies across them, and so has to be transposed."""
    cdef const Dimension* axes = walk.axes
    cdef int column = walk.rank - 1, row = column - 1, d, i
    cdef bint across = False
    if sums and axes[column].extent < SHORT_AXIS <= axes[longest_axis(walk, column)].extent:
        row, column = column, longest_axis(walk, column)  # gathering makes vectors where the memory has none
    elif axes[row].extent * axes[column].extent < SMALL_TILE:
        row = longest_axis(walk, column)
    else:
        for i in range(walk.operands):
            for d in range(column if labs(axes[column].stride[i]) > walk.itemsize[i] else 0):
                if labs(axes[d].stride[i]) == walk.itemsize[i] and axes[d].extent >= SHORT_AXIS:
                    row, across = d, True
    if sums and not axes[column].summed and not axes[row].summed:  # a tile's totals are one row or one column
        for d in range(walk.rank):
            row = d if axes[d].summed else row
    walk.row_axis, walk.column_axis = row, column
    return across


cdef void cut_into_tiles(Walk* walk, Py_ssize_t capacity) noexcept:
    """Choose tiles of at most this many elements."""
    cdef Dimension* axes = walk.axes
    cdef bint sums = False
    cdef int d
    if walk.flat:
        axes[0].block, axes[0].blocks, axes[1].block = 1, 1, max(1, min(walk.size, capacity))
        walk.tiles = axes[1].blocks = ceil_div(walk.size, axes[1].block)
        walk.row_axis, walk.column_axis, walk.summed_tiles = 0, 1, 1
        return
    for d in range(walk.rank):
        sums |= axes[d].summed and axes[d].extent > 1
        axes[d].block = 1
    cdef Py_ssize_t widest = capacity
    if choose_axes(walk, sums):
        widest = 64 if capacity >= 64 * 64 else 32  # about square, so that both directions use whole cache lines
        capacity = min(capacity, widest * widest)
    cdef Dimension* rows = &axes[walk.row_axis]
    cdef Dimension* columns = &axes[walk.column_axis]
    if sums and not columns.summed:
        widest = min(widest, MOST_TOTALS, capacity // 4)  # leaving some rows to add up before a total is touched
    elif sums and rows.extent < SHORT_AXIS and columns.stride[0] != walk.itemsize[0]:
        widest = quotient(widest, rows.extent)
    columns.block = max(1, min(columns.extent, widest))
    rows.block = max(1, min(rows.extent, quotient(capacity, columns.block)))
    if sums and not rows.summed:
        rows.block = min(rows.block, MOST_TOTALS)
    walk.tiles = walk.summed_tiles = 1
    for d in range(walk.rank):
        axes[d].blocks = ceil_div(axes[d].extent, axes[d].block)
        walk.tiles *= axes[d].blocks
        walk.summed_tiles *= axes[d].blocks if axes[d].summed else 1


cdef inline bint lies_as_needed(
    Py_ssize_t pitch, Py_ssize_t step, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t size, Need need
) noexcept nogil:
    if step != size and (step != 0 or need == DENSE):
        return False
    return need == ROWS or rows == 1 or pitch == columns * step


cdef bint is_direct(const Walk* walk, int operand, const TileKernels* kernels, Need need) noexcept nogil:
    """Whether an arranged operand can do without a buffer, however it is cut into tiles."""
    cdef const Dimension* columns = &walk.axes[walk.rank - 1]
    return walk.storage[operand] == kernels.storage and (need == ROWS or columns.extent == walk.size) and (
        walk.size == 1 or lies_as_needed(0, columns.stride[operand], 1, 1, kernels.itemsize, need)
    )


cdef bint overlaps_itself(const Walk* walk, int operand) noexcept nogil:
    """Whether the operand that led the arranging may have several elements in one place."""
    cdef Py_ssize_t reach = walk.itemsize[operand], stride
    cdef int d
    for d in range(walk.rank - 1 if walk.size else -1, -1, -1):
        stride = labs(walk.axes[d].stride[operand])
        if walk.axes[d].extent > 1 and stride < reach:
            return True
        reach += stride * (walk.axes[d].extent - 1)
    return False


cdef (size_t, size_t) span_of(const Walk* walk, int operand) noexcept nogil:
    """The address of an operand's lowest byte, and the one past its highest."""
    cdef size_t low = <size_t>walk.data[operand], high = low + walk.itemsize[operand]
    cdef Py_ssize_t reach
    cdef int d
    for d in range(walk.rank):
        reach = walk.axes[d].stride[operand] * (walk.axes[d].extent - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return (low, high) if walk.size else (low, low)


cdef void locate_tile(const Walk* walk, Py_ssize_t number, WalkTile* tile) noexcept nogil:
    """Tiles are numbered in the order of memory, except that the summed axes change fastest."""
    cdef const Dimension* rows = &walk.axes[walk.row_axis]
    cdef const Dimension* columns = &walk.axes[walk.column_axis]
    cdef const Dimension* axis
    cdef Py_ssize_t start, rest, step
    cdef int summed, d, i
    if walk.flat and columns.extent > 1:
        tile.rows, tile.columns = 1, min(columns.block, columns.extent - number * columns.block)
        for i in range(walk.operands):
            tile.planes[i] = Plane(walk.data[i] + number * columns.block * columns.stride[i], 0, columns.stride[i])
        return
    tile.rows, tile.columns = rows.block, columns.block
    for i in range(walk.operands):  # any step serves for a single column
        step = columns.stride[i] if columns.extent > 1 else walk.itemsize[i]
        tile.planes[i] = Plane(walk.data[i], rows.stride[i], step)
    for summed in range(1 if number else -1, -1, -1):
        for d in range(walk.rank - 1, -1, -1):
            axis = &walk.axes[d]
            if number == 0 or axis.summed != summed or axis.blocks == 1:
                continue
            rest = quotient(number, axis.blocks)
            start, number = (number - rest * axis.blocks) * axis.block, rest
            for i in range(walk.operands):
                tile.planes[i].data += start * axis.stride[i]
            if axis == rows:
                tile.rows = min(axis.block, axis.extent - start)
            elif axis == columns:
                tile.columns = min(axis.block, axis.extent - start)


cdef void move_plane(Plane to, Plane source, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t size) noexcept nogil:
    cdef const TileKernels* kernels = tile_kernels_for(FLOAT64 if size == 8 else FLOAT32)
    if to.pitch == size and (to.step != size or columns == 1):
        kernels.move(turned(to), turned(source), columns, rows, size)
    else:
        kernels.move(to, source, rows, columns, size)


cdef void convert_rows(
    Converter convert, int storage, Plane to, Plane source, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    cdef Py_ssize_t i
    if to.pitch == columns * to.step and source.pitch == columns * source.step:
        rows, columns = 1, rows * columns
    for i in range(rows):
        convert(to.data + i * to.pitch, source.data + i * source.pitch, columns, storage)


cdef inline bint has_runs(Plane plane, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t size) noexcept nogil:
    """Whether there are enough adjacent elements to convert them where they lie."""
    return plane.step == size and (rows == 1 or columns >= 2 * SHORT_AXIS or plane.pitch == columns * size)


cdef Plane load_plane(
    Plane source, Py_ssize_t rows, Py_ssize_t columns, Conversion conversion, char* buffer, char* staging
) noexcept nogil:
    """Gather a plane into a buffer, in the working type. `staging` has room for it at 8 bytes an element."""
    cdef Py_ssize_t size = conversion.itemsize, wide = conversion.working_size
    cdef Plane result = Plane(buffer, columns * wide, wide)
    if conversion.storage == conversion.working:
        move_plane(result, source, rows, columns, size)
        return result
    cdef Converter widen = widen_integers if conversion.working == INT64 else tile_kernels_for(conversion.working).widen
    if has_runs(source, rows, columns, size):
        convert_rows(widen, conversion.storage, result, source, rows, columns)
    elif has_runs(turned(source), columns, rows, size):  # only the working type is transposed in registers
        convert_rows(widen, conversion.storage, Plane(staging, rows * wide, wide), turned(source), columns, rows)
        move_plane(result, Plane(staging, wide, rows * wide), rows, columns, wide)
    else:
        move_plane(Plane(staging, columns * size, size), source, rows, columns, size)
        widen(buffer, staging, rows * columns, conversion.storage)
    return result


cdef void store_plane(
    Plane to, Py_ssize_t rows, Py_ssize_t columns, Conversion conversion, char* buffer, char* staging
) noexcept nogil:
    """The reverse of `load_plane`."""
    cdef Py_ssize_t size = conversion.itemsize, wide = conversion.working_size
    cdef Plane values = Plane(buffer, columns * wide, wide)
    if conversion.storage == conversion.working:
        move_plane(to, values, rows, columns, size)
        return
    cdef Converter narrow = (
        narrow_integers if conversion.working == INT64 else tile_kernels_for(conversion.working).narrow
    )
    if has_runs(to, rows, columns, size):
        convert_rows(narrow, conversion.storage, to, values, rows, columns)
    elif has_runs(turned(to), columns, rows, size):
        move_plane(Plane(staging, wide, rows * wide), values, rows, columns, wide)
        convert_rows(narrow, conversion.storage, turned(to), Plane(staging, rows * wide, wide), columns, rows)
    else:
        narrow(staging, buffer, rows * columns, conversion.storage)
        move_plane(to, Plane(staging, columns * size, size), rows, columns, size)


cdef Plane fetch(
    const Walk* walk, const WalkTile* tile, int operand, const TileKernels* kernels, Need need, char* buffer,
    char* spare
) noexcept nogil:
    """An operand's tile in the kernels' type: where it lies, or else in `buffer`. `spare` has twice that room."""
    cdef Plane source = tile.planes[operand]
    cdef Py_ssize_t rows = tile.rows, columns = tile.columns, size = walk.itemsize[operand]
    cdef int storage = walk.storage[operand]
    if storage == kernels.storage and lies_as_needed(source.pitch, source.step, rows, columns, size, need):
        return source
    cdef Plane result = Plane(buffer, columns * kernels.itemsize, kernels.itemsize)
    if need == ROWS or (need == FLAT and source.step == 0 == source.pitch):  # what repeats is fetched once
        if source.step == 0:
            columns, result.pitch, result.step = 1, kernels.itemsize, 0
        if source.pitch == 0:
            rows, result.pitch = 1, 0
    load_plane(source, rows, columns, Conversion(storage, kernels.storage, size, kernels.itemsize), buffer, spare)
    return result


cdef void deliver(
    const Walk* walk, const WalkTile* tile, int operand, const TileKernels* kernels, char* values, char* spare
) noexcept nogil:
    """Store adjacent values of the kernels' type in an operand's tile, which holds floats or booleans."""
    cdef Conversion conversion = Conversion(
        walk.storage[operand], kernels.storage, walk.itemsize[operand], kernels.itemsize
    )
    store_plane(tile.planes[operand], tile.rows, tile.columns, conversion, values, spare)
