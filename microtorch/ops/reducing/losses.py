"""Losses over classes, and the reductions that all losses share."""

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.ops.arguments import check_floating, check_tensors, narrowed, widened
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import arange


def reduction_of(op: str, size_average: bool | None, reduce: bool | None, reduction: str, *others: str) -> str:
    """The reduction asked for, in either PyTorch's present spelling or its older one."""
    if size_average is not None or reduce is not None:
        return "none" if reduce == 0 else "sum" if size_average == 0 else "mean"
    if reduction not in (known := ("mean", "sum", "none", *others)):
        raise ValueError(f"{op}: reduction must be one of {known}, not {reduction!r}")
    return reduction


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


def _fused(backend: Backend, logits: Array, labels: Array, ignore_index: int, reduction: str) -> tuple[Array, Array]:
    losses, slope = backend.cross_entropy(logits, labels, ignore_index, reduction == "mean")
    loss = losses if reduction == "none" else backend.sum(losses, (0,), False)
    return loss.astype(logits.dtype, copy=False), slope


_cross_entropy = Primitive("CrossEntropy", _fused, inspects=True)
_check_range = Primitive("CheckLabels", "check_labels(labels, classes, ignore_index)", labelled=True, inspects=True)


@_cross_entropy.gradient("logits")
def _(
    grad: Tensor, result: tuple[Tensor, Tensor], logits: Tensor, labels: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    slope = result[1]
    if is_grad_enabled():  # the kernel's slope has no history, so it gives way to its formula
        counts = (labels != ignore_index).unsqueeze(1)
        chosen = labels.unsqueeze(1) == arange(logits.shape[1], device=logits.device)
        slope = widened(logits).softmax(1) - chosen.to(slope.dtype)
        slope = where(counts, slope / counts.sum() if reduction == "mean" else slope, 0)
    return slope * (grad.unsqueeze(1) if reduction == "none" else grad)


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


def _as_rows(input: Tensor) -> Tensor:
    """A matrix with a row for each position and a column for each class."""
    if input.ndim <= 2:
        return input if input.ndim == 2 else input.unsqueeze(0)
    return input.permute(0, *range(2, input.ndim), 1).flatten(0, -2)


def _picked_loss(
    op: str,
    logs: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0,
) -> Tensor:
    """The negative log-likelihood of each row's label, mixed with that of a uniform one by `smoothing`.

    It is in float32 at least, since the sums of many losses and of their weights overflow 16-bit floats.
    """
    _check_range(op, labels, logs.shape[1], ignore_index)
    counts = labels != ignore_index
    labels = where(counts, labels, 0)
    picked, weight = widened(logs[arange(len(labels), device=logs.device), labels]), widened(weight)
    weights = counts.to(picked.dtype) if weight is None else weight[labels] * counts
    losses = -picked * weights
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * (logs if weight is None else logs * weight).mean(1)
    losses = where(counts, losses, 0)
    return losses.sum() / weights.sum() if reduction == "mean" else reduced(losses, reduction)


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
    fuses = weight is None and not label_smoothing and 0 not in shape
    if fuses and len(shape) == 2 and target._shape == shape[:1] and target.dtype is dtypes.int64:
        return _cross_entropy(input, target, ignore_index, reduction)[0]
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"cross_entropy: label_smoothing must be between 0 and 1, got {label_smoothing}")

    if target._shape == shape and shape and target.dtype.is_floating_point:
        _check_class_weights("cross_entropy", input, weight)
        if ignore_index >= 0:
            raise RuntimeError(f"cross_entropy: ignore_index={ignore_index} needs labels, not probabilities")
        logs, shares = widened(_as_rows(input)).log_softmax(1), widened(_as_rows(target))
        if label_smoothing:
            shares = (1 - label_smoothing) * shares + label_smoothing / logs.shape[1]
        loss = reduced(-(logs * (shares if weight is None else shares * weight)).sum(1), reduction)
        loss = loss.to(dtypes.promote_types(input.dtype, target.dtype))
    else:
        _check_labels("cross_entropy", input, target, weight)
        rows, labels = _as_rows(input), target.long().flatten()
        if fuses:
            loss = _cross_entropy(rows, labels, ignore_index, reduction)[0]
        else:
            logs = widened(rows).log_softmax(1)
            loss = _picked_loss("cross_entropy", logs, labels, weight, ignore_index, reduction, label_smoothing)
            loss = narrowed(loss, input)
    return loss.view(shape[:1] + shape[2:] if len(shape) > 1 else ()) if reduction == "none" else loss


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
    check_tensors("nll_loss", target=target)
    reduction = reduction_of("nll_loss", size_average, reduce, reduction)
    _check_labels("nll_loss", input, target, weight)
    loss = _picked_loss("nll_loss", _as_rows(input), target.long().flatten(), weight, ignore_index, reduction)
    return narrowed(loss.view(target._shape if input.ndim > 1 else ()) if reduction == "none" else loss, input)
