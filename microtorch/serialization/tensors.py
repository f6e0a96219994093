"""Making tensors from a file's arrays: their devices, their views, and what kind of tensor they are."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike, backend_of, device
from microtorch.core.tensor import Tensor, describe, type_name, wrap
from microtorch.nn.parameter import Parameter
from microtorch.ops.objects.exchange import from_numpy
from microtorch.serialization.container import sizes

Record = dict[str, Any]  # the description of a tensor in one of our files
MapLocation = DeviceLike | Mapping[str, DeviceLike] | Callable[[Tensor, str], Tensor | None]
Place = Callable[[Tensor, str], Tensor]  # of a CPU tensor and the device that it was saved from


def placer(map_location: MapLocation) -> Place:
    if isinstance(map_location, str | int | device):
        backend_of(map_location)  # a wrong name is the caller's fault, and not the file's
    elif not (map_location is None or isinstance(map_location, Mapping) or callable(map_location)):
        raise TypeError(f"load: map_location must be a device, a dictionary or a function, not {map_location!r}")

    def place(tensor: Tensor, saved_on: str) -> Tensor:
        target: DeviceLike = saved_on
        if isinstance(map_location, Mapping):
            target = map_location.get(saved_on, saved_on)
        elif callable(map_location):
            try:
                moved = map_location(tensor, saved_on)
            except (TypeError, AttributeError, LookupError) as error:  # which would be put down to a damaged file
                raise RuntimeError(f"map_location raised {error!r}") from error
            if isinstance(moved, Tensor):
                return moved
            if moved is not None:
                raise RuntimeError(f"map_location must return a Tensor or None, not {type_name(moved)}")
        elif map_location is not None:
            target = map_location
        try:
            backend_of(target)
        except RuntimeError as error:
            raise RuntimeError(f"pass map_location='cpu' for its tensors on {target}: {error}") from None
        return tensor.to(target)

    return place


def array_of(record: Record, stored: np.ndarray) -> np.ndarray:
    if "view_as" not in record:
        return stored
    if (record["view_as"], stored.dtype.name, stored.shape[-1:]) != ("complex128", "float64", (2,)):
        raise ValueError(f"it is damaged: {record['data']!r} cannot be viewed as {record['view_as']!r}")
    return stored.view(np.complex128)[..., 0]


def tensor_of(name: str, array: np.ndarray) -> Tensor:
    if array.dtype.name not in dtypes.BY_NAME:
        raise ValueError(f"{name!r} has the dtype {array.dtype}, which is not supported")
    return from_numpy(array)


def view_of(base: Tensor, offset: Any, shape: Any, strides: Any) -> Tensor:
    """A view into a contiguous tensor, counted in elements, and checked to stay inside it. It has no history."""
    (offset,), shape, strides = sizes([offset]), sizes(shape), sizes(strides)
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if 0 in shape:
        return base.new_empty(shape)
    if last >= base.numel() or not base.is_contiguous():
        raise ValueError(f"it is damaged: shape {shape}, strides {strides} and offset {offset} leave {describe(base)}")
    steps = [stride * base.dtype.itemsize if stride < base.numel() else 0 for stride in strides]
    view = base.detach()  # which keeps the count of in-place changes in common
    view.data = wrap(base._backend.strided(base._array.reshape(-1)[offset:], shape, steps), base._backend)
    return view


def finished(data: Tensor, is_parameter: bool, requires_grad: Any) -> Tensor:
    if not isinstance(data, Tensor) or type(requires_grad) is not bool:
        raise ValueError("it is damaged: a tensor's description is not one")
    return Parameter(data, requires_grad) if is_parameter else data.detach().requires_grad_(requires_grad)
