"""The linear layer, and the layer that does nothing."""

from typing import Any

from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.tensor import Tensor
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.shared import start_uniform
from microtorch.nn.parameter import Parameter
from microtorch.ops.making.creation import empty
from microtorch.ops.products import linear

__all__ = ["Identity", "Linear"]


class Linear(Module):
    """`y = x @ weight.T + bias`, from `(*, in_features)` to `(*, out_features)`, recorded as one "Gemm" node.

    Weight and bias start uniform within `1 / sqrt(in_features)` of zero.
    """

    bias: Parameter  # or None, but PyTorch's type spares users' code a check

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(empty(out_features, in_features, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(empty(out_features, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        start_uniform((self.weight, self.bias), self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input
