"""What several families of layers do alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from microtorch.core.tensor import Tensor
from microtorch.nn import init
from microtorch.nn.modules.module import Module


def start_uniform(parameters: Iterable[Tensor | None], fan: int) -> None:
    """Draw each parameter uniformly within `1 / sqrt(fan)` of zero."""
    bound = fan**-0.5 if fan else 0
    for parameter in parameters:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)


def unusual(settings: Mapping[str, Any], **defaults: Any) -> str:
    """The end of a `repr`: ", name=value" for each setting that differs from its default."""
    return "".join(f", {name}={settings[name]}" for name, default in defaults.items() if settings[name] != default)


class FunctionLayer(Module):
    """A layer that calls `_function` with its input and its settings, which are attributes of the same names."""

    _function: ClassVar[Callable[..., Any]]

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        vars(self).update(settings, _setting_names=tuple(settings))

    def _call(self, *inputs: Any, **options: Any) -> Any:
        return type(self)._function(*inputs, **{name: getattr(self, name) for name in self._setting_names}, **options)

    def forward(self, input: Tensor) -> Any:
        return self._call(input)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._setting_names)
