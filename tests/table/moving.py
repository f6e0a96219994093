import numpy as np

from table.row import NUMBERS, Row, call, x

PLACES, DISTINCT = np.array([[1, 0, 1], [2, 2, 0]]), np.array([[1, 0, 1], [2, 2, 0]])[:1]
PICKS, MASK = np.array([2, 0, 2]), np.array([[True, False, True], [False, False, True]])
OUT_OF_RANGE = [(call(x(2, 3), 2, PICKS), IndexError, "got 2")]
MATRICES = [call(x(3, 4)), call(x(2, 4, 3), 1), call(x(3, 3), diagonal=-1), call(x(0, 3))]
MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
MATRIX, IMAGES, TABLE = x(512, 1000), x(16, 32, 30, 30), x(5000, 64)


def drawn(limit, *shape):
    return np.random.default_rng(0).integers(limit, size=shape)


def shuffled(*shape):
    """Indices that are distinct along the last axis, so that what they assign is unique."""
    return np.random.default_rng(0).random(shape, np.float32).argsort()


HALF_TRUE = drawn(2, 512, 1000) == 0


def split(a, sizes, dim=0):
    return np.split(a, range(sizes, a.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1], dim)


def places(index, dim):
    for position in np.ndindex(index.shape):
        place = list(position)
        place[dim] = index[position]
        yield position, tuple(place)


def gather(a, dim, index):
    return np.array([a[place] for _, place in places(index, dim)]).reshape(index.shape)


def scatter(a, dim, index, src, reduce=None):
    result = a.copy()
    for position, place in places(index, dim):
        result[place] = (src[position] if np.ndim(src) else src) + (result[place] if reduce else 0)
    return result


def index_add(a, dim, index, source, alpha=1):
    result = a.copy()
    for i, place in enumerate(index):
        result.swapaxes(0, dim)[place] += alpha * source.swapaxes(0, dim)[i]
    return result


def index_copy(a, dim, index, source):
    result = a.copy()
    result[(slice(None),) * dim + (index,)] = source
    return result


def masked_scatter(a, mask, source):
    result = a.copy()
    np.place(result, mask, source)
    return result


def pad(a, widths, mode="constant", value=None):
    margins = [(0, 0)] * (a.ndim - len(widths) // 2) + list(zip(widths[-2::-2], widths[::-2]))
    a = a[tuple(slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(a.shape, margins))]
    return np.pad(a, np.maximum(margins, 0), MODES[mode], **{"constant_values": value} if value else {})


ROWS = [
    Row(
        "cat",
        lambda parts, dim=0: np.concatenate([part for part in parts if part.shape != (0,)], dim),
        [call([x(2, 3), x(1, 3)]), call((x(2, 1), x(2, 0), x(2, 3)), -1), call([x(0), x(2, 2)], dim=1), call([x(2)])],
        NUMBERS,
        [
            (call([x(2, 3), x(2, 2)]), RuntimeError, r"\(2, 3\).*\(2, 2\)"),
            (call([x(), x()]), RuntimeError, "without dimensions"),
            (call([]), ValueError, "at least one"),
            (call([x(2), 1]), TypeError, "position 1"),
        ],
        large=[call([IMAGES, IMAGES], 1), call([x(20000, 16), x(20000, 8), x(20000, 1)], 1), call([x(8, 300)] * 200)],
    ),
    Row(
        "stack",
        lambda parts, dim=0: np.stack(parts, dim),
        [call([x(2, 3), x(2, 3)]), call([x(), x()]), call([x(2, 3)] * 3, -1), call([x(2, 3)], dim=1)],
        NUMBERS,
        [(call([x(2), x(3)]), RuntimeError, r"\(2,\).*\(3,\)")],
        large=[call([x(3, 32, 32)] * 128), call([x(200_000)] * 3, -1), call([x(64, 256)] * 30, 1)],
    ),
    *(
        Row(name, getattr(np, name), [call([x(2), x(2)]), call([x(2, 2), x(2, 2)]), call([x(), x()])])
        for name in ("hstack", "vstack", "column_stack")
    ),
    Row(
        "split",
        split,
        [call(x(5, 2), 2), call(x(2, 5), [1, 0, 4], 1), call(x(3), 7), call(x(0, 2), 1)],
        NUMBERS,
        [(call(x(5), [1, 2]), RuntimeError, r"\(1, 2\)"), (call(x(5), 0), RuntimeError, "size 0")],
        large=[call(MATRIX, 250, 1)],
    ),
    Row(
        "split",
        lambda a: a[:, 2:4],
        [call(x(2, 5))],
        function=lambda t, a: a.split(2, 1)[1],
        variant="unused-pieces",
    ),
    Row(
        "chunk",
        lambda a, chunks, dim=0: split(a, -(-a.shape[dim] // chunks), dim),
        [call(x(6, 2), 3), call(x(2, 5), 2, -1), call(x(2), 4)],
        bad=[(call(x(2), 0), RuntimeError, "got 0")],
        large=[call(x(8, 128, 768), 3, -1)],
    ),
    Row("tensor_split", np.array_split, [call(x(7), 3), call(x(2, 5), [1, 4, 2], 1)]),
    Row(
        "unbind",
        lambda a, dim=0: np.unstack(a, axis=dim),
        [call(x(3)), call(x(2, 3, 2), 1)],
        NUMBERS,
        large=[call(x(64, 30, 256), 1)],
    ),
    Row("unbind", lambda a: a[:, 1], [call(x(2, 3))], function=lambda t, a: a.unbind(1)[1], variant="unused-pieces"),
    Row(
        "select",
        lambda a, dim, i: a.take(i, dim),
        [call(x(2, 3), 1, -1), call(x(3), 0, 1)],
        large=[call(MATRIX, 1, 7), call(IMAGES, 0, 3)],
    ),
    Row(
        "narrow",
        lambda a, dim, start, length: a.take(range(start, start + length), dim),
        [call(x(2, 5), 1, 1, 3), call(x(4), 0, -3, 2), call(x(3), 0, 3, 0)],
        bad=[(call(x(3), 0, 2, 2), RuntimeError, "length 2"), (call(x(3), 0, 4, 0), IndexError, "start 4")],
        large=[call(MATRIX, 1, 1, 998), call(x(16000, 32), 1, 16, 16)],
    ),
    Row(
        "flip",
        np.flip,
        [call(x(2, 3), (1,)), call(x(2, 3, 2), (0, -1)), call(x(2), ())],
        NUMBERS,
        large=[call(IMAGES, (3,)), call(MATRIX, (0, 1)), call(MATRIX, (0,))],
    ),
    *(Row(name, getattr(np, name), [call(x(2, 3))]) for name in ("flipud", "fliplr")),
    Row(
        "roll",
        np.roll,
        [call(x(2, 3), 1), call(x(2, 5), -7, 1), call(x(3, 4), (1, 2), (0, 1)), call(x(0, 2), 1, 0)],
        bad=[(call(x(2, 2), (1, 1), 0), RuntimeError, "shifts")],
        large=[call(x(8, 28, 28, 96), (3, 3), (1, 2)), call(MATRIX, 1, 1), call(MATRIX, 5)],
    ),
    Row(
        "Tensor.repeat",
        lambda a, *counts: np.tile(a, counts),
        [call(x(2, 3), 2, 1), call(x(2), 2, 1, 3), call(x(), 3), call(x(2), 0)],
        NUMBERS,
        [(call(x(2, 3), 2), RuntimeError, r"\(2, 3\)")],
        large=[call(x(128, 500), 4, 2), call(x(2000, 1), 1, 256), call(x(1, 50, 96), 100, 1, 1)],
    ),
    Row("tile", np.tile, [call(x(2, 3), (2,)), call(x(2), (2, 2))]),
    Row(
        "repeat_interleave",
        np.repeat,
        [call(x(2, 2), 2), call(x(2, 3), PICKS, 1), call(x(2, 3), 3, 0)],
        bad=[(call(x(3), -PICKS), RuntimeError, "negative"), (call(x(2), PICKS), RuntimeError, r"\(3,\)")],
        large=[
            call(x(8, 4, 128, 32), 4, 1),
            call(x(512, 500), 2, 1),
            call(TABLE, drawn(4, 5000), 0),
            call(x(100_000), drawn(9, 100_000)),
        ],
    ),
    Row(
        "tril",
        lambda a, diagonal=0: np.tril(a, diagonal),
        MATRICES,
        NUMBERS,
        [(call(x(2)), RuntimeError, r"\(2,\)")],
        large=[call(x(700, 700)), call(x(2000, 16, 16), -1)],
    ),
    Row("triu", lambda a, diagonal=0: np.triu(a, diagonal), [*MATRICES, call(MASK)], NUMBERS),
    Row(
        "nn.functional.pad",
        pad,
        [
            call(x(2, 3), (1, 2)),
            call(x(2, 3), (-1, 1, 2, -1), value=3),
            *(call(x(1, 3, 4), widths, mode) for mode in MODES for widths in [(2, 1), (0, 3, 2, 1)]),
        ],
        bad=[(call(x(2), (1,)), RuntimeError, "pair"), (call(x(1, 2), (2, 0), "reflect"), RuntimeError, r"\(2, 0\)")],
        large=[*(call(IMAGES, (2, 2, 2, 2), mode) for mode in MODES), call(x(16, 64, 500), (3, 0))],
    ),
    Row(
        "gather",
        gather,
        [call(x(3, 4), 0, PLACES), call(x(2, 3), -1, PLACES), call(x(3), 0, PICKS), call(x(3), 0, PICKS[:0])],
        NUMBERS,
        [
            (call(x(2, 3), 0, PLACES), RuntimeError, "index 2"),
            (call(x(3), 0, -PICKS), RuntimeError, "index -2"),
            (call(x(3, 2), 0, PLACES), RuntimeError, r"\(2, 3\).*\(3, 2\)"),
            (call(x(3), 0, np.zeros(1)), RuntimeError, "float64"),
        ],
        large=[
            call(MATRIX, 1, drawn(1000, 512, 500)),
            call(MATRIX, 0, drawn(512, 256, 1000)),
            call(MATRIX, 1, drawn(1000, 512, 1)),
            call(x(100_000), 0, drawn(100_000, 300_000)),
        ],
    ),
    Row(
        "scatter_add",
        lambda *args: scatter(*args, "add"),
        [call(x(3, 4), 0, PLACES, x(2, 3)), call(x(2, 3), 1, PLACES, x(2, 3))],
        NUMBERS,
        [(call(x(3), 0, PICKS, x(2)), RuntimeError, r"\(2,\)"), (call(x(2), 0, PICKS, x(3)), RuntimeError, "index 2")],
        large=[
            call(MATRIX, 1, drawn(1000, 512, 500), x(512, 500)),
            call(TABLE, 0, drawn(5000, 8000, 64), x(8000, 64)),
            call(x(1000), 0, drawn(1000, 300_000), x(300_000)),
        ],
    ),
    Row(
        "scatter",
        scatter,
        [call(x(3, 3), 0, DISTINCT, x(1, 3)), call(x(2, 3), 1, PLACES, 2)],
        NUMBERS,
        large=[call(MATRIX, 1, shuffled(512, 1000), MATRIX), call(MATRIX, 1, drawn(1000, 512, 1), 1)],
    ),
    Row(
        "take_along_dim",
        np.take_along_axis,
        [call(x(3, 3), PLACES, 0), call(x(2, 3), DISTINCT, 1)],
        large=[call(MATRIX, shuffled(512, 1000), 1), call(x(64, 100, 128), drawn(100, 64, 50, 1), 1)],
    ),
    Row("take", np.take, [call(x(2, 3), PLACES), call(x(3), -PICKS)], large=[call(MATRIX, drawn(512_000, 300, 1000))]),
    Row(
        "index_select",
        lambda a, dim, index: a.take(index, dim),
        [call(x(3, 2), 0, PICKS), call(x(2, 3, 2), 1, PICKS), call(x(2, 3), -1, PICKS.astype(np.int32))],
        NUMBERS,
        [*OUT_OF_RANGE, (call(x(2), 0, PICKS), IndexError, "index 2"), (call(x(3), 0, -PICKS), IndexError, "index -2")],
        large=[
            call(TABLE, 0, drawn(5000, 10_000)),
            call(MATRIX, 1, drawn(1000, 700)),
            call(x(50_000, 3), 0, drawn(50_000, 150_000)),
            call(IMAGES, 1, shuffled(32)),
        ],
    ),
    Row(
        "index_add",
        index_add,
        [call(x(3, 2), 0, PICKS, x(3, 2)), call(x(2, 4), 1, PICKS, x(2, 3), alpha=2)],
        NUMBERS,
        [(call(x(3), 0, PICKS, x(2)), RuntimeError, r"\(2,\)"), (call(x(2), 0, PICKS, x(3)), IndexError, "index 2")],
        large=[
            call(TABLE, 0, drawn(5000, 10_000), x(10_000, 64)),
            call(MATRIX, 1, drawn(1000, 700), x(512, 700)),
            call(x(5000, 3), 0, drawn(5000, 150_000), x(150_000, 3)),
        ],
    ),
    Row(
        "index_copy",
        index_copy,
        [call(x(2, 3), 1, PICKS[:2], x(2, 2))],
        large=[call(TABLE, 0, shuffled(5000)[:2000], x(2000, 64)), call(MATRIX, 1, shuffled(1000)[:300], x(512, 300))],
    ),
    Row(
        "index_fill",
        index_copy,
        [call(x(2, 3), 1, PICKS, 2), call(x(3, 2), 0, PICKS[:2], x())],
        large=[call(TABLE, 0, drawn(5000, 500), 2), call(MATRIX, 1, drawn(1000, 100), 2)],
    ),
    Row(
        "masked_fill",
        lambda a, mask, value: np.where(mask, value, a),
        [call(x(2, 3), MASK, 1), call(x(2, 2, 3), MASK[0], x())],
        NUMBERS,
        [(call(x(3), PICKS, 0), RuntimeError, "boolean"), (call(x(2, 3), MASK, x(3)), RuntimeError, r"\(3,\)")],
        large=[call(MATRIX, HALF_TRUE, 1), call(x(8, 4, 128, 128), np.tri(128, dtype=bool), 0)],
    ),
    Row(
        "masked_select",
        lambda a, mask: np.broadcast_to(a, mask.shape)[mask],
        [call(x(2, 3), MASK), call(x(3), MASK)],
        large=[call(MATRIX, HALF_TRUE), call(MATRIX, HALF_TRUE[0])],
    ),
    Row(
        "masked_scatter",
        masked_scatter,
        [call(x(2, 3), MASK, x(2, 2))],
        large=[call(MATRIX, HALF_TRUE, x(300_000)), call(MATRIX, HALF_TRUE[:, :1], x(300_000))],
    ),
    Row(
        "nn.functional.one_hot",
        lambda a, count=3: np.eye(count, dtype=np.int64)[a],
        [call(PLACES), call(PICKS, 5)],
        ("int64",),
        [(call(PICKS, 2), RuntimeError, "(num_classes=|size )2"), (call(-PICKS), RuntimeError, "-2")],
        order=0,
        large=[call(drawn(10, 50_000), 10), call(drawn(1000, 512), 1000)],
    ),
]
