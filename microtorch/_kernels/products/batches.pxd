from microtorch._kernels.jobs cimport Job

cdef bint plan_if_many(Job job) noexcept
