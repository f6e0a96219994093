"""Dividing a data set among the ranks."""

from collections.abc import Iterator, Sized

import numpy as np

from microtorch.distributed import get_rank, get_world_size
from microtorch.ops.making.sampling import Generator, follows_pytorch
from microtorch.utils.data.sampler import Sampler, count_batches, each_index, pytorch_order


class DistributedSampler(Sampler[int]):
    """This rank's share of the indices: every `num_replicas`-th of an order that all ranks agree on.

    Call `set_epoch` before each pass for a new order. Shares are equal: the first indices come again to fill them,
    or with `drop_last` the last are left out.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = get_world_size() if num_replicas is None else num_replicas
        self.rank = get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"DistributedSampler: invalid rank {self.rank} among {self.num_replicas} replicas")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        size = len(self.dataset)
        places = (self.rank + self.num_replicas * np.arange(len(self))) % max(size, 1)
        if self.shuffle and follows_pytorch():
            return each_index(pytorch_order(size, Generator().manual_seed(self.seed + self.epoch))[places])
        source = np.random.Generator(np.random.SFC64([self.seed % 2**64, self.epoch]))
        return each_index(source.permutation(size)[places] if self.shuffle else places)

    def __len__(self) -> int:
        return count_batches(len(self.dataset), self.num_replicas, self.drop_last)
