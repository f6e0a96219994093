"""Tangents that take less work than transposing a primitive's gradients would."""

from typing import Any

from microtorch._transforms.batching import listed_in
from microtorch._transforms.reverse import is_continuous
from microtorch._transforms.tangents import RULES, computed, constant, from_gradients, slopes, total
from microtorch.backends.common.reducing import Grouping
from microtorch.core.levels import levels
from microtorch.core.primitive import Primitive
from microtorch.core.seam import OPERATIONS
from microtorch.core.tensor import Tensor
from microtorch.ops.making.creation import zeros_like
from microtorch.ops.moving.mutation import is_recorded
from microtorch.ops.multiplying import GEMM
from microtorch.ops.reducing.normalization import composed_backward

# Where their values are to have a derivative, the ops gather them again.
RULES |= dict.fromkeys(["ContractPacked", "ReduceTerms", "extreme", "running_extreme", "select_rank", "top"], constant)
RULES |= dict.fromkeys(["Reinterpret", "Window", "Zeros"], constant)
RULES |= dict.fromkeys(["ComplexAbs", "ComplexSgn"], from_gradients)  # their formulas' gradients are for real numbers
RULES |= dict.fromkeys(["Clone", "Expand", "Move", "To"], lambda primitive, result, tangents, *_: tangents[0])
RULES["View"] = lambda primitive, result, tangents, x, shape: tangents[0].reshape(shape)
RULES["NllLoss"] = lambda primitive, result, tangents, logs, *rest: primitive(tangents[0], *rest)[0]
RULES["ViewAsComplex"] = lambda primitive, result, tangents, x: primitive(tangents[0].contiguous())


@listed_in(
    RULES,
    """AdaptiveAveragePool AveragePool Cat Complex Conj Cumsum DiagEmbed Diagonal Embed Embedding EmbeddingBackward Flip
    Fourier Gather Imag Index IndexAccumulate IndexAdd IndexCopy IndexFill IndexPut IndexSelect LayWindows MaskedScatter
    MaxPoolBackward MaxPoolGather Mean Overwrite Pad Permute ReadWindow Real Relabel RepeatEach Resize Scatter
    ScatterAdd Slice Splice Split Spread SpreadElements SpreadPicks SpreadSlices Stack Sum SwapRows Transpose Triangle
    Unbind Unfold Unslice Unsplice ViewAsReal WeighTaps""",
)
def linear(primitive: Primitive, result: Any, tangents: list[Any], *arguments: Any) -> Any:
    """For a primitive that is linear in all its real or complex operands together."""
    pairs = zip(arguments, tangents)
    return primitive(*[(zeros_like(x) if is_continuous(x) else x) if t is None else t for x, t in pairs])


@listed_in(RULES, "Contract Convolution ConvolutionTransposed ConvolutionWeight Gemm MatMul")
def bilinear(primitive: Primitive, result: Any, tangents: list[Any], a: Tensor, b: Tensor, c: Any, *rest: Any) -> Any:
    """For a product of the first two operands. If the third is a tensor, it is added."""
    of_a, of_b, of_c = tangents[:3]
    pairs = [pair for pair in ((of_a, b), (a, of_b)) if pair[0] is not None and pair[1] is not None]
    addends = (of_c, None) if isinstance(c, Tensor) else (c, c)
    return total([primitive(*pair, third, *rest) for pair, third in zip(pairs or [(zeros_like(a), b)], addends)])


@listed_in(RULES, "ActivatedGemm")
def _(primitive: Primitive, result: Tensor, tangents: list[Any], *arguments: Any) -> Any:
    """These activations' slopes follow from their results alone."""
    return slopes(arguments[-1], [None], [bilinear(GEMM, None, tangents, *arguments[:-1], None)], result, computed)


@listed_in(RULES, "Softmax")
def _(primitive: Primitive, result: Tensor, tangents: list[Any], x: Tensor, axis: int, log: bool) -> Tensor:
    shares = result.exp() if log else result
    centred = tangents[0] - (tangents[0] * shares).sum(axis, True)
    return centred if log else centred * shares


@listed_in(RULES, "MaxPool")
def _(primitive: Primitive, result: Any, tangents: list[Any], x: Tensor, axes: Any, with_indices: bool) -> Tensor:
    indices = (result if with_indices else primitive(x.detach(), axes, True))[1]
    return OPERATIONS["MaxPoolGather"](tangents[0], indices, len(axes))


def _is_last(*operands: Tensor) -> bool:
    """Whether no further derivative is taken of a tangent made from these, so that a gradient's kernel will do."""
    return len(levels.tangents) == 1 and not is_recorded(*operands)


@listed_in(RULES, "CrossEntropy")
def _(primitive: Primitive, result: Any, tangents: list[Any], logits: Tensor, *rest: Any) -> Any:
    if not _is_last(logits):
        return from_gradients(primitive, result, tangents, logits, *rest)
    return (result[1] * tangents[0]).sum(1 if result[0].ndim else None)


@listed_in(RULES, "Normalization")
def _(primitive: Primitive, result: Any, tangents: list[Any], x: Tensor, weight: Any, bias: Any, how: Grouping) -> Any:
    """Standardising has a symmetric Jacobian, so its gradient gives its tangent too."""
    of_x, of_weight, of_bias = tangents[:3]
    parts = [] if of_bias is None else [of_bias.reshape(how.affine_shape).expand(how.shape)]
    if of_x is not None:
        kernel = OPERATIONS["NormalizationBackward"]
        found = kernel(of_x, x, None, how, *result[1:]) if _is_last(x, of_x) else composed_backward(of_x, x, None, how)
        slope = found[0].reshape(how.shape)
        parts.append(slope if weight is None else slope * weight.reshape(how.affine_shape))
    if of_weight is not None:
        parts.append(primitive(x, None, None, how)[0].reshape(how.shape) * of_weight.reshape(how.affine_shape))
    return total(parts).reshape(x._shape)
