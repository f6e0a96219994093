"""`vmap`: a function is written for one sample, and each primitive that it calls runs once on the whole batch.

The function sees a *sample*: a tensor with the shape of one, which stands for each slice of its `_batch`. The batch
axis is always the first. A sample and its batch each have a history, so gradients can be taken inside `vmap`, sample by
sample, and outside it. A tensor that is not batched is shared by both histories.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from microtorch._transforms.trees import leaves, matched, rebuilt
from microtorch.core.levels import levels
from microtorch.core.primitive import Primitive
from microtorch.core.seam import OPERATIONS, Transform
from microtorch.core.shortcuts import change_by
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.ops.making.creation import batched_like, zeros
from microtorch.ops.making.sampling import default_generator
from microtorch.ops.moving.joining import cat, stack
from microtorch.ops.moving.mutation import write

Rule = Callable[..., Any]

# A rule is `rule(level, primitive, *arguments)`, and returns the batches of the results, or else NotImplemented.
RULES: dict[str, Rule] = {}
# Where it has declined, a function `(primitive, *arguments)` of samples may do the work by other primitives.
COMPOSED: dict[str, Rule] = {}
# The rules for composites, which get the operation in the primitive's place, and return samples.
COMPOSITES: dict[str, Rule] = {}
# The rules for draws with `randomness="different"`, which apply even if no operand is batched.
DRAWS: dict[str, Rule] = {}

VIEW, EXPAND, CLONE = (cast(Primitive, OPERATIONS[key]) for key in ("View", "Expand", "Clone"))


def listed_in(table: dict[str, Rule], keys: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(keys.split(), rule))
        return rule

    return register


class Batching:
    """One call of `vmap`. A Function's own rule gets it as `info`."""

    def __init__(self, batch_size: int, randomness: str) -> None:
        self.batch_size, self.randomness = batch_size, randomness

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of samples."""
        levels.batches.append(self)
        try:
            with Transform({key: partial(rule, self) for key, rule in COMPOSITES.items()}, self._call):
                return function(*args, **kwargs)
        finally:
            levels.batches.pop()

    def holds(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x._level is self

    def batch(self, x: Tensor) -> Tensor:
        """A sample's batch, or any other tensor repeated without a copy."""
        return x._batch if x._level is self else EXPAND(x, (self.batch_size, *x._shape))

    def aligned(self, x: Any, rank: int, expands: bool = False) -> Any:
        """A sample's batch, with samples of this rank. What is shared is left to broadcast, unless it `expands`."""
        if not isinstance(x, Tensor) or (x._level is not self and not expands):
            return x
        batch = self.batch(x)
        return batch if x.ndim >= rank else VIEW(batch, (self.batch_size, *(1,) * (rank - x.ndim), *x._shape))

    def sample(self, x: Any, dim: int | None) -> Any:
        """What stands for each slice along `dim`. It requires grad if `x` does, as ops ask that of their operands."""
        if dim is None:
            return x
        each = (x.movedim(dim, 0) if dim else x)._each(self)
        if not x.requires_grad:
            return each
        each.requires_grad = True
        return each if x.is_leaf else CLONE.claim((each, False), each._alias())  # which may be changed in place

    def _call(self, primitive: Primitive, *arguments: Any) -> Any:
        if primitive.draws and primitive.key != "ShiftRandomStream":  # which only rewinds, for a checkpoint
            return self._draw(primitive, arguments)
        for x in arguments:
            if isinstance(x, Tensor) and x._level is self:
                break
        else:
            return primitive(*arguments)
        self._check_written(primitive, arguments)
        rule = RULES.get(primitive.key) or RULES.setdefault(primitive.key, _general_rule(primitive))
        found = rule(self, primitive, *arguments)
        if found is NotImplemented:
            if primitive.key in COMPOSED:
                found = self.run(COMPOSED[primitive.key], primitive, *arguments)
            if found is not NotImplemented:
                return found
            found = looped(self, primitive, *arguments)
        return self._results(primitive, arguments, found)

    def _results(self, primitive: Primitive, arguments: tuple[Any, ...], found: Any) -> Any:
        if isinstance(found, Tensor):
            return primitive.claim(arguments, found._each(self))
        if found is None:
            return None
        return primitive.claim(arguments, tuple([x if x is None else x._each(self) for x in found]))

    def _check_written(self, primitive: Primitive, arguments: tuple[Any, ...]) -> None:
        for x in primitive.written(arguments):
            if x._level is not self:
                raise RuntimeError(
                    f"{primitive.label(arguments)}: under vmap, values that differ among the samples cannot be written "
                    f"in place into {describe(x)}, which all of them share. Use the op's out-of-place form, or make "
                    "that tensor from a batched one, with new_zeros() or zeros_like(), or map over it too"
                )

    def _draw(self, primitive: Primitive, arguments: tuple[Any, ...]) -> Any:
        op, written = primitive.label(arguments), primitive.written(arguments)
        if self.randomness == "error":
            raise RuntimeError(f"{op}: to draw random numbers under vmap, pass randomness='same' or 'different'")
        if self.randomness == "different":
            self._check_written(primitive, arguments)
            if written:
                return primitive(*[self.aligned(x, written[0].ndim) for x in arguments])
            return self._results(primitive, arguments, DRAWS.get(primitive.key, looped)(self, primitive, *arguments))
        samples = [x for x in arguments if self.holds(x)]
        if not samples:
            return primitive(*arguments)
        if len(samples) > 1 or not written or written[0] is not samples[0]:
            raise RuntimeError(f"{op}: with randomness='same', the distribution cannot differ among the samples")
        drawn = written[0]._batch.new_empty(written[0]._shape)
        primitive(*[drawn if x is written[0] else x for x in arguments])
        write(op, written[0]._batch, drawn)
        return None


def refused(level: Batching, primitive: Primitive, *arguments: Any) -> Any:
    """The rule for a primitive whose result's shape depends on values."""
    raise RuntimeError(
        f"{primitive.label(arguments)}: under vmap, a result's shape cannot depend on batched values, since it could "
        "differ among the samples. Keep the shape, and mask with where()"
    )


def looped(level: Batching, primitive: Primitive, *arguments: Any) -> Any:
    """The rule of last resort: a call for each sample."""
    if primitive.opaque:
        raise RuntimeError(
            f"{primitive.label(arguments)}: under vmap, a batched tensor has a value for each sample, so it cannot "
            "become a Python number or an array, or decide an `if` or a `while`. Choose between results with where()"
        )
    if primitive.view:  # a stack of the views would be a copy, which a write through it would not reach
        raise NotImplementedError(f"{primitive.label(arguments)}: not implemented under vmap")
    count = level.batch_size

    def slices(x: Any) -> Any:  # an empty batch has its shapes found from one sample of zeros
        if not level.holds(x):
            return [x] * max(count, 1)
        return x._batch.unbind() if count else [x._batch.new_zeros(x._shape)]

    def stacked(parts: Any) -> Any:
        if type(parts[0]) is tuple:
            return tuple(map(stacked, zip(*parts)))
        if parts[0] is None:
            return None
        if any(part._shape != parts[0]._shape for part in parts):
            refused(level, primitive, *arguments)
        return stack(parts) if count else stack(parts)[:0]

    return stacked([primitive(*row) for row in zip(*map(slices, arguments))])


def broadcast(level: Batching, operands: tuple[Any, ...]) -> list[Any]:
    """Operands that broadcast against each other as their samples do."""
    rank = max([x.ndim for x in operands if isinstance(x, Tensor)])
    return [level.aligned(x, rank) for x in operands]


def elementwise(level: Batching, primitive: Primitive, *arguments: Any) -> Any:
    return primitive(*broadcast(level, arguments))


def _summed(level: Batching, primitive: Primitive, axes: tuple[int, ...], *rest: Any) -> Tensor:
    return primitive(tuple([axis + 1 for axis in axes]), *broadcast(level, rest))


def _noted(level: Batching, primitive: Primitive, *arguments: Any) -> Tensor:
    """The call is made for the sample's history. The batch gets its own when it is written."""
    return level.batch(next(x for x in arguments if isinstance(x, Tensor)))


def out_of_place(primitive: Primitive) -> Any:
    """The primitive that returns what this one writes into its first operand, or None."""
    if primitive.key == "Accumulate":
        return OPERATIONS["Add"]
    return OPERATIONS.get(primitive.key[:-1]) if primitive.key.endswith("_") else None


def _changed(level: Batching, primitive: Primitive, *arguments: Any) -> None:
    """The batch is changed by an op, and not by the primitive itself, so that its history follows."""
    op, plain, (x, *rest) = primitive.label(arguments), out_of_place(primitive), arguments[primitive.labelled :]
    if primitive.formula is not None:
        change_by(op, plain, tuple(broadcast(level, (x, *rest))))
    else:
        write(op, x._batch, level.run(plain, x, *rest)._batch, history_is_whole=True)


def _general_rule(primitive: Primitive) -> Rule:
    """For the families of primitives that are made as they are needed, and for those that no table lists."""
    if primitive.key.startswith("Note"):
        return _noted
    if out_of_place(primitive):
        return _changed
    if primitive.formula is not None:
        return elementwise
    return _summed if primitive.key.startswith("SumOf") else lambda *_: NotImplemented


@listed_in(DRAWS, "Draw DrawByNumpy DrawIntegers DrawMask DrawTrials DrawUnevenTrials StandardGamma")
def _(level: Batching, primitive: Primitive, *arguments: Any) -> Tensor:
    """These draw each element apart. The result's shape is an argument, or else that of the operands."""
    rank = max(len(x) if isinstance(x, tuple) else x.ndim for x in arguments if isinstance(x, tuple | Tensor))
    return primitive(
        *[(level.batch_size, *x) if isinstance(x, tuple) else level.aligned(x, rank, True) for x in arguments]
    )


@listed_in(RULES, "Write")
def _(level: Batching, primitive: Primitive, op: str, destination: Tensor, values: Tensor) -> None:
    write(op, destination._batch, level.aligned(values, destination.ndim))


@listed_in(COMPOSITES, "BatchedLike")
def _(level: Batching, operation: Any, model: Tensor, made: Tensor) -> Tensor:
    if not level.holds(model) and not level.holds(made):
        return operation(model, made)
    batch = made._batch if level.holds(made) else CLONE(level.batch(made), True)
    return CLONE.claim((made, True), batched_like(level.aligned(model, 0), batch)._each(level))


def unit_vectors(x: Tensor, positions: range) -> Tensor:
    """For each position, a tensor like `x` that is one at that element, if it has one there, and zero elsewhere."""
    units = zeros(len(positions), x.numel(), dtype=x.dtype, device=x.device)
    units.diagonal(positions.start).fill_(1)
    return units.view(len(positions), *x._shape)


def _mapped_dims(args: tuple[Any, ...], in_dims: Any) -> tuple[list[int | None], int]:
    """The axis of each leaf of the arguments, and the size of the batch."""
    if not isinstance(in_dims, int | tuple):
        raise ValueError(f"vmap: in_dims must be an int or a tuple, not {type_name(in_dims)}")
    dims, sizes = matched("vmap", "in_dims", in_dims, args, spreads=True), []
    for x, dim in zip(leaves(args), dims):
        if dim is None:
            continue
        if not isinstance(x, Tensor):
            raise ValueError(f"vmap: cannot map over an argument of type {type_name(x)}; give it None in in_dims")
        if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
            raise ValueError(f"vmap: in_dims has {dim!r}, which is no dimension of {describe(x)}")
        sizes.append(x._shape[dim])
    if len(set(sizes)) != 1:
        raise ValueError(f"vmap: expected some tensors to map over, all with one batch size, got sizes {sizes}")
    return dims, sizes[0]


def _output(level: Batching, y: Any, dim: int | None) -> Any:
    if dim is None:
        if level.holds(y):
            raise ValueError(f"vmap: out_dims has None for {describe(y)}, which differs among the samples")
        return y
    if not isinstance(y, Tensor) or not isinstance(dim, int):
        raise ValueError(f"vmap: expected a Tensor as a result and an int in out_dims, got {type_name(y)} and {dim!r}")
    return level.batch(y).movedim(0, dim) if dim else level.batch(y)


def map_over(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    chunk_size: int | None = None,
) -> Any:
    """Call `function` on the samples of `args`, and return its results for all of them."""
    (dims, size), flat = _mapped_dims(args, in_dims), leaves(args)

    def run(count: int, parts: list[Any]) -> tuple[Any, list[Any], list[Any]]:
        level = Batching(count, randomness)
        result = level.run(function, *rebuilt(args, map(level.sample, parts, dims)))
        lone = isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1
        places = matched("vmap", "out_dims", out_dims[0] if lone else out_dims, result, spreads=True)
        return result, places, [_output(level, y, dim) for y, dim in zip(leaves(result), places)]

    if chunk_size is None or chunk_size >= size:
        result, _, outputs = run(size, flat)
        return rebuilt(result, outputs)
    counts = [min(chunk_size, size - start) for start in range(0, size, chunk_size)]
    pieces = [[x] * len(counts) if dim is None else x.split(counts, dim) for x, dim in zip(flat, dims)]
    chunks, state = [], default_generator.get_state() if randomness == "same" else None
    for count, *parts in zip(counts, *pieces):
        if state is not None:
            default_generator.set_state(state)
        result, places, outputs = run(count, parts)
        chunks.append(outputs)
    return rebuilt(result, [ys[0] if dim is None else cat(ys, dim) for ys, dim in zip(zip(*chunks), places)])
