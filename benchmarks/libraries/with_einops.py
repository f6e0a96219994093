"""Train a small mixer of patches, written with einops' layers and functions, on digits."""

import torch
from einops import einsum, pack, rearrange, reduce, repeat, unpack
from einops.layers.torch import EinMix, Rearrange, Reduce
from material import digits, show
from torch import nn


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.token = nn.Linear(width, 3 * width), nn.Parameter(torch.randn(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens, shapes = pack([repeat(self.token, "d -> b d", b=len(x)), x], "b * d")
        q, k, v = rearrange(self.project(tokens), "b n (three h d) -> three b h n d", three=3, h=4)
        weights = (einsum(q, k, "b h i d, b h j d -> b h i j") / 8**0.5).softmax(-1)
        summary, mixed = unpack(rearrange(weights @ v, "b h n d -> b n (h d)"), shapes, "b * d")
        return x + mixed + summary[:, None]


torch.manual_seed(0)
images, labels = map(torch.from_numpy, digits())
model = nn.Sequential(
    Rearrange("b (h p w q) -> b (h w) (p q)", h=4, p=2, q=2),
    EinMix("b n c -> b n d", weight_shape="n c d", bias_shape="n d", n=16, c=4, d=32),
    nn.GELU(),
    Attention(32),
    Reduce("b n d -> b d", "mean"),
    nn.Linear(32, 10),
)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for epoch in range(5):
    for batch in torch.randperm(len(images)).split(64):
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    show(f"epoch {epoch}", loss)
show("brightest", reduce(images[:2], "b (h p w q) -> b h w", "max", h=2, p=4, q=4))
