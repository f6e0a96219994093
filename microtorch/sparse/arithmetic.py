"""Sums, scaling, and the elementwise functions that leave zeros alone."""

from contextlib import suppress
from typing import Any

from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.seam import SPARSE, Operation
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, Shape, broadcasts_to
from microtorch.ops.elementwise.primitives import decomposed, is_sparse
from microtorch.ops.reducing import reductions
from microtorch.sparse.entries import (
    STRIDED,
    assemble,
    assemble_flat,
    check_sparse,
    collect,
    coordinates_of,
    flat_values,
    pattern_of,
    place,
    placed_on,
    rule_for,
    united,
    values_of,
    values_on,
)
from microtorch.sparse.storage import COO, CSC, CSR


def check_fits(op: str, other: Tensor, shape: Shape) -> None:
    """A strided tensor may broadcast to a shape. A sparse one must have it."""
    if other._shape != shape and (other.layout is not STRIDED or not broadcasts_to(other, shape)):
        raise RuntimeError(f"{op}: cannot broadcast {describe(other)} to {shape}")


@rule_for("Add")
def _added(a: Any, b: Any) -> Tensor:
    """Two sparse tensors give one in the layout of the first. With a strided one, the result is strided."""
    a, b = (a, b) if is_sparse(a) else (b, a)
    pattern = pattern_of(a)
    if not isinstance(b, Tensor):
        if b != 0:  # where Python's sum() starts
            raise NotImplementedError(f"add: adding a number would fill {describe(a)}; call to_dense() first")
        return a.clone()
    check_fits("add", b, a._shape)
    if b.layout is STRIDED:
        return place(flat_values(a), coordinates_of("add", pattern), a._shape, b)
    if pattern.matches(pattern_of(b)):
        return assemble(values_of(a) + values_of(b), pattern)
    union, a_places, b_places = united("add", a._backend, pattern, pattern_of(b))
    return assemble_flat(placed_on(flat_values(b), b_places, union, placed_on(flat_values(a), a_places, union)), union)


@rule_for("Mul")
def _multiplied(a: Any, b: Any) -> Tensor:
    """The result has the pattern of the first sparse operand."""
    a, b = (a, b) if is_sparse(a) else (b, a)
    if isinstance(b, Tensor):
        check_fits("mul", b, a._shape)
        b = values_on(b, pattern_of(a))
    return assemble(values_of(a) * b, pattern_of(a))


@rule_for("Div")
def _divided(a: Any, b: Any) -> Tensor:
    if isinstance(b, Tensor) and b.ndim:
        raise NotImplementedError(f"div: with sparse tensors, the divisor must be a number, not {describe(b)}")
    return assemble(values_of(a) / b, pattern_of(a))


@rule_for("Pow")
def _raised(a: Any, b: Any) -> Tensor:
    if not isinstance(b, int | float) or not b > 0:
        raise NotImplementedError("pow: with sparse tensors, the exponent must be a positive number")
    return assemble(values_of(a) ** b, pattern_of(a))


@rule_for("Sum")
def _summed(x: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    pattern, values = pattern_of(x), flat_values(x)
    kept = [axis for axis in range(x.ndim) if keepdim or axis not in axes]
    if not kept:
        return reductions._sum(values, (0,), False)
    at = coordinates_of("sum", pattern)
    return collect(
        "sum",
        values.clone(),
        tuple(at[axis] * 0 if axis in axes else at[axis] for axis in kept),
        tuple(1 if axis in axes else x._shape[axis] for axis in kept),
        x.layout if keepdim and x.layout in (CSR, CSC) else COO,
        pattern.index_dtype,
    )


def sum(input: Tensor, dim: Dims = None, dtype: dtypes.dtype | None = None) -> Tensor:
    """Sum a sparse tensor along `dim`. The result is COO, or strided if no dimension is left."""
    check_sparse("sparse.sum", input)
    return input.sum(dim, dtype=dtype)


@rule_for("Norm")
def _whole_norm(x: Tensor, axes: Shape, keepdim: bool, order: float) -> Tensor:
    if keepdim or len(axes) < x.ndim or order != 2:
        raise NotImplementedError(f"norm: only the 2-norm of all of {describe(x)} is implemented; call to_dense()")
    return flat_values(x).norm()


def _on_values(primitive: Operation, x: Tensor, *settings: Any) -> Tensor:
    """For a function that gives zero at zero."""
    return assemble(primitive(values_of(x), *settings), pattern_of(x))


def _by_parts(primitive: Primitive, *operands: Any) -> Tensor:
    """For a primitive with no rule. A formula is taken apart, in case its own calls all have one."""
    formula = primitive.formula
    if formula is not None and formula.gradient_of is not None:  # a strided op has been given a sparse gradient
        return primitive(*[x.to_dense() if is_sparse(x) else x for x in operands])
    if formula is not None and formula.numpy is None and not primitive.written(operands):
        with suppress(NotImplementedError):
            return decomposed(formula, *operands)
    found = ", ".join(describe(x) for x in operands if isinstance(x, Tensor))
    raise NotImplementedError(f"{primitive.label(operands)}: not implemented for sparse tensors (operands: {found})")


ZERO_AT_ZERO = """Abs Clone ComplexAbs ComplexSgn Conj Cube FirstPower FourthPower HalfPower Imag Neg Real Relu Sgn
    Square Tanh To"""
SPARSE.rules.update(dict.fromkeys(ZERO_AT_ZERO.split(), _on_values))
SPARSE.default = _by_parts
rule_for("Inverse", "InverseHalfPower", "InverseSquare")(lambda a: _raised(a, -1))
rule_for("Sub")(lambda a, b: _added(a, -b))
