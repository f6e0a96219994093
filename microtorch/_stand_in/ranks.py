"""What scripts for `torchrun` expect of `torch.distributed`, where there is one group and its backend is MPI."""

from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from microtorch.distributed.world import current, is_available

default_pg_timeout = timedelta(minutes=30)
group = GroupMember = SimpleNamespace(WORLD=None)
Backend = SimpleNamespace(GLOO="gloo", NCCL="nccl", MPI="mpi")
is_gloo_available = is_mpi_available = is_available  # since any backend that is asked for is served by MPI


def get_backend(group: None = None) -> str:
    current("get_backend", group)
    return Backend.MPI


def new_group(ranks: Any = None, *args: Any, **options: Any) -> None:
    if ranks is not None and sorted(ranks) != list(range(current("new_group").size)):
        raise NotImplementedError(f"new_group: microtorch has only the group of all ranks, and not {ranks}")
