"""Whole matrices of derivatives, from one backward pass for each element of the result."""

from collections.abc import Callable
from typing import Any

from microtorch.autograd.gradients import grad
from microtorch.core.grad_mode import enable_grad
from microtorch.core.tensor import Tensor, type_name
from microtorch.ops.moving.joining import stack

__all__ = ["hessian", "jacobian"]

Tensors = Tensor | tuple[Tensor, ...]


def _as_tuple(op: str, role: str, given: Any) -> tuple[Tensor, ...]:
    tensors = given if isinstance(given, tuple) else (given,)
    if wrong := [type_name(x) for x in tensors if not isinstance(x, Tensor)]:
        raise TypeError(f"{op}: the {role} must be a Tensor or a tuple of them, got {wrong[0]}")
    return tensors


def _like(given: Any, items: list[Any]) -> Any:
    return tuple(items) if isinstance(given, tuple) else items[0]


def _gradients(op: str, y: Tensor, inputs: tuple[Tensor, ...], create_graph: bool, strict: bool) -> list[Tensor]:
    found = grad(y, inputs, None, True, create_graph, allow_unused=True) if y.requires_grad else [None] * len(inputs)
    if strict and (unused := [place for place, gradient in enumerate(found) if gradient is None]):
        raise RuntimeError(f"{op}: a result is independent of input {unused[0]}, which strict=True refuses")
    return [x.new_zeros(x.shape) if gradient is None else gradient for x, gradient in zip(inputs, found)]


@enable_grad()
def _jacobian(op: str, func: Callable[..., Any], inputs: Tensors, create_graph: bool, strict: bool) -> Any:
    variables = tuple(
        x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in _as_tuple(op, "inputs", inputs)
    )
    result, blocks = func(*variables), []
    for output in _as_tuple(op, "function's result", result):
        flat = output.reshape(-1)  # not iterated, or each pass would gather a gradient from every element
        rows = [_gradients(op, flat[i], variables, create_graph, strict) for i in range(len(flat))]
        columns = [stack(column) for column in zip(*rows)] or [x.new_zeros(0) for x in variables]
        blocks.append(_like(inputs, [column.view(output.shape + x.shape) for column, x in zip(columns, variables)]))
    return _like(result, blocks)


def jacobian(
    func: Callable[..., Any],
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Return the derivative of each result of `func` by each input, shaped `result.shape + input.shape`.

    For tuples it is indexed `[result][input]`. `strict` makes an unused input an error, where it would give zeros.
    `vectorize` and `strategy` change nothing.
    """
    return _jacobian("jacobian", func, inputs, create_graph, strict)


def hessian(
    func: Callable[..., Tensor],
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """Return the `jacobian` of the gradient of `func`, whose result has one element."""

    def gradient(*variables: Tensor) -> Any:
        result = func(*variables)
        if not isinstance(result, Tensor) or result.numel() != 1:
            got = result._shape if isinstance(result, Tensor) else type(result).__name__
            raise RuntimeError(f"hessian: the function must return a Tensor with one element, got {got}")
        return _like(inputs, _gradients("hessian", result, variables, True, strict))

    return _jacobian("hessian", gradient, inputs, create_graph, strict)
