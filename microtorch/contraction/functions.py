"""`einsum`, `contract` and `tensordot`."""

import operator
from collections.abc import Sequence
from typing import Any

from microtorch.amp import precisions
from microtorch.backends.common.semirings import SEMIRINGS
from microtorch.contraction.dense import relabel, sum_labels, sum_products
from microtorch.contraction.execution import accumulated, check_sign, execute, result_dtype, setting_for
from microtorch.contraction.operands import Contractible, check_operand
from microtorch.contraction.plan import Schedule, plan_for
from microtorch.contraction.spec import LETTERS, distinct, split_arguments
from microtorch.core.remembering import remembered
from microtorch.core.seam import Operation, composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import axis_of, broadcasts_to, check_tensors
from microtorch.ops.binding import op


@remembered
def einsum(*args: Any) -> Tensor:
    """Sum the products of the operands' elements over the labels that the output lacks.

    It takes `spec, a, b, ...`, or `spec, [a, b, ...]`, or `a, [0, 1], b, [1, 2], ..., [0, 2]`. Without "->", the output
    has the axes under "..." and then, in alphabetical order, the labels that appear once.
    """
    return _summed_products(*split_arguments("einsum", args))


@composite("einsum")
def _summed_products(spec: str, operands: Sequence[Contractible]) -> Tensor:
    return _einsum("einsum", spec, operands)


def _under_autocast(operation: Operation, spec: str, operands: Sequence[Contractible]) -> Tensor:
    lowers = "cuda" in precisions.state.enabled or _has_matrix_product(spec, operands)
    return operation(spec, precisions.converted(operands, True) if lowers else operands)


precisions.RULES["einsum"] = _under_autocast


def _has_matrix_product(spec: str, operands: Sequence[Contractible]) -> bool:
    """Whether two operands share a summed label. On the CPU, autocast lowers no other `einsum`."""
    inputs, output, extents = checked_plan("einsum", spec, operands, "sum_product", False).spec
    summed = [label for label, extent in extents.items() if label not in output and extent != 1]
    return any(sum(label in labels for labels in inputs) > 1 for label in summed)


def contract(
    spec: str,
    *operands: Contractible,
    semiring: str = "sum_product",
    accumulate: Tensor | None = None,
    return_indices: bool = False,
) -> Any:
    """`einsum` in a semiring: "sum_product", "min_plus", "max_plus", "max_product", "log" or "boolean".

    `accumulate` broadcasts to the result, and is combined with it by the semiring's addition. With `return_indices`,
    a minimum or maximum gives `(values, indices)`: the winning coordinate of the summed label, or with any other
    number of summed labels a last axis of coordinates, in the labels' order of first appearance. An index is -1 where
    no term won.
    """
    if semiring == "sum_product" and accumulate is None and not return_indices and isinstance(spec, str):
        return _einsum("contract", spec, operands)
    return _contract("contract", spec, operands, semiring, accumulate, return_indices)


def checked_plan(op: str, spec: str, operands: Sequence[Contractible], semiring: str, indexed: bool) -> Schedule:
    if not isinstance(spec, str):
        raise TypeError(f"{op}: spec must be a string, not {type(spec).__name__}")
    if not isinstance(semiring, str) or semiring not in SEMIRINGS:
        raise ValueError(f"{op}: unknown semiring {semiring!r}; expected one of {', '.join(SEMIRINGS)}")
    if indexed and not SEMIRINGS[semiring].winner:
        raise ValueError(f"{op}: return_indices needs a minimum or a maximum, not semiring {semiring!r}")
    for i, x in enumerate(operands):
        check_operand(op, f"operand {i}", x)
    return plan_for(op, spec, *[tuple(x.shape) for x in operands])


def _contract(
    op: str, spec: str, operands: Sequence[Contractible], semiring: str, accumulate: Tensor | None, indexed: bool
) -> Any:
    plan = checked_plan(op, spec, operands, semiring, indexed)
    everything = operands
    if accumulate is not None:
        check_tensors(op, accumulate=accumulate)
        everything, shape = (*operands, accumulate), tuple(plan.spec.extents[label] for label in plan.spec.output)
        if not broadcasts_to(accumulate, shape):
            raise RuntimeError(f"{op}: accumulate, {describe(accumulate)}, does not broadcast to the result, {shape}")
    dtype = result_dtype(op, semiring, everything)
    setting = setting_for(op, plan, semiring, dtype, everything)
    values, indices = execute(op, plan, setting, operands, indexed)
    if accumulate is not None:
        check_sign(op, "accumulate", accumulate, setting)
        values, indices = accumulated(setting, accumulate.to(setting.dtype), values, indices)
    if not indexed:
        return values.to(dtype)
    return values.to(dtype), indices[..., 0] if indices.shape[-1] == 1 else indices


def _einsum(op: str, spec: str, operands: Sequence[Any]) -> Tensor:
    """The sum of products, by a short way for tensors of one dtype."""
    shapes = [x._shape for x in operands if isinstance(x, Tensor) and x.dtype is getattr(operands[0], "dtype", None)]
    if len(shapes) < len(operands) or (plan := plan_for(op, spec, *shapes)).empty:
        return _contract(op, spec, operands, "sum_product", None, False)
    values: list[Any] = list(operands)
    if not plan.plain:
        values = [relabel(x, labels, distinct(labels)) for x, labels in zip(values, plan.spec.inputs)]
    for sources, inputs, output in plan.steps:
        first, last = sources[0], sources[-1]
        if first == last:
            values.append(sum_labels(values[first], inputs[0], output))
        else:
            values.append(sum_products(values[first], values[last], inputs, output))
        values[first] = values[last] = None  # frees an intermediate result
    return values[-1]


@op(is_method=False, remembered=True)
@composite("tensordot")
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Any] | Tensor = 2) -> Tensor:
    """Contract the last `dims` dimensions of `a` with the first of `b`, or the dimensions in two lists."""
    check_tensors("tensordot", b=b)
    given: Any = (dims.item() if dims.numel() == 1 else dims.tolist()) if isinstance(dims, Tensor) else dims
    if not isinstance(given, Sequence):
        count = operator.index(given)
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot: cannot contract {count} dimensions of {describe(a)} and {describe(b)}")
        given = range(-count, 0), range(count)
    if len(given) != 2:
        raise ValueError(f"tensordot: dims must be a number or two lists of dimensions, got {dims}")
    of_a, of_b = (
        [axis_of("tensordot", dim, x.ndim) for dim in (listed if isinstance(listed, Sequence) else [listed])]
        for x, listed in zip((a, b), given)
    )
    if not len(of_a) == len(set(of_a)) == len(set(of_b)) == len(of_b) <= min(a.ndim, b.ndim):
        raise RuntimeError(f"tensordot: dims must pair distinct dimensions of {describe(a)} and {describe(b)}: {dims}")
    if a.ndim + b.ndim - len(of_a) > len(LETTERS):
        raise RuntimeError(f"tensordot: at most {len(LETTERS)} dimensions in all, got {describe(a)} and {describe(b)}")
    for i, j in zip(of_a, of_b):
        if a._shape[i] != b._shape[j] and 1 not in (a._shape[i], b._shape[j]):
            raise RuntimeError(f"tensordot: dimension {i} of {describe(a)} differs from {j} of {describe(b)}")
    unused = iter(LETTERS[a.ndim :])
    right = "".join(LETTERS[of_a[of_b.index(j)]] if j in of_b else next(unused) for j in range(b.ndim))
    return _einsum("tensordot", f"{LETTERS[: a.ndim]},{right}", (a, b))
