"""Pruning: a parameter `weight` becomes `weight_orig * weight_mask`, which a hook recomputes before each call.

An `amount` is a number of units, or as a float their fraction. Pruning again takes it from what is left.
"""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, describe
from microtorch.nn.modules.module import Module
from microtorch.nn.utils.converting import parameters_to_vector
from microtorch.nn.utils.hooked import Recomputing, hook_for, hooks_of
from microtorch.nn.utils.parametrizations import weight_of
from microtorch.ops.making.creation import ones_like
from microtorch.ops.making.sampling import rand

__all__ = [
    "BasePruningMethod", "CustomFromMask", "Identity", "L1Unstructured", "LnStructured", "PruningContainer",
    "RandomStructured", "RandomUnstructured", "custom_from_mask", "global_unstructured", "identity", "is_pruned",
    "l1_unstructured", "ln_structured", "random_structured", "random_unstructured", "remove",
]  # fmt: skip


class BasePruningMethod(Recomputing):
    """A subclass has `compute_mask`, and a `PRUNING_TYPE`: "unstructured", "structured" along `dim`, or "global"."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """Return `default_mask` with more zeros, chosen from the scores `t`."""
        raise NotImplementedError(f"{type(self).__name__} has no compute_mask()")

    def apply_mask(self, module: Module) -> Tensor:
        """Return the pruned tensor."""
        original, mask = self._members(module, "orig", "mask")
        return mask.to(original.dtype) * original

    def _compute(self, module: Module) -> Tensor:
        return self.apply_mask(module)

    @no_grad()
    def _mask_for(self, t: Tensor, scores: Tensor | None, mask: Tensor | None) -> Tensor:
        if scores is not None and scores._shape != t._shape:
            raise ValueError(f"prune: importance_scores is {describe(scores)}, for {describe(t)}")
        return self.compute_mask(t if scores is None else scores, ones_like(t) if mask is None else mask.clone())

    @classmethod
    def apply(cls, module: Any, name: str, *args: Any, importance_scores: Tensor | None = None, **kwargs: Any) -> Any:
        """Prune a parameter by `cls(*args, **kwargs)`, judging by its values or by other scores. Return the hook."""
        method: Any = cls(*args, **kwargs)
        method._tensor_name, tensor = name, weight_of("prune", module, name)
        if earlier := hooks_of(module, BasePruningMethod, name):
            hook = earlier[0]
            method = PruningContainer(*(hook if isinstance(hook, PruningContainer) else [hook]), method)
            setattr(module, f"{name}_mask", method._mask_for(tensor, importance_scores, *hook._members(module, "mask")))
            method._tensor_name, method._suffixes = name, hook._suffixes
            module._forward_pre_hooks[hook._key_in(module)] = method, False
        else:
            method._attach(module, name, orig=tensor, mask=method._mask_for(tensor, importance_scores, None))
        method(module, None)
        return method

    def prune(self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None) -> Tensor:
        """Return a pruned copy of any tensor."""
        return t * self._mask_for(t, importance_scores, default_mask)

    def remove(self, module: Module) -> None:
        """Make the pruning permanent: the parameter takes the zeros, and the mask and the hook go."""
        original = self._members(module, "orig")[0]
        original.data = self.apply_mask(module)
        self._detach(module, original)


class PruningContainer(BasePruningMethod):
    """The methods that have pruned one tensor, in order. The last is shown only what the others have left."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods = args

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        """Put a method at the end."""
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __getitem__(self, idx: int) -> BasePruningMethod:
        return self._pruning_methods[idx]

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        method: Any = self[-1]
        mask, kind = default_mask.to(t.dtype, copy=True), method.PRUNING_TYPE
        left: Any = mask == 1 if kind == "unstructured" else ...
        if kind == "structured":
            left = (*[slice(None)] * (method.dim % t.ndim), (_slices(mask, method.dim) != 0).any(1))
        mask[left] = method.compute_mask(t[left], mask[left]).to(t.dtype)
        return mask


def _slices(t: Tensor, dim: int) -> Tensor:
    if t.ndim < 2:
        raise ValueError(f"prune: structured pruning needs at least two dimensions, got {describe(t)}")
    return t.movedim(dim, 0).flatten(1)


class _ByAmount(BasePruningMethod):
    def __init__(self, amount: float) -> None:
        if not isinstance(amount, Real):
            raise TypeError(f"prune: amount must be an int or a float, not {type(amount).__name__}")
        self.amount: Any = amount

    def _without_least(self, scores: Tensor, mask: Tensor, dim: int = 0) -> Tensor:
        amount, count = self.amount, len(scores)
        if not 0 <= amount <= (count if isinstance(amount, Integral) else 1):
            raise ValueError(f"prune: amount must be a fraction, or a number up to {count}, got {amount}")
        least = scores.topk(int(amount) if isinstance(amount, Integral) else round(amount * count), largest=False)
        return mask.index_fill(dim, least.indices, 0)


class RandomUnstructured(_ByAmount):
    """Prunes elements at random."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_least(rand(t.numel(), device=t.device), default_mask.flatten()).view(t._shape)


class L1Unstructured(_ByAmount):
    """Prunes the elements that are nearest to zero."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_least(t.abs().flatten(), default_mask.flatten()).view(t._shape)


class RandomStructured(_ByAmount):
    """Prunes whole slices along `dim` at random."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_least(rand(len(_slices(t, self.dim)), device=t.device), default_mask, self.dim)


class LnStructured(_ByAmount):
    """Prunes the slices along `dim` whose norm of order `n` is least."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, n: Any, dim: int = -1) -> None:
        super().__init__(amount)
        self.n, self.dim = n, dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_least(_slices(t, self.dim).norm(self.n, 1), default_mask, self.dim)


class CustomFromMask(BasePruningMethod):
    """Prunes where a mask is zero."""

    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask._shape != t._shape:
            raise ValueError(f"prune: the mask is {describe(self.mask)}, for {describe(t)}")
        return default_mask * self.mask.to(default_mask.dtype)


class Identity(BasePruningMethod):
    """Prunes nothing, but sets up the mask."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


def identity(module: Any, name: str) -> Any:
    """Prune by `Identity`, and return the module."""
    Identity.apply(module, name)
    return module


def random_unstructured(module: Any, name: str, amount: float) -> Any:
    """Prune by `RandomUnstructured`, and return the module."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(module: Any, name: str, amount: float, importance_scores: Tensor | None = None) -> Any:
    """Prune by `L1Unstructured`, and return the module."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: Any, name: str, amount: float, dim: int) -> Any:
    """Prune by `RandomStructured`, and return the module."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: Any, name: str, amount: float, n: Any, dim: int, importance_scores: Tensor | None = None
) -> Any:
    """Prune by `LnStructured`, and return the module."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: Any, name: str, mask: Tensor) -> Any:
    """Prune by `CustomFromMask`, and return the module."""
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: Any,
    importance_scores: Mapping[Any, Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune the parameters of these pairs `(module, name)` as one vector, by `pruning_method(**kwargs)`."""
    pairs, method = list(parameters), pruning_method(**kwargs)
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"global_unstructured: {type(method).__name__} is not an unstructured method")
    tensors = [getattr(*pair) for pair in pairs]
    scores = parameters_to_vector((importance_scores or {}).get(pair, x) for pair, x in zip(pairs, tensors))
    masks = parameters_to_vector(
        getattr(module, f"{name}_mask", ones_like(x)) for (module, name), x in zip(pairs, tensors)
    )
    masks = PruningContainer(method)._mask_for(masks, scores, masks)
    for pair, x, mask in zip(pairs, tensors, masks.split([x.numel() for x in tensors])):
        custom_from_mask(*pair, mask.view_as(x))


def remove(module: Any, name: str) -> Any:
    """Make the pruning of a parameter permanent, and return the module."""
    hook_for("prune.remove", module, BasePruningMethod, name).remove(module)
    return module


def is_pruned(module: Module) -> bool:
    """Return whether this module, or any below it, has a pruned parameter."""
    return any(hooks_of(each, BasePruningMethod) for each in module.modules())
