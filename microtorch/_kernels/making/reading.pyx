"""Reading sizes and nested lists, where a loop in Python would take longer than a small op."""

from collections.abc import Sequence

from cpython.number cimport PyNumber_Index


cdef enum:
    DEEPEST = 64  # NumPy's limit on dimensions

cdef tuple PLAIN_TYPES = (None, bool, int, float, None)


def integers_of(op, tuple values not None, keyword=None):
    """Sizes or dimensions that were passed one by one, as one sequence, or by keyword."""
    if keyword is not None:
        values = (*values, keyword)
    if len(values) == 1 and type(values[0]) is not int:
        if isinstance(values[0], (tuple, list)) or isinstance(values[0], Sequence):
            values = values[0] if type(values[0]) is tuple else tuple(values[0])
    for value in values:
        if type(value) is not int:
            try:
                return tuple([PyNumber_Index(each) for each in values])
            except TypeError:
                raise TypeError(f"{op}: expected integers, got {values!r}") from None
    return values


cdef int widest_in(data, int depth) noexcept:
    """A place in PLAIN_TYPES: the first where there is no number, and the last where there is anything else."""
    cdef int widest = 0
    if type(data) is not list and type(data) is not tuple:
        return 3 if type(data) is float else 2 if type(data) is int else 1 if type(data) is bool else 4
    for item in data:
        widest = max(widest, widest_in(item, depth + 1) if depth < DEEPEST else 4)
        if widest == 4:
            break
    return widest


def widest_type(data):
    """The widest of bool, int and float in nested lists and tuples. None if they hold anything else, or nothing."""
    return PLAIN_TYPES[widest_in(data, 0)]
