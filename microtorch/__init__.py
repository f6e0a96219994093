"""microtorch: a small, fast deep-learning framework with PyTorch's API."""

# A name is imported `as` itself so that strict type checkers count it as public.
import typing as _typing
from importlib import import_module as _import_module
from math import e as e, inf as inf, nan as nan, pi as pi
from types import ModuleType as _ModuleType

from microtorch import _kernels, _lazy, _missing, _moved  # the first explains a missing build
from microtorch._config import show_config as show_config
from microtorch._defaults import *
from microtorch._kernels.runtime import (
    get_num_threads as get_num_threads,
    set_flush_denormal as set_flush_denormal,
    set_num_threads as set_num_threads,
)
from microtorch.backends import OutOfMemoryError as OutOfMemoryError
from microtorch.backends.cuda.precision import (
    get_float32_matmul_precision as get_float32_matmul_precision,
    set_float32_matmul_precision as set_float32_matmul_precision,
)
from microtorch.core.attributes import Size as Size, device as device, layout as layout, memory_format as memory_format
from microtorch.core.dtypes import (
    bfloat16 as bfloat16,
    bool_ as _bool,
    can_cast as can_cast,
    complex64 as complex64,
    complex128 as complex128,
    dtype as dtype,
    finfo as finfo,
    float8_e4m3fn as float8_e4m3fn,
    float8_e5m2 as float8_e5m2,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    get_default_dtype as get_default_dtype,
    iinfo as iinfo,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    promote_types as promote_types,
    set_default_dtype as set_default_dtype,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from microtorch.core.grad_mode import (
    enable_grad as enable_grad,
    inference_mode as inference_mode,
    no_grad as no_grad,
    set_grad_enabled as set_grad_enabled,
)
from microtorch.core.promotion import result_type as result_type
from microtorch.core.tensor import Tensor as Tensor, is_grad_enabled as is_grad_enabled
from microtorch.ops import *

if _typing.TYPE_CHECKING:
    from microtorch import (
        accelerator,
        amp,
        autograd,
        compiler,
        contraction,
        cuda,
        distributed,
        distributions,
        fft,
        func,
        fused,
        linalg,
        nn,
        onnx,
        optim,
        overrides,
        profiler,
        quant,
        random,
        signal,
        sparse,
        special,
        storage,
        testing,
        utils,
    )
    from microtorch.amp import GradScaler as GradScaler, autocast as autocast
    from microtorch.amp.autocast_mode import (
        get_autocast_dtype as get_autocast_dtype,
        is_autocast_enabled as is_autocast_enabled,
    )
    from microtorch.compiler import capture as capture, compile as compile
    from microtorch.contraction import contract as contract, einsum as einsum, tensordot as tensordot
    from microtorch.func import vmap as vmap
    from microtorch.linalg.older import *
    from microtorch.nn.functional import (
        adaptive_avg_pool1d as adaptive_avg_pool1d,
        avg_pool1d as avg_pool1d,
        bilinear as bilinear,
        celu as celu,
        channel_shuffle as channel_shuffle,
        group_norm as group_norm,
        layer_norm as layer_norm,
        max_pool1d as max_pool1d,
        max_pool2d as max_pool2d,
        max_pool3d as max_pool3d,
        pixel_shuffle as pixel_shuffle,
        pixel_unshuffle as pixel_unshuffle,
        prelu as prelu,
        relu_ as relu_,
        rms_norm as rms_norm,
        selu as selu,
    )
    from microtorch.ops.aliases import *
    from microtorch.ops.elementwise.activations import *
    from microtorch.ops.elementwise.bounds import *
    from microtorch.ops.elementwise.elementary import *
    from microtorch.ops.elementwise.rare_activations import hardshrink as hardshrink
    from microtorch.ops.elementwise.uncommon import *
    from microtorch.ops.making.distributions import *
    from microtorch.ops.making.sampling import *
    from microtorch.ops.making.typed import *
    from microtorch.ops.moving.arranging import *
    from microtorch.ops.moving.copies import *
    from microtorch.ops.moving.diagonals import *
    from microtorch.ops.moving.gathering import *
    from microtorch.ops.moving.rearranging import *
    from microtorch.ops.moving.scattering import *
    from microtorch.ops.moving.strides import *
    from microtorch.ops.objects.queries import *
    from microtorch.ops.outer_products import *
    from microtorch.ops.reducing.counting import *
    from microtorch.ops.reducing.describing import *
    from microtorch.ops.reducing.extrema import *
    from microtorch.ops.reducing.margins import pairwise_distance as pairwise_distance, pdist as pdist
    from microtorch.ops.reducing.normalization import cosine_similarity as cosine_similarity
    from microtorch.ops.reducing.ordering import *
    from microtorch.ops.reducing.running import *
    from microtorch.ops.reducing.scans import *
    from microtorch.ops.reducing.softmax import *
    from microtorch.ops.reducing.statistics import *
    from microtorch.ops.sliding.convolution import *
    from microtorch.serialization import load as load, save as save
    from microtorch.signal.frames import *
    from microtorch.sparse.construction import *
    from microtorch.sparse.products import spmm as spmm
    from microtorch.sparse.solving import triangular_solve as triangular_solve
    from microtorch.special import (
        digamma as digamma,
        i0 as i0,
        igamma as igamma,
        igammac as igammac,
        lgamma as lgamma,
        mvlgamma as mvlgamma,
        polygamma as polygamma,
        sinc as sinc,
    )
    from microtorch.storage import (
        TypedStorage as TypedStorage,
        UntypedStorage as UntypedStorage,
        is_storage as is_storage,
    )

__version__ = "0.2.0"

_missing.mark_absent_methods(Tensor)
for _name, _value in list(globals().items()):  # the star above also brings the files of `ops`, which are not public
    if isinstance(_value, _ModuleType) and _value.__name__.startswith("microtorch.ops."):
        del globals()[_name]

newaxis = None
half, float, double, cfloat, cdouble = float16, float32, float64, complex64, complex128
bool, short, int, long = _bool, int16, int32, int64
strided = layout.strided
sparse_coo, sparse_csr, sparse_csc = layout.sparse_coo, layout.sparse_csr, layout.sparse_csc
sparse_bsr, sparse_bsc = layout.sparse_bsr, layout.sparse_bsc
contiguous_format, preserve_format = memory_format.contiguous_format, memory_format.preserve_format
channels_last, channels_last_3d = memory_format.channels_last, memory_format.channels_last_3d


def stand_in() -> None:
    """Make `import torch` give microtorch, here and in child processes. Call it before anything imports torch."""
    _import_module("microtorch._stand_in").activate()


def load_ipython_extension(shell: object) -> None:
    """Let a notebook ask for `stand_in()` with `%load_ext microtorch`."""
    stand_in()


def _load(name: str) -> _typing.Any:
    if name in _lazy.FUNCTIONS:
        return globals().setdefault(name, getattr(_import_module(_lazy.FUNCTIONS[name]), name))
    if name in _lazy.PACKAGES:
        try:
            return _import_module(f"microtorch.{name}")
        except ModuleNotFoundError as error:  # an extra is absent. `help` and completion pass over only AttributeError
            raise AttributeError(str(error)) from error
    if name == "__all__":  # so that `import *` brings them too, but for what needs an extra
        return [each for each in __dir__() if not each.startswith("_") and each != "onnx"]
    raise _missing.error("module 'microtorch'", name)


if not _typing.TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted(
        {*globals(), *_lazy.PACKAGES, *_lazy.FUNCTIONS} - {"core", "formulas", "graphs", "ops", "serialization"}
    )
