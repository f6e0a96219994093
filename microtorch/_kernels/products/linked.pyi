from microtorch._kernels.jobs import Job
from microtorch.backends.common.arrays import Array

def multiply(a: Array, a_index: Array, b: Array, b_index: Array, out: Array, out_index: Array) -> Job | None: ...
