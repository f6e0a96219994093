"""The error for a name that PyTorch has and we lack."""

import sys
from typing import NoReturn

# A `__getattr__` on Tensor would stop CPython from specialising every attribute access, so its names are listed.
TENSOR_NAMES = """
chalf const_data_ptr dequantize dim_order eig grad_dtype hash_tensor index int_repr ipu is_distributed is_ipu is_maia
is_mtia is_vulkan lstsq map2_ map_ module_load mtia name output_nr prelu q_per_channel_axis
q_per_channel_scales q_per_channel_zero_points q_scale q_zero_point qscheme record_stream reinforce resize resize_as
resize_as_sparse_ slice_inverse smm solve sparse_resize_ sparse_resize_and_clear_ sspaddmm
storage_type symeig to_mkldnn to_padded_tensor unsafe_chunk unsafe_split unsafe_split_with_sizes
volatile xpu
"""


def error(owner: str, name: str) -> AttributeError:
    return AttributeError(f"{owner} has no attribute {name!r}; docs/pytorch.md says what microtorch lacks of PyTorch")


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
