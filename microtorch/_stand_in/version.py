"""`torch.version`: the release of PyTorch whose behaviour microtorch follows."""

import operator
import re
from collections.abc import Callable
from typing import Any


def _numbers(version: Any) -> tuple[int, ...] | None:
    """Three numbers, and a fourth that puts a development version or a candidate before its release."""
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    if not (found := re.match(r"(\d+(?:\.\d+)*)(\.?(?:a|b|rc|dev))?", text)):
        return None
    release = (*map(int, found[1].split(".")), 0, 0)[:3]
    return *release, -1 if found[2] else 0


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: str, other: Any) -> Any:
        theirs = _numbers(other)
        return compare(str(self), other) if theirs is None else compare(_numbers(self), theirs)

    return method


class TorchVersion(str):
    """A string that compares as a version, with strings and tuples, so that 2.13 comes after 2.9."""

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (
        _comparison(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")
    )
    __hash__ = str.__hash__


__version__ = TorchVersion("2.13.0")  # the metadata in `site` says the same
cuda = hip = rocm = xpu = git_version = None
debug = False
