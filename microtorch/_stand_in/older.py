"""What published scripts still call, though PyTorch has outgrown most of it. `names.py` gives the paths."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import microtorch
from microtorch._stand_in.placeholders import InertBlock, refusing
from microtorch._transforms.trees import mapped
from microtorch.core.tensor import Tensor


def __getattr__(name: str) -> Any:
    """`torch.tanh_` and its kin, which are the methods."""
    if name.startswith("_") or not name.endswith("_"):
        raise AttributeError(name)
    return getattr(Tensor, name)


def set_default_tensor_type(t: Any) -> None:
    sample = microtorch.empty(0).type(t)
    microtorch.set_default_dtype(sample.dtype)
    microtorch.set_default_device(None if sample.is_cpu else sample.device)


def _sparse_kind(dtype: microtorch.dtype) -> Callable[..., Tensor]:
    return lambda indices, values, size=None: microtorch.sparse_coo_tensor(indices, values, size, dtype=dtype)


FloatTensor, DoubleTensor, LongTensor = map(_sparse_kind, (microtorch.float32, microtorch.float64, microtorch.int64))


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return microtorch.nn.functional.dropout(input, p, train)


def profile(enabled: bool = True, **options: Any) -> Any:
    """The newer profiler honours or refuses whatever else is asked for."""
    asked = {name: value for name, value in options.items() if value and name not in ("use_cpu", "use_kineto")}
    return microtorch.profiler.profile(**asked) if enabled else InertBlock()


def max_memory_allocated(device: Any = None) -> int:
    """No peak is kept, so it is known only while no GPU is in use."""
    return refusing("torch.cuda.max_memory_allocated")() if microtorch.cuda.is_initialized() else 0


def custom_fwd(fwd: Any = None, *, device_type: str = "cuda", cast_inputs: Any = None) -> Any:
    """Note the autocast state for `custom_bwd`. With `cast_inputs`, cast the inputs and run outside autocast."""
    if fwd is None:
        return lambda fwd: custom_fwd(fwd, device_type=device_type, cast_inputs=cast_inputs)

    def cast(x: Any) -> Any:
        is_eligible = isinstance(x, Tensor) and x.is_floating_point() and x.device.type == device_type
        return x.to(cast_inputs) if is_eligible and x.dtype is not microtorch.float64 else x

    @wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        is_on = microtorch.is_autocast_enabled(device_type)
        ctx._autocast = device_type, microtorch.get_autocast_dtype(device_type), is_on and cast_inputs is None
        with microtorch.autocast(*ctx._autocast):
            return fwd(ctx, *(mapped(cast, args) if is_on and cast_inputs is not None else args))

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str = "cuda") -> Any:
    """Run a `backward` in the autocast state of its `forward`."""

    def backward(ctx: Any, *grads: Any) -> Any:
        with microtorch.autocast(*ctx._autocast):
            return bwd(ctx, *grads)

    return custom_bwd if bwd is None else wraps(bwd)(backward)
