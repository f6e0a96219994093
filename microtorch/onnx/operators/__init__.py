"""The table from ONNX's operators onto our ops. Importing a family adds its rows."""

from microtorch.onnx.operators import elementwise, layers, products, quantization, reductions, shapes
from microtorch.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
