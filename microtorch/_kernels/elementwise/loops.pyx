"""NumPy's own inner loops, run tile by tile on our threads: for integers, booleans and complex numbers.

Compiling every formula for these types too would treble the package, and NumPy has the loops already.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_Check
from libc.string cimport memcpy

from microtorch._kernels.arrays cimport quotient
from microtorch._kernels.elementwise.compiled cimport Plane
from microtorch._kernels.elementwise.operands cimport clashes, is_flat, result_for
from microtorch._kernels.elementwise.walks cimport (
    BUFFER_BYTES, UNBUFFERED_TILE, Dimension, WalkTile, Walk, add_array, arrange, cut_into_tiles, locate_tile,
    move_plane, size_of, start_flat, start_walk,
)
from microtorch._kernels.jobs cimport Job, Preparer, new_job
from microtorch._kernels.runtime cimport TASKS_A_THREAD, run_tasks, threads_for

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    int PyArray_Pack(cnp.dtype dtype, void* item, object value) except -1

cdef extern from "numpy/ufuncobject.h":
    # From NumPy 2.5 on, `cnp.ufunc` lacks this field, and Cython would quietly read Python's attribute instead.
    ctypedef struct UfuncFields "PyUFuncObject":
        const char* types

cdef enum:
    MOST_ARRAYS = 4  # those of `where`, with its result

ctypedef void (*InnerLoop)(char**, const cnp.npy_intp*, const cnp.npy_intp*, void*) noexcept nogil

cdef struct Looping:  # followed by the walk's axes. Its last operand is the result
    Walk walk
    InnerLoop loop
    void* data  # the loop's last argument
    Py_ssize_t tasks
    char* scratch


cdef inline void select_each(char** arrays, Py_ssize_t count, const cnp.npy_intp* steps, size_t size) noexcept nogil:
    """Inlined with a constant size. The choice is an index, since a branch on a mask is mispredicted half the time."""
    cdef char* sources[2]
    cdef char* condition = arrays[0]
    cdef char* out = arrays[3]
    cdef Py_ssize_t apart[2]
    cdef Py_ssize_t i, chosen
    sources[0], sources[1], apart[0], apart[1] = arrays[2], arrays[1], steps[2], steps[1]
    for i in range(count):
        chosen = condition[i] != 0
        memcpy(out + i * size, sources[chosen] + i * apart[chosen], size)


cdef void select_loop(char** arrays, const cnp.npy_intp* count, const cnp.npy_intp* steps, void* _data) noexcept nogil:
    if steps[3] == 1:
        select_each(arrays, count[0], steps, 1)
    elif steps[3] == 4:
        select_each(arrays, count[0], steps, 4)
    elif steps[3] == 8:
        select_each(arrays, count[0], steps, 8)
    else:
        select_each(arrays, count[0], steps, steps[3])


cdef void loop_over(const Looping* p, const WalkTile* tile, char* scratch) noexcept nogil:
    """One call of the loop. An operand whose tile is not one run of memory goes through a buffer."""
    cdef char* arrays[MOST_ARRAYS]
    cdef cnp.npy_intp steps[MOST_ARRAYS]
    cdef cnp.npy_intp count = tile.rows * tile.columns, size = 0
    cdef int out = p.walk.operands - 1, i
    cdef Plane plane
    for i in range(out + 1):
        plane, size = tile.planes[i], p.walk.itemsize[i]
        arrays[i], steps[i] = plane.data, plane.step
        if (tile.rows > 1 and plane.pitch != tile.columns * plane.step) or not (
            plane.step == size or (plane.step == 0 and size > 1 and i < out)
        ):
            arrays[i], steps[i] = scratch + i * 2 * BUFFER_BYTES, size
            if i < out:
                move_plane(Plane(arrays[i], tile.columns * size, size), plane, tile.rows, tile.columns, size)
    p.loop(arrays, &count, steps, p.data)
    if arrays[out] != tile.planes[out].data:
        move_plane(tile.planes[out], Plane(arrays[out], tile.columns * size, size), tile.rows, tile.columns, size)


cdef void loop_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Looping* p = <Looping*>state
    cdef Py_ssize_t number
    cdef WalkTile tile
    for number in range(quotient(task * p.walk.tiles, p.tasks), quotient((task + 1) * p.walk.tiles, p.tasks)):
        locate_tile(&p.walk, number, &tile)
        loop_over(p, &tile, p.scratch + worker * MOST_ARRAYS * 2 * BUFFER_BYTES)


cdef bint run_looping(void* state, char* scratch, int threads) noexcept nogil:
    cdef Looping p = (<Looping*>state)[0]
    p.scratch = scratch
    run_tasks(loop_task, &p, p.tasks, threads)
    return True


cdef Job looping(InnerLoop loop, void* data, tuple arrays, cnp.dtype dtype, cnp.ndarray out, int cost):
    """A job for a loop whose results have this dtype. It takes `cost` times as long as an addition."""
    cdef bint fresh = out is None, direct
    cdef cnp.ndarray array
    cdef int widest = 1
    if fresh:
        out = result_for(arrays, dtype, False)
    elif not (cnp.PyArray_EquivTypes(out.descr, dtype) and cnp.PyArray_ISWRITEABLE(out)):
        return None
    cdef Job job = new_job(run_looping, sizeof(Looping) + (out.ndim + 2) * sizeof(Dimension), (arrays, out))
    cdef Looping* p = <Looping*>job.state
    p.loop, p.data, job.result = loop, data, out
    direct = is_flat(arrays, out)
    if direct:
        start_flat(&p.walk, <Dimension*>(p + 1), size_of(out))
    else:
        start_walk(&p.walk, <Dimension*>(p + 1), out.ndim, <Py_ssize_t*>out.shape)
    for array in (*arrays, out):
        if not cnp.PyArray_ISALIGNED(array) or not cnp.PyArray_ISNOTSWAPPED(array):
            return None
        add_array(&p.walk, array)
        widest = max(widest, <int>cnp.PyArray_ITEMSIZE(array))
        direct &= array.ndim > 0 or (array is not out and cnp.PyArray_ITEMSIZE(array) > 1)
    arrange(&p.walk, len(arrays))
    if not fresh and clashes(&p.walk):
        return None
    cut_into_tiles(&p.walk, UNBUFFERED_TILE if direct else 2 * BUFFER_BYTES // widest)
    job.threads = threads_for(p.walk.size * widest / 64.0 * (cost + 2))  # a nanosecond for each step on a cache line
    p.tasks = 1 if job.threads == 1 else TASKS_A_THREAD * job.threads
    job.scratch_bytes = 0 if direct else job.threads * MOST_ARRAYS * 2 * BUFFER_BYTES
    return job


cdef inline bint has_loops(int number) noexcept:
    return cnp.NPY_BOOL <= number <= cnp.NPY_DOUBLE or number == cnp.NPY_CFLOAT or number == cnp.NPY_CDOUBLE


cdef tuple as_arrays(tuple operands):
    """The operands as arrays of one type that is no real float. None unless they fit it as they are."""
    cdef cnp.ndarray like = None, held
    for x in operands:
        if type(x) is cnp.ndarray:
            if like is not None and not cnp.PyArray_EquivArrTypes(like, <cnp.ndarray>x):
                return None
            like = <cnp.ndarray>x
    if like is None or not has_loops(cnp.PyArray_TYPE(like)) or cnp.PyArray_ISFLOAT(like):
        return None
    cdef list arrays = []
    for x in operands:
        if type(x) is not cnp.ndarray:
            if not (
                type(x) is bool if cnp.PyArray_ISBOOL(like)
                else PyLong_Check(x) or (cnp.PyArray_ISCOMPLEX(like) and type(x) in (float, complex))
            ):
                return None
            held = cnp.PyArray_EMPTY(0, NULL, cnp.PyArray_TYPE(like), 0)
            try:
                PyArray_Pack(held.descr, held.data, x)
            except OverflowError:
                return None
            x = held
        arrays.append(x)
    return tuple(arrays)


@cython.final
cdef class UfuncLoop(Preparer):
    """Prepares one of NumPy's own ufuncs, for operands of one type."""

    cdef cnp.ufunc function
    cdef int cost
    cdef bint is_power

    def __cinit__(self, cnp.ufunc function not None, int cost):
        if function.nout != 1 or function.nargs > MOST_ARRAYS or (<object>function).signature is not None:
            raise ValueError(f"{function} is not an elementwise function with one result")
        self.function, self.cost, self.is_power = function, cost, function.__name__ == "power"

    cdef Job prepare(self, tuple operands, cnp.ndarray out):
        cdef tuple arrays = as_arrays(operands) if len(operands) == self.function.nin else None
        if arrays is None:
            return None
        cdef cnp.ndarray first = arrays[0]
        cdef int number = cnp.PyArray_TYPE(first), last = len(arrays), i
        # The loop for signed powers needs Python to refuse a negative exponent. The unsigned one gives the same bits.
        cdef bint as_unsigned = self.is_power and cnp.PyTypeNum_ISSIGNED(number)
        if as_unsigned and PyLong_Check(operands[1]) and operands[1] < 0:
            return None
        cdef const char* types = (<UfuncFields*>self.function).types
        for i in range(self.function.ntypes):
            if types[0] == types[last - 1] == number + as_unsigned and self.function.functions[i] != NULL:
                dtype = first.descr if as_unsigned else cnp.PyArray_DescrFromType(types[last])
                data = NULL if self.function.data == NULL else self.function.data[i]
                return looping(<InnerLoop><void*>self.function.functions[i], data, arrays, dtype, out, self.cost)
            types += last + 1
        return None


def where(condition, yes, no, cnp.ndarray out=None):
    cdef tuple values = as_arrays((yes, no))
    if values is None or type(condition) is not cnp.ndarray or not cnp.PyArray_ISBOOL(<cnp.ndarray>condition):
        return None
    return looping(select_loop, NULL, (condition, *values), (<cnp.ndarray>values[0]).descr, out, 8)
