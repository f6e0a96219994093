"""What the functions of `linalg` share: the checks of their operands, and the report of a failure."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core.dtypes import FLOATING
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import check_one_dtype, check_tensors
from microtorch.ops.binding import F, op
from microtorch.ops.making.creation import eye

SINGULAR = "is singular: element {} of its factor's diagonal is zero"


class LinAlgError(RuntimeError):
    """A matrix is singular, not positive definite or not finite, or an iteration on it did not converge."""


@composite("precise")
def _precisely(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def precise_op(is_method: bool = False) -> Callable[[F], F]:
    """`op`, for a function that autocast runs wholly in float32."""

    def publish(function: F) -> F:
        def call(*args: Any, **kwargs: Any) -> Any:
            if "input" in kwargs:  # where PyTorch documents the name `A`, it often takes only this one
                args = kwargs.pop("input"), *args
            return _precisely(function, *args, **kwargs)

        return op(is_method=is_method)(update_wrapper(call, function))  # type: ignore[return-value]

    return publish


def check_matrices(op: str, A: Tensor, square: bool = True) -> None:
    check_tensors(op, A=A)
    if A.ndim < 2 or (square and A._shape[-1] != A._shape[-2]):
        raise RuntimeError(f"{op}: expected a {'square ' * square}matrix or a batch of them, got {describe(A)}")
    if A.dtype._category < FLOATING or A.dtype.itemsize < 4:
        raise RuntimeError(f"{op}: expected float32, float64 or complex numbers, got {describe(A)}")


def check_system(op: str, A: Tensor, B: Tensor, left: bool = True, square: bool = True) -> None:
    """That `A @ X = B` makes sense, or without `left` `X @ A = B`."""
    check_matrices(op, A, square)
    check_one_dtype(op, A, B)
    clash = any(m != n and 1 not in (m, n) for m, n in zip(A._shape[-3::-1], B._shape[-3::-1]))
    if B.ndim < 2 or clash or B._shape[-2 if left else -1] != A._shape[-2]:
        equation = "A @ X = B" if left else "X @ A = B"
        raise RuntimeError(f"{op}: cannot solve {equation} for A {describe(A)} and B {describe(B)}")


def report(backend: Backend, info: Array, op: str, fault: str) -> None:
    """Raise for the first matrix whose `info` is not zero. That number fills any gap in `fault`."""
    if info.any():
        info = backend.to_host(info)
        place = tuple(np.argwhere(info)[0].tolist())
        which = f"batch element {place[0] if len(place) == 1 else place}" if place else "the matrix"
        raise LinAlgError(f"{op}: {which} {fault.format(info[place])}")


check_info = Primitive("CheckInfo", report, inspects=True)


def identity(rows: int, like: Tensor, columns: int | None = None) -> Tensor:
    return eye(rows, columns, dtype=like.dtype, device=like.device)
