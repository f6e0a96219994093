"""Single ONNX nodes at the corners of their inputs and attributes, to compare with ONNX Runtime."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

INT64_MAX, INT64_MIN = 2**63 - 1, -(2**63)
FLOATS, INTEGERS = ["f4", "f8", "f2"], ["i8", "i4", "i1", "u1"]


class Case(NamedTuple):
    op: str
    inputs: list[np.ndarray | None]
    attributes: dict[str, Any]

    def __repr__(self):
        shown = [x if x is None else (x.dtype.name, x.tolist() if x.size < 9 else x.shape) for x in self.inputs]
        return f"{self.op}{shown} {self.attributes}"


def each(op, *inputs, **attributes):
    """Every combination. Each input and attribute is a list of choices, and `opset` and `outputs` are among them."""
    for arrays in itertools.product(*inputs):
        for values in itertools.product(*attributes.values()):
            yield Case(op, list(arrays), {key: x for key, x in zip(attributes, values) if x is not None})


def data(*shape, dtype="f4"):
    values = np.random.default_rng(len(shape) + math.prod(shape)).standard_normal(shape)
    return np.asarray(values if dtype[0] == "f" else (values * 9).astype("i8")).astype(dtype)


def ints(*choices, dtype="i8"):
    return [None if x is None else np.array(x, dtype) for x in choices]


def reals(*choices):
    return ints(*choices, dtype="f4")


def extremes(dtype):
    if dtype[0] == "f":
        return np.array([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 1e-3, 30, -30, 1e3], dtype)
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 3, 7, -1, -2, -7, limits.max, limits.min + 1]).astype(dtype)


def elementwise():
    unary = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Tan Tanh ThresholdedRelu BitwiseNot"""
    for op in unary.split():
        yield from each(op, [*map(extremes, FLOATS + INTEGERS), data(), data(0, 2)])
    for op in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "ThresholdedRelu"):
        yield from each(op, [extremes("f4")], alpha=[0.3, 2.0, -1.5])
    yield from each("Gelu", [extremes("f4")], approximate=["tanh"])
    yield from each("IsInf", [extremes("f4")], detect_negative=[0, 1], detect_positive=[0, 1])
    binary = "Add Sub Mul Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual PRelu BitwiseAnd BitwiseXor"
    for dtype in FLOATS + INTEGERS:
        x = extremes(dtype)
        rows, divisors = np.repeat(x[:, None], len(x), 1), x if dtype[0] == "f" else x[1:]
        for op in binary.split():
            yield from each(op, [rows], [x, np.array(x[1])])
        yield from each("Div", [x[:, None]], [divisors])
        yield from each("Mod", [x[:, None]], [divisors], fmod=[1] if dtype[0] == "f" else [0, 1])
        bounds = [None, np.array(1, dtype), np.array(3, dtype)]
        yield from each("Clip", [x], bounds, bounds)
        yield from each("Where", [np.array([[True], [False]])], [x], [np.array(x[1])])
        yield from each("Cast", [x], to=[9, 1, 10, 11])
        yield from each("Cast", [abs(data(9, dtype=dtype)), data(9, dtype="i4")], to=[2, 3, 5, 6, 7])
    yield from each("Pow", [extremes("f4")[:, None]], [extremes("f4"), *ints([2, -1, 0], 3), *reals(0.5, 2, 0, -0.5)])
    yield from each("Pow", ints([[1], [-1], [2], [7]]), [*ints([0, 1, 5], [-1, -2]), *reals([2, 3], 3, [0, -1])])
    yield from each("Pow", ints([4, 9, 12345]), reals(0.5, 2, [2]))
    yield from each("Pow", [data(5, dtype="f2"), data(5)], ints([2], dtype="f8"))
    for op in ("And", "Or", "Xor", "Equal"):
        yield from each(op, [np.array([[True], [False]])], [np.array([True, False])])


def reductions():
    special = np.array([[1, np.inf, 2], [-np.inf, -np.inf, -np.inf], [0, 0, 0], [90, 90, -90]], "f4")
    tensors = [data(2, 3, 4), data(2, 0, 3), special, data(3, 4, dtype="i4"), data(3, 4, dtype="f2")]
    for name in ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]:
        yield from each(f"Reduce{name}", tensors, ints(None, [], [-1], [1, 0], [1, 1]), keepdims=[0, 1])
        yield from each(f"Reduce{name}", [*tensors, data()], ints(None, []), noop_with_empty_axes=[0, 1])
        yield from each(f"Reduce{name}", tensors[:1], axes=[None, [-1, 0]], opset=[11])
    ties = [np.array([[1, 3, 3], [2, 2, 1]], dtype) for dtype in ("f4", "i4", "i8", "u1")]
    for op in ("ArgMax", "ArgMin"):
        yield from each(op, [*ties, special, data(0, 2)], axis=[0, -1], keepdims=[0, 1], select_last_index=[0, 1])
    for op in ("Softmax", "LogSoftmax"):
        yield from each(op, [*tensors[:2], special[2:]], axis=[None, 0, -1], opset=[11, 13])
    yield from each("CumSum", tensors, ints(0, -1, [1]), exclusive=[0, 1], reverse=[0, 1])
    yield from each("TopK", [*ties, special], ints([0], [1], [2], [9]), axis=[0, -1], largest=[0, 1], outputs=[2])


def shapes():
    x, empty = data(2, 3, 4), data(2, 0, 4)
    ends = ints([0], [2], [-1], [-5], [-6], [5], [9], [INT64_MAX], [INT64_MIN], [2**31 - 1], [-(2**31)])
    yield from each("Slice", [data(5), data(0)], ends, ends, [None], ints([1], [2], [-1], [-3]))
    yield from each("Slice", [x], ints([1, -1]), ints([9, -9]), ints(None, [-1, 0]), ints([INT64_MAX, INT64_MIN]))
    yield from each("Slice", [x], ints([]), ints([]))
    yield from each("Shape", [x, data()], start=[None, 1, -1, 9, -9], end=[None, 0, -1, 9, -9])
    yield from each("Size", [x, empty, data()])
    yield from each("Reshape", [x, empty], ints([-1], [4, 0, 2], [0, 0, 0]), allowzero=[0, 1])
    yield from each("Reshape", [x, empty], ints([0, -1], [2, 0, -1]))
    yield from each("Flatten", [x, empty, data()], axis=[0, 1, 3, -1, -3])
    yield from each("Squeeze", [data(1, 3, 1), data()], ints(None, [], [0], [-1, 0], [0, 0], [1]))
    yield from each("Unsqueeze", [x, data()], ints([0], [-1, 0], [3, 1], [], 0))
    yield from each("Transpose", [x, empty, data(), data(3)], perm=[None, [1, 2, 0]])
    yield from each("Expand", [data(3, 1), data()], ints([], [1], [2, 1, 4], [3, 0], [0, 1, 1]))
    yield from each("Tile", [x, empty], ints([1, 2, 1], [0, 1, 2], [1, 1, 1]))
    yield from each("Concat", [x, empty], [x, empty], axis=[1, -2])
    yield from each("Split", [data(7), data(6), data(0)], ints([2, 0, 5], [0, 0, 0]), outputs=[3])
    yield from each("Split", [data(7), data(6), data(5), data(3)], num_outputs=[3], outputs=[3])
    pads = ints([0, 1, 0, 2], [1, 0, 2, 3], [0, -1, 0, 2], [0, 2, 0, -1], [-1, -1, 0, -1], [0, 5, 0, 9], [0, -4, 0, 1])
    yield from each("Pad", [data(3, 4), data(3, 4, dtype="i4")], pads, mode=["constant", "edge", "reflect", "wrap"])
    yield from each("Pad", [x, empty], ints([1, 2]), reals(None, 2, [2], np.nan), ints([-1], [1]))
    yield from each("Trilu", [x, empty, data(3, 3, dtype="i8")], ints(None, 1, -1, [2], 99, -99), upper=[0, 1])
    yield from each("Gather", [x], [*ints(0, -1, [], [[1, -2]]), *ints([1], -1, dtype="i4")], axis=[0, 1, -1])
    places = ints([[0, -1], [1, 0]], [[1]], [[]])
    yield from each("GatherElements", [data(2, 3)], places, axis=[0, -1])
    yield from each("GatherND", [x], ints([[1], [-1]], [[1, 2], [0, -1]], [1], [[[1]], [[0]]]), batch_dims=[0, 1])
    for reduction in ("none", "add"):
        yield from each("ScatterElements", [data(2, 3)], places[:1], [data(2, 2)], axis=[0, -1], reduction=[reduction])
    yield from each("ScatterND", [x], ints([[1, -1], [0, 0]]), [data(2, 4)])
    yield from each("ScatterND", [x], ints([-1]), [data(3, 4)])
    yield from each("NonZero", [extremes("f4"), data(2, 3) > 0, empty, *reals(0, 1)])
    classes = [*ints([0, 2, -1, 3, -4], 1, [[1], [0]]), *reals([0.9, 2.5, -1.5])]
    yield from each("OneHot", classes, [*ints(3, [3]), *reals(3.5)], [*reals([-1, 2]), *ints([0, 1])], axis=[0, -1])
    yield from each("ConstantOfShape", ints([], [0], [2, 3]))
    for dtype in ("i8", "i4", "f4", "f8"):
        yield from each("Range", *(ints(*values, dtype=dtype) for values in ([0, 5], [5, -3], [2, -3])))
    yield from each("Range", reals(0, 0.1, 1), reals(0.3, 0.7, 1, 1.3), reals(0.1, 0.3))


def windows():
    pads = ["SAME_UPPER", "SAME_LOWER", "VALID"]
    xs, ws = [data(1, 2, 5), data(2, 2, 6)], [data(2, 2, 1), data(2, 2, 2), data(2, 2, 3)]
    steps = {"strides": [[1], [2], [4]], "dilations": [[1], [2]]}
    for padding in {"auto_pad": pads}, {"pads": [None, [1, 0], [1, 2], [4, 3]]}:
        yield from each("Conv", xs, ws, **steps, **padding)
        yield from each("ConvTranspose", xs, ws, [data(2)], **steps, **padding, output_padding=[None, [1]])
    padding = {"auto_pad": [None, *pads], "output_shape": [[9], [10], [11], [12], [1, 2, 10]]}
    yield from each("ConvTranspose", xs[:1], ws, strides=[[2]], output_padding=[None, [1]], **padding)
    for op in ("Conv", "ConvTranspose"):
        yield from each(op, [data(1, 2, 4, 5), data(0, 2, 4, 5)], [data(2, 1, 2, 3)], group=[2], auto_pad=pads)
        yield from each(op, [data(1, 2, 3, 4, 5)], [data(2, 2, 2, 1, 3)], strides=[[1, 2, 2]], auto_pad=pads)
    pool = {"kernel_shape": [[1], [2], [3], [7]], "ceil_mode": [0, 1], **steps}
    for padding in {"auto_pad": pads}, {"pads": [None, [1, 0], [1, 2]]}:
        yield from each("MaxPool", xs, **pool, **padding)
        yield from each("AveragePool", xs, **pool, **padding, count_include_pad=[0, 1])
    for x in data(1, 2, 4, 5), data(1, 2, 4, 5, dtype="i1"), data(1, 2, 4, 5, dtype="f2"), data(0, 2, 4, 5):
        for op in ("MaxPool", "AveragePool"):
            yield from each(op, [x], kernel_shape=[[2, 3]], strides=[[2, 2]], pads=[[1, 0, 0, 1]], ceil_mode=[0, 1])
        yield from each("GlobalMaxPool", [x])
        yield from each("GlobalAveragePool", [x])


def resizing():
    rules = {"coordinate_transformation_mode": ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]}
    nearest = {"nearest_mode": ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]}
    factors = reals(*([1, s] for s in (0.1, 0.3, 0.6, 0.7, 0.9, 1.05, 1.1, 1.3, 1 / 3, 2, 3)))
    for mode in nearest, {"mode": ["linear"]}:
        yield from each("Resize", [data(2, 10), data(2, 6), data(2, 1)], [None], factors, **rules, **mode)
        for n, m in [(14, 18), (18, 14), (6, 20), (20, 6), (7, 1), (1, 4), (3, 9), (26, 22), (10, 25), (2, 82)]:
            yield from each("Resize", [data(2, n)], [None], [None], ints([2, m]), **rules, **mode)
        yield from each("Resize", [data(1, 2, 5, 6)], [None], reals([1.5, 0.7], [1, 1.1]), axes=[[3, -2]], **mode)
        yield from each("Resize", [data(1, 2, 5, 6)], reals([]), reals([1, 1, 2, 2]), opset=[11], **rules, **mode)
        yield from each("Resize", [data(2, 4)], reals([]), reals([]), ints([2, 7]), opset=[11], **mode)


def layers():
    x, c = data(2, 4, 3), data(4)
    yield from each("BatchNormalization", [x, data(2, 4), data(0, 4, 3)], [c], [c], [c], [c * c], epsilon=[None, 0.1])
    yield from each("InstanceNormalization", [x, data(2, 4, 1), data(0, 4, 3)], [c], [c])
    yield from each("GroupNormalization", [x], [c], [c], num_groups=[1, 2, 4])
    for op, outputs in ("LayerNormalization", [1, 3]), ("RMSNormalization", [1]):
        scales = [data(3), data(4, 3), data(1), data(2, 1, 3)]
        yield from each(op, [x, data(0, 4, 3)], scales, axis=[-1, 1, 0], outputs=outputs, opset=[23])
    yield from each("LpNormalization", [x, 0 * x], axis=[0, -1], p=[1, 2])
    yield from each("Dropout", [x], reals(None, 0.5), outputs=[1, 2])
    for dtype in ("f4", "i4"):
        factors = [data(*shape, dtype=dtype) for shape in [(3,), (3, 3), (2, 1, 3, 3), (0, 3), (3, 0)]]
        yield from each("MatMul", factors, factors)
    biases = [None, data(), data(3), data(3, 1), np.full((3, 3), np.nan, "f4")]
    yield from each("Gemm", [data(3, 3)], [data(3, 3)], biases, alpha=[1.0, 0.0], beta=[1.0, 0.0, 2.0], transA=[0, 1])
    yield from each("Gemm", [data(3, 0)], [data(0, 3)], biases[:3], beta=[2.0])
    for dtype in ("f4", "i4"):
        square = data(3, 3, dtype=dtype)
        yield from each("Einsum", [square], equation=["ii", "ii->i", "ba", "Ba", "...i->...", "i j -> j"])
        yield from each("Einsum", [square], [square[:1], square], equation=["ij,jk", "...j,...j", "ij,ij->", "aB,Ba"])


def quantisation():
    x = np.array([[0.5, 1.5, -2.5], [300, -300, np.inf]], "f4")
    for dtype in ("u1", "i1"):
        zero, codes = np.array(3, dtype), data(2, 3, dtype=dtype)
        for op, given in ("QuantizeLinear", x), ("DequantizeLinear", codes):
            yield from each(op, [given], reals(1, 0.3, [2]), [None, zero, zero[None]])
            yield from each(op, [given], reals([1, 2, 3]), [None, codes[0]], axis=[1, -1])
            yield from each(op, [given], reals([[1, 2], [3, 4]]), [None, codes[:, :2]], block_size=[2])
        weights = [data(3, 3, dtype=dtype), data(3, dtype=dtype)]
        yield from each("MatMulInteger", [codes, codes[0]], weights, [None, zero], [None, zero])
        scale = reals(0.3)
        yield from each("QLinearMatMul", [codes], scale, [zero], weights, scale, [zero], reals(7, [7]), [zero])
    yield from each("DequantizeLinear", [data(4, dtype="i4")], reals(0.3))
    yield from each("DynamicQuantizeLinear", [data(9), abs(data(9)), 0 * data(3), data(), data(0)], outputs=[3])


def filtering():
    x, factors = data(1, 2, 7, 9), reals([1, 1, 0.6, 0.4], [1, 1, 2, 1.3], [1, 1, 0.5, 3])
    rules = {"coordinate_transformation_mode": ["half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]}
    cubic = {"mode": ["cubic"], "cubic_coeff_a": [None, -0.5], "exclude_outside": [0, 1]}
    yield from each("Resize", [x], [None], factors, **rules, **cubic)
    yield from each("Resize", [x], [None], factors, antialias=[1], **cubic | {"mode": ["linear", "cubic"]})
    crop = {"coordinate_transformation_mode": ["tf_crop_and_resize"], "extrapolation_value": [5.0]}
    regions = reals([0, 0, 0.2, 0.1, 1, 1, 0.7, 0.9], [0, 0, -0.2, 0.9, 1, 1, 1.3, 0.1])
    yield from each("Resize", [x], regions, [None], ints([1, 2, 4, 5], [1, 2, 1, 12]), mode=["linear", "cubic"], **crop)
    policy = {"keep_aspect_ratio_policy": ["not_larger", "not_smaller"], "axes": [[2, 3]]}
    yield from each("Resize", [x], [None], [None], ints([5, 5], [20, 11]), mode=["nearest", "linear"], **policy)
    yield from each("LpPool", [x], kernel_shape=[[2, 3]], p=[1, 3], strides=[[2, 2]], pads=[None, [1, 0, 0, 2]])
    yield from each("LRN", [data(1, 6, 2, 2)], size=[1, 3, 5], alpha=[0.7])
    yield from each("DepthToSpace", [data(2, 18, 2, 3)], blocksize=[1, 3], mode=["DCR", "CRD"])
    yield from each("SpaceToDepth", [data(2, 3, 4, 6)], blocksize=[1, 2])
    corners = np.abs(data(2, 30, 4))
    limits = ints([3], [40]), reals([0], [0.3]), reals(None, [0.2])
    yield from each("NonMaxSuppression", [corners], [data(2, 3, 30)], *limits, center_point_box=[0, 1])


def recurrent():
    lengths = ints(None, [5, 5, 5], [2, 5, 1], dtype="i4")
    for op, gates, functions in (
        ("RNN", 1, ["Relu"]),
        ("GRU", 3, ["HardSigmoid", "Softsign"]),
        ("LSTM", 4, ["Tanh"] * 3),
    ):
        for direction, ways in ("forward", 1), ("reverse", 1), ("bidirectional", 2):
            weights = [[data(ways, gates * 4, n) / 2] for n in (2, 4)] + [[None, data(ways, gates * 8)]]
            state = [[None, data(ways, 3, 4)]] + [[data(ways, 3, 4) / 3], [None, data(ways, 12)]] * (op == "LSTM")
            forms = {"direction": [direction], "hidden_size": [4], "outputs": [2 + (op == "LSTM")], "opset": [14]}
            forms |= {"linear_before_reset": [0, 1]} if op == "GRU" else {}
            yield from each(op, [data(5, 3, 2)], *weights, lengths, *state, clip=[None, 0.8], **forms)
            settings = {"activation_alpha": [[0.3] * ways], "activation_beta": [[0.4] * ways]} if op == "GRU" else {}
            yield from each(op, [data(5, 3, 2)], *weights, activations=[functions * ways], **settings, **forms)


def older_opsets():
    x, old = data(1, 2, 4, 5), {"opset": [7, 8, 9, 10]}
    yield from each("Clip", [x], min=[None, -0.5], max=[None, 0.2], **old)
    yield from each("Pad", [x], pads=[[0, 0, 1, 2, 0, 0, 2, 0]], mode=["constant", "edge"], value=[None, 2.0], **old)
    yield from each("Slice", [x], starts=[[1, -3]], ends=[[9, -1]], axes=[None, [3, 2]], opset=[7, 9])
    yield from each("TopK", [x], k=[2], axis=[None, 2], outputs=[2], opset=[7, 9])
    yield from each("BatchNormalization", [x], *[[abs(data(2))]] * 4, spatial=[None, 1], opset=[7])
    yield from each("Upsample", [x], scales=[[1.0, 1.0, 2.0, 1.5]], mode=["nearest", "linear"], opset=[7])
    factors = reals([1, 1, 2, 1.5], [1, 1, 0.6, 0.7])
    yield from each("Upsample", [x], factors[:1], mode=["nearest", "linear"], opset=[9])
    yield from each("Resize", [x], factors, mode=["nearest", "linear"], opset=[10])
    for op in ("Softmax", "Hardmax", "Flatten"):
        yield from each(op, [x], axis=[None, 2], **old)


FAMILIES = [
    elementwise,
    reductions,
    shapes,
    windows,
    resizing,
    filtering,
    layers,
    recurrent,
    quantisation,
    older_opsets,
]
