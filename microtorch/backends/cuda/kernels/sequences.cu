// What lies between the matrix products of attention, and of a recurrent layer's steps.

// Turns a block of queries' scores into their weights, in place, with dropout applied. Given `slopes`, which are the
// gradients of those weights, it also turns them into the gradients of the scores.
template <class T> struct AttentionWeights {
    Lines lines;
    Index block, first, queries;  // how many queries the block has, the first of them, and how many there are in all
    Index causal;
    const char *mask;
    Index mask_storage, is_boolean, mask_step;
    Walk<1> mask_rows;
    const unsigned *seeds;
    Word threshold;  // a weight is kept if its hash reaches this
    double gain;
    T *scores, *slopes, *statistics;

    DEVICE T survival(Index query, unsigned key) const {  // the hash is that of the reference form
        if (!seeds) return 1;
        unsigned x = seeds[query] + key * 0x9e3779b9;
        x = (x ^ x >> 16) * 0x85ebca6b;
        x = (x ^ x >> 13) * 0xc2b2ae35;
        return x >= threshold ? (T)gain : 0;
    }

    DEVICE void run() const {
        const Share mine = lines.share();
        const Index line = lines.team.job(blockIdx.x), start = line * lines.length, row = first + line % block;
        const Index query = line / block * queries + row;
        Index mask_row[1];
        mask_rows.locate(line, mask_row);
        T shift = -infinity(), total = 0, pull = 0;
        for (Index i = mine.first; i < mine.end; i += mine.step) {
            T score = scores[i];
            if (mask) {
                const T entry = load_as<T>(mask + mask_row[0] + (i - start) * mask_step, mask_storage);
                score += !is_boolean ? entry : entry ? 0 : -infinity();
            }
            shift = maximum(shift, scores[i] = causal && i - start > row ? -infinity() : score);
        }
        shift = lines.team.reduce(shift, Larger());
        if (shift == -infinity()) shift = 0;
        for (Index i = mine.first; i < mine.end; i += mine.step) total += scores[i] = exp(scores[i] - shift);
        total = lines.team.reduce(total, Add());
        const T scale = total == 0 ? 0 : 1 / total;
        if (slopes) {
            for (Index i = mine.first; i < mine.end; i += mine.step)
                pull += scores[i] * scale * (slopes[i] *= survival(query, i - start));
            pull = lines.team.reduce(pull, Add());
        }
        for (Index i = mine.first; i < mine.end; i += mine.step) {
            const T weight = scores[i] * scale;
            if (slopes) slopes[i] = weight * (slopes[i] - pull);
            scores[i] = weight * survival(query, i - start);
        }
        if (statistics && line < lines.count && !lines.team.member())
            statistics[2 * query] = shift, statistics[2 * query + 1] = scale;
    }
};

enum { RNN_TANH, RNN_RELU, GRU, LSTM };

template <class T> DEVICE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// One step of a recurrent layer. A thread takes one unit of one sequence, with all its gates, which lie `width` apart.
// The state and `sums` have a row for each sequence. The other arrays have rows for every step, from `first` on.
template <class T> struct Gating {
    Index first, rows, mode, width;
    T *gates, *previous, *extra, *hidden, *cell;

    DEVICE Index first_gate(Index unit) const {
        return unit / width * width * (mode == LSTM ? 4 : mode == GRU ? 3 : 1) + unit % width;
    }
};

template <class T> struct Gates : Gating<T> {
    const T *sums, *bias;
    T *output;

    DEVICE void run() const {
        const Index mode = this->mode, width = this->width;
        for (Index i = first_in_grid(); i < this->rows * width; i += grid_size()) {
            const Index unit = this->first * width + i, own = this->first_gate(i);
            T *gate = this->gates + this->first_gate(unit), state = this->previous[unit] = this->hidden[i];
            const auto share = [&](int k) { return sums[own + k * width] + (bias ? bias[i % width + k * width] : 0); };
            const auto total = [&](int k) { return gate[k * width] + share(k); };
            if (mode == LSTM) {
                const T into = sigmoid(total(0)), forget = sigmoid(total(1));
                const T fresh = tanh(total(2)), out = sigmoid(total(3)), cell = this->extra[unit] = this->cell[i];
                gate[0] = into, gate[width] = forget, gate[2 * width] = fresh, gate[3 * width] = out;
                state = out * tanh(this->cell[i] = forget * cell + into * fresh);
            } else if (mode == GRU) {
                const T reset = sigmoid(total(0)), update = sigmoid(total(1));
                const T fresh = tanh(gate[2 * width] + reset * (this->extra[unit] = share(2)));
                gate[0] = reset, gate[width] = update, gate[2 * width] = fresh;
                state = fresh + update * (state - fresh);
            } else {
                state = gate[0] = mode == RNN_TANH ? tanh(total(0)) : maximum(total(0), (T)0);
            }
            output[unit] = this->hidden[i] = state;
        }
    }
};

// Here the state holds gradients. A GRU leaves in `hidden` the part that reaches the step before through no product.
template <class T> struct GatesBackward : Gating<T> {
    const T *grad;
    T *slopes, *hidden_slopes;

    DEVICE void run() const {
        const Index mode = this->mode, width = this->width;
        for (Index i = first_in_grid(); i < this->rows * width; i += grid_size()) {
            const Index unit = this->first * width + i, own = this->first_gate(unit);
            const T *gate = this->gates + own, incoming = this->hidden[i] + (grad ? grad[unit] : 0);
            T *slope = slopes + own;
            if (mode == LSTM) {
                const T into = gate[0], forget = gate[width], fresh = gate[2 * width], out = gate[3 * width];
                const T before = this->extra[unit], squashed = tanh(forget * before + into * fresh);
                const T to_cell = this->cell[i] + incoming * out * (1 - squashed * squashed);
                this->cell[i] = to_cell * forget;
                slope[0] = to_cell * fresh * into * (1 - into);
                slope[width] = to_cell * before * forget * (1 - forget);
                slope[2 * width] = to_cell * into * (1 - fresh * fresh);
                slope[3 * width] = incoming * squashed * out * (1 - out);
            } else if (mode == GRU) {
                const T reset = gate[0], update = gate[width], fresh = gate[2 * width];
                const T to_fresh = incoming * (1 - update) * (1 - fresh * fresh);
                const T direct = this->hidden[i] = incoming * update;
                T *theirs = hidden_slopes + own;
                theirs[0] = slope[0] = to_fresh * this->extra[unit] * reset * (1 - reset);
                theirs[width] = slope[width] = direct * (this->previous[unit] - fresh) * (1 - update);
                slope[2 * width] = to_fresh, theirs[2 * width] = to_fresh * reset;
            } else {
                slope[0] = mode == RNN_TANH ? incoming * (1 - gate[0] * gate[0]) : gate[0] <= 0 ? 0 : incoming;
            }
        }
    }
};
