"""The embedding layer."""

from typing import Self

from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, describe
from microtorch.nn import init
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.shared import unusual
from microtorch.nn.parameter import Parameter
from microtorch.ops.making.creation import empty
from microtorch.ops.moving.embedding import embedding, padding_row

__all__ = ["Embedding"]


class Embedding(Module):
    """A table of learned vectors: from indices of shape `(*)` to `(*, embedding_dim)`. See `functional.embedding`.

    The weight starts standard normal, with zeros in row `padding_idx`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = shape = num_embeddings, embedding_dim
        self.padding_idx = padding_row("Embedding", padding_idx, num_embeddings)
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self.sparse = sparse
        if _weight is not None and _weight.shape != shape:
            raise AssertionError(f"Embedding: expected a weight of shape {shape}, got {describe(_weight)}")
        self.weight = Parameter(empty(shape, device=device, dtype=dtype) if _weight is None else _weight, not _freeze)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """Make a layer whose weight shares the memory of this matrix, and with `freeze` is not learned."""
        if embeddings.ndim != 2:
            raise AssertionError(f"Embedding.from_pretrained: expected a matrix, got {describe(embeddings)}")
        rows, columns = embeddings.shape
        return cls(rows, columns, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, embeddings, freeze)

    @no_grad()
    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    def extra_repr(self) -> str:
        rest = unusual(vars(self), padding_idx=None, max_norm=None, norm_type=2, scale_grad_by_freq=False, sparse=False)
        return f"{self.num_embeddings}, {self.embedding_dim}{rest}"
