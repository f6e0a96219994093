// What every kernel shares. No header is included, so NVRTC needs no toolkit and compiles a kernel quickly.
//
// A kernel is a struct with a method `run`. Its fields are its arguments: each takes eight bytes, so that Python
// packs them with no padding. Every block has THREADS threads, and all of them must reach each `Team::reduce`.

#define DEVICE __device__ __forceinline__

typedef long long Index;
typedef unsigned long long Word;
const int THREADS = 256, RANK = 6;

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

#ifdef __CUDACC__
DEVICE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

// 16-bit floats are computed in float, and rounded once as they are stored.
template <class T> struct Widened { typedef float type; };
template <> struct Widened<double> { typedef double type; };
template <class T> using Wide = typename Widened<T>::type;

template <class T> DEVICE T load(const T *at) { return *at; }
DEVICE float load(const Half *at) { return half_to_float(at->bits); }
DEVICE float load(const BFloat *at) { return __uint_as_float((unsigned)at->bits << 16); }

template <class T, class V> DEVICE void store(T *at, V value) { *at = (T)value; }
template <class V> DEVICE void store(Half *at, V value) { at->bits = float_to_half((float)value); }
template <class V> DEVICE void store(BFloat *at, V value) {
    unsigned bits = __float_as_uint((float)value);
    at->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

// An element of any real dtype. `storage` is its place in launching.py's STORAGES.
template <class C> DEVICE C load_as(const char *at, Index storage) {
    switch (storage) {
        case 0: return load((const Half *)at);
        case 1: return load((const BFloat *)at);
        case 2: return *(const float *)at;
        case 3: return *(const double *)at;
        case 4: return *at != 0;
        case 5: return *(const unsigned char *)at;
        case 6: return *(const signed char *)at;
        case 7: return *(const short *)at;
        case 8: return *(const int *)at;
        default: return *(const Index *)at;
    }
}

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// As in NumPy, these pass a NaN on.
template <class C> DEVICE C maximum(C a, C b) { return a > b || a != a ? a : b; }
template <class C> DEVICE C minimum(C a, C b) { return a < b || a != a ? a : b; }

struct Add { template <class V> DEVICE V operator()(V a, V b) const { return a + b; } };
struct Larger { template <class V> DEVICE V operator()(V a, V b) const { return maximum(a, b); } };

DEVICE Index first_in_grid() { return (Index)blockIdx.x * THREADS + threadIdx.x; }
DEVICE Index grid_size() { return (Index)gridDim.x * THREADS; }

// Turns a position in row-major order into a byte offset in each of N arrays. Axes are listed innermost first.
template <int N> struct Walk {
    Index rank, sizes[RANK], strides[N][RANK];

    DEVICE void locate(Index position, Index (&offsets)[N]) const {
#pragma unroll
        for (int i = 0; i < N; i++) offsets[i] = 0;
#pragma unroll
        for (int axis = 0; axis < RANK; axis++) {
            if (axis >= rank) break;
            Index outer = axis + 1 == rank ? 0 : position / sizes[axis], step = position - outer * sizes[axis];
#pragma unroll
            for (int i = 0; i < N; i++) offsets[i] += step * strides[i][axis];
            position = outer;
        }
    }
};

// The threads of a block that share one job, such as a row. `size` is a power of two. Members are neighbours
// (`apart` is 1) where a job's elements are, and otherwise neighbours take different jobs: either way, reads coalesce.
struct Team {
    Index size, apart;

    DEVICE int member() const { return threadIdx.x / (int)apart % (int)size; }

    DEVICE Index job(Index block) const {
        return block * (THREADS / (int)size) + (apart == 1 ? threadIdx.x / (int)size : threadIdx.x % (int)apart);
    }

    // Combine one value from each member, in a fixed order, and give every member the result.
    template <class V, class Combine> DEVICE V reduce(V value, Combine combine) const {
        __shared__ V cells[THREADS];
        const int me = threadIdx.x, place = member();
        cells[me] = value;
        __syncthreads();
        for (int half = size / 2; half; half /= 2) {
            if (place < half) cells[me] = combine(cells[me], cells[me + half * apart]);
            __syncthreads();
        }
        value = cells[me - place * apart];
        __syncthreads();
        return value;
    }
};
