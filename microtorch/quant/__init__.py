"""Weights in 8 or 4 bits, for smaller and faster models. See docs/quantisation.md."""

from microtorch.fused import QuantizedTensor
from microtorch.quant.modules import QuantizedLinear, quantize_model
from microtorch.quant.weights import fake_quantize, quantize

__all__ = ["QuantizedLinear", "QuantizedTensor", "fake_quantize", "quantize", "quantize_model"]
