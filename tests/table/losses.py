import numpy as np
from scipy import special

from table.row import Row, call, x

REDUCTIONS = ("mean", "sum", "none")
LABELS, WITH_IGNORED = np.array([0, 3, 1]), np.array([2, -100, 1])
WEIGHTS = x(4, low=0.5, grad=False)


def reduced(losses, reduction, count=None):
    return losses if reduction == "none" else losses.sum() / (1 if reduction == "sum" else count or losses.size)


def cross_entropy(scores, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0):
    logs = np.moveaxis(special.log_softmax(scores, min(1, scores.ndim - 1)), min(1, scores.ndim - 1), -1)
    classes = logs.shape[-1]
    weight = np.ones(classes) if weight is None else weight
    if target.dtype.kind == "f":
        shares, counts, count = np.moveaxis(target, min(1, target.ndim - 1), -1), True, None
    else:
        shares, counts = target[..., None] == np.arange(classes), target != ignore_index
        count = ((shares @ weight) * counts).sum()
    shares = (1 - label_smoothing) * shares + label_smoothing / classes
    return reduced(-(logs * shares) @ weight * counts, reduction, count)


ROWS = [
    Row(
        "nn.functional.mse_loss",
        lambda a, b, reduction="mean": reduced((a - b) ** 2, reduction),
        [call(x(2, 3), x(2, 3), reduction=reduction) for reduction in REDUCTIONS],
        bad=[(call(x(2), x(2), reduction="most"), ValueError, "most")],
    ),
    Row(
        "nn.functional.cross_entropy",
        cross_entropy,
        [
            call(*arguments, reduction=reduction, **options)
            for reduction in REDUCTIONS
            for arguments, options in [
                ((x(3, 4), LABELS), {}),
                ((x(3, 4), WITH_IGNORED), {}),
                ((x(3, 4), LABELS), {"ignore_index": 3}),
                ((x(3, 4), WITH_IGNORED, WEIGHTS), {"label_smoothing": 0.2}),
                ((x(2, 4, 3), np.array([LABELS, WITH_IGNORED])), {}),
                ((x(4), np.array(2)), {}),
                ((x(3, 4, 2), x(3, 4, 2, low=0, high=1), WEIGHTS), {"label_smoothing": 0.1}),
            ]
        ],
        bad=[
            (call(x(3, 3), LABELS), IndexError, "target 3 .* 3 classes"),
            (call(x(3, 4), -LABELS), IndexError, "target -3"),
            (call(x(3, 4), -LABELS, label_smoothing=0.1), IndexError, "target -3"),
            (call(x(2, 4), LABELS), ValueError, r"\(2, 4\).*\(3,\)"),
            (call(x(3, 4), x(3)), RuntimeError, "int64.*float64"),
            (call(x(3, 4), LABELS, x(3, grad=False)), RuntimeError, "weight"),
        ],
        large=[
            call(x(500, 1000), np.arange(500)),
            call(x(500, 1000), np.arange(500), x(1000, low=0.5, grad=False), label_smoothing=0.1),
            call(x(4, 12, 100, 100), np.arange(40_000).reshape(4, 100, 100) % 12),
            call(x(500, 1000), x(500, 1000, low=0, high=1, grad=False)),
        ],
    ),
]
