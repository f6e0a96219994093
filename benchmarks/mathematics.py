"""Training steps that rest on `linalg` and `fft`. Usage: python mathematics.py [train/gp train/fno]"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from harness import main
from products import normal
from training import Problem, training


def gaussian_process(points: int, features: int, dtype: str, tasks: tuple[int, ...] = ()) -> Problem:
    """The exact marginal likelihood, under a squared-exponential kernel with a length scale for each feature."""

    def problem(t: Any) -> tuple[Any, Callable[[], Any]]:
        model = t.nn.ParameterList([t.zeros(size) for size in (features, 1, 1)]).to(getattr(t, dtype))
        x, y = (t.from_numpy(normal((*tasks, points, size), seed, dtype)) for seed, size in ((0, features), (99, 1)))
        eye = t.eye(points, dtype=x.dtype)

        def loss() -> Any:
            lengths, height, noise = (each.exp() for each in model)
            z = x / lengths
            squares = z.square().sum(-1, keepdim=True)
            kernel = height * t.exp(-0.5 * (squares + squares.mT - 2 * z @ z.mT))
            factor = t.linalg.cholesky(kernel + noise * eye)
            fit = (y * t.cholesky_solve(y, factor)).sum()
            return (fit / 2 + factor.diagonal(0, -2, -1).log().sum()) / points

        return model, loss

    return problem


def fourier_operator(grid: tuple[int, ...], width: int, modes: int, batch: int) -> Problem:
    """Four Fourier layers between pointwise ones, in one dimension or two."""
    dims, axes = tuple(range(-len(grid), 0)), "xy"[: len(grid)]
    corners = [()] if len(grid) == 1 else [(slice(modes),), (slice(-modes, None),)]

    def problem(t: Any) -> tuple[Any, Callable[[], Any]]:
        nn = t.nn
        pointwise = getattr(nn, f"Conv{len(grid)}d")

        class Layer(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.weights = nn.ParameterList([t.zeros(width, width, *[modes] * len(grid), 2) for _ in corners])
                self.bypass = pointwise(width, width, 1)

            def forward(self, x: Any) -> Any:
                spectrum = t.fft.rfftn(x, dim=dims)
                mixed = t.zeros_like(spectrum)
                for corner, weight in zip(corners, self.weights):
                    kept = (..., *corner, slice(modes))
                    mixed[kept] = t.einsum(f"bi{axes},io{axes}->bo{axes}", spectrum[kept], t.view_as_complex(weight))
                return nn.functional.gelu(t.fft.irfftn(mixed, grid, dims) + self.bypass(x))

        head = [pointwise(width, 128, 1), nn.GELU(), pointwise(128, 1, 1)]
        model = nn.Sequential(pointwise(3, width, 1), *(Layer() for _ in range(4)), *head)
        x, y = (t.from_numpy(normal((batch, size, *grid), seed)) for seed, size in ((0, 3), (99, 1)))
        return model, lambda: nn.functional.mse_loss(model(x), y)

    return problem


CASES = [
    training("gp-128", 1.3, gaussian_process(128, 4, "float32")),
    training("gp-1024", 1.3, gaussian_process(1024, 8, "float32")),
    training("gp-512-f64", 1.3, gaussian_process(512, 8, "float64")),
    training("gp-batch", 1.3, gaussian_process(64, 4, "float32", (64,))),
    training("fno-1d", 1.3, fourier_operator((1024,), width=64, modes=16, batch=20)),
    training("fno-2d", 1.3, fourier_operator((64, 64), width=32, modes=12, batch=16)),
]

if __name__ == "__main__":
    sys.exit(main(CASES))
