"""Calling a module that has hooks.

A backward hook is set up during the forward call, so it is listed among the hooks that follow `forward`.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from microtorch.autograd.function import Function
from microtorch.core.tensor import Tensor, is_grad_enabled, type_name

Values = tuple[Any, ...]
GLOBAL_PRE_HOOKS: dict[int, Values] = {}
GLOBAL_HOOKS: dict[int, Values] = {}


class ModuleHook(NamedTuple):
    """How to read an entry of a module's tables of hooks, which are plain tuples."""

    function: Callable[..., Any]
    with_kwargs: bool = False
    when: str = "forward"  # or "always", even if `forward` raises; or "before backward" or "backward"

    def __call__(self, module: Any, args: Values, kwargs: dict[str, Any], *result: Any) -> Any:
        return self.function(module, args, *[kwargs] * self.with_kwargs, *result)


class _Tap(Function):
    """Copies tensors, so that `notice` sees all their gradients at once, whatever is later changed in place."""

    generate_vmap_rule = True

    @staticmethod
    def forward(notice: Any, *tensors: Tensor) -> Any:
        return tuple(x.clone() for x in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Values, output: Any) -> None:
        ctx.notice = inputs[0]
        ctx.set_materialize_grads(False)  # a hook is given None for a result that was not used

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *ctx.notice(grads)

    @staticmethod
    def jvp(ctx: Any, _notice: None, *tangents: Tensor) -> Any:
        return tangents


def _tapped(values: Values, notice: Callable[[Values], Values]) -> Values:
    """The values, with those that require grad tapped. `notice` takes and returns a gradient or None for each value."""
    places, count = [i for i, x in enumerate(values) if isinstance(x, Tensor) and x.requires_grad], len(values)

    def notice_some(grads: Values) -> list[Any]:
        given = notice(tuple(map(dict(zip(places, grads)).get, range(count))))
        return [given[i] for i in places]

    copies = dict(zip(places, _Tap.apply(notice_some, *[values[i] for i in places]))) if places else {}
    return tuple(copies.get(i, x) for i, x in enumerate(values))


class _BackwardHooks:
    """The backward hooks of one call of a module."""

    def __init__(self, module: Any, hooks: list[ModuleHook], args: Values) -> None:
        self.module, self.hooks, self.count = module, hooks, len(args)
        self.has_input_gradients = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        self.grad_output: Values | None = None

    def _run(self, when: str, grads: Values, *others: Values) -> Values:
        for hook in self.hooks:
            if hook.when == when and (changed := hook.function(self.module, grads, *others)) is not None:
                if len(changed) != len(grads):
                    raise RuntimeError(f"a backward hook returned {len(changed)} gradients in place of {len(grads)}")
                grads = tuple(changed)
        return grads

    def at_outputs(self, grads: Values) -> Values:
        self.grad_output = grads = self._run("before backward", grads)
        if not self.has_input_gradients:
            self.at_inputs((None,) * self.count)
        return grads

    def at_inputs(self, grads: Values) -> Values:
        grad_output, self.grad_output = self.grad_output, None  # a second derivative may come here by another way
        return grads if grad_output is None else self._run("backward", grads, grad_output)

    def tap_result(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return getattr(result, "_make", type(result))(_tapped(result, self.at_outputs))
        if not isinstance(result, Tensor):
            warnings.warn(
                f"backward hooks need a Tensor or a tuple as the result, not {type_name(result)}", stacklevel=4
            )
        return _tapped((result,), self.at_outputs)[0]


def call_with_hooks(module: Any, args: Values, kwargs: dict[str, Any]) -> Any:
    later = [ModuleHook(*entry) for entry in (*GLOBAL_HOOKS.values(), *module._forward_hooks.values())]
    waiting = [hook for hook in later if not hook.when.endswith("backward")]
    result = backward = None
    try:
        for hook in [ModuleHook(*entry) for entry in (*GLOBAL_PRE_HOOKS.values(), *module._forward_pre_hooks.values())]:
            if (changed := hook(module, args, kwargs)) is not None:
                args, kwargs = (
                    changed if hook.with_kwargs else (changed if isinstance(changed, tuple) else (changed,), kwargs)
                )
        given = args
        if len(waiting) < len(later) and is_grad_enabled():
            backward = _BackwardHooks(module, later, args)
            args = _tapped(args, backward.at_inputs)
        result = module.forward(*args, **kwargs)
        for original, copy in zip(given, args):
            if copy is not original and copy._version:  # the module works in place
                original.copy_(copy)
        while waiting:
            result = result if (changed := waiting.pop(0)(module, args, kwargs, result)) is None else changed
    finally:
        for hook in waiting:
            if hook.when == "always":
                hook(module, args, kwargs, result)
    return result if backward is None else backward.tap_result(result)
