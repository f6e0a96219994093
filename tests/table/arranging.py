"""The rarer ways to view, cut, join and scatter."""

import itertools

import numpy as np
from scipy.linalg import block_diag

from table.row import FLOATS, NUMBERS, REALS, Row, call, x

INDEX, SLICES = np.array([[0, 2, 0], [0, 2, 2], [1, 2, 0]]), np.array([2, 0, 2])
COMBINE = {"sum": np.sum, "prod": np.prod, "mean": np.mean, "amax": np.max, "amin": np.min}
EDGES = np.random.default_rng(0).integers(2000, size=20_000)
WIDE = ("float64", "float32")


def scatter_reduce(a, dim, index, src, reduce, include_self=True):
    terms, result = {}, a.copy()
    for place in np.ndindex(index.shape):
        target = (*place[:dim], index[place], *place[dim + 1 :])
        terms.setdefault(target, [a[target]] * include_self).append(src[place])
    for target, found in terms.items():
        value = COMBINE[reduce](found)
        result[target] = np.floor(value) if a.dtype.kind == "i" else value
    return result


def index_reduce(a, dim, index, source, reduce, include_self=True):
    places = np.broadcast_to(index.reshape(-1, *[1] * (a.ndim - dim - 1)), source.shape)
    return scatter_reduce(a, dim, places, source, reduce, include_self)


def places(size, stride, offset):
    return offset + np.tensordot(stride, np.indices(size), 1).astype(int)


def as_strided(a, size, stride, offset=0):
    return a.ravel()[places(size, stride, offset)]


def in_fresh_storage(name):
    """What these ops read depends on the layout, which the table's checks vary."""
    return lambda t, a, *rest: getattr(t, name)(a.clone(memory_format=t.contiguous_format), *rest)


def replaced(a, index, values):
    result = a.copy()
    result[index] = values
    return result


def put(a, index, source, accumulate=False):
    result = a.flatten()
    np.add.at(result, index.ravel(), source.ravel()) if accumulate else result.put(index, source)
    return result.reshape(a.shape)


def nonzero_static(a, size, fill_value=-1):
    return np.concatenate([np.argwhere(a), np.full((size, a.ndim), fill_value)])[:size]


def combinations(a, r=2, with_replacement=False):
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return np.array(list(choose(a, r))).reshape(-1, r)


STRIDES = [call(x(3, 4), (2, 2), (1, 2)), call(x(9), (3, 4), (2, 1), 1), call(x(4), (2, 3), (0, 1)), call(x(2), (), ())]
COPIES = {
    "alias": (np.copy, ()),
    "view": (np.reshape, ((3, -1),)),
    "diagonal": (np.diagonal, (1,)),
    "expand": (np.broadcast_to, ((2, 2, 3),)),
    "unfold": (lambda a, *_: np.lib.stride_tricks.sliding_window_view(a, 2, 1), (1, 2, 1)),
    "narrow": (lambda a, *_: a[:, 1:], (1, 1, 2)),
    "select": (lambda a, *_: a[:, 2], (1, 2)),
    "unbind": (tuple, ()),
    "permute": (np.transpose, ((1, 0),)),
    "t": (np.transpose, ()),
    "transpose": (np.swapaxes, (0, 1)),
    "split": (lambda a, _: (a[:1], a[1:]), (1,)),
    "split_with_sizes": (lambda a, *_: (a[:, :1], a[:, 1:]), ((1, 2), 1)),
    "squeeze": (np.squeeze, ()),
    "unsqueeze": (np.expand_dims, (1,)),
}

ROWS = [
    *(
        Row(
            "scatter_reduce",
            scatter_reduce,
            [
                call(x(4, 3), 0, INDEX, x(3, 3), reduce),
                call(x(3, 4), 1, INDEX[:2], x(2, 3), reduce, include_self=False),
                call(x(3), 0, SLICES[:0], x(0), reduce, include_self=False),
            ],
            REALS,
            [
                (call(x(2), 0, SLICES, x(3), reduce), RuntimeError, "index 2"),
                (call(x(3), 0, SLICES, x(3), "median"), RuntimeError, "median"),
            ],
            variant=reduce,
            large=[call(x(2000, 64), 0, EDGES[:, None].repeat(64, 1), x(20_000, 64), reduce, include_self=False)],
        )
        for reduce in COMBINE
    ),
    Row(
        "scatter_reduce",
        scatter_reduce,
        [call(x(4, 3), 0, INDEX, x(3, 3), reduce) for reduce in ("prod", "mean")],
        ["complex128"],
        in_pytorch=False,  # which has no complex gradients for it
        variant="complex",
    ),
    Row(
        "index_reduce",
        index_reduce,
        [
            call(x(3, 5), 0, SLICES, x(3, 5), reduce, include_self=own)
            for reduce, own in [("prod", True), ("mean", True), ("mean", False), ("amax", False), ("amin", True)]
        ],
        REALS,
        [(call(x(3, 2), 0, SLICES, x(3, 3), "amax"), RuntimeError, r"\(3, 2\)")],
        large=[call(x(2000, 64), 0, EDGES, x(20_000, 64), "amax")],
    ),
    Row(
        "put",
        put,
        [call(x(2, 3), np.array([[4], [-1]]), x(2)), call(x(4), SLICES, x(3), True)],
        NUMBERS,
        [(call(x(4), SLICES, x(2)), IndexError, r"\(2,\)")],
    ),
    Row(
        "select_scatter",
        lambda a, src, dim, index: replaced(a, (slice(None), index), src),
        [call(x(2, 3), x(2), 1, -1)],
        REALS,
        [(call(x(2, 3), x(1), 1, 0), RuntimeError, r"\(2,\).*\(1,\)")],
    ),
    Row(
        "slice_scatter",
        lambda a, src, dim, *bounds: replaced(a, (slice(None), slice(*bounds)), src),
        [call(x(2, 5), x(2, 2), 1, 1, None, 2)],
        REALS,
    ),
    Row("diagonal_scatter", lambda a, src, _: replaced(a, ([0, 1], [1, 2]), src), [call(x(2, 3), x(2), 1)], NUMBERS),
    Row("fill", np.full_like, [call(x(2, 3), 2)], NUMBERS, order=0),
    Row("relu_", lambda a: np.maximum(a, 0), [call(x(2, 3))], function=lambda t, a: t.relu_(a.clone())),
    Row("zero_", np.zeros_like, [call(x(2, 3))], NUMBERS, order=0, function=lambda t, a: t.zero_(a.clone())),
    *(
        Row(
            name,
            as_strided,
            STRIDES,
            NUMBERS,
            [
                (call(x(4), (2, 2), (2, 1), 1), RuntimeError, "4 elements"),
                (call(x(4), (2,), (-1,)), RuntimeError, "-1"),
            ],
            function=in_fresh_storage(name),
        )
        for name in ("as_strided", "as_strided_copy")
    ),
    Row(
        "as_strided_scatter",
        lambda a, src, *geometry: replaced(a.ravel(), places(*geometry), src).reshape(a.shape),
        [call(x(3, 3), x(2, 2), (2, 2), (1, 3), 1)],
        NUMBERS,
        function=in_fresh_storage("as_strided_scatter"),
        in_pytorch=False,  # whose gradient for the input is not that of finite differences
    ),
    Row(
        "resize_as_",
        lambda a, b: a.ravel()[: b.size].reshape(b.shape),
        [call(x(2, 3), x(2, 2))],
        order=0,
        function=in_fresh_storage("resize_as_"),
    ),
    *(Row(f"{name}_copy", view, [call(x(2, 3), *rest)]) for name, (view, rest) in COPIES.items()),
    *(
        Row(
            name,
            getattr(np, name),
            [call(x(2, 4, 2), 2), call(x(3, 3, 3), [1, 2])],
            bad=[(call(x(3, 3, 3), 2), RuntimeError, "2 equal"), (call(x(), 1), RuntimeError, "too few")],
        )
        for name in ("hsplit", "vsplit", "dsplit")
    ),
    Row("split_with_sizes", lambda a, *_: (a[:, :1], a[:, 1:]), [call(x(2, 3), (1, 2), 1)]),
    Row("atleast_3d", np.atleast_3d, [call(x()), call(x(2), x(2, 3), x(1, 2, 1, 2))]),
    Row("dstack", np.dstack, [call([x(2), x(1, 2)]), call([x(2, 3, 2), x(2, 3)])]),
    Row(
        "block_diag",
        block_diag,
        [call(x(2, 3), x(2), x(), x(0, 1))],
        NUMBERS,
        [(call(x(1, 1, 2)), RuntimeError, r"\(1, 1, 2\)")],
    ),
    Row("diagflat", np.diagflat, [call(x(2, 2)), call(x(2), -1)]),
    Row(
        "rot90",
        np.rot90,
        [call(x(2, 3, 2), k, (2, 1)) for k in range(-1, 3)],
        bad=[(call(x(2, 2), 1, (0, 0)), RuntimeError, r"\(0, 0\)")],
    ),
    Row("adjoint", lambda a: a.conj().mT, [call(x(2, 3, 2))], NUMBERS),
    *(
        Row(
            f"Tensor.{name}",
            lambda a: a.conj().T,
            [call(x(2, 3))],
            NUMBERS,
            function=lambda t, a, n=name: getattr(a, n),
        )
        for name in ("H", "mH")
    ),
    Row("vander", np.vander, [call(x(3)), call(x(2), 4, True), call(x(2), 0)], (*WIDE, "int64"), in_pytorch=False),
    Row("combinations", combinations, [call(x(4)), call(x(2), 3, True), call(x(2), 3)], FLOATS),
    Row("unravel_index", np.unravel_index, [call(INDEX * 5, (2, 3, 2))], ["int64"], order=0),
    Row(
        "nonzero_static",
        nonzero_static,
        [call(INDEX, size=3), call(INDEX, size=8, fill_value=9), call(x(0), size=2), call(x(2, 2), size=0)],
        order=0,
    ),
]
