"""Primitives: functions of arrays that run on tensors and record their gradient rules."""

import re
import sys
from contextlib import contextmanager

cimport cython
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, Py_TYPE
from cpython.ref cimport Py_DECREF, Py_INCREF
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport int64_t, uint64_t

from microtorch.core.attributes import layout
from microtorch.core.tensor import describe, type_name

from microtorch.core.computing cimport explain, quietly
from microtorch.core.tensor cimport Edge, Node, TensorBase, ThreadState, clock, put, thread_state, wrap


cdef enum:  # what a parameter of a gradient rule asks for
    GRAD, RESULT, EXTRAS, NEEDS, ARGUMENT, SHAPE

ctypedef uint64_t Places  # a set of a primitive's parameters, a bit each

cdef int VARIADIC = 0x04  # in a code object's flags
cdef object STRIDED = layout.strided


@cython.final
cdef class Rule:
    cdef object function
    cdef list targets  # positions, or one slice, of the arguments whose gradients it gives
    cdef list wants  # (kind, position or slice) for each of its parameters
    cdef Places gives, keeps, measures  # the same as sets: its targets, and the arguments and shapes that it wants
    cdef bint keeps_result, keeps_extras


cdef Places as_set(place) except? 0:
    return <Places>1 << <int>(place.start if type(place) is slice else place)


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

    `at_once(backend, shapes, grad, result, *arguments)` stands in for the rules when backward records no graph. It
    works on arrays, and gets only what the rules keep. `shapes` has the shape of each wanted gradient, or None.
    It returns a tuple with a new array or None for each leading argument, or None to leave the work to the rules.
    """

    cdef readonly str name
    cdef object forward, at_once
    cdef str method
    cdef public object sparse_form  # called in place of the primitive when an operand is not strided
    cdef list rules
    cdef dict places
    cdef Py_ssize_t last_place
    cdef int outputs
    cdef bint view, moves, sparse

    def __cinit__(
        self, str name not None, forward, /, *, outputs=1, bint view=False, bint moves=False, bint sparse=False,
        at_once=None, **rules,
    ):
        self.name, self.forward, self.view, self.moves, self.rules = name, forward, view, moves, []
        self.outputs, self.sparse, self.at_once = -1 if outputs is None else outputs, sparse, at_once
        if isinstance(forward, str):
            method, *keys = re.findall(r"\w+", forward)
            self.method, self.places = sys.intern(method), {key: i for i, key in enumerate(keys)}
        else:
            code = forward.__code__
            self.places = {key: i for i, key in enumerate(code.co_varnames[1:code.co_argcount])}
            if code.co_flags & VARIADIC:
                self.places[code.co_varnames[code.co_argcount]] = slice(code.co_argcount - 1, None)
        self.last_place = max(0, min(len(self.places) - 1, 63))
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
            for place in rule.targets:
                rule.gives |= as_set(place)
            for kind, place in rule.wants:
                rule.keeps |= as_set(place) if kind == ARGUMENT else 0
                rule.measures |= as_set(place) if kind == SHAPE else 0
                rule.keeps_result |= kind == RESULT
                rule.keeps_extras |= kind == EXTRAS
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

    cdef inline Places place_of(self, Py_ssize_t argument) noexcept:
        return <Places>1 << min(argument, self.last_place)

    cdef object apply(self, tuple arguments, bint recording):
        cdef Py_ssize_t start = self.method is None  # a function takes the backend first
        cdef tuple arrays = PyTuple_New(start + len(arguments))
        cdef TensorBase tensor, first = None
        cdef bint tracked = False, dense = True, together = True, records = recording and len(self.rules)
        cdef Py_ssize_t i = start
        for value in arguments:
            if is_tensor(value):
                tensor = <TensorBase>value
                if first is None:
                    first = tensor
                together &= tensor._backend is first._backend
                dense &= tensor.layout is STRIDED
                tracked |= records and tensor.needs_grad()
                value = tensor._array
            put(arrays, i, value)
            i += 1
        if start:
            put(arrays, 0, first._backend if first is not None else None)
        if first is None or first._backend is None:
            raise TypeError(f"{self.name}: expected a Tensor, got {type_name(arguments[0])}")
        if not together:
            devices = dict.fromkeys([str(x.device) for x in arguments if isinstance(x, TensorBase)])
            raise RuntimeError(f"{self.name}: expected all tensors on one device, but found {' and '.join(devices)}")
        if not dense and not self.sparse:
            if self.sparse_form is None:
                raise explain(self.name, NotImplementedError("not implemented for sparse tensors"), arguments)
            return self.sparse_form(*arguments)

        result = self.on_arrays(self.forward if start else getattr(first._backend, self.method), arrays, arguments)
        if self.moves:
            result = wrap(result, arguments[-1])
        elif type(result) is tuple:
            result = tuple([self.adopt(array, first, recording) for array in <tuple>result])
        else:
            result = self.adopt(result, first, recording)
        if tracked:
            record(self, arguments, result)
        return result

    cdef object on_arrays(self, function, tuple arrays, tuple arguments):
        try:
            return quietly(function, arrays, None)
        except (ValueError, TypeError, IndexError, OverflowError, MemoryError, NotImplementedError) as error:
            raise explain(self.name, error, arguments) from None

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
    cdef tuple saved  # for each argument: its value if it is among `kept`, else its shape or None
    cdef Places kept
    cdef object result  # without history, which would be a cycle
    cdef tuple extras
    cdef int64_t saved_at
    cdef bint holds_tensors, freed

    def name(self):
        return self.primitive.name if self.primitive is not None else "Recorded"

    cdef int check(self) except -1:
        if self.freed or (self.holds_tensors and self.saved_at != clock()):
            check_saved(self, self.freed, (self.saved, self.result, self.extras), self.saved_at)
        return 0

    cdef object with_history(self, TensorBase saved, int output):
        if saved is None or not saved.category_is_float or output >= self.outputs:
            return saved
        saved = saved.alias()
        saved.attach(self, output)
        return saved

    cdef list run(self, list grads, list needs):
        cdef ThreadState* state = thread_state()
        cdef list gradients
        if self.primitive.at_once is not None and state.no_grad and state.interceptor == NULL:
            gradients = self.run_at_once(grads[0], needs)
            if gradients is not None:
                return gradients
        result = self.result
        if result is not None and not state.no_grad:
            if type(result) is tuple:
                result = tuple([self.with_history(saved, i) for i, saved in enumerate(result)])
            else:
                result = self.with_history(result, 0)
        gradients = [None] * len(needs)
        cdef Places needed = 0
        cdef Py_ssize_t i
        for i in range(len(needs)):
            needed |= self.primitive.place_of(i) if needs[i] is True else 0
        cdef Rule rule
        for rule in self.primitive.rules:
            if not rule.gives & needed:
                continue
            given = rule.function(*self.arguments_for(rule, grads, result, needs))
            if len(rule.targets) == 1:
                gradients[rule.targets[0]] = given
            else:
                for place, gradient in zip(rule.targets, given, strict=True):
                    gradients[place] = gradient
        return gradients

    cdef tuple arguments_for(self, Rule rule, list grads, result, list needs):
        cdef tuple arguments = PyTuple_New(len(rule.wants))
        cdef Py_ssize_t i = 0
        cdef int kind
        for kind, place in rule.wants:
            if kind == GRAD:
                value = grads[0] if self.primitive.outputs == 1 else tuple(grads)
            elif kind == ARGUMENT:
                value = self.saved[place]
            elif kind == SHAPE:
                value = shape_of(self.saved[place]) if self.kept & as_set(place) else self.saved[place]
            elif kind == NEEDS:
                value = needs[rule.targets[0]] if type(rule.targets[0]) is slice else [needs[j] for j in rule.targets]
            else:
                value = result if kind == RESULT else self.extras
            put(arguments, i, value)
            i += 1
        return arguments

    cdef list run_at_once(self, TensorBase grad, list needs):
        if grad.layout is not STRIDED:
            return None
        cdef Py_ssize_t i, count = len(needs)
        cdef tuple shapes = PyTuple_New(count), arrays = PyTuple_New(4 + count)
        for i in range(count):
            put(shapes, i, (<Edge>self.edges[i]).shape if needs[i] is True else None)
            put(arrays, 4 + i, array_of(self.saved[i]))
        put(arrays, 0, grad._backend)
        put(arrays, 1, shapes)
        put(arrays, 2, grad._array)
        put(arrays, 3, array_of(self.result))
        cdef tuple given = self.primitive.on_arrays(self.primitive.at_once, arrays, self.saved)
        if given is None:
            return None
        cdef list gradients = [None] * count
        for i in range(len(given)):
            if given[i] is not None:
                gradients[i] = wrap(given[i], grad._backend)
        return gradients

    cdef int release(self) except -1:
        if self.holds_tensors:
            self.freed, self.saved, self.result, self.extras = True, None, None, None
        return 0


cdef inline bint is_tensor(value) noexcept:
    """Most other arguments are of built-in types, which one flag tells from any subclass of ours."""
    return Py_TYPE(value).tp_flags & Py_TPFLAGS_HEAPTYPE and isinstance(value, TensorBase)


cdef inline object array_of(value):
    return (<TensorBase>value)._array if is_tensor(value) else value


cdef TensorBase find_changed(value, int64_t since):
    """A tensor in these nested tuples that has changed since this time, or None."""
    if is_tensor(value):
        return value if (<TensorBase>value).version.changed_at > since else None
    if type(value) is tuple:
        for item in <tuple>value:
            found = find_changed(item, since)
            if found is not None:
                return found
    return None


cdef int check_saved(Node node, bint freed, tuple saved, int64_t saved_at) except -1:
    if freed:
        raise RuntimeError(
            f"{node.name()}: trying to backward through the graph a second time, but its saved tensors have been "
            "freed. Pass retain_graph=True to the first backward() or grad()"
        )
    changed = find_changed(saved, saved_at)
    if changed is not None:
        raise RuntimeError(
            f"{node.name()}: a tensor needed for its gradient has been modified by an inplace operation: "
            f"{describe(changed)} is at version {changed.version.count}, and was saved at an earlier one"
        )
    return 0


cdef tuple edges_of(tuple arguments):
    cdef tuple edges = PyTuple_New(len(arguments))
    cdef Py_ssize_t i = 0
    for value in arguments:
        tracked = is_tensor(value) and (<TensorBase>value).needs_grad()
        put(edges, i, (<TensorBase>value).gradient_edge() if tracked else None)
        i += 1
    return edges


cdef object shape_of(value):
    if type(value) is tuple:
        return tuple([shape_of(item) for item in <tuple>value])
    return (<TensorBase>value)._shape if is_tensor(value) else None


cdef int record(Primitive primitive, tuple arguments, result) except -1:
    cdef Recorded node = Recorded.__new__(Recorded)
    cdef tuple results = result if type(result) is tuple else (result,)
    cdef Places tracked = 0, measured = 0, place
    cdef bint keeps_result = False, keeps_extras = False
    cdef TensorBase tensor
    cdef Rule rule
    cdef Py_ssize_t i
    node.primitive, node.edges, node.saved_at = primitive, edges_of(arguments), clock()
    node.outputs = len(results) if primitive.outputs < 0 else primitive.outputs
    for i in range(len(arguments)):
        tracked |= primitive.place_of(i) if node.edges[i] is not None else 0
    for rule in primitive.rules:
        if rule.gives & tracked:
            node.kept, measured = node.kept | rule.keeps, measured | rule.measures
            keeps_result, keeps_extras = keeps_result | rule.keeps_result, keeps_extras | rule.keeps_extras

    cdef tuple saved = PyTuple_New(len(arguments))
    for i in range(len(arguments)):
        place = primitive.place_of(i)
        if node.kept & place:
            put(saved, i, arguments[i])
            node.holds_tensors = node.holds_tensors or find_changed(arguments[i], -1) is not None
        else:
            put(saved, i, shape_of(arguments[i]) if measured & place else None)
    node.saved = saved
    node.holds_tensors |= keeps_result or keeps_extras
    if keeps_extras:
        node.extras = results[node.outputs:]
    if keeps_result and type(result) is tuple:
        node.result = tuple([None if tensor is None else tensor.alias() for tensor in results])
    elif keeps_result:
        node.result = (<TensorBase>result).alias()
    for i in range(node.outputs):
        tensor = results[i]
        if tensor is not None and tensor.category_is_float:
            tensor.attach(node, i)
    return 0


cdef class PythonNode(Node):
    """A node whose gradient is the method `_backward(grads, needs)` of a Python subclass."""

    cdef tuple guarded
    cdef int64_t saved_at
    cdef bint freed

    def _connect(self, tuple inputs not None):
        """Link the node to its inputs, and return which of them need gradients."""
        self.edges = (None,) * len(inputs) if thread_state().no_grad else edges_of(inputs)
        return tuple([edge is not None for edge in self.edges])

    def _produce(self, TensorBase tensor not None, int output):
        self.outputs = max(self.outputs, output + 1)
        tensor.attach(self, output)

    def _guard(self, tensors):
        self.guarded, self.saved_at = tuple([<TensorBase?>x for x in tensors if x is not None]), clock()

    def _check(self):
        self.check()

    cdef int check(self) except -1:
        return check_saved(self, self.freed, self.guarded, self.saved_at)

    cdef list run(self, list grads, list needs):
        return self._backward(grads, needs)

    cdef int release(self) except -1:
        if self.guarded:
            self.freed, self.guarded = True, None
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
