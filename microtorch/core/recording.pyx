"""Recording history: what a primitive's call keeps for its gradient rules, and the nodes that run them."""

cimport cython
from cpython.ref cimport PyObject
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport int64_t

from microtorch.core.overriding import DisableTorchFunction
from microtorch.core.tensor import describe

from microtorch.core cimport overriding
from microtorch.core.tensor cimport (
    AccumulateGrad, Edge, Node, TensorBase, clock, is_tensor, put, recorder, thread_state,
)


cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)

cdef enum:
    MOST_WANTS = 32

cdef enum:  # what a parameter of a gradient rule asks for
    GRAD, RESULT, EXTRAS, NEEDS, ARGUMENT, SHAPE

cdef dict SPECIAL = {"grad": GRAD, "result": RESULT, "extras": EXTRAS, "needs": NEEDS}


@cython.final
cdef class Rule:
    cdef object function
    cdef list targets  # positions, or one slice, of the arguments whose gradients it gives
    cdef tuple places  # for each of its parameters: the position or slice of the argument that it asks about, or None
    cdef int kinds[MOST_WANTS]  # and what it asks for
    cdef Places gives, keeps, measures  # the same as sets: its targets, and the arguments and shapes that it wants
    cdef bint keeps_result, keeps_extras


cdef Places as_set(place) except? 0:
    return <Places>1 << <int>(place.start if type(place) is slice else place)


@cython.final
cdef class Gradients:
    """A primitive's gradient rules. `places` gives each parameter's position, and `outputs` is -1 for all."""

    def __cinit__(self, str name not None, dict places not None, int outputs):
        self.name, self.places, self.outputs, self.rules = name, places, outputs, []
        self.last_place = max(0, min(len(places) - 1, 63))

    cdef int add(self, tuple names, function, tuple wants) except -1:
        cdef Rule rule = Rule.__new__(Rule)
        rule.function, rule.targets = function, [self.places[name] for name in names if name != "grad"]
        if len(wants) > MOST_WANTS:
            raise ValueError(f"{self.name}: a gradient rule can have at most {<int>MOST_WANTS} parameters")
        asked = [
            (SPECIAL[key], None) if key in SPECIAL
            else (ARGUMENT, self.places[key]) if key in self.places
            else (SHAPE, self.places[key.removesuffix("_shape")])
            for key in wants
        ]
        rule.places = tuple([place for _, place in asked])
        for place in rule.targets:
            rule.gives |= as_set(place)
        for i, (kind, place) in enumerate(asked):
            rule.kinds[i] = kind
            rule.keeps |= as_set(place) if kind == ARGUMENT else 0
            rule.measures |= as_set(place) if kind == SHAPE else 0
            rule.keeps_result |= kind == RESULT
            rule.keeps_extras |= kind == EXTRAS
        if not rule.targets:  # it is for the result's gradient, so it comes first and serves every argument
            rule.gives = ~<Places>0
        self.rules.insert(len(self.rules) if rule.targets else 0, rule)
        return 0

    cdef Places place_of(self, Py_ssize_t argument) noexcept:
        return <Places>1 << min(argument, self.last_place)

    cdef int record(self, tuple arguments, result) except -1:
        """Give the results a node that keeps what the rules for the tracked arguments want."""
        cdef Recorded node = Recorded.__new__(Recorded)
        cdef tuple results = result if type(result) is tuple else (result,)
        cdef Places tracked = 0, measured = 0, place
        cdef bint keeps_result = False, keeps_extras = False
        cdef TensorBase tensor
        cdef Rule rule
        cdef Py_ssize_t i
        node.gradients, node.edges, node.saved_at = self, edges_of(arguments), clock()
        node.outputs = len(results) if self.outputs < 0 else self.outputs
        if recorder is not None and recorder.defers:
            node.recorder = recorder
        for i in range(len(arguments)):
            tracked |= self.place_of(i) if node.edges[i] is not None else 0
        for rule in self.rules:
            if rule.gives & tracked:
                node.kept, measured = node.kept | rule.keeps, measured | rule.measures
                keeps_result, keeps_extras = keeps_result | rule.keeps_result, keeps_extras | rule.keeps_extras

        cdef tuple saved = PyTuple_New(len(arguments))
        for i in range(len(arguments)):
            place = self.place_of(i)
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


@cython.final
cdef class Recorded(Node):
    """One call of a primitive."""

    cdef Gradients gradients
    cdef tuple saved  # for each argument: its value if it is among `kept`, else its shape or None
    cdef Places kept
    cdef object result  # without history, which would be a cycle
    cdef tuple extras
    cdef int64_t saved_at
    cdef bint holds_tensors, freed

    def name(self):
        return self.gradients.name if self.gradients is not None else "Recorded"

    @property
    def _result(self):
        """The aliases that it keeps of its results, or None."""
        return self.result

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
        if overriding.active and (overriding.has_overrider(self.saved or ()) or overriding.has_overrider(grads)):
            with DisableTorchFunction():  # the rules are no calls of the user's
                return self.run_rules(grads, needs)
        return self.run_rules(grads, needs)

    cdef list run_rules(self, list grads, list needs):
        result = self.result
        if result is not None and not thread_state().no_grad:
            if type(result) is tuple:
                result = tuple([self.with_history(saved, i) for i, saved in enumerate(result)])
            else:
                result = self.with_history(result, 0)
        cdef list gradients = [None] * len(needs)
        cdef Places needed = 0
        cdef Py_ssize_t i
        for i in range(len(needs)):
            needed |= self.gradients.place_of(i) if needs[i] is True else 0
        cdef Rule rule
        for rule in self.gradients.rules:
            if not rule.gives & needed:
                continue
            given = self.apply(rule, grads, result, needs)
            if not rule.targets:
                grads = [given]
            elif len(rule.targets) == 1:
                gradients[rule.targets[0]] = given
            else:
                for place, gradient in zip(rule.targets, given, strict=True):
                    gradients[place] = gradient
        return gradients

    cdef object apply(self, Rule rule, list grads, result, list needs):
        """Call a rule with what its parameters ask for."""
        cdef PyObject* arguments[MOST_WANTS]
        cdef tuple saved = self.saved, extras = self.extras  # held here, in case the rule frees this node
        cdef list made = None  # holds the arguments that nothing else does
        cdef Py_ssize_t i, count = len(rule.places)
        grad = grads[0] if self.gradients.outputs == 1 else tuple(grads)
        for i in range(count):
            if rule.kinds[i] == GRAD or rule.kinds[i] == RESULT or rule.kinds[i] == EXTRAS:
                value = grad if rule.kinds[i] == GRAD else result if rule.kinds[i] == RESULT else extras
                arguments[i] = <PyObject*>value
                continue
            place = rule.places[i]
            if type(place) is int and not (rule.kinds[i] == SHAPE and self.kept & as_set(place)):
                value = saved[<Py_ssize_t>place]
                arguments[i] = <PyObject*>value
                continue
            if rule.kinds[i] == NEEDS:
                value = needs[rule.targets[0]] if type(rule.targets[0]) is slice else [needs[j] for j in rule.targets]
            else:
                value = shape_of(saved[place]) if rule.kinds[i] == SHAPE and self.kept & as_set(place) else saved[place]
            made = [value, made]
            arguments[i] = <PyObject*>value
        return PyObject_Vectorcall(rule.function, arguments, count, NULL)

    cdef int release(self) except -1:
        if self.holds_tensors:
            self.freed, self.saved, self.result, self.extras = True, None, None, None
        return 0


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


@cython.final
cdef class Origin(Node):
    """Where the variables of one call of a function transform begin. Gradients pass through it unchanged.

    While it `is_open`, that call's function is running.
    """

    cdef public bint is_open

    def variables(self, tuple tensors not None):
        self.edges, self.outputs = (None,) * len(tensors) if thread_state().no_grad else edges_of(tensors), len(tensors)
        cdef list aliases = [(<TensorBase?>x).alias() for x in tensors]
        for i in range(len(aliases)):
            (<TensorBase>aliases[i]).attach(self, i)
        return aliases

    cdef list run(self, list grads, list needs):
        return grads


def is_wanted(TensorBase tensor not None, set dead not None):
    """Whether a tensor's history reaches a leaf or an open origin. `dead` gathers the nodes known to reach neither."""
    cdef list stack = [tensor.gradient_edge().node] if tensor.needs_grad() else []
    cdef set seen = set()
    cdef Node node
    while stack:
        node = stack.pop()
        if type(node) is AccumulateGrad or (type(node) is Origin and (<Origin>node).is_open):
            return True
        if node not in seen and node not in dead:
            seen.add(node)
            stack += [(<Edge>edge).node for edge in node.edges or () if edge is not None]
    dead |= seen
    return False
