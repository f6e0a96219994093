# Copying a region of an array to a buffer in which the channels of a pixel are adjacent, and back.
#
# This is the only place where convolution meets its arrays, so it alone deals with strides, padding and 16-bit floats.

from libc.string cimport memset

from microtorch._kernels.arrays cimport Axes, Axis, add_axis, clear_axes, list_offsets, round_up
from microtorch._kernels.products.micro cimport Tile


cdef extern from "sliding/convolution.h" nogil:
    ctypedef struct PixelRun:
        char* array
        Py_ssize_t count, step, channels, channel_stride
        char* buffer
        const Py_ssize_t* places
        const char* bias

    ctypedef struct SquareRun:
        char* pixels
        const Py_ssize_t* places
        Py_ssize_t count, down, across, channel_bytes
        char* components
        Py_ssize_t pitch, component_pitch, top, left

    ctypedef struct TapChain:
        Py_ssize_t offset, length

    ctypedef struct Stencil:
        int storage, stride, along_rows
        Py_ssize_t inputs, outputs, taps, x_rows, x_columns, x_row, x_channel
        char* buffer
        Py_ssize_t buffer_row, buffer_channel, even_at, odd_at, window_row
        const TapChain* chains
        Py_ssize_t chain_count, rows, columns, y_row, y_channel

    enum:
        TALLEST_STRIP, LONGEST_CHAIN

    ctypedef int (*PixelKernel)(const PixelRun*) noexcept nogil
    ctypedef void (*SquareKernel)(const SquareRun*) noexcept nogil

    ctypedef struct ConvolutionKernels:
        PixelKernel read[3]
        PixelKernel write[3]
        void (*sweep_lanes)(const Tile*, Py_ssize_t, bint) noexcept nogil
        SquareKernel from_inputs, from_gradients, from_taps, to_outputs, to_taps
        void (*apply_stencil)(const Stencil*, const char*, char*, const char*, const char*) noexcept nogil
        int (*gather)(int, char*, const char*, const Py_ssize_t*, Py_ssize_t) noexcept nogil

    const ConvolutionKernels* convolution_kernels[3][2]

cdef enum:
    AXES = 4  # samples, depth, height and width; an array of lower rank has extents of 1
    LAST = AXES - 1
    LINE = 64  # bytes in a cache line, and in the widest vector
    LISTED_PIXELS = 512  # whose places are listed at a time, on the stack

# An array of pixels. In a weight the taps are the pixels, and one of its two kinds of channel is the first axis.
cdef struct Image:
    char* data
    Py_ssize_t extent[AXES]
    Py_ssize_t stride[AXES]
    Py_ssize_t channels  # in a group
    Py_ssize_t channel_stride, group_stride

cdef struct Region:  # of an image's pixels. It may reach outside the image
    Py_ssize_t start[AXES]
    Py_ssize_t count[AXES]

cdef struct Lattice:  # how a buffer holds a region
    Py_ssize_t count[AXES]
    Py_ssize_t pitch[AXES]
    Py_ssize_t channel, size  # bytes from one channel to the next, and in all

cdef struct Channels:  # which ones a buffer holds
    Py_ssize_t group, groups, first, count

cdef struct Mover:
    PixelKernel read, write
    Py_ssize_t itemsize  # of the arrays
    Py_ssize_t lane_bytes  # the size of a vector if its lanes are groups, or 0 if they are channels of one group


cdef inline Py_ssize_t uncrowded(Py_ssize_t pitch) noexcept nogil:
    """A pitch no smaller than this one, at which rows do not compete for a few sets of the cache."""
    return pitch if pitch % (4 * LINE) else pitch + LINE


cdef inline void lay_out(Lattice* grid, Py_ssize_t pixel_bytes) noexcept nogil:
    """Give a grid that has its counts the pitches of C order. It has room to read a vector past its end."""
    cdef int a
    for a in range(LAST, -1, -1):
        grid.pitch[a], pixel_bytes = pixel_bytes, pixel_bytes * grid.count[a]
    grid.size = round_up(pixel_bytes, LINE) + LINE


cdef inline Py_ssize_t volume(const Py_ssize_t* count) noexcept nogil:
    return count[0] * count[1] * count[2] * count[3]


cdef inline void list_places(const Py_ssize_t* count, const Py_ssize_t* pitch, Py_ssize_t* table) noexcept nogil:
    """The offset of each pixel of a grid, in C order."""
    cdef Py_ssize_t listed = 1, i, j
    cdef int a
    table[0] = 0
    for a in range(LAST, -1, -1):
        for i in range(1, count[a]):
            for j in range(listed):
                table[i * listed + j] = table[j] + i * pitch[a]
        listed *= count[a]


cdef inline Region clipped(const Region* region, const Image* image) noexcept nogil:
    cdef Region inside
    cdef int a
    for a in range(AXES):
        inside.start[a] = max(region.start[a], 0)
        inside.count[a] = max(0, min(region.start[a] + region.count[a], image.extent[a]) - inside.start[a])
    return inside


cdef inline bint move(
    const Mover* mover, bint writes, const Image* image, const Region* region, Channels channels, char* buffer,
    const Py_ssize_t* pitch, const char* bias,
) noexcept nogil:
    """Read or write the part of a region that is inside the image. Return whether what was written is not finite."""
    cdef Region inside = clipped(region, image)
    if volume(inside.count) == 0:
        return False
    cdef char* array = image.data + channels.group * image.group_stride + channels.first * image.channel_stride
    cdef Py_ssize_t step = mover.itemsize, length = 1
    cdef int a, outer = AXES  # the axes from `outer` on make one run of evenly spaced pixels
    for a in range(LAST, -1, -1):
        array += inside.start[a] * image.stride[a]
        buffer += (inside.start[a] - region.start[a]) * pitch[a]
        if outer == a + 1 and length == 1 and not writes:
            step = image.stride[a]
        if outer == a + 1 and (inside.count[a] == 1 or image.stride[a] == step * length):
            outer, length = a, length * inside.count[a]

    cdef Axes within
    cdef Axis axis
    clear_axes(&within)
    for a in range(outer, AXES):
        axis.extent, axis.stride = inside.count[a], [pitch[a], 0, 0, 0]
        add_axis(&within, &axis)
        inside.count[a] = 1

    cdef Py_ssize_t places[LISTED_PIXELS]
    cdef PixelKernel kernel = mover.write if writes else mover.read
    cdef PixelRun run
    run.step, run.places, run.bias = step, places, bias
    run.channels = channels.groups if mover.lane_bytes else channels.count
    run.channel_stride = image.group_stride if mover.lane_bytes else image.channel_stride
    cdef Py_ssize_t first, listed = -1, i, j, k, c
    cdef bint spoilt = False
    # Pixels go strictly in order, since the last vector of one may spill into the place of the next.
    for i in range(inside.count[0]):
        for j in range(inside.count[1]):
            for k in range(inside.count[2]):
                first = 0
                while first < length:
                    if first != listed:
                        listed, run.count = first, min(length - first, <Py_ssize_t>LISTED_PIXELS)
                        list_offsets(&within, 0, first, run.count, places)
                    for c in range(channels.count if mover.lane_bytes else 1):
                        run.array = array + i * image.stride[0] + j * image.stride[1] + k * image.stride[2]
                        run.array += first * step + c * image.channel_stride
                        run.buffer = buffer + i * pitch[0] + j * pitch[1] + k * pitch[2] + c * mover.lane_bytes
                        if bias != NULL:
                            run.bias = bias + c * mover.lane_bytes
                        spoilt |= kernel(&run)
                    first += run.count
    return spoilt


cdef inline void read_planes(
    const Mover* mover, const Image* image, const Region* region, Channels channels, char* buffer, const Lattice* grid
) noexcept nogil:
    """Read a region to a plane for each channel. That is the same as reading an image with its columns as channels."""
    cdef Region inside = clipped(region, image), turned_region = region[0]
    cdef Image turned = image[0]
    cdef Lattice planes = grid[0]
    turned.extent[LAST], turned.stride[LAST] = image.channels, image.channel_stride
    turned.channel_stride = mover.itemsize
    turned_region.start[LAST], turned_region.count[LAST], planes.pitch[LAST] = 0, image.channels, grid.channel
    channels.first, channels.count = inside.start[LAST], inside.count[LAST]
    buffer += (inside.start[LAST] - region.start[LAST]) * grid.pitch[LAST]
    if channels.count:
        move(mover, False, &turned, &turned_region, channels, buffer, planes.pitch, NULL)


cdef inline void clear_padding(
    const Image* image, const Region* region, char* buffer, const Lattice* grid, Region* dirty
) noexcept nogil:
    """Have zeros where a region is outside the image. `dirty` is the part of the buffer that may not be zero."""
    cdef Region inside = clipped(region, image)
    cdef bint covers = True
    cdef int a
    for a in range(AXES):
        inside.start[a] -= region.start[a]
        covers &= inside.start[a] <= dirty.start[a]
        covers &= inside.start[a] + inside.count[a] >= min(dirty.start[a] + dirty.count[a], region.count[a])
    if not covers:
        memset(buffer, 0, grid.size)
    else:  # whatever lies beyond a smaller region stays as it was
        for a in range(AXES):
            inside.count[a] = max(inside.count[a], dirty.start[a] + dirty.count[a] - inside.start[a])
    dirty[0] = inside
