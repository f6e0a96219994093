"""Products of matrices that are picked from stacks: each link adds `a[i] @ b[j]` to `out[o]`.

The links are sorted into groups, and each group is one product on the dense tiles, whose tables of offsets do the
picking. Links that share a result lie end to end along K, as the blocks of a sparse row do. Where each has a result of
its own, those that share a matrix of B lie end to end along M, as the rows that are routed to one expert do.

K is cut at fixed places, and a tile sums in order of K. So the other cuts, which suit the threads, change no result.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from microtorch._kernels.arrays cimport F32, ceil_div, quotient, real_type, round_up
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.products.blocks cimport count_in, panel_width
from microtorch._kernels.products.dense cimport kernels_for
from microtorch._kernels.products.driver cimport Scalar
from microtorch._kernels.products.micro cimport NATIVE, TILE_ROWS, GemmKernels, Tile
from microtorch._kernels.runtime cimport TASKS_A_THREAD, run_tasks, threads_for

cnp.import_array()

cdef enum:
    DEPTH = 256  # steps of K at a time. A panel of AVX2's tiles then takes half of the level 1 cache
    MOST_ROWS = 576  # in a task: enough to repay packing its columns of B
    MOST_COLUMNS = 256  # in a task, whose packed columns stay in the level 2 cache
    BAND = 48  # rows of A that are packed at once: a multiple of every tile's height and vector length
    LINE = 64
    A_NANOSECOND = 32  # multiply-adds, for choosing between one thread and all

cdef struct PickedStack:
    char* data
    Py_ssize_t count, item, down, across  # the strides, in bytes, between matrices, rows and columns
    const int64_t* index  # the matrix that each link picks. Null stands for the link's own number

cdef struct Piece:  # some rows of a group's product
    Py_ssize_t group, row, rows

cdef struct Linked:
    const GemmKernels* kernels
    PickedStack a, b, out
    Scalar one
    Py_ssize_t links, groups, m, n, k, column_block, column_blocks, band_at, worker_bytes
    bint sums, packs_left
    # These lie in the scratch space of each run.
    char* workers
    Py_ssize_t* starts  # of each group, in `order`
    Py_ssize_t* order  # the links, by group
    Piece* pieces


cdef inline Py_ssize_t picked(const PickedStack* stack, Py_ssize_t link) noexcept nogil:
    return link if stack.index == NULL else stack.index[link]


cdef void list_axis(
    Py_ssize_t* table, const PickedStack* stack, const Py_ssize_t* links, Py_ssize_t length, Py_ssize_t stride,
    Py_ssize_t first, Py_ssize_t count,
) noexcept nogil:
    """List the offsets along an axis on which the links' matrices, each of this length, lie end to end."""
    if count == 0:
        return
    cdef Py_ssize_t link = quotient(first, length), at = first - link * length, start, i, j = 0
    while j < count:
        start = picked(stack, links[link]) * stack.item
        for i in range(at, min(length, at + count - j)):
            table[j] = start + i * stride
            j += 1
        link, at = link + 1, 0


cdef void multiply_band(
    const GemmKernels* kernels, const Tile* corner, Py_ssize_t rows, Py_ssize_t columns, bint adjacent
) noexcept nogil:
    """Run the tiles over packed panels. With several, a tile's rows stay in the level 1 cache while all pass."""
    cdef Tile tile = corner[0]
    cdef Py_ssize_t width = quotient(tile.b_step, kernels.itemsize), tall, j, vectors
    cdef bint sweeps = kernels.sweep[0] != NULL
    while rows:
        tall = rows if sweeps and (columns <= width or rows <= TILE_ROWS + 2) else min(rows, <Py_ssize_t>TILE_ROWS)
        j = 0
        while j < columns:
            tile.columns, tile.c = min(width, columns - j), corner.c + j * kernels.itemsize
            tile.b, tile.addend = corner.b + j * tile.depth * kernels.itemsize, tile.c if corner.addend else NULL
            vectors = kernels.vectors - 1 if tile.columns == panel_width(kernels) else (
                quotient(tile.columns - 1, kernels.lanes)
            )
            if sweeps:
                kernels.sweep[vectors](&tile, tall, adjacent)
            else:
                kernels.tile[tall - 1][vectors](&tile)
            j += width
        tile.a_rows, tile.c_rows, tile.addend_rows = tile.a_rows + tall, tile.c_rows + tall, tile.addend_rows + tall
        rows -= tall


cdef void multiply_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Linked* p = <Linked*>state
    cdef const GemmKernels* kernels = p.kernels
    cdef Py_ssize_t a_rows[MOST_ROWS]
    cdef Py_ssize_t c_rows[MOST_ROWS]
    cdef Py_ssize_t b_columns[MOST_COLUMNS]
    cdef Py_ssize_t band_rows[BAND]
    cdef Py_ssize_t a_steps[DEPTH]
    cdef Py_ssize_t b_steps[DEPTH]
    cdef Py_ssize_t band_steps[DEPTH]
    cdef Piece piece = p.pieces[quotient(task, p.column_blocks)]
    cdef const Py_ssize_t* links = p.order + p.starts[piece.group]
    cdef Py_ssize_t size = kernels.itemsize, lanes = kernels.lanes, step = 0, row, rows, i
    cdef Py_ssize_t column = task % p.column_blocks * p.column_block, columns = min(p.column_block, p.n - column)
    cdef Py_ssize_t depth = p.k * (p.starts[piece.group + 1] - p.starts[piece.group] if p.sums else 1)
    cdef Py_ssize_t width = min(panel_width(kernels), round_up(columns, lanes))
    cdef char* panels = p.workers + worker * p.worker_bytes
    cdef const char* a = p.a.data
    cdef const char* b = p.b.data + column * p.b.across
    cdef Tile tile
    tile.b, tile.b_step, tile.c = panels, width * size, p.out.data + column * size
    tile.alpha, tile.beta, tile.addend_repeats = &p.one, &p.one, False
    if p.sums:
        a, tile.c = a + piece.row * p.a.down, tile.c + piece.group * p.out.item + piece.row * p.out.down
        count_in(p.a.down, piece.rows, a_rows)
        count_in(p.out.down, piece.rows, c_rows)
    else:
        list_axis(a_rows, &p.a, links, p.m, p.a.down, piece.row, piece.rows)
        list_axis(c_rows, &p.out, links, p.m, p.out.down, piece.row, piece.rows)
    count_in(p.b.across, columns, b_columns)
    count_in(lanes * size, DEPTH if p.packs_left else 0, band_steps)

    while step == 0 or step < depth:  # once even for an empty sum
        tile.depth, tile.addend = min(<Py_ssize_t>DEPTH, depth - step), tile.c if step else NULL
        if p.sums:
            list_axis(a_steps, &p.a, links, p.k, p.a.across, step, tile.depth)
        else:
            for i in range(tile.depth):
                a_steps[i] = (step + i) * p.a.across
        list_axis(b_steps, &p.b, links, p.k, p.b.down, step, tile.depth)
        kernels.pack[<int>NATIVE](panels, b, b_columns, columns, b_steps, tile.depth, width)
        row = 0
        while row < piece.rows:
            rows, tile.a, tile.a_rows, tile.a_steps = piece.rows - row, a, &a_rows[row], a_steps
            tile.c_rows = tile.addend_rows = &c_rows[row]
            if p.packs_left:
                rows, tile.a = min(rows, <Py_ssize_t>BAND), panels + p.band_at
                kernels.pack[<int>NATIVE](panels + p.band_at, a, tile.a_rows, rows, a_steps, tile.depth, lanes)
                for i in range(rows):
                    band_rows[i] = ((i & -lanes) * tile.depth + (i & (lanes - 1))) * size
                tile.a_rows, tile.a_steps = band_rows, band_steps
            multiply_band(kernels, &tile, rows, columns, not (p.sums or p.packs_left) and p.a.across == size)
            row += rows
        step += DEPTH


cdef bint is_in_range(const PickedStack* stack, Py_ssize_t links) noexcept nogil:
    cdef Py_ssize_t link
    for link in range(links):
        if not 0 <= picked(stack, link) < stack.count:
            return False
    return True


cdef void sort_links(Linked* p, const PickedStack* by) noexcept nogil:
    """A counting sort, which keeps the links of a group in their order."""
    cdef Py_ssize_t link, group
    memset(p.starts, 0, (p.groups + 2) * sizeof(Py_ssize_t))
    for link in range(p.links):
        p.starts[picked(by, link) + 2] += 1
    for group in range(p.groups):
        p.starts[group + 2] += p.starts[group + 1]
    for link in range(p.links):
        group = picked(by, link)
        p.order[p.starts[group + 1]] = link
        p.starts[group + 1] += 1


cdef Py_ssize_t list_pieces(Linked* p) noexcept nogil:
    """Cut the groups' products into equal pieces, and count them. Sums that read the same rows of A come together."""
    cdef Py_ssize_t count = 0, group, height, bands, share, band, place
    for group in range(p.groups):
        height = p.m * (1 if p.sums else p.starts[group + 1] - p.starts[group])
        if height:
            share = round_up(ceil_div(height, ceil_div(height, MOST_ROWS)), TILE_ROWS)
            bands = ceil_div(height, share)
            for band in range(bands):
                place = band * p.groups + group if p.sums else count + band
                p.pieces[place] = Piece(group, band * share, min(share, height - band * share))
            count += bands
    return count


cdef bint run_linked(void* state, char* scratch, int threads) noexcept nogil:
    cdef Linked p = (<Linked*>state)[0]
    if not (is_in_range(&p.a, p.links) and is_in_range(&p.b, p.links) and is_in_range(&p.out, p.links)):
        return False
    p.workers, p.starts = scratch, <Py_ssize_t*>(scratch + threads * p.worker_bytes)
    p.order = p.starts + p.groups + 2
    p.pieces = <Piece*>(p.order + p.links)
    sort_links(&p, &p.out if p.sums else &p.b)
    run_tasks(multiply_task, &p, list_pieces(&p) * p.column_blocks, threads)
    return True


cdef PickedStack stack_of(cnp.ndarray x, cnp.ndarray index, Py_ssize_t links, cnp.ndarray like) except *:
    if x.ndim != 3 or cnp.PyArray_TYPE(x) != cnp.PyArray_TYPE(like):
        raise ValueError(f"expected stacks of matrices of {like.dtype}")
    if index is not None and not (
        cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(index), cnp.NPY_INT64) and cnp.PyArray_IS_C_CONTIGUOUS(index)
        and cnp.PyArray_SIZE(index) == links
    ):
        raise ValueError(f"expected {links} adjacent indices of int64")
    cdef PickedStack stack
    stack.data, stack.count, stack.index = x.data, x.shape[0], NULL if index is None else <int64_t*>index.data
    stack.item, stack.down, stack.across = x.strides[0], x.strides[1], x.strides[2]
    return stack


def multiply(
    cnp.ndarray a not None, cnp.ndarray a_index, cnp.ndarray b not None, cnp.ndarray b_index,
    cnp.ndarray out not None, cnp.ndarray out_index,
):
    """Prepare to fill `out`, whose columns are adjacent. An index that is out of range makes the job decline."""
    if real_type(out) < 0 or not cnp.PyArray_SIZE(out):
        return None
    cdef Job job = new_job(run_linked, sizeof(Linked), (a, a_index, b, b_index, out, out_index))
    cdef Linked* p = <Linked*>job.state
    p.kernels, p.sums = kernels_for(real_type(out)), out_index is not None
    p.links = len(out_index if p.sums else out)
    p.a, p.b = stack_of(a, a_index, p.links, out), stack_of(b, b_index, p.links, out)
    p.out = stack_of(out, out_index, p.links, out)
    p.m, p.k, p.n, p.groups = out.shape[1], a.shape[2], out.shape[2], p.out.count if p.sums else p.b.count
    cdef Py_ssize_t size = p.kernels.itemsize, width = panel_width(p.kernels)
    if (a.shape[1], b.shape[1], b.shape[2]) != (p.m, p.k, p.n) or (p.n > 1 and p.out.across != size):
        raise ValueError("the matrices do not suit one another")
    if real_type(out) == F32:
        p.one.f32 = 1
    else:
        p.one.f64 = 1
    job.threads, job.result = threads_for(<double>p.links * (p.m + TILE_ROWS) * p.k * p.n / A_NANOSECOND), out

    # Steps that take a cache line each are worth packing if several panels will meet them.
    p.packs_left = p.m > 1 and p.a.down == size and (p.k == 1 or p.a.across > 2 * LINE) and p.n > 4 * width
    cdef Py_ssize_t rows = p.m * (p.groups if p.sums else p.links)
    cdef Py_ssize_t wanted = ceil_div(TASKS_A_THREAD * job.threads, max(p.groups, rows // MOST_ROWS, 1))
    p.column_block = round_up(ceil_div(p.n, max(wanted, ceil_div(p.n * size, MOST_COLUMNS * sizeof(float)))), width)
    p.column_blocks = ceil_div(p.n, p.column_block)
    p.band_at = p.column_block * DEPTH * size
    p.worker_bytes = p.band_at + BAND * DEPTH * size * p.packs_left
    job.scratch_bytes = job.threads * p.worker_bytes + (p.groups + 2 + p.links) * sizeof(Py_ssize_t)
    job.scratch_bytes += (p.groups + rows // MOST_ROWS) * sizeof(Piece)
    return job
