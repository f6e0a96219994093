// Windows over the last three axes of contiguous arrays. Where there are fewer, the first have one element.

// As in backends/common/sliding.py, but for `extent`.
struct Slide { Index extent, windows, size, stride, dilation, padding; };
struct Taps {
    Index extent, windows, gap;
    const Index *starts, *lengths, *offsets;
    const double *weights, *divisors;
};

// Takes a position's last three coordinates off it, and leaves the number of its plane.
DEVICE Index unravel(Index position, Index depth, Index height, Index width, Index (&at)[3]) {
    const Index row = position / width, sheet = row / height, plane = sheet / depth;
    at[0] = sheet - plane * depth, at[1] = row - sheet * height, at[2] = position - row * width;
    return plane;
}

// A convolution's windows as matrices, with a row for each channel and tap, and a column for each window.
template <class T> struct Columns {
    Index count, channels, between_samples, between_rows;
    Slide d, h, w;
    T *planes, *columns;

    DEVICE T *first_row(Index plane) const {
        return columns + plane / channels * between_samples + plane % channels * d.size * h.size * w.size * between_rows;
    }
};

template <class T> struct Unfold : Columns<T> {  // a thread for each window
    DEVICE void run() const {
        const Slide &d = this->d, &h = this->h, &w = this->w;
        for (Index position = first_in_grid(), at[3]; position < this->count; position += grid_size()) {
            const Index plane = unravel(position, d.windows, h.windows, w.windows, at);
            T *to = this->first_row(plane) + (at[0] * h.windows + at[1]) * w.windows + at[2];
            for (Index i = 0, z = at[0] * d.stride - d.padding; i < d.size; i++, z += d.dilation)
                for (Index j = 0, y = at[1] * h.stride - h.padding; j < h.size; j++, y += h.dilation)
                    for (Index k = 0, x = at[2] * w.stride - w.padding; k < w.size; k++, x += w.dilation) {
                        const bool inside = (Word)z < d.extent && (Word)y < h.extent && (Word)x < w.extent;
                        *to = inside ? this->planes[((plane * d.extent + z) * h.extent + y) * w.extent + x] : T{};
                        to += this->between_rows;
                    }
        }
    }
};

// The transpose of Unfold, plus a bias. A thread gathers one element's terms, so none is added atomically.
template <class T> struct Fold : Columns<T> {
    const T *bias;

    // The window that has this element as this tap, or -1.
    static DEVICE Index window(const Slide &slide, Index element, Index tap) {
        const Index start = element + slide.padding - tap * slide.dilation;
        if (start < 0) return -1;
        const Index found = slide.stride == 1 ? start : start / slide.stride;
        return found < slide.windows && found * slide.stride == start ? found : -1;
    }

    DEVICE void run() const {
        const Slide &d = this->d, &h = this->h, &w = this->w;
        for (Index position = first_in_grid(), at[3], z, y, x; position < this->count; position += grid_size()) {
            const Index plane = unravel(position, d.extent, h.extent, w.extent, at);
            const T *rows = this->first_row(plane);
            Wide<T> total = 0;
            for (Index i = 0; i < d.size; i++) {
                if ((z = window(d, at[0], i)) < 0) continue;
                for (Index j = 0; j < h.size; j++) {
                    if ((y = window(h, at[1], j)) < 0) continue;
                    const T *row = rows + (i * h.size + j) * w.size * this->between_rows;
                    for (Index k = 0; k < w.size; k++, row += this->between_rows)
                        if ((x = window(w, at[2], k)) >= 0) total += load(row + (z * h.windows + y) * w.windows + x);
                }
            }
            store(this->planes + position, bias ? total + load(bias + plane % this->channels) : total);
        }
    }
};

// A thread for each window.
template <class T> struct Pool {
    Index count;
    Taps d, h, w;
    const T *x;
    T *out;

    // Calls `visit(value, index in its plane, i, j, k)` for each tap of a window, and sets `at` to the window's place.
    template <class Visit> DEVICE void each_tap(Index position, Index (&at)[3], Visit visit) const {
        const T *plane = x + unravel(position, d.windows, h.windows, w.windows, at) * d.extent * h.extent * w.extent;
        const Index depth = d.lengths[at[0]], height = h.lengths[at[1]], width = w.lengths[at[2]];
        const Index front = d.starts[at[0]], top = h.starts[at[1]], left = w.starts[at[2]];
        for (Index i = 0; i < depth; i++)
            for (Index j = 0; j < height; j++) {
                Index index = ((front + i * d.gap) * h.extent + top + j * h.gap) * w.extent + left;
                for (Index k = 0; k < width; k++, index += w.gap) visit(load(plane + index), index, i, j, k);
            }
    }
};

template <class T> struct WeighTaps : Pool<T> {
    static DEVICE Wide<T> weight(const Taps &taps, Index window, Index tap) {
        return taps.weights[taps.offsets[window] + tap];
    }

    static DEVICE double divisor(const Taps &taps, Index window) { return taps.divisors ? taps.divisors[window] : 1; }

    DEVICE void run() const {
        const Taps &d = this->d, &h = this->h, &w = this->w;
        for (Index position = first_in_grid(), at[3]; position < this->count; position += grid_size()) {
            double total = 0;
            this->each_tap(position, at, [&](Wide<T> value, Index, Index i, Index j, Index k) {
                total += value * weight(d, at[0], i) * weight(h, at[1], j) * weight(w, at[2], k);
            });
            store(this->out + position, total / (divisor(d, at[0]) * divisor(h, at[1]) * divisor(w, at[2])));
        }
    }
};

template <class T> struct MaxPool : Pool<T> {  // takes the first of equals, or the last NaN
    Index *indices;

    DEVICE void run() const {
        for (Index position = first_in_grid(), at[3]; position < this->count; position += grid_size()) {
            Wide<T> best = -infinity();
            Index found = -1;
            this->each_tap(position, at, [&](Wide<T> value, Index index, Index, Index, Index) {
                if (value > best || value != value || found < 0) best = value, found = index;
            });
            store(this->out + position, best);
            if (indices) indices[position] = found;
        }
    }
};

// Adds each value at its index in its own plane. Windows may overlap, so it adds atomically.
template <class T> struct Unpool {
    Index count, windows, size;
    const T *values;
    const Index *indices;
    Wide<T> *out;

    DEVICE void run() const {
        for (Index i = first_in_grid(); i < count; i += grid_size())
            if ((Word)indices[i] < size) atomicAdd(out + i / windows * size + indices[i], load(values + i));
    }
};
