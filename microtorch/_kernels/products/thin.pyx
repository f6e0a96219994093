"""The short path, for products of float matrices that the blocked driver would spend longer arranging than computing.

Those are of two kinds. Either the right factor is small enough to stay in cache as it lies, which covers tiny products,
batches of them and tall ones. Or the left factor has so few rows that the right one is read about once, from memory.
As in the driver, "left" and "right" are the factors of the product or of its transpose, whichever is the cheaper.

Tasks are cut by the shapes alone, so results are the same bit for bit at any thread count.
"""

from libc.math cimport INFINITY
from libc.stdlib cimport labs

from microtorch._kernels.arrays cimport (
    F64, OPERANDS, Axes, ceil_div, inner_extent, inner_stride, locate, quotient, round_up,
)
from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.blocks cimport Matrix, from_element, turned
from microtorch._kernels.products.driver cimport ADDEND, A, B, C, Product, context_of, product_of
from microtorch._kernels.products.micro cimport NATIVE
from microtorch._kernels.products.plans cimport LEVEL1_BYTES, LINE_BYTES, MOST_DEPTH
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for


cdef extern from "products/thin.h" nogil:
    ctypedef struct ThinProduct:
        Py_ssize_t rows, depth, columns
        Matrix left, right, c, addend
        const void* alpha
        const void* beta

    ctypedef void (*ThinKernel)(const ThinProduct*) noexcept nogil

    ctypedef struct ThinKernels:
        int itemsize, lanes
        ThinKernel along_columns, along_depth
        void (*copy)(const Matrix*, const Matrix*, Py_ssize_t, Py_ssize_t) noexcept nogil

    const ThinKernels* thin_kernels[3][2]

cdef enum:  # which products come here
    SMALL_RIGHT = 2 * LEVEL1_BYTES  # level 2 supplies these as fast as a tile takes them, and has room for much else
    STREAMED_ROWS = 8  # up to two tiles' rows take about as long over the right factor as memory takes to supply it
    NARROW_RIGHT = 512  # bytes in a row, up to which a block of the right factor is as compact as a panel
    NARROW_ROWS = 64  # that such a block serves. With more, the left factor's part would push it out of level 1
    LONE_DOTS = 3  # deep dot products, up to which the driver's eight sums would mostly be repeats
    CLASHING = 2048  # steps that are a multiple of this apart fall in one or two sets of the level 1 cache

cdef enum:  # blocks and tasks
    SHALLOWEST = 8  # rows of the right factor that are read side by side: as many as prefetchers follow with ease
    SHORTEST_RUN = 8192  # bytes of such a row in a task. Prefetchers start afresh at each, so rather cut K than these
    MOST_SUMS = 2 * LEVEL1_BYTES  # of C in a task, which returns to them for each block of K
    COPIED_ROWS = 384  # for which two tasks copy the right factor, in a few percent of their time
    STEPS_A_ROW = 32  # steps of K in a slice for each row of C, so that adding up the slices costs little
    MOST_TASKS = 16  # fixed, because the order of the sums must not depend on the thread count

cdef enum:  # costs in half cycles, the time of one multiply-add of vectors. They are read off the loops in thin.h
    HALVES_A_NANOSECOND = 6  # at 3 GHz
    WORTH_A_TASK = 12000  # two microseconds
    TINY = 600  # a product this cheap is over in the time that it would take to cost its transpose
    START_ITEM = 100  # finding a batch item's operands, and choosing its tiles
    STORE_VECTOR = 3
    STORE_PART = 8  # of a vector
    STORE_ELEMENT = 3  # of a C whose columns lie apart
    STORE_SPILLED = 30  # a call, for each row of such a C's tiles
    TURN_VECTOR = 4
    START_STRIPS = 5  # finding a vector's lanes takes as long as turning this many vectors
    GATHER_ELEMENT = 3
    START_COPY = 60
    DOT_RESULT = 4  # a share of the shuffles that sum the lanes, and a store

cdef struct ThinPlan:
    ThinProduct first  # the first batch item
    const ThinKernels* kernels
    int left, right  # A and B, or B and A
    bint dots  # vectors run along K, and not along the columns
    bint copies  # the right factor is copied, to make its vectors adjacent
    Py_ssize_t tasks, batch_block, row_block, column_block, slice_depth, depth_block
    Py_ssize_t row_blocks, column_blocks, slices  # where K is sliced, there is one batch item
    Py_ssize_t pitch, worker_bytes  # of the rows of a copy or of sums in a worker's scratch space, and of all of it

cdef struct ThinRun:
    const Product* product
    const ThinPlan* plan
    char* scratch
    Matrix partial  # the sums of the first slice of K. Those of the others follow


cdef inline Matrix matrix_of(
    const Product* p, int operand, const Axes* rows, const Axes* columns, Py_ssize_t size
) noexcept nogil:
    """An axis of one element has no stride of its own, so it counts as adjacent."""
    return Matrix(
        p.data[operand], rows.axis[0].stride[operand] if rows.rank else size,
        columns.axis[0].stride[operand] if columns.rank else size,
    )


cdef inline double cost_of_copy(double rows, double columns, double vectors, bint turns) noexcept nogil:
    return START_COPY + ((rows + START_STRIPS) * vectors * TURN_VECTOR if turns else rows * columns * GATHER_ELEMENT)


cdef inline double orient(ThinPlan* plan, const Product* p, bint transposed) noexcept nogil:
    """Describe the product or its transpose, choose its kernel, and return the cost of one batch item."""
    cdef const Axes* rows = &p.n if transposed else &p.m
    cdef const Axes* columns = &p.m if transposed else &p.n
    cdef ThinProduct* t = &plan.first
    cdef Py_ssize_t size = p.kernels.itemsize, lanes = p.kernels.lanes
    plan.left, plan.right = (<int>B, <int>A) if transposed else (<int>A, <int>B)
    t.rows, t.depth, t.columns = rows.size, p.k.size, columns.size
    t.left, t.right = matrix_of(p, plan.left, rows, &p.k, size), matrix_of(p, plan.right, &p.k, columns, size)
    t.c, t.addend = matrix_of(p, C, rows, columns, size), matrix_of(p, ADDEND, rows, columns, size)

    cdef double m = t.rows, k = t.depth, n = t.columns, vectors = ceil_div(t.columns, lanes), along_depth
    # A step loads a vector or an element for each row and each vector, and a tile shares those among its sums.
    cdef double cost = k * max(m * vectors, m + vectors + 1)
    cost += m * (<double>STORE_PART if t.columns < lanes else vectors * STORE_VECTOR)
    if t.c.across != size:
        cost += m * (n * STORE_ELEMENT + (vectors + 1) / 2 * STORE_SPILLED)
    plan.dots, plan.copies = False, t.right.across != size
    if plan.copies:
        cost += cost_of_copy(k, n, vectors, t.right.down == size)
        if m <= 2 and k * n * size > SMALL_RIGHT:  # so few rows cannot repay so large a copy
            cost = INFINITY
    if t.left.across != size or (t.right.down != size and k * n * size > SMALL_RIGHT):
        return cost
    vectors = ceil_div(t.depth, lanes)
    # A row can start anywhere, so a quarter or more of these loads straddle two cache lines.
    along_depth = m * n * (1.25 * vectors + DOT_RESULT) + (m + n) * vectors / 2 + n * STORE_SPILLED
    if t.c.down != size:
        along_depth += m * n * STORE_ELEMENT
    if t.right.down != size:
        along_depth += cost_of_copy(n, k, vectors, t.right.across == size and n > 1)
    if along_depth >= cost:
        return cost
    plan.dots, plan.copies = True, t.right.down != size
    return along_depth


cdef inline double right_bytes(const ThinProduct* t, Py_ssize_t size) noexcept nogil:
    return <double>t.depth * t.columns * size


cdef inline bint suits(const ThinPlan* plan, Py_ssize_t size) noexcept nogil:
    """Whether the product, as it is oriented, is quicker here than in the driver."""
    cdef const ThinProduct* t = &plan.first
    cdef double right = right_bytes(t, size)
    if right > SMALL_RIGHT:
        if plan.dots:
            return t.rows * t.columns <= LONE_DOTS
        return not plan.copies and t.rows <= (NARROW_ROWS if labs(t.right.down) <= NARROW_RIGHT else STREAMED_ROWS)
    if plan.copies and not plan.dots and right > LEVEL1_BYTES // 2 and t.rows > COPIED_ROWS // 4:
        return False  # the driver's panels, which are read from end to end, repay their packing here
    if labs(t.left.across) <= LINE_BYTES or t.rows <= STREAMED_ROWS:
        return True
    # Each step of the left factor takes a cache line of its own, which has to stay until the next tile reads it.
    return t.depth * LINE_BYTES + right <= LEVEL1_BYTES and (t.left.across % CLASHING or t.depth <= 2 * SHALLOWEST)


cdef inline void cut_columns(ThinPlan* plan, Py_ssize_t wanted) noexcept nogil:
    """Cut a right factor that comes from memory into blocks, and into up to `wanted` tasks or as many as C needs."""
    cdef const ThinProduct* t = &plan.first
    cdef Py_ssize_t row_bytes = t.columns * plan.kernels.itemsize, pieces = 1
    while (pieces < wanted and 2 * pieces * SHORTEST_RUN <= row_bytes) or t.rows * row_bytes > pieces * MOST_SUMS:
        pieces *= 2
    plan.column_block = min(t.columns, round_up(ceil_div(t.columns, pieces), plan.kernels.lanes))
    plan.column_blocks = ceil_div(t.columns, plan.column_block)
    plan.pitch = round_up(plan.column_block * plan.kernels.itemsize, LINE_BYTES)
    # Taller tiles prefetch for themselves, and have more sums to load and store between blocks.
    cdef Py_ssize_t shallowest = SHALLOWEST if t.rows <= 2 else 2 * SHALLOWEST
    plan.depth_block = min(<Py_ssize_t>MOST_DEPTH, max(shallowest, quotient(LEVEL1_BYTES // 2, plan.pitch)))


cdef inline void cut_into_tasks(ThinPlan* plan, Py_ssize_t items, double cost) noexcept nogil:
    """Cut the batch if that gives enough tasks, then the rows, then the columns, and only then K."""
    cdef const ThinProduct* t = &plan.first
    cdef Py_ssize_t wanted = 1, thinnest
    cdef bint streams = not plan.dots and right_bytes(t, plan.kernels.itemsize) > SMALL_RIGHT
    while wanted < MOST_TASKS and 2 * wanted * WORTH_A_TASK <= items * cost:
        wanted *= 2
    plan.batch_block = max(1, quotient(items, wanted))
    wanted = ceil_div(wanted, items)
    if plan.copies:  # each task makes a copy of its own
        wanted = min(wanted, 2 * ceil_div(t.rows, COPIED_ROWS))
    if not (streams and items == 1 and t.depth >= 4 * STEPS_A_ROW * t.rows):  # slices would each read only their part
        plan.row_block = min(t.rows, round_up(ceil_div(t.rows, wanted), 8 if plan.dots else 12))  # in whole tiles
    plan.row_blocks = ceil_div(t.rows, plan.row_block)
    if streams:
        cut_columns(plan, ceil_div(wanted, plan.row_blocks))
    if items == 1 and not plan.copies:
        thinnest = max(ceil_div(t.depth, ceil_div(wanted, plan.row_blocks * plan.column_blocks)), STEPS_A_ROW * t.rows)
        plan.slice_depth = min(t.depth, round_up(thinnest, plan.kernels.lanes))
        plan.slices = ceil_div(t.depth, plan.slice_depth)
    plan.tasks = ceil_div(items, plan.batch_block) * plan.row_blocks * plan.column_blocks * plan.slices


cdef bint plan_if_thin(Job job) noexcept:
    """If the job's product suits this path, make the job ready to run. Its context must have THIN_BYTES."""
    cdef Product* p = product_of(job)
    if p.accumulator > F64 or p.storage != NATIVE or p.m.rank > 1 or p.n.rank > 1 or p.k.rank > 1 or not (
        p.batch.size and p.m.size and p.n.size and p.k.size
    ):
        return False
    cdef ThinPlan* plan = <ThinPlan*>context_of(job)
    cdef ThinProduct* t = &plan.first
    cdef ThinPlan transposed
    cdef Py_ssize_t size = p.kernels.itemsize, items = p.batch.size
    cdef double cost = orient(plan, p, False), other
    if cost * items > TINY:
        other = orient(&transposed, p, True)
        if other < cost:
            plan[0], cost = transposed, other
        if not suits(plan, size):
            return False
    plan.kernels = thin_kernels[instruction_set()][p.accumulator]
    t.alpha, t.beta = &p.alpha, &p.beta
    plan.tasks = plan.row_blocks = plan.column_blocks = plan.slices = 1
    plan.batch_block, plan.row_block, plan.column_block, plan.slice_depth = items, t.rows, t.columns, t.depth
    plan.depth_block = MOST_DEPTH * (plan.kernels.lanes if plan.dots else 1)  # bounds a running sum's rounding error
    plan.pitch = ((t.depth if plan.dots else t.columns) * size + LINE_BYTES - 1) & -LINE_BYTES
    cost += START_ITEM
    if cost * items > WORTH_A_TASK:
        cut_into_tasks(plan, items, cost)
        job.threads = threads_for(cost * items / HALVES_A_NANOSECOND)
    plan.worker_bytes = 0
    if plan.copies:
        plan.worker_bytes = (t.columns if plan.dots else t.depth) * plan.pitch
    elif stages(plan, t):
        plan.worker_bytes = plan.row_block * plan.pitch
    p.context, job.runner, job.scratch_bytes = plan, run_thin, job.threads * plan.worker_bytes
    if plan.slices > 1:
        job.scratch_bytes += plan.slices * t.rows * round_up(t.columns * size, LINE_BYTES)
    return True


cdef inline bint stages(const ThinPlan* plan, const ThinProduct* t) noexcept nogil:
    """Whether the sums wait in scratch space between blocks of K, because C's columns lie apart."""
    return t.depth > plan.depth_block and t.c.across != plan.kernels.itemsize and not (plan.dots or plan.copies)


cdef inline void multiply(const ThinPlan* plan, const ThinProduct* t, char* scratch, const void* one) noexcept nogil:
    """Compute a task's part of one batch item."""
    cdef ThinKernel kernel = plan.kernels.along_depth if plan.dots else plan.kernels.along_columns
    if not plan.copies and t.depth <= plan.depth_block:
        kernel(t)
        return
    cdef ThinProduct block = t[0]
    cdef Matrix space = Matrix(scratch, plan.pitch, plan.kernels.itemsize), source
    if plan.copies and plan.dots:
        source = turned(t.right)
        block.right = turned(space)
        plan.kernels.copy(&space, &source, t.columns, t.depth)
    elif plan.copies:
        block.right = space
        plan.kernels.copy(&space, &t.right, t.depth, t.columns)
    cdef Py_ssize_t left = t.depth
    if stages(plan, t):
        block.c = space
    while left > plan.depth_block:
        block.depth = plan.depth_block
        kernel(&block)
        block.left, block.right = from_element(block.left, 0, block.depth), from_element(block.right, block.depth, 0)
        block.addend, block.beta, left = block.c, one, left - block.depth
    block.depth = left
    block.c = t.c
    kernel(&block)


cdef inline Py_ssize_t open_part(const ThinRun* run, ThinProduct* t, Py_ssize_t task) noexcept nogil:
    """Narrow the product to a task's rows, columns and steps. Return what is left of its number, which picks items."""
    cdef const ThinPlan* plan = run.plan
    cdef Py_ssize_t column = task % plan.column_blocks * plan.column_block
    task //= plan.column_blocks
    cdef Py_ssize_t row = task % plan.row_blocks * plan.row_block
    task //= plan.row_blocks
    cdef Py_ssize_t step = task % plan.slices * plan.slice_depth
    if plan.slices > 1:
        t.c, t.addend.data, t.alpha = from_element(run.partial, task * t.rows, 0), NULL, &run.product.one
        t.addend.across = 0
    t.rows, t.columns = min(plan.row_block, t.rows - row), min(plan.column_block, t.columns - column)
    t.depth = min(plan.slice_depth, t.depth - step)
    t.left, t.right = from_element(t.left, row, step), from_element(t.right, step, column)
    t.c = from_element(t.c, row, column)
    if t.addend.data != NULL:
        t.addend = from_element(t.addend, row, column)
    return task // plan.slices


cdef void multiply_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const ThinRun* run = <ThinRun*>state
    cdef const ThinPlan* plan = run.plan
    cdef const Axes* batch = &run.product.batch
    cdef ThinProduct part = plan.first
    cdef Py_ssize_t item = open_part(run, &part, task) * plan.batch_block, end, extent = inner_extent(batch)
    cdef Py_ssize_t stop = min(item + plan.batch_block, batch.size)
    cdef Py_ssize_t offsets[OPERANDS]
    cdef ThinProduct t = part
    cdef int i
    while item < stop:
        locate(batch, item, offsets)
        end = min(stop, (quotient(item, extent) + 1) * extent)
        while item < end:
            t.left.data, t.right.data = part.left.data + offsets[plan.left], part.right.data + offsets[plan.right]
            t.c.data = part.c.data + offsets[<int>C]
            if part.addend.data != NULL:
                t.addend.data = part.addend.data + offsets[<int>ADDEND]
            multiply(plan, &t, run.scratch + worker * plan.worker_bytes, &run.product.one)
            for i in range(OPERANDS):
                offsets[i] += inner_stride(batch, i)
            item += 1


cdef void add_slices(const ThinRun* run) noexcept nogil:
    """Each row of C is a row of ones times that row of every slice."""
    cdef const ThinProduct* whole = &run.plan.first
    cdef ThinProduct t = whole[0]
    cdef Py_ssize_t row
    t.rows, t.depth, t.left = 1, run.plan.slices, Matrix(<char*>&run.product.one, 0, 0)
    for row in range(whole.rows):
        t.right = Matrix(from_element(run.partial, row, 0).data, whole.rows * run.partial.down, run.partial.across)
        t.c = from_element(whole.c, row, 0)
        if t.addend.data != NULL:
            t.addend = from_element(whole.addend, row, 0)
        run.plan.kernels.along_columns(&t)


cdef bint run_thin(void* state, char* scratch, int threads) noexcept nogil:
    cdef const Product* p = <Product*>state
    cdef const ThinPlan* plan = <ThinPlan*>p.context
    if plan.tasks == 1 and p.batch.size == 1:
        multiply(plan, &plan.first, scratch, &p.one)
        return True
    cdef Py_ssize_t size = plan.kernels.itemsize
    cdef ThinRun run
    run.product, run.plan, run.scratch = p, plan, scratch
    run.partial = Matrix(scratch + threads * plan.worker_bytes, round_up(plan.first.columns * size, LINE_BYTES), size)
    run_tasks(multiply_task, &run, plan.tasks, threads)
    if plan.slices > 1:
        add_slices(&run)
    return True


if sizeof(ThinPlan) > THIN_BYTES:
    raise ImportError("THIN_BYTES is too small")
