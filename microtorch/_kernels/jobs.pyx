"""The one way to call a kernel: `prepare(arrays) -> Job | None`, then `job.run()`.

Preparing checks the arrays, chooses the kernel and allocates the result, and reads no element. It returns None to
decline arrays that it has no kernel for. Running needs neither Python nor the GIL, and may be repeated: a job computes
on whatever its arrays hold at the time. It too gives None to decline, where it meets values that it cannot take,
such as an index out of range. Either way the caller falls back on the reference form, which computes or explains.
"""

cimport cython
cimport numpy as cnp

from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.runtime cimport is_brief

cnp.import_array()

cdef Py_ssize_t runs = 0


def count_runs():
    """How many jobs have been run. A `prepare` that adds to this has looked at values, so its job is good only once."""
    return runs


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Job:
    """A kernel's call that is checked, planned and ready to run."""

    def __dealloc__(self):
        release(self.state)

    cdef bint run_alone(self) except -1:
        if self.runner == NULL:
            raise TypeError("a Job is made by a kernel's own function")
        cdef char* scratch = allocate(self.scratch_bytes) if self.scratch_bytes else NULL
        cdef bint done
        if is_brief(self.threads):
            done = self.runner(self.state, scratch, self.threads)
        else:
            with nogil:
                done = self.runner(self.state, scratch, self.threads)
        release(scratch)
        return done

    cpdef object run(self):
        """Do the work, and return `result`, or None if it was declined."""
        global runs
        runs += 1
        if not self.run_alone():
            return None
        if self.following is not None:
            for job in self.following:
                if not (<Job>job).run_alone():
                    return None
        return self.result

    cpdef Job then(self, Job other):
        """Add another job to run after this one, and take its result. Return this job, or None if `other` is."""
        if other is None:
            return None
        if self.following is None:
            self.following = []
        self.following.extend([other, *(other.following or ())])
        self.result = other.result
        return self


cdef Job new_job(Runner runner, size_t state_bytes, held):
    """A job on one thread and with no scratch space, whose `state` the caller fills in. It is not cleared first."""
    cdef Job job = Job.__new__(Job)
    job.runner, job.state, job.threads, job.held = runner, allocate(state_bytes), 1, held
    return job


cdef class Preparer:
    """A `prepare(*operands, out=None)` that is reached with no Python call, for the commonest of all kernels."""

    cdef Job prepare(self, tuple operands, cnp.ndarray out):
        return None

    def __call__(self, *operands, cnp.ndarray out=None):
        return self.prepare(operands, out)


@cython.final
cdef class Accelerated:
    """A backend's function: the job that `prepare` gives for the arguments, or else their `reference` form.

    Where the work depends on values, as the size of a sparse product does, `prepare` runs jobs and returns the result.
    """

    def __cinit__(self, prepare, reference):
        self.prepare, self.reference = prepare, reference

    def __call__(self, *arguments, **keywords):
        return self.call(arguments, keywords)

    cdef object call(self, tuple arguments, dict keywords):
        out = keywords.get("out") if keywords else None
        if isinstance(self.prepare, Preparer) and (not keywords or (len(keywords) == 1 and out is not None)):
            result = (<Preparer>self.prepare).prepare(arguments, out)
        else:
            result = self.prepare(*arguments, **keywords) if keywords else self.prepare(*arguments)
        result = (<Job>result).run() if type(result) is Job else result
        return self.reference(*arguments, **(keywords or {})) if result is None else result
