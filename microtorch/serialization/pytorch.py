"""The pickle that describes the contents of PyTorch's files, in either format. The bytes of tensors lie outside it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from microtorch.core import dtypes
from microtorch.core.attributes import Size, device, layout
from microtorch.core.tensor import Tensor
from microtorch.ops.making.creation import empty
from microtorch.ops.objects.exchange import from_numpy
from microtorch.serialization import plain_values
from microtorch.serialization.container import LARGEST_HEADER, sizes
from microtorch.serialization.tensors import Place, finished, view_of
from microtorch.serialization.unpickling import Unpickler
from microtorch.sparse.construction import from_parts

BIG_ENDIAN = "it was written on a big-endian machine, which is not supported"
STORAGES = {
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64",
    "Half": "float16", "BFloat16": "bfloat16", "Float": "float32", "Double": "float64", "ComplexFloat": "complex64",
    "ComplexDouble": "complex128", "storage.Untyped": "uint8",
}  # fmt: skip


def storage_classes() -> dict[str, dtypes.dtype]:
    """A pickle names a class of storage only to say what its elements are."""
    return {f"torch.{kind}Storage": dtypes.named(name) for kind, name in STORAGES.items()}


class Storage(NamedTuple):
    dtype: dtypes.dtype
    key: str
    location: str
    count: int  # type: ignore[assignment]
    offset: int  # before 0.4, a storage could be a part of another


class Contents:
    """`array` reads a storage, and `entries` is how many entries of sparse tensors the file's size accounts for."""

    reader, largest_pickle = Unpickler, LARGEST_HEADER

    def __init__(self, pickled: bytes, array: Callable[[Storage], np.ndarray], entries: int, place: Place) -> None:
        self.array, self.entries_left, self.place = array, entries, place
        self.storages: dict[str, Tensor] = {}
        self.loose_storages = 0  # how many the pickle has named, and not yet made a tensor of
        self.builders: dict[str, Any] = {
            "torch._utils._rebuild_tensor": self.tensor,
            "torch._utils._rebuild_tensor_v2": self.tensor,
            "torch._utils._rebuild_tensor_v3": self.tensor_of_dtype,
            "torch._utils._rebuild_sparse_tensor": self.sparse,
            "torch._utils._rebuild_meta_tensor_no_storage": self.without_values,
            "torch._utils._rebuild_parameter": self.parameter,
            "torch._utils._rebuild_parameter_with_state": self.parameter,
            "torch.nn.parameter.Parameter": self.parameter,
            "torch._tensor._rebuild_from_type_v2": self.tensor_with_attributes,
            "torch._tensor._rebuild_from_type": self.tensor_with_attributes,
        }
        self.unpickler = self.reader(pickled, self.loose)
        self.unpickler.known = {
            **plain_values.known_to(self.unpickler),
            **self.builders,
            **{f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()},
            **storage_classes(),
            "torch.Tensor": None,  # which is only passed to `_rebuild_from_type`
            "torch.serialization._get_layout": lambda name: layout[name.removeprefix("torch.")],
            "torch.Size": lambda values: Size(sizes(values)),
            "torch.device": lambda kind, index=None: device(str.__str__(kind), index and sizes([index])[0]),
        }

    def load(self) -> Any:
        return self.unpickler.load()

    def value(self) -> Any:
        value = self.load()
        if self.loose_storages > 0:
            raise ValueError("it is damaged, or holds a storage by itself; in PyTorch, save a tensor in its place")
        return value

    def loose(self, identity: Any) -> Storage:
        self.loose_storages += 1
        return self.storage(identity)

    def whole(self, storage: Storage) -> Tensor:
        if storage.key not in self.storages:
            self.storages[storage.key] = self.place(from_numpy(self.array(storage)), storage.location)
        return self.storages[storage.key]

    @staticmethod
    def storage(identity: Any) -> Storage:
        _, dtype, key, location, count, *window = identity
        offset = window[0][1] if window and window[0] is not None else 0
        if not (isinstance(dtype, dtypes.dtype) and type(key) is type(location) is str):
            raise ValueError("it is damaged: a storage's description is not one")
        return Storage(dtype, key, location, *sizes([count, offset]))

    def tensor(
        self,
        storage: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        requires_grad: Any = False,
        hooks: Any = None,
        flags: Any = None,
    ) -> Tensor:
        if type(storage) is not Storage:
            raise ValueError("it is damaged: a tensor has no storage")
        self.loose_storages -= 1
        if flags and any(flags.values()):
            raise ValueError("it has a lazily conjugated or negated tensor; in PyTorch, save its clone()")
        if (base := self.whole(storage)).dtype is not storage.dtype:
            raise ValueError(f"it views storage {storage.key} as both {base.dtype} and {storage.dtype}")
        return finished(view_of(base, storage.offset + sizes([offset])[0], shape, strides), False, requires_grad)

    def tensor_of_dtype(self, storage: Any, *arguments: Any) -> Tensor:
        """The newer dtypes have no kind of storage, and are named after the hooks."""
        retyped = self.storage((None, arguments[5], storage.key, storage.location, storage.count))
        return self.tensor(retyped, *arguments[:5], *arguments[6:])

    @staticmethod
    def without_values(dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Tensor:
        return finished(empty(sizes(shape), dtype=dtype, device="meta"), False, requires_grad)

    def sparse(self, kind: layout, data: Any) -> Tensor:
        if not isinstance(kind, layout):
            raise ValueError("it is damaged: a sparse tensor has no layout")
        *indices, values, shape = data[: 3 if kind is layout.sparse_coo else 4]
        self.entries_left -= sum(part.numel() for part in (*indices, values))  # a view can be larger than its storage
        if self.entries_left < 0:
            raise ValueError("its sparse tensors have far more entries than its size accounts for")
        return finished(from_parts(kind, indices, values.detach(), sizes(shape)), False, values.requires_grad)

    def parameter(self, data: Any, requires_grad: Any = True, hooks: Any = None, attributes: Any = None) -> Tensor:
        return self.unpickler.give_attributes(finished(data, True, requires_grad), attributes or {})

    def tensor_with_attributes(self, build: Any, kind: Any, arguments: Any, attributes: Any) -> Tensor:
        builders = self.tensor, self.tensor_of_dtype, self.sparse, self.without_values
        if kind is not None or type(arguments) is not tuple or build not in builders:
            raise ValueError("it is damaged: a tensor's description is not one")
        self.unpickler.spend(arguments)
        return self.unpickler.give_attributes(build(*arguments), attributes or {})
