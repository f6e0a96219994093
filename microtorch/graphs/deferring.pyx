"""How `compile` works: calls are put off, and run together when a value is needed or the function returns.

A call can be put off once one of the same signature has been made, since the forms of its results are then known. The
calls that wait are a *stretch*. One that comes a second time is made a graph, and from then on its program runs.
"""

import os
from _thread import RLock

from microtorch.backends import CPU
from microtorch.core import attributes, dtypes
from microtorch.formulas import Formula
from microtorch.graphs.graph import LARGEST_KEPT, outcome_of, parts_of
from microtorch.graphs.lowering import Sighting

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport Py_TYPE
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t
from libc.string cimport memcmp

from microtorch.core.caching cimport is_on_loan
from microtorch.core.primitive cimport Primitive
from microtorch.core.signatures cimport Signature, add, add_literal, is_literal
from microtorch.core.tensor cimport Pending, Recorder, recorder, values_of
from microtorch.graphs.stretches cimport FormulaDebt, Known, Stretch, run_call_by_call

cnp.import_array()


cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject* value)

cdef enum:
    MOST_WORDS = 1 << 14  # in the wiring of a stretch, which is a few thousand calls
    NUMBERS = 2 * MOST_WORDS
    MOST_HELD = 32 << 20  # bytes of inputs. A stretch keeps them all alive, where eager mode might have freed some
    MOST_KNOWN = 4096  # signatures, and likewise stretches that have been seen once
    # Deferring costs a few microseconds for each stretch, which fusing two calls or preparing this many ahead repays.
    LEAST_JOBS = 16
    TRIAL = 48  # calls. A function that has gained nothing in a trial is eager until the next
    BETWEEN_TRIALS = 2048
    # Bytes in a function's plans, past four times the largest. One whose shapes vary more than that is left eager.
    MOST_PLANNED = 32 << 20
    JOB_BYTES = 4096

cdef object HOST = CPU, running = RLock()  # it is held while a stretch runs, which any thread may make it do
cdef tuple BY_ADDRESS = (type(None), bool, type(...), dtypes.dtype, attributes.memory_format, Formula, type(CPU))
cdef int32_t wiring[MOST_WORDS]  # for each call: the number of its signature, then that of each value that it reads
# A hash table of the numbers of the arrays from outside. An entry counts only if it was made in the present stretch.
cdef int32_t numbers[NUMBERS]
cdef Py_ssize_t stretch_of[NUMBERS]
cdef Py_ssize_t stretch_count = 1


cdef bint add_constant(Signature* s, value) except -1:
    """Return False for what could change. What is known by its address is kept alive by its signature's entry."""
    cdef Py_ssize_t word = 0
    if is_literal(value):
        return add_literal(s, value)
    if isinstance(value, tuple) or type(value) is slice:
        word = <Py_ssize_t>Py_TYPE(value)
        if not add(s, b"(", &word, 8):
            return False
        for item in (value.start, value.stop, value.step) if type(value) is slice else <tuple>value:
            if not add_constant(s, item):
                return False
        return add(s, b")", &word, 0)
    word = <Py_ssize_t><void*>value
    is_fixed = type(value) in BY_ADDRESS or isinstance(value, cnp.dtype) or hasattr(type(value), "never_changes")
    return is_fixed and add(s, b"@", &word, 8)


cdef bint add_array(Signature* s, cnp.ndarray x, bint writeable) noexcept:
    cdef int kind = cnp.PyArray_TYPE(x)
    return add(s, b"W" if writeable else b"R", &kind, 4) and add(s, b"n", x.shape, 8 * x.ndim) and (
        add(s, b"s", x.strides, 8 * x.ndim)
    )


@cython.final
cdef class Deferral(Recorder):
    """The recorder of one compiled function. Calling it with that function and its arguments runs them."""

    cdef dict known, stretches  # by their signatures and wirings
    cdef list by_number
    cdef Known last
    cdef Py_ssize_t planned, largest, calls
    cdef readonly bint pays
    cdef bint is_running, is_computing
    cdef readonly dict stops  # why each op that had to run at once did, by its name
    # The stretch that is waiting:
    cdef list values  # arrays from outside, floats and `Pending`s
    cdef Py_ssize_t words, held
    cdef bint writes_outside

    def __cinit__(self):
        self.defers, self.values = True, []
        self.forget()

    cdef forget(self):
        self.known, self.stretches, self.by_number, self.planned, self.stops = {}, {}, [], 0, {}
        self.last = None

    def __reduce__(self):
        return type(None), ()  # so a copy of a compiled module is not compiled, and a pickle names nothing of ours

    def __call__(self, function, /, *arguments, **keywords):
        self.calls = (self.calls + 1) % BETWEEN_TRIALS
        if self.planned > MOST_PLANNED + 4 * self.largest and recorder is not self:
            self.forget()
            self.pays, self.calls = False, TRIAL + 1
        if not (self.pays or self.calls <= TRIAL) or not self.start():
            return function(*arguments, **keywords)
        try:
            return function(*arguments, **keywords)
        finally:
            self.stop()

    def programs(self):
        """Each program, and how often it has run."""
        cdef Stretch stretch
        return [(stretch.program, stretch.runs) for stretch in self.stretches.values() if stretch.program is not None]

    cpdef stop(self):
        try:
            self.settle()
        finally:
            Recorder.stop(self)

    cpdef compute(self, operation, tuple arguments, tuple arrays, backend, tuple written):
        cdef Primitive primitive = <Primitive?>operation
        cdef Signature s
        cdef void* address = <void*>primitive
        cdef Py_ssize_t i
        _alive = self  # see `settle`
        if self.is_computing or recorder is not self or not Recorder.is_watching(self):
            return self.compute_now(primitive, arguments, arrays, backend, written, None)
        if backend is not HOST or primitive.moves:
            return self.compute_now(primitive, arguments, arrays, backend, written, "it is not on the CPU")
        if primitive.inspects or primitive.opaque or primitive.draws:
            reason = "it draws random numbers" if primitive.draws else "it reads or checks values"
            return self.compute_now(primitive, arguments, arrays, backend, written, reason)
        for x in arrays:
            if type(x) is Pending and (<Pending>x).debt is not None:
                arrays = tuple([self.worked_out(each, primitive.view or bool(written)) for each in arrays])
                break
        if self.is_running or self.words + len(arrays) >= MOST_WORDS or self.held > MOST_HELD:
            self.settle()
        if self.is_running:  # in this very thread, which a finaliser or a signal's handler has interrupted
            return self.compute_now(primitive, arguments, arrays, backend, written, None)

        s.length = 0
        add(&s, b"P", &address, 8)
        cdef bint fits = not primitive.labelled or add_constant(&s, arguments[0])
        for i in range(len(arrays)):
            x = arrays[i]
            if type(x) is Pending and (<Pending>x).array is None:
                fits &= add_array(&s, (<Pending>x).form, (<Pending>x).writeable) and self.is_waiting(x)
            elif type(x) is Pending or type(x) is cnp.ndarray:
                x = x if type(x) is cnp.ndarray else (<Pending>x).array
                if self.entry_for(x)[0] < 0 and is_on_loan(x):
                    reason = "NumPy can change an operand"
                    return self.compute_now(primitive, arguments, arrays, backend, written, reason)
                fits &= add_array(&s, x, cnp.PyArray_ISWRITEABLE(x)) and not primitive.creates
            elif type(x) is float and primitive.formula is not None:
                fits &= add(&s, b"F", &address, 0)
            else:
                fits &= add_constant(&s, x)
        if not fits or len(arrays) >= MOST_WORDS:
            if not primitive.creates:
                self.settle()  # it might call the user's code, or read arrays that are not its operands
            reason = "it takes more than dense tensors and plain values"
            return self.compute_now(primitive, arguments, arrays, backend, written, reason)
        cdef Known known = None if self.last is None else self.last.follower
        if known is None or len(known.signature) != s.length or memcmp(<char*>known.signature, s.text, s.length):
            known = self.known.get(signature := s.text[:s.length])
            if known is None:
                return self.learn(signature, primitive, arguments, arrays, written)
            if self.last is not None:
                self.last.follower = known
        self.last = known
        return self.put_off(known, arrays)

    cdef worked_out(self, operand, bint needs_its_memory):
        """For a debt, the call that computes it, made in this stretch and for this one use."""
        cdef FormulaDebt debt = (<Pending>operand).debt if type(operand) is Pending else None
        if debt is None:
            return operand
        if needs_its_memory or debt.array is not None or self.writes_outside:  # a write that waits would come first
            return values_of(operand)
        return self.compute(debt.primitive, debt.operands, debt.operands, HOST, ())

    cdef int32_t* entry_for(self, array) noexcept:
        """The place in `numbers` that has the number of an array from outside, or else has -1 and is free for it."""
        cdef size_t at = (<size_t><void*>array >> 4) * 2654435761u >> 8
        while True:
            at = (at + 1) % NUMBERS
            if stretch_of[at] != stretch_count:
                numbers[at] = -1
            if numbers[at] < 0 or PyList_GET_ITEM(self.values, numbers[at]) == <PyObject*>array:
                return &numbers[at]

    cdef bint is_waiting(self, Pending pending) noexcept:
        """False if it is left over from a stretch that failed."""
        return pending.number < len(self.values) and PyList_GET_ITEM(self.values, pending.number) == <PyObject*>pending

    cdef compute_now(self, Primitive primitive, tuple arguments, tuple arrays, backend, tuple written, reason):
        """What waits runs first if the order could matter."""
        if written or primitive.opaque or self.writes_outside:
            self.settle()
        cdef tuple given = tuple([values_of(x) for x in arrays])
        if reason is None:
            return primitive.compute(arguments, given, backend, written)
        self.stops[primitive.label(arguments)] = reason
        self.is_computing = True
        try:
            return primitive.compute(arguments, given, backend, written)
        finally:
            self.is_computing = False

    cdef learn(self, bytes signature, Primitive primitive, tuple arguments, tuple arrays, tuple written):
        """Make the first call of a signature, which also finds any fault in its shapes or settings."""
        result = self.compute_now(primitive, arguments, arrays, HOST, written, None)
        if len(self.known) >= MOST_KNOWN:
            self.settle()
            self.forget()
        given, parts = [values_of(x) for x in arrays], parts_of(result)
        cdef Known known = Known.__new__(Known)
        known.outcomes = [outcome_of(primitive, given, part) for part in parts]
        varying = (cnp.ndarray,) if primitive.formula is None else (cnp.ndarray, float)
        known.places = tuple([i for i, x in enumerate(given) if type(x) in varying])
        known.constants = tuple([None if i in known.places else x for i, x in enumerate(given)])
        skipped = len(arguments) - len(arrays)
        known.written = [i for i in known.places if any([arguments[i + skipped] is x for x in written])]
        known.primitive, known.is_tuple, label = primitive, type(result) is tuple, primitive.label(arguments)
        known.seen = Sighting(primitive, label, HOST, known.outcomes, known.is_tuple, known.written)
        # Which operand is written or returned can only be told if no array is there twice.
        are_distinct = len({id(given[i]) for i in known.places}) == len(known.places)
        shares = any([x is not None and x.source is not None for x in known.outcomes])
        is_clear = are_distinct or not (written or shares)
        if is_clear and all([part is None or type(part) is cnp.ndarray for part in parts]):
            self.known[signature], known.signature, known.number = known, signature, len(self.by_number)
            self.by_number.append(known)
        return result

    cdef put_off(self, Known known, tuple arrays):
        """Nothing may come between the wiring and the results, so this makes no container there: that can start gc."""
        cdef list parts = [] if known.is_tuple else None
        cdef int32_t* entry
        cdef Py_ssize_t place, at = self.words + 1
        for place in known.places:
            x = arrays[place]
            if type(x) is Pending and (<Pending>x).array is None:
                wiring[at] = (<Pending>x).number
            elif type(x) is float:
                wiring[at] = len(self.values)
                self.values.append(x)
            else:
                x = x if type(x) is cnp.ndarray else (<Pending>x).array
                entry = self.entry_for(x)
                if entry[0] < 0:
                    entry[0], stretch_of[entry - &numbers[0]] = len(self.values), stretch_count
                    self.values.append(x)
                    self.held += cnp.PyArray_NBYTES(<cnp.ndarray>x)
                wiring[at] = entry[0]
            at += 1
        wiring[self.words], self.words = known.number, at
        for place in known.written:
            self.writes_outside |= is_outside(arrays[place])
        if not known.is_tuple:
            return self.promised(<tuple>known.outcomes[0], arrays)
        for outcome in known.outcomes:
            parts.append(self.promised(<tuple>outcome, arrays))
        return tuple(parts)

    cdef promised(self, tuple outcome, tuple arrays):
        """What stands for one result, given its `Outcome`."""
        if outcome is None:
            return None
        form, place, is_source, writeable = outcome
        source = None if place is None else arrays[<Py_ssize_t>place]
        if is_source is True:
            return source
        cdef Pending pending = Pending.__new__(Pending)
        pending.form, pending.writeable, pending.number = <cnp.ndarray>form, writeable, len(self.values)
        if source is not None:
            pending.is_shared, pending.is_outside = True, is_outside(source)
        if type(source) is Pending:
            (<Pending>source).is_shared = True
        self.values.append(pending)
        return pending

    cpdef settle(self):
        global stretch_count
        if not (self.words or self.is_running):
            return
        _alive = self  # while another thread waits here, the compiled function may return and be deleted
        with running:
            if self.words and not self.is_running:
                self.is_running = True
                try:
                    self.run_stretch()
                finally:
                    self.values, self.words, self.held = [], 0, 0
                    self.is_running, self.writes_outside, stretch_count = False, False, stretch_count + 1

    cdef int run_stretch(self) except -1:
        cdef list values = self.values, wanted = []
        cdef Py_ssize_t i
        cdef PyObject* item
        for i in range(len(values)):
            item = PyList_GET_ITEM(values, i)
            if references(item) > 1 and type(<object>item) is Pending:  # so a tensor still holds it
                wanted.append(i)
        key = (<char*>wiring)[:self.words * sizeof(int32_t)], tuple(wanted)
        cdef Stretch stretch = self.stretches.get(key)
        if stretch is None:
            self.note_stretch(key)
        elif not stretch.fits(values):
            self.build(stretch, wanted)
        if stretch is None or stretch.program is None:
            return run_call_by_call(self.waiting_calls(), values, wanted)
        return stretch.run(values)

    cdef note_stretch(self, key):
        cdef Stretch stretch
        if len(self.stretches) >= MOST_KNOWN:
            self.stretches = {key: stretch for key, stretch in self.stretches.items() if stretch.program is not None}
        self.stretches[key] = Stretch(self.values)

    cdef build(self, Stretch stretch, list wanted):
        is_new = stretch.program is None
        stretch.build(self.waiting_calls(), self.values, wanted)
        calls, sizes = stretch.program.graph.calls, [x.form.nbytes for x in stretch.program.graph.values()]
        size = JOB_BYTES * len(calls) + sum([each for each in sizes if each <= LARGEST_KEPT])
        self.planned, self.largest = self.planned + size * is_new, max(self.largest, size)
        self.pays |= len(calls) >= LEAST_JOBS or any([len(call.labels) > 1 for call in calls])

    cdef list waiting_calls(self):
        """Each call's signature, and the numbers of its operands."""
        cdef list calls = []
        cdef Py_ssize_t at = 0, i
        cdef Known known
        while at < self.words:
            known = self.by_number[wiring[at]]
            calls.append((known, [wiring[at + 1 + i] for i in range(len(known.places))]))
            at += 1 + len(known.places)
        return calls


cdef inline bint is_outside(array) noexcept:
    return type(array) is not Pending or (<Pending>array).array is not None or (<Pending>array).is_outside


def _before_forking():
    if recorder is not None:
        recorder.settle()


def _after_forking():
    """A child that a compiled function starts, such as a data loader's worker, never returns from that function."""
    global running
    running = RLock()
    if recorder is not None:
        Recorder.stop(recorder)


os.register_at_fork(before=_before_forking, after_in_child=_after_forking)
