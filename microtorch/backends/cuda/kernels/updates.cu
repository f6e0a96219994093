// One launch for many parameters. The table of their arrays travels as the kernel's argument, so nothing is copied
// to the device first, and a graph keeps it.

const int ROWS = 56, CHUNK = 8 * THREADS;  // a kernel's arguments must fit in 4 KiB
const int SETTINGS = 7, STATES = 3;

struct Row {
    Index first_block, size;
    void *arrays[2 + STATES];  // the parameter, its gradient, then its state; null where there is none
    float *step;
};

// Each block takes one chunk of one row. Nothing is done if `*skip` is not zero.
template <class Work> struct Update {
    const float *skip;
    Index count;
    Work work;
    Row rows[ROWS];

    DEVICE void run() const {
        if (skip && *skip) return;
        int found = 0;
        while (found + 1 < count && rows[found + 1].first_block <= blockIdx.x) found++;
        const Row row = rows[found];
        const Index start = (blockIdx.x - row.first_block) * CHUNK;
        work.apply(row, start + threadIdx.x, minimum(start + CHUNK, row.size));
    }
};

// Runs before a step, in a launch of its own: many blocks read each count, and none may see it change.
struct CountSteps {
    const float *skip;
    Index count;
    float *steps[ROWS];

    DEVICE void run() const {
        if (threadIdx.x < count && !(skip && *skip)) *steps[threadIdx.x] += 1;
    }
};

// An optimiser's step. A graph reads the settings from `stored`, so that they can change between replays.
template <class T, template <class> class Rule> struct Step {
    const double *stored;
    double given[SETTINGS];

    DEVICE void apply(const Row &row, Index i, Index end) const {
        typedef Wide<T> C;
        __shared__ Rule<C> prepared;
        if (!threadIdx.x) {
            double settings[SETTINGS];
            for (int k = 0; k < SETTINGS; k++) settings[k] = stored ? stored[k] : given[k];
            prepared = Rule<C>::of(settings, row.step ? *row.step : 0, !!row.arrays[2] + !!row.arrays[3] + !!row.arrays[4]);
        }
        __syncthreads();
        const Rule<C> rule = prepared;
        for (; i < end; i += THREADS) {
            C values[2 + STATES];
#pragma unroll
            for (int k = 0; k < 2 + STATES; k++) values[k] = row.arrays[k] ? load((T *)row.arrays[k] + i) : 0;
            const C gradient = rule.maximize ? -values[1] : values[1];
            rule.step(values[0], rule.decay ? gradient + rule.decay * values[0] : gradient, values + 2);
#pragma unroll
            for (int k = 0; k < 2 + STATES; k++)
                if (k != 1 && row.arrays[k]) store((T *)row.arrays[k] + i, values[k]);
        }
    }
};

// The rules. `of` takes the settings in the reference form's order, the step's number, and the number of states.
template <class C> struct Sgd {
    C decay, maximize, rate, keep, gain, nesterov, has_velocity;

    static DEVICE Sgd of(const double *s, double, int states) {
        return {C(s[3]), C(s[5]), C(s[0]), C(s[1]), C(1 - s[2]), C(s[4]), C(states)};
    }

    DEVICE void step(C &p, C g, C *state) const {
        const C velocity = state[0] = keep * state[0] + gain * g;
        p -= rate * (!has_velocity ? g : nesterov ? g + keep * velocity : velocity);
    }
};

template <class C> struct Adam {
    C decay, maximize, rate, keep1, gain1, keep2, gain2, unbias, eps, shrink, has_largest;

    static DEVICE Adam of(const double *s, double step, int states) {
        const double lr = s[0], beta1 = s[1], beta2 = s[2], decay = s[4], decoupled = s[5];
        return {C(decoupled ? 0 : decay), C(s[6]), C(lr / (1 - pow(beta1, step))), C(beta1), C(1 - beta1), C(beta2),
                C(1 - beta2), C(1 - pow(beta2, step)), C(s[3]), C(decoupled ? 1 - lr * decay : 1), C(states == 3)};
    }

    DEVICE void step(C &p, C g, C *state) const {
        const C mean = state[0] = keep1 * state[0] + gain1 * g, square = state[1] = keep2 * state[1] + gain2 * g * g;
        state[2] = maximum(state[2], square);
        p = p * shrink - rate * mean / (sqrt((has_largest ? state[2] : square) / unbias) + eps);
    }
};

template <class C> struct Rmsprop {
    C decay, maximize, rate, keep, gain, eps, momentum, centred;

    static DEVICE Rmsprop of(const double *s, double, int) {
        return {C(s[3]), C(s[6]), C(s[0]), C(s[1]), C(1 - s[1]), C(s[2]), C(s[4]), C(s[5])};
    }

    DEVICE void step(C &p, C g, C *state) const {
        const C square = state[0] = keep * state[0] + gain * g * g;
        const C mean = centred ? keep * (momentum ? state[2] : state[1]) + gain * g : 0;
        g /= sqrt(square - mean * mean) + eps;
        if (momentum) g = momentum * state[1] + g;
        state[1] = momentum ? g : mean, state[2] = mean;
        p -= rate * g;
    }
};

template <class C> struct Adagrad {
    C decay, maximize, rate, eps;

    static DEVICE Adagrad of(const double *s, double step, int) {
        return {C(s[3]), C(s[4]), C(s[0] / (1 + (step - 1) * s[1])), C(s[2])};
    }

    DEVICE void step(C &p, C g, C *state) const { p -= rate * g / (sqrt(state[0] += g * g) + eps); }
};

template <class C> struct Adadelta {
    C decay, maximize, rate, keep, gain, eps;

    static DEVICE Adadelta of(const double *s, double, int) {
        return {C(s[3]), C(s[4]), C(s[0]), C(s[1]), C(1 - s[1]), C(s[2])};
    }

    DEVICE void step(C &p, C g, C *state) const {
        state[0] = keep * state[0] + gain * g * g;
        const C delta = g * sqrt((state[1] + eps) / (state[0] + eps));
        state[1] = keep * state[1] + gain * delta * delta;
        p -= rate * delta;
    }
};

// Multiplies gradients by `*factor`. Given `overflowed`, it sets that if any of them is not finite.
template <class T> struct Scale {
    const char *factor;
    Index storage;
    float *overflowed;

    DEVICE void apply(const Row &row, Index i, Index end) const {
        T *gradient = (T *)row.arrays[0];
        const Wide<T> by = load_as<Wide<T>>(factor, storage);
        for (; i < end; i += THREADS) {
            const Wide<T> g = load(gradient + i);
            if (overflowed && !isfinite(g)) *overflowed = 1;
            store(gradient + i, g * by);
        }
    }
};

// Leaves the sum of each chunk's squares at its block's place in `parts`.
template <class T> struct Squares {
    double *parts;

    DEVICE void apply(const Row &row, Index i, Index end) const {
        double total = 0;
        for (; i < end; i += THREADS) {
            const double g = load((const T *)row.arrays[0] + i);
            total += g * g;
        }
        total = Team{THREADS, 1}.reduce(total, Add());
        if (!threadIdx.x) parts[blockIdx.x] = total;
    }
};

// Writes words that travel as its argument, so the host need not keep them until the GPU has read them.
struct Store {
    Word *to;
    Index count;
    Word words[THREADS];

    DEVICE void run() const {
        if (threadIdx.x < count) to[threadIdx.x] = words[threadIdx.x];
    }
};
