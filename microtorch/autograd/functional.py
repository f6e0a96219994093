"""Derivatives of a function of tensors, as products with vectors or as whole matrices.

In each, `strict` makes a result that is independent of an input an error, where it would give zeros. `create_graph`
gives what is returned a history.
"""

from collections.abc import Callable, Sequence
from typing import Any

from microtorch._transforms.batching import map_over, unit_vectors
from microtorch._transforms.tangents import push_forward
from microtorch.autograd.gradients import grad
from microtorch.core.grad_mode import enable_grad, set_grad_enabled
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.ops.making.creation import ones_like, zeros_like
from microtorch.ops.moving.joining import stack

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Tensors = Tensor | tuple[Tensor, ...]
Function = Callable[..., Any]


def _as_tuple(op: str, role: str, given: Any) -> tuple[Tensor, ...]:
    tensors = given if isinstance(given, tuple) else (given,)
    if wrong := [type_name(x) for x in tensors if not isinstance(x, Tensor)]:
        raise TypeError(f"{op}: the {role} must be a Tensor or a tuple of them, got {wrong[0]}")
    return tensors


def _like(given: Any, items: Sequence[Any]) -> Any:
    return tuple(items) if isinstance(given, tuple) else items[0]


def _finished(given: Any, tensors: Sequence[Tensor], create_graph: bool) -> Any:
    return _like(given, tensors if create_graph else [x.detach() for x in tensors])


def _variables(op: str, inputs: Tensors, create_graph: bool) -> tuple[Tensor, ...]:
    tensors = _as_tuple(op, "inputs", inputs)
    return tuple(x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_() for x in tensors)


def _vectors(op: str, v: Tensors | None, like: Sequence[Tensor]) -> Sequence[Tensor]:
    if v is None:
        if len(like) != 1 or like[0].numel() != 1:
            raise RuntimeError(f"{op}: v can be left out only beside one tensor with one element")
        return [ones_like(like[0])]
    vectors = _as_tuple(op, "vector v", v)
    if [x._shape for x in vectors] != [x._shape for x in like]:
        raise RuntimeError(
            f"{op}: v must be shaped like {list(map(describe, like))}, got {list(map(describe, vectors))}"
        )
    return vectors


def _filled(op: str, found: Sequence[Tensor | None], like: Sequence[Tensor], strict: bool, role: str) -> list[Tensor]:
    if strict and (unused := [place for place, each in enumerate(found) if each is None]):
        raise RuntimeError(f"{op}: {role.format(unused[0])}, which strict=True refuses")
    return [zeros_like(x) if each is None else each for x, each in zip(like, found)]


def _pulled(
    op: str,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    create_graph: bool,
    strict: bool,
    role: str = "a result is independent of input {}",
) -> list[Tensor]:
    tracked = [place for place, y in enumerate(outputs) if y.requires_grad]
    roots, given = [outputs[place] for place in tracked], [seeds[place] for place in tracked]
    found = grad(roots, inputs, given, True, create_graph, allow_unused=True) if roots else [None] * len(inputs)
    return _filled(op, found, inputs, strict, role)


@enable_grad()
def _product(op: str, func: Function, inputs: Tensors, v: Tensors | None, create_graph: bool, strict: bool) -> Any:
    """The function's result, and its Jacobian times `v`: on the right if `op` ends in "vp", and else on the left."""
    variables = _variables(op, inputs, create_graph)
    result = func(*variables)
    outputs = _as_tuple(op, "function's result", result)
    if not op.endswith("vp"):
        found = _pulled(op, outputs, variables, _vectors(op, v, outputs), create_graph, strict)
        return _finished(result, outputs, create_graph), _finished(inputs, found, create_graph)
    # Gradients are linear in their seeds, so their own gradients by those give the product from the other side.
    seeds = [zeros_like(y, requires_grad=True) for y in outputs]
    gradients = _pulled(op, outputs, variables, seeds, True, strict)
    role = "result {} is independent of the inputs"
    found = _pulled(op, gradients, seeds, _vectors(op, v, variables), create_graph, strict, role)
    return _finished(result, outputs, create_graph), _finished(result, found, create_graph)


def _gradient_of(op: str, func: Function, inputs: Tensors, strict: bool, results: list[Tensor]) -> Function:
    """The gradient of a function with one number as its result, which it also puts in `results`."""

    @enable_grad()
    def gradient(*variables: Tensor) -> Any:
        results[:] = [result := func(*variables)]
        if not isinstance(result, Tensor) or result.numel() != 1:
            got = result._shape if isinstance(result, Tensor) else type(result).__name__
            raise RuntimeError(f"{op}: the function must return a Tensor with one element, got {got}")
        return _like(inputs, _pulled(op, [result], variables, [None], True, strict))

    return gradient


def _curvature(op: str, func: Function, inputs: Tensors, v: Tensors | None, create_graph: bool, strict: bool) -> Any:
    results: list[Tensor] = []
    _, product = _product(op, _gradient_of(op, func, inputs, strict, results), inputs, v, create_graph, strict)
    return _finished(None, results, create_graph), product


def vjp(
    func: Function, inputs: Tensors, v: Tensors | None = None, create_graph: bool = False, strict: bool = False
) -> Any:
    """Return `func(*inputs)`, and `v` times its Jacobian."""
    return _product("vjp", func, inputs, v, create_graph, strict)


def jvp(
    func: Function, inputs: Tensors, v: Tensors | None = None, create_graph: bool = False, strict: bool = False
) -> Any:
    """Return `func(*inputs)`, and its Jacobian times `v`, by two backward passes. `func.jvp` takes one forward pass."""
    return _product("jvp", func, inputs, v, create_graph, strict)


def vhp(
    func: Function, inputs: Tensors, v: Tensors | None = None, create_graph: bool = False, strict: bool = False
) -> Any:
    """Return `func(*inputs)`, which has one element, and `v` times its Hessian."""
    return _curvature("vhp", func, inputs, v, create_graph, strict)


def hvp(
    func: Function, inputs: Tensors, v: Tensors | None = None, create_graph: bool = False, strict: bool = False
) -> Any:
    """Return `func(*inputs)`, which has one element, and its Hessian times `v`. A smooth function's `vhp` is faster."""
    return _curvature("hvp", func, inputs, v, create_graph, strict)


def _for_each_element(function: Function, x: Tensor, vectorize: bool) -> Any:
    """The function's results, stacked, for each tensor like `x` that is one at one element and zero elsewhere."""
    if vectorize or not x.numel():
        return map_over(function, (unit_vectors(x, range(x.numel())),), randomness="same")
    rows = []
    for i in range(x.numel()):
        unit = x.new_zeros(x.numel())
        unit[i] = 1
        rows.append(function(unit.view(x._shape)))
    return [stack(column) for column in zip(*rows)]


@enable_grad()
def _jacobian(
    op: str, func: Function, inputs: Tensors, create_graph: bool, strict: bool, vectorize: bool, strategy: str
) -> Any:
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f"{op}: the strategy must be 'reverse-mode' or 'forward-mode', not {strategy!r}")
    variables, result = _variables(op, inputs, create_graph), None

    def rows_of(y: Tensor) -> list[Tensor]:
        found = _for_each_element(lambda unit: _pulled(op, [y], variables, [unit], create_graph, strict), y, vectorize)
        return [block.reshape(y._shape + x._shape) for block, x in zip(found, variables)]

    def columns_of(place: int) -> list[Tensor]:
        def call(duals: list[Tensor]) -> tuple[Tensor, ...]:
            nonlocal result
            with set_grad_enabled(create_graph):
                result = func(*variables[:place], *duals, *variables[place + 1 :])
            return _as_tuple(op, "function's result", result)

        def column(unit: Tensor) -> list[Tensor]:
            outputs, tangents = push_forward(op, call, [variables[place]], [unit])
            return _filled(op, tangents, outputs, strict, f"result {{}} is independent of input {place}")

        found = _for_each_element(column, variables[place], vectorize)
        return [block.movedim(0, -1).reshape(block._shape[1:] + variables[place]._shape) for block in found]

    if strategy == "forward-mode":
        blocks: Any = list(zip(*map(columns_of, range(len(variables)))))
    else:
        blocks = list(map(rows_of, _as_tuple(op, "function's result", result := func(*variables))))
    return _like(result, [_finished(inputs, [block.contiguous() for block in row], create_graph) for row in blocks])


def jacobian(
    func: Function,
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Return the derivative of each result of `func` by each input, shaped `result.shape + input.shape`.

    For tuples it is indexed `[result][input]`. It takes a backward pass for each element of the results or, in
    "forward-mode", a forward pass for each of the inputs. With `vectorize`, those of one tensor run as one batch.
    """
    return _jacobian("jacobian", func, inputs, create_graph, strict, vectorize, strategy)


def hessian(
    func: Callable[..., Tensor],
    inputs: Tensors,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """Return the `jacobian` of the gradient of `func`, whose result has one element."""
    gradient = _gradient_of("hessian", func, inputs, strict, [])
    return _jacobian("hessian", gradient, inputs, create_graph, strict, vectorize, outer_jacobian_strategy)
