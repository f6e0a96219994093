"""Contraction: the matrix product, generalised to named axes, other algebras and operands that are never stored."""

from microtorch.contraction.explanation import explain
from microtorch.contraction.functions import contract, einsum, tensordot
from microtorch.contraction.operands import Procedural, Routed, Scaled, Windowed

__all__ = ["Procedural", "Routed", "Scaled", "Windowed", "contract", "einsum", "explain", "tensordot"]
