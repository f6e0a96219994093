"""Running a graph's plan: a list of jobs, with calls of Python between them where there is no job."""

import numpy as np

from microtorch.backends import CPU
from microtorch.graphs.graph import DependsOnValues, Value

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.ref cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New
from libc.string cimport memcpy

from microtorch._kernels.jobs cimport Accelerated, Job
from microtorch._kernels.runtime cimport instruction_set, threads_for
from microtorch.core.caching cimport view_under
from microtorch.core.computing cimport explain, quietly
from microtorch.core.tensor cimport put, wrap
from microtorch.graphs.forms cimport empty_as, has_form, laid_out

cnp.import_array()


cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject* value)

cdef enum:
    MOST_MOVES = 3  # of an input that is another program's output, which moves whenever that one is planned again

cdef object HOST = CPU


@cython.final
cdef class Tenancy:
    """The `base` of an output that is left in its home. NumPy then makes every view of the output refer to it."""

    cdef readonly object base


def leased(cnp.ndarray home not None):
    """A view of a home, whose count of references tells whether anything still uses that memory."""
    cdef Tenancy lease = Tenancy.__new__(Tenancy)
    lease.base = home
    return view_under(lease, home)


cdef Tenancy lease_of(array):
    while type(array) is cnp.ndarray:
        array = cnp.get_array_base(<cnp.ndarray>array)
    return array if type(array) is Tenancy else None


def unleased(cnp.ndarray array not None):
    """The same array, in a form that can be held without keeping another program's output in use."""
    cdef Tenancy lease = lease_of(array)
    return array if lease is None else view_under(lease.base, array)


cdef inline void copy_block(cnp.ndarray destination, cnp.ndarray source) noexcept:
    memcpy(destination.data, source.data, cnp.PyArray_NBYTES(destination))


cdef object in_form(result, value, call):
    """A result in the form that was seen before, which later views count on."""
    if value.form is None:
        return result
    if type(result) is not cnp.ndarray and isinstance(result, np.generic):
        result = np.asarray(result)
    if has_form(result, value.form):
        return result
    if result.shape != value.form.shape:
        raise DependsOnValues(
            f"capture: the shape of {call.labels[0]}'s result depends on values. It was {value.form.shape} when "
            f"traced, and is now {result.shape}. Keep the shape fixed, as where() does, or use compile.{call.line}"
        )
    return laid_out(result, value.form, value.backend) if value.root is value else result


cdef tuple results_of(call, function, tuple operands, out):
    """Make a call in Python, and return a tuple with an entry for each of its results."""
    try:
        if type(function) is Accelerated:
            result = (<Accelerated>function).call(operands, None if out is None else {"out": out})
        else:
            result = function(*operands) if out is None else function(*operands, out=out)
    except (ValueError, TypeError, IndexError, OverflowError, MemoryError, NotImplementedError) as error:
        if call.backend is None:
            raise
        pairs = zip(operands, call.operands)
        tensors = [wrap(x, given.backend) for x, given in pairs if type(given) is Value and given.backend]
        raise explain(call.labels[-1], error, tuple(tensors)) from None
    return (out,) if out is not None else result if type(result) is tuple and call.is_tuple else (result,)


def _evaluate(call, tuple operands):
    out = empty_as(call.results[0].form, call.backend) if call.takes_out else None
    results = results_of(call, call.function, operands, out)
    return [None if value is None else in_form(result, value, call) for value, result in zip(call.results, results)]


def evaluate(call, tuple operands not None):
    """The results of a call that writes nothing."""
    return quietly(_evaluate, (call, operands), None)


@cython.final
cdef class Instruction:
    """One call of a plan. Values with no home are kept in a list of slots for the length of a run."""

    cdef readonly object call
    cdef readonly tuple operands, holes  # a hole is the position of an operand that has no home, and its slot
    cdef public Job job
    cdef public object prepare  # if it is set, it makes the job again whenever the operands are other objects
    cdef public object out  # for a call that takes one: a home, or else a slot, or else it is a new array
    cdef public Py_ssize_t out_slot
    cdef public tuple homes, slots  # for each result: its home or None, and its slot or -1
    cdef public tuple drops  # slots that are needed no more
    cdef object function
    cdef list results
    cdef bint takes_out

    def __cinit__(self, call, tuple operands not None, tuple holes not None):
        self.call, self.operands, self.holes, self.out_slot = call, operands, holes, -1
        self.function, self.results, self.takes_out = call.function, call.results, call.takes_out
        self.homes = self.slots = self.drops = ()

    cdef tuple filled(self, list slots):
        cdef Py_ssize_t i, next_hole = 0
        if not self.holes:
            return self.operands
        cdef tuple operands = PyTuple_New(len(self.operands))
        for i in range(len(operands)):
            if next_hole < len(self.holes) and <Py_ssize_t>(<tuple>self.holes[next_hole])[0] == i:
                put(operands, i, slots[<Py_ssize_t>(<tuple>self.holes[next_hole])[1]])
                next_hole += 1
            else:
                put(operands, i, self.operands[i])
        return operands

    cdef int run(self, list slots) except -1:
        cdef Py_ssize_t i
        if self.prepare is not None:
            for i, slot in self.holes:
                if self.operands[i] is not slots[slot]:
                    operands, self.job = self.filled(slots), None
                    self.job, self.operands = self.prepare(operands), operands
        if self.job is None or self.job.run() is None:
            self.run_in_python(slots)
        for i in self.drops:
            slots[i] = None
        return 0

    cdef int run_in_python(self, list slots) except -1:
        out = self.out if self.out_slot < 0 else slots[self.out_slot]
        if self.takes_out and out is None:
            out = empty_as(self.results[0].form, self.call.backend)
        cdef tuple results = results_of(self.call, self.function, self.filled(slots), out)
        cdef Py_ssize_t i, slot
        for i in range(len(self.slots)):
            slot, home, value = self.slots[i], self.homes[i], self.results[i]
            if slot >= 0:
                slots[slot] = out if out is not None else in_form(results[i], value, self.call)
            elif home is not None and out is None:
                copy_block(home, in_form(results[i], value, self.call))
        return 0


@cython.final
cdef class Itinerary:
    """`steady` and `staged` pair the slots of inputs with the array that each must be, or is copied to.

    Each of the `exports` is an output's slot or its home. `lent` pairs the places of those homes that are handed out
    as they are with their roots, and any other is copied.
    """

    cdef readonly list steady, staged, steps, lent
    cdef list exports, blanks
    cdef bytearray is_lent

    def __cinit__(self, Py_ssize_t slots, list steady, list staged, list steps, list exports, list lent):
        self.steady, self.staged, self.steps, self.exports, self.lent = steady, staged, steps, exports, lent
        self.blanks, self.is_lent = [None] * slots, bytearray(len(exports))
        for place, _ in lent:
            self.is_lent[place] = True

    def _run(self, list slots not None):
        cdef Py_ssize_t i
        cdef Instruction step
        for i, home in self.staged:
            if not has_form(slots[i], home):
                raise ValueError("an input is not of the form that was planned for")
            copy_block(home, slots[i])
        slots += self.blanks[len(slots):]
        for step in self.steps:
            if step.holes or step.job is None:
                step.run(slots)
            elif step.job.run() is None:
                step.run_in_python(slots)
        cdef list outputs = self.exports.copy()
        for i in range(len(outputs)):
            if type(outputs[i]) is int:
                outputs[i] = slots[outputs[i]]
            elif not self.is_lent[i]:
                outputs[i] = empty_as(self.exports[i], HOST)
                copy_block(outputs[i], self.exports[i])
        return outputs


@cython.final
cdef class Executable:
    """A graph, with the plan that suits how it is being used. One thread may run it at a time.

    The first plan hopes that small inputs stay where they are, and that the outputs are dropped before the next run.
    Where that proves wrong, `planner(graph, inputs, moving, kept)` makes another.
    """

    def __cinit__(self, graph, planner):
        self.graph, self.planner, self.moves, self.kept = graph, planner, {}, set()

    cpdef list run(self, list inputs):
        """The outputs, for inputs of the graph's forms. It takes the list over, to free each one after its last use."""
        if self.plan is None or self.is_outdated(inputs):
            self.plan, self.threads, self.instruction_set = None, threads_for(1e9), instruction_set()
            moving = {slot for slot, moves in self.moves.items() if moves >= MOST_MOVES}
            self.plan = <Itinerary?>quietly(self.planner, (self.graph, inputs, moving, self.kept), None)
        return quietly(self.plan._run, (inputs,), None)

    cdef bint is_outdated(self, list inputs) except -1:
        cdef Itinerary plan = <Itinerary>self.plan
        cdef bint outdated = self.threads != threads_for(1e9) or self.instruction_set != instruction_set()
        cdef Py_ssize_t place
        cdef tuple pair
        for pair in plan.steady:
            given, planned = inputs[<Py_ssize_t>pair[0]], <object>PyTuple_GET_ITEM(pair, 1)
            if given is not planned and (<cnp.ndarray?>given).data != (<cnp.ndarray?>planned).data:
                self.moves[pair[0]] = self.moves.get(pair[0], 0) + (MOST_MOVES if lease_of(given) is None else 1)
                outdated = True
        for pair in plan.lent:
            place = pair[0]
            if references(PyList_GET_ITEM(plan.exports, place)) > 1:
                self.kept.add(pair[1])
                outdated = True
        return outdated
