"""Contraction: the matrix product, generalised to named axes, other algebras and operands that are never stored."""

from microtorch.contraction.functions import einsum, tensordot

__all__ = ["einsum", "tensordot"]
