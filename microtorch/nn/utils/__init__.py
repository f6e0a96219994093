"""Helpers for training loops."""

from microtorch.nn.utils import rnn, stateless
from microtorch.nn.utils.clip_grad import clip_grad_norm_ as clip_grad_norm_, clip_grad_value_ as clip_grad_value_
