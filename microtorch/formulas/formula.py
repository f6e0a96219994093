"""What a formula is: a Python function of terms, which is traced into a straight line of calls to other formulas."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

TABLE: dict[str, "Formula"] = {}  # the formulas that the build compiles, with their gradients
Function = Callable[..., Any]


class Term:
    """A value in a formula that is being traced: the result of a call, or else an input."""

    def __init__(self, formula: "Formula | None" = None, operands: Sequence[Any] = ()) -> None:
        self.formula, self.operands = formula, operands

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value; use where()")

    __hash__ = object.__hash__


def _operator(name: str, reflected: bool = False) -> Function:
    return lambda *operands: TABLE[name](*(operands[::-1] if reflected else operands))


for _method, _name in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}.items():
    setattr(Term, f"__{_method}__", _operator(_name))
    setattr(Term, f"__r{_method}__", _operator(_name, reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs"):
    setattr(Term, f"__{_name}__", _operator(_name))
for _method, _name in {"and": "both", "or": "either"}.items():
    setattr(Term, f"__{_method}__", _operator(_name))


class Program(NamedTuple):
    """Calls in order. Their operands are places in one list: the inputs, the constants, then each call's result."""

    constants: tuple[float, ...]
    calls: tuple[tuple["Formula", tuple[int, ...]], ...]

    def run(self, inputs: Sequence[Any], apply: Function) -> Any:
        """The last call's result, where `apply(formula, *operands)` makes each call."""
        values = [*inputs, *self.constants]
        for formula, places in self.calls:
            values.append(apply(formula, *[values[place] for place in places]))
        return values[-1]


def _program_of(inputs: Sequence[Term], result: Term) -> Program:
    """The calls behind a term. One that is made twice is listed once."""
    constants: dict[str, float] = {}  # by their text, which tells 0 from 0.0 and from -0.0
    calls: dict[tuple[Any, ...], None] = {}  # each a formula, then its operands' keys
    keys: dict[Term, Any] = {term: place for place, term in enumerate(inputs)}

    def key_of(value: Any) -> Any:
        if not isinstance(value, Term):
            constants[repr(value)] = value
            return repr(value)
        if value not in keys:
            keys[value] = (value.formula, *map(key_of, value.operands))
            calls[keys[value]] = None
        return keys[value]

    key_of(result if result.formula else TABLE["copy"](result))
    places = {key: place for place, key in enumerate([*range(len(inputs)), *constants, *calls])}
    return Program(
        tuple(constants.values()), tuple((call[0], tuple(map(places.__getitem__, call[1:]))) for call in calls)
    )


def _parameters_of(function: Function) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


class Gradient(NamedTuple):
    """A formula for one input's gradient, and its operands: "grad", "result", or the names of inputs."""

    formula: "Formula"
    wants: tuple[str, ...]


class Formula:
    """An elementwise function. Its operands broadcast, and 16-bit floats are computed in float32 and rounded once.

    `body` is written with operators and other formulas. Its keyword-only parameters are settings, such as a slope,
    which take no gradient. An opcode has no body, and is spelled out for each target instead: `numpy` names a function
    of NumPy's and CuPy's, and `simd` and `cuda` are expressions in C. A formula with a body may have spellings too,
    where a target has something better.

    Gradients follow from the body. A keyword that names a parameter gives that gradient by hand, where that is more
    stable or saves less: it is a function of `grad`, and by name of `result` and any parameters. None stands for zero.
    """

    def __init__(
        self,
        name: str,
        parameters: Sequence[str],
        body: Function | None = None,
        *,
        settings: Sequence[str] = (),
        numpy: str | Function | None = None,
        simd: str | None = None,
        cuda: str | None = None,
        cost: int = 1,  # of `simd`, in additions, for deciding when threads pay
        conditions: int = 0,  # how many of the leading operands are truth values
        is_truth: bool = False,  # whether the result is one
        is_piecewise_linear: bool = False,  # if so, a second backward pass stops here and sends on no zeros
        **rules: Function | None,
    ) -> None:
        self.name, self.parameters, self.body, self.rules = name, tuple(parameters), body, rules
        self.numpy, self.simd, self.cuda, self.cost = numpy, simd, cuda, cost
        self.conditions, self.is_truth, self.is_piecewise_linear = conditions, is_truth, is_piecewise_linear
        self.variables = tuple(
            each for each in self.parameters if each not in settings and (each in rules or (body and not is_truth))
        )
        self.gradient_of: Formula | None = None
        self.is_compiled = False  # whether the build has seen it
        self._gradients: dict[str, Gradient | None] = {}

    def __repr__(self) -> str:
        return f"<formula {self.name}>"

    def __call__(self, *operands: Any) -> Any:
        if len(operands) != len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} operands, not {len(operands)}")
        return Term(self, operands)

    @cached_property
    def program(self) -> Program:
        assert self.body is not None
        inputs = [Term() for _ in self.parameters]
        return _program_of(inputs, self.body(**dict(zip(self.parameters, inputs))))

    def gradient(self, variable: str) -> Gradient | None:
        """How to find one input's gradient from the result's, or None if it is zero."""
        if variable not in self._gradients:
            self._gradients.setdefault(variable, self._derive(variable))  # threads that race here get the same one
        return self._gradients[variable]

    def _derive(self, variable: str) -> Gradient | None:
        terms = {name: Term() for name in ("grad", *self.parameters, "result")}
        if variable not in self.rules and self.body and not self.is_truth:
            pairs = [(terms[name], terms["grad"] if name == variable else None) for name in self.parameters]
            slope = self.program.run(pairs, _with_tangent)[1]
        else:
            rule = self.rules.get(variable)
            slope = rule and rule(*[terms[name] for name in _parameters_of(rule)])
        if slope is None:
            return None

        program, names = _program_of(list(terms.values()), slope), list(terms)
        callee, places = program.calls[0]
        if len(program.calls) == 1 and not program.constants:  # such as `grad * b`, which needs no kernel of its own
            return Gradient(callee, tuple(names[place] for place in places))
        used = sorted({place for _, places in program.calls for place in places if place < len(names)})
        wants, inner = tuple(names[place] for place in used), [f"x{place}" for place in range(len(used))]

        def body(**operands: Term) -> Term:
            given = dict(zip(wants, operands.values()))
            return program.run([given.get(name) for name in names], Formula.__call__)

        name = f"{self.name}_backward" + (f"_{variable}" if self.variables != (variable,) else "")
        fixed = [each for each, want in zip(inner, wants) if want in self.parameters and want not in self.variables]
        derived = Formula(name, inner, body, settings=fixed)
        derived.gradient_of, derived.is_compiled = self, TABLE.get(self.name) is self and variable in self.variables
        derived._gradients["x0"] = Gradient(derived, ("grad", *inner[1:]))  # it is linear in the incoming gradient
        return Gradient(derived, wants)


def _with_tangent(formula: Formula, *operands: Any) -> tuple[Term, Term | None]:
    """A call on pairs of a value and its derivative, which is None where it is zero.

    Derivatives travel forwards, so `where` drops that of the branch not taken, even if it is NaN.
    """
    pairs = [operand if isinstance(operand, tuple) else (operand, None) for operand in operands]
    known = {name: value for name, (value, _) in zip(formula.parameters, pairs)}
    result = known["result"] = formula(*known.values())
    total = None
    for name, (_, tangent) in zip(formula.parameters, pairs):
        if tangent is not None and (found := formula.gradient(name)):
            part = found.formula(*[tangent if want == "grad" else known[want] for want in found.wants])
            part = tangent if found.formula is TABLE["copy"] else part
            total = part if total is None else total + part
    return result, total


def _listed(formula: Formula) -> Formula:
    if TABLE.setdefault(formula.name, formula) is not formula:
        raise ValueError(f"there is already a formula named {formula.name}")
    formula.is_compiled = True
    return formula


def define(name: str, body: Function, **options: Any) -> Formula:
    """Put a function of terms in the table."""
    parameters = _parameters_of(body)
    return _listed(Formula(name, parameters, body, settings=parameters[body.__code__.co_argcount :], **options))


def opcode(
    name: str, parameters: str, numpy: str | Function, simd: str | None, cuda: str | None = None, **options: Any
) -> Formula:
    """Put a function that each target spells for itself in the table. CUDA's spelling is `simd`'s unless given."""
    return _listed(Formula(name, parameters.split(), numpy=numpy, simd=simd, cuda=cuda or simd, **options))
