"""Several jobs as one, such as a kernel's own and the copies that give its operands the layout it needs."""

import numpy as np

from microtorch._kernels.jobs import Job
from microtorch.backends.common.arrays import Array
from microtorch.backends.cpu.elementwise import COPY


def in_turn(*jobs: Job | None) -> Job | None:
    """One job for them all, with the result of the last, unless any is declined."""
    first = jobs[0]
    for job in jobs[1:]:
        first = first and first.then(job)
    return first


class Staging(list[Job]):
    """Jobs that must run before a kernel's own."""

    def add(self, job: Job | None) -> Array:
        """Queue a job that cannot have been declined, and return the array that it will fill."""
        assert job is not None
        self.append(job)
        return job.result

    def contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else self.add(COPY(array, out=np.empty(array.shape, array.dtype)))

    def then(self, job: Job | None) -> Job | None:
        """One job for all of these and then the given one, whose result it has."""
        return in_turn(*self, job) if self else job
