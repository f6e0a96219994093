"""What all optimisers share: parameter groups, state, and the outline of a step."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from microtorch.core.grad_mode import enable_grad
from microtorch.core.tensor import Tensor, describe

Group = dict[str, Any]
Parameters = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]


class Optimizer:
    """The base class of optimisers. `params` is parameters, or groups: dictionaries of "params" and their own settings.

    A subclass overrides `step`.
    """

    def __init__(self, params: Parameters, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__}: expected an iterable of tensors or of groups, got one Tensor")
        self.defaults = defaults
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given: list[Any] = list(params)
        if not given:
            raise ValueError(f"{type(self).__name__}: got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, with any settings that differ from the defaults."""
        name, given = type(self).__name__, param_group["params"]
        if isinstance(given, set):
            raise TypeError(f"{name}: parameters must come in an order that is the same in every run, not in a set")
        parameters = [given] if isinstance(given, Tensor) else list(given)
        group = {"params": parameters, **self.defaults, **param_group}
        if parameters and all(isinstance(item, tuple) for item in parameters):
            group["param_names"], parameters = map(list, zip(*parameters))
        group["params"] = parameters
        taken = {id(parameter) for other in self.param_groups for parameter in other["params"]}
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{name}: can only optimise tensors, got {type(parameter).__name__}")
            if not (parameter.is_leaf or parameter.retains_grad):
                raise ValueError(f"{name}: can't optimise a tensor that is not a leaf, {describe(parameter)}")
            if id(parameter) in taken:
                raise ValueError(f"{name}: a parameter, {describe(parameter)}, is in more than one group")
        self._check(group)
        self.param_groups.append(group)

    def _check(self, group: Group) -> None:
        """Refuse settings that make no sense."""

    def _check_range(self, group: Group, *names: str, below: float = float("inf")) -> None:
        for name in names:
            for value in group[name] if isinstance(group[name], tuple | list) else [group[name]]:
                if not 0 <= value < below:
                    raise ValueError(f"{type(self).__name__}: invalid {name}, {value}: expected it in [0, {below})")

    def _update(self, group: Group) -> None:
        """Step the parameters of one group."""
        raise NotImplementedError(f"{type(self).__name__} has no step()")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure`, if given, runs first, and its loss is returned."""
        loss = None if closure is None else enable_grad()(closure)()
        for group in self.param_groups:
            self._update(group)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines += [
                f"Parameter Group {number}",
                *(f"    {key}: {group[key]}" for key in sorted(group.keys() - {"params"})),
            ]
        return "\n".join([*lines, ")"])
