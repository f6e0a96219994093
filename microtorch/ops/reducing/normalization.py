"""Normalisation layers as functions. One primitive serves them all: they differ in which elements form a group."""

import math
from collections.abc import Sequence

from microtorch.backends import Array, Backend
from microtorch.backends.common.reducing import Grouping, channel_shape
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.remembering import remembered
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.formulas import arithmetic, statistics
from microtorch.ops.arguments import Dims, Shape, axes_of, check_floating, check_tensors, integers_of, narrowed, widened
from microtorch.ops.binding import op
from microtorch.ops.elementwise.primitives import primitive_of, sum_of
from microtorch.ops.moving.broadcasting import broadcast_tensors
from microtorch.ops.moving.mutation import is_differentiated, is_recorded
from microtorch.ops.reducing.statistics import std_mean, wide_norm


def _track(
    backend: Backend, means: Array, variances: Array, mean: Array, variance: Array, momentum: float, count: int
) -> None:
    average = backend.elementwise(statistics.moving_average)
    average(means, mean, 1 - momentum, momentum, out=means)
    average(variances, variance, 1 - momentum, momentum * count / (count - 1), out=variances)


_normalize = Primitive("Normalization", "normalize(x, weight, bias, grouping)")
_normalize_backward = Primitive("NormalizationBackward", "normalize_backward(grad, x, weight, grouping, *statistics)")
_normalize_by = Primitive(
    "FixedNormalization", "normalize_by(x, mean, variance, weight, bias, eps)", name="Normalization"
)
_gradient_sums = Primitive("GradientSums", "gradient_sums(grad, x, centre, axes)")
_track_statistics = Primitive("track_statistics", _track, writes=lambda *arguments: arguments[:2], labelled=True)


@_normalize.gradient("x", "weight", "bias")
def _(
    grad: Tensor,
    extras: tuple[Tensor, ...],
    x: Tensor,
    weight: Tensor | None,
    weight_shape: Shape | None,
    bias_shape: Shape | None,
    grouping: Grouping,
) -> list[Tensor | None]:
    if is_grad_enabled():
        slope, *others = composed_backward(grad, x, weight, grouping)
    else:
        slope, *others = _normalize_backward(grad, x, weight, grouping, *extras)
    return [slope] + [
        None if shape is None else each if each._shape == shape else each.reshape(shape)
        for each, shape in zip(others, (weight_shape, bias_shape))
    ]


@_normalize_by.gradient("x")
def _(grad: Tensor, extras: tuple[Tensor, Tensor], weight: Tensor | None) -> Tensor:
    return grad * (extras[1] if weight is None else extras[1] * weight.view(extras[1]._shape))


@_normalize_by.gradient("weight", "bias")
def _(grad: Tensor, extras: tuple[Tensor, Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    (centre, scale), axes = extras, (0, *range(2, x.ndim))
    if is_grad_enabled():
        sums, products = widened(grad).sum(axes, True), (grad * (x - centre)).sum(axes, True)
    else:
        sums, products = _gradient_sums(grad, x, centre, axes)
    return (products * scale).flatten(), sums.flatten()


def composed_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, grouping: Grouping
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
    return slope.reshape(x.shape), weight_grad, bias_grad


def _check_parameters(op: str, input: Tensor, shape: Shape, **parameters: Tensor | None) -> None:
    """A 16-bit input may have float32 parameters."""
    for name, value in parameters.items():
        if value is None:
            continue
        if not isinstance(value, Tensor):
            check_tensors(op, **{name: value})
        fits = value.dtype is input.dtype or (input.dtype.itemsize == 2 and value.dtype is dtypes.float32)
        if value._shape != shape or not fits:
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
    return _normalize(input, weight, bias, Grouping((rows, 1, 1, run), float(eps), False, False, centred))[0]


@remembered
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


@remembered
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Return `input / sqrt(mean(input**2) + eps) * weight`, measured over the last dimensions.

    By default `eps` is the machine epsilon of the dtype that this is computed in: float32, for 16-bit input.
    """
    check_floating("rms_norm", input)
    if eps is None:
        eps = 2.0**-52 if input.dtype is dtypes.float64 else 2.0**-23
    if input.dtype is dtypes.float32:  # of the norms, only this one takes a weight narrower than its input
        weight = widened(weight)
    return _over_last("rms_norm", input, normalized_shape, weight, None, eps, False)


def _channel_sizes(op: str, input: Tensor) -> tuple[int, int, int]:
    check_floating(op, input)
    if input.ndim < 2:
        raise RuntimeError(f"{op}: expected (batch, channels, *), got {describe(input)}")
    return input._shape[0], input._shape[1], math.prod(input._shape[2:])


@remembered
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardise each of `num_groups` groups of channels in each sample, then scale and shift each channel."""
    samples, channels, run = _channel_sizes("group_norm", input)
    if num_groups <= 0 or channels % num_groups:
        raise RuntimeError(f"group_norm: the channels of {describe(input)} do not divide into {num_groups} groups")
    _check_parameters("group_norm", input, (channels,), weight=weight, bias=bias)
    planes = channels // num_groups
    if input.ndim > 2:
        return _normalize(input, weight, bias, Grouping((samples, num_groups, planes, run), float(eps), True))[0]
    # Here each element has a weight of its own, so the groups are normalised as rows, and weighted afterwards.
    rows = widened(input).reshape(samples, num_groups, planes)
    result = _normalize(rows, None, None, Grouping((samples * num_groups, 1, 1, planes), float(eps), False))[0]
    result = result.view(samples, channels)
    if weight is not None or bias is not None:
        result = primitive_of(arithmetic.add_product)(
            0 if bias is None else bias, result, 1 if weight is None else weight
        )
    return narrowed(result, input)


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
        if not is_differentiated(running_mean, running_var):
            return _normalize_by(input, running_mean, running_var, weight, bias, float(eps))[0]
        shape, scale = (
            channel_shape(input._shape),
            (1 if weight is None else weight) / (widened(running_var) + eps).sqrt(),
        )
        result = (widened(input) - running_mean.view(shape)) * scale.view(shape)
        return narrowed(result if bias is None else result + bias.view(shape), input)
    count = samples * run
    if count == 1:
        raise ValueError(f"batch_norm: expected more than 1 value per channel when training, got {describe(input)}")
    if running_mean is not None and is_recorded(running_mean, running_var):
        raise RuntimeError("batch_norm: the running statistics change in training, so they cannot require grad")
    result, variance, mean, _ = _normalize(
        input, weight, bias, Grouping((samples, channels, 1, run), float(eps), True, True)
    )
    if running_mean is not None and count:
        _track_statistics("batch_norm", running_mean, running_var, mean, variance, float(momentum), count)
    return result


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel in each sample, then scale and shift it. Running statistics follow the samples' mean.

    Without `use_input_stats`, the running statistics are used instead.
    """
    if not use_input_stats:
        means, variances = widened(running_mean), widened(running_var)
        return batch_norm(input, means, variances, widened(weight), widened(bias), False, momentum, eps)
    samples, channels, run = _channel_sizes("instance_norm", input)
    statistics = {"running_mean": running_mean, "running_var": running_var}
    _check_parameters("instance_norm", input, (channels,), weight=weight, bias=bias, **statistics)
    if (running_mean is None) != (running_var is None):
        raise ValueError("instance_norm: running_mean and running_var must both be given, or neither")
    if run == 1 and running_mean is not None:
        raise ValueError(f"instance_norm: a variance needs more than 1 value in each channel, got {describe(input)}")
    result, *measured, _ = _normalize(input, weight, bias, Grouping((samples, channels, 1, run), float(eps), True))
    if running_mean is not None and samples * run:
        variance, mean = (each.reshape(samples, channels).mean(0) for each in measured)
        _track_statistics("instance_norm", running_mean, running_var, mean, variance, float(momentum), run)
    return result


@op(is_method=False, remembered=True)
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Divide each vector along `dim` by its norm of order `p`, or by `eps` if that is larger."""
    return narrowed(input / wide_norm(input, float(p), dim, True).clamp_min(eps), input)


@op(is_method=False, remembered=True)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between each pair of vectors along `dim`. A norm below `eps` counts as `eps`."""
    if not isinstance(x2, Tensor) or x2.dtype is not x1.dtype:
        check_tensors("cosine_similarity", x2=x2)
        x1, x2 = promote("cosine_similarity", x1, x2)
    check_floating("cosine_similarity", x1)
    if x1._shape != x2._shape:
        x1, x2 = broadcast_tensors(x1, x2)
    first, second = wide_norm(x1, 2, dim, True).clamp_min(eps), wide_norm(x2, 2, dim, True).clamp_min(eps)
    axes = axes_of("cosine_similarity", dim, x1.ndim)
    return narrowed(sum_of(statistics.cosine_term)(axes, False, 1, x1, first, x2, second), x1)
