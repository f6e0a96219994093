"""Utilities for training scripts."""

from microtorch.utils import data

__all__ = ["data"]
