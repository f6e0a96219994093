"""How a tensor reads when it is printed."""

from typing import Any

import numpy as np

from microtorch.backends.reference.arrays import widen
from microtorch.core import dtypes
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


def _formatter(shown: np.ndarray) -> dict[str, Any]:
    """One notation and one width for all the numbers that will be shown."""
    parts = np.concatenate([shown.real.ravel(), shown.imag.ravel()]).astype(np.float64)
    sizes = np.abs(parts[np.isfinite(parts) & (parts != 0)])
    whole = bool((sizes == np.ceil(sizes)).all())
    scientific = _options["sci_mode"]
    if scientific is None:
        scientific = sizes.size and (sizes.max() / 1000 > sizes.min() or sizes.max() > 1e8 or sizes.min() < 1e-4)
    spec = f".{_options['precision']}e" if scientific else "#.0f" if whole else f".{_options['precision']}f"

    def text(x: Any) -> str:
        return f"{x.real:{spec}}{x.imag:+{spec}}j" if shown.dtype.kind == "c" else f"{x:{spec}}"

    width = max((len(text(x)) for x in shown.flat if np.isfinite(x) and x != 0), default=1)
    return dict.fromkeys(("float_kind", "complex_kind"), lambda x: text(x).rjust(width))


def format_values(tensor: Tensor, prefix: str) -> str:
    array = widen(tensor.numpy(force=True))
    if tensor.dtype.is_floating_point and array.itemsize == 1:
        array = array.astype(np.float32)
    shown, edge = array, _options["edgeitems"]
    if array.size > _options["threshold"]:
        shown = array[np.ix_(*([*range(edge), *range(-edge, 0)] if n > 2 * edge else range(n) for n in array.shape))]
    return np.array2string(
        array,
        _options["linewidth"],
        separator=", ",
        prefix=prefix,
        formatter=_formatter(shown) if array.dtype.kind in "fc" else None,  # type: ignore[arg-type]
        threshold=_options["threshold"],
        edgeitems=edge,
    )


def format_notes(tensor: Tensor) -> list[str]:
    """What the values alone do not show."""
    notes = [] if tensor._backend.kind == "cpu" else [f"device='{tensor.device}'"]
    if not tensor.numel() and tensor.ndim != 1:
        notes.append(f"size={tensor._shape}")
    if tensor.dtype is not dtypes.default_of(tensor.dtype._category if tensor.numel() else dtypes.FLOATING):
        notes.append(f"dtype={tensor.dtype}")
    if tensor.requires_grad:
        notes.append("requires_grad=True" if tensor.grad_fn is None else f"grad_fn={tensor.grad_fn}")
    return notes


@method
def __repr__(self: Tensor) -> str:
    return f"tensor({', '.join([format_values(self, 'tensor('), *format_notes(self)])})"


@method
def __format__(self: Tensor, spec: str) -> str:
    if spec and self.ndim:
        raise TypeError(f"format: {spec!r} needs a tensor without dimensions, got shape {self._shape}")
    return repr(self) if self.ndim else format(self.item(), spec)
