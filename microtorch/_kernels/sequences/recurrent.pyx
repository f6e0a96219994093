"""The loop over the steps of an RNN, GRU or LSTM, forward and backward. The hidden weights are packed once.

Threads share out either the sequences, and never wait for each other, or the hidden units, and meet at every step.
An element's sums are the same either way.
"""

cimport numpy as cnp
from libc.string cimport memcpy

from microtorch._kernels.arrays cimport ceil_div, real_type, round_up
from microtorch._kernels.products.blocks cimport Matrix, from_element, multiply_panel, pack_panel, panel_width, turned
from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.products.micro cimport TILE_ROWS, GemmKernels
from microtorch._kernels.products.dense cimport kernels_for
from microtorch._kernels.runtime cimport cache_bytes, instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "sequences/gates.h" nogil:
    ctypedef struct Step:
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

    ctypedef void (*GateKernel)(const Step*) noexcept nogil

    ctypedef struct GateKernels:
        GateKernel forward[4]
        GateKernel backward[4]

    const GateKernels* gate_kernels[3][2]

MODES = {"RNN_TANH": (0, 1), "RNN_RELU": (1, 1), "GRU": (2, 3), "LSTM": (3, 4)}  # the kernel, and how many gates

cdef enum:
    BAND_ROWS = 36  # sequences whose sums are held at once

cdef struct Span:
    Py_ssize_t start, stop

cdef struct Job:
    const GemmKernels* gemm
    GateKernel kernel
    bint backward
    Step origin  # row 0 and unit 0 of each array
    Matrix weight
    const Span* steps  # each step's rows, in the order in which they are visited
    Py_ssize_t length, batch, gate_count, width, blocks  # a block is `width` units
    Py_ssize_t shares, turn
    char* panels
    char* scratch


cdef inline Py_ssize_t units_of(const Job* job, Py_ssize_t block) noexcept nogil:
    return min(job.width, job.origin.size - block * job.width)


cdef inline Matrix panel_of(const Job* job, Py_ssize_t block, Py_ssize_t gate) noexcept nogil:
    """The weights that feed one gate of a block of units. Backward, a block's gates make one deep panel."""
    cdef Py_ssize_t pitch = job.width * job.gemm.itemsize
    return Matrix(job.panels + (block * job.gate_count + gate) * job.origin.size * pitch, pitch, job.gemm.itemsize)


cdef void pack_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef Py_ssize_t block = task // job.gate_count, gate = task % job.gate_count, size = job.origin.size
    cdef Matrix square = from_element(job.weight, gate * size, 0)
    square = from_element(square if job.backward else turned(square), 0, block * job.width)
    pack_panel(job.gemm, panel_of(job, block, gate), square, size, units_of(job, block))


cdef inline Step step_at(const Job* job, Py_ssize_t start, Py_ssize_t sequence, Py_ssize_t block) noexcept nogil:
    """Point at one sequence's block of units, in the step whose rows begin at `start`."""
    cdef Step step = job.origin
    cdef Py_ssize_t unit = block * job.width * job.gemm.itemsize, pitch = step.size * job.gemm.itemsize
    cdef Py_ssize_t row = (start + sequence) * pitch
    step.units = units_of(job, block)
    step.bias += unit
    step.hidden += sequence * pitch + unit
    step.cell += sequence * pitch + unit
    step.extra += row + unit
    step.previous += row + unit
    step.output += row + unit
    step.gates += row * job.gate_count + unit
    step.slopes += row * job.gate_count + unit
    step.hidden_slopes += row * job.gate_count + unit
    return step


cdef void advance(const Job* job, Py_ssize_t start, Span sequences, Py_ssize_t block, int worker) noexcept nogil:
    cdef Py_ssize_t itemsize = job.gemm.itemsize, size = job.origin.size, first = sequences.start, rows, gate, i
    cdef Py_ssize_t pitch = job.gate_count * job.width * itemsize
    cdef Matrix sums = Matrix(job.scratch + worker * BAND_ROWS * pitch, pitch, itemsize)
    cdef Matrix previous = Matrix(<char*>job.origin.previous, size * itemsize, itemsize)
    cdef Step step
    while first < sequences.stop:
        rows = min(<Py_ssize_t>BAND_ROWS, sequences.stop - first)
        for gate in range(job.gate_count):
            multiply_panel(
                job.gemm, from_element(sums, 0, gate * job.width), from_element(previous, start + first, 0),
                panel_of(job, block, gate), rows, size, units_of(job, block), False,
            )
        for i in range(rows):
            step = step_at(job, start, first + i, block)
            step.sums = sums.data + i * pitch
            job.kernel(&step)
        first += rows


cdef void send_back(const Job* job, Py_ssize_t start, Span sequences, Py_ssize_t block) noexcept nogil:
    """Add to the hidden state's gradient the part that passes through the weights."""
    cdef Py_ssize_t itemsize = job.gemm.itemsize, size = job.origin.size, depth = job.gate_count * size
    cdef Matrix hidden = Matrix(job.origin.hidden, size * itemsize, itemsize)
    cdef Matrix slopes = Matrix(job.origin.hidden_slopes, depth * itemsize, itemsize)
    multiply_panel(
        job.gemm, from_element(hidden, sequences.start, block * job.width),
        from_element(slopes, start + sequences.start, 0), panel_of(job, block, 0), sequences.stop - sequences.start,
        depth, units_of(job, block), True,
    )


cdef inline Span present(Span sequences, Span rows) noexcept nogil:
    return Span(sequences.start, min(sequences.stop, rows.stop - rows.start))


cdef void take_turn(const Job* job, Py_ssize_t turn, Span sequences, Span blocks, int worker) noexcept nogil:
    """Do the products of one step, and what the next step's products wait for. Only they read others' units."""
    cdef Py_ssize_t block, i
    cdef Span rows
    cdef Step step
    for block in range(blocks.start, blocks.stop if turn > 0 else 0):
        rows = job.steps[turn - 1]
        if job.backward:
            send_back(job, rows.start, present(sequences, rows), block)
        else:
            advance(job, rows.start, present(sequences, rows), block, worker)
    if turn == job.length:
        return
    rows = job.steps[turn]
    for i in range(sequences.start, present(sequences, rows).stop):
        for block in range(blocks.start, blocks.stop):
            step = step_at(job, rows.start, i, block)
            if job.backward:
                job.kernel(&step)
            else:
                memcpy(<char*>step.previous, step.hidden, step.units * job.gemm.itemsize)


cdef inline Span share_of(const Job* job, Py_ssize_t task, Py_ssize_t count) noexcept nogil:
    return Span(count * task // job.shares, count * (task + 1) // job.shares)


cdef void sequences_task(void* argument, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef Py_ssize_t turn
    for turn in range(job.length + 1):
        take_turn(job, turn, share_of(job, task, job.batch), Span(0, job.blocks), worker)


cdef void units_task(void* argument, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    take_turn(job, job.turn, Span(0, job.batch), share_of(job, task, job.blocks), worker)


cdef char* data_of(cnp.ndarray array, cnp.ndarray like, Py_ssize_t rows, Py_ssize_t columns, bint written) except NULL:
    if (
        array is None or (<object>array).shape != (rows, columns) or real_type(array) != real_type(like)
        or not cnp.PyArray_IS_C_CONTIGUOUS(array) or (written and not cnp.PyArray_ISWRITEABLE(array))
    ):
        raise ValueError(f"expected a contiguous matrix of shape {(rows, columns)}, with the weight's dtype")
    return array.data


cdef int open_job(Job* job, str mode, cnp.ndarray weight, tuple trace, tuple state, cnp.ndarray output) except -1:
    """Check and note the arrays that both passes use. Those that a mode lacks point anywhere, and are not touched."""
    cdef int kind
    kind, job.gate_count = MODES[mode]
    cdef int type = real_type(weight) if supports(weight) else -1
    if type < 0 or weight.shape[0] != job.gate_count * weight.shape[1]:
        raise ValueError(f"expected a float32 or float64 weight for {job.gate_count} gates")
    cdef const GateKernels* kernels = gate_kernels[instruction_set()][type]
    job.gemm = kernels_for(type)
    job.kernel = kernels.backward[kind] if job.backward else kernels.forward[kind]
    job.weight = Matrix(weight.data, weight.strides[0], weight.strides[1])
    cdef Py_ssize_t size = weight.shape[1], rows = len(output)
    hidden, cell = state
    job.batch, job.width = len(hidden), min(panel_width(job.gemm), round_up(size, job.gemm.lanes))
    job.blocks, job.origin.size, job.origin.stride = ceil_div(size, job.width), size, job.width
    gates, previous, extra = trace
    job.origin.gates = data_of(gates, weight, rows, weight.shape[0], not job.backward)
    job.origin.previous = data_of(previous, weight, rows, size, not job.backward)
    job.origin.extra = data_of(extra if job.gate_count > 1 else previous, weight, rows, size, not job.backward)
    job.origin.output = data_of(output, weight, rows, size, not job.backward)
    job.origin.hidden = data_of(hidden, weight, job.batch, size, True)
    job.origin.cell = data_of(cell if mode == "LSTM" else hidden, weight, job.batch, size, True)
    job.origin.bias = job.origin.slopes = job.origin.hidden_slopes = job.origin.gates
    return 0


cdef int run(Job* job, cnp.ndarray steps, Py_ssize_t rows) except -1:
    cdef Py_ssize_t i, size = job.origin.size
    cdef Span step
    # A copy, so that no other thread can change it once it is checked.
    steps = cnp.PyArray_FROMANY(steps, cnp.NPY_INTP, 2, 2, cnp.NPY_ARRAY_ENSURECOPY)
    if steps.shape[1] != 2:
        raise ValueError("expected the first and last row of each step")
    job.length, job.steps = steps.shape[0], <const Span*>steps.data
    for i in range(job.length):
        step = job.steps[i]
        if not 0 <= step.start <= step.stop <= rows or step.stop - step.start > job.batch:
            raise ValueError(f"step {i} does not fit {rows} rows of {job.batch} sequences")

    cdef double row_time = job.gate_count * (size + 64.0) * ceil_div(size, job.gemm.lanes) / 3
    cdef int threads = threads_for((rows + 8) * row_time)
    cdef Py_ssize_t pitch = job.gate_count * job.width * job.gemm.itemsize, panel_bytes = job.blocks * size * pitch
    job.panels = allocate(round_up(panel_bytes, 64) + threads * BAND_ROWS * pitch)
    job.scratch = job.panels + round_up(panel_bytes, 64)
    run_tasks(pack_task, job, job.blocks * job.gate_count, threads)
    # Sharing out the units divides the weights among the threads' caches, and leaves the tiles their full height.
    cdef bint by_units = (
        job.blocks > 1 and threads_for((job.batch + 4) * row_time) > 1
        and (job.batch < 2 * TILE_ROWS * threads or 2 * panel_bytes > cache_bytes())
        and (job.blocks % threads == 0 or job.blocks > 4 * threads or job.batch < threads)
    )
    job.shares = min(<Py_ssize_t>threads, job.blocks if by_units else job.batch)
    if by_units:
        for i in range(job.length + 1):
            job.turn = i
            run_tasks(units_task, job, job.shares, threads)
    else:
        run_tasks(sequences_task, job, job.shares, threads)
    release(job.panels)
    return 0


def supports(cnp.ndarray weight not None):
    return weight.ndim == 2 and real_type(weight) >= 0 and cnp.PyArray_SIZE(weight) > 0


def forward(str mode, steps, weight, bias, tuple trace not None, tuple state not None, output):
    """The reference's `run_steps`. `bias` is a matrix of one row."""
    cdef Job job
    job.backward = False
    open_job(&job, mode, weight, trace, state, output)
    job.origin.bias = data_of(bias, weight, 1, len(weight), False)
    run(&job, steps, len(output))


def backward(str mode, steps, weight, tuple trace not None, tuple state not None, grad, slopes, hidden_slopes):
    """The reference's `run_steps_backward`."""
    cdef Job job
    job.backward = True
    open_job(&job, mode, weight, trace, state, grad)
    job.origin.slopes = data_of(slopes, weight, len(grad), len(weight), True)
    job.origin.hidden_slopes = data_of(hidden_slopes, weight, len(grad), len(weight), True)
    run(&job, steps, len(grad))
