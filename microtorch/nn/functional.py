"""Layers and losses as functions. Most are ops; the few that are defined here give an op another signature."""

# ruff: noqa: I001
import warnings

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.nn.modules.attention import multi_head_attention_forward
from microtorch.nn.modules.linear import bilinear
from microtorch.ops.arguments import check_tensors
from microtorch.ops.elementwise.activations import (
    elu, gelu, glu, hardsigmoid, hardswish, hardtanh, leaky_relu, logsigmoid, mish, prelu, relu6, selu, sigmoid, silu,
    softplus, tanh,
)  # fmt: skip
from microtorch.ops.elementwise.losses import (
    binary_cross_entropy, binary_cross_entropy_with_logits, gaussian_nll_loss, huber_loss, kl_div, l1_loss, mse_loss,
    poisson_nll_loss, smooth_l1_loss,
)  # fmt: skip
from microtorch.ops.elementwise.rare_activations import (
    alpha_dropout, celu, celu_, elu_, feature_alpha_dropout, gumbel_softmax, hardshrink, hardtanh_,
    leaky_relu_, relu_, rrelu, rrelu_, selu_, softshrink, softsign, tanhshrink, threshold, threshold_,
)  # fmt: skip
from microtorch.ops.making.sampling import dropout, dropout1d, dropout2d, dropout3d
from microtorch.ops.moving.embedding import embedding, embedding_bag
from microtorch.ops.moving.gathering import one_hot
from microtorch.ops.moving.rearranging import pad
from microtorch.ops.products import linear
from microtorch.ops.reducing.losses import cross_entropy, nll_loss
from microtorch.ops.reducing.margins import (
    cosine_embedding_loss, hinge_embedding_loss, margin_ranking_loss, multi_margin_loss, multilabel_margin_loss,
    multilabel_soft_margin_loss, pairwise_distance, pdist, soft_margin_loss, triplet_margin_loss,
    triplet_margin_with_distance_loss,
)  # fmt: skip
from microtorch.ops.reducing.normalization import (
    batch_norm, cosine_similarity, group_norm, instance_norm, layer_norm, normalize, rms_norm,
)  # fmt: skip
from microtorch.ops.sequences.alignment import ctc_loss
from microtorch.ops.sequences.attention import scaled_dot_product_attention
from microtorch.ops.sliding.convolution import (
    conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d,
)  # fmt: skip
from microtorch.ops.sliding.patches import fold, unfold
from microtorch.ops.sliding.pooling import (
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d,
    adaptive_max_pool1d_with_indices, adaptive_max_pool2d, adaptive_max_pool2d_with_indices, adaptive_max_pool3d,
    adaptive_max_pool3d_with_indices, avg_pool1d, avg_pool2d, avg_pool3d, fractional_max_pool2d,
    fractional_max_pool2d_with_indices, fractional_max_pool3d, fractional_max_pool3d_with_indices, local_response_norm,
    lp_pool1d, lp_pool2d, lp_pool3d, max_pool1d, max_pool1d_with_indices, max_pool2d, max_pool2d_with_indices,
    max_pool3d, max_pool3d_with_indices, max_unpool1d, max_unpool2d, max_unpool3d,
)  # fmt: skip
from microtorch.ops.sliding.resizing import (
    channel_shuffle, interpolate, pixel_shuffle, pixel_unshuffle, upsample, upsample_bilinear, upsample_nearest,
)  # fmt: skip
from microtorch.ops.sliding.warping import affine_grid, grid_sample

native_channel_shuffle = channel_shuffle

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d", "adaptive_max_pool3d_with_indices", "affine_grid", "alpha_dropout", "avg_pool1d",
    "avg_pool2d", "avg_pool3d", "batch_norm", "bilinear", "binary_cross_entropy", "binary_cross_entropy_with_logits",
    "celu", "celu_", "channel_shuffle", "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "cosine_embedding_loss", "cosine_similarity", "cross_entropy", "ctc_loss",
    "dropout", "dropout1d", "dropout2d", "dropout3d", "elu", "elu_", "embedding", "embedding_bag",
    "feature_alpha_dropout", "fold", "fractional_max_pool2d", "fractional_max_pool2d_with_indices",
    "fractional_max_pool3d", "fractional_max_pool3d_with_indices", "gaussian_nll_loss", "gelu", "glu", "grid_sample",
    "group_norm", "gumbel_softmax", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "hardtanh_",
    "hinge_embedding_loss", "huber_loss", "instance_norm", "interpolate", "kl_div", "l1_loss", "layer_norm",
    "leaky_relu", "leaky_relu_", "linear", "local_response_norm", "log_softmax", "logsigmoid",
    "lp_pool1d", "lp_pool2d", "lp_pool3d", "margin_ranking_loss", "max_pool1d", "max_pool1d_with_indices", "max_pool2d",
    "max_pool2d_with_indices", "max_pool3d", "max_pool3d_with_indices", "max_unpool1d", "max_unpool2d", "max_unpool3d",
    "mish", "mse_loss", "multi_head_attention_forward", "multi_margin_loss", "multilabel_margin_loss",
    "multilabel_soft_margin_loss", "native_channel_shuffle", "nll_loss", "normalize", "one_hot", "pad",
    "pairwise_distance", "pdist", "pixel_shuffle", "pixel_unshuffle", "poisson_nll_loss", "prelu", "relu", "relu6",
    "relu_", "rms_norm", "rrelu", "rrelu_", "scaled_dot_product_attention", "selu", "selu_", "sigmoid", "silu",
    "smooth_l1_loss", "soft_margin_loss", "softmax", "softmin", "softplus", "softshrink", "softsign", "tanh",
    "tanhshrink", "threshold", "threshold_", "triplet_margin_loss", "triplet_margin_with_distance_loss", "unfold",
    "upsample", "upsample_bilinear", "upsample_nearest",
]  # fmt: skip


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `max(input, 0)`."""
    if not isinstance(input, Tensor):
        check_tensors("relu", input=input)
    return input.relu_() if inplace else input.relu()


def _class_axis(op: str, input: Tensor, dim: int | None) -> int:
    check_tensors(op, input=input)
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warnings.warn(f"{op}: no dim was given, so dim={dim} is used", stacklevel=3)
    return dim


def softmax(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return `exp(input)`, scaled to sum to 1 along `dim`."""
    dim = _class_axis("softmax", input, dim)
    return input.softmax(dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the logarithm of `softmax`, computed stably."""
    dim = _class_axis("log_softmax", input, dim)
    return input.log_softmax(dim, dtype)


def softmin(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the `softmax` of `-input`."""
    dim = _class_axis("softmin", input, dim)
    return (-input).softmax(dim, dtype)


def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """`conv1d` of `(time, batch, channels)`, with a weight of `(width, channels, outputs)`."""
    check_tensors("conv_tbc", input=input, weight=weight)
    return conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1).contiguous()
