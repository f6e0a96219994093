# A call's signature is a string of bytes, made of tagged parts, that serves as a dictionary's key.

from libc.string cimport memcpy


cdef enum:
    MOST_BYTES = 4096  # enough for about a hundred tensors

cdef struct Signature:
    Py_ssize_t length
    bint is_tracked  # any tensor in it is
    char text[MOST_BYTES]


cdef inline bint add(Signature* s, char kind, const void* data, Py_ssize_t size) noexcept:
    """Return False if there is no room."""
    if size > 255 or s.length + 2 + size > MOST_BYTES:
        return False
    s.text[s.length], s.text[s.length + 1] = kind, size
    if size:  # an array without axes has a null shape
        memcpy(s.text + s.length + 2, data, size)
    s.length += 2 + size
    return True
