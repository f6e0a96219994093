# Convolution for groups with too few outputs to fill a vector: depthwise ones above all.
#
# A vector lies along a row, so nothing is transposed. A part of each input plane is copied between zeros, with its odd
# columns apart if the stride is 2. Results are summed in strips of vectors, which run down the plane, or along the row
# if it has few rows. Taps that are as far apart as a strip's vectors make a chain, and share their loads.

from libc.string cimport memset

from microtorch._kernels.arrays cimport ceil_div, round_up
from microtorch._kernels.runtime cimport TASKS_A_THREAD
from microtorch._kernels.sliding.bands cimport Scheme, reach
from microtorch._kernels.sliding.staging cimport (
    AXES, LAST, LINE, LONGEST_CHAIN, TALLEST_STRIP, Region, Stencil, TapChain, clipped, uncrowded, volume,
)

cdef enum:
    STENCIL_BYTES = 24 << 10  # of planes that are staged at a time, which then stay in the level 1 cache
    STENCIL_COLUMNS = 256  # of a part, unless it has few rows: enough that its margins count for little


cdef inline bint runs_along_rows(const Scheme* s) noexcept nogil:
    return s.steps.windows[2] < TALLEST_STRIP - 1


cdef inline bint suits_stencil(const Scheme* s) noexcept nogil:
    cdef Py_ssize_t lanes = s.gemm.lanes
    # Rows that are shorter than a vector are better served by a group in each lane, if there are enough groups.
    cdef Py_ssize_t shortest = lanes if s.groups >= lanes else lanes // 2
    if runs_along_rows(s):
        shortest = TALLEST_STRIP * lanes
    return (
        2 * s.y.channels <= lanes and s.x.stride[LAST] == s.mover.itemsize and s.steps.stride[LAST] <= 2
        and s.x.extent[1] == s.steps.windows[1] == s.steps.size[1] == 1 and s.steps.padding[1] == 0
        and s.steps.windows[LAST] >= shortest
    )


cdef inline void plan_stencil(Scheme* s, int threads) noexcept nogil:
    """A band is one part of the plane, whatever the sample and group, and a block is a run of samples and groups."""
    cdef Py_ssize_t rows = s.steps.windows[2], columns = s.steps.windows[LAST], itemsize = s.gemm.itemsize
    cdef Py_ssize_t planes = s.x.extent[0] * s.groups, stride = s.steps.stride[LAST]
    cdef Py_ssize_t elements = STENCIL_BYTES // (s.x.channels * stride * itemsize * s.steps.stride[2])
    cdef Py_ssize_t widest = max(elements // rows, 2 * s.steps.size[LAST]) if runs_along_rows(s) else STENCIL_COLUMNS
    s.bands_along[LAST] = max(1, columns // max(widest, TALLEST_STRIP * s.gemm.lanes))
    s.band[LAST] = ceil_div(columns, s.bands_along[LAST])
    s.bands_along[2] = max(1, rows // max(elements // s.band[LAST], 2 * TALLEST_STRIP, reach(&s.steps, 2, 1)))
    s.band[2] = ceil_div(rows, s.bands_along[2])
    s.bands, s.sets, s.slices, s.partial_bytes = s.bands_along[2] * s.bands_along[LAST], 1, 1, 0
    s.block = ceil_div(planes, ceil_div(TASKS_A_THREAD * threads, s.bands) if threads > 1 else 1)
    s.blocks = ceil_div(planes, s.block)

    # A row holds each of its phases in turn, with room to read and write a vector past the end.
    cdef Py_ssize_t phase = ceil_div(reach(&s.steps, LAST, s.band[LAST]), stride)
    s.x_grid.pitch[LAST] = round_up(phase + s.gemm.lanes, s.gemm.lanes) * itemsize
    s.x_grid.pitch[2] = uncrowded(stride * s.x_grid.pitch[LAST])
    s.x_grid.channel = uncrowded(reach(&s.steps, 2, s.band[2]) * s.x_grid.pitch[2])
    s.x_grid.size = round_up(s.x.channels * s.x_grid.channel, LINE)
    s.depth = volume(s.w.extent)
    s.w_at = s.x_grid.size
    s.bias_at = s.w_at + round_up(s.y.channels * s.depth * itemsize, LINE) + LINE
    s.worker_bytes = s.bias_at + LINE
    s.table_bytes = round_up(s.depth * sizeof(TapChain) + s.y.channels * (s.depth + 1) * sizeof(Py_ssize_t), LINE)


cdef inline Py_ssize_t list_chains(const Scheme* s, TapChain* chains, Py_ssize_t* offsets) noexcept nogil:
    """Fill in the chains, and return how many there are. List the offsets of a group's weights, in their order, and
    then those of its biases.
    """
    cdef int along = LAST if runs_along_rows(s) else 2, other = 2 + LAST - along, a
    cdef Py_ssize_t distance = s.steps.stride[along] * (s.gemm.lanes if along == LAST else 1)
    cdef Py_ssize_t size = s.steps.size[along]
    cdef Py_ssize_t skip = size if distance % s.steps.dilation[along] else distance // s.steps.dilation[along]
    cdef Py_ssize_t count = 0, listed = 0, c, i, first, left, column, place, k, o
    cdef Py_ssize_t tap[AXES]
    for c in range(s.x.channels):
        for i in range(s.steps.size[other]):
            for first in range(min(skip, size)):
                tap[other], tap[along], left = i, first, ceil_div(size - first, skip)
                while left:
                    column = tap[LAST] * s.steps.dilation[LAST]
                    chains[count].length = ceil_div(left, ceil_div(left, LONGEST_CHAIN))
                    chains[count].offset = (
                        c * s.x_grid.channel + tap[2] * s.steps.dilation[2] * s.x_grid.pitch[2]
                        + column % s.steps.stride[LAST] * s.x_grid.pitch[LAST]
                        + column // s.steps.stride[LAST] * s.gemm.itemsize
                    )
                    for k in range(chains[count].length):
                        offsets[listed + k] = c * s.w.stride[0]
                        for a in range(2, AXES):
                            place = s.steps.size[a] - 1 - tap[a] if s.flipped else tap[a]
                            offsets[listed + k] += place * s.w.stride[a]
                        tap[along] += skip
                    listed, left, count = listed + chains[count].length, left - chains[count].length, count + 1
    for o in range(s.y.channels):
        for k in range(s.depth):
            offsets[o * s.depth + k] = offsets[k] + o * s.w.channel_stride
        offsets[s.y.channels * s.depth + o] = 0 if s.bias.data == NULL else o * s.bias.channel_stride
    return count


cdef inline bint apply_to_block(
    const Scheme* s, Py_ssize_t task, char* own, const TapChain* chains, Py_ssize_t chain_count,
    const Py_ssize_t* offsets,
) noexcept nogil:
    """Compute one part of a run of planes. Return whether any of their weights is not finite."""
    cdef Region band = Region([0, 0, 0, 0], [1, 1, 1, 1]), region = band
    cdef Py_ssize_t number = task % s.bands, part, stride = s.steps.stride[LAST]
    cdef int a
    for a in range(LAST, 1, -1):
        part, number = number % s.bands_along[a], number // s.bands_along[a]
        band.start[a] = part * s.steps.windows[a] // s.bands_along[a]
        band.count[a] = (part + 1) * s.steps.windows[a] // s.bands_along[a] - band.start[a]
        region.start[a] = band.start[a] * s.steps.stride[a] - s.steps.padding[a]
        region.count[a] = reach(&s.steps, a, band.count[a])
    cdef Region inside = clipped(&region, &s.x)
    cdef Py_ssize_t top = (inside.start[2] - region.start[2]) * s.x_grid.pitch[2]
    cdef Py_ssize_t left = inside.start[LAST] - region.start[LAST], itemsize = s.gemm.itemsize
    cdef Stencil stencil = Stencil(
        storage=s.storage, stride=stride, along_rows=runs_along_rows(s), inputs=s.x.channels, outputs=s.y.channels,
        taps=s.depth, x_rows=inside.count[2], x_columns=inside.count[LAST], x_row=s.x.stride[2],
        x_channel=s.x.channel_stride, buffer=own, buffer_row=s.x_grid.pitch[2], buffer_channel=s.x_grid.channel,
        even_at=top + left % stride * s.x_grid.pitch[LAST] + left // stride * itemsize,
        odd_at=top + (left + 1) % stride * s.x_grid.pitch[LAST] + (left + 1) // stride * itemsize,
        window_row=s.steps.stride[2] * s.x_grid.pitch[2], chains=chains, chain_count=chain_count,
        rows=band.count[2], columns=band.count[LAST], y_row=s.y.stride[2], y_channel=s.y.channel_stride,
    )
    cdef const char* x = s.x.data + inside.start[2] * s.x.stride[2] + inside.start[LAST] * s.x.stride[LAST]
    cdef char* y = s.y.data + band.start[2] * s.y.stride[2] + band.start[LAST] * s.y.stride[LAST]
    cdef char* bias = NULL if s.bias.data == NULL else own + s.bias_at
    cdef Py_ssize_t first = task // s.bands * s.block, sample = first // s.groups, group = first % s.groups, plane
    cdef Py_ssize_t weights = s.y.channels * s.depth
    cdef bint spoilt = False
    memset(own, 0, s.x_grid.size)
    for plane in range(first, min(first + s.block, s.x.extent[0] * s.groups)):
        if s.groups > 1 or plane == first:
            spoilt |= s.kernels.gather(s.storage, own + s.w_at, s.w.data + group * s.w.group_stride, offsets, weights)
            if bias != NULL:
                s.kernels.gather(
                    s.storage, bias, s.bias.data + group * s.bias.group_stride, offsets + weights, s.y.channels
                )
        s.kernels.apply_stencil(
            &stencil, x + sample * s.x.stride[0] + group * s.x.group_stride,
            y + sample * s.y.stride[0] + group * s.y.group_stride, own + s.w_at, bias,
        )
        group += 1
        if group == s.groups:
            sample, group = sample + 1, 0
    return spoilt
