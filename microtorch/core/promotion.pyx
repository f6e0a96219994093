"""Bringing an op's operands to one dtype, by PyTorch's rules."""

import numpy as np

from microtorch.backends import CPU
from microtorch.core import dtypes
from microtorch.core.tensor import type_name

from microtorch.core.computing cimport quietly
from microtorch.core.tensor cimport TensorBase, wrap

cdef int BOOLEAN = dtypes.BOOLEAN, INTEGER = dtypes.INTEGER, FLOATING = dtypes.FLOATING


cdef object as_operand(str op, value):
    """A tensor or a plain Python number."""
    if isinstance(value, TensorBase) or type(value) in (float, int, bool, complex):
        return value
    if isinstance(value, np.ndarray):
        return wrap(np.array(value), CPU)
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return value.item()
    for kind in (int, float, complex):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"{op}: expected a Tensor or a number, got {type_name(value)}")


def result_type(*operands):
    """Return the dtype of an arithmetic op on these tensors and numbers."""
    found = [None, None, None]  # tensors with dimensions outrank those without, which outrank numbers
    for operand in operands:
        operand = as_operand("result_type", operand)
        if isinstance(operand, TensorBase):
            rank, dtype = 0 if (<TensorBase>operand)._shape else 1, operand.dtype
        else:
            rank, dtype = 2, dtypes.default_of((bool, int, float, complex).index(type(operand)))
        found[rank] = dtype if found[rank] is None else dtypes.promote_types(found[rank], dtype)
    return dtypes.promote_weak(found[0], dtypes.promote_weak(found[1], found[2]))


def promote(str op, *operands, bint floating=False, bint wide_scalars=False):
    """Return the operands with each tensor in the result's dtype. Numbers stay numbers, unless all are.

    With `floating`, integers and booleans become the default dtype. A CPU tensor without dimensions follows
    the others to their device. Beside 16-bit floats, a number is rounded to that dtype as a tensor would be, so that
    the two compare alike. With `wide_scalars`, as arithmetic wants, it is not, and a tensor without dimensions is
    float32: a formula computes in that, and the tensors that have dimensions decide its result's dtype.
    """
    cdef TensorBase first = None, tensor
    cdef int needed = BOOLEAN  # the least category that the numbers fit
    for operand in operands:
        if isinstance(operand, TensorBase):
            tensor = <TensorBase>operand
            if first is None:
                first = tensor
            elif tensor.dtype is not first.dtype or tensor._backend is not first._backend:
                break
        elif type(operand) is float or type(operand) is int:
            needed = max(needed, FLOATING if type(operand) is float else INTEGER)
        else:
            break
    else:
        if first is not None and first.category_is_float:
            if wide_scalars or needed == BOOLEAN or first.dtype.itemsize > 2:
                return operands
        elif first is not None and not floating and first.category >= needed:
            return operands

    values = [as_operand(op, operand) for operand in operands]
    dtype = result_type(*values)
    if floating and dtype._category < dtypes.FLOATING:
        dtype = dtypes.get_default_dtype()
    tensors = [value for value in values if isinstance(value, TensorBase)]
    if not tensors:
        values[0] = wrap(np.asarray(values[0], dtype._numpy), CPU)
    elsewhere = [tensor.device for tensor in tensors if tensor._backend is not CPU]
    cdef bint narrow = dtype.is_floating_point and dtype.itemsize == 2
    cdef bint keeps_wide = narrow and wide_scalars and any([tensor.ndim for tensor in tensors])
    for i, value in enumerate(values):
        if isinstance(value, TensorBase):
            if value.dtype is not dtype:
                value = value.to(dtypes.float32 if keeps_wide and not value.ndim else dtype)
            values[i] = value.to(elsewhere[0]) if elsewhere and value._backend is CPU and not value.ndim else value
        elif narrow and not wide_scalars:
            values[i] = quietly(dtype._numpy.type, (float(value),), None).item()
        elif type(value) is bool and dtype is not dtypes.bool_:
            values[i] = int(value)
    return tuple(values)
