"""Train a network of two convolutions with pooling on Fashion-MNIST's IDX files (Xiao, Rasul and Vollgraf, 2017)."""

import time

from image_options import make_parser, set_up
from tqdm import tqdm

import microtorch as torch
from microtorch import nn


def make_model(height: int = 28, width: int = 28, classes: int = 10) -> nn.Module:
    """Takes images shaped (count, 1, height, width). Pooling before the norm leaves it a quarter of the work."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU()),
        nn.Flatten(),
        *(nn.Linear(64 * (height // 4) * (width // 4), 128), nn.ReLU()),
        nn.Linear(128, classes),
    )


@torch.no_grad()
def accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    model.eval()
    guesses = torch.cat([model(batch).argmax(1) for batch in images.split(256)])
    return (guesses == labels).float().mean().item()


def train(model: nn.Module, data: list[torch.Tensor], epochs: int, batch_size: int = 64) -> None:
    """AdamW, with a learning rate that rises and falls once."""
    images, labels, test_images, test_labels = data
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    for epoch in range(1, epochs + 1):
        model.train()
        total = images.new_zeros(())
        batches = torch.randperm(len(images), device=images.device).split(batch_size)
        for step, batch in enumerate(tqdm(batches, f"epoch {epoch}", leave=False, disable=None)):
            done = (epoch - 1 + (step + 0.5) / len(batches)) / epochs
            optimizer.param_groups[0]["lr"] = 3e-3 * min(done / 0.2, (1 - done) / 0.8)
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(batch)
        score = accuracy(model, test_images, test_labels)
        print(f"epoch {epoch}: train loss {total.item() / len(images):.4f}, test accuracy {score:.4f}", flush=True)


def main() -> None:
    args = make_parser(__doc__, epochs=2, needs_data=True).parse_args()
    data, classes = set_up(args)
    model = make_model(*data[0].shape[2:], classes).to(args.device)
    start = time.perf_counter()
    train(model, data, args.epochs)
    print(f"trained in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
