"""The seam that all work on tensors passes, and the one way to watch or change it.

Each piece of work is the call of an operation, which has a unique key. A `Primitive` computes on arrays. A composite is
a function that calls other operations, and has a key so that it can be treated as a whole. A `Transform` is a table of
rules by key. Autocast, the profiler, anomaly detection, ONNX export and sparse dispatch are each such a table.
"""

import functools

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint64_t

from microtorch.core.attributes import layout

from microtorch.core cimport overriding
from microtorch.core.tensor cimport TensorBase, ThreadState, is_tensor, thread_state


cdef enum:
    MOST_TRANSFORMS = 64  # at once in a thread: each has a bit of `hidden`

cdef object STRIDED = layout.strided
cdef object NOT_SEEN = object()
cdef dict operations = {}
OPERATIONS = operations  # by key


cdef class Operation:
    """`key` is unique. `name` is what users see, in `grad_fn`, errors and profiles, and several may share it."""

    cdef int enrol(self, str key, str name) except -1:
        if operations.setdefault(key, self) is not self:
            raise ValueError(f"there is already an operation with the key {key!r}")
        self.key, self.name = key, name or key
        return 0

    def __repr__(self):
        return f"<{type(self).__name__} {self.key}>"


@cython.final
cdef class Transform:
    """While it is entered, this thread's calls go to `rules[key](operation, *arguments)`.

    Primitives with no rule go to `default`, if there is one, and composites with none just run. A rule goes on with
    `operation(*arguments)`. Transforms nest: what a rule calls is seen only by those that were entered before its own.
    The body of a composite, though, is seen by all that saw the call, and a transform with a `default` also sees what
    an outer one's rule for a composite calls, such as autocast's casts.
    """

    cdef readonly dict rules
    cdef public object default
    cdef list stack  # of the thread that entered it

    def __cinit__(self, dict rules not None, default=None):
        self.rules, self.default = rules, default

    cdef object rule_for(self, Operation operation):
        return self.rules.get(operation.key, None if operation.is_composite else self.default)

    def __enter__(self):
        cdef ThreadState* state = thread_state()
        if self.stack is not None:
            raise RuntimeError("this transform has been entered already")
        if state.transforms == NULL:
            stack = []
            Py_INCREF(stack)
            state.transforms = <void*>stack
        if len(<list>state.transforms) == MOST_TRANSFORMS:
            raise RuntimeError(f"at most {<int>MOST_TRANSFORMS} transforms, such as autocast, can be nested")
        self.stack = <list>state.transforms
        self.stack.append(self)
        return self

    def __exit__(self, *_exception):
        """Transforms may end in any order, and from any thread. One in the midst leaves a gap, so none moves."""
        cdef ThreadState* state = thread_state()
        cdef list stack = self.stack
        if stack is None:
            return
        self.stack = stack[stack.index(self)] = None
        while stack and stack[-1] is None:
            stack.pop()
        if not stack and state.transforms == <void*>stack:
            state.transforms = NULL
            Py_DECREF(stack)


# Never entered: its rules apply, after all others, to any call that has a sparse operand.
SPARSE = Transform({})
cdef Transform sparse = SPARSE


cdef object sparse_rule(Operation operation):
    return sparse.rule_for(operation)


cdef object show(Operation operation, ThreadState* state, tuple arguments, dict keywords):
    """Give the call to the innermost transform that has a rule for it. Return NOT_SEEN if none has."""
    cdef list stack = <list>state.transforms
    cdef uint64_t before = state.hidden, passed = 0
    cdef Py_ssize_t place
    for place in range(len(stack) - 1, -1, -1):
        rule = None if before >> place & 1 or stack[place] is None else (<Transform>stack[place]).rule_for(operation)
        if rule is not None or stack[place] is None or (<Transform>stack[place]).default is None:
            passed |= <uint64_t>1 << place
        if rule is not None:
            if type(operation) is Composite:
                operation = Onward(operation, before)
            state.hidden = before | passed
            try:
                return rule(operation, *arguments, **(keywords or {}))
            finally:
                state.hidden = before
    return NOT_SEEN


cdef class Composite(Operation):
    def __init__(self, str key not None, function):
        self.enrol(key, None)
        self.function, self.is_composite = function, True

    def __call__(self, *arguments, **keywords):
        return self.call(arguments, keywords)

    cdef object call(self, tuple arguments, dict keywords):
        cdef ThreadState* state = thread_state()
        result = NOT_SEEN if state.transforms == NULL else show(self, state, arguments, keywords)
        if result is not NOT_SEEN:
            return result
        cdef uint64_t before = state.hidden
        if type(self) is Onward:
            state.hidden = (<Onward>self).hidden
        try:
            for value in arguments:
                if is_tensor(value) and (<TensorBase>value).layout is not STRIDED and sparse_rule(self) is not None:
                    return sparse_rule(self)(self, *arguments, **(keywords or {}))
            return self.function(*arguments, **keywords) if keywords else self.function(*arguments)
        finally:
            state.hidden = before


@cython.final
cdef class Onward(Composite):
    """A composite as a rule gets it. It remembers which transforms are to see its body."""

    cdef uint64_t hidden

    def __init__(self, Composite composite not None, uint64_t hidden):
        self.key, self.name, self.function, self.is_composite = composite.key, composite.name, composite.function, True
        self.hidden = hidden


def composite(str key not None):
    """Decorate a function of tensors, so that transforms can have a rule for it as a whole."""

    def decorate(function):
        cdef Composite operation = Composite(key, function)

        @cython.binding(True)  # so that it can be a method
        def call(*arguments, **keywords):
            if overriding.active and overriding.is_overridden(arguments, keywords):
                return overriding.dispatch(call, arguments, keywords)
            return operation.call(arguments, keywords)

        return functools.update_wrapper(call, function)

    return decorate
