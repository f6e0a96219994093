"""Reductions other than plain sums, over any axes of an array with any strides: extremes, counts, norms, variances.

A tile has some lines from one axis that is kept, and their positions along one that is not. A kernel gives each line's
totals, which merge with those of the tiles before, in double precision. Where there are few lines, the tiles that feed
them are cut into slices for the threads, by shape alone. Sums of powers are not rescaled: a job declines if they leave
the range of their type.
"""

cimport numpy as cnp
from libc.float cimport DBL_EPSILON, DBL_MAX, DBL_MIN, FLT_EPSILON, FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, fabs, pow, sqrt
from libc.stdint cimport int64_t
from libc.stdlib cimport labs
from libc.string cimport memset

from microtorch._kernels.arrays cimport MOST_AXES, ceil_div, quotient
from microtorch._kernels.elementwise.compiled cimport Plane
from microtorch._kernels.elementwise.walks cimport (
    BOOL, FLOAT32, FLOAT64, INT32, INT64, OTHER, Conversion, Dimension, WalkTile, Walk, add_array, arrange, is_float,
    load_plane, locate_tile, start_walk, storage_of, store_plane, turned,
)
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.reducing.lines cimport LineBlock, LineKernel, conversion_of, new_stored, working_storage
from microtorch._kernels.runtime cimport TASKS_A_THREAD, instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "reducing/folds.h" nogil:
    enum:
        MOST_FOLDED

    ctypedef enum FoldKind:
        EXTREME, NONZEROS, NONZERO_BYTES, NUMBER_SUM, MAGNITUDE_SUM, SQUARE_SUM, POWER_SUM, PRODUCT, SPREAD
        GRADIENT_SUMS, INTEGER_EXTREME, INTEGER_NONZEROS, INTEGER_SUM, INTEGER_PRODUCT, FOLD_KINDS

    ctypedef struct FoldTotals:
        double of[3][MOST_FOLDED]

    ctypedef struct FoldSettings:
        FoldKind kind
        int smallest, of_magnitudes, locates
        double order, first_position, position_step
        FoldTotals* totals

    ctypedef struct FoldKernels:
        LineKernel fold[FOLD_KINDS]
        void (*merge)(FoldKind, FoldTotals*, double, const FoldTotals*, double, Py_ssize_t) noexcept nogil

    const FoldKernels* fold_kernels[3][2]

cdef enum:
    FEW = 8  # lines or positions, which fill no vector
    SHORT_LINE = 32  # positions, which take less time than joining a vector's lanes does
    SHORT_RUN = 128  # positions: shorter runs of one line are gathered into a long one
    TILE_ELEMENTS = 1 << 14  # enough to hide the cost of finding a tile and merging its totals
    CACHED_ELEMENTS = 1 << 12  # what is read twice, or from a buffer, should stay in the level 1 cache
    LEAST_DEPTH = 32  # positions that lines which lie across take in, before their totals are merged
    MOST_SLICES = 16  # where there are fewer tiles of results than this, their terms are shared out as well
    WORTH_A_SLICE = 1 << 15  # terms, which take a few microseconds

cdef enum Verdict:  # what is made of a count
    THE_COUNT, ANY, ALL

cdef struct Fold:
    Walk walk  # of the inputs, then the results, then the positions for an extreme that is located
    FoldSettings settings
    LineKernel kernel
    const FoldKernels* merging
    Conversion conversions[5]
    int inputs, results
    Verdict verdict
    bint takes_root
    bint across, joins  # a tile's columns are lines; or its rows are runs of one line, and not lines
    double terms, divisor
    Py_ssize_t pieces, slices, share, buffer_bytes

cdef struct FoldSlice:
    FoldTotals totals
    double terms

cdef struct RunningFold:
    const Fold* plan
    char* scratch
    bint declined  # tasks only ever set this, so they need no lock


cdef inline Py_ssize_t lines_in(const Fold* p, const WalkTile* tile) noexcept nogil:
    return tile.columns if p.across else 1 if p.joins else tile.rows


cdef inline Plane line_starts(const Fold* p, const WalkTile* tile, int operand) noexcept nogil:
    """One row with an element for each line, of an operand that has no more."""
    cdef Plane plane = tile.planes[operand]
    return Plane(plane.data, 0, p.walk.itemsize[operand] if p.joins else plane.step if p.across else plane.pitch)


cdef inline bint needs_buffer(const Fold* p, int operand) noexcept nogil:
    cdef const Dimension* columns = &p.walk.axes[p.walk.column_axis]
    return p.joins or p.conversions[operand].storage != p.conversions[operand].working or (
        columns.extent > 1 and columns.stride[operand] != p.walk.itemsize[operand]
    )


cdef Py_ssize_t fold_tile(const Fold* p, const WalkTile* tile, FoldTotals* totals, char* buffers) noexcept nogil:
    """Find the totals of a tile's lines, and return how many terms each has."""
    cdef FoldSettings settings = p.settings
    cdef double centres[MOST_FOLDED]
    cdef LineBlock block
    cdef Plane plane
    cdef int i
    block.lines, block.across, block.settings, settings.totals = lines_in(p, tile), p.across, &settings, totals
    block.length = tile.rows if p.across else tile.rows * tile.columns if p.joins else tile.columns
    for i in range(min(p.inputs, 2)):
        plane = tile.planes[i]
        if needs_buffer(p, i):
            plane = load_plane(
                plane, tile.rows, tile.columns, p.conversions[i], buffers + (i + 1) * p.buffer_bytes, buffers
            )
        block.planes[i] = turned(plane) if p.across else plane
    if p.inputs == 3:
        plane = load_plane(line_starts(p, tile, 2), 1, block.lines, p.conversions[2], <char*>centres, NULL)
        block.planes[2] = turned(plane)
    if settings.locates:
        plane = tile.planes[p.walk.operands - 1]
        settings.first_position, settings.position_step = <size_t>plane.data, plane.pitch if p.across else plane.step
    p.kernel(&block)
    return block.length


cdef inline bint is_in_range(const Fold* p, double powers) noexcept nogil:
    """Whether no power overflowed, and none that underflowed would have counted."""
    if p.conversions[0].working == FLOAT32:
        return powers == 0 or p.terms * (FLT_MIN / FLT_EPSILON) <= powers <= FLT_MAX
    return powers == 0 or p.terms * (DBL_MIN / DBL_EPSILON) <= powers <= DBL_MAX


cdef bint finish(const Fold* p, FoldTotals* totals, Py_ssize_t lines) noexcept nogil:
    """Turn totals into results, in double or int64."""
    cdef double* first = totals.of[0]
    cdef double* second = totals.of[1]
    cdef double* third = totals.of[2]
    cdef int64_t* whole = <int64_t*>first
    cdef FoldKind kind = p.settings.kind
    cdef double value, offset, mean, order = p.settings.order
    cdef Py_ssize_t j
    if kind == EXTREME or kind == INTEGER_EXTREME:
        for j in range(lines if p.settings.smallest else 0):
            if kind == EXTREME:
                first[j] = -first[j]
            else:
                whole[j] = ~whole[j]
        for j in range(lines if kind == EXTREME and p.conversions[1].working == INT64 else 0):
            whole[j] = <int64_t>first[j]
        for j in range(lines if p.settings.locates else 0):
            (<int64_t*>second)[j] = <int64_t>second[j]
    elif kind == NONZEROS or kind == NONZERO_BYTES or kind == INTEGER_NONZEROS:
        for j in range(lines):
            value = first[j]
            whole[j] = <int64_t>value if p.verdict == THE_COUNT else value > 0 if p.verdict == ANY else value == p.terms
    elif kind == SQUARE_SUM or kind == POWER_SUM:
        for j in range(lines):
            value = first[j]
            if value == value and not is_in_range(p, value):
                return False
            first[j] = sqrt(value) if kind == SQUARE_SUM else pow(value, 1 / order)
            if kind == POWER_SUM and p.conversions[0].working == FLOAT64 and DBL_MIN < first[j] < INFINITY:
                first[j] += first[j] * (value / pow(first[j], order) - 1) / order  # makes up for rounding 1 / order
    elif kind == SPREAD:
        for j in range(lines):
            if not is_in_range(p, third[j]):
                return False
            offset = second[j] / p.terms
            value, mean = max(third[j] - second[j] * offset, 0.0) / p.divisor, first[j] + offset
            mean = <float>mean if p.conversions[0].working == FLOAT32 else mean
            first[j], second[j], third[j] = sqrt(value) if p.takes_root else value, mean, (first[j] - mean) + offset
    return True


cdef bint store_results(const Fold* p, Py_ssize_t kept, FoldTotals* totals) noexcept nogil:
    cdef double staging[MOST_FOLDED]
    cdef WalkTile tile
    cdef int i
    locate_tile(&p.walk, kept * p.walk.summed_tiles, &tile)
    cdef Py_ssize_t lines = lines_in(p, &tile)
    if not finish(p, totals, lines):
        return False
    for i in range(p.inputs, p.inputs + p.results):
        place = line_starts(p, &tile, i)
        store_plane(place, 1, lines, p.conversions[i], <char*>totals.of[i - p.inputs], <char*>staging)
    return True


cdef inline Py_ssize_t slice_bytes(const Fold* p) noexcept nogil:
    """Where terms are sliced, each piece's totals wait at the start of the scratch space."""
    return (p.pieces * sizeof(FoldSlice) + 63) & -64 if p.slices > 1 else 0


cdef inline void clear_ends(FoldTotals* totals, Py_ssize_t lines) noexcept nogil:
    """Merging takes whole vectors, and leftover bits that look like denormal numbers would slow it."""
    cdef int i
    for i in range(3):
        memset(&totals.of[i][(lines - 1) & -FEW], 0, FEW * sizeof(double))


cdef void fold_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    """A piece is one slice of the tiles that feed the same totals."""
    cdef RunningFold* running = <RunningFold*>state
    cdef const Fold* p = running.plan
    cdef char* buffers = running.scratch + slice_bytes(p) + worker * 3 * p.buffer_bytes
    cdef Py_ssize_t piece, kept, part, number, terms, length = p.walk.summed_tiles
    cdef FoldSlice own
    cdef FoldSlice* so_far
    cdef FoldTotals more
    cdef WalkTile tile
    for piece in range(task * p.share, min((task + 1) * p.share, p.pieces)):
        kept = quotient(piece, p.slices)
        part, so_far = piece - kept * p.slices, <FoldSlice*>running.scratch + piece if p.slices > 1 else &own
        so_far.terms = 0
        for number in range(quotient(part * length, p.slices), quotient((part + 1) * length, p.slices)):
            locate_tile(&p.walk, kept * length + number, &tile)
            if so_far.terms == 0:
                if length > 1:
                    clear_ends(&so_far.totals, lines_in(p, &tile))
                    clear_ends(&more, lines_in(p, &tile))
                so_far.terms = fold_tile(p, &tile, &so_far.totals, buffers)
                continue
            terms = fold_tile(p, &tile, &more, buffers)
            p.merging.merge(p.settings.kind, &so_far.totals, so_far.terms, &more, terms, lines_in(p, &tile))
            so_far.terms += terms
        if p.slices == 1 and not store_results(p, kept, &so_far.totals):
            running.declined = True
            return


cdef bint run_fold(void* state, char* scratch, int threads) noexcept nogil:
    cdef const Fold* p = <Fold*>state
    cdef RunningFold running = RunningFold(p, scratch, False)
    cdef Py_ssize_t kept, part
    cdef FoldSlice* slices
    cdef WalkTile tile
    run_tasks(fold_task, &running, ceil_div(p.pieces, p.share), threads)
    for kept in range(p.pieces // p.slices if p.slices > 1 else 0):
        slices = <FoldSlice*>scratch + kept * p.slices
        locate_tile(&p.walk, kept * p.walk.summed_tiles, &tile)
        for part in range(1, p.slices):
            p.merging.merge(
                p.settings.kind, &slices.totals, slices.terms, &slices[part].totals, slices[part].terms,
                lines_in(p, &tile),
            )
            slices.terms += slices[part].terms
        running.declined |= not store_results(p, kept, &slices.totals)
    return not running.declined


cdef int innermost(Walk* walk, bint summed, int excluded) noexcept:
    """Of the axes that are summed, or are not, the innermost that fills a vector, or else the longest.

    If there is none, the walk gains one of extent 1.
    """
    cdef int d, found = -1
    for d in range(walk.rank - 1, -1, -1):
        if walk.axes[d].summed == summed and d != excluded and (
            found < 0 or walk.axes[found].extent < min(<Py_ssize_t>FEW, walk.axes[d].extent)
        ):
            found = d
    if found < 0:
        found, walk.rank = walk.rank, walk.rank + 1
        memset(&walk.axes[found], 0, sizeof(Dimension))
        walk.axes[found].extent, walk.axes[found].summed = 1, summed
    return found


cdef inline size_t distance(const Dimension* axis) noexcept:
    """An axis along which the first input repeats counts as its outermost."""
    return <size_t>labs(axis.stride[0]) - 1


cdef void choose_axes(Fold* p) noexcept:
    cdef int line = innermost(&p.walk, False, -1), position = innermost(&p.walk, True, -1)
    cdef int run = innermost(&p.walk, True, position)
    cdef Py_ssize_t lines = p.walk.axes[line].extent, length = p.walk.axes[position].extent
    p.across = lines >= FEW and distance(&p.walk.axes[line]) < distance(&p.walk.axes[position])
    p.joins = not (p.across or p.settings.locates) and length < SHORT_RUN <= length * p.walk.axes[run].extent
    p.across |= not p.joins and length < SHORT_LINE and lines >= FEW
    p.walk.row_axis = position if p.across else run if p.joins else line
    p.walk.column_axis = line if p.across else position


cdef void share_out(Job job) noexcept:
    """Choose the tiles, the buffers and the threads."""
    cdef Fold* p = <Fold*>job.state
    cdef Dimension* rows = &p.walk.axes[p.walk.row_axis]
    cdef Dimension* columns = &p.walk.axes[p.walk.column_axis]
    cdef bint buffered = needs_buffer(p, 0) or (p.inputs > 1 and needs_buffer(p, 1))
    cdef Py_ssize_t capacity = CACHED_ELEMENTS if buffered else TILE_ELEMENTS, widest = capacity
    cdef int d
    if p.across:
        widest = quotient(capacity, min(<Py_ssize_t>LEAST_DEPTH, rows.extent))
        widest = min(<Py_ssize_t>MOST_FOLDED, widest & -SHORT_LINE)
    elif buffered and distance(rows) < distance(columns):
        widest = quotient(capacity, min(<Py_ssize_t>FEW, rows.extent))  # a transposing copy takes several lines at once
    elif p.settings.kind == SPREAD or p.settings.locates:
        widest = CACHED_ELEMENTS
    for d in range(p.walk.rank):
        p.walk.axes[d].block = 1
    columns.block = min(columns.extent, widest)
    rows.block = min(rows.extent, quotient(capacity, columns.block), capacity if rows.summed else MOST_FOLDED)
    p.buffer_bytes = (8 * rows.block * columns.block + 63) & -64 if buffered else 0
    p.pieces = p.slices = p.walk.summed_tiles = 1
    for d in range(p.walk.rank):
        p.walk.axes[d].blocks = ceil_div(p.walk.axes[d].extent, p.walk.axes[d].block)
        p.walk.summed_tiles *= p.walk.axes[d].blocks if p.walk.axes[d].summed else 1
        p.pieces *= 1 if p.walk.axes[d].summed else p.walk.axes[d].blocks
    while p.pieces < MOST_SLICES and 2 * p.slices <= p.walk.summed_tiles and p.pieces * WORTH_A_SLICE < p.walk.size:
        p.pieces, p.slices = 2 * p.pieces, 2 * p.slices
    # A core takes in a cache line in about two nanoseconds, a result takes as long, and a power ten.
    cdef double nanoseconds = 10 if p.settings.kind == POWER_SUM else p.conversions[0].working_size / 32.0
    job.threads = threads_for(p.walk.size * (nanoseconds * (1 + buffered) + 2 / p.terms))
    p.share = ceil_div(p.pieces, 1 if job.threads == 1 else TASKS_A_THREAD * job.threads)
    job.scratch_bytes = slice_bytes(p) + job.threads * 3 * p.buffer_bytes


cdef Job fold_job(FoldSettings settings, tuple inputs, axes, bint keepdims, int working, int results, int storage):
    """A job with so many results, of which all but an extreme's positions have this storage."""
    cdef cnp.ndarray x = inputs[0], out
    cdef Py_ssize_t shape[MOST_AXES]
    cdef Py_ssize_t stride = 1
    cdef int d, i, rank = 0, operand
    if storage_of(x) == OTHER or not 0 < cnp.PyArray_SIZE(x) < 2.0 ** 53:
        return None
    cdef Job job = new_job(run_fold, sizeof(Fold) + (x.ndim + 5) * sizeof(Dimension), None)
    cdef Fold* p = <Fold*>job.state
    p.inputs, p.results, p.terms, p.verdict = len(inputs), results, 1, THE_COUNT
    start_walk(&p.walk, <Dimension*>(p + 1), x.ndim, <Py_ssize_t*>x.shape)
    for d in axes:
        if not 0 <= d < x.ndim or p.walk.axes[d].summed:
            raise ValueError(f"cannot reduce axes {axes} of {x.ndim}")
        p.walk.axes[d].summed, p.terms = True, p.terms * x.shape[d]
    for d in range(x.ndim):
        if keepdims or not p.walk.axes[d].summed:
            shape[rank] = 1 if p.walk.axes[d].summed else x.shape[d]
            rank += 1
    for i in range(p.inputs):
        add_array(&p.walk, inputs[i])
        p.conversions[i] = conversion_of(inputs[i], working)

    outs = []
    for operand in range(p.inputs, p.inputs + results):
        out, i = new_stored(rank, shape, x, INT64 if settings.locates and outs else storage), 0
        for d in range(x.ndim):
            p.walk.axes[d].stride[operand] = 0 if p.walk.axes[d].summed else out.strides[i]
            i += keepdims or not p.walk.axes[d].summed
        p.walk.data[operand], p.walk.itemsize[operand] = out.data, cnp.PyArray_ITEMSIZE(out)
        p.conversions[operand] = conversion_of(out, FLOAT64 if is_float(storage_of(out)) else INT64)
        outs.append(out)
    operand = p.inputs + results
    p.walk.operands = operand + settings.locates
    if settings.locates:  # an operand at address 0 with one byte an element, whose addresses are then the positions
        p.walk.data[operand], p.walk.itemsize[operand] = NULL, 1
        for d in range(x.ndim - 1, -1, -1):
            p.walk.axes[d].stride[operand] = stride if p.walk.axes[d].summed else 0
            stride *= x.shape[d] if p.walk.axes[d].summed else 1
    job.result = outs[0] if results == 1 else tuple(outs)
    job.held, p.settings = (inputs, outs), settings

    arrange(&p.walk, 0)
    choose_axes(p)
    if settings.kind == NONZEROS and p.walk.itemsize[0] == 1 and not p.across:
        p.settings.kind, p.conversions[0].working, p.conversions[0].working_size = NONZERO_BYTES, storage_of(x), 1
    p.kernel = fold_kernels[instruction_set()][working != FLOAT32].fold[<int>p.settings.kind]
    p.merging = fold_kernels[instruction_set()][1]
    share_out(job)
    return job


cdef inline FoldSettings plainly(FoldKind kind) noexcept:
    return FoldSettings(kind, False, False, False, 0, 0, 0, NULL)


cdef inline int exact_working(int storage) noexcept:
    """The narrowest working type that holds every number of this storage."""
    return storage if storage == INT64 or storage == FLOAT64 else FLOAT64 if storage == INT32 else FLOAT32


cdef Job extreme_job(cnp.ndarray x, axes, bint keepdims, bint smallest, bint locates):
    cdef int storage = storage_of(x)
    cdef FoldSettings settings = plainly(INTEGER_EXTREME if storage == INT64 else EXTREME)
    settings.smallest, settings.locates = smallest, locates
    return fold_job(settings, (x,), axes, keepdims, exact_working(storage), 1 + locates, storage)


cdef Job count_job(cnp.ndarray x, axes, bint keepdims, Verdict verdict):
    cdef int working = exact_working(storage_of(x))
    cdef FoldSettings settings = plainly(INTEGER_NONZEROS if working == INT64 else NONZEROS)
    cdef Job job = fold_job(settings, (x,), axes, keepdims, working, 1, INT64 if verdict == THE_COUNT else BOOL)
    if job is not None:
        (<Fold*>job.state).verdict = verdict
    return job


def reduce(cnp.ndarray x not None, axes, bint keepdims, str how not None):
    """Prepare the reference backend's method of this name, as the functions below do."""
    cdef int storage = storage_of(x), working = working_storage(storage)
    if how == "max" or how == "min":
        return extreme_job(x, axes, keepdims, how == "min", False)
    if how == "any" or how == "all":
        return count_job(x, axes, keepdims, ANY if how == "any" else ALL)
    if how == "count" or (how == "sum" and storage == BOOL):
        return count_job(x, axes, keepdims, THE_COUNT)
    if working == INT64 and (how == "sum" or how == "prod"):
        kind = INTEGER_SUM if how == "sum" else INTEGER_PRODUCT
        return fold_job(plainly(kind), (x,), axes, keepdims, INT64, 1, INT64)
    if working != INT64 and (how == "nansum" or how == "prod"):
        return fold_job(plainly(PRODUCT if how == "prod" else NUMBER_SUM), (x,), axes, keepdims, working, 1, storage)
    return None


def extreme(cnp.ndarray x not None, axes, bint keepdims, bint largest):
    return extreme_job(x, axes, keepdims, not largest, True)


def norm(cnp.ndarray x not None, axes, bint keepdims, double order):
    cdef int working = working_storage(storage_of(x))
    cdef FoldSettings settings = plainly(
        SQUARE_SUM if order == 2 else MAGNITUDE_SUM if order == 1 else EXTREME if fabs(order) == INFINITY else POWER_SUM
    )
    settings.order, settings.of_magnitudes, settings.smallest = order, True, order < 0
    if working == INT64 or order == 0:
        return None
    if working == FLOAT32:
        settings.order = <float>order  # the root must undo the very power that was taken
    return fold_job(settings, (x,), axes, keepdims, working, 1, working)


def variance(cnp.ndarray x not None, axes, bint keepdims, double divisor, bint root):
    cdef int working = working_storage(storage_of(x))
    cdef Job job = None if working == INT64 else fold_job(plainly(SPREAD), (x,), axes, keepdims, working, 3, working)
    if job is not None:
        (<Fold*>job.state).divisor, (<Fold*>job.state).takes_root = divisor, root
    return job


def gradient_sums(cnp.ndarray grad not None, cnp.ndarray x not None, cnp.ndarray centre not None, axes):
    """Prepare the sums of `grad` and of `grad * (x - centre)`, in the centre's shape: the axes are kept, at size 1."""
    cdef int working = working_storage(storage_of(x))
    if working == INT64 or not is_float(storage_of(grad)) or storage_of(centre) != working:
        return None
    return fold_job(plainly(GRADIENT_SUMS), (x, grad, centre), axes, True, working, 2, working)
