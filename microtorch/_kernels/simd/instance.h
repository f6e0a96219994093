/* One instance of a family: the vector helpers, then the family's own kernels. */
#include "vector.h"
#if REAL
#include "maths.h"
#endif
#include TEMPLATE

#undef TYPE
#undef T
#undef BITS
#undef REAL
#undef X86
#undef LANE_MASK
#undef EACH_PAIR
