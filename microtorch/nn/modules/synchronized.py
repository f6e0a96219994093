"""Batch normalisation whose batch is spread over the ranks of a distributed job."""

from typing import Any

from microtorch.autograd.function import Function
from microtorch.backends.common.reducing import channel_shape
from microtorch.core.attributes import DeviceLike
from microtorch.core.tensor import Tensor, describe
from microtorch.distributed import all_reduce, get_world_size, is_initialized
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.normalization import _BatchNorm
from microtorch.ops.arguments import narrowed, widened
from microtorch.ops.moving.joining import cat
from microtorch.ops.reducing.normalization import batch_norm

__all__ = ["SyncBatchNorm"]


class _SumOverRanks(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        all_reduce(total := x.clone())
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.apply(grad)


def _over_ranks(
    input: Tensor, means: Any, variances: Any, weight: Any, bias: Any, _: bool, momentum: float, eps: float
) -> Tensor:
    x, axes = widened(input), (0, *range(2, input.ndim))
    totals = _SumOverRanks.apply(cat([x.sum(axes), x.new_full((1,), x.numel() // x.size(1))]))
    count = totals[-1].detach()
    centred = x - (mean := totals[:-1] / count).view(shape := channel_shape(x._shape))
    variance = _SumOverRanks.apply(centred.square().sum(axes)) / count
    if means is not None:
        means.lerp_(mean.detach().to(means.dtype), momentum)
        variances.lerp_((variance.detach() * count / (count - 1)).to(variances.dtype), momentum)
    result = centred * ((1 if weight is None else weight) * (variance + eps).rsqrt()).view(shape)
    return narrowed(result if bias is None else result + bias.view(shape), input)


class SyncBatchNorm(_BatchNorm):
    """Batch norm of `(batch, channels, *)`, which in training measures the batches of all ranks together."""

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True,
        track_running_stats: bool = True, process_group: None = None, device: DeviceLike = None, dtype: Any = None, *,
        bias: bool = True,
    ) -> None:  # fmt: skip
        if process_group is not None:
            raise NotImplementedError("SyncBatchNorm: there is only the default process group; pass None")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"SyncBatchNorm: expected 2D input or more, got {describe(input)}")

    def _normalized(self, *arguments: Any) -> Tensor:
        is_spread = self.training and is_initialized() and get_world_size() > 1
        return (_over_ranks if is_spread else batch_norm)(*arguments)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: None = None) -> Module:
        """Return the model with each batch norm replaced by one of these, which has the same parameters and buffers."""
        if isinstance(old := module, _BatchNorm):
            module = cls(old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats, process_group)
            for name, member in {**old._parameters, **old._buffers}.items():
                setattr(module, name, member)
            module.training = old.training
        for name, child in list(old.named_children()):
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module
