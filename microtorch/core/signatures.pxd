# A call's signature is a string of bytes, made of tagged parts, that serves as a dictionary's key.

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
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


cdef inline bint is_literal(value) noexcept:
    return type(value) is int or type(value) is float or type(value) is str


cdef inline bint add_literal(Signature* s, value) except -1:
    """Add an int, a float or a string. Return False if it is too long."""
    cdef int overflow = 0
    cdef Py_ssize_t word = 0
    cdef double real
    if type(value) is int:
        word = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow and add(s, b"i", &word, 8)
    if type(value) is float:
        real = value
        return add(s, b"f", &real, 8)
    text = PyUnicode_AsUTF8AndSize(value, &word)
    return add(s, b"w", text, word)
