"""Validation of a fused product's arguments: tensors, quantised tensors, or the specs that stand in for them."""

from collections.abc import Sequence
from typing import Any

from microtorch.backends.common.fused import Format
from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.tensor import Tensor, type_name
from microtorch.fused.operands import QuantizedTensor, Spec, format_of, name_of, stored
from microtorch.ops.arguments import check_tensors

MOST_RANK = 12
MOST_POST_OPS = 32
MODES = {
    "rounding": ("nearest", "stochastic"),
    "math_mode": ("strict", "bf16", "f16", "tf32", "any"),
    "accumulation_mode": ("strict", "relaxed", "any", "f32", "f16", "s32"),
}


def check_modes(op: str, **modes: str) -> None:
    for argument, mode in modes.items():
        if mode not in MODES[argument]:
            raise ValueError(f"{op}: {argument} is {mode!r}, not one of {', '.join(MODES[argument])}")


def check_kind(op: str, argument: str, value: Any, quantized: bool) -> None:
    if not isinstance(value, (Tensor, Spec, QuantizedTensor) if quantized else (Tensor, Spec)):
        raise TypeError(f"{op}: {argument} must be a Tensor, not {type_name(value)}")
    if isinstance(value, Tensor) and value.layout is not layout.strided:
        raise NotImplementedError(f"{op}: {argument} is sparse")
    if "complex" in name_of(value.dtype):
        raise NotImplementedError(f"{op}: {argument} is {name_of(value.dtype)}")


def check_types(op: str, src: Any, weights: Any, quantize_src: bool) -> tuple[Format, Format]:
    a, b = format_of(op, "src", src.dtype), format_of(op, "weights", weights.dtype)
    for argument, form in (("src", a), ("weights", b)):
        if form.name == "int32":
            raise NotImplementedError(f"{op}: {argument} is int32, which only the result can be")
    if quantize_src and a.is_integer:
        raise ValueError(f"{op}: quantize_src rounds floats, but src is {a.name}")
    if quantize_src and not b.is_integer:
        raise NotImplementedError(f"{op}: quantize_src needs integer weights, not {b.name}")
    return a, b


def known_shape(value: Any) -> tuple[Any, ...]:
    """The extents that an argument is sure to have, where None is one that is open."""
    shape = tuple(value.shape)
    return (None,) * (3 - len(shape)) + shape[1:] if shape[:1] == (...,) else shape


def result_shape(op: str, src: Any, weights: Any) -> tuple[Any, ...]:
    a, b = known_shape(src), known_shape(weights)
    for argument, shape in (("src", a), ("weights", b)):
        if len(shape) < 2:
            raise ValueError(f"{op}: {argument} needs 2 axes or more, but has shape {shape}")
        if len(shape) > MOST_RANK:
            raise NotImplementedError(f"{op}: {argument} has {len(shape)} axes, and the most is {MOST_RANK}")
    if None not in (a[-1], b[-2]) and a[-1] != b[-2]:
        raise ValueError(f"{op}: K is {a[-1]} at axis -1 of src {a}, but {b[-2]} at axis -2 of weights {b}")
    rank = MOST_RANK if (...,) in (tuple(src.shape)[:1], tuple(weights.shape)[:1]) else max(len(a), len(b))
    batch = []
    for axis in range(-rank, -2):
        extents = [
            shape[axis] if len(shape) >= -axis else None if ... in x.shape else 1
            for x, shape in ((src, a), (weights, b))
        ]
        sized = set(extents) - {1, None}
        if len(sized) > 1:
            raise ValueError(f"{op}: src {a} and weights {b} do not broadcast at batch axis {axis}")
        batch.append(sized.pop() if sized else None if None in extents else 1)
    return (*batch, a[-2], b[-1])


def check_nesting(op: str, src: Any, weights: Any) -> None:
    """Of any two lengths that are grouped along K, one must divide the other."""
    lengths = {}
    for argument, value, axis in (("src", src, -1), ("weights", weights, -2)):
        if isinstance(value, QuantizedTensor):
            for name, sizes in (("scale", value.group_size), ("zero_point", value.zero_point_group_size)):
                part = getattr(value, name)
                if part is not None and part.ndim >= -axis and part.shape[axis] > 1:
                    lengths[f"{argument}.{name} (axis {axis})"] = sizes[axis]
    for first, short in lengths.items():
        for second, long in lengths.items():
            if short < long and long % short:
                raise NotImplementedError(
                    f"{op}: along K, groups of {short} in {first} do not divide groups of {long} in {second}"
                )


def check_fits(op: str, argument: str, value: Any, spec: Spec) -> None:
    """Check a call's argument against what its plan was told to expect."""
    if isinstance(value, Spec):
        raise TypeError(f"{op}: {argument} must be a Tensor, not Spec")
    shape, wanted = tuple(value.shape), tuple(spec.shape)
    if name_of(value.dtype) != name_of(spec.dtype):
        raise ValueError(f"{op}: {argument} is {name_of(value.dtype)}, but the plan is for {name_of(spec.dtype)}")
    fixed = [extent for extent in wanted if extent is not ...]
    if len(shape) < len(fixed) or (len(shape) > len(fixed) and ... not in wanted):
        raise ValueError(f"{op}: {argument} has shape {shape}, but the plan is for rank {len(fixed)}: {wanted}")
    for axis in range(-len(fixed), 0):
        if fixed[axis] not in (None, shape[axis]):
            raise ValueError(f"{op}: {argument} has shape {shape}, but the plan is for {fixed[axis]} at axis {axis}")


def check_devices(op: str, named: Sequence[tuple[str, Any]]) -> None:
    tensors = [(argument, stored(value)) for argument, value in named if isinstance(stored(value), Tensor)]
    for argument, tensor in tensors[1:]:
        if tensor._backend is not tensors[0][1]._backend:
            raise ValueError(f"{op}: {argument} is on {tensor.device}, but {tensors[0][0]} on {tensors[0][1].device}")


def check_out(op: str, out: Any, shape: tuple[int, ...], form: Format) -> None:
    check_tensors(op, out=out)
    if form.bits == 4:
        raise NotImplementedError(f"{op}: out is not implemented for a result of {form.name}")
    if out.dtype is not dtypes.named(form.name) or out._shape != shape:
        raise ValueError(f"{op}: the result is {form.name} {shape}, but out is {out.dtype._name} {out._shape}")
