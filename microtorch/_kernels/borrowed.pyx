"""Other libraries' code on our threads: SciPy's LAPACK for each matrix of a batch, and Python for pieces of an array.

Their own pools stay idle meanwhile, because two pools spin against each other.
"""

import contextvars
import ctypes
from importlib import import_module

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer

from microtorch._kernels.arrays cimport MOST_AXES, round_up
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.runtime cimport TASKS_A_THREAD, run_tasks, threads_for

cnp.import_array()

cdef enum:
    MOST_ARGUMENTS = 16
    MOST_CALLERS = 64  # at once: OpenBLAS has buffers for no more

# Fortran takes every argument by address, and a routine does not notice further ones, so one type serves for all.
ctypedef void (*Fortran)(
    void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*
) noexcept nogil

cdef struct FortranArgument:
    char* data  # null for working space
    int number  # an integer's value, or a letter's
    Py_ssize_t offset  # of working space, within a worker's
    Py_ssize_t strides[MOST_AXES]

cdef struct FortranCalls:
    Fortran routine
    int rank, arity
    Py_ssize_t count, tasks, space_bytes
    Py_ssize_t batch[MOST_AXES]
    FortranArgument arguments[MOST_ARGUMENTS]
    char* scratch

cdef dict routines = {}
cdef int (*pool_size)() noexcept nogil
cdef void (*resize_pool)(int) noexcept nogil
cdef int callers = 0, usual_size = 1  # the GIL guards these


class Space(int):
    """Stands among a routine's arguments for so many bytes of working space."""


cdef int load() except -1:
    """Find the routines, and the controls of the pool of whichever BLAS SciPy is linked to."""
    global pool_size, resize_pool
    blas, lapack = import_module("scipy.linalg.cython_blas"), import_module("scipy.linalg.cython_lapack")
    library = ctypes.CDLL(blas.__file__)
    for names in (
        ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
        ("openblas_get_num_threads", "openblas_set_num_threads"),
        ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
    ):
        if hasattr(library, names[0]):
            getter, setter = [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]
            pool_size = <int (*)() noexcept nogil><size_t>getter
            resize_pool = <void (*)(int) noexcept nogil><size_t>setter
    routines.update(blas.__pyx_capi__ | lapack.__pyx_capi__)
    return 0


cdef void count_callers(int change) noexcept:
    """Keep the pool to one thread for as long as any call of ours lasts."""
    global callers, usual_size
    if pool_size != NULL and callers == 0:
        usual_size = pool_size()
    callers += change
    if usual_size > 1 and callers == (change > 0):
        resize_pool(1 if callers else usual_size)


cdef void fortran_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef FortranCalls* p = <FortranCalls*>state
    cdef char* a[MOST_ARGUMENTS]
    cdef Py_ssize_t item, rest
    cdef int i, axis
    for i in range(MOST_ARGUMENTS):
        a[i] = NULL
    for item in range(task * p.count // p.tasks, (task + 1) * p.count // p.tasks):
        for i in range(p.arity):
            a[i] = p.arguments[i].data
            if a[i] == NULL:
                a[i] = p.scratch + worker * p.space_bytes + p.arguments[i].offset
        rest = item
        for axis in range(p.rank - 1, -1, -1):
            for i in range(p.arity):
                a[i] += rest % p.batch[axis] * p.arguments[i].strides[axis]
            rest //= p.batch[axis]
        p.routine(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15])


cdef bint run_fortran(void* state, char* scratch, int threads) noexcept nogil:
    cdef FortranCalls* p = <FortranCalls*>state
    p.scratch = scratch
    run_tasks(fortran_task, p, p.tasks, threads)
    return True


def call_each(str name not None, tuple batch not None, double nanoseconds, *arguments):
    """Call a routine of LAPACK's or BLAS's for each element of a batch, where one call takes about so long.

    An argument is an integer, a letter, a `Space`, or an array. An array's leading axes broadcast to the batch, unless
    it has none, and the routine gets the address that they lead to. The caller answers for what lies beyond that.
    """
    if not routines:
        load()
    if len(arguments) > MOST_ARGUMENTS or len(batch) > MOST_AXES:
        raise ValueError(f"{name}: too many arguments or dimensions")
    cdef Job job = new_job(run_fortran, sizeof(FortranCalls), arguments)
    cdef FortranCalls* p = <FortranCalls*>job.state
    cdef FortranArgument* argument
    cdef cnp.ndarray array
    cdef int i, axis
    p.routine = <Fortran>PyCapsule_GetPointer(routines[name], PyCapsule_GetName(routines[name]))
    p.rank, p.arity, p.count, p.space_bytes = len(batch), len(arguments), 1, 0
    for axis in range(p.rank):
        p.batch[axis] = batch[axis]
        p.count *= p.batch[axis]
    for i, value in enumerate(arguments):
        argument, array = &p.arguments[i], value if type(value) is cnp.ndarray else None
        argument.data = <char*>&argument.number if array is None else array.data
        for axis in range(p.rank):
            argument.strides[axis] = 0
            if array is not None and axis < array.ndim and array.shape[axis] != 1:
                if array.shape[axis] != p.batch[axis]:
                    raise ValueError(f"{name}: {value.shape} does not broadcast to the batch {batch}")
                argument.strides[axis] = array.strides[axis]
        if type(value) is Space:
            argument.data, argument.offset = NULL, p.space_bytes
            p.space_bytes += round_up(value + 1, 64)
        elif type(value) is str:
            argument.data[0] = ord(value)
        elif array is None:
            argument.number = value
    job.threads = threads_for(p.count * nanoseconds)
    p.tasks = min(p.count, <Py_ssize_t>(TASKS_A_THREAD * job.threads), <Py_ssize_t>MOST_CALLERS)
    job.scratch_bytes = p.space_bytes * (job.threads if p.tasks > 1 else 1)
    count_callers(1)
    try:
        job.run()
    finally:
        count_callers(-1)


cdef void python_task(void* state, Py_ssize_t index, int _worker) noexcept with gil:
    function, pieces, context, errors = <tuple>state
    try:
        if not errors:
            context.copy().run(function, pieces[index])
    except BaseException as error:
        errors.append(error)


def share_out(function, pieces):
    """Call `function(piece)` for each piece, on our threads. It should spend its time in code that gives up the GIL."""
    cdef list errors = []
    cdef tuple state = (function, pieces, contextvars.copy_context(), errors)
    cdef Py_ssize_t count = len(pieces)
    with nogil:
        run_tasks(python_task, <void*>state, count, threads_for(1e9))
    if errors:
        raise errors.pop(0)
