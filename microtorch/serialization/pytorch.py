"""Reading PyTorch's zip files, which hold a pickle, `data.pkl`, and the bytes of each storage in `data/`."""

import zipfile
from collections import OrderedDict
from pickle import UnpicklingError
from typing import IO, Any, NamedTuple

from microtorch.core import dtypes
from microtorch.core.attributes import Size, device, layout
from microtorch.core.tensor import Tensor
from microtorch.ops.exchange import from_numpy
from microtorch.serialization.container import LARGEST_HEADER, read_array, sizes
from microtorch.serialization.tensors import Place, finished, view_of
from microtorch.serialization.unpickling import Unpickler
from microtorch.sparse.construction import from_parts

STORAGES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64",
    "Half": "float16", "BFloat16": "bfloat16", "Float": "float32", "Double": "float64", "ComplexFloat": "complex64",
    "ComplexDouble": "complex128", "storage.Untyped": "uint8",
}  # fmt: skip


class Storage(NamedTuple):
    dtype: dtypes.dtype
    key: str
    location: str


class Archive:
    unpickler: Unpickler

    def __init__(self, archive: zipfile.ZipFile, size: int, place: Place) -> None:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl") and name.count("/") == 1]
        if len(pickles) != 1:
            raise ValueError("it is a zip archive, but not PyTorch's: it has no data.pkl")
        self.archive, self.folder, self.place = archive, pickles[0].removesuffix("data.pkl"), place
        self.bytes_left, self.entries_left = size, 64 * size  # what the file can account for
        self.storages: dict[str, Tensor] = {}
        self.known: dict[str, Any] = {
            **{f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()},
            **{f"torch.{kind}Storage": dtypes.named(name) for kind, name in STORAGES.items()},
            "torch._utils._rebuild_tensor_v2": self.tensor,
            "torch._utils._rebuild_tensor_v3": self.tensor_of_dtype,
            "torch._utils._rebuild_parameter": lambda data, requires_grad, hooks: finished(data, True, requires_grad),
            "torch._utils._rebuild_sparse_tensor": self.sparse,
            "torch.serialization._get_layout": lambda name: layout[name.removeprefix("torch.")],
            "torch.Size": lambda values: Size(sizes(values)),
            "torch.device": lambda kind, index=None: device(str.__str__(kind), index and sizes([index])[0]),
            "collections.OrderedDict": lambda: OrderedDict(),
            "collections.Counter": dict.copy,
            "_codecs.encode": lambda text, encoding: text.encode("latin1"),
        }
        for module in "builtins", "__builtin__":
            self.known[f"{module}.complex"] = complex
            self.known[f"{module}.bytes"] = lambda: b""
            self.known[f"{module}.set"] = lambda items: set(self.unpickler.keys(list.copy(items)))
        if f"{self.folder}byteorder" in archive.namelist() and self.member("byteorder", 8)[0].read() != b"little":
            raise ValueError("it was written on a big-endian machine, which is not supported")
        if f"{self.folder}constants.pkl" in archive.namelist():
            raise ValueError("it is a TorchScript program; save the model's state_dict() instead")
        self.unpickler = Unpickler(self.member("data.pkl", LARGEST_HEADER)[0].read(), self.find, self.storage)

    def member(self, name: str, limit: int = 2**63) -> tuple[IO[bytes], int]:
        info = self.archive.getinfo(self.folder + name)
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its {name} is compressed, which PyTorch's save() never does")
        claimed = max(info.file_size, info.compress_size)
        if claimed > min(limit, self.bytes_left) or info.header_offset < 0:
            raise ValueError(f"its {name} is too large or out of place: it claims {claimed} bytes")
        self.bytes_left -= claimed
        return self.archive.open(info), info.file_size

    def find(self, name: str) -> Any:
        if name not in self.known:
            raise UnpicklingError(
                f"it needs {name[:100]}, and only tensors and plain values are read, so that no code runs; "
                "in PyTorch, save a state_dict() of those"
            )
        return self.known[name]

    def storage(self, identity: Any) -> Storage:
        _, dtype, key, location, _ = identity
        if not (isinstance(dtype, dtypes.dtype) and type(key) is type(location) is str):
            raise ValueError("it is damaged: a storage's description is not one")
        return Storage(dtype, key, location)

    def tensor(
        self, storage: Any, offset: Any, shape: Any, strides: Any, requires_grad: Any, hooks: Any, flags: Any = None
    ) -> Tensor:
        dtype, key, location = storage.dtype, storage.key, storage.location
        if flags and any(flags.values()):
            raise ValueError("it has a lazily conjugated or negated tensor; in PyTorch, save its clone()")
        if key not in self.storages:
            file, size = self.member(f"data/{key}")
            array = read_array(file, (size // dtype.itemsize,), dtype._numpy)
            self.storages[key] = self.place(from_numpy(array), location)
        if self.storages[key].dtype is not dtype:
            raise ValueError(f"it views storage {key} as both {self.storages[key].dtype} and {dtype}")
        return finished(view_of(self.storages[key], offset, shape, strides), False, requires_grad)

    def tensor_of_dtype(self, storage: Any, *arguments: Any) -> Tensor:
        """The newer dtypes have no kind of storage, and are named after the hooks."""
        retyped = self.storage((None, arguments[5], storage.key, storage.location, None))
        return self.tensor(retyped, *arguments[:5], *arguments[6:])

    def sparse(self, kind: layout, data: Any) -> Tensor:
        if not isinstance(kind, layout):
            raise ValueError("it is damaged: a sparse tensor has no layout")
        *indices, values, shape = data[: 3 if kind is layout.sparse_coo else 4]
        self.entries_left -= sum(part.numel() for part in (*indices, values))  # a view can be larger than its storage
        if self.entries_left < 0:
            raise ValueError("its sparse tensors have far more entries than its size accounts for")
        return finished(from_parts(kind, indices, values.detach(), sizes(shape)), False, values.requires_grad)


def read(file: IO[bytes], size: int, place: Place) -> Any:
    with zipfile.ZipFile(file) as archive:
        return Archive(archive, size, place).unpickler.load()
