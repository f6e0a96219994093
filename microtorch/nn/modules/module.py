"""The base class of all layers and models."""

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from microtorch.backends import Backend
from microtorch.core import attributes, dtypes
from microtorch.core.attributes import DeviceLike, backend_of
from microtorch.core.grad_mode import no_grad
from microtorch.core.hooks import RemovableHandle
from microtorch.core.tensor import Tensor
from microtorch.nn.modules.hooks import GLOBAL_HOOKS, GLOBAL_PRE_HOOKS, call_with_hooks
from microtorch.nn.modules.registry import REGISTRATION_HOOKS, Registry
from microtorch.nn.modules.state import (
    ASSIGN,
    EXTRA,
    State,
    Write,
    own_state,
    planned_writes,
    shares,
    undone_on_failure,
)
from microtorch.ops.moving.conversion import parse_to

Hook = Callable[..., Any]


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if self.missing_keys or self.unexpected_keys:
            return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"
        return "<All keys matched successfully>"


def _without_module(hook: Hook, _module: "Module", *arguments: Any) -> Any:
    return hook(*arguments)


class Module(Registry):
    """Subclass this, set parameters and other modules as attributes, and define `forward`."""

    training: bool
    _deferral: Callable[..., Any] | None = None  # once it is compiled, what runs `forward`
    _version = 1  # of the layout of the state, which `_load_from_state_dict` is told
    _optional_state: tuple[str, ...] = ()  # members that a loaded state may lack
    _forward_pre_hooks: dict[int, tuple[Any, ...]]
    _forward_hooks: dict[int, tuple[Any, ...]]
    _state_hooks: Mapping[int, tuple[str, Hook]] = {}  # until a module has one of its own
    # Libraries look into these tables of PyTorch's. Here such hooks are in the three above.
    _backward_hooks = _backward_pre_hooks = MappingProxyType[int, Hook]({})
    _state_dict_hooks = _state_dict_pre_hooks = _load_state_dict_pre_hooks = _backward_hooks

    def __init__(self) -> None:
        super().__init__()
        self.__dict__.update(training=True, _forward_pre_hooks={}, _forward_hooks={})

    def _unimplemented(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward()")

    forward: Callable[..., Any] = _unimplemented

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._forward_pre_hooks or self._forward_hooks):
            if self._deferral is None:
                return self.forward(*args, **kwargs)
            return self._deferral(self.forward, *args, **kwargs)
        if self._deferral is None:
            return call_with_hooks(self, args, kwargs)
        return self._deferral(call_with_hooks, self, args, kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before each `forward`. What it returns, unless None, replaces the arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and returns both or None.
        """
        return RemovableHandle(self._forward_pre_hooks, (hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, result)` after each `forward`. What it returns, unless None, replaces the result.

        With `with_kwargs` it is `hook(module, args, kwargs, result)`. With `always_call` it runs after an error too.
        """
        return RemovableHandle(
            self._forward_hooks, (hook, with_kwargs, "always" if always_call else "forward"), prepend
        )

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)` with the results' gradients. It may return others to take their place."""
        return RemovableHandle(self._forward_hooks, (hook, False, "before backward"), prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` with the gradients of the positional arguments and the results.

        It may return others to take the place of `grad_input`.
        """
        return RemovableHandle(self._forward_hooks, (hook, False, "backward"), prepend)

    register_backward_hook = register_full_backward_hook

    def __add_state_hook(self, when: str, hook: Hook) -> RemovableHandle:
        return RemovableHandle(vars(self).setdefault("_state_hooks", {}), (when, hook))

    def __run_state_hooks(self, when: str, *arguments: Any) -> None:
        for hook in [hook for time, hook in self._state_hooks.values() if time == when]:
            hook(self, *arguments)

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before this module's state is gathered."""
        return self.__add_state_hook("before saving", hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, state, prefix, metadata)` after this module's state is gathered. It may edit the state."""
        return self.__add_state_hook("after saving", hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, *arguments)` with the arguments of `_load_from_state_dict`, before that does anything."""
        return self.__add_state_hook("before loading", hook)

    def _register_load_state_dict_pre_hook(self, hook: Hook, with_module: bool = False) -> RemovableHandle:
        """The older form, whose hook is not given the module unless it asks."""
        return self.register_load_state_dict_pre_hook(hook if with_module else partial(_without_module, hook))

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading. It may edit the two lists of keys."""
        return self.__add_state_hook("after loading", hook)

    def compile(self, *args: Any, disable: bool = False, **kwargs: Any) -> None:
        """Compile this module in place, as `microtorch.compile` does. A copy or a pickle of it is not compiled."""
        from microtorch.graphs.deferring import Deferral  # it loads on first use

        if self._deferral is None and not disable:
            self._deferral = Deferral()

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

    def to(
        self,
        *args: Any,
        device: DeviceLike = None,
        dtype: Any = None,
        non_blocking: bool = False,
        memory_format: attributes.memory_format | None = None,
    ) -> Self:
        """Move parameters and buffers to a device, and cast the floating-point ones. Parameters stay themselves.

        `memory_format` applies to those that have its number of dimensions.
        """
        backend, dtype = parse_to(args, device, dtype)
        if dtype is not None and dtype._category < dtypes.FLOATING:
            raise TypeError(f"{type(self).__name__}.to: expected a floating-point or complex dtype, got {dtype}")
        self.__move(backend, dtype)
        if memory_format is not None:
            ranks = [attributes.CHANNELS_LAST[memory_format]] if memory_format in attributes.CHANNELS_LAST else [4, 5]
            self.__convert(lambda x: x.to(memory_format=memory_format) if x.ndim in ranks else x)
        return self

    def __move(self, backend: Backend | None, dtype: dtypes.dtype | None = None) -> Self:
        where = None if backend is None else attributes.device(backend.kind, backend.index)
        return self.__convert(lambda x: x.to(where, dtype if x.dtype._category >= dtypes.FLOATING else None))

    def __cast_real(self, dtype: dtypes.dtype) -> Self:
        return self.__convert(lambda x: x.to(dtype) if x.dtype.is_floating_point else x)

    def __convert(self, convert: Callable[[Tensor], Tensor]) -> Self:
        buffers, convert_once = set(self.buffers()), cache(convert)  # so that tied buffers stay tied
        with undone_on_failure(self, with_values=False):
            self._apply(lambda x: convert_once(x) if x in buffers else convert(x))
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Pass parameters, gradients and buffers through `fn`. Every move and cast comes here, for overrides to see."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        with no_grad():
            for parameter in self._parameters.values():
                if parameter is not None:
                    data, grad = fn(parameter), None if parameter.grad is None else fn(parameter.grad)
                    parameter.data = data
                    parameter.grad = grad
        for name, buffer in self._buffers.items():
            if buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self.__move(backend_of("cpu"))

    def cuda(self, device: DeviceLike = None) -> Self:
        """Move to a GPU."""
        return self.__move(backend_of("cuda" if device is None else device))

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

    def type(self, dst_type: Any) -> Self:
        """Cast every parameter and buffer, floating-point or not."""
        return self.__convert(lambda x: x.type(dst_type))

    def share_memory(self) -> Self:
        """Move parameters, their gradients and buffers into memory that child processes share."""
        from microtorch.ops.objects.sharing import share  # which imports `multiprocessing`

        grads = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        share([*self.parameters(), *grads, *self.buffers()])
        return self

    def to_empty(self, *, device: DeviceLike, recurse: bool = True) -> Self:
        """Give parameters and buffers new memory on a device, and copy no values."""
        return self._apply(lambda x: x.new_empty(x._shape, device=device), recurse)

    def state_dict(
        self, *, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Return the parameters and persistent buffers by dotted name. They share the module's memory."""
        if destination is None:
            destination = OrderedDict()
            vars(destination)["_metadata"] = {}
        metadata = getattr(destination, "_metadata", {})[prefix[:-1]] = {"version": self._version}
        self.__run_state_hooks("before saving", prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, module in self._modules.items():
            if module is not None:
                module.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        self.__run_state_hooks("after saving", destination, prefix, metadata)
        return destination

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        """Add this module's own entries to a state. An override may add more, or others."""
        for name, tensor in own_state(self).items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if hasattr(type(self), "get_extra_state"):
            destination[prefix + EXTRA] = self.get_extra_state()

    def _load_from_state_dict(
        self,
        state_dict: State,
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own entries. An override may first edit the state, which the modules below then see."""
        reports = missing_keys, unexpected_keys, error_msgs
        self.__run_state_hooks("before loading", state_dict, prefix, local_metadata, strict, *reports)
        if hasattr(type(self), "set_extra_state"):
            if prefix + EXTRA in state_dict:
                self.set_extra_state(state_dict.pop(prefix + EXTRA))
            elif strict:
                missing_keys.append(prefix + EXTRA)
        for write in planned_writes(self, state_dict, prefix, local_metadata, strict, *reports):
            write.carry_out()

    @no_grad
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy in a state, or with `assign` take its tensors themselves. If it does not fit, nothing changes."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dictionary, got {type(state_dict).__name__}")
        # An entry that is one of this module's own tensors may be about to change.
        mine = set() if assign else {x.data_ptr() for module in self.modules() for x in own_state(module).values()}
        state = {
            key: x.clone() if isinstance(x, Tensor) and x.data_ptr() in mine else x for key, x in state_dict.items()
        }
        metadata = getattr(state_dict, "_metadata", None) or {}
        keys, faults, writes = IncompatibleKeys([], []), list[str](), list[Write]()

        # Writes wait until the whole state is known to fit. An override expects them at once, so they may need undoing.
        can_wait = all(module.__loads_plainly() for module in self.modules())
        with nullcontext() if can_wait else undone_on_failure(self, with_values=True):
            for module, share, prefix in shares(self, state):
                local_metadata = {**metadata.get(prefix[:-1], {}), **({ASSIGN: True} if assign else {})}
                if can_wait:
                    writes += planned_writes(module, share, prefix, local_metadata, True, *keys, faults)
                else:
                    module._load_from_state_dict(share, prefix, local_metadata, True, *keys, faults)
            for module in reversed(list(self.modules())):
                module.__run_state_hooks("after loading", keys)
            kinds = zip(("Missing", "Unexpected"), keys) if strict else ()
            if faults := [*(f"{kind} key(s): {names}" for kind, names in kinds if names), *faults]:
                raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(self).__name__}:", *faults]))
        for write in writes:
            write.carry_out()
        return keys

    def __loads_plainly(self) -> bool:
        is_plain = getattr(self._load_from_state_dict, "__func__", None) is PLAIN_LOADER
        return is_plain and not self._state_hooks and not hasattr(type(self), "set_extra_state")

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows between the parentheses."""
        return ""

    def _listed_children(self) -> list[str]:
        return [f"({name}): {module!r}" for name, module in self._modules.items()]

    def __repr__(self) -> str:
        lines = [*self.extra_repr().splitlines(), *self._listed_children()]
        inside = "\n".join(lines)
        if self._modules or len(lines) > 1:
            inside = f"\n{textwrap.indent(inside, '  ')}\n"
        return f"{self._get_name()}({inside})"


PLAIN_LOADER = Module._load_from_state_dict  # by which one that has been replaced is told from the original
PLAIN_CALL = Module.__call__


def _call_with_global_hooks(self: Module, /, *args: Any, **kwargs: Any) -> Any:
    """This is `Module.__call__` while there are any, so that no call pays for them at other times."""
    if not (GLOBAL_PRE_HOOKS or GLOBAL_HOOKS):
        Module.__call__ = PLAIN_CALL  # type: ignore[method-assign]
    return call_with_hooks(self, args, kwargs)


def _add_global_hook(table: dict[int, Any], *entry: Any) -> RemovableHandle:
    handle = RemovableHandle(table, entry)
    Module.__call__ = _call_with_global_hooks  # type: ignore[method-assign]
    return handle


def register_module_forward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_forward_pre_hook` for every module. Such hooks run before a module's own."""
    return _add_global_hook(GLOBAL_PRE_HOOKS, hook)


def register_module_forward_hook(
    hook: Hook, *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    """`Module.register_forward_hook` for every module."""
    return _add_global_hook(GLOBAL_HOOKS, hook, with_kwargs, "always" if always_call else "forward")


def register_module_full_backward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_pre_hook` for every module."""
    return _add_global_hook(GLOBAL_HOOKS, hook, False, "before backward")


def register_module_full_backward_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_hook` for every module."""
    return _add_global_hook(GLOBAL_HOOKS, hook, False, "backward")


register_module_backward_hook = register_module_full_backward_hook


def register_module_parameter_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, parameter)` whenever one is added. What it returns, unless None, is added instead."""
    return RemovableHandle(REGISTRATION_HOOKS["_parameters"], hook)


def register_module_buffer_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, buffer)` whenever one is added. What it returns, unless None, is added instead."""
    return RemovableHandle(REGISTRATION_HOOKS["_buffers"], hook)


def register_module_module_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, submodule)` whenever one is added. What it returns, unless None, is added instead."""
    return RemovableHandle(REGISTRATION_HOOKS["_modules"], hook)
