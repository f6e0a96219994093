"""Softmax, `logsumexp` and the losses over classes. Each function prepares the reference's method of its name."""

cimport numpy as cnp
from libc.math cimport NAN
from libc.stdint cimport int64_t

from microtorch._kernels.elementwise.compiled cimport Plane
from microtorch._kernels.elementwise.walks cimport FLOAT64, INT64, is_float, storage_of, tile_kernels_for
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.reducing.lines cimport (
    EITHER_WAY, LineKernel, LineNeeds, LineWalk, data_of, has_float_lines, is_row_of, line_job, new_lines, new_stored,
    read_real, run_lines, working_storage, write_real,
)
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "reducing/softmax.h" nogil:
    ctypedef struct LabelSettings:
        const char* weights
        int64_t ignored
        double smoothing, total_weight, scale

    ctypedef struct SoftmaxKernels:
        LineKernel softmax[2]
        LineKernel softmax_backward[2]
        LineKernel logsumexp, logsumexp_backward, cross_entropy

    const SoftmaxKernels* softmax_kernels[3][2]

cdef enum:
    LABELS_IN_A_TASK = 4096  # which take a few microseconds

cdef struct LabelledLoss:
    LabelSettings settings
    const int64_t* labels
    char* losses  # one for each label, in the working type
    char* total  # or null, if they are not added up
    Py_ssize_t count, classes
    int storage, working
    bint mean

cdef struct Picking:  # for scores of shape (samples, classes, run)
    LabelledLoss loss
    const char* scores
    Py_ssize_t run
    Py_ssize_t strides[3]
    int64_t* places
    char* slopes


cdef inline const SoftmaxKernels* kernels_for(cnp.ndarray x) noexcept:
    return softmax_kernels[instruction_set()][storage_of(x) == FLOAT64]


cdef inline Job softmax_job(LineKernel kernel, tuple inputs, int axis, Py_ssize_t length):
    """The result is stored as the first input is. An exponential takes about half a nanosecond."""
    cdef cnp.ndarray out = new_lines(inputs[0], axis, length, storage_of(inputs[0]))
    return line_job(kernel, inputs, (out,), axis, LineNeeds(EITHER_WAY, 0.5, 0, 0, 0))


def softmax(cnp.ndarray x not None, int axis, bint log):
    return softmax_job(kernels_for(x).softmax[log], (x,), axis, x.shape[axis]) if has_float_lines(x, axis) else None


def softmax_backward(cnp.ndarray grad not None, cnp.ndarray result not None, int axis, bint log):
    if not (has_float_lines(result, axis) and is_float(storage_of(grad)) and cnp.PyArray_SAMESHAPE(grad, result)):
        return None
    return softmax_job(kernels_for(result).softmax_backward[log], (result, grad), axis, result.shape[axis])


def logsumexp(cnp.ndarray x not None, int axis, bint keepdims):
    if not has_float_lines(x, axis):
        return None
    return softmax_job(kernels_for(x).logsumexp, (x,), axis, 1 if keepdims else -1)


def logsumexp_backward(cnp.ndarray grad not None, cnp.ndarray x not None, int axis):
    if not (has_float_lines(x, axis) and has_float_lines(grad, axis)):
        return None
    return softmax_job(kernels_for(x).logsumexp_backward, (x, grad), axis, x.shape[axis])


cdef bint weigh_labels(LabelledLoss* p) noexcept nogil:
    """Set the scale and the total weight. Return whether each label is in range, or is ignored."""
    cdef const char* weights = p.settings.weights
    cdef const int64_t* labels = p.labels
    cdef int64_t label, ignored = p.settings.ignored
    cdef Py_ssize_t i, counted = 0, wrong = 0
    cdef bint is_double = p.working == FLOAT64
    cdef double divisor = 0
    for i in range(p.count):
        counted += labels[i] != ignored
        wrong += (labels[i] != ignored) & (<size_t>labels[i] >= <size_t>p.classes)
    p.settings.total_weight = 0 if weights else p.classes
    for i in range(p.classes if weights else 0):
        p.settings.total_weight += read_real(weights, i, is_double)
    for i in range(p.count if weights and p.mean else 0):
        label = labels[i]
        if label != ignored and <size_t>label < <size_t>p.classes:
            divisor += read_real(weights, label, is_double)
    p.settings.scale = 1 / (divisor if weights else counted) if p.mean else 1
    return not wrong


cdef void add_up(const LabelledLoss* p) noexcept nogil:
    cdef double total = 0 if 0 * p.settings.scale == 0 else NAN  # the mean of nothing
    if p.total != NULL:
        tile_kernels_for(p.working).sum_rows(&total, 0, Plane(p.losses, 0, 0), 1, p.count)
        tile_kernels_for(FLOAT64).narrow(p.total, <char*>&total, 1, p.storage)


cdef bint run_cross_entropy(void* state, char* scratch, int threads) noexcept nogil:
    cdef LabelledLoss* p = <LabelledLoss*>(<LineWalk*>state).settings
    if not weigh_labels(p):
        return False
    run_lines(state, scratch, threads)
    add_up(p)
    return True


cdef bint takes_labels(cnp.ndarray scores, cnp.ndarray labels, cnp.ndarray weight) noexcept:
    return (
        has_float_lines(scores, 1) and labels.ndim == scores.ndim - 1
        and is_row_of(labels, INT64, cnp.PyArray_SIZE(scores) // scores.shape[1])
        and (weight is None or is_row_of(weight, working_storage(storage_of(scores)), scores.shape[1]))
    )


cdef cnp.ndarray describe_loss(
    LabelledLoss* p, cnp.ndarray scores, cnp.ndarray labels, cnp.ndarray weight, cnp.ndarray losses, str reduction
):
    """Return the array that will hold the loss."""
    cdef cnp.ndarray loss = losses if reduction == "none" else new_stored(0, NULL, scores, storage_of(scores))
    p.settings.weights, p.labels, p.losses = data_of(weight), <int64_t*>labels.data, losses.data
    p.total, p.count, p.classes = data_of(None if loss is losses else loss), cnp.PyArray_SIZE(labels), scores.shape[1]
    p.storage, p.working, p.mean = storage_of(scores), working_storage(storage_of(scores)), reduction == "mean"
    return loss


def cross_entropy(
    cnp.ndarray logits not None, cnp.ndarray labels not None, cnp.ndarray weight, int64_t ignore_index,
    str reduction not None, double smoothing,
):
    """The labels are C-ordered int64, and so are the weights in the working type. It declines a label out of range."""
    if not takes_labels(logits, labels, weight):
        return None
    cdef int working = working_storage(storage_of(logits))
    cdef cnp.ndarray losses = new_lines(logits, 1, -1, storage_of(logits) if reduction == "none" else working)
    cdef cnp.ndarray slope = new_lines(logits, 1, logits.shape[1], working)
    cdef LineNeeds needs = LineNeeds(EITHER_WAY, 0.6, sizeof(LabelledLoss), 0, 0)
    cdef Job job = line_job(kernels_for(logits).cross_entropy, (logits, labels), (losses, slope), 1, needs)
    cdef LabelledLoss* p = <LabelledLoss*>(<LineWalk*>job.state).settings
    p.settings.ignored, p.settings.smoothing = ignore_index, smoothing
    loss = describe_loss(p, logits, labels, weight, losses, reduction)
    job.runner, job.result, job.held = run_cross_entropy, (loss, slope), (job.held, weight, loss)
    return job


cdef void picking_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef Picking p = (<Picking*>state)[0]
    cdef Py_ssize_t i, start = task * LABELS_IN_A_TASK, sample = start // p.run, place = start % p.run
    cdef bint is_double = p.loss.working == FLOAT64, counts
    cdef const char* picked
    cdef double slope, score
    cdef int64_t label
    for i in range(start, min(start + LABELS_IN_A_TASK, p.loss.count)):
        label = p.loss.labels[i]
        counts = label != p.loss.settings.ignored and <size_t>label < <size_t>p.loss.classes
        p.places[i], slope, score = label if counts else 0, 0, 0
        if counts:
            picked = p.scores + sample * p.strides[0] + label * p.strides[1] + place * p.strides[2]
            if p.loss.storage == p.loss.working:
                score = read_real(picked, 0, is_double)
            else:
                tile_kernels_for(FLOAT64).widen(<char*>&score, picked, 1, p.loss.storage)
            slope = -p.loss.settings.scale
            if p.loss.settings.weights:
                slope *= read_real(p.loss.settings.weights, label, is_double)
        write_real(p.slopes, i, is_double, slope)
        write_real(p.loss.losses, i, is_double, slope * score)
        place += 1
        if place == p.run:
            sample, place = sample + 1, 0


cdef bint run_picking(void* state, char* _scratch, int threads) noexcept nogil:
    cdef Picking* p = <Picking*>state
    if not weigh_labels(&p.loss):
        return False
    run_tasks(picking_task, p, (p.loss.count - 1) // LABELS_IN_A_TASK + 1, threads)
    add_up(&p.loss)
    return True


def nll_loss(
    cnp.ndarray logs not None, cnp.ndarray labels not None, cnp.ndarray weight, int64_t ignore_index,
    str reduction not None,
):
    """As `cross_entropy`, for two or three axes."""
    if logs.ndim > 3 or not takes_labels(logs, labels, weight) or labels.shape[0] != logs.shape[0]:
        return None
    cdef int working = working_storage(storage_of(logs)), d
    cdef cnp.ndarray losses = new_lines(logs, 1, -1, working), slopes = new_lines(logs, 1, -1, working)
    cdef cnp.ndarray places = new_lines(logs, 1, 1, INT64)
    cdef Job job = new_job(run_picking, sizeof(Picking), None)
    cdef Picking* p = <Picking*>job.state
    p.scores, p.run = logs.data, cnp.PyArray_SIZE(labels) // logs.shape[0]
    p.places, p.slopes = <int64_t*>places.data, slopes.data
    for d in range(3):
        p.strides[d] = logs.strides[d] if d < logs.ndim else 0
    p.loss.settings.ignored = ignore_index
    job.result = describe_loss(&p.loss, logs, labels, weight, losses, reduction), places, slopes
    job.held, job.threads = (logs, labels, weight, losses, job.result), threads_for(3.0 * p.loss.count)
    return job
