"""Checking gradients against finite differences."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from microtorch.autograd.gradients import grad
from microtorch.core import dtypes
from microtorch.core.grad_mode import enable_grad
from microtorch.core.tensor import Tensor
from microtorch.ops.making.creation import tensor
from microtorch.ops.making.sampling import Generator, randn_like
from microtorch.ops.moving.mutation import check_writable

Element = tuple[tuple[int, ...], complex]  # an index, and 1 or 1j for the real or the imaginary part


class GradcheckError(RuntimeError):
    """A gradient does not match its finite difference."""


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype._category >= dtypes.FLOATING


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _elements(value: Tensor) -> Iterator[Element]:
    return ((index, part) for index in np.ndindex(*value.shape) for part in (1, 1j)[: 1 + value.dtype.is_complex])


def _name(element: Element, value: Tensor) -> str:
    return f"{list(element[0])}" + ("" if not value.dtype.is_complex else ".real" if element[1] == 1 else ".imag")


def _flat(value: Tensor) -> np.ndarray:
    """A copy as real numbers, in the order of `_elements`."""
    array = value.to_dense().numpy(force=True)
    return array.astype(np.complex128 if value.dtype.is_complex else np.float64, order="C").reshape(-1).view(np.float64)


def _numerical(call: Callable[[], list[np.ndarray]], input: Tensor, eps: float) -> list[list[np.ndarray]]:
    """For each element of the input, the slope of every output. The input is changed in place, and put back."""
    data, slopes = input.data, []
    for index, part in _elements(input):
        original = data[index].item()
        try:
            data[index] = original + eps * part
            above = call()
            data[index] = original - eps * part
            below = call()
        finally:
            data[index] = original
        with np.errstate(invalid="ignore"):
            slopes.append([(high - low) / (2 * eps) for high, low in zip(above, below)])
    return slopes


def _analytical(output: Tensor, inputs: Sequence[Tensor]) -> list[np.ndarray]:
    """For each input, the Jacobian as [input element, output element]."""
    jacobians = [np.zeros((_flat(input).size, _flat(output).size)) for input in inputs]
    for column, (index, part) in enumerate(_elements(output) if output.requires_grad else ()):
        seed = np.zeros(output.shape, output.dtype._numpy)
        seed[index] = part
        found = grad(output, inputs, tensor(seed, device=output.device), retain_graph=True, allow_unused=True)
        for jacobian, gradient in zip(jacobians, found):
            if gradient is not None:
                jacobian[:, column] = _flat(gradient)
    return jacobians


@enable_grad
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Compare the gradients of `func(*inputs)` with central differences, for each input that requires grad.

    Use float64 or complex128. A mismatch raises `GradcheckError`, naming the input, the output and the element of
    each that is furthest off, or returns False without `raise_exception`. Every element is checked, `fast_mode` or not.
    """
    inputs = _as_tuple(inputs)
    tracked = {place: value for place, value in enumerate(inputs) if _is_tracked(value)}
    if not tracked:
        raise ValueError("gradcheck: expected at least one input that requires grad")
    for place, value in tracked.items():
        check_writable("gradcheck", value, False)
        if value.dtype not in (dtypes.float64, dtypes.complex128):
            warnings.warn(f"gradcheck: input {place} is {value.dtype}, too coarse for finite differences", stacklevel=4)

    def call() -> list[np.ndarray]:
        return [_flat(value) for value in _as_tuple(func(*inputs)) if _is_continuous(value)]

    slopes = [_numerical(call, value, eps) for value in tracked.values()]
    outputs = [(place, value) for place, value in enumerate(_as_tuple(func(*inputs))) if _is_continuous(value)]
    some_tracked = any(output.requires_grad for _, output in outputs)
    for order, (output_place, output) in enumerate(outputs):
        if some_tracked and not output.requires_grad:
            continue
        for (place, input), rows, analytical in zip(tracked.items(), slopes, _analytical(output, [*tracked.values()])):
            numerical = np.reshape([row[order] for row in rows], analytical.shape)
            with np.errstate(invalid="ignore"):
                excess = np.abs(analytical - numerical) - (atol + rtol * np.abs(numerical))
            wrong = ~(excess <= 0)
            if not wrong.any():
                continue
            if not raise_exception:
                return False
            i, j = np.unravel_index(excess.argmax(), excess.shape)
            raise GradcheckError(
                f"Jacobian mismatch for output {output_place} with respect to input {place}: at output element "
                f"{_name([*_elements(output)][j], output)} and input element {_name([*_elements(input)][i], input)}, "
                f"backward gives {analytical[i, j]:.8g} and finite differences give {numerical[i, j]:.8g} "
                f"({wrong.sum()} of {wrong.size} entries differ)"
            )
    return True


@enable_grad
def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Run `gradcheck` on the gradients of `func`, as a function of `inputs` and then `grad_outputs`.

    In a failure, output `n` is the gradient of input `n`. `grad_outputs` are random unless given.
    """
    inputs = _as_tuple(inputs)
    if grad_outputs is None:
        generator = Generator()
        outputs = filter(_is_tracked, _as_tuple(func(*inputs)))
        grad_outputs = [randn_like(output, generator=generator, requires_grad=True) for output in outputs]

    def gradients(*arguments: Any) -> list[Tensor | None]:
        given, seeds = arguments[: len(inputs)], arguments[len(inputs) :]
        outputs = [*filter(_is_tracked, _as_tuple(func(*given)))]
        found = iter(grad(outputs, filter(_is_tracked, given), seeds, create_graph=True, materialize_grads=True))
        # Adding zero times the input keeps a gradient that has lost its history from being passed over.
        return [next(found) + 0 * value if _is_tracked(value) else None for value in given]

    arguments = (*inputs, *_as_tuple(grad_outputs))
    return gradcheck(gradients, arguments, eps=eps, atol=atol, rtol=rtol, raise_exception=raise_exception)
