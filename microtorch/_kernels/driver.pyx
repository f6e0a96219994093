"""The blocked driver that every dense product runs through.

A task owns a block of C. For each block of K it packs its columns of B into panels that stay in the level 2
cache, then sweeps rows of A across them, a register tile at a time. A is read where it lies unless its layout
would thrash the cache. Tasks share nothing and never wait for each other.

The order of every sum follows from shapes and strides alone. The thread count only decides which task owns
an element, so results are the same bit for bit.
"""

from libc.stdlib cimport labs

from microtorch._kernels.arrays cimport (
    OPERANDS, Axes, add_axis, ceil_div, clear_axes, inner_extent, inner_stride, list_offsets, locate, quotient,
    round_up,
)
from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.micro cimport NATIVE, TILE_ROWS, GemmKernels, Staged, Tile
from microtorch._kernels.runtime cimport cache_bytes, run_tasks, threads_for

cdef enum:
    MOST_DEPTH = 512  # of a block of K
    DOT_DEPTH = 8192
    STREAM_DEPTH = 16  # rows of B in flight when B is read once, straight from memory
    MOST_COLUMNS = 1024  # of a block of N
    BAND_ROWS = 48  # rows of A addressed or packed at once: a multiple of TILE_ROWS and of every vector length
    STAGED_ROWS = 10 * BAND_ROWS
    TALL_ENOUGH = 512  # rows of a block at which packing its columns costs about one part in a hundred
    LEVEL1_BYTES = 32 * 1024
    FAR_APART = 2048  # bytes between steps, from which processors no longer foresee the next
    SHALLOW = 128  # a depth at which a whole panel of B stays in the level 1 cache
    NARROW = 64  # columns of a block whose rows of A are in cache already
    BRIEF = 200  # cycles: too few to be worth looking for a better plan
    MOST_SLICES = 16
    WORTH_A_SINK = 2048  # elements

cdef struct Plan:
    const Product* product
    const Axes* rows  # m and n, or n and m where the transposed product is the cheaper one
    const Axes* columns
    int left, right  # A and B, swapped with them
    bint dots  # few columns, with k adjacent: vectorise along k
    bint staged  # sums gather in scratch space, because C is narrower than they are or its columns lie apart
    bint packs_left
    bint packs_right
    bint sweeps  # the kernels can run down many rows in one call
    bint left_adjacent  # the tiles find A's steps an element apart
    Py_ssize_t width  # columns in a panel
    Py_ssize_t depth, row_block, column_block, batch_block  # the extents of a block
    Py_ssize_t row_blocks, column_blocks, batch_blocks
    Py_ssize_t slices, slice_depth  # K is sliced among tasks where C is too small to share out
    Py_ssize_t pitch  # bytes in a row of staged sums
    char* partial_sums  # [slice][batch][row], where there are several slices
    char* scratch  # for each worker: panels of B, a band of A, staged sums
    Py_ssize_t scratch_bytes, band_at, sums_at

cdef struct Block:  # a task's share of C, and the offset tables that address it
    Py_ssize_t item, row, rows, column, columns
    Py_ssize_t band, step  # where the tables of rows and of steps start, or -1
    char* data[OPERANDS]
    char* sums
    char* scratch
    Py_ssize_t left_rows[BAND_ROWS]
    Py_ssize_t c_rows[BAND_ROWS]
    Py_ssize_t addend_rows[BAND_ROWS]
    Py_ssize_t band_rows[BAND_ROWS]
    Py_ssize_t left_steps[MOST_DEPTH]
    Py_ssize_t right_steps[MOST_DEPTH]
    Py_ssize_t band_steps[MOST_DEPTH]
    Py_ssize_t right_columns[MOST_COLUMNS]


cdef void clear_product(Product* p, const GemmKernels* kernels) noexcept nogil:
    """No axes, no operands, and nothing custom. The caller sets the three scalars."""
    clear_axes(&p.batch)
    clear_axes(&p.m)
    clear_axes(&p.n)
    clear_axes(&p.k)
    p.data[<int>A] = p.data[<int>B] = p.data[<int>C] = p.data[<int>ADDEND] = NULL
    p.kernels, p.storage, p.sources[0], p.sources[1], p.sink = kernels, NATIVE, NULL, NULL, NULL
    p.context, p.step_size, p.sum_size = NULL, 1, 1


cdef inline bint has_source(const Product* p) noexcept nogil:
    return p.sources[0] != NULL or p.sources[1] != NULL


cdef inline bint is_custom(const Product* p) noexcept nogil:
    return has_source(p) or p.sink != NULL


cdef inline bint sink_stores(const Product* p) noexcept nogil:
    return p.sink != NULL and p.data[<int>C] == NULL


cdef inline bint adjacent(const Plan* plan, const Axes* axes, int operand) noexcept nogil:
    """Whether the tiles can read or write the innermost of these axes as vectors."""
    return plan.product.storage == NATIVE and (
        axes.rank == 0 or inner_stride(axes, operand) == plan.product.kernels.itemsize
    )


cdef Py_ssize_t find_row(const Axes* columns, int* first) noexcept nogil:
    """Find the last column axes that are one axis to C and the addend, whatever B does. Return their size."""
    cdef Py_ssize_t size = inner_extent(columns)
    first[0] = max(columns.rank - 1, 0)
    while (
        first[0] and columns.axis[first[0] - 1].stride[<int>C] == size * inner_stride(columns, C)
        and columns.axis[first[0] - 1].stride[<int>ADDEND] == size * inner_stride(columns, ADDEND)
    ):
        first[0] -= 1
        size *= columns.axis[first[0]].extent
    return size


cdef double orient(Plan* plan, const Product* p, bint transposed) noexcept nogil:
    """Choose which operand gives the tiles their columns, and return a rough cost in cycles for one batch item."""
    plan.product = p
    plan.rows, plan.columns = (&p.n, &p.m) if transposed else (&p.m, &p.n)
    plan.left, plan.right = (<int>B, <int>A) if transposed else (<int>A, <int>B)
    cdef double m = plan.rows.size, n = plan.columns.size, k = p.k.size, lanes = p.kernels.lanes
    plan.dots = (
        n <= 4 and k >= 4 * lanes and p.k.rank == 1 and adjacent(plan, &p.k, A) and adjacent(plan, &p.k, B)
        and p.kernels.dots[0] != NULL and not has_source(p)
    )
    cdef int first
    cdef Py_ssize_t row = find_row(plan.columns, &first)
    plan.staged = (
        plan.dots
        or p.sum_size > 1
        or sink_stores(p)
        or not adjacent(plan, plan.columns, C)
        or not (adjacent(plan, plan.columns, ADDEND) or inner_stride(plan.columns, ADDEND) == 0)
        or (plan.columns.rank > 1 and is_custom(p))
        or (first and row < 2 * lanes)
    )
    if plan.dots:
        return m * n * (k / lanes + 8)
    if plan.staged:
        row = plan.columns.size
    cdef double vectors = n / row * ceil_div(row, p.kernels.lanes)
    cdef double packing = lanes / 2 if adjacent(plan, &p.k, plan.right) else 2 * lanes
    if adjacent(plan, plan.columns, plan.right):
        packing = 2 * max(1, min(n, lanes) / inner_extent(plan.columns))
    cdef double finishing = 0.5 if adjacent(plan, plan.rows, C) else 2
    return vectors * k * (m + packing) + (finishing * m * n if plan.staged else 0)


cdef void peel_columns(Product* p, Axes* columns) noexcept nogil:
    """Leave the column axes along which a row of a tile is adjacent in C. The others become batch axes."""
    cdef int d, first
    columns.size = find_row(columns, &first)
    for d in range(first):
        add_axis(&p.batch, &columns.axis[d])
    columns.rank -= first
    for d in range(columns.rank):
        columns.axis[d] = columns.axis[first + d]


cdef void choose_blocks(Plan* plan) noexcept nogil:
    """Decide all that bears on the order of the sums: nothing here may depend on the thread count."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t m = plan.rows.size, n = plan.columns.size, k = p.k.size, itemsize = p.kernels.itemsize
    cdef Py_ssize_t results = p.batch.size * m * round_up(n, p.kernels.lanes)
    plan.width = 1 if plan.dots else min(p.kernels.lanes * p.kernels.vectors, round_up(n, p.kernels.lanes))

    plan.slices = 1
    if k >= 1024 and results <= 32768 and p.kernels.accumulate != NULL:
        while plan.slices < MOST_SLICES and plan.slices * max(512, 4 * max(m, n)) <= k:
            plan.slices *= 2
    plan.slice_depth = round_up(ceil_div(k, plan.slices), 16)
    plan.staged = plan.staged or plan.slices > 1

    cdef Py_ssize_t right_step = labs(inner_stride(&p.k, plan.right)), most = MOST_DEPTH
    plan.packs_right = p.sources[plan.right] != NULL or not (plan.dots or (
        p.k.rank <= 1 and plan.columns.rank == 1 and adjacent(plan, plan.columns, plan.right)
        and (m <= TILE_ROWS or right_step * min(k, most) <= LEVEL1_BYTES or right_step <= plan.width * itemsize)
    ))
    if plan.dots:
        most = DOT_DEPTH
    elif not plan.packs_right and m <= TILE_ROWS and right_step >= 1024:
        most = STREAM_DEPTH
    plan.depth = max(1, min(k, round_up(ceil_div(plan.slice_depth, max(1, ceil_div(plan.slice_depth, most))), 16)))
    # Steps far apart use a cache line each, and at a power of two they all compete for a few sets.
    cdef Py_ssize_t left_step = labs(inner_stride(&p.k, plan.left))
    plan.packs_left = p.sources[plan.left] != NULL or p.storage != NATIVE or (
        left_step >= FAR_APART and left_step * plan.depth > LEVEL1_BYTES
        and inner_stride(plan.rows, plan.left) == itemsize
    )
    plan.sweeps = p.kernels.sweep[0] != NULL and not plan.dots
    plan.left_adjacent = not plan.packs_left and p.k.rank == 1 and inner_stride(&p.k, plan.left) == itemsize


cdef void share_out(Plan* plan, int threads) noexcept nogil:
    """Cut C into blocks that fit the cache and load the threads evenly."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t m = plan.rows.size, n = plan.columns.size, itemsize = p.kernels.itemsize
    cdef Py_ssize_t panels = ceil_div(n, plan.width), items = p.batch.size * plan.slices
    cdef Py_ssize_t room = cache_bytes() // 2
    cdef Py_ssize_t fitting = min(<Py_ssize_t>MOST_COLUMNS, quotient(room, plan.depth * p.step_size * itemsize))
    if p.step_size > 1:  # low-bit weights come packed, so narrow blocks are free, and even out the threads
        fitting = min(fitting, 4 * plan.width)
    cdef Py_ssize_t fewest_across = ceil_div(panels, max(1, quotient(fitting, plan.width)))
    cdef Py_ssize_t fewest_down = ceil_div(m, STAGED_ROWS) if plan.staged else 1
    cdef Py_ssize_t down, across, rows, columns
    cdef double cost, best = -1
    # Each block packs its own columns and reads its own rows, so more blocks cost more in all.
    for down in range(fewest_down, fewest_down + threads):
        rows = round_up(ceil_div(m, down), TILE_ROWS)
        for across in range(fewest_across, min(panels, fewest_across + threads - 1) + 1):
            columns = min(n, ceil_div(panels, across) * plan.width)
            cost = ceil_div(items * ceil_div(m, rows) * ceil_div(n, columns), threads)
            cost *= (rows + (8.0 if plan.packs_right else 1.0)) * (columns + (24.0 if plan.packs_left else 12.0))
            if best < 0 or cost < best:
                best, plan.row_block, plan.column_block = cost, rows, columns
    # More blocks let a quick thread relieve a slow one.
    if threads > 1 and plan.row_block >= 2 * TALL_ENOUGH and items * ceil_div(n, plan.column_block) < 4 * threads:
        plan.row_block = round_up(ceil_div(plan.row_block, plan.row_block // TALL_ENOUGH), BAND_ROWS)
    # Rows of A that stay in cache cost little to read again, so narrow blocks are free, and keep the packed B small.
    if plan.packs_right and not plan.packs_left and not has_source(p) and (
        plan.row_block * plan.slice_depth * itemsize <= room
    ):
        plan.column_block = min(plan.column_block, round_up(NARROW, plan.width))
    plan.row_blocks = ceil_div(m, plan.row_block)
    plan.column_blocks = ceil_div(n, plan.column_block)
    # A task takes a run of batch items, so that small matrices share one set of offset tables.
    plan.batch_blocks = p.batch.size if p.batch.size < 16 * threads else 4 * threads
    plan.batch_block = ceil_div(p.batch.size, plan.batch_blocks)

    plan.pitch = round_up(n if plan.slices > 1 else plan.column_block, p.kernels.lanes) * itemsize * p.sum_size
    plan.band_at = round_up(plan.column_block, plan.width) * plan.depth * itemsize if not plan.dots else 0
    plan.sums_at = plan.band_at + (BAND_ROWS * plan.depth * itemsize if plan.packs_left else 0)
    plan.scratch_bytes = round_up(plan.sums_at + (plan.row_block * plan.pitch if plan.staged else 0), 64)


cdef void address_steps(const Plan* plan, Block* block, Py_ssize_t step, Py_ssize_t depth) noexcept nogil:
    if block.step != step and not plan.dots:
        block.step = step
        list_offsets(&plan.product.k, plan.left, step, depth, block.left_steps)
        list_offsets(&plan.product.k, plan.right, step, depth, block.right_steps)


cdef void address_band(const Plan* plan, Block* block, Py_ssize_t band, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t i
    if block.band == band:
        return
    block.band = band
    list_offsets(plan.rows, plan.left, block.row + band, rows, block.left_rows)
    if plan.staged:
        for i in range(rows):
            block.c_rows[i] = (band + i) * plan.pitch
        return
    list_offsets(plan.rows, C, block.row + band, rows, block.c_rows)
    if plan.product.data[<int>ADDEND] != NULL:
        list_offsets(plan.rows, ADDEND, block.row + band, rows, block.addend_rows)


cdef const char* pack_band(
    const Plan* plan, Block* block, Py_ssize_t rows, Py_ssize_t step, Py_ssize_t depth
) noexcept nogil:
    cdef const GemmKernels* kernels = plan.product.kernels
    cdef const Source* source = plan.product.sources[plan.left]
    cdef Py_ssize_t i, lanes = kernels.lanes
    cdef char* scratch = block.scratch + plan.band_at
    cdef Panels band = Panels(scratch, lanes * depth * kernels.itemsize)
    if source != NULL:
        band = source.read(source.context, scratch, block.item, block.row + block.band, rows, step, depth, lanes)
    else:
        kernels.pack[plan.product.storage](
            scratch, block.data[plan.left], block.left_rows, rows, block.left_steps, depth, lanes
        )
    for i in range(rows):
        block.band_rows[i] = quotient(i, lanes) * band.pitch + (i & (lanes - 1)) * kernels.itemsize
    for i in range(depth):
        block.band_steps[i] = i * lanes * kernels.itemsize
    return band.data


cdef Panels pack_panels(
    const Plan* plan, Block* block, Py_ssize_t first, Py_ssize_t step, Py_ssize_t depth
) noexcept nogil:
    """Pack the block's columns of B, from its column `first` on."""
    cdef const Product* p = plan.product
    cdef const Source* source = p.sources[plan.right]
    if source != NULL:
        return source.read(
            source.context, block.scratch, block.item, block.column, block.columns, step, depth, plan.width
        )
    if first < block.columns:
        p.kernels.pack[p.storage](
            block.scratch, block.data[plan.right], block.right_columns + first, block.columns - first,
            block.right_steps, depth, plan.width,
        )
    return Panels(block.scratch, plan.width * depth * p.kernels.itemsize)


cdef void hand_over(const Plan* plan, const Block* block, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Give the sink these finished rows of the block, where they lie in C."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t row = block.row + start, rows = stop - start, column = block.column, columns = block.columns
    if plan.left != A:
        row, rows, column, columns = column, columns, row, rows
    cdef Py_ssize_t pitch = p.n.size * p.kernels.itemsize
    cdef char* sums = p.data[<int>C] + (block.item * p.m.size + row) * pitch + column * p.kernels.itemsize
    p.sink.write(p.sink.context, sums, pitch, block.item, row, rows, column, columns)


cdef void multiply_block(
    const Plan* plan, Block* block, Py_ssize_t step, Py_ssize_t depth, bint first, bint last
) noexcept nogil:
    """Add one block of K to the block's sums."""
    cdef const Product* p = plan.product
    cdef const GemmKernels* kernels = p.kernels
    cdef Py_ssize_t itemsize = kernels.itemsize, width = plan.width, band = 0, handed = 0, rows, i, j, tall, vectors
    cdef const Py_ssize_t* left_rows = &block.band_rows[0] if plan.packs_left else &block.left_rows[0]
    cdef const Py_ssize_t* addend_rows = &block.addend_rows[0] if first else &block.c_rows[0]
    cdef char* c = block.sums if plan.staged else block.data[<int>C]
    cdef const char* addend = c if not first else NULL if plan.staged else block.data[<int>ADDEND]
    cdef Tile tile
    tile.depth, tile.context = depth, p.context
    tile.alpha = &p.one if plan.staged else &p.alpha
    tile.beta = &p.beta if first else &p.one
    tile.addend_repeats = first and inner_stride(plan.columns, ADDEND) == 0
    tile.a_steps = &block.band_steps[0] if plan.packs_left else &block.left_steps[0]

    # Tiles read whole vectors, so a last panel with a ragged end is packed even where the rest are not.
    address_steps(plan, block, step, depth)
    cdef Py_ssize_t packed_from = 0 if plan.packs_right else block.columns
    if not plan.packs_right and not plan.dots and block.columns & (kernels.lanes - 1):
        packed_from = quotient(block.columns, width) * width
    cdef Panels panels = pack_panels(plan, block, packed_from, step, depth)
    cdef const char* panel
    cdef Py_ssize_t right_step = inner_stride(&p.k, plan.right), last_vectors = 0
    if not plan.dots:
        last_vectors = quotient(block.columns - 1 - quotient(block.columns - 1, width) * width, kernels.lanes)

    while band < block.rows:
        rows = min(<Py_ssize_t>BAND_ROWS, block.rows - band)
        address_band(plan, block, band, rows)
        tile.a = pack_band(plan, block, rows, step, depth) if plan.packs_left else block.data[plan.left]
        if plan.dots:
            tile.a += step * itemsize
        i = 0
        while i < rows:
            # Seven or eight rows make two middling tiles: one of a row or two would wait on its own sums.
            tall = rows - i if rows - i <= TILE_ROWS else 4 if rows - i <= 8 else TILE_ROWS
            if plan.sweeps and (block.columns <= width or depth <= SHALLOW):  # else a tile's rows of A stay in cache
                tall = rows
            tile.a_rows, tile.c_rows, tile.addend_rows = left_rows + i, block.c_rows + i, addend_rows + i
            j, panel = 0, panels.data
            while j < block.columns:
                tile.columns = min(width, block.columns - j)
                tile.c = c + j * itemsize * p.sum_size
                tile.addend = addend if addend == NULL or tile.addend_repeats else addend + j * itemsize * p.sum_size
                if j < packed_from:
                    tile.b = block.data[plan.right] + block.right_columns[j] + step * right_step
                    tile.b_step = right_step
                else:
                    tile.b, tile.b_step = panel, width * itemsize
                    panel += panels.pitch
                j += width
                vectors = kernels.vectors - 1 if j < block.columns else last_vectors
                if plan.sweeps:
                    kernels.sweep[vectors](&tile, tall, plan.left_adjacent)
                elif plan.dots:
                    kernels.dots[tall - 1](&tile)
                else:
                    kernels.tile[tall - 1][vectors](&tile)
            i += tall
            if last and p.sink != NULL and not plan.staged:
                if (band + i - handed) * block.columns >= WORTH_A_SINK or band + i == block.rows:
                    hand_over(plan, block, handed, band + i)
                    handed = band + i
        band += rows


cdef void finish_block(const Plan* plan, const Block* block) noexcept nogil:
    """Move staged sums to C."""
    cdef Py_ssize_t rows[2][STAGED_ROWS]
    cdef Py_ssize_t columns[2][MOST_COLUMNS]
    cdef const Product* p = plan.product
    if sink_stores(p):
        p.sink.write(
            p.sink.context, block.sums, plan.pitch, block.item, block.row, block.rows, block.column, block.columns
        )
        return
    cdef Staged staged = Staged(
        rows=block.rows, columns=block.columns, pitch=plan.pitch, sums=block.sums, storage=p.storage,
        c=block.data[<int>C], c_rows=&rows[0][0], c_columns=&columns[0][0],
        addend=block.data[<int>ADDEND], addend_rows=&rows[1][0], addend_columns=&columns[1][0],
        alpha=&p.alpha, beta=&p.beta, context=p.context,
    )
    cdef int i
    for i in range(1 if staged.addend == NULL else 2):
        list_offsets(plan.rows, C + i, block.row, block.rows, rows[i])
        list_offsets(plan.columns, C + i, block.column, block.columns, columns[i])
    p.kernels.finish(&staged)
    if p.sink != NULL:
        hand_over(plan, block, 0, block.rows)


cdef Py_ssize_t open_block(const Plan* plan, Block* block, Py_ssize_t task) noexcept nogil:
    """Give the block its rows and columns. Return the rest of the task's number: slice and run of batch items."""
    block.row = block.column = 0
    if plan.row_blocks * plan.column_blocks > 1:
        block.column = task % plan.column_blocks * plan.column_block
        task //= plan.column_blocks
        block.row = task % plan.row_blocks * plan.row_block
        task //= plan.row_blocks
    block.rows = min(plan.row_block, plan.rows.size - block.row)
    block.columns = min(plan.column_block, plan.columns.size - block.column)
    block.band = block.step = -1
    return task


cdef void open_item(const Plan* plan, Block* block, Py_ssize_t item, Py_ssize_t part) noexcept nogil:
    """Point the block at one batch item, and at the sums of one slice of K."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t offsets[OPERANDS]
    cdef int i
    block.item = item
    locate(&p.batch, item, offsets)
    if not plan.staged:
        offsets[<int>C] += block.column * inner_stride(plan.columns, C)
        offsets[<int>ADDEND] += block.column * inner_stride(plan.columns, ADDEND)
    for i in range(OPERANDS):
        block.data[i] = p.data[i] + offsets[i] if p.data[i] != NULL else NULL
    if plan.slices > 1:
        block.sums = plan.partial_sums + ((part * p.batch.size + item) * plan.rows.size + block.row) * plan.pitch
        block.sums += block.column * p.kernels.itemsize


cdef inline bint is_one_sweep(const Plan* plan, const Block* block) noexcept nogil:
    """Whether an item is so small and so plain that one call of a kernel does all of it."""
    return (
        plan.sweeps and not (plan.packs_left or plan.packs_right or plan.staged) and plan.product.sink == NULL
        and plan.product.k.size == plan.depth and block.rows <= BAND_ROWS and block.columns <= plan.width
        and not block.columns & (plan.product.kernels.lanes - 1)
    )


cdef void sweep_items(const Plan* plan, Block* block, Py_ssize_t item, Py_ssize_t stop) noexcept nogil:
    """Multiply a run of such items, between which only four pointers change."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t vectors = quotient(block.columns - 1, p.kernels.lanes)
    cdef Py_ssize_t extent = inner_extent(&p.batch), left_step = inner_stride(&p.batch, plan.left), count
    cdef Py_ssize_t right_step = inner_stride(&p.batch, plan.right), c_step = inner_stride(&p.batch, C)
    address_band(plan, block, 0, block.rows)
    list_offsets(&p.k, plan.left, 0, plan.depth, block.left_steps)
    cdef Tile tile
    tile.depth, tile.columns, tile.b_step = plan.depth, block.columns, inner_stride(&p.k, plan.right)
    tile.a_rows, tile.a_steps = block.left_rows, block.left_steps
    tile.c_rows, tile.addend_rows = block.c_rows, block.addend_rows
    tile.alpha, tile.beta, tile.addend_repeats = &p.alpha, &p.beta, inner_stride(plan.columns, ADDEND) == 0
    while item < stop:
        open_item(plan, block, item, 0)
        tile.a, tile.b = block.data[plan.left], block.data[plan.right] + block.column * p.kernels.itemsize
        tile.c, tile.addend = block.data[<int>C], block.data[<int>ADDEND]
        count = min(stop - item, (quotient(item, extent) + 1) * extent - item)
        item += count
        for _ in range(count):
            p.kernels.sweep[vectors](&tile, block.rows, plan.left_adjacent)
            tile.a, tile.b, tile.c = tile.a + left_step, tile.b + right_step, tile.c + c_step
            if tile.addend != NULL:
                tile.addend += inner_stride(&p.batch, ADDEND)


cdef void multiply_task(void* job, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Plan* plan = <Plan*>job
    cdef Block block
    task = open_block(plan, &block, task)
    block.scratch = plan.scratch + worker * plan.scratch_bytes
    block.sums = block.scratch + plan.sums_at
    cdef Py_ssize_t part = quotient(task, plan.batch_blocks), item, step
    cdef Py_ssize_t first = (task - part * plan.batch_blocks) * plan.batch_block
    if is_one_sweep(plan, &block):
        sweep_items(plan, &block, first, min(first + plan.batch_block, plan.product.batch.size))
        return
    list_offsets(plan.columns, plan.right, block.column, block.columns, block.right_columns)
    cdef Py_ssize_t start = part * plan.slice_depth, stop = min(start + plan.slice_depth, plan.product.k.size)
    for item in range(first, min(first + plan.batch_block, plan.product.batch.size)):
        open_item(plan, &block, item, part)
        step = start
        while step == start or step < stop:  # once even for an empty sum, which still has its epilogue
            multiply_block(plan, &block, step, min(plan.depth, stop - step), step == start, step + plan.depth >= stop)
            step += plan.depth
        if plan.staged and plan.slices == 1:
            finish_block(plan, &block)


cdef void merge_task(void* job, Py_ssize_t task, int _worker) noexcept nogil:
    """Add up the slices of K, in order, and finish them."""
    cdef const Plan* plan = <Plan*>job
    cdef const Product* p = plan.product
    cdef Block block
    cdef Py_ssize_t item = open_block(plan, &block, task), part, i
    cdef Py_ssize_t slice_bytes = p.batch.size * plan.rows.size * plan.pitch
    cdef char* row
    open_item(plan, &block, item, 0)
    for part in range(1, plan.slices):
        for i in range(block.rows):
            row = block.sums + i * plan.pitch
            p.kernels.accumulate(row, row + part * slice_bytes, block.columns)
    finish_block(plan, &block)


cdef int multiply(Product* p) except -1:
    """Compute the product. C must not overlap the other operands. The axes may be regrouped."""
    if p.batch.size == 0 or p.m.size == 0 or p.n.size == 0:
        return 0
    if p.k.size == 0:
        p.k.rank = 0
    cdef Plan plan, transposed
    cdef double cost = orient(&plan, p, False)
    if cost * p.batch.size > BRIEF and not (has_source(p) or sink_stores(p)) and 0.9 * cost > orient(&transposed, p, True):
        plan = transposed
    if not plan.staged and plan.columns.rank > 1:
        peel_columns(p, <Axes*>plan.columns)
    choose_blocks(&plan)
    cdef double steps = <double>p.batch.size * (plan.rows.size + 4) * (p.k.size * p.step_size + 4)
    cdef int threads = threads_for(steps * ceil_div(plan.columns.size, p.kernels.lanes) / 3)
    share_out(&plan, threads)

    cdef Py_ssize_t blocks = plan.row_blocks * plan.column_blocks
    cdef Py_ssize_t partial_bytes = plan.slices * p.batch.size * plan.rows.size * plan.pitch if plan.slices > 1 else 0
    plan.scratch = allocate(threads * plan.scratch_bytes + partial_bytes)
    plan.partial_sums = plan.scratch + threads * plan.scratch_bytes
    run_tasks(multiply_task, &plan, blocks * plan.batch_blocks * plan.slices, threads)
    if plan.slices > 1:
        run_tasks(merge_task, &plan, blocks * p.batch.size, threads)
    release(plan.scratch)
    return 0
