"""A source that gives PyTorch's random numbers for a seed. It stands where a NumPy generator does."""

import numpy as np

cimport numpy as cnp
from cython cimport floating
from libc.math cimport M_PI, cos, exp, fabs, floor, lgamma, log, log1p, pow, sin, sqrt
from libc.string cimport memcpy

from microtorch._kernels.arrays cimport F32, F64
from microtorch._kernels.elementwise.compiled cimport Plane, compiled_for, number_of
from microtorch._kernels.elementwise.walks cimport FLOAT32, FLOAT64, tile_kernels_for

cnp.import_array()

# The bytes of PyTorch's `get_rng_state`, so that a checkpoint's state serves both. It ignores the place of `keys`.
STATE = np.dtype([
    ("seed", "<u8"), ("left", "<i4"), ("seeded", "<i4"), ("next", "<u8"), ("key", "<u8", KEY_WORDS), ("keys", "<u8"),
    ("spare", "<f8"), ("unused", "<f8"), ("has_spare", "<i4"), ("padding", "<i4", 3),
])
cdef int LOG = number_of("log"), SQRT = number_of("sqrt"), COS = number_of("cos"), SIN = number_of("sin")


cdef inline double next_share(Mersenne* g) noexcept nogil:
    cdef double share
    twisted_doubles(g, &share, 1, 1, 0)
    return share


cdef double next_normal(Mersenne* g) noexcept nogil:
    """Box and Muller's method: a random point of the plane has two normal coordinates."""
    g.has_spare = not g.has_spare
    if not g.has_spare:
        return g.spare
    cdef double angle = 2 * M_PI * next_share(g)
    cdef double radius = sqrt(-2 * log1p(-next_share(g)))
    g.spare = radius * sin(angle)
    return radius * cos(angle)


cdef inline void apply(int formula, floating* out, floating* x, Py_ssize_t count) noexcept nogil:
    cdef Plane planes[2]
    planes[0], planes[1] = Plane(<char*>x, 0, sizeof(floating)), Plane(<char*>out, 0, sizeof(floating))
    compiled_for(F32 if floating is float else F64)[formula].run(1, count, planes)


cdef void normal_block(Mersenne* g, floating* out, Py_ssize_t count, floating scale, floating shift) noexcept nogil:
    """The same method on groups of 16 uniform numbers, of which the first 8 give radii and the others angles."""
    cdef floating radii[TWISTED_BLOCK >> 1]
    cdef floating angles[TWISTED_BLOCK >> 1]
    cdef floating cosines[TWISTED_BLOCK >> 1]
    cdef Py_ssize_t pairs = count // 2, group, i
    if floating is float:
        twisted_floats(g, out, count, 1, 0)
    else:
        twisted_doubles(g, out, count, 1, 0)
    for group in range(0, pairs, 8):
        for i in range(8):
            radii[group + i] = <floating>1 - out[2 * group + i]
            angles[group + i] = <floating>(2 * M_PI) * out[2 * group + 8 + i]
    apply(LOG, &radii[0], &radii[0], pairs)
    for i in range(pairs):
        radii[i] *= <floating>-2
    apply(SQRT, &radii[0], &radii[0], pairs)
    apply(COS, &cosines[0], &angles[0], pairs)
    apply(SIN, &angles[0], &angles[0], pairs)
    for group in range(0, pairs, 8):
        for i in range(8):
            out[2 * group + i] = radii[group + i] * cosines[group + i] * scale + shift
            out[2 * group + 8 + i] = radii[group + i] * angles[group + i] * scale + shift


cdef void twisted_normals(
    Mersenne* g, char* out, Py_ssize_t count, int storage, double scale, double shift, bint singly
) noexcept nogil:
    """Fill an array of floats. If whole groups of 16 leave a rest, the last 16 elements are drawn again."""
    cdef double room[TWISTED_BLOCK]
    cdef Py_ssize_t itemsize = 8 if storage == FLOAT64 else 4 if storage == FLOAT32 else 2, start = 0, size, i
    singly |= count < 16
    while start < count:
        size = min(count - start, <Py_ssize_t>TWISTED_BLOCK)
        if singly:
            for i in range(size):
                room[i] = next_normal(g) * scale + shift
        elif size >= 16:
            size -= size % 16
        else:
            if itemsize > 2:  # the rest has had its own uniform numbers, which go unused
                twisted_floats(g, <float*>room, size * itemsize // 4, 1, 0)
            start, size = count - 16, 16
        if singly or storage == FLOAT64:
            if not singly:
                normal_block(g, &room[0], size, scale, shift)
            tile_kernels_for(FLOAT64).narrow(out + start * itemsize, <char*>room, size, storage)
        else:
            normal_block(g, <float*>room, size, <float>scale, <float>shift)
            tile_kernels_for(FLOAT32).narrow(out + start * itemsize, <char*>room, size, storage)
        start += size


cdef double next_gamma(Mersenne* g, double shape) noexcept nogil:
    """Marsaglia and Tsang's method. A shape below 1 is raised by 1, and a power of a uniform number makes up for it."""
    cdef double factor = 1, x, cube, share
    if not shape > 0:
        return shape
    if shape < 1:
        factor, shape = pow(1 - next_share(g), 1 / shape), shape + 1
    shape -= 1.0 / 3
    while True:
        x = next_normal(g)
        cube = pow(1 + x / sqrt(9 * shape), 3)
        if cube > 0:
            share = 1 - next_share(g)
            if share < 1 - 0.0331 * x * x * x * x or log(share) < x * x / 2 + shape * (1 - cube + log(cube)):
                return factor * shape * cube


cdef double next_poisson(Mersenne* g, double rate) noexcept nogil:
    """A small rate multiplies uniform numbers, and a large one takes Hoermann's transformed rejection."""
    cdef double count = -1, product = 1, u, v, margin
    if not 0 < rate < 1e18:  # beyond which the spread is lost in rounding
        return rate
    if rate < 10:
        while product > exp(-rate):
            count, product = count + 1, product * next_share(g)
        return max(count, 0)
    cdef double b = 0.931 + 2.53 * sqrt(rate), a = -0.059 + 0.02483 * b
    while True:
        u = next_share(g) - 0.5
        v, margin = next_share(g), 0.5 - fabs(u)
        count = floor((2 * a / margin + b) * u + rate + 0.43)
        if margin >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):
            return count
        if count >= 0 and (margin >= 0.013 or v <= margin):
            v *= (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b)
            if log(v) <= count * log(rate) - rate - lgamma(count + 1):
                return count


cdef one_by_one(Mersenne* g, double (*draw)(Mersenne*, double) noexcept nogil, parameters):
    cdef cnp.ndarray result = np.array(parameters, np.float64, order="C")
    cdef double* values = <double*>result.data
    for i in range(cnp.PyArray_SIZE(result)):
        values[i] = draw(g, values[i])
    return result


cdef class Twister:
    """The jobs in draws.pyx make the common draws. Any that has no method here comes from NumPy, and so differs."""

    def __cinit__(self, uint64_t seed):
        cdef uint32_t word = <uint32_t>seed
        cdef int i
        self.seed, self.mersenne.place = seed, KEY_WORDS
        for i in range(KEY_WORDS):
            self.mersenne.key[i] = word
            word = 1812433253U * (word ^ word >> 30) + i + 1

    def __reduce__(self):
        return Twister, (0,), (None, {"state": self.state})

    @property
    def bit_generator(self):
        return self

    @property
    def state(self):
        cdef Mersenne* g = &self.mersenne
        fields = self.seed, KEY_WORDS + 1 - g.place, 1, g.place, g.key, self.keys, g.spare, 0, g.has_spare, 0
        return np.array(fields, STATE).tobytes()

    @state.setter
    def state(self, bytes state not None):
        (given,) = np.frombuffer(state, STATE)
        if not (given["seeded"] and 0 < given["left"] <= KEY_WORDS and given["key"][1:].astype(np.uint32).any()):
            raise RuntimeError("set_state: these bytes are not the state of a generator")
        cdef bytes key = given["key"].astype(np.uint32).tobytes()
        memcpy(self.mersenne.key, <char*>key, sizeof(self.mersenne.key))
        self.seed, self.keys, self.mersenne.place = given["seed"], given["keys"], KEY_WORDS + 1 - given["left"]
        self.mersenne.spare, self.mersenne.has_spare = given["spare"], bool(given["has_spare"])

    def random_raw(self):
        """A key for another generator, such as a GPU's. It leaves the stream alone, as a GPU's draws do in PyTorch."""
        self.keys += 1
        cdef uint64_t key = self.seed + self.keys * 0x9E3779B97F4A7C15ULL  # this is Steele and Vigna's SplitMix64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9ULL
        key = (key ^ key >> 27) * 0x94D049BB133111EBULL
        return key ^ key >> 31

    def standard_gamma(self, shapes):
        return one_by_one(&self.mersenne, next_gamma, shapes)

    def poisson(self, rates):
        return one_by_one(&self.mersenne, next_poisson, rates)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(np.random.Generator, name):
            raise AttributeError(f"a Twister has no attribute {name!r}")
        return getattr(np.random.Generator(np.random.SFC64(self.random_raw())), name)
