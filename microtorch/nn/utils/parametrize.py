"""Making a module's tensor a function of other tensors, which are what is learned."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.nn.modules.containers import ModuleDict, ModuleList
from microtorch.nn.modules.module import Module
from microtorch.nn.parameter import Parameter, is_lazy

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization", "remove_parametrizations",
    "transfer_parametrizations_and_params", "type_before_parametrizations",
]  # fmt: skip

_caches: list[dict[Module, Tensor]] = []  # one for each open `cached` block, of which the first is used


@contextmanager
def cached() -> Iterator[None]:
    """Within the block, each parametrised tensor is computed only once."""
    _caches.append({})
    try:
        yield
    finally:
        _caches.pop()


def _check_alike(found: Any, expected: Tensor) -> None:
    got = describe(found) if isinstance(found, Tensor) else type_name(found)
    if got != describe(expected):
        raise ValueError(f"a parametrization must give {describe(expected)} unless it is unsafe, but gave {got}")


def _register(module: Module, name: str, value: Tensor, is_parameter: bool) -> None:
    (module.register_parameter if is_parameter else module.register_buffer)(name, value)  # type: ignore[arg-type]


class ParametrizationList(ModuleList):
    """The modules that compute a tensor, in turn, from `original`, or from `original0`, `original1` and so on."""

    @no_grad()
    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        sources, learns = self._inverted(original, NotImplementedError), isinstance(original, Parameter)
        self.unsafe, self.is_tensor = unsafe, isinstance(sources, Tensor)
        self.ntensors = 1 if self.is_tensor else len(sources)
        if self.is_tensor and sources.dtype is not original.dtype:
            raise ValueError(f"right_inverse must keep the dtype of {describe(original)}, but gave {describe(sources)}")
        for name, source in zip(self._names(), [sources] if self.is_tensor else sources):
            _register(self, name, Parameter(source, original.requires_grad) if learns else source, learns)
        if not unsafe:
            _check_alike(self(), original)
        if self.is_tensor:  # it stays the same object, which an optimiser may hold
            original.data, self.original = sources, original

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def _inverted(self, value: Any, *passed_over: type[Exception]) -> Any:
        for module in list(self)[::-1]:
            if not passed_over and not hasattr(module, "right_inverse"):
                raise RuntimeError(f"cannot assign through {type(module).__name__}, which has no right_inverse")
            with suppress(*passed_over):
                value = module.right_inverse(value) if hasattr(module, "right_inverse") else value
        return value

    @no_grad()
    def right_inverse(self, value: Tensor) -> None:
        """Set the originals so that they give this value, by each module's own `right_inverse`."""
        sources = self._inverted(value)
        pairs = list(zip(self._names(), [sources] if self.is_tensor else sources, strict=True))
        if any(source.dtype is not getattr(self, name).dtype for name, source in pairs):
            raise ValueError(f"cannot assign {describe(value)}: right_inverse must give the originals' dtypes")
        for name, source in pairs:
            getattr(self, name).data = source

    def forward(self) -> Tensor:
        values = [getattr(self, name) for name in self._names()]
        for module in self:
            values = [module(*values)]
        return values[0]


def _computed(name: str, module: Module) -> Tensor:
    steps, known = module.parametrizations[name], _caches[0] if _caches else {}
    if steps not in known:
        known[steps] = steps()
    return known[steps]


def _assign(name: str, module: Module, value: Tensor) -> None:
    module.parametrizations[name].right_inverse(value)


@cache
def _with_properties(base: type, names: tuple[str, ...]) -> type:
    """The subclass in which these tensors are computed. Copies of a module share it, so it is never changed."""
    members: dict[str, Any] = {name: property(partial(_computed, name), partial(_assign, name)) for name in names}
    members["__reduce_ex__"] = lambda self, _: (_blank, (base, names), self.__getstate__())
    return type(f"Parametrized{base.__name__}", (base,), members) if names else base


def _blank(base: type, names: tuple[str, ...]) -> Any:
    return object.__new__(_with_properties(base, names))


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Return whether this tensor of the module is parametrised, or without a name whether any is."""
    found = getattr(module, "parametrizations", None)
    return isinstance(found, ModuleDict) and (len(found) > 0 if tensor_name is None else tensor_name in found)


def type_before_parametrizations(module: Module) -> type:
    """Return the class that the module has when it is not parametrised."""
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def _install(module: Module, name: str, steps: ParametrizationList | None) -> None:
    """Give a tensor its parametrisations, or with None take them away."""
    base, table = type_before_parametrizations(module), getattr(module, "parametrizations", ModuleDict())
    if steps is None:
        del table[name]
    else:
        table[name] = steps
    module.parametrizations, module.__class__ = table, _with_properties(base, tuple(table))
    if not table:
        del module.parametrizations


def register_parametrization(module: Any, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> Any:
    """Make `module.<tensor_name>` the result of `parametrization(what it was)` whenever it is read. Return the module.

    If the parametrisation has a `right_inverse`, that gives the starting values, which may be several tensors, and
    serves assignment. Unless `unsafe`, the result must have the tensor's shape and dtype.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            _check_alike(parametrization(value := getattr(module, tensor_name)), value)
        module.parametrizations[tensor_name].append(parametrization)
        module.parametrizations[tensor_name].unsafe |= unsafe
        return module
    original = {**module._parameters, **module._buffers}.get(tensor_name)
    if original is None or is_lazy(original):
        raise ValueError(f"{type(module).__name__} has no initialised parameter or buffer named {tensor_name!r}")
    steps = ParametrizationList([parametrization], original, unsafe)
    delattr(module, tensor_name)
    _install(module, tensor_name, steps)
    return module


@no_grad()
def remove_parametrizations(module: Any, tensor_name: str, leave_parametrized: bool = True) -> Any:
    """Make the tensor a plain one again, with its computed value, or else with the original's. Return the module."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization of {tensor_name!r}")
    steps = module.parametrizations[tensor_name]
    if not (steps.is_tensor or leave_parametrized):
        raise ValueError(f"{tensor_name!r} has several originals, so leave_parametrized must be True")
    tensor = getattr(steps, steps._names()[0])
    if not steps.is_tensor:
        tensor = Parameter(steps(), tensor.requires_grad) if isinstance(tensor, Parameter) else steps()
    elif leave_parametrized:
        tensor.data = steps()
    _install(module, tensor_name, None)
    _register(module, tensor_name, tensor, isinstance(tensor, Parameter))
    return module


def transfer_parametrizations_and_params(from_module: Module, to_module: Any, tensor_name: str | None = None) -> Any:
    """Let `to_module` share the parametrisations and originals of one tensor of `from_module`, or of all. Return it."""
    for name, steps in from_module.parametrizations.items() if is_parametrized(from_module) else ():
        if tensor_name in (None, name):
            if name in vars(to_module):
                delattr(to_module, name)
            _install(to_module, name, copy.copy(steps))
    return to_module
