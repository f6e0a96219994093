"""Convolution layers."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.tensor import Tensor, describe
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.shared import start_uniform, unusual
from microtorch.nn.parameter import Parameter
from microtorch.ops.arguments import Shape
from microtorch.ops.making.creation import empty
from microtorch.ops.moving.rearranging import pad
from microtorch.ops.sliding import convolution
from microtorch.ops.sliding.convolution import Sizes, margins_of, sizes_of

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(Module):
    """Weight and bias start uniform within `1 / sqrt(weight[0].numel())` of zero."""

    _rank: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    transposed: ClassVar[bool] = False
    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        name, rank = type(self).__name__, self._rank
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{name}: {in_channels} and {out_channels} channels do not divide into {groups} groups")
        modes = ("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")
        if padding_mode not in modes:
            raise ValueError(f"{name}: padding_mode must be one of {modes}, got {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = sizes_of(name, "kernel_size", kernel_size, rank)
        self.stride, self.dilation = sizes_of(name, "stride", stride, rank), sizes_of(name, "dilation", dilation, rank)
        self.padding = padding if isinstance(padding, str) else sizes_of(name, "padding", padding, rank, 0)
        self.output_padding: Shape = (0,) * rank
        self.padding_mode = padding_mode
        try:
            self._margins()
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = Parameter(empty(first, second // groups, *self.kernel_size, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(empty(out_channels, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        start_uniform((self.weight, self.bias), math.prod(self.weight.shape[1:]))

    def _margins(self) -> list[tuple[int, int]]:
        return margins_of(type(self).__name__, self.padding, self.kernel_size, self.stride, self.dilation)

    @property
    def _reversed_padding_repeated_twice(self) -> list[int]:
        """The margins as `pad` takes them, under the name that subclasses written for PyTorch know."""
        return [n for pair in self._margins()[::-1] for n in pair]

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Subclasses that change the weight, written for PyTorch, call this by name."""
        padding: Sizes | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return type(self)._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        settings = {**vars(self), "bias": self.bias is not None}
        rest = unusual(
            settings, padding=zeros, dilation=ones, output_padding=zeros, groups=1, bias=True, padding_mode="zeros"
        )
        sizes = f"kernel_size={self.kernel_size}, stride={self.stride}"
        return f"{self.in_channels}, {self.out_channels}, {sizes}{rest}"


class _ConvTransposeNd(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = sizes_of(type(self).__name__, "output_padding", output_padding, self._rank, 0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, with or without the batch and channel sizes, takes the place of `output_padding`."""
        extras = self.output_padding if output_size is None else self._output_padding(input, tuple(output_size))
        return type(self)._function(
            input, self.weight, self.bias, self.stride, self.padding, extras, self.groups, self.dilation
        )

    def _output_padding(self, input: Tensor, wanted: Shape) -> Shape:
        least = [
            (n - 1) * stride + (size - 1) * dilation + 1 - sum(margin)
            for n, size, stride, dilation, margin in zip(
                input.shape[-self._rank :], self.kernel_size, self.stride, self.dilation, self._margins()
            )
        ]
        extras = tuple(size - n for size, n in zip(wanted[-self._rank :], least))
        if len(wanted) not in (self._rank, input.ndim) or not all(
            0 <= n < step for n, step in zip(extras, self.stride)
        ):
            raise ValueError(
                f"{type(self).__name__}: for {describe(input)}, output_size must be {least} or less than a stride "
                f"more, got {wanted}"
            )
        return extras


class Conv1d(_ConvNd):
    """Convolution of `([batch,] in_channels, length)`: see `functional.conv1d`."""

    _rank, _function = 1, convolution.conv1d


class Conv2d(_ConvNd):
    """Convolution of `([batch,] in_channels, height, width)`: see `functional.conv2d`."""

    _rank, _function = 2, convolution.conv2d


class Conv3d(_ConvNd):
    """Convolution of `([batch,] in_channels, depth, height, width)`: see `functional.conv3d`."""

    _rank, _function = 3, convolution.conv3d


class ConvTranspose1d(_ConvTransposeNd):
    """The transpose of `Conv1d`, which lengthens its input by the stride."""

    _rank, _function = 1, convolution.conv_transpose1d


class ConvTranspose2d(_ConvTransposeNd):
    """The transpose of `Conv2d`, which enlarges its input by the stride."""

    _rank, _function = 2, convolution.conv_transpose2d


class ConvTranspose3d(_ConvTransposeNd):
    """The transpose of `Conv3d`, which enlarges its input by the stride."""

    _rank, _function = 3, convolution.conv_transpose3d
