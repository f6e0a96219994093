"""Autocast's table: the precision that each operation runs in. Those that it does not name keep their operands'."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.seam import Operation
from microtorch.core.tensor import Tensor

CASTABLE = (dtypes.float16, dtypes.bfloat16, dtypes.float32)

IN_16_BITS = """MatMul Gemm ActivatedGemm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu
    scaled_dot_product_attention tensordot vecdot"""
IN_FLOAT32 = """Prod binary_cross_entropy binary_cross_entropy_with_logits cdist cross_entropy huber_loss kl_div l1_loss
    mse_loss nll_loss polar quantile rnn rnn_cell rnn_weights smooth_l1_loss trace triangular_solve view_as_complex
    cosine_embedding_loss ctc_loss grid_sample hinge_embedding_loss margin_ranking_loss multi_margin_loss
    multilabel_margin_loss nanquantile poisson_nll_loss soft_margin_loss triplet_margin_loss"""
IN_FLOAT32_ON_THE_CPU = """adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d fractional_max_pool2d
    fractional_max_pool3d lp_pool3d max_pool3d max_unpool1d max_unpool2d max_unpool3d"""
IN_FLOAT32_ON_A_GPU = """Acos Asin Cosh Cube Cumprod Cumsum Erfinv Exp Expm1 FirstPower FourthPower HalfPower Inverse
    InverseHalfPower InverseSquare Log Log10 Log1p Log2 Logsigmoid Nansum
    Pow Rsqrt Sinh Softmax Softplus Square Sum Tan"""
IN_THE_WIDEST = "addmv bilinear dot index_copy sampled_addmm sparse.mm"


class _State(threading.local):
    def __init__(self) -> None:
        self.dtypes = {"cpu": dtypes.bfloat16, "cuda": dtypes.float16}
        self.enabled: frozenset[str] = frozenset()  # kinds of device
        self.blocks: list[Any] = []


state = _State()


def converted(value: Any, lower: bool) -> Any:
    """A tensor, or each of several, in autocast's dtype or in float32, if autocast is on for its device."""
    if isinstance(value, tuple | list) and any(isinstance(x, Tensor) for x in value):
        return getattr(value, "_make", type(value))([converted(x, lower) for x in value])
    if not isinstance(value, Tensor) or value.dtype not in CASTABLE:
        return value
    kind = value._backend.kind
    return value.to(state.dtypes[kind] if lower else dtypes.float32) if kind in state.enabled else value


def _converting(lower: bool) -> Callable[..., Any]:
    def rule(operation: Operation, /, *args: Any, **kwargs: Any) -> Any:
        return operation(*[converted(x, lower) for x in args], **{k: converted(x, lower) for k, x in kwargs.items()})

    return rule


_lowered, _raised = _converting(True), _converting(False)


def _raised_on_a_gpu(operation: Operation, /, *args: Any) -> Any:
    return _raised(operation, *args) if any(isinstance(x, Tensor) and x.is_cuda for x in args) else operation(*args)


def _unlowered(operation: Operation, kinds: set[str], /, *args: Any, **kwargs: Any) -> Any:
    enabled, state.enabled = state.enabled, state.enabled - kinds
    try:
        return operation(*args, **kwargs)
    finally:
        state.enabled = enabled


def _raised_on_the_cpu(operation: Operation, input: Any, *args: Any, **kwargs: Any) -> Any:
    return operation(converted(input, False) if getattr(input, "is_cpu", False) else input, *args, **kwargs)


def _widest(operation: Operation, /, *args: Any, **kwargs: Any) -> Any:
    """Mixed operands become float32. On the CPU, as in PyTorch, the products inside are not lowered either."""
    mixed = len({x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.dtype in CASTABLE}) > 1
    unlowered = partial(_unlowered, operation, {"cpu"})
    return _raised(unlowered, *args, **kwargs) if mixed else unlowered(*args, **kwargs)


def _precise(operation: Operation, /, *args: Any, **kwargs: Any) -> Any:
    return _raised(partial(_unlowered, operation, {"cpu", "cuda"}), *args, **kwargs)


def _mv(operation: Operation, input: Tensor, vec: Tensor) -> Tensor:
    return operation(input, vec) if input.layout is layout.sparse_coo else _widest(operation, input, vec)


def _pad(operation: Operation, input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    raises = (
        isinstance(input, Tensor) and input.is_cpu and (mode == "replicate" or (mode == "reflect" and len(pad) < 6))
    )
    return operation(converted(input, False) if raises else input, pad, mode, value)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(IN_16_BITS.split(), _lowered),
    **dict.fromkeys(IN_FLOAT32.split(), _raised),
    **dict.fromkeys(IN_FLOAT32_ON_A_GPU.split(), _raised_on_a_gpu),
    **dict.fromkeys(IN_FLOAT32_ON_THE_CPU.split(), _raised_on_the_cpu),
    **dict.fromkeys(IN_THE_WIDEST.split(), _widest),
    "mv": _mv,
    "pad": _pad,
    "precise": _precise,
}
