"""Limited-memory BFGS (Liu and Nocedal, 1989)."""

from collections.abc import Callable
from typing import Any

from microtorch.core.attributes import layout
from microtorch.core.grad_mode import enable_grad, no_grad
from microtorch.core.tensor import Tensor
from microtorch.ops import cat, zeros_like
from microtorch.optim.composed import as_real
from microtorch.optim.line_search import Trial, strong_wolfe
from microtorch.optim.optimizer import Group, Optimizer, Parameters

LEAST_CURVATURE = 1e-10  # a step that shows less than this is not remembered


def _largest(vector: Tensor) -> float:
    return float(as_real(vector).abs().max())


def _inner(a: Tensor, b: Tensor) -> float:
    return float((a.conj().dot(b)).real if a.dtype.is_complex else a.dot(b))


def _flat_gradient(parameter: Tensor) -> Tensor:
    grad = zeros_like(parameter) if parameter.grad is None else parameter.grad
    return (grad.to_dense() if parameter.layout is layout.strided else grad.sparse_mask(parameter).values()).reshape(-1)


class LBFGS(Optimizer):
    """A quasi-Newton method, for smooth losses over the whole data set. It has one parameter group, on one device.

    `step(closure)` makes up to `max_iter` iterations, or `max_eval` calls of the closure, which must clear the
    gradients, call `backward` and return the loss. It stops early when no entry of the gradient passes
    `tolerance_grad`, or when the loss or the parameters move less than `tolerance_change`. It keeps `2 * history_size`
    copies of the parameters. `line_search_fn="strong_wolfe"` chooses each step's length, which otherwise is `lr`.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr, "max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change, "history_size": history_size,
            "line_search_fn": line_search_fn,
        }  # fmt: skip
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            raise ValueError("LBFGS: takes one parameter group only")
        super().add_param_group(param_group)

    def _check(self, group: Group) -> None:
        self._check_range(group, "lr")
        if group["history_size"] < 1:
            raise ValueError(f"LBFGS: history_size must be positive, got {group['history_size']}")
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: line_search_fn must be None or 'strong_wolfe', got {group['line_search_fn']!r}")

    def _direction(self, state: dict[str, Any], grad: Tensor, history_size: int) -> Tensor:
        """Remember the last step, and multiply the descent direction by the inverse Hessian that the steps imply."""
        steps, changes, weights = (state.setdefault(key, []) for key in ("old_stps", "old_dirs", "ro"))
        if state.get("d") is not None:
            step, change = state["d"] * state["t"], grad - state["prev_flat_grad"]
            if (curvature := _inner(change, step)) > LEAST_CURVATURE:
                for history, latest in (steps, step), (changes, change), (weights, 1 / curvature):
                    history[:] = [*history, latest][-history_size:]
                state["H_diag"] = curvature / _inner(change, change)
        direction, shares = -grad, []
        for step, change, weight in zip(steps[::-1], changes[::-1], weights[::-1]):
            shares.append(_inner(step, direction) * float(weight))
            direction -= change * shares[-1]
        direction *= state.setdefault("H_diag", 1)
        for step, change, weight in zip(steps, changes, weights):
            direction += step * (shares.pop() - _inner(change, direction) * float(weight))
        return direction

    @no_grad
    def step(self, closure: Callable[[], Any]) -> Any:
        """Iterate, and return the loss from before the first iteration."""
        (group,) = self.param_groups
        parameters, closure, calls = group["params"], enable_grad()(closure), 0
        stored = [p if p.layout is layout.strided else p._values() for p in parameters]
        state, sizes = self.state[parameters[0]], [values.numel() for values in stored]
        state.setdefault("n_iter", 0)

        def evaluate() -> tuple[Any, Tensor]:
            nonlocal calls
            loss, calls, state["func_evals"] = closure(), calls + 1, state.get("func_evals", 0) + 1
            return loss, cat([_flat_gradient(parameter) for parameter in parameters])

        def move(t: float) -> None:
            for parameter, values in zip(stored, (origin + direction * t).split(sizes)):
                parameter.copy_(values.view(parameter.shape))

        def probe(t: float) -> Trial:
            move(t)
            loss, grad = evaluate()
            return Trial(t, float(loss), _inner(grad, direction), grad)

        first_loss, grad = evaluate()
        loss, tolerance = float(first_loss), group["tolerance_change"]
        for remaining in reversed(range(group["max_iter"])):
            if _largest(grad) <= group["tolerance_grad"]:
                break
            direction, t = self._direction(state, grad, group["history_size"]), float(group["lr"])
            if not state["n_iter"]:
                t /= max(1, float(as_real(grad).abs().sum()))
            state.update(n_iter=state["n_iter"] + 1, d=direction, t=t, prev_flat_grad=grad, prev_loss=loss)
            start, reach = Trial(0, loss, _inner(grad, direction), grad), _largest(direction)
            if start.slope > -tolerance:
                break
            origin = cat([values.reshape(-1) for values in stored])
            if group["line_search_fn"]:
                t, loss, _, grad = strong_wolfe(probe, start, t, reach, group["max_eval"] - calls)
                state["t"] = t
                move(t)
            elif remaining:
                _, loss, _, grad = probe(t)
            else:
                move(t)  # the next call of step() evaluates there
            if calls >= group["max_eval"] or reach * t <= tolerance or abs(loss - start.loss) < tolerance:
                break
        return first_loss
