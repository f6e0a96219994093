"""Losses over classes in reference form. The classes lie along axis 1, and the labels lack that axis."""

from microtorch.backends.common.arrays import Array, narrow, widen
from microtorch.backends.common.reducing import channel_shape
from microtorch.backends.reference.reducing.reductions import Reductions


class Losses(Reductions):
    def check_labels(self, labels: Array, classes: int, ignore_index: int) -> None:
        wrong = labels[(labels != ignore_index) & ((labels < 0) | (labels >= classes))]
        if wrong.size:
            raise IndexError(f"target {wrong[0]} is out of bounds for {classes} classes")

    def cross_entropy(
        self, logits: Array, labels: Array, weight: Array, ignore_index: int, reduction: str, smoothing: float
    ) -> tuple[Array, Array]:
        """The loss, and its gradient in float32 at least."""
        xp, logs, shape = self.xp, self.softmax(widen(logits), 1, True), channel_shape(logits.shape)
        counts, places, weights, divisor = self._weighed(logs, labels, weight, ignore_index, reduction)
        shares = (places == xp.arange(shape[1]).reshape(shape)) * ((1 - smoothing) * weights)
        if smoothing and shape[1]:
            shares = shares + smoothing / shape[1] * (1 if weight is None else widen(weight).reshape(shape))
        losses = self.sum(xp.where(counts & (shares != 0), -shares * logs, 0), (1,), False)
        slope = xp.where(counts, (xp.exp(logs) * self.sum(shares, (1,), True) - shares) / divisor, 0)
        return narrow(self._reduced(losses, divisor, reduction), logits), slope

    def nll_loss(
        self, logs: Array, labels: Array, weight: Array, ignore_index: int, reduction: str
    ) -> tuple[Array, Array, Array]:
        """The loss, where along axis 1 its gradient is not zero, and what that is there.

        The gradient is in float32 at least, and so are losses that are not added up.
        """
        xp, wide = self.xp, widen(logs)
        counts, places, weights, divisor = self._weighed(wide, labels, weight, ignore_index, reduction)
        picked = xp.take_along_axis(wide, places, 1) if wide.size else weights
        loss = self._reduced(xp.where(counts, -weights * picked, 0).squeeze(1), divisor, reduction)
        slopes = xp.where(counts, -weights / divisor, 0).squeeze(1)
        return loss if reduction == "none" else narrow(loss, logs), places, slopes

    def _weighed(
        self, scores: Array, labels: Array, weight: Array, ignore_index: int, reduction: str
    ) -> tuple[Array, Array, Array, Array]:
        """Which labels count, the labels brought into range, and their weights, all with axis 1; and the divisor."""
        self.check_labels(labels, scores.shape[1], ignore_index)
        counts, places = (labels != ignore_index)[:, None], self.xp.clip(labels, 0, scores.shape[1] - 1)[:, None]
        weights = counts.astype(scores.dtype) if weight is None else widen(weight)[places] * counts
        divisor = self.sum(weights, tuple(range(weights.ndim)), False) if reduction == "mean" else 1
        return counts, places, weights, divisor

    def _reduced(self, losses: Array, divisor: Array, reduction: str) -> Array:
        return losses if reduction == "none" else self.div(self.sum(losses, tuple(range(losses.ndim)), False), divisor)
