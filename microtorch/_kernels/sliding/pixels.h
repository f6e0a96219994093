/* Moving pixels between an array and a buffer: part of convolution.h.
 *
 * Reading fills whole vectors of the buffer, in the order of the pixels. Lanes past the last channel hold zeros or
 * copies of it. Where a run does not end on a whole vector of pixels, the last vector overlaps the one before. */

INLINE void NAME(read_square)(int storage, const PixelRun r, const char *from[W], char *to, ptrdiff_t at, ptrdiff_t n) {
    V square[W];
    UNROLL for (int j = 0; j < W; j++) square[j] = vread(storage, from[j] + at * r.step, n);
    vtranspose(square);
    UNROLL for (int i = 0; i < W; i++) if (i < n) vstore(to + r.places[at + i], square[i]);
}

INLINE int NAME(read)(int storage, const PixelRun r) {
    const ptrdiff_t size = storage == NATIVE ? sizeof(T) : 2;
    if (r.channel_stride == size) {
        for (ptrdiff_t i = 0; i < r.count; i++)
            for (ptrdiff_t c = 0; c < r.channels; c += W)
                vstore(r.buffer + r.places[i] + c * sizeof(T),
                       vread(storage, r.array + i * r.step + c * size, r.channels - c));
        return 0;
    }
    for (ptrdiff_t c = 0; c < r.channels; c += W) {
        char *to = r.buffer + c * sizeof(T);
        ptrdiff_t lanes[W];
        const char *from[W];
        UNROLL for (int j = 0; j < W; j++) lanes[j] = MIN(c + j, r.channels - 1) * r.channel_stride;
        UNROLL for (int j = 0; j < W; j++) from[j] = r.array + lanes[j];
        if (r.step != size) {
            V v = vgather(storage, r.array, lanes, W);
            for (ptrdiff_t i = 0; i < r.count; i++) {
                if (r.step) v = vgather(storage, r.array + i * r.step, lanes, W);
                vstore(to + r.places[i], v);
            }
        } else if (r.count < W) {
            NAME(read_square)(storage, r, from, to, 0, r.count);
        } else {
            for (ptrdiff_t i = 0; i < r.count; i += W) NAME(read_square)(storage, r, from, to, MIN(i, r.count - W), W);
        }
    }
    return 0;
}

/* Returns the sum of what it wrote, which is not finite if any of that is not. */
INLINE V NAME(write_square)(int storage, const PixelRun r, ptrdiff_t c, ptrdiff_t channels, ptrdiff_t at, ptrdiff_t n) {
    V square[W], totals[2] = {{0}};
    const char *from = r.buffer + c * sizeof(T);
    char *to = r.array + c * r.channel_stride + at * r.step;
    UNROLL for (int i = 0; i < W; i++) square[i] = vload(from + r.places[at + (i < n ? i : 0)]);
    if (r.bias) {
        const V bias = vload(r.bias + c * sizeof(T));
        UNROLL for (int i = 0; i < W; i++) square[i] += bias;
    }
    vtranspose(square);
    UNROLL for (int j = 0; j < W; j++, to += r.channel_stride) {
        if (j >= channels) break;
        vwrite(storage, to, square[j], n);
        totals[j % 2] = j < 2 ? square[j] : totals[j % 2] + square[j];
    }
    return totals[0] + totals[1];
}

/* The pixels of the run must be adjacent in the array. */
INLINE int NAME(write)(int storage, const PixelRun r) {
    V zeros = {0};
    for (ptrdiff_t c = 0; c < r.channels; c += W) {
        if (r.count < W) {
            zeros = vfma(NAME(write_square)(storage, r, c, r.channels - c, 0, r.count), (V){0}, zeros);
        } else {
            for (ptrdiff_t i = 0; i < r.count; i += W)
                zeros = vfma(NAME(write_square)(storage, r, c, r.channels - c, MIN(i, r.count - W), W), (V){0}, zeros);
        }
    }
    return vsum(zeros) != 0;
}

#define DEFINE_MOVES(name, storage) \
    KERNEL int NAME(read_##name)(const PixelRun *run) { return NAME(read)(storage, *run); } \
    KERNEL int NAME(write_##name)(const PixelRun *run) { return NAME(write)(storage, *run); }
DEFINE_MOVES(native, NATIVE)
#if BITS == 32
DEFINE_MOVES(float16, FLOAT16)
DEFINE_MOVES(bfloat16, BFLOAT16)
#endif
