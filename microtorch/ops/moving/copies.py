"""PyTorch's forms of the views that return copies instead."""

import functools
from collections.abc import Callable
from typing import Any

from microtorch.core.attributes import memory_format
from microtorch.core.tensor import Tensor
from microtorch.ops.binding import op

__all__ = [
    "alias_copy", "as_strided_copy", "diagonal_copy", "expand_copy", "narrow_copy", "permute_copy", "select_copy",
    "split_copy", "split_with_sizes_copy", "squeeze_copy", "t_copy", "transpose_copy", "unbind_copy", "unfold_copy",
    "unsqueeze_copy", "view_copy",
]  # fmt: skip

_copy = functools.partial(Tensor.clone, memory_format=memory_format.contiguous_format)


def _copying(name: str, view: str = "") -> Callable[..., Any]:
    def function(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        views = getattr(input, view or name)(*args, **kwargs)
        return tuple(map(_copy, views)) if isinstance(views, tuple) else _copy(views)

    function.__name__ = function.__qualname__ = f"{name}_copy"
    function.__doc__ = f"Return a contiguous copy of `input.{view or name}(...)`."
    return op(is_method=name == "narrow")(function)


@op(is_method=False)
def view_copy(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return `view(...)` of a contiguous copy."""
    return _copy(input).view(*args, **kwargs)


alias_copy = _copying("alias", "positive")
as_strided_copy, diagonal_copy, expand_copy, unfold_copy = map(_copying, ("as_strided", "diagonal", "expand", "unfold"))
narrow_copy, select_copy, unbind_copy = map(_copying, ("narrow", "select", "unbind"))
permute_copy, t_copy, transpose_copy = map(_copying, ("permute", "t", "transpose"))
split_copy, split_with_sizes_copy = map(_copying, ("split", "split_with_sizes"))
squeeze_copy, unsqueeze_copy = map(_copying, ("squeeze", "unsqueeze"))
