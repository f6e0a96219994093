# cython: wraparound=False
"""An optimiser's step: gathering parameters with their gradients and state, and changing them in place."""

from microtorch.core.attributes import layout

from microtorch.core.computing cimport explain, outside_primitives
from microtorch.core.tensor cimport TensorBase, same_shape


cdef object STRIDED = layout.strided


def rows_of(parameters, state, tuple keys not None):
    """For each parameter that has a gradient: the two, and these keys of its state. KeyError if one is missing."""
    cdef list rows = [], row
    cdef TensorBase parameter
    cdef Py_ssize_t i
    for parameter in parameters:
        if parameter.gradient is not None:
            row, own = [parameter] * (2 + len(keys)), state[parameter]
            row[1] = parameter.gradient
            for i in range(len(keys)):
                row[2 + i] = own[keys[i]]
            rows.append(row)
    return rows


def update_in_place(str name not None, list rows not None, *settings):
    """Call `backend.<name>(rows of arrays, *settings)`, where each row is a parameter, its gradient and its state."""
    cdef dict by_backend = {}
    cdef TensorBase parameter, tensor
    cdef list row, arrays, batch = None
    cdef Py_ssize_t i
    backend = None
    for row in rows:
        parameter, arrays = row[0], [None] * len(row)
        for i in range(len(row)):
            tensor = row[i]
            if tensor is None or tensor._backend is not parameter._backend or not (
                (i > 1 and not tensor._shape) or same_shape(tensor._shape, parameter._shape)
            ):
                raise explain(name, ValueError("the gradient or the state does not match the parameter"), tuple(row))
            if tensor.layout is STRIDED and parameter.layout is STRIDED:
                arrays[i] = tensor._array
            else:
                arrays[i] = tensor._stepped_with(parameter, name, i == 1)
        if batch is None or parameter._backend is not backend:
            backend = parameter._backend
            batch = by_backend.setdefault(backend, [])
        batch.append(arrays)
    for row in rows:
        (<TensorBase?>row[0]).version.advance()
    for backend, batch in by_backend.items():
        outside_primitives("Optimizer.step#", name, getattr(backend, name), (batch,) + settings, None)
