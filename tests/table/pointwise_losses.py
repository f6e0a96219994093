import numpy as np
from scipy import special

from table.losses import LABELS, REDUCTIONS, WEIGHTS, WITH_IGNORED, reduced
from table.row import Row, call, x


def probabilities(*shape):
    return x(*shape, low=0.05, high=0.95)


def each_reduction(*args, **options):
    return [call(*args, **options, reduction=reduction) for reduction in REDUCTIONS]


def nll(logs, labels, weight=None, reduction="mean"):
    counts = labels != -100
    weights = counts * (1 if weight is None else weight[labels * counts])
    return reduced(-np.take_along_axis(logs, (labels * counts)[:, None], 1)[:, 0] * weights, reduction, weights.sum())


def l1(a, b, reduction="mean", weight=None):
    weight = np.ones_like(a) if weight is None else weight
    return reduced(abs(a - b) * weight, reduction, weight.sum())


def bce(p, y, weight=1, reduction="mean", pos_weight=1):
    return reduced(-weight * (pos_weight * y * np.log(p) + (1 - y) * np.log1p(-p)), reduction)


def kl(a, b, reduction="mean", log_target=False):
    losses = special.rel_entr(np.exp(b) if log_target else b, np.exp(a))
    return losses.sum() / len(a) if reduction == "batchmean" else reduced(losses, reduction)


ROWS = [
    Row(
        "nn.functional.nll_loss",
        nll,
        [*each_reduction(x(3, 4), LABELS), *each_reduction(x(2, 4, 3), np.array([LABELS, WITH_IGNORED]), WEIGHTS)],
        bad=[(call(x(3, 3), LABELS), IndexError, "target 3"), (call(x(2, 4), LABELS), ValueError, r"\(2, 4\)")],
    ),
    Row("nn.functional.l1_loss", l1, [*each_reduction(x(2, 3), x(2, 3)), *each_reduction(x(4), x(4), weight=WEIGHTS)]),
    Row(
        "nn.functional.huber_loss",
        lambda a, b, delta, reduction, weight=1: reduced(weight * special.huber(delta, a - b), reduction),
        [*each_reduction(x(9), x(9), delta=0.8), *each_reduction(x(4), x(4), delta=1, weight=WEIGHTS)],
        bad=[(call(x(2), x(2), delta=-1), RuntimeError, "-1")],
    ),
    Row(
        "nn.functional.smooth_l1_loss",
        lambda a, b, beta, reduction: reduced(special.huber(beta, a - b) / beta if beta else abs(a - b), reduction),
        [*each_reduction(x(9), x(9), beta=0.8), *each_reduction(x(3), x(3), beta=0)],
    ),
    Row(
        "nn.functional.binary_cross_entropy",
        bce,
        [call(probabilities(3), probabilities(3)), *each_reduction(probabilities(2, 4), probabilities(2, 4), WEIGHTS)],
        bad=[
            (call(np.array([1.5]), np.array([1.0])), RuntimeError, "between 0 and 1, got 1.5"),
            (call(probabilities(2, 1), probabilities(2)), ValueError, r"\(2,\).*\(2, 1\)"),
        ],
    ),
    Row(
        "nn.functional.binary_cross_entropy_with_logits",
        lambda a, *rest, **options: bce(special.expit(a), *rest, **options),
        [call(x(3), probabilities(3)), *each_reduction(x(2, 4), probabilities(2, 4), WEIGHTS, pos_weight=WEIGHTS)],
        bad=[(call(x(2, 1), x(2)), ValueError, r"\(2,\).*\(2, 1\)")],
    ),
    Row(
        "nn.functional.kl_div",
        kl,
        [
            call(x(2, 3), probabilities(2, 3), reduction="batchmean"),
            call(x(2, 3), x(2, 3), reduction="sum", log_target=True),
            call(x(2), np.array([0.0, 1.0], np.float32), reduction="none"),
        ],
    ),
]
