"""Jobs that draw from a NumPy generator, or from a `Twister`. Each run takes up its stream where it then stands."""

import ctypes
import os

import numpy as np

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from microtorch._kernels.arrays cimport F64, ceil_div
from microtorch._kernels.elementwise.compiled cimport FormulaKernel, Plane, compiled_for, number_of
from microtorch._kernels.elementwise.walks cimport (
    BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, OTHER, UINT8, TileKernels, is_float, storage_of, tile_kernels_for,
)
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.making.filling cimport PyArray_Pack, empty
from microtorch._kernels.making.twister cimport (
    Mersenne, Twister, twisted_doubles, twisted_floats, twisted_integers, twisted_normals, twisted_permutation,
)
from microtorch._kernels.runtime cimport run_tasks, threads_for

cnp.import_array()


cdef extern from "making/draws.h" nogil:
    enum:
        DRAW_BLOCK

    ctypedef struct bitgen_t:
        void* state

    ctypedef struct Sfc64:
        uint64_t a, b, c, counter
        int has_half
        uint32_t half

    void measure_layers(size_t, size_t)
    void uniform_floats(Sfc64*, float*, Py_ssize_t, int, float, float)
    void uniform_doubles(Sfc64*, double*, Py_ssize_t, double, double)
    void keep_floats_below(float* out, Py_ssize_t count, float start, float end)
    void keep_doubles_below(double* out, Py_ssize_t count, double start, double end)
    void normal_floats(Sfc64*, float*, Py_ssize_t, float, float)
    void normal_doubles(Sfc64*, double*, Py_ssize_t, double, double)
    void bounded_integers(Sfc64*, uint64_t*, Py_ssize_t, uint64_t, uint64_t)
    void float_mask(Sfc64*, float*, Py_ssize_t, float, float)
    void shuffled_integers(Sfc64*, int64_t*, Py_ssize_t)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass

    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)

cdef enum:
    LOCKS = 31  # a generator's address chooses one. With a prime number, two seldom share it

cdef enum Distribution:
    UNIFORM, NORMAL, LONE_NORMAL, EXPONENTIAL, INTEGERS, PERMUTATION, MASK, TRIALS, CHOICES

cdef struct Draw:
    Sfc64* generator
    Mersenne* twister  # one of these two is null
    Distribution distribution
    const TileKernels* floats
    const TileKernels* doubles
    FormulaKernel log
    char* out
    Py_ssize_t count, itemsize
    int storage
    double scale, shift  # of real numbers. A mask is zero or `scale`
    uint64_t low, span  # of integers
    double p  # for a mask or trials
    const char* chances  # or else one for each trial. For choices, the weights
    int chance_storage
    Py_ssize_t rows, width, share  # of the weights, and the rows for each task
    uint64_t success  # the bits of a trial that succeeds, or of what a float64 mask keeps

cdef struct Choosing:
    const Draw* draw
    double* sums  # a row of running sums for each worker
    bint valid

ctypedef fused bits:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef pthread_mutex_t locks[LOCKS]


cdef inline pthread_mutex_t* lock_of(const Draw* draw) noexcept nogil:
    return &locks[(<size_t>draw.generator | <size_t>draw.twister) % LOCKS]


cdef void draw_shares(const Draw* draw, double* out, Py_ssize_t count) noexcept nogil:
    """A block of uniform numbers in [0, 1)."""
    if draw.twister == NULL:
        uniform_doubles(draw.generator, out, count, 1, 0)
    else:
        twisted_doubles(draw.twister, out, count, 1, 0)


cdef void draw_bounded(const Draw* draw, uint64_t* out, Py_ssize_t count) noexcept nogil:
    if draw.twister == NULL:
        bounded_integers(draw.generator, out, count, draw.low, draw.span)
    else:
        twisted_integers(draw.twister, out, count, draw.low, draw.span)


cdef void store(const uint64_t* values, bits* out, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = <bits>values[i]


cdef const double* chances_from(const Draw* draw, Py_ssize_t start, Py_ssize_t count, double* room) noexcept nogil:
    if draw.chance_storage == FLOAT64:
        return <const double*>draw.chances + start
    cdef const char* first = draw.chances + start * (4 if draw.chance_storage == FLOAT32 else 2)
    draw.doubles.widen(<char*>room, first, count, draw.chance_storage)
    return room


cdef bint are_chances(const Draw* draw) noexcept nogil:
    cdef double room[DRAW_BLOCK]
    cdef const double* chances
    cdef Py_ssize_t start = 0, count, i
    cdef bint valid = True
    while start < draw.count:
        count = min(draw.count - start, <Py_ssize_t>DRAW_BLOCK)
        chances = chances_from(draw, start, count, room)
        for i in range(count):
            valid &= (chances[i] >= 0) & (chances[i] <= 1)
        start += count
    return valid


cdef void decide(const Draw* draw, Py_ssize_t start, Py_ssize_t count, bits* out) noexcept nogil:
    """Make a block of a mask, or of trials."""
    cdef double uniform[DRAW_BLOCK]
    cdef double room[DRAW_BLOCK]
    cdef const double* chances
    cdef Py_ssize_t i
    cdef bits success = <bits>draw.success
    cdef double p = draw.p
    if draw.distribution == MASK:
        float_mask(draw.generator, <float*>room, count, <float>p, 1)
        for i in range(count):
            out[i] = success * ((<uint32_t*>room)[i] != 0)
        return
    if draw.twister != NULL and draw.chances != NULL and draw.chance_storage != FLOAT64:
        twisted_floats(draw.twister, <float*>room, count, 1, 0)
        draw.doubles.widen(<char*>uniform, <char*>room, count, FLOAT32)
    else:
        draw_shares(draw, uniform, count)
    if draw.chances == NULL:
        for i in range(count):
            out[i] = success * (uniform[i] < p)
        return
    chances = chances_from(draw, start, count, room)
    for i in range(count):
        out[i] = success * (uniform[i] < chances[i])


cdef void draw_whole(const Draw* draw, Py_ssize_t start, Py_ssize_t count, bits* out) noexcept nogil:
    """Make a block of elements that are written as bits."""
    cdef uint64_t values[DRAW_BLOCK]
    cdef Py_ssize_t i
    if draw.distribution != INTEGERS:
        decide(draw, start, count, out)
    elif is_float(draw.storage):
        draw_bounded(draw, values, count)
        for i in range(count):
            (<double*>values)[i] = <int64_t>values[i]
        draw.doubles.narrow(<char*>out, <char*>values, count, draw.storage)
    elif bits is uint64_t:
        draw_bounded(draw, out, count)
    else:
        draw_bounded(draw, values, count)
        store(values, out, count)


cdef void draw_floats(const Draw* draw, Py_ssize_t count, char* out) noexcept nogil:
    cdef float room[DRAW_BLOCK]
    cdef float* floats = <float*>out if draw.storage == FLOAT32 else room
    cdef float scale = <float>draw.scale, shift = <float>draw.shift
    # A uniform number has only the digits that its type holds, so that nothing rounds up to 1.
    cdef int digits = 11 if draw.storage == FLOAT16 else 8 if draw.storage == BFLOAT16 else 24
    if draw.storage == FLOAT64:
        if draw.distribution == UNIFORM:
            uniform_doubles(draw.generator, <double*>out, count, draw.scale, draw.shift)
        else:
            normal_doubles(draw.generator, <double*>out, count, draw.scale, draw.shift)
        return
    if draw.distribution == UNIFORM:
        uniform_floats(draw.generator, floats, count, digits, scale, shift)
    elif draw.distribution == NORMAL:
        normal_floats(draw.generator, floats, count, scale, shift)
    else:
        float_mask(draw.generator, floats, count, <float>draw.p, scale)
    if draw.storage != FLOAT32:
        draw.floats.narrow(out, <char*>floats, count, draw.storage)


cdef void draw_twisted_floats(const Draw* draw, Py_ssize_t count, char* out) noexcept nogil:
    """A block of uniform numbers. One that rounds up to the end of the range is taken for its start."""
    cdef float room[DRAW_BLOCK]
    cdef float[2] ends = [<float>draw.shift, <float>(draw.shift + draw.scale)]
    cdef uint16_t narrow_ends[2]
    cdef Py_ssize_t i
    if draw.storage == FLOAT64:
        twisted_doubles(draw.twister, <double*>out, count, draw.scale, draw.shift)
        return
    twisted_floats(draw.twister, <float*>out if draw.storage == FLOAT32 else room, count, ends[1] - ends[0], ends[0])
    if draw.storage != FLOAT32:
        draw.floats.narrow(out, <char*>room, count, draw.storage)
        draw.floats.narrow(<char*>narrow_ends, <char*>ends, 2, draw.storage)
        for i in range(count):
            if (<uint16_t*>out)[i] == narrow_ends[1]:
                (<uint16_t*>out)[i] = narrow_ends[0]


cdef void draw_exponentials(const Draw* draw, Py_ssize_t count, char* out) noexcept nogil:
    cdef double room[DRAW_BLOCK]
    cdef Plane planes[2]
    cdef Py_ssize_t i
    cdef double rate = draw.scale
    planes[0] = planes[1] = Plane(<char*>room, 0, sizeof(double))
    draw_shares(draw, room, count)
    for i in range(count):
        room[i] = 1 - room[i] if draw.twister != NULL else room[i] if room[i] else 2.0 ** -54
    draw.log(1, count, planes)
    for i in range(count):
        room[i] /= -rate
    draw.doubles.narrow(out, <char*>room, count, draw.storage)


cdef void choose_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    """Replace each uniform number with the count of running shares that it reaches."""
    cdef Choosing* choosing = <Choosing*>state
    cdef const Draw* draw = choosing.draw
    cdef Py_ssize_t width = draw.width, samples = draw.count // draw.rows, row, i, low, span
    cdef double* sums = choosing.sums + worker * width
    cdef const double* weights
    cdef double total, least, share, middle
    for row in range(task * draw.share, min((task + 1) * draw.share, draw.rows)):
        weights, total, least = chances_from(draw, row * width, width, sums), 0, 0
        for i in range(width):
            least, total = min(least, weights[i]), total + weights[i]
            sums[i] = total
        if least < 0 or not 0 < total < INFINITY:
            choosing.valid = False
            return
        if 8 * samples > width:  # then searching would divide more often than this
            for i in range(width):
                sums[i] /= total
            total = 1
        for i in range(row * samples, (row + 1) * samples):
            share, low, span = (<double*>draw.out)[i], 0, width
            while span > 1:
                middle = sums[low + (span >> 1) - 1]
                low += (span >> 1) * ((middle if total == 1 else middle / total) <= share)
                span -= span >> 1
            (<int64_t*>draw.out)[i] = low


cdef bint run_choices(void* state, char* scratch, int threads) noexcept nogil:
    """The weights are checked as they are used. If any is wrong, the generator is put back."""
    cdef const Draw* draw = <Draw*>state
    cdef Choosing choosing = Choosing(draw, <double*>scratch, True)
    cdef void* generator = <void*>draw.generator if draw.twister == NULL else <void*>draw.twister
    cdef size_t size = sizeof(Sfc64) if draw.twister == NULL else sizeof(Mersenne)
    cdef Mersenne before  # the larger of the two
    cdef Py_ssize_t start = 0
    pthread_mutex_lock(lock_of(draw))
    memcpy(&before, generator, size)
    while start < draw.count:
        draw_shares(draw, <double*>draw.out + start, min(draw.count - start, <Py_ssize_t>DRAW_BLOCK))
        start += DRAW_BLOCK
    run_tasks(choose_task, &choosing, ceil_div(draw.rows, draw.share), threads)
    if not choosing.valid:
        memcpy(generator, &before, size)
    pthread_mutex_unlock(lock_of(draw))
    return choosing.valid


cdef bint run_draw(void* state, char* _scratch, int _threads) noexcept nogil:
    cdef const Draw* draw = <Draw*>state
    cdef Py_ssize_t start, count
    cdef char* out
    if draw.chances != NULL and not are_chances(draw):
        return False
    pthread_mutex_lock(lock_of(draw))
    start = draw.count  # these are made whole, and the others a block at a time
    if draw.distribution == PERMUTATION and draw.twister == NULL:
        shuffled_integers(draw.generator, <int64_t*>draw.out, draw.count)
    elif draw.distribution == PERMUTATION:
        twisted_permutation(draw.twister, <int64_t*>draw.out, draw.count)
    elif draw.twister != NULL and draw.distribution in (NORMAL, LONE_NORMAL):
        twisted_normals(
            draw.twister, draw.out, draw.count, draw.storage, draw.scale, draw.shift, draw.distribution == LONE_NORMAL
        )
    else:
        start = 0
    while start < draw.count:
        count, out = min(draw.count - start, <Py_ssize_t>DRAW_BLOCK), draw.out + start * draw.itemsize
        if draw.twister != NULL and draw.distribution == UNIFORM:
            draw_twisted_floats(draw, count, out)
        elif draw.distribution <= NORMAL or (draw.distribution == MASK and draw.storage != FLOAT64):
            draw_floats(draw, count, out)
        elif draw.distribution == EXPONENTIAL:
            draw_exponentials(draw, count, out)
        elif draw.itemsize == 1:
            draw_whole(draw, start, count, <uint8_t*>out)
        elif draw.itemsize == 2:
            draw_whole(draw, start, count, <uint16_t*>out)
        elif draw.itemsize == 4:
            draw_whole(draw, start, count, <uint32_t*>out)
        else:
            draw_whole(draw, start, count, <uint64_t*>out)
        if draw.distribution == UNIFORM and draw.shift != 0:  # scaling alone stays below the end
            if draw.storage == FLOAT32:
                keep_floats_below(<float*>out, count, <float>draw.shift, <float>(draw.shift + draw.scale))
            elif draw.storage == FLOAT64:
                keep_doubles_below(<double*>out, count, draw.shift, draw.shift + draw.scale)
        start += count
    pthread_mutex_unlock(lock_of(draw))
    return True


cdef Sfc64* state_of(bit_generator) except NULL:
    return <Sfc64*>(<bitgen_t*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")).state


cdef Job prepare(Distribution distribution, source, cnp.ndarray out):
    """A job that fills a contiguous array, or None if there is no kernel for the generator or for the dtype."""
    bit_generator = source.bit_generator
    cdef bint twists = type(bit_generator) is Twister
    if not (twists or type(bit_generator) is KNOWN_GENERATOR) or storage_of(out) == OTHER:
        return None
    if not twists and (distribution == LONE_NORMAL or (distribution == NORMAL and not HAS_NORMAL)):
        return None
    cdef Job job = new_job(run_draw, sizeof(Draw), (bit_generator, out))
    cdef Draw* draw = <Draw*>job.state
    draw.generator = NULL if twists else state_of(bit_generator)
    draw.twister = &(<Twister>bit_generator).mersenne if twists else NULL
    draw.distribution, draw.floats = distribution, tile_kernels_for(FLOAT32)
    draw.out, draw.count, draw.itemsize = out.data, cnp.PyArray_SIZE(out), cnp.PyArray_ITEMSIZE(out)
    draw.storage, draw.chances, draw.doubles = storage_of(out), NULL, tile_kernels_for(FLOAT64)
    draw.scale, draw.shift = 1, -0.0  # adding plus zero would change minus zero
    # A number takes about a nanosecond. Only one thread is used, but a long job frees the GIL.
    job.threads, job.result = threads_for(draw.count), out
    return job


def draw_reals(cnp.dtype dtype not None, shape, source, bint uniform):
    """Prepare the reference's method of this name."""
    cdef cnp.ndarray out = empty(shape, dtype)
    return prepare(UNIFORM if uniform else NORMAL, source, out) if is_float(storage_of(out)) else None


def redraw(cnp.ndarray destination not None, source, str distribution not None, a, b):
    """Prepare the reference's method of this name. Where that rounds 16-bit floats step by step, it is left to it."""
    if not cnp.PyArray_ISCARRAY(destination):
        return None
    if distribution == "integers":
        return prepare_integers(destination, source, a, b)
    if distribution == "trials":
        return prepare_trials(destination, source, a)
    cdef int storage = storage_of(destination)
    if not (is_float(storage) if type(source) is Twister else storage in (FLOAT32, FLOAT64)):
        return None
    cdef Job job = prepare(OF_REALS[distribution], source, destination)
    if job is not None:
        (<Draw*>job.state).scale, (<Draw*>job.state).shift = a, b
        (<Draw*>job.state).log = compiled_for(F64)[LOG].run
    return job


cdef Job prepare_integers(cnp.ndarray out, source, low, high):
    """The dtype must hold every integer of the range."""
    cdef int storage = storage_of(out), digits = 8 * cnp.PyArray_ITEMSIZE(out) - 1
    if is_float(storage):
        digits = 53 if storage == FLOAT64 else 24 if storage == FLOAT32 else 11 if storage == FLOAT16 else 8
    elif storage in (BOOL, UINT8):
        digits = 1 if storage == BOOL else 8
    limit = <uint64_t>1 << min(digits, 63)
    fits = low < high <= limit + is_float(storage) and (0 if storage in (BOOL, UINT8) else -<object>limit) <= low
    cdef Job job = prepare(INTEGERS, source, out) if fits else None
    if job is not None:
        (<Draw*>job.state).low, (<Draw*>job.state).span = <uint64_t><int64_t>low, high - low - 1
    return job


def draw_integers(cnp.dtype dtype not None, shape, source, low, high):
    """Prepare the reference's method of this name."""
    return prepare_integers(empty(shape, dtype), source, low, high)


def permutation(source, Py_ssize_t count):
    """Prepare the reference's method of this name."""
    return prepare(PERMUTATION, source, empty((count,), INT64_DTYPE)) if 0 <= count <= 0xFFFFFFFF else None


def dropout_mask(source, shape, cnp.dtype dtype not None, p):
    """Prepare the reference's method of this name."""
    cdef cnp.ndarray out = empty(shape, dtype)
    cdef Job job = prepare(MASK, source, out) if is_float(storage_of(out)) and 0 <= p < 1 else None
    if job is None:
        return None
    cdef Draw* draw = <Draw*>job.state
    if draw.twister != NULL:
        draw.distribution, draw.p, draw.success = TRIALS, 1 - p, 0
        PyArray_Pack(out.descr, &draw.success, 1 / (1 - p))
        return job
    draw.p, draw.scale = p, 1 / (1 - p)
    if draw.itemsize == 2:  # round it now, from double, as the reference does
        draw.scale = float(np.asarray(draw.scale, dtype))
    memcpy(&draw.success, &draw.scale, sizeof(double))
    return job


def draw_trials(cnp.dtype dtype not None, shape, source, p):
    """Prepare the reference's method of this name."""
    return prepare_trials(empty(shape, dtype), source, p)


cdef Job prepare_trials(cnp.ndarray out, source, p):
    """An array of probabilities must have the result's layout."""
    cdef Job job = prepare(TRIALS, source, out)
    if job is None:
        return None
    cdef Draw* draw = <Draw*>job.state
    draw.success = 0
    PyArray_Pack(out.descr, &draw.success, 1)
    if type(p) is not cnp.ndarray:
        draw.p = p
        return job if 0 <= draw.p <= 1 else None
    if p.shape != (<object>out).shape or not cnp.PyArray_ISCARRAY_RO(p) or not is_float(storage_of(p)):
        return None
    draw.chances, draw.chance_storage, job.held = (<cnp.ndarray>p).data, storage_of(p), (job.held, p)
    return job


def draw_choices(cnp.ndarray weights not None, source, Py_ssize_t samples):
    """Prepare the reference's method of this name."""
    if not (weights.ndim and cnp.PyArray_SIZE(weights) and cnp.PyArray_ISCARRAY_RO(weights)):
        return None
    cdef cnp.ndarray out = empty((*(<object>weights).shape[:weights.ndim - 1], samples), INT64_DTYPE)
    cdef Job job = prepare(CHOICES, source, out) if is_float(storage_of(weights)) else None
    if job is None:
        return None
    cdef Draw* draw = <Draw*>job.state
    draw.chances, draw.chance_storage, job.held = weights.data, storage_of(weights), (job.held, weights)
    draw.width = weights.shape[weights.ndim - 1]
    draw.rows, draw.share = cnp.PyArray_SIZE(weights) // draw.width, ceil_div(DRAW_BLOCK, draw.width + samples)
    # A weight takes about a nanosecond, and a search about twenty.
    job.runner, job.threads = run_choices, threads_for(cnp.PyArray_SIZE(weights) + 20.0 * draw.count)
    job.scratch_bytes = (job.threads if draw.rows > draw.share else 1) * draw.width * sizeof(double)
    return job


def _renew_locks():
    """Also in a forked child, which has lost the thread that may have held one."""
    for i in range(LOCKS):
        pthread_mutex_init(&locks[i], NULL)


cdef bint state_is_as_expected() except -1:
    """NumPy does not promise how it lays out the state. If that ever changes, all draws are left to it."""
    sample = np.random.SFC64(0)
    np.random.Generator(sample).random(dtype=np.float32)
    cdef const Sfc64* found = state_of(sample)
    told = sample.state
    return [found.a, found.b, found.c, found.counter, found.has_half, found.half] == [
        *told["state"]["state"].tolist(), told["has_uint32"], told["uinteger"]
    ]


cdef bint found_normal_functions() except -1:
    """Normal numbers need two functions of the installed NumPy. Where it does not export them, it draws them all."""
    try:
        library = ctypes.CDLL(np.random._generator.__file__)
        functions = library.random_standard_normal_f, library.random_standard_normal
    except (AttributeError, OSError):
        return False
    measure_layers(ctypes.cast(functions[0], ctypes.c_void_p).value, ctypes.cast(functions[1], ctypes.c_void_p).value)
    return True


cdef dict OF_REALS = {"uniform": UNIFORM, "normal": NORMAL, "lone normal": LONE_NORMAL, "exponential": EXPONENTIAL}
cdef int LOG = number_of("log")
cdef cnp.dtype INT64_DTYPE = np.dtype(np.int64)
cdef object KNOWN_GENERATOR = np.random.SFC64 if state_is_as_expected() else None
cdef bint HAS_NORMAL = found_normal_functions()
_renew_locks()
os.register_at_fork(after_in_child=_renew_locks)
