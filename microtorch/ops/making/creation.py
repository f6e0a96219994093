"""Making tensors from data and from shapes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from microtorch.backends import CPU, Array, Backend
from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike, Size, backend_of, layout, memory_format
from microtorch.core.caching import borrow
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import result_type
from microtorch.core.tensor import Tensor, wrap
from microtorch.ops.arguments import Number, Shape, check_tensors, integers_of
from microtorch.ops.binding import method

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "full", "full_like", "linspace", "logspace", "ones",
    "ones_like", "tensor", "zeros", "zeros_like",
]  # fmt: skip


class Options(TypedDict, total=False):
    """What every creation function takes by keyword."""

    dtype: dtypes.dtype | type | None
    device: DeviceLike
    requires_grad: bool
    layout: layout | None
    memory_format: memory_format | None  # a new tensor is always contiguous
    pin_memory: bool
    out: Tensor | None


def maker(key: str, draws: bool = False) -> Callable[[Callable[..., Array]], Primitive]:
    """Decorate a function of a backend, a dtype and any more arguments, to make it a primitive for `create`."""
    return lambda forward: Primitive(key, forward, creates=True, labelled=True, draws=draws)


def _check_options(op: str, options: Options) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"{op}: unexpected keyword argument {min(unknown)!r}")
    if options.get("layout") not in (None, layout.strided):
        raise NotImplementedError(f"{op}: makes strided tensors only, not {options['layout']}")


def create(op: str, default: dtypes.dtype | None, options: Options, make: Primitive, *arguments: Any) -> Tensor:
    """Call a `maker` on the device and in the dtype that the options give. Unless they give one, that is `default`."""
    _check_options(op, options)
    out, given = options.get("out"), options.get("dtype")
    if out is not None:
        options, default = {"device": out.device, **options}, out.dtype
    dtype = default or dtypes.get_default_dtype() if given is None else dtypes.as_dtype(op, given)
    result = make(op, backend_of(options.get("device")), dtype._numpy, *arguments)
    return _delivered(op, result, options)


def _delivered(op: str, result: Tensor, options: Options) -> Tensor:
    if (out := options.get("out")) is not None:
        result = result._copy_to(out, op)
    if options.get("requires_grad"):
        result.requires_grad = True
    return result


def like(op: str, input: Tensor, options: Options) -> Options:
    """The options, with another tensor's dtype and device where they give none."""
    check_tensors(op, input=input)
    device = options.get("device")
    return {
        **options,
        "dtype": options.get("dtype") or input.dtype,
        "device": input.device if device is None else device,
    }


def _leaves(data: Any) -> list[Any]:
    """One example of each type at the bottom of nested sequences."""
    if not isinstance(data, list | tuple | range):
        return [data]
    examples = {type(item): item for item in data}
    if not any(issubclass(kind, list | tuple | range | Tensor | np.ndarray) for kind in examples):
        return list(examples.values())
    return list({(type(x), getattr(x, "dtype", None)): x for item in data for x in _leaves(item)}.values())


def _unwrapped(data: Any) -> Any:
    """Tensors inside a list stand for their values, and one with a single element for a number."""
    if isinstance(data, Tensor):
        return data.item() if data.numel() == 1 else data.numpy(force=True)
    return [_unwrapped(item) for item in data] if isinstance(data, list | tuple) else data


def _dtype_of(leaf: Any) -> dtypes.dtype:
    if isinstance(leaf, np.generic | np.ndarray) and leaf.dtype.name in dtypes.BY_NAME:
        return dtypes.named(leaf.dtype.name)
    if isinstance(leaf, Tensor | int | float | complex):
        return result_type(leaf)
    raise TypeError(f"tensor: cannot make a tensor from {getattr(leaf, 'dtype', type(leaf).__name__)}")


@maker("FromHost")
def _from_host(backend: Backend, dtype: np.dtype, host: np.ndarray, values: Any) -> Array:
    """`host` is the values as NumPy reads them by itself."""
    if host.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"cannot convert complex numbers to {dtype}")
    checked = dtype.kind in "iu" and dtype != host.dtype  # NumPy refuses Python numbers that do not fit
    return backend.from_host(np.array(values if checked else host, dtype, order="C"))


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """Return a copy of a number, an array, a tensor or nested sequences of them.

    Arrays keep their dtype. Python integers become int64, and Python floats the default dtype.
    """
    if isinstance(data, Tensor):
        _check_options("tensor", options)
        return _delivered("tensor", data.detach().to(options.get("device"), options.get("dtype"), copy=True), options)
    if hasattr(data, "__array__"):
        data = np.asarray(data)
    leaves = _leaves(data)
    if options.get("dtype") is not None:
        leaves = [x for x in leaves if not (isinstance(x, np.generic | np.ndarray) and x.dtype.kind == "u")]
    inferred = functools.reduce(dtypes.promote_types, map(_dtype_of, leaves)) if leaves else None
    values = _unwrapped(data) if any(isinstance(leaf, Tensor) for leaf in leaves) else data
    return create("tensor", inferred, options, _from_host, np.asarray(values), values)


def as_tensor(data: Any, dtype: dtypes.dtype | None = None, device: DeviceLike = None) -> Tensor:
    """Return `data` as a tensor, sharing a tensor's or an array's memory where dtype and device allow."""
    shareable = isinstance(data, np.ndarray) and data.dtype.isnative and data.flags.aligned
    if shareable and data.dtype.name in dtypes.BY_NAME:
        data = wrap(borrow(data), CPU)
    return data.to(device, dtype) if isinstance(data, Tensor) else tensor(data, dtype=dtype, device=device)


def construct(data: tuple[Any, ...], dtype: dtypes.dtype, device: DeviceLike) -> Tensor:
    """What the older constructors make: sizes give an unset tensor, and anything else is data."""
    if len(data) == 1 and not isinstance(data[0], int | np.integer | Size):
        return as_tensor(data[0], dtype, device)
    return empty(*data or (0,), dtype=dtype, device=device)


@method
def new(self: Tensor, *data: Any, device: DeviceLike = None) -> Tensor:
    """`Tensor(...)`, with this tensor's dtype and device."""
    return construct(data, self.dtype, device or self.device)


@method
def __init__(self: Tensor, *data: Any, device: DeviceLike = None) -> None:
    """`Tensor(2, 3)` is uninitialised, and `Tensor([1, 2])` holds data. Both have the default dtype."""
    if len(data) == 1 and isinstance(data[0], Tensor):
        self._share(data[0])
        self._take_history(data[0].view(data[0].shape))
    else:
        self._share(construct(data, dtypes.get_default_dtype(), device))


_empty = maker("Empty")(lambda backend, dtype, shape: backend.xp.empty(shape, dtype))


@maker("Full")
def full_of(backend: Backend, dtype: np.dtype, shape: Shape, number: Number) -> Array:
    if isinstance(number, complex) and dtype.kind != "c":
        raise ValueError(f"cannot convert {number} to {dtype}")
    array = backend.xp.empty(shape, dtype)
    array.fill(dtype.type(number))
    return array


def _filled(op: str, shape: Shape, value: Any, default: dtypes.dtype | None, options: Options) -> Tensor:
    number = value.item() if isinstance(value, Tensor | np.generic) else value
    if not isinstance(number, int | float | complex):
        raise TypeError(f"{op}: expected a number to fill with, got {type(value).__name__}")
    return create(op, default, options, full_of, shape, number)


def empty(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a tensor whose elements are not set."""
    shape = integers_of("empty", sizes, size)
    return create("empty", None, options, _empty, shape)


def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of zeros."""
    return _filled("zeros", integers_of("zeros", sizes, size), 0, None, options)


def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of ones."""
    return _filled("ones", integers_of("ones", sizes, size), 1, None, options)


def full(size: Sequence[int], fill_value: Number | Tensor, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of one number, whose type decides the dtype unless that is given."""
    return _filled("full", integers_of("full", (size,)), fill_value, result_type(fill_value), options)


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return an unset tensor with the shape, dtype and device of `input`."""
    options = like("empty_like", input, options)
    return empty(input._shape, **options)


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return zeros with the shape, dtype and device of `input`, and its pattern if it is sparse."""
    if isinstance(input, Tensor) and layout.strided is not input.layout is (options.get("layout") or input.layout):
        values = full_like(input._values(), 0, **(options | {"layout": None, "requires_grad": False}))
        return input._with_values(values).requires_grad_(options.get("requires_grad", False))
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return ones with the shape, dtype and device of `input`."""
    return full_like(input, 1, **options)


def full_like(input: Tensor, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """Return one number with the shape, dtype and device of `input`."""
    options = like("full_like", input, options)
    return _filled("full_like", input._shape, fill_value, None, options)


@method
def new_empty(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return an unset tensor with this one's dtype and device."""
    return empty(*sizes, size=size, **like("new_empty", self, options))


@method
def new_zeros(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return zeros with this tensor's dtype and device."""
    return zeros(*sizes, size=size, **like("new_zeros", self, options))


@method
def new_ones(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return ones with this tensor's dtype and device."""
    return ones(*sizes, size=size, **like("new_ones", self, options))


@method
def new_full(self: Tensor, size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """Return one number, repeated, with this tensor's dtype and device."""
    return full(size, fill_value, **like("new_full", self, options))


@method
def new_tensor(self: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """Return a copy of `data` with this tensor's dtype and device."""
    return tensor(data, **like("new_tensor", self, options))


@maker("Arange")
def _steps(backend: Backend, dtype: np.dtype, start: float, step: float, count: int) -> Array:
    return (start + step * backend.xp.arange(count)).astype(dtype, copy=False)


def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Unpack[Options]) -> Tensor:
    """Return `start`, `start + step`, ... short of `end`. `arange(n)` counts from 0."""
    bounds = (0, start, step) if end is None else (start, end, step)
    start, end, step = (x.item() if isinstance(x, Tensor | np.generic) else x for x in bounds)
    if not step or not math.isfinite(end - start) or (end - start) * step < 0:
        raise RuntimeError(f"arange: cannot go from {start} to {end} in steps of {step}")
    whole = all(isinstance(x, int) for x in (start, end, step))
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    return create("arange", dtypes.int64 if whole else None, options, _steps, start, step, count)


@maker("Linspace")
def _points(backend: Backend, dtype: np.dtype, start: Number, end: Number, steps: int, base: float | None) -> Array:
    points = backend.xp.linspace(start, end, steps)
    return (points if base is None else base**points).astype(dtype)


def _spaced(op: str, start: Any, end: Any, steps: int, base: float | None, options: Options) -> Tensor:
    start, end = (x.item() if isinstance(x, Tensor) else x for x in (start, end))
    return create(op, result_type(start, end, 1.0), options, _points, start, end, steps, base)


def linspace(start: Any, end: Any, steps: int, **options: Unpack[Options]) -> Tensor:
    """Return `steps` evenly spaced numbers from `start` to `end`, both included."""
    return _spaced("linspace", start, end, steps, None, options)


def logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Unpack[Options]) -> Tensor:
    """Return `base` to the power of `linspace(start, end, steps)`."""
    return _spaced("logspace", start, end, steps, base, options)


_eye = maker("Eye")(lambda backend, dtype, n, m: backend.xp.eye(n, m, dtype=dtype))


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Return an `n` by `m` matrix with ones on its diagonal."""
    return create("eye", None, options, _eye, n, m)
