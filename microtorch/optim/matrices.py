"""Optimisers that treat a matrix as a whole: Adafactor (Shazeer and Stern, 2018) and Muon (Jordan and others, 2024)."""

import math
from typing import Any

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas.arithmetic import maximum, minimum
from microtorch.formulas.elementary import rsqrt, sqrt
from microtorch.ops import zeros_like
from microtorch.ops.arguments import widened
from microtorch.ops.elementwise.pointwise import pointwise
from microtorch.optim.composed import ComposedOptimizer, State, in_place
from microtorch.optim.optimizer import Group, Parameters

_normalised = pointwise("adafactor_direction", lambda g, a, b, eps: g / maximum(sqrt(a * b), eps))
_length = pointwise(
    "adafactor_length",
    lambda n, lr, size, least, stride, d: minimum(lr, rsqrt(n)) * maximum(size, least) / maximum(1, stride / d),
)
_shrink_and_move = in_place(
    "shrink_and_move", lambda p, direction, length, lr, decay: p - lr * decay * p - length * direction
)


def _root_mean_square(x: Tensor) -> Tensor:
    return (x.norm() / math.sqrt(x.numel())).double()


class Adafactor(ComposedOptimizer):
    """Divides a matrix's gradient by the product of its rows' and columns' root mean squares, which are all it keeps.

    A step is at most `lr` times the parameter's root mean square, or times `eps[1]` if that is more.
    """

    _takes_complex = False

    def __init__(
        self, params: Parameters, lr: float = 1e-2, beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3), d: float = 1.0, weight_decay: float = 0.0, *,
        foreach: bool | None = None, maximize: bool = False,
    ) -> None:  # fmt: skip
        settings = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "foreach": foreach, "maximize": maximize})

    def _check(self, group: Group) -> None:
        self._check_range(group | {"eps": [eps or 0 for eps in group["eps"]]}, "lr", "eps", "weight_decay")
        if not (group["beta2_decay"] <= 0 and group["d"] >= 1):
            raise ValueError(
                f"Adafactor: expected beta2_decay <= 0 and d >= 1, got {group['beta2_decay']}, {group['d']}"
            )

    def _fresh_state(self, group: Group, parameter: Tensor) -> State:
        shape = parameter._shape
        factors = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}
        shapes = factors if len(shape) > 1 else {"variance": shape}
        return super()._fresh_state(group, parameter) | {key: parameter.new_zeros(shapes[key]) for key in shapes}

    def _restored(self, op: str, group: Group, parameter: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
        for key, fresh in self._fresh_state(group, parameter).items():
            if getattr(entry.get(key), "shape", None) != fresh.shape:
                raise ValueError(
                    f"{op}: expected {key!r} to have shape {tuple(fresh.shape)}, for {describe(parameter)}"
                )
        return entry

    def _change(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        n, (eps, least), squares = state["step"].double(), group["eps"], grad.square()
        share = (n ** group["beta2_decay"]).to(parameter.dtype)
        eps = dtypes.finfo(parameter.dtype).eps if eps is None else eps
        if parameter.ndim > 1:
            rows = state["row_var"].lerp_(squares.mean(-1, True), share)
            columns = state["col_var"].lerp_(squares.mean(-2, True), share)
            direction = _normalised(grad, rows / rows.mean(-2, True).clamp(min=eps), columns, eps)
        else:
            direction = _normalised(grad, state["variance"].lerp_(squares, share), 1, eps)
        length = _length(n, group["lr"], _root_mean_square(parameter), least, _root_mean_square(direction), group["d"])
        _shrink_and_move(parameter, direction, length, group["lr"], group["weight_decay"])


class Muon(ComposedOptimizer):
    """Momentum for matrices, made nearly orthogonal by `ns_steps` of Newton and Schulz's iteration, in 32 bits or more.

    The rate grows with the root of a tall matrix's height over its width or, with `adjust_lr_fn="match_rms_adamw"`,
    with that of its longer side.
    """

    _takes_complex = False

    def __init__(
        self, params: Parameters, lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: str | None = None,
    ) -> None:  # fmt: skip
        defaults = {
            "lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov,
            "ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        self._check_range(group, "lr", "weight_decay", "momentum", "ns_steps")
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ValueError(
                f"Muon: adjust_lr_fn must be 'original' or 'match_rms_adamw', not {group['adjust_lr_fn']!r}"
            )
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(f"Muon: expected three ns_coefficients, got {group['ns_coefficients']}")
        if others := [parameter for parameter in group["params"] if parameter.ndim != 2]:
            raise ValueError(f"Muon: can only optimise matrices, got {describe(others[0])}")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def _fresh_state(self, group: Group, parameter: Tensor) -> State:
        return {"momentum_buffer": zeros_like(parameter)}

    def _change(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        (height, width), (a, b, c), lr = parameter._shape, group["ns_coefficients"], group["lr"]
        mean = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
        x = widened(grad.lerp(mean, group["momentum"]) if group["nesterov"] else mean)
        x = (x.T if height > width else x) / x.norm().clamp(min=group["eps"])  # so that the Gram matrix is the smaller
        for _ in range(group["ns_steps"]):
            gram = x @ x.T
            x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
        like_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
        gain = 0.2 * math.sqrt(max(height, width)) if like_adamw else math.sqrt(max(1, height / max(1, width)))
        direction = (x.T if height > width else x).to(parameter.dtype)
        _shrink_and_move(parameter, direction, lr * gain, lr, group["weight_decay"])
