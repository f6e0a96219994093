"""Turning a nested value into named arrays and a JSON description, and back. docs/checkpoints.md gives the format."""

import bisect
import json
import math
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from microtorch.core import dtypes
from microtorch.core.attributes import Size, device, layout
from microtorch.core.tensor import Tensor
from microtorch.nn import Module, Parameter
from microtorch.ops.objects.exchange import from_numpy
from microtorch.serialization.container import CODES, METADATA, Entry, Reader, sizes
from microtorch.serialization.edits import include_added, untie_what_differs
from microtorch.serialization.tensors import Place, Record, array_of, finished, view_of
from microtorch.sparse.construction import from_parts
from microtorch.sparse.storage import INDEX_NAMES

VERSIONS = FIRST, LATEST = "1", "1.1"  # a file gets the earliest that can describe it, so that more releases read it
VERSION_KEY, CONTENTS_KEY = "microtorch.version", "microtorch.contents"
DEEPEST = 100
MOST_ALIKE = 100  # keys of one dictionary or set that share a hash

Keys = tuple[Any, ...]  # the keys and positions that lead to a value

SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": Size}
TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {  # each type, to text, and from it
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "dtype": (dtypes.dtype, lambda dtype: dtype._name, dtypes.named),
    "device": (device, str, device),
    "path": (type(Path()), str, Path),
    "posix_path": (PurePosixPath, str, PurePosixPath),
    "windows_path": (PureWindowsPath, str, PureWindowsPath),
}
TAGS = {kind: tag for tag, kind in SEQUENCES.items()} | {kind: tag for tag, (kind, *_) in TEXTS.items()}


def _dotted(path: Keys) -> str:
    return ".".join(map(str, path)) if path else "value"


def _span(tensor: Tensor) -> tuple[str, str, int, int]:
    """A tensor's device and dtype, and the addresses where it starts and ends."""
    array, start = tensor._array, tensor.data_ptr()
    reach = sum((n - 1) * step for n, step in zip(array.shape, array.strides)) + array.itemsize
    return str(tensor.device), tensor.dtype._name, start, start + reach


class Flattener:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.tensors: dict[Tensor, tuple[int, Keys]] = {}
        self.ordered: list[OrderedDict[Any, Any]] = []  # in the order in which they end
        self.version = FIRST

    def node(self, value: Any, path: Keys) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, Tensor):
            return {"tensor": self.tensors.setdefault(value, (len(self.tensors), path))[0]}
        if len(path) > DEEPEST:
            raise ValueError(f"save: {_dotted(path[:5])} contains itself, or is nested more than {DEEPEST} deep")
        if kind is Namespace or TAGS.get(kind, "").endswith("path"):
            self.version = LATEST
        if kind is Namespace:
            return {"namespace": self.node(vars(value), path)}
        if isinstance(value, dict):
            pairs = [[self.node(key, (*path, "key")), self.node(item, (*path, key))] for key, item in value.items()]
            if not isinstance(value, OrderedDict):
                return {"dict": pairs}
            self.ordered.append(value)
            return {"ordered_dict": pairs}
        if kind is list or TAGS.get(kind) in SEQUENCES:
            items = [self.node(item, (*path, i)) for i, item in enumerate(value)]
            return items if kind is list else {TAGS[kind]: items}
        if kind in TAGS:
            return {TAGS[kind]: TEXTS[TAGS[kind]][1](value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.name in (*CODES, "complex128"):
            array = np.asarray(value, value.dtype.newbyteorder("=") if value.dtype.kind != "V" else None)
            stored = self.store(path, Entry(array.dtype, array.shape, lambda: array))
            return {"array" if kind is np.ndarray else "scalar": stored}
        advice = "only tensors, arrays, plain values, and dictionaries, lists, tuples and sets of them are saved"
        if isinstance(value, Module) or hasattr(value, "state_dict"):
            advice = "a checkpoint holds no code, so save its state_dict() and restore it with load_state_dict()"
        raise TypeError(f"save: cannot save {_dotted(path) if path else 'this'}, of type {kind.__name__}: {advice}")

    def module_metadata(self) -> list[Any]:
        """What each `state_dict` says of its modules' versions, which `_load_from_state_dict` is told."""
        found = [(i, vars(state)["_metadata"]) for i, state in enumerate(self.ordered) if "_metadata" in vars(state)]
        return [[i, self.node(metadata, ("_metadata",))] for i, metadata in found]

    def store(self, path: Keys, entry: Entry) -> Record:
        name = _dotted(path)
        while name in self.entries or name == METADATA:
            name += f"#{len(self.entries)}"
        self.entries[name] = entry
        return {"data": name, "view_as": "complex128"} if entry.dtype.name == "complex128" else {"data": name}

    def store_tensor(self, path: Keys, tensor: Tensor) -> Record:
        return self.store(path, Entry(tensor._array.dtype, tensor._shape, partial(tensor.numpy, force=True)))

    def store_sparse(self, path: Keys, tensor: Tensor) -> Record:
        parts = {name: getattr(tensor, name)() for name in INDEX_NAMES[tensor.layout]} | {"values": tensor._values()}
        stored = [self.store_tensor((*path, name), part) for name, part in parts.items()]
        return {"layout": tensor.layout.name, "shape": tensor._shape, "parts": stored}

    def records(self) -> list[Record]:
        """Store the tensors. One that lies within a contiguous other becomes a view of it."""
        solid = [x for x in self.tensors if x.layout is layout.strided and x.numel() and x.is_contiguous()]
        spans = {x: _span(x) for x in solid}
        owners: list[Tensor] = []  # in the order of their addresses, and none within another
        for x in sorted(solid, key=lambda x: (*spans[x][:3], -spans[x][3])):
            if not owners or spans[x][:2] != spans[owners[-1]][:2] or spans[x][3] > spans[owners[-1]][3]:
                owners.append(x)

        def owner_of(x: Tensor) -> Tensor:
            span = _span(x)
            if x.numel() and (at := bisect.bisect_right(owners, span[:3], key=lambda owner: spans[owner][:3])):
                outer, steps = spans[owners[at - 1]], (span[2] - spans[owners[at - 1]][2], *x._array.strides)
                if outer[:2] == span[:2] and span[3] <= outer[3]:
                    return owners[at - 1] if all(n >= 0 and not n % x.dtype.itemsize for n in steps) else x
            return x

        records, stored = [], dict[Any, Record]()
        for x in self.tensors:
            is_dense = x.layout is layout.strided
            owner = owner_of(x) if is_dense else x
            key = (_span(owner), owner._shape, owner.stride()) if is_dense else id(x._array)
            if key not in stored:
                stored[key] = (self.store_tensor if is_dense else self.store_sparse)(self.tensors[owner][1], owner)
            records.append(record := {**stored[key], "device": str(x.device)})
            if owner is not x:
                record["view"] = [(x.data_ptr() - owner.data_ptr()) // x.dtype.itemsize, x._shape, x.stride()]
            flags = {"parameter": isinstance(x, Parameter), "requires_grad": x.requires_grad}
            record.update({flag: True for flag, is_set in flags.items() if is_set})
        return records


def flatten(value: Any) -> tuple[dict[str, Entry], dict[str, str]]:
    """The arrays and the metadata of the file for a value."""
    flattener = Flattener()
    contents = {"value": flattener.node(value, ())}
    if metadata := flattener.module_metadata():
        contents["module_metadata"] = metadata
    contents["tensors"] = flattener.records()
    if isinstance(value, dict) and all(type(key) is str and isinstance(x, Tensor) for key, x in value.items()):
        for key, x in value.items():  # other tools know nothing of ties, and look for every key
            if key not in flattener.entries and key != METADATA and x.layout is layout.strided:
                flattener.store_tensor((key,), x)
    text = json.dumps(contents, separators=(",", ":"))
    return flattener.entries, {"format": "pt", VERSION_KEY: flattener.version, CONTENTS_KEY: text}


def _check_spread(keys: list[Any]) -> None:
    """Keys that were chosen to share a hash would take quadratic time to insert."""
    if len(keys) > MOST_ALIKE and max(Counter(map(hash, keys)).values()) > MOST_ALIKE:
        raise ValueError(f"more than {MOST_ALIKE} of the keys of a dictionary or a set have the same hash")


class Rebuilder:
    def __init__(self, reader: Reader, place: Place, records: list[Record]) -> None:
        self.unread, self.place, self.bases = reader.arrays, place, dict[str, Tensor]()
        self.ordered: list[OrderedDict[Any, Any]] = []
        self.tensors = [self.tensor(record) for record in records]

    def array(self, record: Record) -> np.ndarray:
        """Each array is read once at most, so a load takes no more memory than the file has data."""
        return array_of(record, self.unread.pop(record["data"])())

    def base(self, record: Record) -> Tensor:
        if "layout" not in record:
            return from_numpy(self.array(record))
        *indices, values = (from_numpy(self.array(part)) for part in record["parts"])
        return from_parts(layout[record["layout"]], indices, values, sizes(record["shape"]))

    def tensor(self, record: Record) -> Tensor:
        name = (record["parts"][-1] if "layout" in record else record)["data"]
        if name not in self.bases:
            self.bases[name] = self.place(self.base(record), record["device"])
        data = view_of(self.bases[name], *record["view"]) if "view" in record else self.bases[name]
        return finished(data, record.get("parameter", False), record.get("requires_grad", False))

    def items(self, nodes: list[Any]) -> list[Any]:
        return [self.value(node) for node in nodes]

    def value(self, node: Any) -> Any:
        if type(node) is not dict:
            return self.items(node) if type(node) is list else node
        ((tag, content),) = node.items()
        if tag == "tensor":
            return self.tensors[content]
        if tag in ("dict", "ordered_dict"):
            pairs = [(self.value(key), self.value(item)) for key, item in content]
            _check_spread([key for key, _ in pairs])
            if tag == "dict":
                return dict(pairs)
            self.ordered.append(OrderedDict(pairs))
            return self.ordered[-1]
        if tag == "namespace":
            vars(namespace := Namespace()).update(dict.items(self.value(content)))
            return namespace
        if tag in ("array", "scalar"):
            return self.array(content) if tag == "array" else self.array(content)[()]
        if tag not in SEQUENCES:
            return TEXTS[tag][2](content)
        items = self.items(content)
        if tag.endswith("set"):
            _check_spread(items)
        return SEQUENCES[tag](items)


def rebuild(reader: Reader, place: Place) -> Any:
    """The value that a file describes. Another tool's file is a dictionary of its tensors."""
    version = reader.metadata.get(VERSION_KEY)
    if version is None:
        include_added(tensors := dict[str, Tensor](), reader.arrays, place)
        return tensors
    if version not in VERSIONS:
        raise ValueError(f"it has format version {version}, and this release reads up to {LATEST}; upgrade microtorch")
    contents = json.loads(reader.metadata[CONTENTS_KEY])
    untie_what_differs(contents["value"], contents["tensors"], reader.arrays)
    rebuilder = Rebuilder(reader, place, contents["tensors"])
    value = rebuilder.value(contents["value"])
    for position, node in contents.get("module_metadata", ()):
        vars(rebuilder.ordered[position])["_metadata"] = rebuilder.value(node)
    include_added(value, rebuilder.unread, place)
    return value
