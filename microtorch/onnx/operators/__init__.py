"""The table from ONNX's operators onto our ops. Importing a family adds its rows."""

from microtorch.onnx.operators import (
    control,
    drawing,
    elementwise,
    images,
    layers,
    products,
    quantization,
    reductions,
    sequences,
    shapes,
    signals,
)  # fmt: skip
from microtorch.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
