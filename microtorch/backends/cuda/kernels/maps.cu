// Elementwise functions of N broadcast operands. `Formula` is traced from backends/reference/formulas.py.

template <class T, class Out, int N, class Formula> struct Map {
    Index count;
    Walk<N + 1> walk;  // the operands, then the result
    const char *operands[N];  // null for a number
    double numbers[N];
    char *out;

    DEVICE void run() const {
        for (Index position = first_in_grid(); position < count; position += grid_size()) {
            Index offsets[N + 1];
            Wide<T> x[N];
            walk.locate(position, offsets);
#pragma unroll
            for (int i = 0; i < N; i++)
                x[i] = operands[i] ? load((const T *)(operands[i] + offsets[i])) : (Wide<T>)numbers[i];
            store((Out *)(out + offsets[N]), Formula::of(x));
        }
    }
};
