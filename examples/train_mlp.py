"""Train a multilayer perceptron on scikit-learn's digits, or with --data on Fashion-MNIST's IDX files."""

import math
import time
from pathlib import Path

from image_options import make_parser, set_up
from matplotlib.figure import Figure
from tqdm import tqdm

import microtorch as torch
from microtorch import nn


def make_model(pixels: int = 784, classes: int = 10) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(pixels, 256), nn.ReLU()),
        *(nn.Linear(256, 128), nn.ReLU()),
        *(nn.Linear(128, 100), nn.ReLU()),
        nn.Linear(100, classes),
    )


@torch.no_grad()
def evaluate(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> tuple[float, float]:
    """The loss and the accuracy."""
    scores = model.eval()(images)
    return nn.functional.cross_entropy(scores, labels).item(), (scores.argmax(1) == labels).float().mean().item()


def train(model: nn.Module, data: list[torch.Tensor], epochs: int, batch_size: int = 128) -> dict[str, list[float]]:
    """AdamW, with a learning rate that falls along a cosine. Returns the curves, a point an epoch."""
    images, labels, test_images, test_labels = data
    optimizer = torch.optim.AdamW(model.parameters())
    curves: dict[str, list[float]] = {"train loss": [], "held-out loss": [], "held-out accuracy": []}
    progress = tqdm(range(epochs), unit="epoch")
    for epoch in progress:
        model.train()
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * epoch / epochs))
        total = images.new_zeros(())
        for batch in torch.randperm(len(images), device=images.device).split(batch_size):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(batch)
        figures = total.item() / len(images), *evaluate(model, test_images, test_labels)
        for curve, figure in zip(curves.values(), figures):
            curve.append(figure)
        progress.set_postfix(loss=f"{figures[0]:.4f}", accuracy=f"{figures[2]:.4f}")
    return curves


def plot(curves: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    losses, accuracy = figure.subplots(1, 2)
    for name, curve in curves.items():
        axes = accuracy if "accuracy" in name else losses
        axes.plot(range(1, len(curve) + 1), curve, ".-", label=name)
        axes.set(xlabel="epoch", ylabel=name.split()[-1])
        axes.locator_params("x", integer=True)
        axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--plot", type=Path, default=Path("out/train_mlp.png"), help="where to draw the result (%(default)s)"
    )
    args = parser.parse_args()
    data, classes = set_up(args)
    model = make_model(data[0][0].numel(), classes).to(args.device)
    start = time.perf_counter()
    curves = train(model, data, args.epochs)
    print(f"held-out accuracy {curves['held-out accuracy'][-1]:.4f} after {time.perf_counter() - start:.1f} s")
    plot(curves, args.plot)
    print(f"curves saved in {args.plot}")


if __name__ == "__main__":
    main()
