"""Losses over classes, and the reductions that all losses share."""

import math

from microtorch.backends.common.reducing import channel_shape
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.formulas import arithmetic
from microtorch.ops.arguments import Shape, check_floating, check_tensors, narrowed, widened
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.primitives import sum_of
from microtorch.ops.moving.mutation import is_differentiated
from microtorch.ops.recomputation import composed_gradients


def reduction_of(op: str, size_average: bool | None, reduce: bool | None, reduction: str, *others: str) -> str:
    """The reduction asked for, in either PyTorch's present spelling or its older one."""
    if size_average is not None or reduce is not None:
        return "none" if reduce == 0 else "sum" if size_average == 0 else "mean"
    if reduction not in (known := ("mean", "sum", "none", *others)):
        raise ValueError(f"{op}: reduction must be one of {known}, not {reduction!r}")
    return reduction


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


# The results after the loss are what its gradient is made from.
_cross_entropy = Primitive(
    "CrossEntropy", "cross_entropy(logits, labels, weight, ignore_index, reduction, smoothing)", inspects=True
)
_nll_loss = Primitive("NllLoss", "nll_loss(logs, labels, weight, ignore_index, reduction)", inspects=True)
_check_range = Primitive("CheckLabels", "check_labels(labels, classes, ignore_index)", labelled=True, inspects=True)


@_cross_entropy.gradient("logits")
def _(
    grad: Tensor,
    extras: tuple[Tensor],
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor | None:
    if not is_grad_enabled():
        return extras[0] * (grad.unsqueeze(1) if reduction == "none" else grad)

    def composed(x: Tensor) -> list[Tensor]:  # the kernel's gradient has no history
        return [_picked_loss(widened(x).log_softmax(1), labels, weight, ignore_index, reduction, smoothing)]

    return composed_gradients(composed, [logits], [widened(grad)], [True])[0]


@_nll_loss.gradient("logs")
def _(grad: Tensor, extras: tuple[Tensor, Tensor], logs_shape: Shape) -> Tensor:
    places, slopes = extras
    values = (slopes * grad).to(grad.dtype)
    zeros = values.new_zeros(logs_shape)
    return zeros.scatter_(1, places, values.unsqueeze(1)) if zeros.numel() else zeros


def _check_labels(op: str, input: Tensor, target: Tensor, weight: Tensor | None) -> None:
    """`input` has its classes along axis 1, or is one row; `target` has a label for each of its other positions."""
    if input.ndim > 1 and target.ndim and input._shape[0] != target._shape[0]:
        raise ValueError(f"{op}: the batch sizes differ, in input {describe(input)} and target {describe(target)}")
    expected = input._shape[:1] + input._shape[2:] if input.ndim > 1 else (1,) * min(target.ndim, 1)
    if not input.ndim or target._shape != expected or target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(
            f"{op}: expected an int64 target of shape {expected} for {describe(input)}, got {describe(target)}"
        )
    _check_class_weights(op, input, weight)


def _check_class_weights(op: str, input: Tensor, weight: Tensor | None) -> None:
    if weight is None:
        return
    check_tensors(op, weight=weight)
    if weight._shape != (input._shape[input.ndim > 1],) or weight.dtype is not input.dtype:
        raise RuntimeError(f"{op}: expected a weight for each class of {describe(input)}, got {describe(weight)}")


def _picked_loss(
    logs: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """The negative log-likelihood of each label, mixed with that of a uniform one by `smoothing`, out of other ops.

    `logs` is in float32 at least, since the sums of many losses and of their weights overflow 16-bit floats.
    """
    counts, weight = labels != ignore_index, widened(weight)
    labels = where(counts, labels, 0)
    weights = counts.to(logs.dtype) if weight is None else weight[labels] * counts
    losses = -logs.gather(1, labels.unsqueeze(1)).squeeze(1) * weights
    if smoothing:
        weighted = logs if weight is None else logs * weight.view(channel_shape(logs._shape))
        losses = (1 - smoothing) * losses - smoothing * weighted.mean(1)
    losses = where(counts, losses, 0)
    return losses.sum() / weights.sum() if reduction == "mean" else reduced(losses, reduction)


def _labelled_loss(
    op: str, input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """Either loss, from scores with two or three axes."""
    _check_labels(op, input, target, weight)
    scores, labels, rank = input, target if target.dtype is dtypes.int64 else target.long(), input.ndim
    if rank not in (2, 3):
        scores, labels = (scores.unsqueeze(0), labels.view(1)) if rank == 1 else (scores.flatten(2), labels.flatten(1))
    if weight is not None and is_differentiated(weight):
        _check_range(op, labels, scores._shape[1], ignore_index)
        logs = widened(scores) if op == "nll_loss" else widened(scores).log_softmax(1)
        loss = _picked_loss(logs, labels, weight, ignore_index, reduction, smoothing)
    elif op == "nll_loss":
        loss = _nll_loss(scores, labels, weight, ignore_index, reduction)[0]
    else:
        loss = _cross_entropy(scores, labels, weight, ignore_index, reduction, smoothing)[0]
    if reduction == "none" and rank not in (2, 3):
        loss = loss.view(target._shape if rank > 1 else ())
    return narrowed(loss, input)


def _soft_loss(input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, smoothing: float) -> Tensor:
    axis, shape, shares = min(input.ndim - 1, 1), input._shape, widened(target)
    if smoothing:
        shares = (1 - smoothing) * shares + smoothing / shape[axis]
    if weight is not None:
        shares = shares * weight.view(shape[axis], *[1] * (len(shape) - axis - 1))
    axes = (axis,) if reduction == "none" else tuple(range(len(shape)))
    count = math.prod(shape[:axis] + shape[axis + 1 :]) if reduction == "mean" else 1
    loss = sum_of(arithmetic.mul)(axes, False, -count, widened(input).log_softmax(axis), shares)
    return loss.to(dtypes.promote_types(input.dtype, target.dtype))


@remembered
@composite("cross_entropy")
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross-entropy of logits `(N, C, ...)` with labels `(N, ...)` or probabilities `(N, C, ...)`."""
    check_floating("cross_entropy", input)
    if not isinstance(target, Tensor):
        check_tensors("cross_entropy", target=target)
    reduction = reduction_of("cross_entropy", size_average, reduce, reduction)
    shape = input._shape
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"cross_entropy: label_smoothing must be between 0 and 1, got {label_smoothing}")
    if weight is None and len(shape) == 2 and target._shape == shape[:1] and target.dtype is dtypes.int64:
        return _cross_entropy(input, target, None, ignore_index, reduction, label_smoothing)[0]
    if not (target._shape == shape and shape and target.dtype.is_floating_point):
        return _labelled_loss("cross_entropy", input, target, weight, ignore_index, reduction, label_smoothing)
    _check_class_weights("cross_entropy", input, weight)
    if ignore_index >= 0:
        raise RuntimeError(f"cross_entropy: ignore_index={ignore_index} needs labels, not probabilities")
    return _soft_loss(input, target, weight, reduction, label_smoothing)


@remembered
@composite("nll_loss")
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return minus the log-probability, from `input` `(N, C, ...)`, of each label in `target` `(N, ...)`."""
    check_floating("nll_loss", input)
    if not isinstance(target, Tensor):
        check_tensors("nll_loss", target=target)
    reduction = reduction_of("nll_loss", size_average, reduce, reduction)
    return _labelled_loss("nll_loss", input, target, weight, ignore_index, reduction, 0)
