// Elementwise functions of N broadcast operands. `Formula` is written from microtorch/formulas.

enum { SAME = -1, NUMBER = -2 };  // an operand is an array of T, a number, or else has a storage for `load_as`

template <class T, int N, class Formula> struct Operands {
    Index storages[N];
    union { const char *array; double number; } given[N];

    DEVICE Wide<T> value(const Index *offsets) const {
        Wide<T> x[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (storages[i] == SAME) x[i] = load((const T *)(given[i].array + offsets[i]));
            else if (storages[i] == NUMBER) x[i] = (Wide<T>)given[i].number;
            else x[i] = load_as<Wide<T>>(given[i].array + offsets[i], storages[i]);
        }
        return Formula::of(x);
    }
};

template <class T, class Out, int N, class Formula> struct Map {
    Index count;
    Walk<N + 1> walk;  // the operands, then the result
    Operands<T, N, Formula> operands;
    char *out;

    DEVICE void run() const {
        for (Index position = first_in_grid(); position < count; position += grid_size()) {
            Index offsets[N + 1];
            walk.locate(position, offsets);
            store((Out *)(out + offsets[N]), operands.value(offsets));
        }
    }
};
