// Sums, softmax and cross-entropy. No float is added atomically, so the same input always gives the same bits.

// Sums a formula's values in double precision. With `splits` above 1, that many blocks share each sum, and each
// stores its part.
template <class T, class Out, int N, class Formula> struct Sum {
    Index outputs, terms, splits;
    Team team;
    Walk<N> kept, summed;
    double divisor;
    Operands<T, N, Formula> operands;
    Out *out;

    DEVICE void run() const {
        const Index job = team.job(blockIdx.x / splits), split = blockIdx.x % splits;
        double total = 0;
        if (job < outputs) {
            Index starts[N], offsets[N];
            kept.locate(job, starts);
            for (Index term = split * team.size + team.member(); term < terms; term += splits * team.size) {
                summed.locate(term, offsets);
#pragma unroll
                for (int i = 0; i < N; i++) offsets[i] += starts[i];
                total += operands.value(offsets);
            }
        }
        total = team.reduce(total, Add());
        if (job < outputs && !team.member()) store(out + job * splits + split, total / divisor);
    }
};

// This thread's elements of one line through a contiguous array: `for (i = first; i < end; i += step)`.
struct Share { Index first, end, step; };

// A contiguous array seen as (outer, length, inner), with one team for each line along the middle axis.
struct Lines {
    Index count, length, inner;
    Team team;

    DEVICE Share share() const {
        const Index line = team.job(blockIdx.x), start = line / inner * length * inner + line % inner;
        return {start + team.member() * inner, line < count ? start + length * inner : 0, team.size * inner};
    }

    // The line's largest element, and the sum of the exponentials of the elements less that.
    template <class T> DEVICE void measure(const T *x, Share mine, Wide<T> &largest, Wide<T> &total) const {
        largest = -infinity(), total = 0;
        for (Index i = mine.first; i < mine.end; i += mine.step) largest = maximum(largest, load(x + i));
        largest = team.reduce(largest, Larger());
        for (Index i = mine.first; i < mine.end; i += mine.step) total += exp(load(x + i) - largest);
        total = team.reduce(total, Add());
    }
};

template <class T> struct Softmax {
    Lines lines;
    Index takes_log;
    const T *x;
    T *out;

    DEVICE void run() const {
        const Share mine = lines.share();
        Wide<T> largest, total;
        lines.measure(x, mine, largest, total);
        const Wide<T> log_total = log(total);
        for (Index i = mine.first; i < mine.end; i += mine.step) {
            const Wide<T> shifted = load(x + i) - largest;
            store(out + i, takes_log ? shifted - log_total : exp(shifted) / total);
        }
    }
};

template <class T> struct SoftmaxBackward {
    Lines lines;
    Index takes_log;
    const T *grad, *result;
    T *out;

    DEVICE void run() const {
        const Share mine = lines.share();
        Wide<T> total = 0;
        for (Index i = mine.first; i < mine.end; i += mine.step)
            total += takes_log ? load(grad + i) : load(grad + i) * load(result + i);
        total = lines.team.reduce(total, Add());
        for (Index i = mine.first; i < mine.end; i += mine.step) {
            const Wide<T> g = load(grad + i), y = load(result + i);
            store(out + i, takes_log ? g - exp(y) * total : y * (g - total));
        }
    }
};

// Each row's loss and its gradient, divided by `*counted` if that is given. A label out of range gives a NaN loss.
template <class T> struct CrossEntropy {
    Lines lines;
    const T *logits;
    const Index *labels, *counted;
    Index ignored;
    Wide<T> *losses, *slope;

    DEVICE void run() const {
        typedef Wide<T> C;
        const Share mine = lines.share();
        C largest, total;
        lines.measure(logits, mine, largest, total);
        const Index row = lines.team.job(blockIdx.x);
        if (row >= lines.count) return;
        const Index label = labels[row], start = row * lines.length;
        const C rows = counted ? (C)*counted : 1;
        for (Index i = mine.first; i < mine.end; i += mine.step)
            slope[i] = label == ignored ? 0 : (exp(load(logits + i) - largest) / total - (i - start == label)) / rows;
        if (lines.team.member()) return;
        if (label == ignored) losses[row] = 0 / rows;  // a NaN when every row is ignored, as in PyTorch
        else if (label < 0 || label >= lines.length) losses[row] = __uint_as_float(0x7fc00000);
        else losses[row] = (log(total) - (load(logits + start + label) - largest)) / rows;
    }
};

struct Fault { Word kind; double value, high; };

// Notes a value outside [low, high], unless an earlier launch has. Threads that race here all have a true note to make.
// The note lies in the host's memory, so the host reads it with no copy when it next waits.
// With `counted`, which needs a grid of one block, it also counts the values that are not `ignored`.
template <class T> struct CheckRange {
    const T *values;
    Index count, kind;
    double low, high, ignored;
    volatile Fault *fault;
    Index *counted;

    DEVICE void run() const {
        Index seen = 0;
        bool is_noted = false;
        for (Index i = first_in_grid(); i < count; i += grid_size()) {
            const double value = load(values + i);
            if (value == ignored) continue;
            seen++;
            if (is_noted || (value >= low && value <= high)) continue;
            is_noted = true;
            if (fault->kind) continue;
            fault->value = value, fault->high = high;
            __threadfence_system();
            fault->kind = kind;
        }
        if (!counted) return;
        seen = Team{THREADS, 1}.reduce(seen, Add());
        if (!threadIdx.x) *counted = seen;
    }
};
