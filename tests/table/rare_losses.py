"""The less common losses, and the distances that they use."""

import itertools

import numpy as np
from scipy import spatial, special, stats

from table.pooling import WIDE
from table.rare_layers import row
from table.row import call, positive, x

SIGNS, LABELS = np.array([1, -1, -1, 1]), np.array([2, 0, 1])
LISTS = np.array([[2, 0, -1, 1], [-1, 0, 0, 0], [3, 3, 1, -1]])
TARGETS = np.array([[1, 1], [2, 0], [0, 0]])


def reducing(losses):
    def reference(*args, reduction="mean", **kwargs):
        return {"none": np.asarray, "sum": np.sum, "mean": np.mean}[reduction](losses(*args, **kwargs))

    return reference


def loss(name, losses, samples, *args, **kwargs):
    last = samples[-1]
    others = [call(*last.args, **last.kwargs, reduction=reduction) for reduction in ("none", "sum")]
    return row(name, reducing(losses), samples + others, *args, **kwargs)


def distance(a, b, p=2, eps=1e-6, keepdim=False):
    return np.linalg.norm(a - b + eps, p, -1, keepdim)


def triplet(anchor, near, far, margin=1, p=2, swap=False):
    other = np.minimum(distance(anchor, far, p), distance(near, far, p) if swap else np.inf)
    return np.maximum(margin + distance(anchor, near, p) - other, 0)


def cosine_embedding(a, b, signs, margin=0):
    cosines = np.array([1 - spatial.distance.cosine(*pair) for pair in zip(a, b)])
    return np.where(signs == 1, 1 - cosines, np.maximum(cosines - margin, 0))


def hinges(scores, labels, margin=1, p=1):
    others = np.delete(scores, labels)
    return sum((np.maximum(margin - scores[label] + others, 0) ** p).sum() for label in labels) / len(scores)


def multi_margin(a, labels, p=1, margin=1, weight=None):
    return [hinges(scores, [k], margin, p) * (1 if weight is None else weight[k]) for scores, k in zip(a, labels)]


def multilabel_margin(a, lists):
    return [hinges(scores, list(itertools.takewhile(lambda k: k >= 0, ks))) for scores, ks in zip(a, lists)]


def poisson(a, counts, log_input=True, full=False):
    losses = np.exp(a) - counts * a if log_input else a - counts * np.log(a + 1e-8)
    return losses + full * (counts > 1) * (counts * np.log(counts) - counts + np.log(2 * np.pi * counts) / 2)


def gaussian(a, target, var, full=False):
    var = var[:, None] if np.ndim(var) == 1 else var
    return -stats.norm.logpdf(target, a, np.sqrt(var)) - (not full) * np.log(2 * np.pi) / 2


def ctc(scores, targets, steps, lengths, reduction="mean", zero_infinity=False):
    """By going through every path."""
    logs, losses = special.log_softmax(scores, 2), []
    targets = np.split(targets, np.cumsum(lengths)[:-1]) if targets.ndim == 1 else targets
    for n, (target, count, length) in enumerate(zip(targets, steps, lengths)):
        paths = itertools.product(range(logs.shape[2]), repeat=count)
        paths = [path for path in paths if [k for k, _ in itertools.groupby(path) if k] == list(target[:length])]
        total = sum(np.exp(logs[np.arange(count), n, path].sum()) for path in paths)
        losses.append(-np.log(total) / (max(length, 1) if reduction == "mean" else 1) if total else 0)
    return reducing(np.array)(losses, reduction=reduction)


ROWS = [
    row("pairwise_distance", distance, [call(x(3, 2), x(3, 2)), call(x(3), x(2, 3), 1.5, 0.25, True)]),
    row(
        "pdist", lambda a, p=2: spatial.distance.pdist(a, "minkowski", p=p), [call(x(4, 2)), call(x(3, 2), 1)], WIDE,
        [(call(x(3)), RuntimeError, r"\(3,\)")], order=1,
    ),
    loss(
        "margin_ranking_loss", lambda a, b, signs, margin=0: np.maximum(margin - signs * (a - b), 0),
        [call(x(4), x(4), SIGNS), call(x(4), x(4), SIGNS, 1.5)],
        bad=[(call(x(4), x(4, 1), SIGNS), RuntimeError, r"\(4, 1\)")],
    ),
    loss(
        "hinge_embedding_loss", lambda a, signs, margin=1: np.where(signs == 1, a, np.maximum(margin - a, 0)),
        [call(x(4), SIGNS), call(x(2, 4), SIGNS, 0.5)],
    ),
    loss(
        "cosine_embedding_loss", cosine_embedding, [call(x(4, 3), x(4, 3), SIGNS), call(x(4, 3), x(4, 3), SIGNS, -0.5)],
        bad=[(call(x(4), x(4), SIGNS), RuntimeError, r"\(4,\)")],
    ),
    loss("soft_margin_loss", lambda a, signs: np.logaddexp(0, -a * signs), [call(x(4), x(4, grad=False))]),
    loss(
        "multilabel_soft_margin_loss",
        lambda a, y, weight=1: -(weight * (y * special.log_expit(a) + (1 - y) * special.log_expit(-a))).mean(-1),
        [call(x(2, 3), x(2, 3, low=0, high=1)), call(x(2, 3), x(2, 3, low=0, high=1), x(3))],
    ),
    loss(
        "multi_margin_loss", multi_margin, [call(x(3, 4), LABELS), call(x(3, 4), LABELS, 2, 0.5, x(4, grad=False))],
        bad=[(call(x(3, 2), LABELS), RuntimeError, "below 2"), (call(x(3, 4), LABELS, 3), ValueError, "3")],
    ),
    loss(
        "multilabel_margin_loss", multilabel_margin, [call(x(3, 4), LISTS)],
        bad=[(call(x(3, 4), LISTS + 1), RuntimeError, "below 4"), (call(x(3, 3), LISTS), RuntimeError, r"\(3, 4\)")],
    ),
    loss(
        "triplet_margin_loss", triplet,
        [call(x(3, 2), x(3, 2), x(3, 2)), call(x(3, 2), x(3, 2), x(3, 2), 2, 1, swap=True)],
        bad=[(call(x(2), x(2), x(2), 0), ValueError, "margin")],
    ),
    loss("triplet_margin_with_distance_loss", triplet, [call(x(3, 2), x(3, 2), x(3, 2), margin=2, swap=True)]),
    loss("poisson_nll_loss", poisson, [call(x(6), positive(6)), call(positive(6), positive(6), False, True)]),
    loss(
        "gaussian_nll_loss", gaussian,
        [call(x(2, 3), x(2, 3), *rest) for rest in ([0.5], [positive(2)], [positive(2, 3), True])],
        bad=[(call(x(2, 3), x(2, 3), positive(3)), ValueError, r"\(3,\)")],
    ),
    row(
        "ctc_loss", ctc,
        [
            call(x(4, 3, 3), TARGETS, (4, 3, 2), (2, 1, 0)),
            call(x(4, 2, 3), np.array([1, 2, 2]), np.array([3, 4]), np.array([2, 1]), reduction="none"),
            call(x(3, 3, 3), TARGETS, (2, 3, 1), (2, 1, 0), reduction="sum", zero_infinity=True),
        ],
        WIDE,
        [
            (call(x(2, 3, 3), TARGETS, (3, 2, 2), (1, 1, 0)), RuntimeError, "above 2"),
            (call(x(4, 3, 3), TARGETS, (4, 4, 4), (3, 1, 0)), RuntimeError, r"\(3, 2\)"),
            (call(x(4, 3, 3), TARGETS, (4, 4), (1, 1)), RuntimeError, r"\(4, 3, 3\)"),
        ],
        order=1,
        function=lambda t, scores, *rest, **options: t.nn.functional.ctc_loss(scores.log_softmax(2), *rest, **options),
        large=[call(x(200, 32, 30), np.arange(32 * 40).reshape(32, 40) % 29 + 1, (200,) * 32, (40,) * 32)],
    ),
]  # fmt: skip
