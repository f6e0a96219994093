"""Train the CNN on Fashion-MNIST's IDX files, with each batch divided among the ranks.

    mpiexec -n 2 python examples/train_distributed.py --data DIR

After each epoch it saves a checkpoint, from which --resume goes on with any number of ranks.
--device cuda gives each rank on a host a GPU of its own.
"""

import argparse
import os
import sys
from pathlib import Path

from image_options import make_parser, positive, set_up
from train_cnn import accuracy, make_model

import microtorch as torch
import microtorch.distributed as dist
from microtorch import nn
from microtorch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(model: nn.Module, data: list[torch.Tensor], args: argparse.Namespace) -> None:
    images, labels, test_images, test_labels = data
    sampler = DistributedSampler(images, seed=args.seed, drop_last=True)
    share = args.batch_size // dist.get_world_size()
    loader = DataLoader(TensorDataset(images, labels), share, sampler=sampler, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, args.epochs * len(loader), anneal_strategy="linear")
    parts, done = {"model": model, "optimizer": optimizer, "schedule": schedule}, 0
    if args.resume:
        checkpoint = torch.load(args.checkpoint, map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        if schedule.total_steps != args.epochs * len(loader):
            sys.exit("--resume needs the data, --epochs and --batch-size that the run began with")
        done = checkpoint["epoch"]

    shared = nn.parallel.DistributedDataParallel(model)
    for epoch in range(done + 1, args.epochs + 1):
        shared.train()
        sampler.set_epoch(epoch)
        total = images.new_zeros(())
        for inputs, targets in loader:
            loss = nn.functional.cross_entropy(shared(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        dist.all_reduce(total, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
            torch.save({"epoch": epoch} | {name: part.state_dict() for name, part in parts.items()}, args.checkpoint)
            score = accuracy(model, test_images, test_labels)
            print(f"epoch {epoch}: train loss {total.item() / len(loader):.4f}, test accuracy {score:.4f}", flush=True)


def main() -> None:
    parser = make_parser(__doc__, epochs=3, needs_data=True)
    parser.add_argument("--batch-size", type=positive, default=64, help="of all ranks together (%(default)s)")
    parser.add_argument(
        "--checkpoint",
        type=Path,
        default=Path("out/distributed.safetensors"),
        help="written after each epoch (%(default)s)",
    )
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    args = parser.parse_args()
    dist.init_process_group()
    if args.batch_size % dist.get_world_size():
        parser.error("the number of ranks must divide --batch-size")
    if args.device == "cuda":
        args.device = f"cuda:{os.environ['LOCAL_RANK']}"
    data, classes = set_up(args)
    train(make_model(*data[0].shape[2:], classes).to(args.device), data, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
