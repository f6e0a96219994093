"""Calling functions of arrays: without NumPy's warnings, on cached memory, and with errors that name the op."""

import contextvars

import numpy as np

from cpython.object cimport PyObject_Call

from microtorch._kernels import memory
from microtorch.backends import OutOfMemoryError
from microtorch.core.tensor import describe

from microtorch._kernels.jobs cimport Accelerated
from microtorch.core.tensor cimport TensorBase


cdef extern from "Python.h":
    object PyContext_Copy(object context)
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1

# NumPy keeps its error state and its allocator in context variables, so ours never leak into the user's code.
cdef object ARRAY_CONTEXT = contextvars.Context()
ARRAY_CONTEXT.run(np.seterr, all="ignore")
ARRAY_CONTEXT.run(memory.use_for_arrays)
cdef object idle_context = None


cdef object quietly(function, tuple arguments, dict keywords):
    global idle_context
    context = PyContext_Copy(ARRAY_CONTEXT) if idle_context is None else idle_context  # it cannot be entered twice
    idle_context = None
    PyContext_Enter(context)
    try:
        if type(function) is Accelerated:
            return (<Accelerated>function).call(arguments, keywords)
        return PyObject_Call(function, arguments, keywords) if keywords else function(*arguments)
    finally:
        PyContext_Exit(context)
        idle_context = context


cdef object explain(str name, error, tuple arguments):
    """The error that PyTorch would raise, naming the op and its operands."""
    operands = ", ".join([describe(argument) for argument in arguments if isinstance(argument, TensorBase)])
    kind = type(error) if type(error) in (IndexError, NotImplementedError) else RuntimeError
    kind = OutOfMemoryError if isinstance(error, MemoryError) else kind
    reason = str(error).strip()
    if isinstance(error, MemoryError):
        reason = f"out of memory: {reason}" if reason else "out of memory"  # Python's own error gives no reason
    return kind(f"{name}: {reason}" + (f" (operands: {operands})" if operands else ""))
