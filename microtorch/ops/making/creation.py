"""Making tensors from data and from shapes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from microtorch._kernels.making.reading import widest_type
from microtorch.backends import CPU, Array, Backend
from microtorch.core import dtypes
from microtorch.core.attributes import CHANNELS_LAST, DeviceLike, Size, backend_of, layout, memory_format
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import result_type
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import Number, Shape, check_tensors, integers_of
from microtorch.ops.binding import method
from microtorch.ops.objects.exchange import from_numpy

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
    memory_format: memory_format | None  # a new tensor is contiguous, unless this puts its channels last
    pin_memory: bool
    out: Tensor | None


Make = Callable[..., Tensor]
STRIDED = layout.strided
HOLDERS = (Tensor, np.generic)  # of one number
USUAL_OPTIONS = {"dtype", "device", "requires_grad"}
SHORTEST_SHARED_COPY = 1 << 15  # elements: threads would not speed up a shorter copy, which NumPy starts sooner


def maker(key: str, forward: Callable[..., Array] | str, draws: bool = False) -> Primitive:
    """A primitive for `create`. After the backend, `forward` takes a dtype and then any more arguments."""
    return Primitive(key, forward, creates=True, labelled=True, draws=draws)


def _check_options(op: str, options: Options) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"{op}: unexpected keyword argument {min(unknown)!r}")
    if options.get("layout") not in (None, layout.strided):
        raise NotImplementedError(f"{op}: makes strided tensors only, not {options['layout']}")


def create(op: str, default: dtypes.dtype | None, options: Options, make: Make, *arguments: Any) -> Tensor:
    """Call a `maker` on the device and in the dtype that the options give. Unless they give one, that is `default`."""
    if not options:  # the usual cases come first, with the least delay
        return make(op, CPU, (default or dtypes.get_default_dtype())._numpy, *arguments)
    dtype, where = options.get("dtype") or default or dtypes.get_default_dtype(), options.get("device")
    if USUAL_OPTIONS.issuperset(options) and type(dtype) is dtypes.dtype:
        on_cpu = where is None or getattr(where, "type", where) == "cpu"
        result = make(op, CPU if on_cpu else backend_of(where), dtype._numpy, *arguments)
        return _delivered(op, result, options) if "requires_grad" in options else result
    _check_options(op, options)
    out, given = options.get("out"), options.get("dtype")
    if out is not None:
        options, default = {"device": out.device, **options}, out.dtype
    dtype = default or dtypes.get_default_dtype() if given is None else dtypes.as_dtype(op, given)
    result = make(op, backend_of(options.get("device")), dtype._numpy, *arguments)
    return _delivered(op, result, options)


def _delivered(op: str, result: Tensor, options: Options) -> Tensor:
    if options.get("memory_format") in CHANNELS_LAST:
        result = result.contiguous(options["memory_format"]).detach()
    if (out := options.get("out")) is not None:
        result = result._copy_to(out, op)
    if options.get("requires_grad"):
        result.requires_grad = True
    return result


@composite("BatchedLike")
def batched_like(model: Tensor, made: Tensor) -> Tensor:
    """A new tensor as it is or, if `model` is batched under vmap, with a copy for each sample to change."""
    return made


def create_like(op: str, input: Tensor, options: Options, make: Primitive, *arguments: Any) -> Tensor:
    """`create`, with another tensor's dtype and device where the options give none."""
    if input._batch is not None:
        return create(op, None, like(input, options), lambda *given: batched_like(input, make(*given)), *arguments)
    if not options:
        return make(op, input._backend, input.dtype._numpy, *arguments)
    return create(op, None, like(input, options), make, *arguments)


def like(input: Tensor, options: Options) -> Options:
    """The options, with another tensor's dtype and device where they give none."""
    device = options.get("device")
    return {
        **options,
        "dtype": options.get("dtype") or input.dtype,
        "device": input.device if device is None and input._backend is not CPU else device,
    }


def shape_of(op: str, input: Tensor) -> Shape:
    if not isinstance(input, Tensor):
        check_tensors(op, input=input)
    return input._shape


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


@functools.lru_cache
def _dtype_named_as(dtype: np.dtype) -> dtypes.dtype | None:
    """Ours for NumPy's in either byte order. NumPy takes microseconds to find a name."""
    return dtypes.named(dtype.name) if dtype.name in dtypes.BY_NAME else None


def _dtype_of(leaf: Any) -> dtypes.dtype:
    if isinstance(leaf, np.generic | np.ndarray) and (known := _dtype_named_as(leaf.dtype)):
        return known
    if isinstance(leaf, Tensor | int | float | complex):
        return result_type(leaf)
    raise TypeError(f"tensor: cannot make a tensor from {getattr(leaf, 'dtype', type(leaf).__name__)}")


def _copied_from_host(backend: Backend, dtype: np.dtype, host: np.ndarray, values: Any) -> Array:
    """`host` is the values as NumPy reads them by itself."""
    if host.dtype is not dtype:
        if host.dtype.kind == "c" and dtype.kind != "c":
            raise ValueError(f"cannot convert complex numbers to {dtype}")
        if dtype.kind in "iu":  # NumPy refuses Python numbers that do not fit
            return backend.from_host(np.array(values, dtype, order="C"))
    if host.size < SHORTEST_SHARED_COPY or not (
        _dtype_named_as(host.dtype) and host.dtype.isnative and host.flags.aligned
    ):
        return backend.from_host(host.astype(dtype, "C"))
    CPU.assign(copy := np.empty(host.shape, dtype), host)
    return backend.from_host(copy)


_from_host = maker("FromHost", _copied_from_host)


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """Return a copy of a number, an array, a tensor or nested sequences of them.

    Arrays keep their dtype. Python integers become int64, and Python floats the default dtype.
    """
    if (widest := widest_type(data)) is not None:
        inferred = None if widest is float else dtypes.int64 if widest is int else dtypes.bool_
        return create("tensor", inferred, options, _from_host, np.array(data), data)
    if type(data) is np.ndarray:
        return create("tensor", _dtype_of(data), options, _from_host, data, data)
    if isinstance(data, Tensor):
        _check_options("tensor", options)
        return _delivered("tensor", data.detach().to(options.get("device"), options.get("dtype"), copy=True), options)
    if hasattr(data, "__array__"):
        data = np.asarray(data)
    leaves = _leaves(data)
    kinds = list(map(_dtype_of, leaves))
    inferred = functools.reduce(dtypes.promote_types, kinds) if kinds and options.get("dtype") is None else None
    values = _unwrapped(data) if any(isinstance(leaf, Tensor) for leaf in leaves) else data
    return create("tensor", inferred, options, _from_host, np.asarray(values), values)


def as_tensor(data: Any, dtype: dtypes.dtype | None = None, device: DeviceLike = None) -> Tensor:
    """Return `data` as a tensor, sharing a tensor's or an array's memory where dtype and device allow."""
    shareable = isinstance(data, np.ndarray) and data.dtype.isnative and data.flags.aligned
    if shareable and _dtype_named_as(data.dtype):
        data = from_numpy(data)
    if dtype is None and device is None:
        return data if isinstance(data, Tensor) else tensor(data)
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


_empty = maker("Empty", "empty(dtype, shape)")
full_of = maker("Full", "full(dtype, shape, number)")
_ramp = maker("Arange", "ramp(dtype, start, step, count, last)")
_eye = maker("Eye", "eye(dtype, rows, columns)")


def _number(op: str, value: Any) -> Number:
    if type(value) is float or type(value) is int:
        return value
    number = value.item() if isinstance(value, HOLDERS) else value
    if not isinstance(number, int | float | complex):
        raise TypeError(f"{op}: expected a number, got {type(value).__name__}")
    return number


def empty(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a tensor whose elements are not set."""
    return create("empty", None, options, _empty, integers_of("empty", sizes, size))


def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of zeros."""
    return create("zeros", None, options, full_of, integers_of("zeros", sizes, size), 0)


def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of ones."""
    return create("ones", None, options, full_of, integers_of("ones", sizes, size), 1)


def full(size: Sequence[int], fill_value: Number | Tensor, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of one number, whose type decides the dtype unless that is given."""
    default = (
        None if type(fill_value) is float else dtypes.int64 if type(fill_value) is int else result_type(fill_value)
    )
    return create("full", default, options, full_of, integers_of("full", (size,)), _number("full", fill_value))


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return an unset tensor with the shape, dtype and device of `input`."""
    if not options and isinstance(input, Tensor) and input._batch is None:  # the usual case spares two calls
        return _empty("empty_like", input._backend, input.dtype._numpy, input._shape)
    return create_like("empty_like", input, options, _empty, shape_of("empty_like", input))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return zeros with the shape, dtype and device of `input`, and its pattern if it is sparse."""
    if not options and isinstance(input, Tensor) and input._batch is None and input.layout is STRIDED:
        return full_of("zeros_like", input._backend, input.dtype._numpy, input._shape, 0)
    shape = shape_of("zeros_like", input)
    if STRIDED is not input.layout is (options.get("layout") or input.layout):
        values = full_like(input._values(), 0, **(options | {"layout": None, "requires_grad": False}))
        return input._with_values(values).requires_grad_(options.get("requires_grad", False))
    return create_like("zeros_like", input, options, full_of, shape, 0)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return ones with the shape, dtype and device of `input`."""
    if not options and isinstance(input, Tensor) and input._batch is None:
        return full_of("ones_like", input._backend, input.dtype._numpy, input._shape, 1)
    return create_like("ones_like", input, options, full_of, shape_of("ones_like", input), 1)


def full_like(input: Tensor, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """Return one number with the shape, dtype and device of `input`."""
    op = "full_like"
    if not options and isinstance(input, Tensor) and input._batch is None:
        return full_of(op, input._backend, input.dtype._numpy, input._shape, _number(op, fill_value))
    return create_like(op, input, options, full_of, shape_of(op, input), _number(op, fill_value))


@method
def new_empty(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return an unset tensor with this one's dtype and device."""
    return create_like("empty", self, options, _empty, integers_of("empty", sizes, size))


@method
def new_zeros(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return zeros with this tensor's dtype and device."""
    return create_like("zeros", self, options, full_of, integers_of("zeros", sizes, size), 0)


@method
def new_ones(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Return ones with this tensor's dtype and device."""
    return create_like("ones", self, options, full_of, integers_of("ones", sizes, size), 1)


@method
def new_full(self: Tensor, size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """Return one number, repeated, with this tensor's dtype and device."""
    return create_like("full", self, options, full_of, integers_of("full", (size,)), _number("full", fill_value))


@method
def new_tensor(self: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """Return a copy of `data` with this tensor's dtype and device."""
    return tensor(data, **like(self, options))


def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Unpack[Options]) -> Tensor:
    """Return `start`, `start + step`, ... short of `end`. `arange(n)` counts from 0."""
    if end is None:
        start, end = 0, start
    whole = type(start) is type(end) is type(step) is int
    if not whole:
        start, end, step = [x.item() if isinstance(x, HOLDERS) else x for x in (start, end, step)]
        whole = isinstance(start, int) and isinstance(end, int) and isinstance(step, int)
    if not step or not math.isfinite(end - start) or (end - start) * step < 0:
        raise RuntimeError(f"arange: cannot go from {start} to {end} in steps of {step}")
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    return create("arange", dtypes.int64 if whole else None, options, _ramp, start, step, count, None)


def _spaced_points(backend: Backend, dtype: np.dtype, start: Number, end: Number, steps: int, base: Any) -> Array:
    if steps < 0:
        raise ValueError(f"the number of steps must not be negative, got {steps}")
    step, last = (end - start) / max(steps - 1, 1), end if steps > 1 else None
    if base is None:
        return backend.ramp(dtype, start, step, steps, last)
    points = backend.ramp(np.dtype(type(step)), start, step, steps, last)
    # Our own powers may be out in their last bit, which only a narrower float hides.
    is_narrow = dtype.kind not in "biuc" and dtype.itemsize < points.itemsize
    return backend.cast(backend.pow(base, points, out=points) if is_narrow else base**points, dtype)


_points = maker("Linspace", _spaced_points)


def _spaced(op: str, start: Any, end: Any, steps: int, base: float | None, options: Options) -> Tensor:
    start, end = _number(op, start), _number(op, end)
    default = result_type(1j) if isinstance(start + end, complex) else None
    return create(op, default, options, _points, start, end, integers_of(op, (steps,))[0], base)


def linspace(start: Any, end: Any, steps: int, **options: Unpack[Options]) -> Tensor:
    """Return `steps` evenly spaced numbers from `start` to `end`, both included."""
    return _spaced("linspace", start, end, steps, None, options)


def logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Unpack[Options]) -> Tensor:
    """Return `base` to the power of `linspace(start, end, steps)`."""
    return _spaced("logspace", start, end, steps, base, options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Return an `n` by `m` matrix with ones on its diagonal."""
    return create("eye", None, options, _eye, *integers_of("eye", (n, n if m is None else m)))
