"""Graphs of primitives' calls: how they are rewritten, planned and run, for `compile`, `capture` and ONNX models."""
