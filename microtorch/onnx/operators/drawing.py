"""Random operators. They draw from our own stream, which `manual_seed` sets, so a node with a `seed` is refused."""

from collections.abc import Sequence

from microtorch.core.tensor import Tensor
from microtorch.onnx.operators.table import operator
from microtorch.onnx.tensors import dtype_of


def _blank(like: Tensor, dtype: int, shape: Sequence[int] | None = None) -> Tensor:
    """A node that has no input is given one at load, which says where the model is."""
    return like.new_empty(like._shape if shape is None else shape, dtype=dtype_of(dtype) if dtype else like.dtype)


@operator("RandomNormalLike", frozen=[0], settles=False)
def normal_like(like: Tensor, *, dtype: int = 0, mean: float = 0, scale: float = 1) -> Tensor:
    return _blank(like, dtype).normal_(mean, scale)


@operator("RandomUniformLike", frozen=[0], settles=False)
def uniform_like(like: Tensor, *, dtype: int = 0, low: float = 0, high: float = 1) -> Tensor:
    return _blank(like, dtype).uniform_(low, high)


@operator("RandomNormal", settles=False)
def normal(like: Tensor, *, shape: Sequence[int], dtype: int = 1, mean: float = 0, scale: float = 1) -> Tensor:
    return _blank(like, dtype, shape).normal_(mean, scale)


@operator("RandomUniform", settles=False)
def uniform(like: Tensor, *, shape: Sequence[int], dtype: int = 1, low: float = 0, high: float = 1) -> Tensor:
    return _blank(like, dtype, shape).uniform_(low, high)


@operator("Bernoulli", settles=False)
def bernoulli(chances: Tensor, *, dtype: int = 0) -> Tensor:
    return chances.detach().bernoulli().to(dtype_of(dtype) if dtype else chances.dtype)


@operator("Multinomial", settles=False)
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1) -> Tensor:
    return logits.detach().softmax(-1).multinomial(sample_size, True).to(dtype_of(dtype))
