"""Collectives that are made of the others, and those that carry any object that can be pickled."""

import pickle
from typing import Any

from microtorch.core.tensor import Tensor, describe
from microtorch.distributed.collectives import ReduceOp, all_gather, all_reduce, is_root
from microtorch.distributed.world import Work, current


def reduce(
    tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: None = None, async_op: bool = False
) -> Work | None:
    """`all_reduce`, of which only rank `dst` keeps the result."""
    return all_reduce(tensor if is_root("reduce", dst, group) else tensor.detach().clone(), op, group, async_op)


def _check_list(op: str, items: Any) -> None:
    if (length := None if items is None else len(items)) != (size := current(op).size):
        raise ValueError(f"{op}: expected a list with an item for each of the {size} ranks, got {length}")


def gather(
    tensor: Tensor, gather_list: Any = None, dst: int = 0, group: None = None, async_op: bool = False
) -> Work | None:
    """`all_gather`, for which only rank `dst` gives a list."""
    if is_root("gather", dst, group):
        _check_list("gather", gather_list)
    else:
        gather_list = [tensor.new_empty(tensor._shape)] * current("gather").size
    return all_gather(gather_list, tensor, group, async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: None = None, async_op: bool = False
) -> Work | None:
    """`all_gather` into one tensor, which joins or stacks the ranks' along its first dimension."""
    if output_tensor.numel() != (size := current("all_gather_into_tensor", group).size) * input_tensor.numel():
        raise ValueError(
            f"all_gather_into_tensor: {describe(output_tensor)} is not the size of {size} of {describe(input_tensor)}"
        )
    parts = output_tensor.detach().view(size, *input_tensor._shape)
    return all_gather(list(parts), input_tensor, group, async_op)


def _objects(op: str, own: Any, group: None) -> list[Any]:
    world, message = current(op, group), pickle.dumps(own)
    Work(op, lambda comm: comm.Ibarrier()).wait()  # unlike `allgather`, this notices a rank that will never come
    return [pickle.loads(each) for each in world.comm.allgather(message)]


def all_gather_object(object_list: list[Any], obj: Any, group: None = None) -> None:
    """Put each rank's object in its place in the list."""
    object_list[:] = _objects("all_gather_object", obj, group)


def gather_object(obj: Any, object_gather_list: Any = None, dst: int = 0, group: None = None) -> None:
    """`all_gather_object`, for which only rank `dst` gives a list."""
    if is_destination := is_root("gather_object", dst, group):
        _check_list("gather_object", object_gather_list)
    all_gather_object(object_gather_list if is_destination else [], obj, group)


def broadcast_object_list(object_list: list[Any], src: int = 0, group: None = None, device: Any = None) -> None:
    """Replace the list's objects with those of rank `src`."""
    is_source = is_root("broadcast_object_list", src, group)
    sent = _objects("broadcast_object_list", object_list if is_source else None, group)[src]
    if not is_source:
        object_list[:] = sent
