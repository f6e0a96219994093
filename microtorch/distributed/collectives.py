"""Collectives: every rank calls the same one, on tensors of the same shape and dtype. They record no history.

Values pass through a copy on the host, so tensors may have any strides and be on any device.
"""

from collections.abc import Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.distributed.world import Work, current
from microtorch.ops.arguments import check_tensors


class ReduceOp(Enum):
    """How `all_reduce` combines the ranks' values."""

    SUM = "SUM"
    AVG = "AVG"
    PRODUCT = "PROD"
    MIN = "MIN"
    MAX = "MAX"


ReduceOp.RedOpType = ReduceOp  # type: ignore[attr-defined]  # in PyTorch the members have a class of their own


def _copy_to_host(backend: Backend, x: Array, dtype: np.dtype) -> np.ndarray:
    return np.array(backend.to_host(x), dtype, order="C")


def _copy_from_host(backend: Backend, destination: Array, values: np.ndarray) -> None:
    backend.assign(destination, backend.from_host(values))


sent = Primitive("Send", _copy_to_host, labelled=True, inspects=True, opaque=True)
receive = Primitive("Receive", _copy_from_host, labelled=True, writes="destination")


def summed_as(dtype: dtypes.dtype) -> np.dtype:
    """MPI has no arithmetic on floats narrower than float32."""
    return (dtypes.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype)._numpy


def _signature(op: str, tensor: Tensor) -> str:
    check_tensors(op, tensor=tensor)
    if tensor.layout is not layout.strided:
        raise NotImplementedError(f"{op}: not implemented for sparse tensors")
    return f"{tensor.dtype._name} {tensor._shape}"


def _check_one_each(op: str, tensors: Sequence[Tensor] | None, signature: str) -> None:
    given, size = [_signature(op, x) for x in (() if tensors is None else tensors)], current(op).size
    if given != [signature] * size:
        raise ValueError(f"{op}: expected a list of {size} tensors that are {signature}, got {given}")


def _raw(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _run(work: Work, async_op: bool) -> Work | None:
    if async_op:
        return work
    work.wait()
    return None


def _flip_negatives(bits: np.ndarray) -> None:
    """Turn the bits of floats into integers that are ordered as the floats are, or back again."""
    bits[bits < 0] ^= np.iinfo(bits.dtype).max


def _as_ordered_integers(array: np.ndarray, op: ReduceOp) -> np.ndarray:
    """Recode floats in place, so that a NaN wins the minimum or the maximum, and -0 is below 0.

    Given those as floats, MPI keeps whichever comes first, and that differs from rank to rank.
    """
    values = array.reshape(-1)
    is_nan, bits = np.isnan(values), values.view(f"i{array.itemsize}")
    _flip_negatives(bits)
    bits[is_nan] = np.iinfo(bits.dtype).max if op is ReduceOp.MAX else np.iinfo(bits.dtype).min  # both decode as NaN
    return bits


def reduce_array(what: str, array: np.ndarray, op: str = "SUM", finish: Any = lambda: None) -> Work:
    """Start to combine a contiguous array across the ranks, in place."""
    mpi = current(what).mpi
    return Work(what, lambda comm: comm.Iallreduce(mpi.IN_PLACE, array.reshape(-1), getattr(mpi, op)), finish)


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False) -> Work | None:
    """Replace the tensor with the sum, or another `op`, of all ranks' tensors. Half types add up in float32.

    With `async_op`, this and the other collectives return at once, and the result is there after `.wait()`, or once
    `.is_completed()` is True.
    """
    world, signature = current("all_reduce", group), _signature("all_reduce", tensor)
    if not isinstance(op, ReduceOp):
        raise TypeError(f"all_reduce: op must be a ReduceOp, not {op!r}")
    is_ordered, averages = op in (ReduceOp.MIN, ReduceOp.MAX), op is ReduceOp.AVG
    if (is_ordered and tensor.dtype.is_complex) or (averages and tensor.dtype._category < dtypes.FLOATING):
        raise ValueError(f"all_reduce: cannot take the {op.name} of {describe(tensor)}")
    array = sent("all_reduce", tensor, summed_as(tensor.dtype))
    name = "SUM" if averages else op.value
    if tensor.dtype is dtypes.bool_:
        name = "LOR" if op in (ReduceOp.SUM, ReduceOp.MAX) else "LAND"
    recoded = is_ordered and tensor.dtype.is_floating_point
    message = _as_ordered_integers(array, op) if recoded else array

    def finish() -> None:
        if recoded:
            _flip_negatives(message)
        receive("all_reduce", tensor, np.divide(array, world.size, out=array) if averages else array)

    return _run(reduce_array(f"all_reduce ({op.name} of {signature})", message, name, finish), async_op)


def is_root(op: str, root: int, group: None) -> bool:
    """Whether this is the rank that sends to all, or receives from all."""
    if not 0 <= root < (world := current(op, group)).size:
        raise ValueError(f"{op}: expected a rank below {world.size}, got {root}")
    return root == world.rank


def broadcast_all(what: str, tensors: Sequence[Tensor], source: int) -> Work:
    """Start to give every rank the source's values of these tensors, in one message."""
    ordered = sorted(tensors, key=lambda x: -x.dtype.itemsize)  # so that each is aligned
    arrays = [(sent("broadcast", x, x.dtype._numpy), x) for x in ordered]
    packed = np.concatenate([_raw(array) for array, _ in arrays])

    def finish() -> None:
        start = 0
        for array, tensor in arrays if current(what).rank != source else ():
            values = packed[start : (start := start + array.nbytes)].view(array.dtype).reshape(array.shape)
            receive("broadcast", tensor, values)

    return Work(what, lambda comm: comm.Ibcast(packed, source), finish)


def broadcast(tensor: Tensor, src: int, group: None = None, async_op: bool = False) -> Work | None:
    """Replace the tensor with that of rank `src`."""
    is_root("broadcast", src, group)
    return _run(broadcast_all(f"broadcast ({_signature('broadcast', tensor)} from {src})", [tensor], src), async_op)


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: None = None, async_op: bool = False) -> Work | None:
    """Copy each rank's tensor into its place in the list."""
    size, signature = current("all_gather", group).size, _signature("all_gather", tensor)
    _check_one_each("all_gather", tensor_list, signature)
    own = sent("all_gather", tensor, tensor.dtype._numpy)
    gathered = np.empty((size, *own.shape), own.dtype)

    def finish() -> None:
        for rank, destination in enumerate(tensor_list):
            receive("all_gather", destination, gathered[rank, ...])

    work = Work(f"all_gather ({signature})", lambda comm: comm.Iallgather(_raw(own), _raw(gathered)), finish)
    return _run(work, async_op)


def scatter(
    tensor: Tensor, scatter_list: Any = None, src: int = 0, group: None = None, async_op: bool = False
) -> Work | None:
    """Replace each rank's tensor with its own from the list that rank `src` gives."""
    signature, parts = _signature("scatter", tensor), None
    if is_root("scatter", src, group):
        _check_one_each("scatter", scatter_list, signature)
        parts = _raw(np.stack([sent("scatter", x, x.dtype._numpy) for x in scatter_list]))
    own = np.empty(tensor._shape, tensor.dtype._numpy)
    what, finish = f"scatter ({signature} from {src})", partial(receive, "scatter", tensor, own)
    return _run(Work(what, lambda comm: comm.Iscatter(parts, _raw(own), src), finish), async_op)


def barrier(group: None = None, async_op: bool = False, device_ids: Any = None) -> Work | None:
    """Wait until every rank has come here."""
    current("barrier", group)
    return _run(Work("barrier", lambda comm: comm.Ibarrier()), async_op)
