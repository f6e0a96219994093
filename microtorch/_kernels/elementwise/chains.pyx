"""The chain evaluator: any formula in one threaded pass, a tile at a time, which may end in a sum.

A formula that the build compiled is a chain of one call. Any other is a chain of several, whose results stay in buffers
in the level 1 cache.
"""

cimport cython
cimport numpy as cnp
from cpython.float cimport PyFloat_Check
from cpython.long cimport PyLong_Check
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy, memset

from microtorch._kernels.arrays cimport F32, F64, MOST_AXES, quotient
from microtorch._kernels.elementwise.compiled cimport CompiledFormula, Plane, compiled_for, number_of
from microtorch._kernels.elementwise.operands cimport (
    PyDataType_REFCHK, broadcast, clashes, empty, first_full, is_flat, result_for,
)
from microtorch._kernels.elementwise.walks cimport (
    BOOL, BUFFER_BYTES, DENSE, FLAT, FLOAT32, FLOAT64, MOST_OPERANDS, MOST_TOTALS, OTHER, ROWS, SHORT_RUN,
    UNBUFFERED_TILE, Dimension, Need, TileKernels, Walk, WalkTile, add_array, add_number, arrange, cut_into_tiles,
    deliver, fetch, is_direct, is_float, locate_tile, size_of, start_flat, start_walk, storage_of, tile_kernels_for,
)
from microtorch._kernels.jobs cimport Job, Preparer, new_job
from microtorch._kernels.runtime cimport SHORT_TASKS_A_THREAD, run_tasks, threads_for

cnp.import_array()


cdef enum:
    MOST_SLOTS = 96  # a chain's operands, constants and buffers together
    LONG_ROW = 64  # elements, beside which its last, short vector costs little
    MOST_SLICES = 16  # where a sum has fewer tiles of results than this, its terms are shared out as well
    WORTH_A_SLICE = 1 << 15  # terms, which take a few microseconds

cdef int DIVIDE = number_of("div")
MOST_INPUTS, MOST_PLACES = <int>MOST_OPERANDS - 1, <int>MOST_SLOTS

cdef struct FormulaCall:
    int formula, arity
    int slots[MOST_OPERANDS]  # of its operands, then of its result

cdef struct Evaluation:  # one evaluation of a chain. The walk's last operand is the result
    Walk walk
    const TileKernels* kernels
    const CompiledFormula* formulas
    const FormulaCall* calls
    int call_count, known, slot_count  # `known` slots hold operands and constants
    Need need
    bint sums, on_halves
    unsigned wide  # the operands of a kernel on 16-bit floats that are float32 numbers
    double divisor
    Py_ssize_t pieces, tasks, slices, buffer_bytes, worker_bytes
    double numbers[MOST_SLOTS]  # by slot, each in the kernels' type

cdef struct EvaluationRun:
    const Evaluation* plan
    char* scratch
    Py_ssize_t mirrored  # if not zero, each thread has this many tasks, and does them from the last to the first

# Threaded maps go up and down in turn, so that each starts on what the one before left in the level 2 cache.
cdef bint went_down = False


cdef inline Py_ssize_t first_piece(const Evaluation* p, Py_ssize_t task) noexcept nogil:
    return quotient(task * p.pieces, p.tasks)


cdef Plane evaluate(const Evaluation* p, WalkTile* tile, char* scratch) noexcept nogil:
    """The chain's values on one tile: in the result itself, where that can take them, or else in a buffer."""
    cdef Plane slots[MOST_SLOTS]
    cdef Plane planes[MOST_OPERANDS]
    cdef int inputs = p.walk.operands - 1, i, c
    cdef Py_ssize_t size = p.kernels.itemsize, rows = tile.rows, columns = tile.columns
    cdef char* buffers = scratch + 2 * p.buffer_bytes
    cdef Plane out = tile.planes[inputs]
    cdef bint in_place = not p.sums and p.walk.storage[inputs] == p.kernels.storage and out.step == size and (
        p.need == ROWS or rows == 1 or out.pitch == columns * size
    )
    if not p.call_count:  # a cast can widen straight into its result
        return fetch(&p.walk, tile, 0, p.kernels, p.need, out.data if in_place else buffers, scratch)
    for i in range(inputs):
        slots[i] = fetch(&p.walk, tile, i, p.kernels, p.need, buffers + i * p.buffer_bytes, scratch)
    for i in range(inputs, p.known):
        slots[i] = Plane(<char*>&p.numbers[i], 0, 0)
    for i in range(p.known, p.slot_count):
        slots[i] = Plane(buffers + (inputs + i - p.known) * p.buffer_bytes, columns * size, size)
    if p.need != ROWS:
        rows, columns = 1, rows * columns
    for c in range(p.call_count):
        for i in range(p.calls[c].arity + 1):
            planes[i] = slots[p.calls[c].slots[i]]
        if in_place and c == p.call_count - 1:
            planes[p.calls[c].arity] = out
        p.formulas[p.calls[c].formula].run(rows, columns, planes)
    return planes[p.calls[p.call_count - 1].arity]


cdef void evaluate_on_halves(const Evaluation* p, const WalkTile* tile) noexcept nogil:
    """A chain of one call, on 16-bit floats where they lie."""
    cdef const FormulaCall* call = p.calls
    cdef Plane planes[MOST_OPERANDS]
    cdef int out = p.walk.operands - 1, i
    for i in range(call.arity):
        planes[i] = tile.planes[call.slots[i]] if call.slots[i] < out else Plane(<char*>&p.numbers[call.slots[i]], 0, 0)
    planes[call.arity] = tile.planes[out]
    p.formulas[call.formula].run_on_halves(tile.rows, tile.columns, planes, p.walk.storage[out], p.wide)


cdef bint suits_halves(Evaluation* p) noexcept:
    """Whether `evaluate_on_halves` can do this evaluation. If so, note which operands are wide."""
    cdef const Dimension* columns = &p.walk.axes[p.walk.rank - 1]
    cdef int out = p.walk.operands - 1, i, slot
    if p.sums or p.call_count != 1 or p.formulas[p.calls.formula].run_on_halves == NULL or columns.extent < LONG_ROW:
        return False
    p.wide = 0
    for i in range(p.calls.arity):
        slot = p.calls.slots[i]
        if slot >= out or (p.walk.storage[slot] == FLOAT32 and columns.stride[slot] == 0):
            p.wide |= 1 << i
        elif p.walk.storage[slot] != p.walk.storage[out] or columns.stride[slot] not in (0, 2):
            return False
    return is_float(p.walk.storage[out]) and p.walk.itemsize[out] == 2 and columns.stride[out] == 2


cdef void map_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Evaluation* p = (<EvaluationRun*>state).plan
    cdef char* scratch = (<EvaluationRun*>state).scratch + worker * p.worker_bytes
    cdef int out = p.walk.operands - 1
    cdef Py_ssize_t number, each = (<EvaluationRun*>state).mirrored
    cdef Plane values
    cdef WalkTile tile
    if each:
        task += each - 1 - 2 * (task % each)
    for number in range(first_piece(p, task), first_piece(p, task + 1)):
        locate_tile(&p.walk, number, &tile)
        if p.buffer_bytes == 0 and not p.call_count:  # a copy that converts nothing
            p.kernels.move(tile.planes[out], tile.planes[0], tile.rows, tile.columns, p.walk.itemsize[0])
            continue
        if p.on_halves:
            evaluate_on_halves(p, &tile)
            continue
        values = evaluate(p, &tile, scratch)
        if values.data != tile.planes[out].data:
            deliver(&p.walk, &tile, out, p.kernels, values.data, scratch)


cdef void store_totals(const Evaluation* p, Py_ssize_t kept, double* totals) noexcept nogil:
    cdef double spare[MOST_TOTALS]
    cdef Plane planes[3]
    cdef WalkTile tile
    cdef int out = p.walk.operands - 1
    locate_tile(&p.walk, kept * p.walk.summed_tiles, &tile)
    if p.walk.axes[p.walk.column_axis].summed:  # the totals of rows are stored as one row
        tile.columns = 1 if p.walk.axes[p.walk.row_axis].summed else tile.rows
        tile.planes[out].step = tile.planes[out].pitch if tile.columns > 1 else p.walk.itemsize[out]
    tile.rows = 1
    if p.divisor != 1:
        planes[0] = planes[2] = Plane(<char*>totals, 0, sizeof(double))
        planes[1] = Plane(<char*>&p.divisor, 0, 0)
        compiled_for(F64)[DIVIDE].run(1, tile.columns, planes)
    deliver(&p.walk, &tile, out, tile_kernels_for(FLOAT64), <char*>totals, <char*>spare)


cdef inline Py_ssize_t partial_bytes(const Evaluation* p) noexcept nogil:
    """Where terms are sliced, each piece's totals wait at the start of the scratch space."""
    return p.pieces * MOST_TOTALS * sizeof(double) if p.slices > 1 else 0


cdef void sum_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    """A piece is one slice of the tiles that add to the same totals."""
    cdef const Evaluation* p = (<EvaluationRun*>state).plan
    cdef char* partial = (<EvaluationRun*>state).scratch
    cdef char* scratch = partial + partial_bytes(p) + worker * p.worker_bytes
    cdef const Dimension* rows = &p.walk.axes[p.walk.row_axis]
    cdef const Dimension* columns = &p.walk.axes[p.walk.column_axis]
    cdef Py_ssize_t count = rows.block if columns.summed else columns.block, length = p.walk.summed_tiles
    cdef Py_ssize_t piece, kept, part, number, used = min(<Py_ssize_t>MOST_TOTALS, (count + 15) & ~15)
    cdef double totals[MOST_TOTALS]
    cdef Plane values
    cdef WalkTile tile
    cdef int out = p.walk.operands - 1
    cdef bint is_one_run = length == 1 and rows.summed and rows.extent <= SHORT_RUN and not columns.summed and (
        p.walk.storage[out] == p.kernels.storage and columns.stride[out] == p.kernels.itemsize
    )
    for piece in range(first_piece(p, task), first_piece(p, task + 1)):
        if is_one_run:
            locate_tile(&p.walk, piece, &tile)
            values = evaluate(p, &tile, scratch)
            p.kernels.sum_one_run(tile.planes[out].data, values, tile.rows, tile.columns, p.divisor)
            continue
        kept = quotient(piece, p.slices)
        part = piece - kept * p.slices
        memset(totals, 0, used * sizeof(double))
        for number in range(quotient(part * length, p.slices), quotient((part + 1) * length, p.slices)):
            locate_tile(&p.walk, kept * length + number, &tile)
            values = evaluate(p, &tile, scratch)
            if columns.summed:
                p.kernels.sum_rows(totals, not rows.summed, values, tile.rows, tile.columns)
            else:
                p.kernels.sum_columns(totals, values, tile.rows, tile.columns)
        if p.slices == 1:
            store_totals(p, kept, totals)
        else:
            memset(totals + used, 0, (MOST_TOTALS - used) * sizeof(double))
            memcpy(partial + piece * sizeof(totals), totals, sizeof(totals))


cdef bint run_evaluation(void* state, char* scratch, int threads) noexcept nogil:
    global went_down
    cdef const Evaluation* p = <Evaluation*>state
    cdef EvaluationRun running = EvaluationRun(p, scratch, 0)
    cdef Py_ssize_t kept, part, i
    cdef double* totals
    if threads > 1 and not p.sums:
        went_down = not went_down
        running.mirrored = p.tasks // threads if went_down else 0
    run_tasks(sum_task if p.sums else map_task, &running, p.tasks, threads)
    for kept in range(p.pieces // p.slices if p.slices > 1 else 0):
        totals = <double*>scratch + kept * p.slices * MOST_TOTALS
        for part in range(1, p.slices):
            for i in range(MOST_TOTALS):
                totals[i] += totals[part * MOST_TOTALS + i]
        store_totals(p, kept, totals)
    return True


cdef cnp.ndarray deciding(tuple operands):
    """The array whose dtype the result has, as `backends.reference` chooses it. None if any operand has no kernel."""
    cdef cnp.ndarray found = None, array
    cdef int storage
    for operand in operands:
        if type(operand) is not cnp.ndarray:
            if not (PyFloat_Check(operand) or PyLong_Check(operand)):
                return None
            continue
        array = <cnp.ndarray>operand
        storage = storage_of(array)
        if storage == OTHER:
            return None
        if is_float(storage) and (found is None or weight_of(array) > weight_of(found)):
            found = array
    return found


cdef inline int weight_of(cnp.ndarray array) noexcept:
    return cnp.PyArray_ITEMSIZE(array) + (16 if array.ndim else 0)


cdef cnp.dtype BOOLEAN = cnp.PyArray_DescrFromType(cnp.NPY_BOOL)


@cython.final
cdef class Chain(Preparer):
    """Calls of compiled formulas, each a name and the slots of its operands and result.

    The first `arity` slots are the operands, the constants follow, and the rest are buffers. With no calls, the chain
    copies its one operand.
    """

    cdef FormulaCall* calls
    cdef int arity, call_count, slot_count
    cdef readonly int cost  # in additions
    cdef bint is_truth, follows_first
    cdef tuple constants

    def __cinit__(
        self, int arity, tuple constants not None, list calls not None, bint is_truth, bint follows_first=True
    ):
        self.arity, self.constants, self.is_truth, self.follows_first = arity, constants, is_truth, follows_first
        self.slot_count = known = arity + len(constants)
        self.calls = <FormulaCall*>PyMem_Malloc(len(calls) * sizeof(FormulaCall))
        if self.calls == NULL:
            raise MemoryError()
        if not 0 < arity < MOST_OPERANDS or known > MOST_SLOTS or not (calls or known == 1):
            raise ValueError(f"a chain cannot have {arity} operands and {len(constants)} constants")
        cdef FormulaCall* call
        for name, slots in tuple(calls):
            call = &self.calls[self.call_count]
            call.formula = number_of(name)
            call.arity = compiled_for(F32)[call.formula].arity
            for i, slot in zip(range(call.arity + 1), slots, strict=True):
                call.slots[i] = slot
                if not (known if i == call.arity else 0) <= call.slots[i] < MOST_SLOTS:
                    raise ValueError(f"{name} cannot use slot {slot}")
                self.slot_count = max(self.slot_count, call.slots[i] + 1)
            self.cost += compiled_for(F32)[call.formula].cost
            self.call_count += 1

    def __dealloc__(self):
        PyMem_Free(self.calls)

    cdef Job prepare(self, tuple operands, cnp.ndarray out):
        """Prepare the chain's values: in `out`, or in an array that `result_for` lays out."""
        cdef cnp.ndarray like = deciding(operands)
        cdef bint copies = self.call_count == 0 and len(operands) == 1 and type(operands[0]) is cnp.ndarray
        if copies:  # any type can be copied, and any but the complex ones widened
            like = operands[0]
            if out is not None and not cnp.PyArray_EquivArrTypes(like, out):
                if storage_of(like) == OTHER or (storage_of(like) == FLOAT64 and cnp.PyArray_ITEMSIZE(out) == 2):
                    return None  # a float64 would be rounded twice on its way to 16 bits
                copies, like = False, like if storage_of(out) == BOOL else out
            if PyDataType_REFCHK(like.descr):
                return None
        if like is None or not (copies or is_float(storage_of(like))):
            return None
        cdef cnp.dtype dtype = BOOLEAN if self.is_truth else like.descr
        cdef bint fresh = out is None, flat = is_flat(operands, like if fresh else out)
        if fresh and flat:
            out = empty(like.ndim, <Py_ssize_t*>like.shape, dtype)
        elif fresh:
            out = result_for(operands, dtype, self.follows_first and cnp.PyArray_ITEMSIZE(like) > 2)
        elif not cnp.PyArray_ISWRITEABLE(out) or not (copies or is_float(storage_of(out)) or storage_of(out) == BOOL):
            return None

        cdef int storage = storage_of(like) if not copies else FLOAT64 if cnp.PyArray_ITEMSIZE(like) == 8 else FLOAT32
        cdef Job job = self.start(operands, out, storage, out.ndim, NULL if flat else <Py_ssize_t*>out.shape)
        cdef Evaluation* p = <Evaluation*>job.state
        arrange(&p.walk, self.arity)
        if not fresh and clashes(&p.walk):
            return None
        self.share_out(job, copies)
        return job

    def sum_of_one(self, x, axes, bint keepdims):
        """`sum`, for a chain of one operand."""
        return self.sum((x,), tuple(axes), keepdims, 1, None)

    cpdef Job sum(self, tuple operands, tuple axes, bint keepdims, double divisor, cnp.dtype dtype):
        """Prepare the sums of the chain's values along some axes, divided by a number. They add up in double."""
        if operands is None or axes is None:
            raise TypeError("expected tuples of operands and of axes")
        cdef cnp.ndarray like = deciding(operands)
        cdef Py_ssize_t shape[MOST_AXES]
        cdef Py_ssize_t kept[MOST_AXES]
        cdef bint summed[MOST_AXES]
        cdef int rank = broadcast(operands, shape), count = 0, d
        cdef double size = 1, terms = 1
        for d in range(rank):
            summed[d], size = False, size * shape[d]
        for d in axes:
            if not 0 <= d < rank:
                raise ValueError(f"cannot sum along axis {d} of {rank}")
            summed[d], terms = True, terms * shape[d]
        if like is None or not 0 < size < 2.0 ** 62 or terms == 1:
            return None
        for d in range(rank):
            if keepdims or not summed[d]:
                kept[count], count = 1 if summed[d] else shape[d], count + 1
        cdef cnp.ndarray out = empty(count, kept, like.descr if dtype is None else dtype)
        if not is_float(storage_of(out)):
            return None

        cdef Job job = self.start(operands, None, storage_of(like), rank, shape)
        cdef Evaluation* p = <Evaluation*>job.state
        count = 0
        for d in range(rank):
            p.walk.axes[d].summed = summed[d]
            p.walk.axes[d].stride[self.arity] = 0 if summed[d] else out.strides[count]
            count += keepdims or not summed[d]
        p.walk.data[self.arity], p.walk.storage[self.arity] = out.data, storage_of(out)
        p.walk.itemsize[self.arity], p.walk.operands = cnp.PyArray_ITEMSIZE(out), self.arity + 1
        p.sums, p.divisor, job.result, job.held = True, divisor, out, (job.held, out)
        arrange(&p.walk, max(0, first_full(operands, rank, shape)))
        self.share_out(job, False)
        return job

    cdef Job start(self, tuple operands, cnp.ndarray out, int storage, int rank, const Py_ssize_t* shape):
        """A job that walks the operands and `out`, if there is one, and computes in the type that suits `storage`.

        A null shape says that the walk is flat.
        """
        if len(operands) != self.arity:
            raise TypeError(f"expected {self.arity} operands, got {len(operands)}")
        cdef size_t state_bytes = sizeof(Evaluation) + (rank + 2) * sizeof(Dimension)
        cdef Job job = new_job(run_evaluation, state_bytes, (self, operands, out))
        cdef Evaluation* p = <Evaluation*>job.state
        cdef int i
        p.kernels, p.formulas = tile_kernels_for(storage), compiled_for(F64 if storage == FLOAT64 else F32)
        p.calls, p.call_count, p.slot_count = self.calls, self.call_count, self.slot_count
        p.known, p.sums, job.result = self.arity + len(self.constants), False, out
        if shape == NULL:
            start_flat(&p.walk, <Dimension*>(p + 1), size_of(out))
        else:
            start_walk(&p.walk, <Dimension*>(p + 1), rank, shape)
        for i in range(p.known):
            value = operands[i] if i < self.arity else self.constants[i - self.arity]
            if type(value) is cnp.ndarray and i < self.arity:
                add_array(&p.walk, <cnp.ndarray>value)
                continue
            if storage == FLOAT64:
                p.numbers[i] = value
            else:
                (<float*>&p.numbers[i])[0] = <float><double>value
            if i < self.arity:
                add_number(&p.walk, <char*>&p.numbers[i], p.kernels)
        if out is not None:
            add_array(&p.walk, out)
        return job

    cdef void share_out(self, Job job, bint copies) noexcept:
        """Choose the tiles, the buffers and the threads of a job whose walk is arranged."""
        cdef Evaluation* p = <Evaluation*>job.state
        cdef Py_ssize_t columns = p.walk.axes[p.walk.rank - 1].extent, size = p.kernels.itemsize
        cdef int buffers = self.arity + self.slot_count - p.known, i
        # Short rows that end in part of a vector are joined into one long row.
        p.need = FLAT if columns < 32 and columns % 8 and columns < p.walk.size else ROWS
        cdef bint direct = self.call_count <= (0 if p.sums else 1)
        if self.call_count == 0:
            direct = p.sums and columns >= 8 and is_direct(&p.walk, 0, p.kernels, ROWS) and (
                p.walk.axes[p.walk.rank - 1].stride[0] != 0
            )
            p.need = ROWS if direct else DENSE
        else:
            for i in range(p.walk.operands):
                direct = direct and is_direct(&p.walk, i, p.kernels, p.need)
        p.on_halves = suits_halves(p)
        direct |= p.on_halves
        # Less room for each buffer keeps a long chain's in the level 1 cache.
        p.buffer_bytes = 0 if direct or copies else BUFFER_BYTES if buffers <= 6 else BUFFER_BYTES // 2
        p.worker_bytes = (buffers + 2) * p.buffer_bytes
        cut_into_tiles(&p.walk, p.buffer_bytes // size if p.buffer_bytes else UNBUFFERED_TILE)

        p.pieces, p.slices = p.walk.tiles, 1
        if p.sums:
            p.pieces = quotient(p.walk.tiles, p.walk.summed_tiles)
            while p.pieces < MOST_SLICES and p.slices < p.walk.summed_tiles and p.pieces * WORTH_A_SLICE < p.walk.size:
                p.pieces, p.slices = 2 * p.pieces, 2 * p.slices
        # A core does an addition on a cache line in about a nanosecond, and a buffer costs about two.
        cdef double nanoseconds = size / 64.0 * (self.cost + (2 if direct or copies else 4))  # for each element
        for i in range(p.walk.operands - p.sums):
            if p.walk.axes[p.walk.rank - 1].stride[i] not in (0, p.walk.itemsize[i]):
                nanoseconds += 0.5  # elements that lie apart are moved one by one
        job.threads = threads_for(p.walk.size * nanoseconds)
        p.tasks = 1 if job.threads == 1 else SHORT_TASKS_A_THREAD * job.threads
        job.scratch_bytes = partial_bytes(p) + job.threads * p.worker_bytes
