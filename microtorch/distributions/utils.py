"""Helpers for writing a distribution."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from microtorch.core import dtypes
from microtorch.core.grad_mode import enable_grad
from microtorch.core.tensor import Tensor, describe, is_grad_enabled, type_name
from microtorch.ops import broadcast_tensors, cat, full, tensor
from microtorch.ops.making.sampling import randn

__all__ = [
    "broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits", "tril_matrix_to_vec",
    "vec_to_tril_matrix",
]  # fmt: skip


class lazy_property:
    """A property that is computed once. It records its history even under `no_grad`, since later uses may need that."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self.wrapped, self.name, self.__doc__ = wrapped, wrapped.__name__, wrapped.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if not is_grad_enabled():
            with enable_grad():
                return self.__get__(instance)
        return vars(instance).setdefault(self.name, self.wrapped(instance))


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Expand tensors and numbers to one shape. Numbers take the first tensor's device and floating-point dtype."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    if len(tensors) < len(values):
        if wrong := [x for x in values if not isinstance(x, Tensor | int | float | np.number)]:
            raise ValueError(f"broadcast_all: expected tensors and numbers, got {type_name(wrong[0])}")
        dtype = next((x.dtype for x in tensors if x.dtype.is_floating_point), dtypes.get_default_dtype())
        device = tensors[0].device if tensors else None
        tensors = [x if isinstance(x, Tensor) else full((), float(x), dtype=dtype, device=device) for x in values]
    return tuple(tensors) if len({x._shape for x in tensors}) == 1 else broadcast_tensors(*tensors)


def clamp_probs(probs: Tensor) -> Tensor:
    """Keep probabilities one `eps` of their dtype away from 0 and 1."""
    eps = dtypes.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def inside_unit_interval(x: Tensor) -> Tensor:
    """Keep clear of 0 and 1, to which rounding leads, and at which densities and inverses are infinite."""
    limits = dtypes.finfo(x.dtype)
    return x.clamp(limits.tiny, 1 - limits.eps)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """Return the logarithms of clamped probabilities or, with `is_binary`, of their odds."""
    return clamp_probs(probs).logit() if is_binary else clamp_probs(probs).log()


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """Return the softmax along the last dimension or, with `is_binary`, the sigmoid."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def _standard_normal(shape: Any, dtype: dtypes.dtype, device: Any) -> Tensor:
    return randn(shape, dtype=dtype, device=device)


def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    return value.sum(tuple(range(-dim, 0))) if dim else value


def triangle_side(count: int) -> int:
    """The side of a triangle of `count` elements."""
    side = math.isqrt(2 * count)
    if side * (side + 1) != 2 * count:
        raise ValueError(f"expected as many elements as a triangle has, such as 1, 3, 6 or 10, got {count}")
    return side


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """Return the elements on and below a diagonal of each square matrix, row by row."""
    places = np.flatnonzero(np.tri(mat._shape[-1], k=diag))
    return mat.flatten(-2).index_select(-1, tensor(places, device=mat.device))


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """Undo `tril_matrix_to_vec`, with zeros elsewhere."""
    if diag > 0:
        raise ValueError(f"vec_to_tril_matrix: diag must not be positive, got {diag} for {describe(vec)}")
    inside = np.tri(triangle_side(vec._shape[-1]) - diag, k=diag, dtype=np.int64)
    places = inside * inside.cumsum().reshape(inside.shape)  # counted from 1, since a zero is put in front
    return cat([vec.new_zeros((*vec._shape[:-1], 1)), vec], -1)[..., tensor(places, device=vec.device)]
