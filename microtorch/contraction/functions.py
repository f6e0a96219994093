"""`einsum` and `tensordot`."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from microtorch.contraction.dense import relabel, sum_labels, sum_products
from microtorch.contraction.plan import plan_for
from microtorch.contraction.spec import LETTERS, distinct, split_arguments
from microtorch.core import dtypes
from microtorch.core.autocasting import autocast_lowers
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import axis_of, check_tensors
from microtorch.ops.binding import op


@autocast_lowers
def einsum(*args: Any) -> Tensor:
    """Sum the products of the operands' elements over the labels that the output lacks."""
    return _einsum("einsum", *split_arguments("einsum", args))


def _einsum(op: str, text: str, operands: Sequence[Tensor]) -> Tensor:
    check_tensors(op, **{f"operand {i}": x for i, x in enumerate(operands)})
    plan = plan_for(op, text, *[x._shape for x in operands])
    dtype = reduce(dtypes.promote_types, [x.dtype for x in operands])
    values = [x.to(dtype) for x in operands]
    if not plan.plain:
        values = [relabel(x, labels, distinct(labels)) for x, labels in zip(values, plan.spec.inputs)]
    for sources, inputs, output in plan.steps:
        if len(sources) == 1:
            values.append(sum_labels(values[sources[0]], inputs[0], output))
        else:
            values.append(sum_products(values[sources[0]], values[sources[1]], inputs, output))
    return values[-1]


@op(is_method=False)
@autocast_lowers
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
