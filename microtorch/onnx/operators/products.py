"""The product operators, with constant weights packed once."""

from collections.abc import Callable
from typing import Any, Literal

from microtorch import contraction, ops
from microtorch.core import dtypes
from microtorch.core.caching import WeightCache
from microtorch.core.tensor import Tensor, describe
from microtorch.fused import Binary, Plan, QuantizedTensor, Spec
from microtorch.onnx.operators.table import OPERATORS, operator

Kept = dict[str, Any] | None


def _plan(kept: Kept, make: Callable[[], Plan], a: Tensor, *constants: Tensor | None) -> Plan:
    """The node's plan, made again if its constants have changed."""
    if kept is None:
        return make()
    return (kept.get("cache") or kept.setdefault("cache", WeightCache())).get(a.dtype, constants, make)


def _is_packable(kept: Kept, a: Tensor, b: Tensor) -> bool:
    return kept is not None and a.ndim >= b.ndim == 2 and a.dtype is b.dtype is dtypes.float32


@operator("MatMul", packed=[1])
def matmul(a: Tensor, b: Tensor, *, kept: Kept) -> Tensor:
    return _plan(kept, lambda: Plan(Spec((..., len(b))), b), a, b)(a) if _is_packable(kept, a, b) else a @ b


@operator("MatMul+Add", packed=[1, 2])
def linear(a: Tensor, b: Tensor, bias: Tensor, *, activation: str | None, kept: Kept) -> Tensor:
    """A layer of a model that does not train: `b` is a matrix, and `bias` has a value for each of its columns."""
    if not _is_packable(kept, a, b):
        return _activated(a @ b + bias, activation)
    return _plan(kept, lambda: Plan(Spec((..., len(b))), b, bias, post_ops=_post_ops(activation)), a, b, bias)(a)


def _activated(x: Tensor, activation: str | None) -> Tensor:
    return x if activation is None else OPERATORS[activation].function(x)


def _post_ops(activation: str | None) -> list[str]:
    return [] if activation is None else [activation.lower()]


@operator("Gemm", packed=[1, 2])
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0,
    transB: int = 0, kept: Kept,
) -> Tensor:  # fmt: skip
    if _is_packable(kept, a, b) and alpha == beta == 1 and (c is None or c.ndim < 2):
        plan = _plan(kept, lambda: Plan(Spec((..., b.size(bool(transB)))), b.T if transB else b, c), a, b, c)
        return plan(a.mT if transA else a)
    return ops.gemm(a, b, c, alpha=alpha, beta=beta, trans_a=bool(transA), trans_b=bool(transB))


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return contraction.einsum(equation, *operands)


@operator("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    result = contraction.contract("mk,mskn->msn", x, contraction.Routed(weights.mT if transB else weights, groups))
    return result if bias is None else result + bias[groups]


def _codes(x: Tensor, scale: Tensor | None, zero_point: Tensor | None, is_left: bool) -> Any:
    """A factor as a matrix. A vector of scales or zero points runs down the left one's rows."""
    if x.dtype.is_floating_point:  # an 8-bit float, whose zero point is zero
        zero_point = None
    if is_left:
        scale, zero_point = _down_rows(scale), _down_rows(zero_point)
    x = x if x.ndim > 1 else x.unsqueeze(0 if is_left else 1)
    return x if scale is None and zero_point is None else QuantizedTensor(x, scale, zero_point)


def _down_rows(values: Tensor | None) -> Tensor | None:
    return values if values is None or values.ndim != 1 else values[:, None]


def _without_vector_axes(result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    result = result.squeeze(-2) if a.ndim == 1 else result
    return result.squeeze(-1) if b.ndim == 1 else result


@operator("MatMulInteger", packed=[1, 3])
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None, *, kept: Kept
) -> Tensor:
    def make() -> Plan:
        return Plan(Spec((..., None), a.dtype), _codes(b, None, b_zero_point, False), dtype=dtypes.int32)

    return _without_vector_axes(_plan(kept, make, a, b, b_zero_point)(_codes(a, None, a_zero_point, True)), a, b)


@operator("MatMulInteger+Mul+Add", packed=[1, 3, 5])
def integer_linear(
    a: Tensor, b: Tensor, a_zero_point: Tensor, b_zero_point: Tensor, scale: Tensor, bias: Tensor, *,
    activation: str | None, kept: Kept,
) -> Tensor:  # fmt: skip
    """`linear` as dynamic quantisation leaves it, with sums that are cast to float32 and scaled."""
    if a.ndim < 2 or scale._shape not in ((), (1,), bias._shape):
        sums = matmul_integer(a, b, a_zero_point, b_zero_point, kept=None)
        return _activated(sums.float() * scale + bias, activation)

    def make() -> Plan:
        steps: list[Any] = [Binary("mul", Spec((...,))), Binary("add", bias), *_post_ops(activation)]
        return Plan(Spec((..., None), a.dtype), _codes(b, None, b_zero_point, False), post_ops=steps, dtype="float32")

    return _plan(kept, make, a, b, b_zero_point, bias)(_codes(a, None, a_zero_point, True), scale)


@operator("QLinearMatMul", frozen=range(8), packed=range(3, 8))
def qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero_point: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor,
    y_scale: Tensor, y_zero_point: Tensor, *, kept: Kept,
) -> Tensor:  # fmt: skip
    def make() -> Plan:
        weights, zero = (
            _codes(b, b_scale, b_zero_point, False),
            None if y_zero_point.is_floating_point() else y_zero_point,
        )
        return Plan(
            Spec((..., None), a.dtype), weights, dtype=y_zero_point.dtype, dst_scale=y_scale, dst_zero_point=zero
        )

    plan = _plan(kept, make, a, b, b_scale, b_zero_point, y_scale, y_zero_point)
    return _without_vector_axes(plan(_codes(a, a_scale, a_zero_point, True)), a, b)


@operator("com.microsoft.MatMulNBits", frozen=[2, 3], packed=[1, 2, 3, 5])
def matmul_n_bits(
    a: Tensor, b: Tensor, scales: Tensor, zero_points: Tensor | None = None, g_idx: None = None,
    bias: Tensor | None = None, *, K: int, N: int, block_size: int, bits: Literal[4, 8] = 4, accuracy_level: int = 0,
    kept: Kept,
) -> Tensor:  # fmt: skip
    """Each row of `b` is one column's codes, padded to whole blocks. Accuracy level 4 permits int8 activations."""

    def make() -> Plan:
        blocks, codes = -(-K // block_size), f"uint{bits}"
        if b.numel() * 8 != N * blocks * block_size * bits or scales.numel() != N * blocks:
            raise ValueError(
                f"{describe(b)} and scales {describe(scales)} do not hold {N} by {K} in blocks of {block_size}"
            )
        data, zero = b.reshape(N, -1)[:, : -(-K * bits // 8)], 2 ** (bits - 1)
        weights: Any
        if zero_points is None or not zero_points.is_floating_point():
            given: Any = zero if zero_points is None else zero_points.reshape(N, -1)
            if zero_points is not None and bits == 4:
                given = QuantizedTensor(given, dtype=codes, shape=(N, blocks))
            weights = QuantizedTensor(
                data, scales.reshape(N, blocks), given, dtype=codes, shape=(N, K), group_size=block_size
            )
            return Plan(Spec((..., K), a.dtype), weights.mT, quantize_src=accuracy_level == 4, bias=bias)
        # The kernels have no fractional zero points, so these weights are widened once.
        shift, factor = (x.reshape(N, blocks).repeat_interleave(block_size, 1)[:, :K] for x in (zero_points, scales))
        weights = (QuantizedTensor(data, dtype=codes, shape=(N, K)).dequantize() - shift) * factor
        return Plan(Spec((..., K), a.dtype), weights.to(a.dtype).T, bias)

    plan = _plan(kept, make, a, b, scales, zero_points, bias)
    return plan(a) if a.ndim > 1 else plan(a[None])[0]
