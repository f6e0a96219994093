"""The loop over the steps of an RNN, GRU or LSTM, forward and backward. The hidden weights are packed once.

Threads share out either the sequences, and never wait for each other, or the hidden units, and meet at every step.
An element's sums are the same either way.
"""

cimport numpy as cnp
from libc.string cimport memcpy, memset

from microtorch._kernels.arrays cimport ceil_div, new_array, real_type, round_up
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.products.blocks cimport Matrix, from_element, multiply_panel, pack_panel, panel_width, turned
from microtorch._kernels.products.micro cimport TILE_ROWS, GemmKernels
from microtorch._kernels.products.dense cimport kernels_for
from microtorch._kernels.runtime cimport cache_bytes, instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "sequences/gates.h" nogil:
    ctypedef struct GateUnits:
        Py_ssize_t units, size, stride
        char* gates
        char* extra
        const char* previous
        char* hidden
        char* cell
        char* output
        const char* sums
        char* slopes
        char* hidden_slopes
        const char* bias

    ctypedef void (*GateKernel)(const GateUnits*) noexcept nogil

    ctypedef struct GateKernels:
        GateKernel forward[4]
        GateKernel backward[4]

    const GateKernels* gate_kernels[3][2]

MODES = {"RNN_TANH": (0, 1), "RNN_RELU": (1, 1), "GRU": (2, 3), "LSTM": (3, 4)}  # the kernel, and how many gates

cdef enum:
    BAND_ROWS = 36  # sequences whose sums are held at once: whole tiles, and few enough to be in cache for the gates
    # Large weights that meet only a few rows are better read where they lie, as the reference does, than packed.
    FEW_ROWS = 4
    LARGE_WEIGHT = 1 << 18  # elements
    # These are the estimates by which the time that a row takes is foreseen.
    GATE_STEPS = 64  # what a gate's function costs for each unit, in multiplications
    VECTORS_A_NANOSECOND = 3  # how fast one core multiplies and adds
    PACKING_ROWS = 8  # packing the weights takes as long as this many rows
    READING_ROWS = 4  # and reading them again at a step as long as this many

cdef struct Interval:
    Py_ssize_t start, stop

cdef struct Recurrence:  # followed by its steps
    const GemmKernels* gemm
    GateKernel kernel
    bint backward
    GateUnits origin  # row 0 and unit 0 of each array
    Matrix weight
    Matrix given[3]  # what the hidden state, the cell and the bias are copied from. Without data, zeros
    const Interval* steps  # each step's rows, in the order in which they are visited
    Py_ssize_t length, batch, gate_count, width, blocks  # a block is `width` units
    bint by_units  # whether threads share out the hidden units, and not the sequences
    Py_ssize_t shares, panel_bytes, bias_bytes
    Py_ssize_t turn  # this and the rest are set in each run's own copy
    char* panels
    char* scratch


cdef inline Py_ssize_t units_of(const Recurrence* loop, Py_ssize_t block) noexcept nogil:
    return min(loop.width, loop.origin.size - block * loop.width)


cdef inline Matrix panel_of(const Recurrence* loop, Py_ssize_t block, Py_ssize_t gate) noexcept nogil:
    """The weights that feed one gate of a block of units. Backward, a block's gates make one deep panel."""
    cdef Py_ssize_t pitch = loop.width * loop.gemm.itemsize
    return Matrix(loop.panels + (block * loop.gate_count + gate) * loop.origin.size * pitch, pitch, loop.gemm.itemsize)


cdef void pack_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Recurrence* loop = <Recurrence*>state
    cdef Py_ssize_t block = task // loop.gate_count, gate = task % loop.gate_count, size = loop.origin.size
    cdef Matrix square = from_element(loop.weight, gate * size, 0)
    square = from_element(square if loop.backward else turned(square), 0, block * loop.width)
    pack_panel(loop.gemm, panel_of(loop, block, gate), square, size, units_of(loop, block))


cdef inline GateUnits units_at(
    const Recurrence* loop, Py_ssize_t start, Py_ssize_t sequence, Py_ssize_t block
) noexcept nogil:
    """Point at one sequence's block of units, in the step whose rows begin at `start`."""
    cdef GateUnits step = loop.origin
    cdef Py_ssize_t unit = block * loop.width * loop.gemm.itemsize, pitch = step.size * loop.gemm.itemsize
    cdef Py_ssize_t row = (start + sequence) * pitch
    step.units = units_of(loop, block)
    step.bias += unit
    step.hidden += sequence * pitch + unit
    step.cell += sequence * pitch + unit
    step.extra += row + unit
    step.previous += row + unit
    step.output += row + unit
    step.gates += row * loop.gate_count + unit
    step.slopes += row * loop.gate_count + unit
    step.hidden_slopes += row * loop.gate_count + unit
    return step


cdef void advance(
    const Recurrence* loop, Py_ssize_t start, Interval sequences, Py_ssize_t block, int worker
) noexcept nogil:
    """Take a block of units through one step: multiply the hidden state by their weights, then apply the gates."""
    cdef Py_ssize_t itemsize = loop.gemm.itemsize, size = loop.origin.size, first = sequences.start, rows, gate, i
    cdef Py_ssize_t pitch = loop.gate_count * loop.width * itemsize
    cdef Matrix sums = Matrix(loop.scratch + worker * BAND_ROWS * pitch, pitch, itemsize)
    cdef Matrix previous = Matrix(<char*>loop.origin.previous, size * itemsize, itemsize)
    cdef GateUnits step
    while first < sequences.stop:
        rows = min(<Py_ssize_t>BAND_ROWS, sequences.stop - first)
        for gate in range(loop.gate_count):
            multiply_panel(
                loop.gemm, from_element(sums, 0, gate * loop.width), from_element(previous, start + first, 0),
                panel_of(loop, block, gate), rows, size, units_of(loop, block), False,
            )
        for i in range(rows):
            step = units_at(loop, start, first + i, block)
            step.sums = sums.data + i * pitch
            loop.kernel(&step)
        first += rows


cdef void send_back(const Recurrence* loop, Py_ssize_t start, Interval sequences, Py_ssize_t block) noexcept nogil:
    """Add to the hidden state's gradient the part that passes through the weights."""
    cdef Py_ssize_t itemsize = loop.gemm.itemsize, size = loop.origin.size, depth = loop.gate_count * size
    cdef Matrix hidden = Matrix(loop.origin.hidden, size * itemsize, itemsize)
    cdef Matrix slopes = Matrix(loop.origin.hidden_slopes, depth * itemsize, itemsize)
    multiply_panel(
        loop.gemm, from_element(hidden, sequences.start, block * loop.width),
        from_element(slopes, start + sequences.start, 0), panel_of(loop, block, 0), sequences.stop - sequences.start,
        depth, units_of(loop, block), True,
    )


cdef inline Interval present(Interval sequences, Interval rows) noexcept nogil:
    """Those of the sequences that are long enough to have one of these rows."""
    return Interval(sequences.start, min(sequences.stop, rows.stop - rows.start))


cdef void take_turn(
    const Recurrence* loop, Py_ssize_t turn, Interval sequences, Interval blocks, int worker
) noexcept nogil:
    """Do the products of the step before this turn, and then whatever the products of the next step need.

    Only the products read units that belong to other threads, so threads need to meet only between turns.
    """
    cdef Py_ssize_t block, i
    cdef Interval rows
    cdef GateUnits step
    for block in range(blocks.start, blocks.stop if turn > 0 else 0):
        rows = loop.steps[turn - 1]
        if loop.backward:
            send_back(loop, rows.start, present(sequences, rows), block)
        else:
            advance(loop, rows.start, present(sequences, rows), block, worker)
    if turn == loop.length:
        return
    rows = loop.steps[turn]
    for i in range(sequences.start, present(sequences, rows).stop):
        for block in range(blocks.start, blocks.stop):
            step = units_at(loop, rows.start, i, block)
            if loop.backward:
                loop.kernel(&step)
            else:
                memcpy(<char*>step.previous, step.hidden, step.units * loop.gemm.itemsize)


cdef inline Interval share_of(const Recurrence* loop, Py_ssize_t task, Py_ssize_t count) noexcept nogil:
    return Interval(count * task // loop.shares, count * (task + 1) // loop.shares)


cdef void sequences_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Recurrence* loop = <Recurrence*>state
    cdef Py_ssize_t turn
    for turn in range(loop.length + 1):
        take_turn(loop, turn, share_of(loop, task, loop.batch), Interval(0, loop.blocks), worker)


cdef void units_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Recurrence* loop = <Recurrence*>state
    take_turn(loop, loop.turn, Interval(0, loop.batch), share_of(loop, task, loop.blocks), worker)


cdef void load(
    const Recurrence* loop, const char* to, Matrix given, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    cdef Py_ssize_t size = loop.gemm.itemsize, i, j
    cdef char* row
    for i in range(rows):
        row = <char*>to + i * columns * size
        if given.data == NULL:
            memset(row, 0, columns * size)
        elif given.across == size:
            memcpy(row, given.data + i * given.down, columns * size)
        elif size == sizeof(float):
            for j in range(columns):
                (<float*>row)[j] = (<float*>from_element(given, i, j).data)[0]
        else:
            for j in range(columns):
                (<double*>row)[j] = (<double*>from_element(given, i, j).data)[0]


cdef bint run_recurrence(void* state, char* scratch, int threads) noexcept nogil:
    cdef Recurrence loop = (<Recurrence*>state)[0]
    cdef Py_ssize_t turn
    loop.panels, loop.scratch = scratch, scratch + loop.panel_bytes + loop.bias_bytes
    loop.origin.bias = scratch + loop.panel_bytes
    load(&loop, loop.origin.hidden, loop.given[0], loop.batch, loop.origin.size)
    load(&loop, loop.origin.cell, loop.given[1], loop.batch if loop.gate_count == 4 else 0, loop.origin.size)
    load(&loop, loop.origin.bias, loop.given[2], not loop.backward, loop.gate_count * loop.origin.size)
    run_tasks(pack_task, &loop, loop.blocks * loop.gate_count, threads)
    if loop.by_units:
        for turn in range(loop.length + 1):
            loop.turn = turn
            run_tasks(units_task, &loop, loop.shares, threads)
    else:
        run_tasks(sequences_task, &loop, loop.shares, threads)
    return True


cdef int check(cnp.ndarray array, cnp.ndarray like, Py_ssize_t rows, Py_ssize_t columns) except -1:
    if (
        array is None or array.ndim != 2 or array.shape[0] != rows or array.shape[1] != columns
        or real_type(array) != real_type(like)
    ):
        raise ValueError(f"expected a ({rows}, {columns}) matrix with the weight's dtype")
    return 0


cdef char* data_of(cnp.ndarray array, cnp.ndarray like, Py_ssize_t rows, Py_ssize_t columns) except NULL:
    check(array, like, rows, columns)
    if not cnp.PyArray_ISCARRAY_RO(array):
        raise ValueError("expected a contiguous array")
    return array.data


cdef Matrix matrix_of(cnp.ndarray array, cnp.ndarray like, Py_ssize_t rows, Py_ssize_t columns) except *:
    if array is None:
        return Matrix(NULL, 0, 0)
    check(array, like, rows, columns)
    return Matrix(array.data, array.strides[0], array.strides[1])


cdef cnp.ndarray new_matrix(Py_ssize_t rows, Py_ssize_t columns, cnp.ndarray like):
    cdef Py_ssize_t[2] shape = [rows, columns]
    return new_array(2, shape, like)


cdef void share_out(Job job, Py_ssize_t rows) noexcept:
    cdef Recurrence* loop = <Recurrence*>job.state
    cdef Py_ssize_t size = loop.origin.size, pitch = loop.gate_count * loop.width * loop.gemm.itemsize
    cdef double row_steps = loop.gate_count * <double>(size + GATE_STEPS) * ceil_div(size, loop.gemm.lanes)
    cdef double row_time = row_steps / VECTORS_A_NANOSECOND
    cdef int threads = threads_for((rows + PACKING_ROWS) * row_time)
    loop.panel_bytes = round_up(loop.blocks * size * pitch, 64)
    loop.bias_bytes = round_up(loop.blocks * pitch, 64)
    job.threads, job.scratch_bytes = threads, loop.panel_bytes + loop.bias_bytes + threads * BAND_ROWS * pitch
    # Sharing out the units makes threads meet at every step, so one step must be worth threads by itself. It pays
    # where a share of the sequences would leave the tiles short, or where the weights would crowd one core's cache.
    # The blocks must also divide evenly enough, unless there are too few sequences to go round.
    loop.by_units = (
        loop.blocks > 1 and threads_for((loop.batch + READING_ROWS) * row_time) > 1
        and (loop.batch < 2 * TILE_ROWS * threads or 2 * loop.panel_bytes > cache_bytes())
        and (loop.blocks % threads == 0 or loop.blocks > 4 * threads or loop.batch < threads)
    )
    loop.shares = min(<Py_ssize_t>threads, loop.blocks if loop.by_units else loop.batch)


cdef Job prepare(run, bint backward, cnp.ndarray weight, cnp.ndarray gates, cnp.ndarray hidden, cnp.ndarray cell):
    """What both passes share. The job's result is the final state. Arrays that a mode lacks are never touched."""
    cdef Py_ssize_t rows = len(gates), elements = cnp.PyArray_SIZE(weight), start = 0, count, i
    cdef int type = real_type(weight), kind
    if weight.ndim != 2 or type < 0 or not elements or (rows <= FEW_ROWS and elements >= LARGE_WEIGHT):
        return None
    cdef tuple sizes = tuple(run.sizes)
    cdef Job job = new_job(run_recurrence, sizeof(Recurrence) + len(sizes) * sizeof(Interval), None)
    cdef Recurrence* loop = <Recurrence*>job.state
    cdef Interval* steps = <Interval*>(loop + 1)
    cdef bint from_last = bool(run.reverse) != backward
    memset(loop, 0, sizeof(Recurrence))
    loop.length, loop.steps, loop.batch = len(sizes), steps, sizes[0] if sizes else 0
    for i in range(loop.length):
        count = sizes[i]
        if not 0 <= count <= min(loop.batch, rows - start):
            raise ValueError(f"step {i} does not fit {rows} rows of {loop.batch} sequences")
        steps[loop.length - 1 - i if from_last else i] = Interval(start, start + count)
        start += count
    if start != rows:
        raise ValueError(f"the steps have {start} rows, not {rows}")

    kind, loop.gate_count = MODES[run.mode]
    cdef Py_ssize_t size = weight.shape[1]
    cdef const GateKernels* kernels = gate_kernels[instruction_set()][type]
    loop.gemm, loop.backward = kernels_for(type), backward
    loop.kernel = kernels.backward[kind] if backward else kernels.forward[kind]
    loop.weight = matrix_of(weight, weight, loop.gate_count * size, size)
    loop.given[0] = matrix_of(hidden, weight, loop.batch, size)
    loop.given[1] = matrix_of(cell, weight, loop.batch, size)
    loop.width = min(panel_width(loop.gemm), round_up(size, loop.gemm.lanes))
    loop.blocks, loop.origin.size, loop.origin.stride = ceil_div(size, loop.width), size, loop.width
    loop.origin.gates = data_of(gates, weight, rows, loop.gate_count * size)
    cdef cnp.ndarray last_hidden = new_matrix(loop.batch, size, weight)
    cdef cnp.ndarray last_cell = new_matrix(loop.batch, size, weight) if loop.gate_count == 4 else None
    loop.origin.hidden, loop.origin.cell = last_hidden.data, NULL if last_cell is None else last_cell.data
    job.result = last_hidden, last_cell
    share_out(job, rows)
    return job


def run_steps(
    run, cnp.ndarray weight not None, cnp.ndarray bias, cnp.ndarray gates not None, cnp.ndarray hidden, cnp.ndarray cell
):
    """Prepare the reference's method of this name."""
    cdef Job job = prepare(run, False, weight, gates, hidden, cell)
    if job is None or not cnp.PyArray_ISWRITEABLE(gates):
        return None
    cdef Recurrence* loop = <Recurrence*>job.state
    cdef Py_ssize_t rows = gates.shape[0], size = loop.origin.size
    cdef cnp.ndarray output = new_matrix(rows, size, weight), previous = new_matrix(rows, size, weight)
    cdef cnp.ndarray extra = new_matrix(rows, size, weight) if loop.gate_count > 1 else None
    loop.given[2] = matrix_of(None if bias is None else bias[None], weight, 1, gates.shape[1])
    loop.origin.output, loop.origin.previous = output.data, previous.data
    loop.origin.extra = NULL if extra is None else extra.data
    job.result = (output, *job.result, gates, previous, extra)
    job.held = weight, bias, hidden, cell, job.result
    return job


def run_steps_backward(
    run, cnp.ndarray weight not None, cnp.ndarray gates not None, cnp.ndarray previous, cnp.ndarray extra,
    cnp.ndarray grad, cnp.ndarray hidden, cnp.ndarray cell,
):
    """Prepare the reference's method of this name."""
    cdef Job job = prepare(run, True, weight, gates, hidden, cell)
    if job is None:
        return None
    cdef Recurrence* loop = <Recurrence*>job.state
    cdef Py_ssize_t rows = gates.shape[0], size = loop.origin.size
    cdef cnp.ndarray slopes = new_matrix(rows, gates.shape[1], weight)
    cdef cnp.ndarray hidden_slopes = new_matrix(rows, gates.shape[1], weight) if loop.gate_count == 3 else slopes
    loop.origin.previous = data_of(previous, weight, rows, size)
    loop.origin.extra = data_of(extra, weight, rows, size) if loop.gate_count > 1 else NULL
    if grad is None:
        grad = cnp.PyArray_ZEROS(2, previous.shape, cnp.PyArray_TYPE(weight), 0)
    loop.origin.output = data_of(grad, weight, rows, size)
    loop.origin.slopes, loop.origin.hidden_slopes = slopes.data, hidden_slopes.data
    job.result = (slopes, hidden_slopes, *job.result)
    job.held = weight, gates, previous, extra, grad, hidden, cell, job.result
    return job
