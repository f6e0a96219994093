"""What a row of the operator table is.

An operator is a function. A node's inputs are its positional arguments, None where one is left out, and the node's
attributes are its keywords. So a parameter that was an attribute in one opset and is an input in the next needs no
special case, and an attribute that the function does not name, or a value outside its `Literal`, is refused at load,
as is an input whose type is None. A function may also ask for `opset`, `outputs` (how many the node has), `kept`
(see `Operator`) and `outer` (see `control`).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from microtorch.core.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])
Integers = Tensor | Sequence[int]  # an input, or an attribute


class Operator(NamedTuple):
    function: Callable[..., Any]
    frozen: Sequence[int] = ()  # inputs that are settings or statistics: an initialiser there is not trained
    packed: Sequence[int] = ()  # `kept` is a dictionary that lasts between calls if these are constants, else None
    most_outputs: int | None = 1
    settles: bool = True  # it makes tensors that follow from its inputs alone, so they may be kept between calls


class Step(NamedTuple):
    """One node, ready to run."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    keywords: dict[str, Any]
    finished: list[str]  # values that no later step reads
    last_run: list[Any]  # empty unless the result follows from constants and shapes: then what it came from, and it


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **settings: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function, **settings)))
        return function

    return register


def integers(values: Integers | None) -> list[int]:
    return values.reshape(-1).tolist() if isinstance(values, Tensor) else list(values or ())
