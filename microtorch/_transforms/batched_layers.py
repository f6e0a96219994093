"""Batching rules for products and layers: mostly, the batch joins an axis that the primitive has already."""

from typing import Any

from microtorch._transforms.batching import COMPOSED, RULES, VIEW, Batching, listed_in
from microtorch._transforms.reverse import is_continuous
from microtorch.backends.common.reducing import Grouping, channel_shape
from microtorch.backends.common.sliding import Geometry
from microtorch.core.primitive import Primitive
from microtorch.core.seam import OPERATIONS
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import Shape, narrowed, widened
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.primitives import primitive_of
from microtorch.ops.moving.indexing import spread_slices, take_slices
from microtorch.ops.moving.mutation import STRIDED
from microtorch.ops.multiplying import GEMM
from microtorch.ops.sequences.recurrent import unrolled


@listed_in(RULES, "MatMul Gemm")
def _(level: Batching, product: Primitive, a: Tensor, b: Tensor, c: Any, alpha: Any, beta: Any, *how: Any) -> Any:
    trans_a, trans_b, summed = how
    size, has_a, has_b = level.batch_size, a._level is level, b._level is level
    if not a.ndim or not b.ndim or (c is not None and c.ndim > max(a.ndim, b.ndim) - (a.ndim == 1) - (b.ndim == 1)):
        return NotImplemented  # the loop explains what is wrong
    if a.layout is not STRIDED or b.layout is not STRIDED:
        return NotImplemented
    if summed is None and max(a.ndim, b.ndim) <= 2:  # a batch of vectors is a matrix
        addend = level.aligned(c, a.ndim + b.ndim - 2)
        if has_a and not has_b and a.ndim == 1:
            return product(a._batch, b, addend, alpha, beta, False, trans_b, None)
        if has_b and not has_a and b.ndim == 1:
            return product(b._batch, a, addend, alpha, beta, False, not trans_a, None)
    rank = max(a.ndim, b.ndim, 2)
    left, right = level.aligned(a, rank, not has_b), level.aligned(b, rank)
    if a.ndim == 1:
        left, trans_a = left if has_a or not has_b else left.unsqueeze(0), False
    if b.ndim == 1:  # as a row, to be transposed
        right, trans_b = right if has_b else right.unsqueeze(0), True
    own = rank - 2 if summed is None else len(summed)  # the batch axes of a sample's result
    if c is not None:
        c = level.aligned(c, rank - (a.ndim == 1) - (b.ndim == 1), c.ndim > 0 and 1 in (a.ndim, b.ndim))
        if c.ndim and b.ndim == 1:
            c = c.unsqueeze(-1)
        if c.ndim and a.ndim == 1:
            c = c.unsqueeze(-2)
    if summed is not None:
        summed = (size, *(1,) * (rank - 2 - own), *summed)
    found = product(left, right, c, alpha, beta, trans_a, trans_b, summed)
    *batch, rows, columns = found._shape
    shape = (size, *batch[len(batch) - own :], *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1))
    return found if shape == found._shape else VIEW(found, shape)


@listed_in(RULES, "ActivatedGemm")
def _(level: Batching, primitive: Primitive, a: Tensor, b: Tensor, c: Any, *rest: Any) -> Any:
    return NotImplemented if level.holds(b) or level.holds(c) else primitive(a._batch, b, c, *rest)


COMPOSED["ActivatedGemm"] = lambda _, *arguments: primitive_of(arguments[-1])(GEMM(*arguments[:-1], None))


def _merged(level: Batching, x: Tensor) -> Tensor:
    return level.batch(x).flatten(0, 1)


@listed_in(RULES, "AdaptiveAveragePool AveragePool MaxPool MaxPoolBackward MaxPoolGather Resize WeighTaps")
def merging(level: Batching, primitive: Primitive, *arguments: Any, count: int | None = None) -> Any:
    """The batch joins the first axis of the results, and of the first `count` arguments or else of all."""
    if count is not None and any(map(level.holds, arguments[count:])):
        return NotImplemented
    own = [_merged(level, x) if isinstance(x, Tensor) else x for x in arguments[:count]]
    found, sizes = primitive(*own, *arguments[len(own) :]), (level.batch_size, arguments[0]._shape[0])
    if isinstance(found, Tensor):
        return VIEW(found, sizes + found._shape[1:])
    return [x if x is None else VIEW(x, sizes + x._shape[1:]) for x in found]


def _as_channels(level: Batching, x: Tensor) -> Tensor:
    """The batch of `(N, C, ...)` as `(N, batch * C, ...)`."""
    return level.batch(x).transpose(0, 1).flatten(1, 2)


def _from_channels(level: Batching, x: Tensor, channels: int) -> Tensor:
    return x.unflatten(1, (level.batch_size, channels)).transpose(0, 1).contiguous()


@listed_in(RULES, "Convolution ConvolutionTransposed")
def _(level: Batching, primitive: Primitive, x: Tensor, weight: Tensor, bias: Any, geometry: Geometry) -> Any:
    """Where the weights differ, each sample is a group of channels."""
    if not level.holds(weight) and not level.holds(bias):
        return merging(level, primitive, x, weight, bias, geometry, count=1)
    if not level.batch_size:
        return NotImplemented
    if level.holds(x) or geometry.groups > 1 or primitive.key != "Convolution":
        x, geometry = _as_channels(level, x), geometry._replace(groups=geometry.groups * level.batch_size)
    found = primitive(x, _merged(level, weight), None if bias is None else _merged(level, bias), geometry)
    return _from_channels(level, found, found._shape[1] // level.batch_size)


@listed_in(RULES, "ConvolutionWeight")
def _(level: Batching, primitive: Primitive, x: Tensor, grad: Tensor, geometry: Geometry) -> Any:
    if not level.batch_size:
        return NotImplemented
    if level.holds(x) or geometry.groups > 1:
        x, geometry = _as_channels(level, x), geometry._replace(groups=geometry.groups * level.batch_size)
    return primitive(x, _as_channels(level, grad), geometry).unflatten(0, (level.batch_size, grad._shape[1]))


def _widened_grouping(level: Batching, grouping: Grouping) -> Grouping:
    """The batch joins the samples of a normalisation or, where a group takes in all of those, the groups."""
    shape = list(grouping.shape)
    shape[grouping.across] *= level.batch_size
    return grouping._replace(shape=tuple(shape))


def _grouped(level: Batching, batch: Tensor, grouping: Grouping) -> Tensor:
    samples, groups, planes, run = grouping.shape
    size = level.batch_size
    if grouping.across:
        return batch.reshape(size, samples, groups, run).transpose(0, 1).flatten(1, 2)
    if grouping.by_channel:
        return batch.reshape(size * samples, groups * planes, run)
    return batch.reshape(size * samples, run)


def _ungrouped(level: Batching, x: Tensor, grouping: Grouping, shape: Shape) -> Tensor:
    return (_from_channels(level, x, grouping.shape[1]) if grouping.across else x).reshape(level.batch_size, *shape)


@listed_in(RULES, "Normalization")
def _(level: Batching, primitive: Primitive, x: Tensor, weight: Any, bias: Any, grouping: Grouping) -> Any:
    if grouping.across:
        weight, bias = (each if each is None else _merged(level, each) for each in (weight, bias))
    elif level.holds(weight) or level.holds(bias):
        return NotImplemented
    found, *statistics = primitive(
        _grouped(level, level.batch(x), grouping), weight, bias, _widened_grouping(level, grouping)
    )
    shape = (level.batch_size, grouping.shape[1] * (1 if grouping.across else grouping.shape[0]))
    return _ungrouped(level, found, grouping, x._shape), *[VIEW(each, shape) for each in statistics]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


@listed_in(COMPOSED, "Normalization")
def _(primitive: Primitive, x: Tensor, weight: Any, bias: Any, grouping: Grouping) -> Any:
    standard, *statistics = primitive(widened(x), None, None, grouping)
    result = _affine(standard.reshape(grouping.shape), weight, bias, grouping.affine_shape)
    return narrowed(result.reshape(x._shape), x), *statistics


@listed_in(RULES, "NormalizationBackward")
def _(
    level: Batching, primitive: Primitive, grad: Tensor, x: Tensor, weight: Any, grouping: Grouping, *kept: Any
) -> Any:
    """The kernel would add up the samples' gradients of the weight and the bias, so those are found apart."""
    size, whole, rows = level.batch_size, _widened_grouping(level, grouping), _grouped(level, level.batch(x), grouping)
    grad = weighted = widened(level.batch(grad)).reshape(size, *grouping.shape)
    if weight is not None:
        weighted = grad * level.batch(weight).reshape(size, *grouping.affine_shape)
    rows, statistics = widened(rows), [_merged(level, each) for each in kept]
    slope = primitive(_grouped(level, weighted, grouping), rows, None, whole, *statistics)[0]
    standard = _ungrouped(level, OPERATIONS["Normalization"](rows, None, None, whole)[0], grouping, grouping.shape)
    axes = (1, 4) if grouping.by_channel else (1, 2, 3)
    return (
        _ungrouped(level, slope, grouping, x._shape),
        (grad * standard).sum(axes).flatten(1),
        grad.sum(axes).flatten(1),
    )


@listed_in(RULES, "FixedNormalization")
def _(level: Batching, primitive: Primitive, x: Tensor, *rest: Any) -> Any:
    if any(map(level.holds, rest)):
        return NotImplemented
    found, *extras = primitive(_merged(level, x), *rest)
    return VIEW(found, x._batch._shape), *map(level.batch, extras)


@listed_in(COMPOSED, "FixedNormalization")
def _(primitive: Primitive, x: Tensor, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float) -> Any:
    shape = channel_shape(x._shape)
    centre, scale = widened(mean).view(shape), (widened(variance) + eps).rsqrt().view(shape)
    return narrowed(_affine((widened(x) - centre) * scale, weight, bias, shape), x), centre, scale


@listed_in(COMPOSED, "GradientSums")
def _(primitive: Primitive, grad: Tensor, x: Tensor, centre: Tensor, axes: Shape) -> Any:
    return widened(grad).sum(axes, True), (grad * (x - centre)).sum(axes, True)


@listed_in(RULES, "CrossEntropy NllLoss")
def _(level: Batching, primitive: Primitive, *arguments: Any) -> Any:
    return merging(level, primitive, *arguments, count=2) if arguments[4] == "none" else NotImplemented


@listed_in(COMPOSED, "CrossEntropy NllLoss")
def _(primitive: Primitive, x: Tensor, labels: Tensor, weight: Any, ignored: int, reduction: str, *rest: Any) -> Any:
    if reduction == "none":
        return NotImplemented
    total = primitive(widened(x), labels, widened(weight), ignored, "none", *rest)[0].sum()
    if reduction == "mean":
        counts = labels != ignored
        total = total / (counts if weight is None else widened(weight)[labels * counts] * counts).sum()
    return (narrowed(total, x),)


@listed_in(RULES, "Embedding")
def _(level: Batching, primitive: Primitive, weight: Tensor, indices: Tensor, padding: int, by_frequency: bool) -> Any:
    return NotImplemented if level.holds(weight) or by_frequency else primitive(weight, indices._batch, padding, False)


@listed_in(COMPOSED, "Embedding")
def _(primitive: Primitive, weight: Tensor, indices: Tensor, padding: int, by_frequency: bool) -> Any:
    return NotImplemented if by_frequency or padding >= 0 else take_slices(weight, 0, indices, False)


@listed_in(COMPOSED, "EmbeddingBackward")
def _(primitive: Primitive, values: Tensor, indices: Tensor, rows: int, padding: int) -> Tensor:
    values = values if padding < 0 else where((indices == padding).unsqueeze(-1), 0, values)
    return spread_slices(values, 0, indices, False, (rows, values._shape[-1]))


@listed_in(RULES, "Attention AttentionBackward AttentionDropout")
def _(level: Batching, primitive: Primitive, *arguments: Any) -> Any:
    """The keys, the values and the mask may be shared, unless each sample is to have their gradients."""
    rank, shared = max(x.ndim for x in arguments if isinstance(x, Tensor)), primitive.key == "Attention"
    return primitive(*[level.aligned(x, rank, not (shared and i in (1, 2, 3))) for i, x in enumerate(arguments)])


@listed_in(RULES, "Cdist")
def _(level: Batching, primitive: Primitive, x1: Tensor, x2: Tensor, *settings: Any) -> Any:
    return primitive(level.batch(x1), level.batch(x2), *settings) if x1.ndim == x2.ndim == 2 else NotImplemented


@listed_in(COMPOSED, "Recurrence")
def _(primitive: Primitive, *arguments: Any) -> Any:
    return tuple(unrolled(arguments[-1], *arguments[:-1]))


@listed_in(
    RULES,
    """Cholesky Det Eig Eigh Geqrf LdlFactor LdlSolve LuFactor MatrixExp Pinv Qr Slogdet Solve
    SolveTriangular Svd SwapRows""",
)
def _(level: Batching, primitive: Primitive, *arguments: Any) -> Any:
    """These take batches of matrices, and of vectors of pivots, which broadcast."""
    cores = [1 + is_continuous(x) for x in arguments]
    rank = max(x.ndim - core for x, core in zip(arguments, cores) if isinstance(x, Tensor))
    return primitive(*[level.aligned(x, rank + core) for x, core in zip(arguments, cores)])
