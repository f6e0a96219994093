cimport numpy as cnp

from microtorch._kernels.jobs cimport Job

cdef enum:
    MOST_RANK = 12  # of a result: oneDNN's limit, which fused/checks.py enforces

cdef size_t epilogue_bytes() noexcept
cdef Job plan_with_epilogue(Job job, void* space, finish)
cdef Job copy_of(cnp.ndarray array, dtype)
