// One launch for many parameters. The table of their arrays travels as the kernel's argument, so nothing is copied
// to the device first, and a graph keeps it.

const int ROWS = 56, CHUNK = 8 * THREADS;  // a kernel's arguments must fit in 4 KiB

struct Row {
    Index first_block, size;
    void *arrays[5];  // the parameter, its gradient, then its state; null where there is none
    float *step;
};

// Each block takes one chunk of one row. Nothing is done if `*skip` is not zero.
template <class Rule> struct Update {
    const float *skip;
    Index count;
    Rule rule;
    Row rows[ROWS];

    DEVICE void run() const {
        if (skip && *skip) return;
        int found = 0;
        while (found + 1 < count && rows[found + 1].first_block <= blockIdx.x) found++;
        const Row row = rows[found];
        const Index start = (blockIdx.x - row.first_block) * CHUNK;
        rule.apply(row, start + threadIdx.x, minimum(start + CHUNK, row.size));
    }
};

template <class T> struct Sgd {
    double lr, momentum, dampening, weight_decay, nesterov, maximize;

    DEVICE void apply(const Row &row, Index i, Index end) const {
        typedef Wide<T> C;
        T *parameter = (T *)row.arrays[0], *gradient = (T *)row.arrays[1], *velocity = (T *)row.arrays[2];
        const C rate = lr, keep = momentum, gain = 1 - dampening, decay = weight_decay, side = maximize ? -1 : 1;
        for (; i < end; i += THREADS) {
            C p = load(parameter + i), g = side * load(gradient + i);
            if (decay) g += decay * p;
            if (velocity) {
                const C v = keep * load(velocity + i) + gain * g;
                store(velocity + i, v);
                g = nesterov ? g + keep * v : v;
            }
            store(parameter + i, p - rate * g);
        }
    }
};

// Runs before Adam, in a launch of its own: many blocks read each count, and none may see it change.
struct CountSteps {
    const float *skip;
    Index count;
    float *steps[ROWS];

    DEVICE void run() const {
        if (threadIdx.x < count && !(skip && *skip)) *steps[threadIdx.x] += 1;
    }
};

template <class T> struct Adam {
    double lr, beta1, beta2, eps, weight_decay, decoupled, maximize;

    DEVICE void apply(const Row &row, Index i, Index end) const {
        typedef Wide<T> C;
        __shared__ C rate, unbias;
        if (!threadIdx.x) rate = lr / (1 - pow(beta1, (double)*row.step)), unbias = 1 - pow(beta2, (double)*row.step);
        __syncthreads();
        T *parameter = (T *)row.arrays[0], *gradient = (T *)row.arrays[1];
        T *mean = (T *)row.arrays[2], *square = (T *)row.arrays[3], *largest = (T *)row.arrays[4];
        const C keep1 = beta1, gain1 = 1 - beta1, keep2 = beta2, gain2 = 1 - beta2, side = maximize ? -1 : 1;
        const C shrink = decoupled ? 1 - lr * weight_decay : 1, decay = decoupled ? 0 : weight_decay, least = eps;
        for (; i < end; i += THREADS) {
            C p = load(parameter + i) * shrink, g = side * load(gradient + i);
            if (decay) g += decay * p;
            C m = keep1 * load(mean + i) + gain1 * g, v = keep2 * load(square + i) + gain2 * g * g;
            store(mean + i, m);
            store(square + i, v);
            if (largest) store(largest + i, v = maximum(load(largest + i), v));
            store(parameter + i, p - rate * m / (sqrt(v / unbias) + least));
        }
    }
};

// Multiplies gradients by `*factor`, and sets `*overflowed` if any of them is not finite.
template <class T> struct Unscale {
    const float *factor;
    float *overflowed;

    DEVICE void apply(const Row &row, Index i, Index end) const {
        T *gradient = (T *)row.arrays[0];
        for (; i < end; i += THREADS) {
            const Wide<T> g = load(gradient + i);
            if (!isfinite(g)) *overflowed = 1;
            store(gradient + i, g * *factor);
        }
    }
};
