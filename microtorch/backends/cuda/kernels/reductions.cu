// Sums, softmax and cross-entropy. No float is added atomically, so the same input always gives the same bits.

// Sums in double precision. With `splits` above 1, that many blocks share each sum, and each stores its part.
template <class T, class Out> struct Sum {
    const char *x;
    Out *out;
    Index outputs, terms, splits;
    Team team;
    Walk<1> kept, summed;

    DEVICE void run() const {
        const Index job = team.job(blockIdx.x / splits), split = blockIdx.x % splits;
        double total = 0;
        if (job < outputs) {
            Index start[1], offset[1];
            kept.locate(job, start);
            for (Index term = split * team.size + team.member(); term < terms; term += splits * team.size) {
                summed.locate(term, offset);
                total += load((const T *)(x + start[0] + offset[0]));
            }
        }
        total = team.reduce(total, Add());
        if (job < outputs && !team.member()) store(out + job * splits + split, total);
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
        largest = -__uint_as_float(0x7f800000), total = 0;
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

// Notes the first value outside [low, high] that any launch has met. The host reads the note when it next waits.
// With `counted`, which needs a grid of one block, it also counts the values that are not `ignored`.
template <class T> struct CheckRange {
    const T *values;
    Index count, kind;
    double low, high, ignored;
    Fault *fault;
    Index *counted;

    DEVICE void run() const {
        Index seen = 0;
        for (Index i = first_in_grid(); i < count; i += grid_size()) {
            const double value = load(values + i);
            if (value == ignored) continue;
            seen++;
            if (!(value >= low && value <= high) && !atomicCAS(&fault->kind, (Word)0, (Word)kind))
                fault->value = value, fault->high = high;
        }
        if (!counted) return;
        seen = Team{THREADS, 1}.reduce(seen, Add());
        if (!threadIdx.x) *counted = seen;
    }
};
