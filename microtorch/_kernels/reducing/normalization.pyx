"""Normalisation: of whole lines, and the small steps between the passes that normalise channels.

Batch, group and instance normalisation take a fold, for the statistics of each cell, and then a formula with a few
coefficients for each cell. A cell is one channel of one sample, or of all samples. A group is `planes` adjacent cells.
"""

cimport numpy as cnp
from libc.math cimport INFINITY, fabs, sqrt

from microtorch._kernels.arrays cimport MOST_AXES, ceil_div
from microtorch._kernels.elementwise.walks cimport FLOAT32, FLOAT64, is_float, storage_of
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.reducing.lines cimport (
    ALONG_ONLY, LineKernel, LineNeeds, LineWalk, data_of, has_float_lines, is_row_of, line_job, new_lines, new_stored,
    working_storage,
)
from microtorch._kernels.runtime cimport instruction_set

cnp.import_array()


cdef extern from "reducing/normalization.h" nogil:
    enum:
        MOST_STANDARDIZED

    ctypedef struct LayerSettings:
        const char* weight
        const char* bias
        char* sums
        double eps
        int centred

    ctypedef struct LayerKernels:
        LineKernel forward, backward

    const LayerKernels* layer_kernels[3][2]

cdef enum:
    LEAST_TASKS = 8  # so that even a few long lines are shared out
    WORTH_A_TASK = 1024  # elements, which take about as long as starting one

ctypedef fused Real:
    float
    double

cdef enum CellStepKind:
    POOLING, COEFFICIENTS, SLOPES

cdef struct CellStep:
    CellStepKind kind
    char* arrays[9]  # the inputs, then the results
    Py_ssize_t cells, channels, planes
    double eps, count
    bint is_double


cdef Job layer_job(tuple inputs, cnp.ndarray weight, cnp.ndarray bias, double eps, bint centred):
    cdef cnp.ndarray x = inputs[0]
    cdef int axis = x.ndim - 1, working = working_storage(storage_of(x))
    cdef bint backward = len(inputs) == 2
    if not has_float_lines(x, axis):
        return None
    for row in (weight, bias):
        if row is not None and not is_row_of(row, working, x.shape[axis]):
            return None
    cdef const LayerKernels* kernels = layer_kernels[instruction_set()][working == FLOAT64]
    # A task's lines add up in their own type towards the weight's gradient, so they are few, whatever the threads.
    cdef Py_ssize_t lines = ceil_div(cnp.PyArray_SIZE(x) // x.shape[axis], LEAST_TASKS)
    lines = min(<Py_ssize_t>MOST_STANDARDIZED, lines if lines * x.shape[axis] > WORTH_A_TASK else lines * LEAST_TASKS)
    cdef LineNeeds needs = LineNeeds(ALONG_ONLY, 0.7 if backward else 0.35, sizeof(LayerSettings), 0, lines)
    out = new_lines(x, axis, x.shape[axis], storage_of(x))
    cdef Job job = line_job(kernels.backward if backward else kernels.forward, inputs, (out,), axis, needs)
    (<LayerSettings*>(<LineWalk*>job.state).settings)[0] = LayerSettings(
        data_of(weight), data_of(bias), NULL, eps, centred
    )
    job.held = job.held, weight, bias
    return job


def normalize_lines(cnp.ndarray x not None, cnp.ndarray weight, cnp.ndarray bias, double eps, bint centred):
    """Prepare normalisation along the last axis. The weight and the bias are C-ordered, in the working type."""
    return layer_job((x,), weight, bias, eps, centred)


def normalize_lines_backward(
    cnp.ndarray grad not None, cnp.ndarray x not None, cnp.ndarray weight, double eps, bint centred
):
    """Prepare the input's gradient, and (parts, 2, length) to sum along axis 0 for the weight's and the bias's."""
    if not is_float(storage_of(grad)) or not cnp.PyArray_SAMESHAPE(grad, x):
        return None
    cdef Job job = layer_job((x, grad), weight, None, eps, centred)
    if job is None:
        return None
    cdef LineWalk* p = <LineWalk*>job.state
    cdef Py_ssize_t[3] shape = [p.tasks, 2, x.shape[x.ndim - 1]]
    cdef cnp.ndarray sums = new_stored(3, shape, x, working_storage(storage_of(x)))
    (<LayerSettings*>p.settings).sums = sums.data
    job.result, job.held = (job.result, sums), (job.held, sums)
    return job


cdef bint pool_cells(const CellStep* p, Real** arrays) noexcept nogil:
    cdef const Real* variances = arrays[0]
    cdef const Real* means = arrays[1]
    cdef const Real* rests = arrays[2]
    cdef Py_ssize_t group, cell, first
    cdef double rough, offset, variance, gap
    for group in range(p.cells // p.planes):
        first, rough, offset, variance = group * p.planes, 0, 0, 0
        for cell in range(first, first + p.planes):
            rough += <double>means[cell] - means[first]
        rough = means[first] + rough / p.planes
        for cell in range(first, first + p.planes):
            offset += (means[cell] - rough) + rests[cell]
        offset /= p.planes
        for cell in range(first, first + p.planes):
            gap = (means[cell] - rough) + rests[cell] - offset
            variance += variances[cell] + gap * gap
        arrays[3][group], arrays[4][group] = <Real>(variance / p.planes), <Real>(rough + offset)
        arrays[5][group] = <Real>((rough - arrays[4][group]) + offset)
    return True


cdef bint find_coefficients(const CellStep* p, Real** arrays) noexcept nogil:
    cdef const Real* weights = arrays[3]
    cdef const Real* biases = arrays[4]
    cdef Real* centres = arrays[5]
    cdef Real* factors = arrays[6]
    cdef Real* shifts = arrays[7]
    cdef Real* scales = arrays[8]
    cdef Py_ssize_t group, cell, channel = 0, planes = p.planes
    cdef double padded
    cdef Real mean, rest, scale, factor
    # The backward pass multiplies by the variance's inverse, which must leave room for the gradient's own size.
    cdef double bound = 1e150 if Real is double else 1e18
    for group in range(p.cells // planes):
        padded, mean, rest = arrays[0][group] + p.eps, arrays[1][group], arrays[2][group] if arrays[2] else 0
        if arrays[2] and not 1 / bound <= padded <= bound:
            return False
        scale = <Real>(1 / sqrt(padded))
        for cell in range(group * planes, (group + 1) * planes):
            factor = scale * weights[channel] if weights else scale
            centres[cell], factors[cell], scales[cell] = mean, factor, scale
            shifts[cell] = (biases[channel] if biases else 0) - (rest * factor if arrays[2] else 0)
            channel += 1
        channel = 0 if channel == p.channels else channel
    return True


cdef bint find_slopes(const CellStep* p, Real** arrays) noexcept nogil:
    cdef const Real* sums = arrays[0]
    cdef const Real* products = arrays[1]
    cdef const Real* factors = arrays[2]
    cdef Real* slopes = arrays[5]
    cdef Real* shifts = arrays[6]
    cdef Real* to_weights = arrays[7]
    cdef Py_ssize_t group, cell, planes = p.planes
    cdef double scale, rest, total, along, product, slope, shift, share = 1 / p.count
    for group in range(p.cells // planes):
        scale, rest, total, along = arrays[3][group * planes], arrays[4][group], 0, 0
        for cell in range(group * planes, (group + 1) * planes):
            product = (products[cell] - rest * sums[cell]) * scale
            total, along = total + <double>sums[cell] * factors[cell], along + product * factors[cell]
            to_weights[cell] = <Real>product
        slope = -along * scale * share
        shift = -total * share - rest * slope
        if not fabs(slope) < INFINITY:
            return False
        for cell in range(group * planes, (group + 1) * planes):
            slopes[cell], shifts[cell] = <Real>slope, <Real>shift
    return True


cdef bint run_cell_step(void* state, char* _scratch, int _threads) noexcept nogil:
    cdef CellStep* p = <CellStep*>state
    return take_step(p, <double**>p.arrays) if p.is_double else take_step(p, <float**>p.arrays)


cdef bint take_step(const CellStep* p, Real** arrays) noexcept nogil:
    if p.kind == POOLING:
        return pool_cells(p, arrays)
    return find_coefficients(p, arrays) if p.kind == COEFFICIENTS else find_slopes(p, arrays)


cdef Job cell_job(CellStepKind kind, tuple inputs, str sizes, int results, tuple shape, Py_ssize_t planes):
    """`sizes` has a letter for each input: it has an element for each cell (c), group (g) or channel (h).

    The cells have this shape, with the channels along its axis 1, and so do the results.
    """
    cdef cnp.ndarray like = inputs[0], array
    cdef int storage = storage_of(like), i
    cdef Py_ssize_t cells = 1, channels = shape[1]
    cdef Py_ssize_t extents[MOST_AXES]
    if len(shape) > MOST_AXES:
        return None
    for i in range(len(shape)):
        extents[i] = shape[i]
        cells *= extents[i]
    if (storage != FLOAT32 and storage != FLOAT64) or planes <= 0 or cells <= 0 or channels % planes:
        return None
    cdef Job job = new_job(run_cell_step, sizeof(CellStep), None)
    cdef CellStep* p = <CellStep*>job.state
    p.kind, p.cells, p.channels, p.planes, p.is_double = kind, cells, channels, planes, storage == FLOAT64
    for i in range(len(inputs)):
        array = inputs[i]
        if array is not None and not is_row_of(
            array, storage, cells if sizes[i] == "c" else cells // planes if sizes[i] == "g" else channels
        ):
            return None
        p.arrays[i] = data_of(array)
    outs = []
    for i in range(results):
        array = new_stored(len(shape), extents, like, storage)
        p.arrays[len(inputs) + i] = array.data
        outs.append(array)
    job.result, job.held = tuple(outs), (inputs, outs)
    return job


def pool(cnp.ndarray variance not None, cnp.ndarray mean not None, cnp.ndarray rest not None, Py_ssize_t planes):
    """Prepare what the backend's `variance` would give for groups, from what it gave for their cells."""
    cdef Py_ssize_t cells = cnp.PyArray_SIZE(variance)
    cdef Job job = cell_job(POOLING, (variance, mean, rest), "ccc", 3, (1, cells), planes)
    if job is not None:
        job.result = tuple([array[0, : cells // planes] for array in job.result])
    return job


def coefficients(
    cnp.ndarray variance not None, cnp.ndarray mean not None, cnp.ndarray rest, cnp.ndarray weight, cnp.ndarray bias,
    tuple shape not None, Py_ssize_t planes, double eps,
):
    """Prepare each cell's `centre`, `factor` and `shift` in `(x - centre) * factor + shift`, and its weightless factor.

    The statistics are those of groups. Without `rest` they are running ones, whose range needs no check.
    """
    cdef Job job = cell_job(COEFFICIENTS, (variance, mean, rest, weight, bias), "ggghh", 4, shape, planes)
    if job is not None:
        (<CellStep*>job.state).eps = eps
    return job


def slopes(
    cnp.ndarray sums not None, cnp.ndarray products not None, cnp.ndarray factor not None, cnp.ndarray scale not None,
    cnp.ndarray rest not None, Py_ssize_t planes, double count,
):
    """Prepare each cell's `slope` and `shift` in the gradient, `grad * factor + (x - centre) * slope + shift`.

    The third result is the cell's part in the weight's gradient. The inputs are from `gradient_sums` and
    `coefficients`, and `count` is the number of elements in a group.
    """
    cdef Job job = cell_job(SLOPES, (sums, products, factor, scale, rest), "ccccg", 3, (<object>sums).shape, planes)
    if job is not None:
        (<CellStep*>job.state).count = count
    return job
