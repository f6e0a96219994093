"""What all optimisers share: parameter groups, state, and the outline of a step."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from microtorch.core import dtypes
from microtorch.core.aside import once
from microtorch.core.grad_mode import enable_grad
from microtorch.core.hooks import RemovableHandle
from microtorch.core.stepping import drop_gradients, rows_of, update_in_place
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.ops.making.creation import tensor, zeros_like

Group = dict[str, Any]
Hook = Callable[..., Any]
Batch = tuple[tuple[Any, ...], int, list[Tensor]]  # settings, and the width of the rows that follow
Parameters = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]


def _copied_for(parameter: Tensor, value: Any, key: Any = None) -> Any:
    """A copy of saved state, on the parameter's device and, but for integers and lone numbers, in its dtype."""
    if isinstance(value, Tensor):
        is_lone = key == "step" or value.ndim == 0 < parameter.ndim  # such as a rate, which 16 bits would spoil
        follows = not is_lone and value.dtype.is_floating_point and parameter.dtype.is_floating_point
        return value.detach().to(parameter.device, parameter.dtype if follows else None, copy=True)
    if isinstance(value, dict):
        return {name: _copied_for(parameter, item, name) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied_for(parameter, item) for item in value)
    return copy.deepcopy(value)


class Optimizer:
    """The base class of optimisers. `params` is parameters, or groups: dictionaries of "params" and their own settings.

    A subclass overrides `step`.
    """

    _rule: str  # the name of the backend's method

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
                raise TypeError(f"{name}: can only optimise tensors, got {type_name(parameter)}")
            if not (parameter.is_leaf or parameter.retains_grad):
                raise ValueError(f"{name}: can't optimise a tensor that is not a leaf, {describe(parameter)}")
            if id(parameter) in taken:
                raise ValueError(f"{name}: a parameter, {describe(parameter)}, is in more than one group")
        if group.get("differentiable") and type(self).step is Optimizer.step:  # a step of one's own may honour it
            raise NotImplementedError(f"{name}: a step records no history, so differentiable must be False")
        self._check(group)
        if len(set(map(id, parameters))) < len(parameters):
            warnings.warn(f"{name}: a group has duplicate parameters, which each step moves twice", stacklevel=3)
        param_group.update(group)  # a script may keep its dictionary, and set the rate there
        self.param_groups.append(param_group)

    def _check(self, group: Group) -> None:
        """Refuse settings that make no sense."""

    def _check_range(self, group: Group, *names: str, below: float = float("inf")) -> None:
        for name in names:
            for value in group[name] if isinstance(group[name], tuple | list) else [group[name]]:
                if not 0 <= value < below:
                    raise ValueError(f"{type(self).__name__}: invalid {name}, {value}: expected it in [0, {below})")

    def _moments(self, group: Group) -> tuple[str, ...]:
        """The keys of the state that has each parameter's shape."""
        return ()

    def _rows(self, group: Group, start: float = 0) -> tuple[int, list[Tensor]]:
        """A row for each parameter with a gradient: the two, its moments, which begin at `start`, and its count."""
        keys = (*self._moments(group), "step")
        try:
            return 2 + len(keys), rows_of(group["params"], self.state, keys)
        except KeyError:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._start_state(parameter, keys, start)
        return 2 + len(keys), rows_of(group["params"], self.state, keys)

    @once
    def _start_state(self, parameter: Tensor, keys: tuple[str, ...], start: float) -> None:
        state, fresh = self.state[parameter], {"step": tensor(0, dtype=dtypes.float32, device=parameter.device)}
        for key in keys[:-1]:
            if key not in state:
                fresh[key] = zeros_like(parameter)
                if start:
                    fresh[key].fill_(complex(start, start) if parameter.dtype.is_complex else start)
        state.update(fresh | state)  # all or nothing, if memory runs out

    def _batch(self, group: Group) -> Batch:
        """A group's settings as the backend's rule takes them, and its rows."""
        raise NotImplementedError(f"{type(self).__name__} has no step()")

    def _update(self) -> None:
        """Every group is gathered before any changes, so a step that fails leaves all as it was."""
        batches = list(map(self._batch, self.param_groups))
        update_in_place(self._rule, batches)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure`, if given, runs first, and its loss is returned."""
        loss = None if closure is None else enable_grad()(closure)()
        self._update()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros."""
        for group in self.param_groups:
            if set_to_none:
                drop_gradients(group["params"])
                continue
            for parameter in group["params"]:
                parameter.grad = None if parameter.grad is None else parameter.grad.detach().zero_()

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the state, with parameters as numbers. The state's tensors are not copied."""
        for hook in self._hooks_for("before saving"):
            hook(self)
        numbers: dict[Tensor, int] = {}
        groups = [
            {**group, "params": [numbers.setdefault(parameter, len(numbers)) for parameter in group["params"]]}
            for group in self.param_groups
        ]
        state = {numbers.get(key, key): copy.copy(value) for key, value in self.state.items()}
        return self._through_hooks("after saving", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in what `state_dict` returned, here or in PyTorch. If it does not fit, nothing changes."""
        state_dict = self._through_hooks("before loading", dict(state_dict))
        name, saved = f"{type(self).__name__}.load_state_dict", state_dict["param_groups"]
        theirs, ours = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(f"{name}: the state is for groups of {theirs} parameters, and these have {ours}")
        groups, state, left = [], defaultdict[Tensor, dict[str, Any]](dict), dict(state_dict["state"])
        for own, given in zip(self.param_groups, saved):
            groups.append(group := {**own, **copy.deepcopy(given), "params": own["params"]})
            self._check(group)
            for parameter, number in zip(own["params"], given["params"]):
                if entry := left.pop(number, None):
                    state[parameter] = self._restored(name, group, parameter, _copied_for(parameter, entry))
        state.update(copy.deepcopy(left))  # what a subclass keeps under keys of its own
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in self._hooks_for("after loading"):
            hook(self)

    def _restored(self, op: str, group: Group, parameter: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
        for key in self._moments(group):
            value = entry.get(key)
            if not isinstance(value, Tensor) or value.shape != parameter.shape:
                got = describe(value) if isinstance(value, Tensor) else value
                raise ValueError(f"{op}: expected {key!r} to fit its parameter, {describe(parameter)}, got {got}")
        if self._moments(group) and "step" in entry:  # older versions of PyTorch count with an int
            entry["step"] = tensor(entry["step"], dtype=dtypes.float32, device=parameter.device)
        return entry

    def _add_hook(self, moment: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
        if moment.endswith("step"):  # only now, so that an optimiser without hooks pays nothing for them
            vars(self).setdefault("step", self._step_between_hooks)
        return RemovableHandle(vars(self).setdefault("_hook_tables", {}).setdefault(moment, {}), hook, prepend)

    def _hooks_for(self, moment: str) -> list[Hook]:
        return list(vars(self).get("_hook_tables", {}).get(moment, {}).values())

    def _through_hooks(self, moment: str, state_dict: dict[str, Any]) -> dict[str, Any]:
        for hook in self._hooks_for(moment):
            state_dict = state_dict if (changed := hook(self, state_dict)) is None else changed
        return state_dict

    def _step_between_hooks(self, *args: Any, **kwargs: Any) -> Any:
        args = (self, *args)
        for hook in self._hooks_for("before step"):
            args, kwargs = hook(self, args, kwargs) or (args, kwargs)
        loss = type(self).step(*args, **kwargs)
        for hook in self._hooks_for("after step"):
            hook(self, args, kwargs)
        return loss

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step. It may return other `args` and `kwargs`."""
        return self._add_hook("before step", hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return self._add_hook("after step", hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` as `state_dict` starts."""
        return self._add_hook("before saving", hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` as `state_dict` ends. It may return another."""
        return self._add_hook("after saving", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` as `load_state_dict` starts. It may return another."""
        return self._add_hook("before loading", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` as `load_state_dict` ends."""
        return self._add_hook("after loading", hook, prepend)

    def __getstate__(self) -> dict[str, Any]:
        """Hooks are neither copied nor pickled."""
        hooked = ("_hook_tables", "step") if "_hook_tables" in vars(self) else ()
        return {name: value for name, value in vars(self).items() if name not in hooked}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loading and unpickling both end here, where a subclass can bring an old state up to date."""
        vars(self).update(state)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines += [
                f"Parameter Group {number}",
                *(f"    {key}: {group[key]}" for key in sorted(group.keys() - {"params"})),
            ]
        return "\n".join([*lines, ")"])
