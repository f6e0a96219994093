"""`vmap`, and derivatives of functions whose arguments and results are nested tuples, lists and dictionaries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from microtorch._transforms.batching import map_over, unit_vectors
from microtorch._transforms.reverse import Tape, is_continuous, released, transposed
from microtorch._transforms.tangents import push_forward
from microtorch._transforms.trees import leaves, matched, rebuilt, tensors_in
from microtorch.core.tensor import Tensor, describe, is_grad_enabled, type_name
from microtorch.ops.making.creation import ones_like, zeros_like
from microtorch.ops.moving.joining import cat

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


def _standing_for(func: Function) -> Callable[[Function], Function]:
    """Give a function the name and the docstring of `func`, but none of a module's members."""
    if not callable(func):
        raise TypeError(f"expected a function to transform, got {type_name(func)}")
    return functools.wraps(func, updated=())


def _check_batching(op: str, randomness: str, chunk_size: int | None) -> None:
    if randomness not in ("error", "same", "different"):
        raise RuntimeError(f"{op}: randomness must be 'error', 'same' or 'different', not {randomness!r}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"{op}: chunk_size must be None or greater than 0, got {chunk_size}")


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Function:
    """Return a function that applies `func` to each slice of its arguments along `in_dims`, all at once.

    The results are stacked along `out_dims`. Both nest like what they describe, and None marks what is not mapped.
    Keyword arguments never are. To draw random numbers, `randomness` must be "same" or "different". `chunk_size`
    bounds the memory, by taking so many slices at a time.
    """
    _check_batching("vmap", randomness, chunk_size)

    @_standing_for(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        function = functools.partial(func, **kwargs) if kwargs else func
        return map_over(function, args, in_dims, out_dims, randomness, chunk_size)

    return mapped


class _Call:
    """A call of `func` as a function of a list of tensors: those in the arguments that `argnums` names."""

    def __init__(
        self, op: str, func: Function, args: tuple[Any, ...], argnums: Argnums | None, has_aux: bool, kwargs: Any = None
    ) -> None:
        numbers = tuple(range(len(args))) if argnums is None else argnums if isinstance(argnums, tuple) else (argnums,)
        if not all(isinstance(i, int) and -len(args) <= i < len(args) for i in numbers):
            raise RuntimeError(f"{op}: argnums={argnums!r} must name some of the {len(args)} positional arguments")
        self.places = [i % len(args) for i in numbers]
        if len(set(self.places)) < len(numbers):
            raise RuntimeError(f"{op}: argnums={argnums!r} names an argument twice")
        self.op, self.func, self.args, self.kwargs, self.has_aux = op, func, args, kwargs or {}, has_aux
        self.chosen, self.is_lone = tuple([args[i] for i in self.places]), isinstance(argnums, int)
        self.primals = tensors_in(op, "the inputs", self.chosen)

    def __call__(self, variables: list[Tensor]) -> tuple[Any, Any]:
        """The function's result, and its auxiliary one or None."""
        changed = dict(zip(self.places, rebuilt(self.chosen, variables)))
        result = self.func(*[changed.get(i, x) for i, x in enumerate(self.args)], **self.kwargs)
        if self.has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError(
                f"{self.op}: with has_aux=True, the function must return a pair, got {type_name(result)}"
            )
        result, aux = result if self.has_aux else (result, None)
        tensors_in(self.op, "the function's result", result)
        return result, aux

    def like_inputs(self, tensors: Sequence[Tensor]) -> Any:
        found = rebuilt(self.chosen, tensors)
        return found[0] if self.is_lone else found

    def tape(self) -> tuple[Tape, list[Tensor]]:
        """The call's history, and the leaves of its result."""
        tape = Tape(self.op, self.primals, self)
        outputs = leaves(tape.result[0])
        if wrong := [y for y in outputs if not is_continuous(y)]:
            raise RuntimeError(f"{self.op}: expected floating-point or complex results, got {describe(wrong[0])}")
        return tape, outputs

    def check_real(self, tensors: Sequence[Tensor]) -> None:
        if wrong := [x for x in tensors if x.dtype.is_complex]:
            raise RuntimeError(f"{self.op}: expected real inputs and results, got {describe(wrong[0])}")


def _partners(op: str, name: str, given: Any, tree: Any) -> list[Tensor]:
    """The leaves of `given`, which must be shaped like those of `tree`."""
    found = matched(op, name, given, tree)
    for each, x in zip(found, leaves(tree)):
        if not isinstance(each, Tensor) or each._shape != x._shape:
            got = describe(each) if isinstance(each, Tensor) else type_name(each)
            raise RuntimeError(f"{op}: {name} must be shaped like {describe(x)}, got {got}")
    return found


def _gradient(call: _Call) -> tuple[Any, Any]:
    """The gradient, and the function's result with its auxiliary one."""
    tape, outputs = call.tape()
    value = tape.result[0]
    if not isinstance(value, Tensor) or value.ndim or value.dtype.is_complex:
        got = describe(value) if isinstance(value, Tensor) else type_name(value)
        raise RuntimeError(f"{call.op}: the function must return a real scalar, got {got}; for more, use jacrev or vjp")
    return call.like_inputs(tape.gradients(outputs, [ones_like(value)], False)), tape.result


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the gradient of the scalar `func` by the arguments that `argnums` names.

    With `has_aux`, `func` returns a pair, whose second part is not differentiated and comes back beside the gradient.
    """

    @_standing_for(func)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        found, (_, aux) = _gradient(_Call("grad", func, args, argnums, has_aux, kwargs))
        return (found, released(aux, is_grad_enabled())) if has_aux else found

    return gradient


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return a function that gives what `grad` does, and then what `func` returns."""

    @_standing_for(func)
    def both(*args: Any, **kwargs: Any) -> Any:
        found, result = _gradient(_Call("grad_and_value", func, args, argnums, has_aux, kwargs))
        return found, released(result if has_aux else result[0], is_grad_enabled())

    return both


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> Any:
    """Return `func(*primals)`, and a function from that result's gradient to a tuple of the primals' gradients."""
    call = _Call("vjp", func, primals, None, has_aux)
    tape, outputs = call.tape()

    def pull_back(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        grads = _partners("vjp", "the cotangents", cotangents, tape.result[0])
        return call.like_inputs(tape.gradients(outputs, grads, retain_graph, create_graph))

    result, aux = released(tape.result, is_grad_enabled())
    return (result, pull_back, aux) if has_aux else (result, pull_back)


def _pushed(call: _Call, tangents: Sequence[Tensor], strict: bool = False) -> tuple[Any, list[Tensor], Any]:
    """The result, the tangents of its leaves, and the auxiliary result."""
    (result, aux), found = push_forward(call.op, call, call.primals, tangents)
    pairs = list(zip(leaves(result), found))
    if strict and any(tangent is None for _, tangent in pairs):
        raise RuntimeError(f"{call.op}: a result is independent of the inputs, which strict=True refuses")
    return result, [zeros_like(y) if tangent is None else tangent for y, tangent in pairs], aux


def jvp(func: Function, primals: tuple[Any, ...], tangents: Any, *, strict: bool = False, has_aux: bool = False) -> Any:
    """Return `func(*primals)`, and its derivative in the direction of `tangents`, from one forward pass."""
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp: primals must be a tuple of the function's arguments, not {type_name(primals)}")
    call = _Call("jvp", func, primals, None, has_aux)
    result, found, aux = _pushed(call, _partners("jvp", "the tangents", tangents, primals), strict)
    return (result, rebuilt(result, found), aux) if has_aux else (result, rebuilt(result, found))


def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """Return `func(*primals)`, and a function from tangents to that result's tangent, which does not run `func`."""
    tape, outputs = _Call("linearize", func, primals, None, False).tape()
    push = transposed("linearize", tape, outputs)

    def linear(*tangents: Any) -> Any:
        found = push(_partners("linearize", "the tangents", tangents, primals))
        return rebuilt(tape.result[0], [zeros_like(y) if each is None else each for y, each in zip(outputs, found)])

    return released(tape.result[0], is_grad_enabled()), linear


def jacrev(func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """Return a function that gives the Jacobian of `func`, by a batch of backward passes: best for few results.

    Each block is shaped `result.shape + input.shape`. The blocks nest like the result, and within that like the inputs.
    """
    _check_batching("jacrev", "error", chunk_size)

    @_standing_for(func)
    def jacobian(*args: Any) -> Any:
        call = _Call("jacrev", func, args, argnums, has_aux)
        tape, outputs = call.tape()
        call.check_real([*call.primals, *outputs])

        def blocks_of(y: Tensor) -> Any:
            if not y._shape:
                return call.like_inputs(tape.gradients([y], [ones_like(y)]))
            positions, stop, chunks = range(y.numel()), max(y.numel(), 1), []  # an empty result has one chunk too
            for start in range(0, stop, chunk_size or stop):
                units = unit_vectors(y, positions[start:][:chunk_size])
                chunks.append(map_over(lambda unit: tape.gradients([y], [unit]), (units,)))
            rows = chunks[0] if len(chunks) == 1 else map(cat, zip(*chunks))
            return call.like_inputs([block.reshape(y._shape + block._shape[1:]) for block in rows])

        found = rebuilt(tape.result[0], map(blocks_of, outputs))
        return (found, released(tape.result[1], is_grad_enabled())) if has_aux else found

    return jacobian


def jacfwd(func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error") -> Function:
    """Return a function that gives what `jacrev` does, by a batch of forward passes: best for few inputs."""
    _check_batching("jacfwd", randomness, None)

    @_standing_for(func)
    def jacobian(*args: Any) -> Any:
        call, kept = _Call("jacfwd", func, args, argnums, has_aux), list[Any]()
        sizes = [x.numel() for x in call.primals]

        def column(*units: Tensor) -> Any:
            result, found, aux = _pushed(call, units)
            call.check_real([*call.primals, *found])
            kept[:] = result, aux
            return found, [x for x in leaves(aux) if isinstance(x, Tensor)]

        units = [unit_vectors(x, range(-sum(sizes[:i]), sum(sizes[i:]))) for i, x in enumerate(call.primals)]
        columns, extras = map_over(column, tuple(units), randomness=randomness)

        def blocks_of(whole: Tensor) -> Any:
            parts = zip(whole.movedim(0, -1).split(sizes, -1), call.primals)
            return call.like_inputs([part.reshape(whole._shape[1:] + x._shape) for part, x in parts])

        found, extras = rebuilt(kept[0], map(blocks_of, columns)), iter(extras)
        aux = [next(extras)[0] if isinstance(x, Tensor) else x for x in leaves(kept[1])]
        return (found, rebuilt(kept[1], aux)) if has_aux else found

    return jacobian


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """Return a function that gives the second derivatives of `func`: `jacfwd(jacrev(func))`."""
    return jacfwd(jacrev(func, argnums), argnums)
