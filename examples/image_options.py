"""The options that the image classifiers share, and the tensors that those options ask for."""

import argparse
import sys
from pathlib import Path

from datasets import load_digits, load_idx_folder

import microtorch as torch


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_parser(description: str, epochs: int | None = None, needs_data: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    folder = "a folder of IDX files, gzipped or not" + ("" if needs_data else "; default: scikit-learn's digits")
    parser.add_argument("--data", type=Path, required=needs_data, help=folder)
    parser.add_argument("--epochs", type=positive, default=epochs, help=f"default: {epochs or '40, or 12 with --data'}")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the random numbers (%(default)s)")
    return parser


def set_up(args: argparse.Namespace) -> tuple[list[torch.Tensor], int]:
    """Seed the run and settle its epochs. Return the data, with images of one channel, and the number of classes."""
    try:
        train_x, train_y, test_x, test_y = load_idx_folder(args.data) if args.data else load_digits()
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read the data: {error}")
    torch.manual_seed(args.seed)
    args.epochs = args.epochs or (12 if args.data else 40)
    data = [torch.from_numpy(array).to(args.device) for array in (train_x[:, None], train_y, test_x[:, None], test_y)]
    return data, int(max(train_y.max(), test_y.max())) + 1
