from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from microtorch.core.seam import Operation
from microtorch.core.tensor import Tensor
from microtorch.formulas import Formula

F = TypeVar("F", bound=Callable[..., Any])

class Primitive(Operation):
    formula: Formula | None
    method: str | None
    differentiable: bool
    view: bool
    creates: bool
    draws: bool
    inspects: bool
    labelled: bool
    opaque: bool
    moves: bool
    places: dict[str, Any]
    outputs: int | None
    def __init__(
        self,
        key: str,
        forward: Callable[..., Any] | str,
        /,
        *,
        name: str | None = None,
        outputs: int | None = 1,
        derive: Callable[[Primitive], None] | None = None,
        view: bool = False,
        writes: str | Callable[..., Iterable[Tensor]] | None = None,
        creates: bool = False,
        moves: bool = False,
        draws: bool = False,
        inspects: bool = False,
        opaque: bool = False,
        sparse: bool = False,
        labelled: bool = False,
        **rules: Callable[..., Any],
    ) -> None: ...
    def gradient(self, *names: str, wants: tuple[str, ...] | None = None) -> Callable[[F], F]: ...
    def as_operator(self, general: F, *rest: Any) -> F: ...
    def in_place(self) -> Primitive: ...
    def claim(self, arguments: tuple[Any, ...], result: Any) -> Any: ...
    def compute(
        self, arguments: tuple[Any, ...], arrays: tuple[Any, ...], backend: Any, written: tuple[Tensor, ...]
    ) -> Any: ...
    def function_on(self, backend: Any) -> Callable[..., Any]: ...
    def label(self, arguments: tuple[Any, ...]) -> str: ...
    def written(self, arguments: tuple[Any, ...]) -> tuple[Tensor, ...]: ...

def check_memory(op: str, destination: Tensor) -> int: ...
