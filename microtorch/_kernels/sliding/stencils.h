/* Convolution with vectors along the rows of a plane, for groups with few outputs: part of convolution.h. */

#define EVEN_OF_PAIR(i) (4 * (i))
#define NEXT_EVEN_OF_PAIR(i) (4 * (i) + 2)
#define ODD_OF_PAIR(i) (4 * (i) + 1)
#define NEXT_ODD_OF_PAIR(i) (4 * (i) + 3)

/* Copies n elements of a row, and then zeros to the end of a vector. With a stride of 2, every other goes to `odd`. */
INLINE void NAME(copy_part)(int storage, const int stride, char *even, char *odd, const char *from, ptrdiff_t n) {
    const V low = vread(storage, from, n);
    if (stride == 1) {
        vstore(even, low);
        return;
    }
    const V high = n > W ? vread(storage, from + W * (storage == NATIVE ? sizeof(T) : 2), n - W) : (V){0};
    vstore(even, SHUFFLE(low, high, EACH_PAIR(EVEN_OF_PAIR, NEXT_EVEN_OF_PAIR)));
    vstore(odd, SHUFFLE(low, high, EACH_PAIR(ODD_OF_PAIR, NEXT_ODD_OF_PAIR)));
}

INLINE void NAME(copy_plane)(int storage, const int stride, const Stencil *s, const char *from, char *to) {
    const ptrdiff_t size = storage == NATIVE ? sizeof(T) : 2;
    const ptrdiff_t columns = s->x_columns, x_row = s->x_row, row = s->buffer_row;
    char *even = to + s->even_at, *odd = to + s->odd_at;
    for (ptrdiff_t i = s->x_rows; i > 0; i--, from += x_row, even += row, odd += row) {
        ptrdiff_t j = 0;
#define COPY_PART(n) \
    NAME(copy_part)(storage, stride, even + j * sizeof(T), odd + j * sizeof(T), from + stride * j * size, n)
        for (; stride * (j + W) <= columns; j += W) COPY_PART(stride * W);
        if (stride * j < columns) COPY_PART(MIN(columns - stride * j, stride * W - 1));
    }
}

/* Each vector that is loaded serves every tap of the chain, for a different one of the strip's results. */
INLINE void NAME(add_chain)(const int tall, const int length, V *sums, const char *from, ptrdiff_t pitch,
                            const T *weights) {
    V taps[LONGEST_CHAIN];
    UNROLL for (int k = 0; k < length; k++) taps[k] = splat(weights[k]);
    UNROLL for (int i = 0; i < tall + length - 1; i++, from += pitch) {
        V v = vload(from);
#if VECTOR_BYTES > 16
        __asm__("" : "+v"(v), "+r"(from)); /* or GCC loads it again for each use */
#endif
        UNROLL for (int k = 0; k < length; k++)
            if (i >= k && i - k < tall) sums[i - k] = vfma(v, taps[k], sums[i - k]);
    }
}

/* One plane of results. The last strip along each axis overlaps the one before. */
INLINE void NAME(add_strips)(int storage, const int tall, const Stencil *stencil, char *y, const T *weights, T bias) {
    const Stencil s = *stencil;
    const ptrdiff_t size = storage == NATIVE ? sizeof(T) : 2;
    const ptrdiff_t high = s.along_rows ? 1 : tall, wide = s.along_rows ? tall * W : MIN(s.columns, W);
    const ptrdiff_t pitch = s.along_rows ? VECTOR_BYTES : s.window_row, y_pitch = s.along_rows ? W * size : s.y_row;
    for (ptrdiff_t row = 0; row < s.rows; row += high)
        for (ptrdiff_t column = 0; column < s.columns; column += wide) {
            const ptrdiff_t i = MIN(row, s.rows - high), j = MIN(column, s.columns - wide);
            const char *corner = s.buffer + i * s.window_row + j * sizeof(T);
            const T *weight = weights;
            V sums[TALLEST_STRIP];
            UNROLL for (int r = 0; r < tall; r++) sums[r] = splat(bias);
            for (const TapChain *chain = s.chains; chain < s.chains + s.chain_count; weight += chain++->length) {
                if (chain->length == 3) NAME(add_chain)(tall, 3, sums, corner + chain->offset, pitch, weight);
                else if (chain->length == 2) NAME(add_chain)(tall, 2, sums, corner + chain->offset, pitch, weight);
                else if (chain->length == 1) NAME(add_chain)(tall, 1, sums, corner + chain->offset, pitch, weight);
                else NAME(add_chain)(tall, LONGEST_CHAIN, sums, corner + chain->offset, pitch, weight);
            }
            char *to = y + i * s.y_row + j * size;
            if (wide >= W && storage == NATIVE) {
                UNROLL for (int r = 0; r < tall; r++, to += y_pitch) vstore(to, sums[r]);
            } else {
                V results[TALLEST_STRIP];
                UNROLL for (int r = 0; r < tall; r++) results[r] = sums[r];
                for (int r = 0; r < tall; r++, to += y_pitch) vwrite(storage, to, results[r], wide);
            }
        }
}

KERNEL void NAME(apply_stencil)(const Stencil *s, const char *x, char *y, const char *weights, const char *bias) {
    for (ptrdiff_t c = 0; c < s->inputs; c++) {
        const char *from = x + c * s->x_channel;
        char *to = s->buffer + c * s->buffer_channel;
        if (s->storage == NATIVE && s->stride == 1) NAME(copy_plane)(NATIVE, 1, s, from, to);
        else if (s->storage == NATIVE) NAME(copy_plane)(NATIVE, 2, s, from, to);
        else if (s->stride == 1) NAME(copy_plane)(s->storage, 1, s, from, to);
        else NAME(copy_plane)(s->storage, 2, s, from, to);
    }
    /* Of the two heights of strip, take the one that repeats fewer rows. */
    const ptrdiff_t tall = TALLEST_STRIP, last = s->rows - 1;
    const int is_short = !s->along_rows && (last / (tall - 1) + 1) * (tall - 1) < (last / tall + 1) * tall;
    for (ptrdiff_t o = 0; o < s->outputs; o++, y += s->y_channel) {
        const T *own = (const T *)weights + o * s->taps, start = bias ? ((const T *)bias)[o] : 0;
        if (is_short) NAME(add_strips)(s->storage, TALLEST_STRIP - 1, s, y, own, start);
        else NAME(add_strips)(s->storage, TALLEST_STRIP, s, y, own, start);
    }
}

/* Gathers elements to adjacent ones of type T, with room for whole vectors. Returns whether any is not finite. */
KERNEL int NAME(gather)(int storage, char *to, const char *from, const ptrdiff_t *offsets, ptrdiff_t count) {
    int spoilt = 0;
    T *values = (T *)to;
    if (storage == NATIVE) for (ptrdiff_t i = 0; i < count; i++) values[i] = *(const T *)(from + offsets[i]);
    else for (ptrdiff_t i = 0; i < count; i += W) vstore(values + i, vgather(storage, from, offsets + i, count - i));
    for (ptrdiff_t i = 0; i < count; i++) spoilt |= !isfinite(values[i]);
    return spoilt;
}
