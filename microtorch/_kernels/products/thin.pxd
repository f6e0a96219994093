from microtorch._kernels.jobs cimport Job

cdef enum:
    THIN_BYTES = 384  # of a job's context, which hold the plan

cdef bint plan_if_thin(Job job) noexcept
