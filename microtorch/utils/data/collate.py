"""Making one batch of tensors from a list of samples."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from microtorch.core.tensor import Tensor
from microtorch.ops import as_tensor, stack


def _is_array(value: Any) -> bool:
    """NumPy's arrays and scalars, and other libraries' tensors."""
    return hasattr(value, "__array__") and not isinstance(value, str | bytes)


def _like(example: Any, parts: Any) -> Any:
    """A container of the example's kind, where that is a mapping or a named tuple; otherwise a list."""
    if isinstance(example, MutableMapping):
        (result := copy.copy(example)).update(parts)
        return result
    return type(example)(*parts) if hasattr(example, "_fields") else parts


def default_convert(data: Any) -> Any:
    """Turn the numeric arrays in one sample into tensors."""
    if isinstance(data, Tensor | str | bytes):
        return data
    if _is_array(data):
        return data if (array := np.asarray(data)).dtype.kind in "OSU" else as_tensor(array)
    if isinstance(data, Mapping):
        return _like(data, {key: default_convert(value) for key, value in data.items()})
    return _like(data, [default_convert(item) for item in data]) if isinstance(data, Sequence) else data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples along a new first dimension, within their dictionaries, lists and tuples. Strings stay strings.

    Tensors, NumPy arrays, other libraries' CPU tensors and numbers become tensors. Python's floats become float64.
    """
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Tensor):
        return stack([as_tensor(sample) for sample in batch])
    if _is_array(first):
        arrays = [np.asarray(sample) for sample in batch]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise RuntimeError(f"default_collate: expected samples of equal size, got {sorted(shapes)[:4]}")
        return as_tensor(np.array(arrays))
    if isinstance(first, int | float):
        return as_tensor(np.array(batch))
    if isinstance(first, Mapping):
        return _like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if not isinstance(first, Sequence):
        raise TypeError(f"default_collate: cannot make a batch of {type(first).__name__}; give the loader a collate_fn")
    if len(lengths := set(map(len, batch))) > 1:
        raise RuntimeError(f"default_collate: expected samples of equal size, got lengths {sorted(lengths)[:4]}")
    return _like(first, [default_collate(column) for column in zip(*batch)])
