"""Layer, RMS, group and batch normalisation of float32 and float64 arrays shaped (samples, groups, planes, run).

Each sample's group is standardised by itself, or `across` the samples. Weight and bias hold one value for each
plane of each group, or one for each element of a run. Both functions return None if a group's squares are out of
the dtype's range, which takes rescaling that would slow every other input.
"""

import numpy as np

cimport numpy as cnp

from microtorch._kernels.arrays cimport ceil_div, new_array, real_type
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "reducing/normalization.h" nogil:
    ctypedef struct Group:
        Py_ssize_t planes, run, pitch, affine_step
        double eps
        int centred, elementwise
        const char* x
        const char* weight
        const char* bias
        const char* grad
        char* out
        char* mean
        char* variance
        char* weight_sums
        char* bias_sums

    ctypedef struct NormalizationKernels:
        int (*forward)(const Group*) noexcept nogil
        int (*backward)(const Group*) noexcept nogil

    const NormalizationKernels* normalization_kernels[3][2]

cdef enum:
    BLOCK = 32  # groups whose elementwise sums are gathered together, whatever the thread count

cdef struct Job:
    const NormalizationKernels* kernels
    Group first
    Py_ssize_t count, groups, itemsize
    Py_ssize_t block  # groups in a task
    Py_ssize_t sums  # elements of weight_sums and bias_sums for each task
    Py_ssize_t pitch, affine_pitch  # bytes from one group to the next
    bint declined  # tasks only ever set this, so they need no lock


cdef void groups_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef Job* job = <Job*>argument
    cdef const Group* first = &job.first
    cdef Group group = job.first
    cdef Py_ssize_t i, at, affine_at
    cdef bint done
    for i in range(task * job.block, min((task + 1) * job.block, job.count)):
        at, affine_at = i * job.pitch, i % job.groups * job.affine_pitch if job.groups > 1 else 0
        group.x, group.out, group.weight = first.x + at, first.out + at, first.weight + affine_at
        if first.grad == NULL:
            group.bias = first.bias + affine_at
            group.mean, group.variance = first.mean + i * job.itemsize, first.variance + i * job.itemsize
            done = job.kernels.forward(&group)
        else:
            group.grad = first.grad + at
            group.weight_sums = first.weight_sums + task * job.sums * job.itemsize
            group.bias_sums = first.bias_sums + task * job.sums * job.itemsize
            done = job.kernels.backward(&group)
        if not done:
            job.declined = True


cdef cnp.ndarray checked(cnp.ndarray array, cnp.ndarray like):
    if real_type(array) != real_type(like) or not cnp.PyArray_SAMESHAPE(array, like):
        raise ValueError("the operands' shapes or dtypes differ")
    return cnp.PyArray_GETCONTIGUOUS(array)


cdef cnp.ndarray start_job(Job* job, cnp.ndarray x, cnp.ndarray weight, bint across, bint centred, double eps):
    """Describe contiguous operands, and return the result's array."""
    if x.ndim != 4 or real_type(x) < 0 or real_type(weight) != real_type(x) or cnp.PyArray_SIZE(x) == 0:
        raise ValueError("expected float32 or float64 arrays that are not empty")
    cdef Py_ssize_t samples = x.shape[0], groups = x.shape[1], planes = x.shape[2], run = x.shape[3]
    cdef Group* group = &job.first
    group.elementwise = groups * planes == 1 and not across and cnp.PyArray_SIZE(weight) == run
    if (not group.elementwise and cnp.PyArray_SIZE(weight) != groups * planes) or (across and planes != 1):
        raise ValueError("the weight does not match the input")
    cdef cnp.ndarray out = new_array(4, <Py_ssize_t*>x.shape, x)
    group.x, group.weight, group.out, group.grad = x.data, weight.data, out.data, NULL
    group.eps, group.centred, group.run = eps, centred, run
    group.planes, group.pitch, group.affine_step = (samples, groups * run, 0) if across else (planes, run, 1)
    job.kernels, job.itemsize = normalization_kernels[instruction_set()][real_type(x)], cnp.PyArray_ITEMSIZE(x)
    job.count, job.groups = groups if across else samples * groups, groups
    job.pitch, job.affine_pitch = planes * run * job.itemsize, planes * job.itemsize
    job.block = min(<Py_ssize_t>BLOCK, ceil_div(samples, 8)) if group.elementwise else 1
    job.sums = run if group.elementwise else group.planes
    return out


cdef bint run_job(Job* job):
    job.declined = False
    cdef double nanoseconds = job.count * job.first.planes * (30 + job.first.run / 3.0)
    run_tasks(groups_task, job, ceil_div(job.count, job.block), threads_for(nanoseconds))
    return not job.declined


def forward(
    cnp.ndarray x not None, cnp.ndarray weight not None, cnp.ndarray bias not None, bint across, bint centred,
    double eps,
):
    """Return the result, and each group's mean and variance."""
    x, weight, bias = cnp.PyArray_GETCONTIGUOUS(x), cnp.PyArray_GETCONTIGUOUS(weight), checked(bias, weight)
    cdef Job job
    out = start_job(&job, x, weight, across, centred, eps)
    cdef cnp.ndarray mean = new_array(1, &job.count, x), variance = new_array(1, &job.count, x)
    job.first.bias, job.first.mean, job.first.variance = bias.data, mean.data, variance.data
    return (out, mean, variance) if run_job(&job) else None


def backward(
    cnp.ndarray grad not None, cnp.ndarray x not None, cnp.ndarray weight not None, bint across, bint centred,
    double eps,
):
    """Return the input's gradient, and (2, parts, weights) to sum along axis 1 for the weight's and the bias's."""
    grad, x, weight = checked(grad, x), cnp.PyArray_GETCONTIGUOUS(x), cnp.PyArray_GETCONTIGUOUS(weight)
    cdef Job job
    out = start_job(&job, x, weight, across, centred, eps)
    cdef cnp.ndarray sums = np.zeros((2, ceil_div(job.count, job.block), job.sums), (<object>x).dtype)
    job.first.grad, job.first.weight_sums, job.first.bias_sums = grad.data, sums.data, sums.data + sums.strides[0]
    if not run_job(&job):
        return None
    return out, sums.swapaxes(1, 2) if across else sums.reshape(2, -1, cnp.PyArray_SIZE(weight))
