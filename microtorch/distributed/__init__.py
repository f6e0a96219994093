"""Processes that work together, on MPI. Start a script with `mpiexec -n N python train.py`."""

from microtorch._missing import publish as _publish
from microtorch.distributed.collectives import ReduceOp, all_gather, all_reduce, barrier, broadcast, scatter
from microtorch.distributed.composed import (
    all_gather_into_tensor,
    all_gather_object,
    broadcast_object_list,
    gather,
    gather_object,
    reduce,
)
from microtorch.distributed.world import (
    destroy_process_group,
    get_rank,
    get_world_size,
    init_process_group,
    is_available,
    is_initialized,
)

__all__ = [
    "ReduceOp", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "barrier", "broadcast",
    "broadcast_object_list", "destroy_process_group", "gather", "gather_object", "get_rank", "get_world_size",
    "init_process_group", "is_available", "is_initialized", "reduce", "scatter",
]  # fmt: skip

_publish(__name__)
