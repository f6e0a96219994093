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
    total = get_total_norm(grads, order, error_if_nonfinite)
    _scale_down(grads, max_norm, total)
    return total


@no_grad
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Return the norm of these tensors, all taken as one vector."""
    parts, order = [tensors] if isinstance(tensors, Tensor) else list(tensors), float(norm_type)
    total = stack([x.norm(order).to(parts[0].device) for x in parts]).norm(order) if parts else tensor(0.0)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"error_if_nonfinite: the total norm of order {order} is non-finite, {total.item()}")
    return total


def _scale_down(grads: list[Tensor], max_norm: float, total: Tensor) -> None:
    factor = (float(max_norm) / (total + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(factor.to(grad.device))


@no_grad
def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """`clip_grad_norm_`, for gradients whose norm is known."""
    _scale_down(_gradients("clip_grads_with_norm_", parameters), max_norm, total_norm)


@no_grad
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]."""
    for grad in _gradients("clip_grad_value_", parameters):
        grad.clamp_(-float(clip_value), float(clip_value))
