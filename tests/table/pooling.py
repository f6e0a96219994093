import itertools
import math
from functools import partial

import numpy as np

from table.convolution import each
from table.row import Row, call, x


def sliding(extents, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    """For each axis, the positions in each window, as far as the end of the padding."""
    settings = [each(value, len(extents)) for value in (kernel_size, stride or kernel_size, padding, dilation)]
    axes = []
    for n, k, s, p, d in zip(extents, *settings):
        count = (math.ceil if ceil_mode else math.floor)((n + 2 * p - (k - 1) * d - 1) / s) + 1
        starts = [start for start in range(-p, count * s - p, s) if start < n]
        axes.append([range(start, min(start + k * d, n + p), d) for start in starts])
    return axes


def adaptive(extents, output_size):
    counts = [n if m is None else m for n, m in zip(extents, each(output_size, len(extents)))]
    return [[range(i * n // m, math.ceil((i + 1) * n / m)) for i in range(m)] for n, m in zip(extents, counts)]


def pooled(a, axes, reduce):
    """`reduce(values, their flat indices, the count with padding)` for each window."""
    others, extents = a.shape[: -len(axes)], a.shape[-len(axes) :]
    results = []
    for window in itertools.product(*axes):
        inside = [[i for i in positions if 0 <= i < n] for positions, n in zip(window, extents)]
        flat = np.ravel_multi_index(np.ix_(*inside), extents).ravel()
        results.append(reduce(a.reshape(*others, math.prod(extents))[..., flat], flat, math.prod(map(len, window))))
    return np.stack(results, -1).reshape(*others, *map(len, axes))


def largest(windows, rank, a, *settings, return_indices=False, **named):
    axes = windows(a.shape[-rank:], *settings, **named)
    values = pooled(a, axes, lambda values, *_: values.max(-1))
    return (values, pooled(a, axes, lambda values, flat, _: flat[values.argmax(-1)])) if return_indices else values


def average(windows, rank, a, *settings, count_include_pad=True, divisor_override=None, **named):
    def mean(values, flat, count):
        return values.sum(-1) / (divisor_override or (count if count_include_pad else len(flat)))

    return pooled(a, windows(a.shape[-rank:], *settings, **named), mean)


# Rounding to 16 bits makes ties, where the gradient goes elsewhere; test_convolution.py covers those dtypes.
WIDE = ("float64", "float32")
BAD = [
    (call(x(1, 1, 1, 4, 4), 2), RuntimeError, r"\(1, 1, 1, 4, 4\)"),
    (call(x(1, 2, 4), 3), RuntimeError, r"3.*\(1, 2, 4\)"),
    (call(x(1, 4, 4), 2, 1, 2), RuntimeError, "half"),
    (call(x(1, 4, 4), 2, 0), RuntimeError, "stride"),
    (call(x(1, 4, 4), (2, 2, 2)), RuntimeError, "kernel_size"),
]

ROWS = [
    Row(
        "nn.functional.max_pool1d",
        partial(largest, sliding, 1),
        [call(x(2, 2, 7), 2), call(x(2, 8), 3, 2, 1, 2, True, return_indices=True)],
        WIDE,
        large=[call(x(16, 64, 500), 2), call(x(16, 64, 500), 9, 4, 4)],
    ),
    Row(
        "nn.functional.max_pool2d",
        partial(largest, sliding, 2),
        [
            call(x(2, 1, 4, 5), 2),
            call(x(1, 5, 4), (3, 2), (2, 3), 1, ceil_mode=True, return_indices=True),
            call(x(1, 2, 4, 3), 2, 1, dilation=(2, 1)),
            call(x(0, 2, 4, 4), 2),
        ],
        (*WIDE, "int64"),
        BAD,
        large=[call(x(16, 32, 28, 28), 2), call(x(4, 48, 56, 56), 3, 2, 1), call(x(4, 128, 20, 20), 5, 1, 2)],
    ),
    Row(
        "nn.functional.avg_pool1d",
        partial(average, sliding, 1),
        [call(x(2, 2, 7), 2), call(x(2, 6), 3, 2, 1, ceil_mode=True, count_include_pad=False)],
        large=[call(x(16, 64, 500), 2), call(x(32, 21, 360), 25, 1, 12)],
    ),
    Row(
        "nn.functional.avg_pool2d",
        partial(average, sliding, 2),
        [
            call(x(2, 1, 4, 5), 2),
            call(x(1, 4, 4), 3, (2, 3), 1, ceil_mode=True),
            call(x(1, 3, 4), (2, 3), 1, 1, count_include_pad=False),
            call(x(1, 3, 3), 2, ceil_mode=True, divisor_override=3),
            call(x(0, 2, 4, 4), 2),
        ],
        bad=[*BAD, (call(x(1, 4, 4), 2, divisor_override=0), RuntimeError, "zero")],
        large=[call(x(16, 32, 28, 28), 2), call(x(4, 96, 35, 35), 3, 1, 1), call(x(16, 512, 7, 7), 7)],
    ),
    Row(
        "nn.functional.adaptive_avg_pool1d",
        partial(average, adaptive, 1),
        [call(x(2, 2, 7), size) for size in (1, 3, 5, 9)],
        large=[call(x(16, 64, 500), 48), call(x(16, 64, 500), 1)],
    ),
    Row(
        "nn.functional.adaptive_avg_pool2d",
        partial(average, adaptive, 2),
        [call(x(1, 2, 4, 3), 1), call(x(1, 4, 6), 2), call(x(1, 5, 2), (3, 3)), call(x(1, 3, 5), (None, 3))],
        bad=[(call(x(1, 1, 4, 4), (2, 2, 2)), RuntimeError, "output_size")],
        large=[call(x(16, 128, 13, 13), 6), call(x(16, 512, 7, 7), 1), call(x(2, 3, 300, 300), 224)],
    ),
    Row(
        "nn.functional.adaptive_max_pool1d",
        partial(largest, adaptive, 1),
        [call(x(2, 2, 7), 1), call(x(2, 7), 5, return_indices=True)],
        WIDE,
        large=[call(x(16, 64, 500), 48), call(x(16, 64, 500), 1)],
    ),
    Row(
        "nn.functional.adaptive_max_pool2d",
        partial(largest, adaptive, 2),
        [call(x(1, 4, 6), 2), call(x(1, 2, 5, 2), (3, 3), return_indices=True), call(x(1, 3, 5), (None, 3))],
        WIDE,
        large=[call(x(16, 128, 13, 13), 6), call(x(16, 128, 14, 14), 1)],
    ),
]
