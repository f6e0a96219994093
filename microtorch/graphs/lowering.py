"""Turning a primitive's call into a graph's: finding the formula, the product or the one kernel that it comes to."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from microtorch.backends import CPU, Array, Backend
from microtorch.backends.cpu import AT_ONCE
from microtorch.backends.cpu.elementwise import assign, chain_of
from microtorch.backends.cpu.fused import prepare_ahead
from microtorch.core.primitive import Primitive
from microtorch.formulas import Formula, arithmetic
from microtorch.graphs.forms import blank, empty_as, is_dense
from microtorch.graphs.graph import Call, Effect, Graph, Outcome, Value

# Chains of 16-bit floats are not fused: they would skip roundings and overflows that a script may count on.
FLOATS, BOOL = (np.dtype(np.float32), np.dtype(np.float64)), np.dtype(bool)
PLAIN = (int, float, complex, str, slice, type(None), np.dtype, Formula)


class Sealed:
    """Stands for the operand at a position. It tells its layout, and any other use of it raises."""

    def __init__(self, position: int, form: np.ndarray) -> None:
        self.position, self.shape, self.strides, self.dtype = position, form.shape, form.strides, form.dtype
        self.ndim, self.size, self.itemsize = form.ndim, form.size, form.itemsize

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a sealed operand has no values")

    __bool__ = __eq__ = __ne__ = __array__ = _refuse

    def __len__(self) -> int:
        return self.shape[0]


class Request:
    """The call of a backend's method, which is noted and not made."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.arguments = name, arguments


class Noting:
    """Stands for the backend."""

    def __init__(self) -> None:
        self._asked = 0

    def __getattr__(self, name: str) -> Callable[..., Request]:
        self._asked += 1
        return partial(Request, name)


def filled(arguments: Any, operands: Sequence[Any]) -> Any:
    """A kernel's arguments, with these operands in the places of the sealed ones."""
    if type(arguments) in (tuple, list):
        return type(arguments)([filled(x, operands) for x in arguments])
    return operands[arguments.position] if type(arguments) is Sealed else arguments


def _is_plain(argument: Any, is_reached: bool = True) -> bool:
    """Whether `filled` reaches all that is sealed in an argument, and the rest can never change."""
    if isinstance(argument, tuple | list):
        return all(_is_plain(x, is_reached and type(argument) in (tuple, list)) for x in argument)
    if type(argument) is Sealed:
        return is_reached
    return isinstance(argument, PLAIN) or hasattr(type(argument), "never_changes")


def _request_of(call: Call) -> Request | None:
    """The backend's method that a `forward` in Python ends in, if it does nothing else.

    We find that out by calling it with operands that cannot be read, and a backend that does no work.
    """
    backend = Noting()
    try:
        found = call.function(
            backend, *[Sealed(i, x.form) if type(x) is Value else x for i, x in enumerate(call.operands)][1:]
        )
    except Exception:
        return None
    return found if type(found) is Request and backend._asked == 1 and _is_plain(found.arguments) else None


def working_type(formula: Formula, operands: Sequence[Any], result: Value) -> np.dtype | None:
    """The float type in which a chain would compute this call, or None if one cannot."""
    types = {x.form.dtype for x in operands if type(x) is Value and x.form is not None} - {BOOL}
    if len(types) != 1 or (dtype := types.pop()) not in FLOATS or not result.form.size or not chain_of(formula):
        return None
    are_real = all(type(x) in (Value, float, int, bool) for x in operands)
    return dtype if are_real and result.form.dtype == (BOOL if formula.is_truth else dtype) else None


def _sum(backend: Backend, formula: Formula, reduction: tuple[Any, ...], *operands: Any) -> Array:
    return backend.sum_of(formula, operands, *reduction)


def as_formula(call: Call, formula: Formula, operands: Sequence[Any], reduction: Any = None) -> Call:
    """Make a call compute a formula that a chain can, and sum it if there is a reduction."""
    call.formula, call.operands, call.reduction, call.takes_out = formula, list(operands), reduction, not reduction
    if reduction:
        places = [Sealed(i, np.empty(())) for i in range(len(operands))]
        call.function, call.kernel = partial(_sum, call.backend, formula, reduction), call.backend.sum_of
        call.arguments = (formula, places, *reduction)
    else:
        call.function = call.kernel = call.backend.elementwise(formula)
        call.arguments = None
    return call


def _as_product(call: Call) -> Call:
    types = {x.form.dtype for x in call.reads() + call.results}
    form = call.results[0].form
    call.is_product = len(types) == 1 and types.pop() in FLOATS and form.size > 0 and form.flags.c_contiguous
    call.takes_out = call.is_product and call.backend is CPU
    return call


def _try_formula(call: Call, formula: Formula, operands: Sequence[Any], reduction: Any = None) -> bool:
    result = (call.results or call.written)[0]
    fits = result is not None and (call.written or is_dense(result.form)) and (not reduction or reduction[0])
    if fits and working_type(formula, operands, result) and not (reduction and formula.is_truth):
        as_formula(call, formula, operands, reduction)
        return True
    return False


def _recognise(call: Call, name: str, arguments: Sequence[Any]) -> bool:
    """See a formula in the call of a backend's method."""
    if name in ("copy", "contiguous_copy"):
        return _try_formula(call, arithmetic.copy, arguments)
    if name == "assign" and call.written:
        return _try_formula(call, arithmetic.copy, arguments[1:])
    if name == "sum":
        return _try_formula(call, arithmetic.copy, arguments[:1], (tuple(arguments[1]), arguments[2], 1))
    if name == "sum_of" and len(arguments) == 5:
        return _try_formula(call, arguments[0], arguments[1], tuple(arguments[2:]))
    return False


def _layer_apart(call: Call) -> list[Call]:
    """A `Linear` and its activation, which `Sequential` runs as one op, as two calls for the passes to arrange."""
    (result,), (_, *operands, formula) = call.results, call.operands
    product = Call("Gemm", call.backend, call.backend.gemm, [*operands, None], [Value(result.form, call.backend)])
    product.kernel = product.function
    activation = Call(formula.name.capitalize(), call.backend, call.function, product.results, [result])
    can_fuse = _as_product(product).is_product and _try_formula(activation, formula, product.results)
    return [product, activation] if can_fuse else [call]


def _fused_job(forward: Callable[..., Any], _backend: Backend, *operands: Any) -> Any:
    try:
        return forward(SimpleNamespace(fused_matmul=prepare_ahead), *operands)
    except AttributeError:  # it needs a second kernel, as it does to pack a result of 4 bits
        return None


def _fused_product(call: Call) -> list[Call]:
    """Its arrays reach the kernel inside other objects, so its job comes from a backend that only prepares."""
    call.prepare = partial(_fused_job, call.function) if call.backend is CPU else None
    return [call]


# By key, for the primitives whose `forward` does more than a sealed call could show.
RULES = {"ActivatedGemm": _layer_apart, "FusedMatMul": _fused_product}


def _lowered(primitive: Primitive, call: Call, is_adapted: bool) -> list[Call]:
    if primitive.draws or any(x.form is None and x.backend for x in call.reads() + call.makes()):
        return [call]
    if primitive.key in RULES:
        return RULES[primitive.key](call)
    if is_adapted:
        return [call]
    if primitive.formula is not None:
        call.kernel, call.takes_out = call.function, bool(call.written)
        _try_formula(call, primitive.formula, call.operands)
    elif primitive.method is not None:
        call.kernel = None if primitive.method in AT_ONCE else call.function
        if not _recognise(call, primitive.method, call.operands) and primitive.method == "gemm":
            _as_product(call)
    elif not primitive.view and (request := _request_of(call)) and request.name not in AT_ONCE:
        call.kernel, call.arguments = getattr(call.backend, request.name), request.arguments
        _recognise(call, request.name, filled(request.arguments, call.operands))
        if request.name == "cast" and call.backend is CPU and is_dense(form := call.results[0].form):
            # Called now, a small cast is left to NumPy, which is done sooner than a job is prepared.
            call.prepare = lambda *operands: assign(empty_as(form, CPU), filled(request.arguments, operands)[0])
    return [call]


class Sighting(NamedTuple):
    """All that was seen of a primitive's call, but for its operands."""

    primitive: Primitive
    label: str
    backend: Backend
    outcomes: Sequence[Outcome | None]
    is_tuple: bool
    written: Sequence[int]  # positions of operands


def add_copy(graph: Graph, value: Value) -> Value:
    """Add the copying of a value, laid out like it if that is dense, and return the copy."""
    form = value.form if is_dense(value.form) else blank(np.empty(value.form.shape, value.form.dtype))
    call = Call("Clone", value.backend, value.backend.copy, [value], [Value(form, value.backend)])
    call.kernel, call.takes_out = call.function, True
    _try_formula(call, arithmetic.copy, [value])
    graph.calls.append(call)
    return call.results[0]


def add_call(graph: Graph, seen: Sighting, operands: Sequence[Any], target: Any = None, adapt: Any = None) -> list[Any]:
    """Add a call to a graph, and return its results.

    They are on the backend `target`, if that is another. If the operands are not as the primitive takes them,
    `adapt(function)` gives a function that takes these.
    """
    primitive, label, backend, outcomes, is_tuple, written = seen
    results = [
        None if each is None or each.is_source
        else Value(each.form, target or backend, None if each.source is None else operands[each.source])
        for each in outcomes
    ]  # fmt: skip
    call = Call(label, backend, primitive.function_on(backend), operands, results if any(outcomes) else [])
    call.is_tuple, call.written = is_tuple, [operands[i] for i in written]
    call.effect = Effect.ACTS if written or primitive.draws else Effect.CHECKS if primitive.inspects else Effect.NONE
    # A sparse matrix may keep any array that it was made from, and `as_strided` sees all the memory around its operand.
    if any(x.form is None for x in call.makes()) or (primitive.view and primitive.inspects):
        for x in call.reads() + call.makes():
            x.root.is_outside = True
    if call.effect or call.makes():
        graph.calls += _lowered(primitive, call, bool(adapt))
    if adapt:
        call.function, call.prepare = adapt(call.function), call.prepare and adapt(call.prepare)
    return [operands[each.source] if each and each.is_source else x for each, x in zip(outcomes, results)]  # type: ignore[index]
