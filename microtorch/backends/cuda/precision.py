"""How exactly a GPU multiplies float32 matrices."""

from typing import Any


class MatmulSwitches:
    """`backends.cuda.matmul`. `allow_tf32` lets float32 products round their operands to TF32, for tensor cores.

    Sums of 16-bit products are always kept in float32, whatever the two `reduction` switches allow.
    """

    __slots__ = ("_level", "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")

    def __init__(self) -> None:
        self._level = "highest"
        self.allow_bf16_reduced_precision_reduction = self.allow_fp16_reduced_precision_reduction = False

    @property
    def allow_tf32(self) -> bool:
        return self._level != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        self._level = "high" if allowed else "highest"

    @property
    def fp32_precision(self) -> str:
        return "tf32" if self.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, name: Any) -> None:
        if name not in ("ieee", "tf32", "none"):
            raise RuntimeError(f"fp32_precision: expected 'ieee', 'tf32' or 'none', not {name!r}")
        self.allow_tf32 = name == "tf32"


matmul = MatmulSwitches()


def set_float32_matmul_precision(precision: str) -> None:
    """Let float32 products on a GPU use TF32 ("high" or "medium"), or not ("highest"). The CPU's are unchanged."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: expected 'highest', 'high' or 'medium', not {precision!r}")
    matmul._level = precision


def get_float32_matmul_precision() -> str:
    """Return "highest", "high" or "medium"."""
    return matmul._level
