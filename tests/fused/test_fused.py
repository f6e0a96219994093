"""Fused products against a plain NumPy reference, on every instruction set and in the composed form that CUDA runs."""

import copy
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import microtorch
from fused.fused_reference import (
    BINARY,
    CODES,
    ELTWISE,
    FLOATS,
    INTEGERS,
    broadcastable,
    in_pairs,
    pick,
    random_product,
    rounded,
    tensor,
    values_of,
)  # fmt: skip
from microtorch._kernels import runtime
from microtorch._kernels.fused import lowbit
from microtorch.autograd import gradcheck, gradgradcheck
from microtorch.backends import Backend
from microtorch.backends.cpu import Cpu
from microtorch.fused import Binary, Eltwise, Plan, PRelu, QuantizedTensor, Spec, Sum, matmul, pack

TYPES = [*FLOATS, *CODES]
seeds = given(seed=st.integers(0, 2**32))


@pytest.fixture(params=[*runtime.INSTRUCTION_SETS, "composed"])
def kernels(request, fresh_state, monkeypatch):
    if request.param == "composed":
        monkeypatch.setattr(Cpu, "fused_matmul", Backend.fused_matmul)
    else:
        runtime.set_instruction_set(request.param)
    with np.errstate(all="ignore"):
        yield


def through(values, **options):
    """Take a matrix through the epilogue alone, as the bias of an empty sum."""
    rows, columns = values.shape
    return matmul(values.new_zeros(rows, 0), values.new_zeros(0, columns), values, **options)


@settings(max_examples=150)
@seeds
def test_every_pair_of_types_and_granularity(kernels, seed):
    rng = np.random.default_rng(seed)
    src, weights, product, size = random_product(rng, TYPES, TYPES, rng.uniform(-1, 2, 50))
    bias = rng.standard_normal(broadcastable(rng, product.shape)).astype("f4")
    run = pick(rng, [matmul, lambda *args, **options: Plan(*args, **options)()])
    got = run(src, weights, tensor(bias), dtype="float64")
    precision = 1e-14 if "float64" in f"{src.dtype}{weights.dtype}" else 2e-6
    assert got.shape == product.shape
    assert (abs(values_of(got) - (product + bias)) <= precision * (size + abs(bias))).all()


@settings(max_examples=100)
@seeds
def test_integers_are_exact(kernels, seed):
    src, weights, product, _ = random_product(np.random.default_rng(seed), INTEGERS, INTEGERS)
    got = matmul(src, weights)
    assert got.dtype is microtorch.int32
    assert_array_equal(values_of(got), product, strict=True)


@settings(max_examples=80)
@seeds
def test_integer_chains_are_exact(kernels, seed):
    """An int32 result is finished in float64, where none of these steps rounds."""
    rng = np.random.default_rng(seed)
    src, weights, x, _ = random_product(rng, INTEGERS, INTEGERS)
    bias = rng.integers(-(2**30), 2**30, broadcastable(rng, x.shape))
    old, chain, x = rng.integers(-99, 99, x.shape), [], x + bias
    for _ in range(rng.integers(6)):
        y = rng.integers(-3, 4, broadcastable(rng, x.shape))
        name, key = pick(rng, sorted(set(BINARY) - {"div"})), pick(rng, [("relu", 0.25), ("abs",), ("linear", 0.5, -3)])
        post_op, x = pick(rng, [
            (Binary(name, tensor(y, pick(rng, ["int8", "int64", "float16"]))), BINARY[name](x, y).astype("f8")),
            (Eltwise(*key), ELTWISE[key](x)),
            (PRelu(tensor(y, "f4")), np.where(x < 0, x * y, x)),
            (Sum(0.5, 7), x + (old - 7) / 2),
        ])  # fmt: skip
        chain.append(post_op)
    out = tensor(old, "int32")
    assert matmul(src, weights, tensor(bias, "int32"), post_ops=chain, dst_scale=4, dst_zero_point=-5, out=out) is out
    assert_array_equal(values_of(out), rounded(x / 4 - 5, "int32"))


@settings(max_examples=100)
@seeds
def test_scaled_integers_give_the_same_bits_everywhere(seed):
    rng = np.random.default_rng(seed)
    dynamic = rng.random() < 0.4
    src, weights, _, _ = random_product(rng, FLOATS if dynamic else INTEGERS, INTEGERS, rng.uniform(0.001, 0.1, 50))
    options = {"dtype": pick(rng, ["int8", "uint8", "int4", "int32", "float32"]), "dst_scale": 0.37, "seed": 1}
    options |= {"quantize_src": dynamic, "rounding": pick(rng, ["nearest", "stochastic"]), "post_ops": [PRelu(0.3)]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cpu, "fused_matmul", Backend.fused_matmul)
        composed = values_of(matmul(src, weights, **options))
    for name in runtime.INSTRUCTION_SETS:
        runtime.set_instruction_set(name)
        assert_array_equal(values_of(matmul(src, weights, **options)), composed)


@settings(max_examples=60)
@seeds
def test_float_chains(kernels, seed):
    rng = np.random.default_rng(seed)
    src, weights, x, _ = random_product(rng, ["float64"], ["float64", "float32"])
    chain = []
    for _ in range(rng.integers(1, 8)):
        y = rng.standard_normal(broadcastable(rng, x.shape))
        name, key = pick(rng, BINARY), pick(rng, ELTWISE)
        post_op, x = pick(rng, [
            (Binary(name, tensor(y.T).permute(*range(y.ndim)[::-1]) if y.ndim else float(y)), BINARY[name](x, y) * 1.0),
            (Eltwise(*key), ELTWISE[key](x)),
        ])  # fmt: skip
        chain.append(post_op)
    assert_allclose(values_of(matmul(src, weights, post_ops=chain)), x, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-6), ("float64", 1e-13)])
def test_each_function_over_its_range(kernels, dtype, tolerance):
    sizes = np.concatenate([np.geomspace(1e-40, 1e12, 300), np.arange(0, 30, 0.125), [np.nan]])
    x = np.array([sizes, -sizes], dtype)
    for key, function in ELTWISE.items():
        expected = function(x.astype("f8")).astype(dtype)
        floor = 1e-30 if key[0] in ("elu", "tanh", "log", "mish", "soft_relu") else tolerance
        assert_allclose(values_of(through(tensor(x), post_ops=Eltwise(*key))), expected, tolerance, floor, err_msg=key)
    infinite = np.array([[np.inf, -np.inf]], dtype)
    for key in [("relu",), ("elu", 1.5), ("log",), ("round",), ("soft_relu", 2), ("hardsigmoid",), ("clip", -1, 2.5)]:
        assert_array_equal(values_of(through(tensor(infinite), post_ops=Eltwise(*key))), ELTWISE[key](infinite))
    for name, function in BINARY.items():
        got = through(tensor(x), post_ops=Binary(name, tensor(x[:, ::-1])))
        assert_array_equal(values_of(got), function(x, x[:, ::-1]), err_msg=name)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("name", [*FLOATS[1:], "int32", *CODES])
def test_rounding_to_nearest_and_saturating(kernels, source, name):
    sizes = np.ldexp(np.arange(64, 128) / 64, np.arange(-27, 34)[:, None]).ravel()  # many are ties
    sizes = np.concatenate(
        [sizes, sizes * (1 + 2.0**-8), sizes * (1 + 2.0**-11), [0, 1e-40, 65520, 3.4e38, np.inf, np.nan]]
    )
    x = np.array([sizes, -sizes], "f4")
    assert_array_equal(values_of(through(tensor(x, source), dtype=name)), rounded(x.astype("f8"), name))
    if name in CODES:
        packed = pack(tensor(x, source), name)
        assert_array_equal(values_of(packed.dequantize()), rounded(x.astype("f8"), name))


def test_rounding_happens_once(kernels):
    just_over_a_tie = tensor([[1 + 2.0**-8 + 2.0**-40]])
    assert through(just_over_a_tie, dtype="bfloat16").item() == 1 + 2.0**-7


@pytest.mark.parametrize(
    ("name", "x", "low", "high"),
    [("int8", -2.3, -3, -2), ("uint4", 7.9, 7, 8), ("bfloat16", 257.5, 256, 258), ("float16", 2049.5, 2048, 2050),
     ("float8_e4m3fn", 0.0005, 0, 2**-9), ("float8_e5m2", -4.2, -5, -4), ("float4_e3m0", 5, 4, 8), ("int8", 3, 3, 4)],
)  # fmt: skip
def test_stochastic_rounding_has_no_bias(kernels, name, x, low, high):
    got = values_of(through(microtorch.full((200, 200), float(x)), dtype=name, rounding="stochastic", seed=5))
    assert set(np.unique(got)) <= {low, high}
    assert abs(got.mean() - x) <= 4 * np.sqrt((x - low) * (high - x) / got.size)


def test_dropout(kernels):
    a, b, bias = microtorch.randn(3, 70, 20), microtorch.randn(20, 300), microtorch.randn(300)
    got, mask = matmul(a, b, bias, dropout=0.3, seed=7, post_ops=[Binary("add", 1)])
    assert mask.dtype is microtorch.bool
    assert_allclose(got.numpy(), (a.numpy() @ b.numpy() + bias.numpy()) * mask.numpy() / 0.7 + 1, atol=2e-5)
    kept = mask.numpy().reshape(210, 300) - 0.7
    other = matmul(a, b, dropout=0.3, seed=8)[1].numpy().reshape(210, 300) - 0.7
    for centred in (kept, kept[1:] * kept[:-1], kept[:, 1:] * kept[:, :-1], kept * other):
        assert abs(centred.mean()) < 4 * centred.std() / np.sqrt(centred.size)
    assert matmul(a, b, dropout=0)[1].all() and not matmul(a, b, dropout=1)[0].any()
    microtorch.manual_seed(1)
    first, second = (matmul(a, b, dropout=0.5)[1] for _ in range(2))
    microtorch.manual_seed(1)
    assert matmul(a, b, dropout=0.5)[1].equal(first) and not first.equal(second)


def test_the_composed_form_draws_the_same_mask(monkeypatch):
    a, b = microtorch.randn(2, 5, 3), microtorch.randn(3, 1100)
    mask = matmul(a, b, dropout=0.4, seed=2**64 - 1)[1]
    monkeypatch.setattr(Cpu, "fused_matmul", Backend.fused_matmul)
    assert matmul(a, b, dropout=0.4, seed=2**64 - 1)[1].equal(mask)


@pytest.mark.parametrize("rows", [1, 4, 500])
@pytest.mark.parametrize(("name", "dynamic"), [("float32", False), ("int4", False), ("int8", True)])
def test_large_products_are_right_and_the_same_at_any_thread_count(rows, name, dynamic):
    a, w = microtorch.randn(rows, 1100), microtorch.randn(1050, 1100)
    weights = w if name == "float32" else microtorch.quant.quantize(w, name, 32)
    results = []
    for threads in (1, 3):
        microtorch.set_num_threads(threads)
        results.append(matmul(a, weights.mT, dropout=0.5, seed=3, quantize_src=dynamic))
    assert all(x.equal(y) for x, y in zip(*results))
    expected = a.numpy() @ (w if name == "float32" else weights.dequantize()).numpy().T * 2 * results[0][1].numpy()
    assert np.linalg.norm(results[0][0].numpy() - expected) < (1e-2 if dynamic else 1e-6) * np.linalg.norm(expected)


@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (16, 2)])
def test_one_long_row_of_sums(kernels, batch, threads):
    microtorch.set_num_threads(threads)
    rng = np.random.default_rng(0)
    shapes = (batch, 1, 64), (batch, 2100, 64), (2100,)
    a, w, factor = (microtorch.tensor(rng.integers(-3, 4, shape).astype("f4")) for shape in shapes)
    result = matmul(a, w.mT, post_ops=["relu", Binary("mul", factor)])
    assert_array_equal(result.numpy(), np.maximum(a.numpy() @ w.numpy().mT, 0) * factor.numpy())


def test_no_16_bit_intermediate(kernels):
    assert matmul(tensor([[255, 255]], "uint8"), tensor([[127], [127]], "int8")).item() == 64770
    for a in (tensor([[255] * 64], "uint8"), tensor([[-128] * 64], "int8")):
        for name, b in [("uint8", 255), ("int8", -128), ("int8", 127), ("uint4", 15), ("int4", -8), ("int4", 7)]:
            assert matmul(a, pack(microtorch.full((64, 1), b), name)).item() == 64 * b * a[0, 0].item()


@pytest.mark.parametrize("k", [33025, 33026, 70000])
def test_long_sums_widen(kernels, k):
    a, b = tensor(np.full((2, k), 255), "uint8"), tensor(np.full((k, 3), 255), "uint8")
    assert (values_of(matmul(a, b, dtype="float64")) == k * 255 * 255).all()
    assert (values_of(matmul(a, b)) == min(k * 255 * 255, 2**31 - 1)).all()
    far = QuantizedTensor(a[:, :9], zero_point=-(10**6))
    assert (values_of(matmul(far, b[:9], dtype="float64")) == 9 * 255 * (10**6 + 255)).all()


@pytest.mark.parametrize("name", ["float32", "int8", "int4"])
def test_empty_dimensions(kernels, name):
    def zeros(*shape):
        return microtorch.zeros(shape) if name == "float32" else pack(microtorch.zeros(shape), name)

    bias = tensor([-1, 2, 3], "f4")
    assert matmul(zeros(3, 2, 0), zeros(3, 0, 3)).tolist() == [[[0] * 3] * 2] * 3
    assert matmul(zeros(3, 2, 0), zeros(3, 0, 3), bias, post_ops=["relu", "square"]).tolist() == [[[0, 4, 9]] * 2] * 3
    for a, b in [((0, 4), (4, 3)), ((2, 4), (4, 0)), ((0, 2, 4), (0, 4, 3)), ((0, 2, 4), (4, 3))]:
        assert matmul(zeros(*a), zeros(*b)).shape == Plan(zeros(*a), zeros(*b))().shape == (*a[:-1], b[-1])


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("name", CODES)
def test_every_code_and_no_skipped_zeros(kernels, name, rows):
    codes = np.arange(len(CODES[name]), dtype="u1")[None]
    weights = QuantizedTensor(tensor(in_pairs(codes) if codes.size == 16 else codes), dtype=name)
    assert_array_equal(values_of(weights.dequantize())[0], CODES[name])
    for x in (1.0, 0.0, np.nan):
        assert_array_equal(values_of(matmul(microtorch.full((rows, 1), x), weights))[-1], x * CODES[name])


def test_rounding_the_source(kernels):
    a = microtorch.randn(4, 100)
    a[1], a[2, 40], a[3, :32] = 0, float("inf"), 1e-42
    weights = microtorch.quant.quantize(microtorch.randn(9, 100), "uint4", 32)
    got, x, w = matmul(a, weights.mT, quantize_src=True).numpy(), a.numpy(), weights.dequantize().numpy().T
    steps = np.maximum.reduceat(abs(x), range(0, 100, 32), 1).repeat(32, 1)[:, :100] / 127
    assert_allclose(got[0], (np.rint(x / steps) * steps)[0] @ w, atol=1e-4)
    assert not got[1].any() and np.isnan(got[2]).all() and np.isfinite(got[3]).all()


def test_sum_reads_the_old_destination(kernels):
    a, b, out = tensor([[1, 2]], "int8"), tensor([[3, 0], [4, 1]], "int8"), tensor([[255, 5]], "uint8")
    assert matmul(a, b, post_ops=Sum(2, 1, "int8"), out=out).tolist() == [[11 + 2 * (-1 - 1), 2 + 2 * (5 - 1)]]
    a = tensor([[1, 2], [4, 5]], "f4")
    assert matmul(a, a, post_ops=[Sum(), "square", Sum(-1)], out=a).tolist() == [[99, 194], [780, 1439]]


def test_grouped_destination_scales(kernels):
    x, scale, zero = microtorch.randn(5, 70), microtorch.rand(3, 3) / 20 + 0.01, microtorch.randint(16, (3,))
    got = through(x, dtype="uint8", dst_scale=scale, dst_zero_point=pack(zero, "uint4"), dst_group_size=(2, 32))
    exact = x.numpy() / scale.numpy().repeat(2, 0).repeat(32, 1)[:5, :70] + zero.float().numpy().repeat(32)[:70]
    assert_array_equal(values_of(got), rounded(exact, "uint8"))


def test_sums_of_the_source():
    a = microtorch.randn(2, 7, 5).mT
    _, mask, sums = matmul(a, microtorch.randn(7, 3), dropout=0.5, src_sums=True)
    assert mask.shape == (2, 5, 3)
    assert_allclose(sums.numpy(), a.numpy().sum(-1, keepdims=True), atol=1e-6)
    codes = QuantizedTensor(tensor([[200, 100]], "uint8"), zero_point=3)
    assert matmul(codes, tensor([[1], [1]], "int8"), src_sums=True)[1].tolist() == [[294]]


def test_rank_12_and_32_post_ops(kernels):
    a, b = microtorch.randn(*[2, 1] * 5, 2, 3), microtorch.randn(*[1, 2] * 5, 3, 2)
    got = matmul(a, b, post_ops=[Binary("add", a[..., :2])] * 32, math_mode="bf16", accumulation_mode="any")
    assert_allclose(got.numpy(), a.numpy() @ b.numpy() + 32 * a.numpy()[..., :2], atol=2e-4)


def test_result_types():
    half, byte = microtorch.ones(2, 2).half(), microtorch.ones(2, 2).char()
    assert matmul(half, byte).dtype is microtorch.float16
    assert matmul(half, half.bfloat16()).dtype is microtorch.float32
    assert matmul(byte, byte, byte).dtype is microtorch.int32
    for result in (
        matmul(byte, byte, half),
        matmul(byte, byte, post_ops="tanh"),
        matmul(QuantizedTensor(byte, 0.5), byte),
    ):
        assert result.dtype is microtorch.float32


@pytest.mark.parametrize("rows", [1, 16])
def test_the_full_weight_matrix_never_exists(rows):
    weights = microtorch.quant.quantize(microtorch.randn(1024, 1024), "int4", 32).mT
    a = microtorch.randn(rows, 1024, requires_grad=True)
    tracemalloc.start()
    matmul(a, weights).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2**19 < peak < 2**21  # packed codes, but not half of the floats


# Plans


def test_a_plan_packs_once_and_follows_changes(monkeypatch):
    packings, records = [], lowbit.Records
    monkeypatch.setattr(lowbit, "Records", lambda *args: packings.append(1) or records(*args))
    weights, bias = microtorch.quant.quantize(microtorch.randn(6, 64), "int8", 32), microtorch.randn(6)
    plan = Plan(Spec((..., None, 64)), weights.mT, bias, post_ops=[Binary("add", Spec((..., 6)))])

    def check(plan, *shape):
        a, residual = microtorch.randn(*shape, 64, requires_grad=True), microtorch.randn(*shape, 6)
        got = plan(a, residual)
        assert got.allclose(a @ weights.dequantize().T + bias + residual, atol=1e-4)
        got.sum().backward()

    for shape in [(1,), (9,), (2, 3), (2, 3)]:
        check(plan, *shape)
    assert len(packings) == 1
    for part in (weights.scale, weights.data, bias):
        part.neg_()
        check(plan, 2)
    for other in (copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        check(other, 2)
    for name in runtime.INSTRUCTION_SETS:
        runtime.set_instruction_set(name)
        check(plan, 7)


def test_a_repeated_call_notices_all_that_has_changed():
    weights, bias, a = QuantizedTensor(codes(4, 2), 1.0), microtorch.zeros(2), codes(1, 4)
    plan = Plan(Spec((None, 4), "int8"), weights, bias, post_ops="square")

    def twice(src):
        first, second = plan(src), plan(src)
        assert first.equal(second) and first.requires_grad == second.requires_grad
        return second

    assert [twice(QuantizedTensor(a, None, zero))[0, 0] for zero in (0, 3, 1 - 2**30)] == [16, 64, 2.0**64]
    weights.scale = microtorch.tensor(2.0)
    assert twice(a)[0, 0] == 64
    bias.data += 1
    assert twice(a)[0, 0] == 81
    out = microtorch.zeros(1, 2)
    assert plan(a, out=out) is out
    bias.requires_grad_()
    with microtorch.no_grad():
        assert not twice(a).requires_grad
    twice(a).sum().backward()
    assert bias.grad.tolist() == [18, 18]


def test_like_calls_share_their_validation_but_no_tensor():
    for _ in range(3):
        a, b, bias = microtorch.randn(2, 3), microtorch.randn(3, 4, requires_grad=True), microtorch.randn(4)
        (got := matmul(a, b, bias)).sum().backward()
        assert got.allclose(a @ b + bias, atol=1e-5) and b.grad.allclose(a.sum(0)[:, None].expand(3, 4))
    held = weakref.ref(b)
    del b, got
    assert held() is None


def test_a_plan_with_everything_open():
    plan = Plan(Spec((None, None), "uint8"), Spec((None, None), "int4"), dtype="float32", dst_scale=Spec(()))
    for k in (2, 5):
        a, b = QuantizedTensor(microtorch.ones(1, k).byte(), 3.0), pack(-microtorch.ones(k, 3), "int4")
        assert plan(a, b, microtorch.tensor(2.0)).tolist() == [[-1.5 * k] * 3]


def ones(*shape, dtype="float32"):
    return tensor(np.ones(shape), dtype)


def codes(*shape):
    return ones(*shape, dtype="int8")


A, B = ones(2, 96), ones(96, 4)
PLAN = Plan(Spec((None, 96)), B, post_ops=Binary("mul", Spec((None, 4))))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "src needs 2 axes", lambda: matmul(A[0], B)),
        (ValueError, "K is 96 at axis -1 of src .* 95 at axis -2 of weights", lambda: matmul(A, B[1:])),
        (ValueError, "batch axis -3", lambda: matmul(ones(2, 2, 96), ones(3, 96, 4))),
        (ValueError, "bias .* axis -1", lambda: matmul(A, B, ones(3))),
        (ValueError, "bias .* more axes", lambda: matmul(A, B, ones(1, 1, 4))),
        (ValueError, r"post_ops\[1\].operand .* axis -2", lambda: matmul(A, B, post_ops=["exp", Binary("add", B)])),
        (ValueError, r"post_ops\[0\].weight .* axis -1", lambda: matmul(A, B, post_ops=PRelu(ones(2)))),
        (ValueError, "scale .* axis -2.* groups of 32", lambda: QuantizedTensor(B, ones(2, 4), group_size=(32, 1))),
        (ValueError, "zero_point .* axis -1", lambda: QuantizedTensor(codes(96, 4), None, codes(3))),
        (ValueError, "zero_point is for integers", lambda: QuantizedTensor(B, 1.0, 0)),
        (ValueError, "zero_point must be a whole", lambda: QuantizedTensor(codes(2, 2), 1.0, 0.5)),
        (ValueError, "zero_point is float32", lambda: QuantizedTensor(codes(2, 2), 1.0, ones(1))),
        (ValueError, "group_size", lambda: QuantizedTensor(codes(2, 2), 1.0, group_size=0)),
        (ValueError, "does not hold shape", lambda: QuantizedTensor(codes(2, 2).byte(), dtype="int4", shape=(2, 5))),
        (ValueError, "held in uint8", lambda: QuantizedTensor(B, dtype="int4")),
        (ValueError, "dst_zero_point is for integers", lambda: matmul(A, B, dst_zero_point=1)),
        (ValueError, "dst_scale .* axis -1", lambda: matmul(A, B, dst_scale=ones(3))),
        (ValueError, "needs out", lambda: matmul(A, B, post_ops=Sum())),
        (ValueError, "not the size", lambda: matmul(A, B, post_ops=Sum(dtype="int8"), out=ones(2, 4))),
        (ValueError, "but out is", lambda: matmul(A, B, out=ones(2, 5))),
        (ValueError, "math_mode", lambda: matmul(A, B, math_mode="fast")),
        (ValueError, "dropout", lambda: matmul(A, B, dropout=float("nan"))),
        (ValueError, "seed", lambda: matmul(A, B, dropout=0.5, seed=-1)),
        (ValueError, "'int5'", lambda: matmul(A, B, dtype="int5")),
        (ValueError, "'cosh'", lambda: matmul(A, B, post_ops="cosh")),
        (ValueError, "tanh takes no alpha", lambda: Eltwise("tanh", 2)),
        (ValueError, "alpha <= beta", lambda: Eltwise("clip", 2, 1)),
        (ValueError, "quantize_src rounds floats", lambda: matmul(codes(2, 2), codes(2, 2), quantize_src=True)),
        (ValueError, "K is 5", lambda: Plan(Spec((None, 5)), B)),
        (ValueError, "src .* plan is for 96 at axis -1", lambda: PLAN(ones(2, 5), ones(2, 4))),
        (ValueError, "src .* plan is for rank 2", lambda: PLAN(A[None], ones(2, 4))),
        (ValueError, "src is float64, but the plan", lambda: PLAN(A.double(), ones(2, 4))),
        (ValueError, "operand .* axis -2", lambda: PLAN(A, ones(3, 4))),
        (ValueError, "takes src, post_ops", lambda: PLAN(A)),
        (ValueError, "needs to be given a dtype", lambda: Plan(Spec((1, 1), "int8"), codes(1, 1))(
            QuantizedTensor(codes(1, 1), 0.5))),
        (NotImplementedError, "src has 13 axes", lambda: matmul(A.view(*[1] * 11, 2, 96), B)),
        (NotImplementedError, "more than 32", lambda: matmul(A, B, post_ops=["abs"] * 33)),
        (NotImplementedError, "weights is 'int64'", lambda: matmul(A, B.long())),
        (NotImplementedError, "src is int32", lambda: matmul(A.int(), B)),
        (NotImplementedError, "bias is complex64", lambda: matmul(A, B, ones(4).cfloat())),
        (NotImplementedError, "scale is float64", lambda: QuantizedTensor(B, ones(1).double())),
        (NotImplementedError, "integer weights", lambda: matmul(A, B, quantize_src=True)),
        (NotImplementedError, "32 in src.scale .* 48 in weights.scale", lambda: matmul(
            QuantizedTensor(A, ones(3), group_size=32), QuantizedTensor(B, ones(2, 1), group_size=(48, 1)))),
        (ValueError, "Spec: dtype is 'int5'", lambda: Spec((4,), "int5")),
        (TypeError, "Spec: dtype must be", lambda: Spec((4,), float)),
        (TypeError, "dequantize: dtype", lambda: QuantizedTensor(B, 0.5).dequantize(microtorch.int8)),
        (TypeError, "operand must be a Tensor", lambda: matmul(A, B, post_ops=Binary("add", np.complex64(1j)))),
        (TypeError, "weights must be a Tensor", lambda: matmul(A, B.numpy())),
        (TypeError, "src must be a Tensor", lambda: matmul(Spec((2, 96)), B)),
        (TypeError, "operand must be a Tensor", lambda: matmul(A, B, post_ops=Binary("add", None))),
        (RuntimeError, "out=", lambda: matmul(A.clone().requires_grad_(), B, out=ones(2, 4))),
    ],
)  # fmt: skip
def test_validation(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_a_plan_whose_tensor_changed_shape_is_refused():
    for weights in (ones(8, 4), codes(8, 4)):
        plan = Plan(ones(2, 8), weights)
        plan()
        weights.data = weights[:3]
        with pytest.raises(RuntimeError, match="do not suit"):
            plan()


# Gradients


def doubles(*shapes):
    return [(microtorch.rand(shape, dtype=microtorch.float64) + 0.1).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("step", [*ELTWISE, *BINARY, "prelu"], ids=str)
def test_gradients_of_each_post_op(step):
    def function(a, b, bias, y):
        post_op = Eltwise(*step) if step in ELTWISE else PRelu(y) if step == "prelu" else Binary(step, y)
        centred = [] if step in [("log",), ("sqrt",)] else [Eltwise("linear", 4, -6)]
        return matmul(a, b, bias, post_ops=[*centred, post_op, Binary("mul", y)], dst_scale=2)

    inputs = doubles((2, 2, 3), (3, 2), (2,), (2, 1))
    with microtorch.no_grad():
        unrecorded = function(*inputs)
    assert function(*inputs).allclose(unrecorded, rtol=1e-12, atol=1e-13)
    assert gradcheck(function, inputs) and gradgradcheck(function, inputs)


def test_gradients_through_dropout_and_rounding():
    inputs = doubles((4, 3), (2, 3, 5), (5,))
    assert matmul(*inputs).grad_fn.name() == "FusedMatMul"
    assert gradcheck(lambda *args: matmul(*args, dropout=0.4, seed=1, post_ops="tanh")[0], inputs)
    options = {"dropout": 0.4, "seed": 1, "dtype": "bfloat16", "rounding": "stochastic"}
    recorded, detached = matmul(*inputs, **options), matmul(*(x.detach() for x in inputs), **options)
    assert all(x.equal(y) for x, y in zip(recorded, detached))
    recorded[0].sum().backward()
    assert inputs[2].grad.allclose(recorded[1].double().sum((0, 1)) / 0.6)
    assert not matmul(*inputs, dtype="int8", post_ops="tanh").requires_grad


@settings(max_examples=60)
@seeds
def test_gradients_past_a_quantised_factor(kernels, seed):
    rng = np.random.default_rng(seed)
    src, weights, product, _ = random_product(rng, FLOATS[:2], TYPES[1:], rng.uniform(0.5, 1, 50))
    a = (src.dequantize(src.data.dtype) if isinstance(src, QuantizedTensor) else src).requires_grad_()
    w = weights.dequantize(microtorch.float64) if isinstance(weights, QuantizedTensor) else weights.double()
    upstream = tensor(rng.standard_normal(product.shape)).to(a.dtype)
    (expected,) = microtorch.autograd.grad(a.double() @ w, a, upstream.double())
    (size,) = microtorch.autograd.grad(a.double() @ w.abs(), a, upstream.double().abs())
    for got in (Plan(a, weights)(), matmul(weights.mT, a.mT).mT):
        assert ((microtorch.autograd.grad(got, a, upstream)[0] - expected).abs() <= 2e-6 * size).all()


def test_gradients_reach_scales():
    scale, a = microtorch.rand(2, 3, requires_grad=True), microtorch.randn(4, 40)
    data = microtorch.randint(-9, 9, (40, 3)).char()
    matmul(a, QuantizedTensor(data, scale, group_size=(32, 1))).sum().backward()
    assert_allclose(scale.grad.numpy(), np.add.reduceat(a.numpy().sum(0)[:, None] * data.numpy(), [0, 32]), atol=1e-3)


def test_src_is_rounded_while_scales_are_learned(kernels):
    a = (microtorch.randn(4, 40) * microtorch.logspace(2, -2, 40)).requires_grad_()
    data, scale = microtorch.randint(-9, 9, (40, 3)).char(), microtorch.rand(2, 3, requires_grad=True)
    weights = QuantizedTensor(data, scale, group_size=(32, 1))
    with microtorch.no_grad():
        unrecorded, exact = matmul(a, weights, quantize_src=True), matmul(a, weights)
    recorded, sums = matmul(a, weights, quantize_src=True, src_sums=True)
    assert recorded.allclose(unrecorded, atol=1e-3) and not recorded.allclose(exact, atol=1e-2)
    assert sums.equal(a.sum(-1, True))
    recorded.sum().backward()
    assert a.grad.allclose(weights.dequantize().sum(1).expand(4, 40), atol=1e-5)
    assert (scale * scale.grad).sum(0).allclose(unrecorded.sum(0), atol=1e-2)  # it is linear in the scales


def test_a_gradient_uses_the_scales_and_zero_points_of_its_own_product(kernels):
    a = microtorch.randn(4, 16, requires_grad=True)
    weights = QuantizedTensor(microtorch.randint(9, (16, 3)).char(), microtorch.rand(3), codes(3))
    expected = weights.dequantize().sum(1).expand(4, 16)
    results = matmul(a, weights), Plan(a, weights)(), matmul(weights.mT, a.mT)
    weights.scale *= 2
    weights.zero_point += 1
    for result in results:
        assert microtorch.autograd.grad(result.sum(), a)[0].allclose(expected, atol=1e-5)
