"""Transforms that take a function of tensors and return another: batching and derivatives, nested in any order."""

from microtorch._missing import publish
from microtorch.func.modules import replace_all_batch_norm_modules_, stack_module_state
from microtorch.func.transforms import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from microtorch.nn.utils.stateless import functional_call

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "linearize",
    "replace_all_batch_norm_modules_", "stack_module_state", "vjp", "vmap",
]  # fmt: skip

publish(__name__)
