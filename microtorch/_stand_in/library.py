"""`torch.library.custom_op`: a Python function as an op of `torch.ops`, with a gradient rule of its own."""

from collections.abc import Callable
from functools import partial, update_wrapper
from inspect import signature
from typing import Any

from microtorch._stand_in.placeholders import refusing, unchanged
from microtorch._transforms.trees import leaves
from microtorch.autograd import Function
from microtorch.core.tensor import Tensor, is_grad_enabled


def _needs_grad(tree: Any) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in leaves(tree))


class _CustomCall(Function):
    @staticmethod
    def forward(ctx: Any, op: "CustomOpDef", options: dict[str, Any], *args: Any) -> Any:
        ctx.custom_op, result = op, op.function(*args, **options)
        ctx.needs_input_grad = ctx.needs_input_grad[2:]  # the op's own rule knows only of `args`
        if op.setup_context is not None:
            op.setup_context(ctx=ctx, inputs=args, output=result, **{"keyword_only_inputs": options} if options else {})
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if ctx.custom_op.backward is None:
            raise RuntimeError(f"{ctx.custom_op.name}: has no gradient; give it one with register_autograd")
        given = ctx.custom_op.backward(ctx, *grads)
        return None, None, *(given if isinstance(given, tuple) else [given])


class CustomOpDef:
    backward: Any = None
    setup_context: Any = None
    register_fake = staticmethod(unchanged)

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self.name, self.function, self.default = name, function, self
        namespace, _, last = name.partition("::")
        setattr(refusing(f"torch.ops.{namespace}"), last, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        (given := signature(self.function).bind(*args, **kwargs)).apply_defaults()
        is_tracked = is_grad_enabled() and _needs_grad([given.args, given.kwargs])
        result = _CustomCall.apply(self, given.kwargs, *given.args)
        nested = [x for x in given.args if not isinstance(x, Tensor)]
        if is_tracked and (isinstance(result, list) or _needs_grad([nested, given.kwargs])):
            raise NotImplementedError(f"{self.name}: gradients cannot pass through a custom op's lists of tensors")
        return result

    def register_autograd(self, backward: Callable[..., Any], /, *, setup_context: Any = None) -> None:
        self.backward, self.setup_context = backward, setup_context


def custom_op(
    name: str, fn: Any = None, /, *, mutates_args: Any, device_types: Any = None, schema: Any = None, tags: Any = None
) -> Any:
    """The options tell a compiler what it cannot see. Here the function's own ops are seen, on whatever device."""
    return partial(CustomOpDef, name) if fn is None else CustomOpDef(name, fn)


def register_autograd(op: Any, backward: Callable[..., Any], /, *, setup_context: Any = None) -> None:
    if isinstance(op, str):
        namespace, _, last = op.partition("::")
        op = getattr(refusing(f"torch.ops.{namespace}"), last)
    op.register_autograd(backward, setup_context=setup_context)
