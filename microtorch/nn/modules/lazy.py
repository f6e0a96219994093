"""Layers that learn the size of their input when they are first called, and then become ordinary ones."""

from typing import Any

from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, describe
from microtorch.nn.modules import convolution, linear, normalization
from microtorch.nn.modules.module import Module
from microtorch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy
from microtorch.ops.making.sampling import follows_pytorch, get_rng_state, set_rng_state

__all__ = [
    "LazyBatchNorm1d", "LazyBatchNorm2d", "LazyBatchNorm3d", "LazyConv1d", "LazyConv2d", "LazyConv3d",
    "LazyConvTranspose1d", "LazyConvTranspose2d", "LazyConvTranspose3d", "LazyInstanceNorm1d", "LazyInstanceNorm2d",
    "LazyInstanceNorm3d", "LazyLinear",
]  # fmt: skip


class LazyModuleMixin(Module):
    """List this before a module's other bases, and define `initialize_parameters`, which takes `forward`'s arguments.

    That runs before the first `forward`, and must `materialize` every member that is lazy, unless loading a state has.
    The module's class is then `cls_to_become`, if there is one.
    """

    cls_to_become: type[Any] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._initialize_hook = self.register_forward_pre_hook(LazyModuleMixin._initialize, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no initialize_parameters()")

    def _lazy_members(self) -> dict[str, Any]:
        return {name: x for name, x in {**self._parameters, **self._buffers}.items() if is_lazy(x)}

    def has_uninitialized_params(self) -> bool:
        """Return whether any of this module's own parameters or buffers is still lazy."""
        return bool(self._lazy_members())

    def _initialize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.initialize_parameters(*args, **kwargs)
        if self.has_uninitialized_params():
            raise RuntimeError(f"{type(self).__name__}: {list(self._lazy_members())} were not materialized")
        vars(self).pop("_initialize_hook").remove()
        self.__class__ = self.cls_to_become or type(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, member in self._lazy_members().items():
            value = state_dict.get(prefix + name)
            if isinstance(value, Tensor) and value._shape != (0,):  # which is what a lazy member is saved as
                member.materialize(value._shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _LazyLayer(LazyModuleMixin):
    """Its other base, built with a first argument of 0. `_adopt` sets that size, and returns the members' shapes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        state = get_rng_state() if follows_pytorch() else None  # PyTorch draws nothing until the first call
        super().__init__(0, *args, **kwargs)
        if state is not None:
            set_rng_state(state)
        for name, x in {**self._parameters, **self._buffers}.items():
            if x is not None and x.ndim:
                kind = UninitializedParameter if name in self._parameters else UninitializedBuffer
                setattr(self, name, kind(device=x.device, dtype=x.dtype))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__name__ in __all__ and cls.__module__ == __name__:  # a user's subclass inherits it, as in PyTorch
            cls.cls_to_become = cls.__bases__[-1]

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    @no_grad()
    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        shapes, members = self._adopt(input), self._lazy_members()
        for name, x in {**self._parameters, **self._buffers}.items():
            if name in shapes and name not in members and x is not None and x._shape != shapes[name]:
                raise RuntimeError(f"{type(self).__name__}: {describe(input)} does not suit the loaded {name}")
        for name, member in members.items():
            member.materialize(shapes[name])
        if members:
            self.reset_parameters()


class LazyLinear(_LazyLayer, linear.Linear):
    """`Linear`, without the argument `in_features`."""

    def _adopt(self, input: Tensor) -> dict[str, Any]:
        self.in_features = input.size(-1)
        return {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}


class _LazyConv(_LazyLayer):
    def _adopt(self, input: Tensor) -> dict[str, Any]:
        if input.ndim - self._rank not in (1, 2) or input.size(-self._rank - 1) % self.groups:
            raise RuntimeError(f"{type(self).__name__}: cannot convolve {describe(input)} in {self.groups} groups")
        self.in_channels = input.size(-self._rank - 1)
        first, second = (self.in_channels, self.out_channels)[:: 1 if self.transposed else -1]
        return {"weight": (first, second // self.groups, *self.kernel_size), "bias": (self.out_channels,)}


class _LazyNorm(_LazyLayer):
    def _adopt(self, input: Tensor) -> dict[str, Any]:
        self._check_input_dim(input)
        is_unbatched = isinstance(self, _LazyInstanceNorm) and input.ndim == self._ranks[0]
        self.num_features = input.size(0 if is_unbatched else 1)
        return dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (self.num_features,))


class _LazyInstanceNorm(_LazyNorm):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: Any = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(eps, momentum, affine, track_running_stats, *args, **kwargs)


class LazyConv1d(_LazyConv, convolution.Conv1d):
    """`Conv1d`, without the argument `in_channels`."""


class LazyConv2d(_LazyConv, convolution.Conv2d):
    """`Conv2d`, without the argument `in_channels`."""


class LazyConv3d(_LazyConv, convolution.Conv3d):
    """`Conv3d`, without the argument `in_channels`."""


class LazyConvTranspose1d(_LazyConv, convolution.ConvTranspose1d):
    """`ConvTranspose1d`, without the argument `in_channels`."""


class LazyConvTranspose2d(_LazyConv, convolution.ConvTranspose2d):
    """`ConvTranspose2d`, without the argument `in_channels`."""


class LazyConvTranspose3d(_LazyConv, convolution.ConvTranspose3d):
    """`ConvTranspose3d`, without the argument `in_channels`."""


class LazyBatchNorm1d(_LazyNorm, normalization.BatchNorm1d):
    """`BatchNorm1d`, without the argument `num_features`."""


class LazyBatchNorm2d(_LazyNorm, normalization.BatchNorm2d):
    """`BatchNorm2d`, without the argument `num_features`."""


class LazyBatchNorm3d(_LazyNorm, normalization.BatchNorm3d):
    """`BatchNorm3d`, without the argument `num_features`."""


class LazyInstanceNorm1d(_LazyInstanceNorm, normalization.InstanceNorm1d):
    """`InstanceNorm1d`, without the argument `num_features`. By default it is affine, and tracks statistics."""


class LazyInstanceNorm2d(_LazyInstanceNorm, normalization.InstanceNorm2d):
    """`InstanceNorm2d`, without the argument `num_features`. By default it is affine, and tracks statistics."""


class LazyInstanceNorm3d(_LazyInstanceNorm, normalization.InstanceNorm3d):
    """`InstanceNorm3d`, without the argument `num_features`. By default it is affine, and tracks statistics."""
