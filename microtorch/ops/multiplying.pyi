from typing import Any

from microtorch.core.primitive import Primitive

GEMM_RULES: dict[str, Any]
MATMUL: Primitive
GEMM: Primitive
