"""Checkpoints: `save` writes a safetensors file, and `load` reads one, or PyTorch's weights."""

from microtorch.serialization.files import load, save

__all__ = ["load", "save"]
