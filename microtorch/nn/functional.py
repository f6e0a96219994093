"""Layers and losses as functions."""

# ruff: noqa: F401
from microtorch.nn.stateless import log_softmax, relu, softmax
from microtorch.ops.activations import gelu, sigmoid, tanh
from microtorch.ops.gathering import one_hot
from microtorch.ops.losses import cross_entropy, mse_loss
from microtorch.ops.normalization import batch_norm, group_norm, layer_norm, rms_norm
from microtorch.ops.products import linear
from microtorch.ops.rearranging import pad
from microtorch.ops.sampling import dropout
