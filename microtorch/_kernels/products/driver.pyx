"""The blocked driver that every dense product runs through, unless it is thin.pyx's.

A task owns a block of C. For each block of K it packs its columns of B into panels that stay in the level 2
cache, then sweeps rows of A across them, a register tile at a time. A is read where it lies unless its layout
would thrash the cache. Tasks share nothing and never wait for each other. plans.pxd makes those choices.

It may choose to compute the transposed product, so the code says "left" and "right" for the factors in the order in
which they are multiplied, and "rows" and "columns" for their axes. A "band" is the rows that are addressed at once.
"""

from microtorch._kernels.arrays cimport (
    F32, F64, I32, OPERANDS, Axes, clear_axes, inner_stride, list_offsets, locate, quotient, round_up,
)
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.products.blocks cimport count_in
from microtorch._kernels.products.micro cimport NATIVE, TILE_ROWS, GemmKernels, Staged, Tile
from microtorch._kernels.products.plans cimport (
    BAND_ROWS, MOST_COLUMNS, MOST_DEPTH, MOST_LANES, STAGED_ROWS, Blocking, band_pitch, make_plan, packed_depth,
    sink_stores,
)
from microtorch._kernels.runtime cimport run_tasks

cdef enum:
    SHALLOW = 128  # the depth at which the widest panel, of 256 bytes a step, just fits a level 1 cache of 32 KiB
    WORTH_A_SINK = 2048  # elements: enough to repay a call of the sink, and few enough to be in the level 1 cache still

cdef struct Multiplication:  # a job's state, which the caller's context follows
    Product product
    Blocking plan

cdef struct Listed:  # the indices whose offsets a table holds
    Py_ssize_t first, count

cdef enum:  # a block's tables
    LEFT_ROWS, C_ROWS, ADDEND_ROWS, LEFT_STEPS, RIGHT_STEPS, RIGHT_COLUMNS, TABLES

cdef struct Block:  # a task's share of C, and the offset tables that address it
    Py_ssize_t item, row, rows, column, columns
    char* data[OPERANDS]
    char* sums
    char* scratch
    Listed listed[TABLES]
    Py_ssize_t left_rows[BAND_ROWS]
    Py_ssize_t c_rows[BAND_ROWS]
    Py_ssize_t addend_rows[BAND_ROWS]
    Py_ssize_t band_rows[BAND_ROWS]
    Py_ssize_t left_steps[MOST_DEPTH]
    Py_ssize_t right_steps[MOST_DEPTH]
    Py_ssize_t band_steps[MOST_DEPTH]
    Py_ssize_t right_columns[MOST_COLUMNS]


cdef inline Py_ssize_t address(
    Listed* listed, Py_ssize_t* table, const Axes* axes, int operand, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """Make `table` hold the offsets of `count` indices from `first`, relative to the offset that is returned.

    Along a single axis the relative offsets are the same wherever they start, so the table is filled only once.
    """
    cdef Py_ssize_t start = first if axes.rank > 1 else 0
    if listed.count < count or listed.first != start:
        listed.first, listed.count = start, count
        list_offsets(axes, operand, start, count, table)
    return (first - start) * inner_stride(axes, operand)


cdef const char* pack_band(
    const Blocking* plan, Block* block, const char* left, Py_ssize_t row, Py_ssize_t rows, Py_ssize_t step,
    Py_ssize_t depth,
) noexcept nogil:
    """Pack a band of the left factor, point the block's band tables at its elements, and return where it is."""
    cdef const GemmKernels* kernels = plan.product.kernels
    cdef const PanelSource* source = &plan.product.sources[plan.left]
    cdef Py_ssize_t i, lanes = kernels.lanes
    cdef char* scratch = block.scratch + plan.band_at
    cdef Panels band = Panels(scratch, lanes * packed_depth(plan, depth) * kernels.itemsize)
    if plan.packs_rows:  # as one panel, whose lanes are the steps of K
        lanes = band_pitch(plan)
        kernels.pack[plan.product.storage](scratch, left, block.left_steps, depth, block.left_rows, rows, lanes)
        count_in(lanes * kernels.itemsize, rows, block.band_rows)
        count_in(kernels.itemsize, depth, block.band_steps)
        return scratch
    if source.read != NULL:
        band = source.read(source.context, scratch, block.item, row, rows, step, depth, lanes)
    else:
        kernels.pack[plan.product.storage](scratch, left, block.left_rows, rows, block.left_steps, depth, lanes)
    for i in range(rows):
        block.band_rows[i] = quotient(i, lanes) * band.pitch + (i & (lanes - 1)) * kernels.itemsize
    count_in(lanes * kernels.itemsize, depth, block.band_steps)
    return band.data


cdef Panels pack_panels(
    const Blocking* plan, Block* block, Py_ssize_t first, Py_ssize_t step, Py_ssize_t depth
) noexcept nogil:
    """Pack the block's columns of B, from its column `first` on. For dots, each column is a row of its panel."""
    cdef const Product* p = plan.product
    cdef const PanelSource* source = &p.sources[plan.right]
    if source.read != NULL:
        return source.read(
            source.context, block.scratch, block.item, block.column, block.columns, step, depth, plan.width
        )
    cdef Py_ssize_t count = block.columns - first, length = round_up(depth, MOST_LANES) if plan.dots else depth
    cdef const char* right = block.data[plan.right] + address(
        &block.listed[<int>RIGHT_COLUMNS], block.right_columns, plan.columns, plan.right, block.column + first, count
    )
    right += address(&block.listed[<int>RIGHT_STEPS], block.right_steps, &p.k, plan.right, step, depth)
    if plan.dots:
        p.kernels.pack[p.storage](block.scratch, right, block.right_steps, depth, block.right_columns, count, length)
    else:
        p.kernels.pack[p.storage](
            block.scratch, right, block.right_columns, count, block.right_steps, depth, plan.width
        )
    return Panels(block.scratch, plan.width * packed_depth(plan, length) * p.kernels.itemsize)


cdef inline bint reads_too_far(
    const Blocking* plan, const Block* block, const char* right, Py_ssize_t depth
) noexcept nogil:
    """Whether the last panel must be packed, because reading it in place would run past the right factor's memory.

    Tiles read whole vectors, even where the columns end in part of one. The surplus lanes are never stored.
    """
    cdef Py_ssize_t spare = -block.columns & (plan.product.kernels.lanes - 1)
    right += max(0, (depth - 1) * inner_stride(&plan.product.k, plan.right))
    return spare and not (
        plan.sweeps and right + (block.columns + spare) * plan.product.kernels.itemsize <= plan.right_end
    )


cdef void hand_over(const Blocking* plan, const Block* block, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Give the sink these finished rows of the block, where they lie in C."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t row = block.row + start, rows = stop - start, column = block.column, columns = block.columns
    if plan.left != A:
        row, rows, column, columns = column, columns, row, rows
    cdef Py_ssize_t pitch = p.n.size * p.kernels.itemsize
    cdef char* sums = p.data[<int>C] + (block.item * p.m.size + row) * pitch + column * p.kernels.itemsize
    p.sink.write(p.sink.context, sums, pitch, block.item, row, rows, column, columns)


cdef void open_band(
    const Blocking* plan, Block* block, Tile* tile, Py_ssize_t band, Py_ssize_t rows, bint first
) noexcept nogil:
    """Point the tile at these rows of the sums, and of what is added to them."""
    cdef Py_ssize_t i, row = block.row + band
    if plan.staged:
        for i in range(block.listed[<int>C_ROWS].count, rows):
            block.c_rows[i], block.listed[<int>C_ROWS].count = i * plan.pitch, i + 1
        tile.c = block.sums + band * plan.pitch
    else:
        tile.c = block.data[<int>C] + address(&block.listed[<int>C_ROWS], block.c_rows, plan.rows, C, row, rows)
    tile.c_rows = tile.addend_rows = block.c_rows
    tile.addend = tile.c if not first else NULL if plan.staged else block.data[<int>ADDEND]
    if first and tile.addend != NULL:
        tile.addend += address(&block.listed[<int>ADDEND_ROWS], block.addend_rows, plan.rows, ADDEND, row, rows)
        tile.addend_rows = block.addend_rows


cdef void multiply_block(
    const Blocking* plan, Block* block, Py_ssize_t step, Py_ssize_t depth, bint first, bint last
) noexcept nogil:
    """Add one block of K to the block's sums."""
    cdef const Product* p = plan.product
    cdef const GemmKernels* kernels = p.kernels
    cdef Py_ssize_t width = plan.width, band = 0, handed = 0, rows, i, j, tall, vectors
    cdef Py_ssize_t right_step = inner_stride(&p.k, plan.right), right_column = inner_stride(plan.columns, plan.right)
    cdef Py_ssize_t c_column = kernels.itemsize * p.sum_size if plan.staged else inner_stride(plan.columns, C)
    cdef Py_ssize_t addend_column = inner_stride(plan.columns, ADDEND) if first else c_column
    cdef Tile tile, corner
    tile.depth, tile.context = packed_depth(plan, depth), p.context
    tile.addend_repeats = first and addend_column == 0
    if plan.dots:  # a lone dot product is summed in another order, so the shape says which it is, and not the task
        tile.context = plan if p.m.size == p.n.size == 1 else NULL
    tile.alpha = &p.one if plan.staged else &p.alpha
    tile.beta = &p.beta if first else &p.one
    tile.a_steps = &block.band_steps[0] if plan.packs_left else &block.left_steps[0]

    cdef const char* left = block.data[plan.left]
    if plan.dots:
        left += step * inner_stride(&p.k, plan.left)
    elif p.sources[plan.left].read == NULL:
        left += address(&block.listed[<int>LEFT_STEPS], block.left_steps, &p.k, plan.left, step, depth)
    cdef const char* right = NULL
    cdef Py_ssize_t packed_from = 0, whole = quotient(block.columns - 1, width) * width
    if not plan.packs_right:
        right = block.data[plan.right] + block.column * right_column + step * right_step
        packed_from = whole if not plan.dots and reads_too_far(plan, block, right, depth) else block.columns
    cdef Panels panels = Panels(NULL, 0)
    if packed_from < block.columns:
        panels = pack_panels(plan, block, packed_from, step, depth)
    cdef const char* panel
    cdef Py_ssize_t panel_step = (round_up(depth, MOST_LANES) if plan.dots else width) * kernels.itemsize
    cdef Py_ssize_t last_vectors = quotient(block.columns - 1 - whole, kernels.lanes)
    # One call takes a panel down the whole band if that panel stays in the level 1 cache, or is the only one. Otherwise
    # it is better to keep one tile's rows in that cache while all the panels pass.
    cdef bint by_bands = (plan.sweeps or plan.dots) and (not whole or depth <= SHALLOW)

    while band < block.rows:
        rows = min(<Py_ssize_t>BAND_ROWS, block.rows - band)
        open_band(plan, block, &corner, band, rows, first)
        tile.a, corner.a_rows = left, block.left_rows
        if p.sources[plan.left].read == NULL:
            tile.a += address(
                &block.listed[<int>LEFT_ROWS], block.left_rows, plan.rows, plan.left, block.row + band, rows
            )
        if plan.packs_left:
            tile.a, corner.a_rows = pack_band(plan, block, tile.a, block.row + band, rows, step, depth), block.band_rows
        i = 0
        while i < rows:
            # A tile of one or two rows has too few sums to hide their latency, so 7 or 8 rows are split after 4.
            tall = rows - i if by_bands or rows - i <= TILE_ROWS else 4 if rows - i <= 8 or plan.dots else TILE_ROWS
            tile.a_rows, tile.c_rows, tile.addend_rows = corner.a_rows + i, corner.c_rows + i, corner.addend_rows + i
            j, panel = 0, panels.data
            while j < block.columns:
                tile.columns, tile.c = min(width, block.columns - j), corner.c + j * c_column
                tile.addend = corner.addend + j * addend_column if corner.addend != NULL else NULL
                if j < packed_from:
                    tile.b, tile.b_step = right + j * right_column, right_column if plan.dots else right_step
                else:
                    tile.b, tile.b_step = panel, panel_step
                    panel += panels.pitch
                vectors = kernels.vectors - 1 if j < whole else last_vectors
                if plan.sweeps:
                    kernels.sweep[vectors](&tile, tall, plan.left_adjacent)
                elif plan.dots:
                    kernels.dots(&tile, tall, c_column, addend_column)
                else:
                    kernels.tile[tall - 1][vectors](&tile)
                j += width
            i += tall
            if last and p.sink.write != NULL and not plan.staged:
                if (band + i - handed) * block.columns >= WORTH_A_SINK or band + i == block.rows:
                    hand_over(plan, block, handed, band + i)
                    handed = band + i
        band += rows


cdef void finish_block(const Blocking* plan, const Block* block) noexcept nogil:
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
    if p.sink.write != NULL:
        hand_over(plan, block, 0, block.rows)


cdef Py_ssize_t open_block(const Blocking* plan, Block* block, Py_ssize_t task) noexcept nogil:
    """Give the block its rows and columns. Return what is left of the task's number, which picks a slice and items."""
    cdef int table
    block.row = block.column = 0
    if plan.row_blocks * plan.column_blocks > 1:
        block.column = task % plan.column_blocks * plan.column_block
        task //= plan.column_blocks
        block.row = task % plan.row_blocks * plan.row_block
        task //= plan.row_blocks
    block.rows = min(plan.row_block, plan.rows.size - block.row)
    block.columns = min(plan.column_block, plan.columns.size - block.column)
    for table in range(<int>TABLES):
        block.listed[table] = Listed(0, 0)
    return task


cdef void open_item(const Blocking* plan, Block* block, Py_ssize_t item, Py_ssize_t part) noexcept nogil:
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


cdef void multiply_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Blocking* plan = <Blocking*>state
    cdef Block block
    task = open_block(plan, &block, task)
    block.scratch = plan.scratch + worker * plan.scratch_bytes
    block.sums = block.scratch + plan.sums_at
    cdef Py_ssize_t part = quotient(task, plan.batch_blocks), item, step
    cdef Py_ssize_t first = (task - part * plan.batch_blocks) * plan.batch_block
    cdef Py_ssize_t end = min(first + plan.batch_block, plan.product.batch.size)
    cdef Py_ssize_t start = part * plan.slice_depth, stop = min(start + plan.slice_depth, plan.product.k.size)
    for item in range(first, end):
        open_item(plan, &block, item, part)
        step = start
        while step == start or step < stop:  # once even for an empty sum, which still has its epilogue
            multiply_block(plan, &block, step, min(plan.depth, stop - step), step == start, step + plan.depth >= stop)
            step += plan.depth
        if plan.staged and plan.slices == 1:
            finish_block(plan, &block)


cdef void merge_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    """Add up the slices of K, in order, and finish them."""
    cdef const Blocking* plan = <Blocking*>state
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


cdef bint run_product(void* state, char* scratch, int threads) noexcept nogil:
    cdef const Product* p = &(<Multiplication*>state).product
    if is_empty(p):
        return True
    cdef Blocking plan = (<Multiplication*>state).plan
    cdef Py_ssize_t blocks = plan.row_blocks * plan.column_blocks
    plan.scratch, plan.partial_sums = scratch, scratch + threads * plan.scratch_bytes
    run_tasks(multiply_task, &plan, blocks * plan.batch_blocks * plan.slices, threads)
    if plan.slices > 1:
        run_tasks(merge_task, &plan, blocks * p.batch.size, threads)
    return True


cdef inline bint is_empty(const Product* p) noexcept nogil:
    return p.batch.size == 0 or p.m.size == 0 or p.n.size == 0


cdef Job new_product(const GemmKernels* kernels, int accumulator, size_t context_bytes):
    """Start a job for a product that has no axes or operands yet, and whose alpha and beta are 1.

    Its state has `context_bytes` to spare at `context_of(job)`, for what sources, a sink or the tiles need to know.
    The caller sets the job's `held` and `result`.
    """
    cdef Job job = new_job(run_product, sizeof(Multiplication) + context_bytes, None)
    cdef Product* p = <Product*>job.state
    clear_axes(&p.batch)
    clear_axes(&p.m)
    clear_axes(&p.n)
    clear_axes(&p.k)
    p.data[<int>A] = p.data[<int>B] = p.data[<int>C] = p.data[<int>ADDEND] = NULL
    p.sources[0].read = p.sources[1].read = NULL
    p.kernels, p.accumulator, p.storage, p.sink.write = kernels, accumulator, NATIVE, NULL
    p.context, p.step_size, p.sum_size, p.in_pairs = NULL, 1, 1, False
    if accumulator == F32:
        p.one.f32 = 1
    elif accumulator == F64:
        p.one.f64 = 1
    elif accumulator == I32:
        p.one.i32 = 1
    else:
        p.one.i64 = 1
    p.alpha = p.beta = p.one
    return job


cdef void* context_of(Job job) noexcept:
    return <Multiplication*>job.state + 1


cdef Job plan_product(Job job):
    """Make the job ready to run, and return it. C must not overlap A or B. The product's axes may be regrouped."""
    cdef Product* p = &(<Multiplication*>job.state).product
    cdef Blocking* plan = &(<Multiplication*>job.state).plan
    if is_empty(p):
        return job
    if p.k.size == 0:
        p.k.rank = 0
    job.threads = make_plan(plan, p)
    job.scratch_bytes = job.threads * plan.scratch_bytes
    if plan.slices > 1:
        job.scratch_bytes += plan.slices * p.batch.size * plan.rows.size * plan.pitch
    return job
