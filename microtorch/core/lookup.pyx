"""Keeping attribute access quick on a class that has a `__getattr__` only for its subclasses to call."""

from cpython.object cimport PyObject_GenericGetAttr


cdef extern from "Python.h":
    ctypedef struct PyTypeObject:
        void* tp_getattro

    void PyType_Modified(PyTypeObject* kind)


def bypass_getattr(kind):
    """Make instances of this very class look attributes up as if it had no `__getattr__`.

    Merely having one stops CPython from specialising any attribute access or method call on them. A class that is
    given a `__getattr__` later on goes back to calling it.
    """
    if not isinstance(kind, type):  # a typed argument would refuse a class that has a metaclass
        raise TypeError(f"expected a class, got {kind!r}")
    (<PyTypeObject*>kind).tp_getattro = <void*>PyObject_GenericGetAttr
    PyType_Modified(<PyTypeObject*>kind)
