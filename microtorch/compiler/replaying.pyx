"""Replaying a traced step. This is compiled because a small step takes only a few microseconds."""

import weakref

from microtorch._transforms.trees import REGISTERED, children_of, leaves, mapped
from microtorch.backends import CPU
from microtorch.backends.cuda.precision import matmul
from microtorch.compiler.launching import Launcher
from microtorch.compiler.watching import are_same, settings_of, update_groups
from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.grad_mode import inference
from microtorch.core.overriding import switches
from microtorch.core.tensor import Tensor, type_name
from microtorch.graphs.passes import optimized
from microtorch.graphs.planning import plan
from microtorch.ops.moving.strides import spans_its_storage

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Next, PyDict_Size
from cpython.ref cimport PyObject

from microtorch.core.debts cimport pay_debts_on
from microtorch.core.signatures cimport MOST_BYTES, Signature, add, add_literal, is_literal
from microtorch.core.tensor cimport TensorBase, ThreadState, is_tensor, recorder, thread_state, values_of, wrap
from microtorch.graphs.executor cimport Executable
from microtorch.graphs.forms cimport has_form

cnp.import_array()

cdef enum:
    DEEPEST = 100  # of containers in an argument
    LONGEST_PART = 2048  # bytes that one argument can add to a signature

cdef object HOST = CPU, TENSOR = Tensor, STRIDED = layout.strided


@cython.final
cdef class Output:
    """Stands in a step's result for the tensor at this place among its graph's outputs."""

    cdef Py_ssize_t place

    def __cinit__(self, Py_ssize_t place):
        self.place = place


cdef bint has_same_items(group, dict known) except -1:
    """A quick test that a dictionary has the very values that its copy has. A list need only have its members."""
    cdef Py_ssize_t at = 0, other = 0
    cdef PyObject* key
    cdef PyObject* now
    cdef PyObject* before
    if not isinstance(group, dict) or PyDict_Size(group) != len(known):
        return False
    while PyDict_Next(group, &at, &key, &now) and PyDict_Next(known, &other, &key, &before):
        if now != before and not (type(<object>now) is list and has_same_members(<list>now, <object>before)):
            return False
    return True


cdef bint has_same_members(list a, b) except -1:
    cdef Py_ssize_t i
    if type(b) is not list or len(a) != len(<list>b):
        return False
    for i in range(len(a)):
        if a[i] is not (<list>b)[i]:
            return False
    return True


@cython.final
cdef class Settings:
    """What a replay needs of an optimiser. With `runs` of rows it follows the settings, and calling it gives them as
    an update takes them. Without, they must stay those that were `traced`.
    """

    cdef object optimizer, state, runs, groups
    cdef dict attributes
    cdef list known
    cdef list tables  # the state, and each parameter's part of it, paired with copies

    def __cinit__(self, optimizer, runs, list traced=None):
        self.optimizer, self.attributes, self.state, self.runs = optimizer, vars(optimizer), optimizer.state, runs
        self.tables = [(self.state, dict(self.state))] if isinstance(self.state, dict) else []
        self.known = settings_of(optimizer) if traced is None else traced

    def note_moments(self):
        """Call it once the step is over, since a first step may store its moments only after the update."""
        self.tables += [(x, dict(x)) for x in self.state.values() if isinstance(x, dict)]

    cdef bint has_its_state(self) except -1:
        for table, known in self.tables:
            if not has_same_items(table, known):
                return False
        return self.attributes["state"] is self.state

    cdef bint holds(self) except -1:
        cdef list groups = self.attributes["param_groups"]
        cdef Py_ssize_t i
        if not self.has_its_state() or len(groups) != len(self.known):
            return False
        cdef bint same = self.runs is None or self.groups is not None
        for i in range(len(groups)):
            same = same and has_same_items(groups[i], self.known[i])
        if same or self.runs is None:
            return same or are_same(groups, self.known)
        for group, known in zip(groups, self.known):
            if not has_same_members(known["params"], group["params"]):
                return False
        self.known, self.groups = settings_of(self.optimizer), update_groups(self.optimizer, self.runs)
        return self.groups is not None

    def __call__(self):
        if not self.holds():
            raise RuntimeError("capture: a scheduler in the step gave the optimiser settings that need other state")
        return self.groups


@cython.final
cdef class Expected:
    """A tensor that the step reached by itself, as it was when the step began."""

    cdef object reference, array
    cdef bint tracked
    cdef int replacements

    cdef bint holds(self, bint with_flag) except -1:
        cdef TensorBase found = <TensorBase>self.reference()
        return (
            found is not None and found._array is self.array and found._replacements == self.replacements
            and (found.tracked == self.tracked or not with_flag)
        )


@cython.final
cdef class GradUse:
    """What the step does with one tensor's `grad`."""

    cdef object holder, value  # the graph's input for it, if the step found one there
    cdef bint is_read, is_written, is_replaced
    cdef Py_ssize_t slot, output

    cdef bint holds(self, TensorBase tensor) except -1:
        if tensor is None or not self.is_read or tensor.gradient is None or self.value is None:
            return tensor is not None and (not self.is_read or (tensor.gradient is None and self.value is None))
        array = tensor.gradient._array = values_of(tensor.gradient._array)
        return tensor.gradient.layout is STRIDED and not tensor.gradient.tracked and has_form(array, self.value.form)


cdef inline int prepare_to_write(TensorBase tensor) except -1:
    pay_debts_on(tensor._array)
    return tensor.count_change()


cdef inline TensorBase tensor_of(holder, list arguments):
    return arguments[<Py_ssize_t>holder] if type(holder) is int else <TensorBase>holder()


cdef tuple global_switches():
    """What a step's ops may follow without being passed it. Each `with device(...)` is a new mode of one meaning."""
    modes = [getattr(mode, "default_device", mode) for mode in switches.modes]
    return dtypes._default, modes, inference.blocks[-1], HOST.deterministic, matmul._level


@cython.final
cdef class Replay:
    """One trace of a step. A *holder* is the place of a tensor among the arguments, or a weak reference to it."""

    cdef public object graph, result
    cdef readonly Executable program
    cdef readonly object launcher  # for a step with work on a GPU
    cdef readonly Py_ssize_t runs
    cdef public list inputs  # the graph's: the arrays that the step holds, and None for the others
    cdef public list arguments  # pairs of an input's slot and the argument's place
    cdef public list modes, settings, checks  # what must still hold: modules' modes, optimisers, any other function
    cdef public list written, written_arguments, flags, new_modes  # what the step changes
    cdef readonly dict named  # weak references to the arguments that the step also reached by name, by their places
    cdef readonly set whole_arguments  # the places of those whose storage it uses, which must be no slices
    cdef list expected, grads, backends
    cdef tuple switches

    def __cinit__(self):
        self.inputs, self.arguments, self.modes, self.settings, self.checks = [], [], [], [], []
        self.written, self.written_arguments, self.flags, self.new_modes = [], [], [], []
        self.expected, self.grads, self.named = [], [], {}
        self.whole_arguments, self.switches = set(), global_switches()

    def expect_tensor(self, TensorBase tensor not None, array, bint tracked):
        cdef Expected each = Expected.__new__(Expected)
        each.reference, each.array = weakref.ref(tensor), array
        each.tracked, each.replacements = tracked, tensor._replacements
        self.expected.append(each)

    def add_gradient(self, holder, bint is_read, value, Py_ssize_t slot, bint is_written, bint is_replaced, output):
        """`output` is the place of the new gradient among the graph's outputs, or -1 for None."""
        cdef GradUse use = GradUse.__new__(GradUse)
        use.holder, use.is_read, use.value, use.slot = holder, is_read, value, slot
        use.is_written, use.is_replaced, use.output = is_written, is_replaced, output
        self.grads.append(use)

    def is_spent(self):
        """Whether something that it needs is gone for good, so that it only keeps memory from being freed."""
        has_tensors = all([(<Expected>each).holds(False) for each in self.expected])
        return not (has_tensors and all([(<Settings?>each).has_its_state() for each in self.settings]))

    cdef bint holds(self, list arguments) except -1:
        cdef tuple pair
        if global_switches() != self.switches:
            return False
        for place in self.whole_arguments:
            if not spans_its_storage(arguments[place]):
                return False
        for each in self.expected:
            if not (<Expected>each).holds(True):
                return False
        for each in self.grads:
            if not (<GradUse>each).holds(tensor_of((<GradUse>each).holder, arguments)):
                return False
        for place, reference in self.named.items():
            if arguments[place] is not reference():
                return False
        for argument in arguments:
            for each in self.grads:
                if type((<GradUse>each).holder) is not int and tensor_of((<GradUse>each).holder, None) is argument:
                    return False
        for pair in self.modes:
            if (<dict?>pair[0])["training"] is not pair[1]:
                return False
        for each in self.settings:
            if not (<Settings?>each).holds():
                return False
        for each in self.checks:
            if not each():
                return False
        return True

    cdef int prepare(self) except -1:
        graph = optimized(self.graph)
        if not any([hasattr(call.backend, "recording") for call in graph.calls]):
            self.program = Executable(graph, plan)
            return 0
        moving = [slot for slot, _ in self.arguments]
        moving += [(<GradUse>use).slot for use in self.grads if (<GradUse>use).value is not None]
        self.launcher = Launcher(graph, moving, [(<Output>x).place for x in leaves(self.result) if type(x) is Output])
        self.program = self.launcher.program
        return 0

    cdef object run(self, list arguments):
        cdef list inputs = self.inputs.copy()
        cdef TensorBase tensor
        cdef GradUse use
        cdef tuple pair
        cdef Py_ssize_t i
        if self.program is None:  # only now, since a trace may never be used
            self.backends = [value.backend for value in self.graph.outputs]
            self.prepare()
        for pair in self.arguments:
            inputs[<Py_ssize_t>pair[0]] = (<TensorBase?>arguments[<Py_ssize_t>pair[1]])._array
        for use in self.grads:
            tensor = tensor_of(use.holder, arguments)
            if use.value is not None:
                inputs[use.slot] = tensor.gradient._array
                if use.is_written:
                    prepare_to_write(tensor.gradient)
            elif not use.is_read:
                tensor.gradient = None  # so that the new one can take its memory
        for tensor in self.written:
            prepare_to_write(tensor)
        for i in self.written_arguments:
            prepare_to_write(arguments[i])

        cdef list outputs = self.program.run(inputs) if self.launcher is None else self.launcher.run(inputs)
        self.runs += 1
        for i in range(len(outputs)):
            outputs[i] = wrap(outputs[i], self.backends[i])
        for use in self.grads:
            if use.is_replaced and (tensor := tensor_of(use.holder, arguments)) is not None:
                tensor.gradient = None if use.output < 0 else outputs[use.output]
        for holder, flag in self.flags:
            tensor_of(holder, arguments).requires_grad = flag
        for attributes, mode in self.new_modes:
            attributes["training"] = mode
        return filled_in(self.result, outputs)


cdef object filled_in(result, list outputs):
    if type(result) is Output:
        return outputs[(<Output>result).place]
    if type(result) is tuple:
        return tuple([filled_in(x, outputs) for x in <tuple>result])
    return None if result is None else _filled_in_slowly(result, outputs)


def _filled_in_slowly(result, outputs):
    return mapped(lambda x: outputs[(<Output>x).place] if type(x) is Output else x, result)


cdef int describe(Signature* s, value, list tensors, list others, int depth) except -1:
    """Add an argument to a signature. Tensors that a replay is to be given go in `tensors`, the rest in `others`."""
    cdef TensorBase tensor
    cdef Py_ssize_t word = 0
    if s.length > MOST_BYTES - LONGEST_PART:
        others.append(s.text[:s.length])
        s.length = 0
    if is_tensor(value):
        tensor = <TensorBase>value
        if type(value) is not TENSOR or tensor.layout is not STRIDED:  # a parameter may be an optimiser's key
            others.append(id(value))
            return add(s, b"#", &word, 0)
        for word in range(len(tensors)):
            if tensors[word] is value:
                return add(s, b"=", &word, 8)
        if tensor.needs_grad() and not tensor.is_leaf:
            raise RuntimeError("capture: an argument has a history, which a replay could not follow; detach() it")
        tensors.append(value)
        array = tensor._array = values_of(tensor._array)
        word = <Py_ssize_t><void*>tensor.dtype
        add(s, b"R" if tensor.tracked else b"T", &word, 8)
        if tensor._backend is HOST and len(tensor._shape) < 32:
            add(s, b"n" if cnp.PyArray_ISWRITEABLE(array) else b"r", (<cnp.ndarray>array).shape, 8 * len(tensor._shape))
            return add(s, b"s", (<cnp.ndarray>array).strides, 8 * len(tensor._shape))
        others.append((tensor._backend, tensor._shape, array.strides))
    elif is_literal(value) and add_literal(s, value):
        return 0
    elif (children := value if type(value) in (tuple, list) else children_of(value)) is not None:
        if depth > DEEPEST:
            raise RuntimeError(f"capture: an argument contains itself, or is nested more than {<int>DEEPEST} deep")
        word = len(children)
        add(s, b"(" if type(value) is tuple else b"[", &word, 8)
        if type(value) is not tuple:
            others.append((type(value), *value) if isinstance(value, dict) else type(value))
            if type(value) in REGISTERED:  # its context
                describe(s, REGISTERED[type(value)][0](value)[1], tensors, others, depth + 1)
        for item in children:
            describe(s, item, tensors, others, depth + 1)
    elif type(value).__hash__ is None:
        raise TypeError(f"capture: an argument holds a {type_name(value)}; pass tensors, plain values or containers")
    else:
        others.append((type(value), value))
        add(s, b"o", &word, 0)
    return 0


cdef class Replayer:
    """Calls the replay that fits the arguments. Where none does, it calls a subclass's `_trace`."""

    cdef readonly dict _replays  # a list for each signature
    cdef public Py_ssize_t _misses  # calls since the last one that was replayed
    cdef bint is_busy

    def __cinit__(self):
        self._replays = {}

    def __call__(self, /, *arguments, **keywords):
        cdef ThreadState* state = thread_state()
        cdef Signature s
        cdef list tensors = [], others = []
        cdef Replay replay
        if recorder is not None:
            recorder.settle()
        if self.is_busy or state.transforms != NULL or (recorder is not None and recorder.is_watching()):
            return self.__wrapped__(*arguments, **keywords)
        s.length = 0
        add(&s, b"N" if state.no_grad else b"G", &s.length, 0)
        describe(&s, arguments, tensors, others, 0)
        if keywords:
            describe(&s, keywords, tensors, others, 0)
        key = (s.text[:s.length], *others) if others else s.text[:s.length]
        self.is_busy = True
        try:
            for replay in self._replays.get(key, ()):
                if replay.holds(tensors):
                    self._misses = 0
                    return replay.run(tensors)
            self._misses += 1
            return self._trace(key, tensors, arguments, keywords)
        finally:
            self.is_busy = False
