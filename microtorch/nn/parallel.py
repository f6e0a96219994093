"""Training one model on several ranks, each with its own part of every batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from microtorch.core.attributes import DeviceLike, layout
from microtorch.core.tensor import Tensor, is_grad_enabled
from microtorch.distributed.averaging import Averager
from microtorch.distributed.collectives import barrier, broadcast_all
from microtorch.distributed.world import current
from microtorch.nn.modules.module import Module

__all__ = ["DistributedDataParallel"]

NAME = "DistributedDataParallel"


def _check_alike(tensors: list[tuple[str, Tensor]]) -> None:
    barrier()  # which, unlike MPI's own, notices a rank that will never come
    own = [f"{name}: {x.dtype._name} {x._shape}, requires_grad={x.requires_grad}" for name, x in tensors]
    first, *others = current(NAME).comm.allgather(own)
    for rank, other in enumerate(others, 1):
        for expected, found in zip_longest(first, other, fillvalue="nothing more"):
            if expected != found:
                raise RuntimeError(f"{NAME}: the models differ: rank 0 has {expected}, where rank {rank} has {found}")


class DistributedDataParallel(Module):
    """Wraps a model so that `backward` leaves the mean of all ranks' gradients in its parameters.

    Parameters and buffers start from rank 0's. With `broadcast_buffers`, buffers follow rank 0's at each forward that
    records history. Gradients travel in buckets of `bucket_cap_mb` while backward goes on. With `device_ids`, tensor
    arguments are moved to that one device. Unused parameters always work, so `find_unused_parameters` changes nothing,
    and nor do `gradient_as_bucket_view` and `static_graph`.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        *,
        broadcast_buffers: bool = True,
        process_group: None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        size = current(NAME, process_group).size
        self.module, self.device_ids = module, list(device_ids or ())
        if len(self.device_ids) > 1 or output_device not in (None, *self.device_ids):
            raise ValueError(f"{NAME}: a rank has one device, but got {device_ids} and output_device={output_device}")
        tensors = [*module.named_parameters(), *module.named_buffers()]
        for name, parameter in module.named_parameters():
            if parameter.layout is not layout.strided:
                raise NotImplementedError(f"{NAME}: not implemented for sparse parameters, such as {name}")
        _check_alike(tensors)
        for name, tensor in tensors:
            if tensor.layout is layout.strided:
                broadcast_all(f"{NAME} (copying {name})", [tensor], 0).wait()
        self.broadcast_buffers = broadcast_buffers and size > 1
        learning: list[Tensor] = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
        self._averager = Averager(
            learning if size > 1 else [], (25 if bucket_cap_mb is None else bucket_cap_mb) * 2**20
        )
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_grad_enabled():
            if any(parameter.requires_grad for parameter in self._frozen):
                raise RuntimeError(f"{NAME}: a parameter has been unfrozen since the model was wrapped; wrap it again")
            self._averager.enabled = self.require_backward_grad_sync
            if self.broadcast_buffers and self.require_backward_grad_sync:
                # Through `data`, since an earlier forward may have saved them for its backward.
                buffers = [buffer.data for buffer in self.module.buffers() if buffer.layout is layout.strided]
                if buffers:
                    total = sum(buffer.numel() * buffer.element_size() for buffer in buffers)
                    broadcast_all(f"{NAME} (copying {total} bytes of buffers)", buffers, 0).wait()
        for device in self.device_ids:
            args = tuple(x.to(device) if isinstance(x, Tensor) else x for x in args)
            kwargs = {key: x.to(device) if isinstance(x, Tensor) else x for key, x in kwargs.items()}
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forwards within the block add up on each rank. The next backward after it averages the sums."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before
