"""The type in which an exported node computes. ONNX Runtime implements only some types for each operator."""

from microtorch.core import dtypes

AS_GIVEN = [
    "And", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Cast", "Concat", "Gather", "GatherElements",
    "Identity", "Not", "Or", "Reshape", "Shape", "Slice", "Split", "Transpose", "Xor",
]  # fmt: skip
WITHOUT_FLOAT64 = [
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "AveragePool", "Conv", "ConvTranspose", "Cosh", "Elu", "Erf",
    "GRU", "Gelu", "LSTM", "LeakyRelu", "RNN", "Resize", "Sinh", "Softplus", "Tan",
]  # fmt: skip
WITHOUT_INTEGERS = [*WITHOUT_FLOAT64, "Ceil", "Floor", "MaxPool", "Round"]
RESULT_TYPES = {
    **dict.fromkeys(["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"], dtypes.bool_),
    **dict.fromkeys(["ArgMax", "ArgMin", "Shape"], dtypes.int64),
}


def carrier_of(op: str, dtype: dtypes.dtype) -> dtypes.dtype:
    """This is `dtype` itself where the operator takes it."""
    widens_itself = dtype is dtypes.float16 and op != "CumSum"  # as ONNX Runtime does wherever ONNX allows float16
    if op in AS_GIVEN or widens_itself:
        return dtype
    if dtype.is_floating_point or op in WITHOUT_INTEGERS:
        is_wide = dtype in (dtypes.int32, dtypes.int64, dtypes.float64)
        return dtypes.float64 if is_wide and op not in WITHOUT_FLOAT64 else dtypes.float32
    return dtype if dtype.itemsize >= 4 else dtypes.int32


def is_exact(dtype: dtypes.dtype, carrier: dtypes.dtype) -> bool:
    return carrier is dtype or carrier.itemsize > dtype.itemsize
