# How a convolution is cut into tasks, and where a task keeps what it works on.
#
# The windows of the input make a matrix X (positions by channels and taps), the weight is a matrix W, and the output
# is Y = X W. The input's gradient adds Y W' to its windows, and the weight's gradient is X' Y. A task takes a band of
# positions and a block of channels, stages its parts of X and Y, and multiplies them with the GEMM's own tiles, which
# reach the windows through tables of offsets. So no window is ever copied on its own.

from microtorch._kernels.arrays cimport ceil_div, round_up
from microtorch._kernels.products.micro cimport GemmKernels
from microtorch._kernels.runtime cimport TASKS_A_THREAD, cache_bytes
from microtorch._kernels.sliding.staging cimport (
    AXES, LAST, LINE, ConvolutionKernels, Lattice, Image, Mover, Region, lay_out, uncrowded, volume,
)

cdef enum Sought:  # which of the three matrices is to be computed
    OUTPUT, INPUT, WEIGHT

cdef enum:
    COMPONENTS = 16  # of a square, in Winograd's method
    FEWEST_ROWS = 48  # of a band, or else reading the weights takes longer than using them
    MOST_ROWS = 1024  # beyond which a longer band saves nothing more
    FEWEST_BLOCK = 64  # channels, which repay staging the other operand again for each block
    MOST_BLOCK = 256  # channels, with which a band of sums still stays in the level 2 cache
    SUMMING_THREADS = 4  # are what a sum is cut for on any machine, since its cuts decide how it rounds
    SLICE_ROWS = 512  # which repay the merging of one more partial sum of the weight's gradient

cdef struct Steps:  # a `Slide` for each axis
    Py_ssize_t windows[AXES]
    Py_ssize_t size[AXES]
    Py_ssize_t stride[AXES]
    Py_ssize_t dilation[AXES]
    Py_ssize_t padding[AXES]

cdef struct Held:  # what a worker's buffers hold from its last task. It comes first in the worker's scratch space
    Py_ssize_t band, block
    Region x_dirty, y_dirty

cdef struct Scheme:
    const ConvolutionKernels* kernels
    const GemmKernels* gemm
    Mover mover
    int storage
    Sought sought
    Image x, w, y, bias  # the bias's data may be null
    Steps steps  # with Winograd's method, a window is a square of 2 by 2 positions
    Py_ssize_t groups
    bint flipped  # the taps are taken last first
    bint winograd, stencil  # the method, if it is not the direct product
    bint planar  # the input has too few channels to fill a vector, so each is staged as a plane of its own
    bint narrow  # a vector of the input's gradient spans several pixels, each with a few channels

    Py_ssize_t channel_bytes  # in a buffer: an element, or a vector of groups
    Py_ssize_t panel, panel_bytes  # channels in a tile's width
    Py_ssize_t set_groups, sets  # groups that go together, in the lanes of a vector
    Py_ssize_t block, blocks  # channels in a block, and blocks in a group
    Py_ssize_t band[AXES]
    Py_ssize_t bands_along[AXES]
    Py_ssize_t bands, slices
    int cut  # a band is whole along the axes after this one, and has one position along those before it
    bint by_bands  # consecutive tasks share a band, and not a block

    Lattice x_grid, y_grid
    Py_ssize_t tap_gap[AXES]  # in `x_grid`. Where that is less than the dilation, what lies between taps is left out
    Lattice taps  # of one panel of the weight
    Lattice rows  # of X and Y in a whole band
    Py_ssize_t depth  # of the sum for one output: with Winograd's method, in one piece of the kernel
    Py_ssize_t pieces[2]  # of 3 by 3 taps, down and across the kernel
    Py_ssize_t x_square, y_square  # bytes of one component of a square
    Py_ssize_t x_component, y_component, w_component  # bytes of one component of a band or a panel
    Py_ssize_t w_panel  # bytes of a panel, as the tiles read it

    # Offsets in a worker's scratch space. The tables and the partial sums come before all of those.
    Py_ssize_t x_at, y_at, w_at, bias_at, taps_at, x_components_at, y_components_at, worker_bytes
    Py_ssize_t table_bytes, partial_bytes


cdef inline Py_ssize_t reach(const Steps* steps, int a, Py_ssize_t windows) noexcept nogil:
    return (windows - 1) * steps.stride[a] + (steps.size[a] - 1) * steps.dilation[a] + 1


cdef inline Py_ssize_t vector_bytes(const Scheme* s, Py_ssize_t channels) noexcept nogil:
    """Of the whole vectors that hold so many channels."""
    return round_up(channels * s.channel_bytes, s.gemm.lanes * s.gemm.itemsize)


cdef inline bint groups_fill_vectors(const Scheme* s, Py_ssize_t channels) noexcept nogil:
    """Whether more lanes are used if each takes a group than if each takes one of a group's channels."""
    cdef Py_ssize_t lanes = s.gemm.lanes
    return s.groups * lanes > channels * round_up(s.groups, lanes)


cdef inline void choose_lanes(Scheme* s, Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t lanes = s.gemm.lanes, itemsize = s.gemm.itemsize
    if groups_fill_vectors(s, channels):
        s.set_groups, s.channel_bytes, s.panel = lanes, lanes * itemsize, 1
    else:
        s.set_groups, s.channel_bytes, s.panel = 1, itemsize, lanes * s.gemm.vectors
    s.mover.lane_bytes = s.channel_bytes if s.set_groups > 1 else 0
    s.sets, s.panel_bytes = ceil_div(s.groups, s.set_groups), s.panel * s.channel_bytes


cdef inline void cut_bands(Scheme* s, const Py_ssize_t* extent, Py_ssize_t most) noexcept nogil:
    """Cut a region into bands of even size, with at most so many positions."""
    cdef int a
    s.cut = 0
    for a in range(LAST, -1, -1):
        s.bands_along[a] = ceil_div(extent[a], max(most, 1))
        s.band[a] = ceil_div(extent[a], s.bands_along[a])
        s.bands_along[a] = ceil_div(extent[a], s.band[a])
        if s.bands_along[a] > 1:
            s.cut = max(s.cut, a)
        most //= extent[a]
    s.bands = volume(s.bands_along)


cdef inline Py_ssize_t band_rows(
    const Scheme* s, Py_ssize_t total, Py_ssize_t row_bytes, Py_ssize_t weight_bytes, int threads
) noexcept nogil:
    """How many rows a band should have, of `total`, if each takes so much room."""
    cdef Py_ssize_t fewest = FEWEST_ROWS * (1 if s.winograd and weight_bytes <= cache_bytes() else 2)
    if total <= MOST_ROWS // 2 and total * row_bytes < weight_bytes:  # then each panel is best packed and used at once
        return total
    cdef Py_ssize_t most = min(cache_bytes() // (2 if s.winograd else 4) // row_bytes, <Py_ssize_t>MOST_ROWS)
    if threads > 1:
        most = min(most, ceil_div(total * s.sets, TASKS_A_THREAD * threads))
    return max(most, fewest)


cdef inline void cut_blocks(Scheme* s, Py_ssize_t channels, Py_ssize_t others, int threads) noexcept nogil:
    """Cut the channels into blocks, each of which will have `others` tasks."""
    cdef Py_ssize_t most = cache_bytes() // 4 // s.w_panel * s.panel
    if s.bands > 1:  # dilated windows share fewer pixels, so there are more to stage again
        most = max(most, FEWEST_BLOCK * min(volume(s.steps.dilation), 2))
    s.blocks = ceil_div(channels, max(s.panel, min(most, <Py_ssize_t>MOST_BLOCK)))
    if threads > 1 and s.blocks * s.sets * others < TASKS_A_THREAD * threads:
        while s.blocks * s.sets * others % threads and s.blocks < threads * TASKS_A_THREAD:
            s.blocks += 1
    s.block = round_up(ceil_div(channels, s.blocks), s.panel)
    s.blocks = ceil_div(channels, s.block)


cdef inline Py_ssize_t take(Py_ssize_t* used, Py_ssize_t size) noexcept nogil:
    used[0] += round_up(size, LINE)
    return used[0] - round_up(size, LINE)


cdef inline void share_scratch(Scheme* s, Py_ssize_t weight_bytes) noexcept nogil:
    cdef Py_ssize_t used = round_up(sizeof(Held), LINE), rows = volume(s.rows.count)
    s.x_at, s.y_at = take(&used, s.x_grid.size), take(&used, s.y_grid.size)
    s.w_at, s.bias_at = take(&used, weight_bytes), take(&used, vector_bytes(s, s.block))
    if s.winograd:
        s.taps_at = take(&used, s.taps.size)
        s.x_components_at = take(&used, s.pieces[0] * s.pieces[1] * COMPONENTS * s.x_component)
        s.y_components_at = take(&used, COMPONENTS * s.y_component)
    s.worker_bytes, s.by_bands = used, weight_bytes < s.x_grid.size
    s.table_bytes = round_up((4 * rows + 3 * s.depth) * sizeof(Py_ssize_t), LINE)


cdef inline void plan_windows(Scheme* s, int threads) noexcept nogil:
    """For the output and the weight's gradient, which both read the windows of the input."""
    cdef Steps* steps = &s.steps
    cdef Py_ssize_t inputs = s.x.channels, outputs = s.y.channels, scale = 1, under_a_tap
    cdef int a
    choose_lanes(s, outputs)
    s.taps.count = steps.size
    s.taps.count[0] = inputs
    if s.winograd:
        for a in range(2, AXES):
            s.pieces[a - 2] = ceil_div(steps.size[a], 3)
            steps.windows[a], steps.size[a], steps.stride[a] = ceil_div(steps.windows[a], 2), steps.size[a] + 1, 2
    lay_out(&s.taps, s.panel_bytes)
    s.depth, s.w_panel = volume(s.taps.count), s.taps.size

    cdef Py_ssize_t x_pixel = uncrowded(vector_bytes(s, inputs))
    s.planar = s.set_groups == 1 and inputs < s.gemm.lanes and s.x.stride[LAST] == s.mover.itemsize
    if s.planar:
        x_pixel = inputs * s.channel_bytes
    cdef Py_ssize_t y_bytes = vector_bytes(s, min(outputs, <Py_ssize_t>MOST_BLOCK))
    cdef Py_ssize_t row_bytes = x_pixel * volume(steps.stride) + y_bytes
    if s.winograd:
        s.depth, scale = inputs * steps.size[1], 2
        s.x_square = uncrowded(vector_bytes(s, s.depth - inputs) + vector_bytes(s, inputs))
        s.w_component = uncrowded(s.depth * s.panel_bytes)
        s.w_panel = s.pieces[0] * s.pieces[1] * COMPONENTS * s.w_component
        row_bytes = COMPONENTS * (s.pieces[0] * s.pieces[1] * s.x_square + y_bytes)

    cdef Py_ssize_t total = volume(steps.windows), weight_bytes = ceil_div(outputs, s.panel) * s.w_panel
    cdef int cutters = SUMMING_THREADS if s.sought == WEIGHT else threads
    cut_bands(s, steps.windows, band_rows(s, total, row_bytes, weight_bytes, cutters))
    s.slices = 1
    if s.sought == WEIGHT:
        cut_blocks(s, outputs, 1, 1)
        while (
            s.slices * s.blocks * s.sets < TASKS_A_THREAD * SUMMING_THREADS and 2 * s.slices <= s.bands
            and 2 * s.slices * SLICE_ROWS <= total * scale
        ):
            s.slices *= 2
    cut_blocks(s, outputs, s.slices if s.sought == WEIGHT else s.bands, threads)

    for a in range(AXES):
        under_a_tap = (s.band[a] - 1) * steps.stride[a] + 1
        s.tap_gap[a] = steps.dilation[a] if s.winograd or s.planar else min(steps.dilation[a], under_a_tap)
        s.rows.count[a], s.x_grid.count[a] = s.band[a], under_a_tap + (steps.size[a] - 1) * s.tap_gap[a]
        s.y_grid.count[a] = s.band[a] * (scale if a >= 2 else 1)
    lay_out(&s.x_grid, s.channel_bytes if s.planar else x_pixel)
    s.x_grid.channel = uncrowded(s.x_grid.size) if s.planar else s.channel_bytes
    s.x_grid.size = inputs * s.x_grid.channel if s.planar else s.x_grid.size
    lay_out(&s.y_grid, uncrowded(vector_bytes(s, min(s.block, outputs))))
    if s.winograd:
        s.y_square = s.y_grid.pitch[LAST]
        s.x_component = uncrowded(round_up(volume(s.band) * s.x_square, LINE))
        s.y_component = uncrowded(round_up(volume(s.band) * s.y_square, LINE))
    share_scratch(s, s.block // s.panel * s.w_panel)
    s.partial_bytes = s.slices * s.sets * s.blocks * (s.block // s.panel) * s.taps.size if s.slices > 1 else 0


cdef inline bint is_narrow(const Scheme* s) noexcept nogil:
    return (
        s.x.channels < s.gemm.lanes and s.steps.size[LAST] > 1 and s.steps.dilation[LAST] == 1
        and not groups_fill_vectors(s, s.x.channels)
    )


cdef inline Py_ssize_t margin(const Scheme* s, int a) noexcept nogil:
    """Pixels on each side of a band of the input's gradient, for the shares that a vector adds to its neighbours."""
    return s.steps.size[a] - 1 if s.narrow and a == LAST else 0


cdef inline void plan_shares(Scheme* s, int threads) noexcept nogil:
    """For the input's gradient. A band is a region of the input, and takes the shares of every window that meets it."""
    cdef Steps* steps = &s.steps
    cdef Py_ssize_t inputs = s.x.channels, outputs = s.y.channels, pitch
    cdef Py_ssize_t spacing = max(volume(steps.stride), volume(s.x.extent) // volume(steps.windows))  # pixels a window
    cdef int a
    choose_lanes(s, inputs)
    s.narrow, s.depth, s.slices, s.partial_bytes = is_narrow(s), outputs, 1, 0
    # The weight is laid out as (*taps, outputs, panel), or if narrow as (*other taps, outputs, last taps, inputs).
    s.taps.pitch[0] = uncrowded(vector_bytes(s, steps.size[LAST] * inputs) + LINE) if s.narrow else s.panel_bytes
    pitch = uncrowded(outputs * s.taps.pitch[0])
    for a in range(LAST, 0, -1):
        s.taps.pitch[a] = inputs * s.channel_bytes if s.narrow and a == LAST else pitch
        pitch *= 1 if s.narrow and a == LAST else steps.size[a]
    s.w_panel = s.taps.size = round_up(pitch, LINE)

    cdef Py_ssize_t y_pixel = uncrowded(vector_bytes(s, outputs))
    cdef Py_ssize_t row_bytes = y_pixel + spacing * min(inputs, <Py_ssize_t>MOST_BLOCK) * s.channel_bytes
    cdef Py_ssize_t weight_bytes = ceil_div(inputs, s.panel) * s.w_panel
    cdef Py_ssize_t total = ceil_div(volume(s.x.extent), spacing)
    cdef Py_ssize_t rows = band_rows(s, total, row_bytes, weight_bytes, SUMMING_THREADS)
    # Windows that straddle the end of a narrow band are computed twice, so it must be far longer than they are.
    cut_bands(s, s.x.extent, max(rows * spacing, 16 * margin(s, LAST)))
    cut_blocks(s, inputs, s.bands, threads)

    for a in range(AXES):
        if a > s.cut:
            s.x_grid.count[a] = max(reach(steps, a, steps.windows[a]), steps.padding[a] + s.x.extent[a])
            s.y_grid.count[a] = steps.windows[a]
        else:
            s.x_grid.count[a] = s.band[a] + 2 * margin(s, a)
            s.y_grid.count[a] = min(steps.windows[a], (s.band[a] + reach(steps, a, 1) - 2) // steps.stride[a] + 1)
        s.rows.count[a], s.tap_gap[a] = 1 if a < s.cut else s.y_grid.count[a], steps.dilation[a]
    lay_out(&s.x_grid, inputs * s.channel_bytes if s.narrow else uncrowded(vector_bytes(s, min(s.block, inputs))))
    lay_out(&s.y_grid, y_pixel)
    share_scratch(s, s.block // s.panel * s.w_panel)
    s.by_bands = s.block // s.panel * s.w_panel < s.y_grid.size


cdef inline Region band_of(const Scheme* s, Py_ssize_t number, const Py_ssize_t* extent) noexcept nogil:
    cdef Region band
    cdef int a
    for a in range(LAST, -1, -1):
        band.start[a] = number % s.bands_along[a] * s.band[a]
        band.count[a] = min(s.band[a], extent[a] - band.start[a])
        number //= s.bands_along[a]
    return band
