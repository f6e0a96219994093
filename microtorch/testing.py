"""Assertions for users' tests."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from microtorch._missing import publish
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.ops import as_tensor, isclose

__all__ = ["assert_close"]
publish(__name__)

RELATIVE_TOLERANCE = {"float16": 1e-3, "bfloat16": 1.6e-2, "float32": 1.3e-6, "float64": 1e-7}
PYTHON_DTYPES = {float: dtypes.float64, complex: dtypes.complex128}


def _default_tolerances(*tensors: Tensor) -> tuple[float, float]:
    rtol = max(RELATIVE_TOLERANCE.get(x.dtype.to_real()._name, 0) for x in tensors)
    return rtol, 1e-5 if rtol > 1e-7 else rtol


def _difference(actual: Tensor, expected: Tensor, rtol: float, atol: float, equal_nan: bool) -> str | None:
    dtype = actual.dtype if actual.dtype is expected.dtype else dtypes.promote_types(actual.dtype, expected.dtype)
    dtype = dtypes.float64 if dtype.is_floating_point else dtype
    a, b = (x.detach().to_dense().to("cpu", dtype) for x in (actual, expected))
    wrong = ~isclose(a, b, rtol, atol, equal_nan)
    if not wrong.any():
        return None
    errors = (a.cdouble() - b.cdouble()).abs()[wrong]
    place = tuple(wrong.nonzero()[errors.argmax()].tolist())
    return (
        f"{len(errors)} of {a.numel()} elements are not close (rtol={rtol}, atol={atol}). The greatest difference is "
        f"{errors.max().item()} at {place}: {a[place].item()} against {b[place].item()}"
    )


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Assert `isclose` of tensors, arrays or numbers, or of sequences and mappings of them.

    The tolerances default to PyTorch's for the dtype. `msg` replaces or rewrites the message.
    """
    if (rtol is None) != (atol is None):
        raise ValueError(f"assert_close: give both rtol and atol or neither, got rtol={rtol} and atol={atol}")
    checks = {"shape": True, "device": check_device, "dtype": check_dtype, "layout": check_layout}

    def problem(a: Any, b: Any) -> str | None:
        if isinstance(a, Mapping) and isinstance(b, Mapping):
            return first_of(a, b, list(a)) if a.keys() == b.keys() else f"the keys differ: {list(a)} and {list(b)}"
        if isinstance(a, list | tuple) and isinstance(b, list | tuple):
            return first_of(a, b, range(len(a))) if len(a) == len(b) else f"the lengths differ: {len(a)} and {len(b)}"
        if a is None or b is None:
            return None if a is b else "only one is None"
        a, b = (as_tensor(x, PYTHON_DTYPES.get(type(x))) for x in (a, b))
        for name, checked in checks.items():
            if checked and getattr(a, name) != getattr(b, name):
                return f"the {name}s differ: {getattr(a, name)} and {getattr(b, name)}"
        if check_stride and a.stride() != b.stride():
            return f"the strides differ: {a.stride()} and {b.stride()}"
        return _difference(
            a, b, *(_default_tolerances(a, b) if rtol is None or atol is None else (rtol, atol)), equal_nan
        )

    def first_of(a: Any, b: Any, keys: Sequence[Any]) -> str | None:
        return next((f"at [{key!r}], {found}" for key in keys if (found := problem(a[key], b[key]))), None)

    if found := problem(actual, expected):
        raise AssertionError(msg(found) if callable(msg) else msg or found)
