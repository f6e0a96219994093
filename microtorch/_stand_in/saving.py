"""`torch.save`: a pickle that uses PyTorch's names, in a zip file beside the bytes of each storage."""

import io
import os
import pickle
import zipfile
from collections import OrderedDict
from importlib import import_module
from itertools import chain
from pathlib import Path
from types import FunctionType
from typing import IO, Any

from microtorch import nn
from microtorch._stand_in.layers import as_pytorchs, file_of
from microtorch.core import dtypes
from microtorch.core.attributes import Size, device, layout
from microtorch.core.tensor import Tensor
from microtorch.nn.parameter import is_lazy
from microtorch.ops.moving.strides import as_strided
from microtorch.ops.objects.subclassing import _make_subclass
from microtorch.serialization import pytorch_stream
from microtorch.serialization.files import File, check_file, replacing, write
from microtorch.serialization.pytorch import STORAGES
from microtorch.sparse.storage import INDEX_NAMES

STORAGE_KINDS = {name: kind for kind, name in reversed(STORAGES.items())}
PACKAGES = (  # in which a public name is sought
    "", ".nn.functional", ".nn", ".nn.utils.rnn", ".optim", ".optim.lr_scheduler", ".utils.data", ".distributions",
)  # fmt: skip
ALIGNMENT = 64  # of each storage in the file, so that PyTorch can map it into memory
HEADER_BYTES = 30 + 20 + 4  # of a member: the fixed part, its 64-bit sizes, and the start of the padding


class Named(str):
    """Stands in a pickle for the function or class of PyTorch's that has this path."""

    def __call__(self) -> None:
        """A pickler insists that what rebuilds a value can be called."""


class Stored(tuple[Any, ...]):
    """Stands for a storage, whose bytes lie outside the pickle."""


def path_of(value: Any) -> str | None:
    """Where PyTorch has this class, function or dtype, if it is one of ours."""
    if isinstance(value, Named | dtypes.dtype):
        return value if isinstance(value, Named) else f"torch.{value._name}"
    if not str(getattr(value, "__module__", "")).startswith("microtorch."):
        return None
    name = getattr(value, "__name__", "")
    if getattr(nn, name, None) is value and isinstance(value, type) and issubclass(value, nn.Module):
        return f"torch.nn.modules.{file_of(value)}.{name}"
    homes = (home for home in PACKAGES if getattr(import_module(f"microtorch{home}"), name, None) is value)
    return next((f"torch{home}.{name}" for home in homes), None)


class Writing:
    """What a pickler needs to write PyTorch's pickles. Only one written in Python lets a class go by another name."""

    write: Any
    memoize: Any
    storages: dict[Any, tuple[Stored, Tensor]]  # each with a vector of all its elements

    def persistent_id(self, value: Any) -> Any:
        return tuple(value) if type(value) is Stored else None

    def save_global(self, value: Any, name: str | None = None) -> None:
        if (path := path_of(value)) is None:
            return super().save_global(value, name)  # type: ignore[misc]
        self.write(pickle.GLOBAL + "{0}\n{2}\n".format(*path.rpartition(".")).encode())
        self.memoize(value)

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (int, float, str, tuple, list, dict):  # most values, so they take the short way
            return NotImplemented
        if isinstance(value, Named | dtypes.dtype | FunctionType) and path_of(value):
            return "a name, which `save_global` writes"
        if isinstance(value, Tensor) and type(value).__reduce_ex__ is Tensor.__reduce_ex__ and not is_lazy(value):
            return self.tensor(value)
        if isinstance(value, nn.Module):
            parts = value.__reduce_ex__(2)  # the third, if there is one, is the state
            return tuple(as_pytorchs(value, x) if isinstance(x, dict) and "_forward_hooks" in x else x for x in parts)
        if type(value) in (Size, device):
            return type(value), (tuple(value),) if type(value) is Size else (str(value),)
        if type(value) is layout:
            return Named("torch.serialization._get_layout"), (f"torch.{value.name}",)
        return getattr(super(), "reducer_override", lambda value: NotImplemented)(value)

    def tensor(self, x: Tensor) -> tuple[Any, ...]:
        state = x.__getstate__()
        if isinstance(x, nn.Parameter):
            name, extra = ("_rebuild_parameter_with_state", [state]) if state else ("_rebuild_parameter", [])
            return Named(f"torch._utils.{name}"), (_plain(x), x.requires_grad, OrderedDict(), *extra)
        name, arguments = self.contents(_plain(x), x.requires_grad)
        if type(x) in (Tensor, nn.Buffer) and not state:
            return Named(f"torch._utils.{name}"), arguments
        kind, build = Tensor if type(x) is nn.Buffer else type(x), Named(f"torch._utils.{name}")
        return Named("torch._tensor._rebuild_from_type_v2"), (build, kind, arguments, state or {})

    def contents(self, x: Tensor, requires_grad: bool) -> tuple[str, tuple[Any, ...]]:
        if x.layout is not layout.strided:
            is_coo = x.layout is layout.sparse_coo
            indices = [x._indices()] if is_coo else [getattr(x, name)() for name in INDEX_NAMES[x.layout]]
            values, flags = x._values().detach().requires_grad_(requires_grad), [x.is_coalesced()] if is_coo else []
            return "_rebuild_sparse_tensor", (x.layout, (*indices, values, x.shape, *flags))
        if x.is_meta:
            return "_rebuild_meta_tensor_no_storage", (x.dtype, x._shape, x.stride(), requires_grad)
        span, size = x._backend.storage(x._array), x.dtype.itemsize
        if not x.numel():
            x, span = x.new_empty(x._shape), range(0)
        elif any(n < 0 or n % size for n in (x.data_ptr() - span.start, *x._array.strides)):  # as NumPy allows
            return self.contents(x.new_empty(x._shape).copy_(x), requires_grad)
        kind, key = STORAGE_KINDS.get(x.dtype._name), (span or len(self.storages), x.dtype, x._backend)
        if key not in self.storages:  # views of one storage are written once, and share it again when they are read
            whole = as_strided(x, [len(span) // size], [1], 0) if span else x.new_empty(0)
            named, count = Named(f"torch.{kind or 'storage.Untyped'}Storage"), len(whole) if kind else whole.nbytes
            self.storages[key] = Stored(("storage", named, str(len(self.storages)), str(x.device), count)), whole
        offset = x.storage_offset() if span else 0
        arguments: tuple[Any, ...] = self.storages[key][0], offset, x._shape, x.stride(), requires_grad, OrderedDict()
        return ("_rebuild_tensor_v2", arguments) if kind else ("_rebuild_tensor_v3", (*arguments, x.dtype))


def _plain(x: Tensor) -> Tensor:
    """The values of a tensor of any class, without history."""
    return _make_subclass(Tensor, x)


def _write_zip(file: IO[bytes], records: Any) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in records:
            info = zipfile.ZipInfo(f"archive/{name}")
            padding = -(archive.start_dir + HEADER_BYTES + len(info.filename)) % ALIGNMENT
            info.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                member.write(data)


def _bytes_of(whole: Tensor) -> memoryview:
    return whole.numpy(force=True).view("u1").data


def save(
    obj: Any,
    f: File,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write a file that PyTorch reads. A file at the path is replaced only once the new one is whole."""
    if isinstance(f, str | os.PathLike):
        if not Path(f).parent.is_dir():
            raise RuntimeError(f"save: there is no folder {Path(f).parent}")
        with replacing(Path(f)) as file:
            return save(obj, file, pickle_module, pickle_protocol, _use_new_zipfile_serialization)
    check_file("save", f, "write")
    base = pickle._Pickler if pickle_module.Pickler is pickle.Pickler else pickle_module.Pickler
    pickler = type("Pickler", (Writing, base), {})(pickled := io.BytesIO(), protocol=pickle_protocol)
    pickler.storages = {}
    if not _use_new_zipfile_serialization:  # whose descriptions of storages have one more item
        pickler.persistent_id = lambda value: (*value, None) if type(value) is Stored else None
    pickler.dump(obj)
    storages = {stored[2]: (stored[4], whole) for stored, whole in pickler.storages.values()}
    if _use_new_zipfile_serialization:
        records = [("data.pkl", pickled.getvalue()), ("byteorder", b"little"), ("version", b"3\n")]
        return _write_zip(f, chain(records, ((f"data/{key}", _bytes_of(x)) for key, (_, x) in storages.items())))
    machine = {"protocol_version": pytorch_stream.VERSION, "little_endian": True, "type_sizes": {}}
    opening = int.from_bytes(pytorch_stream.MAGIC, "little"), pytorch_stream.VERSION, machine
    pickles = [*(pickle.dumps(x, 2) for x in opening), pickled.getvalue(), pickle.dumps(list(storages), 2)]
    write("save", f, map(memoryview, pickles))
    for count, whole in storages.values():
        write("save", f, [memoryview(count.to_bytes(8, "little")), _bytes_of(whole)])
