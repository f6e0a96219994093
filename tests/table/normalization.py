import numpy as np

from table.row import Row, call, positive, x


def standardised(a, axes, eps):
    return (a - a.mean(axes, keepdims=True)) / np.sqrt(a.var(axes, keepdims=True) + eps)


def affine(a, weight, bias):
    return a * (1 if weight is None else weight) + (0 if bias is None else bias)


def by_channel(values, a):
    return None if values is None else values.reshape(-1, *[1] * (a.ndim - 2))


def layer_norm(a, shape, weight=None, bias=None, eps=1e-5):
    return affine(standardised(a, tuple(range(-len(shape), 0)), eps), weight, bias)


def rms_norm(a, shape, weight=None, eps=2.0**-52):
    return affine(a / np.sqrt((a * a).mean(tuple(range(-len(shape), 0)), keepdims=True) + eps), weight, None)


def group_norm(a, groups, weight=None, bias=None, eps=1e-5):
    standard = standardised(a.reshape(len(a), groups, -1), 2, eps).reshape(a.shape)
    return affine(standard, by_channel(weight, a), by_channel(bias, a))


def batch_norm(a, mean, variance, weight=None, bias=None, training=False, eps=1e-5):
    if training:
        standard = standardised(a, (0, *range(2, a.ndim)), eps)
    else:
        standard = (a - by_channel(mean, a)) / np.sqrt(by_channel(variance, a) + eps)
    return affine(standard, by_channel(weight, a), by_channel(bias, a))


def normalize(a, p=2, dim=1, eps=1e-12):
    return a / np.maximum(np.linalg.norm(a, p, dim, keepdims=True), eps)


def cosine_similarity(a, b, dim=1):
    a, b = np.broadcast_arrays(a, b)
    return (a * b).sum(dim) / np.sqrt((a * a).sum(dim) * (b * b).sum(dim))


MEAN, VARIANCE = x(3, grad=False), x(3, low=0.5, grad=False)
IMAGES, SMALL_PLANES, OF_32, OF_256 = x(16, 32, 32, 32), x(32, 256, 7, 7), [x(32)] * 2, [x(256)] * 2
LARGE = {
    "layer_norm": [call(x(8, 128, 384), (384,), x(384), x(384)), call(x(10_000, 48), (48,), x(48), x(48))],
    "group_norm": [call(IMAGES, 8, *OF_32), call(SMALL_PLANES, 32, *OF_256), call(x(2000, 256), 8, *OF_256)],
    "batch_norm": [
        call(IMAGES, None, None, *OF_32, True),
        call(SMALL_PLANES, None, None, *OF_256, True),
        call(x(2000, 256), None, None, *OF_256, True),
        call(IMAGES, x(32, grad=False), x(32, low=0.5, grad=False), *OF_32),
    ],
}

ROWS = [
    Row(
        "cosine_similarity",
        cosine_similarity,
        [call(x(2, 3), x(2, 3)), call(x(2, 1, 4), x(3, 4), -1), call(positive(1), x(3), 0)],
        bad=[(call(x(2, 3), x(2, 4)), RuntimeError, r"\(2, 3\).*\(2, 4\)"), (call(x(3), x(3)), IndexError, "got 1")],
    ),
    Row(
        "nn.functional.layer_norm",
        layer_norm,
        [
            call(x(2, 19), (19,), x(19), x(19)),
            call(x(2, 2, 3), [2, 3], x(2, 3), eps=0.1),
            call(x(5), (5,), bias=x(5)),
            call(x(4, 3), (3,), x(3), x(3)),
            call(x(2, 6), (6,)),
            call(x(0, 6), (6,), x(6)),
        ],
        bad=[
            (call(x(2, 3), (2,)), RuntimeError, r"\(2,\).*\(2, 3\)"),
            (call(x(2, 3), ()), RuntimeError, "normalized_shape"),
            (call(x(2, 3), (3,), x(4)), RuntimeError, r"weight.*\(4,\)"),
            (call(x(2, 3), (3,), None, np.zeros(3, "float32")), RuntimeError, "bias.*float32"),
        ],
    ),
    Row(
        "nn.functional.rms_norm",
        rms_norm,
        [call(x(2, 19), (19,), x(19)), call(x(2, 2, 3), (2, 3), eps=0.1), call(positive(4, 2), (2,), x(2))],
        bad=[(call(x(2, 3), (2,)), RuntimeError, r"\(2,\).*\(2, 3\)")],
    ),
    Row(
        "nn.functional.group_norm",
        group_norm,
        [
            call(x(2, 4, 5), 2, x(4), x(4)),
            call(x(2, 2, 2, 3), 1, x(2), eps=0.1),
            call(x(2, 1, 5), 1, x(1), x(1)),
            call(x(2, 8), 2, x(8), x(8)),
            call(x(1, 3, 4), 3),
        ],
        bad=[(call(x(2, 3, 2), 2), RuntimeError, r"\(2, 3, 2\).*2 groups"), (call(x(2), 1), RuntimeError, r"\(2,\)")],
    ),
    Row(
        "nn.functional.batch_norm",
        batch_norm,
        [
            call(x(2, 3, 5), None, None, x(3), x(3), True),
            call(x(2, 1, 2, 3), None, None, training=True, eps=0.1),
            call(x(5, 3), None, None, x(3), x(3), True),
            call(x(2, 3, 2), MEAN, VARIANCE, x(3), x(3)),
            call(x(1, 3), MEAN, VARIANCE),
        ],
        bad=[
            (call(x(1, 3), None, None, training=True), ValueError, "more than 1 value"),
            (call(x(2, 3), None, None), RuntimeError, "running_mean"),
            (call(x(2, 4), MEAN, VARIANCE), RuntimeError, r"\(2, 4\).*running_mean.*\(3,\)"),
            (call(x(2, 3), MEAN, None, training=True), ValueError, "both"),
        ],
    ),
    Row(
        "nn.functional.normalize",
        normalize,
        [call(x(2, 3)), call(x(2, 3, 2), 1, -1), call(x(4), 3, 0), call(x(2, 3), eps=10)],
        bad=[(call(x(3)), IndexError, "got 1")],
    ),
]
for row in ROWS:
    row.large = LARGE.get(row.name.removeprefix("nn.functional."), ())
