"""PyTorch's zip files, which hold a pickle, `data.pkl`, and the bytes of each storage in `data/`."""

import zipfile
from typing import IO, Any

import numpy as np

from microtorch.serialization.container import read_array
from microtorch.serialization.pytorch import BIG_ENDIAN, Contents, Storage
from microtorch.serialization.tensors import Place

# Zeros deflate to a thousandth of their size. So each limit has a part that any file gets, and a multiple of its size.
DATA_ALLOWED, DATA_RATIO = 256 << 20, 100
PICKLE_ALLOWED, PICKLE_RATIO = 4 << 20, 20


class Archive:
    """A zip file whose members' sizes have been checked, before any is unpacked."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        names, members = archive.namelist(), archive.infolist()
        pickles = [name for name in names if name.endswith("/data.pkl") and name.count("/") == 1]
        if len(pickles) != 1:
            raise ValueError("it is a zip archive, but not PyTorch's: it has no data.pkl in a folder at its top")
        self.archive, self.folder = archive, pickles[0].removesuffix("data.pkl")
        if sum(info.compress_size for info in members) > size or any(info.header_offset < 0 for info in members):
            raise ValueError("it is damaged: its members are too large for it, or out of place")
        self.unpacked, limit = sum(info.file_size for info in members), DATA_ALLOWED + DATA_RATIO * size
        if self.unpacked > limit:
            raise ValueError(f"it unpacks to {self.unpacked} bytes, past the limit of {limit} for a file of its size")
        if f"{self.folder}byteorder" in names and self.read("byteorder", 8) != b"little":
            raise ValueError(BIG_ENDIAN)
        if f"{self.folder}constants.pkl" in names:
            raise ValueError("it is a TorchScript program; save the model's state_dict() instead")

    def open(self, name: str) -> tuple[IO[bytes], int]:
        try:
            info: Any = self.archive.getinfo(self.folder + name)
        except KeyError:
            raise ValueError(f"it is damaged: it has no {name}") from None
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"its {name} is compressed with a method other than deflate")
        if info.compress_type == zipfile.ZIP_STORED and info.file_size != info.compress_size:
            raise ValueError(f"it is damaged: its {name} claims {info.file_size} bytes, and has {info.compress_size}")
        info.CRC = info.CRC or None  # PyTorch writes zero when it is told to compute no checksums
        return self.archive.open(info), info.file_size

    def read(self, name: str, limit: int) -> bytes:
        file, size = self.open(name)
        if size > limit:
            raise ValueError(f"its {name} is too large: it claims {size} bytes, and the limit is {limit}")
        return file.read(size)  # without a count, a member that lies about its size would be unpacked whole

    def array(self, storage: Storage) -> np.ndarray:
        file, size = self.open(f"data/{storage.key}")
        if size % storage.dtype.itemsize:
            raise ValueError(f"it is damaged: storage {storage.key} is {storage.dtype}, but has {size} bytes")
        return read_array(file, (size // storage.dtype.itemsize,), storage.dtype._numpy)


def read(file: IO[bytes], size: int, place: Place, contents: type[Contents]) -> Any:
    with zipfile.ZipFile(file) as opened:
        archive = Archive(opened, size)
        pickled = archive.read("data.pkl", min(contents.largest_pickle, PICKLE_ALLOWED + PICKLE_RATIO * size))
        return contents(pickled, archive.array, 64 * size + archive.unpacked, place).value()
