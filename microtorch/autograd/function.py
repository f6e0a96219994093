"""Ops with a gradient of your own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from microtorch.autograd.anomaly import users_line, watch
from microtorch.core.attributes import layout
from microtorch.core.grad_mode import no_grad
from microtorch.core.recording import PythonNode
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, is_grad_enabled, type_name
from microtorch.ops.making.creation import zeros
from microtorch.ops.moving.mutation import write

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx(PythonNode):
    """The `ctx` of a `Function`, which is also the `grad_fn` of its results."""

    needs_input_grad: tuple[bool, ...]

    def __init__(self, function: type["Function"]) -> None:
        self._function = function
        self._saved: list[tuple[Tensor | None, int | None]] = []  # each with its place among the outputs, if any
        self._for_forward: tuple[Tensor | None, ...] = ()
        self._is_in_jvp = False
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._constant_places: list[int] = []
        self._materializes = True
        self._zeros: list[Callable[[], Tensor] | None] = []

    def name(self) -> str:
        return f"{self._function.__name__}Backward"

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`, guarded against in-place changes."""
        if wrong := [type_name(x) for x in tensors if x is not None and not isinstance(x, Tensor)]:
            raise TypeError(f"save_for_backward: expected tensors or None, got {wrong[0]}")
        self._saved = [(tensor, None) for tensor in tensors]

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `jvp`."""
        if wrong := [type_name(x) for x in tensors if x is not None and not isinstance(x, Tensor)]:
            raise TypeError(f"save_for_forward: expected tensors or None, got {wrong[0]}")
        self._for_forward = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` kept or, within `jvp`, what `save_for_forward` did."""
        if self._is_in_jvp:
            return self._for_forward
        self._check()
        return tuple(
            x if x is None or place is None else self._as_output(x._alias(), place) for x, place in self._saved
        )

    saved_variables = saved_tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Say that `forward` changed these inputs in place. It must also return them."""
        self._dirty = tensors
        for tensor in tensors:  # the change may have gone through NumPy
            tensor._count_change()

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Say that these results have no gradient."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros (the default) or None for a result that was not used."""
        self._materializes = value

    def _as_output(self, tensor: Tensor, place: int) -> Tensor:
        self._produce(tensor, place)
        return tensor

    def _conclude(self, inputs: tuple[Any, ...], result: Any) -> Any:
        """What `apply` returns, once `forward` has given this."""
        results = result if isinstance(result, tuple) else (result,)
        self._constant_places = [place for place, y in enumerate(results) if _among(y, self._constant)]
        if not any(self.needs_input_grad):
            return result
        if watch.on:
            self.metadata["line"] = users_line()
        outputs = self._record(inputs, results)
        recorded = {id(y): output for y, output in zip(results, outputs) if not _among(y, inputs)}
        self._for_forward = tuple(recorded.get(id(x), x) for x in self._for_forward)
        return outputs if isinstance(result, tuple) else outputs[0]

    def _record(self, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give the results this node as their history."""
        if not all(_among(x, results) for x in self._dirty):
            raise RuntimeError(f"{self._function.__name__}: forward must return each tensor that it marks dirty")
        outputs, bases = list(results), tuple(_base_of(x) for x in inputs if isinstance(x, Tensor))
        for place, result in enumerate(results):
            self._zeros.append(None)
            if not isinstance(result, Tensor):
                continue
            self._zeros[place] = functools.partial(zeros, result.shape, dtype=result.dtype, device=result.device)
            if _among(result, self._constant) or not (result.dtype.is_floating_point or result.dtype.is_complex):
                outputs[place] = result.detach()
                continue
            outputs[place], dirty = result._alias(), _among(result, self._dirty)
            if dirty or not _among(result, inputs):  # a saved result is kept without history, which would be a cycle
                self._saved = [(result._alias(), place) if x is result else (x, at) for x, at in self._saved]
            if not dirty and result.layout is layout.strided and _among(_base_of(result), bases):
                with no_grad():  # such a view refuses a change in place, which the input's history would miss
                    outputs[place] = result.view_as(result)
            self._produce(outputs[place], place)
            if dirty:
                outputs[place] = write(self.name(), result, outputs[place], history_is_whole=True)
        self._dirty = self._constant = ()
        self._guard([tensor for tensor, _ in self._saved])
        return tuple(outputs)

    def _backward(self, grads: list[Tensor | None], needs: list[bool]) -> list[Any]:
        grads = grads + [None] * (len(self._zeros) - len(grads))
        if self._materializes:
            grads = [make() if grad is None and make else grad for grad, make in zip(grads, self._zeros)]
        given = self._function.backward(self, *grads)
        gradients = list(given) if isinstance(given, tuple) else [given]
        if len(gradients) < len(needs) or any(extra is not None for extra in gradients[len(needs) :]):
            raise RuntimeError(f"{self.name()}: returned {len(gradients)} gradients for {len(needs)} inputs")
        return gradients

    def _tangents_from(self, tangents: Sequence[Any]) -> Any:
        self._is_in_jvp = True
        try:
            return self._function.jvp(self, *tangents)
        finally:
            self._is_in_jvp = False

    def _release(self) -> None:
        self._saved = []


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _among(tensor: Tensor, tensors: tuple[Any, ...]) -> bool:
    return any(tensor is other for other in tensors)


class Function:
    """Subclass this with static `forward(ctx, *inputs)` and `backward(ctx, *grads)`, and call `apply`.

    `backward` returns one gradient or None for each input. Written with ops, it can be differentiated again.
    `forward` may leave out `ctx` if the class has `setup_context(ctx, inputs, output)`.

    Forward mode needs `jvp`. Derivatives under `vmap` need `setup_context`, and either `vmap` or `generate_vmap_rule`,
    which maps the methods as they are written.
    """

    generate_vmap_rule = False

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function must define forward()")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        raise NotImplementedError("a Function whose forward() takes no ctx must define setup_context()")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError(f"{ctx.name()}: the Function does not define backward()")

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        """Return a tangent for each result, given one for each input."""
        raise NotImplementedError(f"{ctx._function.__name__}: for forward mode, the Function must define jvp()")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        """Return the results for a whole batch, and their `out_dims`. `info` has `batch_size` and `randomness`."""
        raise NotImplementedError("the Function does not define vmap()")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and record it."""
        ctx, separate = FunctionCtx(cls), cls.setup_context is not Function.setup_context
        if separate or kwargs:
            bound = inspect.signature(cls.forward).bind(*(args if separate else (ctx, *args)), **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[not separate :], bound.kwargs
        result = _run(ctx, kwargs, *args)
        ctx._for_forward = ()  # a result among them would keep itself alive
        return result


@composite("Function")
def _run(ctx: FunctionCtx, keywords: dict[str, Any], *args: Any) -> Any:
    function, ctx.needs_input_grad = ctx._function, ctx._connect(args)
    with no_grad():
        if function.setup_context is Function.setup_context:
            result = function.forward(ctx, *args, **keywords)
        else:
            function.setup_context(ctx, args, result := function.forward(*args, **keywords))
    return ctx._conclude(args, result)


class _OnceDifferentiable(Function):
    """Makes gradients depend on what they were computed from, by a step that refuses to be differentiated."""

    @staticmethod
    def forward(ctx: Any, gradients: Any, *sources: Any) -> Any:
        return gradients

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError("trying to differentiate twice a function that was marked with @once_differentiable")


def once_differentiable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a `backward` that is not written with ops, so that a second derivative is an error, and not wrong."""

    @functools.wraps(fn)
    def guarded(ctx: Any, *grads: Any) -> Any:
        with no_grad():
            gradients = fn(ctx, *grads)
        return _OnceDifferentiable.apply(gradients, *grads, *ctx.saved_tensors) if is_grad_enabled() else gradients

    return guarded
