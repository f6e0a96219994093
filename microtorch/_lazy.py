"""What loads on first use, so that `import microtorch` stays quick.

A module whose ops are not needed at once is listed here with the names that it gives to `microtorch` and to Tensor.
Type checkers learn of them from the imports in `__init__.py`, under `TYPE_CHECKING`.
"""

from importlib import import_module
from typing import Any

from microtorch.core.tensor import Tensor
from microtorch.ops.binding import BOUND

PACKAGES = {
    "accelerator",
    "amp",
    "autograd",
    "compiler",
    "contraction",
    "cuda",
    "distributed",
    "distributions",
    "fft",
    "func",
    "fused",
    "linalg",
    "nn",
    "onnx",
    "optim",
    "overrides",
    "profiler",
    "quant",
    "random",
    "serialization",
    "signal",
    "sparse",
    "special",
    "storage",
    "testing",
    "utils",
}
FUNCTIONS: dict[str, str] = {}  # the module that defines each name of `microtorch`
METHODS: dict[str, str] = {}  # the module that binds each attribute of Tensor


class _Deferred:
    """Stands for an attribute of Tensor until its module is imported, which binds the real one in its place."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Tensor | None, owner: type) -> Any:
        import_module(METHODS[self.name])
        return BOUND[self.name].__get__(instance, owner)


def defer(module: str, ops: str = "", *, functions: str = "", methods: str = "") -> None:
    """Let the first use of any of these names import this module of the package.

    Each of the `ops` is both a function and a method. One that ends in `_` has that in-place method as well.
    """
    both = [name.removesuffix("_") for name in ops.split()]
    FUNCTIONS.update(dict.fromkeys([*both, *functions.split()], f"microtorch.{module}"))
    for name in {*both, *ops.split(), *methods.split()}:
        METHODS[name] = f"microtorch.{module}"
        setattr(Tensor, name, _Deferred(name))


defer("amp", functions="GradScaler autocast")
defer("amp.autocast_mode", functions="get_autocast_dtype is_autocast_enabled")
defer("autograd", methods="backward")
defer("compiler", functions="capture compile")
defer("contraction", functions="contract einsum tensordot")
defer("func", functions="vmap")
defer(
    "linalg.older",
    """cholesky cholesky_inverse cholesky_solve cross det geqrf inverse logdet lu lu_solve matrix_exp matrix_power orgqr
    ormqr pinverse qr slogdet svd""",
    functions="chain_matmul lu_unpack pca_lowrank svd_lowrank",
)
defer(
    "nn.functional",
    functions="""adaptive_avg_pool1d avg_pool1d bilinear celu channel_shuffle group_norm layer_norm max_pool1d
    max_pool2d max_pool3d pixel_shuffle pixel_unshuffle prelu relu_ rms_norm selu""",
)
defer(
    "ops.aliases",
    functions="""absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh clip concat concatenate divide fix ger
    greater greater_equal less less_equal moveaxis multiply negative not_equal row_stack subtract swapdims unsafe_chunk
    unsafe_split""",
)
defer("ops.elementwise.activations", "relu sigmoid_ tanh_", methods="relu_")
defer(
    "ops.elementwise.bounds", "clamp_ clamp_max_ clamp_min_ logaddexp maximum minimum nan_to_num_", methods="clip clip_"
)
defer(
    "ops.elementwise.elementary",
    """acos_ acosh_ asin_ asinh_ atan_ atan2_ atanh_ cos_ cosh_ erf_ erfc_ erfinv_ exp_ exp2_ expm1_ log_ log1p_ log2_
    log10_ logit_ rsqrt_ sin_ sinh_ sqrt_ tan_ xlogy_""",
    methods="""arccos arccos_ arccosh arccosh_ arcsin arcsin_ arcsinh arcsinh_ arctan arctan_ arctan2 arctan2_ arctanh
    arctanh_""",
)
defer("ops.elementwise.rare_activations", "hardshrink")
defer(
    "ops.elementwise.uncommon",
    """conj_physical_ copysign_ deg2rad_ float_power_ fmax fmin frexp gcd_ heaviside_ hypot_ isreal lcm_ ldexp_
    logaddexp2 nextafter_ positive rad2deg_ resolve_conj resolve_neg signbit""",
    functions="rsub",
)
defer(
    "ops.making.distributions",
    "bernoulli_ multinomial",
    functions="binomial normal poisson",
    methods="cauchy_ exponential_ geometric_ log_normal_ random_",
)
defer(
    "ops.making.sampling",
    functions="""Generator default_generator get_rng_state initial_seed manual_seed rand rand_like randint randint_like
    randn randn_like randperm seed set_rng_state""",
    methods="normal_ uniform_",
)
defer(
    "ops.making.typed",
    functions="""BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor IntTensor
    LongTensor ShortTensor""",
    methods="type",
)
defer(
    "ops.moving.arranging",
    "adjoint diagflat dsplit hsplit nonzero_static rot90 split_with_sizes vsplit",
    functions="atleast_3d block_diag combinations dstack tril_indices triu_indices unravel_index vander",
    methods="H mH",
)
defer(
    "ops.moving.copies",
    "narrow_copy",
    functions="""alias_copy as_strided_copy diagonal_copy expand_copy permute_copy select_copy split_copy
    split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy""",
)
defer("ops.moving.diagonals", "diag diag_embed diagonal trace", methods="fill_diagonal_ unfold")
defer(
    "ops.moving.gathering",
    """gather index_add_ index_copy_ index_fill_ index_select masked_fill_ masked_scatter_ masked_select scatter_
    scatter_add_ take take_along_dim""",
)
defer("ops.moving.rearranging", "flip fliplr flipud repeat_interleave roll tile tril_ triu_", methods="repeat")
defer(
    "ops.moving.scattering",
    "diagonal_scatter index_reduce_ put_ scatter_reduce_ select_scatter slice_scatter",
    functions="fill zero_",
)
defer(
    "ops.moving.strides",
    "as_strided_ as_strided_scatter",
    functions="empty_strided resize_as_",
    methods="is_set_to new_empty_strided resize_ resize_as_ set_ storage_offset",
)
defer(
    "ops.objects.queries",
    "is_conj is_inference is_neg is_nonzero is_same_size is_signed",
    functions="asarray frombuffer scalar_tensor",
    methods="apply_ is_mkldnn is_mps is_nested is_quantized is_xla is_xpu",
)
defer("ops.objects.sharing", methods="is_shared share_memory_")
defer("ops.outer_products", "addr_ inner kron vdot")
defer("ops.reducing.counting", "argwhere bincount nonzero unique unique_consecutive", functions="isin")
defer(
    "ops.reducing.describing",
    "aminmax corrcoef cov histc histogram mode msort nanmedian nanquantile renorm_",
    functions="histogramdd",
)
defer("ops.reducing.extrema", "amax amin argmax argmin max min")
defer("ops.reducing.margins", functions="pairwise_distance pdist")
defer("ops.reducing.normalization", functions="cosine_similarity")
defer("ops.reducing.ordering", "argsort kthvalue median quantile sort topk", functions="bucketize searchsorted")
defer("ops.reducing.running", "cummax cummin logcumsumexp", functions="cumulative_trapezoid gradient trapezoid trapz")
defer("ops.reducing.scans", "cumprod_ cumsum_ diff prod")
defer("ops.reducing.softmax", "log_softmax logsumexp softmax")
defer("ops.reducing.statistics", "dist norm std var", functions="cdist std_mean var_mean")
defer("ops.sliding.convolution", functions="conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
defer("serialization", functions="load save")
defer(
    "signal.frames", "istft stft", functions="bartlett_window blackman_window hamming_window hann_window kaiser_window"
)
defer(
    "sparse",
    methods="""ccol_indices coalesce col_indices crow_indices dense_dim indices is_coalesced row_indices sparse_dim
    sparse_mask to_sparse to_sparse_bsc to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr values is_sparse
    is_sparse_csr _as_rows_of _coalesced_ _indices _nnz _values _with_values""",
)
defer(
    "sparse.construction",
    functions="""sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor
    sparse_csr_tensor""",
)
defer("sparse.products", functions="spmm")
defer("sparse.solving", "triangular_solve")
defer("special", "digamma_ i0_ igamma_ igammac_ lgamma_ mvlgamma_ polygamma_ sinc_")
defer("storage", functions="TypedStorage UntypedStorage is_storage", methods="storage untyped_storage")
