"""Forward mode by hand: give tensors tangents, compute, and read the results' tangents."""

from typing import NamedTuple

from microtorch._transforms.tangents import Tangents
from microtorch.core.levels import levels
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import check_tensors

__all__ = ["UnpackedDualTensor", "dual_level", "enter_dual_level", "exit_dual_level", "make_dual", "unpack_dual"]


class UnpackedDualTensor(NamedTuple):
    """What `unpack_dual` returns."""

    primal: Tensor
    tangent: Tensor | None


def _level(op: str, level: int | None) -> Tangents:
    if not 0 <= (level or 0) < len(levels.tangents):
        raise RuntimeError(f"{op}: there is no level {level or 0} of forward mode; use `with dual_level():`")
    return levels.tangents[-1 if level is None else level]


def enter_dual_level() -> int:
    """Begin a level of forward mode in this thread, and return its number. Levels nest."""
    Tangents().__enter__()
    return len(levels.tangents) - 1


def exit_dual_level(*, level: int | None = None) -> None:
    """End the innermost level, and drop its tangents."""
    ending = _level("exit_dual_level", level)
    if ending is not levels.tangents[-1]:
        raise RuntimeError(f"exit_dual_level: level {level} is not the innermost")
    ending.__exit__()


class dual_level:
    """Within the block, tensors can carry tangents."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *exception: object) -> None:
        exit_dual_level()


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """Return a tensor with the same memory and history, and this tangent."""
    return _level("make_dual", level).dual("make_dual", tensor, tangent)


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """Return the tensor without its tangent, and the tangent, which is None where it is known to be zero."""
    check_tensors("unpack_dual", tensor=tensor)
    if level is None and not levels.tangents:
        return UnpackedDualTensor(tensor, None)
    return UnpackedDualTensor(*_level("unpack_dual", level).unpacked(tensor))
