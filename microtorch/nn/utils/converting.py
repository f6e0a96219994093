"""Turning a model's parameters into other forms."""

import copy
from collections.abc import Iterable
from typing import Any

from microtorch.core.attributes import memory_format as MemoryFormat
from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, describe
from microtorch.nn.modules.convolution import _ConvNd
from microtorch.nn.parameter import Parameter
from microtorch.ops.making.sampling import get_rng_state, set_rng_state
from microtorch.ops.moving.joining import cat


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """Return the parameters' elements, end to end."""
    return cat([parameter.flatten() for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Undo `parameters_to_vector`. The parameters then share the vector's memory."""
    parameters = list(parameters)
    sizes = [parameter.numel() for parameter in parameters]
    if vec.ndim != 1 or len(vec) < sum(sizes):
        raise RuntimeError(f"vector_to_parameters: expected a vector of {sum(sizes)} elements, got {describe(vec)}")
    for parameter, part in zip(parameters, vec.detach()[: sum(sizes)].split(sizes)):
        parameter.data = part.view_as(parameter)


@no_grad()
def fuse_conv_bn_weights(
    conv_w: Tensor, conv_b: Tensor | None, bn_rm: Tensor, bn_rv: Tensor, bn_eps: float, bn_w: Tensor | None,
    bn_b: Tensor | None, transpose: bool = False,
) -> tuple[Parameter, Parameter]:  # fmt: skip
    """Return the weight and bias of one convolution that also does the work of the batch norm after it."""
    scale, like = (1 if bn_w is None else bn_w) * (bn_rv + bn_eps).rsqrt(), conv_w if conv_b is None else conv_b
    weight = conv_w * scale.view(-1, *[1] * (conv_w.ndim - 1 - transpose))
    bias = ((0 if conv_b is None else conv_b) - bn_rm) * scale + (0 if bn_b is None else bn_b)
    learns = conv_b is not None and conv_b.requires_grad
    return Parameter(weight.to(conv_w.dtype), conv_w.requires_grad), Parameter(bias.to(like.dtype), learns)


def fuse_linear_bn_weights(
    linear_w: Tensor, linear_b: Tensor | None, bn_rm: Tensor, bn_rv: Tensor, bn_eps: float, bn_w: Tensor, bn_b: Tensor
) -> tuple[Parameter, Parameter]:
    """Return the weight and bias of one linear layer that also does the work of the batch norm after it."""
    return fuse_conv_bn_weights(linear_w, linear_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b)


def fuse_conv_bn_eval(conv: Any, bn: Any, transpose: bool = False) -> Any:
    """Return a copy of a convolution that also does the work of the batch norm after it. Both must be in `eval()`."""
    if conv.training or bn.training or bn.running_mean is None:
        raise AssertionError("fusing a batch norm needs both layers in eval(), and running statistics")
    fused, norm = copy.deepcopy(conv), (bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias)
    fused.weight, fused.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *norm, transpose)
    return fused


def fuse_linear_bn_eval(linear: Any, bn: Any) -> Any:
    """Return a copy of a linear layer that also does the work of the batch norm after it. Both must be in `eval()`."""
    return fuse_conv_bn_eval(linear, bn)


def _relaid(module: Any, rank: int, memory_format: MemoryFormat) -> Any:
    for layer in module.modules():
        if isinstance(layer, _ConvNd) and layer._rank == rank:
            layer.weight.data = layer.weight.detach().clone(memory_format=memory_format)
    return module


def convert_conv2d_weight_memory_format(module: Any, memory_format: MemoryFormat) -> Any:
    """Lay out the weight of each 2-D convolution in this format, and return the model."""
    return _relaid(module, 2, memory_format)


def convert_conv3d_weight_memory_format(module: Any, memory_format: MemoryFormat) -> Any:
    """Lay out the weight of each 3-D convolution in this format, and return the model."""
    return _relaid(module, 3, memory_format)


def skip_init(module_cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Make a module whose values you will set, using up no random numbers. It takes as long as making it plainly."""
    state = get_rng_state()
    try:
        return module_cls(*args, **kwargs)
    finally:
        set_rng_state(state)
