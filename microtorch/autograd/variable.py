"""`Variable`, from the days before a Tensor could hold a gradient."""

from typing import Any

from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import check_tensors


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """Return a leaf Tensor that shares the memory of `data`. Every Tensor is an instance."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        check_tensors("Variable", data=data)
        return data.detach().requires_grad_(requires_grad)
