"""Layers that reshape, resize or pad."""

from collections.abc import Sequence

from microtorch.core.tensor import Tensor
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.shared import FunctionLayer
from microtorch.ops.moving.rearranging import pad
from microtorch.ops.sliding.convolution import Sizes
from microtorch.ops.sliding.patches import fold, unfold
from microtorch.ops.sliding.resizing import channel_shuffle, interpolate, pixel_shuffle, pixel_unshuffle

__all__ = [
    "ChannelShuffle", "CircularPad1d", "CircularPad2d", "CircularPad3d", "ConstantPad1d", "ConstantPad2d",
    "ConstantPad3d", "Flatten", "Fold", "PixelShuffle", "PixelUnshuffle", "ReflectionPad1d", "ReflectionPad2d",
    "ReflectionPad3d", "ReplicationPad1d", "ReplicationPad2d", "ReplicationPad3d", "Unflatten", "Unfold", "Upsample",
    "UpsamplingBilinear2d", "UpsamplingNearest2d", "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip


class Flatten(Module):
    """Merges the dimensions from `start_dim` to `end_dim`: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"


class Unflatten(Module):
    """Splits dimension `dim` into `unflattened_size`, where one size may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, unflattened_size={self.unflattened_size}"


class Upsample(Module):
    """Resizes the spatial dimensions: see `functional.interpolate`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        if scale_factor is not None:
            scale_factor = (
                tuple(map(float, scale_factor)) if isinstance(scale_factor, Sequence) else float(scale_factor)
            )
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )

    def extra_repr(self) -> str:
        amount = f"size={self.size!r}" if self.scale_factor is None else f"scale_factor={self.scale_factor!r}"
        return f"{amount}, mode={self.mode!r}"


class UpsamplingNearest2d(Upsample):
    """The older name of `Upsample` in "nearest" mode."""

    def __init__(self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    """The older name of `Upsample` in "bilinear" mode, with `align_corners`."""

    def __init__(self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)


class PixelShuffle(Module):
    """Rearranges `(*, channels * r * r, height, width)` into `(*, channels, height * r, width * r)`."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_shuffle(input, self.upscale_factor)

    def extra_repr(self) -> str:
        return f"upscale_factor={self.upscale_factor}"


class PixelUnshuffle(FunctionLayer):
    """Undoes `PixelShuffle`."""

    _function = pixel_unshuffle

    def __init__(self, downscale_factor: int) -> None:
        super().__init__(downscale_factor=downscale_factor)


class ChannelShuffle(FunctionLayer):
    """Interleaves `groups` equal runs of the channels of `(batch, channels, *)`."""

    _function = channel_shuffle

    def __init__(self, groups: int) -> None:
        super().__init__(groups=groups)


class Unfold(FunctionLayer):
    """Copies each patch of an image to a column: see `functional.unfold`."""

    _function = unfold

    def __init__(self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> None:
        super().__init__(kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)


class Fold(FunctionLayer):
    """Adds each column to its patch of an image: see `functional.fold`."""

    _function = fold

    def __init__(
        self, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__(
            output_size=output_size, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride
        )


class _Pad(Module):
    """`padding` is one width for all margins, or a pair for each dimension from the last backwards."""

    _rank: int
    _mode = "constant"
    value = 0.0

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * (2 * self._rank)

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class ConstantPad1d(_ConstantPad):
    """Adds margins of `value`: one width for all, or left and right."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Adds margins of `value`: one width for all, or left, right, top and bottom."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Adds margins of `value`: one width for all, or left, right, top, bottom, front and back."""

    _rank = 3


class ZeroPad1d(_Pad):
    """Adds margins of zeros: one width for all, or left and right."""

    _rank = 1


class ZeroPad2d(_Pad):
    """Adds margins of zeros: one width for all, or left, right, top and bottom."""

    _rank = 2


class ZeroPad3d(_Pad):
    """Adds margins of zeros: one width for all, or left, right, top, bottom, front and back."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Adds margins that mirror the input: one width for all, or left and right."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Adds margins that mirror the input: one width for all, or left, right, top and bottom."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Adds margins that mirror the input: one width for all, or left, right, top, bottom, front and back."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Adds margins that repeat the edges: one width for all, or left and right."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Adds margins that repeat the edges: one width for all, or left, right, top and bottom."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Adds margins that repeat the edges: one width for all, or left, right, top, bottom, front and back."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Adds margins from the far side: one width for all, or left and right."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Adds margins from the far side: one width for all, or left, right, top and bottom."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Adds margins from the far side: one width for all, or left, right, top, bottom, front and back."""

    _rank, _mode = 3, "circular"


_Pad2d = _Pad  # the name that earlier pickles have
