"""ONNX in and out. This needs the `onnx` extra."""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ModuleNotFoundError("microtorch.onnx needs the onnx package: pip install onnx", name="onnx")

from microtorch.onnx import backend
from microtorch.onnx.exporting import export
from microtorch.onnx.loading import load

__all__ = ["backend", "export", "load"]
