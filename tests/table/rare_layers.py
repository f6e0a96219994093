"""The less common functions of `nn.functional`, but for the losses."""

import itertools
import math
from functools import partial

import numpy as np
from scipy import ndimage, special

from table.convolution import each
from table.pooling import WIDE, adaptive, average, largest, pooled, sliding
from table.row import FLOATS, Row, call, x


def row(name, *args, **kwargs):
    return Row(f"nn.functional.{name}", *args, **kwargs)


def elu(a, alpha=1):
    return np.where(a > 0, a, alpha * np.expm1(a))


def threshold(a, limit, value):
    return np.where(a > limit, a, value)


def celu(a, alpha=1):
    return np.where(a > 0, a, alpha * np.expm1(a / alpha))


def rrelu(a, lower=1 / 8, upper=1 / 3):
    return np.where(a > 0, a, a * (lower + upper) / 2)


IN_PLACE = {
    "relu_": (lambda a: np.maximum(a, 0), ()),
    "elu_": (elu, (0.5,)),
    "celu_": (celu, (0.5,)),
    "selu_": (lambda a: 1.0507009873554805 * elu(a, 1.6732632423543772), ()),
    "hardtanh_": (np.clip, (-0.5, 1)),
    "leaky_relu_": (lambda a, slope: np.where(a > 0, a, a * slope), (0.25,)),
    "rrelu_": (rrelu, ()),
    "threshold_": (threshold, (0.5, 3)),
}


def on_a_copy(name):
    def function(t, a, *settings):
        getattr(t.nn.functional, name)(copy := a * 1, *settings)
        return copy

    return function


def lp_pool(rank, a, p, *settings):
    return pooled(a, sliding(a.shape[-rank:], *settings), lambda values, *_: np.linalg.norm(values, p, -1))


def max_unpool(rank, a, indices, size, output_size=None):
    extents = output_size or [n * size for n in a.shape[-rank:]]
    result = np.zeros((*a.shape[:-rank], math.prod(extents)))
    np.put_along_axis(result, *(part.reshape(*a.shape[:-rank], -1) for part in (indices, a)), -1)
    return result.reshape(*a.shape[:-rank], *extents)


def fractional(rank, a, size, output_size, _random_samples, return_indices=False):
    found = []
    for plane, shifts in zip(a.reshape(-1, *a.shape[-rank:]), _random_samples.reshape(-1, rank)):
        axes = []
        for n, count, shift in zip(plane.shape, output_size, shifts[::-1] if rank == 2 else shifts):
            step = (n - size) / (count - 1)
            starts = [*(int((i + shift) * step) - int(shift * step) for i in range(count - 1)), n - size]
            axes.append([range(start, start + size) for start in starts])
        found.append(largest(lambda _, axes=axes: axes, rank, plane, return_indices=True))
    values, indices = (np.reshape(part, (*a.shape[:-rank], *output_size)) for part in zip(*found))
    return (values, indices) if return_indices else values


def fractional_sample(*shape):
    shifts = x(*shape[:2], len(shape) - 2, low=0, high=0.99, grad=False)
    return call(x(*shape), 2, output_size=(3, 2, 2)[: len(shape) - 2], _random_samples=shifts)


def local_response_norm(a, size, alpha=1e-4, beta=0.75, k=1):
    return a / (k + alpha * ndimage.uniform_filter1d(a**2, size, 1, mode="constant")) ** beta


def instance_norm(a, mean=None, variance=None, weight=None, bias=None, use_input_stats=True):
    axes, shape = tuple(range(2, a.ndim)), (-1, *[1] * (a.ndim - 2))
    if use_input_stats:
        standard = (a - a.mean(axes, keepdims=True)) / np.sqrt(a.var(axes, keepdims=True) + 1e-5)
    else:
        standard = (a - mean.reshape(shape)) / np.sqrt(variance.reshape(shape) + 1e-5)
    return standard if weight is None else standard * weight.reshape(shape) + bias.reshape(shape)


def unfold(a, kernel_size, dilation=1, padding=0, stride=1):
    (kh, kw), (dh, dw), (ph, pw), (sh, sw) = (each(n, 2) for n in (kernel_size, dilation, padding, stride))
    a = np.pad(a, [(0, 0)] * (a.ndim - 2) + [(ph, ph), (pw, pw)])
    corners = itertools.product(range(0, a.shape[-2] - (kh - 1) * dh, sh), range(0, a.shape[-1] - (kw - 1) * dw, sw))
    return np.stack([a[..., i::dh, j::dw][..., :kh, :kw].reshape(*a.shape[:-3], -1) for i, j in corners], -1)


def fold(a, size, kernel_size, *settings):
    """By the matrix of `unfold`."""
    matrix = unfold(np.eye(math.prod(size)).reshape(-1, 1, *size), kernel_size, *settings)
    planes = np.tensordot(a.reshape(*a.shape[:-2], -1, *matrix.shape[1:]), matrix, ([-2, -1], [1, 2]))
    return planes.reshape(*planes.shape[:-1], *size)


def keys(distance, slope):
    near, far = np.polyval([slope + 2, -slope - 3, 0, 1], distance), slope * np.polyval([1, -5, 8, -4], distance)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def weights_at(at, n, mode, padding_mode, align_corners=False):
    """The weight of each of `n` elements at one position, by spelling out a long padding."""
    pads = {"zeros": "constant", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    distances = abs(np.arange(-30, n + 30) - at)
    kernels = {"nearest": distances < 0.5, "bilinear": np.maximum(1 - distances, 0), "bicubic": keys(distances, -0.75)}
    return kernels[mode] @ np.pad(np.eye(n), [(30, 30), (0, 0)], pads[padding_mode])


def grid_sample(a, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    result = np.empty((*grid.shape[:-1], a.shape[1]))
    for point in np.ndindex(grid.shape[:-1]):
        values = a[point[0]]
        for n, along in zip(a.shape[:1:-1], grid[point]):
            at = np.interp(
                along, [-9, 9], [-4 * (n - 1), 5 * (n - 1)] if align_corners else [-4 * n - 0.5, 5 * n - 0.5]
            )
            values = values @ weights_at(at, n, mode, padding_mode, align_corners)
        result[point] = values
    return np.moveaxis(result, -1, 1)


def affine_grid(theta, size, align_corners):
    axes = [np.linspace(-1, 1, n) * (1 if align_corners else 1 - 1 / n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("nij,...j->n...i", theta, points)


def resized(a, size, mode, align_corners=False, antialias=False):
    if mode == "area":
        return average(adaptive, a.ndim - 2, a, size)
    for n, count in zip(a.shape[2:], size):
        places = np.linspace(0, n - 1, count) if align_corners else (np.arange(count) + 0.5) * n / count - 0.5
        if antialias:
            far = abs(np.arange(n) - places[:, None]) / max(n / count, 1)
            lanczos = np.sinc(far) * np.sinc(far / 3) * (far < 3)
            matrix = {"bilinear": np.maximum(1 - far, 0), "bicubic": keys(far, -0.5), "lanczos": lanczos}[mode]
            matrix /= matrix.sum(1, keepdims=True)
        else:
            matrix = np.array([weights_at(at, n, mode, "border", True) for at in places])
        a = np.tensordot(a, matrix, (2, 1))
    return a


def embedding_bag(indices, weight, offsets=None, mode="mean", per_sample_weights=None, padding_idx=None):
    rows = weight[indices] if per_sample_weights is None else weight[indices] * per_sample_weights[..., None]
    bags = zip(rows, indices) if offsets is None else zip(np.split(rows, offsets[1:]), np.split(indices, offsets[1:]))
    bags = [bag[named != padding_idx] for bag, named in bags]
    return np.array([getattr(bag, mode)(0) if len(bag) else np.zeros(weight.shape[1]) for bag in bags])


def multi_head_attention(q, k, v, width, heads, joined, bias, _k, _v, _zero, _p, out, out_bias):
    q, k, v = (
        (a @ w.T + b).reshape(*a.shape[:2], heads, -1)
        for a, w, b in zip((q, k, v), np.split(joined, 3), np.split(bias, 3))
    )
    weights = special.softmax(np.einsum("lnhd,snhd->nhls", q, k) * (heads / width) ** 0.5, -1)
    return np.einsum("nhls,snhd->lnhd", weights, v).reshape(*q.shape[:2], width) @ out.T + out_bias, weights.mean(1)


INDICES, OFFSETS = np.array([1, 0, 3, 3, 2, 1]), (0, 2, 2, 5)
PADDINGS = ("zeros", "border", "reflection")
POOLS = {
    "max_pool1d": (partial(largest, sliding, 1), call(x(2, 5), 2)),
    "max_pool2d": (partial(largest, sliding, 2), call(x(1, 4, 3), 2, 1)),
    "max_pool3d": (partial(largest, sliding, 3), call(x(1, 1, 3, 4, 3), 2, (1, 2, 2), 1)),
    "adaptive_max_pool1d": (partial(largest, adaptive, 1), call(x(2, 5), 2)),
    "adaptive_max_pool2d": (partial(largest, adaptive, 2), call(x(1, 4, 3), 2)),
    "adaptive_max_pool3d": (partial(largest, adaptive, 3), call(x(1, 3, 4, 3), (2, None, 1))),
    "fractional_max_pool2d": (partial(fractional, 2), fractional_sample(1, 2, 7, 4)),
    "fractional_max_pool3d": (partial(fractional, 3), fractional_sample(1, 1, 5, 4, 4)),
}

ROWS = [
    *(
        row(name, reference, [call(x(9), *settings)], WIDE, function=on_a_copy(name))
        for name, (reference, settings) in IN_PLACE.items()
    ),
    row("celu", celu, [call(x(9)), call(x(9), 0.5), call(x(9), -2)], bad=[(call(x(2), 0), RuntimeError, "alpha")]),
    row("rrelu", rrelu, [call(x(9)), call(x(9), 0.1, 0.9)], WIDE, [(call(x(2), 0.5, 0.2), RuntimeError, "0.5")]),
    row("threshold", threshold, [call(x(9), 1, 3)], (*FLOATS, "int64")),
    row("hardshrink", lambda a, width=0.5: a * (abs(a) > width), [call(x(9)), call(x(9), 1)]),
    row(
        "softshrink", lambda a, width=0.5: a - a.clip(-width, width), [call(x(9)), call(x(9), 1)],
        bad=[(call(x(2), -1), RuntimeError, "-1")],
    ),
    row("tanhshrink", lambda a: a - np.tanh(a), [call(x(9))], (*FLOATS, "int64", "complex128")),
    row("softsign", lambda a: a / (1 + abs(a)), [call(x(9))], (*FLOATS, "int64", "complex128")),
    row("softmin", lambda a, dim: special.softmax(-a, dim), [call(x(3, 4), 0)]),
    row(
        "gumbel_softmax", lambda a, **_: np.eye(3)[[1, 1]],
        [call(x(2, 3, grad=False), hard=hard) for hard in (False, True)],
        order=0, function=lambda t, a, hard: t.nn.functional.gumbel_softmax(a + a.new_tensor([0, 200, 0]), hard=hard),
    ),
    row("dropout3d", lambda a, p, training: a * (not training), [call(x(2, 1, 2, 2), 1, on) for on in (False, True)]),
    *(
        row(name, lambda a, p, training=False: a * (not training), [call(x(2, 3, 2), 0.5), call(x(2, 3, 2), 1, True)])
        for name in ("alpha_dropout", "feature_alpha_dropout")
    ),
    *(row(name, POOLS[name][0], POOLS[name][1:], WIDE) for name in POOLS if "3d" in name or "fractional" in name),
    *(
        row(f"{name}_with_indices", partial(reference, return_indices=True), [sample], ["float64"], order=1)
        for name, (reference, sample) in POOLS.items()
    ),
    row(
        "avg_pool3d", partial(average, sliding, 3),
        [call(x(1, 1, 2, 4, 3), 2), call(x(1, 3, 2, 3), 2, 2, 1, count_include_pad=False)],
        large=[call(x(4, 16, 16, 32, 32), 2)],
    ),
    row("adaptive_avg_pool3d", partial(average, adaptive, 3), [call(x(1, 3, 4, 2), 2), call(x(1, 1, 2, 2, 2), 1)]),
    *(
        row(
            f"lp_pool{rank}d", partial(lp_pool, rank),
            [call(x(1, *(4, 3, 2)[:rank]), 2, 2), call(x(1, *(4, 3, 2)[:rank], low=0.5), 1.5, 2, 1)],
        )
        for rank in (1, 2, 3)
    ),
    *(
        row(
            f"max_unpool{rank}d", partial(max_unpool, rank),
            [
                call(x(*places.shape), places, 2),
                call(x(*places.shape), places, 2, output_size=[2 * n + 1 for n in places.shape[1:]]),
            ],
            bad=[(call(x(*places.shape), places, 2, output_size=[9] * rank), ValueError, "9")],
        )
        for rank in (1, 2, 3)
        for places in [np.array([1, 2, 0, 3]).reshape(2, *[1] * (rank - 1), 2)]
    ),
    row(
        "local_response_norm", local_response_norm, [call(x(2, 5, 2), 3), call(x(1, 4, 2, 2), 2, 1.5, 0.5, 2)],
        bad=[(call(x(2, 3), 2), ValueError, r"\(2, 3\)")], large=[call(x(16, 96, 27, 27), 5)],
    ),
    row(
        "instance_norm", instance_norm,
        [
            call(x(2, 2, 5)),
            call(x(1, 2, 2, 3), None, None, x(2), x(2)),
            call(x(2, 2, 3), x(2, grad=False), x(2, low=0.5, grad=False), x(2), x(2), False),
        ],
        bad=[(call(x(2, 3, 1), x(3), x(3)), ValueError, r"\(2, 3, 1\)")],
    ),
    row(
        "unfold", unfold, [call(x(2, 2, 3, 3), 2), call(x(1, 4, 5), (2, 3), (2, 1), (1, 2), (1, 3))],
        bad=[(call(x(1, 1, 2, 2), 3), RuntimeError, r"\(3, 3\).*\(2, 2\)")], large=[call(x(8, 32, 32, 32), 3, 1, 1)],
    ),
    row(
        "fold", fold, [call(x(1, 8, 4), (3, 3), 2), call(x(6, 4), (2, 3), (2, 3), (2, 1), (1, 2), (1, 3))],
        bad=[(call(x(1, 4, 5), 3, 2), RuntimeError, r"4, 4.*\(1, 4, 5\)")],
        large=[call(x(8, 288, 1024), (32, 32), 3, 1, 1)],
    ),
    row(
        "grid_sample", grid_sample,
        [
            *(
                call(x(1, 2, 2, 3), x(1, 1, 3, 2), mode, padding, aligned)
                for mode in ("bilinear", "nearest", "bicubic")
                for padding, aligned in zip(PADDINGS * 2, (False, True, False, True, False, True))
            ),
            call(x(2, 1, 2, 2, 3), x(2, 1, 2, 1, 3, low=-1.2, high=1.2), align_corners=False),
        ],
        WIDE,
        [
            (call(x(1, 1, 2, 2), x(2, 1, 1, 2), align_corners=True), RuntimeError, r"\(2, 1, 1, 2\)"),
            (call(x(1, 1, 2, 2), x(1, 1, 1, 2), "linear"), ValueError, "linear"),
        ],
        large=[call(x(8, 16, 64, 64), x(8, 64, 64, 2, low=-1, high=1), align_corners=False)],
    ),
    row(
        "affine_grid", affine_grid, [call(x(2, 2, 3), (2, 1, 2, 3), False), call(x(1, 3, 4), (1, 1, 2, 3, 2), True)],
        bad=[(call(x(1, 2, 2), (1, 1, 2, 2), True), ValueError, r"\(1, 2, 2\)")],
        large=[call(x(32, 2, 3), (32, 3, 64, 64), False)],
    ),
    row(
        "interpolate", resized,
        [
            call(x(1, 2, 3, 4), (5, 3), mode="bicubic"),
            call(x(1, 1, 1, 3), (2, 7), mode="bicubic", align_corners=True),
            *(call(x(1, 1, 9, 2), (2, 5), mode=mode, antialias=True) for mode in ("bilinear", "bicubic", "lanczos")),
            call(x(1, 1, 5, 2), (2, 3), mode="area"),
        ],
        bad=[(call(x(1, 1, 2, 2), 3, antialias=True), ValueError, "antialias")],
        variant="filters",
        large=[
            call(x(8, 32, 20, 20), (40, 40), mode="bicubic"),
            call(x(1, 3, 480, 640), (224, 224), mode="bilinear", antialias=True),
        ],
    ),
    *(
        row(name, lambda a, scale_factor: a.repeat(2, 2).repeat(2, 3), [call(x(1, 2, 2, 3), scale_factor=2)])
        for name in ("upsample", "upsample_nearest")
    ),
    row("upsample_bilinear", lambda a, size: resized(a, size, "bilinear", True), [call(x(1, 2, 2, 3), (3, 4))]),
    row(
        "pixel_unshuffle",
        lambda a, r: np.stack([a[..., c, i::r, j::r] for c, i, j in np.ndindex(a.shape[-3], r, r)], -3),
        [call(x(2, 2, 2, 4), 2), call(x(1, 3, 3), 3)], bad=[(call(x(1, 3, 2), 2), RuntimeError, r"\(1, 3, 2\)")],
    ),
    row(
        "channel_shuffle", lambda a, groups: np.concatenate([a[:, i::3] for i in range(3)], 1), [call(x(2, 6, 2), 2)],
        bad=[(call(x(1, 3, 2), 2), RuntimeError, r"\(1, 3, 2\)")],
    ),
    row(
        "embedding_bag", embedding_bag,
        [
            *(call(INDICES, x(4, 2), OFFSETS, mode=mode) for mode in ("sum", "mean", "max")),
            *(call(INDICES.reshape(3, 2), x(4, 2, grad=False), mode=mode, padding_idx=3) for mode in ("mean", "max")),
            call(INDICES, x(4, 2), OFFSETS, mode="sum", per_sample_weights=x(6)),
        ],
        bad=[
            (call(INDICES, x(4, 2), OFFSETS[1:]), RuntimeError, "offsets"),
            (call(INDICES, x(4, 2)), ValueError, r"\(6,\)"),
        ],
        large=[call(np.arange(40_000) * 7 % 20_000, x(20_000, 64), tuple(range(0, 40_000, 20)))],
        function=lambda t, indices, weight, offsets=None, **options: t.nn.functional.embedding_bag(
            indices, weight, offsets and indices.new_tensor(offsets), **options
        ),
    ),
    row(
        "bilinear", lambda a, b, w, bias=0: np.einsum("...i,kij,...j->...k", a, w, b) + bias,
        [call(x(2, 3), x(2, 2), x(2, 3, 2), x(2)), call(x(3), x(2), x(1, 3, 2))],
        bad=[(call(x(2, 3), x(2, 3), x(2, 3, 2)), RuntimeError, r"\(2, 3, 2\)")],
    ),
    row(
        "conv_tbc", lambda a, w, b: sum(a[k : len(a) - len(w) + k + 1] @ w[k] for k in range(len(w))) + b,
        [call(x(4, 2, 2), x(2, 2, 3), x(3))],
    ),
    row(
        "multi_head_attention_forward", multi_head_attention,
        [call(x(2, 1, 2), x(3, 1, 2), x(3, 1, 2), 2, 2, x(6, 2), x(6), None, None, False, 0.0, x(2, 2), x(2))], WIDE,
    ),
]  # fmt: skip
