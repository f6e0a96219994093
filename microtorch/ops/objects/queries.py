"""What libraries ask of a tensor in passing, and the rarer ways to make one."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Number, check_tensors
from microtorch.ops.binding import bind, method, op
from microtorch.ops.making.creation import Options, as_tensor, empty, full, tensor
from microtorch.ops.objects.exchange import from_numpy

__all__ = [
    "asarray", "frombuffer", "is_conj", "is_inference", "is_neg", "is_nonzero", "is_same_size", "is_signed",
    "scalar_tensor",
]  # fmt: skip

WIDEST_ALIGNMENT = 8  # bytes


def _never(name: str, why: str) -> Callable[[Tensor], bool]:
    def function(input: Tensor) -> bool:
        return False

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"False, since {why}."
    return function


is_conj = op()(_never("is_conj", "`conj` copies"))
is_neg = op()(_never("is_neg", "no negation is ever pending"))
is_inference = op()(_never("is_inference", "`inference_mode` makes ordinary tensors"))
for _name in ("is_mkldnn", "is_mps", "is_nested", "is_quantized", "is_xla", "is_xpu"):
    bind(_name, property(_never(_name, "microtorch has no such tensors")))


@op()
def is_signed(input: Tensor) -> bool:
    """Return whether the dtype has negative numbers."""
    return input.dtype.is_signed


@op()
def is_nonzero(input: Tensor) -> bool:
    """Return whether the only element is not zero."""
    return bool(input)


@op()
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Return whether the two have one shape."""
    check_tensors("is_same_size", other=other)
    return input.shape == other.shape


@method
def apply_(self: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replace each element with a Python function of it. This is slow, and has no gradient."""
    if self.requires_grad:
        raise RuntimeError(f"apply_: {describe(self)} requires grad; call detach() on it first")
    return self.copy_(self.new_tensor([callable(x) for x in self.flatten().tolist()]).view(self._shape))


def scalar_tensor(s: Number, **options: Unpack[Options]) -> Tensor:
    """Return a number as a tensor without dimensions, of the default dtype unless another is given."""
    options["dtype"] = options.get("dtype") or dtypes.get_default_dtype()
    return full((), s, **options)


def asarray(
    obj: Any,
    *,
    dtype: dtypes.dtype | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """`as_tensor`, where `copy` may demand a copy or forbid one. Bytes and storages are read as elements of `dtype`."""
    if isinstance(obj, bytes | bytearray | memoryview):
        obj = frombuffer(obj, dtype=dtype or dtypes.get_default_dtype())
    elif hasattr(obj, "untyped"):  # a storage
        obj = empty(0, dtype=dtype or getattr(obj, "dtype", None), device=obj.device).set_(obj)
        if obj.data_ptr() % WIDEST_ALIGNMENT and copy is None:
            obj = obj.clone()  # its bytes could not be viewed in a wider dtype
    source = as_tensor(obj) if isinstance(obj, Tensor | np.ndarray) else None
    result = tensor(obj, dtype=dtype, device=device) if source is None else source.to(device, dtype, copy=bool(copy))
    if copy is False and result is not source:
        raise ValueError(f"asarray: copy=False, but {describe(result)} would have to be a copy")
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.detach().requires_grad_(requires_grad)


def frombuffer(
    buffer: Any, *, dtype: dtypes.dtype, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """Return a vector of `count` elements, or of all, that shares a buffer's memory from `offset` bytes on."""
    dtype = dtypes.as_dtype("frombuffer", dtype)
    try:
        array = np.frombuffer(buffer, dtype._numpy, count, offset)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"frombuffer: cannot read {dtype._name} with {count=} and {offset=}: {error}") from None
    if not array.flags.aligned:
        raise ValueError(f"frombuffer: {offset=} leaves {dtype._name} misaligned; pass a copy of the bytes from there")
    return from_numpy(array).requires_grad_(requires_grad)
