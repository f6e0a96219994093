"""Train a character-level GPT on a text file, such as Tiny Shakespeare, and print a sample of its writing."""

import argparse
import math
import sys
import time
from pathlib import Path

from tqdm import tqdm

import microtorch as torch
from microtorch import nn
from microtorch.nn import functional

CONTEXT = 64
WARMUP_STEPS, PEAK_RATE, FINAL_RATE = 100, 2e-3, 1e-4


class Block(nn.Module):
    """Causal self-attention, then a perceptron. Each reads a normalised copy of the stream, and adds to it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.project = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.norm(x)).chunk(3, dim=2)
        q, k, v = (part.view(*x.shape[:2], self.heads, -1).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class GPT(nn.Module):
    """From tokens `(batch, length)` to scores for each next token, `(batch, length, vocabulary)`."""

    def __init__(
        self, vocabulary: int, depth: int = 4, heads: int = 4, width: int = 128, context: int = CONTEXT
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:  # those that add to the stream start smaller, so that depth does not swell it
                adds = name.endswith(("project.weight", "mlp.3.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * depth if adds else 1))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))

    @torch.no_grad()
    def generate(self, tokens: torch.Tensor, count: int, temperature: float = 0.8) -> torch.Tensor:
        """Continue each row of `tokens` by `count` more."""
        for _ in range(count):
            chances = (self(tokens[:, -self.context :])[:, -1] / temperature).softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(chances, 1)], dim=1)
        return tokens


def load_text(path: Path) -> tuple[list[str], torch.Tensor, torch.Tensor]:
    """The alphabet, and the tokens of the first 90% of the text and of the rest."""
    text = path.read_text(encoding="utf-8")
    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    tokens, cut = torch.tensor([numbers[character] for character in text]), len(text) * 9 // 10
    return alphabet, tokens[:cut], tokens[cut:]


def loss_at(model: GPT, tokens: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """The mean loss on the windows of text that begin at `starts`."""
    windows = tokens[starts[:, None] + torch.arange(model.context + 1, device=tokens.device)]
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: GPT, tokens: torch.Tensor) -> float:
    """The mean loss on all of a text, cut into windows."""
    starts = torch.arange(0, len(tokens) - model.context, model.context, device=tokens.device)
    return sum(loss_at(model, tokens, batch).item() * len(batch) for batch in starts.split(32)) / len(starts)


def learning_rate(step: int, steps: int) -> float:
    """A linear warm-up, then half a cosine."""
    if step < WARMUP_STEPS:
        return PEAK_RATE * (step + 1) / WARMUP_STEPS
    done = (step - WARMUP_STEPS) / max(1, steps - WARMUP_STEPS)
    return FINAL_RATE + (PEAK_RATE - FINAL_RATE) * (1 + math.cos(math.pi * done)) / 2


def train(model: GPT, tokens: torch.Tensor, steps: int = 2000, batch_size: int = 12) -> None:
    """AdamW on random windows, with clipped gradients. Only matrices decay."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1.0, betas=(0.9, 0.99))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate(step, steps))
    progress = tqdm(range(steps), unit="step")
    for step in progress:
        loss = loss_at(model, tokens, torch.randint(len(tokens) - model.context, (batch_size,), device=tokens.device))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if step % 20 == 0:
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=2000, help="of training (%(default)s)")
    parser.add_argument("--sample", type=int, default=400, help="characters to write at the end (%(default)s)")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the random numbers (%(default)s)")
    args = parser.parse_args()
    try:
        alphabet, training, validation = load_text(args.data)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read the data: {error}")
    if len(validation) <= CONTEXT:
        sys.exit(f"{args.data} is too short: its last tenth must have more than {CONTEXT} characters")

    torch.manual_seed(args.seed)
    model = GPT(len(alphabet)).to(args.device)
    training, validation = training.to(args.device), validation.to(args.device)
    start = time.perf_counter()
    train(model, training, args.steps)
    print(f"validation loss {evaluate(model, validation):.4f} after {time.perf_counter() - start:.1f} s\n")
    print("".join(alphabet[token] for token in model.generate(training[None, :1], args.sample)[0].tolist()))


if __name__ == "__main__":
    main()
