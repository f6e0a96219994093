"""Losses that compare an input with a target, element by element."""

import math
import warnings
from functools import cache
from typing import Any

from microtorch.core.attributes import layout
from microtorch.core.dtypes import finfo
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote, result_type
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import Formula, losses as formulas
from microtorch.formulas.arithmetic import maximum, where
from microtorch.formulas.elementary import exp, log, square
from microtorch.formulas.formula import define
from microtorch.ops.arguments import broadcasts_to, check_floating, check_one_dtype, check_real, check_tensors, widened
from microtorch.ops.elementwise.pointwise import require
from microtorch.ops.elementwise.primitives import primitive_of, sum_of
from microtorch.ops.moving.broadcasting import broadcast_shapes
from microtorch.ops.reducing.losses import reduced, reduction_of

_check_probabilities = Primitive("CheckProbabilities", "check_probabilities(x)", labelled=True, inspects=True)
_least_divisor = cache(lambda dtype: max(1e-12, finfo(dtype).tiny))


def _loss(formula: Formula, reduction: str, weight: Tensor | None, x: Tensor, y: Tensor, *rest: Any) -> Tensor:
    """A formula of an input and a target of one dtype, weighted and reduced. 16-bit floats are rounded once.

    The reduction "weighted" is a mean that divides by the sum of the weights.
    """
    if weight is not None and weight.dtype is x.dtype and x.dtype.is_floating_point and reduction != "weighted":
        formula, rest = formulas.weighted(formula), (*rest, weight)
    elif weight is not None:
        losses = _loss(formula, "none", None, *map(widened, (x, y, *rest))) * widened(weight)
        total = losses.sum() / widened(weight).sum() if reduction == "weighted" else reduced(losses, reduction)
        return total.to(result_type(x, y, weight)) if x.dtype.itemsize == 2 else total
    if x.dtype.is_complex and formula is formulas.l1_loss:  # whose formula's gradients are for real numbers
        return reduced((x - y).abs(), reduction)
    if reduction == "none" or not (x.dtype.is_floating_point and x.layout is y.layout is layout.strided):
        return reduced(primitive_of(formula)(x, y, *rest), reduction)
    shape = x._shape if x._shape == y._shape else broadcast_shapes(x._shape, y._shape)
    divisor = {"sum": 1, "mean": math.prod(shape), "batchmean": x._shape[0] if x.ndim else 1}[reduction]
    return sum_of(formula)(tuple(range(len(shape))), False, divisor, x, y, *rest)


def _compared(op: str, input: Tensor, target: Tensor, weight: Tensor | None = None) -> tuple[Tensor, ...]:
    """The input and the target in one dtype."""
    check_tensors(op, input=input, target=target)
    shape = input._shape
    if shape != target._shape:
        warnings.warn(f"{op}: broadcasting a target of {target._shape} with an input of {shape}", stacklevel=3)
        shape = broadcast_shapes(shape, target._shape)
    if weight is not None and weight._shape != shape:
        raise ValueError(f"{op}: weight is {describe(weight)}, but the losses have shape {tuple(shape)}")
    return promote(op, input, target)


@composite("mse_loss")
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
    reduction = "weighted" if reduction == "mean" and weight is not None else reduction
    return _loss(formulas.mse_loss, reduction, weight, *_compared("mse_loss", input, target, weight))


@composite("l1_loss")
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
    reduction = "weighted" if reduction == "mean" and weight is not None else reduction
    return _loss(formulas.l1_loss, reduction, weight, *_compared("l1_loss", input, target, weight))


@composite("huber_loss")
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Return half the squared error up to `delta`, and from there a straight line."""
    if not delta > 0:
        raise RuntimeError(f"huber_loss: delta must be positive, got {delta}")
    reduction = reduction_of("huber_loss", None, None, reduction)
    check_real("huber_loss", input, target)
    x, y = promote("huber_loss", *_compared("huber_loss", input, target, weight), floating=True)
    return _loss(formulas.huber_loss, reduction, weight, x, y, float(delta))


@composite("smooth_l1_loss")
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
    x, y = _compared("smooth_l1_loss", input, target)
    if not beta:
        return _loss(formulas.l1_loss, reduction, None, x, y)
    check_real("smooth_l1_loss", x, y)
    return _loss(formulas.smooth_l1_loss, reduction, None, *promote("smooth_l1_loss", x, y, floating=True), float(beta))


def _check_binary(op: str, input: Tensor, target: Tensor) -> None:
    check_floating(op, input)
    check_tensors(op, target=target)
    if input._shape != target._shape:
        raise ValueError(f"{op}: the target is {describe(target)}, but the input is {describe(input)}")


@composite("binary_cross_entropy")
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
    for probabilities in (input, target):
        _check_probabilities("binary_cross_entropy", probabilities)
    weight, least = None if weight is None else weight.expand_as(input), _least_divisor(input.dtype)
    return _loss(formulas.binary_cross_entropy, reduction, weight, input, target, least)


@composite("binary_cross_entropy_with_logits")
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
    weight = None if weight is None else weight.expand_as(input)
    positive = 1 if pos_weight is None else pos_weight.expand_as(input)
    operands = promote("binary_cross_entropy_with_logits", input, target, positive)
    return _loss(formulas.binary_cross_entropy_with_logits, reduction, weight, *operands)


@composite("kl_div")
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
    formula = formulas.kl_div_of_logs if log_target else formulas.kl_div
    return _loss(formula, reduction, None, *promote("kl_div", input, target))


def _log_factorial(y: Any) -> Any:
    """Stirling's approximation, where `y` is above 1."""
    return where(y > 1, (y + 0.5) * log(y) - y + 0.5 * math.log(2 * math.pi), 0)


_poisson = define(
    "poisson_nll_loss", lambda x, y, *, eps, full: x - y * log(x + eps) + where(full > 0, _log_factorial(y), 0)
)
_poisson_of_logs = define(
    "poisson_nll_loss_of_logs", lambda x, y, *, full: exp(x) - y * x + where(full > 0, _log_factorial(y), 0)
)
_floored = define("floored", lambda x, *, least: maximum(x, least), x=lambda grad: grad)
_gaussian = define(
    "gaussian_nll_loss",
    lambda x, y, var, *, eps, constant: 0.5 * (log(v := _floored(var, eps)) + square(x - y) / v) + constant,
)


@composite("poisson_nll_loss")
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return minus the log-probability of counts, given their rates or the logarithms of those.

    The term `log(target!)`, which has no bearing on training, is left out unless `full`.
    """
    check_tensors("poisson_nll_loss", input=input, target=target)
    reduction = reduction_of("poisson_nll_loss", size_average, reduce, reduction)
    x, y = promote("poisson_nll_loss", input, target, floating=True)
    if log_input:
        return _loss(_poisson_of_logs, reduction, None, x, y, float(full))
    return _loss(_poisson, reduction, None, x, y, float(eps), float(full))


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """Return minus the log-density of targets, given means and variances. The constant is left out unless `full`.

    `var` is a number, or broadcasts to `input`, or lacks its last dimension. Below `eps` it counts as `eps`.
    """
    op = "gaussian_nll_loss"
    check_tensors(op, input=input, target=target)
    variance = var if isinstance(var, Tensor) else input.new_full([1] * input.ndim, var, dtype=result_type(input, 1.0))
    variance = variance.unsqueeze(-1) if input.ndim and variance._shape == input._shape[:-1] else variance
    if variance.ndim != input.ndim or not broadcasts_to(variance, input._shape):
        raise ValueError(f"{op}: var, {describe(variance)}, does not suit the input, {describe(input)}")
    require(op, ~(variance < 0), "variances that are not negative")
    operands, constant = promote(op, input, target, variance, floating=True), 0.5 * math.log(2 * math.pi) * full
    return _loss(_gaussian, reduction_of(op, None, None, reduction), None, *operands, float(eps), constant)
