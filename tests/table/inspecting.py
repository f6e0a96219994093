"""Ops that read a tensor's shape or dtype and not its values, and dropout where it leaves nothing to chance."""

import numpy as np

from table.row import NUMBERS, Row, call, x

SHAPES = [call(x(2, 3)), call(x()), call(x(0, 2))]

ROWS = [
    Row("zeros_like", np.zeros_like, SHAPES, NUMBERS, order=0),
    Row("ones_like", np.ones_like, SHAPES, NUMBERS, order=0),
    Row("full_like", np.full_like, [call(x(2, 3), 7), call(x(), -2)], NUMBERS, order=0),
    Row("empty_like", np.ones_like, SHAPES, NUMBERS, order=0, function=lambda t, a: t.empty_like(a).fill_(1)),
    Row("numel", np.size, SHAPES, NUMBERS, order=0),
    Row("is_complex", np.iscomplexobj, SHAPES, NUMBERS, order=0),
    Row("is_floating_point", lambda a: a.dtype.kind == "f", SHAPES, NUMBERS, order=0),
    Row("is_signed", lambda a: a.dtype.kind != "u", SHAPES, (*NUMBERS, "uint8"), order=0),
    Row("is_nonzero", bool, [call(x()), call(np.zeros(1))], order=0, bad=[(call(x(2)), RuntimeError, r"\(2,\)")]),
    Row("is_same_size", lambda a, b: a.shape == b.shape, [call(x(2), x(2)), call(x(2), x(1, 2))], order=0),
    *(Row(name, lambda a: False, SHAPES, order=0) for name in ("is_conj", "is_inference", "is_neg")),
    *(
        Row(
            f"nn.functional.{name}",
            lambda a, p, training=True: a * (1 - p * training),
            [call(x(*shape), 0.0), call(x(*shape), 1.0), call(x(*shape), 0.5, training=False)],
            bad=[(call(x(*shape), 1.5), ValueError, "1.5")],
        )
        for name, shape in [("dropout", (2, 3)), ("dropout1d", (2, 3, 2)), ("dropout2d", (2, 2, 1, 2))]
    ),
]
