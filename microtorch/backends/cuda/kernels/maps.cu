// Elementwise functions of N broadcast operands. `Formula` is written from microtorch/formulas.

enum { SAME, BOOLEAN, FLOAT };  // how an operand is stored: as T, as a condition, or as float beside 16-bit floats

template <class T, class Out, int N, class Formula> struct Map {
    Index count;
    Walk<N + 1> walk;  // the operands, then the result
    Index storages[N];
    const char *operands[N];  // null for a number
    double numbers[N];
    char *out;

    DEVICE void run() const {
        for (Index position = first_in_grid(); position < count; position += grid_size()) {
            Index offsets[N + 1];
            Wide<T> x[N];
            walk.locate(position, offsets);
#pragma unroll
            for (int i = 0; i < N; i++) {
                const char *at = operands[i] + offsets[i];
                if (!operands[i]) x[i] = (Wide<T>)numbers[i];
                else if (storages[i] == SAME) x[i] = load((const T *)at);
                else x[i] = storages[i] == BOOLEAN ? *at != 0 : *(const float *)at;
            }
            store((Out *)(out + offsets[N]), Formula::of(x));
        }
    }
};
