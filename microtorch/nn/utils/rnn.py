"""Batches of sequences of different lengths: padded to one length, or packed for a recurrent layer."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from microtorch.core.tensor import Tensor, describe
from microtorch.ops.making.creation import tensor
from microtorch.ops.making.sampling import follows_pytorch
from microtorch.ops.moving.joining import cat

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence", "unpack_sequence",
    "unpad_sequence",
]  # fmt: skip

Lengths = Tensor | Sequence[int]


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Fields):
    """Sequences without padding. `data` has the first step of each, longest first, then each second step, and so on.

    `batch_sizes`, which stays on the CPU, counts the sequences at each step. `sorted_indices` gives their places in
    the original batch, and `unsorted_indices` is its inverse.
    """

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = sorted_indices.argsort()
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Convert the data as `Tensor.to` does. The indices follow it to its device."""
        data = self.data.to(*args, **kwargs)
        return type(self)(data, self.batch_sizes, *(None if x is None else x.to(data.device) for x in self[2:]))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")


def step_sizes(op: str, sequence: PackedSequence) -> list[int]:
    """`batch_sizes` as a list, checked against the data."""
    sizes = sequence.batch_sizes.tolist()
    if not sizes or sizes != sorted(sizes, reverse=True) or sizes[-1] < 0 or sum(sizes) != len(sequence.data):
        raise RuntimeError(f"{op}: batch_sizes must not increase, and must count the rows of {describe(sequence.data)}")
    return sizes


def _spread(data: Tensor, places: Sequence[np.ndarray], shape: Sequence[int], padding_value: float) -> Tensor:
    """Put each row of `data` at its place in two new leading dimensions."""
    padded = data.new_full((*shape, *data.shape[1:]), padding_value)
    padded[tuple(places)] = data
    return padded


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stack tensors of shape `(length, *)` as `(longest, batch, *)`, or with `batch_first` `(batch, longest, *)`."""
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"pad_sequence: padding_side must be 'left' or 'right', not {padding_side!r}")
    sequences = list(sequences)
    if not sequences:
        raise RuntimeError("pad_sequence: got no sequences")
    lengths = np.array([len(sequence) for sequence in sequences])
    present = np.arange(lengths.max()) < lengths[:, None]
    present = present[:, ::-1] if padding_side == "left" else present
    order, data = 1 if batch_first else -1, cat([sequence.to(sequences[0].dtype) for sequence in sequences])
    return _spread(data, present.nonzero()[::order], present.shape[::order], padding_value)


def unpad_sequence(padded_sequences: Tensor, lengths: Lengths, batch_first: bool = False) -> list[Tensor]:
    """Undo `pad_sequence`."""
    return [x[:n] for x, n in zip(padded_sequences.unbind(0 if batch_first else 1), lengths, strict=True)]


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    """The order in which sequences are packed, which decides where the masks of a recurrent layer's dropout land.

    PyTorch's sort is not stable: it is a quicksort that leaves runs of up to 16 to an insertion sort. With its random
    numbers we make the same partitions first, so that equal lengths end in the same order.
    """
    if not follows_pytorch():
        return np.argsort(-lengths, kind="stable")
    order, sizes, runs = list(range(len(lengths))), lengths.tolist(), [(0, len(lengths))]
    while runs:
        start, stop = runs.pop()
        if stop - start > 16:
            cut = _partition(order, sizes, start, stop)
            runs += [(start, cut), (cut, stop)]
    return np.array(order)[np.argsort(-lengths[order], kind="stable")]


def _partition(order: list[int], sizes: list[int], start: int, stop: int) -> int:
    """Hoare's partition of a run of `order`, around the median of three sizes. Return where the smaller ones begin."""
    a, b, c = start + 1, (start + stop) // 2, stop - 1
    x, y, z = (sizes[order[place]] for place in (a, b, c))
    median = (b if y > z else c if x > z else a) if x > y else (a if x > z else c if y > z else b)
    order[start], order[median] = order[median], order[start]
    pivot, left, right = sizes[order[start]], start, stop
    while True:
        left = next(place for place in range(left + 1, stop) if sizes[order[place]] <= pivot)
        right = next(place for place in reversed(range(start, right)) if sizes[order[place]] >= pivot)
        if left >= right:
            return left
        order[left], order[right] = order[right], order[left]


def pack_padded_sequence(
    input: Tensor, lengths: Lengths, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack the first `lengths` steps of each sequence. With `enforce_sorted`, the longest must come first already."""
    op = "pack_padded_sequence"
    counts = np.array(lengths.tolist() if isinstance(lengths, Tensor) else lengths, np.int64)
    steps = input.transpose(0, 1) if batch_first else input
    if not input.numel() or input.ndim < 2 or counts.shape != steps.shape[1:2]:
        raise RuntimeError(f"{op}: expected a length for each sequence of {describe(input)}, got {counts.size}")
    if not 0 < counts.min() <= counts.max() <= len(steps):
        raise RuntimeError(f"{op}: lengths must be from 1 to {len(steps)}, got {counts.min()} to {counts.max()}")
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise RuntimeError(f"{op}: lengths must be sorted in decreasing order; or pass enforce_sorted=False")
    order = np.arange(len(counts)) if enforce_sorted else _longest_first(counts)
    step, rank = (np.arange(counts.max())[:, None] < counts[order]).nonzero()
    sorted_indices = None if enforce_sorted else tensor(order, device=input.device)
    return PackedSequence(steps[step, order[rank]], tensor(np.bincount(step), device="cpu"), sorted_indices)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Undo `pack_padded_sequence`: return the padded batch, in its original order, and the lengths."""
    sizes = np.array(step_sizes("pad_packed_sequence", sequence))
    if total_length is not None and total_length < len(sizes):
        raise ValueError(f"pad_packed_sequence: total_length is {total_length}, but a sequence has {len(sizes)} steps")
    step, place = (np.arange(sizes[0]) < sizes[:, None]).nonzero()
    if sequence.sorted_indices is not None:
        place = sequence.sorted_indices.cpu().numpy()[place]
    if batch_first and sequence.sorted_indices is None and follows_pytorch():
        # PyTorch's result then has its steps outermost in memory, and a later dropout draws in that order.
        padded, lengths = pad_packed_sequence(sequence, False, padding_value, total_length)
        return padded.transpose(0, 1), lengths
    order, shape = -1 if batch_first else 1, (total_length or len(sizes), int(sizes[0]))
    padded = _spread(sequence.data, (step, place)[::order], shape[::order], padding_value)
    return padded, tensor(np.bincount(place, minlength=sizes[0]), device="cpu")


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of tensors of shape `(length, *)`."""
    return pack_padded_sequence(pad_sequence(sequences), [len(x) for x in sequences], enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Undo `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
