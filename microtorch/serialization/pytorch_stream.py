"""PyTorch's format from before 1.6, which is not a zip file.

It has five pickles: a magic number, a version, facts about the machine, the contents, and the keys of the storages.
Each storage follows in that order, as a count of elements and then their bytes.
"""

import pickletools
from collections import deque
from typing import IO, Any

import numpy as np

from microtorch.serialization.container import read_array
from microtorch.serialization.pytorch import BIG_ENDIAN, Contents, Storage, storage_classes
from microtorch.serialization.tensors import Place
from microtorch.serialization.unpickling import LITERALS, Unpickler

MAGIC, VERSION = (0x1950A86A20F9469CFC6C).to_bytes(10, "little"), 1001
OPCODES = {opcode.name: opcode for opcode in pickletools.opcodes}
DESCRIBING = LITERALS | {  # the opcodes with which a pickle describes a storage, or keeps the parts of a description
    "SHORT_BINSTRING", "BINSTRING", "GLOBAL", "STACK_GLOBAL", "MARK", "TUPLE", "TUPLE3", "BINPUT", "LONG_BINPUT",
    "MEMOIZE", "BINGET", "LONG_BINGET", "BINPERSID", "STOP",
}  # fmt: skip


class Pickles:
    """Pickles that lie end to end in a file. No length that one claims is trusted beyond the file's end."""

    def __init__(self, file: IO[bytes], end: int, limit: int) -> None:
        self.file, self.limit, self.end = file, limit, min(end, file.tell() + limit)

    def read(self, count: int) -> bytes:
        return self.file.read(min(count, self.end - self.file.tell()))

    def readline(self) -> bytes:
        return self.file.readline(self.end - self.file.tell())

    def next(self) -> bytes:
        start, source = self.file.tell(), self
        try:
            deque(pickletools.genops(source), 0)  # type: ignore[arg-type]
        except ValueError as error:
            raise ValueError(f"its pickle is truncated, damaged or over {self.limit} bytes: {error}") from None
        length = self.file.tell() - start
        self.file.seek(start)
        return self.file.read(length)


class Survey(Unpickler):
    """Finds a pickle's storages, whose dtypes say where each ends in the file. It calls nothing, and builds nothing."""

    def storages(self) -> dict[str, Storage]:
        found: dict[str, Storage] = {}

        def note(identity: Any) -> None:
            if identity[0] != "module":  # a module's class is described in the same way, with its source
                storage = Contents.storage(identity)
                found.setdefault(storage.key, storage)

        self.known, self.load_persistent = storage_classes(), note
        self.load()
        return found

    def find(self, name: str) -> Any:
        return self.known.get(name)

    def apply(self, name: str, argument: Any) -> None:
        """Any other opcode takes its operands, and leaves None for each of its results."""
        if name in DESCRIBING:
            return super().apply(name, argument)
        operands = OPCODES[name].stack_before
        if pickletools.markobject in operands:
            self.stack, operands = self.marked.pop(), operands[: operands.index(pickletools.markobject)]
        self.stack[len(self.stack) - len(operands) :] = [None] * len(OPCODES[name].stack_after)


def read(file: IO[bytes], size: int, place: Place, contents: type[Contents]) -> Any:
    end = file.tell() + size
    pickles = Pickles(file, end, contents.largest_pickle)
    pickles.next()  # the magic number, by which the format was told
    if Unpickler(pickles.next()).load() != VERSION:
        raise ValueError(f"it is damaged, or of a version of PyTorch's older format other than {VERSION}")
    if not Unpickler(pickles.next()).load()["little_endian"]:
        raise ValueError(BIG_ENDIAN)
    pickled = pickles.next()
    storages, spans = Survey(pickled).storages(), dict[str, tuple[int, int]]()
    for key in Unpickler(pickles.next()).load():
        if type(key) is not str or key not in storages or key in spans:
            raise ValueError("it is damaged: its list of storages does not match its tensors")
        count, start = int.from_bytes(opening := file.read(8), "little"), file.tell()
        length = count * storages[key].dtype.itemsize
        if len(opening) < 8 or start + length > end:
            raise ValueError(f"it is truncated: storage {key} runs past its end")
        if count != storages[key].count:
            raise ValueError(
                f"it is damaged: storage {key} has {count} elements, and should have {storages[key].count}"
            )
        spans[key] = start, length
        file.seek(start + length)
    after = file.tell()

    def array(storage: Storage) -> np.ndarray:
        if storage.key not in spans:
            raise ValueError(f"it is damaged: it has no storage {storage.key}")
        start, length = spans[storage.key]
        file.seek(start)
        return read_array(file, (length // storage.dtype.itemsize,), storage.dtype._numpy)

    value = contents(pickled, array, 64 * size, place).value()
    file.seek(after)
    return value
