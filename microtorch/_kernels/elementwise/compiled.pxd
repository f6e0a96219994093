cdef extern from "elementwise/plane.h" nogil:
    ctypedef struct Plane:
        char* data
        Py_ssize_t pitch, step

    ctypedef void (*FormulaKernel)(Py_ssize_t rows, Py_ssize_t columns, const Plane* planes) noexcept nogil
    ctypedef void (*HalfKernel)(Py_ssize_t, Py_ssize_t, const Plane*, int storage, unsigned wide) noexcept nogil

    ctypedef struct CompiledFormula:
        const char* name
        int arity, cost
        FormulaKernel run
        HalfKernel run_on_halves

cdef int number_of(str name) except -1
cdef const CompiledFormula* compiled_for(int real) noexcept nogil
