"""Element types, and the rules by which they promote."""

from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np

BOOLEAN, INTEGER, FLOATING, COMPLEX = range(4)  # categories, in the order that they promote
BY_NAME: dict[str, "dtype"] = {}
_BY_NUMPY: dict[np.dtype, "dtype"] = {}
PRINTED_PACKAGE = "microtorch"  # or "torch", while we stand in for it: libraries parse the names of dtypes


class dtype:
    """The type of a tensor's elements, such as `microtorch.float32`."""

    _name: str
    _category: int
    itemsize: int
    is_floating_point: bool
    is_complex: bool
    is_signed: bool

    def __init__(self) -> None:
        raise TypeError("dtype: cannot make a new one; use microtorch.float32 and its kin")

    @property
    def _library(self) -> Any:
        """NumPy, or ml_dtypes for what NumPy lacks. That takes a second to import, so it waits until it is needed."""
        return np if hasattr(np, self._name) else import_module("ml_dtypes")

    @cached_property
    def _numpy(self) -> np.dtype:
        return np.dtype(getattr(self._library, self._name))

    def __repr__(self) -> str:
        return f"{PRINTED_PACKAGE}.{self._name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self._name,)

    def to_real(self) -> "dtype":
        return BY_NAME[f"float{4 * self.itemsize}"] if self.is_complex else self

    def to_complex(self) -> "dtype":
        if self._category < FLOATING:
            raise RuntimeError(f"to_complex: expected a floating-point or complex dtype, got {self}")
        return promote_types(self, complex64)


def _define(name: str, itemsize: int, category: int) -> dtype:
    made = BY_NAME[name] = object.__new__(dtype)
    made._name, made._category, made.itemsize = name, category, itemsize
    made.is_floating_point, made.is_complex = category == FLOATING, category == COMPLEX
    made.is_signed = not name.startswith(("bool", "uint"))
    return made


bool_ = _define("bool", 1, BOOLEAN)
uint8 = _define("uint8", 1, INTEGER)
uint16 = _define("uint16", 2, INTEGER)
uint32 = _define("uint32", 4, INTEGER)
uint64 = _define("uint64", 8, INTEGER)
int8 = _define("int8", 1, INTEGER)
int16 = _define("int16", 2, INTEGER)
int32 = _define("int32", 4, INTEGER)
int64 = _define("int64", 8, INTEGER)
float16 = _define("float16", 2, FLOATING)
bfloat16 = _define("bfloat16", 2, FLOATING)
float32 = _define("float32", 4, FLOATING)
float64 = _define("float64", 8, FLOATING)
complex64 = _define("complex64", 8, COMPLEX)
complex128 = _define("complex128", 16, COMPLEX)
# These two are for storage: tensors of them convert and copy, and do not promote.
float8_e4m3fn = _define("float8_e4m3fn", 1, FLOATING)
float8_e5m2 = _define("float8_e5m2", 1, FLOATING)

_default = float32


def named(name: str) -> dtype:
    return BY_NAME[name]


def of_array(stored_as: np.dtype) -> dtype:
    """Our dtype for NumPy's."""
    if stored_as not in _BY_NUMPY:
        if stored_as.name not in BY_NAME or not stored_as.isnative:
            raise TypeError(f"a tensor cannot hold {stored_as!r}; convert it to one of {', '.join(BY_NAME)}")
        _BY_NUMPY[stored_as] = BY_NAME[stored_as.name]
    return _BY_NUMPY[stored_as]


def get_default_dtype() -> dtype:
    """Return the dtype that Python floats and the creation functions take: float32 unless changed."""
    return _default


def set_default_dtype(d: dtype) -> None:
    """Set the dtype that Python floats and the creation functions take."""
    global _default
    if d not in (float16, bfloat16, float32, float64):
        raise TypeError(f"set_default_dtype: expected a floating-point dtype, got {d!r}")
    _default = d


def default_of(category: int) -> dtype:
    return (bool_, int64, _default, complex128 if _default is float64 else complex64)[category]


def as_dtype(op: str, value: Any) -> dtype:
    """A dtype argument, for which Python's `float`, `int`, `bool` and `complex` may stand."""
    if isinstance(value, dtype):
        return value
    if isinstance(value, type) and value in (bool, int, float, complex):
        return of_array(np.dtype(value))
    raise TypeError(f"{op}: dtype must be a microtorch.dtype, not {value!r}")


@cache
def promote_types(type1: dtype, type2: dtype) -> dtype:
    """Return the dtype that an op on tensors of these two dtypes gives."""
    low, high = sorted((type1, type2), key=lambda d: d._category)
    if low is high:
        return low
    if any(d.is_floating_point and d.itemsize == 1 for d in (low, high)):
        raise RuntimeError(f"promote_types: {type1} and {type2} do not promote; convert 8-bit floats with .to()")
    if low._category < FLOATING and low._category != high._category:
        return high
    if low._category == INTEGER and {low, high} & {uint16, uint32, uint64}:  # some pairs fit in no integer dtype
        raise RuntimeError(f"promote_types: {type1} and {type2} do not promote; convert one with .to()")
    return of_array(np.promote_types(*(np.float32 if d is bfloat16 else d._numpy for d in (low, high))))


def promote_weak(strong: dtype | None, weak: dtype | None) -> dtype | None:
    """Combine with an operand that counts only by its category: a number, or a tensor without dimensions."""
    if strong is None or weak is None:
        return strong or weak
    if weak._category <= strong._category:
        return strong
    return promote_types(strong, complex64) if strong.is_floating_point else weak


def can_cast(from_: dtype, to: dtype) -> bool:
    """Return whether a result of one dtype may be written into a tensor of another."""
    return from_._category <= to._category


# The bits, eps, max, tiny and resolution of the dtypes that NumPy lacks. Libraries ask for them as they are imported.
_LIMITS = {
    "bfloat16": (16, 2.0**-7, 255 * 2.0**120, 2.0**-126, 0.01),
    "float8_e4m3fn": (8, 2.0**-3, 448.0, 2.0**-6, 0.1),
    "float8_e5m2": (8, 2.0**-2, 57344.0, 2.0**-14, 0.1),
}


class finfo:
    """The limits of a floating-point dtype."""

    def __init__(self, type: dtype | None = None) -> None:
        type = _default if type is None else as_dtype("finfo", type)
        if type._category < FLOATING:
            raise TypeError(f"finfo: expected a floating-point dtype, got {type}; use iinfo")
        if type._name in _LIMITS:
            self.bits, self.eps, self.max, self.tiny, self.resolution = _LIMITS[type._name]
            self.dtype, self.min, self.smallest_normal = type._name, -self.max, self.tiny
            return
        info = np.finfo(type._numpy)
        self.bits, self.dtype = info.bits, info.dtype.name
        self.eps, self.min, self.max = float(info.eps), float(info.min), float(info.max)
        self.tiny = self.smallest_normal = float(info.smallest_normal)
        self.resolution = 10.0**-info.precision


class iinfo:
    """The limits of an integer dtype."""

    def __init__(self, type: dtype) -> None:
        type = as_dtype("iinfo", type)
        if type._category != INTEGER:
            raise TypeError(f"iinfo: expected an integer dtype, got {type}; use finfo")
        info = np.iinfo(type._numpy)
        self.bits, self.dtype, self.min, self.max = info.bits, info.dtype.name, info.min, info.max


def whole_numbers(dtype: dtype) -> range:
    """The run of integers that a dtype holds exactly."""
    if dtype._category >= FLOATING:
        most = round(2 / finfo(dtype.to_real()).eps)
        return range(-most, most + 1)
    return range(2) if dtype is bool_ else range(iinfo(dtype).min, iinfo(dtype).max + 1)
