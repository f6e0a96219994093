"""Which GPUs there are, and the memory and seed of the one in use."""

from importlib import import_module
from typing import Any

from microtorch.backends.cuda import discovery
from microtorch.core import attributes
from microtorch.core.attributes import DeviceLike
from microtorch.ops.making.sampling import default_generator

__all__ = [
    "current_device", "device_count", "empty_cache", "get_device_capability", "get_device_name", "is_available",
    "is_bf16_supported", "is_initialized", "manual_seed", "manual_seed_all", "mem_get_info", "memory_allocated",
    "memory_reserved", "set_device", "synchronize",
]  # fmt: skip


def index_of(op: str, device: DeviceLike) -> int | None:
    where = attributes.device("cuda" if device is None else device)
    if where.type != "cuda":
        raise ValueError(f"{op}: expected a cuda device, got {where}")
    return where.index


def device_count() -> int:
    """Return the number of GPUs, which is 0 without CuPy."""
    return discovery.survey()[0]


def is_available() -> bool:
    """Return whether CuPy is installed and finds a GPU."""
    return device_count() > 0


def is_initialized() -> bool:
    """Return whether this process has begun to use a GPU."""
    return discovery.in_use is not None


def set_device(device: DeviceLike) -> None:
    """Choose the process's GPU, before any other is used. Unless that is GPU 0, call this in each new thread too."""
    discovery.gpu(index_of("set_device", device))


def current_device() -> int:
    """Return the index of the process's GPU."""
    return discovery.gpu().index or 0


def _properties(op: str, device: DeviceLike) -> dict[str, Any]:
    index = index_of(op, device)
    if index is None:  # describing a GPU does not choose it
        index = current_device() if is_initialized() else 0
    if index >= device_count():
        discovery.gpu(index)  # which says what is missing
    return import_module("cupy").cuda.runtime.getDeviceProperties(index)


def get_device_name(device: DeviceLike = None) -> str:
    """Return a GPU's name."""
    return _properties("get_device_name", device)["name"].decode()


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    """Return a GPU's compute capability, such as (9, 0)."""
    properties = _properties("get_device_capability", device)
    return properties["major"], properties["minor"]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Return whether there is a GPU whose tensor cores take bfloat16. Nothing is emulated on older ones."""
    return is_available() and get_device_capability() >= (8, 0)


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all the GPU's work. Raise if any of it met an index or a label out of range."""
    discovery.gpu(index_of("synchronize", device)).synchronize()


def manual_seed(seed: int) -> None:
    """Seed the default generator, which the CPU and the GPU share. Without a GPU, do nothing."""
    if is_available():
        default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def _pool(op: str, device: DeviceLike) -> Any:
    gpu = discovery.in_use
    return discovery.gpu().pool if gpu is not None and index_of(op, device) in (None, gpu.index) else None


def memory_allocated(device: DeviceLike = None) -> int:
    """Return the bytes that tensors, graphs and cuBLAS's workspaces hold."""
    pool = _pool("memory_allocated", device)
    return 0 if pool is None else pool.used_bytes()


def memory_reserved(device: DeviceLike = None) -> int:
    """Return the bytes allocated, and those cached for later use."""
    pool = _pool("memory_reserved", device)
    return 0 if pool is None else pool.total_bytes()


def empty_cache() -> None:
    """Give cached memory back to the driver."""
    if (pool := _pool("empty_cache", None)) is not None:
        pool.free_all_blocks()


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Return the GPU's free and total bytes."""
    return discovery.gpu(index_of("mem_get_info", device)).xp.cuda.runtime.memGetInfo()
