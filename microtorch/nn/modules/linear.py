"""The linear layer, layers that compare two vectors, and the layer that does nothing."""

from typing import Any

from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.shared import start_uniform
from microtorch.nn.parameter import Parameter
from microtorch.ops.arguments import check_tensors
from microtorch.ops.making.creation import empty
from microtorch.ops.products import linear
from microtorch.ops.reducing.margins import pairwise_distance
from microtorch.ops.reducing.normalization import cosine_similarity

__all__ = ["Bilinear", "CosineSimilarity", "Identity", "Linear", "PairwiseDistance"]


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


@composite("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x1 @ weight[k] @ x2 + bias[k]` for each `k`, and each pair of vectors along the last dimensions."""
    check_tensors("bilinear", input1=input1, input2=input2, weight=weight)
    given, batch = (input1, input2, weight, *([] if bias is None else [bias])), input1._shape[:-1]
    outputs, first, second = weight._shape if weight.ndim == 3 else (-1, -1, -1)
    if [x._shape for x in given] != [(*batch, first), (*batch, second), weight._shape, (outputs,)][: len(given)]:
        raise RuntimeError(f"bilinear: the inputs, weight and bias do not fit: {', '.join(map(describe, given))}")
    halves = linear(input2, weight.flatten(0, 1)).unflatten(-1, (outputs, first))
    result = (halves @ input1.unsqueeze(-1)).squeeze(-1)
    return result if bias is None else result + bias


class Bilinear(Module):
    """`y[k] = x1 @ weight[k] @ x2 + bias[k]`. Weight and bias start uniform within `1 / sqrt(in1_features)` of zero."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = Parameter(empty(out_features, in1_features, in2_features, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(empty(out_features, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        start_uniform((self.weight, self.bias), self.in1_features)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        inputs = f"in1_features={self.in1_features}, in2_features={self.in2_features}"
        return f"{inputs}, out_features={self.out_features}, bias={self.bias is not None}"


class CosineSimilarity(Module):
    """The cosine of the angle between each pair of vectors along `dim`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    """The distance of order `p` between each pair of vectors along the last dimension."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__()
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input
