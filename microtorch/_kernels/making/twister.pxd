from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef extern from "making/twister.h" nogil:
    enum:
        KEY_WORDS, TWISTED_BLOCK

    ctypedef struct Mersenne:
        uint32_t key[KEY_WORDS]
        int place, has_spare
        double spare

    void twisted_floats(Mersenne*, float*, Py_ssize_t, float, float)
    void twisted_doubles(Mersenne*, double*, Py_ssize_t, double, double)
    void twisted_integers(Mersenne*, uint64_t*, Py_ssize_t, uint64_t, uint64_t)
    void twisted_permutation(Mersenne*, int64_t*, Py_ssize_t)


cdef class Twister:
    cdef Mersenne mersenne
    cdef readonly uint64_t seed
    cdef uint64_t keys  # how many `random_raw` has given


cdef void twisted_normals(
    Mersenne* g, char* out, Py_ssize_t count, int storage, double scale, double shift, bint singly
) noexcept nogil
