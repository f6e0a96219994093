// Reductions by index, of numbers of 4 or 8 bytes.

enum { MULTIPLY, MAXIMUM, MINIMUM };

// Each value meets the element of `x` in its own place, but for its index along one axis. `Bits` is as wide as T.
template <class T, class Bits> struct ScatterReduce {
    Index count, how, size, step;  // `size` and `step` are of that axis in `x`
    Walk<3> walk;
    char *x;
    const char *indices, *values;

    DEVICE void run() const {
        for (Index position = first_in_grid(), offsets[3]; position < count; position += grid_size()) {
            walk.locate(position, offsets);
            const Index index = *(const Index *)(indices + offsets[1]);
            if ((Word)index >= size) continue;
            Bits *at = (Bits *)(x + offsets[0] + index * step), found = *at;
            const T value = *(const T *)(values + offsets[2]);
            union { Bits bits; T number; } old, next;
            do {  // again if another thread came between the reading and the writing
                old.bits = found;
                const T own = old.number;
                next.number = how == MULTIPLY ? own * value : how == MAXIMUM ? maximum(own, value) : minimum(own, value);
            } while ((found = atomicCAS(at, old.bits, next.bits)) != old.bits);
        }
    }
};
