"""The older spelling of weight and spectral normalisation, in which a hook recomputes the weight before each call."""

from typing import Any, TypeVar

from microtorch.core.tensor import Tensor
from microtorch.nn.modules.module import Module
from microtorch.nn.parameter import Parameter
from microtorch.nn.utils.parametrizations import PowerMethod, _WeightNorm, weight_of

Kind = TypeVar("Kind", bound="Recomputing")


class Recomputing:
    """A hook that sets the attribute `_tensor_name` to what `_compute` makes of members with that name and a suffix."""

    _tensor_name: str

    def _compute(self, module: Module) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _compute()")

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self._compute(module))

    def _members(self, module: Module, *suffixes: str) -> list[Any]:
        return [getattr(module, f"{self._tensor_name}_{suffix}") for suffix in suffixes]

    def _attach(self, module: Any, name: str, **members: Tensor) -> Any:
        """Put these members in the place of the tensor."""
        if name not in module._parameters:
            raise RuntimeError(f"{type(module).__name__} has no parameter {name!r}; is it computed already?")
        self._tensor_name, self._suffixes = name, tuple(members)
        delattr(module, name)
        for suffix, x in members.items():
            (module.register_parameter if isinstance(x, Parameter) else module.register_buffer)(f"{name}_{suffix}", x)
        module.register_forward_pre_hook(self)
        return module

    def _key_in(self, module: Module) -> int:
        return next(key for key, entry in module._forward_pre_hooks.items() if entry[0] is self)

    def _detach(self, module: Any, parameter: Parameter) -> Any:
        """Undo `_attach`, leaving this parameter."""
        for suffix in self._suffixes:
            delattr(module, f"{self._tensor_name}_{suffix}")
        del module._forward_pre_hooks[self._key_in(module)]
        setattr(module, self._tensor_name, parameter)
        return module


def hooks_of(module: Module, kind: type[Kind], name: str | None = None) -> list[Kind]:
    hooks = [entry[0] for entry in module._forward_pre_hooks.values()]
    return [hook for hook in hooks if isinstance(hook, kind) and name in (None, hook._tensor_name)]


def hook_for(op: str, module: Module, kind: type[Kind], name: str) -> Kind:
    for hook in hooks_of(module, kind, name):
        return hook
    raise ValueError(f"{op}: {type(module).__name__} has nothing of that kind on {name!r}")


class WeightNorm(Recomputing):
    def __init__(self, dim: int | None) -> None:
        self.norm = _WeightNorm(dim)

    def _compute(self, module: Module) -> Tensor:
        return self.norm.forward(*self._members(module, "g", "v"))


def weight_norm(module: Any, name: str = "weight", dim: int | None = 0) -> Any:
    """`parametrizations.weight_norm`, with the parameters `weight_g` and `weight_v`."""
    hook, weight = WeightNorm(dim), weight_of("weight_norm", module, name)
    g, v = map(Parameter, hook.norm.right_inverse(weight.detach()))
    hook(hook._attach(module, name, g=g, v=v), None)
    return module


def remove_weight_norm(module: Any, name: str = "weight") -> Any:
    """Undo `weight_norm`, keeping the weight's value."""
    hook = hook_for("remove_weight_norm", module, WeightNorm, name)
    return hook._detach(module, Parameter(hook._compute(module)))


class SpectralNorm(Recomputing, PowerMethod):
    def _compute(self, module: Module, improves: bool = True) -> Tensor:
        weight, u, v = self._members(module, "orig", "u", "v")
        self.improve(self.matrix(weight).mH, v, u, self.steps * (improves and module.training))
        return self.divided(weight, u, v)


def spectral_norm(
    module: Any, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Any:
    """`parametrizations.spectral_norm`, with the parameter `weight_orig` and the buffers `weight_u` and `weight_v`."""
    hook, weight = SpectralNorm(module, n_power_iterations, eps, dim), weight_of("spectral_norm", module, name)
    u, v = hook.guesses(weight)
    setattr(hook._attach(module, name, orig=weight, u=u, v=v), name, weight.data)  # which initialisation may fill
    return module


def remove_spectral_norm(module: Any, name: str = "weight") -> Any:
    """Undo `spectral_norm`, keeping the weight's value."""
    hook = hook_for("remove_spectral_norm", module, SpectralNorm, name)
    return hook._detach(module, Parameter(hook._compute(module, False)))
