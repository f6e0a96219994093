"""The base class of all layers and models."""

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from microtorch.core import attributes, dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.grad_mode import no_grad
from microtorch.core.hooks import RemovableHandle
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.nn.modules.registry import Registry, dotted
from microtorch.nn.parameter import Parameter
from microtorch.ops.conversion import parse_to
from microtorch.ops.mutation import check_writable


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if self.missing_keys or self.unexpected_keys:
            return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"
        return "<All keys matched successfully>"


class Module(Registry):
    """Subclass this, set parameters and other modules as attributes, and define `forward`."""

    training: bool
    _optional_state: tuple[str, ...] = ()  # members that a loaded state may lack
    _forward_pre_hooks: dict[int, tuple[Callable[..., Any], bool]]
    _forward_hooks: dict[int, tuple[Callable[..., Any], bool]]

    def __init__(self) -> None:
        super().__init__()
        self.__dict__.update(training=True, _forward_pre_hooks={}, _forward_hooks={})

    def _unimplemented(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward()")

    forward: Callable[..., Any] = _unimplemented

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._forward_pre_hooks or self._forward_hooks):
            return self.forward(*args, **kwargs)
        for hook, with_kwargs in list(self._forward_pre_hooks.values()):
            changed = hook(self, args, kwargs) if with_kwargs else hook(self, args)
            if changed is not None:
                args, kwargs = (
                    changed if with_kwargs else (changed if isinstance(changed, tuple) else (changed,), kwargs)
                )
        result = self.forward(*args, **kwargs)
        for hook, with_kwargs in list(self._forward_hooks.values()):
            changed = hook(self, args, kwargs, result) if with_kwargs else hook(self, args, result)
            if changed is not None:
                result = changed
        return result

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before each `forward`. What it returns, unless None, replaces the arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and returns both or None.
        """
        return RemovableHandle(self._forward_pre_hooks, (hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, result)` after each `forward`. What it returns, unless None, replaces the result.

        With `with_kwargs` it is `hook(module, args, kwargs, result)`.
        """
        return RemovableHandle(self._forward_hooks, (hook, with_kwargs), prepend)

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it in training mode, or with False in evaluation mode."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Put this module and all below it in evaluation mode."""
        return self.train(False)

    def apply(self, fn: Callable[[Any], object]) -> Self:
        """Call `fn` on every module below this one, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        for parameter in self.parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()

    def to(self, *args: Any, device: DeviceLike = None, dtype: Any = None, non_blocking: bool = False) -> Self:
        """Move parameters and buffers to a device, and cast the floating-point ones. Parameters stay themselves."""
        backend, dtype = parse_to(args, device, dtype)
        if dtype is not None and dtype._category < dtypes.FLOATING:
            raise TypeError(f"{type(self).__name__}.to: expected a floating-point or complex dtype, got {dtype}")
        where = None if backend is None else attributes.device(backend.kind, backend.index)
        return self.__convert(lambda x: x.to(where, dtype if x.dtype._category >= dtypes.FLOATING else None))

    def __cast_real(self, dtype: dtypes.dtype) -> Self:
        return self.__convert(lambda x: x.to(dtype) if x.dtype.is_floating_point else x)

    @no_grad
    def __convert(self, convert: Callable[[Tensor], Tensor]) -> Self:
        # Everything is converted before anything is replaced, so that a failure leaves the module as it was.
        parameters = [(p, convert(p), None if p.grad is None else convert(p.grad)) for p in self.parameters()]
        buffers = {buffer: convert(buffer) for buffer in self.buffers()}
        for parameter, data, grad in parameters:
            parameter.data = data
            parameter.grad = grad
        for module in self.modules():
            for name, buffer in module._buffers.items():
                module._buffers[name] = buffers.get(buffer, buffer)
        return self

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self.to("cpu")

    def cuda(self, device: DeviceLike = None) -> Self:
        """Move to a GPU."""
        return self.to("cuda" if device is None else device)

    def float(self) -> Self:
        """Cast what is floating-point, and not complex, to float32."""
        return self.__cast_real(dtypes.float32)

    def double(self) -> Self:
        """Cast what is floating-point, and not complex, to float64."""
        return self.__cast_real(dtypes.float64)

    def half(self) -> Self:
        """Cast what is floating-point, and not complex, to float16."""
        return self.__cast_real(dtypes.float16)

    def bfloat16(self) -> Self:
        """Cast what is floating-point, and not complex, to bfloat16."""
        return self.__cast_real(dtypes.bfloat16)

    def __own_state(self) -> dict[str, Tensor]:
        if hasattr(type(self), "get_extra_state"):
            raise NotImplementedError(f"{type(self).__name__}: get_extra_state is not supported; keep it in a buffer")
        members = {**self._parameters, **self._buffers}
        return {
            name: x for name, x in members.items() if x is not None and name not in self._non_persistent_buffers_set
        }

    def state_dict(
        self, *, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Return the parameters and persistent buffers by dotted name. They share the module's memory."""
        destination = OrderedDict() if destination is None else destination
        for name, tensor in self.__own_state().items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        for name, module in self._modules.items():
            if module is not None:
                module.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return destination

    @no_grad
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy in a state, or with `assign` take its tensors themselves. If it does not fit, nothing changes."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dictionary, got {type(state_dict).__name__}")
        modules = self.named_modules(remove_duplicate=False)
        own = {dotted(path, name): (module, name) for path, module in modules for name in module.__own_state()}
        needed = [key for key, (module, name) in own.items() if name not in module._optional_state]
        keys = IncompatibleKeys(
            [key for key in needed if key not in state_dict], [key for key in state_dict if key not in own]
        )
        faults = [f"{kind} key(s): {names}" for kind, names in zip(("Missing", "Unexpected"), keys) if names and strict]
        found = [(key, *own[key], value) for key, value in state_dict.items() if key in own]
        for key, module, name, value in found:
            if not isinstance(value, Tensor):
                faults.append(f"{key} must be a Tensor, not {type_name(value)}")
            elif value.layout is attributes.layout.strided is not getattr(module, name).layout and not assign:
                faults.append(f"layout mismatch for {key}: got a strided tensor for {describe(getattr(module, name))}")
            elif value.shape != getattr(module, name).shape:
                faults.append(f"size mismatch for {key}: got {describe(value)} for {describe(getattr(module, name))}")
        if faults:
            raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(self).__name__}:", *faults]))

        mine = {getattr(module, name).data_ptr() for module, name in own.values()}
        ready = []
        for key, module, name, value in found:
            current = getattr(module, name)
            if assign:
                value = Parameter(value, current.requires_grad) if isinstance(current, Parameter) else value
            else:
                check_writable(f"load_state_dict: {key}", current, False)
                value = value.to(current, copy=value.data_ptr() in mine)  # it may be another entry, about to change
            ready.append((module, name, value))
        for module, name, value in ready:
            if assign:
                setattr(module, name, value)
            else:
                getattr(module, name).copy_(value)
        return keys

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows between the parentheses."""
        return ""

    def __repr__(self) -> str:
        lines = [*self.extra_repr().splitlines(), *(f"({name}): {module!r}" for name, module in self._modules.items())]
        inside = "\n".join(lines)
        if self._modules or len(lines) > 1:
            inside = f"\n{textwrap.indent(inside, '  ')}\n"
        return f"{type(self).__name__}({inside})"
