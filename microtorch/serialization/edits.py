"""Our files after another tool has changed their entries, and kept the description that knows nothing of that."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from microtorch.core.tensor import Tensor
from microtorch.serialization.container import Arrays
from microtorch.serialization.tensors import Place, Record, array_of, tensor_of, view_of


def _flat_pairs(node: Any) -> list[Any]:
    """The pairs of a node for a dictionary of named tensors. Any other node has none."""
    pairs: Any = node.get("dict", node.get("ordered_dict", [])) if type(node) is dict else []
    return pairs if all(type(key) is str and type(item) is dict and "tensor" in item for key, item in pairs) else []


def _is_copy(array: np.ndarray, original: np.ndarray) -> bool:
    alike = (array.dtype, array.shape) == (original.dtype, original.shape)
    return alike and array.tobytes() == original.tobytes()


def untie_what_differs(node: Any, records: list[Record], arrays: Arrays) -> None:
    """A flat dictionary has a spare entry for each tied key. Drop those that still agree, and use those that do not."""
    in_use = {part["data"] for record in records for part in record.get("parts", [record])}
    if lost := in_use - arrays.keys():
        raise ValueError(f"its entry {min(lost)!r} is missing: it is damaged, or another tool removed or renamed that")
    spares = defaultdict(list)
    for key, item in _flat_pairs(node):
        if key in arrays and key not in in_use and "data" in records[item["tensor"]]:
            spares[records[item["tensor"]]["data"]].append((key, item))
    for name, tied in spares.items():
        base = tensor_of(name, array_of(records[tied[0][1]["tensor"]], arrays[name]()))
        for key, item in tied:
            record = records[item["tensor"]]
            original = view_of(base, *record["view"]) if "view" in record else base
            own = {**{field: x for field, x in record.items() if field != "view"}, "data": key}
            if _is_copy(array_of(own, arrays[key]()), original.numpy()):
                del arrays[key]
            else:
                item["tensor"] = len(records)
                records.append(own)


def include_added(value: Any, added: Arrays, place: Place) -> None:
    """Put the entries that the description does not mention in the outermost dictionary, under their names."""
    if not added:
        return
    what = f"another tool added {len(added)} tensor(s) to it, such as {next(iter(added))!r}"
    if not isinstance(value, dict) or not value.keys().isdisjoint(added):
        raise ValueError(f"{what}, and what was saved has no place for them; read it with the safetensors package")
    if not all(isinstance(item, Tensor) for item in value.values()):
        warnings.warn(f"load: the file is nested, and {what}; they are in the outermost dictionary", stacklevel=6)
    value.update({name: place(tensor_of(name, read()), "cpu") for name, read in added.items()})
