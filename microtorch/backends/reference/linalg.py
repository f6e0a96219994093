"""Factorisations, solvers and Fourier transforms in reference form, which is what a GPU runs.

Matrices are the last two axes. `info` has a number for each, which is 0 for success, and pivots count from 1.
"""

import warnings
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array, Shape, along
from microtorch.backends.reference.base import Arrays


class LinearAlgebra(Arrays):
    def _scipy(self, package: str) -> Any:
        return import_module(f"{'scipy' if self.xp is np else 'cupyx.scipy'}.{package}")

    def _successes(self, a: Array) -> Array:
        return self.xp.zeros(a.shape[:-2], np.int32)

    def first_true(self, flags: Array) -> Array:
        """The place of the first along the last axis, counted from 1, or else 0."""
        passed = (flags.cumsum(-1) == 0).sum(-1)
        return self.xp.asarray((passed + 1) % (flags.shape[-1] + 1), np.int32)

    def cholesky(self, a: Array) -> tuple[Array, Array]:
        """The lower factor. `info` is the order of the first leading block that is not positive definite."""

        def attempt(a: Array) -> Array:
            try:
                with nullcontext() if self.xp is np else import_module("cupyx").errstate(linalg="raise"):
                    factor = self.xp.linalg.cholesky(a)
            except np.linalg.LinAlgError:
                return None
            return None if self.xp.isnan(factor).any() else factor

        factor, info = attempt(a), self._successes(a)
        if factor is None:
            import bisect

            factor, n = self.xp.zeros(a.shape, a.dtype), a.shape[-1]
            for i in np.ndindex(info.shape):
                good = bisect.bisect(range(1, n + 1), False, key=lambda k, x=a[i]: attempt(x[:k, :k]) is None)  # type: ignore[misc]
                factor[i][:good, :good], info[i] = attempt(a[i][:good, :good]), (good + 1) % (n + 1)
        return factor, info

    def solve_triangular(self, a: Array, b: Array, upper: bool, unit: bool) -> Array:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (self.xp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
        if not b.size:
            return b.copy()
        return self._scipy("linalg").solve_triangular(a, b, lower=not upper, unit_diagonal=unit, check_finite=False)

    def lu_factor(self, a: Array) -> tuple[Array, Array, Array]:
        lu, pivots = self.xp.empty(a.shape, a.dtype), self.xp.empty((*a.shape[:-2], min(a.shape[-2:])), np.int32)
        with warnings.catch_warnings(action="ignore"):  # of a singular matrix, which the caller looks for
            for i in np.ndindex(a.shape[:-2]) if a.size else ():
                lu[i], pivots[i] = self._scipy("linalg").lu_factor(a[i], check_finite=False)
        return lu, pivots + 1, self.first_true(lu.diagonal(0, -2, -1) == 0)

    def swap_rows(self, b: Array, pivots: Array, undo: bool) -> Array:
        """Swap each row in turn with the one that its pivot names, or with `undo` do so from the last."""
        swaps, m = self.to_host(pivots)[..., None] - 1, b.shape[-2]
        if swaps.shape[-2] > m or ((swaps < 0) | (swaps >= m)).any():
            raise ValueError(f"expected at most {m} pivots, each from 1 to {m}")
        order = np.broadcast_to(np.arange(m), (*swaps.shape[:-2], m)).copy()
        for row in range(swaps.shape[-2])[:: -1 if undo else 1]:
            taken = np.take_along_axis(order, swaps[..., row, :], -1)
            np.put_along_axis(order, swaps[..., row, :], order[..., row, None].copy(), -1)
            order[..., row, None] = taken
        b, order = self.xp.broadcast_arrays(b, self.from_host(order)[..., None])
        return self.xp.take_along_axis(b, order, -2)

    def lu_solve(self, lu: Array, pivots: Array, b: Array, adjoint: bool) -> Array:
        lu, b = (lu.swapaxes(-1, -2).conj(), b) if adjoint else (lu, self.swap_rows(b, pivots, False))
        x = self.solve_triangular(lu, self.solve_triangular(lu, b, False, not adjoint), True, adjoint)
        return self.swap_rows(x, pivots, True) if adjoint else x

    def reflectors(self, a: Array) -> tuple[Array, Array]:
        packed, scales = self.xp.linalg.qr(a, "raw")
        return packed.swapaxes(-1, -2), scales

    def qr(self, a: Array, complete: bool) -> tuple[Array, ...]:
        return tuple(self.xp.linalg.qr(a, "complete" if complete else "reduced"))

    def eigh(self, a: Array, vectors: bool) -> tuple[Array, ...]:
        """This and the next two take finite matrices that are not empty."""
        return *(self.xp.linalg.eigh(a) if vectors else (self.xp.linalg.eigvalsh(a), None)), self._successes(a)

    def eig(self, a: Array, vectors: bool) -> tuple[Array, ...]:
        values, v = (x.astype(np.promote_types(a.dtype, "F")) for x in self.xp.linalg.eig(a))
        return values, v if vectors else None, self._successes(a)

    def svd(self, a: Array, complete: bool, vectors: bool) -> tuple[Array, ...]:
        found = self.xp.linalg.svd(a, complete, vectors)
        return *(found if vectors else (None, found, None)), self._successes(a)

    def ldl_factor(self, *_arguments: Any) -> Any:
        raise NotImplementedError(f"not implemented on {self.kind}")

    ldl_solve = ldl_factor

    def fourier(
        self, x: Array, axes: Shape, kind: str, length: int, scale: float, mirrored: float, out: Array = None
    ) -> Array:
        """`scale` times the plain sums of "fft", "ifft", "rfft" or "irfft". The last of the axes has `length` points.

        In a real signal's half spectrum, the bins that also stand for their mirror images are weighed by `mirrored`.
        """
        fft, last, weights = self._scipy("fft"), axes[-1], scale
        if mirrored != 1:
            weights = self.xp.full((length // 2 + 1, *[1] * (x.ndim - last - 1)), scale, x.real.dtype)
            weights[1 : (length + 1) // 2] *= mirrored
        if kind != "irfft":
            norm = "forward" if kind == "ifft" else "backward"
            sums = getattr(fft, f"{kind}n" if axes[1:] else kind)(x, None, axes if axes[1:] else last, norm)
            return self.xp.multiply(sums, weights, out=sums if out is None else out)
        half = self.xp.multiply(x, weights, dtype=np.promote_types(x.dtype, "F"))
        half = fft.ifftn(half, axes=axes[:-1], norm="forward", overwrite_x=True) if axes[:-1] else half
        if self.xp is not np:  # cuFFT does not ignore the imaginary parts that a real signal cannot have
            half[along(last, slice(None, None, length if length % 2 else length // 2))].imag = 0
        signal = fft.irfft(half, length, last, "forward", overwrite_x=True)
        return signal if out is None else self.copy(signal, out=out)
