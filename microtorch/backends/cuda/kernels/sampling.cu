// Random numbers from Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), a function of a key and a counter alone.

struct Bits { Word word[2]; };

DEVICE Bits philox(Word key, Word counter) {
    unsigned k0 = key, k1 = key >> 32, c0 = counter, c1 = counter >> 32, c2 = 0, c3 = 0;
#pragma unroll
    for (int round = 0; round < 10; round++, k0 += 0x9e3779b9, k1 += 0xbb67ae85) {
        const Word p = (Word)0xd2511f53 * c0, q = (Word)0xcd9e8d57 * c2;
        c0 = (unsigned)(q >> 32) ^ c1 ^ k0, c1 = q, c2 = (unsigned)(p >> 32) ^ c3 ^ k1, c3 = p;
    }
    return {{(Word)c1 << 32 | c0, (Word)c3 << 32 | c2}};
}

// A number in [0, 1), with only as many digits as C has, so that none rounds up to 1.
template <class C> DEVICE C unit(Word word) {
    const int digits = sizeof(C) == 4 ? 24 : 53;
    return C(word >> (64 - digits)) / C((Word)1 << digits);
}

// A distribution makes two numbers from 128 bits: `which` is 0 or 1. Its two fields are its parameters.
template <class T> struct Uniform {
    double unused[2];
    DEVICE T draw(Bits bits, int which) const { return unit<T>(bits.word[which]); }
};

template <class T> struct Normal {  // by Box and Muller's transform
    double unused[2];
    DEVICE T draw(Bits bits, int which) const {
        const T height = T((bits.word[0] >> 11) + 1) / T((Word)1 << 53), half_turns = 2 * unit<T>(bits.word[1]);
        return sqrt(-2 * log(height)) * (which ? sinpi(half_turns) : cospi(half_turns));
    }
};

template <class T> struct DropoutMask {
    double p, scale;
    DEVICE Wide<T> draw(Bits bits, int which) const {
        return unit<float>(bits.word[which]) >= (float)p ? (Wide<T>)scale : 0;
    }
};

template <class T> struct Integers {
    Index low;
    Word span;  // zero stands for 2**64
    DEVICE T draw(Bits bits, int which) const {
        return low + (span ? __umul64hi(bits.word[which], span) : bits.word[which]);
    }
};

// In a graph the key is read from `stored_key`, which changes at each replay.
template <class T, template <class> class Distribution> struct Draw {
    T *out;
    Index count;
    const Word *stored_key;
    Word key;
    Distribution<T> distribution;

    DEVICE void run() const {
        for (Index pair = first_in_grid(); 2 * pair < count; pair += grid_size()) {
            const Bits bits = philox(stored_key ? *stored_key : key, pair);
            store(out + 2 * pair, distribution.draw(bits, 0));
            if (2 * pair + 1 < count) store(out + 2 * pair + 1, distribution.draw(bits, 1));
        }
    }
};
