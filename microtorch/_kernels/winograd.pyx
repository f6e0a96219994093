"""Between float32 images (samples, channels, height, width) and the components of their 2 by 2 tiles.

A band is one row of tiles, counted on through the samples. `components` is (16, bands, tiles in a band, channels),
and may have bands to spare.
"""

from microtorch._kernels.arrays cimport F32, ceil_div
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for


cdef extern from "simd/winograd.h" nogil:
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

cdef struct Job:
    StripKernel kernel
    Strip origin  # the first band of the first sample, whole
    Py_ssize_t first_band, sample_bands, strips
    bint poisoned


cdef void strip_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef Job* job = <Job*>argument
    cdef Strip strip = job.origin
    cdef Py_ssize_t band = task // job.strips, tile = task % job.strips * STRIP_TILES
    strip.components += (band * strip.tiles + tile) * strip.channels * sizeof(float)
    band += job.first_band
    strip.image += band // job.sample_bands * strip.channels * strip.height * strip.width * sizeof(float)
    strip.top += band % job.sample_bands * 2
    strip.left += tile * 2
    strip.tiles = min(<Py_ssize_t>STRIP_TILES, strip.tiles - tile)
    if job.kernel(&strip):
        job.poisoned = True


cdef bint transform(
    StripKernel kernel, const float[:, :, :, ::1] images, const float[:, :, :, ::1] components, Py_ssize_t first_band,
    Py_ssize_t bands, Py_ssize_t sample_bands, Py_ssize_t top, Py_ssize_t left, const float* bias,
) except -1:
    cdef Py_ssize_t channels = images.shape[1]
    if (
        min(bands, sample_bands, first_band + 1) < 1 or first_band + bands > images.shape[0] * sample_bands
        or components.shape[0] != 16 or components.shape[1] < bands or components.shape[3] != channels
    ):
        raise ValueError("the components do not match the images")
    cdef Job job
    job.kernel, job.first_band, job.sample_bands, job.poisoned = kernel, first_band, sample_bands, False
    job.origin = Strip(
        image=<char*>&images[0, 0, 0, 0], channels=channels, height=images.shape[2], width=images.shape[3], top=top,
        left=left, tiles=components.shape[2], components=<char*>&components[0, 0, 0, 0],
        component_pitch=components.shape[1] * components.shape[2] * channels, bias=<const char*>bias,
    )
    job.strips = ceil_div(job.origin.tiles, STRIP_TILES)
    run_tasks(strip_task, &job, bands * job.strips, threads_for(2.0 * bands * job.origin.tiles * channels))
    return job.poisoned


def from_inputs(
    const float[:, :, :, ::1] images not None, float[:, :, :, ::1] components not None, bands not None,
    int sample_bands, int top, int left,
):
    """Transform the 4 by 4 inputs of each tile in a range of bands. `top` and `left` zeros precede an image."""
    cdef StripKernel kernel = winograd_kernels[instruction_set()][<int>F32].from_inputs
    transform(kernel, images, components, bands.start, len(bands), sample_bands, -top, -left, NULL)


def from_gradients(
    const float[:, :, :, ::1] images not None, float[:, :, :, ::1] components not None, bands not None
):
    """The transpose of `to_outputs`."""
    cdef StripKernel kernel = winograd_kernels[instruction_set()][<int>F32].from_gradients
    transform(kernel, images, components, bands.start, len(bands), ceil_div(images.shape[2], 2), 0, 0, NULL)


def to_outputs(
    float[:, :, :, ::1] images not None, const float[:, :, :, ::1] components not None, bands not None,
    const float[::1] bias,
):
    """Write a range of bands of `images`, adding a bias unless it is None. Return whether all of that is finite."""
    if bias is not None and bias.shape[0] != images.shape[1]:
        raise ValueError("expected a bias for each channel")
    cdef StripKernel kernel = winograd_kernels[instruction_set()][<int>F32].to_outputs
    cdef const float* added = NULL
    if bias is not None:
        added = &bias[0]
    return not transform(kernel, images, components, bands.start, len(bands), ceil_div(images.shape[2], 2), 0, 0, added)
