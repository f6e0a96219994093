"""Activation functions, under PyTorch's names. Each that has one input is also a post-op of `fused.matmul`."""

import math

from microtorch.formulas.arithmetic import clamp, maximum, minimum, where
from microtorch.formulas.elementary import exp, expm1, log1p_of_fraction, normal_cdf, normal_density, sigmoid
from microtorch.formulas.formula import define

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805  # Klambauer and others, 2017
CUBIC = 0.044715  # of GELU's approximation by tanh: Hendrycks and Gimpel, 2016

relu = define(
    "relu", lambda x: maximum(0, x), is_piecewise_linear=True, x=lambda grad, result: where(result <= 0, 0, grad)
)
leaky_relu = define("leaky_relu", lambda x, *, slope=0.01: where(x > 0, x, x * slope), is_piecewise_linear=True)
prelu = define("prelu", lambda x, weight: where(x > 0, x, x * weight))
elu = define(
    "elu",
    lambda x, *, alpha=1: where(x > 0, x, alpha * expm1(x)),
    x=lambda grad, x, alpha: where(x > 0, grad, grad * alpha * exp(x)),
)
selu = define("selu", lambda x: SELU_SCALE * elu(x, SELU_ALPHA))

# Unlike `clamp`, this has no gradient at its bounds, as `relu` has none at zero.
hardtanh = define(
    "hardtanh",
    lambda x, *, low=-1, high=1: clamp(x, low, high),
    x=lambda grad, x, low, high: where((x > low) & (x < high), grad, 0),
)
relu6 = define("relu6", lambda x: hardtanh(x, 0, 6))
hardsigmoid = define("hardsigmoid", lambda x: (hardtanh(x, -3, 3) + 3) * (1 / 6))
hardswish = define(
    "hardswish",
    lambda x: x * hardsigmoid(x),
    x=lambda grad, x: where(x <= -3, 0, where(x >= 3, grad, grad * (x * (1 / 3) + 0.5))),
)

silu = define("silu", lambda x: x / (1 + exp(-x)), x=lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))))
glu = define("glu", lambda value, gate: value * sigmoid(gate))
gelu = define("gelu", lambda x: x * normal_cdf(x), x=lambda grad, x: grad * (normal_cdf(x) + x * normal_density(x)))
gelu_tanh = define("gelu_tanh", lambda x: x * sigmoid(x * (1 + CUBIC * x * x) * math.sqrt(8 / math.pi)))

logsigmoid = define(
    "logsigmoid", lambda x: minimum(0, x) - log1p_of_fraction(exp(-abs(x))), x=lambda grad, x: grad * sigmoid(-x)
)
softplus = define(
    "softplus", lambda x, *, beta=1, threshold=20: where(x * beta > threshold, x, logsigmoid(-(x * beta)) / -beta)
)

# With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2). Past 20 it is 1, in float64 too.
_tanh_of_softplus = define(
    "tanh_of_softplus",
    lambda x: (n := (e := exp(minimum(x, 20))) * (e + 2)) / (n + 2),
    x=lambda grad, x, result: grad * (1 - result) * (1 + result) * sigmoid(x),
)
mish = define("mish", lambda x: x * _tanh_of_softplus(x))
