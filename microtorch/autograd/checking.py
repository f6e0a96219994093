"""Checking gradients against finite differences."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from microtorch._transforms.batching import map_over
from microtorch._transforms.reverse import is_continuous
from microtorch._transforms.tangents import push_forward
from microtorch.autograd.gradients import grad
from microtorch.core import dtypes
from microtorch.core.grad_mode import enable_grad
from microtorch.core.tensor import Tensor
from microtorch.ops.making.creation import tensor, zeros_like
from microtorch.ops.making.sampling import Generator, randn_like
from microtorch.ops.moving.mutation import check_writable

Element = tuple[tuple[int, ...], complex]  # an index, and 1 or 1j for the real or the imaginary part
Jacobians = dict[tuple[int, int], np.ndarray]  # by output and input, each as [input element, output element]


class GradcheckError(RuntimeError):
    """A gradient does not match its finite difference."""


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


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


def _for_each_element(function: Callable[[Tensor], list[Tensor]], x: Tensor, batched: bool) -> list[np.ndarray]:
    """Each of a linear function's results as a matrix, with a row for each of the `_elements` of its argument."""
    count = _flat(x).size
    units = np.eye(count).view(np.complex128) if x.dtype.is_complex else np.eye(count)
    seeds = tensor(units.reshape(count, *x.shape), dtype=x.dtype, device=x.device)
    if batched:
        rows: Any = zip(*map(Tensor.unbind, map_over(function, (seeds,))))
    else:
        rows = map(function, seeds)
    return [np.array(list(map(_flat, column))) for column in zip(*rows)]


def _by_backward(func: Callable[..., Any], inputs: tuple[Any, ...], batched: bool) -> Jacobians:
    places = [place for place, value in enumerate(inputs) if _is_tracked(value)]
    tracked, outputs, found = [inputs[place] for place in places], _as_tuple(func(*inputs)), Jacobians()
    some_tracked = any(map(_is_tracked, outputs))
    for order, output in enumerate(outputs):
        if not is_continuous(output) or (some_tracked and not output.requires_grad):
            continue

        def pulled(seed: Tensor, output: Tensor = output) -> list[Tensor]:
            if not output.requires_grad:
                return list(map(zeros_like, tracked))
            return list(grad(output, tracked, seed, retain_graph=True, materialize_grads=True))

        found |= {(order, place): each.T for place, each in zip(places, _for_each_element(pulled, output, batched))}
    return found


def _by_forward(func: Callable[..., Any], inputs: tuple[Any, ...], batched: bool) -> Jacobians:
    orders, found = [order for order, value in enumerate(_as_tuple(func(*inputs))) if is_continuous(value)], Jacobians()
    for place in [place for place, value in enumerate(inputs) if _is_tracked(value)]:

        def pushed(seed: Tensor, place: int = place) -> list[Tensor]:
            def call(duals: list[Tensor]) -> list[Tensor]:
                return list(filter(is_continuous, _as_tuple(func(*inputs[:place], *duals, *inputs[place + 1 :]))))

            pairs = zip(*push_forward("gradcheck", call, [inputs[place]], [seed]))
            return [zeros_like(output) if tangent is None else tangent for output, tangent in pairs]

        found |= {
            (order, place): each for order, each in zip(orders, _for_each_element(pushed, inputs[place], batched))
        }
    return found


@enable_grad
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Compare the gradients of `func(*inputs)` with central differences, for each input that requires grad.

    Use float64 or complex128. A mismatch raises `GradcheckError`, naming the input, the output and the element of
    each that is furthest off, or returns False without `raise_exception`. Every element is checked, `fast_mode` or not.
    The `check_` flags choose among backward passes and forward mode, each plain or under `vmap`.
    """
    ways = {
        "backward": (check_backward_ad, _by_backward, False),
        "forward mode": (check_forward_ad, _by_forward, False),
        "batched backward": (check_batched_grad, _by_backward, True),
        "batched forward mode": (check_batched_forward_grad, _by_forward, True),
    }
    if not any(is_asked for is_asked, *_ in ways.values()):
        raise ValueError("gradcheck: every check is turned off")
    inputs = _as_tuple(inputs)
    tracked = {place: value for place, value in enumerate(inputs) if _is_tracked(value)}
    if not tracked:
        raise ValueError("gradcheck: expected at least one input that requires grad")
    for place, value in tracked.items():
        check_writable("gradcheck", value, False)
        if value.dtype not in (dtypes.float64, dtypes.complex128):
            warnings.warn(f"gradcheck: input {place} is {value.dtype}, too coarse for finite differences", stacklevel=4)

    def call() -> list[np.ndarray]:
        return [_flat(value) if is_continuous(value) else np.zeros(0) for value in _as_tuple(func(*inputs))]

    slopes = {place: _numerical(call, value, eps) for place, value in tracked.items()}
    for way, (is_asked, find, batched) in ways.items():
        for (order, place), analytical in find(func, inputs, batched).items() if is_asked else ():
            numerical = np.reshape([row[order] for row in slopes[place]], analytical.shape)
            with np.errstate(invalid="ignore"):
                excess = np.abs(analytical - numerical) - (atol + rtol * np.abs(numerical))
            wrong = ~(excess <= 0)
            if not wrong.any():
                continue
            if not raise_exception:
                return False
            i, j = np.unravel_index(excess.argmax(), excess.shape)
            input, output = inputs[place], _as_tuple(func(*inputs))[order]
            raise GradcheckError(
                f"Jacobian mismatch for output {order} with respect to input {place}: at output element "
                f"{_name([*_elements(output)][j], output)} and input element {_name([*_elements(input)][i], input)}, "
                f"{way} gives {analytical[i, j]:.8g} and finite differences give {numerical[i, j]:.8g} "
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
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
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
    return gradcheck(
        gradients,
        arguments,
        eps=eps,
        atol=atol,
        rtol=rtol,
        raise_exception=raise_exception,
        check_batched_grad=check_batched_grad,
        check_forward_ad=check_fwd_over_rev,
        check_backward_ad=check_rev_over_rev,
    )
