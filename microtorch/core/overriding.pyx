"""The `__torch_function__` protocol: a public call goes to the innermost mode, or else to its arguments' types.

This is above the seam, since the protocol speaks of the public functions and not of primitives. Compiled wrappers of
ops ask `is_overridden` themselves. `overrides.py` puts a `Gate` before all the other functions and methods.
"""

import threading
from numbers import Number
from types import MethodType

cimport cython
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, Py_TYPE, PyObject, PyTypeObject
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE

from microtorch.core.tensor import Tensor

from microtorch.core.tensor cimport is_tensor


cdef extern from *:
    """
    /* The flag spares a call its bound method. From 3.12 on it also lets Python skip `__get__` on the class. */
    #define AS_METHOD (PY_VERSION_HEX < 0x030C0000 ? Py_TPFLAGS_METHOD_DESCRIPTOR : 0)
    #define take_vector_calls(gate) ( \\
        Py_TYPE(gate)->tp_vectorcall_offset = offsetof(__typeof__(*gate), entry), \\
        Py_TYPE(gate)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | AS_METHOD)
    """
    void take_vector_calls(Gate example)
    PyObject* _PyType_Lookup(PyTypeObject* kind, object name)
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)
    Py_ssize_t PyVectorcall_NARGS(size_t count)

ctypedef object (*Entry)(Gate, PyObject**, size_t, PyObject*)


class Switches(threading.local):
    modes = ()  # outermost first
    asks_modes = asks_types = True


switches = Switches()
cdef object TENSOR = Tensor
cdef bint active = False
cdef Py_ssize_t modes_entered = 0  # in all threads


cdef class DisableTorchFunctionSubclass:
    """Inside this block, the `__torch_function__` of arguments is not asked."""

    cdef object before

    def __enter__(self):
        self.before = switches.asks_modes, switches.asks_types
        switches.asks_types = False

    def __exit__(self, *_exception):
        switches.asks_modes, switches.asks_types = self.before


cdef class DisableTorchFunction(DisableTorchFunctionSubclass):
    """Inside this block, neither modes nor arguments are asked."""

    def __enter__(self):
        DisableTorchFunctionSubclass.__enter__(self)
        switches.asks_modes = False


def plain_call(function, types, args=(), kwargs=None):
    """The `__torch_function__` of a subclass that does without the protocol, as `Parameter` does."""
    with DisableTorchFunctionSubclass():
        return function(*args, **kwargs or {})


cdef object PLAIN_CALL = plain_call


def is_overriding(kind):
    """Whether the instances of this subclass of Tensor take part in the protocol."""
    return kind is not Tensor and kind.__torch_function__ is not PLAIN_CALL


def activate():
    global active
    active = True


def set_modes(tuple modes not None):
    global modes_entered
    modes_entered += len(modes) - len(switches.modes)
    switches.modes = modes


cdef inline bint overrides(value) noexcept:
    cdef PyTypeObject* kind = Py_TYPE(value)
    if <PyObject*>kind == <PyObject*>TENSOR or not kind.tp_flags & Py_TPFLAGS_HEAPTYPE:
        return False
    cdef PyObject* handler = _PyType_Lookup(kind, "__torch_function__")
    if handler == NULL or handler == <PyObject*>PLAIN_CALL:
        return False
    return is_tensor(value) or _PyType_Lookup(kind, "__torch_dispatch__") == NULL  # PyTorch's tensors speak only to it


cdef inline bint holds_overrider(value) except -1:
    """Whether this has a `__torch_function__`, or is a tuple or list with an item that has."""
    cdef Py_ssize_t i
    if type(value) is not tuple and type(value) is not list:
        return overrides(value)
    for i in range(PySequence_Fast_GET_SIZE(value)):
        if overrides(<object>PySequence_Fast_GET_ITEM(value, i)):
            return True
    return False


cdef bint has_overrider(values) except -1:
    for value in values:
        if holds_overrider(value):
            return True
    return False


cdef inline bint is_in_mode() except -1:
    return modes_entered != 0 and bool(switches.modes) and bool(switches.asks_modes)


cdef bint is_overridden(tuple arguments, dict keywords) except -1:
    cdef bint found = False
    for value in arguments:
        found |= holds_overrider(value)
    if keywords:
        for value in keywords.values():
            found |= holds_overrider(value)
    if found and switches.asks_types:
        return True
    return is_in_mode()


def has_torch_function(relevant_args):
    """Return whether a call with these arguments would go to a mode or to an argument's `__torch_function__`."""
    return is_overridden(tuple(relevant_args), None)


cdef list overriders(values):
    """The first argument of each type that overrides, with subclasses before their bases."""
    cdef list found = []
    for value in values:
        for item in value if type(value) is tuple or type(value) is list else (value,):
            if overrides(item) and not any([type(item) is type(x) for x in found]):
                found.insert(min([i for i, x in enumerate(found) if isinstance(item, type(x))] or [len(found)]), item)
    return found


def handle_torch_function(public_api, relevant_args, /, *args, **kwargs):
    """Give the call `public_api(*args, **kwargs)` to the mode, then to `relevant_args`, until one of them takes it."""
    cdef list found = overriders(relevant_args) if switches.asks_types else []
    types = tuple([type(x) for x in found])
    if is_in_mode():
        modes = switches.modes
        switches.modes = modes[:-1]  # what it calls is seen only by the modes outside it
        try:
            result = modes[-1].__torch_function__(public_api, types, args, kwargs)
        finally:
            switches.modes = modes
        if result is not NotImplemented or not found:
            return result
    for x in found:
        result = x.__torch_function__(public_api, types, args, kwargs)
        if result is not NotImplemented:
            return result
    name = getattr(public_api, "__name__", public_api)
    raise TypeError(f"no implementation found for {name!r} on types that implement __torch_function__: {list(types)}")


cdef object dispatch(function, tuple arguments, dict keywords):
    keywords = keywords or {}
    return handle_torch_function(function, (*arguments, *keywords.values()), *arguments, **keywords)


@cython.final
cdef class Gate:
    """Calls `function`, unless the call is overridden. Handlers are then told that it was a call of `public`.

    As a method it is seen only from instances, so that `Tensor.clone` stays the object that handlers know.
    """

    cdef Entry entry
    cdef readonly object function, public
    cdef bint is_operator, only_for_modes

    def __cinit__(self, function, public, bint is_operator=False, bint only_for_modes=False):
        self.entry, self.function, self.public = enter, function, public
        self.is_operator, self.only_for_modes = is_operator, only_for_modes

    def __get__(self, instance, owner):
        return self.function if instance is None else MethodType(self, instance)

    def __getattr__(self, name):
        return self.function if name == "__wrapped__" else getattr(self.function, name)

    def __call__(self, *arguments, **keywords):
        if self.only_for_modes and switches.asks_types:
            return plain_call(self, (), arguments, keywords)
        if not is_overridden(arguments, keywords):
            return self.function(*arguments, **keywords)
        try:
            return dispatch(self.public, arguments, keywords)
        except TypeError:
            if self.is_operator and not isinstance(arguments[-1], (Tensor, Number)):
                return NotImplemented  # the other operand's type has its turn
            raise


cdef object enter(Gate gate, PyObject** values, size_t flags, PyObject* names):
    """`Gate.__call__`, which for plain tensors builds no tuple, dictionary or bound method."""
    cdef Py_ssize_t count = PyVectorcall_NARGS(flags), named = 0 if names == NULL else len(<tuple>names), i
    cdef bint suspect = modes_entered
    for i in range(count + named):
        suspect |= holds_overrider(<object>values[i])
    if not suspect:
        return PyObject_Vectorcall(gate.function, values, flags, names)
    keywords = {(<tuple>names)[i]: <object>values[count + i] for i in range(named)}
    return Gate.__call__(gate, *[<object>values[i] for i in range(count)], **keywords)


take_vector_calls(Gate(None, None))
