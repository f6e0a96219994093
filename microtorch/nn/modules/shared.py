"""What several families of layers do alike."""

from collections.abc import Iterable, Mapping
from typing import Any

from microtorch.core.tensor import Tensor
from microtorch.nn import init


def start_uniform(parameters: Iterable[Tensor | None], fan: int) -> None:
    """Draw each parameter uniformly within `1 / sqrt(fan)` of zero."""
    bound = fan**-0.5 if fan else 0
    for parameter in parameters:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)


def unusual(settings: Mapping[str, Any], **defaults: Any) -> str:
    """The end of a `repr`: ", name=value" for each setting that differs from its default."""
    return "".join(f", {name}={settings[name]}" for name, default in defaults.items() if settings[name] != default)
