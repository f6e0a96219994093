"""Running a convolution's scheme: the tasks that stage, multiply and write each band. See bands.pxd."""

from libc.string cimport memset

from microtorch._kernels.arrays cimport ceil_div, round_up
from microtorch._kernels.products.blocks cimport count_in
from microtorch._kernels.products.micro cimport TILE_ROWS, Tile
from microtorch._kernels.runtime cimport run_tasks
from microtorch._kernels.sliding.bands cimport (
    COMPONENTS, INPUT, OUTPUT, WEIGHT, Held, Scheme, Steps, band_of, margin, reach, vector_bytes,
)
from microtorch._kernels.sliding.staging cimport (
    AXES, LAST, Channels, Lattice, Image, Region, SquareKernel, SquareRun, TapChain, clear_padding, clipped,
    list_places, move, read_planes, volume,
)
from microtorch._kernels.sliding.stencils cimport apply_to_block, list_chains


cdef enum:
    PANEL_BYTES = 12 << 10  # of B that a sweep reads: it stays in the level 1 cache while rows of A pass
    SHARED_ROWS = 96  # whose shares are added for every tap in turn, while their pixels are in the level 1 cache
    MERGED_INPUTS = 16  # channels of the weight's gradient that one task merges

cdef struct Running:
    const Scheme* s
    # Offsets of a band's rows in the buffers, and of the steps of a sum. With Winograd's method those are offsets of
    # squares in the buffers, and the second three are offsets in one component.
    Py_ssize_t* x_rows
    Py_ssize_t* y_rows
    Py_ssize_t* x_steps
    Py_ssize_t* w_rows
    Py_ssize_t* x_squares
    Py_ssize_t* y_squares
    Py_ssize_t* w_squares
    TapChain* chains  # of a stencil, whose weights' offsets are in `w_rows`
    Py_ssize_t chain_count
    char* partial_sums
    char* workers
    bint spoilt

cdef struct Factors:  # C = A B, where B and C are in panels
    const char* a
    const Py_ssize_t* a_rows
    const Py_ssize_t* a_steps
    const char* b
    char* c
    const Py_ssize_t* c_rows
    Py_ssize_t b_step, b_panel, c_panel, rows, depth, width  # the width is in bytes
    bint adjacent  # the steps of A are an element apart


cdef void multiply(const Scheme* s, const Factors* f, bint adds) noexcept nogil:
    cdef double wide = 1
    cdef float narrow = 1
    cdef Tile tile
    cdef Py_ssize_t vector = s.gemm.lanes * s.gemm.itemsize, step = 0, panel, width, vectors, number, row
    cdef Py_ssize_t most = ceil_div(f.depth, ceil_div(f.depth, max(128, PANEL_BYTES // s.panel_bytes)))
    tile.a, tile.b_step, tile.addend_repeats = f.a, f.b_step, False
    tile.alpha = tile.beta = <void*>&narrow if s.gemm.itemsize == 4 else <void*>&wide
    while step < f.depth:
        tile.depth, tile.a_steps = min(most, f.depth - step), f.a_steps + step
        for panel in range(ceil_div(f.width, s.panel_bytes)):
            width = min(s.panel_bytes, f.width - panel * s.panel_bytes)
            tile.columns, vectors = width >> (2 if s.gemm.itemsize == 4 else 3), ceil_div(width, vector) - 1
            tile.b, tile.c = f.b + panel * f.b_panel + step * f.b_step, f.c + panel * f.c_panel
            tile.a_rows, tile.c_rows, tile.addend_rows = f.a_rows, f.c_rows, f.c_rows
            tile.addend = tile.c if adds or step else NULL
            if s.set_groups > 1:
                s.kernels.sweep_lanes(&tile, f.rows, False)
            elif s.gemm.sweep[0] != NULL:
                s.gemm.sweep[vectors](&tile, f.rows, f.adjacent)
            else:
                for number in range(ceil_div(f.rows, TILE_ROWS)):
                    row = number * TILE_ROWS
                    tile.a_rows, tile.c_rows, tile.addend_rows = f.a_rows + row, f.c_rows + row, f.c_rows + row
                    s.gemm.tile[min(f.rows - row, <Py_ssize_t>TILE_ROWS) - 1][vectors](&tile)
        step += most


cdef Channels block_of(const Scheme* s, Py_ssize_t number) noexcept nogil:
    cdef Py_ssize_t group = number // s.blocks * s.set_groups, first = number % s.blocks * s.block
    return Channels(group, min(s.set_groups, s.groups - group), first, min(s.block, s.w.channels - first))


cdef inline Channels all_of(const Image* image, Channels block) noexcept nogil:
    return Channels(block.group, block.groups, 0, image.channels)


cdef inline Channels panel_of(const Scheme* s, Channels block, Py_ssize_t panel) noexcept nogil:
    cdef Py_ssize_t first = panel * s.panel
    return Channels(block.group, block.groups, block.first + first, min(s.panel, block.count - first))


cdef bint move_taps(
    const Scheme* s, bint writes, Channels panel, char* buffer, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """Move one panel of the weight, for these indices of its first axis."""
    cdef Region region
    cdef Py_ssize_t pitch[AXES]
    cdef int a
    for a in range(AXES):
        region.start[a], region.count[a], pitch[a] = 0, s.w.extent[a], s.taps.pitch[a]
        if s.flipped and a:
            buffer, pitch[a] = buffer + (region.count[a] - 1) * pitch[a], -pitch[a]
    region.start[0], region.count[0] = first, count
    return move(&s.mover, writes, &s.w, &region, panel, buffer + first * pitch[0], pitch, NULL)


cdef inline Py_ssize_t piece_start(const Scheme* s, int a, Py_ssize_t piece) noexcept nogil:
    """A short last piece overlaps the one before it. Sticking out, it would let other pixels' rounding errors in."""
    return min(3 * piece, s.w.extent[a] - 3)


cdef void transform_taps(const Running* r, SquareKernel kernel, char* taps, char* components) noexcept nogil:
    """Between one panel of the weight and its components, a piece of 3 by 3 taps at a time."""
    cdef const Scheme* s = r.s
    cdef SquareRun run = SquareRun(
        pixels=taps, places=r.w_squares, count=s.depth, down=s.taps.pitch[2], across=s.taps.pitch[3],
        channel_bytes=s.panel_bytes, components=components, pitch=s.panel_bytes, component_pitch=s.w_component,
        top=0, left=0,
    )
    cdef Py_ssize_t i, j
    for i in range(s.pieces[0]):
        for j in range(s.pieces[1]):
            run.pixels = taps + piece_start(s, 2, i) * run.down + piece_start(s, 3, j) * run.across
            run.top, run.left = 3 * i - piece_start(s, 2, i), 3 * j - piece_start(s, 3, j)
            kernel(&run)
            run.components += COMPONENTS * s.w_component


cdef void pack_block(const Running* r, char* own, Channels block) noexcept nogil:
    """Put a block of the weight and of the bias in a worker's buffers."""
    cdef const Scheme* s = r.s
    cdef Py_ssize_t panel
    cdef char* packed
    if s.winograd:
        memset(own + s.taps_at, 0, s.taps.size)
    for panel in range(ceil_div(block.count, s.panel)):
        packed = own + s.w_at + panel * s.w_panel
        move_taps(s, False, panel_of(s, block, panel), own + s.taps_at if s.winograd else packed, 0, s.w.extent[0])
        if s.winograd:
            transform_taps(r, s.kernels.from_taps, own + s.taps_at, packed)
    cdef Region pixel = Region([0, 0, 0, 0], [1, 1, 1, 1])
    if s.bias.data != NULL:
        move(&s.mover, False, &s.bias, &pixel, block, own + s.bias_at, s.taps.pitch, NULL)


cdef void stage_pixels(const Scheme* s, char* own, const Region* band, Channels block) noexcept nogil:
    """Put the pixels under a band's windows in a worker's buffer: as one region, or as one for each far-flung tap."""
    cdef Region region, part
    cdef Py_ssize_t parts[AXES]
    cdef Py_ssize_t number, rest
    cdef char* buffer = own + s.x_at
    cdef int a
    for a in range(AXES):
        parts[a] = s.steps.size[a] if s.tap_gap[a] < s.steps.dilation[a] else 1
        region.start[a] = band.start[a] * s.steps.stride[a] - s.steps.padding[a]
        region.count[a] = reach(&s.steps, a, band.count[a])
    if volume(parts) == 1:
        clear_padding(&s.x, &region, buffer, &s.x_grid, &(<Held*>own).x_dirty)
    elif volume(clipped(&region, &s.x).count) < volume(region.count):
        memset(buffer, 0, s.x_grid.size)
    if s.planar:
        read_planes(&s.mover, &s.x, &region, block, buffer, &s.x_grid)
        return
    for number in range(volume(parts)):
        part, rest, buffer = region, number, own + s.x_at
        for a in range(AXES):
            if parts[a] > 1:
                part.start[a] += rest % parts[a] * s.steps.dilation[a]
                part.count[a] -= (parts[a] - 1) * s.steps.dilation[a]
                buffer += rest % parts[a] * s.tap_gap[a] * s.x_grid.pitch[a]
                rest //= parts[a]
        move(&s.mover, False, &s.x, &part, all_of(&s.x, block), buffer, s.x_grid.pitch, NULL)


cdef void stage_windows(const Running* r, char* own, const Region* band, Channels block) noexcept nogil:
    """Stage a band's part of X, and with Winograd's method its components too."""
    cdef const Scheme* s = r.s
    stage_pixels(s, own, band, block)
    if not s.winograd:
        return
    cdef SquareRun run = SquareRun(
        pixels=NULL, places=r.x_squares, count=volume(band.count), down=s.x_grid.pitch[2], across=s.x_grid.pitch[3],
        channel_bytes=s.x.channels * s.channel_bytes, components=NULL, pitch=s.x_square, component_pitch=s.x_component,
        top=0, left=0,
    )
    cdef Py_ssize_t piece, plane
    for piece in range(s.pieces[0] * s.pieces[1]):
        for plane in range(s.steps.size[1]):  # the kernel's planes count as more channels
            run.pixels = own + s.x_at + plane * s.steps.dilation[1] * s.x_grid.pitch[1]
            run.pixels += piece_start(s, 2, piece // s.pieces[1]) * run.down
            run.pixels += piece_start(s, 3, piece % s.pieces[1]) * run.across
            run.components = own + s.x_components_at + piece * COMPONENTS * s.x_component + plane * run.channel_bytes
            s.kernels.from_inputs(&run)


cdef void transform_outputs(
    const Running* r, SquareKernel kernel, char* own, const Region* band, Channels block
) noexcept nogil:
    cdef const Scheme* s = r.s
    cdef SquareRun run = SquareRun(
        pixels=own + s.y_at, places=r.y_squares, count=volume(band.count), down=s.y_grid.pitch[2],
        across=s.y_grid.pitch[3], channel_bytes=block.count * s.channel_bytes, components=own + s.y_components_at,
        pitch=s.y_square, component_pitch=s.y_component, top=0, left=0,
    )
    kernel(&run)


cdef Region outputs_of(const Scheme* s, Region band) noexcept nogil:
    cdef int a
    for a in range(2, AXES if s.winograd else 0):
        band.start[a], band.count[a] = 2 * band.start[a], 2 * band.count[a]
    return band


cdef void multiply_band(
    const Running* r, char* own, char* weights, Py_ssize_t rows, Channels block, bint adds
) noexcept nogil:
    """Compute a band of Y from the packed weights, or set or add to `weights` the band's part of their gradient."""
    cdef const Scheme* s = r.s
    cdef Factors f
    cdef char* x = own + (s.x_components_at if s.winograd else s.x_at)
    cdef char* y = own + (s.y_components_at if s.winograd else s.y_at)
    f.width, f.adjacent = vector_bytes(s, block.count), False
    if s.sought == OUTPUT:
        f.a_rows, f.a_steps, f.c_rows, f.rows, f.depth = r.x_rows, r.x_steps, r.y_rows, rows, s.depth
        f.b_step, f.b_panel, f.c_panel = s.panel_bytes, s.w_panel, s.panel_bytes
        f.adjacent = s.winograd or (s.depth == s.x.channels and not s.planar)
    else:
        f.a_rows, f.a_steps, f.c_rows, f.rows, f.depth = r.x_steps, r.x_rows, r.w_rows, s.depth, rows
        f.b_step, f.b_panel, f.c_panel = s.y_grid.pitch[LAST], s.panel_bytes, s.w_panel
    if not s.winograd:
        f.a, f.b, f.c = x, weights if s.sought == OUTPUT else y, y if s.sought == OUTPUT else weights
        multiply(s, &f, adds)
        return
    cdef Py_ssize_t component, i, j, number
    for component in range(COMPONENTS):
        # The first component along an axis is the first tap's alone, which a kernel's last piece may lack.
        for i in range(s.w.extent[2] // 3 if component // 4 == 0 else s.pieces[0]):
            for j in range(s.w.extent[3] // 3 if component % 4 == 0 else s.pieces[1]):
                number = (i * s.pieces[1] + j) * COMPONENTS + component
                f.a = x + number * s.x_component
                if s.sought == OUTPUT:
                    f.b, f.c, adds = weights + number * s.w_component, y + component * s.y_component, i or j
                else:
                    f.b, f.c = y + component * s.y_component, weights + number * s.w_component
                multiply(s, &f, adds)


cdef inline bint is_new(Py_ssize_t* held, Py_ssize_t wanted) noexcept nogil:
    held[0], wanted = wanted, wanted - held[0]
    return wanted != 0


cdef (Py_ssize_t, Py_ssize_t) band_and_block(const Scheme* s, Py_ssize_t task) noexcept nogil:
    if s.by_bands:
        return task // (s.sets * s.blocks), task % (s.sets * s.blocks)
    return task % s.bands, task // s.bands


cdef void write_band(
    Running* r, char* own, const Image* image, const Region* region, Channels block, char* buffer, const Lattice* grid
) noexcept nogil:
    cdef const char* bias = NULL if r.s.bias.data == NULL else own + r.s.bias_at
    if move(&r.s.mover, True, image, region, block, buffer, grid.pitch, bias):
        r.spoilt = True


cdef void output_task(void* running, Py_ssize_t task, int worker) noexcept nogil:
    cdef Running* r = <Running*>running
    cdef const Scheme* s = r.s
    cdef char* own = r.workers + worker * s.worker_bytes
    cdef Py_ssize_t band_number, block_number
    band_number, block_number = band_and_block(s, task)
    cdef Region band = band_of(s, band_number, s.steps.windows), outputs = outputs_of(s, band)
    cdef Channels block = block_of(s, block_number)
    if is_new(&(<Held*>own).band, band_number * s.groups + block.group):
        stage_windows(r, own, &band, block)
    if is_new(&(<Held*>own).block, block_number):
        pack_block(r, own, block)
    multiply_band(r, own, own + s.w_at, volume(band.count), block, False)
    if s.winograd:
        transform_outputs(r, s.kernels.to_outputs, own, &band, block)
    write_band(r, own, &s.y, &outputs, block, own + s.y_at, &s.y_grid)


cdef inline char* partial_sums(const Running* r, Py_ssize_t part, Py_ssize_t block_number) noexcept nogil:
    cdef const Scheme* s = r.s
    return r.partial_sums + (block_number * s.slices + part) * (s.block // s.panel) * s.taps.size


cdef void weight_task(void* running, Py_ssize_t task, int worker) noexcept nogil:
    """Sum one block of the weight's gradient over one slice of the bands."""
    cdef Running* r = <Running*>running
    cdef const Scheme* s = r.s
    cdef char* own = r.workers + worker * s.worker_bytes
    cdef Py_ssize_t part = task // (s.sets * s.blocks), block_number = task % (s.sets * s.blocks), number, panel
    cdef Py_ssize_t first = part * s.bands // s.slices
    cdef Channels block = block_of(s, block_number)
    cdef char* partial = partial_sums(r, part, block_number)
    cdef char* sums = own + s.w_at if s.winograd or s.slices == 1 else partial
    cdef char* taps
    cdef Region band, outputs
    for number in range(first, (part + 1) * s.bands // s.slices):
        band = band_of(s, number, s.steps.windows)
        outputs = outputs_of(s, band)
        if is_new(&(<Held*>own).band, number * s.groups + block.group):
            stage_windows(r, own, &band, block)
        clear_padding(&s.y, &outputs, own + s.y_at, &s.y_grid, &(<Held*>own).y_dirty)
        move(&s.mover, False, &s.y, &outputs, block, own + s.y_at, s.y_grid.pitch, NULL)
        if s.winograd:
            transform_outputs(r, s.kernels.from_gradients, own, &band, block)
        multiply_band(r, own, sums, volume(band.count), block, number > first)
    for panel in range(ceil_div(block.count, s.panel)):
        taps = sums + panel * s.w_panel
        if s.winograd:
            taps = own + s.taps_at if s.slices == 1 else partial + panel * s.taps.size
            transform_taps(r, s.kernels.to_taps, taps, sums + panel * s.w_panel)
        if s.slices == 1 and move_taps(s, True, panel_of(s, block, panel), taps, 0, s.x.channels):
            r.spoilt = True


cdef void merge_task(void* running, Py_ssize_t task, int _worker) noexcept nogil:
    """Add up the slices of one block, in order, for a few input channels."""
    cdef Running* r = <Running*>running
    cdef const Scheme* s = r.s
    cdef Py_ssize_t runs = ceil_div(s.x.channels, MERGED_INPUTS), first = task % runs * MERGED_INPUTS, panel, part, at
    cdef Py_ssize_t count = min(<Py_ssize_t>MERGED_INPUTS, s.x.channels - first)
    cdef Channels block = block_of(s, task // runs)
    cdef char* total = partial_sums(r, 0, task // runs)
    for panel in range(ceil_div(block.count, s.panel)):
        at = panel * s.taps.size + first * s.taps.pitch[0]
        for part in range(1, s.slices):
            s.gemm.accumulate(
                total + at, partial_sums(r, part, task // runs) + at, count * s.taps.pitch[0] // s.gemm.itemsize
            )
        if move_taps(s, True, panel_of(s, block, panel), total + panel * s.taps.size, first, count):
            r.spoilt = True


cdef (Py_ssize_t, Py_ssize_t) windows_meeting(
    const Scheme* s, const Region* band, int a, Py_ssize_t first_tap, Py_ssize_t last_tap
) noexcept nogil:
    """The first and the number of the windows along an axis in which any of these taps falls within the band."""
    if a > s.cut:
        return 0, s.steps.windows[a]
    cdef Py_ssize_t start = band.start[a] + s.steps.padding[a], stride = s.steps.stride[a], gap = s.steps.dilation[a]
    cdef Py_ssize_t first = ceil_div(max(0, start - last_tap * gap), stride)
    cdef Py_ssize_t stop = ceil_div(max(0, start + band.count[a] - first_tap * gap), stride)
    return first, max(0, min(stop, s.steps.windows[a]) - first)


cdef void add_apart(const Scheme* s, Factors f) noexcept nogil:
    """Add narrow rows, which overlap. A tile must not hold two that do, so each sweep takes rows some way apart."""
    cdef Py_ssize_t a_rows[SHARED_ROWS]
    cdef Py_ssize_t c_rows[SHARED_ROWS]
    cdef Py_ssize_t apart = overlapping_rows(s), first, i
    cdef Factors some = f
    some.a_rows, some.c_rows = a_rows, c_rows
    for first in range(min(apart, f.rows)):
        some.rows = ceil_div(f.rows - first, apart)
        for i in range(some.rows):
            a_rows[i], c_rows[i] = f.a_rows[first + i * apart], f.c_rows[first + i * apart]
        multiply(s, &some, True)


cdef inline Py_ssize_t overlapping_rows(const Scheme* s) noexcept nogil:
    cdef Py_ssize_t pixel = s.x_grid.pitch[LAST]
    cdef Py_ssize_t width = min(s.panel_bytes, s.steps.size[LAST] * pixel)
    return min(ceil_div(width, s.steps.stride[LAST] * pixel), s.steps.windows[LAST])


cdef void input_task(void* running, Py_ssize_t task, int worker) noexcept nogil:
    """Each window adds its shares to the pixels under it. So no weight meets a zero, whatever the stride or padding."""
    cdef Running* r = <Running*>running
    cdef const Scheme* s = r.s
    cdef const Steps* steps = &s.steps
    cdef char* own = r.workers + worker * s.worker_bytes
    cdef Py_ssize_t band_number, block_number
    band_number, block_number = band_and_block(s, task)
    cdef Region band = band_of(s, band_number, s.x.extent), windows
    cdef Channels block = block_of(s, block_number)
    cdef char* pixels = own + s.x_at  # the band's first
    cdef int a
    for a in range(AXES):
        windows.start[a], windows.count[a] = windows_meeting(s, &band, a, 0, steps.size[a] - 1)
        pixels += (steps.padding[a] if a > s.cut else margin(s, a)) * s.x_grid.pitch[a]
    if is_new(&(<Held*>own).band, band_number * s.groups + block.group):
        move(&s.mover, False, &s.y, &windows, all_of(&s.y, block), own + s.y_at, s.y_grid.pitch, NULL)
    if is_new(&(<Held*>own).block, block_number):
        pack_block(r, own, block)
    memset(own + s.x_at, 0, s.x_grid.size)

    cdef Factors f
    f.a_steps, f.depth, f.adjacent, f.c_panel = r.x_steps, s.depth, True, s.panel_bytes
    f.b_step, f.b_panel = s.taps.pitch[0], s.panel_bytes if s.narrow else s.w_panel
    f.width = steps.size[LAST] * s.x_grid.pitch[LAST] if s.narrow else vector_bytes(s, block.count)
    cdef Py_ssize_t total = volume(s.rows.count), done = 0, first, count, i, j, k
    cdef Py_ssize_t most = total if s.set_groups > 1 else SHARED_ROWS * (overlapping_rows(s) if s.narrow else 1)
    cdef Py_ssize_t tap[AXES]
    most = min(most, round_up(ceil_div(total, ceil_div(total, most)), TILE_ROWS))
    while done < total:
        f.a_rows, f.c_rows = r.y_rows + done, r.x_rows + done
        for i in range(steps.size[1]):
            for j in range(steps.size[2]):
                for k in range(1 if s.narrow else steps.size[3]):
                    tap, f.a, f.b, f.c, f.rows = [0, i, j, k], own + s.y_at, own + s.w_at, pixels, 1
                    for a in range(AXES):
                        first, count = windows_meeting(s, &band, a, tap[a], tap[a] + margin(s, a))
                        f.a += (first - windows.start[a]) * s.y_grid.pitch[a]
                        f.b += tap[a] * s.taps.pitch[a]
                        first = first * steps.stride[a] + tap[a] * steps.dilation[a] - steps.padding[a]
                        f.c += (first - band.start[a]) * s.x_grid.pitch[a]
                        f.rows *= count
                    f.rows = min(f.rows - done, most)
                    if f.rows > 0 and s.narrow:
                        add_apart(s, f)
                    elif f.rows > 0:
                        multiply(s, &f, True)
        done += most
    write_band(r, own, &s.x, &band, block, pixels, &s.x_grid)


cdef void stencil_task(void* running, Py_ssize_t task, int worker) noexcept nogil:
    cdef Running* r = <Running*>running
    if apply_to_block(r.s, task, r.workers + worker * r.s.worker_bytes, r.chains, r.chain_count, r.w_rows):
        r.spoilt = True


cdef void list_channels_last(const Py_ssize_t* count, const Py_ssize_t* pitch, Py_ssize_t* table) noexcept nogil:
    list_places([count[1], count[2], count[3], count[0]], [pitch[1], pitch[2], pitch[3], pitch[0]], table)


cdef void list_tables(Running* r, Py_ssize_t* tables) noexcept nogil:
    cdef const Scheme* s = r.s
    cdef Py_ssize_t rows = volume(s.rows.count)
    cdef Py_ssize_t x_pitch[AXES]
    cdef Py_ssize_t y_pitch[AXES]
    cdef Lattice taps = s.taps
    cdef int a
    r.x_rows, r.y_rows, r.x_squares, r.y_squares = tables, tables + rows, tables + 2 * rows, tables + 3 * rows
    r.x_steps, r.w_rows, r.w_squares = tables + 4 * rows, tables + 4 * rows + s.depth, tables + 4 * rows + 2 * s.depth
    for a in range(AXES):
        x_pitch[a] = s.x_grid.pitch[a] * s.steps.stride[a]
        y_pitch[a] = s.y_grid.pitch[a] * (2 if s.winograd and a >= 2 else 1)
        taps.pitch[a] = s.x_grid.pitch[a] * s.tap_gap[a] if a else s.x_grid.channel
    list_places(s.rows.count, x_pitch, r.x_squares if s.winograd else r.x_rows)
    list_places(s.rows.count, y_pitch, r.y_squares if s.winograd else r.y_rows)
    count_in(s.panel_bytes, s.depth, r.w_rows)
    if s.winograd or s.sought == INPUT:
        count_in(s.channel_bytes, s.depth, r.x_steps)
    elif s.sought == OUTPUT or s.planar:
        list_places(taps.count, taps.pitch, r.x_steps)
    else:  # the steps are the rows of this product, and with the channels last those of a tile share a cache line
        list_channels_last(taps.count, taps.pitch, r.x_steps)
        list_channels_last(taps.count, s.taps.pitch, r.w_rows)
    if s.winograd:
        count_in(s.x_square, rows, r.x_rows)
        count_in(s.y_square, rows, r.y_rows)
        taps.count, taps.pitch = [1, 1, s.steps.size[1], s.x.channels], [0, 0, s.taps.pitch[1], s.taps.pitch[0]]
        list_places(taps.count, taps.pitch, r.w_squares)


cdef bint run_scheme(Scheme* s, char* scratch, int threads) noexcept nogil:
    """Return False if the result is not finite, or with a stencil if the weights are not."""
    cdef Running r
    cdef Held* held
    cdef int worker
    r.s, r.partial_sums, r.spoilt = s, scratch + s.table_bytes, False
    r.workers = r.partial_sums + s.partial_bytes
    if s.stencil:
        r.chains, r.w_rows = <TapChain*>scratch, <Py_ssize_t*>(<TapChain*>scratch + s.depth)
        r.chain_count = list_chains(s, r.chains, r.w_rows)
        run_tasks(stencil_task, &r, s.blocks * s.bands, threads)
        return not r.spoilt
    list_tables(&r, <Py_ssize_t*>scratch)
    for worker in range(threads):
        held = <Held*>(r.workers + worker * s.worker_bytes)
        held.band = held.block = -1
        held.x_dirty.start, held.x_dirty.count = [0, 0, 0, 0], s.x_grid.count
        held.y_dirty.start, held.y_dirty.count = [0, 0, 0, 0], s.y_grid.count
    if s.sought == WEIGHT:
        run_tasks(weight_task, &r, s.sets * s.blocks * s.slices, threads)
    else:
        run_tasks(output_task if s.sought == OUTPUT else input_task, &r, s.sets * s.blocks * s.bands, threads)
    if s.slices > 1:
        run_tasks(merge_task, &r, s.sets * s.blocks * ceil_div(s.x.channels, MERGED_INPUTS), threads)
    return not r.spoilt
