"""microtorch: a small, fast deep-learning framework with PyTorch's API."""

from importlib import import_module as _import_module
from math import e, inf, nan, pi
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from microtorch import _missing, autograd, linalg, sparse
from microtorch._config import show_config
from microtorch._kernels.runtime import get_num_threads, set_flush_denormal, set_num_threads
from microtorch._passing import *
from microtorch.backends import OutOfMemoryError
from microtorch.backends.cuda.precision import get_float32_matmul_precision, set_float32_matmul_precision
from microtorch.core.attributes import Size, device, layout, memory_format
from microtorch.core.dtypes import (
    bfloat16,
    can_cast,
    complex64,
    complex128,
    dtype,
    finfo,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    get_default_dtype,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    set_default_dtype,
    uint8,
)
from microtorch.core.dtypes import bool_ as bool
from microtorch.core.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from microtorch.core.promotion import result_type
from microtorch.core.tensor import Tensor, is_grad_enabled
from microtorch.ops import *
from microtorch.ops.normalization import cosine_similarity
from microtorch.sparse.construction import *
from microtorch.sparse.products import spmm
from microtorch.sparse.solving import triangular_solve

if _TYPE_CHECKING:
    from microtorch import amp, cuda, nn, optim, testing
    from microtorch.amp import GradScaler, autocast, get_autocast_dtype, is_autocast_enabled
    from microtorch.contraction import contract, einsum, tensordot
    from microtorch.serialization import load, save

__version__ = "0.1.0"

_missing.mark_absent_methods(Tensor)
_missing.point_to_the_table(autograd.__name__, autograd.functional.__name__, linalg.__name__, sparse.__name__)
for _name, _value in list(globals().items()):  # the star above also brings the files of `ops`, which are not public
    if isinstance(_value, _ModuleType) and _value.__name__.startswith("microtorch.ops."):
        del globals()[_name]

newaxis = None
half, float, double, cfloat, cdouble = float16, float32, float64, complex64, complex128
short, int, long = int16, int32, int64
strided = layout.strided
sparse_coo, sparse_csr, sparse_csc = layout.sparse_coo, layout.sparse_csr, layout.sparse_csc
sparse_bsr, sparse_bsc = layout.sparse_bsr, layout.sparse_bsc
contiguous_format, preserve_format = memory_format.contiguous_format, memory_format.preserve_format

# Subpackages that load on first use, to keep `import microtorch` quick.
_LAZY = {"distributed", "fused", "onnx", "profiler", "quant", "serialization", "utils"}
_LAZY |= {"amp", "contraction", "cuda", "nn", "optim", "testing"}
_LAZY_NAMES = {
    **dict.fromkeys(["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"], "amp"),
    **dict.fromkeys(["contract", "einsum", "tensordot"], "contraction"),
    **dict.fromkeys(["load", "save"], "serialization"),
}


def __getattr__(name: str) -> _Any:
    if name in _LAZY_NAMES:
        return globals().setdefault(name, getattr(__getattr__(_LAZY_NAMES[name]), name))
    if name in _LAZY:
        return _import_module(f"microtorch.{name}")
    if name == "__all__":  # so that `import *` brings them too, but for what needs an extra
        return [each for each in __dir__() if not each.startswith("_") and each != "onnx"]
    raise _missing.error("module 'microtorch'", name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY, *_LAZY_NAMES} - {"core", "ops", "serialization"})
