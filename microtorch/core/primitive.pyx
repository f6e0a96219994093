"""Primitives: functions of arrays that run on tensors, declare their effects, and record their gradient rules."""

import re
import sys

cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New

from microtorch.core.attributes import layout
from microtorch.core.seam import OPERATIONS
from microtorch.core.tensor import describe, type_name
from microtorch.formulas import Formula

from microtorch.core.computing cimport explain, quietly
from microtorch.core.debts cimport pay_debts_on
from microtorch.core.recording cimport Gradients
from microtorch.core.seam cimport NOT_SEEN, Operation, show, sparse_rule
from microtorch.core.tensor cimport (
    Pending, TensorBase, ThreadState, form_of, is_tensor, put, recorder, thread_state, values_of, wrap,
)

cnp.import_array()

cdef int VARIADIC = 0x04  # in a code object's flags
cdef object STRIDED = layout.strided


cdef dict places_of(forward):
    """Each parameter's position among the arguments, or a slice for one that takes all the rest."""
    if isinstance(forward, Formula):
        names = forward.parameters
    elif isinstance(forward, str):
        names = re.findall(r"\*?\w+", forward)[1:]
    else:
        code = forward.__code__
        names = code.co_varnames[1:code.co_argcount]
        if code.co_flags & VARIADIC:
            names += ("*" + code.co_varnames[code.co_argcount + code.co_kwonlyargcount],)
    return {name.lstrip("*"): slice(i, None) if name[0] == "*" else i for i, name in enumerate(names)}


@cython.final
cdef class Primitive(Operation):
    """An operation that is computed on arrays: `forward(backend, *arguments)`, with each tensor replaced by its array.

    Where that would only call a method of the backend, write it as `"method(a, b)"`, which spares a Python call. It
    may also be a formula. It returns an array, None, or a tuple of them.

    **Gradients.** Each keyword that names a parameter gives its gradient rule; `gradient` adds one as a decorator, and
    `derive(primitive)` may add them when they are first needed. A primitive without rules records nothing. A rule is
    written with ops, and its parameters say by name what it needs. Only those things are kept:

    - `grad`: the result's gradient. With several `outputs` it is a tuple, where None stands for zeros.
    - `result`, or any argument of `forward`: the value. A tensor is guarded against in-place changes.
    - `extras`: the results past the first `outputs`, which take no gradient and are not guarded. None means all do.
    - `x_shape`: the shape of argument `x`.
    - `needs`: in a rule for several arguments, which of their gradients are wanted.

    The engine sums a gradient over broadcast axes and casts it. A rule for `grad` itself runs first, and the others
    get what it returns: that is how a primitive that ends in a second function reuses the rules of its first.

    **Effects.** Unless it declares otherwise, a primitive reads its operands and returns new arrays.

    - `view`: the results share the first argument's memory.
    - `writes`: it changes the argument of this name, or the tensors that this function picks from the arguments.
      Those are checked first, and their versions advanced after. A formula then computes into that argument.
    - `creates`: it has no tensor to take a device from, so the caller passes the backend as the first argument.
    - `moves`: the result belongs to the backend that is the last argument.
    - `draws`: it advances a random generator.
    - `inspects`: its result's shape, or whether it raises, depends on the operands' values, or it returns them.
    - `opaque`: what `forward` returns is no array, and is handed back as it is.
    - `sparse`: `forward` takes sparse storage too.
    - `labelled`: before its arguments comes the name of the op that it serves, for errors and profiles.
    """

    def __cinit__(
        self, str key not None, forward, /, *, str name=None, outputs=1, derive=None, bint view=False, writes=None,
        bint creates=False, bint moves=False, bint draws=False, bint inspects=False, bint opaque=False,
        bint sparse=False, bint labelled=False, **rules,
    ):
        cdef dict places = places_of(forward)
        self.gradients = Gradients(name or key, places, -1 if outputs is None else outputs)
        self.forward, self.formula = forward, forward if isinstance(forward, Formula) else None
        self.method = sys.intern(forward.partition("(")[0]) if isinstance(forward, str) else None
        self.derive, self.differentiable = derive, derive is not None
        self.writes = places[writes] if isinstance(writes, str) else writes
        self.view, self.creates, self.moves, self.draws, self.inspects = view, creates, moves, draws, inspects
        self.opaque, self.sparse, self.labelled = opaque, sparse, labelled
        for parameter, function in rules.items():
            self.gradient(parameter)(function)
        self.enrol(key, name)

    def gradient(self, *names, tuple wants=None):
        """Decorate the rule for these arguments. For several, or for a `*name`, it returns a sequence.

        `wants` stands in for the names of the rule's parameters.
        """

        def register(function):
            if self.labelled or self.opaque or self.writes is not None:
                raise TypeError(f"{self.name}: a primitive that is labelled, is opaque or writes cannot have gradients")
            parameters = function.__code__.co_varnames[:function.__code__.co_argcount] if wants is None else wants
            self.gradients.add(names, function, parameters)
            self.differentiable = True
            return function

        return register

    def as_operator(self, general, *rest):
        """A method for `x @ y` or its like, which calls the primitive with `rest` if the two tensors are alike."""

        @cython.binding(True)  # so that it can be a method
        def operator(TensorBase x not None, y, /):
            if is_tensor(y) and (<TensorBase>y).dtype is x.dtype and (<TensorBase>y)._backend is x._backend:
                return self.call((x, y) + rest)
            return general(x, y)

        operator.__wrapped__ = general
        return operator

    cpdef Primitive in_place(self):
        """The primitive `(op, x, *operands)` that computes this one's formula into `x`, and records nothing."""
        if self.writer is None:
            try:
                self.writer = Primitive(f"{self.key}_", self.formula, writes=self.formula.parameters[0], labelled=True)
            except ValueError:  # another thread has just made it
                self.writer = OPERATIONS[f"{self.key}_"]
        return self.writer

    cpdef str label(self, tuple arguments):
        """What errors and profiles call the primitive, when it has these arguments."""
        return arguments[0] if self.labelled else self.name

    cpdef tuple written(self, tuple arguments):
        """The tensors that a call with these arguments changes."""
        if self.writes is None:
            return ()
        arguments = arguments[1:] if self.labelled else arguments
        if type(self.writes) is slice:
            return arguments[self.writes]
        return (arguments[self.writes],) if type(self.writes) is int else tuple(self.writes(*arguments))

    def __call__(self, *arguments):
        return self.call(arguments)

    cdef object call(self, tuple arguments):
        cdef ThreadState* state = thread_state()
        result = NOT_SEEN if state.transforms == NULL else show(self, state, arguments, None)
        return self.apply(arguments, not state.no_grad) if result is NOT_SEEN else result

    cdef object apply(self, tuple arguments, bint recording):
        cdef bint takes_backend = self.method is None and self.formula is None
        cdef Py_ssize_t skipped = self.labelled + self.creates, i
        if len(arguments) < max(1, skipped):
            raise TypeError(f"{self.name}: got too few arguments")
        cdef PyObject* item
        cdef tuple arrays = PyTuple_New(takes_backend + len(arguments) - skipped)
        cdef TensorBase tensor, first = None
        cdef bint tracked = False, dense = True, together = True, records = recording and self.differentiable
        for i in range(skipped, len(arguments)):
            item = PyTuple_GET_ITEM(arguments, i)
            if is_tensor(<object>item):
                tensor = <TensorBase>item
                if tensor._batch is not None:
                    raise RuntimeError(f"{self.label(arguments)}: got a batched tensor outside the vmap that made it")
                if first is None:
                    first = tensor
                together &= tensor._backend is first._backend
                dense &= tensor.layout is STRIDED
                tracked |= records and tensor.needs_grad()
                if type(tensor._array) is Pending and not is_left_to_recorder(<Pending>tensor._array):
                    tensor._array = values_of(tensor._array)
                item = <PyObject*>tensor._array
            put(arrays, takes_backend + i - skipped, <object>item)
        backend = arguments[skipped - 1] if self.creates else None if first is None else first._backend
        if takes_backend:
            put(arrays, 0, backend)
        if backend is None:
            raise TypeError(f"{self.label(arguments)}: expected a Tensor, got {type_name(arguments[skipped])}")
        if not together:
            devices = " and ".join(dict.fromkeys([str(x.device) for x in arguments if isinstance(x, TensorBase)]))
            raise RuntimeError(f"{self.label(arguments)}: expected all tensors on one device, but found {devices}")
        if not dense and not self.sparse:
            rule = sparse_rule(self)
            if rule is None:
                refusal = NotImplementedError("not implemented for sparse tensors")
                raise explain(self.label(arguments), refusal, arguments)
            return rule(self, *arguments)

        cdef tuple written = () if self.writes is None else self.written(arguments)
        for tensor in written:
            if not is_plainly_writable(tensor._array):
                check_memory(self.label(arguments), tensor)
        if recorder is None:
            result = self.compute(arguments, arrays, backend, written)
        else:
            result = recorder.compute(self, arguments, arrays, backend, written)
        for tensor in written:
            tensor.count_change()
        if self.opaque:
            return result
        result = self.adopt(result, first, arguments[-1] if self.moves else backend, recording)
        if tracked:
            self.record(arguments, result)
        return result

    cpdef compute(self, tuple arguments, tuple arrays, backend, tuple written):
        """Call `forward` on the arrays, which were made from these arguments."""
        for x in arguments if self.opaque else written:  # what is opaque may hand the memory out
            if is_tensor(x):
                pay_debts_on(values_of((<TensorBase>x)._array))
        try:
            if not written or self.formula is None:
                return quietly(self.function_on(backend), arrays, None)
            quietly(self.function_on(backend), arrays, {"out": values_of((<TensorBase?>written[0])._array)})
        except (ValueError, TypeError, IndexError, OverflowError, MemoryError, NotImplementedError) as error:
            raise explain(self.label(arguments), error, arguments) from None

    cdef int record(self, tuple arguments, result) except -1:
        if self.derive is not None:
            self.derive(self)
            self.derive = None
        return self.gradients.record(arguments, result)

    def claim(self, tuple arguments not None, result):
        """Make new tensors the results of a call with these arguments, with its history, though it did not run."""
        cdef bint recording = not thread_state().no_grad
        if self.view:
            self.adopt(result, <TensorBase?>arguments[0], None, recording)
        for x in arguments if recording and self.differentiable else ():
            if is_tensor(x) and (<TensorBase>x).needs_grad():
                self.record(arguments, result)
                break
        return result

    @property
    def places(self):
        """Each parameter's position among the arguments that `forward` gets, or a slice for a `*name`."""
        return self.gradients.places

    @property
    def outputs(self):
        """How many of the results take gradients, or None for all."""
        return None if self.gradients.outputs < 0 else self.gradients.outputs

    cpdef function_on(self, backend):
        if self.formula is None:
            return self.forward if self.method is None else getattr(backend, self.method)
        if backend is not self.last_backend:
            function = backend.elementwise(self.formula)
            self.last_backend, self.last_function = backend, function
            return function
        return self.last_function

    cdef object adopt(self, result, TensorBase first, backend, bint recording):
        """The tensor, or the tuple of them, for what `forward` returned."""
        if result is None:
            return None
        if type(result) is tuple:
            return tuple([self.adopt(array, first, backend, recording) for array in <tuple>result])
        cdef TensorBase tensor = result if is_tensor(result) else wrap(result, backend)
        if self.view:
            if tensor.layout is STRIDED:  # a sparse tensor is no window onto a base, and shares only the version
                tensor._base = first if first._base is None or (first.tracked and first.is_leaf) else first._base
            tensor.version, tensor.history_version = first.version, first.version.count
            tensor.untracked_view = (
                not recording or not self.differentiable or (first.untracked_view and tensor._base is not first)
            )
        return tensor


cdef inline bint is_left_to_recorder(Pending pending) noexcept:
    return pending.array is None and recorder is not None and recorder.defers


cdef inline bint is_plainly_writable(array) noexcept:
    return type(array) is cnp.ndarray and cnp.PyArray_ISCARRAY(<cnp.ndarray>array)


cpdef int check_memory(str op, TensorBase destination) except -1:
    """Refuse to write to a tensor that is expanded or read-only."""
    while destination._batch is not None:
        destination = destination._batch
    array = form_of(destination) if destination.layout is STRIDED else destination._array.values
    if is_plainly_writable(array):
        return 0
    cdef Pending pending = destination._array if type(destination._array) is Pending else None
    if pending is not None and pending.writeable and cnp.PyArray_IS_C_CONTIGUOUS(pending.form):
        return 0
    if array.size and any([n > 1 and not stride for n, stride in zip(array.shape, array.strides)]):
        raise RuntimeError(f"{op}: several elements of {describe(destination)} share one memory location; clone() it")
    if not (getattr(array.flags, "writeable", True) if pending is None else pending.writeable):
        raise RuntimeError(f"{op}: {describe(destination)} wraps a read-only array; clone() it")
    return 0
