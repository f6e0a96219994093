"""Operands that are described, not stored: scaled, windowed, routed and procedural."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, Self

import numpy as np

from microtorch import ops
from microtorch.backends import CPU, Array, Backend
from microtorch.backends.common.semirings import Factor, Index
from microtorch.backends.common.sliding import Slide
from microtorch.contraction.dense import counting, filled
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.ops.arguments import Number, Shape, broadcasts_to, check_tensors, integers_of

Coordinates = Sequence[Tensor]  # one int64 tensor for each axis, and they broadcast together
MOST_POSITION = 2**62


class Virtual:
    """What the kinds share: a `shape`, a `dtype`, and the tensors or other operands that they are made of."""

    shape: Shape
    dtype: dtypes.dtype
    _parts: list[Any]
    _coefficients: list[Any] | None = None  # if it is affine: its slopes and offset, with None for each tensor

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"

    def to_dense(self) -> Tensor:
        """Return every value as a tensor, through which gradients flow."""
        box = [slice(0, n) for n in self.shape]
        return read(self, grid(box, backend_of([self]))).expand(self.shape).clone()

    def _at(self, coordinates: Coordinates) -> Tensor:
        raise NotImplementedError

    def _factors(self) -> list[Factor] | None:
        """The operand as a product of indexed tensors, or of arrays if it is `rebuilt` over those, if it is one."""
        return None

    def _view(self, backend: Backend) -> Array:
        """An operand over arrays as one strided array of about the size that it is stored in, if it is one."""
        return None


Contractible = Tensor | Virtual


def parts_of(x: Contractible) -> Iterator[Contractible]:
    """An operand and all that lies behind it."""
    yield x
    for part in x._parts if isinstance(x, Virtual) else ():
        yield from parts_of(part)


def tensors_of(*operands: Contractible) -> list[Tensor]:
    return [part for x in operands for part in parts_of(x) if isinstance(part, Tensor)]


def rebuilt(x: Any, tensors: Iterator[Any]) -> Any:
    """The same operand over other tensors or over arrays, which come in the order of `tensors_of`."""
    if isinstance(x, Tensor):
        return next(tensors)
    twin = copy.copy(x)
    twin._parts = [rebuilt(part, tensors) for part in x._parts]
    return twin


def backend_of(operands: Sequence[Contractible]) -> Backend:
    return next((tensor._backend for tensor in tensors_of(*operands)), CPU)


def grid(box: Sequence[slice], backend: Backend) -> list[Tensor]:
    """The coordinates of a box."""
    shapes = [tuple(-1 if j == i else 1 for j in range(len(box))) for i in range(len(box))]
    return [counting(backend, cut.start, cut.stop, shape) for cut, shape in zip(box, shapes)]


def read(x: Contractible, coordinates: Coordinates) -> Tensor:
    """The values at these coordinates, in a shape that broadcasts to theirs."""
    if isinstance(x, Virtual):
        return x._at(coordinates)
    if not x.ndim or not x.is_contiguous():
        return x[tuple(coordinates)]
    flat = coordinates[0]  # one index is far quicker than several, both to gather and to scatter
    for coordinate, extent in zip(coordinates[1:], x._shape[1:]):
        flat = flat * extent + coordinate
    return x.reshape(-1)[flat.reshape(-1)].reshape(flat._shape)


def check_operand(op: str, name: str, x: Any) -> None:
    if not isinstance(x, Virtual):
        check_tensors(op, **{name: x})


def _sizes(op: str, name: str, given: int | Sequence[int], count: int, least: int | None = None) -> Shape:
    """One integer for each of `count` axes, where a single number stands for all."""
    values = integers_of(op, (given,))
    values = values if isinstance(given, Sequence) else values * count
    if len(values) != count or (least is not None and min(values, default=least) < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{op}: {name} must be {count} integers{bound}, got {given}")
    return values


def _identity(rank: int) -> list[Shape]:
    return [tuple(int(i == j) for j in range(rank)) for i in range(rank)]


class Scaled(Virtual):
    """`values` times each of `scales`, where one scale covers a block of values.

    A scale tensor lines up with the last dimensions of `values`, and each of its sizes divides the size there. For
    blocks that leave a remainder, give `(scales, block_shape)`. Values may be integers or 8-bit floats.
    """

    def __init__(self, values: Contractible, *scales: Contractible | tuple[Contractible, Sequence[int]]) -> None:
        check_operand("Scaled", "values", values)
        self.shape, self._parts = tuple(values.shape), [values]
        self._blocks = [(1,) * len(self.shape)]
        for level, given in enumerate(scales):
            scale, block = given if isinstance(given, tuple) else (given, None)
            check_operand("Scaled", f"scale {level}", scale)
            counts = tuple(scale.shape)
            sizes = self.shape[max(0, len(self.shape) - len(counts)) :]
            if block is None:
                blocks = tuple(max(1, n // max(1, count)) for n, count in zip(sizes, counts))
            else:
                blocks = _sizes("Scaled", f"the block shape of scale {level}", block, len(counts), 1)
            if len(sizes) < len(counts) or any(
                n and (count != -(-n // length) or (block is None and n % length))
                for n, count, length in zip(sizes, counts, blocks)
            ):
                problem = "does not divide" if block is None else f"is not one for each block {blocks} of"
                raise ValueError(f"Scaled: scale {level}, of shape {counts}, {problem} values of shape {self.shape}")
            self._parts.append(scale)
            self._blocks.append(blocks)
        computable = [x.dtype for x in self._parts if x.dtype._category >= dtypes.FLOATING and x.dtype.itemsize > 1]
        self.dtype = reduce(dtypes.promote_types, computable or [dtypes.get_default_dtype()])

    def _at(self, coordinates: Coordinates) -> Tensor:
        wide = dtypes.promote_types(self.dtype, dtypes.float32)
        levels = [
            read(part, [c // n for c, n in zip(coordinates[len(coordinates) - len(block) :], block)]).to(wide)
            for part, block in zip(self._parts, self._blocks)
        ]
        return reduce(ops.mul, levels).to(self.dtype)

    def _factors(self) -> list[Factor] | None:
        if self.dtype.itemsize < 4 or any(isinstance(part, Virtual) for part in self._parts):
            return None  # packing would leave out the rounding of each value to 16 bits
        axes = _identity(len(self.shape))
        return [
            Factor(part, [Index(steps, 0, n) for steps, n in zip(axes[len(axes) - len(block) :], block)], True)
            for part, block in zip(self._parts, self._blocks)
        ]

    def _unbind(self) -> list["Scaled"]:
        """The slices along the first dimension."""
        rank, count = len(self.shape), self.shape[0]
        levels = []
        for part, block in zip(self._parts, self._blocks):
            slices = part.unbind() if len(block) == rank else None
            levels.append([(slices[i // block[0]], block[1:]) if slices else (part, block) for i in range(count)])
        return [Scaled(values, *scales) for (values, _), *scales in zip(*levels)]


class Windowed(Virtual):
    """`source`, read at `floor((sum(coordinate * step) + offset) / divisor)` along each of its dimensions.

    `steps[d]` has a step for each axis of `shape`, and gives the index along dimension `d` of `source`. Outside
    `source`, a `border` of "zero" gives 0, and "clamp" gives the nearest element.
    """

    def __init__(
        self,
        source: Contractible,
        shape: Sequence[int],
        steps: Sequence[Sequence[int]],
        offsets: int | Sequence[int] = 0,
        divisors: int | Sequence[int] = 1,
        border: str = "zero",
    ) -> None:
        check_operand("Windowed", "source", source)
        rank = len(source.shape)
        self.shape, self.dtype, self._parts = _sizes("Windowed", "shape", shape, len(shape), 0), source.dtype, [source]
        if border not in ("zero", "clamp"):
            raise ValueError(f"Windowed: border must be 'zero' or 'clamp', got {border!r}")
        if len(steps) != rank:
            raise ValueError(f"Windowed: steps must have a row for each of the source's {rank} dimensions, got {steps}")
        if 0 in source.shape and 0 not in self.shape:
            raise ValueError(f"Windowed: there is nothing to read in a source of shape {tuple(source.shape)}")
        rows = [_sizes("Windowed", "each row of steps", row, len(shape)) for row in steps]
        shifts = _sizes("Windowed", "offsets", offsets, rank)
        self._indices = list(map(Index, rows, shifts, _sizes("Windowed", "divisors", divisors, rank, 1)))
        for row, offset, divisor in self._indices:
            if sum(abs(step) * max(n, 1) for step, n in zip(row, shape)) + abs(offset) + divisor >= MOST_POSITION:
                raise ValueError(f"Windowed: steps {row}, offset {offset} and divisor {divisor} reach past 2**62")
        self._clamps = border == "clamp"
        self._slides: list[Slide] | None = None

    @classmethod
    def sliding(
        cls,
        source: Contractible,
        size: Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        border: str = "zero",
    ) -> Self:
        """A convolution's windows over the last `len(size)` dimensions, in the shape `(*others, *windows, *size)`."""
        check_operand("Windowed", "source", source)
        count, rank = len(size), len(source.shape)
        if count > rank:
            raise ValueError(f"Windowed: windows of size {size} do not fit a source of shape {tuple(source.shape)}")
        named = {"size": size, "stride": stride, "dilation": dilation, "padding": padding}
        settings = [_sizes("Windowed", name, given, count, int(name != "padding")) for name, given in named.items()]
        slides = [
            Slide((n + 2 * p - d * (k - 1) - 1) // s + 1, k, s, d, p)
            for n, k, s, d, p in zip(source.shape[rank - count :], *settings)
        ]
        if any(slide.windows < 1 for slide in slides):
            raise ValueError(f"Windowed: windows of size {size} do not fit a source of shape {tuple(source.shape)}")
        steps = [list(row) for row in _identity(rank + count)[:rank]]
        for d, slide in enumerate(slides, rank - count):
            steps[d][d], steps[d][d + count] = slide.stride, slide.dilation
        shape = (*source.shape[: rank - count], *(s.windows for s in slides), *(s.size for s in slides))
        windowed = cls(source, shape, steps, [0] * (rank - count) + [-s.padding for s in slides], 1, border)
        windowed._slides = slides if border == "zero" else None
        return windowed

    def _at(self, coordinates: Coordinates) -> Tensor:
        (source,) = self._parts
        backend = coordinates[0]._backend if coordinates else backend_of([self])
        inside, indices = filled(backend, (), True, dtypes.bool_), []
        for (steps, offset, divisor), extent in zip(self._indices, source.shape):
            start = filled(backend, (), offset, dtypes.int64)
            index = sum((c * step for c, step in zip(coordinates, steps) if step), start) // divisor
            indices.append(index.clamp(0, max(0, extent - 1)))
            if not self._clamps and not ops.equal(index, indices[-1]):
                inside = inside & (index == indices[-1])
        values = read(source, indices)
        return values if inside.all() else ops.where(inside, values, False)

    def _factors(self) -> list[Factor] | None:
        (source,) = self._parts
        return None if isinstance(source, Virtual) else [Factor(source, self._indices, self._clamps)]

    def _view(self, backend: Backend) -> Array:
        (source,) = self._parts
        if self._slides is None:
            return None
        padded = math.prod(source.shape[: source.ndim - len(self._slides)]) * math.prod(s.reach for s in self._slides)
        return backend.windows(source, self._slides) if padded <= 4 * source.size else None


class Routed(Virtual):
    """`stack[routes]`: for each row, its own choice among stacked matrices, as in a mixture of experts."""

    def __init__(self, stack: Contractible, routes: Tensor) -> None:
        check_operand("Routed", "stack", stack)
        check_tensors("Routed", routes=routes)
        if routes.dtype._category != dtypes.INTEGER or not stack.shape:
            raise ValueError(f"Routed: expected integer routes into a stack, got {describe(routes)} and {stack.shape}")
        routes = routes.to(dtypes.int64).clone()  # what was checked cannot change afterwards
        wrong = (routes < 0) | (routes >= stack.shape[0])
        if wrong.any():
            raise IndexError(f"Routed: route {routes[wrong][0].item()} is out of range for a stack of {stack.shape[0]}")
        self.shape, self.dtype, self._parts = (*routes.shape, *stack.shape[1:]), stack.dtype, [stack, routes]

    def _at(self, coordinates: Coordinates) -> Tensor:
        stack, routes = self._parts
        return read(stack, [read(routes, coordinates[: routes.ndim]), *coordinates[routes.ndim :]])


class Procedural(Virtual):
    """Values computed by `function(*coordinates, *parameters)`, a block at a time.

    The coordinates are int64 tensors that broadcast together. The function works element by element, gives the
    same values at every call, and takes as `parameters` all the tensors that need gradients.
    """

    def __init__(
        self, function: Callable[..., Tensor], shape: Sequence[int], *parameters: Tensor, dtype: Any = None
    ) -> None:
        if not callable(function):
            raise TypeError(f"Procedural: function must be callable, not {type(function).__name__}")
        check_tensors("Procedural", **{f"parameter {i}": x for i, x in enumerate(parameters)})
        self.shape, self._parts = _sizes("Procedural", "shape", shape, len(shape), 0), list(parameters)
        floats = [x.dtype for x in parameters if x.dtype._category >= dtypes.FLOATING]
        default = reduce(dtypes.promote_types, floats or [dtypes.get_default_dtype()])
        self.dtype, self._function = default if dtype is None else dtypes.as_dtype("Procedural", dtype), function

    @classmethod
    def constant(cls, value: Number | Tensor, shape: Sequence[int], *, dtype: Any = None) -> Self:
        """One value everywhere."""
        return cls.affine([0] * len(shape), value, shape, dtype=dtype)

    @classmethod
    def affine(
        cls, slopes: Sequence[Number | Tensor], offset: Number | Tensor, shape: Sequence[int], *, dtype: Any = None
    ) -> Self:
        """`offset + sum(coordinate * slope)`. Each coefficient is a number or a tensor without dimensions."""
        given = [*slopes, offset]
        if len(slopes) != len(shape) or any(isinstance(x, Tensor) and x.ndim for x in given):
            raise ValueError(f"Procedural: expected an offset and {len(shape)} slopes, each a single number")

        def function(*arguments: Tensor) -> Tensor:
            tensors = iter(arguments[len(given) - 1 :])
            *factors, start = (next(tensors) if isinstance(x, Tensor) else x for x in given)
            terms = [(c, x) for c, x in zip(arguments, factors) if isinstance(x, Tensor) or x]
            exact = dtypes.int64 if operand.dtype._category < dtypes.FLOATING else dtypes.float64
            return sum((c.to(exact) * x for c, x in terms), ops.zeros((), dtype=exact) + start)

        operand = cls(function, shape, *(x for x in given if isinstance(x, Tensor)), dtype=dtype)
        if not any(x.is_complex() if isinstance(x, Tensor) else np.iscomplexobj(x) for x in given):
            operand._coefficients = [None if isinstance(x, Tensor) else x for x in given]
        return operand

    def _factors(self) -> list[Factor] | None:
        """The terms of an affine operand. A coefficient of zero has none, and the offset's index is always 1."""
        if self._coefficients is None:
            return None
        parts, rank = iter(self._parts), len(self.shape)
        indices = [*map(Index, _identity(rank)), Index((0,) * rank, 1)]
        return [
            Factor((next(parts) if x is None else np.array(float(x)))[None], [index], False)
            for x, index in zip(self._coefficients, indices)
            if x != 0
        ]

    def _at(self, coordinates: Coordinates) -> Tensor:
        values = self._function(*coordinates, *self._parts)
        check_tensors("Procedural", **{"the function's result": values})
        shape = np.broadcast_shapes(*(c._shape for c in coordinates))
        if not broadcasts_to(values, shape):
            raise RuntimeError(f"Procedural: the function gave {describe(values)} for coordinates of {shape}")
        if values.dtype.is_complex and not self.dtype.is_complex:
            raise TypeError(f"Procedural: the values are complex, but dtype is {self.dtype}; pass a complex one")
        return values.to(coordinates[0].device if coordinates else values.device, self.dtype)

    def _check_closure(self, backend: Backend) -> None:
        """Refuse a function whose gradient would be lost, because it uses a tensor that it was not handed."""
        if is_grad_enabled():
            detached = rebuilt(self, (x.detach() for x in self._parts))
            if detached._at(grid([slice(0, 1)] * len(self.shape), backend)).requires_grad:
                raise RuntimeError("Procedural: the function uses a tensor that requires grad; pass it as a parameter")
