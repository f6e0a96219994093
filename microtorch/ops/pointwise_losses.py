"""Losses that compare an input with a target, element by element."""

import warnings

from microtorch.backends import Array, Backend
from microtorch.core.autocasting import autocast_raises
from microtorch.core.dtypes import finfo
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.activations import log_one_plus_exp
from microtorch.ops.arguments import check_floating, check_one_dtype, check_tensors
from microtorch.ops.comparison import where
from microtorch.ops.losses import reduced, reduction_of


def _error(op: str, input: Tensor, target: Tensor) -> Tensor:
    check_tensors(op, input=input, target=target)
    if input._shape != target._shape:
        warnings.warn(f"{op}: broadcasting a target of {target._shape} with an input of {input._shape}", stacklevel=4)
    return input - target


def _weighted(op: str, losses: Tensor, weight: Tensor | None, reduction: str, normalise: bool = True) -> Tensor:
    if weight is None:
        return reduced(losses, reduction)
    if weight._shape != losses._shape:
        raise ValueError(f"{op}: weight is {describe(weight)}, but the losses are {describe(losses)}")
    if normalise and reduction == "mean":
        return (losses * weight).sum() / weight.sum()
    return reduced(losses * weight, reduction)


@autocast_raises
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Return the squared error. With `weight`, a mean is divided by the sum of the weights."""
    reduction = reduction_of("mse_loss", size_average, reduce, reduction)
    return _weighted("mse_loss", _error("mse_loss", input, target) ** 2, weight, reduction)


@autocast_raises
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Return the absolute error. With `weight`, a mean is divided by the sum of the weights."""
    reduction = reduction_of("l1_loss", size_average, reduce, reduction)
    return _weighted("l1_loss", _error("l1_loss", input, target).abs(), weight, reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    inner = error.clamp(-delta, delta)
    return inner * (error - 0.5 * inner)


@autocast_raises
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Return half the squared error up to `delta`, and from there a straight line."""
    if not delta > 0:
        raise RuntimeError(f"huber_loss: delta must be positive, got {delta}")
    reduction = reduction_of("huber_loss", None, None, reduction)
    return _weighted("huber_loss", _huber(_error("huber_loss", input, target), delta), weight, reduction, False)


@autocast_raises
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """Return `huber_loss` with `delta = beta`, divided by `beta`."""
    if not beta >= 0:
        raise RuntimeError(f"smooth_l1_loss: beta must not be negative, got {beta}")
    reduction = reduction_of("smooth_l1_loss", size_average, reduce, reduction)
    error = _error("smooth_l1_loss", input, target)
    return reduced(_huber(error, beta) / beta if beta else error.abs(), reduction)


def _of_probabilities(backend: Backend, p: Array, y: Array) -> Array:
    backend.check_probabilities(p)
    backend.check_probabilities(y)
    return backend.binary_cross_entropy(p, y)


# The logarithms stop at -100 and the divisor at 1e-12, as PyTorch's do, so that a sure wrong answer stays finite.
_binary_cross_entropy = Primitive(
    "BinaryCrossEntropy",
    _of_probabilities,
    p=lambda grad, p, y: grad * (p - y) / (p * (1 - p)).clamp(min=max(1e-12, finfo(p.dtype).tiny)),
    y=lambda grad, p: grad * ((-p).log1p() - p.log()),
)


def _check_binary(op: str, input: Tensor, target: Tensor) -> None:
    check_floating(op, input)
    check_tensors(op, target=target)
    if input._shape != target._shape:
        raise ValueError(f"{op}: the target is {describe(target)}, but the input is {describe(input)}")


@autocast_raises
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return `-(target * log(input) + (1 - target) * log(1 - input))`, for probabilities."""
    _check_binary("binary_cross_entropy", input, target)
    check_one_dtype("binary_cross_entropy", input, target)
    reduction = reduction_of("binary_cross_entropy", size_average, reduce, reduction)
    losses = _binary_cross_entropy(input, target)
    return reduced(losses if weight is None else losses * weight.expand_as(input), reduction)


@autocast_raises
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Return `binary_cross_entropy` of `sigmoid(input)`, stably. `pos_weight` multiplies the positive targets' part."""
    _check_binary("binary_cross_entropy_with_logits", input, target)
    reduction = reduction_of("binary_cross_entropy_with_logits", size_average, reduce, reduction)
    surprise = log_one_plus_exp(-input)
    if pos_weight is not None:
        surprise = surprise * (1 + (pos_weight.expand_as(input) - 1) * target)
    losses = (1 - target) * input + surprise
    return reduced(losses if weight is None else losses * weight.expand_as(input), reduction)


@autocast_raises
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """Return `target * (log(target) - input)`, for log-probabilities `input`. "batchmean" gives the divergence."""
    check_floating("kl_div", input)
    check_floating("kl_div", target)
    reduction = reduction_of("kl_div", size_average, reduce, reduction, "batchmean")
    losses = target.exp() * (target - input) if log_target else target * (where(target == 0, 1, target).log() - input)
    return losses.sum() / (len(input) if input.ndim else 1) if reduction == "batchmean" else reduced(losses, reduction)
