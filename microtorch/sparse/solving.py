"""Triangular systems."""

import math
from typing import NamedTuple

from microtorch.backends.common.sparse import Rows
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.linalg import solve_triangular
from microtorch.ops.arguments import check_tensors
from microtorch.ops.binding import op
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.primitives import conjugate
from microtorch.sparse.entries import STRIDED, as_rows, oriented
from microtorch.sparse.products import as_columns, from_columns, is_narrow, sample


class TriangularSolution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


_solve = Primitive("TriangularSolve", "sparse_solve(rows, values, b, upper, unit)")
_in_triangle = Primitive(
    "InTriangle",
    lambda backend, rows, upper, unit: (rows.indices - backend.row_numbers(rows)) * (1 if upper else -1) >= int(unit),
    creates=True,
)


@_solve.gradient("values", "b")
def _(
    grad: Tensor, rows: Rows, values: Tensor, upper: bool, unit: bool, result: Tensor, needs: list[bool]
) -> tuple[Tensor | None, Tensor]:
    of_b = _solve(*oriented(rows, conjugate(values), True), grad, not upper, unit)
    if not needs[0]:
        return None, of_b
    used = _in_triangle(grad._backend, rows, upper, unit)
    return where(used, -sample(rows, of_b, conjugate(result)), 0), of_b


def _solution(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> Tensor:
    if is_narrow("triangular_solve", b, a):
        return _solution(b.float(), a.float(), upper, transpose, unit).to(b.dtype)
    if a.layout is STRIDED:
        columns = b.unsqueeze(-1) if b.ndim == 1 else b
        x = solve_triangular(a.mT if transpose else a, columns, upper=upper != transpose, unitriangular=unit)
        return (x.squeeze(-1) if b.ndim == 1 else x).contiguous()
    rows, values, by_columns = as_rows(a)
    rows, values = oriented(rows, values, by_columns != transpose)
    x = from_columns(_solve(rows, values, as_columns(b), upper != transpose, unit), b._shape)
    return x if len(values) or unit else x * math.nan


@op()
@composite("triangular_solve")
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> TriangularSolution:
    """Solve `A @ X = input`, or with `transpose` `A.T @ X = input`. `input` is a vector, a matrix or a batch of them.

    Only the triangle of `A` that `upper` names is read, and with `unitriangular` its diagonal is taken as ones.
    Otherwise an absent diagonal entry divides as a zero does, and a matrix without entries gives NaN.
    """
    check_tensors("triangular_solve", A=A)
    both = f"{describe(A)} and {describe(input)}"
    if (A.ndim > 2 and A.layout is not STRIDED) or input.layout is not STRIDED:
        raise NotImplementedError(
            f"triangular_solve: expected one sparse matrix at most, and a strided right-hand side, got {both}"
        )
    if not input.ndim or A._shape[-2:] != (input._shape[max(input.ndim - 2, 0)],) * 2:
        raise RuntimeError(f"triangular_solve: A must be square, with as many rows as the right-hand side; got {both}")
    x = _solution(input, A, bool(upper), bool(transpose), bool(unitriangular))
    return TriangularSolution(x, (A.expand(*x._shape[:-2], -1, -1) if min(A.ndim, input.ndim) > 2 else A).clone())
