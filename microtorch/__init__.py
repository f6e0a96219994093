"""microtorch: a small, fast deep-learning framework with PyTorch's API."""

from importlib import import_module as _import_module
from math import e, inf, nan, pi
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from microtorch import _missing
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
from microtorch.ops.binding import defer as _defer
from microtorch.ops.normalization import cosine_similarity

if _TYPE_CHECKING:
    from microtorch import amp, autograd, cuda, distributed, fused, linalg, nn, optim, quant, sparse, testing, utils
    from microtorch.amp import GradScaler, autocast, get_autocast_dtype, is_autocast_enabled
    from microtorch.contraction import contract, einsum, tensordot
    from microtorch.serialization import load, save
    from microtorch.sparse.construction import *
    from microtorch.sparse.products import spmm
    from microtorch.sparse.solving import triangular_solve

__version__ = "0.1.0"

_missing.mark_absent_methods(Tensor)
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

# What loads on first use, to keep `import microtorch` quick: subpackages, their names here, and their methods.
_LAZY = {"amp", "autograd", "contraction", "cuda", "distributed", "fused", "linalg", "nn", "onnx", "optim"}
_LAZY |= {"profiler", "quant", "serialization", "sparse", "testing", "utils"}
_LAZY_NAMES = {
    **dict.fromkeys(["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"], "amp"),
    **dict.fromkeys(["contract", "einsum", "tensordot"], "contraction"),
    **dict.fromkeys(["load", "save"], "serialization"),
    **{f"sparse_{kind}_tensor": "sparse.construction" for kind in ("coo", "csr", "csc", "bsr", "bsc", "compressed")},
    "spmm": "sparse.products",
    "triangular_solve": "sparse.solving",
}
_defer("microtorch.autograd", "backward")
_defer(
    "microtorch.sparse",
    """ccol_indices coalesce col_indices crow_indices dense_dim indices is_coalesced row_indices sparse_dim sparse_mask
    to_sparse to_sparse_bsc to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr triangular_solve values is_sparse
    is_sparse_csr _indices _nnz _stepped_with _values _with_values _write_sparse""",
)


def __getattr__(name: str) -> _Any:
    if name in _LAZY_NAMES:
        return globals().setdefault(name, getattr(_import_module(f"microtorch.{_LAZY_NAMES[name]}"), name))
    if name in _LAZY:
        return _import_module(f"microtorch.{name}")
    if name == "__all__":  # so that `import *` brings them too, but for what needs an extra
        return [each for each in __dir__() if not each.startswith("_") and each != "onnx"]
    raise _missing.error("module 'microtorch'", name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY, *_LAZY_NAMES} - {"core", "ops", "serialization"})
