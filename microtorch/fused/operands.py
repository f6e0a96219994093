"""What a fused product takes besides tensors: codes with scales and zero points, and stand-ins for either."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.fused import FORMATS, Coded, Format, Grouped
from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike, Size, device, layout
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.ops.arguments import check_tensors

TypeLike = dtypes.dtype | str
GroupSize = int | tuple[int, int] | None
NUMBERS = (int, float, np.integer, np.floating)
SCALE_TYPES = ("float32", "float16", "bfloat16")
ZERO_POINT_TYPES = ("int32", "int8", "uint8", "int4", "uint4")


def name_of(dtype: TypeLike) -> str:
    return dtype._name if isinstance(dtype, dtypes.dtype) else dtype


def format_of(op: str, argument: str, dtype: TypeLike) -> Format:
    name = name_of(dtype)
    if not isinstance(name, str):
        raise TypeError(f"{op}: {argument} must be a dtype or the name of one, not {dtype!r}")
    if name not in FORMATS:
        kind = NotImplementedError if name in dtypes.BY_NAME else ValueError
        raise kind(f"{op}: {argument} is {name!r}, not one of {', '.join(FORMATS)}")
    return FORMATS[name]


def group_sizes(op: str, argument: str, size: GroupSize) -> tuple[int, int]:
    if size is None:
        return 1, 1
    sizes = tuple(size) if isinstance(size, tuple | list) else (1, size)
    if len(sizes) != 2 or min(map(operator.index, sizes)) < 1:
        raise ValueError(f"{op}: {argument} must be a positive length or a pair of them, got {size!r}")
    return int(sizes[0]), int(sizes[1])


def check_groups(op: str, argument: str, given: Sequence[Any], shape: Sequence[Any], sizes: tuple[int, int]) -> None:
    """Check that a shape broadcasts to one value for each group of `shape`. An open extent, None, fits any."""
    if len(given) > len(shape):
        raise ValueError(f"{op}: {argument} of shape {tuple(given)} has more axes than {tuple(shape)}")
    for axis in range(-len(given), 0):
        size = sizes[axis] if axis >= -2 else 1
        count = None if shape[axis] is None else -(-shape[axis] // size)
        if count is not None and given[axis] not in (1, None, count):
            groups = f" in groups of {size}" if size > 1 else ""
            raise ValueError(
                f"{op}: {argument} of shape {tuple(given)} has {given[axis]} values at axis {axis}, "
                f"where {tuple(shape)}{groups} needs {' or '.join(map(str, dict.fromkeys([1, count])))}"
            )


def check_type(op: str, argument: str, value: Any, allowed: Sequence[str]) -> None:
    name = name_of(value.dtype)
    if name not in allowed:
        wrong_kind = ("float" in name) != ("float" in allowed[0])
        raise (ValueError if wrong_kind else NotImplementedError)(
            f"{op}: {argument} is {name}, not one of {', '.join(allowed)}"
        )


def as_constant(op: str, argument: str, number: Any, dtype: type) -> np.ndarray:
    if dtype is np.int32 and not (-(2**31) <= number < 2**31 and number == int(number)):
        raise ValueError(f"{op}: {argument} must be a whole number within int32, got {number!r}")
    return np.array(number, dtype)


_constant = Primitive("Constant", "from_host(array)", creates=True)


def beside(like: Tensor, constant: np.ndarray) -> Tensor:
    return _constant(like._backend, constant)


def spread(values: Tensor, sizes: tuple[int, int], shape: Sequence[int]) -> Tensor:
    """One value a group as a tensor that broadcasts to `shape`, by ops that pass gradients back."""
    for axis in range(-min(2, values.ndim), 0):
        if sizes[axis] > 1 and values.shape[axis] > 1:
            values = values.index_select(axis, beside(values, np.arange(shape[axis]) // sizes[axis]))
    return values


@dataclass(frozen=True)
class Spec:
    """Stands in a `Plan` for an argument that each call supplies.

    In `shape`, None leaves an extent open, and a leading `...` allows any batch axes.
    """

    shape: Sequence[int | EllipsisType | None]
    dtype: TypeLike = dtypes.float32

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        for axis, extent in enumerate(self.shape):
            is_size = isinstance(extent, int | np.integer) and extent >= 0
            if not (is_size or extent is None or (extent is ... and axis == 0)):
                raise ValueError(f"Spec: axis {axis} of shape is {extent!r}, not a size, None or a leading ...")
        if name_of(self.dtype) not in dtypes.BY_NAME:
            format_of("Spec", "dtype", self.dtype)


class QuantizedTensor:
    """Codes that stand for `(code - zero_point) * scale`.

    `data` holds the codes. For a 4-bit `dtype` it is uint8, with two codes to a byte along the last axis, the even
    index in the low half; give `shape` if that axis is odd. `scale` and `zero_point` are numbers, or broadcast to
    one value for each group. `group_size` is a group's length along the last axis, or its lengths along the last two.
    The last group may be short. `zero_point` may be grouped on its own, and may itself be packed 4-bit integers.
    """

    def __init__(
        self,
        data: Tensor,
        scale: Tensor | float | None = None,
        zero_point: "Tensor | QuantizedTensor | int | None" = None,
        *,
        dtype: TypeLike | None = None,
        shape: Sequence[int] | None = None,
        group_size: GroupSize = None,
        zero_point_group_size: GroupSize = None,
        packed_axis: int = -1,
    ) -> None:
        op = "QuantizedTensor"
        check_tensors(op, data=data)
        form = self._format = format_of(op, "dtype", data.dtype if dtype is None else dtype)
        self.data, self.dtype, self.packed_axis = data, form.name, packed_axis
        self.shape = Size(self._check_data(shape))
        if isinstance(scale, NUMBERS):
            scale = beside(data, as_constant(op, "scale", scale, np.float32))
        if isinstance(zero_point, NUMBERS):
            zero_point = beside(data, as_constant(op, "zero_point", zero_point, np.int32))
        self.scale, self.zero_point = scale, zero_point
        self.group_size = group_sizes(op, "group_size", group_size)
        self.zero_point_group_size = self.group_size
        if zero_point_group_size is not None:
            self.zero_point_group_size = group_sizes(op, "zero_point_group_size", zero_point_group_size)
        if zero_point is not None and not form.is_integer:
            raise ValueError(f"{op}: zero_point is for integers, but data is {form.name}")
        for name, part, sizes, allowed in (
            ("scale", self.scale, self.group_size, SCALE_TYPES),
            ("zero_point", self.zero_point, self.zero_point_group_size, ZERO_POINT_TYPES),
        ):
            if part is None:
                continue
            if not (isinstance(part, Tensor) or (name == "zero_point" and is_bare(part))):
                raise TypeError(f"{op}: {name} must be a Tensor or a number, not {type_name(part)}")
            check_type(op, name, part, allowed)
            if part.ndim:
                check_groups(op, name, part.shape, self.shape, sizes)
        for part in self._parts():
            if part._backend is not data._backend or part.layout is not layout.strided:
                raise ValueError(f"{op}: data, scale and zero_point must be dense, and on one device")

    def _check_data(self, shape: Sequence[int] | None) -> tuple[int, ...]:
        data, form, axis = self.data, self._format, self.packed_axis
        if data.dtype._name != form.name and not (form.bits <= 8 and data.dtype is dtypes.uint8):
            holder = "uint8" if form.bits == 4 else form.name
            raise ValueError(f"QuantizedTensor: {form.name} codes are held in {holder}, but data is {describe(data)}")
        if axis not in (-1, -2) or data.ndim < -axis:
            raise ValueError(f"QuantizedTensor: data is {describe(data)}, and packed_axis {axis} is not its -1 or -2")
        if shape is None and form.bits != 4:
            return data._shape
        most = list(data.shape)
        most[axis] *= 2 if form.bits == 4 else 1
        least = [*most[:axis], max(0, most[axis] - (form.bits == 4)), *most[len(most) + axis + 1 :]]
        if shape is not None and list(shape) not in (most, least):
            raise ValueError(f"QuantizedTensor: data is {describe(data)}, which does not hold shape {tuple(shape)}")
        return tuple(most if shape is None else shape)

    def _parts(self) -> list[Tensor]:
        return [part for part in (self.data, self.scale, stored(self.zero_point)) if part is not None]

    def _operand(self) -> Coded:
        """The arrays, as a backend takes them. A vector becomes one row."""
        if any(part._batch is not None for part in self._parts()):
            raise NotImplementedError("vmap: a QuantizedTensor cannot differ among the samples")
        codes, shape, zero = self.data._array, tuple(self.shape), self.zero_point
        if self._format.bits == 8:
            codes = codes.view(self._format.storage)
        if zero is not None:
            zero = zero if isinstance(zero, Tensor) else _decode(zero.data, zero._operand())
        if len(shape) < 2:
            codes, shape = codes[None], (1, *shape)
        return Coded(
            codes,
            self._format,
            shape,
            self.packed_axis,
            None if self.scale is None else _grouped(self.scale, self.group_size),
            None if zero is None else _grouped(zero, self.zero_point_group_size),
        )

    def _rebuilt(self, change: Any, **settings: Any) -> "QuantizedTensor":
        names = ("dtype", "shape", "group_size", "zero_point_group_size", "packed_axis")
        parts: list[Any] = [None if part is None else change(part) for part in (self.data, self.scale, self.zero_point)]
        return QuantizedTensor(*parts, **{name: getattr(self, name) for name in names} | settings)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The size of the codes, scales and zero points together."""
        return sum(part._array.nbytes for part in self._parts())

    @property
    def mT(self) -> "QuantizedTensor":
        """The last two axes swapped, sharing memory. A vector counts as one row."""
        rows, columns = (1, *self.shape)[-2:]
        return self._rebuilt(
            lambda part: (part.reshape(1, -1) if isinstance(part, Tensor) and part.ndim < 2 else part).mT,
            shape=(*self.shape[:-2], columns, rows),
            group_size=self.group_size[::-1],
            zero_point_group_size=self.zero_point_group_size[::-1],
            packed_axis=-3 - self.packed_axis,
        )

    def to(self, device: DeviceLike) -> "QuantizedTensor":
        """Return the same codes on a device."""
        return self._rebuilt(lambda part: part.to(device=device))

    def dequantize(self, dtype: dtypes.dtype = dtypes.float32) -> Tensor:
        """Return the numbers that the codes stand for. Gradients reach the scales, and data that is a float tensor."""
        if not (isinstance(dtype, dtypes.dtype) and dtype.is_floating_point):
            raise TypeError(f"dequantize: dtype must be a floating-point microtorch.dtype, not {dtype!r}")
        work = dtypes.float64 if dtypes.float64 in (dtype, self.data.dtype) else dtypes.float32
        if self.data.requires_grad:
            values = self.data.to(work)
        else:
            (unscaled := self._operand()).scale = None
            values = dequantize(self.data, unscaled, work)
        if self.scale is not None:
            values = values * spread(self.scale.to(work), self.group_size, self.shape)
        return values.reshape(self.shape).to(dtype)

    def __repr__(self) -> str:
        return f"QuantizedTensor(shape={tuple(self.shape)}, dtype={self.dtype!r}, group_size={self.group_size})"


def _dequantized(backend: Backend, codes: Array, x: Coded, dtype: dtypes.dtype) -> Array:
    values = backend.dequantize(x, dtype._numpy)
    return values.copy() if values is x.codes else values


dequantize = Primitive("Dequantize", _dequantized)
_decode = Primitive("DecodeZeroPoints", lambda backend, codes, x: backend.decode(x, np.int32))
_copy_apart = Primitive("CopyScales", "copy(x)")


def _grouped(given: Tensor, sizes: tuple[int, int]) -> Grouped:
    """A copy, since a gradient reads it later, and only the codes are watched for changes in place."""
    values = _copy_apart(given)._array.reshape((1,) * (2 - given.ndim) + given._shape)
    rows, columns = values.shape[-2:]
    return Grouped(values, (sizes[0] if rows > 1 else 0, sizes[1] if columns > 1 else 0))


def likeness(value: Any) -> Any:
    """All of an argument that its checks and the way to multiply it depend on."""
    if isinstance(value, Tensor):
        return value._shape, value.dtype, value._backend, value.layout, value.requires_grad
    if isinstance(value, QuantizedTensor):
        parts = likeness(value.data), likeness(value.scale), likeness(value.zero_point)
        return parts, value.shape, value.dtype, value.group_size, value.zero_point_group_size
    return type(value)


def is_bare(value: Any) -> bool:
    """Whether this is packed codes with no scale or zero point of their own."""
    return isinstance(value, QuantizedTensor) and value.scale is None and value.zero_point is None


def stored(value: Any) -> Any:
    """The tensor that holds an argument's elements."""
    return value.data if isinstance(value, QuantizedTensor) else value


def codes_of(backend: Backend, x: Array, form: Format) -> Array:
    """The nearest codes to float32 or float64 values, as they are stored."""
    codes = backend.encode(backend.round_to(x, form), form)
    return backend.pack_pairs(codes) if form.bits == 4 else codes


_encoded = Primitive("Encode", codes_of, name="pack")


def pack(values: Tensor, dtype: TypeLike) -> QuantizedTensor:
    """Round numbers, unscaled, to the nearest of a type of 8 or 4 bits, and store their codes."""
    form = format_of("pack", "dtype", dtype)
    check_tensors("pack", values=values)
    if form.bits > 8 or not values.ndim or values.dtype.is_complex:
        raise ValueError(f"pack: expected a real tensor and a type of 8 or 4 bits, got {describe(values)}, {form.name}")
    wide = dtypes.float64 if values.dtype.itemsize == 8 else dtypes.float32
    codes = _encoded(values.detach().to_dense().to(wide), form)
    return QuantizedTensor(codes, dtype=form.name, shape=values.shape)
