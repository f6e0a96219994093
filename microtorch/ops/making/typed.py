"""`FloatTensor` and its kin, the older way to name a dtype."""

from typing import Any

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.ops.binding import bind
from microtorch.ops.making.creation import construct

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor", "HalfTensor",
    "IntTensor", "LongTensor", "ShortTensor",
]  # fmt: skip

KINDS: dict[dtypes.dtype, "TensorKind"] = {}


class TensorKind(type):
    """Calling one makes a plain Tensor, and `isinstance` asks for its dtype on the CPU."""

    dtype: dtypes.dtype

    def __call__(cls, *data: Any) -> Tensor:
        return construct(data, cls.dtype, "cpu")

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype and not instance.is_cuda


def _kind(name: str, dtype: dtypes.dtype) -> TensorKind:
    doc = f"`Tensor(...)`, but {dtype._name}."
    KINDS[dtype] = TensorKind(f"{name}Tensor", (), {"dtype": dtype, "__doc__": doc, "__module__": "microtorch"})
    return KINDS[dtype]


BoolTensor = _kind("Bool", dtypes.bool_)
ByteTensor = _kind("Byte", dtypes.uint8)
CharTensor = _kind("Char", dtypes.int8)
ShortTensor = _kind("Short", dtypes.int16)
IntTensor = _kind("Int", dtypes.int32)
LongTensor = _kind("Long", dtypes.int64)
HalfTensor = _kind("Half", dtypes.float16)
BFloat16Tensor = _kind("BFloat16", dtypes.bfloat16)
FloatTensor = _kind("Float", dtypes.float32)
DoubleTensor = _kind("Double", dtypes.float64)
OTHER_NAMES = {dtypes.complex64: "ComplexFloat", dtypes.complex128: "ComplexDouble"}
OTHER_NAMES |= {dtypes.uint16: "UInt16", dtypes.uint32: "UInt32", dtypes.uint64: "UInt64"}


def _type_name(dtype: dtypes.dtype, device: str) -> str:
    """PyTorch's own spelling, since scripts compare with it."""
    name = KINDS[dtype].__name__ if dtype in KINDS else f"{OTHER_NAMES.get(dtype, dtype._name.capitalize())}Tensor"
    return f"torch.{name}" if device == "cpu" else f"torch.{device}.{name}"


def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Convert to a dtype, a kind such as `FloatTensor`, or a kind's name. Given none, return this tensor's name."""
    if dtype is None:
        return _type_name(self.dtype, self.device.type)
    if isinstance(dtype, str):
        named = {_type_name(each, on): (on, each) for each in dtypes.BY_NAME.values() for on in ("cpu", "cuda")}
        if dtype not in named:
            raise ValueError(f"type: unknown tensor type {dtype!r}")
        return self.to(*named[dtype])
    if dtype is Tensor:
        return self.to("cpu", dtypes.get_default_dtype())
    return self.to("cpu", dtype.dtype) if isinstance(dtype, TensorKind) else self.to(dtypes.as_dtype("type", dtype))


bind("type", _type)
