"""Matrix products with scales, zero points, a bias, dropout and post-ops, in one pass. See docs/fused.md."""

from microtorch.fused.operands import QuantizedTensor, Spec, pack
from microtorch.fused.plan import Plan, matmul
from microtorch.fused.post_ops import Binary, Eltwise, PRelu, Sum

__all__ = ["Binary", "Eltwise", "PRelu", "Plan", "QuantizedTensor", "Spec", "Sum", "matmul", "pack"]
