"""Forward mode: each primitive's call also finds its results' tangents, from its operands'.

A tensor stays an ordinary one, and carries a tangent for each level. A rule's own calls are seen only by the levels
outside it, so nested derivatives cannot be confused. A tangent is never changed in place: a write gives its base a new
one, and the base's views read theirs from that when they are next used.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

from microtorch._transforms.batching import out_of_place
from microtorch._transforms.reverse import Tape, is_continuous, released, tangents_of, transposed
from microtorch._transforms.trees import leaves
from microtorch.core.grad_mode import enable_grad
from microtorch.core.levels import levels
from microtorch.core.primitive import Primitive
from microtorch.core.recording import Origin
from microtorch.core.seam import OPERATIONS, Transform
from microtorch.core.tensor import Tensor, describe, is_grad_enabled, type_name
from microtorch.formulas import Formula, arithmetic
from microtorch.ops.elementwise.primitives import SUMS, primitive_of, sum_of
from microtorch.ops.moving.broadcasting import broadcast_shapes
from microtorch.ops.moving.mutation import Window

Rule = Callable[..., Any]

# A rule is `rule(primitive, result, tangents, *arguments)`, where `tangents` has one or None for each argument. It
# returns the first result's tangent, or a sequence of them. They are then broadcast and cast.
RULES: dict[str, Rule] = {}
# The rules for composites, as `rule(level, operation, *arguments)`.
COMPOSITES: dict[str, Rule] = {}


def _fitted(tangent: Tensor, x: Tensor) -> Tensor:
    if tangent.dtype is not x.dtype or tangent._backend is not x._backend:
        tangent = tangent.to(x)
    return tangent if tangent._shape == x._shape else tangent.expand(x._shape)


def _twin(x: Tensor) -> Tensor:
    """An alias with the same history, whose tangents can differ."""
    tangents_of(x)
    return Origin().variables((x,))[0] if x.requires_grad and is_grad_enabled() else x._alias()


class Tangents:
    """One level of forward mode, while it is entered."""

    def __enter__(self) -> Self:
        self._carriers: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._batches = list(levels.batches)
        self._transform = Transform({key: partial(rule, self) for key, rule in COMPOSITES.items()}, self._call)
        self._transform.__enter__()
        levels.tangents.append(self)
        return self

    def __exit__(self, *_exception: object) -> None:
        self._transform.__exit__()
        levels.tangents.remove(self)
        for x in list(self._carriers.values()):
            self._drop(x)

    def _drop(self, x: Tensor) -> Tensor:
        x._tangents = {level: entry for level, entry in (x._tangents or {}).items() if level is not self} or None
        return x

    def give(self, x: Tensor, tangent: Tensor | None) -> None:
        entry = tangent if tangent is None else _fitted(tangent, x), x._version
        x._tangents = {**x._tangents, self: entry} if x._tangents else {self: entry}
        self._carriers[id(x)] = x

    def of(self, x: Any) -> Tensor | None:
        if not isinstance(x, Tensor):
            return None
        own, base = x._tangents and x._tangents.get(self), x._base
        if base is not None and base._tangents:
            whole = base._tangents.get(self)
            if whole and (not own or own[1] < whole[1]) and is_continuous(x):
                self.give(x, None if whole[0] is None else OPERATIONS["ReadWindow"](whole[0], Window.of(x, base)))
                return self.of(x)
        return own[0] if own else None

    def dual(self, op: str, x: Any, tangent: Any) -> Tensor:
        """An alias of `x` that has this tangent."""
        if not is_continuous(x) or not is_continuous(tangent) or x._shape != tangent._shape:
            got = " and ".join(describe(each) if isinstance(each, Tensor) else type_name(each) for each in (x, tangent))
            raise RuntimeError(
                f"{op}: expected a floating-point or complex tensor and a tangent of its shape, got {got}"
            )
        self._check_level(op, x, tangent)
        self.give(twin := _twin(x), tangent)
        return twin

    def unpacked(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """An alias of `x` that has no tangent at this level, and the tangent."""
        self._check_level("unpack_dual", x)
        tangent = self.of(x)
        return x if tangent is None else self._drop(_twin(x)), tangent

    def _check_level(self, op: str, *tensors: Tensor) -> None:
        if any(x._level is not None and x._level not in self._batches for x in tensors):
            raise RuntimeError(f"{op}: a batched tensor can have a tangent only at a level that began inside its vmap")

    def _call(self, primitive: Primitive, *arguments: Any) -> Any:
        tangents = [self.of(x) for x in arguments]
        for tangent in tangents:
            if tangent is not None:
                break
        else:
            return primitive(*arguments)
        if written := primitive.written(arguments):
            return self._write(primitive, written, tangents, arguments)
        result = primitive(*arguments)
        if result is None or primitive.opaque or primitive.key.startswith("Note"):
            return result
        results = result if type(result) is tuple else (result,)
        if not any(map(is_continuous, results)):
            return result
        rule = RULES.get(primitive.key) or RULES.setdefault(primitive.key, _general_rule(primitive))
        found = rule(primitive, result, tangents, *arguments)
        # A gradient rule gets aliases of the results, which were made before these had tangents.
        node: Any = next((y.grad_fn for y in results if y is not None and y.requires_grad), None)
        kept = getattr(node, "_result", None)
        kept = (None,) * len(results) if kept is None else kept if type(kept) is tuple else (kept,)
        for y, alias, tangent in zip(results, kept, found if isinstance(found, Sequence) else (found,)):
            if is_continuous(y):
                self.give(y, tangent)
                if alias is not None:
                    self.give(alias, self.of(y))
        return result

    def _write(self, primitive: Primitive, written: tuple[Tensor, ...], tangents: list[Any], arguments: Any) -> None:
        x, key, tangent = written[0], primitive.key, None
        if key == "Write":
            tangent = tangents[2]
        elif plain := out_of_place(primitive):
            old = x.clone()  # the tangent's history may keep it
            self.give(old, self.of(x))
            tangent = self.of(self._call(plain, *[old if y is x else y for y in arguments[primitive.labelled :]]))
        elif not primitive.draws:
            raise NotImplementedError(f"{primitive.label(arguments)}: has no forward-mode derivative")
        base = x._base
        if base is not None and is_continuous(x):
            window, whole = Window.of(x, base), self.of(base)
            whole = None if whole is None else OPERATIONS["Overwrite"](whole, window)
            if tangent is not None:
                part = OPERATIONS["Spread"](_fitted(tangent, x), window)
                whole = part if whole is None else whole + part
            tangent = whole
        primitive(*arguments)
        if is_continuous(x):
            self.give(x if base is None else base, tangent)


def push_forward(
    op: str, function: Callable[[list[Tensor]], Any], primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Any, list[Any]]:
    """What the function returns, and the tangent or None of each of its leaves."""
    with Tangents() as level:
        result = function([level.dual(op, x, tangent) for x, tangent in zip(primals, tangents)])
        return result, [level.of(y) for y in leaves(result)]


def _backward(level: Tangents, run: Any, *arguments: Any) -> list[Any]:
    """A gradient rule keeps to ops that have derivatives only while history is recorded."""
    if is_grad_enabled():
        return run(*arguments)
    with enable_grad():
        gradients = run(*arguments)
    return released(gradients, False)


COMPOSITES["Backward"] = _backward


def total(parts: Sequence[Tensor]) -> Any:
    """The sum, or None for no parts."""
    return sum(parts[1:], parts[0]) if parts else None


def slopes(formula: Formula, operands: Sequence[Any], tangents: Sequence[Any], result: Any, apply: Rule) -> Any:
    """A formula's Jacobian is diagonal, so its gradients' formulas give its tangents too."""
    known, parts = dict(zip(formula.parameters, operands), result=result), []
    for name, tangent in zip(formula.parameters, tangents):
        if tangent is not None and (gradient := formula.gradient(name)):
            if known["result"] is None and "result" in gradient.wants:
                known["result"] = primitive_of(formula)(*operands)
            parts.append(apply(gradient.formula, *[tangent if w == "grad" else known[w] for w in gradient.wants]))
    return total(parts)


def computed(formula: Formula, *operands: Any) -> Tensor:
    return operands[0] if formula is arithmetic.copy else primitive_of(formula)(*operands)


def _of_formula(primitive: Primitive, result: Tensor, tangents: list[Any], *operands: Any) -> Any:
    assert primitive.formula is not None
    return slopes(primitive.formula, operands, tangents, result, computed)


def _of_sum(formula: Formula, primitive: Primitive, result: Tensor, tangents: list[Any], *arguments: Any) -> Any:
    how, operands = arguments[:3], arguments[3:]
    shape = broadcast_shapes(*[x._shape for x in operands if isinstance(x, Tensor)])
    whole = [tangent if tangent is None else tangent.expand(shape) for tangent in tangents[3:]]
    return slopes(formula, operands, whole, None, lambda slope, *wanted: sum_of(slope)(*how, *wanted))


def from_gradients(primitive: Primitive, result: Any, tangents: list[Any], *arguments: Any) -> list[Any]:
    """The rule of last resort: the transpose of the primitive's gradient rules."""
    if not primitive.differentiable:
        raise NotImplementedError(f"{primitive.label(arguments)}: has no forward-mode derivative")
    places = [i for i, tangent in enumerate(tangents) if tangent is not None]

    def recorded(variables: list[Tensor]) -> tuple[Any, ...]:
        given = tuple([dict(zip(places, variables)).get(i, x) for i, x in enumerate(arguments)])
        if type(result) is tuple:
            return primitive.claim(given, tuple([y if y is None else y._alias() for y in result]))
        return (primitive.claim(given, result._alias()),)

    tape = Tape(primitive.name, [arguments[i] for i in places], recorded)
    outputs = [y for y in tape.result if y is not None and y.requires_grad]
    found = iter(transposed(primitive.name, tape, outputs)([tangents[i] for i in places]))
    return [next(found) if y is not None and y.requires_grad else None for y in tape.result]


def constant(*_: Any) -> None:
    """The rule for results that take no derivative."""


def _general_rule(primitive: Primitive) -> Rule:
    if primitive.draws and not primitive.differentiable:
        return constant
    if primitive.formula is not None:
        return _of_formula
    formula = next((formula for formula, each in list(SUMS.items()) if each is primitive), None)
    return from_gradients if formula is None else partial(_of_sum, formula)
