import numpy as np

from table.row import NUMBERS, Row, call, x

SHAPES = [
    ((3,), (3,)), ((2, 3), (3,)), ((3,), (3, 2)), ((2, 3), (3, 4)), ((2, 2, 3), (3,)), ((3,), (2, 3, 2)),
    ((2, 2, 3), (3, 2)), ((2, 3), (2, 3, 2)), ((2, 2, 3), (2, 3, 1)), ((2, 1, 2, 3), (3, 3, 2)), ((3, 2, 0), (3, 0, 3)),
    ((0, 2, 3), (3, 2)), ((1, 1), (1, 1)),
]  # fmt: skip


def gemm(a, b, c=0, alpha=1, beta=1, trans_a=False, trans_b=False):
    return alpha * ((a.mT if trans_a and a.ndim > 1 else a) @ (b.T if trans_b else b)) + beta * c


def added(product):
    return lambda c, a, b, beta=1, alpha=1: beta * c + alpha * product(a, b)


def refused(*args, match=None):
    return (
        call(*args),
        RuntimeError,
        match or ".*".join(str(a.shape).replace("(", r"\(").replace(")", r"\)") for a in args[-2:]),
    )


ROWS = [
    Row(
        "matmul",
        np.matmul,
        [call(x(*a), x(*b)) for a, b in SHAPES],
        NUMBERS,
        [
            refused(x(2, 3), x(4, 5)),
            refused(x(3), x(4)),
            refused(x(), x(3)),
            refused(x(2, 2, 3), x(3, 3, 2)),
            refused(np.ones((2, 2), np.float32), x(2, 2), match="float32.*float64"),
            (call(np.ones((2, 2), bool), np.ones((2, 2), bool)), NotImplementedError, "bool"),
        ],
        large=[
            call(x(300, 500), x(500, 400)),
            call(x(8, 6, 100, 32), x(8, 6, 32, 100)),
            call(x(16, 100, 200), x(200, 60)),
            call(x(20000, 3, 3), x(20000, 3, 1)),
            call(x(100000, 3), x(3, 3)),
            call(x(1000), x(1000, 700)),
            call(x(40, 100, 120), x(120)),
        ],
    ),
    Row("matmul", lambda a: a @ a, [call(x(3, 3)), call(x(3))], NUMBERS, function=lambda t, a: a @ a, variant="itself"),
    Row(
        "gemm",
        gemm,
        [
            call(x(2, 3), x(3, 4)),
            call(x(2, 3), x(3, 4), x(4), alpha=2, beta=-3),
            call(x(3, 2), x(4, 3), x(2, 1), trans_a=True, trans_b=True),
            call(x(2, 3, 2), x(3, 4), x(2, 1, 4), trans_a=True, alpha=-1),
            call(x(3), x(4, 3), x(4), trans_a=True, trans_b=True),
            call(x(2, 0), x(0, 3), x(), beta=2),
            call(x(2, 3), x(3, 4), x(2, 4), beta=0),
        ],
        NUMBERS,
        [
            refused(x(2, 3), x(3), match=r"\(3,\)"),
            refused(x(2, 3), x(3, 4), x(5, 2, 4), match=r"\(5, 2, 4\)"),
            refused(x(3), x(3, 4), x(1, 4), match=r"\(1, 4\)"),
            refused(x(), x(1, 4)),
        ],
        in_pytorch=False,
    ),
    Row(
        "gemm",
        gemm,
        [call(x(2, 3), x(3, 4), x(4), alpha=2 - 1j, beta=0.5j)],
        ("complex128", "complex64"),
        in_pytorch=False,
        variant="complex",
    ),
    Row(
        "nn.functional.linear",
        lambda a, w, b=0: a @ w.T + b,
        [call(x(2, 3), x(4, 3), x(4)), call(x(2, 2, 3), x(4, 3)), call(x(3), x(4, 3), x(4)), call(x(2, 3), x(3))],
        NUMBERS,
        [refused(x(2, 3), x(4, 5))],
        large=[
            call(x(8, 64, 256), x(384, 256), x(384)),
            call(x(1, 1024), x(2048, 1024)),
            call(x(4096, 64), x(1, 64), x(1)),
        ],
    ),
    Row(
        "mm",
        np.matmul,
        [call(x(2, 3), x(3, 4))],
        NUMBERS,
        [refused(x(3), x(3, 4))],
        large=[call(x(700, 200), x(200, 500))],
    ),
    Row(
        "bmm",
        np.matmul,
        [call(x(2, 2, 3), x(2, 3, 4))],
        NUMBERS,
        [refused(x(1, 2, 3), x(2, 3, 4))],
        large=[call(x(64, 50, 70), x(64, 70, 90)), call(x(512, 1, 64), x(512, 64, 20))],
    ),
    Row(
        "mv", np.matmul, [call(x(2, 3), x(3))], NUMBERS, [refused(x(2, 3), x(3, 1))], large=[call(x(900, 700), x(700))]
    ),
    Row(
        "dot",
        np.dot,
        [call(x(5), x(5)), call(x(0), x(0))],
        NUMBERS,
        [refused(x(2), x(3))],
        large=[call(x(500000), x(500000))],
    ),
    Row("outer", np.outer, [call(x(2), x(3))], NUMBERS, [refused(x(2, 1), x(3))], large=[call(x(900), x(700))]),
    Row(
        "addmm",
        added(np.matmul),
        [call(x(2, 4), x(2, 3), x(3, 4)), call(x(4), x(2, 3), x(3, 4), beta=2, alpha=-3)],
        NUMBERS,
        [refused(x(3), x(2, 3), x(3, 4), match=r"\(3,\)")],
        large=[call(x(400, 300), x(400, 200), x(200, 300), beta=2, alpha=-3)],
    ),
    Row(
        "addmv",
        added(np.matmul),
        [call(x(2), x(2, 3), x(3)), call(x(), x(2, 3), x(3), beta=2, alpha=3)],
        NUMBERS,
        large=[call(x(900), x(900, 700), x(700))],
    ),
    Row(
        "baddbmm",
        added(np.matmul),
        [call(x(2, 2, 4), x(2, 2, 3), x(2, 3, 4), beta=2), call(x(4), x(2, 2, 3), x(2, 3, 4))],
        NUMBERS,
        large=[call(x(32, 1, 100), x(32, 100, 64), x(32, 64, 100))],
    ),
    Row(
        "addbmm",
        added(lambda a, b: (a @ b).sum(0)),
        [call(x(2, 4), x(3, 2, 3), x(3, 3, 4), alpha=2), call(x(4), x(0, 2, 3), x(0, 3, 4), beta=3)],
        NUMBERS,
        large=[call(x(100, 120), x(32, 100, 64), x(32, 64, 120))],
    ),
]
