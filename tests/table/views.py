import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from table.moving import HALF_TRUE, IMAGES, MATRIX, TABLE, drawn, shuffled
from table.row import COMPLEX, NUMBERS, REALS, Row, call, x

ROWS_1_0_1, MASK = np.array([1, 0, 1]), np.array([[True, False, True], [False, False, True]])
INDICES = [
    1, -1, slice(1, None), slice(None, None, 2), None, ..., (), (0, 1, 2), (..., 1), (None, 0, slice(0, 2)),
    slice(5, 9), ROWS_1_0_1, [0, 0], (slice(None), ROWS_1_0_1), (ROWS_1_0_1, ROWS_1_0_1), MASK, (..., [[0], [3]]),
    (ROWS_1_0_1, slice(1, 3), ROWS_1_0_1), (None, [1, 0], slice(1, None)), (MASK, 2), [], True,
    ([1, 0], ...), (..., [-1, 0], slice(None)), (..., [2, 1], None), np.array([[-1, 0], [0, 0]]),
]  # fmt: skip
DISTINCT = [1, slice(None, None, 2), (..., 1), (0, 1, 2), [1, 0], (slice(None), [2, 0]), MASK, (0, [1, 2], slice(1, 3))]
LARGE_INDICES = [
    (MATRIX, (slice(None), slice(1, -1))), (MATRIX, (..., slice(None, None, 2))), (MATRIX, HALF_TRUE),
    (TABLE, drawn(2, 5000) == 0), (MATRIX, (shuffled(512)[:, None], shuffled(1000)[:500])),
    (MATRIX, (np.arange(512), drawn(1000, 512))), (x(64, 100, 128), (np.arange(64)[:, None], shuffled(64, 100))),
]  # fmt: skip


def flatten(a, start_dim=0, end_dim=-1):
    return a.reshape(*a.shape[:start_dim], -1, *a.shape[end_dim:][1:])


def assigned(a, index, values):
    result = a * 1
    result[index] = values
    return result


def index_put(a, indices, values, accumulate=False):
    result = a.copy()
    (np.add.at if accumulate else np.ndarray.__setitem__)(result, indices, values)
    return result


def changed_through_view(a, b):
    result = a * 1
    before = result.T[1:]
    result[:, 1:3] *= b
    return result * before.sum()


def expand(a, *size):
    current = (1,) * (len(size) - a.ndim) + a.shape
    return np.broadcast_to(a, [old if new == -1 else new for new, old in zip(size, current)])


RESHAPES = [call(x(2, 6), (3, 4)), call(x(2, 3), (-1,)), call(x(1), ()), call(x(0, 3), (3, 0, 2))]
WRONG_SIZE = [
    (call(x(2, 3), (4, -1)), RuntimeError, r"\(4, -1\).*\(2, 3\)"),
    (call(x(4), (-1, -1)), RuntimeError, "-1"),
]

ROWS = [
    Row("swapaxes", np.swapaxes, [call(x(2, 3, 4), 0, -1)]),
    Row("reshape", np.reshape, RESHAPES, NUMBERS, WRONG_SIZE, large=[call(IMAGES, (16, -1))]),
    Row(
        "Tensor.view",
        np.reshape,
        RESHAPES,
        bad=WRONG_SIZE,
        function=lambda t, a, shape: a.contiguous().view(shape),
        large=[call(IMAGES, (16, -1))],
    ),
    Row(
        "Tensor.view_as",
        lambda a, b: a.reshape(b.shape),
        [call(x(6), np.zeros((2, 3)))],
        large=[call(x(512_000), HALF_TRUE)],
    ),
    Row("Tensor.reshape_as", lambda a, b: a.reshape(b.shape), [call(x(3, 2), np.zeros((2, 3)))]),
    Row("flatten", flatten, [call(x(2, 3, 2)), call(x(2, 3, 2), 1), call(x(2, 3, 2), 0, 1), call(x())]),
    Row("squeeze", np.squeeze, [call(x(1, 3, 1)), call(x(1, 3, 1), -1), call(x(1, 3, 1), (0, 2))]),
    Row(
        "unsqueeze",
        np.expand_dims,
        [call(x(2, 3), 1), call(x(), 0), call(x(2), -1)],
        bad=[(call(x(2), 2), IndexError, "got 2")],
    ),
    Row(
        "permute",
        np.transpose,
        [call(x(2, 3, 4), (2, 0, -2))],
        bad=[(call(x(2, 3), (0, 0)), RuntimeError, r"\(2, 3\)")],
    ),
    Row("movedim", np.moveaxis, [call(x(2, 3, 4), 0, -1), call(x(2, 3, 4), (0, 1), (2, 0))]),
    Row(
        "unflatten",
        lambda a, dim, sizes: a.reshape(*a.shape[:dim], *sizes, *a.shape[dim + 1 :]),
        [call(x(2, 6, 2), 1, (3, -1)), call(x(4), 0, (2, 2))],
        bad=[(call(x(5), 0, (2, -1)), RuntimeError, r"\(2, -1\)")],
    ),
    Row("ravel", np.ravel, [call(x(2, 3)), call(x())]),
    Row("detach", np.copy, [call(x(2, 3))], order=0),
    *(Row(name, getattr(np, name), [call(x()), call(x(2), x(1, 2, 3))]) for name in ("atleast_1d", "atleast_2d")),
    Row("broadcast_tensors", np.broadcast_arrays, [call(x(2, 1), x(3), x())]),
    Row("meshgrid", np.meshgrid, [call(x(2), x(3), x(1), indexing=order) for order in ("ij", "xy")]),
    Row("cartesian_prod", lambda *vectors: np.array(list(itertools.product(*vectors))), [call(x(2), x(3))]),
    Row("diagonal", np.diagonal, [call(x(3, 4)), call(x(2, 3, 4), 1, 2, 0), call(x(3, 3), -1), call(x(2, 2), 5)]),
    Row(
        "diag", np.diag, [call(x(3)), call(x(2), -1), call(x(3, 4), 1)], NUMBERS, [(call(x()), RuntimeError, "vector")]
    ),
    Row("diag_embed", lambda a, offset: np.stack([np.diag(row, offset) for row in a]), [call(x(2, 3), 1)]),
    Row("trace", np.trace, [call(x(3, 4))], NUMBERS),
    Row(
        "Tensor.fill_diagonal_",
        lambda a, value: np.where(np.eye(*a.shape), value, a),
        [call(x(3, 4), 2)],
        function=lambda t, a, value: a.clone().fill_diagonal_(value),
    ),
    Row(
        "Tensor.unfold",
        lambda a, dim, size, step: sliding_window_view(a, size, dim)[(slice(None),) * dim + (slice(None, None, step),)],
        [call(x(7), 0, 3, 2), call(x(2, 5, 2), 1, 2, 1)],
        bad=[(call(x(3), 0, 4, 1), RuntimeError, "size 4")],
        large=[call(x(16, 16_000), 1, 400, 160), call(IMAGES, 2, 3, 1), call(IMAGES, 3, 2, 2)],
    ),
    Row(
        "Tensor.unsqueeze_",
        lambda a: a.T[None] * a.sum(),
        [call(x(2, 3))],
        function=lambda t, a: a.clone().unsqueeze_(0).squeeze_().t_().unsqueeze_(1).transpose_(0, 1) * a.sum(),
    ),
    Row(
        "index_put",
        index_put,
        [call(x(2, 3), (ROWS_1_0_1[:2],), x(3)), call(x(2, 3), (ROWS_1_0_1, ROWS_1_0_1), x(3), True)],
        large=[
            call(TABLE, (shuffled(5000)[:2000],), x(2000, 64)),
            call(MATRIX, (drawn(512, 200_000), drawn(1000, 200_000)), x(200_000), True),
        ],
    ),
    Row("transpose", np.swapaxes, [call(x(2, 3, 4), 0, -1), call(x(2), 0, 0)]),
    Row(
        "t",
        np.transpose,
        [call(x(2, 3)), call(x(2)), call(x())],
        bad=[(call(x(1, 2, 3)), RuntimeError, r"\(1, 2, 3\)")],
    ),
    Row("Tensor.T", np.transpose, [call(x(2, 3))], function=lambda t, a: a.T),
    Row("Tensor.mT", np.matrix_transpose, [call(x(2, 3, 4))], function=lambda t, a: a.mT),
    Row(
        "Tensor.expand",
        expand,
        [call(x(3, 1), 2, -1, 4), call(x(), 3), call(x(1), 0)],
        bad=[(call(x(3), 4), RuntimeError, r"\(4,\).*\(3,\)"), (call(x(3, 1), 3), RuntimeError, r"\(3, 1\)")],
    ),
    Row("Tensor.expand_as", lambda a, b: np.broadcast_to(a, b.shape), [call(x(3), np.zeros((2, 3)))]),
    Row("broadcast_to", np.broadcast_to, [call(x(3, 1), (2, 3, 2))], large=[call(x(512, 1), (512, 1000))]),
    Row("clone", np.copy, [call(x(2, 3)), call(x())], NUMBERS),
    Row("Tensor.contiguous", np.copy, [call(x(2, 3))], large=[call(IMAGES), call(MATRIX), call(x(16, 3, 100, 100))]),
    Row(
        "Tensor.__getitem__",
        lambda a, index: a[index],
        [call(x(2, 3, 4), index) for index in INDICES],
        REALS,
        [
            (call(x(3), 3), IndexError, "3"),
            (call(x(3), np.array([0, -4])), IndexError, "-4"),
            (call(x(3), (0, 0)), IndexError, "too many"),
            (call(x(3), np.array([0.0])), IndexError, "float64"),
            (call(x(3), np.array([True])), IndexError, "match"),
            (call(x(3), slice(None, None, -1)), ValueError, "step"),
        ],
        large=[call(*sample) for sample in LARGE_INDICES],
    ),
    Row(
        "Tensor.__getitem__",
        lambda a, i: a[i],
        [call(x(2, 3), i) for i in (1, [0, 0], MASK)],
        COMPLEX,
        variant="complex",
    ),
    Row(
        "Tensor.__setitem__",
        assigned,
        [
            call(x(2, 3, 4), index, value)
            for index in DISTINCT
            for value in (2, x(), x(*np.zeros((2, 3, 4))[index].shape))
        ],
        bad=[(call(x(3), slice(None), x(2)), RuntimeError, r"\(2,\).*\(3,\)"), (call(x(3), [5], 1), IndexError, "5")],
        function=lambda t, *args: assigned(*args),
        large=[call(*sample, 2) for sample in LARGE_INDICES],
    ),
    Row(
        "Tensor.copy_",
        lambda a, b: np.broadcast_to(b, a.shape),
        [call(x(2, 3), x(3))],
        function=lambda t, a, b: a.clone().copy_(b),
    ),
    Row(
        "Tensor.mul_",
        changed_through_view,
        [call(x(3, 4), x(2))],
        ("float64", "complex128"),
        function=lambda t, *args: changed_through_view(*args),
        variant="view",
    ),
]
