"""Layers that standardise their input, then give it a learned scale and shift."""

from collections.abc import Sequence
from typing import Any, ClassVar

from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.tensor import Tensor, describe
from microtorch.nn import init
from microtorch.nn.modules.module import Module
from microtorch.nn.parameter import Parameter
from microtorch.ops.arguments import Shape, integers_of
from microtorch.ops.making.creation import ones, zeros
from microtorch.ops.reducing.normalization import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from microtorch.ops.sliding.pooling import local_response_norm

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d",
    "LayerNorm", "LocalResponseNorm", "RMSNorm",
]  # fmt: skip


class _Affine(Module):
    """The weight starts at one and the bias at zero."""

    weight: Parameter | None
    bias: Parameter | None

    def __init__(self, shape: Shape, affine: bool, bias: bool, device: DeviceLike, dtype: dtypes.dtype | None) -> None:
        super().__init__()
        for name, make, wanted in (("weight", ones, affine), ("bias", zeros, affine and bias)):
            self.register_parameter(name, Parameter(make(shape, device=device, dtype=dtype)) if wanted else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Affine):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, measured over the last dimensions, `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        shape = integers_of("LayerNorm", (normalized_shape,))
        super().__init__(shape, elementwise_affine, bias, device, dtype)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        affine = f"elementwise_affine={self.elementwise_affine}, bias={self.bias is not None}"
        return f"{self.normalized_shape}, eps={self.eps}, {affine}"


class RMSNorm(_Affine):
    """`x / sqrt(mean(x**2) + eps) * weight`, measured over the last dimensions, `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        shape = integers_of("RMSNorm", (normalized_shape,))
        super().__init__(shape, elementwise_affine, False, device, dtype)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class GroupNorm(_Affine):
    """Standardises each group of channels in each sample of `(batch, num_channels, *)`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups <= 0 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups")
        super().__init__((num_channels,), affine, bias, device, dtype)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        affine = f"affine={self.affine}, bias={self.bias is not None}"
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, {affine}"


class _NormBase(_Affine):
    """A norm of each channel, which may keep running statistics."""

    _ranks: ClassVar[Shape]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    _version = 2  # PyTorch's number for a state that has `num_batches_tracked`
    _optional_state = ("num_batches_tracked",)  # old checkpoints, and those of other libraries, have none

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, value in (
            ("running_mean", zeros(num_features, device=device, dtype=dtype)),
            ("running_var", ones(num_features, device=device, dtype=dtype)),
            ("num_batches_tracked", zeros((), device=device, dtype=dtypes.int64)),
        ):
            self.register_buffer(name, value if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if self.track_running_stats and buffer is not None:
                buffer.fill_(value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            ranks = " or ".join(f"{rank}D" for rank in self._ranks)
            raise ValueError(f"{type(self).__name__}: expected {ranks} input, got {describe(input)}")

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_NormBase):
    """Training uses the batch's statistics, and `eval()` their running averages: plain ones for `momentum=None`."""

    _normalized: Any = staticmethod(batch_norm)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        tracked = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum = self.momentum or 0.0
        if self.momentum is None and tracked is not None:
            momentum = 1 / (int(tracked) + 1)
        frozen = self.training and not self.track_running_stats
        mean, variance = (None, None) if frozen else (self.running_mean, self.running_var)
        training = self.training or mean is None
        result = self._normalized(input, mean, variance, self.weight, self.bias, training, momentum, self.eps)
        if tracked is not None:
            tracked.add_(1)
        return result


class BatchNorm1d(_BatchNorm):
    """Standardises each channel of `(batch, channels)` or `(batch, channels, length)` over the batch."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Standardises each channel of `(batch, channels, height, width)` over the batch."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Standardises each channel of `(batch, channels, depth, height, width)` over the batch."""

    _ranks = (5,)


class _InstanceNorm(_NormBase):
    """With `track_running_stats`, `eval()` uses running averages of the samples' statistics."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"track_running_stats": False, "running_mean": None, "running_var": None} | state)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batch = input if input.ndim == self._ranks[1] else input.unsqueeze(0)
        members = self.running_mean, self.running_var, self.weight, self.bias
        measures = self.training or not self.track_running_stats
        result = instance_norm(batch, *members, measures, self.momentum or 0.0, self.eps)
        return result if batch is input else result.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Standardises each channel in each sample of `([batch,] channels, length)`."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Standardises each channel in each sample of `([batch,] channels, height, width)`."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Standardises each channel in each sample of `([batch,] channels, depth, height, width)`."""

    _ranks = (4, 5)


class LocalResponseNorm(Module):
    """Divides by `(k + alpha * mean(x ** 2)) ** beta`, where the mean is over `size` neighbouring channels."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)

    def extra_repr(self) -> str:
        return f"{self.size}, alpha={self.alpha}, beta={self.beta}, k={self.k}"
