"""`backward` and `grad`: the public faces of the engine."""

from collections.abc import Iterable, Sequence
from typing import Any

from microtorch._transforms.batching import Batching
from microtorch.core.engine import run_backward
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.ops.binding import bind
from microtorch.ops.making.creation import full_of

Tensors = Tensor | Iterable[Tensor]
Seeds = Tensor | Sequence[Tensor | None] | None


def _tracked(op: str, role: str, tensors: Tensors) -> list[Tensor]:
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not listed:
        raise RuntimeError(f"{op}: got no {role}s")
    for position, tensor in enumerate(listed):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {role} {position} must be a Tensor, not {type_name(tensor)}")
        if not tensor.requires_grad:
            raise RuntimeError(f"{op}: {role} {position}, {describe(tensor)}, does not require grad and has no grad_fn")
    return listed


def _seed(op: str, output: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        if (output._shape and output.numel() != 1) or output.dtype.is_complex:
            raise RuntimeError(f"{op}: a gradient is implied only for real scalar outputs, not for {describe(output)}")
        return full_of("ones", output._backend, output.dtype._numpy, output._shape, 1)
    if not isinstance(given, Tensor):
        raise TypeError(f"{op}: a gradient must be a Tensor or None, not {type_name(given)}")
    if (
        given._shape != output._shape
        or given.dtype.is_complex != output.dtype.is_complex
        or given._backend is not output._backend
    ):
        raise RuntimeError(f"{op}: the gradient is {describe(given)}, but its output is {describe(output)}")
    return given


def _run(
    op: str, outputs: Tensors, seeds: Seeds, inputs: Tensors | None, retain_graph: bool | None, create_graph: bool
) -> list[Any]:
    roots = _tracked(op, "output", outputs)
    given = [None] * len(roots) if seeds is None else [seeds] if isinstance(seeds, Tensor) else list(seeds)
    if len(given) != len(roots):
        raise RuntimeError(f"{op}: got {len(roots)} outputs and {len(given)} gradients")
    grads = [_seed(op, root, seed) for root, seed in zip(roots, given)]
    wanted = None if inputs is None else _tracked(op, "input", inputs)
    for tensor in wanted if wanted and op == "backward" else ():
        tensor.retain_grad()
    retain = create_graph if retain_graph is None else retain_graph
    return run_backward(roots, grads, wanted, retain, create_graph, op == "backward")


def _run_batched(outputs: Tensors, seeds: Seeds, *rest: Any) -> list[Any]:
    given = [] if seeds is None else [seeds] if isinstance(seeds, Tensor) else list(seeds)
    sizes = {seed._shape[:1] for seed in given if isinstance(seed, Tensor)}
    if len(sizes) != 1 or () in sizes:
        raise RuntimeError("grad: with is_grads_batched=True, grad_outputs must have one first dimension, the batch")
    level = Batching(sizes.pop()[0], "error")
    samples = [level.sample(seed, 0 if isinstance(seed, Tensor) else None) for seed in given]
    return [x if x is None else level.batch(x) for x in level.run(_run, "grad", outputs, samples, *rest)]


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `grad` of every leaf behind them, or of `inputs` alone."""
    _run("backward", tensors, grad_tensors, inputs, retain_graph, create_graph)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Return the gradients of `outputs` with respect to `inputs`. Only a retained `grad` changes.

    With `create_graph` they have a history of their own, to any order. An input that was not used is an error,
    or gives None with `allow_unused`, or zeros with `materialize_grads`. With `is_grads_batched`, `grad_outputs` and
    the gradients have a first dimension more, over which one pass is mapped.
    """
    if not only_inputs:
        raise NotImplementedError("grad: only_inputs=False is not supported; use backward()")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad: materialize_grads=True needs allow_unused to be True or None")
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if is_grads_batched:
        found = _run_batched(outputs, grad_outputs, inputs, retain_graph, create_graph)
    else:
        found = _run("grad", outputs, grad_outputs, inputs, retain_graph, create_graph)
    for position, tensor in enumerate(inputs):
        if found[position] is None and materialize_grads:
            found[position] = tensor.new_zeros(tensor.shape, requires_grad=create_graph)
        elif found[position] is None and not allow_unused:
            raise RuntimeError(f"grad: input {position} was not used in the graph; pass allow_unused=True to get None")
    return tuple(found)


def _backward_method(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add this tensor's gradient to the `grad` of every leaf behind it, or of `inputs` alone."""
    if inputs is None and self.requires_grad:  # every training step comes this way
        retain = create_graph if retain_graph is None else retain_graph
        run_backward([self], [_seed("backward", self, gradient)], None, retain, create_graph, True)
    else:
        _run("backward", self, [gradient], inputs, retain_graph, create_graph)


bind("backward", _backward_method)
