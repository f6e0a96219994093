"""Fit a neural ODE to a spiral by the adjoint method, and solve the spiral with several methods."""

import torch
from material import show
from torch import nn
from torchdiffeq import odeint, odeint_adjoint


def spiral(t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return y**3 @ torch.tensor([[-0.1, 2.0], [-2.0, -0.1]])


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))

    def forward(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.net(y**3)


torch.manual_seed(0)
start, times = torch.tensor([[2.0, 0.0]]), torch.linspace(0, 5, 200)
for method in "rk4", "explicit_adams", "dopri8", "dopri5":
    path = odeint(spiral, start / 2, times, method=method, rtol=1e-6, atol=1e-8)
    show(method, path[-1])
field = Field()
optimizer = torch.optim.RMSprop(field.parameters(), 1e-3)
for step in range(60):
    first = torch.randint(190, (20,))
    wanted = torch.stack([path[first + i] for i in range(10)])
    loss = (odeint_adjoint(field, path[first], times[:10], rtol=1e-5, atol=1e-7) - wanted).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        show(f"step {step}", loss)
