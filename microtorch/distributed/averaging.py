"""Averaging gradients across the ranks while backward is still running."""

import weakref
from itertools import accumulate
from typing import Any

import numpy as np

from microtorch.backends import CPU, Array, Backend
from microtorch.core.engine import after_backward
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, wrap
from microtorch.distributed.collectives import reduce_array, summed_as
from microtorch.distributed.world import Work, get_world_size

FIRST_BUCKET = 1 << 20  # bytes: a small one gets the network going early


def _share(backend: Backend, grad: Array, slot: np.ndarray, ranks: int) -> None:
    np.multiply(backend.to_host(grad), 1 / ranks, out=slot, dtype=slot.dtype)


def _new_array(backend: Backend, parameter: Array, size: int, dtype: np.dtype) -> np.ndarray:
    return np.empty(size, dtype)


_send_share = Primitive("SendShare", _share, name="DistributedDataParallel", inspects=True, opaque=True)
# As a primitive it draws on our cache of memory, and `capture` refuses it. A replay would leave out MPI's calls.
_allocate = Primitive("NewBucket", _new_array, name="DistributedDataParallel", inspects=True, opaque=True)


class Bucket:
    """Gradients that travel together, in one array on the host. At its end, a flag for each says that it exists.

    Each pass has a new array, so that the means can stay in it as the parameters' gradients.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, self.ends = parameters, list(accumulate(parameter.numel() for parameter in parameters))

    def start(self, number: int) -> Work:
        first, size = self.parameters[0], get_world_size()
        array = _allocate(first, self.ends[-1] + len(self.ends), summed_as(first.dtype))
        self.slots = [array[a:b].reshape(x._shape) for x, a, b in zip(self.parameters, [0, *self.ends], self.ends)]
        self.flags = array[self.ends[-1] :]
        self.flags[:] = [parameter.grad is not None for parameter in self.parameters]
        for parameter, slot in zip(self.parameters, self.slots):
            if parameter.grad is None:
                slot.fill(0)
            else:
                _send_share(parameter.grad.to_dense(), slot, size)
        return reduce_array(f"DistributedDataParallel (averaging bucket {number}, of {array.size} numbers)", array)

    def finish(self) -> None:
        for parameter, slot, exists in zip(self.parameters, self.slots, self.flags.tolist()):
            if exists:
                parameter.grad = wrap(slot, CPU).to(parameter.device, parameter.dtype)
        del self.slots, self.flags


class Averager:
    """Makes each backward pass that reaches these parameters leave the mean of the ranks' gradients in them.

    Buckets start in the same order on every rank, each as soon as it and those before it are complete.
    """

    def __init__(self, parameters: list[Tensor], bucket_bytes: float) -> None:
        self.parameters, self.bucket_bytes, self.enabled = parameters, bucket_bytes, True
        groups: list[list[Tensor]] = []
        room = 0.0
        for parameter in reversed(parameters):  # roughly the order in which their gradients come
            dtype = summed_as(parameter.dtype)
            if room <= 0 or dtype != summed_as(groups[-1][0].dtype):
                room = bucket_bytes if groups else min(bucket_bytes, FIRST_BUCKET)
                groups.append([])
            groups[-1].append(parameter)
            room -= parameter.numel() * dtype.itemsize
        self.buckets = [Bucket(group) for group in groups]
        self.place = {parameter: number for number, group in enumerate(groups) for parameter in group}
        self.awaited: list[set[Tensor]] = []
        self.works: list[Work] = []
        ready = weakref.WeakMethod(self._ready)  # a model that outlives its wrapper trains alone again
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(lambda leaf: (method := ready()) and method(leaf))

    def __reduce__(self) -> tuple[Any, ...]:
        return Averager, (self.parameters, self.bucket_bytes)

    def _ready(self, parameter: Tensor) -> Any:
        if not self.enabled:
            return
        if after_backward(self._finish):
            for work in self.works:  # from a pass that failed; MPI must be done with the arrays
                work.wait()
            self.works, self.awaited = [], [set(bucket.parameters) for bucket in self.buckets]
        if self.place[parameter] < len(self.works):
            raise RuntimeError("DistributedDataParallel: nested backward passes reached a parameter twice")
        self.awaited[self.place[parameter]].discard(parameter)
        while (number := len(self.works)) < len(self.buckets) and not self.awaited[number]:
            self.works.append(self.buckets[number].start(number))
        if self.works:
            self.works[-1].is_completed()  # MPI moves data only while it is being called

    def _finish(self) -> None:
        self.works += [self.buckets[number].start(number) for number in range(len(self.works), len(self.buckets))]
        for bucket, work in zip(self.buckets, self.works):
            work.wait()
            bucket.finish()
