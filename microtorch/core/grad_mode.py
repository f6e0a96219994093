"""Turning the recording of history off and on. The mode belongs to a thread."""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from microtorch.core.tensor import is_grad_enabled, set_grad_mode

F = TypeVar("F", bound=Callable[..., Any])


class _GradMode:
    """A context manager that also decorates functions, generators included."""

    mode: bool

    def __init__(self) -> None:
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(is_grad_enabled())
        set_grad_mode(self.mode)

    def __exit__(self, *exception: object) -> None:
        set_grad_mode(self._before.pop())

    def _call(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = is_grad_enabled()
        set_grad_mode(self.mode)
        try:
            return target(*args, **kwargs)
        finally:
            set_grad_mode(before)

    def __call__(self, function: F) -> F:
        def plain(*args: Any, **kwargs: Any) -> Any:
            return self._call(function, *args, **kwargs)

        def resumable(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, value = generator.send, None
            while True:
                try:
                    item = self._call(resume, value)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, value = generator.send, (yield item)
                except BaseException as error:
                    resume, value = generator.throw, error

        return cast(F, functools.wraps(function)(resumable if inspect.isgeneratorfunction(function) else plain))


class _FixedMode(_GradMode):
    def __new__(cls, orig_func: Any = None) -> Any:
        return super().__new__(cls) if orig_func is None else cls()(orig_func)  # `@no_grad` without parentheses


class no_grad(_FixedMode):
    """Within the block or the decorated function, results do not require grad."""

    mode = False


class enable_grad(_FixedMode):
    """Within the block or the decorated function, history is recorded even under `no_grad`."""

    mode = True


class _Inference(threading.local):
    blocks: tuple[bool, ...] = (False,)  # whether each `inference_mode` that is open turned it on, innermost last


inference = _Inference()


def is_inference_mode_enabled() -> bool:
    return inference.blocks[-1]


class inference_mode(_GradMode):
    """`no_grad`, under the name that PyTorch gives its stricter form. The results are ordinary tensors."""

    def __new__(cls, mode: Any = True) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)

    def __init__(self, mode: bool = True) -> None:
        super().__init__()
        self.mode = not mode

    def __enter__(self) -> None:
        super().__enter__()
        inference.blocks += (not self.mode,)

    def __exit__(self, *exception: object) -> None:
        inference.blocks = inference.blocks[:-1]
        super().__exit__()

    def _call(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with inference_mode(not self.mode):  # a block of its own, since several threads may be in the function
            return target(*args, **kwargs)


class set_grad_enabled(_GradMode):
    """Set the mode now. As a context manager or a decorator, set it for that block or function alone."""

    def __init__(self, mode: bool) -> None:
        self.mode, self._before = mode, [is_grad_enabled()]
        set_grad_mode(mode)

    def __enter__(self) -> None:
        if not self._before:
            super().__enter__()

    def __call__(self, function: F) -> F:
        self.__exit__()
        return super().__call__(function)
