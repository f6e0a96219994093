/* One instruction set's share of variants.h. T is the element, BITS its width, REAL whether it is floating. */
#define TYPE f32
#define T float
#define BITS 32
#define REAL 1
#include "instance.h"

#define TYPE f64
#define T double
#define BITS 64
#define REAL 1
#include "instance.h"

#ifdef WITH_INTEGERS /* unsigned, because signed overflow is undefined and the bits are the same */
#define TYPE i32
#define T uint32_t
#define BITS 32
#define REAL 0
#include "instance.h"

#define TYPE i64
#define T uint64_t
#define BITS 64
#define REAL 0
#include "instance.h"
#endif

#undef ISA
#undef TARGET
#undef VECTOR_BYTES
