"""A custom `Function` under `vmap` and in forward mode, by the rules that it gives."""

from collections.abc import Callable
from typing import Any

from microtorch._transforms import batching, tangents
from microtorch._transforms.batching import Batching, listed_in
from microtorch._transforms.reverse import is_continuous
from microtorch._transforms.trees import leaves, mapped, matched, rebuilt
from microtorch.autograd.function import Function, FunctionCtx
from microtorch.core.grad_mode import no_grad
from microtorch.core.seam import OPERATIONS
from microtorch.core.tensor import Tensor
from microtorch.ops.making.creation import zeros_like
from microtorch.ops.moving.mutation import is_differentiated


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


@listed_in(tangents.COMPOSITES, "Function")
def _(level: tangents.Tangents, operation: Any, ctx: FunctionCtx, keywords: dict[str, Any], *args: Any) -> Any:
    given = [level.of(x) for x in args]
    if all(tangent is None for tangent in given):
        return operation(ctx, keywords, *args)
    name, versions = ctx._function.__name__, {id(x): x._version for x in args if isinstance(x, Tensor)}
    result = OPERATIONS["Function"](ctx, keywords, *args)  # whose body this level does not see
    if ctx._materializes:
        given = [zeros_like(x) if t is None and isinstance(x, Tensor) else t for x, t in zip(args, given)]
    outputs = list(_as_tuple(result))
    found = _as_tuple(ctx._tangents_from(given))
    if len(found) != len(outputs):
        raise RuntimeError(f"{name}: jvp returned {len(found)} tangents for {len(outputs)} results")
    for place, (y, tangent) in enumerate(zip(outputs, found)):
        if not is_continuous(y) or place in ctx._constant_places:
            continue
        if versions.get(id(y)) == y._version:  # an input, returned as it is, keeps its own tangent
            y = outputs[place] = y._alias()
        elif id(y) in versions and y._base is not None:
            raise RuntimeError(f"{name}: in forward mode, a Function cannot change a view in place")
        if tangent is not None and tangent._shape != y._shape:
            raise RuntimeError(f"{name}: jvp returned a tangent of shape {tangent._shape} for a result of {y._shape}")
        for each in [y, *[x for x, at in ctx._saved if at == place and x is not None]]:
            level.give(each, tangent)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


class _Mapping:
    """How a Function is mapped over a batch, where it has `generate_vmap_rule`."""

    def __init__(self, function: type[Function], level: Batching, dims: tuple[Any, ...], keywords: Any) -> None:
        self.function, self.dims, self.keywords = function, dims, keywords
        self.batch_size, self.randomness = level.batch_size, level.randomness

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], dims: tuple[Any, ...]) -> Any:
        level = Batching(self.batch_size, self.randomness)
        places = matched("vmap", "in_dims", dims, args, spreads=True)
        samples = [level.sample(x, dim) if isinstance(x, Tensor) else x for x, dim in zip(leaves(args), places)]
        found = level.run(function, *rebuilt(args, samples))
        return mapped(lambda y: level.batch(y) if isinstance(y, Tensor) else y, found)

    def derive(self, outer: Any, rule: Callable[..., Any], given: tuple[Any, ...], dims: Any) -> Any:
        """Apply `rule(ctx, inputs, given)` to each sample. `setup_context` makes its `ctx` afresh."""
        saved = iter(outer.saved_tensors)
        inputs, output = mapped(lambda x: next(saved) if x is Tensor else x, outer.outline)

        def each(inputs: tuple[Any, ...], output: Any, given: tuple[Any, ...]) -> Any:
            ctx = FunctionCtx(self.function)
            ctx.needs_input_grad = outer.needs_input_grad[1:]
            self.function.setup_context(ctx, inputs, output)
            return rule(ctx, inputs, given)

        return self.run(each, (inputs, output, given), (self.dims, 0, dims))


class Mapped(Function):
    """A Function on a whole batch, so that what is outside `vmap` uses its rules too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(how: _Mapping, *batches: Any) -> Any:
        return how.run(lambda *samples: how.function.forward(*samples, **how.keywords), batches, how.dims)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.how, kept = inputs[0], (inputs[1:], output)
        ctx.outline, tensors = mapped(lambda x: Tensor if isinstance(x, Tensor) else x, kept), leaves(kept)
        ctx.save_for_backward(*[x for x in tensors if isinstance(x, Tensor)])
        ctx.save_for_forward(*[x for x in tensors if isinstance(x, Tensor)])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        def rule(inner: FunctionCtx, inputs: tuple[Any, ...], grads: tuple[Any, ...]) -> list[Any]:
            pairs = zip(_as_tuple(ctx.how.function.backward(inner, *grads)), inputs)
            return [
                g if g is None or not is_continuous(x) or g.ndim == x.ndim else g.sum_to_size(x._shape)
                for g, x in pairs
            ]

        return None, *ctx.how.derive(ctx, rule, grads, 0)

    @staticmethod
    def jvp(ctx: Any, _how: None, *given: Any) -> Any:
        dims = tuple([dim if isinstance(dim, int) else None for dim in ctx.how.dims])
        return ctx.how.derive(ctx, lambda inner, _, given: inner._tangents_from(given), given, dims)


@listed_in(batching.COMPOSITES, "Function")
def _(level: Batching, operation: Any, ctx: FunctionCtx, keywords: dict[str, Any], *args: Any) -> Any:
    function = ctx._function
    if not any(map(level.holds, leaves(args))):
        return operation(ctx, keywords, *args)
    has_own = function.vmap is not Function.vmap
    if function.setup_context is Function.setup_context or not (has_own or function.generate_vmap_rule):
        if is_differentiated(*args):
            raise RuntimeError(
                f"{function.__name__}: to be differentiated under vmap, a Function needs setup_context(), and either "
                "generate_vmap_rule = True or a vmap() of its own"
            )
        return operation(ctx, keywords, *args)
    dims = mapped(lambda x: 0 if level.holds(x) else None, args)
    batches = mapped(lambda x: x._batch if level.holds(x) else x, args)
    if has_own:
        found, out_dims = function.vmap(level, dims, *batches, **keywords)
    else:
        found, out_dims = Mapped.apply(_Mapping(function, level, dims, keywords), *batches), 0

    def sample(y: Any, dim: int | None) -> Any:
        return (level.batch(y) if dim is None else y.movedim(dim, 0))._each(level) if isinstance(y, Tensor) else y

    result = rebuilt(found, map(sample, leaves(found), matched(function.__name__, "out_dims", out_dims, found, True)))
    ctx.needs_input_grad = ctx._connect(args)
    with no_grad():
        level.run(function.setup_context, ctx, args, result)
    if ctx._dirty:
        raise RuntimeError(f"{function.__name__}: under vmap, a Function cannot change its inputs in place")
    return ctx._conclude(args, result)
