"""`_foreach_add` and its kin, with which libraries write optimisers. Each is a loop over one of our ops."""

from collections.abc import Callable, Sequence
from typing import Any

from microtorch.core.tensor import Tensor

# Their own spellings: a bound may be a number, and the factor may be given by position.
OPS: dict[str, Callable[..., Any]] = {
    "maximum": lambda x, bound, in_place: (x.clamp_min_ if in_place else x.clamp_min)(bound),
    "minimum": lambda x, bound, in_place: (x.clamp_max_ if in_place else x.clamp_max)(bound),
    "addcmul": lambda x, a, b, value=1, *, in_place: (x.addcmul_ if in_place else x.addcmul)(a, b, value=value),
    "addcdiv": lambda x, a, b, value=1, *, in_place: (x.addcdiv_ if in_place else x.addcdiv)(a, b, value=value),
    "norm": lambda x, ord=2, dtype=None, *, in_place: x.flatten().norm(ord, dtype=dtype),
    "pow": lambda x, exponent, in_place: x.pow_(exponent) if in_place else x**exponent,
}


def __getattr__(name: str) -> Callable[..., Any]:
    method = name.removeprefix("_foreach_")
    own, in_place = OPS.get(method.removesuffix("_")), method.endswith("_")
    if method == name or not (own or hasattr(Tensor, method)):
        raise AttributeError(name)

    def call(x: Any, *args: Any, **options: Any) -> Any:
        return own(x, *args, **options, in_place=in_place) if own else getattr(x, method)(*args, **options)

    def for_each(*args: Any, **options: Any) -> Any:
        """Lists give one operand to each call, and anything else is given to all."""
        lengths = {len(x) for x in (*args, *options.values()) if _is_list(x)}
        if len(lengths) != 1 or 0 in lengths:
            raise RuntimeError(f"{name}: expected lists of one length that is not zero, got {sorted(lengths)}")
        results = tuple(
            call(*(_part(x, i) for x in args), **{key: _part(x, i) for key, x in options.items()})
            for i in range(lengths.pop())
        )
        return args[0] if in_place else results

    return for_each


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) or (isinstance(value, Tensor) and value.ndim > 0)


def _part(value: Any, index: int) -> Any:
    return value[index] if _is_list(value) else value
