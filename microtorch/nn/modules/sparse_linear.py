"""A linear layer whose weight is sparse."""

from collections.abc import Sequence
from typing import Self

from microtorch.core.attributes import layout as Layout
from microtorch.core.tensor import Tensor, describe
from microtorch.nn.modules.linear import Linear
from microtorch.nn.modules.module import Module
from microtorch.nn.parameter import Parameter
from microtorch.ops.arguments import check_tensors
from microtorch.ops.products import linear

__all__ = ["SparseLinear"]


class SparseLinear(Module):
    """`y = x @ weight.T + bias`, with a sparse `(out_features, in_features)` weight in any layout.

    The parameters share the memory of the tensors given. Training changes the stored values, and never the pattern.
    """

    bias: Parameter | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        check_tensors("SparseLinear", weight=weight)
        if weight.layout is Layout.strided or weight.ndim != 2:
            raise RuntimeError(f"SparseLinear: weight must be a sparse matrix, got {describe(weight)}")
        self.weight = Parameter(weight)
        self.register_parameter("bias", None if bias is None else Parameter(bias))
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise RuntimeError(f"SparseLinear: the bias, {describe(bias)}, does not fit the weight, {describe(weight)}")

    @classmethod
    def from_linear(
        cls, layer: Linear, layout: Layout = Layout.sparse_csr, blocksize: Sequence[int] | None = None
    ) -> Self:
        """Copy a pruned `Linear`, keeping the weights that are not zero, or the blocks that hold any."""
        weight = layer.weight.detach().to_sparse(layout=layout, blocksize=blocksize)
        made = cls(weight, None if layer.bias is None else layer.bias.detach().clone())
        for name, parameter in made.named_parameters():
            parameter.requires_grad = getattr(layer, name).requires_grad
        return made.train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"layout={self.weight.layout.name}, nnz={self.weight._nnz()}"
        )
