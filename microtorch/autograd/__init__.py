"""Computing gradients, defining your own, and checking them."""

from microtorch.autograd.checking import GradcheckError, gradcheck, gradgradcheck
from microtorch.autograd.function import Function
from microtorch.autograd.gradients import backward, grad
from microtorch.core.grad_mode import enable_grad, no_grad, set_grad_enabled

__all__ = [
    "Function", "GradcheckError", "backward", "enable_grad", "grad", "gradcheck", "gradgradcheck", "no_grad",
    "set_grad_enabled",
]  # fmt: skip
