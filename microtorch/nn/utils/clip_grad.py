"""Limiting the size of gradients."""

from collections.abc import Iterable

from microtorch.core.attributes import layout
from microtorch.core.grad_mode import no_grad
from microtorch.core.primitive import Primitive, check_memory
from microtorch.core.tensor import Tensor
from microtorch.ops import stack, tensor

_clip = Primitive("clip_grad_norm_", "clip(limit, *grads)", writes="grads")


def _gradients(op: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Of a sparse one, its values. All are checked before any is changed."""
    grads = [parameter.grad for parameter in ([parameters] if isinstance(parameters, Tensor) else parameters)]
    dense = [grad if grad.layout is layout.strided else grad._values() for grad in grads if grad is not None]
    for grad in dense:
        check_memory(op, grad)
    return dense


@no_grad
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down so that their norm, all taken as one vector, is at most `max_norm`.

    Returns the norm that they had. Only `error_if_nonfinite` makes the host wait for a GPU.
    """
    grads, order = _gradients("clip_grad_norm_", parameters), float(norm_type)
    if not grads:
        return tensor(0.0)
    backend, dtype = grads[0]._backend, grads[0].dtype
    if order == 2 and not error_if_nonfinite and all(x._backend is backend and x.dtype is dtype for x in grads):
        return _clip(float(max_norm), *grads)
    total = stack([grad.norm(order).to(grads[0].device) for grad in grads]).norm(order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"clip_grad_norm_: the gradients' norm of order {order} is non-finite, {total.item()}")
    factor = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(factor.to(grad.device))
    return total


@no_grad
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]."""
    for grad in _gradients("clip_grad_value_", parameters):
        grad.clamp_(-float(clip_value), float(clip_value))
