"""Batching rules for primitives that view, move, index, reduce or scan: mostly, each axis moves up by one."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from microtorch._transforms.batching import COMPOSED, EXPAND, RULES, VIEW, Batching, elementwise, listed_in, refused
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.seam import OPERATIONS
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Shape
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import arange
from microtorch.ops.moving.indexing import ALL


def _raised(axis: int, _size: int) -> int:
    return axis + (axis >= 0)


# What becomes of a parameter with each of these names, given the size of the batch.
SHIFTS: dict[str, Callable[[Any, int], Any]] = {
    **dict.fromkeys(("axis", "i", "j"), _raised),
    "axes": lambda axes, size: tuple([_raised(axis, size) for axis in axes]),
    "shape": lambda shape, size: (size, *shape),
    "index": lambda index, _: (ALL, *index) if type(index) is tuple else index,
    "corner": lambda corner, _: (0, *corner),
    "runs": lambda runs, size: (((0, size, 1),), *runs),
    "window": lambda window, size: window.stacked(size),
}


@listed_in(
    RULES,
    """Amax Amin Cat CheckInfo Clone Cumprod CumprodBackward Cumsum DiagEmbed Diagonal FirstZero Flip Fourier Gather
    Imag LayWindows Logcumsumexp Logsumexp LogsumexpBackward Mean Move Nansum Norm NuclearNorm NuclearNormBackward
    Overwrite ProdBackward ReadWindow Real RepeatEach Slice Softmax SoftmaxBackward Splice Split Spread SpreadElements
    Stack Sum To Transpose Unbind Unfold Unslice Unsplice Variance View ViewAsComplex ViewAsReal WithoutGradient Zeros
    reduce running_extreme select_rank signbit top track_statistics""",
)
def shifted(level: Batching, primitive: Primitive, *arguments: Any, shared: int | None = None) -> Any:
    """Each tensor has the batch axis in front, but for the argument at `shared`, which must not be batched."""
    if shared is not None and level.holds(arguments[shared]):
        return NotImplemented
    given = [level.batch(x) if isinstance(x, Tensor) and i != shared else x for i, x in enumerate(arguments)]
    for name, place in primitive.places.items():
        if name in SHIFTS:
            given[place + primitive.labelled] = SHIFTS[name](given[place + primitive.labelled], level.batch_size)
    return primitive(*given)


RULES |= {"Pad": partial(shifted, shared=3), "isin": partial(shifted, shared=1)}
listed_in(RULES, "CheckDivisors CheckLabels CheckPhases CheckProbabilities Require")(elementwise)
listed_in(RULES, "Complex Frexp Ldexp Nextafter")(elementwise)
listed_in(RULES, "Bincount nonzero repeat_interleave unique")(refused)


@listed_in(RULES, "Expand")
def _(level: Batching, primitive: Primitive, x: Tensor, shape: Shape) -> Tensor:
    if len(shape) < x.ndim:
        raise RuntimeError(f"expand: cannot expand {describe(x)} to {shape}")
    return primitive(level.aligned(x, len(shape)), (level.batch_size, *shape))


@listed_in(RULES, "Permute")
def _(level: Batching, primitive: Primitive, x: Tensor, order: Shape) -> Tensor:
    return primitive(x._batch, (0, *[axis + 1 for axis in order]))


@listed_in(RULES, "AsStrided")
def _(level: Batching, primitive: Primitive, x: Tensor, shape: Shape, strides: Shape, shift: int, _: Shape) -> Tensor:
    own = x._batch.stride()
    return primitive(x._batch, (level.batch_size, *shape), (own[0], *strides), shift, own)


@listed_in(RULES, "Reinterpret")
def _(level: Batching, primitive: Primitive, x: Tensor, dtype: dtypes.dtype) -> Any:
    return primitive(x._batch, dtype) if x.ndim or dtype.itemsize == x.dtype.itemsize else NotImplemented


@listed_in(RULES, "Triangle")
def _(level: Batching, primitive: Primitive, *arguments: Any) -> Any:
    """A vector is left to the loop, which explains what is wrong."""
    return shifted(level, primitive, *arguments) if arguments[0].ndim >= 2 else NotImplemented


@listed_in(RULES, "one_hot")
def _(level: Batching, primitive: Primitive, classes: Tensor, count: int) -> Any:
    return (refused if count == -1 else shifted)(level, primitive, classes, count)


@listed_in(RULES, "Prod extreme")
def _(level: Batching, primitive: Primitive, *arguments: Any) -> Any:
    """These reduce one axis or all, so all are first made into one."""
    *label, x, axes, keepdim, how = arguments
    if len(axes) == 1:
        return shifted(level, primitive, *arguments)
    found = primitive(*label, x._batch.reshape(level.batch_size, x.numel()), (1,), False, how)
    shape = (level.batch_size, *(1,) * (x.ndim * keepdim))
    return VIEW(found, shape) if isinstance(found, Tensor) else [VIEW(each, shape) for each in found]


@listed_in(RULES, "searchsorted")
def _(level: Batching, primitive: Primitive, rows: Tensor, values: Tensor, right: bool) -> Tensor:
    if rows.ndim > 1:
        return shifted(level, primitive, rows, values, right)
    flat = level.batch(values).reshape(level.batch_size, values.numel())
    return VIEW(primitive(level.aligned(rows, 1), flat, right), (level.batch_size, *values._shape))


def _for_elements(level: Batching, index: Tensor, axis: int, shape: Shape) -> Tensor:
    """A batch of indices of slices, as that of their elements, since the samples name different slices."""
    size, count, before, after = level.batch_size, index.numel(), shape[:axis], shape[axis + 1 :]
    line = index._batch.reshape(size, *(1,) * len(before), count, *(1,) * len(after))
    return EXPAND(line, (size, *before, count, *after))


@listed_in(RULES, "IndexSelect")
def _(level: Batching, primitive: Primitive, x: Tensor, axis: int, index: Tensor, wraps: bool) -> Tensor:
    if not level.holds(index):
        return primitive(x._batch, axis + 1, index, wraps)
    if not level.holds(x):
        return primitive(x, axis, index._batch, wraps).movedim(axis, 0).contiguous()
    found = OPERATIONS["Gather"](x._batch, axis + 1, _for_elements(level, index, axis, x._shape), wraps)
    return VIEW(found, (level.batch_size, *x._shape[:axis], *index._shape, *x._shape[axis + 1 :]))


@listed_in(RULES, "SpreadSlices")
def _(
    level: Batching, primitive: Primitive, values: Tensor, axis: int, index: Tensor, wraps: bool, shape: Shape
) -> Any:
    whole = (level.batch_size, *shape)
    if not level.holds(index):
        return primitive(values._batch, axis + 1, index, wraps, whole)
    places = _for_elements(level, index, axis, shape)
    return OPERATIONS["SpreadElements"](level.batch(values).reshape(places._shape), axis + 1, places, wraps, whole)


@listed_in(RULES, "Scatter ScatterAdd ScatterExtreme ScatterProduct")
def _(level: Batching, primitive: Primitive, x: Tensor, values: Tensor, axis: int, index: Tensor, *how: str) -> Tensor:
    return primitive(level.batch(x), level.aligned(values, x.ndim, True), axis + 1, level.batch(index), *how)


@listed_in(RULES, "IndexAdd IndexCopy IndexFill")
def _(level: Batching, primitive: Primitive, x: Tensor, values: Tensor, axis: int, index: Tensor) -> Any:
    if not level.holds(index):
        return primitive(level.batch(x), level.aligned(values, x.ndim, values.ndim > 0), axis + 1, index)
    if primitive.key != "IndexAdd":
        return NotImplemented
    places = _for_elements(level, index, axis, x._shape)
    return OPERATIONS["ScatterAdd"](level.batch(x), level.batch(values), axis + 1, places)


COMPOSED["IndexCopy"] = lambda _, x, values, axis, index: OPERATIONS["IndexPut"](x, values, *[ALL] * axis, index)


class Picks(NamedTuple):
    """An advanced index for a batch. Its first item counts the samples, so the picked axes follow the batch axis."""

    indices: list[Any]
    rank: int  # of a sample's result
    picked: Shape  # where the picked axes are in the batch's result
    wanted: Shape  # and where each sample has them

    @classmethod
    def of(cls, level: Batching, like: Tensor, rank: int, indices: tuple[Any, ...]) -> "Picks | None":
        """For samples of this rank. There is none for a batched mask, or for an item that is a number."""
        tensors = [x for x in indices if isinstance(x, Tensor)]
        masks = [x for x in tensors if x.dtype is dtypes.bool_]
        slices = [x for x in indices if type(x) is slice]
        is_plain = all(isinstance(x, Tensor | slice) or x is ... for x in indices)
        if not is_plain or any(level.holds(x) or not x.ndim for x in masks):
            return None
        count = max([1 if x.dtype is dtypes.bool_ else x.ndim for x in tensors], default=0)
        left = rank - len(tensors) - sum([x.ndim - 1 for x in masks])
        items = [x for x in indices if not isinstance(x, Tensor) or x.ndim]  # a lone integer leaves no axis
        places = [i for i, x in enumerate(items) if isinstance(x, Tensor)]
        together = places and places[-1] - places[0] == len(places) - 1
        before = sum([left - len(slices) if x is ... else 1 for x in items[: places[0]]]) if together else 0
        samples = arange(level.batch_size, device=like.device).view(level.batch_size, *(1,) * count)
        picked = tuple(range(1, count + 1))
        indexed = [samples, *[level.aligned(x, count) for x in indices]]
        return cls(indexed, left + count, picked, tuple([axis + before for axis in picked]))

    def values(self, level: Batching, values: Tensor) -> Tensor:
        return level.aligned(values, self.rank, True).movedim(self.wanted, self.picked)


@listed_in(RULES, "Index")
def _(level: Batching, primitive: Primitive, x: Tensor, *indices: Any) -> Any:
    if any(level.holds(index) and index.dtype is dtypes.bool_ for index in indices):
        refused(level, primitive, x, *indices)
    if not (picks := Picks.of(level, x, x.ndim, indices)):
        return NotImplemented
    return primitive(level.batch(x), *picks.indices).movedim(picks.picked, picks.wanted).contiguous()


@listed_in(RULES, "SpreadPicks")
def _(level: Batching, primitive: Primitive, values: Tensor, shape: Shape, *indices: Any) -> Any:
    if not (picks := Picks.of(level, values, len(shape), indices)):
        return NotImplemented
    return primitive(picks.values(level, values), (level.batch_size, *shape), *picks.indices)


@listed_in(RULES, "IndexPut IndexAccumulate")
def _(level: Batching, primitive: Primitive, x: Tensor, values: Tensor, *indices: Any) -> Any:
    if not (picks := Picks.of(level, x, x.ndim, indices)):
        return NotImplemented
    return primitive(level.batch(x), picks.values(level, values), *picks.indices)


@listed_in(COMPOSED, "IndexPut")
def _(primitive: Primitive, x: Tensor, values: Tensor, mask: Any, *others: Any) -> Any:
    if others or values.ndim or not isinstance(mask, Tensor) or mask._shape != x._shape[: mask.ndim]:
        return NotImplemented
    return where(mask.view(mask._shape + (1,) * (x.ndim - mask.ndim)), values, x)


def _new_label(*used: str) -> str:
    return next(label for label in map(chr, range(ord("a"), 0x110000)) if label not in "".join(used))


@listed_in(RULES, "Relabel Embed")
def _(level: Batching, primitive: Primitive, x: Tensor, labels: str, output: str, *shape: Shape) -> Tensor:
    label = _new_label(labels, output)
    return primitive(x._batch, label + labels, label + output, *[(level.batch_size, *each) for each in shape])


@listed_in(RULES, "Contract")
def _(level: Batching, primitive: Primitive, a: Tensor, b: Tensor, inputs: tuple[str, str], output: str) -> Tensor:
    label = _new_label(*inputs)
    inputs = label * level.holds(a) + inputs[0], label * level.holds(b) + inputs[1]
    return primitive(level.aligned(a, 0), level.aligned(b, 0), inputs, label + output)
