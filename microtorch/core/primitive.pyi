from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from microtorch.core.tensor import Node, Tensor

F = TypeVar("F", bound=Callable[..., Any])

class Primitive:
    name: str
    differentiable: bool
    sparse_form: Callable[..., Any] | None
    def __init__(
        self,
        name: str,
        forward: Callable[..., Any] | str,
        /,
        *,
        outputs: int | None = 1,
        view: bool = False,
        moves: bool = False,
        sparse: bool = False,
        at_once: Callable[..., Any] | None = None,
        **rules: Callable[..., Any],
    ) -> None: ...
    def gradient(self, *names: str) -> Callable[[F], F]: ...
    def as_operator(self, general: F, *rest: Any) -> F: ...
    def __call__(self, *arguments: Any) -> Any: ...

class PythonNode(Node):
    def _connect(self, inputs: tuple[Any, ...]) -> tuple[bool, ...]: ...
    def _produce(self, tensor: Tensor, output: int) -> None: ...
    def _guard(self, tensors: Iterable[Tensor | None]) -> None: ...
    def _check(self) -> None: ...

def is_intercepted() -> bool: ...
def intercept(interceptor: Callable[[Primitive, tuple[Any, ...]], Any]) -> AbstractContextManager[None]: ...
