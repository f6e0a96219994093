"""Normalisation layers as functions. One primitive serves them all: they differ in which elements form a group."""

import math
from collections.abc import Sequence

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import narrow, widen
from microtorch.backends.common.reducing import Grouping
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.ops.arguments import Dims, Shape, check_floating, check_tensors, integers_of, narrowed, widened
from microtorch.ops.binding import op
from microtorch.ops.moving.broadcasting import broadcast_tensors
from microtorch.ops.reducing.statistics import std_mean


def _affine(backend: Backend, values: Array, default: int, x: Array, grouping: Grouping) -> Array:
    if values is None:
        return backend.xp.full(grouping.affine_shape, default, x.dtype)
    return widen(values).reshape(grouping.affine_shape)


def _forward(backend: Backend, x: Array, weight: Array, bias: Array, grouping: Grouping) -> tuple[Array, Array, Array]:
    wide = widen(x).reshape(grouping.shape)
    weight, bias = _affine(backend, weight, 1, wide, grouping), _affine(backend, bias, 0, wide, grouping)
    result, mean, variance = backend.normalize(wide, weight, bias, grouping)
    return narrow(result.reshape(x.shape), x), mean, variance


def _backward(
    backend: Backend, g: Array, x: Array, weight: Array, shape: Shape, grouping: Grouping
) -> tuple[Array, Array, Array]:
    g, wide = widen(g).reshape(grouping.shape), widen(x).reshape(grouping.shape)
    weight = _affine(backend, weight, 1, wide, grouping)
    slope, weight_grad, bias_grad = backend.normalize_backward(g, wide, weight, grouping)
    return slope.reshape(x.shape), weight_grad.reshape(shape), bias_grad.reshape(shape)


_normalize = Primitive("Normalization", _forward)  # also gives the means and the variances, which take no gradient
_normalize_backward = Primitive("NormalizationBackward", _backward)


@_normalize.gradient("x", "weight", "bias")
def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, weight_shape: Shape, bias_shape: Shape, grouping: Grouping
) -> list[Tensor | None]:
    shape = weight_shape or bias_shape or grouping.affine_shape
    found = (_composed_backward if is_grad_enabled() else _normalize_backward)(grad, x, weight, shape, grouping)
    return [found[0], found[1] if weight_shape else None, found[2] if bias_shape else None]


def _composed_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, shape: Shape, grouping: Grouping
) -> tuple[Tensor, Tensor, Tensor]:
    def centred(values: Tensor) -> Tensor:
        return values - values.mean(grouping.axes, True) if grouping.centred else values

    # The statistics of `(x - centre) / unit` lose no digits and stay in range. The two constants cancel out.
    grad, wide = widened(grad).reshape(grouping.shape), widened(x).reshape(grouping.shape)
    if grouping.centred:
        unit, centre = std_mean(wide.detach(), grouping.axes, keepdim=True, correction=0)
        wide = wide - centre
    else:
        unit = (wide.detach() / grouping.shape[3]).norm(2, grouping.axes, True)
    unit = unit.clamp(min=math.sqrt(abs(grouping.eps)))
    deviation = centred(wide / unit)
    spread = ((deviation * deviation).mean(grouping.axes, True) + grouping.eps / unit / unit).sqrt()
    standard, weighted = deviation / spread, grad if weight is None else grad * weight.reshape(grouping.affine_shape)
    slope = (centred(weighted) - standard * (weighted * standard).mean(grouping.axes, True)) / (spread * unit)
    weight_grad, bias_grad = (part.sum_to_size(grouping.affine_shape) for part in (grad * standard, grad))
    return slope.reshape(x.shape), weight_grad.reshape(shape), bias_grad.reshape(shape)


def _check_parameters(op: str, input: Tensor, shape: Shape, **parameters: Tensor | None) -> None:
    """A 16-bit input may have float32 parameters."""
    for name, value in parameters.items():
        if value is None:
            continue
        check_tensors(op, **{name: value})
        mixed = input.dtype.itemsize == 2 and value.dtype is dtypes.float32
        if value._shape != shape or not (value.dtype is input.dtype or mixed):
            raise RuntimeError(
                f"{op}: for {describe(input)}, expected {name} of shape {shape} and that dtype, got {describe(value)}"
            )


def _over_last(
    op: str, input: Tensor, sizes: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool
) -> Tensor:
    shape = integers_of(op, (sizes,))
    if not shape or input._shape[-len(shape) :] != shape:
        raise RuntimeError(f"{op}: normalized_shape {shape} must be the last dimensions of {describe(input)}")
    _check_parameters(op, input, shape, weight=weight, bias=bias)
    rows, run = math.prod(input._shape[: -len(shape)]), math.prod(shape)
    return _normalize(input, weight, bias, Grouping((rows, 1, 1, run), (1, 1, 1, run), float(eps), False, centred))[0]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Return `(input - mean) / sqrt(variance + eps) * weight + bias`, measured over the last dimensions."""
    check_floating("layer_norm", input)
    return _over_last("layer_norm", input, normalized_shape, weight, bias, eps, True)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Return `input / sqrt(mean(input**2) + eps) * weight`, measured over the last dimensions.

    By default `eps` is the machine epsilon of the dtype that this is computed in: float32, for 16-bit input.
    """
    check_floating("rms_norm", input)
    if eps is None:
        eps = dtypes.finfo(dtypes.promote_types(input.dtype, dtypes.float32)).eps
    if input.dtype is dtypes.float32:  # of the norms, only this one takes a weight narrower than its input
        weight = widened(weight)
    return _over_last("rms_norm", input, normalized_shape, weight, None, eps, False)


def _channel_sizes(op: str, input: Tensor) -> tuple[int, int, int]:
    check_floating(op, input)
    if input.ndim < 2:
        raise RuntimeError(f"{op}: expected (batch, channels, *), got {describe(input)}")
    return input._shape[0], input._shape[1], math.prod(input._shape[2:])


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardise each of `num_groups` groups of channels in each sample, then scale and shift each channel."""
    samples, channels, run = _channel_sizes("group_norm", input)
    if num_groups <= 0 or channels % num_groups:
        raise RuntimeError(f"group_norm: the channels of {describe(input)} do not divide into {num_groups} groups")
    _check_parameters("group_norm", input, (channels,), weight=weight, bias=bias)
    planes = channels // num_groups
    grouping = Grouping((samples, num_groups, planes, run), (1, num_groups, planes, 1), float(eps))
    return _normalize(input, weight, bias, grouping)[0]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel by the running statistics, then scale and shift it.

    In `training` the batch's own statistics are used, and the running ones move towards them by `momentum`.
    """
    if isinstance(input, Tensor) and input._shape == (0,):  # PyTorch lets an empty vector through
        return input.clone()
    samples, channels, run = _channel_sizes("batch_norm", input)
    _check_parameters(
        "batch_norm", input, (channels,), running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    if (running_mean is None) != (running_var is None):
        raise ValueError("batch_norm: running_mean and running_var must both be given, or neither")
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm: eps must be positive, got {eps}")
    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("batch_norm: running_mean and running_var are needed outside training")
        scale = (1 if weight is None else weight) / (widened(running_var) + eps).sqrt()
        shape = (channels,) + (1,) * (input.ndim - 2)
        # Folding the mean into the bias would save a pass, but a large mean would then swamp the result.
        result = (widened(input) - running_mean.view(shape)) * scale.view(shape)
        return narrowed(result if bias is None else result + bias.view(shape), input)
    count = samples * run
    if count == 1:
        raise ValueError(f"batch_norm: expected more than 1 value per channel when training, got {describe(input)}")
    grouping = Grouping((samples, channels, 1, run), (1, channels, 1, 1), float(eps), across=True)
    result, mean, variance = _normalize(input, weight, bias, grouping)
    if running_mean is not None and running_var is not None and count:
        new_mean = widened(running_mean) * (1 - momentum) + mean * momentum
        new_var = widened(running_var) * (1 - momentum) + variance * (momentum * count / (count - 1))
        running_mean.copy_(new_mean)
        running_var.copy_(new_var)
    return result


@op(is_method=False)
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Divide each vector along `dim` by its norm of order `p`, or by `eps` if that is larger."""
    wide = widened(input)
    return narrowed(wide / wide.norm(p, dim, True).clamp_min(eps), input)


@op(is_method=False)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between each pair of vectors along `dim`. A norm below `eps` counts as `eps`."""
    check_tensors("cosine_similarity", x2=x2)
    x1, x2 = promote("cosine_similarity", x1, x2)
    check_floating("cosine_similarity", x1)
    first, second = (normalize(x, 2, dim, eps) for x in broadcast_tensors(widened(x1), widened(x2)))
    return narrowed((first * second).sum(dim), x1)
