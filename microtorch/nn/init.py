"""Initial values for parameters. Each function fills a tensor in place, without recording that, and returns it."""

import math

import numpy as np

from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.making.creation import eye, tensor as new_tensor
from microtorch.ops.making.sampling import Generator, follows_pytorch, rand, randn, randperm

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_",
    "orthogonal_", "sparse_", "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor that keeps a signal's variance through a nonlinearity. `param` is a leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    linear = ["linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))]
    gains = {**dict.fromkeys(linear, 1), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
    if nonlinearity not in gains:
        raise ValueError(f"calculate_gain: unsupported nonlinearity {nonlinearity!r}")
    return gains[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ValueError(f"init: fan in and fan out need 2 dimensions or more, got {describe(tensor)}")
    outputs, inputs, *field = tensor.shape
    return inputs * math.prod(field), outputs * math.prod(field)


@no_grad
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw uniformly from [a, b)."""
    return tensor.uniform_(a, b, generator=generator)


@no_grad
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw from a normal distribution."""
    return tensor.normal_(mean, std, generator=generator)


def _by_rejection(like: Tensor, mean: float, std: float, a: float, b: float, generator: Generator | None) -> Tensor:
    """Draw all elements again until each has been accepted once. Where few normal numbers fit, try uniform ones."""
    low, high, peak = ((x - mean) / std for x in (a, b, min(max(mean, a), b)))
    is_wide = math.erf(high / math.sqrt(2)) - math.erf(low / math.sqrt(2)) > 2 * 0.3

    def attempt() -> tuple[Tensor, Tensor]:
        x = like.new_empty(like.shape)
        if is_wide:
            return x.normal_(mean, std, generator=generator), (x < a) | (x > b)
        scores = (x.uniform_(a, b, generator=generator) - mean) / std
        return x, like.new_empty(like.shape).uniform_(generator=generator).log() > (peak**2 - scores**2) / 2

    result, pending = attempt()
    while pending.any():
        values, rejected = attempt()
        result, pending = values.where(pending, result), pending & rejected
    return result


@no_grad
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Draw from a normal distribution, within [a, b]."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_: expected a < b and std > 0, got a={a}, b={b} and std={std}")
    if tensor.is_meta:
        return tensor
    if follows_pytorch(generator):
        return tensor.copy_(_by_rejection(tensor, mean, std, a, b, generator))
    from scipy.stats import truncnorm  # slow to import

    shares = rand(tensor.shape, dtype=float, generator=generator).cpu().numpy()
    return tensor.copy_(new_tensor(truncnorm.ppf(shares, (a - mean) / std, (b - mean) / std, mean, std)))


@no_grad
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with one number."""
    return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return constant_(tensor, 0)


@no_grad
def eye_(tensor: Tensor) -> Tensor:
    """Make a matrix the identity."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_: expected a matrix, got {describe(tensor)}")
    return tensor.copy_(eye(tensor.shape[0], tensor.shape[1]))


@no_grad
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Make a convolution's weight pass on its input unchanged, in as many channels of each group as it can."""
    if tensor.ndim not in (3, 4, 5) or groups < 1 or tensor.shape[0] % groups:
        raise ValueError(f"dirac_: expected a convolution's weight in {groups} equal groups, got {describe(tensor)}")
    outputs, inputs, *field = tensor.shape
    if tensor.zero_().numel():
        tensor[(..., *(n // 2 for n in field))] = eye(outputs // groups, inputs, device=tensor.device).repeat(groups, 1)
    return tensor


@no_grad
def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Draw a matrix normally, and zero this fraction of each column at random."""
    if tensor.ndim != 2:
        raise ValueError(f"sparse_: expected a matrix, got {describe(tensor)}")
    if follows_pytorch(generator):
        for column in tensor.normal_(0, std, generator=generator).t():
            column[randperm(len(column))[: math.ceil(sparsity * len(column))]] = 0
        return tensor
    ranks = rand(tensor.shape, dtype=float, device=tensor.device, generator=generator).argsort(0)
    return tensor.normal_(0, std, generator=generator).masked_fill_(ranks < math.ceil(sparsity * len(tensor)), 0)


@no_grad
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Draw a matrix with orthonormal rows or columns, times `gain`. Dimensions after the first are flattened."""
    rows, columns = tensor.shape[0], _calculate_fan_in_and_fan_out(tensor)[0]
    if tensor.is_meta:
        return tensor
    if follows_pytorch(generator):
        drawn = randn(rows, columns, dtype=tensor.dtype, generator=generator).double()
        drawn = drawn.t() if rows < columns else drawn
    else:
        drawn = randn(max(rows, columns), min(rows, columns), dtype=float, generator=generator)
    q, r = np.linalg.qr(drawn.cpu().numpy())
    q = q * np.sign(r.diagonal()) * gain  # QR's own choice of signs is not uniform
    return tensor.copy_(new_tensor(q.T if rows < columns else q).view(tensor.shape))


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"init: mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(1, sum(_calculate_fan_in_and_fan_out(tensor))))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw uniformly, with variance `gain**2 * 2 / (fan in + fan out)`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draw normally, with variance `gain**2 * 2 / (fan in + fan out)`."""
    return normal_(tensor, 0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fan = _calculate_correct_fan(tensor, mode)
    return calculate_gain(nonlinearity, a) / math.sqrt(max(1, fan))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draw uniformly, with variance `gain**2 / fan`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draw normally, with variance `gain**2 / fan`."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)
