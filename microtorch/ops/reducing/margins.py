"""Distances between vectors, and the losses that want one score or distance to beat another by a margin."""

from collections.abc import Callable
from functools import partial

from microtorch.core import dtypes
from microtorch.core.promotion import promote
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import broadcasts_to, check_floating, check_tensors, narrowed, widened
from microtorch.ops.elementwise.activations import logsigmoid
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.pointwise import require
from microtorch.ops.making.creation import arange
from microtorch.ops.moving.rearranging import pad
from microtorch.ops.reducing.losses import reduced, reduction_of
from microtorch.ops.reducing.ordering import searchsorted
from microtorch.ops.reducing.statistics import cdist


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """Return the norm of order `p` of `x1 - x2 + eps`, along the last dimension."""
    check_tensors("pairwise_distance", x1=x1, x2=x2)
    return (x1 - x2 + eps).norm(p, -1, keepdim)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    """Return the distance from each row of a matrix to each later row, as one vector."""
    check_floating("pdist", input)
    if input.ndim != 2 or not p >= 0:
        raise RuntimeError(f"pdist: expected a matrix and p >= 0, got {describe(input)} and {p}")
    rows, device = len(input), input.device
    numbers, lengths = arange(rows * (rows - 1) // 2, device=device), arange(rows - 1, -1, -1, device=device)
    row = searchsorted(lengths.cumsum(0), numbers, right=True)
    return cdist(input, input, p).take(numbers + (row + 1) * (row + 2) // 2)  # past what is not above the diagonal


def _check_ranks(op: str, **tensors: Tensor) -> None:
    check_tensors(op, **tensors)
    if len({x.ndim for x in tensors.values()}) > 1:
        raise RuntimeError(f"{op}: expected one rank, got {', '.join(map(describe, tensors.values()))}")


@composite("margin_ranking_loss")
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return `max(0, margin - target * (input1 - input2))`, for targets of 1 or -1."""
    _check_ranks("margin_ranking_loss", input1=input1, input2=input2, target=target)
    reduction = reduction_of("margin_ranking_loss", size_average, reduce, reduction)
    return reduced((margin - target * (input1 - input2)).clamp_min(0), reduction)


@composite("hinge_embedding_loss")
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return `input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    check_tensors("hinge_embedding_loss", input=input, target=target)
    reduction = reduction_of("hinge_embedding_loss", size_average, reduce, reduction)
    return reduced(where(target != -1, input, 0) + where(target != 1, (margin - input).clamp_min(0), 0), reduction)


@composite("cosine_embedding_loss")
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For each pair of rows, return `1 - cosine` if its target is 1, or `max(0, cosine - margin)` if it is -1."""
    op = "cosine_embedding_loss"
    check_tensors(op, input1=input1, input2=input2, target=target)
    if not 1 <= input1.ndim == input2.ndim == target.ndim + 1 <= 2:
        raise RuntimeError(f"{op}: expected a target for each row of {describe(input1)}, got {describe(target)}")
    input1, input2 = promote(op, input1, input2, floating=True)
    a, b = widened(input1), widened(input2)
    cosine = (a * b).sum(-1) / ((a.square().sum(-1) + 1e-12) * (b.square().sum(-1) + 1e-12)).sqrt()
    losses = where(target == 1, 1 - cosine, where(target == -1, (cosine - margin).clamp_min(0), 0))
    return narrowed(reduced(losses, reduction_of(op, size_average, reduce, reduction)), input1)


@composite("soft_margin_loss")
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """Return `log(1 + exp(-target * input))`, for targets of 1 or -1."""
    check_floating("soft_margin_loss", input)
    check_tensors("soft_margin_loss", target=target)
    if not broadcasts_to(target, input._shape):
        raise RuntimeError(f"soft_margin_loss: the target is {describe(target)}, but the input is {describe(input)}")
    reduction = reduction_of("soft_margin_loss", size_average, reduce, reduction)
    return narrowed(reduced(-logsigmoid(widened(input) * target), reduction), input)


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the binary cross-entropy of logits, as a mean over the classes, which are the last dimension."""
    check_floating("multilabel_soft_margin_loss", input)
    check_tensors("multilabel_soft_margin_loss", target=target)
    reduction = reduction_of("multilabel_soft_margin_loss", size_average, reduce, reduction)
    losses = -(target * logsigmoid(input) + (1 - target) * logsigmoid(-input))
    return reduced((losses if weight is None else losses * weight).mean(-1), reduction)


def _rows_of_scores(op: str, input: Tensor, target: Tensor, fits: Callable[[], bool]) -> Tensor:
    check_floating(op, input)
    check_tensors(op, target=target)
    if input.ndim > 2 or 0 in input._shape[-1:] or target.dtype is not dtypes.int64 or not fits():
        raise RuntimeError(
            f"{op}: expected (batch, classes) and int64 labels, got {describe(input)}, {describe(target)}"
        )
    return widened(input).view(*[1] * (2 - input.ndim), *input._shape)


@composite("multi_margin_loss")
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Sum `max(0, margin - input[label] + input[other]) ** p` over the other classes, and divide by the classes."""
    op = "multi_margin_loss"
    scores = _rows_of_scores(op, input, target, lambda: target.ndim < 2 and target.numel() == input.shape[:-1].numel())
    if p not in (1, 2):
        raise ValueError(f"{op}: p must be 1 or 2, got {p}")
    labels = target.reshape(len(scores), 1)
    require(op, (labels >= 0) & (labels < scores._shape[1]), f"labels below {scores._shape[1]}")
    losses = ((margin - scores.gather(1, labels) + scores).relu().scatter(1, labels, 0) ** p).mean(1)
    if weight is not None:
        if weight._shape != scores._shape[1:]:
            raise RuntimeError(f"{op}: expected a weight for each class of {describe(input)}, got {describe(weight)}")
        losses = losses * weight[labels.squeeze(1)]
    return narrowed(reduced(losses.view(target._shape), reduction_of(op, size_average, reduce, reduction)), input)


@composite("multilabel_margin_loss")
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """Sum `max(0, 1 - input[label] + input[other])` over the labels and the other classes, and divide by the classes.

    Each row of `target` lists its labels, up to the first -1.
    """
    op = "multilabel_margin_loss"
    scores = _rows_of_scores(
        op, input, target, lambda: target._shape == input._shape or target.numel() == input.numel() == 1
    )
    labels, classes = target.reshape(scores._shape), scores._shape[1]
    require(op, (labels >= -1) & (labels < classes), f"labels from -1 and below {classes}")
    listed = (labels < 0).cumsum(1) == 0
    times = scores.new_zeros(scores._shape).scatter_add(1, labels.clamp_min(0), listed.to(scores.dtype))
    # In sorted order, the labels that another class comes too close to are a run from the lowest, which a scan sums.
    lowered, order = (scores - 1).sort(1)
    beaten = searchsorted(lowered.detach(), scores.detach().contiguous())
    counts = times.gather(1, order)
    number, total = (
        pad(x.cumsum(1), (1, 0)).gather(1, beaten) for x in (counts, where(counts > 0, counts * lowered, 0))
    )
    losses = where((times == 0) & (number > 0), number * scores - total, 0).mean(1).view(input._shape[:-1])
    return narrowed(reduced(losses, reduction_of(op, size_average, reduce, reduction)), input)


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """Return `max(0, margin + d(anchor, positive) - d(anchor, negative))`, where `d` is `pairwise_distance` by default.

    With `swap`, the negative's distance is from the positive if that is closer.
    """
    op, distance = "triplet_margin_loss", distance_function or pairwise_distance
    _check_ranks(op, anchor=anchor, positive=positive, negative=negative)
    if not margin > 0:
        raise ValueError(f"{op}: margin must be positive, got {margin}")
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = far.minimum(distance(positive, negative))
    return reduced((margin + near - far).clamp_min(0), reduction_of(op, None, None, reduction))


@composite("triplet_margin_loss")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss`, with the `pairwise_distance` of order `p`."""
    distance, reduction = (
        partial(pairwise_distance, p=p, eps=eps),
        reduction_of("triplet_margin_loss", size_average, reduce, reduction),
    )
    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )
