"""The small helpers of PyTorch's that libraries call, though most are private to it. `names.py` gives their paths."""

import os
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Dict, Final, List, NoReturn, Optional, Tuple  # noqa: F401, UP035  (`jit` passes these on)

import microtorch
from microtorch._kernels import runtime
from microtorch.backends.reference.base import Arrays
from microtorch.core import attributes, dtypes
from microtorch.core.tensor import Tensor
from microtorch.ops.moving.conversion import parse_to
from microtorch.ops.objects import printing

Number = int | float | bool
Device = attributes.device | str | int | None
FileLike = str | os.PathLike[str] | Any
_size = attributes.Size | list[int] | tuple[int, ...]
_device, _dtype, _layout, _int, _float, _bool = attributes.device, dtypes.dtype, attributes.layout, int, float, bool
_TensorMeta = type
ParamsT = Iterable[Tensor] | Iterable[dict[str, Any]]
required = object()  # the default of an optimiser's setting that has none
sym_int, sym_float, sym_max, sym_min, sym_sum = int, float, max, min, sum  # no size is ever symbolic


def _check_with(error: type[Exception], condition: Any, message: Callable[[], Any] | None = None) -> None:
    if not condition:
        raise error("_check: the condition does not hold" if message is None else message())


def _check(condition: Any, message: Callable[[], Any] | None = None) -> None:
    _check_with(RuntimeError, condition, message)


def _check_tensor_all_with(error: type[Exception], condition: Tensor, message: Any = None) -> None:
    _check_with(error, condition.all(), message)


def _check_tensor_all(condition: Tensor, message: Any = None) -> None:
    _check(condition.all(), message)


def _assert(condition: Any, message: str) -> None:
    _check_with(AssertionError, condition, lambda: message)


def _assert_async(condition: Tensor, message: str = "_assert_async: the tensor is zero") -> None:
    _check(condition, lambda: message)


def _ntuple(count: int, name: str = "") -> Callable[[Any], tuple[Any, ...]]:
    return lambda x: tuple(x) if isinstance(x, Iterable) else (x,) * count


_single, _pair, _triple, _quadruple = map(_ntuple, (1, 2, 3, 4))


def _reverse_repeat_tuple(items: Sequence[Any], count: int) -> tuple[Any, ...]:
    return tuple(item for item in reversed(items) for _ in range(count))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    for table in state_dict, getattr(state_dict, "_metadata", {}):
        for key in [key for key in table if f"{key}.".startswith(prefix)]:
            table[key[len(prefix) :]] = table.pop(key)


def _get_activation_fn(activation: str) -> Any:
    if activation not in ("relu", "gelu"):
        raise RuntimeError(f"_get_activation_fn: expected 'relu' or 'gelu', got {activation!r}")
    return getattr(microtorch.nn.functional, activation)


def _parse_to(
    *args: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False, memory_format: Any = None
) -> Any:
    backend, dtype = parse_to(args, device, dtype)
    non_blocking = next((x for x in args if isinstance(x, bool)), non_blocking)
    return backend and attributes.device(backend.kind, backend.index), dtype, non_blocking, memory_format


def load_library(path: str) -> NoReturn:
    raise OSError(f"{path} was compiled for PyTorch, so it cannot be loaded while microtorch is standing in for it")


def show() -> str:
    return f"microtorch {microtorch.__version__}, standing in for PyTorch, with {microtorch.get_num_threads()} threads"


def get_cpu_capability() -> str:
    name = runtime.get_instruction_set().upper()
    return name if name.startswith("AVX") else "DEFAULT"


def annotate(the_type: Any, the_value: Any) -> Any:
    return the_value


def Attribute(value: Any, type: Any) -> Any:
    return SimpleNamespace(value=value, type=type)


def typename(value: Any) -> str:
    if isinstance(value, Tensor):
        return value.type()
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")


class PrintOptions:
    def __getattr__(self, name: str) -> Any:
        return printing._options[name] if name in printing._options else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        printing._options[name] = value


PRINT_OPTS = PrintOptions()


def _tensor_str(self: Tensor, indent: int) -> str:
    return printing.format_values(self, " " * indent)


def to_dlpack(tensor: Tensor) -> Tensor:
    """Every library's `from_dlpack` now takes the tensor itself, in place of a capsule."""
    return tensor


def _sample_dirichlet(concentration: Tensor) -> Tensor:
    return microtorch.distributions.Dirichlet(concentration, validate_args=False).sample()


def is_compile_supported(device_type: str) -> bool:
    return True


def _shape_as_tensor(x: Tensor) -> Tensor:
    return microtorch.tensor(x.shape, dtype=dtypes.int64, device="cpu")


def _convert_indices_from_coo_to_csr(rows: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    return microtorch.searchsorted(rows, microtorch.arange(size + 1, device=rows.device).to(rows), out_int32=out_int32)


def is_deterministic_algorithms_warn_only_enabled() -> bool:
    return Arrays.deterministic == "warn"


def get_autocast_gpu_dtype() -> dtypes.dtype:
    return microtorch.get_autocast_dtype("cuda")


def get_autocast_cpu_dtype() -> dtypes.dtype:
    return microtorch.get_autocast_dtype("cpu")


def is_autocast_cpu_enabled() -> bool:
    return microtorch.is_autocast_enabled("cpu")


def is_autocast_available(device_type: str) -> bool:
    return device_type in ("cpu", "cuda")


def get_device_module(device: Device = None) -> Any:
    where = microtorch.accelerator.current_accelerator(True) or "cpu" if device is None else device
    return import_module(f"torch.{attributes.device(where).type}")


def _get_default_device() -> str:
    return microtorch.get_default_device().type


def get_rng_state_all() -> list[Tensor]:
    """One for each GPU. They share the CPU's generator."""
    return [microtorch.get_rng_state()] * microtorch.cuda.device_count()


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for state in new_states:
        microtorch.set_rng_state(state)
