# cython: wraparound=False
"""An optimiser's step: gathering parameters with their gradients and state, and changing them all in one call.

A row is a parameter, its gradient, then its state. Rows of one width lie end to end in a flat list.
"""

from microtorch.core.computing cimport explain
from microtorch.core.primitive cimport Primitive
from microtorch.core.tensor cimport TensorBase, noted, same_shape


def rows_of(parameters, state, tuple keys not None):
    """The rows of the parameters that have a gradient, with these keys of their state. KeyError if one is missing."""
    cdef list rows = []
    cdef TensorBase parameter
    for parameter in parameters:
        if noted(parameter, "read grad").gradient is not None:
            rows.append(parameter)
            rows.append(parameter.gradient)
            own = state[parameter]
            for key in keys:
                rows.append(own[key])
    return rows


def drop_gradients(parameters):
    cdef TensorBase parameter
    for parameter in parameters:
        noted(parameter, "set grad").gradient = None


def stepped(_rule, tuple groups not None, *tensors):
    """Of an update's tensors, those that it writes: all but the gradients."""
    cdef Py_ssize_t start = 0, count, width, i, _row
    cdef list written = []
    for _, count, width in groups:
        for _row in range(count):
            for i in range(width):
                if i != 1:
                    written.append(tensors[start + i])
            start += width
    return written


UPDATES = {
    rule: Primitive(f"Optimizer.step#{rule}", "update(rule, groups, *arrays)", writes=stepped)
    for rule in ("sgd", "adam", "rmsprop", "adagrad", "adadelta")
}


cdef object backend_of_row(str op, list rows, Py_ssize_t start, Py_ssize_t width):
    cdef TensorBase parameter = rows[start], tensor
    cdef Py_ssize_t i
    for i in range(1, width):
        tensor = rows[start + i]
        if tensor is None or tensor._backend is not parameter._backend or not (
            (i > 1 and len(tensor._shape) == 0) or same_shape(tensor._shape, parameter._shape)
        ):
            mismatch = ValueError("the gradient or the state does not match the parameter")
            raise explain(op, mismatch, tuple(rows[start:start + width]))
    return parameter._backend


def update_in_place(str rule not None, list batches not None):
    """Step by the backend's rule of this name. A batch is that rule's settings, a width, and rows of that width.

    All the rows of one device go to it in a single call, after a tuple of groups: each the settings, the number of rows
    and their width.
    """
    cdef dict calls = {}  # by backend: its groups, and its tensors
    cdef list rows, groups, tensors
    cdef Py_ssize_t width, start, stop
    for settings, width, rows in batches:
        if width < 2:
            raise ValueError("a row needs a parameter and its gradient")
        start = 0
        while start < len(rows):  # a run of rows on one device, which is nearly always all of them
            backend, stop = backend_of_row(rule, rows, start, width), start + width
            while stop < len(rows) and backend_of_row(rule, rows, stop, width) is backend:
                stop += width
            groups, tensors = calls.setdefault(backend, ([], []))
            groups.append((settings, (stop - start) // width, width))
            tensors += rows if stop - start == len(rows) else rows[start:stop]
            start = stop
    for groups, tensors in calls.values():
        (<Primitive?>UPDATES[rule]).call((rule, tuple(groups)) + tuple(tensors))
