# cython: wraparound=False
"""An optimiser's step: gathering parameters with their gradients and state, and changing them all in one call."""

from microtorch.core.computing cimport explain
from microtorch.core.primitive cimport Primitive
from microtorch.core.tensor cimport TensorBase, same_shape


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


def stepped(_rule, tuple groups not None, *tensors):
    """Of an update's tensors, those that it writes: all but the gradients."""
    cdef list written = []
    cdef Py_ssize_t start = 0, count, width, i
    for _, count, width in groups:
        for i in range(count * width):
            if i % width != 1:
                written.append(tensors[start + i])
        start += count * width
    return written


cdef int check_row(str op, list row, Py_ssize_t width) except -1:
    cdef TensorBase parameter = row[0], tensor
    cdef Py_ssize_t i
    for i in range(width):
        tensor = row[i]
        if len(row) != width or tensor is None or tensor._backend is not parameter._backend or not (
            (i > 1 and not tensor._shape) or same_shape(tensor._shape, parameter._shape)
        ):
            raise explain(op, ValueError("the gradient or the state does not match the parameter"), tuple(row))
    return 0


UPDATES = {
    rule: Primitive(f"Optimizer.step#{rule}", "update(rule, groups, *arrays)", writes=stepped)
    for rule in ("sgd", "adam", "rmsprop", "adagrad", "adadelta")
}


def update_in_place(str rule not None, list batches not None):
    """Step by the backend's rule of this name. A batch is that rule's settings, and rows of one width.

    A row is a parameter, its gradient and its state. The rows of one device go to it in a single call, as a flat list
    of tensors after a tuple of groups: each the settings, the number of rows and their width.
    """
    cdef Primitive update = UPDATES[rule]
    cdef dict calls = {}  # by backend: its groups, and its tensors
    cdef list rows, row, group, groups, tensors = None
    for settings, rows in batches:
        backend = group = None
        for row in rows:
            check_row(rule, row, len(rows[0]))
            if (<TensorBase>row[0])._backend is not backend or group is None:
                backend, group = (<TensorBase>row[0])._backend, [settings, 0, len(row)]
                groups, tensors = calls.setdefault(backend, ([], []))
                groups.append(group)
            group[1] += 1
            tensors += row
    for groups, tensors in calls.values():
        update.call((rule, tuple([tuple(group) for group in groups]), *tensors))
