"""`capture`: when a step is traced, which traces are kept, and when it is left to run in Python."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from microtorch._transforms.trees import leaves, mapped
from microtorch.compiler.compiling import Wrapper
from microtorch.compiler.replaying import Replay, Replayer
from microtorch.compiler.steps import StepTracer
from microtorch.core.tensor import Tensor, type_name
from microtorch.graphs.graph import DependsOnValues

MOST_TRACES = 32  # that one step keeps. The oldest signature's go first
MOST_MISSES = 40  # calls in a row that no trace fits. From then on, only one call in so many is traced


class Captured(Replayer, Wrapper):
    _obstacle: str | None  # why it runs in Python from now on
    _tried: list[Any]  # signatures whose first trace was not used

    def __init__(self, step: Callable[..., Any]) -> None:
        Wrapper.__init__(self, step)
        self._obstacle, self._tried = None, []

    def __reduce__(self) -> Any:
        return self._pickled(capture)

    def _warn(self, what: str) -> None:
        warnings.warn(f"capture: {getattr(self, '__name__', 'the step')} {what}", stacklevel=4)

    def _trace(self, key: Any, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._misses == MOST_MISSES and not self._obstacle:
            self._warn("is hardly ever replayed, since its shapes, plain arguments or tensors keep changing")
        if self._obstacle or (self._misses > MOST_MISSES and self._misses % MOST_MISSES):
            return self.__wrapped__(*args, **kwargs)
        tracer = StepTracer(tensors)

        def step() -> Any:
            twins = dict(zip(map(id, tensors), tracer.stand_ins))
            positional, named = mapped(lambda x: twins.get(id(x), x), (args, kwargs))
            shapes = _outline((positional, named))
            result = self.__wrapped__(*positional, **named)
            if _outline((positional, named)) != shapes:
                raise RuntimeError("capture: the step changed a list or dictionary that it was passed, which is lost")
            return result

        if not tracer.start():  # another thread is tracing or compiling
            return self.__wrapped__(*args, **kwargs)
        result = tracer.run(step)
        for x in leaves((args, kwargs)):
            if isinstance(x, Tensor) and not any(x is y for y in tensors):  # its signature has only its address
                tracer.replay.expect_tensor(x, x._array, x.requires_grad)
        self._judge(key, tracer)
        return result

    def _judge(self, key: Any, tracer: StepTracer) -> None:
        """A first call may set up state that later ones only use. One that goes on doing so cannot be replayed."""
        if tracer.keeps_tensors():
            tracer.refuse("it leaves a new tensor in Python's hands. Return that one, or copy it into an older one")
        if tracer.obstacle and key not in self._tried:
            self._tried = [*self._tried[-MOST_TRACES:], key]
            return
        if tracer.obstacle:
            self._give_up(tracer.obstacle)
            self._warn(f"will run in Python at every call, since {tracer.obstacle}")
        else:
            tracer.replay.graph = tracer.graph
            self._keep(key, tracer.replay)

    def _give_up(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self._replays.clear()

    def _keep(self, key: Any, replay: Replay) -> None:
        pairs = [(each, old) for each, replays in self._replays.items() for old in replays if not old.is_spent()]
        self._replays.clear()
        for each, kept in [*pairs, (key, replay)][-MOST_TRACES:]:
            self._replays.setdefault(each, []).append(kept)


class Opportunist(Captured):
    """For a function that has no effects. It is replayed where that works and may pay, and otherwise just called."""

    _seen: dict[Any, None]  # the latest signatures. One is traced only if it comes again

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._seen = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except DependsOnValues:
            self._give_up("its path or its shapes depend on values")
        return self.__wrapped__(*args, **kwargs)

    def _warn(self, what: str) -> None:
        pass

    def _trace(self, key: Any, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if key in self._seen:
            return super()._trace(key, tensors, args, kwargs)
        self._seen = dict.fromkeys([*list(self._seen)[1 - MOST_TRACES :], key])
        return self.__wrapped__(*args, **kwargs)


def _outline(tree: Any) -> list[int]:
    return list(map(id, leaves(tree)))


def capture(step: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that does what one call of `step` does, without running its Python once it has been traced.

    `step` takes and returns tensors, plain values and containers of them. It may call `backward`, clip gradients, and
    step optimisers and schedulers. It may not read a tensor's values. Results are fresh tensors, with no history.
    Python's numbers, branches and side effects are frozen as they were when it was traced: see docs/compiling.md.
    """
    if not callable(step):
        raise TypeError(f"capture: expected a function, got {type_name(step)}")
    return Captured(step)


capture.__module__ = "microtorch"  # a pickle names it, so it must be a name that is kept
