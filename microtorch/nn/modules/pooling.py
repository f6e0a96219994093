"""Pooling layers. Each passes its arguments to the function of the same name."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from microtorch.core.tensor import Tensor
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.shared import FunctionLayer
from microtorch.ops.sliding import pooling
from microtorch.ops.sliding.convolution import Sizes, sizes_of
from microtorch.ops.sliding.pooling import OutputSize

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "FractionalMaxPool2d", "FractionalMaxPool3d",
    "LPPool1d", "LPPool2d", "LPPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d", "MaxUnpool1d", "MaxUnpool2d",
    "MaxUnpool3d",
]  # fmt: skip


class _Pool(Module):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation, self.return_indices = dilation, return_indices

    def _settings(self) -> tuple[Any, ...]:
        return self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dilation={self.dilation}, ceil_mode={self.ceil_mode}"


class MaxPool1d(_MaxPool):
    """The largest element of each window along the last dimension."""

    def forward(self, input: Tensor) -> Any:
        return pooling.max_pool1d(input, *self._settings())


class MaxPool2d(_MaxPool):
    """The largest element of each window over the last two dimensions."""

    def forward(self, input: Tensor) -> Any:
        return pooling.max_pool2d(input, *self._settings())


class MaxPool3d(_MaxPool):
    """The largest element of each window over the last three dimensions."""

    def forward(self, input: Tensor) -> Any:
        return pooling.max_pool3d(input, *self._settings())


class AvgPool1d(_Pool):
    """The mean of each window along the last dimension."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(
            sizes_of("AvgPool1d", "kernel_size", kernel_size, 1),
            None if stride is None else sizes_of("AvgPool1d", "stride", stride, 1),
            sizes_of("AvgPool1d", "padding", padding, 1, 0),
            ceil_mode,
        )
        self.count_include_pad = count_include_pad

    def forward(self, input: Tensor) -> Tensor:
        return pooling.avg_pool1d(
            input, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


class _AvgPool(_Pool):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        return type(self)._function(input, *settings, self.divisor_override)


class AvgPool2d(_AvgPool):
    """The mean of each window over the last two dimensions."""

    _function = pooling.avg_pool2d


class AvgPool3d(_AvgPool):
    """The mean of each window over the last three dimensions."""

    _function = pooling.avg_pool3d


class _Adaptive(Module):
    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}"


class _AdaptiveMax(_Adaptive):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size)
        self.return_indices = return_indices


class AdaptiveAvgPool1d(_Adaptive):
    """The means of `output_size` windows along the last dimension, whatever its length."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_Adaptive):
    """The means of `output_size` windows over the last two dimensions, whatever their sizes."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(_Adaptive):
    """The means of `output_size` windows over the last three dimensions, whatever their sizes."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool3d(input, self.output_size)


class AdaptiveMaxPool1d(_AdaptiveMax):
    """The maxima of `output_size` windows along the last dimension, whatever its length."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool1d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool2d(_AdaptiveMax):
    """The maxima of `output_size` windows over the last two dimensions, whatever their sizes."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool2d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool3d(_AdaptiveMax):
    """The maxima of `output_size` windows over the last three dimensions, whatever their sizes."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool3d(input, self.output_size, self.return_indices)


class _LPPool(FunctionLayer):
    def __init__(
        self, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__(norm_type=norm_type, kernel_size=kernel_size, stride=stride, ceil_mode=ceil_mode)


class LPPool1d(_LPPool):
    """The norm of each window along the last dimension."""

    _function = pooling.lp_pool1d


class LPPool2d(_LPPool):
    """The norm of each window over the last two dimensions."""

    _function = pooling.lp_pool2d


class LPPool3d(_LPPool):
    """The norm of each window over the last three dimensions."""

    _function = pooling.lp_pool3d


class _MaxUnpool(FunctionLayer):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__(kernel_size=kernel_size, stride=kernel_size if stride is None else stride, padding=padding)

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:  # type: ignore[override]
        return self._call(input, indices, output_size=output_size)


class MaxUnpool1d(_MaxUnpool):
    """Puts the results of `MaxPool1d` back at their indices, among zeros."""

    _function = pooling.max_unpool1d


class MaxUnpool2d(_MaxUnpool):
    """Puts the results of `MaxPool2d` back at their indices, among zeros."""

    _function = pooling.max_unpool2d


class MaxUnpool3d(_MaxUnpool):
    """Puts the results of `MaxPool3d` back at their indices, among zeros."""

    _function = pooling.max_unpool3d


class _FractionalMaxPool(FunctionLayer):
    def __init__(
        self,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        if (output_size is None) == (output_ratio is None):
            raise ValueError(f"{type(self).__name__}: expected either output_size or output_ratio")
        super().__init__(
            kernel_size=kernel_size, output_size=output_size, output_ratio=output_ratio, return_indices=return_indices
        )
        self.register_buffer("_random_samples", _random_samples)

    def forward(self, input: Tensor) -> Any:
        return self._call(input, _random_samples=self._random_samples)


class FractionalMaxPool2d(_FractionalMaxPool):
    """The maxima of windows over the last two dimensions, in uneven steps drawn at random."""

    _function = pooling.fractional_max_pool2d


class FractionalMaxPool3d(_FractionalMaxPool):
    """The maxima of windows over the last three dimensions, in uneven steps drawn at random."""

    _function = pooling.fractional_max_pool3d
