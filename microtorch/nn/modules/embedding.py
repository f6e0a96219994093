"""The embedding layers."""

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
from microtorch.ops.moving.embedding import embedding, embedding_bag, padding_row

__all__ = ["Embedding", "EmbeddingBag"]


class _EmbeddingTable(Module):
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
        self.padding_idx = padding_row(type(self).__name__, padding_idx, num_embeddings)
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        self.sparse = sparse
        if _weight is not None and _weight.shape != shape:
            raise AssertionError(f"{type(self).__name__}: expected a weight of shape {shape}, got {describe(_weight)}")
        self.weight = Parameter(empty(shape, device=device, dtype=dtype) if _weight is None else _weight, not _freeze)
        if _weight is None:
            self.reset_parameters()

    @no_grad()
    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0


class Embedding(_EmbeddingTable):
    """A table of learned vectors: from indices of shape `(*)` to `(*, embedding_dim)`. See `functional.embedding`.

    The weight starts standard normal, with zeros in row `padding_idx`.
    """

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

    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    def extra_repr(self) -> str:
        rest = unusual(vars(self), padding_idx=None, max_norm=None, norm_type=2, scale_grad_by_freq=False, sparse=False)
        return f"{self.num_embeddings}, {self.embedding_dim}{rest}"


class EmbeddingBag(_EmbeddingTable):
    """The "mean", "sum" or "max" of the `Embedding`s in each bag of indices. See `functional.embedding_bag`."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, max_norm: float | None = None, norm_type: float = 2.0,
        scale_grad_by_freq: bool = False, mode: str = "mean", sparse: bool = False, _weight: Tensor | None = None,
        include_last_offset: bool = False, padding_idx: int | None = None, device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:  # fmt: skip
        settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *settings, _weight, False, device, dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, max_norm: float | None = None, norm_type: float = 2.0,
        scale_grad_by_freq: bool = False, mode: str = "mean", sparse: bool = False, include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:  # fmt: skip
        """Make a layer whose weight shares the memory of this matrix, and with `freeze` is not learned."""
        settings = max_norm, norm_type, scale_grad_by_freq, mode, sparse, embeddings, include_last_offset, padding_idx
        return cls(len(embeddings), embeddings.size(-1), *settings).requires_grad_(not freeze)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        settings = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        return embedding_bag(
            input, self.weight, offsets, *settings, per_sample_weights, self.include_last_offset, self.padding_idx
        )

    def extra_repr(self) -> str:
        rest = unusual(vars(self), max_norm=None, norm_type=2, scale_grad_by_freq=False)
        padding = unusual(vars(self), padding_idx=None)
        return f"{self.num_embeddings}, {self.embedding_dim}{rest}, mode={self.mode!r}{padding}"
