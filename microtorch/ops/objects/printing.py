"""How a tensor reads when it is printed."""

from typing import Any

import numpy as np

from microtorch.core import dtypes
from microtorch.core.overriding import DisableTorchFunction, is_overriding
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor
from microtorch.ops.binding import method

__all__ = ["set_printoptions"]

PROFILES: dict[str, dict[str, Any]] = {
    "default": {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80},
    "short": {"precision": 2, "threshold": 1000, "edgeitems": 2, "linewidth": 80},
    "full": {"precision": 4, "threshold": float("inf"), "edgeitems": 3, "linewidth": 80},
}
_options: dict[str, Any] = {**PROFILES["default"], "sci_mode": None}


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Set how tensors print. `profile` is "default", "short" or "full", and the other arguments override it."""
    if profile is not None and profile not in PROFILES:
        raise ValueError(f"set_printoptions: profile must be one of {', '.join(PROFILES)}, not {profile!r}")
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    _options.update(PROFILES[profile] if profile else {}, sci_mode=sci_mode)
    _options.update({key: value for key, value in given.items() if value is not None})


def _notation(shown: np.ndarray) -> tuple[str, int]:
    """One format and one width for all the real numbers that will be shown."""
    if shown.dtype.kind != "f":
        return "", max(len(str(x)) for x in shown.flat)
    counted = shown[np.isfinite(shown) & (shown != 0)].astype(np.float64)
    sizes, scientific = np.abs(counted), _options["sci_mode"]
    if scientific is None:
        scientific = sizes.size and (sizes.max() / 1000 > sizes.min() or sizes.max() > 1e8 or sizes.min() < 1e-4)
    whole = (sizes == np.ceil(sizes)).all()
    spec = f".{_options['precision']}e" if scientific else "#.0f" if whole else f".{_options['precision']}f"
    return spec, max((len(format(x, spec)) for x in counted), default=1)


def _texts(shown: np.ndarray) -> tuple[np.ndarray, int]:
    """Each element as text, and the usual width of one."""
    spec, width = _notation(shown.real)
    texts = [format(x, spec).rjust(width) for x in shown.real.ravel().tolist()]
    if shown.dtype.kind == "c":
        spec, extra = _notation(shown.imag)
        texts, width = [f"{text}{x:+{spec}}j" for text, x in zip(texts, shown.imag.flat)], width + extra + 1
    return np.array(texts, object).reshape(shown.shape), width


def _nested(texts: np.ndarray, width: int, indent: int, cut: list[bool]) -> str:
    """Brackets within brackets. `cut` says for each dimension whether its middle has been left out."""
    items = list(texts) if texts.ndim == 1 else [_nested(part, width, indent + 1, cut[1:]) for part in texts]
    if cut[0]:
        items.insert(len(items) // 2, " ..." if texts.ndim == 1 else "...")
    if texts.ndim == 1:
        count = max((_options["linewidth"] - indent) // (width + 2), 1)
        items = [", ".join(items[start : start + count]) for start in range(0, len(items), count)]
    return "[" + ("," + "\n" * max(texts.ndim - 1, 1) + " " * (indent + 1)).join(items) + "]"


_read = Primitive("repr", "first(x)", inspects=True, opaque=True)


def format_values(tensor: Tensor, prefix: str) -> str:
    """The elements, laid out to follow `prefix` on its line."""
    if not tensor.numel():
        return "[]"
    if tensor.is_meta:
        return "..."
    array, edge = _read(tensor), max(_options["edgeitems"], 1)
    cut = [array.size > _options["threshold"] and n > 2 * edge for n in array.shape]
    if any(cut):
        array = array[np.ix_(*([*range(edge), *range(-edge, 0)] if c else range(n) for c, n in zip(cut, array.shape)))]
    shown = tensor._backend.to_host(array)
    texts, width = _texts(shown.astype(np.float64) if tensor.dtype.is_floating_point else shown)
    return _nested(texts, width, len(prefix), cut) if tensor.ndim else texts.item()


def format_notes(tensor: Tensor) -> list[str]:
    """What the values alone do not show."""
    notes = [] if tensor._backend.kind == "cpu" else [f"device='{tensor.device}'"]
    if tensor.is_meta or (not tensor.numel() and tensor.ndim != 1):
        notes.append(f"size={tensor._shape}")
    if tensor.dtype is not dtypes.default_of(tensor.dtype._category if tensor.numel() else dtypes.FLOATING):
        notes.append(f"dtype={tensor.dtype}")
    if tensor.requires_grad:
        notes.append("requires_grad=True" if tensor.grad_fn is None else f"grad_fn={tensor.grad_fn}")
    return notes


@method
def __repr__(self: Tensor) -> str:
    if self._batch is not None:
        return f"each slice of {self._batch!r}"
    prefix = f"{type(self).__name__}(" if is_overriding(type(self)) else "tensor("
    with DisableTorchFunction():
        text, notes = prefix + format_values(self, prefix), format_notes(self)
    for note in notes:
        fits = len(text) - text.rfind("\n") + len(note) + 3 <= _options["linewidth"]
        text += f", {note}" if fits else f",\n{' ' * len(prefix)}{note}"
    return text + ")"


@method
def __format__(self: Tensor, spec: str) -> str:
    if spec and self.ndim:
        raise TypeError(f"format: {spec!r} needs a tensor without dimensions, got shape {self._shape}")
    has_no_item = self.is_meta or self._batch is not None
    return repr(self) if self.ndim or (has_no_item and not spec) else format(self.item(), spec)
