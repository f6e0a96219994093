"""The table from our primitives onto ONNX's operators.

An emitter takes the builder, the primitive's first result and its arguments, and returns the name of each result.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from microtorch.core import dtypes
from microtorch.onnx.building import Builder
from microtorch.onnx.tracing import Wire

F = TypeVar("F", bound=Callable[..., Any])
EMITTERS: dict[str, Callable[..., Any]] = {}
FAR = 2**62  # a slice's open end


def emitter(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        EMITTERS.update(dict.fromkeys(names, function))
        return function

    return register


def _room_for(number: Any, dtype: dtypes.dtype, compares: bool) -> dtypes.dtype:
    """The type in which an op meets a Python number, which need not fit the tensor's own."""
    if dtype.is_floating_point:
        return dtypes.float32 if dtype.itemsize < 4 and not compares else dtype
    fits = dtype is dtypes.bool_ or (
        type(number) is int and dtypes.iinfo(dtype).min <= number <= dtypes.iinfo(dtype).max
    )
    return dtype if fits else dtypes.int64


def _elementwise(op: str, negated: bool = False) -> Callable[..., str]:
    def emit(g: Builder, y: Wire, *operands: Any) -> str:
        dtype = next(x.dtype for x in operands if isinstance(x, Wire))
        logical = op.removeprefix("Bitwise") if dtype is dtypes.bool_ else op
        numbers = [x for x in operands if not isinstance(x, Wire)]
        wide = _room_for(numbers[0], dtype, y.dtype is dtypes.bool_) if numbers else dtype
        widened = [
            g.cast(x, wide) if isinstance(x, Wire) and wide is not dtype else g.operand(x, wide) for x in operands
        ]
        result = g.add(logical, *widened)
        result = result if y.dtype is dtypes.bool_ else g.cast(result, dtype)
        return g.add("Not", result) if negated else result

    return emit


SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Floor Log Mul Neg
Round Sigmoid Sin Sinh Sqrt Sub Tan Tanh"""
RENAMED = {
    "Sgn": "Sign", "Maximum": "Max", "Minimum": "Min", "eq": "Equal", "lt": "Less", "le": "LessOrEqual",
    "gt": "Greater", "ge": "GreaterOrEqual", "bitwise_not": "BitwiseNot", "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
}  # fmt: skip
EMITTERS.update({name: _elementwise(op) for name, op in ({op: op for op in SAME_NAME.split()} | RENAMED).items()})
EMITTERS.update(
    ne=_elementwise("Equal", negated=True),
    Pow=_elementwise("Pow"),
    both=_elementwise("And"),
    either=_elementwise("Or"),
    Copy=lambda g, y, x: g.name_of(x),
    Logsigmoid=lambda g, y, x: g.add("Neg", g.add("Softplus", g.add("Neg", x))),
    TanhOfSoftplus=lambda g, y, x: g.add("Tanh", g.add("Softplus", x)),
    Relu=lambda g, y, x: g.add("Relu", x) if y.dtype.is_floating_point else g.add("Max", x, g.operand(0, y.dtype)),
    Silu=lambda g, y, x: g.add("Mul", x, g.add("Sigmoid", x)),
    LeakyRelu=lambda g, y, x, slope: g.add("LeakyRelu", x, alpha=slope),
    Elu=lambda g, y, x, alpha: g.add("Elu", x, alpha=alpha),
    Where=lambda g, y, condition, a, b: g.add("Where", condition, g.operand(a, y.dtype), g.operand(b, y.dtype)),
    To=lambda g, y, x, target: g.cast(x, y.dtype),
    Move=lambda g, y, x, target: g.name_of(x),
    Clone=lambda g, y, x, in_order: g.name_of(x),
    View=lambda g, y, x, shape: g.reshape(x, shape),
    Permute=lambda g, y, x, order: g.add("Transpose", x, perm=list(order)) if order else g.name_of(x),
    Expand=lambda g, y, x, shape: g.add("Expand", x, g.integers(shape)),
    Cat=lambda g, y, axis, *parts: g.add("Concat", *parts, axis=axis),
    Embedding=lambda g, y, weight, indices, *_: g.add("Gather", weight, indices),
    SparseEmbedding=lambda g, y, weight, indices, *_: g.add("Gather", weight, indices),
    IndexSelect=lambda g, y, x, axis, index, wraps: g.add("Gather", x, index, axis=axis),
    Gather=lambda g, y, x, axis, index, wraps: g.add("GatherElements", x, index, axis=axis),
    Cumsum=lambda g, y, x, axis, _, back: g.add("CumSum", x, g.operand(axis, dtypes.int64), reverse=int(back)),
    Sum=lambda g, y, x, axes, keep: g.reduce("ReduceSum", x, axes, keep),
    Mean=lambda g, y, x, axes, keep: g.reduce("ReduceMean", x, axes, keep),
    Amax=lambda g, y, x, axes, keep, _: g.reduce("ReduceMax", x, axes, keep),
    Amin=lambda g, y, x, axes, keep, _: g.reduce("ReduceMin", x, axes, keep),
    Nansum=lambda g, y, x, axes, keep, _: g.reduce(
        "ReduceSum", g.add("Where", g.add("Equal", x, x), x, g.operand(0, y.dtype)), axes, keep
    ),
)


@emitter("reduce")
def _reduce(g: Builder, y: Wire, x: Wire, axes: Any, keep: bool, how: str) -> str:
    terms = g.cast(x, dtypes.int64 if how in ("sum", "prod") else dtypes.bool_)
    if how in ("any", "all"):
        truths = g.reduce("ReduceMax" if how == "any" else "ReduceMin", g.cast(terms, dtypes.int32), axes, keep)
        return g.cast(truths, dtypes.bool_)
    terms = g.cast(terms, dtypes.int64) if how == "count" else terms
    return g.reduce("ReduceProd" if how == "prod" else "ReduceSum", terms, axes, keep)


@emitter("extreme")
def _extreme(g: Builder, y: Wire, x: Wire, axes: Any, keep: bool, largest: bool) -> list[str]:
    lines, axis = (x, axes[0]) if len(axes) == 1 else (g.reshape(x, [-1]), 0)
    places = g.add("ArgMax" if largest else "ArgMin", lines, axis=axis)
    return [g.reshape(g.add("GatherElements", lines, places, axis=axis), y.shape), g.reshape(places, y.shape)]


@emitter("Variance")
def _variance(g: Builder, y: Wire, x: Wire, axes: Any, keep: bool, divisor: Any, root: bool) -> list[str]:
    wide = g.cast(x, y.dtype)
    mean = g.reduce("ReduceMean", wide, axes, True)
    deviation = g.add("Sub", wide, mean)
    squares = g.reduce("ReduceSum", g.add("Mul", deviation, deviation), axes, keep)
    variance = g.add("Div", squares, g.operand(divisor, y.dtype))
    return [g.add("Sqrt", variance) if root else variance, mean if keep else g.reshape(mean, y.shape)]


def _norm(g: Builder, x: str, dtype: dtypes.dtype, axes: Any, keep: bool, order: float) -> str:
    if order == 2 and axes:
        return g.reduce("ReduceL2", x, axes, keep)
    sizes = g.cast(g.cast(x, dtypes.bool_), dtype) if order == 0 else g.add("Abs", x)
    if order in (0, 1):
        return g.reduce("ReduceSum", sizes, axes, keep)
    extreme = "ReduceMax" if order > 0 else "ReduceMin"
    if math.isinf(order):
        return g.reduce(extreme, sizes, axes, keep)
    unit, limits = g.reduce(extreme, sizes, axes, True), dtypes.finfo(dtype)  # keeps the powers in range
    unit = g.add("Min", g.add("Max", unit, g.operand(limits.tiny, dtype)), g.operand(limits.max, dtype))
    powers = g.reduce("ReduceSum", g.add("Pow", g.add("Div", sizes, unit), g.operand(order, dtype)), axes, True)
    norm = g.add("Mul", g.add("Pow", powers, g.operand(1 / order, dtype)), unit)
    return norm if keep else g.reduce("ReduceSum", norm, axes, False)


EMITTERS["Norm"] = lambda g, y, x, *settings: _norm(g, g.cast(x, y.dtype), y.dtype, *settings)


@emitter("Cdist")
def _cdist(g: Builder, y: Wire, a: Wire, b: Wire, order: float, may_multiply: bool) -> str:
    rows = g.reshape(a, (*a.shape[:-1], 1, a.shape[-1])), g.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return _norm(g, g.add("Sub", *rows), y.dtype, [len(y.shape)], False, order)


@emitter("Logsumexp")
def _logsumexp(g: Builder, y: Wire, x: Wire, axis: int, keep: bool) -> str:
    """Runtimes differ on infinities, so the shift is spelled out, and kept finite."""
    dtype = dtypes.promote_types(y.dtype, dtypes.float32)
    wide, most = g.cast(x, dtype), dtypes.finfo(dtype).max
    shift = g.add("Max", g.reduce("ReduceMax", wide, [axis], True), g.operand(-most, dtype))
    shift = g.add("Min", shift, g.operand(most, dtype))
    total = g.reduce("ReduceSum", g.add("Exp", g.add("Sub", wide, shift)), [axis], True)
    result = g.add("Add", g.add("Log", total), shift)
    result = result if keep else g.reshape(result, y.shape)
    return g.cast(result, y.dtype)


@emitter("Write")
def _write(g: Builder, y: Wire, source: Wire) -> str:
    name = g.cast(source, y.dtype)
    return name if source.shape == y.shape else g.add("Expand", name, g.integers(y.shape))


@emitter("Clamp")
def _clamp(g: Builder, y: Wire, x: Wire, low: Any, high: Any) -> str:
    return g.add("Min", g.add("Max", x, g.operand(low, y.dtype)), g.operand(high, y.dtype))


@emitter("Gelu")
def _gelu(g: Builder, y: Wire, x: Wire) -> str:
    if g.opset >= 20:
        return g.add("Gelu", x)
    half, root = g.operand(0.5, y.dtype), g.operand(math.sqrt(0.5), y.dtype)
    return g.add("Mul", x, g.add("Add", g.add("Mul", g.add("Erf", g.add("Mul", x, root)), half), half))


def swapped(g: Builder, x: Any, rank: int, i: int = -2, j: int = -1) -> str:
    order = list(range(rank))
    order[i], order[j] = order[j], order[i]
    return g.add("Transpose", x, perm=order)


EMITTERS["Transpose"] = lambda g, y, x, i, j: swapped(g, x, len(x.shape), i, j)


@emitter("Softmax")
def _softmax(g: Builder, y: Wire, x: Wire, axis: int, log: bool) -> str:
    op, rank = "LogSoftmax" if log else "Softmax", len(x.shape)
    if g.opset >= 13 or axis == rank - 1:
        return g.add(op, x, axis=axis)
    return swapped(g, g.add(op, swapped(g, x, rank, axis), axis=rank - 1), rank, axis)


def _sliced(g: Builder, x: Any, axis: int, start: Any, stop: Any, step: Any = 1) -> str:
    return g.add("Slice", x, *(g.integers([n]) for n in (start, stop, axis, step)))


@emitter("Slice")
def _slice(g: Builder, y: Wire, x: Wire, index: tuple[Any, ...]) -> str:
    name, axis, reshapes = g.name_of(x), 0, False
    for item in index:
        if item is ...:
            axis += len(x.shape) - sum(other is not None and other is not ... for other in index)
        elif item is None:
            reshapes = True
        elif isinstance(item, slice):
            if item != slice(None):
                name = _sliced(g, name, axis, item.start or 0, FAR if item.stop is None else item.stop, item.step or 1)
            axis += 1
        else:
            name, axis, reshapes = g.add("Gather", name, g.integers([item]), axis=axis), axis + 1, True
    return g.reshape(name, y.shape) if reshapes else name


@emitter("Flip")
def _flip(g: Builder, y: Wire, x: Wire, axes: tuple[int, ...]) -> str:
    name = g.name_of(x)
    for axis in axes:
        name = _sliced(g, name, axis, -1, -FAR, -1)
    return name


@emitter("Splice")
def _splice(g: Builder, y: Wire, x: Wire, runs: Any) -> str:
    def positions(start: Any, count: Any, step: int) -> str:
        return g.add("Add", g.add("Mul", g.count_to(count), g.integers([step])), g.integers([start]))

    name = g.name_of(x)
    for axis, along in enumerate(runs):
        if along != ((0, x.shape[axis], 1),):
            along = along if isinstance(along, tuple) else g.fixed(along)
            name = g.add("Gather", name, g.add("Concat", *(positions(*run) for run in along), axis=0), axis=axis)
    return name


@emitter("RepeatEach")
def _repeat_each(g: Builder, y: Wire, x: Wire, axis: int, count: Any) -> str:
    return g.add("Gather", x, g.add("Div", g.count_to(y.shape[axis]), g.integers([count])), axis=axis)


@emitter("one_hot")
def _one_hot(g: Builder, y: Wire, classes: Wire, num_classes: Any) -> str:
    return g.cast(g.add("Equal", g.reshape(classes, (*classes.shape, 1)), g.count_to(y.shape[-1])), y.dtype)


@emitter("Triangle")
def _triangle(g: Builder, y: Wire, x: Wire, diagonal: Any, lower: bool) -> str:
    return g.add("Trilu", x, g.operand(diagonal, dtypes.int64), upper=int(not lower))


@emitter("Split")
def _split(g: Builder, y: Wire, x: Wire, axis: int, sizes: tuple[Any, ...]) -> list[str]:
    if g.opset >= 13:
        return g.add_several(len(sizes), "Split", x, g.integers(sizes), axis=axis)
    return g.add_several(len(sizes), "Split", x, split=list(sizes), axis=axis)


@emitter("Unbind")
def _unbind(g: Builder, y: Wire, x: Wire, axis: int) -> list[str]:
    return [g.add("Gather", x, g.operand(i, dtypes.int64), axis=axis) for i in range(g.fixed(x.shape[axis]))]


@emitter("Stack")
def _stack(g: Builder, y: Wire, axis: int, *parts: Wire) -> str:
    return g.add("Concat", *(g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts), axis=axis)


@emitter("Index")
def _index(g: Builder, y: Wire, x: Wire, *indices: Any) -> str:
    tensors = [(axis, item) for axis, item in enumerate(indices) if isinstance(item, Wire)]
    if len(tensors) > 1 or tensors[0][1].dtype is dtypes.bool_:
        raise NotImplementedError("onnx.export: indexing by a mask or by several tensors is not supported")
    axis, index = tensors[0]
    return g.add("Gather", x, index, axis=axis - len(indices) if ... in indices[:axis] else axis)


@emitter("Pad")
def _pad(g: Builder, y: Wire, x: Wire, shape: Any, corner: Any, value: Any) -> str:
    start = g.integers(corner)
    end = g.add("Sub", g.add("Sub", g.integers(shape), g.add("Shape", x)), start)
    return g.add("Pad", x, g.add("Concat", start, end, axis=0), g.operand(value or 0, y.dtype))


@emitter("Relabel")
def _relabel(g: Builder, y: Wire, x: Wire, labels: str, output: str) -> str:
    return _einsum(g, [labels], output, x)


@emitter("Contract")
def _contract(g: Builder, y: Wire, a: Wire, b: Wire, inputs: Any, output: str, *semiring: Any) -> str:
    if semiring:
        raise NotImplementedError("onnx.export: ONNX has no contraction over another semiring")
    return _einsum(g, inputs, output, a, b)


def _einsum(g: Builder, inputs: Any, output: str, *operands: Wire) -> str:
    letters = {ord(label): chr(ord("a") + i) for i, label in enumerate(dict.fromkeys("".join(inputs)))}
    return g.add(
        "Einsum", *operands, equation=",".join(x.translate(letters) for x in inputs) + f"->{output.translate(letters)}"
    )


@emitter("MatMul", "Gemm")
def _product(
    g: Builder,
    y: Wire,
    a: Wire,
    b: Wire,
    c: Wire | None,
    alpha: Any,
    beta: Any,
    trans_a: bool,
    trans_b: bool,
    batch: Any,
) -> str:
    """Gemm takes matrices only until opset 29."""
    ranks, c = (len(a.shape), len(b.shape)), c if beta else None
    is_plain = c is None and alpha == 1 and not trans_a and not trans_b
    if not is_plain and y.dtype.is_floating_point and ranks[1] == 2 and (ranks[0] == 2 or g.opset >= 29):
        alpha, beta = map(float, g.fixed((alpha, beta)))
        return g.add("Gemm", a, b, c, alpha=alpha, beta=beta, transA=int(trans_a), transB=int(trans_b))
    factors = [swapped(g, x, n) if turn and n > 1 else x for x, n, turn in zip((a, b), ranks, (trans_a, trans_b))]
    result = g.add("MatMul", *factors)
    if batch is not None:
        result = g.reduce("ReduceSum", result, range(max(ranks) - len(y.shape)), False)
    if alpha != 1:
        result = g.add("Mul", result, g.operand(alpha, y.dtype))
    if c is not None:
        result = g.add("Add", result, c if beta == 1 else g.add("Mul", c, g.operand(beta, y.dtype)))
    return result
