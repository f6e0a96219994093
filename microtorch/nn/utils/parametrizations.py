"""Weight normalisation, spectral normalisation and orthogonal weights, as parametrisations."""

from functools import partial
from typing import Any

from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, describe
from microtorch.nn.modules.module import Module
from microtorch.nn.parameter import is_lazy
from microtorch.nn.utils.parametrize import register_parametrization
from microtorch.ops.arguments import axis_of
from microtorch.ops.making.creation import eye
from microtorch.ops.moving.rearranging import pad
from microtorch.ops.reducing.normalization import normalize

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]


def weight_of(op: str, module: Module, name: str) -> Tensor:
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor) or is_lazy(weight):
        raise ValueError(f"{op}: {type(module).__name__} has no initialised parameter or buffer named {name!r}")
    return weight


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = dim

    def _norms(self, weight: Tensor) -> Tensor:
        if self.dim in (None, -1):  # which are alike in PyTorch
            return weight.norm()
        others = [axis for axis in range(weight.ndim) if axis != axis_of("weight_norm", self.dim, weight.ndim)]
        return weight.norm(2, others, True) if others else weight.abs()

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return weight_v * (weight_g / self._norms(weight_v))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return self._norms(weight), weight


def _rename_older_keys(name: str, module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for number, key in enumerate((f"{prefix}{name}_g", f"{prefix}{name}_v")):
        if key in state:
            state[f"{prefix}parametrizations.{name}.original{number}"] = state.pop(key)


def weight_norm(module: Any, name: str = "weight", dim: int | None = 0) -> Any:
    """Learn the length and the direction of each slice of a weight along `dim`, or with None of the whole, apart."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module.register_load_state_dict_pre_hook(partial(_rename_older_keys, name))
    return module


class PowerMethod:
    """Estimates the largest singular value of a weight, as a matrix with a row for each index along `dim`."""

    def __init__(self, module: Module, n_power_iterations: int, eps: float, dim: int | None) -> None:
        if n_power_iterations < 1:
            raise ValueError(f"spectral_norm: n_power_iterations must be positive, got {n_power_iterations}")
        self.dim = int(getattr(module, "transposed", False)) if dim is None else dim
        self.steps, self.eps = n_power_iterations, eps

    def matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).reshape(weight.size(self.dim), -1)

    def guesses(self, weight: Tensor) -> list[Tensor]:
        return [normalize(weight.new_empty(n).normal_(), dim=0, eps=self.eps) for n in self.matrix(weight)._shape]

    @no_grad()
    def improve(self, matrix: Tensor, u: Tensor, v: Tensor, steps: int) -> None:
        for _ in range(steps):
            u.copy_(normalize(matrix.mv(v), dim=0, eps=self.eps))
            v.copy_(normalize(matrix.mH.mv(u), dim=0, eps=self.eps))

    def divided(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return weight / u.conj().clone().dot(self.matrix(weight).mv(v.clone()))  # a later call changes the two


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, method: PowerMethod) -> None:
        super().__init__()
        self.method = method
        if weight.ndim > 1:
            for name, guess in zip(("_u", "_v"), method.guesses(weight)):
                self.register_buffer(name, guess)
            method.improve(method.matrix(weight), self._u, self._v, 15)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, dim=0, eps=self.method.eps)
        self.method.improve(self.method.matrix(weight), self._u, self._v, self.method.steps * self.training)
        return self.method.divided(weight, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Any, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Any:
    """Divide a weight by its largest singular value, whose estimate improves at each use in training.

    `dim` is the weight's dimension of outputs: 0 by default, or 1 for a transposed convolution.
    """
    method = PowerMethod(module, n_power_iterations, eps, dim)
    return register_parametrization(module, name, _SpectralNorm(weight_of("spectral_norm", module, name), method))


class _Orthogonal(Module):
    """It works on tall matrices, of which only the lower triangle counts. Its results are turned by `base`."""

    def __init__(self, weight: Tensor, orthogonal_map: str, use_trivialization: bool) -> None:
        super().__init__()
        self.shape, self.orthogonal_map, self.use_trivialization = weight._shape, orthogonal_map, use_trivialization
        self.register_buffer("base", None)

    def _tall(self, x: Tensor) -> Tensor:
        return x.mT if self.shape[-2] < self.shape[-1] else x

    def forward(self, x: Tensor) -> Tensor:
        from microtorch import linalg  # which is slow to import

        lower = self._tall(x).tril(-1)
        rows, columns = lower._shape[-2:]
        if self.orthogonal_map == "householder":  # the diagonal holds a sign for each column, which is not learned
            signs = x.detach().diagonal(0, -2, -1).trunc().unsqueeze(-2)
            q = linalg.householder_product(lower, 2 / (1 + lower.square().sum(-2))) * signs
        else:
            square = pad(self._tall(x).tril(), (0, rows - columns))
            skew, one = square - square.mH, eye(rows, dtype=x.dtype, device=x.device)
            is_cayley = self.orthogonal_map == "cayley"
            q = (linalg.solve(one - skew / 2, one + skew / 2) if is_cayley else linalg.matrix_exp(skew))[..., :columns]
        return self._tall(q if self.base is None else self.base @ q)

    def right_inverse(self, value: Tensor) -> Tensor:
        """A matrix that is not orthogonal stands for the Q of its QR factorisation."""
        from microtorch import linalg

        if value._shape != self.shape:
            raise ValueError(f"orthogonal: expected the shape {self.shape}, got {describe(value)}")
        if self.use_trivialization:
            q, r = linalg.qr(self._tall(value), "complete")
            signs = pad(r.diagonal(0, -2, -1).sgn(), (0, q.size(-1) - r.size(-1)))
            self.base = q * signs.masked_fill(signs == 0, 1).unsqueeze(-2)
            return -eye(*self.shape[-2:], dtype=value.dtype, device=value.device).expand(self.shape)
        if self.orthogonal_map != "householder":
            raise NotImplementedError(f"orthogonal: the map {self.orthogonal_map!r} needs use_trivialization to assign")
        reflectors, scales = self._tall(value).geqrf()
        diagonal = reflectors.diagonal(0, -2, -1)
        is_negative = (diagonal < 0) != (scales == 0)  # `forward` reflects even where LAPACK does not
        diagonal.copy_(1 - 2 * is_negative.long())
        return self._tall(reflectors).contiguous()


def orthogonal(
    module: Any, name: str = "weight", orthogonal_map: str | None = None, *, use_trivialization: bool = True
) -> Any:
    """Keep the columns of a matrix orthonormal, or its rows if it is wide, or those of each matrix in a batch.

    The map is "matrix_exp", "cayley" or "householder", which is the default for a real matrix that is not square. With
    `use_trivialization`, what is learned is a turn away from a stored starting matrix.
    """
    weight = weight_of("orthogonal", module, name)
    maps = ("matrix_exp", "cayley") if weight.dtype.is_complex else ("matrix_exp", "cayley", "householder")
    if weight.ndim < 2 or orthogonal_map not in (None, *maps):
        raise ValueError(f"orthogonal: expected matrices and one of {maps}, got {describe(weight)}, {orthogonal_map!r}")
    usual = "matrix_exp" if weight.size(-1) == weight.size(-2) or weight.dtype.is_complex else "householder"
    return register_parametrization(
        module, name, _Orthogonal(weight, orthogonal_map or usual, use_trivialization), unsafe=True
    )
