"""A plain float64 NumPy account of the fused product, sharing nothing with the package, and random operands for it."""

import ml_dtypes
import numpy as np
from scipy import special

import microtorch
from microtorch.fused import QuantizedTensor

E3M0 = [0, 0.25, 0.5, 1, 2, 4, 8, 16]
CODES = {  # what each code stands for
    "int8": np.arange(256, dtype="u1").view("i1"),
    "uint8": np.arange(256),
    "int4": np.array([*range(8), *range(-8, 0)]),
    "uint4": np.arange(16),
    "float8_e4m3fn": np.arange(256, dtype="u1").view(ml_dtypes.float8_e4m3fn).astype("f4"),
    "float8_e5m2": np.arange(256, dtype="u1").view(ml_dtypes.float8_e5m2).astype("f4"),
    "float4_e2m1": np.arange(16, dtype="u1").view(ml_dtypes.float4_e2m1fn).astype("f4"),
    "float4_e3m0": np.array([*E3M0, *(-x for x in E3M0)]),
}
INTEGERS = ["int8", "uint8", "int4", "uint4"]
FLOATS = ["float64", "float32", "float16", "bfloat16"]

ELTWISE = {  # with the parameters that the tests give them
    ("relu",): lambda x: np.maximum(x, 0),
    ("relu", 0.25): lambda x: np.where(x < 0, x / 4, x),
    ("elu", 1.5): lambda x: np.where(x > 0, x, 1.5 * np.expm1(x)),
    ("tanh",): np.tanh,
    ("logistic",): special.expit,
    ("gelu_erf",): lambda x: x * special.ndtr(x),
    ("gelu_tanh",): lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    ("swish", 1.7): lambda x: x * special.expit(1.7 * x),
    ("mish",): lambda x: x * np.tanh(special.softplus(x)),
    ("soft_relu", 2): lambda x: special.softplus(2 * x) / 2,
    ("soft_relu", -1): special.log_expit,
    ("hardsigmoid",): lambda x: np.clip(x + 3, 0, 6) / 6,
    ("hardswish",): lambda x: x * np.clip(x + 3, 0, 6) / 6,
    ("abs",): np.abs,
    ("exp",): np.exp,
    ("log",): np.log,
    ("sqrt",): np.sqrt,
    ("square",): np.square,
    ("round",): np.rint,
    ("linear", 0.5, -3): lambda x: x / 2 - 3,
    ("pow", 2, 3): lambda x: 2 * x**3,
    ("clip", -1, 2.5): lambda x: np.clip(x, -1, 2.5),
}
BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "min": np.minimum, "max": np.maximum,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


def tensor(values, dtype=None):
    return microtorch.from_numpy(np.array(values, dtype, order="K"))


def pick(rng, options):
    options = list(options)
    return options[rng.integers(len(options))]


def values_of(result):
    if isinstance(result, QuantizedTensor):
        data = result.data.cpu().numpy()
        codes = np.stack([data % 16, data // 16], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
        return CODES[result.dtype][codes[..., : result.shape[-1]]].astype("f8")
    return result.detach().cpu()._array.astype("f8")


def in_pairs(codes):
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return (even[..., ::2] + 16 * even[..., 1::2]).astype("u1")


def repeated(values, sizes, shape):
    for axis in (-2, -1):
        if values.shape[axis] > 1:
            values = values.repeat(sizes[axis], axis).take(range(shape[axis]), axis)
    return values


def grouped_shape(rng, shape, sizes):
    counts = (*shape[:-2], *(-(-extent // size) for extent, size in zip(shape[-2:], sizes)))
    return tuple(count if rng.random() < 0.65 else 1 for count in counts)


def random_factor(rng, name, shape, groups, scales=None):
    """A factor of (..., free, K) and its values. `scales` are what its scales are drawn from, or None for none."""
    sizes, zero_sizes = ((pick(rng, [1, 1, 1, 3, 32]), pick(rng, groups)) for _ in range(2))
    turned = rng.random() < 0.5  # whether memory runs along the free axis
    if turned:
        shape, sizes, zero_sizes = (*shape[:-2], *shape[:-3:-1]), sizes[::-1], zero_sizes[::-1]
    if name in FLOATS:
        data = tensor(rng.standard_normal(shape), name)
        values = values_of(data)
    else:
        table = CODES[name].astype("f8")
        codes = rng.choice(np.flatnonzero(abs(table) < 500), shape).astype("u1")
        values = table[codes]
        data = tensor(in_pairs(codes) if len(table) == 16 else codes.view(name))
    scale = zero = None
    if name in INTEGERS and rng.random() < 0.7:
        kind = pick(rng, ["int32", *INTEGERS])
        codes = rng.integers(len(CODES.get(kind, range(256))), size=grouped_shape(rng, shape, zero_sizes))
        zeros = codes - 140 if kind == "int32" else CODES[kind][codes]
        values = values - repeated(zeros, zero_sizes, shape)
        zero = (
            QuantizedTensor(tensor(in_pairs(codes)), dtype=kind, shape=codes.shape)
            if "4" in kind
            else tensor(zeros, kind)
        )
    if scales is not None and rng.random() < 0.7:
        scale = tensor(rng.choice(scales, grouped_shape(rng, shape, sizes)), pick(rng, FLOATS[1:]))
        values = values * repeated(values_of(scale), sizes, shape)
    if scale is not None or zero is not None or (name.endswith(("4", "1", "0")) and name != "float64"):
        data = QuantizedTensor(
            data, scale, zero, dtype=name, shape=shape, group_size=sizes, zero_point_group_size=zero_sizes
        )
    return (data.mT, values.swapaxes(-1, -2)) if turned else (data, values)


def random_product(rng, src_types, weight_types, scales=None):
    """Source, weights, their product, and the product of their magnitudes."""
    m, k, n = (
        pick(rng, [0, 1, 1, 2, 3, 4, 5, 7, 13, 50]),
        pick(rng, [0, 1, 7, 32, 33, 64, 100, 131, 600]),
        pick(rng, [1, 3, 16, 17, 64, 65, 150]),
    )
    batch = pick(rng, [(), (), (), (2,), (3, 2)])
    a_batch, b_batch = ([pick(rng, [1, size]) for size in batch[rng.integers(len(batch) + 1) :]] for _ in range(2))
    groups = pick(rng, [(32, 64), (32, 128), (16,), (12, 36), (1, 32), (5,)])
    src, a = random_factor(rng, pick(rng, src_types), (*a_batch, m, k), groups, scales)
    weights, b = random_factor(rng, pick(rng, weight_types), (*b_batch, n, k), groups, scales)
    b = b.swapaxes(-1, -2)
    return src, weights.mT, a @ b, abs(a) @ abs(b)


def broadcastable(rng, shape):
    return tuple(pick(rng, [1, extent, extent]) for extent in shape[rng.integers(len(shape) + 1) :])


def rounded(x, name):
    """The nearest value of a type, with ties to the even code. Types without an infinity saturate."""
    if name in FLOATS or name == "float8_e5m2":
        return x.astype(name).astype("f8")
    if "int" in name:
        limits = ml_dtypes.iinfo(getattr(ml_dtypes, name) if "4" in name else name)
        return np.clip(np.rint(np.nan_to_num(x)), limits.min, limits.max)
    if name == "float8_e4m3fn":
        return np.clip(x, -448, 448).astype(name).astype("f8")
    if name == "float4_e2m1":
        return np.clip(np.nan_to_num(x), -6, 6).astype(ml_dtypes.float4_e2m1fn).astype("f8")
    # With no mantissa, a tie goes to the larger power of two, and the one next to zero goes to zero.
    middles = [np.nextafter(0.125, 1), 0.375, 0.75, 1.5, 3, 6, 12]
    return np.copysign(np.array(E3M0)[np.digitize(abs(np.nan_to_num(x)), middles)], x)
