"""Taking over calls, by an argument's `__torch_function__` or by a mode, and the default device, which is a mode.

A program that has no such class pays nothing for this. The first one puts a gate before every public function.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, Self

from microtorch import _lazy
from microtorch.core import attributes, overriding
from microtorch.core.overriding import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    Gate,
    handle_torch_function,
    has_torch_function,
    switches,
)
from microtorch.core.tensor import Tensor

__all__ = [
    "DisableTorchFunction", "DisableTorchFunctionSubclass", "TorchFunctionMode", "handle_torch_function",
    "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic", "is_tensor_like",
    "wrap_torch_function",
]  # fmt: skip

# The functions whose `device` has a default.
_MAKERS = """arange as_tensor asarray bartlett_window blackman_window empty empty_strided eye fftfreq full
    hamming_window hann_window kaiser_window linspace logspace ones rand randint randn randperm rfftfreq scalar_tensor
    tensor tril_indices triu_indices zeros""".split()  # noqa: SIM905
# The other functions of `microtorch` itself that take tensors, and are not published by `op`.
_OTHERS = "empty_like full_like normal ones_like rand_like randint_like randn_like zeros_like"
_PROPERTIES = "data H imag mH mT real T"  # those that give a tensor
_SPECIAL = "abs array bool complex contains deepcopy float getitem index int invert len neg pos reversed setitem"
_OPERATORS = "add and eq floordiv ge gt le lshift lt matmul mod mul ne or pow rshift sub truediv xor"
# As in PyTorch, handlers are told that these operators are the methods that do the same.
_SEEN_AS = {f"__{name}__": name for name in ("abs", "add", "ge", "gt", "le", "lt", "matmul", "mul", "neg", "pow")}
_SEEN_AS |= {"__sub__": "sub", "__truediv__": "div", "__radd__": "add", "__rmul__": "mul"}
_SEEN_AS |= {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__itruediv__": "div_"}


def _reroute(function: FunctionType) -> None:
    """Make a Python function call its gate. It stays the same object, since programs may already hold it."""
    code = function.__code__
    body = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    body.__kwdefaults__, body.__annotations__ = function.__kwdefaults__, function.__annotations__
    template = _forwarding_code(code.co_freevars)
    gate = Gate(body, function, only_for_modes=function.__name__ in _MAKERS)
    constants = tuple(gate if each is ... else each for each in template.co_consts)
    function.__code__ = template.replace(co_consts=constants, co_name=code.co_name, co_qualname=code.co_qualname)
    vars(function).setdefault("__wrapped__", body)  # where `inspect` finds the signature


@functools.cache
def _forwarding_code(cells: tuple[str, ...]) -> CodeType:
    """Code that calls the constant `...`. To replace a function's, it must name the same variables of its closure."""
    # A bare `...(...)` would draw a warning, and the branch that is never taken is what names the variables.
    names, scope = ", ".join(cells), dict[str, Any]()
    inner = f"lambda *_args, **_kwargs: (_gate := ...)(*_args, **_kwargs) if True else ({names})"
    exec(f"outer = lambda {names}: {inner}", scope)
    return scope["outer"](*cells).__code__


@functools.cache
def _install_gates() -> None:
    for module in _lazy.METHODS.values():  # or they would later bind their methods in the gates' places
        import_module(module)
    package, functional = import_module("microtorch"), import_module("microtorch.nn.functional")
    functions = {getattr(package, name, None) or getattr(package.fft, name) for name in [*_MAKERS, *_OTHERS.split()]}
    functions |= {getattr(functional, name) for name in functional.__all__}
    for function in functions:
        if isinstance(function, FunctionType):  # the compiled ones look for overrides themselves
            _reroute(function)

    operators = {f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")}
    special = {f"__{name}__" for name in _SPECIAL.split()} | operators
    for name in {*dir(Tensor)} - {"as_subclass"}:
        if (name in special or not name.startswith("_")) and callable(method := getattr(Tensor, name, None)):
            setattr(Tensor, name, Gate(method, getattr(Tensor, _SEEN_AS.get(name, name)), name in operators))
    for name in _PROPERTIES.split():
        old = getattr(Tensor, name)
        doc = old.__doc__ if isinstance(old, property) else ""
        setattr(Tensor, name, property(Gate(old.__get__, old.__get__), old.__set__, doc=doc))
    overriding.activate()


class TorchFunctionMode:
    """Inside `with mode:`, this thread's calls go to `mode.__torch_function__(func, types, args, kwargs)`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no __torch_function__")

    def __enter__(self) -> Self:
        _install_gates()
        overriding.set_modes((*switches.modes, self))
        return self

    def __exit__(self, *_exception: object) -> None:
        overriding.set_modes(switches.modes[:-1])


class _DefaultDevice(TorchFunctionMode):
    def __init__(self, device: attributes.device, is_lasting: bool = False) -> None:
        self.default_device, self.is_lasting = device, is_lasting

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_given = kwargs.get("device") is not None or (name == "as_tensor" and len(args) > 2)
        if name in _MAKERS and not is_given and kwargs.get("out") is None:
            kwargs = {**kwargs, "device": self.default_device}
        return func(*args, **kwargs)


def _set_lasting_device(device: attributes.device) -> None:
    modes = tuple(mode for mode in switches.modes if not getattr(mode, "is_lasting", False))
    if device.type != "cpu":
        _install_gates()
        modes = _DefaultDevice(device, is_lasting=True), *modes
    overriding.set_modes(modes)


def has_torch_function_variadic(*relevant_args: Any) -> bool:
    """`has_torch_function`, for arguments that are given one by one."""
    return has_torch_function(relevant_args)


has_torch_function_unary = has_torch_function_variadic


def is_tensor_like(inp: object) -> bool:
    """Return whether this is a tensor, or anything else whose type has a `__torch_function__`."""
    return hasattr(type(inp), "__torch_function__")


def wrap_torch_function(dispatcher: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that it can be overridden by those of its arguments that `dispatcher` returns."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            if has_torch_function(relevant := dispatcher(*args, **kwargs)):
                return handle_torch_function(public, relevant, *args, **kwargs)
            return function(*args, **kwargs)

        return public

    return decorate
