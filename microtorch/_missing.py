"""The error for a name that PyTorch has and we lack."""

import sys
from typing import NoReturn

# A `__getattr__` on Tensor would stop CPython from specialising every attribute access, so its names are listed.
TENSOR_NAMES = """
H addr addr_ adjoint aminmax apply_ arccos arccos_ arccosh arccosh_ arcsin arcsin_ arcsinh arcsinh_ arctan arctan_
arctanh arctanh_ as_strided as_strided_ as_strided_scatter cauchy_ chalf cholesky cholesky_inverse
cholesky_solve conj_physical conj_physical_ const_data_ptr copysign copysign_ corrcoef cov cross cummax cummin deg2rad
deg2rad_ dequantize det diagflat diagonal_scatter digamma digamma_ dim_order dsplit eig float_power float_power_ fmax
fmin frexp gcd gcd_ geometric_ geqrf grad_dtype hardshrink hash_tensor heaviside heaviside_ histc histogram hsplit hypot
hypot_ i0 i0_ igamma igamma_ igammac igammac_ index index_reduce index_reduce_ inner int_repr inverse ipu is_conj
is_distributed is_inference is_ipu is_maia is_meta is_mkldnn is_mps is_mtia is_neg is_nested is_nonzero is_quantized
is_same_size is_set_to is_shared is_signed is_vulkan is_xla is_xpu isreal istft kron lcm lcm_ ldexp ldexp_ lgamma
lgamma_ log_normal_ logaddexp2 logcumsumexp logdet lstsq lu lu_solve mH map2_ map_ matrix_exp matrix_power mode
module_load msort mtia mvlgamma mvlgamma_ name nanmedian nanquantile narrow_copy new_empty_strided nextafter nextafter_
nonzero_static orgqr ormqr output_nr pinverse polygamma polygamma_ positive prelu put put_ q_per_channel_axis
q_per_channel_scales q_per_channel_zero_points q_scale q_zero_point qr qscheme rad2deg rad2deg_ record_stream reinforce
renorm renorm_ resize resize_ resize_as resize_as_ resize_as_sparse_ resolve_conj resolve_neg rot90 scatter_reduce
scatter_reduce_ select_scatter set_ share_memory_ signbit sinc sinc_ slice_inverse slice_scatter slogdet smm solve
sparse_resize_ sparse_resize_and_clear_ split_with_sizes sspaddmm stft storage storage_offset storage_type svd swapaxes_
swapdims_ symeig to_mkldnn to_padded_tensor unsafe_chunk unsafe_split unsafe_split_with_sizes untyped_storage vdot
volatile vsplit xpu
"""


def error(owner: str, name: str) -> AttributeError:
    return AttributeError(f"{owner} has no attribute {name!r}; docs/pytorch.md lists what microtorch has of PyTorch")


class Lacking:
    """Stands for an absent attribute of Tensor. An instance's own attribute of that name still wins."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise error(f"{owner.__name__!r} object", self.name)


def mark_absent_methods(tensor_class: type) -> None:
    """Make the names that only PyTorch's Tensor has raise our error."""
    for name in TENSOR_NAMES.split():
        if not any(name in vars(base) for base in tensor_class.__mro__):  # `hasattr` would load what is deferred
            setattr(tensor_class, name, Lacking(name))

    def present_names(self: object) -> list[str]:
        return [name for name in object.__dir__(self) if not isinstance(vars(tensor_class).get(name), Lacking)]

    tensor_class.__dir__ = present_names  # type: ignore[assignment, method-assign]


def publish(*modules: str) -> None:
    """List these modules' public names, for `help`, and make any other name raise our error."""
    for module in modules:

        def absent(name: str, owner: str = f"module {module!r}") -> NoReturn:
            raise error(owner, name)

        names = vars(sys.modules[module])
        names.setdefault("__all__", [name for name in names if not name.startswith("_")])
        names.setdefault("__getattr__", absent)
