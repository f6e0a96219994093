# How the driver is to compute a product: which way round, with which kernels, in which blocks, on how many threads.
#
# The order of every sum follows from shapes and strides alone. The thread count only decides which task owns
# an element, so results are the same bit for bit.
#
# In BLIS's terms, a tile is MR by NR (TILE_ROWS by `width`), and a block is MC by NC with a depth of KC (`row_block`,
# `column_block` and `depth`). The roles are the mirror image of BLIS's: here the block of B stays in the level 2 cache,
# and MR rows of A stay in the level 1 cache. The sizes below suppose 64-byte lines, 32 KiB at level 1 and, where they
# count elements, float32 in vectors of up to 16 lanes.

from libc.math cimport INFINITY
from libc.stdlib cimport labs

from microtorch._kernels.arrays cimport Axes, add_axis, ceil_div, inner_extent, inner_stride, quotient, round_up
from microtorch._kernels.products.driver cimport ADDEND, A, B, C, Product
from microtorch._kernels.products.micro cimport NATIVE, TILE_ROWS
from microtorch._kernels.runtime cimport TASKS_A_THREAD, cache_bytes, threads_for

cdef enum:  # the machine
    LEVEL1_BYTES = 32 * 1024
    LINE_BYTES = 64
    MOST_LANES = 16  # depths are rounded up to this, so that blocks of K start on whole vectors
    NEAR_LINES = 2 * LINE_BYTES  # lines are fetched in pairs, so steps no further apart than this waste none
    SPARSE_STEP = 1024  # bytes between steps from which a 4 KiB page, where prefetching stops, holds only four of them
    FAR_APART = 2048  # bytes between steps from which the processor no longer foresees the next

cdef enum:  # the sizes of blocks
    MOST_DEPTH = 512  # KC. A tile's six rows of A then take 12 KiB, which leaves level 1 room for B to pass through
    LEAST_DEPTH = 192  # KC, at least, where it is cut to widen the blocks. Returning to C then costs a few percent
    WIDE_BLOCK = 8 * LEVEL1_BYTES  # the packed B that any level 2 cache has room for
    DOT_DEPTH = 8192  # KC for dot products with one panel, which reuse nothing. Longer runs sum their lanes less often
    STREAM_DEPTH = 16  # KC when B is read once, straight from memory: as many rows as prefetchers can follow
    STREAMED_BYTES = 32 * LEVEL1_BYTES  # a B larger than this is not in the level 2 cache, so it comes from memory
    MOST_COLUMNS = 1024  # NC, at most. It bounds the offset tables, which are on the stack
    NARROW = 64  # NC when the rows of A are in cache already: one panel of the widest tile
    PACKED_PANELS = 4  # NC, in panels, for weights that come packed
    BAND_ROWS = 48  # rows of A addressed or packed at once: a multiple of every tile's height and vector length
    STAGED_ROWS = 10 * BAND_ROWS  # MC, at most, when sums are staged. It bounds their scratch space
    TALL_ENOUGH = 512  # an MC at which packing the block's columns is under 2% of its work, by PACKED_COLUMN below
    FEW_ROWS = 24  # up to four tiles' rows of A read B so few times that packing it would cost more than it saves
    MOST_DOTS = 32  # columns. With more, the tiles fill their vectors too, and have no lanes to sum
    # Scattered steps of A take a line each, and lines a power of two apart compete for a few of the cache's sets. So
    # only this many steps can be kept for the next panel, and only twice as many until the next tile's rows are read.
    KEPT_STEPS = 32
    SMALL_LEFT = 8 * LEVEL1_BYTES  # an A of this size stays in any level 2 cache, however it is read

cdef enum:  # slicing K, which gives threads work where C is too small to share out
    FEW_RESULTS = 32768  # elements of C, above which its blocks give enough tasks, and each slice's copy grows costly
    THINNEST_SLICE = MOST_DEPTH  # K is sliced only if it has room for two of these
    SLICE_ASPECT = 4  # a slice is at least this many times deeper than C is wide or tall, or cutting C is as good
    WORTH_A_SLICE = 1 << 17  # multiplications, or a few microseconds: about what handing over a task costs
    MOST_SLICES = 16  # fixed, because the order of the sums must not depend on the thread count

cdef enum:  # sharing out, where the unit is the time of one element of C
    PACKED_COLUMN = 8  # packing a column of B takes about as long as multiplying it by this many rows of A
    READ_ROW = 12  # fetching a row of A takes as long as multiplying it by this many columns, and packing twice that
    MANY_ITEMS = 16  # batch items for each thread, from which runs of them still divide evenly

# The cost of a way to multiply is a rough count of its instructions, read off the loops in gemm.h. These are estimates,
# not timings. They only have to rank ways that differ widely, and to tell a microsecond's work from ten.
cdef enum:
    SUMS_IN_FLIGHT = 8  # two multiply-add units, with a latency of four cycles: no step of K costs less than this
    COPY_VECTOR = 2  # a load and a store
    GATHER_ELEMENT = 2  # a load, and an insertion into a vector
    TURN_VECTOR = 10  # a load, a store, and a share of the four rounds of shuffles that transpose a square
    STORE_SUMS = 5  # for a vector, or for a lone element: scale, load the addend, add, find the address, store
    STORE_TURNED = 20  # the same for a column of a transposed square, which looks up every address in a table
    DOT_VECTOR = 2  # a multiply-add, and its share of loads, for each column
    DOT_RESULT = 7  # a share of the shuffles that sum the lanes, and the scalar form of STORE_SUMS
    DOT_ROW = 8  # finding a row of A, of C and of the addend
    DOT_ROWS = 4  # the rows that the kernel takes at once, whether or not they exist
    DOT_PACKING = 10  # for each step of K, the overhead of packing B along K, besides one instruction for each element
    OPEN_ITEM = 100  # finding a batch item's operands, and calling a kernel
    PER_NANOSECOND = 3  # instructions: one for each cycle at 3 GHz
    SWEPT_A_NANOSECOND = 9  # unrolled tiles keep several units busy, and threads add the cost of sharing lines of C
    BRIEF = 400  # a product this cheap is over in the time that it would take to cost its transpose

cdef extern from *:  # fractions, which a .pxd file can name only in this way
    const double TILE_VECTOR "1.4"  # a step of the 6 by 4 tile: 24 multiply-adds, 4 loads and 6 broadcasts, over 24
    const double DOT_LOAD "0.5"  # loading a vector of A, which mostly overlaps the arithmetic
    const double WORTH_TRANSPOSING "0.9"  # the counts are rough, so the transpose has to win by a tenth

cdef struct Blocking:
    const Product* product
    const Axes* rows  # m and n, or n and m where the transposed product is the cheaper one
    const Axes* columns
    int left, right  # A and B, swapped with them
    bint dots  # vectors run along K and not along the columns, which suits few columns
    bint staged  # sums gather in scratch space, because C is narrower than they are or its columns lie apart
    bint packs_left
    bint packs_rows  # the left factor is packed row by row, and not in panels
    bint packs_right
    bint sweeps  # the kernels can run down many rows in one call
    bint left_adjacent  # the tiles find A's steps an element apart
    const char* right_end  # of the memory that B spans
    Py_ssize_t width  # columns in a panel
    Py_ssize_t depth, row_block, column_block, batch_block  # the extents of a block
    Py_ssize_t row_blocks, column_blocks, batch_blocks
    Py_ssize_t slices, slice_depth  # K is sliced among tasks where C is too small to share out
    Py_ssize_t pitch  # bytes in a row of staged sums
    char* partial_sums  # [slice][batch][row], where there are several slices. This and `scratch` are set at each run
    char* scratch  # for each worker: panels of B, a band of A, staged sums
    Py_ssize_t scratch_bytes, band_at, sums_at  # the size of a worker's part, and the offsets within it


cdef inline bint has_source(const Product* p) noexcept nogil:
    return p.sources[0].read != NULL or p.sources[1].read != NULL


cdef inline bint is_custom(const Product* p) noexcept nogil:
    return has_source(p) or p.sink.write != NULL


cdef inline bint sink_stores(const Product* p) noexcept nogil:
    return p.sink.write != NULL and p.data[<int>C] == NULL


cdef inline bint adjacent(const Blocking* plan, const Axes* axes, int operand) noexcept nogil:
    """Whether an operand's elements lie side by side along the innermost of these axes."""
    cdef const Product* p = plan.product
    return axes.rank == 0 or inner_stride(axes, operand) == (p.kernels.itemsize if p.storage == NATIVE else 2)


cdef inline Py_ssize_t packed_depth(const Blocking* plan, Py_ssize_t depth) noexcept nogil:
    return (depth + 1) // 2 if plan.product.in_pairs else depth


cdef inline Py_ssize_t band_pitch(const Blocking* plan) noexcept nogil:
    """The elements in a packed row of the left factor. The odd line spreads the rows over the cache's sets."""
    return round_up(plan.depth, 2 * MOST_LANES) + MOST_LANES


cdef inline Py_ssize_t find_row(const Axes* columns, int* first) noexcept nogil:
    """Find the trailing column axes that merge into one in C and in the addend, though perhaps not in B.

    Set `first` to the first of them, and return the number of columns that they span.
    """
    cdef Py_ssize_t size = inner_extent(columns)
    first[0] = max(columns.rank - 1, 0)
    while (
        first[0] and columns.axis[first[0] - 1].stride[<int>C] == size * inner_stride(columns, C)
        and columns.axis[first[0] - 1].stride[<int>ADDEND] == size * inner_stride(columns, ADDEND)
    ):
        first[0] -= 1
        size *= columns.axis[first[0]].extent
    return size


cdef inline double cost_of_tiles(Blocking* plan) noexcept nogil:
    """Decide whether the sums are staged, and count one batch item's instructions with vectors along the columns."""
    cdef const Product* p = plan.product
    cdef int first
    cdef Py_ssize_t row = find_row(plan.columns, &first), lanes = p.kernels.lanes
    plan.staged = (
        p.sum_size > 1
        or p.storage != NATIVE
        or sink_stores(p)
        or not adjacent(plan, plan.columns, C)
        or not (adjacent(plan, plan.columns, ADDEND) or inner_stride(plan.columns, ADDEND) == 0)
        or (plan.columns.rank > 1 and is_custom(p))
        or (first and row < 2 * lanes)
    )
    if plan.staged:
        row = plan.columns.size
    cdef double m = plan.rows.size, n = plan.columns.size, k = p.k.size, vectors = n / row * ceil_div(row, lanes)
    cdef double packing = GATHER_ELEMENT * lanes * k, finishing = STORE_SUMS * m * vectors
    if adjacent(plan, plan.columns, plan.right):  # one copy for each run of columns in a vector
        packing = COPY_VECTOR * k * max(1, min(n, lanes) / inner_extent(plan.columns))
    elif adjacent(plan, &p.k, plan.right):
        packing = TURN_VECTOR * round_up(p.k.size, lanes)
    if plan.staged and p.storage != NATIVE and plan.columns.rank == 1 and adjacent(plan, plan.columns, C):
        finishing *= 2
    elif plan.staged and adjacent(plan, plan.rows, C) and m > 2:
        finishing += (TURN_VECTOR * lanes * vectors + STORE_TURNED * n) * ceil_div(plan.rows.size, lanes)
    elif plan.staged:
        finishing += STORE_SUMS * m * n
    return k * max(TILE_VECTOR * m * vectors, <double>SUMS_IN_FLIGHT) + vectors * packing + finishing


cdef inline double cost_of_dots(const Blocking* plan) noexcept nogil:
    """Count one batch item's instructions with vectors along K. The count is infinite where that cannot be done."""
    cdef const Product* p = plan.product
    if not (
        plan.columns.size <= MOST_DOTS and plan.columns.rank <= 1 and p.k.rank == 1 and adjacent(plan, &p.k, plan.left)
        and p.kernels.dots != NULL and not has_source(p) and (p.storage == NATIVE or adjacent(plan, &p.k, plan.right))
    ):
        return INFINITY
    cdef double m = round_up(plan.rows.size, DOT_ROWS), n = plan.columns.size
    cdef double packing = 0 if adjacent(plan, &p.k, plan.right) else (DOT_PACKING + n) * p.k.size
    cdef double multiplying = (DOT_VECTOR * n + DOT_LOAD) * ceil_div(p.k.size, p.kernels.lanes)
    return m * (multiplying + DOT_RESULT * n + DOT_ROW) + packing


cdef inline double orient(Blocking* plan, const Product* p, bint transposed) noexcept nogil:
    """Choose the kernels for the product or for its transpose, and return their cost."""
    plan.product = p
    plan.rows, plan.columns = (&p.n, &p.m) if transposed else (&p.m, &p.n)
    plan.left, plan.right = (<int>B, <int>A) if transposed else (<int>A, <int>B)
    cdef double tiles = cost_of_tiles(plan), dots = cost_of_dots(plan)
    plan.dots = dots < tiles
    if plan.dots:
        plan.staged = sink_stores(p) or p.storage != NATIVE
    return min(tiles, dots)


cdef inline void peel_columns(Product* p, Axes* columns) noexcept nogil:
    """Keep the column axes that `find_row` finds, and make the others batch axes, so that tiles can write to C."""
    cdef int d, first
    columns.size = find_row(columns, &first)
    for d in range(first):
        add_axis(&p.batch, &columns.axis[d])
    columns.rank -= first
    for d in range(columns.rank):
        columns.axis[d] = columns.axis[first + d]


cdef inline Py_ssize_t reach(const Axes* axes, int operand) noexcept nogil:
    """The largest offset along these axes."""
    cdef Py_ssize_t total = 0
    cdef int d
    for d in range(axes.rank):
        total += max(0, (axes.axis[d].extent - 1) * axes.axis[d].stride[operand])
    return total


cdef inline bint is_left_scattered(const Blocking* plan) noexcept nogil:
    """Whether A's steps take a cache line each, and too many for the cache to keep or to fetch in time."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t step = labs(inner_stride(&p.k, plan.left)), itemsize = p.kernels.itemsize
    if step <= NEAR_LINES or inner_stride(plan.rows, plan.left) != itemsize:
        return False
    if plan.columns.size <= plan.width:  # each element is used once
        return step >= FAR_APART and plan.depth > 2 * KEPT_STEPS
    return plan.depth > KEPT_STEPS and (step >= FAR_APART or plan.rows.size * p.k.size * itemsize > SMALL_LEFT)


cdef inline void choose_depth(Blocking* plan, Py_ssize_t most) noexcept nogil:
    """Cut a slice into blocks of equal depth, so that the last is no sliver."""
    cdef Py_ssize_t blocks = max(1, ceil_div(plan.slice_depth, most))
    plan.depth = max(1, min(plan.product.k.size, round_up(ceil_div(plan.slice_depth, blocks), MOST_LANES)))


cdef inline void choose_blocks(Blocking* plan) noexcept nogil:
    """Decide all that bears on the order of the sums: nothing here may depend on the thread count."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t m = plan.rows.size, n = plan.columns.size, k = p.k.size, itemsize = p.kernels.itemsize
    cdef Py_ssize_t results = p.batch.size * m * round_up(n, p.kernels.lanes)
    plan.width = min(p.kernels.lanes * p.kernels.vectors, round_up(n, p.kernels.lanes))
    if plan.dots:
        plan.width = p.kernels.vectors

    plan.slices = 1
    cdef Py_ssize_t worthwhile = quotient(WORTH_A_SLICE, m * n if plan.dots else 2 * results)
    cdef Py_ssize_t thinnest = max(<Py_ssize_t>THINNEST_SLICE, SLICE_ASPECT * max(m, n), worthwhile)
    if k >= 2 * THINNEST_SLICE and results <= FEW_RESULTS and p.kernels.accumulate != NULL:
        while plan.slices < MOST_SLICES and plan.slices * thinnest <= k:
            plan.slices *= 2
    plan.slice_depth = round_up(ceil_div(k, plan.slices), MOST_LANES)
    plan.staged = plan.staged or plan.slices > 1

    # B is read in place if its block fits the level 1 cache as it lies, or is as compact as a panel would be.
    cdef Py_ssize_t right_step = labs(inner_stride(&p.k, plan.right)), most = MOST_DEPTH
    cdef bint is_near = right_step * min(k, most) <= LEVEL1_BYTES or right_step <= plan.width * itemsize
    if plan.dots:
        plan.packs_right = not adjacent(plan, &p.k, plan.right)
        most = MOST_DEPTH if plan.packs_right else DOT_DEPTH if n <= plan.width else 2 * MOST_DEPTH
    else:
        plan.packs_right = p.sources[plan.right].read != NULL or p.storage != NATIVE or p.in_pairs or not (
            p.k.rank <= 1 and plan.columns.rank <= 1 and adjacent(plan, plan.columns, plan.right)
            and (m <= FEW_ROWS or is_near)
        )
        if not plan.packs_right and not is_near and right_step >= SPARSE_STEP:
            most = STREAM_DEPTH if m <= TILE_ROWS and right_step * k > STREAMED_BYTES else 2 * STREAM_DEPTH
            # Tasks share the lines of C where their columns meet, and should not return to them for each block of K.
            plan.staged = plan.staged or k > 2 * most
    choose_depth(plan, most)
    plan.packs_left = not plan.dots and (
        p.sources[plan.left].read != NULL or p.storage != NATIVE or p.in_pairs or is_left_scattered(plan)
    )
    plan.packs_rows = plan.packs_left and p.sources[plan.left].read == NULL and not p.in_pairs and p.k.rank == 1 and (
        adjacent(plan, &p.k, plan.left) or (p.storage == NATIVE and plan.rows.rank == 1)
    )
    if plan.packs_left and p.step_size == 1:  # it is packed again for each block of columns, so make those wide
        most = min(most, max(<Py_ssize_t>LEAST_DEPTH, quotient(WIDE_BLOCK, n * itemsize)) << p.in_pairs)
        choose_depth(plan, most)
    plan.sweeps = p.kernels.sweep[0] != NULL and not plan.dots
    plan.right_end = p.data[plan.right] + itemsize + reach(&p.batch, plan.right)
    plan.right_end += reach(&p.k, plan.right) + reach(plan.columns, plan.right)
    plan.left_adjacent = plan.packs_rows if plan.packs_left else p.k.rank == 1 and adjacent(plan, &p.k, plan.left)


cdef inline void share_out(Blocking* plan, int threads) noexcept nogil:
    """Cut C into blocks that fit the cache and load the threads evenly."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t m = plan.rows.size, n = plan.columns.size, itemsize = p.kernels.itemsize
    cdef Py_ssize_t panels = ceil_div(n, plan.width), items = p.batch.size * plan.slices
    cdef Py_ssize_t room = cache_bytes() // 2  # for the packed B. The other half is for A and C as they pass
    cdef Py_ssize_t column_bytes = packed_depth(plan, plan.depth) * p.step_size * itemsize
    cdef Py_ssize_t fitting = min(<Py_ssize_t>MOST_COLUMNS, quotient(room, column_bytes))
    if p.step_size > 1:  # low-bit weights come packed, so narrow blocks are free, and even out the threads
        fitting = min(fitting, PACKED_PANELS * plan.width)
    cdef Py_ssize_t fewest_across = ceil_div(panels, max(1, quotient(fitting, plan.width)))
    cdef Py_ssize_t fewest_down = ceil_div(m, STAGED_ROWS) if plan.staged else 1
    cdef Py_ssize_t down, across, rows, columns
    cdef double cost, best = -1
    # The time is that of one block, times the blocks that the busiest thread takes. Each block packs its own columns
    # and reads its own rows, so more blocks cost more in all.
    for down in range(fewest_down, fewest_down + threads):
        rows = round_up(ceil_div(m, down), TILE_ROWS)
        for across in range(fewest_across, min(panels, fewest_across + threads - 1) + 1):
            columns = min(n, ceil_div(panels, across) * plan.width)
            cost = ceil_div(items * ceil_div(m, rows) * ceil_div(n, columns), threads)
            cost *= <double>(rows + (<int>PACKED_COLUMN if plan.packs_right else 1)) * (
                columns + READ_ROW * (1 + plan.packs_left)
            )
            if best < 0 or cost < best:
                best, plan.row_block, plan.column_block = cost, rows, columns
    # More blocks let a quick thread relieve a slow one.
    cdef bint has_few_tasks = threads > 1 and items * ceil_div(n, plan.column_block) < TASKS_A_THREAD * threads
    if has_few_tasks and plan.row_block >= 2 * TALL_ENOUGH:
        plan.row_block = round_up(ceil_div(plan.row_block, plan.row_block // TALL_ENOUGH), BAND_ROWS)
    # Rows of A that stay in cache cost little to read again, so narrow blocks are free, and keep the packed B small.
    if plan.packs_right and not plan.packs_left and not has_source(p) and (
        plan.row_block * plan.slice_depth * itemsize <= room
    ):
        plan.column_block = min(plan.column_block, round_up(NARROW, plan.width))
    plan.row_blocks = ceil_div(m, plan.row_block)
    plan.column_blocks = ceil_div(n, plan.column_block)
    # A task takes a run of batch items, so that small matrices share one set of offset tables.
    plan.batch_blocks = p.batch.size if p.batch.size < MANY_ITEMS * threads else TASKS_A_THREAD * threads
    plan.batch_block = ceil_div(p.batch.size, plan.batch_blocks)

    plan.pitch = round_up(n if plan.slices > 1 else plan.column_block, p.kernels.lanes) * itemsize * p.sum_size
    plan.band_at = round_up(plan.column_block, plan.width) * round_up(plan.depth, MOST_LANES) * itemsize
    if plan.dots and not plan.packs_right:
        plan.band_at = 0
    plan.sums_at = plan.band_at + (BAND_ROWS * band_pitch(plan) * itemsize if plan.packs_left else 0)
    plan.scratch_bytes = round_up(plan.sums_at + (plan.row_block * plan.pitch if plan.staged else 0), LINE_BYTES)


cdef inline int make_plan(Blocking* plan, Product* p) noexcept nogil:
    """Fill in all of the plan but its memory, and return how many threads to use. The axes may be regrouped."""
    cdef Blocking transposed
    cdef double cost = orient(plan, p, False), other
    if cost * p.batch.size > BRIEF and not (has_source(p) or sink_stores(p)):
        other = orient(&transposed, p, True)
        if other < WORTH_TRANSPOSING * cost:
            plan[0], cost = transposed, other
    if not plan.staged and plan.columns.rank > 1:
        peel_columns(p, <Axes*>plan.columns)
    choose_blocks(plan)
    cdef double rate = SWEPT_A_NANOSECOND if plan.sweeps else PER_NANOSECOND
    cdef int threads = threads_for(p.batch.size * (cost * p.step_size + OPEN_ITEM) / rate)
    share_out(plan, threads)
    return threads
