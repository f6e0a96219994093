"""A table of a model's layers and parameters."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from microtorch.core.attributes import layout
from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, type_name
from microtorch.nn.modules.module import Module
from microtorch.utils.tables import as_html, as_text


@dataclass(repr=False)
class Summary:
    _heading: list[str]
    _rows: list[list[str]]
    parameters: int
    trainable: int

    def _totals(self) -> str:
        return f"{self.parameters:,} parameters, {self.trainable:,} trainable"

    def __repr__(self) -> str:
        return f"{as_text(self._heading, self._rows, len(self._heading) - 1)}\n{self._totals()}"

    def _repr_html_(self) -> str:
        return f"{as_html(self._heading, self._rows, len(self._heading) - 1)}<p>{self._totals()}</p>"


def _count(parameter: Tensor) -> int:
    return (parameter if parameter.layout is layout.strided else parameter.values()).numel()


def _shapes(value: Any) -> list[str]:
    if isinstance(value, Tensor):
        return [str(value._shape)]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [shape for part in parts for shape in _shapes(part)]


def _outputs(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Module, list[str]]:
    """The shapes of each module's first result. Evaluation mode keeps running statistics as they are."""
    outputs: dict[Module, list[str]] = {}

    def note(module: Module, _: Any, result: Any) -> None:
        outputs.setdefault(module, _shapes(result))

    with ExitStack() as stack, no_grad():
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(note))
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        model(*args, **kwargs)
    return outputs


def summary(model: Module, /, *args: Any, **kwargs: Any) -> Summary:
    """Return a table of each layer and the parameters that it holds itself, which prints, and displays in Jupyter.

    Given inputs, the model runs once in evaluation mode, and the table has the shapes of each layer's results. The
    totals, `parameters` and `trainable`, count a tied parameter once, and only the stored entries of a sparse one.
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary: expected a Module, got {type_name(model)}")
    outputs = _outputs(model, args, kwargs) if args or kwargs else None
    rows = []
    for path, module in model.named_modules():
        own = sum(map(_count, module.parameters(recurse=False)))
        shapes = [] if outputs is None else [", ".join(outputs.get(module, ()))]
        rows.append([path or "(model)", type(module).__name__, *shapes, f"{own:,}" if own else ""])
    heading = ["Layer", "Type", *["Output"] * (outputs is not None), "Parameters"]
    trainable = sum(_count(parameter) for parameter in model.parameters() if parameter.requires_grad)
    return Summary(heading, rows, sum(map(_count, model.parameters())), trainable)
