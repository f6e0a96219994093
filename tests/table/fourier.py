"""Rows for Fourier transforms. The references multiply by the transform's matrix."""

from functools import partial

import numpy as np

from table.row import Row, call, x

REAL = ("float64", "float32")
ANY = (*REAL, "complex128", "complex64")
SAMPLES = {
    "": [call(x(2, 4)), call(x(4, 2), 5, 0, "ortho"), call(x(6), 3, norm="forward")],
    "2": [call(x(2, 2, 3))],
    "n": [call(x(3, 2)), call(x(3, 1, 2), (3, 2), (2, 0), "ortho")],
}
BAD = [(call(x(3), 0), RuntimeError, "0 points"), (call(x(3), norm="none"), RuntimeError, "none")]


def transform(kind, a, sizes, dims, norm):
    is_inverse, from_half = kind[0] == "i", kind in ("irfft", "hfft")
    sizes = sizes or [2 * a.shape[d] - 2 if from_half and d == dims[-1] else a.shape[d] for d in dims]
    for d, n in zip(dims, sizes):
        points, bins = (
            np.arange(a.shape[d]),
            np.arange(n // 2 + 1 if kind in ("rfft", "ihfft") and d == dims[-1] else n),
        )
        counts = 2 * (2 * points < n) + (2 * points == n) - (points == 0) if from_half and d == dims[-1] else points < n
        matrix = np.exp((2j if is_inverse else -2j) * np.pi * np.outer(points, bins) / n) * counts[:, None]
        a = np.moveaxis(np.moveaxis(a, d, -1) @ matrix, -1, d)
    divided = {None: is_inverse, "ortho": 0.5, "forward": not is_inverse}[norm]
    return (a.real if from_half else a) / np.prod(sizes) ** divided


def reference(kind, suffix, a, s=None, dim=None, norm=None):
    if not suffix:
        return transform(kind, a, s and [s], [-1 if dim is None else dim], norm)
    return transform(kind, a, s, dim or range(-2 if suffix == "2" else -a.ndim, 0), norm)


def stft(a, n_fft, hop_length, window, return_complex):
    a = np.pad(a, [(0, 0)] * (a.ndim - 1) + [(n_fft // 2,) * 2], "reflect")
    starts = range(0, a.shape[-1] - n_fft + 1, hop_length)
    return np.stack([np.fft.rfft(a[..., start : start + n_fft] * window) for start in starts], -1)


def istft(a, n_fft, hop_length, window):
    signal, weights = np.zeros((2, n_fft + hop_length * (a.shape[-1] - 1)))
    for i, spectrum in enumerate(a.T):
        signal[i * hop_length :][:n_fft] += np.fft.irfft(spectrum, n_fft) * window
        weights[i * hop_length :][:n_fft] += window**2
    return (signal / weights)[n_fft // 2 : -(n_fft // 2)]


ROWS = [
    *(
        Row(
            f"fft.{kind}{suffix}",
            partial(reference, kind, suffix),
            samples,
            REAL if kind in ("rfft", "ihfft") else ANY,
            () if suffix else BAD,
        )
        for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
        for suffix, samples in SAMPLES.items()
    ),
    *(
        Row(f"fft.{name}", getattr(np.fft, name), [call(x(3, 4)), call(x(5, 2), 0)])
        for name in ("fftshift", "ifftshift")
    ),
    Row(
        "stft",
        stft,
        [call(x(2, 6), 4, 2, window=x(4), return_complex=True)],
        REAL,
        [(call(x(8), 4), RuntimeError, "return_complex"), (call(x(8), 4, window=x(3)), RuntimeError, r"\(3,\)")],
    ),
    Row(
        "istft",
        lambda real, imag, window: istft(real + 1j * imag, 4, 2, window),
        [call(x(3, 3), x(3, 3), x(4, low=0.5))],
        ("float64",),
        function=lambda library, real, imag, window: library.istft(library.complex(real, imag), 4, 2, window=window),
    ),
]
