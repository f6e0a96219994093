"""PyTorch's classes that come to little here."""

from enum import Enum
from typing import Any

from microtorch import cuda
from microtorch.nn import Module

SDPBackend = Enum("SDPBackend", "MATH FLASH_ATTENTION EFFICIENT_ATTENTION CUDNN_ATTENTION OVERRIDEABLE")


class DataParallel(Module):
    """Holds a module under the name `module`, and runs it on one device, as PyTorch's does with one GPU or none."""

    def __init__(self, module: Module, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        super().__init__()
        self.device_ids = list(device_ids or range(cuda.device_count())) if cuda.is_available() else []
        if len(self.device_ids) > 1:
            raise NotImplementedError("DataParallel: a process has one GPU; use DistributedDataParallel for several")
        self.module = module.cuda(self.device_ids[0]) if self.device_ids else module

    def forward(self, *inputs: Any, **options: Any) -> Any:
        def moved(x: Any) -> Any:
            return x.cuda(self.device_ids[0]) if self.device_ids and hasattr(x, "cuda") else x

        return self.module(*map(moved, inputs), **{name: moved(x) for name, x in options.items()})
