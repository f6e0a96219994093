"""Running the calls that `compile` has put off: one by one, or as a graph.

A *call* here is its signature's entry and the numbers of its operands. Those count through a list of *values*: arrays
from outside, floats, and a `Pending` for each result. The values that some tensor still holds are *wanted*.
"""

from microtorch.backends import CPU
from microtorch.graphs.graph import Graph, Value, parts_of
from microtorch.graphs.lowering import add_call
from microtorch.graphs.passes import optimized
from microtorch.graphs.planning import plan
from microtorch.graphs.recomputing import derivations, primitive_for

cimport cython
cimport numpy as cnp

from microtorch.core.caching cimport note_write
from microtorch.core.computing cimport explain, quietly
from microtorch.core.debts cimport Debt, pay_debts_on
from microtorch.core.tensor cimport Pending, values_of
from microtorch.graphs.executor cimport Executable
from microtorch.graphs.forms cimport blank, laid_out

cnp.import_array()

cdef object HOST = CPU


@cython.final
cdef class Known:
    """What the calls of one signature do."""

    cdef tuple filled(self, list values):
        cdef list operands = list(self.constants)
        for place, value in zip(self.places, values):
            operands[place] = value
        return tuple(operands)


@cython.final
@cython.no_gc
cdef class FormulaDebt(Debt):
    """A value of a stretch, left as a formula of arrays."""

    cdef object compute(self):
        self.stretch.asked_for.add(self.number)
        self.stretch.is_outdated = True
        return laid_out(self.primitive.compute((), self.operands, HOST, ()), self.form, HOST)


@cython.final
cdef class Stretch:
    """Calls that have been put off together before."""

    def __cinit__(self, list values not None):
        self.numbers, self.asked_for = {i: x for i, x in enumerate(values) if type(x) is float}, set()

    cdef bint fits(self, list values) except -1:
        return self.program is not None and not self.is_outdated and has_numbers(values, self.numbers)

    cdef int build(self, list calls, list values, list wanted) except -1:
        """Floats that have been the same each time are constants of the graph, and the others are inputs."""
        cdef Known known
        self.numbers = {i: x for i, x in self.numbers.items() if has_numbers(values, {i: x})}
        graph, nodes = Graph(), list(values)
        inputs = [i for i, x in enumerate(values) if type(x) is not Pending and i not in self.numbers]
        for i in inputs:
            is_number = type(values[i]) is float
            nodes[i] = graph.add_input(None, None) if is_number else graph.add_input(blank(values[i]), HOST)
        made = iter([i for i, x in enumerate(values) if type(x) is Pending])
        for known, reads in calls:
            results = add_call(graph, known.seen, known.filled([nodes[i] for i in reads]))
            for outcome, result in zip(known.outcomes, results):
                if outcome is not None and not outcome.is_source:
                    nodes[next(made)] = result
        graph.outputs = [nodes[i] for i in wanted]
        number_of = {x: i for i, x in enumerate(nodes) if type(x) is Value}
        derived = derivations(graph, [nodes[i] for i in self.asked_for])
        self.owed = [
            (i, primitive_for(derived[nodes[i]].formula), [number_of[x] for x in derived[nodes[i]].leaves])
            for i in wanted if nodes[i] in derived and all([x in number_of for x in derived[nodes[i]].leaves])
        ]
        relied_on = [i for _, _, operands in self.owed for i in operands if type(values[i]) is Pending]
        self.outputs = sorted({*wanted, *relied_on} - {i for i, _, _ in self.owed})
        graph.outputs, self.is_outdated = [nodes[i] for i in self.outputs], False
        written = {x.root for call in graph.calls for x in call.written}
        self.inputs, self.written = inputs, [i for i in inputs if nodes[i] in written]
        self.program = Executable(optimized(graph), plan)
        return 0

    cdef int run(self, list values) except -1:
        cdef Py_ssize_t i
        cdef FormulaDebt debt
        for i in self.written:
            pay_debts_on(values[i])
            note_write(values[i])
        cdef list inputs = [values[i] for i in self.inputs], pendings = [values[i] for i in self.outputs]
        cdef list owed = [(values[i], [values[j] for j in operands]) for i, _, operands in self.owed]
        values.clear()
        self.runs += 1
        cdef list outputs = self.program.run(inputs)
        for i in range(len(pendings)):
            (<Pending>pendings[i]).array = outputs[i]
        for i in range(len(owed)):
            pending, operands = owed[i]
            debt = FormulaDebt.__new__(FormulaDebt)
            debt.number, debt.primitive, _ = self.owed[i]
            debt.operands, debt.form = tuple([values_of(x) for x in operands]), (<Pending>pending).form
            debt.stretch = self
            for x in debt.operands:
                debt.rely_on(x)
            (<Pending>pending).debt = debt
        return 0


cdef int run_call_by_call(list calls, list values, list wanted) except -1:
    cdef Known known
    cdef list pendings = [values[i] for i in wanted]
    made = iter([i for i, x in enumerate(values) if type(x) is Pending])
    last_uses = {i: at for at, (_, reads) in enumerate(calls) for i in reads} | dict.fromkeys(wanted, -1)
    for at, (known, reads) in enumerate(calls):
        operands = known.filled([values[i] for i in reads])
        for i in known.written:
            pay_debts_on(operands[i])
            note_write(operands[i])
        out = {"out": operands[known.written[0]]} if known.written and known.primitive.formula is not None else None
        try:
            parts = parts_of(quietly(known.primitive.function_on(HOST), operands, out))
        except (ValueError, MemoryError) as error:
            raise explain(known.seen.label, error, ()) from None
        for outcome, part in zip(known.outcomes, parts):
            if outcome is not None and not outcome.is_source:
                i = next(made)
                values[i] = laid_out(part, outcome.form, HOST) if i in last_uses else None
        operands = parts = part = None
        for i in reads:
            if last_uses[i] == at:
                values[i] = None
    for pending, i in zip(pendings, wanted):
        (<Pending>pending).array = values[i]
    return 0


cdef bint has_numbers(list values, dict expected) except -1:
    """Their bits are compared, which tells 0.0 from -0.0 and finds a NaN equal to itself."""
    cdef double a, b
    for i, x in expected.items():
        a, b = values[i], x
        if (<long long*>&a)[0] != (<long long*>&b)[0]:
            return False
    return True
