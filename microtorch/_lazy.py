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
    "contraction",
    "cuda",
    "distributed",
    "fused",
    "linalg",
    "nn",
    "onnx",
    "optim",
    "profiler",
    "quant",
    "random",
    "serialization",
    "sparse",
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
defer("contraction", functions="contract einsum tensordot")
defer("ops.reducing.normalization", functions="cosine_similarity")
defer("serialization", functions="load save")
defer(
    "sparse",
    methods="""ccol_indices coalesce col_indices crow_indices dense_dim indices is_coalesced row_indices sparse_dim
    sparse_mask to_sparse to_sparse_bsc to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr values is_sparse
    is_sparse_csr _as_rows_of _indices _nnz _values _with_values""",
)
defer(
    "sparse.construction",
    functions="""sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor
    sparse_csr_tensor""",
)
defer("sparse.products", functions="spmm")
defer("sparse.solving", "triangular_solve")
