import itertools

import numpy as np

from table.row import FLOATS, Row, call, x


def each(value, rank):
    return np.broadcast_to(value, rank).tolist()


def taps(shape, windows, strides, dilations):
    """Each position in a kernel, and the slices of the padded input that it meets."""
    for tap in itertools.product(*map(range, shape)):
        yield tap, [slice(k * d, k * d + (n - 1) * s + 1, s) for k, n, s, d in zip(tap, windows, strides, dilations)]


def block_diagonal(weight, groups):
    rows, columns = len(weight) // groups, weight.shape[1]
    dense = np.zeros((len(weight), columns * groups, *weight.shape[2:]), weight.dtype)
    for g in range(groups):
        dense[g * rows : (g + 1) * rows, g * columns : (g + 1) * columns] = weight[g * rows : (g + 1) * rows]
    return dense


def mixed(matrix, values, rank):
    return np.moveaxis(np.tensordot(values, matrix, (-rank - 1, 1)), -1, -rank - 1)


def biased(result, bias, rank):
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def convolution(a, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    rank, sizes = weight.ndim - 2, weight.shape[2:]
    strides, dilations = each(stride, rank), each(dilation, rank)
    spans = [(k - 1) * d for k, d in zip(sizes, dilations)]
    totals = spans if padding == "same" else [2 * p for p in each(0 if padding == "valid" else padding, rank)]
    a = np.pad(a, [(0, 0)] * (a.ndim - rank) + [(total // 2, total - total // 2) for total in totals])
    windows = [(n - span - 1) // s + 1 for n, span, s in zip(a.shape[-rank:], spans, strides)]
    dense = block_diagonal(weight, groups)
    parts = (mixed(dense[..., *tap], a[..., *met], rank) for tap, met in taps(sizes, windows, strides, dilations))
    return biased(sum(parts), bias, rank)


def transposed(a, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    rank, sizes, dense = weight.ndim - 2, weight.shape[2:], block_diagonal(weight, groups)
    strides, dilations, windows = each(stride, rank), each(dilation, rank), a.shape[-rank:]
    full = (np.array(windows) - 1) * strides + (np.array(sizes) - 1) * dilations + 1 + output_padding
    result = np.zeros((*a.shape[: -rank - 1], dense.shape[1], *full), a.dtype)
    for tap, met in taps(sizes, windows, strides, dilations):
        result[..., *met] += mixed(dense[..., *tap].T, a, rank)
    return biased(result[..., *(slice(p, n - p) for p, n in zip(each(padding, rank), full))], bias, rank)


ROWS = [
    Row(
        "nn.functional.conv1d",
        convolution,
        [
            call(x(2, 2, 5), x(3, 2, 2), x(3)),
            call(x(2, 7), x(2, 1, 3), None, 2, 3, 2, 2),
            call(x(1, 1, 4), x(1, 1, 2), padding="same", dilation=3),
        ],
        (*FLOATS, "complex128"),
        large=[call(x(8, 48, 400), x(64, 48, 5), x(64), padding=2), call(x(4, 1, 8000), x(32, 1, 80), None, 4)],
    ),
    Row(
        "nn.functional.conv2d",
        convolution,
        [
            call(x(2, 2, 3, 3), x(2, 2, 3, 2), x(2), padding=1),
            call(x(1, 4, 4, 3), x(2, 2, 2, 1), x(2), stride=(3, 2), padding=(0, 2), groups=2),
            call(x(2, 4, 4), x(2, 1, 2, 2), padding="valid", dilation=(2, 1), groups=2),
            call(x(1, 1, 3, 3), x(2, 1, 3, 3), padding="same"),
            call(x(0, 1, 3, 3), x(2, 1, 2, 2), x(2)),
        ],
        bad=[
            (call(x(1, 3, 4, 4), x(2, 2, 3, 3)), RuntimeError, r"2 channels.*\(1, 3, 4, 4\).*\(2, 2, 3, 3\)"),
            (call(x(4, 4), x(1, 1, 3, 3)), RuntimeError, r"4D.*\(4, 4\)"),
            (call(x(1, 1, 2, 4), x(1, 1, 3, 3)), RuntimeError, r"\(3, 3\).*\(1, 1, 2, 4\)"),
            (call(x(1, 1, 4, 4), x(2, 1, 3, 3), x(3)), RuntimeError, r"bias.*\(3,\)"),
            (call(x(1, 2, 4, 4), x(3, 1, 3, 3), groups=2), RuntimeError, "2 groups"),
            (call(x(1, 1, 4, 4), np.ones((1, 1, 3, 3), "float32")), RuntimeError, "float64.*float32"),
            (call(x(1, 1, 4, 4), x(1, 1, 3, 3), stride=0), RuntimeError, "stride"),
            (call(x(1, 1, 4, 4), x(1, 1, 3, 3), padding=-1), RuntimeError, "padding"),
            (call(x(1, 1, 4, 4), x(1, 1, 3, 3), stride=2, padding="same"), RuntimeError, "same"),
            (call(x(1, 1, 4, 4), x(1, 1, 3, 3), padding="full"), RuntimeError, "full"),
        ],
        large=[
            call(x(8, 32, 28, 28), x(48, 32, 3, 3), x(48), padding=1),
            call(x(8, 48, 28, 28), x(64, 48, 3, 3), None, 2, 1),
            call(x(8, 144, 14, 14), x(40, 144, 1, 1)),
            call(x(8, 72, 28, 28), x(72, 1, 3, 3), padding=1, groups=72),
            call(x(2, 3, 128, 128), x(3, 1, 5, 5), padding=2, groups=3),
        ],
    ),
    Row(
        "nn.functional.conv3d",
        convolution,
        [call(x(1, 2, 3, 2, 3), x(2, 2, 2, 1, 2), x(2), (2, 1, 1), (1, 0, 1))],
        large=[call(x(2, 8, 12, 20, 20), x(16, 8, 3, 3, 3), x(16), padding=1)],
    ),
    Row(
        "nn.functional.conv_transpose1d",
        transposed,
        [call(x(2, 2, 3), x(2, 3, 3), x(3), 2, 1, 1), call(x(2, 3), x(2, 1, 3), x(2), 4, 3, 0, 2, 6)],
        (*FLOATS, "complex128"),
        large=[call(x(4, 64, 200), x(64, 32, 16), x(32), 8, 4)],
    ),
    Row(
        "nn.functional.conv_transpose2d",
        transposed,
        [
            call(x(2, 2, 2, 2), x(2, 2, 3, 2), x(2), stride=2, padding=(1, 0), output_padding=(1, 0)),
            call(x(2, 2, 3), x(2, 2, 1, 2), x(4), stride=(3, 1), groups=2),
            call(x(1, 1, 2, 3), x(1, 2, 2, 2), output_padding=1, dilation=2),
        ],
        bad=[
            (call(x(1, 1, 2, 2), x(1, 1, 2, 2), output_padding=1), RuntimeError, "output_padding"),
            (call(x(1, 2, 2, 2), x(1, 2, 2, 2)), RuntimeError, "1 channels"),
            (call(x(1, 1, 2, 2), x(1, 1, 2, 2), padding=2), RuntimeError, r"\(-1, -1\)"),
        ],
        large=[
            call(x(8, 64, 14, 14), x(64, 32, 3, 3), x(32), 2, 1, 1),
            call(x(8, 32, 32, 32), x(32, 3, 4, 4), None, 2, 1),
        ],
    ),
    Row(
        "nn.functional.conv_transpose3d",
        transposed,
        [call(x(1, 2, 2, 1, 2), x(2, 1, 2, 2, 3), x(1), 2, (0, 0, 1))],
        large=[call(x(2, 32, 8, 12, 12), x(32, 16, 2, 2, 2), x(16), 2)],
    ),
]
