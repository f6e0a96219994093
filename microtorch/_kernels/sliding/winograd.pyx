"""Winograd's convolution of float32 images (samples, channels, height, width), on 2 by 2 tiles of the result.

A task transforms a run of tiles into 16 components, multiplies each, and uses the products, all within its own
cache. Tiles come in strips along a row, and strips are counted on through the rows and the samples.
"""

import numpy as np

from microtorch._kernels.arrays cimport F32, ceil_div, round_up
from microtorch._kernels.products.blocks cimport Matrix, from_element, multiply_panel, panel_width, turned
from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.products.micro cimport GemmKernels
from microtorch._kernels.products.dense cimport kernels_for
from microtorch._kernels.runtime cimport Task, instruction_set, run_tasks, threads_for


cdef extern from "sliding/winograd.h" nogil:
    enum:
        STRIP_TILES

    ctypedef struct Strip:
        char* image
        Py_ssize_t channels, height, width, top, left, tiles, component_pitch
        char* components
        const char* bias

    ctypedef int (*StripKernel)(const Strip*) noexcept nogil

    ctypedef struct WinogradKernels:
        StripKernel from_inputs, from_gradients, to_outputs

    const WinogradKernels* winograd_kernels[3][2]

cdef enum:
    LINE = 16  # elements
    CACHED_ELEMENTS = 1 << 16  # components made at a time
    FEWEST_TILES = 48  # of a run, or reading the weights takes longer than using them
    MOST_SLICES = 8

cdef struct Job:
    const WinogradKernels* transforms
    const GemmKernels* kernels
    Strip inputs, outputs  # the first row of tiles of the first sample, whole
    Py_ssize_t down, row_strips, strips, run  # rows of tiles in a sample; strips in a row, in all and in a run
    Matrix weights  # the first component's; or the sums of their gradient, for the first slice
    Py_ssize_t weights_pitch, slice_strips, chunk
    char* scratch
    Py_ssize_t scratch_bytes
    bint poisoned


cdef Py_ssize_t transform(
    Job* job, StripKernel kernel, const Strip* origin, Py_ssize_t channels, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    """Run a kernel on these strips of an image that has so many channels in all. Return how many tiles they hold."""
    cdef Strip strip = origin[0]
    cdef Py_ssize_t row = first // job.row_strips, tile = first % job.row_strips * STRIP_TILES, tiles = 0
    cdef Py_ssize_t sample_bytes = channels * strip.height * strip.width * sizeof(float)
    strip.image += row // job.down * sample_bytes
    row %= job.down
    for _ in range(first, stop):
        strip.top, strip.left = origin.top + 2 * row, origin.left + 2 * tile
        strip.tiles = min(<Py_ssize_t>STRIP_TILES, origin.tiles - tile)
        strip.components = origin.components + tiles * strip.channels * sizeof(float)
        if kernel(&strip):
            job.poisoned = True
        tiles, tile = tiles + strip.tiles, tile + strip.tiles
        if tile == origin.tiles:
            tile, row = 0, row + 1
        if row == job.down:
            strip.image, row = strip.image + sample_bytes, 0
    return tiles


cdef inline Matrix component(const Strip* strip, Py_ssize_t index) noexcept nogil:
    """A row for each tile, and a column for each channel."""
    cdef char* data = strip.components + index * strip.component_pitch * sizeof(float)
    return Matrix(data, strip.channels * sizeof(float), sizeof(float))


cdef inline void open_scratch(const Job* job, Strip* inputs, Strip* outputs, int worker) noexcept nogil:
    inputs[0], outputs[0] = job.inputs, job.outputs
    inputs.components = job.scratch + worker * job.scratch_bytes
    outputs.components = inputs.components + 16 * inputs.component_pitch * sizeof(float)


cdef void multiply(
    const Job* job, Matrix c, Matrix a, Matrix b, Py_ssize_t rows, Py_ssize_t depth, Py_ssize_t columns, bint adds
) noexcept nogil:
    cdef Py_ssize_t j = 0, width = panel_width(job.kernels)
    while j < columns:
        multiply_panel(
            job.kernels, from_element(c, 0, j), a, from_element(b, 0, j), rows, depth, min(width, columns - j), adds
        )
        j += width


cdef void convolve_task(void* argument, Py_ssize_t task, int worker) noexcept nogil:
    cdef Job* job = <Job*>argument
    cdef Strip inputs, outputs
    cdef Matrix weights = job.weights
    open_scratch(job, &inputs, &outputs, worker)
    cdef Py_ssize_t first = task * job.run, stop = min(first + job.run, job.strips), i
    cdef Py_ssize_t tiles = transform(job, job.transforms.from_inputs, &inputs, inputs.channels, first, stop)
    for i in range(16):
        multiply(
            job, component(&outputs, i), component(&inputs, i), weights, tiles, inputs.channels, outputs.channels, False
        )
        weights.data += job.weights_pitch
    transform(job, job.transforms.to_outputs, &outputs, outputs.channels, first, stop)


cdef void correlate_task(void* argument, Py_ssize_t task, int worker) noexcept nogil:
    """Sum over one slice of the strips, for one chunk of the output channels."""
    cdef Job* job = <Job*>argument
    cdef Strip inputs, outputs
    open_scratch(job, &inputs, &outputs, worker)
    cdef Py_ssize_t channels = outputs.channels, chunks = ceil_div(channels, job.chunk), part = task // chunks
    cdef Py_ssize_t channel = task % chunks * job.chunk, start = part * job.slice_strips, first = start, stop, tiles, i
    outputs.image += channel * outputs.height * outputs.width * sizeof(float)
    outputs.channels = min(job.chunk, channels - channel)
    cdef Matrix sums
    while first < min(start + job.slice_strips, job.strips):
        stop = min(first + job.run, start + job.slice_strips, job.strips)
        tiles = transform(job, job.transforms.from_inputs, &inputs, inputs.channels, first, stop)
        transform(job, job.transforms.from_gradients, &outputs, channels, first, stop)
        for i in range(16):
            sums = from_element(job.weights, (16 * part + i) * channels + channel, 0)
            multiply(
                job, sums, turned(component(&outputs, i)), component(&inputs, i), outputs.channels, tiles,
                inputs.channels, first > start,
            )
        first = stop


cdef Strip origin_of(const float[:, :, :, ::1] images, Py_ssize_t top, Py_ssize_t left, Py_ssize_t tiles):
    return Strip(
        image=<char*>&images[0, 0, 0, 0], channels=images.shape[1], height=images.shape[2], width=images.shape[3],
        top=top, left=left, tiles=tiles, components=NULL, component_pitch=0, bias=NULL,
    )


cdef int start_job(Job* job, const float[:, :, :, ::1] x, const float[:, :, :, ::1] y, int top, int left) except -1:
    """Describe inputs `x`, which `top` and `left` zeros precede, and outputs `y`. Return how many threads to use."""
    if x.shape[0] != y.shape[0] or not min(x.shape[0], x.shape[1], y.shape[1], y.shape[2], y.shape[3]):
        raise ValueError("expected as many outputs as inputs, and not empty ones")
    cdef Py_ssize_t across = ceil_div(y.shape[3], 2), channels = x.shape[1] + y.shape[1]
    job.transforms, job.kernels = winograd_kernels[instruction_set()][<int>F32], kernels_for(F32)
    job.inputs, job.outputs, job.poisoned = origin_of(x, -top, -left, across), origin_of(y, 0, 0, across), False
    job.down, job.row_strips = ceil_div(y.shape[2], 2), ceil_div(across, STRIP_TILES)
    job.strips = y.shape[0] * job.down * job.row_strips
    cdef Py_ssize_t fewest = FEWEST_TILES * (1 if x.shape[1] * y.shape[1] <= 4096 else 2)
    job.run = max(fewest, CACHED_ELEMENTS // (16 * channels)) * job.row_strips // across
    return threads_for(2.0 * y.shape[0] * job.down * across * channels)


cdef int run_job(Job* job, Task task, Py_ssize_t count, int threads) except -1:
    cdef Py_ssize_t tiles = job.run * min(<Py_ssize_t>STRIP_TILES, job.inputs.tiles)
    # An odd number of lines keeps the components from competing for cache sets, and gives room to read whole vectors.
    job.inputs.component_pitch = round_up(tiles * job.inputs.channels, 2 * LINE) + LINE
    job.outputs.component_pitch = round_up(tiles * job.outputs.channels, 2 * LINE) + LINE
    job.scratch_bytes = 16 * (job.inputs.component_pitch + job.outputs.component_pitch) * sizeof(float)
    job.scratch = allocate(threads * job.scratch_bytes)
    run_tasks(task, job, count, threads)
    release(job.scratch)
    return 0


def convolve(
    const float[:, :, :, ::1] x not None, const float[:, :, ::1] weights not None, const float[::1] bias,
    float[:, :, :, ::1] out not None, int top, int left,
):
    """Fill `out`, and return whether all of it is finite. `weights` is (16, inputs, outputs padded to whole lines)."""
    cdef Job job
    cdef int threads = start_job(&job, x, out, top, left)
    if weights.shape[0] != 16 or weights.shape[1] != x.shape[1] or weights.shape[2] < round_up(out.shape[1], LINE):
        raise ValueError("the weights do not match the images")
    if bias is not None:
        if bias.shape[0] != out.shape[1]:
            raise ValueError("expected a bias for each channel")
        job.outputs.bias = <const char*>&bias[0]
    job.weights = Matrix(<char*>&weights[0, 0, 0], weights.shape[2] * sizeof(float), sizeof(float))
    job.weights_pitch = weights.shape[1] * job.weights.down
    job.run = ceil_div(job.strips, round_up(ceil_div(job.strips, job.run), threads))
    run_job(&job, convolve_task, ceil_div(job.strips, job.run), threads)
    return not job.poisoned


def correlate(const float[:, :, :, ::1] x not None, const float[:, :, :, ::1] grad not None, int top, int left):
    """The gradient of the weights' components, as terms to add up: (slices, 16, outputs, inputs).

    The slices follow from the shapes alone, and take no more memory than the images.
    """
    cdef Job job
    cdef int threads = start_job(&job, x, grad, top, left)
    cdef Py_ssize_t inputs = x.shape[1], outputs = grad.shape[1]
    cdef Py_ssize_t affordable = grad.shape[0] * grad.shape[2] * grad.shape[3] * (inputs + outputs) // 16
    cdef Py_ssize_t slices = 1
    while slices < MOST_SLICES and 2 * slices <= min(job.strips // job.run, affordable // (inputs * outputs)):
        slices *= 2
    job.slice_strips = ceil_div(job.strips, slices)
    slices = ceil_div(job.strips, job.slice_strips)
    job.chunk = round_up(ceil_div(outputs, ceil_div(threads, slices)), LINE)
    result = np.empty((slices, 16, outputs, inputs), np.float32)
    cdef float[:, :, :, ::1] sums = result
    job.weights = Matrix(<char*>&sums[0, 0, 0, 0], inputs * sizeof(float), sizeof(float))
    run_job(&job, correlate_task, slices * ceil_div(outputs, job.chunk), threads)
    return result
