"""Jobs that must run before a kernel's own, such as the copies that give its operands the layout it needs."""

from functools import reduce

import numpy as np

from microtorch._kernels.jobs import Job
from microtorch.backends.common.arrays import Array
from microtorch.backends.cpu.elementwise import COPY


class Staging(list[Job]):
    def add(self, job: Job | None) -> Array:
        """Queue a job that cannot have been declined, and return the array that it will fill."""
        assert job is not None
        self.append(job)
        return job.result

    def contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else self.add(COPY(array, out=np.empty(array.shape, array.dtype)))

    def then(self, job: Job | None) -> Job | None:
        """One job for all of these and then the given one, whose result it has."""
        return reduce(Job.then, [*self, job]) if self and job is not None else job
