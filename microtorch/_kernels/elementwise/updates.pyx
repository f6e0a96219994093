"""Optimiser steps over many parameters at once, each in one pass, whatever its float type and layout.

A row is one parameter's arrays: the parameter, its gradient, then its state, which for all but SGD ends in the step
count. All memory is taken before anything is written, so a step happens whole or not at all.
"""

cimport numpy as cnp
from libc.math cimport NAN, pow, sqrt
from libc.stdlib cimport qsort
from libc.string cimport memset

from microtorch._kernels.arrays cimport ceil_div
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.runtime cimport TASKS_A_THREAD, instruction_set, run_tasks, threads_for
from microtorch._kernels.elementwise.walks cimport (
    BUFFER_BYTES, DENSE, FLOAT32, FLOAT64, Dimension, WalkTile, TileKernels, Walk, add_array, arrange, cut_into_tiles,
    deliver, fetch, is_float, locate_tile, overlaps_itself, runs_with, size_of, span_of, start_flat, start_walk,
    storage_of, tile_kernels_for,
)

cnp.import_array()


cdef extern from "elementwise/updates.h" nogil:
    ctypedef struct UpdateSettings:
        double lr, sign, weight_decay, shrink, beta1, beta2, eps, unbias
        bint nesterov, centered

    ctypedef void (*UpdateKernel)(char**, Py_ssize_t, const UpdateSettings*) noexcept nogil

    enum:
        SGD, ADAM, RMSPROP, ADAGRAD, ADADELTA

    const UpdateKernel* update_kernels[3][2]

cdef enum:
    MOST_ARRAYS = 5  # in a row, without the step count
    GRADIENT = 1  # the one of them that is not written
    DIRECT_TILE = 4096  # elements: a microsecond's work, so that parameters of any size share out evenly

cdef struct UpdateRow:
    Walk walk
    const TileKernels* tiles
    UpdateKernel kernel
    UpdateSettings given, current  # the group's, and those of this step
    char* step  # null for SGD
    int step_storage
    bint direct  # the kernel takes all the arrays where they lie
    Py_ssize_t first_tile  # counted through all the rows

cdef struct Update:  # followed by the rows, then by their axes
    int rule
    UpdateRow* rows
    Py_ssize_t count, tiles, share, worker_bytes

cdef struct UpdateRun:
    const Update* update
    char* scratch

cdef struct AddressRange:
    size_t low, high


cdef void update_tile(const UpdateRow* row, Py_ssize_t number, char* scratch) noexcept nogil:
    cdef char* arrays[MOST_ARRAYS]
    cdef WalkTile tile
    cdef int i
    memset(arrays, 0, sizeof(arrays))
    if row.direct:
        for i in range(row.walk.operands):
            arrays[i] = row.walk.data[i] + number * DIRECT_TILE * row.tiles.itemsize
        row.kernel(arrays, min(<Py_ssize_t>DIRECT_TILE, row.walk.size - number * DIRECT_TILE), &row.current)
        return
    locate_tile(&row.walk, number, &tile)
    for i in range(row.walk.operands):
        arrays[i] = fetch(&row.walk, &tile, i, row.tiles, DENSE, scratch + (2 + i) * BUFFER_BYTES, scratch).data
    row.kernel(arrays, tile.rows * tile.columns, &row.current)
    for i in range(row.walk.operands):
        if i != GRADIENT and arrays[i] != tile.planes[i].data:
            deliver(&row.walk, &tile, i, row.tiles, arrays[i], scratch)


cdef void update_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Update* update = (<UpdateRun*>state).update
    cdef const UpdateRow* row = update.rows
    cdef Py_ssize_t number
    for number in range(task * update.share, min((task + 1) * update.share, update.tiles)):
        while number >= row.first_tile + row.walk.tiles:
            row += 1
        update_tile(row, number - row.first_tile, (<UpdateRun*>state).scratch + worker * update.worker_bytes)


cdef double count_step(const UpdateRow* row) noexcept nogil:
    """Add one to the row's step count, and return it."""
    cdef double count
    if row.step_storage == FLOAT32:
        (<float*>row.step)[0] += 1
        return (<float*>row.step)[0]
    tile_kernels_for(FLOAT64).widen(<char*>&count, row.step, 1, row.step_storage)
    count += 1
    tile_kernels_for(FLOAT64).narrow(row.step, <char*>&count, 1, row.step_storage)
    return count


cdef bint run_update(void* state, char* scratch, int threads) noexcept nogil:
    cdef const Update* update = <Update*>state
    cdef UpdateRun running = UpdateRun(update, scratch)
    cdef double step, last_step = NAN, beta1 = NAN, beta2 = NAN, first_bias = 0, unbias = 0
    cdef UpdateRow* row
    cdef Py_ssize_t i
    for i in range(update.count):
        row = &update.rows[i]
        row.current, step = row.given, count_step(row) if row.step != NULL else 0
        if update.rule == ADAGRAD:
            row.current.lr /= 1 + (step - 1) * row.given.beta1
        elif update.rule == ADAM:
            if step != last_step or beta1 != row.given.beta1 or beta2 != row.given.beta2:  # which is rare
                last_step, beta1, beta2 = step, row.given.beta1, row.given.beta2
                first_bias, unbias = 1 - pow(beta1, step), 1 / sqrt(1 - pow(beta2, step))
            row.current.lr, row.current.unbias = row.given.lr / first_bias, unbias
    run_tasks(update_task, &running, ceil_div(update.tiles, update.share), threads)
    return True


cdef int by_address(const void* a, const void* b) noexcept nogil:
    return ((<AddressRange*>a).low > (<AddressRange*>b).low) - ((<AddressRange*>a).low < (<AddressRange*>b).low)


cdef bint shares_memory(const Update* update) except -1:
    """Whether any two elements of any of the arrays may be in one place, so that the order of updates matters."""
    cdef AddressRange* spans = <AddressRange*>allocate(update.count * MOST_ARRAYS * sizeof(AddressRange))
    cdef const Walk* walk
    cdef Py_ssize_t count = 0, r
    cdef int i
    cdef bint found = False
    for r in range(update.count):
        walk = &update.rows[r].walk
        for i in range(walk.operands if walk.size else 0):
            spans[count].low, spans[count].high = span_of(walk, i)
            count += 1
        found |= overlaps_itself(walk, 0)
    qsort(spans, count, sizeof(AddressRange), by_address)
    for r in range(1, count):
        found |= spans[r].low < spans[r - 1].high
    release(spans)
    return found


cdef tuple as_real(tuple arrays):
    """Optimisers treat a complex number as two real ones."""
    return tuple([x[..., None].view(x.real.dtype) if x.dtype.kind == "c" and x.ndim < 64 else x for x in arrays])


cdef bint describe(UpdateRow* row, Dimension* axes, int rule, tuple arrays, Py_ssize_t start, int width) except -1:
    """Fill in the row of these arrays, but for its settings. Return whether the kernels take it."""
    cdef cnp.ndarray array
    cdef int i
    row.step = NULL
    if rule != SGD:
        width -= 1
        array = <cnp.ndarray?>arrays[start + width]
        row.step, row.step_storage = array.data, storage_of(array)
        if array.ndim or not is_float(row.step_storage) or not cnp.PyArray_ISWRITEABLE(array):
            return False
    if cnp.PyArray_ISCOMPLEX(<cnp.ndarray?>arrays[start]):
        arrays, start = as_real(arrays[start:start + width]), 0
    cdef cnp.ndarray parameter = arrays[start]
    cdef bint flat = True, fits
    for i in range(width):
        flat = runs_with(<cnp.ndarray?>arrays[start + i], parameter) and flat
    if flat:
        start_flat(&row.walk, axes, size_of(parameter))
    else:
        start_walk(&row.walk, axes, parameter.ndim, <Py_ssize_t*>parameter.shape)
    row.tiles, row.direct = tile_kernels_for(storage_of(parameter)), flat
    for i in range(width):
        array = <cnp.ndarray>arrays[start + i]
        fits = flat or cnp.PyArray_SAMESHAPE(array, parameter)
        if not fits or not (i == GRADIENT or cnp.PyArray_ISWRITEABLE(array)):
            return False
        add_array(&row.walk, array)
        if not is_float(row.walk.storage[i]):
            return False
        row.direct &= row.walk.storage[i] == row.tiles.storage
    row.kernel = update_kernels[instruction_set()][row.tiles.itemsize == 8][rule]
    arrange(&row.walk, 0)
    return True


cdef int read_settings(UpdateSettings* s, int rule, tuple given, int width) except -1:
    """Read the arguments of the reference's method for this rule, and check that its rows are wide enough."""
    cdef bint maximize, decoupled, fits
    s[0] = UpdateSettings(
        lr=0, sign=1, weight_decay=0, shrink=1, beta1=0, beta2=0, eps=0, unbias=1, nesterov=False, centered=False
    )
    if rule == SGD:
        s.lr, s.beta1, s.beta2, s.weight_decay, s.nesterov, maximize = given
        s.beta2, fits = 1 - s.beta2, 2 <= width <= 3
    elif rule == ADAM:
        s.lr, s.beta1, s.beta2, s.eps, s.weight_decay, decoupled, maximize = given
        if decoupled:
            s.weight_decay, s.shrink = 0, 1 - s.lr * s.weight_decay
        fits = 5 <= width <= 6
    elif rule == RMSPROP:
        s.lr, s.beta2, s.eps, s.weight_decay, s.beta1, s.centered, maximize = given
        fits = width == 4 + (s.beta1 != 0) + s.centered
    elif rule == ADAGRAD:
        s.lr, s.beta1, s.eps, s.weight_decay, maximize = given
        fits = width == 4
    else:
        s.lr, s.beta2, s.eps, s.weight_decay, maximize = given
        fits = width == 5
    if not fits:
        raise ValueError(f"a row cannot have {width} arrays")
    s.sign = -1 if maximize else 1
    return 0


cdef dict RULES = {"sgd": SGD, "adam": ADAM, "rmsprop": RMSPROP, "adagrad": ADAGRAD, "adadelta": ADADELTA}


def update(str name not None, tuple groups not None, *arrays):
    """Prepare a step by the rule of this name. Each group is its settings, its number of rows and their width."""
    cdef Py_ssize_t rows = len(arrays) // 2, dimensions = 0, start = 0, count, size = 0
    cdef int width
    for array in arrays:  # room enough for any way of cutting them into rows
        dimensions += (<cnp.ndarray?>array).ndim + 3
    cdef size_t state_bytes = sizeof(Update) + rows * sizeof(UpdateRow) + dimensions * sizeof(Dimension)
    cdef Job job = new_job(run_update, state_bytes, arrays)
    cdef Update* u = <Update*>job.state
    u[0] = Update(rule=RULES[name], rows=<UpdateRow*>(u + 1), count=0, tiles=0, share=1, worker_bytes=0)
    cdef Dimension* axes = <Dimension*>(u.rows + rows)
    cdef UpdateSettings settings
    cdef UpdateRow* row
    for given, count, width in groups:
        read_settings(&settings, u.rule, given, width)
        if not 0 <= count <= (len(arrays) - start) // width:
            raise ValueError("the groups have more arrays than were given")
        for _ in range(count):
            row = &u.rows[u.count]
            if not describe(row, axes, u.rule, arrays, start, width):
                return None
            cut_into_tiles(&row.walk, DIRECT_TILE if row.direct else BUFFER_BYTES // row.tiles.itemsize)
            row.given, row.first_tile = settings, u.tiles
            u.worker_bytes = u.worker_bytes if row.direct else (2 + MOST_ARRAYS) * BUFFER_BYTES
            u.count, u.tiles, size = u.count + 1, u.tiles + row.walk.tiles, size + row.walk.size
            start, axes = start + width, axes + row.walk.rank
    job.threads, job.result = threads_for(size / 2.0), ()
    in_order = job.threads == 1 or shares_memory(u)
    u.share = max(1, u.tiles if in_order else ceil_div(u.tiles, TASKS_A_THREAD * job.threads))
    job.scratch_bytes = job.threads * u.worker_bytes
    return job
