// Just enough of CUDA C++ to run the kernels' own source on the host. Each thread of a block is a coroutine, and
// __syncthreads passes control to the next. This shows their logic to be right: it says nothing of races or of a GPU.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(threads)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

template <class To, class From> To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float half_to_float(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short float_to_half(float value) { return same_bits<unsigned short>((_Float16)value); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
#define sinpi(x) sin(M_PI * (x))
#define cospi(x) cos(M_PI * (x))

template <class T> T erfinv(T y) {  // by bisection
    double low = -6, high = 6;
    for (int i = 0; i < 80; i++) (erf((low + high) / 2) < y ? low : high) = (low + high) / 2;
    return !(fabs(y) <= 1) ? NAN : fabs(y) == 1 ? y * INFINITY : high;
}

template <class T> T atomicCAS(T *at, T expected, T value) {
    const T old = *at;
    if (old == expected) *at = value;
    return old;
}

template <class T> void atomicAdd(T *at, T value) { *at += value; }
inline void __threadfence_system() {}

namespace shim {
const int COUNT = 256, STACK = 1 << 15;
enum { WAITING = 1, FINISHED };
static jmp_buf scheduler, threads[COUNT];
static void (*body)(const void *);
static const void *arguments;

inline void yield(int why) {
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, why);
}

static void thread() {
    for (;;) yield(FINISHED), body(arguments);
}

static int resume(ucontext_t *first_time) {
    switch (_setjmp(scheduler)) {
        case WAITING: return WAITING;
        case FINISHED: return FINISHED;
    }
    if (first_time) setcontext(first_time);
    _longjmp(threads[threadIdx.x], 1);
}
}  // namespace shim

inline void __syncthreads() { shim::yield(shim::WAITING); }

// Returns 1 if some of a block's threads finished while others waited at a barrier, which CUDA forbids.
extern "C" int launch(void (*body)(const void *), unsigned blocks, const void *arguments) {
    using namespace shim;
    static bool ready;
    for (threadIdx.x = 0; !ready && threadIdx.x < COUNT; threadIdx.x++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack.ss_sp = malloc(STACK), context.uc_stack.ss_size = STACK;
        makecontext(&context, thread, 0);
        resume(&context);
    }
    ready = true, shim::body = body, shim::arguments = arguments, gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (int states = WAITING; states != FINISHED;) {
            for (states = 0, threadIdx.x = 0; threadIdx.x < COUNT; threadIdx.x++) states |= resume(nullptr);
            if (states == (WAITING | FINISHED)) return ready = false, 1;
        }
    return 0;
}
