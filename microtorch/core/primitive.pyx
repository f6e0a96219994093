"""Primitives: functions of arrays that run on tensors and record their gradient rules."""

import contextvars
import re
import sys
from contextlib import contextmanager

import numpy as np

cimport cython
from cpython.object cimport PyObject_Call
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

from microtorch._kernels import memory
from microtorch.backends import OutOfMemoryError
from microtorch.core.attributes import layout
from microtorch.core.tensor import describe

from microtorch.core.tensor cimport Node, TensorBase, ThreadState, thread_state, wrap


cdef extern from "Python.h":
    object PyContext_Copy(object context)
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1

cdef enum:  # what a parameter of a gradient rule asks for
    GRAD, RESULT, EXTRAS, NEEDS, ARGUMENT, SHAPE

cdef int VARIADIC = 0x04  # in a code object's flags
cdef object STRIDED = layout.strided

# NumPy keeps its error state and its allocator in context variables, so ours never leak into the user's code.
cdef object ARRAY_CONTEXT = contextvars.Context()
ARRAY_CONTEXT.run(np.seterr, all="ignore")
ARRAY_CONTEXT.run(memory.use_for_arrays)
cdef object idle_context = None
cdef object stopwatch = None


cdef object quietly(function, tuple arguments, dict keywords):
    global idle_context
    context = PyContext_Copy(ARRAY_CONTEXT) if idle_context is None else idle_context  # it cannot be entered twice
    idle_context = None
    PyContext_Enter(context)
    try:
        return PyObject_Call(function, arguments, keywords) if keywords else function(*arguments)
    finally:
        PyContext_Exit(context)
        idle_context = context


cdef object explain(str name, error, tuple arguments):
    """The error that PyTorch would raise, naming the op and its operands."""
    operands = ", ".join([describe(argument) for argument in arguments if isinstance(argument, TensorBase)])
    kind = type(error) if type(error) in (IndexError, NotImplementedError) else RuntimeError
    kind = OutOfMemoryError if isinstance(error, MemoryError) else kind
    reason = f"out of memory: {error}" if isinstance(error, MemoryError) else str(error).strip()
    return kind(f"{name}: {reason}" + (f" (operands: {operands})" if operands else ""))


def set_stopwatch(function):
    """Send work that is no primitive's, such as an optimiser's, through `function(name, run)`. None stops that."""
    global stopwatch
    stopwatch = function


def _timed(str name, function, tuple arguments, dict keywords):
    return stopwatch(name, lambda: quietly(function, arguments, keywords))


def compute(str name not None, function, *arguments, **keywords):
    """Call a function of arrays as a primitive's forward is called: no warnings, cached memory, errors named."""
    try:
        if stopwatch is not None:
            return _timed(name, function, arguments, keywords)
        return quietly(function, arguments, keywords)
    except (ValueError, TypeError, IndexError, OverflowError, MemoryError, NotImplementedError) as error:
        raise explain(name, error, ()) from None


@cython.final
cdef class Rule:
    cdef object function
    cdef list targets  # positions, or one slice, of the arguments whose gradients it gives
    cdef list wants  # (kind, position or slice) for each of its parameters


@cython.final
cdef class Primitive:
    """An op that is computed on arrays: `forward(backend, *arguments)`, with each tensor replaced by its array.

    Where that would only call a method of the backend, write it as `"method(a, b)"`, which spares a Python call.

    Each keyword gives the gradient rule for the argument of that name; `gradient` adds one as a decorator.
    A rule is written with ops, and its parameters say by name what it needs. Only those things are kept:

    - `grad`: the result's gradient. With several `outputs` it is a tuple, where None stands for zeros.
    - `result`, or any argument of `forward`: the value. A tensor is guarded against in-place changes.
    - `extras`: the results past the differentiable `outputs`, which are then neither kept nor guarded.
    - `x_shape`: the shape of argument `x`.
    - `needs`: in a rule for several arguments, which of their gradients are wanted.

    The engine sums a gradient over broadcast axes and casts it. `forward` may return a tuple, of which the first
    `outputs` are differentiable (all, for None). With `view`, results share the first argument's memory; otherwise
    they must be new. With `moves`, they belong to the backend that is the last argument. With `sparse`, `forward`
    takes sparse storage too. A primitive without rules records nothing.
    """

    cdef readonly str name
    cdef object forward
    cdef str method
    cdef public object sparse_form  # called in place of the primitive when an operand is not strided
    cdef list rules
    cdef dict places
    cdef int outputs
    cdef bint view, moves, sparse

    def __cinit__(
        self, str name not None, forward, /, *, outputs=1, bint view=False, bint moves=False, bint sparse=False, **rules
    ):
        self.name, self.forward, self.view, self.moves, self.rules = name, forward, view, moves, []
        self.outputs, self.sparse = -1 if outputs is None else outputs, sparse
        if isinstance(forward, str):
            method, *keys = re.findall(r"\w+", forward)
            self.method, self.places = sys.intern(method), {key: i for i, key in enumerate(keys)}
        else:
            code = forward.__code__
            self.places = {key: i for i, key in enumerate(code.co_varnames[1:code.co_argcount])}
            if code.co_flags & VARIADIC:
                self.places[code.co_varnames[code.co_argcount]] = slice(code.co_argcount - 1, None)
        for key, function in rules.items():
            self.gradient(key)(function)

    def __repr__(self):
        return f"<primitive {self.name}>"

    @property
    def differentiable(self):
        return bool(self.rules)

    def gradient(self, *names):
        """Decorate the rule for these arguments. For several, or for a `*name`, it returns a sequence."""

        def register(function):
            cdef Rule rule = Rule.__new__(Rule)
            rule.function, rule.targets = function, [self.places[name] for name in names]
            special = {"grad": GRAD, "result": RESULT, "extras": EXTRAS, "needs": NEEDS}
            rule.wants = [
                (special[key], None) if key in special
                else (ARGUMENT, self.places[key]) if key in self.places
                else (SHAPE, self.places[key.removesuffix("_shape")])
                for key in function.__code__.co_varnames[:function.__code__.co_argcount]
            ]
            self.rules.append(rule)
            return function

        return register

    def as_operator(self, general, *rest):
        """A method for `x + y` and its like, which calls the primitive with `rest` where nothing needs promoting."""

        def operator(TensorBase x not None, y, /):
            if x.category_is_float and (
                (<TensorBase>y).dtype is x.dtype and (<TensorBase>y)._backend is x._backend
                if isinstance(y, TensorBase)
                else not rest and (type(y) is float or type(y) is int)
            ):
                return self.call((x, y) + rest)
            return general(x, y)

        operator.__wrapped__ = general
        return operator

    def __call__(self, *arguments):
        return self.call(arguments)

    cdef object call(self, tuple arguments):
        cdef ThreadState* state = thread_state()
        cdef void* innermost = state.interceptor
        if innermost == NULL:
            return self.apply(arguments, not state.no_grad)
        interceptor, outer = <tuple>innermost
        state.interceptor = NULL if outer is None else <void*>outer
        try:
            return interceptor(self, arguments)
        finally:
            state.interceptor = innermost

    cdef object apply(self, tuple arguments, bint recording):
        cdef Py_ssize_t start = self.method is None  # a function takes the backend first
        cdef tuple arrays = PyTuple_New(start + len(arguments))
        cdef TensorBase tensor, first = None
        cdef bint tracked = False, dense = True, together = True
        cdef Py_ssize_t i
        for i in range(len(arguments)):
            value = arguments[i]
            if isinstance(value, TensorBase):
                tensor = <TensorBase>value
                if first is None:
                    first = tensor
                together &= tensor._backend is first._backend
                dense &= tensor.layout is STRIDED
                value = tensor._array
            Py_INCREF(value)
            PyTuple_SET_ITEM(arrays, start + i, value)
        if start:
            value = first._backend if first is not None else None
            Py_INCREF(value)
            PyTuple_SET_ITEM(arrays, 0, value)
        if first is None or first._backend is None:
            raise TypeError(f"{self.name}: expected a Tensor, got {type(arguments[0]).__name__}")
        if not together:
            devices = dict.fromkeys([str(x.device) for x in arguments if isinstance(x, TensorBase)])
            raise RuntimeError(f"{self.name}: expected all tensors on one device, but found {' and '.join(devices)}")
        if not dense and not self.sparse:
            if self.sparse_form is None:
                raise explain(self.name, NotImplementedError("not implemented for sparse tensors"), arguments)
            return self.sparse_form(*arguments)
        if recording and self.rules:
            for value in arguments:
                tracked |= isinstance(value, TensorBase) and (<TensorBase>value).needs_grad()

        try:
            result = quietly(self.forward if start else getattr(first._backend, self.method), arrays, None)
        except (ValueError, TypeError, IndexError, OverflowError, MemoryError, NotImplementedError) as error:
            raise explain(self.name, error, arguments) from None

        if self.moves:
            result = wrap(result, arguments[-1])
        elif type(result) is tuple:
            result = tuple([self.adopt(array, first, recording) for array in <tuple>result])
        else:
            result = self.adopt(result, first, recording)
        if tracked:
            record(self, arguments, result)
        return result

    cdef TensorBase adopt(self, array, TensorBase first, bint recording):
        if array is None:
            return None
        cdef TensorBase tensor = wrap(array, first._backend)
        if self.view:
            if tensor.layout is STRIDED:  # a sparse tensor is no window onto a base, and shares only the version
                tensor._base = first if first._base is None or (first.tracked and first.is_leaf) else first._base
            tensor.version, tensor.history_version = first.version, first.version.count
            tensor.untracked_view = (
                not recording or not self.rules or (first.untracked_view and tensor._base is not first)
            )
        return tensor


@cython.final
cdef class Recorded(Node):
    """One call of a primitive."""

    cdef Primitive primitive
    cdef list calls  # for each rule: its arguments, or None if it has nothing to give
    cdef list guards  # each saved tensor, followed by the version at which it was saved
    cdef object result  # without history, which would be a cycle
    cdef bint freed

    def name(self):
        return self.primitive.name if self.primitive is not None else "Recorded"

    cdef int guard(self, value) except -1:
        if isinstance(value, TensorBase):
            if self.guards is None:
                self.guards = []
            self.guards.append(value)
            self.guards.append((<TensorBase>value).version.count)
        elif type(value) is tuple:
            for item in <tuple>value:
                self.guard(item)
        return 0

    cdef int check(self) except -1:
        check_saved(self, self.freed, self.guards)
        return 0

    cdef object with_history(self, TensorBase saved, int output):
        if saved is None or not saved.category_is_float or output >= self.outputs:
            return saved
        saved = saved.alias()
        saved.attach(self, output)
        return saved

    cdef list run(self, list grads, list needs):
        cdef list gradients = [None] * len(needs), rules = self.primitive.rules, arguments
        cdef Rule rule
        cdef Py_ssize_t r, i
        cdef int kind
        result = self.result
        if result is not None and not thread_state().no_grad:
            if type(result) is tuple:
                result = tuple([self.with_history(saved, i) for i, saved in enumerate(result)])
            else:
                result = self.with_history(result, 0)
        for r in range(len(self.calls)):
            rule = <Rule>rules[r]
            if self.calls[r] is None or not any_at(needs, rule.targets):
                continue
            arguments = (<list>self.calls[r])[:]
            for i in range(len(arguments)):
                kind = (<tuple>rule.wants[i])[0]
                if kind == GRAD:
                    arguments[i] = grads[0] if self.primitive.outputs == 1 else tuple(grads)
                elif kind == RESULT:
                    arguments[i] = result
                elif kind == NEEDS:
                    arguments[i] = [needs[place] for place in rule.targets]
                    if type(rule.targets[0]) is slice:
                        arguments[i] = arguments[i][0]
            given = rule.function(*arguments)
            if len(rule.targets) == 1:
                gradients[rule.targets[0]] = given
            else:
                for place, gradient in zip(rule.targets, given, strict=True):
                    gradients[place] = gradient
        return gradients

    cdef int release(self) except -1:
        if self.guards is not None:
            self.freed, self.calls, self.guards, self.result = True, None, None, None
        return 0


cdef int check_saved(Node node, bint freed, list guards) except -1:
    cdef TensorBase saved
    cdef Py_ssize_t i
    if freed:
        raise RuntimeError(
            f"{node.name()}: trying to backward through the graph a second time, but its saved tensors have been "
            "freed. Pass retain_graph=True to the first backward() or grad()"
        )
    for i in range(0, len(guards) if guards is not None else 0, 2):
        saved = <TensorBase>guards[i]
        if saved.version.count != <Py_ssize_t>guards[i + 1]:
            raise RuntimeError(
                f"{node.name()}: a tensor needed for its gradient has been modified by an inplace operation: "
                f"{describe(saved)} is at version {saved.version.count}, and was saved at version {guards[i + 1]}"
            )
    return 0


cdef bint any_at(list values, list places) except -1:
    for place in places:
        if any(values[place]) if type(place) is slice else values[place]:
            return True
    return False


cdef list edges_of(tuple arguments):
    return [
        (<TensorBase>value).gradient_edge() if isinstance(value, TensorBase) and (<TensorBase>value).needs_grad()
        else None
        for value in arguments
    ]


cdef object shape_of(value):
    if type(value) is tuple:
        return tuple([shape_of(item) for item in <tuple>value])
    return (<TensorBase>value)._shape if isinstance(value, TensorBase) else None


cdef int record(Primitive primitive, tuple arguments, result) except -1:
    cdef Recorded node = Recorded.__new__(Recorded)
    cdef tuple results = result if type(result) is tuple else (result,), want
    cdef TensorBase tensor
    cdef list call
    cdef Rule rule
    cdef int kind, i
    node.primitive, node.edges, node.calls = primitive, edges_of(arguments), []
    node.outputs = len(results) if primitive.outputs < 0 else primitive.outputs
    for rule in primitive.rules:
        call = [] if any_at(node.edges, rule.targets) else None
        node.calls.append(call)
        if call is None:
            continue
        for want in rule.wants:
            kind, value = want[0], None
            if kind == ARGUMENT:
                value = arguments[want[1]]
                node.guard(value)
            elif kind == EXTRAS:
                value = results[node.outputs:]
                node.guard(value)
            elif kind == SHAPE:
                value = shape_of(arguments[want[1]])
            elif kind == RESULT and node.result is None:
                if type(result) is tuple:
                    node.result = tuple([None if tensor is None else tensor.alias() for tensor in results])
                else:
                    node.result = (<TensorBase>result).alias()
                node.guard(node.result)
            call.append(value)
    for i in range(node.outputs):
        tensor = results[i]
        if tensor is not None and tensor.category_is_float:
            tensor.attach(node, i)
    return 0


cdef class PythonNode(Node):
    """A node whose gradient is the method `_backward(grads, needs)` of a Python subclass."""

    cdef list guards
    cdef bint freed

    def _connect(self, tuple inputs not None):
        """Link the node to its inputs, and return which of them need gradients."""
        self.edges = [None] * len(inputs) if thread_state().no_grad else edges_of(inputs)
        return tuple([edge is not None for edge in self.edges])

    def _produce(self, TensorBase tensor not None, int output):
        self.outputs = max(self.outputs, output + 1)
        tensor.attach(self, output)

    def _guard(self, tensors):
        self.guards = [item for x in tensors if x is not None for item in (<TensorBase?>x, x._version)]

    def _check(self):
        self.check()

    cdef int check(self) except -1:
        return check_saved(self, self.freed, self.guards)

    cdef list run(self, list grads, list needs):
        return self._backward(grads, needs)

    cdef int release(self) except -1:
        if self.guards:
            self.freed, self.guards = True, None
            self._release()
        return 0


def is_intercepted():
    """Whether something is watching this thread's primitives, and so would notice if two became one."""
    return thread_state().interceptor != NULL


@contextmanager
def intercept(interceptor):
    """Within the block, this thread's calls of primitives go to `interceptor(primitive, arguments)`.

    The interceptor goes on with `primitive(*arguments)`, which reaches the next one out, or else the op itself.
    """
    cdef ThreadState* state = thread_state()
    cdef void* before = state.interceptor
    link = (interceptor, None if before == NULL else <object>before)
    Py_INCREF(link)  # the thread's own reference, in case blocks close out of order or in another thread
    state.interceptor = <void*>link
    try:
        yield
    finally:
        if thread_state().interceptor == <void*>link:
            thread_state().interceptor = before
            Py_DECREF(link)


def update_in_place(str name not None, list rows not None, *settings):
    """Call `backend.<name>(rows of arrays, *settings)`, where each row is a parameter, its gradient and its state."""
    cdef dict by_backend = {}
    cdef TensorBase parameter, tensor
    cdef list arrays
    for row in rows:
        parameter, arrays = row[0], []
        for tensor in row:
            if tensor is None or tensor._backend is not parameter._backend or (
                tensor._shape != parameter._shape and (len(arrays) < 2 or tensor._shape)
            ):
                raise explain(name, ValueError("the gradient or the state does not match the parameter"), tuple(row))
            if tensor.layout is STRIDED and parameter.layout is STRIDED:
                arrays.append(tensor._array)
            else:
                arrays.append(tensor._stepped_with(parameter, name, len(arrays) == 1))
        by_backend.setdefault(parameter._backend, []).append(arrays)
    for row in rows:
        (<TensorBase>row[0]).version.count += 1
    for backend, arrays in by_backend.items():
        if stopwatch is None:
            quietly(getattr(backend, name), (arrays, *settings), None)
        else:
            _timed(f"Optimizer.step#{name}", getattr(backend, name), (arrays, *settings), None)
