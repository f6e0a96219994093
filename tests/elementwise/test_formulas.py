"""The table of formulas and the chain evaluator, against NumPy in higher precision."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from products.test_gemm import LAYOUTS, REFERENCE, operand, seeds
from reducing.test_sums_and_softmax import at_each_thread_count
from scipy import special

import microtorch as mt
from microtorch._kernels.elementwise import compiled
from microtorch.backends import CPU
from microtorch.backends.common.fused import Finish, plain
from microtorch.backends.cpu.elementwise import chain_of
from microtorch.core.seam import Transform
from microtorch.formulas import TABLE, Formula, activations, arithmetic, elementary
from microtorch.formulas.sources import with_gradients
from microtorch.nn import functional as F
from microtorch.ops.elementwise.primitives import primitive_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
REALS, HALVES = ["float32", "float64"], ["float16", "bfloat16"]
COMPILED = [formula for formula in with_gradients() if formula.name in compiled.NAMES]
EDGES = [0.0, 1e-30, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 20, 88, 89, 104, 700, 710, 745, 1e10, 1e30, 3e38, np.inf]
SPECIAL = np.array([*EDGES, *np.negative(EDGES), np.nan])
UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor log log10 log1p log2 relu round rsqrt
    sgn sigmoid sin sinh sqrt tan tanh trunc"""


def run(backend, name, *operands):
    return backend.elementwise(TABLE[name])(*operands)


def assert_within_units(got, exact, units):
    limits, wanted = np.finfo(got.dtype), exact.astype(got.dtype)
    np.testing.assert_allclose(got, wanted, units * limits.eps, limits.tiny)
    zeros = (wanted == 0) & (got == 0)
    assert (np.signbit(got) == np.signbit(wanted))[zeros].all()


def test_every_formula_of_real_floats_has_a_kernel():
    """Of those in `formulas/`, that is. One that is defined beside its op is interpreted."""
    bodies = {formula.name: (formula.gradient_of or formula).body for formula in with_gradients()}
    lacking = {name for name, body in bodies.items() if not body or "formulas" in body.__module__} - compiled.NAMES
    assert {name for name in lacking if not name.startswith("bitwise_")} == {"conj"}


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("name", UNARY.split())
def test_elementary_functions_are_good_to_a_few_units_everywhere(instruction_set, name, dtype):
    sizes = np.concatenate(
        [np.geomspace(1e-20, 800, 20_000), 1 + np.geomspace(1e-7, 1, 500), 1 - np.geomspace(1e-7, 1, 500)]
    )
    x = np.concatenate([SPECIAL, sizes, -sizes]).astype(dtype)
    got, exact = run(CPU, name, x), run(REFERENCE, name, x.astype(np.longdouble))
    assert_within_units(*((abs(got), abs(exact)) if name == "relu" else (got, exact)), 4)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("name", ["pow", "atan2", "fmod", "remainder", "floor_divide", "copysign"])
def test_functions_of_two_numbers_are_good_to_a_few_units_everywhere(instruction_set, name, dtype):
    rng = np.random.default_rng(0)
    values = np.concatenate([SPECIAL, [0.1, -0.1], rng.normal(0, 10, 150)]).astype(dtype)
    exact = np.float64 if name == "floor_divide" else np.longdouble  # which is defined by rounded steps
    a, b = values[:, None], values
    wanted = run(REFERENCE, name, a.astype(dtype if name == "floor_divide" else exact), b.astype(a.dtype))
    assert_within_units(run(CPU, name, a, b), wanted, {"pow": 1, "atan2": 4}.get(name, 0))


@pytest.mark.parametrize("dtype", REALS)
def test_logarithms_of_whole_powers_are_whole(instruction_set, dtype):
    powers = np.arange(-10, 11)
    assert run(CPU, "log10", (10.0**powers).astype(dtype)).tolist() == powers.tolist()
    assert run(CPU, "log2", (2.0**powers).astype(dtype)).tolist() == powers.tolist()
    assert run(CPU, "pow", 3, np.arange(15).astype(dtype)).tolist() == [3**i for i in range(15)]


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("name", ["erf", "erfc", "erfinv"])
def test_error_functions_are_good_to_a_few_units_everywhere(instruction_set, name, dtype):
    mpmath = pytest.importorskip("mpmath")  # SciPy's erfc is itself a hundred units out in the tail
    sizes = np.concatenate([np.geomspace(1e-20, 27, 100), np.linspace(0, 6, 200), 1 - np.geomspace(1e-16, 1, 100)])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    x = x[(x != 0) & (abs(x) < 1 if name == "erfinv" else True)]
    with mpmath.workdps(30):
        exact = np.array([float(getattr(mpmath, name)(each)) for each in x.tolist()])
    assert_within_units(run(CPU, name, x), exact, 4)
    np.testing.assert_allclose(run(CPU, name, SPECIAL.astype(dtype)), getattr(special, name)(SPECIAL), 1e-6, 1e-37)


def test_gelu_keeps_its_relative_accuracy_in_the_tail(instruction_set):
    x = np.linspace(-12, 12, 20_001, dtype=np.float32)
    error = np.abs(run(CPU, "gelu", x) / (x * special.ndtr(x.astype(np.float64))) - 1)[x != 0]
    assert (error < 1e-7 * (8 + x * x / 2)[x != 0]).all()  # rounding x * x costs what rounding x does


@pytest.mark.parametrize("formula", COMPILED, ids=lambda formula: formula.name)
def test_each_kernel_is_its_formula(instruction_set, formula):
    operands = list(np.random.default_rng(0).uniform(-4, 4, (len(formula.parameters), 203)))
    if formula is elementary.log1p_of_fraction:  # whose kernel holds from 0 to 1
        operands = [abs(operands[0]) / 4]
    operands[: formula.conditions] = [x > 0 for x in operands[: formula.conditions]]
    if formula.conditions < len(operands):
        wanted = REFERENCE.elementwise(formula)(*operands)
        np.testing.assert_allclose(chain_of(formula)(*operands).run(), wanted, 1e-11, 1e-13)


def drawn(rng, formula, shape, dtype, layouts):
    return [operand(rng, shape, dtype, layouts[0])] + [
        0.75 if layout == "number" else operand(rng, shape[-1:] if layout == "row" else shape, dtype, layout)
        for layout in layouts[1 : len(formula.parameters)]
    ]


WOBBLE = Formula("wobble", ["x", "y", "z"], lambda x, y, z: (x * y + 1) * elementary.tanh(z - x) - abs(y) / 3)
some_formulas = st.sampled_from([arithmetic.copy, arithmetic.sub, arithmetic.lt, arithmetic.clamp, WOBBLE])
some_shapes = st.lists(st.sampled_from([0, 1, 2, 3, 17, 40, 70]), max_size=3).map(tuple) | st.sampled_from(
    [(3, 5000), (5000, 3), (70_000,), (2, 3, 2, 700), (300, 2, 3, 2), (600, 600)]
)
some_layouts = st.lists(st.sampled_from([*LAYOUTS, "number", "row"]), min_size=3, max_size=3)


def tolerance_of(dtype):
    return 2 * mt.finfo(getattr(mt, dtype)).eps if dtype in HALVES else 40 * np.finfo(dtype).eps


@settings(max_examples=300)
@given(some_formulas, some_shapes, st.sampled_from(REALS + HALVES), some_layouts, seeds)
def test_chains_take_any_layout_and_float_type_at_any_thread_count(
    instruction_set, formula, shape, dtype, layouts, seed
):
    operands = drawn(np.random.default_rng(seed), formula, shape, dtype, layouts)
    result = at_each_thread_count(lambda: chain_of(formula)(*operands).run())
    expected = REFERENCE.elementwise(formula)(*(np.asarray(x).astype(np.float64) for x in operands))
    assert result.dtype == ("bool" if formula.is_truth else dtype) and result.shape == shape
    np.testing.assert_allclose(result.astype(float), expected, *[tolerance_of(dtype)] * 2)
    out = np.zeros((2, *shape[::-1]), result.dtype, order="C").T
    chain_of(formula)(*operands, out=out[..., 0]).run()
    assert out.tobytes() == np.stack([result, np.zeros_like(result)], -1).tobytes()


@settings(max_examples=300)
@given(some_formulas, some_shapes, st.sampled_from(REALS + HALVES), some_layouts, seeds)
def test_chains_end_in_a_sum_along_any_axes_at_any_thread_count(instruction_set, formula, shape, dtype, layouts, seed):
    rng = np.random.default_rng(seed)
    operands, keep = drawn(rng, formula, shape, dtype, layouts), seed % 2 == 0
    axes = tuple(axis for axis in range(len(shape)) if rng.random() < 0.6)
    result = at_each_thread_count(lambda: CPU.sum_of(formula, operands, axes, keep, 7))
    terms = REFERENCE.elementwise(formula)(*(np.asarray(x).astype(np.float64) for x in operands)) / 7
    wanted = terms.sum(axes, keepdims=keep)
    assert (result.dtype, result.shape) == (dtype, wanted.shape)
    rounding = tolerance_of(dtype) * (abs(wanted) + 1e-3 if dtype in HALVES else 0)
    bound = rounding + tolerance_of("float64" if dtype == "float64" else "float32") * (abs(terms) + 1).sum(
        axes, keepdims=keep
    )
    assert (abs(result.astype(float) - wanted) <= bound).all()


@pytest.mark.parametrize("source", [*REALS, *HALVES, "bool", "uint8", "int8", "int16", "int32", "int64"])
@pytest.mark.parametrize("target", REALS + HALVES)
def test_casts_round_as_numpys_do(instruction_set, source, target):
    rng = np.random.default_rng(0)
    x = (
        np.concatenate([rng.normal(0, 300, 4957), SPECIAL * ("float" in source), [6e-8, 65520]])
        .astype(source)
        .reshape(50, 100)
    )
    for view in (x, x.T, x[::-1, 1::2], np.broadcast_to(x[:, :1], x.shape)):
        np.testing.assert_array_equal(CPU.cast(view, np.dtype(target)).astype(float), view.astype(target).astype(float))


@pytest.mark.parametrize("dtype", ["bool", "int16", "bfloat16", "int32", "int64", "complex128"])
def test_copies_keep_every_bit(instruction_set, dtype):
    x = np.random.default_rng(0).integers(2 if dtype == "bool" else 256, size=(70, 1600), dtype="u1").view(dtype)
    for view in (x, x.T, x[::-1, ::3], x[:, :3], np.broadcast_to(x[:, :1], x.shape)):
        assert CPU.copy(view, out=np.empty(view.shape, dtype)).tobytes() == view.tobytes()


@pytest.mark.parametrize("offset", range(1, 16, 2))
def test_complex_numbers_may_start_at_half_an_element(instruction_set, offset):
    out = np.zeros(1220, "float32")[offset : offset + 1200].view("complex64").reshape(2, 300)
    values = np.broadcast_to(np.array([[1 + 2j], [3 + 4j]], "complex64"), out.shape)
    np.testing.assert_array_equal(CPU.copy(values, out=out), values)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "formula", [arithmetic.neg, arithmetic.div, arithmetic.clamp_min, arithmetic.addcmul], ids=repr
)
def test_cheap_formulas_on_16_bit_floats_round_float32s_results_once(instruction_set, formula, dtype):
    x = np.arange(1 << 16).astype("u2").view(dtype)[:-16].reshape(80, 819)  # every number, and rows with a tail
    for second in (x[::-1], x[7], x[:, 5:6], 0.1, np.array(1e5, "f")):
        operands = [x, second, x[30], 0.3][: len(formula.parameters)]
        wide = CPU.elementwise(formula)(*[each.astype("f") if hasattr(each, "dtype") else each for each in operands])
        np.testing.assert_array_equal(CPU.elementwise(formula)(*operands).astype("f"), wide.astype(dtype).astype("f"))


def test_a_result_may_overlap_its_operands():
    x = np.arange(100_000.0)
    CPU.add(x[:-1], x[1:], out=x[1:])
    assert (x[1:] == np.arange(1, 199_999, 2)).all()


def test_a_job_computes_on_what_its_arrays_hold_when_it_runs():
    x = np.zeros(5, np.float32)
    job = chain_of(elementary.exp)(x)
    assert job.run().tolist() == [1] * 5
    x[:] = -np.inf
    assert job.run().tolist() == [0] * 5


SQUASHED = Formula("squashed", ["x"], lambda x: x / (1 + abs(x)))


@pytest.mark.parametrize("dtype", REALS + HALVES)
def test_a_new_formula_is_one_call_each_way_with_nothing_more_written(dtype, device):
    x, calls = mt.linspace(-3, 3, 50, device=device).to(getattr(mt, dtype)).requires_grad_(), []
    seed = mt.ones_like(x)
    with Transform({}, lambda primitive, *arguments: calls.append(primitive.key) or primitive(*arguments)):
        y = primitive_of(SQUASHED)(x)
        (slope,) = mt.autograd.grad(y, x, seed)
    assert calls == ["Squashed", "SquashedBackward"] and chain_of(SQUASHED.gradient("x").formula) is not None
    exact = x.detach().double().cpu().numpy()
    np.testing.assert_allclose(y.tolist(), exact / (1 + abs(exact)), tolerance_of(dtype))
    np.testing.assert_allclose(slope.tolist(), 1 / (1 + abs(exact)) ** 2, tolerance_of(dtype))


def test_derived_gradients_hold_to_the_fourth_order():
    x = mt.linspace(-2, 2, 6, dtype=mt.float64, requires_grad=True)
    for function in (primitive_of(SQUASHED), F.mish, F.silu, mt.tanh, F.softplus):

        def second(x, function=function):
            (first,) = mt.autograd.grad(function(x).sum(), x, create_graph=True)
            return mt.autograd.grad(first.sum(), x, create_graph=True)[0]

        assert mt.autograd.gradgradcheck(second, (x,))


def test_a_branch_that_is_not_taken_leaks_no_nan_into_a_gradient():
    guarded = Formula("guarded", ["x"], lambda x: arithmetic.where(x > 0, elementary.sqrt(x), x))
    x = mt.tensor([-4.0, 4.0], requires_grad=True)
    primitive_of(guarded)(x).sum().backward()
    assert x.grad.tolist() == [1, 0.25]


@pytest.mark.parametrize("name", ["hardtanh", "relu6", "hardsigmoid", "hardswish", "mish", "selu", "logsigmoid", "glu"])
def test_activations_are_one_call_each_way(name):
    x, seed, calls = mt.randn(4, 6, requires_grad=True), mt.ones(4, 3 if name == "glu" else 6), []
    with Transform({}, lambda primitive, *arguments: calls.append(primitive) or primitive(*arguments)):
        mt.autograd.grad(getattr(F, name)(x), x, seed)
    assert sum(call.formula is not None for call in calls) == (3 if name == "glu" else 2)


@pytest.mark.parametrize(
    "name", ["mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits", "kl_div"]
)
def test_a_mean_loss_makes_nothing_as_large_as_its_input_but_the_gradient(name):
    x, y, large = mt.randn(40, 6, requires_grad=True), mt.rand(40, 6), []

    def note(primitive, *arguments):
        result = primitive(*arguments)
        large.extend([primitive.key] * (result.numel() > 1))
        return result

    with Transform({}, note):
        mt.autograd.grad(getattr(F, name)(x, y, reduction="mean"), x)
    assert len(large) == 1 and "Backward" in large[0]


@pytest.mark.parametrize("name", ["leaky_relu", "selu", "hardtanh", "relu6", "logsigmoid", "mish", "hardswish"])
@pytest.mark.parametrize("dtype", REALS + HALVES)
def test_an_activation_in_the_table_is_a_post_op(name, dtype, device):
    a, b = (mt.randn(shape, device=device).to(getattr(mt, dtype)) for shape in [(9, 5), (5, 70)])
    wanted = getattr(F, name)(a.double() @ b.double())
    np.testing.assert_allclose(
        mt.fused.matmul(a, b, post_ops=name).tolist(), wanted.tolist(), *[tolerance_of(dtype)] * 2
    )


def test_an_epilogue_gives_the_bits_of_the_formula_alone(instruction_set):
    a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(9, 5), (5, 70)])

    def product(*steps):
        finish = Finish((9, 70), plain(a).format, list(steps), [None] * len(steps))
        return CPU.fused_matmul(plain(a), plain(b), finish, False)[0]

    assert product((activations.mish, 0, 0)).tobytes() == run(CPU, "mish", product()).tobytes()
