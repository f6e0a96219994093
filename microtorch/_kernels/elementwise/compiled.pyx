"""The kernels that the build writes from microtorch/formulas. Chains and epilogues call them."""

from microtorch._kernels.runtime cimport instruction_set


cdef extern from "elementwise/formulas.h" nogil:
    const CompiledFormula* compiled_formulas[3][2]

cdef dict NUMBERS = {}
while compiled_formulas[0][0][<int>len(NUMBERS)].name != NULL:
    NUMBERS.setdefault(compiled_formulas[0][0][<int>len(NUMBERS)].name.decode(), len(NUMBERS))

NAMES = frozenset(NUMBERS)


cdef int number_of(str name) except -1:
    """A formula's place in the lists that `compiled_for` gives."""
    return NUMBERS[name]


cdef const CompiledFormula* compiled_for(int real) noexcept nogil:
    """Every formula's kernel for F32 or F64, on the instruction set in use."""
    return compiled_formulas[instruction_set()][real]
