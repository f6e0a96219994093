/* The transforms of Winograd's F(2x2, 3x3) (Lavin and Gray, 2016): part of convolution.h.
 *
 * A square of 4 by 4 inputs and one of 3 by 3 taps each become 16 components, whose 16 products give 2 by 2 outputs.
 * The transforms only add and halve, so rounding errors are about as small as a direct sum's. */

/* Along one axis: to four components from 4 inputs, 3 taps or the gradients of 2 outputs. */
INLINE void NAME(spread)(const int size, const V *d, V *m) {
    if (size == 4) m[0] = d[0] - d[2], m[1] = d[1] + d[2], m[2] = d[2] - d[1], m[3] = d[1] - d[3];
    else if (size == 2) m[0] = d[0], m[1] = d[0] + d[1], m[2] = d[0] - d[1], m[3] = -d[1];
    else m[0] = d[0], m[1] = (d[0] + d[2] + d[1]) * (T)0.5, m[2] = (d[0] + d[2] - d[1]) * (T)0.5, m[3] = d[2];
}

/* Along one axis: from four components to 2 outputs, or to the gradients of 3 taps. */
INLINE void NAME(collect)(const int size, const V *m, V *d) {
    const V sum = m[1] + m[2], difference = m[1] - m[2];
    if (size == 2) d[0] = m[0] + sum, d[1] = difference - m[3];
    else d[0] = m[0] + sum * (T)0.5, d[1] = difference * (T)0.5, d[2] = m[3] + sum * (T)0.5;
}

INLINE int NAME(is_left_out)(const int size, const SquareRun r, int i, int j) {
    return size == 3 && ((i < 2 && i < r.top) || (j < 2 && j < r.left));
}

INLINE void NAME(to_components)(const int size, const SquareRun r) {
    for (ptrdiff_t square = 0; square < r.count; square++)
        for (ptrdiff_t c = 0; c < r.channel_bytes; c += VECTOR_BYTES) {
            const char *from = r.pixels + r.places[square] + c;
            char *to = r.components + square * r.pitch + c;
            V line[4], columns[4][4], done[4];
            UNROLL for (int j = 0; j < size; j++) {
                UNROLL for (int i = 0; i < size; i++)
                    line[i] = NAME(is_left_out)(size, r, i, j) ? (V){0} : vload(from + i * r.down + j * r.across);
                NAME(spread)(size, line, columns[j]);
            }
            UNROLL for (int i = 0; i < 4; i++) {
                UNROLL for (int j = 0; j < size; j++) line[j] = columns[j][i];
                NAME(spread)(size, line, done);
                UNROLL for (int j = 0; j < 4; j++, to += r.component_pitch) vstore(to, done[j]);
            }
        }
}

INLINE void NAME(from_components)(const int size, const SquareRun r) {
    for (ptrdiff_t square = 0; square < r.count; square++)
        for (ptrdiff_t c = 0; c < r.channel_bytes; c += VECTOR_BYTES) {
            const char *from = r.components + square * r.pitch + c;
            char *to = r.pixels + r.places[square] + c;
            V line[4], rows[4][3], done[3];
            UNROLL for (int i = 0; i < 4; i++) {
                UNROLL for (int j = 0; j < 4; j++, from += r.component_pitch) line[j] = vload(from);
                NAME(collect)(size, line, rows[i]);
            }
            UNROLL for (int j = 0; j < size; j++) {
                UNROLL for (int i = 0; i < 4; i++) line[i] = rows[i][j];
                NAME(collect)(size, line, done);
                UNROLL for (int i = 0; i < size; i++)
                    if (!NAME(is_left_out)(size, r, i, j)) vstore(to + i * r.down + j * r.across, done[i]);
            }
        }
}

KERNEL void NAME(from_inputs)(const SquareRun *run) { NAME(to_components)(4, *run); }
KERNEL void NAME(from_taps)(const SquareRun *run) { NAME(to_components)(3, *run); }
KERNEL void NAME(from_gradients)(const SquareRun *run) { NAME(to_components)(2, *run); }
KERNEL void NAME(to_outputs)(const SquareRun *run) { NAME(from_components)(2, *run); }
KERNEL void NAME(to_taps)(const SquareRun *run) { NAME(from_components)(3, *run); }
