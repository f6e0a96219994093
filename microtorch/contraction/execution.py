"""Running a whole plan in any semiring, and tracing its winners back to the operands."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from microtorch import ops
from microtorch.backends.common.semirings import BLOCK, SEMIRINGS, blocks
from microtorch.contraction.dense import filled, relabel
from microtorch.contraction.operands import (
    Contractible,
    Procedural,
    Virtual,
    backend_of,
    grid,
    parts_of,
    read,
    tensors_of,
)
from microtorch.contraction.pair import Labelled, Pair, Result
from microtorch.contraction.plan import Pairing, Schedule
from microtorch.contraction.spec import distinct, without
from microtorch.contraction.steps import contract_pair
from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor


def result_dtype(op: str, semiring: str, operands: Sequence[Contractible]) -> dtypes.dtype:
    for x in operands:
        if (semiring == "boolean") != (x.dtype is dtypes.bool_) and semiring != "sum_product":
            raise TypeError(f"{op}: semiring {semiring!r} does not take {x.dtype}; convert it with .to()")
    dtype = reduce(dtypes.promote_types, [x.dtype for x in operands])
    if semiring not in ("sum_product", "boolean") and not dtype.is_floating_point:
        raise TypeError(f"{op}: semiring {semiring!r} needs real floating-point operands, got {dtype}")
    return dtype


def setting_for(op: str, plan: Schedule, semiring: str, dtype: dtypes.dtype, operands: Sequence[Contractible]) -> Pair:
    """What all of a plan's pairs share, as a pair without terms."""
    tensors = tensors_of(*operands)
    if len(devices := dict.fromkeys(str(x.device) for x in tensors)) > 1:
        raise RuntimeError(f"{op}: expected all tensors on one device, but found {' and '.join(devices)}")
    if any(x.layout is not layout.strided for x in tensors):
        raise NotImplementedError(f"{op}: not implemented for sparse tensors")
    wide = dtypes.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    return Pair(Labelled(None, ""), Labelled(None, ""), "", plan.spec.extents, semiring, wide, backend_of(operands))


def pair_for(setting: Pair, step: Pairing, terms: Sequence[Labelled]) -> Pair:
    if len(step.sources) == 1:
        return setting.reducing(terms[step.sources[0]], step.output)
    return setting._replace(left=terms[step.sources[0]], right=terms[step.sources[1]], output=step.output)


def execute(op: str, plan: Schedule, setting: Pair, operands: Sequence[Contractible], indexed: bool) -> Result:
    """The result in the setting's dtype, and with `indexed` the winning coordinates along a last axis."""
    if plan.empty:
        return _of_nothing(plan, setting, operands, indexed)
    for i, x in enumerate(operands):
        for part in parts_of(x):
            if isinstance(part, Procedural):
                part._check_closure(setting.backend)
        check_sign(op, f"operand {i}", x, setting)
    terms = [
        Labelled(x, labels)
        if isinstance(x, Virtual)
        else Labelled(relabel(x.to(setting.dtype), labels, distinct(labels)), distinct(labels))
        for x, labels in zip(operands, plan.spec.inputs)
    ]
    trail = []
    for step in plan.steps:
        pair = pair_for(setting, step, terms)
        values, winners = contract_pair(pair, indexed)
        terms.append(Labelled(values, step.output))
        for source in step.sources:
            terms[source] = terms[source]._replace(value=None)  # frees an intermediate result
        if indexed:
            trail.append((pair, winners))
    return terms[-1].value, _trace(plan, trail) if indexed else None


def _trace(plan: Schedule, trail: list[tuple[Pair, Tensor]]) -> Tensor:
    """Each step's winners, read where the later steps' winners lie."""
    last, winners = trail[-1]
    coordinates = last.coordinates({}, last.output) | last.unravel(winners)
    for pair, earlier in reversed(trail[:-1]):
        coordinates |= pair.unravel(read(earlier, [coordinates[label] for label in pair.output]))
    found = [coordinates[label].expand(winners.shape) for label in without(plan.spec.extents, plan.spec.output)]
    return ops.stack(found, -1) if found else winners.new_empty((*winners.shape, 0))


def _of_nothing(plan: Schedule, setting: Pair, operands: Sequence[Contractible], indexed: bool) -> Result:
    """The semiring's zero, and a gradient of zeros for every tensor."""
    shape, backend = setting.shape(plan.spec.output), setting.backend
    values = filled(backend, shape, SEMIRINGS[setting.semiring].zero, setting.dtype)
    for x in tensors_of(*operands):
        if x.requires_grad:
            values = values + x[None][:0].sum().to(setting.dtype)
    count = len(without(plan.spec.extents, plan.spec.output))
    return values, values.new_full((*shape, count), -1, dtype=dtypes.int64) if indexed else None


def check_sign(op: str, name: str, x: Any, setting: Pair) -> None:
    """Refuse negative values in "max_product", where a maximum could not be taken before a product."""
    if setting.semiring != "max_product":
        return
    if isinstance(x, Procedural):
        with no_grad():
            negative = any((read(x, grid(box, setting.backend)) < 0).any() for box in blocks(x.shape, BLOCK))
    elif isinstance(x, Virtual):
        for part in x._parts:
            check_sign(op, name, part, setting)
        return
    else:
        negative = bool((x.detach().to(setting.dtype) < 0).any())
    if negative:
        raise ValueError(f"{op}: semiring 'max_product' takes no negative values, but {name} has some")


def accumulated(setting: Pair, earlier: Tensor, values: Tensor, indices: Any) -> Result:
    """Add an earlier result by the semiring's addition. It wins ties, and where it wins the indices are -1."""
    if setting.semiring in ("sum_product", "boolean"):
        return earlier | values if setting.semiring == "boolean" else earlier + values, None
    if setting.semiring == "log":
        both = ops.stack([earlier.expand(values.shape), values]).reshape(2, values.numel())
        pair = setting._replace(extents={"t": 2, "e": values.numel()}).reducing(Labelled(both, "te"), "e")
        return (contract_pair(pair)[0] if values.numel() else both[0]).reshape(values.shape), None
    stays = (earlier <= values if setting.semiring == "min_plus" else earlier >= values) | earlier.isnan()
    return ops.where(stays, earlier, values), None if indices is None else ops.where(stays[..., None], -1, indices)
