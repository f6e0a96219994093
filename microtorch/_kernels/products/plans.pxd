# How the driver is to compute a product: which way round, with which kernels, in which blocks, on how many threads.
#
# The order of every sum follows from shapes and strides alone. The thread count only decides which task owns
# an element, so results are the same bit for bit.

from libc.math cimport INFINITY
from libc.stdlib cimport labs

from microtorch._kernels.arrays cimport Axes, add_axis, ceil_div, inner_extent, inner_stride, quotient, round_up
from microtorch._kernels.products.driver cimport ADDEND, A, B, C, Product
from microtorch._kernels.products.micro cimport NATIVE, TILE_ROWS
from microtorch._kernels.runtime cimport cache_bytes, threads_for

cdef enum:
    MOST_DEPTH = 512  # of a block of K
    DOT_DEPTH = 8192
    STREAM_DEPTH = 16  # rows of B in flight when B is read once, straight from memory
    FEW_ROWS = 24  # of A, for which packing B would cost more than it saves
    MOST_COLUMNS = 1024  # of a block of N
    NARROW = 64  # columns of a block whose rows of A are in cache already
    MOST_DOTS = 32  # columns
    BAND_ROWS = 48  # rows of A addressed or packed at once: a multiple of every tile's height and vector length
    STAGED_ROWS = 10 * BAND_ROWS
    TALL_ENOUGH = 512  # rows of a block at which packing its columns costs about one part in a hundred
    LEVEL1_BYTES = 32 * 1024
    FAR_APART = 2048  # bytes between steps, from which processors no longer foresee the next
    MOST_SLICES = 16
    WORTH_A_SLICE = 1 << 17  # multiplications
    BRIEF = 400  # instructions: too few to be worth looking for a better plan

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
    const char* right_end  # of the memory that B spans
    Py_ssize_t width  # columns in a panel
    Py_ssize_t depth, row_block, column_block, batch_block  # the extents of a block
    Py_ssize_t row_blocks, column_blocks, batch_blocks
    Py_ssize_t slices, slice_depth  # K is sliced among tasks where C is too small to share out
    Py_ssize_t pitch  # bytes in a row of staged sums
    char* partial_sums  # [slice][batch][row], where there are several slices
    char* scratch  # for each worker: panels of B, a band of A, staged sums
    Py_ssize_t scratch_bytes, band_at, sums_at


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


cdef inline Py_ssize_t find_row(const Axes* columns, int* first) noexcept nogil:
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


cdef inline double cost_of_tiles(Plan* plan) noexcept nogil:
    """Roughly the instructions for one batch item, with vectors along the columns."""
    cdef const Product* p = plan.product
    cdef int first
    cdef Py_ssize_t row = find_row(plan.columns, &first), lanes = p.kernels.lanes
    plan.staged = (
        p.sum_size > 1
        or sink_stores(p)
        or not adjacent(plan, plan.columns, C)
        or not (adjacent(plan, plan.columns, ADDEND) or inner_stride(plan.columns, ADDEND) == 0)
        or (plan.columns.rank > 1 and is_custom(p))
        or (first and row < 2 * lanes)
    )
    if plan.staged:
        row = plan.columns.size
    cdef double m = plan.rows.size, n = plan.columns.size, k = p.k.size, vectors = n / row * ceil_div(row, lanes)
    cdef double packing = 2 * lanes * k, finishing = 5 * m * vectors
    if adjacent(plan, plan.columns, plan.right):
        packing = 2 * k * max(1, min(n, lanes) / inner_extent(plan.columns))
    elif adjacent(plan, &p.k, plan.right):
        packing = 10 * round_up(p.k.size, lanes)
    if plan.staged and adjacent(plan, plan.rows, C) and m > 2:
        finishing += (10 * lanes * vectors + 20 * n) * ceil_div(plan.rows.size, lanes)
    elif plan.staged:
        finishing += 5 * m * n
    return k * max(1.4 * m * vectors, 8) + vectors * packing + finishing


cdef inline double cost_of_dots(const Plan* plan) noexcept nogil:
    """The same with vectors along K, which suits few columns. Infinite where that cannot be done."""
    cdef const Product* p = plan.product
    if not (
        plan.columns.size <= MOST_DOTS and plan.columns.rank <= 1 and p.k.rank == 1 and adjacent(plan, &p.k, plan.left)
        and p.kernels.dots != NULL and not has_source(p)
    ):
        return INFINITY
    cdef double m = round_up(plan.rows.size, 4), n = plan.columns.size
    cdef double packing = 0 if adjacent(plan, &p.k, plan.right) else (20 + 2 * n) * p.k.size / 2
    return m * ((2 * n + 0.5) * ceil_div(p.k.size, p.kernels.lanes) + 7 * n + 8) + packing


cdef inline double orient(Plan* plan, const Product* p, bint transposed) noexcept nogil:
    """Choose the kernels for the product or for its transpose, and return their cost."""
    plan.product = p
    plan.rows, plan.columns = (&p.n, &p.m) if transposed else (&p.m, &p.n)
    plan.left, plan.right = (<int>B, <int>A) if transposed else (<int>A, <int>B)
    cdef double tiles = cost_of_tiles(plan), dots = cost_of_dots(plan)
    plan.dots = dots < tiles
    if plan.dots:
        plan.staged = sink_stores(p)
    return min(tiles, dots)


cdef inline void peel_columns(Product* p, Axes* columns) noexcept nogil:
    """Leave the column axes along which a row of a tile is adjacent in C. The others become batch axes."""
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


cdef inline bint is_left_scattered(const Plan* plan) noexcept nogil:
    """Whether A's steps take a cache line each, and too many for the cache to keep or to fetch in time."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t step = labs(inner_stride(&p.k, plan.left)), itemsize = p.kernels.itemsize
    if step <= 128 or inner_stride(plan.rows, plan.left) != itemsize:
        return False
    if plan.columns.size <= plan.width:  # each element is used once
        return step >= FAR_APART and plan.depth > 64
    return plan.depth > 32 and (step >= FAR_APART or plan.rows.size * p.k.size * itemsize > 8 * LEVEL1_BYTES)


cdef inline void choose_blocks(Plan* plan) noexcept nogil:
    """Decide all that bears on the order of the sums: nothing here may depend on the thread count."""
    cdef const Product* p = plan.product
    cdef Py_ssize_t m = plan.rows.size, n = plan.columns.size, k = p.k.size, itemsize = p.kernels.itemsize
    cdef Py_ssize_t results = p.batch.size * m * round_up(n, p.kernels.lanes)
    plan.width = min(p.kernels.lanes * p.kernels.vectors, round_up(n, p.kernels.lanes))
    if plan.dots:
        plan.width = p.kernels.vectors

    plan.slices = 1
    cdef Py_ssize_t thinnest = max(512, 4 * max(m, n), quotient(WORTH_A_SLICE, m * n if plan.dots else 2 * results))
    if k >= 1024 and results <= 32768 and p.kernels.accumulate != NULL:
        while plan.slices < MOST_SLICES and plan.slices * thinnest <= k:
            plan.slices *= 2
    plan.slice_depth = round_up(ceil_div(k, plan.slices), 16)
    plan.staged = plan.staged or plan.slices > 1

    cdef Py_ssize_t right_step = labs(inner_stride(&p.k, plan.right)), most = MOST_DEPTH
    cdef bint is_near = right_step * min(k, most) <= LEVEL1_BYTES or right_step <= plan.width * itemsize
    if plan.dots:
        plan.packs_right = not adjacent(plan, &p.k, plan.right)
        most = MOST_DEPTH if plan.packs_right else DOT_DEPTH if n <= plan.width else 2 * MOST_DEPTH
    else:
        plan.packs_right = p.sources[plan.right] != NULL or not (
            p.k.rank <= 1 and plan.columns.rank <= 1 and adjacent(plan, plan.columns, plan.right)
            and (m <= FEW_ROWS or is_near)
        )
        if not plan.packs_right and not is_near and right_step >= 1024:
            most = STREAM_DEPTH if m <= TILE_ROWS and right_step * k > 32 * LEVEL1_BYTES else 2 * STREAM_DEPTH
    plan.depth = max(1, min(k, round_up(ceil_div(plan.slice_depth, max(1, ceil_div(plan.slice_depth, most))), 16)))
    plan.packs_left = p.sources[plan.left] != NULL or p.storage != NATIVE or is_left_scattered(plan)
    plan.sweeps = p.kernels.sweep[0] != NULL and not plan.dots
    plan.right_end = p.data[plan.right] + itemsize + reach(&p.batch, plan.right)
    plan.right_end += reach(&p.k, plan.right) + reach(plan.columns, plan.right)
    plan.left_adjacent = not plan.packs_left and p.k.rank == 1 and inner_stride(&p.k, plan.left) == itemsize


cdef inline void share_out(Plan* plan, int threads) noexcept nogil:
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
    plan.band_at = round_up(plan.column_block, plan.width) * round_up(plan.depth, 16) * itemsize
    if plan.dots and not plan.packs_right:
        plan.band_at = 0
    plan.sums_at = plan.band_at + (BAND_ROWS * plan.depth * itemsize if plan.packs_left else 0)
    plan.scratch_bytes = round_up(plan.sums_at + (plan.row_block * plan.pitch if plan.staged else 0), 64)


cdef inline int make_plan(Plan* plan, Product* p) noexcept nogil:
    """Fill in all of the plan but its memory, and return how many threads to use. The axes may be regrouped."""
    cdef Plan transposed
    cdef double cost = orient(plan, p, False), other
    if cost * p.batch.size > BRIEF and not (has_source(p) or sink_stores(p)):
        other = orient(&transposed, p, True)
        if other < 0.9 * cost:
            plan[0], cost = transposed, other
    if not plan.staged and plan.columns.rank > 1:
        peel_columns(p, <Axes*>plan.columns)
    choose_blocks(plan)
    cdef int threads = threads_for(p.batch.size * (cost * p.step_size + 100) / 3)
    share_out(plan, threads)
    return threads
