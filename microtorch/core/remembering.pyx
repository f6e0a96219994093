"""Sparing small ops their Python code.

Most of a view's time goes in reading and checking its arguments, and a model passes the same ones at every step. So
once an op has seen a signature a few times, the primitives that it calls are noted, and from then on they are called
straight away. A signature is the grad mode, each tensor's dtype, shape, strides and `requires_grad`, and each other
argument's value.
"""

import functools

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.tuple cimport PyTuple_New

from microtorch.backends import CPU
from microtorch.core import attributes, dtypes
from microtorch.core.seam import Transform

from microtorch.core cimport overriding
from microtorch.core.primitive cimport Primitive
from microtorch.core.signatures cimport Signature, add, add_literal, is_literal
from microtorch.core.tensor cimport TensorBase, ThreadState, form_of, is_tensor, put, thread_state

cnp.import_array()

cdef enum:
    MOST_KNOWN = 4096  # signatures, which then take a few megabytes
    SIGHTINGS = 4  # before the calls are noted, which costs about as much as that many uses of them save

cdef object HOST = CPU
cdef tuple SINGLETONS = (type(None), bool, type(...), dtypes.dtype, attributes.memory_format)  # known by their address
cdef tuple CONSTANTS = (*SINGLETONS, int, float, str, np.dtype, type(CPU))
cdef dict known = {}  # by signature: how often it has been seen, then its routine, or None if it can have none
forget = known.clear


cdef bint add_value(Signature* s, value, list tensors) except -1:
    """Return False for what could change, is too long, or is a tensor other than a strided one on the CPU."""
    cdef Py_ssize_t word = 0
    cdef cnp.ndarray x
    if is_literal(value):
        return add_literal(s, value)
    if is_tensor(value):
        if (<TensorBase>value)._backend is not HOST or type(form_of(<TensorBase>value)) is not cnp.ndarray:
            return False
        for word in range(len(tensors)):
            if tensors[word] is value:
                return add(s, b"=", &word, 8)
        tensors.append(value)
        x, word = <cnp.ndarray>form_of(<TensorBase>value), <Py_ssize_t><void*>(<TensorBase>value).dtype
        s.is_tracked |= (<TensorBase>value).needs_grad()
        if not (add(s, b"R" if (<TensorBase>value).tracked else b"T", &word, 8) and add(s, b"n", x.shape, 8 * x.ndim)):
            return False
        return cnp.PyArray_IS_C_CONTIGUOUS(x) or add(s, b"s", x.strides, 8 * x.ndim)
    if isinstance(value, tuple) or type(value) is list or type(value) is slice:
        if not add(s, b"[" if type(value) is list else b":" if type(value) is slice else b"(", &word, 0):
            return False
        for item in (value.start, value.stop, value.step) if type(value) is slice else value:
            if not add_value(s, item, tensors):
                return False
        return add(s, b")", &word, 0)
    word = <Py_ssize_t><void*>value
    return type(value) in SINGLETONS and add(s, b"@", &word, 8)


cdef bint is_constant(value) except -1:
    parts = (value.start, value.stop, value.step) if type(value) is slice else value
    if isinstance(parts, tuple):
        return all([is_constant(x) for x in parts])
    return isinstance(value, CONSTANTS) or getattr(value, "never_changes", False)


@cython.final
cdef class Routine:
    """Calls of primitives, in which a number stands for a tensor: the op's own come first, and then each result."""

    cdef list calls  # each a primitive, its constant operands, the others' numbers, and whether it returns tensors
    cdef object result  # None, a number, or a tuple of them

    cdef object run(self, list values):
        cdef Primitive primitive
        cdef tuple constants, numbers, operands
        cdef Py_ssize_t i
        for primitive, constants, numbers, returns in self.calls:
            operands = PyTuple_New(len(numbers))
            for i in range(len(numbers)):
                put(operands, i, constants[i] if numbers[i] is None else values[<Py_ssize_t>numbers[i]])
            made = primitive.call(operands)
            if returns and type(made) is tuple:
                values += made
            elif returns:
                values.append(made)
        if type(self.result) is tuple:
            return tuple([values[number] for number in <tuple>self.result])
        return None if self.result is None else values[<Py_ssize_t>self.result]


def _note(function, tuple arguments, dict keywords, list values, bytes signature, bint is_recorded):
    """Make the call. It has no routine if it reads a value, takes a tensor from elsewhere, or rewrites history."""
    cdef Routine routine = Routine.__new__(Routine)
    routine.calls, numbers = [], {id(value): number for number, value in enumerate(values)}
    faults = []

    def watch(primitive, *operands):
        made, writes = primitive(*operands), bool(primitive.written(operands))
        constants = tuple([None if id(x) in numbers else x for x in operands])
        routine.calls.append((primitive, constants, tuple([numbers.get(id(x)) for x in operands]), not writes))
        faults.append((writes and is_recorded) or not is_constant(constants))
        for value in () if writes else made if type(made) is tuple else (made,):
            faults.append(not is_tensor(value))
            numbers[id(value)] = len(values)
            values.append(value)
        return made

    with Transform({}, watch):
        result = function(*arguments, **keywords)
    found = [numbers.get(id(x)) for x in (result if type(result) is tuple else () if result is None else (result,))]
    routine.result = tuple(found) if type(result) is tuple else found[0] if found else None
    known[signature] = None if any(faults) or None in found else routine
    return result


def remembered(function):
    """Decorate an op that does all its work by primitives, and chooses them by its arguments' signature alone.

    So its own code reads no element, no default and no shape that depends on values, gives no warning, and does not
    switch the grad mode. While any transform is watching, that code runs at every call.
    """

    @cython.binding(True)  # so that it can be a method
    def call(*arguments, **keywords):
        cdef Signature s
        cdef list tensors = []
        cdef void* address = <void*>function
        cdef ThreadState* state = thread_state()
        if overriding.active and overriding.is_overridden(arguments, keywords):
            return overriding.dispatch(call, arguments, keywords)
        s.length, s.is_tracked = 0, False
        add(&s, b"N" if state.no_grad else b"G", &address, 8)
        if state.transforms == NULL and add_value(&s, arguments, tensors) and (
            not keywords or add_value(&s, list(keywords.items()), tensors)
        ):
            entry = known.get(signature := s.text[:s.length], 0)
            if type(entry) is Routine:
                return (<Routine>entry).run(tensors)
            if entry == SIGHTINGS:
                return _note(function, arguments, keywords, tensors, signature, s.is_tracked and not state.no_grad)
            if len(known) >= MOST_KNOWN:
                known.clear()
            known[signature] = None if entry is None else entry + 1
        return function(*arguments, **keywords)

    return functools.update_wrapper(call, function)
