"""Operators that reduce, scan or normalise along axes."""

import math
from collections.abc import Callable
from typing import Literal

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.onnx.operators.shapes import flatten
from microtorch.onnx.operators.table import Integers, integers, operator
from microtorch.ops.arguments import axes_of, axis_of

Reduce = Callable[[Tensor], Tensor]


def _extreme(largest: bool) -> Reduce:
    def reduce(x: Tensor) -> Tensor:
        if x.size(-1):
            return x.amax(-1) if largest else x.amin(-1)
        least, most = (-math.inf, math.inf) if x.dtype.is_floating_point else (0, 1)
        if x.dtype._category == dtypes.INTEGER:
            least, most = dtypes.iinfo(x.dtype).min, dtypes.iinfo(x.dtype).max
        return x.new_full(x._shape[:-1], least if largest else most)

    return reduce


OVER_LAST_AXIS: dict[str, Reduce] = {
    "Sum": lambda x: x.sum(-1),
    "Mean": lambda x: x.mean(-1) if x.dtype.is_floating_point else x.sum(-1).div(x.size(-1), rounding_mode="trunc"),
    "Prod": lambda x: x.prod(-1),
    "Max": _extreme(True),
    "Min": _extreme(False),
    "L1": lambda x: x.abs().sum(-1),
    "L2": lambda x: x.norm(2, -1) if x.dtype.is_floating_point else x.double().norm(2, -1),
    "SumSquare": lambda x: (x * x).sum(-1),
    "LogSum": lambda x: x.sum(-1).log(),
    "LogSumExp": lambda x: x.logsumexp(-1),
}


def _reduction(over_last: Reduce) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        given = list({axis_of("Reduce", axis, x.ndim) for axis in integers(axes)})
        gone = () if noop_with_empty_axes and not given else axes_of("Reduce", given, x.ndim)
        kept = [axis for axis in range(x.ndim) if axis not in gone]
        rows = x.permute(*kept, *gone).reshape(*(x._shape[i] for i in kept), math.prod(x._shape[i] for i in gone))
        result = over_last(rows).to(x.dtype)
        return result.reshape([1 if axis in gone else n for axis, n in enumerate(x._shape)]) if keepdims else result

    return reduce


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.size(axis) - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return position


def _softmax(normalise: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        """Before opset 13 it ran over all the axes from `axis` on."""
        if opset >= 13:
            return normalise(x, -1 if axis is None else axis)
        return normalise(flatten(x, axis=1 if axis is None else axis), 1).reshape(x._shape)

    return softmax


for _name, _function in OVER_LAST_AXIS.items():
    operator(f"Reduce{_name}")(_reduction(_function))
operator("ArgMax")(_position(Tensor.argmax))
operator("ArgMin")(_position(Tensor.argmin))
operator("Softmax")(_softmax(Tensor.softmax))
operator("LogSoftmax")(_softmax(Tensor.log_softmax))
operator("Hardmax")(_softmax(lambda x, axis: x.new_zeros(x._shape).scatter(axis, x.argmax(axis, True), 1)))


def _running(accumulate: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def running(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        dim = int(axis.item())
        x = x.flip(dim) if reverse else x
        if exclusive and x.size(dim):
            x = x.roll(1, dim).index_fill(dim, axis.new_zeros(1).long(), neutral)
        totals = accumulate(x, dim).to(x.dtype)
        return totals.flip(dim) if reverse else totals

    return running


operator("CumSum")(_running(Tensor.cumsum, 0))
operator("CumProd")(_running(Tensor.cumprod, 1))
operator("LogCumSumExp")(lambda x, *, axis=0: x.logcumsumexp(axis))
operator("Det")(lambda x: x.det())


@operator("TopK", most_outputs=2)
def top_k(
    x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: Literal[0, 1] = 1
) -> tuple[Tensor, ...]:
    """Ties go to the lower index, which takes a stable sort. Sorted is one of the orders that `sorted=0` allows."""
    count = int(k.item()) if isinstance(k, Tensor) else k
    return tuple(part.narrow(axis, 0, count) for part in x.sort(dim=axis, descending=bool(largest), stable=True))
