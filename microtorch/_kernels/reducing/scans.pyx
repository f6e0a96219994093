"""Running sums and products, and the gradients of products. Each function prepares the reference's of its name."""

cimport numpy as cnp

from microtorch._kernels.elementwise.walks cimport BOOL, FLOAT64, is_float, storage_of
from microtorch._kernels.jobs cimport Job
from microtorch._kernels.reducing.lines cimport (
    ALONG_ONLY, BEST_ACROSS, EITHER_WAY, LineKernel, LineNeeds, LineWalk, has_float_lines, has_lines, line_job,
    new_lines,
)
from microtorch._kernels.runtime cimport instruction_set

cnp.import_array()


cdef extern from "reducing/scans.h" nogil:
    ctypedef struct ScanSettings:
        int multiplies, backwards

    ctypedef struct ScanKernels:
        LineKernel scan, cumprod_backward, prod_backward

    LineKernel scan_integers
    const ScanKernels* scan_kernels[3][2]


cdef inline const ScanKernels* kernels_for(cnp.ndarray x) noexcept:
    return scan_kernels[instruction_set()][storage_of(x) == FLOAT64]


cdef inline tuple like(cnp.ndarray x):
    return (new_lines(x, 0, x.shape[0], storage_of(x)),)


def scan(cnp.ndarray x not None, int axis, bint multiplies, bint backwards):
    if not has_lines(x, axis) or storage_of(x) == BOOL:
        return None
    cdef bint is_real = is_float(storage_of(x))
    cdef LineNeeds needs = LineNeeds(BEST_ACROSS if is_real else ALONG_ONLY, 0.5, sizeof(ScanSettings), 0, 0)
    cdef Job job = line_job(kernels_for(x).scan if is_real else scan_integers, (x,), like(x), axis, needs)
    (<ScanSettings*>(<LineWalk*>job.state).settings)[0] = ScanSettings(multiplies, backwards)
    return job


def cumprod_backward(cnp.ndarray grad not None, cnp.ndarray x not None, int axis):
    if not (has_float_lines(x, axis) and is_float(storage_of(grad)) and cnp.PyArray_SAMESHAPE(grad, x)):
        return None
    return line_job(kernels_for(x).cumprod_backward, (x, grad), like(x), axis, LineNeeds(ALONG_ONLY, 3, 0, 0, 0))


def prod_backward(cnp.ndarray grad not None, cnp.ndarray x not None, int axis):
    if not (has_float_lines(x, axis) and has_float_lines(grad, axis)):
        return None
    return line_job(kernels_for(x).prod_backward, (x, grad), like(x), axis, LineNeeds(EITHER_WAY, 0.5, 0, 0, 0))
