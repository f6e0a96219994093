/* The gates of recurrent layers and their gradients, for a run of hidden units of one sequence at one step.
 * backends/reference/sequences/recurrent.py has the same formulas on arrays. */
#ifndef T
#include <stddef.h>

/* Each pointer is at the first unit. One gate follows another after `size` elements, or in `sums` after `stride`. */
typedef struct {
    ptrdiff_t units, size, stride;
    char *gates;          /* the input's share of each gate, replaced by the gate's value */
    char *extra;          /* kept for the gradient: an LSTM's earlier cell, or the hidden share of a GRU's new gate */
    const char *previous; /* the hidden state before the step */
    char *hidden, *cell;  /* the running state. Backward: its gradient */
    char *output;         /* backward: its gradient */
    const char *sums;     /* the hidden state's share of each gate */
    char *slopes, *hidden_slopes; /* backward: the gradients of the two shares, which differ only in a GRU */
    const char *bias;
} GateUnits;

typedef void (*GateKernel)(const GateUnits *);
typedef struct {
    GateKernel forward[4], backward[4]; /* for an RNN with tanh, one with ReLU, a GRU and an LSTM */
} GateKernels;

#define TEMPLATE "sequences/gates.h"
#include "simd/variants.h"
static const GateKernels *const gate_kernels[][2] = VARIANTS(&kernels);

#else
#define EACH_UNIT const GateUnits s = *step; for (ptrdiff_t i = 0; i < s.units; i += W)
#define GET(field, gate) vload_n((const T *)s.field + (gate) * s.size + i, s.units - i)
#define PUT(field, gate, value) vstore_n((T *)s.field + (gate) * s.size + i, value, s.units - i)
/* Prefetches the same units of the sequence after next, in an array that has `count` gates. A run of units is too
 * short for the processor to notice and prefetch by itself. */
#define AHEAD(field, count) \
    for (int g = 0; g < count; g++) __builtin_prefetch((const T *)s.field + (2 * count + g) * s.size + i)
#define HIDDEN_SHARE(gate) (vload((const T *)s.sums + (gate) * s.stride + i) + GET(bias, gate))
#define BOTH_SHARES(gate) (GET(gates, gate) + HIDDEN_SHARE(gate))
#define EMIT(h) PUT(hidden, 0, h), PUT(output, 0, h)
#define INCOMING (GET(hidden, 0) + GET(output, 0))

KERNEL void NAME(rnn_tanh)(const GateUnits *step) {
    EACH_UNIT {
        const V h = vtanh(BOTH_SHARES(0));
        PUT(gates, 0, h), EMIT(h);
    }
}

KERNEL void NAME(rnn_relu)(const GateUnits *step) {
    EACH_UNIT {
        const V h = vmax(splat(0), BOTH_SHARES(0));
        PUT(gates, 0, h), EMIT(h);
    }
}

KERNEL void NAME(gru)(const GateUnits *step) {
    EACH_UNIT {
        AHEAD(gates, 3); AHEAD(extra, 1); AHEAD(output, 1);
        const V reset = vsigmoid(BOTH_SHARES(0)), update = vsigmoid(BOTH_SHARES(1)), share = HIDDEN_SHARE(2);
        const V fresh = vtanh(vfma(reset, share, GET(gates, 2))), h = vfma(update, GET(previous, 0) - fresh, fresh);
        PUT(gates, 0, reset), PUT(gates, 1, update), PUT(gates, 2, fresh), PUT(extra, 0, share), EMIT(h);
    }
}

/* Two loops, because one long chain of dependent steps would leave the processor idle. */
KERNEL void NAME(lstm)(const GateUnits *step) {
    EACH_UNIT {
        const V in = vsigmoid(BOTH_SHARES(0)), forget = vsigmoid(BOTH_SHARES(1)), fresh = vtanh(BOTH_SHARES(2));
        const V cell = GET(cell, 0);
        AHEAD(gates, 4); AHEAD(extra, 1); AHEAD(output, 1);
        PUT(gates, 0, in), PUT(gates, 1, forget), PUT(gates, 2, fresh), PUT(extra, 0, cell);
        PUT(cell, 0, vfma(forget, cell, in * fresh));
    }
    for (ptrdiff_t i = 0; i < s.units; i += W) {
        const V out = vsigmoid(BOTH_SHARES(3)), h = out * vtanh(GET(cell, 0));
        PUT(gates, 3, out), EMIT(h);
    }
}

/* The backward kernels leave in `hidden` the part of its gradient that does not pass through the weights. */
KERNEL void NAME(rnn_tanh_backward)(const GateUnits *step) {
    EACH_UNIT {
        const V h = GET(gates, 0);
        PUT(slopes, 0, INCOMING * (1 - h * h)), PUT(hidden, 0, splat(0));
    }
}

KERNEL void NAME(rnn_relu_backward)(const GateUnits *step) {
    EACH_UNIT PUT(slopes, 0, vselect(GET(gates, 0) <= 0, splat(0), INCOMING)), PUT(hidden, 0, splat(0));
}

KERNEL void NAME(gru_backward)(const GateUnits *step) {
    EACH_UNIT {
        AHEAD(gates, 3); AHEAD(slopes, 3); AHEAD(hidden_slopes, 3);
        AHEAD(extra, 1); AHEAD(previous, 1); AHEAD(output, 1);
        const V grad = INCOMING, reset = GET(gates, 0), update = GET(gates, 1), fresh = GET(gates, 2);
        const V to_fresh = grad * (1 - update) * (1 - fresh * fresh);
        const V to_reset = to_fresh * GET(extra, 0) * reset * (1 - reset);
        const V to_update = grad * (GET(previous, 0) - fresh) * update * (1 - update);
        PUT(slopes, 0, to_reset), PUT(slopes, 1, to_update), PUT(slopes, 2, to_fresh);
        PUT(hidden_slopes, 0, to_reset), PUT(hidden_slopes, 1, to_update), PUT(hidden_slopes, 2, to_fresh * reset);
        PUT(hidden, 0, grad * update);
    }
}

KERNEL void NAME(lstm_backward)(const GateUnits *step) {
    EACH_UNIT {
        const V in = GET(gates, 0), forget = GET(gates, 1), fresh = GET(gates, 2), out = GET(gates, 3);
        AHEAD(gates, 4); AHEAD(slopes, 4); AHEAD(extra, 1); AHEAD(output, 1);
        const V grad = INCOMING, earlier = GET(extra, 0), squashed = vtanh(vfma(forget, earlier, in * fresh));
        const V to_cell = vfma(grad * out, 1 - squashed * squashed, GET(cell, 0));
        PUT(slopes, 0, to_cell * fresh * in * (1 - in));
        PUT(slopes, 1, to_cell * earlier * forget * (1 - forget));
        PUT(slopes, 2, to_cell * in * (1 - fresh * fresh));
        PUT(slopes, 3, grad * squashed * out * (1 - out));
        PUT(cell, 0, to_cell * forget), PUT(hidden, 0, splat(0));
    }
}

static const GateKernels NAME(kernels) = {
    {NAME(rnn_tanh), NAME(rnn_relu), NAME(gru), NAME(lstm)},
    {NAME(rnn_tanh_backward), NAME(rnn_relu_backward), NAME(gru_backward), NAME(lstm_backward)}};
#endif
