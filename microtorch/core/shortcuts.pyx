"""The way from a user's call to an op, compiled: on small tensors, Python's calls cost more than the work does."""

import functools

cimport cython

from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.tensor import Tensor, type_name

from microtorch.core cimport overriding
from microtorch.core.primitive cimport Primitive
from microtorch.core.tensor cimport TensorBase, is_tensor, same_shape, thread_state


cdef enum:
    MOST_OPERANDS = 8

cdef enum:  # what an argument may be, as bits
    TENSOR = 1
    NUMBER = 2

cdef object STRIDED = layout.strided
cdef int INTEGER = dtypes.INTEGER, FLOATING = dtypes.FLOATING
cdef dict NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}


@cython.final
cdef class Direct:
    """The primitives that an op comes down to, where its operands need no checking or promoting.

    That is where the tensors are strided and have one device and one dtype, which is of one of these `categories`, and
    any numbers fit that category. Each primitive takes the op's leading parameters, and the first that takes all the
    arguments given is called. With `rounds_numbers`, a number beside 16-bit floats is left to the op, to round.
    """

    cdef tuple primitives  # by the number of operands, or None
    cdef tuple names, defaults
    cdef unsigned char kinds[MOST_OPERANDS]
    cdef int positional, categories  # the last as bits
    cdef bint rounds_numbers

    def __cinit__(self, *primitives, tuple categories not None=(dtypes.FLOATING,), bint rounds_numbers=False):
        counts = {len((<Primitive?>each).formula.parameters): each for each in primitives}
        self.primitives = tuple([counts.get(count) for count in range(max(counts) + 1)])
        self.categories, self.rounds_numbers = sum([1 << each for each in categories]), rounds_numbers
        self.names = self.defaults = ()

    def read(self, function):
        """Learn the op's parameters. Their annotations say which may be tensors and which numbers."""
        code = function.__code__
        count = min(code.co_argcount + code.co_kwonlyargcount, len(self.primitives) - 1, <int>MOST_OPERANDS)
        names = code.co_varnames[:count]
        defaults = dict(zip(code.co_varnames[:code.co_argcount][::-1], (function.__defaults__ or ())[::-1]))
        defaults.update(function.__kwdefaults__ or {})
        for i, annotation in enumerate(map(function.__annotations__.get, names)):
            choices = getattr(annotation, "__args__", (annotation,))
            self.kinds[i] = TENSOR * (Tensor in choices) + NUMBER * (float in choices)
        self.names, self.defaults, self.positional = names, tuple(map(defaults.get, names)), code.co_argcount

    cdef tuple operands(self, tuple arguments, dict keywords):
        """Those of the primitive for this call, or None if the op itself is needed."""
        cdef Py_ssize_t count = len(arguments), left = len(keywords) if keywords else 0
        if count > min(self.positional, len(self.names)):
            return None
        while left or self.primitives[count] is None:
            if count == len(self.names):
                return None
            given = keywords is not None and self.names[count] in keywords
            arguments += (keywords[self.names[count]] if given else self.defaults[count],)
            count, left = count + 1, left - given
        return arguments if self.takes(arguments) else None

    cdef bint takes(self, tuple operands) except -1:
        cdef TensorBase first = None, tensor
        cdef int needed = -1, i = 0  # the least category that the numbers fit
        for x in operands:
            if is_tensor(x) and self.kinds[i] & TENSOR:
                tensor = <TensorBase>x
                first = tensor if first is None else first
                if tensor.dtype is not first.dtype or tensor._backend is not first._backend:
                    return False
                if tensor.layout is not STRIDED:
                    return False
            elif (type(x) is float or type(x) is int) and self.kinds[i] & NUMBER:
                needed = max(needed, FLOATING if type(x) is float else INTEGER)
            else:
                return False
            i += 1
        if first is None or (self.rounds_numbers and needed >= 0 and first.dtype.itemsize == 2):
            return False
        return first.category >= needed and self.categories >> first.category & 1


def published(function, str first, Direct direct):
    """The op, also taking `out=` and NumPy's spellings. The parameter `first`, if one is named, must be a tensor."""
    cdef str name = function.__name__

    @cython.binding(True)  # so that it can be a method
    def public(*arguments, **keywords):
        cdef tuple operands = None if direct is None else direct.operands(arguments, keywords)
        if overriding.active and overriding.is_overridden(arguments, keywords):
            return overriding.dispatch(public, arguments, keywords)
        if operands is not None:
            return (<Primitive>direct.primitives[len(operands)]).call(operands)
        out = None
        try:
            if first is not None and arguments and not is_tensor(arguments[0]):
                raise TypeError(f"{name}: {first} must be a Tensor, not {type_name(arguments[0])}")
            if not keywords:
                return function(*arguments)
            out = keywords.pop("out", None)
            result = function(*arguments, **{NUMPY_SPELLINGS.get(key, key): value for key, value in keywords.items()})
        except Exception:
            # A class that is no tensor can override unannounced. Looking for one only now spares other calls.
            if overriding.active or not overriding.is_overridden(arguments, keywords):
                raise
            return overriding.dispatch(public, arguments, keywords if out is None else {**keywords, "out": out})
        if out is None:
            return result
        if is_tensor(result):
            return result._copy_to(out, name)
        for part, destination in zip(result, out, strict=True):
            part._copy_to(destination, name)
        return out

    return functools.update_wrapper(public, function)


def operator_for(general, Direct direct not None, bint reflected):
    """The method for `x + y` or its like, which is `general` but for direct calls."""

    @cython.binding(True)
    def operator(x, y, /):
        cdef tuple operands = direct.operands((y, x) if reflected else (x, y), None)
        return general(x, y) if operands is None else (<Primitive>direct.primitives[len(operands)]).call(operands)

    operator.__wrapped__ = general
    return operator


def in_place_form(str name not None, function, Direct direct):
    """The method of this name that puts the op's result in its first operand."""

    @cython.binding(True)
    def change(*arguments, **keywords):
        if not arguments or not is_tensor(arguments[0]):
            raise TypeError(f"{name}: expected a Tensor to change")
        cdef tuple operands = None if direct is None else direct.operands(arguments, keywords)
        if operands is None:
            return arguments[0]._change(name, function, arguments[1:], keywords)
        return change_by(name, direct.primitives[len(operands)], operands)

    functools.update_wrapper(change, function)
    change.__name__, change.__doc__ = name, f"`{function.__name__}`, in place."
    return change


cdef bint fills(tuple shape, TensorBase x) except -1:
    """Whether `x` broadcasts to this shape."""
    if same_shape(x._shape, shape):
        return True
    return len(x._shape) <= len(shape) and all([n == 1 or n == m for n, m in zip(x._shape[::-1], shape[::-1])])


cpdef change_by(str op, Primitive primitive, tuple operands):
    """Compute a formula's primitive into the first of its operands, which are numbers and tensors of one dtype."""
    cdef TensorBase destination = <TensorBase?>operands[0]
    cdef bint tracked = False
    for x in operands:
        if is_tensor(x):
            if (<TensorBase>x).layout is not STRIDED or not fills(destination._shape, <TensorBase>x):
                return destination._change(op, primitive, operands[1:], {})
            tracked |= (<TensorBase>x).needs_grad()
    if tracked and not thread_state().no_grad:
        return destination._change_and_record(op, primitive, operands[1:])
    primitive.in_place().call((op,) + operands)
    return destination


def unchanged(grad):
    """The rule of an operand whose gradient is the result's."""
    return grad


def gradient_rule(Primitive primitive not None, Py_ssize_t place, general):
    """The rule `general(shape, *operands)`, but just the primitive if the gradient at `place` is real, and fits."""

    def rule(tuple shape, *operands):
        cdef TensorBase grad = <TensorBase?>operands[place]
        if same_shape(grad._shape, shape) and grad.category == FLOATING:
            return primitive.call(operands)
        return general(shape, *operands)

    return rule
