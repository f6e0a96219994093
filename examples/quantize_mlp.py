"""Train a multilayer perceptron, quantise it in several ways, and report each one's size, accuracy and latency."""

import sys
import timeit
from pathlib import Path

from image_options import make_parser, set_up
from train_mlp import evaluate, make_model, train

import microtorch as torch
from microtorch import nn
from microtorch.quant import quantize_model

# The type of the weights, the size of their groups, and whether inputs are rounded to int8.
SCHEMES = [
    ("int8", None, False),
    ("int8", None, True),
    ("int4", 32, False),
    ("int4", 32, True),
    ("uint4", 32, False),
    ("float8_e4m3fn", None, False),
    ("float4_e2m1", 32, False),
]
BATCH_SIZES = (1, 128)


@torch.no_grad()
def microseconds(model: nn.Module, images: torch.Tensor) -> float:
    """The best time for one batch, with its scores brought to the CPU."""
    return min(timeit.repeat(lambda: model(images).cpu(), number=20, repeat=15)) / 20 * 1e6


def report(name: str, model: nn.Module, path: Path, images: torch.Tensor, labels: torch.Tensor) -> None:
    latencies = "".join(f"{microseconds(model, images[:size]):16.1f}" for size in BATCH_SIZES)
    print(f"{name:30}{path.stat().st_size / 1000:8.0f}{evaluate(model, images, labels)[1]:10.4f}{latencies}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("out/quantize_mlp"), help="the folder to save the models in (%(default)s)"
    )
    args = parser.parse_args()
    data, classes = set_up(args)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"cannot make the folder: {error}")

    sizes = data[0][0].numel(), classes
    model = make_model(*sizes).to(args.device)
    train(model, data, args.epochs)

    print(f"{'weights':30}{'kB':>8}{'accuracy':>10}" + "".join(f"{f'us, batch {size}':>16}" for size in BATCH_SIZES))
    torch.save(model.state_dict(), args.out / "float32.safetensors")
    report("float32", model, args.out / "float32.safetensors", *data[2:])
    for dtype, group_size, quantize_inputs in SCHEMES:
        path = args.out / f"{dtype}.safetensors"
        torch.save(quantize_model(model, dtype, group_size).state_dict(), path)
        # What is measured is what a user would deploy: a fresh model of the same kind, loaded from the file.
        loaded = quantize_model(make_model(*sizes), dtype, group_size, quantize_inputs=quantize_inputs)
        loaded.load_state_dict(torch.load(path))
        name = dtype + (f" by {group_size}" if group_size else "") + (", int8 inputs" if quantize_inputs else "")
        report(name, loaded.to(args.device), path, *data[2:])
    print(f"models saved in {args.out}")


if __name__ == "__main__":
    main()
