"""Tensor, the recording of its history, and the engine that walks that history backwards."""
