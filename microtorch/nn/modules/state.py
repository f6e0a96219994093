"""Fitting a state to a module, and undoing a change to a module that fails part of the way through."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from microtorch.core.attributes import layout
from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.nn.modules.registry import TABLES, Registry
from microtorch.nn.parameter import Parameter
from microtorch.ops.moving.mutation import check_writable

State = dict[str, Any]
EXTRA = "_extra_state"  # the key of what a module's `get_extra_state` returns
ASSIGN = "assign_to_params_buffers"  # the key of a module's metadata by which PyTorch's overrides learn of `assign`


def own_state(module: Registry) -> dict[str, Tensor]:
    """A module's parameters and persistent buffers, without those of the modules below it."""
    members = {**module._parameters, **module._buffers}
    return {name: x for name, x in members.items() if x is not None and name not in module._non_persistent_buffers_set}


def _child_of(module: Registry, prefix: str, key: Any) -> str | None:
    """The name of the module directly below this one that a key belongs to, if any."""
    if not (isinstance(key, str) and key.startswith(prefix)):
        return None
    name, dot, _ = key[len(prefix) :].partition(".")
    return name if dot and module._modules.get(name) is not None else None


def shares(module: Registry, state: State, prefix: str = "") -> Iterator[tuple[Any, State, str]]:
    """Yield each module with its share of a state and its prefix. What the caller does to a share is passed down."""
    yield module, state, prefix
    below: dict[str | None, State] = {}
    for key, value in state.items():
        below.setdefault(_child_of(module, prefix, key), {})[key] = value
    for name, child in module._modules.items():
        if child is not None:
            yield from shares(child, below.get(name, {}), f"{prefix}{name}.")


class Write(NamedTuple):
    """A member's new value, which has been checked."""

    module: Registry
    name: str
    member: Tensor
    value: Tensor
    assign: bool

    @no_grad()
    def carry_out(self) -> None:
        if not self.assign:
            self.member.copy_(self.value)
        elif isinstance(self.member, Parameter):
            setattr(self.module, self.name, self.value.requires_grad_(self.member.requires_grad))
        else:
            setattr(self.module, self.name, self.value)


def planned_writes(
    module: Registry,
    state: State,
    prefix: str,
    metadata: Mapping[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    faults: list[str],
) -> list[Write]:
    """What loading would change in the module itself. The three lists gain what does not fit."""
    own, assign, writes = own_state(module), bool(metadata.get(ASSIGN)), []
    keys = {prefix + name for name in own}
    if strict:
        missing += [prefix + name for name in own if prefix + name not in state and name not in module._optional_state]
        strays = [key for key in state if key not in keys and _child_of(module, prefix, key) is None]
        unexpected += [key for key in strays if str(key).startswith(prefix)]
    for name, member in own.items():
        if (key := prefix + name) not in state:
            continue
        if not isinstance(value := state[key], Tensor):
            faults.append(f"{key} must be a Tensor, not {type_name(value)}")
        elif value.layout is layout.strided is not member.layout and not assign:
            faults.append(f"layout mismatch for {key}: got a strided tensor for {describe(member)}")
        elif value._shape != member._shape:
            faults.append(f"size mismatch for {key}: got {describe(value)} for {describe(member)}")
        elif not assign:
            check_writable(f"load_state_dict: {key}", member, False)
            writes.append(Write(module, name, member, value.detach().to(member), False))
        elif isinstance(member, Parameter):
            checked = Parameter(value, member.requires_grad)  # which refuses integers for a member that learns
            writes.append(Write(module, name, member, value if isinstance(value, Parameter) else checked, True))
        else:
            writes.append(Write(module, name, member, value, True))
    return writes


@contextmanager
def undone_on_failure(root: Registry, *, with_values: bool) -> Iterator[None]:
    """If the block raises, give every module its attributes back, and every member its memory and gradient.

    `with_values` undoes writes to that memory too, at the cost of a copy.
    """
    modules = list(root.modules())
    tables = [table for module in modules for table in (vars(module), *(vars(module)[name] for name in TABLES))]
    contents = [dict(table) for table in tables]
    members = [*root.parameters(), *root.buffers()]
    before = [(x, type(x), x.data, x.grad, x.detach().clone() if with_values else None) for x in members]
    try:
        yield
    except BaseException:
        for table, content in zip(tables, contents):
            dict.clear(table)
            dict.update(table, content)
        for member, kind, data, grad, values in before:
            member.data, member.__class__ = data, kind  # a lazy one may have been materialized
            member.grad = grad
            if values is not None:
                with no_grad(), suppress(RuntimeError):  # what cannot be written has not changed
                    member.copy_(values)
        raise
