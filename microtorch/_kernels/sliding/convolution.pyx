"""Convolution and its two gradients, for floating-point arrays of any strides and up to three spatial axes.

This checks the arrays and chooses the method. bands.pxd cuts up the work, and tasks.pyx does it. Every sum runs in an
order that follows from the shapes alone.
"""

cimport numpy as cnp

from microtorch._kernels.arrays cimport F32, F64, ceil_div
from microtorch._kernels.elementwise.operands cimport empty
from microtorch._kernels.elementwise.walks cimport FLOAT32, FLOAT64, is_float, storage_of
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.products.dense cimport kernels_for
from microtorch._kernels.products.micro cimport NATIVE
from microtorch._kernels.runtime cimport instruction_set, threads_for
from microtorch._kernels.sliding.bands cimport (
    INPUT, OUTPUT, WEIGHT, Scheme, Steps, Sought, groups_fill_vectors, is_narrow, plan_shares, plan_windows, reach,
)
from microtorch._kernels.sliding.staging cimport AXES, LAST, Image, convolution_kernels, volume
from microtorch._kernels.sliding.stencils cimport plan_stencil, suits_stencil
from microtorch._kernels.sliding.tasks cimport run_scheme

cnp.import_array()


cdef enum:
    FEWEST_WINOGRAD_CHANNELS = 16  # below these two, the transforms cost more than they save
    FEWEST_SQUARES = 32
    SUM_OVERHEAD = 8  # multiply-adds that take as long as starting and storing a vector of sums
    LANE_SUM_OVERHEAD = 2  # the same with a group in each lane, where a single step has a loop of its own

cdef double WINOGRAD_TIME = 0.6  # as a share of the direct product's, with the transforms

cdef struct Attempts:
    # The first may multiply by zeros that are no part of the sum, or subtract a value from itself, and so turn an
    # infinity into NaN. If there is a second, it does neither, and runs when the first's result is not finite.
    Scheme schemes[2]
    int count


cdef bint run_attempts(void* state, char* scratch, int threads) noexcept nogil:
    cdef Attempts* attempts = <Attempts*>state
    if not run_scheme(&attempts.schemes[0], scratch, threads) and attempts.count > 1:
        run_scheme(&attempts.schemes[1], scratch, threads)
    return True


cdef Image image_of(cnp.ndarray array, int first_axis, int grouped, Py_ssize_t groups) noexcept:
    """Of the array's first two axes, one is the image's first and the other its channels. The groups divide one."""
    cdef Image image
    cdef int channel_axis = 1 - first_axis, a, d
    cdef Py_ssize_t extents[2]
    extents = [array.shape[0], array.shape[1]]
    extents[grouped] //= groups
    image.data, image.group_stride = array.data, extents[grouped] * array.strides[grouped]
    image.extent[0], image.stride[0] = extents[first_axis], array.strides[first_axis]
    image.channels, image.channel_stride = extents[channel_axis], array.strides[channel_axis]
    for a in range(1, AXES):
        d = array.ndim - AXES + a
        image.extent[a], image.stride[a] = array.shape[d] if d >= 2 else 1, array.strides[d] if d >= 2 else 0
    return image


cdef bint read_steps(Steps* steps, slides, Py_ssize_t samples, Py_ssize_t channels) except -1:
    """Return whether the slides are ones that the kernels take."""
    cdef int a, first = AXES - len(slides)
    cdef double size = <double>samples * channels, last_tap
    if not 0 < first < AXES:
        return False
    for a in range(AXES):
        slide = slides[a - first] if a >= first else (1, 1, 1, 1, 0)
        steps.windows[a], steps.size[a], steps.stride[a], steps.dilation[a], steps.padding[a] = slide
        if min(steps.windows[a], steps.size[a], steps.stride[a], steps.dilation[a]) < 1 or steps.padding[a] < 0:
            return False
        last_tap = (steps.size[a] - 1.0) * steps.dilation[a]
        size *= steps.padding[a] + <double>steps.windows[a] * steps.stride[a] + last_tap
    steps.windows[0] = samples
    return size < 2.0 ** 38  # so that no size of a buffer can overflow


cdef bint suits_winograd(const Scheme* s) noexcept:
    cdef const Steps* steps = &s.steps
    cdef double direct = 1, components = 1
    cdef int a
    for a in range(2, AXES):
        if steps.stride[a] > 1 or steps.dilation[a] > 1 or steps.size[a] < 3:
            return False
        direct *= steps.windows[a] * steps.size[a]
        components *= ceil_div(steps.windows[a], 2) * (3 * ceil_div(steps.size[a], 3) + steps.size[a] // 3)
    return (
        s.gemm.itemsize == 4 and min(s.x.channels, s.y.channels) >= FEWEST_WINOGRAD_CHANNELS
        and volume(steps.windows) >= 4 * FEWEST_SQUARES and direct > 1.5 * components
    )


cdef void skip_unread_pixels(Scheme* s) noexcept:
    """Along an axis where a window is one pixel, stage only those. Adjacent ones, though, are the faster to read."""
    cdef int a
    for a in range(1, AXES):
        if s.steps.size[a] == 1 and s.steps.padding[a] == 0 and (a < LAST or s.steps.stride[a] > 4):
            s.x.extent[a], s.x.stride[a] = ceil_div(s.x.extent[a], s.steps.stride[a]), s.x.stride[a] * s.steps.stride[a]
            s.steps.stride[a] = 1


cdef bint turn_round(Scheme* turned, const Scheme* s) noexcept:
    """Describe the input's gradient as the convolution of Y with the flipped weight. Return whether that is faster."""
    cdef int a
    if volume(s.steps.stride) > 1:
        return False
    turned[0] = s[0]
    turned.sought, turned.x, turned.y, turned.flipped = OUTPUT, s.y, s.x, True
    for a in range(1, AXES):
        turned.steps.windows[a], turned.steps.padding[a] = s.x.extent[a], reach(&s.steps, a, 1) - 1 - s.steps.padding[a]
    # Each way's multiply-adds of vectors. Gathering also meets every zero around Y, and adding shares stores more.
    cdef double taps = volume(s.steps.size), filled = <double>s.x.channels / s.gemm.lanes
    cdef bint in_lanes = groups_fill_vectors(s, s.x.channels)
    cdef double vectors = filled if in_lanes else ceil_div(s.x.channels, s.gemm.lanes), shares = taps * vectors
    if is_narrow(s):
        shares = taps / s.steps.size[LAST] * ceil_div(s.steps.size[LAST] * s.x.channels, s.gemm.lanes)
    cdef double gathered = taps * s.y.channels * (WINOGRAD_TIME if suits_winograd(turned) else 1)
    gathered = gathered * filled if suits_stencil(turned) else (gathered + SUM_OVERHEAD) * vectors
    shares *= s.y.channels + (LANE_SUM_OVERHEAD if in_lanes else SUM_OVERHEAD)
    return volume(s.x.extent) * gathered <= volume(s.y.extent) * shares


cdef Job prepare(Sought sought, cnp.ndarray x, cnp.ndarray w, cnp.ndarray y, cnp.ndarray bias, geometry):
    """The array that is sought is given as None."""
    cdef cnp.ndarray first = y if sought == INPUT else x, second = y if sought == WEIGHT else w
    cdef int storage = storage_of(first), rank = first.ndim, a
    cdef Py_ssize_t groups
    cdef Scheme s
    extents, slides, groups = geometry
    if (
        not is_float(storage) or storage_of(second) != storage or groups < 1
        or not rank == second.ndim == len(slides) + 2 == len(extents) + 2
        or not cnp.PyArray_SIZE(first) or not cnp.PyArray_SIZE(second)
    ):
        return None
    cdef Py_ssize_t inputs = w.shape[1] * groups if x is None else x.shape[1]
    cdef Py_ssize_t outputs = y.shape[1] if w is None else w.shape[0]
    if not read_steps(&s.steps, slides, first.shape[0], max(inputs, outputs)):
        return None
    cdef Py_ssize_t shapes[3][5]  # of y, x and w, in the order of `Sought`
    shapes[0][0], shapes[1][0], shapes[2][0] = first.shape[0], first.shape[0], outputs
    shapes[0][1], shapes[1][1], shapes[2][1] = outputs, inputs, inputs // groups
    for a in range(2, rank):
        shapes[0][a], shapes[2][a] = s.steps.windows[AXES - rank + a], s.steps.size[AXES - rank + a]
        shapes[1][a] = extents[a - 2]
    if inputs % groups or outputs % groups or not (fits(y, shapes[0]) and fits(x, shapes[1]) and fits(w, shapes[2])):
        return None
    if bias is not None and (storage_of(bias) != storage or bias.ndim != 1 or bias.shape[0] != shapes[<int>sought][1]):
        return None
    cdef cnp.ndarray result = empty(rank, shapes[<int>sought], first.descr)
    if not cnp.PyArray_SIZE(result):
        return None

    cdef int accumulator = F64 if storage == FLOAT64 else F32
    storage = NATIVE if storage >= FLOAT32 else storage
    s.kernels, s.gemm = convolution_kernels[instruction_set()][accumulator], kernels_for(accumulator)
    s.mover.read, s.mover.write = s.kernels.read[storage], s.kernels.write[storage]
    s.mover.itemsize = cnp.PyArray_ITEMSIZE(result)
    s.sought, s.groups, s.storage = sought, groups, storage
    s.flipped = s.winograd = s.stencil = s.narrow = False
    s.x, s.y = image_of(result if x is None else x, 0, 1, groups), image_of(result if y is None else y, 0, 1, groups)
    s.w = image_of(result if w is None else w, sought != INPUT, 0, groups)
    s.bias.data = NULL
    if bias is not None:
        s.bias = Image(bias.data, [1, 1, 1, 1], [0, 0, 0, 0], s.w.channels, bias.strides[0], 0)
        s.bias.group_stride = s.w.channels * bias.strides[0]
    cdef Job job = new_job(run_attempts, sizeof(Attempts), (x, w, y, bias, result))
    job.result = result
    plan_attempts(job, &s)
    return job


cdef bint fits(cnp.ndarray array, const Py_ssize_t* shape) noexcept:
    cdef int d
    for d in range(0 if array is None else array.ndim):
        if array.shape[d] != shape[d]:
            return False
    return True


cdef void plan_attempts(Job job, Scheme* exact) noexcept:
    cdef Attempts* attempts = <Attempts*>job.state
    cdef Scheme* s = &attempts.schemes[0]
    # A core does about four multiply-adds of vectors in a nanosecond, and stages about four elements.
    cdef double products = <double>volume(exact.y.extent) * volume(exact.w.extent) * exact.groups
    cdef double elements = volume(exact.x.extent) * exact.x.channels + volume(exact.y.extent) * exact.y.channels
    job.threads = threads_for((products * exact.w.channels / exact.gemm.lanes + elements * exact.groups) / 4)
    cdef bint quick  # whether there is a faster way than the exact one to try first
    if exact.sought == INPUT:
        quick = turn_round(s, exact)
    else:
        skip_unread_pixels(exact)
        s[0], quick = exact[0], suits_winograd(exact)
    s.winograd = quick and suits_winograd(s)
    attempts.schemes[quick], attempts.count = exact[0], 1 + quick
    cdef int attempt
    cdef size_t needed
    for attempt in range(attempts.count):
        s = &attempts.schemes[attempt]
        if s.sought == INPUT:
            plan_shares(s, job.threads)
        elif s.sought == OUTPUT and suits_stencil(s):
            s.stencil = True
            plan_stencil(s, job.threads)
        else:
            plan_windows(s, job.threads)
        needed = s.table_bytes + s.partial_bytes + job.threads * s.worker_bytes
        job.scratch_bytes = max(job.scratch_bytes, needed)


def convolve(cnp.ndarray x not None, cnp.ndarray weight not None, cnp.ndarray bias, geometry):
    return prepare(OUTPUT, x, weight, None, bias, geometry)


def convolve_transposed(cnp.ndarray grad not None, cnp.ndarray weight not None, cnp.ndarray bias, geometry):
    return prepare(INPUT, None, weight, grad, bias, geometry)


def convolve_weight(cnp.ndarray x not None, cnp.ndarray grad not None, geometry):
    return prepare(WEIGHT, x, None, grad, None, geometry)
