"""A Fourier neural operator learns to advance Burgers' equation, u_t + u u_x = nu u_xx, on a circle.

It trains on 64 points, and is also tested on 256: its weights belong to frequencies, and not to a grid.
"""

import argparse

import microtorch as torch
from microtorch import nn

VISCOSITY, TIME = 0.1, 1.0


def solutions(count: int, points: int = 256) -> tuple[torch.Tensor, torch.Tensor]:
    """Random waves, and what becomes of them. Cole and Hopf's substitution turns the equation into that of heat."""
    k = torch.fft.rfftfreq(points, 1 / points, dtype=torch.float64)
    potential = torch.fft.irfft(0.4 * torch.randn(count, len(k), dtype=torch.complex128) / (1 + k**3), norm="forward")
    heat = torch.fft.rfft(torch.exp(-potential / (2 * VISCOSITY))) * torch.exp(-VISCOSITY * k**2 * TIME)
    start = torch.fft.irfft(1j * k * torch.fft.rfft(potential))
    end = -2 * VISCOSITY * torch.fft.irfft(1j * k * heat) / torch.fft.irfft(heat)
    return start.float().unsqueeze(1), end.float().unsqueeze(1)


class FourierLayer(nn.Module):
    """Mixes the channels of each low frequency by a matrix of its own, and those of each point by a shared one."""

    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width, modes, dtype=torch.cfloat) / width)
        self.pointwise = nn.Conv1d(width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        low = torch.fft.rfft(x)[..., : self.weight.shape[-1]]
        mixed = torch.fft.irfft(torch.einsum("bik,iok->bok", low, self.weight), x.shape[-1])
        return nn.functional.gelu(mixed + self.pointwise(x))


def relative_error(model: nn.Module, start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    return ((model(start) - end).norm(dim=-1) / end.norm(dim=-1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40, help="over 1,024 waves (%(default)s)")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (%(default)s)")
    args = parser.parse_args()

    torch.manual_seed(0)
    start, end = (each[..., ::4].to(args.device) for each in solutions(1024))
    model = nn.Sequential(nn.Conv1d(1, 16, 1), *(FourierLayer(16, 12) for _ in range(3)), nn.Conv1d(16, 1, 1))
    optimizer = torch.optim.Adam(model.to(args.device).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=args.epochs * 32)
    for epoch in range(args.epochs):
        for batch in torch.randperm(1024, device=args.device).split(32):
            optimizer.zero_grad()
            loss = relative_error(model, start[batch], end[batch])
            loss.backward()
            optimizer.step()
            schedule.step()
        if epoch % 10 == 0:
            print(f"epoch {epoch:3}  relative error {loss.item():.4f}")

    start, end = (each.to(args.device) for each in solutions(256))
    with torch.no_grad():
        print(f"new waves: error of leaving them as they are {relative_error(nn.Identity(), start, end).item():.4f}")
        for step in (4, 1):
            error = relative_error(model, start[..., ::step], end[..., ::step])
            print(f"new waves: error on {256 // step} points {error.item():.4f}")


if __name__ == "__main__":
    main()
