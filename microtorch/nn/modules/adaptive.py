"""A softmax over very many classes, of which the rare ones share small layers (Grave and others, 2017)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.tensor import Tensor, describe
from microtorch.nn.modules.containers import ModuleList, Sequential
from microtorch.nn.modules.linear import Linear
from microtorch.nn.modules.module import Module
from microtorch.ops.elementwise.pointwise import require
from microtorch.ops.moving.joining import cat
from microtorch.ops.reducing.losses import cross_entropy

__all__ = ["AdaptiveLogSoftmaxWithLoss"]


class OutputAndLoss(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """Classes come commonest first, and `cutoffs` divide them. The `head` scores the first group and each other group
    as a whole. Each of those has a `tail`, which is `div_value` times narrower than the one before.
    """

    def __init__(
        self, in_features: int, n_classes: int, cutoffs: Sequence[int], div_value: float = 4.0, head_bias: bool = False,
        device: DeviceLike = None, dtype: dtypes.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, [*cutoffs, n_classes]
        if not len(cutoffs) or any(low >= high for low, high in pairwise([0, *self.cutoffs])):
            raise ValueError(f"AdaptiveLogSoftmaxWithLoss: cutoffs must rise between 0 and {n_classes}, got {cutoffs}")
        self.div_value, self.head_bias, self.shortlist_size = div_value, head_bias, cutoffs[0]
        self.head, self.tail = Linear(in_features, cutoffs[0] + len(cutoffs), head_bias, device, dtype), ModuleList()
        for number, (low, high) in enumerate(pairwise(self.cutoffs), 1):
            sizes = in_features, int(in_features // div_value**number), high - low
            self.tail.append(Sequential(*(Linear(*pair, False, device, dtype) for pair in pairwise(sizes))))

    def reset_parameters(self) -> None:
        for layer in (self.head, *(layer for pair in self.tail for layer in pair.children())):
            layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> OutputAndLoss:
        """Return the log-probability of each label, and minus their mean."""
        op = "AdaptiveLogSoftmaxWithLoss"
        if target_.ndim > 1 or not input_.ndim or target_._shape != input_._shape[:-1]:
            raise RuntimeError(f"{op}: expected a label for each row of {describe(input_)}, got {describe(target_)}")
        rows, labels = input_.reshape(target_.numel(), input_._shape[-1]), target_.flatten()
        require(op, (labels >= 0) & (labels < self.n_classes), f"labels below {self.n_classes}")
        in_head, losses = labels, rows.new_zeros(len(rows))
        for number, (tail, (low, high)) in enumerate(zip(self.tail, pairwise(self.cutoffs))):
            if len(members := ((labels >= low) & (labels < high)).nonzero().squeeze(1)):
                within = cross_entropy(tail(rows[members]), labels[members] - low, reduction="none")
                losses = losses.index_copy(0, members, within)
                in_head = in_head.index_fill(0, members, self.shortlist_size + number)
        losses = losses + cross_entropy(self.head(rows), in_head, reduction="none")
        return OutputAndLoss(-losses.view(target_._shape), losses.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """Return the log-probability of every class."""
        first, *groups = self.head(input).log_softmax(-1).split([self.shortlist_size] + [1] * len(self.tail), -1)
        return cat([first, *(tail(input).log_softmax(-1) + group for tail, group in zip(self.tail, groups))], -1)

    def predict(self, input: Tensor) -> Tensor:
        """Return the likeliest class."""
        return self.log_prob(input).argmax(-1)
