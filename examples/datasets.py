"""Image data for the examples, as NumPy arrays: (train images, train labels, test images, test labels).

Images are float32 in [0, 1], shaped (count, height, width). Labels are int64.
"""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

Split = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def load_digits() -> Split:
    """The 8 by 8 digits that come with scikit-learn (Alpaydin and Kaynak, 1998), with a fifth held out."""
    from sklearn import datasets, model_selection  # slow to import

    digits = datasets.load_digits()
    images, labels = digits.images.astype(np.float32) / 16, digits.target.astype(np.int64)
    train_x, test_x, train_y, test_y = model_selection.train_test_split(
        images, labels, test_size=0.2, stratify=labels, random_state=0
    )
    return train_x, train_y, test_x, test_y


def read_idx(path: Path, rank: int) -> np.ndarray:
    """An IDX file of bytes. Its content says whether it is gzipped, since a browser may unpack it and keep the name."""
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    start = 4 + 4 * rank
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) < start:
        raise ValueError(f"{path} is not an IDX file of bytes with {rank} dimensions: it starts with {data[:8]!r}")
    shape = struct.unpack(f">{rank}I", data[4:start])
    if len(data) - start != math.prod(shape):
        raise ValueError(f"{path} should hold {math.prod(shape)} bytes for shape {shape}, but has {len(data) - start}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def find_idx(folder: Path, part: str, kind: str) -> Path:
    """The file nearest the top of the folder, which may also be where torchvision keeps its downloads."""
    pattern = re.compile(rf"([\w-]+-)?({part})-{kind}[-.]idx\d-ubyte(\.gz)?")
    found = sorted(path for path in folder.rglob("*") if pattern.fullmatch(path.name) and path.is_file())
    if not found:
        raise ValueError(f"found no file like {part.split('|')[0]}-{kind}-idx*-ubyte[.gz] in {folder}")
    nearest = [path for path in found if len(path.parts) == min(len(other.parts) for other in found)]
    if len({(path.parent, path.name.split(kind)[0]) for path in nearest}) > 1:
        raise ValueError(f"{folder} holds more than one data set: {', '.join(map(str, nearest))}")
    return nearest[0]


def load_idx_folder(folder: str | Path) -> Split:
    """A data set laid out as MNIST and Fashion-MNIST are: four IDX files, gzipped or not."""
    arrays = []
    for part in ("train", "t10k|test"):
        images = read_idx(find_idx(Path(folder), part, "images"), 3)
        labels = read_idx(find_idx(Path(folder), part, "labels"), 1)
        if len(images) != len(labels) or not len(labels):
            raise ValueError(f"{folder} has {len(images)} {part} images and {len(labels)} labels")
        arrays += [images.astype(np.float32) / 255, labels.astype(np.int64)]
    train_x, train_y, test_x, test_y = arrays
    return train_x, train_y, test_x, test_y
