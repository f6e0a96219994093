"""A physics-informed network solves the damped oscillator u'' + 2 d u' + w^2 u = 0, with u(0) = 1 and u'(0) = 0.

It sees no data, only the equation. The result is compared with the exact solution.
"""

import argparse
import math
from pathlib import Path

from matplotlib.figure import Figure

import microtorch as torch
from microtorch import nn

DAMPING, FREQUENCY = 1.0, 10.0  # d and w


def exact(t: torch.Tensor) -> torch.Tensor:
    ringing = math.sqrt(FREQUENCY**2 - DAMPING**2)
    return torch.exp(-DAMPING * t) * (torch.cos(ringing * t) + DAMPING / ringing * torch.sin(ringing * t))


class Solution(nn.Module):
    """`1 + tanh(w t)^2 * network(t)` meets both initial conditions by construction."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )

    def forward(self, t: torch.Tensor) -> torch.Tensor:
        return 1 + (FREQUENCY * t).tanh() ** 2 * self.network(8 * t - 4)


def residual(model: nn.Module, t: torch.Tensor) -> torch.Tensor:
    """The mean square of what the equation leaves over. It holds second derivatives, so `backward` takes a third."""
    u = model(t)
    (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), t, create_graph=True)
    return (((curvature + 2 * DAMPING * slope) / FREQUENCY**2 + u) ** 2).mean()


def train(model: nn.Module, t: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)

    @torch.capture  # a step is a great many small ops, so most of its time would go to Python
    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = residual(model, t)
        loss.backward(inputs=list(model.parameters()))
        optimizer.step()
        return loss

    for number in range(steps):
        loss = step()
        schedule.step()
        if number % 500 == 0 or number == steps - 1:
            print(f"step {number:5}  residual {loss.item():.2e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="of training (%(default)s)")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (%(default)s)")
    parser.add_argument(
        "--plot", type=Path, default=Path("out/train_pinn.png"), help="where to draw the result (%(default)s)"
    )
    args = parser.parse_args()

    torch.manual_seed(0)
    model = Solution().to(args.device)
    train(model, torch.linspace(0, 1, 64, device=args.device).unsqueeze(1).requires_grad_(), args.steps)
    with torch.no_grad():
        t = torch.linspace(0, 1, 501).unsqueeze(1)
        learned = model(t.to(args.device)).cpu()
    print(f"largest error against the exact solution {(learned - exact(t)).abs().max().item():.5f}")

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(t.numpy(), exact(t).numpy(), label="exact", linewidth=4, alpha=0.4)
    axes.plot(t.numpy(), learned.numpy(), "--", label="network")
    axes.set(xlabel="t", ylabel="u")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=120)
    print(f"plot saved in {args.plot}")


if __name__ == "__main__":
    main()
