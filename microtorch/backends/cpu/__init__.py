"""The CPU backend: the reference, with compiled kernels in front wherever they apply.

A module here has a function for each method that it speeds up, with the same name and arguments. That returns a job,
or None to leave the work to the reference: see _kernels/jobs.pyx. A module loads when one of its methods is first used.
"""

from importlib import import_module
from typing import Any

import numpy as np

from microtorch._kernels.jobs import Accelerated
from microtorch.backends.reference import Backend

METHODS = {  # by module
    "elementwise": "_elementwise _scale assign cast check_probabilities sum sum_of update",
    "fourier": "fourier",
    "fused": "coded_linear fused_matmul spread_over_bytes",
    "linalg": "cholesky eig eigh ldl_factor ldl_solve lu_factor lu_solve qr reflectors solve_triangular svd swap_rows",
    "making": "eye full ramp",
    "moving": """address argwhere concatenate contiguous_copy diagonal expand flip gather pad pick put
        repeated_indices reshape scatter scatter_add scatter_reduce splice split stack strided take triangle unbind
        unfold view""",
    "products.dense": "contract gemm matmul",
    "products.linked": "linked_matmul",
    "products.semirings": "_reduce_terms contract_factored",
    "reducing": """cross_entropy cumprod_backward distances distances_backward extreme gradient_sums isin logsumexp
        logsumexp_backward nll_loss norm normalize normalize_backward normalize_by prod_backward reduce runs scan search
        select softmax softmax_backward tally top variance""",
    "sampling": "draw_choices draw_integers draw_reals draw_trials dropout_mask permutation redraw",
    "sequences": "attend attend_backward run_steps run_steps_backward",
    "sliding": "convolve convolve_transposed convolve_weight max_pool unpool weigh_taps",
    "sparse": """_times_dense _transpose masked_product reorder row_numbers row_pointers sampled_product sort_entries
        sparse_multiply sparse_product sparse_solve sparse_union""",
}
# These read their operands as soon as they are called, and give a result. So they cannot be prepared ahead of a run.
AT_ONCE = {
    *["_scale", "argwhere", "check_probabilities", "distances_backward", "fused_matmul", "repeated_indices", "runs"],
    *[name for module in ("fourier", "linalg", "sparse") for name in METHODS[module].split()],
}


class _Method:
    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name

    def __get__(self, backend: "Cpu", owner: type) -> Any:
        if backend is None:
            return self
        prepare = getattr(import_module(f"{__name__}.{self.module}"), self.name)
        return vars(backend).setdefault(self.name, Accelerated(prepare, getattr(super(Cpu, backend), self.name)))


class Cpu(Backend):
    """It gains the methods in the table."""


for _module, _names in METHODS.items():
    for _name in _names.split():
        setattr(Cpu, _name, _Method(_module, _name))
CPU = Cpu(np, "cpu", None)
