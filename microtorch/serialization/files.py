"""`save` and `load`: opening files, replacing them atomically, and telling their formats apart."""

import io
import os
import pickle
import secrets
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from microtorch.backends import OutOfMemoryError
from microtorch.serialization import container, pytorch_stream, pytorch_zip, tree
from microtorch.serialization.pytorch import Contents
from microtorch.serialization.tensors import MapLocation, Place, placer

File = str | os.PathLike[str] | IO[bytes]

# What reading a file that is not as its format says can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, EOFError, RuntimeError)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` once all of it is on the disk."""
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".microtorch-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def check_file(op: str, f: Any, method: str) -> None:
    if isinstance(f, io.TextIOBase) or not hasattr(f, method):
        raise TypeError(f"{op}: f must be a path or a file opened in binary mode, not {type(f).__name__}")


def write(op: str, f: File, pieces: Iterable[memoryview]) -> None:
    """Write to a binary file, or replace what is at a path."""
    if isinstance(f, str | os.PathLike):
        with replacing(Path(f)) as file:
            return write(op, file, pieces)
    check_file(op, f, "write")
    for piece in pieces:
        while piece:
            piece = piece[f.write(piece) or len(piece) :]  # an unbuffered file may take only a part


def save(obj: Any, f: File) -> None:
    """Save nested dictionaries, lists and tuples of tensors and plain values, at a path or in a binary file.

    A file at the path is replaced only once the new one is whole.
    """
    write("save", f, container.encode(*tree.flatten(obj)))


def load(f: File, map_location: MapLocation = None, *, weights_only: bool | None = None, mmap: bool = False) -> Any:
    """Read what `save` wrote, any other safetensors file, or what PyTorch's `save` writes, in either format.

    Tensors go to the device that they were saved from, or to `map_location`: a device, a dictionary from saved devices
    to new ones, or a function of a CPU tensor and its saved device. Nothing in the file is run, whatever
    `weights_only` says, and tensors are read into memory, whatever `mmap` says.
    """
    return read(f, map_location, Contents)


def read(f: File, map_location: MapLocation, contents: type[Contents]) -> Any:
    """`load`, in which `contents` reads the pickle of one of PyTorch's files."""
    place = placer(map_location)
    if isinstance(f, str | os.PathLike):
        with open(f, "rb") as file:
            value = _read(file, name := repr(os.fspath(f)), place, contents)
            if file.read(1):  # a format with no checksum has only this sign that bytes were put in among its values
                cause = "if its line endings were converted, as by a transfer in text mode, its values are wrong"
                warnings.warn(f"load: {name} goes on after the end of its checkpoint; {cause}", stacklevel=3)
            return value
    check_file("load", f, "readinto")
    return _read(f, "the file", place, contents)


def _read(file: IO[bytes], name: str, place: Place, contents: type[Contents]) -> Any:
    file = file if file.seekable() else io.BytesIO(file.read())
    start, opening, end = file.tell(), file.read(32), file.seek(0, os.SEEK_END)
    file.seek(start)
    try:
        if opening[8:9] == b"{":
            reader = container.Reader(file, end - start)
            value = tree.rebuild(reader, place)
            file.seek(reader.end)
            return value
        if opening.startswith(b"PK\x03\x04"):
            value = pytorch_zip.read(file, end - start, place, contents)
            file.seek(end)
            return value
        if opening.startswith(b"\x80") and pytorch_stream.MAGIC in opening:
            return pytorch_stream.read(file, end - start, place, contents)
        if len(opening) < 9:
            raise ValueError(f"it is truncated: it has only {len(opening)} bytes")
        if opening.startswith(b"\x80"):
            raise ValueError("it is a pickle, but not PyTorch's, or one that is truncated or damaged at its start")
        raise ValueError(f"it is neither a safetensors file nor one of PyTorch's: it starts with {opening[:16]!r}")
    except OutOfMemoryError:  # a RuntimeError, but no fault of the file's
        raise
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"load: cannot read {name}: {error}") from None
    except (zipfile.BadZipFile, zlib.error) as error:
        raise RuntimeError(f"load: cannot read {name}: the zip archive is truncated or damaged: {error}") from None
    except MALFORMED as error:
        reason = error if type(error) in (ValueError, RuntimeError) else f"it is damaged: {error!r}"
        raise RuntimeError(f"load: cannot read {name}: {str(reason)[:500]}") from error
