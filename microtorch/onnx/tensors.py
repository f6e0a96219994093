"""ONNX's element types and tensors, as ours."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.ops.making.creation import tensor

NIBBLES = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}  # held a byte each, for DequantizeLinear


def dtype_of(element_type: int) -> dtypes.dtype:
    if element_type <= TensorProto.UNDEFINED:
        raise ValueError(f"onnx.load: the model is damaged: {element_type} is not an element type")
    known = element_type in helper.get_all_tensor_dtypes()
    if not known or (name := helper.tensor_dtype_to_np_dtype(element_type).name) not in dtypes.BY_NAME:
        raise NotImplementedError(f"element type {TensorProto.DataType.Name(element_type) if known else element_type}")
    return dtypes.named(name)


def element_type_of(dtype: dtypes.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype._numpy)


def tensor_of(proto: TensorProto) -> Tensor:
    if proto.data_location == TensorProto.EXTERNAL:
        raise ValueError(f"onnx.load: the data of {proto.name!r} is in another file, so pass the model's path")
    stored_as = NIBBLES.get(proto.data_type) or dtype_of(proto.data_type)._numpy  # type: ignore[call-overload]
    try:
        array = numpy_helper.to_array(proto)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"onnx.load: the tensor {proto.name!r} is damaged: {error}") from None
    if list(array.shape) != list(proto.dims):
        raise ValueError(f"onnx.load: the tensor {proto.name!r} is damaged: its shape is {list(proto.dims)}")
    return tensor(array.astype(stored_as, copy=False))
