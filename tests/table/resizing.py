import numpy as np

from table.convolution import each
from table.row import Row, call, x


def interpolate(a, size=None, scale_factor=None, mode="nearest", align_corners=None):
    for axis, n in enumerate(a.shape[2:]):
        factor = each(scale_factor, a.ndim - 2)[axis] if size is None else each(size, a.ndim - 2)[axis] / n
        at = np.arange(int(n * factor + 1e-9))
        if mode.startswith("nearest"):
            a = a.take(((at + 0.5 * (mode != "nearest")) / factor).astype(int), axis + 2)
        else:
            at = np.linspace(0, n - 1, len(at)) if align_corners else (at + 0.5) / factor - 0.5
            a = np.apply_along_axis(lambda row, at=at: np.interp(at, np.arange(len(row)), row), axis + 2, a)
    return a


def pixel_shuffle(a, r):
    result = np.empty((*a.shape[:-3], a.shape[-3] // r**2, a.shape[-2] * r, a.shape[-1] * r))
    for i, j in np.ndindex(r, r):
        result[..., i::r, j::r] = a[..., i * r + j :: r * r, :, :]
    return result


ROWS = [
    Row(
        "nn.functional.pixel_shuffle",
        pixel_shuffle,
        [call(x(2, 8, 1, 3), 2), call(x(9, 2, 1), 3), call(x(2, 2, 2), 1)],
        bad=[(call(x(3, 2, 2), 2), RuntimeError, r"\(3, 2, 2\).*side 2")],
        large=[call(x(4, 64, 48, 48), 2), call(x(4, 27, 64, 64), 3)],
    ),
    Row(
        "nn.functional.interpolate",
        interpolate,
        [
            call(x(1, 2, 2, 3), scale_factor=2),
            call(x(1, 1, 3, 5), (4, 2)),
            call(x(2, 1, 5), scale_factor=1.7, mode="nearest-exact"),
            call(x(1, 2, 2, 3), scale_factor=2, mode="bilinear"),
            call(x(1, 1, 3, 5), (4, 2), mode="bilinear", align_corners=True),
            call(x(2, 1, 5), scale_factor=1.7, mode="linear"),
            call(x(1, 1, 2, 2, 3), (3, 1, 3), mode="trilinear"),
        ],
        bad=[
            (call(x(1, 1, 2, 2)), ValueError, "size"),
            (call(x(1, 1, 2, 2), (2, 2, 2)), ValueError, r"\(2, 2, 2\)"),
            (call(x(1, 1, 2, 2), 3, align_corners=True), ValueError, "align_corners"),
            (call(x(1, 1, 2), 3, mode="bilinear"), NotImplementedError, r"bilinear.*\(1, 1, 2\)"),
            (call(x(1, 1, 2), scale_factor=0.1), RuntimeError, "output size"),
        ],
        large=[
            call(x(8, 32, 20, 20), scale_factor=2),
            call(x(8, 32, 20, 20), scale_factor=2, mode="bilinear"),
            call(x(1, 3, 480, 640), (224, 224), mode="bilinear"),
            call(x(1, 3, 480, 640), (224, 224)),
            call(x(8, 32, 500), scale_factor=3, mode="linear"),
            call(x(2, 8, 12, 16, 16), scale_factor=2, mode="trilinear"),
        ],
    ),
]
