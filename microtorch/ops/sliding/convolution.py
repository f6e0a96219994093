"""Convolution and transposed convolution.

The result and the gradients for the input and for the weight are three primitives, each linear in two operands,
whose gradients are the other two.
"""

from collections.abc import Callable, Sequence

from microtorch.backends.common.sliding import Geometry, Slide
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Shape, check_tensors, integers_of
from microtorch.ops.elementwise.primitives import conjugate

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]

Sizes = int | Sequence[int]  # one for every spatial dimension, or one for each


def sizes_of(op: str, name: str, value: Sizes, rank: int, least: int = 1) -> Shape:
    """One size for each of `rank` dimensions."""
    sizes = (value,) if type(value) is int else integers_of(f"{op}: {name}", (value,))
    if len(sizes) not in (1, rank) or min(sizes) < least:
        raise RuntimeError(f"{op}: {name} must be one or {rank} integers of at least {least}, got {value}")
    return sizes * rank if len(sizes) == 1 else sizes


def _bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum((0, *range(2, grad.ndim)))


_convolve: Primitive = Primitive(
    "Convolution",
    "convolve(x, weight, bias, geometry)",
    x=lambda grad, weight, geometry: _transposed(grad, conjugate(weight), None, geometry),
    weight=lambda grad, x, geometry: _for_weight(conjugate(x), grad, geometry),
    bias=_bias_gradient,
)
_transposed: Primitive = Primitive(
    "ConvolutionTransposed",
    "convolve_transposed(g, weight, bias, geometry)",
    g=lambda grad, weight, geometry: _convolve(grad, conjugate(weight), None, geometry),
    weight=lambda grad, g, geometry: _for_weight(grad, conjugate(g), geometry),
    bias=_bias_gradient,
)
_for_weight: Primitive = Primitive(
    "ConvolutionWeight",
    "convolve_weight(x, g, geometry)",
    x=lambda grad, g, geometry: _transposed(conjugate(g), grad, None, geometry),
    g=lambda grad, x, geometry: _convolve(conjugate(x), grad, None, geometry),
)


def _check_operands(
    op: str, rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
) -> None:
    check_tensors(op, input=input, weight=weight, **({} if bias is None else {"bias": bias}))
    if input.ndim not in (rank + 1, rank + 2):
        problem = f"expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input"
    elif weight.ndim != rank + 2 or 0 in weight._shape:
        problem = f"expected a {rank + 2}D weight that is not empty"
    elif groups < 1 or weight._shape[0] % groups:
        problem = f"the weight's first dimension must divide into {groups} groups"
    else:
        channels = weight._shape[0], weight._shape[1] * groups
        outputs, inputs = channels[::-1] if transposed else channels
        if input._shape[-rank - 1] != inputs:
            problem = f"with groups={groups}, expected the input to have {inputs} channels"
        elif bias is not None and bias._shape != (outputs,):
            problem = f"expected a bias of shape ({outputs},)"
        elif weight.dtype is not input.dtype or (bias is not None and bias.dtype is not input.dtype):
            problem = "expected one dtype"
        elif 0 in input._shape[-rank:] and input._shape[0]:
            problem = "only the batch may be empty"
        else:
            return
    operands = (
        f"{name} {describe(x)}" for name, x in (("input", input), ("weight", weight), ("bias", bias)) if x is not None
    )
    raise RuntimeError(f"{op}: {problem}, got {', '.join(operands)}")


def _batched(primitive: Primitive, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if input.ndim == weight.ndim:
        return primitive(input, weight, bias, geometry)
    return primitive(input.unsqueeze(0), weight, bias, geometry).squeeze(0)


def margins_of(op: str, padding: Sizes | str, sizes: Shape, strides: Shape, dilations: Shape) -> list[tuple[int, int]]:
    """The padding before and after each dimension. Where "same" needs an odd amount, the extra one comes after."""
    if not isinstance(padding, str):
        return [(n, n) for n in sizes_of(op, "padding", padding, len(sizes), 0)]
    if padding == "valid":
        return [(0, 0)] * len(sizes)
    if padding != "same":
        raise RuntimeError(f"{op}: padding must be 'same', 'valid' or integers, got {padding!r}")
    if max(strides) > 1:
        raise RuntimeError(f"{op}: padding='same' needs a stride of 1, got {strides}")
    totals = [(size - 1) * dilation for size, dilation in zip(sizes, dilations)]
    return [(total // 2, total - total // 2) for total in totals]


def _define_convolution(rank: int) -> Callable[..., Tensor]:
    op = f"conv{rank}d"

    @composite(op)
    @remembered
    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """Slide `weight` (outputs, channels / groups, *kernel) over `input` ([batch,] channels, *extents).

        As in PyTorch, the kernel is not flipped. `padding` is zeros on both sides, or "same" or "valid".
        """
        _check_operands(op, rank, input, weight, bias, groups, False)
        extents, sizes = input._shape[-rank:], weight._shape[2:]
        strides, dilations = sizes_of(op, "stride", stride, rank), sizes_of(op, "dilation", dilation, rank)
        margins = margins_of(op, padding, sizes, strides, dilations)
        slides = tuple(
            Slide((n + before + after - (size - 1) * gap - 1) // step + 1, size, step, gap, before)
            for n, size, step, gap, (before, after) in zip(extents, sizes, strides, dilations, margins)
        )
        if min(slide.windows for slide in slides) < 1:
            raise RuntimeError(
                f"{op}: a kernel of size {sizes} and dilation {dilations} does not fit in {describe(input)} "
                f"with padding {padding}"
            )
        return _batched(_convolve, input, weight, bias, Geometry(extents, slides, groups))

    convolution.__name__ = convolution.__qualname__ = op
    return convolution


def _define_transposed(rank: int) -> Callable[..., Tensor]:
    op = f"conv_transpose{rank}d"

    @composite(op)
    @remembered
    def transposed(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """Apply the transpose of the convolution with `weight` (channels, outputs / groups, *kernel).

        A strided convolution gives one shape for inputs of several sizes. `output_padding` chooses among those.
        """
        _check_operands(op, rank, input, weight, bias, groups, True)
        strides, dilations = sizes_of(op, "stride", stride, rank), sizes_of(op, "dilation", dilation, rank)
        paddings = sizes_of(op, "padding", padding, rank, 0)
        extras = sizes_of(op, "output_padding", output_padding, rank, 0)
        slides = tuple(map(Slide, input._shape[-rank:], weight._shape[2:], strides, dilations, paddings))
        if any(extra >= max(slide.stride, slide.dilation) for extra, slide in zip(extras, slides)):
            raise RuntimeError(f"{op}: output_padding {extras} must be below stride {strides} or dilation {dilations}")
        extents = tuple(slide.reach - 2 * slide.padding + extra for extra, slide in zip(extras, slides))
        if min(extents) < 1:
            raise RuntimeError(f"{op}: with padding {paddings}, {describe(input)} gives an output of size {extents}")
        return _batched(_transposed, input, weight, bias, Geometry(extents, slides, groups))

    transposed.__name__ = transposed.__qualname__ = op
    return transposed


conv1d, conv2d, conv3d = map(_define_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_define_transposed, (1, 2, 3))
