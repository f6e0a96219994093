"""The tensors that a module learns."""

from typing import Any

from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import check_tensors
from microtorch.ops.making.creation import empty
from microtorch.ops.objects.subclassing import filled_in_new


@filled_in_new
class Parameter(Tensor):
    """A tensor that a `Module` lists among its parameters when it is set as an attribute. It shares `data`'s memory."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        data = empty(0) if data is None else data
        check_tensors("Parameter", data=data)
        self._share(data)
        self.requires_grad = requires_grad

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """As in PyTorch, a copy of a model starts without gradients."""
        twin = super().__deepcopy__(memo)
        twin.grad = None
        return twin

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
