"""Refusing extensions that were compiled for PyTorch. Loading one fails obscurely, or brings in the real PyTorch."""

import os
import struct
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any

LIBRARIES = (b"libtorch", b"libc10.")
STRING_TABLE, IS_LOADED = 3, 2  # a section's type and flag, in an ELF file


def _linked_names(path: str) -> bytes:
    """The part of a shared library that names the libraries that it needs."""
    with open(path, "rb") as file:
        header = file.read(1 << 14)
        if not header.startswith(b"\x7fELF\x02\x01"):
            return header  # on macOS they are at the start
        start, count = struct.unpack_from("<Q12xH", header, 40)
        file.seek(start)
        for kind, flags, offset, size in struct.iter_unpack("<4xIQ8xQQ24x", file.read(64 * count)):
            if kind == STRING_TABLE and flags & IS_LOADED:
                file.seek(offset)
                return file.read(min(size, os.path.getsize(path)))
    return b""


def guard() -> None:
    create = ExtensionFileLoader.create_module

    def create_module(self: ExtensionFileLoader, spec: ModuleSpec) -> Any:
        try:
            names = b"" if spec.name.startswith("microtorch.") else _linked_names(self.path)
        except (OSError, ValueError, struct.error):  # Python's own loader will say what is wrong with it
            names = b""
        if any(library in names for library in LIBRARIES):
            message = (
                f"{spec.name} was compiled for PyTorch, so it cannot be loaded while microtorch is standing in for it"
            )
            raise ImportError(message, name=spec.name, path=self.path)
        return create(self, spec)

    ExtensionFileLoader.create_module = create_module  # type: ignore[method-assign]
