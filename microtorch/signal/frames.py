"""The short-time Fourier transform, and the older spellings of its windows."""

import warnings
from typing import Unpack

from microtorch import fft
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import check_tensors, widened
from microtorch.ops.binding import op
from microtorch.ops.elementwise.complex_parts import view_as_real
from microtorch.ops.elementwise.pointwise import require
from microtorch.ops.making.creation import Options, arange
from microtorch.ops.moving.rearranging import pad
from microtorch.signal import windows

__all__ = ["bartlett_window", "blackman_window", "hamming_window", "hann_window", "istft", "kaiser_window", "stft"]


def hann_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """Return `signal.windows.hann`, periodic by default."""
    return windows.hann(window_length, sym=not periodic, **options)


def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Unpack[Options]
) -> Tensor:
    """Return `signal.windows.general_cosine` with two amplitudes, periodic by default."""
    return windows.general_cosine(window_length, a=(alpha, beta), sym=not periodic, **options)


def blackman_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """Return `signal.windows.blackman`, periodic by default."""
    return windows.blackman(window_length, sym=not periodic, **options)


def bartlett_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """Return `signal.windows.bartlett`, periodic by default."""
    return windows.bartlett(window_length, sym=not periodic, **options)


def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[Options]) -> Tensor:
    """Return `signal.windows.kaiser`, periodic by default."""
    return windows.kaiser(window_length, beta=abs(beta), sym=not periodic, **options)


def _framing(
    op: str, input: Tensor, n_fft: int, hop: int | None, width: int | None, window: Tensor | None
) -> tuple[int, int, Tensor]:
    """The step between frames, the window's width, and the window in the middle of `n_fft` points."""
    hop, width = n_fft // 4 if hop is None else hop, n_fft if width is None else width
    if hop < 1 or not 0 < width <= n_fft:
        raise RuntimeError(f"{op}: n_fft={n_fft} does not suit hop_length={hop} and win_length={width}")
    window = input.real.new_ones(width) if window is None else window
    check_tensors(op, window=window)
    if window._shape != (width,):
        raise RuntimeError(f"{op}: expected a window of {width} points, got {describe(window)}")
    return hop, width, pad(widened(window), ((n_fft - width) // 2, (n_fft - width + 1) // 2))


@op()
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Return the Fourier transforms of windowed frames of a signal or a batch of them, as frequencies by frames.

    With `center`, the signal is padded so that each frame is centred on its step. Without it, `align_to_window` makes
    the window start there, and not the frame. A real signal is `onesided` by default, and needs `return_complex`.
    """
    hop, width, window = _framing("stft", input, n_fft, hop_length, win_length, window)
    is_complex = input.dtype.is_complex or window.dtype.is_complex
    if input.ndim not in (1, 2) or not (input.dtype.is_floating_point or input.dtype.is_complex):
        raise RuntimeError(f"stft: expected a floating-point signal or a batch of them, got {describe(input)}")
    if (is_complex and onesided) or (not is_complex and return_complex is None):
        raise RuntimeError("stft: a real signal needs return_complex, and a complex one cannot be onesided")
    if center and align_to_window is not None:
        raise RuntimeError("stft: align_to_window needs center=False")
    margin = n_fft // 2 if center else (n_fft - width) // 2 if align_to_window else 0
    x = pad(widened(input)[None], (margin, margin), pad_mode if center else "constant")[0] if margin else widened(input)
    if x._shape[-1] < n_fft:
        raise RuntimeError(f"stft: {describe(input)} is shorter than n_fft={n_fft}")
    transform = fft.fft if is_complex or onesided is False else fft.rfft
    spectra = transform(x.unfold(-1, n_fft, hop) * window, norm="ortho" if normalized else None).mT
    return view_as_real(spectra) if return_complex is False else spectra


@op()
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Return the signal whose `stft` is nearest to `input`, cut or padded to any `length`."""
    hop, width, window = _framing("istft", input, n_fft, hop_length, win_length, window)
    if input.ndim not in (2, 3) or not input.dtype.is_complex or not input.numel():
        raise RuntimeError(f"istft: expected complex frequencies by frames, or a batch of them, got {describe(input)}")
    bins, count = input._shape[-2:]
    onesided = bins != n_fft if onesided is None else onesided
    if bins != (n_fft // 2 + 1 if onesided else n_fft) or hop > width:
        raise RuntimeError(f"istft: {describe(input)} does not suit n_fft={n_fft} and hop_length={hop}")
    if onesided if return_complex else window.dtype.is_complex:
        raise RuntimeError("istft: return_complex is needed for a complex window, and impossible if onesided")
    frames = (fft.ifft if return_complex else fft.irfft)(input.mT, n_fft, norm="ortho" if normalized else None)
    places = (arange(count, device=input.device)[:, None] * hop + arange(n_fft, device=input.device)).flatten()
    total, start = n_fft + hop * (count - 1), n_fft // 2 if center else 0
    end = total - start if length is None else start + length

    def overlapped(frames: Tensor) -> Tensor:
        return frames.new_zeros(*frames._shape[:-2], total).index_add(-1, places, frames.flatten(-2))[..., start:end]

    weights = overlapped(window.square().expand(count, n_fft))
    require("istft", weights.abs() > 1e-11, "windows that cover each point of the signal")
    if end > total:
        warnings.warn(
            "istft: the signal is shorter than the length asked for, so it is padded with zeros", stacklevel=2
        )
    return pad(overlapped(frames * window) / weights, (0, max(end - total, 0)))
