"""The CUDA kernels against the reference backend: through a C++ shim on the host, and on a GPU where there is one."""

import importlib.util
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from cuda_host import FORMULAS, every_kernel

from microtorch.backends import Backend
from microtorch.backends.common.reducing import Grouping
from microtorch.backends.common.sequences import GATE_COUNTS, AttentionOptions, Unrolling
from microtorch.backends.common.sliding import Geometry, Slide, taps_of
from microtorch.backends.cuda import compiling, discovery, sequences, sliding
from microtorch.formulas import arithmetic, sources

REFERENCE = Backend(np, "cpu", None)
TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE)


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    with np.errstate(all="ignore"):
        yield request.getfixturevalue("on_host") if request.param == "host" else discovery.gpu()


def normal(dtype, *shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def assert_close(backend, got, wanted, note=""):
    if wanted is None:
        assert got is None, note
        return
    got = backend.to_host(got)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
    tolerance = TOLERANCE.get(got.dtype.name, 0)
    np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance, err_msg=str(note))


def compare(backend, name, *arguments, view=lambda x: x):
    there = [view(backend.from_host(x)) if isinstance(x, np.ndarray) else x for x in arguments]
    here = [view(x.copy()) if isinstance(x, np.ndarray) else x for x in arguments]
    functions = (getattr(x, name) if isinstance(name, str) else x.elementwise(name) for x in (backend, REFERENCE))
    got, wanted = (function(*given) for function, given in zip(functions, (there, here)))
    for pair in zip(got, wanted) if isinstance(got, tuple) else [(got, wanted)]:
        assert_close(backend, *pair, name)


def test_every_kernel_compiles_for_every_dtype(tmp_path):
    # A formula sees only float or double, so all share one kernel, and each form of Map is compiled with one.
    maps = {kernel.type: kernel for kernel in every_kernel() if kernel.prelude}
    formulas = dict.fromkeys(kernel.prelude for kernel in every_kernel() if kernel.prelude)
    body = "".join(f"*x += f{i}::Formula::of(x); *y += f{i}::Formula::of(y);" for i in range(len(formulas)))
    prelude = "".join(f"namespace f{i} {{ {source} }}" for i, source in enumerate(formulas))
    prelude += f"struct All {{ float *x; double *y; DEVICE void run() const {{ {body} }} }};"
    kernels = [kernel for kernel in every_kernel() if not kernel.prelude]
    kernels += [*maps.values(), compiling.Kernel("All", "2Q", prelude)]
    if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
        assert compiling.compile_for(90, kernels[:1]).startswith(b"\x7fELF")
        assert compiling.compile_for(999, kernels).count(b".entry") == len(kernels)  # PTX, for a GPU yet to come
    elif shutil.which("nvcc"):
        (tmp_path / "all.cu").write_text(compiling.source_of(kernels))
        subprocess.run(["nvcc", "--std=c++17", "-arch=sm_90", "--ptx", "all.cu"], cwd=tmp_path, check=True)
    else:
        pytest.skip('there is no CUDA compiler: pip install ".[nvrtc]"')


def test_arguments_fit_a_launch():
    assert max(kernel.size for kernel in every_kernel()) <= 4096


def test_every_formula_of_real_floats_is_one_kernel():
    unfused = {formula.name for formula in FORMULAS if sources.translate(formula, sources.CUDA) is None}
    assert {name for name in unfused if not name.startswith("bitwise_")} == {"conj"}


@each_dtype
def test_formulas_match_on_ordinary_and_special_values(backend, dtype):
    values = np.array([0, 1, -1, 0.3, -0.7, 2.5, -9, 30, np.inf, -np.inf, np.nan]).astype(dtype)
    for formula in FORMULAS:
        if sources.translate(formula, sources.CUDA):
            count = len(formula.parameters)
            compare(backend, formula, *(np.roll(values, i // 3).reshape(-1, *[1] * (i % 3)) for i in range(count)))


def test_maps_take_numbers_and_any_strides(backend):
    a, b = normal("float32", 5, 4, 3, 70), normal("float32", 5, 1, 3, 70, seed=1)
    for view in (
        lambda x: x,
        lambda x: x.T,
        lambda x: x[::-2, :, 1:, ::3],
        lambda x: x[:0],
        lambda x: x[0, 0, 0, 0, ...],
    ):
        compare(backend, "add_product", a, 2.5, b, view=view)
        compare(backend, "sub", 3, a, view=view)
    compare(
        backend, "add", normal("float32", *[2] * 8), normal("float32", *[2, 1] * 4)
    )  # more axes than a kernel walks
    compare(backend, "add", normal("float32", 3, *[2] * 7), normal("float32", *[1, 2] * 4), view=lambda x: x.T)
    turned = backend.from_host(a).transpose(2, 0, 3, 1)
    assert backend.add(backend.from_host(a[0, :, 0, 0]), turned).strides == turned.strides


def test_a_wider_scalar_does_not_widen_a_map_of_many_axes(backend):
    x, scalar = backend.from_host(np.ones([3] * 8, "float16"))[(slice(2),) * 8], backend.from_host(np.array(0.5))
    assert_close(backend, backend.add(x, scalar), np.full([2] * 8, 1.5, "float16"))


@pytest.mark.parametrize("other", ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16"])
def test_maps_read_operands_of_any_real_dtype(backend, other):
    compare(backend, "mul", normal("float32", 9), np.arange(-4, 5).astype(other))
    compare(backend, "mul", normal("float32", 9), normal("float64"))


def test_fmod_of_integers_is_exact(backend):
    a, b = np.array([2**62 + 1, -(2**62) - 1, -(2**63), 7, 0, -6]), np.array([[10], [-10], [3]])
    assert (
        backend.to_host(backend.elementwise(arithmetic.fmod)(*map(backend.from_host, (a, b)))).tolist()
        == np.fmod(a, b).tolist()
    )


def test_denormals_survive_and_halves_round_to_even(backend):
    tiny = np.full(3, 1e-40, "float32")
    np.testing.assert_array_equal(backend.to_host(backend.add(backend.from_host(tiny), 0.0)), tiny)
    for dtype in ("float16", "bfloat16"):
        a, b = normal(dtype, 2000), normal(dtype, 2000, seed=1)
        got = backend.to_host(backend.add(backend.from_host(a), backend.from_host(b)))
        assert got.tobytes() == REFERENCE.add(a, b).tobytes()


def test_a_result_may_overlap_its_operands(backend):
    host = np.arange(1000.0)
    x = backend.from_host(host)
    backend.add(x[:-1], x[1:], out=x[1:])
    backend.assign(x[1:], x[:-1])
    np.testing.assert_array_equal(backend.to_host(x)[2:], (host[:-1] + host[1:])[:-1])


@each_dtype
@pytest.mark.parametrize(
    "shape, axes",
    [((), ()), ((0, 3), (0,)), ((0, 3), (1,)), ((130, 10), (0,)), ((7, 300), (1,)), ((5, 4, 3, 2), (0, 2)),
     ((40001,), (0,)), ((900, 37), (0,)), ((3, 70, 1), (2,))],
)  # fmt: skip
def test_sums(backend, dtype, shape, axes):
    compare(backend, "sum", normal(dtype, *shape), axes, False)
    compare(backend, "sum", normal(dtype, *shape[::-1]), axes, True, view=lambda x: x.T)


@pytest.mark.parametrize("dtype, wanted", [("float32", None), ("float16", None), ("float32", np.dtype("float64"))])
@pytest.mark.parametrize("rows, axes", [(9, (1,)), (9000, (0, 1))])
def test_sums_of_a_formula(backend, dtype, wanted, rows, axes):
    operands = [normal(dtype, rows, 3), normal(dtype, 3, seed=1)]
    got = backend.sum_of(arithmetic.add_product, [0.5, *map(backend.from_host, operands)], axes, True, 7, wanted)
    assert_close(backend, got, REFERENCE.sum_of(arithmetic.add_product, [0.5, *operands], axes, True, 7, wanted))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "grouping",
    [Grouping((70, 1, 1, 33), 1e-5, False), Grouping((2, 1, 1, 17000), 1e-5, False, centred=False),
     Grouping((3, 2, 4, 5), 1e-2, True), Grouping((9, 2, 1, 1900), 1e-5, True, True),
     Grouping((600, 37, 1, 1), 1e-5, True, True)],
)  # fmt: skip
def test_normalization(backend, dtype, grouping):
    x, grad = normal(dtype, *grouping.shape), (normal("float32", *grouping.shape, seed=1) / 16).astype(dtype)
    weight = normal("float32", np.prod(grouping.affine_shape), seed=2)
    compare(backend, "normalize", x, weight, weight[::-1].astype(dtype), grouping)
    compare(backend, "normalize", x, None, None, grouping)
    compare(backend, "normalize_backward", grad, x, weight, grouping)


@pytest.mark.parametrize("scale, shift", [(1e30, 0), (1e-30, 0), (1, 1e6)])
def test_normalization_keeps_its_digits_and_its_range(backend, scale, shift):
    x = normal("float32", 3, 2, 1, 50) * np.float32(scale) + np.float32(shift)
    x[0, 0, 0, 0], x[1, 0, 0, 9] = np.inf, np.nan
    compare(backend, "normalize", x.reshape(6, 1, 1, 50), None, None, Grouping((6, 1, 1, 50), 0.0, False))


@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("mask", [None, "bool", "float"])
@pytest.mark.parametrize("causal, dropout, most_scores", [(False, 0.0, 1 << 20), (True, 0.3, 1200)])
def test_attention(backend, monkeypatch, dtype, mask, causal, dropout, most_scores):
    monkeypatch.setattr(sequences, "MOST_SCORES", most_scores)
    query, key, value = normal(dtype, 2, 3, 23, 4), normal(dtype, 2, 1, 21, 4, seed=1), normal(dtype, 21, 5, seed=2)
    mask = {None: None, "bool": normal("float32", 3, 23, 21) > 1.5, "float": normal(dtype, 2, 1, 1, 21)}[mask]
    seeds = np.arange(138, dtype="int32").reshape(2, 3, 23, 1) * -7919 if dropout else None
    operands = query, key, value, mask, seeds, AttentionOptions(causal, 0.5, dropout, True)
    compare(backend, "attend", *operands)
    compare(backend, "attend_backward", *operands, *REFERENCE.attend(*operands), normal(dtype, 2, 3, 23, 5), False)


@pytest.mark.parametrize("mode", GATE_COUNTS)
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrent_steps(backend, mode, reverse):
    run, gates = Unrolling(mode, [50, 50, 3, 1], reverse), 6 * GATE_COUNTS[mode]
    weight, state = normal("float64", gates, 6), [normal("float64", 50, 6, seed=seed) for seed in (1, 2)]
    operands = run, weight, normal("float64", gates) if reverse else None, normal("float64", 104, gates), *state
    compare(backend, "run_steps", *operands)
    kept = REFERENCE.run_steps(*operands)[3:]
    compare(backend, "run_steps_backward", run, weight, *kept, normal("float64", 104, 6), None, None)
    compare(backend, "run_steps_backward", run, weight, *kept, None, *state)


SLIDES = [
    ((11,), (Slide(4, 3, 3, 2, 2),)),
    ((6, 7), (Slide(6, 3, 1, 1, 1), Slide(3, 2, 2))),
    ((3, 4, 5), (Slide(2, 2), Slide(3, 3, 2, 1, 2), Slide(1, 5))),
]


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("extents, slides", SLIDES)
@pytest.mark.parametrize("groups, most", [(1, 1 << 20), (2, 1)])
def test_convolution(backend, monkeypatch, dtype, extents, slides, groups, most):
    monkeypatch.setattr(sliding, "MOST_WINDOW_ELEMENTS", most)
    geometry, x = Geometry(extents, slides, groups), normal(dtype, 3, 4, *extents)
    weight = normal(dtype, 6, 4 // groups, *(s.size for s in slides), seed=1)
    grad = (normal("float64", 3, 6, *(s.windows for s in slides), seed=2) / 4).astype(dtype)
    compare(backend, "convolve", x, weight, normal(dtype, 6), geometry)
    compare(backend, "convolve_transposed", grad, weight, normal(dtype, 4), geometry)
    compare(backend, "convolve_weight", x, grad, geometry)


@each_dtype
@pytest.mark.parametrize("extents, slides", SLIDES)
def test_pooling(backend, dtype, extents, slides):
    x = normal(dtype, 2, 30, *extents).round()
    axes = [taps_of(slide, extent) for slide, extent in zip(slides, extents)]
    axes = [taps.replaced(weights=normal("float64", taps.longest), divisors=taps.starts + 1) for taps in axes]
    compare(backend, "weigh_taps", x, tuple(axes))
    x.flat[::7], x.flat[::11] = -np.inf, np.nan
    compare(backend, "max_pool", x, slides, True)
    indices = REFERENCE.max_pool(x, slides, True)[1]
    compare(backend, "unpool", normal(dtype, *indices.shape), indices, extents)


@each_dtype
@pytest.mark.parametrize("limit", [1.0, 1e4])
def test_clipping_more_gradients_than_a_launch_takes(backend, dtype, limit):
    arrays = [normal(dtype, *shape) for shape in [(3, 4), (5000,), (0,), (), *[(2,)] * 55]]
    there = [backend.from_host(x) for x in arrays]
    norms = backend.clip(limit, there[0].T, *there[1:]), REFERENCE.clip(limit, *arrays)
    for pair in [norms, *zip(there, arrays)]:
        assert_close(backend, *pair)


@each_dtype
@pytest.mark.parametrize("shape, axis", [((37, 10), 1), ((2, 700), 1), ((3, 20, 50), 1), ((9, 1), 0), ((0, 3), 1)])
@pytest.mark.parametrize("log", [False, True])
def test_softmax(backend, dtype, shape, axis, log):
    x = normal(dtype, *shape)
    x.flat[:2] = [-np.inf, 300]
    compare(backend, "softmax", x, axis, log)
    compare(backend, "softmax_backward", normal(dtype, *shape), REFERENCE.softmax(x, axis, log), axis, log)


@each_dtype
@pytest.mark.parametrize("rows, classes", [(300, 7), (3, 600), (2, 1)])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_cross_entropy(backend, dtype, rows, classes, reduction):
    labels = np.random.default_rng(0).integers(-1, classes, rows)
    compare(backend, "cross_entropy", normal(dtype, rows, classes), labels, None, -1, reduction, 0.0)
    compare(backend, "cross_entropy", normal(dtype, rows, classes), labels * 0, None, 0, reduction, 0.0)


@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_a_bad_label_gives_nan_and_is_raised_once_at_the_next_wait(backend, label):
    losses, _ = backend.cross_entropy(
        *map(backend.from_host, (normal("float32", 2, 3), np.array([0, label]))), None, -100, "none", 0.0
    )
    with pytest.raises(IndexError, match=f"target {label} is out of bounds for 3 classes"):
        backend.to_host(losses)
    assert np.isnan(backend.to_host(losses)).tolist() == [False, True]


@each_dtype
@pytest.mark.parametrize(
    "name, states, settings",
    [
        ("sgd", 0, (0.1, 0, 0, 0.01, False, True)),
        ("sgd", 1, (0.1, 0.9, 0.2, 0, False, False)),
        ("sgd", 1, (0.1, 0.9, 0, 0.1, True, False)),
        ("adam", 2, (0.1, 0.9, 0.99, 1e-3, 0.1, False, False)),
        ("adam", 3, (0.1, 0.8, 0.999, 1e-8, 0.1, True, True)),
        ("rmsprop", 1, (0.1, 0.9, 1e-3, 0.1, 0, False, True)),
        ("rmsprop", 2, (0.1, 0.9, 1e-3, 0, 0.5, False, False)),
        ("rmsprop", 2, (0.1, 0.9, 1e-3, 0, 0, True, False)),
        ("rmsprop", 3, (0.1, 0.9, 1e-3, 0, 0.5, True, False)),
        ("adagrad", 1, (0.1, 0.2, 1e-3, 0.1, True)),
        ("adadelta", 2, (0.1, 0.9, 1e-3, 0.1, False)),
    ],
)
def test_updates_of_more_parameters_than_a_launch_takes(backend, dtype, name, states, settings):
    shapes = [(5000,), (0,), (), (3, 4), *[(2,)] * 55]
    rows = [[np.asarray(abs(normal(dtype, *shape, seed=i))) for i in range(2 + states)] for shape in shapes]
    for row in rows * (name == "rmsprop"):
        row[2] += 30  # a mean of squares is above the square of the mean
    rows = [row + [np.array(i, "float32")] * (name != "sgd") for i, row in enumerate(rows)]
    there = [[backend.from_host(x) for x in row] for row in rows]
    for each in (rows, there):
        each[3] = [x.T for x in each[3]]
    getattr(backend, name)(there, *settings)
    getattr(REFERENCE, name)(rows, *settings)
    for got, wanted in zip(there, rows):
        for pair in zip(got, wanted):
            assert_close(backend, *pair)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "complex64"])
def test_repeated_indices_add_up_in_every_dtype(backend, dtype):
    total = backend.from_host(np.zeros(2, dtype))
    backend.scatter_add(total, (backend.from_host(np.array([1, 1, 1])),), backend.from_host(np.ones(3, dtype)))
    assert backend.to_host(total).tolist() == np.array([0, 3]).astype(dtype).tolist()


@pytest.mark.parametrize("adds", [False, True])
def test_an_index_into_an_empty_axis_is_refused_before_anything_is_written(backend, adds):
    x, index, values = map(backend.from_host, (np.zeros(0), np.array([0]), np.ones(1)))
    for error, write in [
        (IndexError, lambda: backend.put(x, values, (index,), adds)),
        (IndexError, lambda: backend.scatter(x, 0, index, values, False, True, adds)),
        (ValueError, lambda: backend.scatter(x, 0, index, values, False, False, adds)),
    ]:
        with pytest.raises(error, match="index 0 is out of bounds for a dimension of size 0"):
            write()
        backend.synchronize()  # no second error waits
    backend.put(x, values[:0], (index[:0],), adds)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float16", "float64"])
@pytest.mark.parametrize("how", ["multiply", "maximum", "minimum"])
def test_many_values_meet_at_one_index(backend, dtype, how):
    rng = np.random.default_rng(0)
    x, index = rng.integers(-3, 3, (4, 3)).astype(dtype), rng.integers(3, size=(3, 2000))
    values = rng.choice([1, -1, 2, 0.5 if "float" in dtype else 3], index.shape, p=[0.5, 0.49, 0.005, 0.005]).astype(
        dtype
    )
    if dtype == "float64":
        values[0, 7], values[1, 7] = np.nan, np.pi
    there = backend.from_host(x)
    backend.scatter_reduce(there, 1, backend.from_host(index), backend.from_host(values), how)
    REFERENCE.scatter_reduce(x, 1, index, values, how)
    assert_close(backend, there, x)


@pytest.mark.parametrize("shape", [(5, 4), (1, 5, 1), (4,)])
def test_deterministic_assignment_writes_only_what_numpy_would_keep(backend, monkeypatch, shape):
    rows, columns, values = np.array([0, 1, -2, 1, 0]), np.array([2, 2, 2, 0, 2]), normal("float32", *shape)
    expected = np.zeros((2, 4, 3), "float32")
    x, given = backend.from_host(expected.copy()), backend.from_host(values)
    places = backend.from_host(rows), slice(None), backend.from_host(columns)
    expected[rows, :, columns] = values
    assert_close(backend, backend.last_for_each_place(x, places, given), expected[rows, :, columns])
    monkeypatch.setattr(type(backend), "deterministic", "error")
    backend.put(x, given, places, False)
    assert_close(backend, x, expected)


def test_what_cupy_would_count_in_32_bits_is_refused(backend):
    one = backend.from_host(np.zeros((1, 1), "int64"))
    square, column = backend.expand(one, (2**16, 2**16)), backend.expand(one, (2**16, 1))
    for huge in (
        lambda: backend.scan(square, 1, False, False),
        lambda: backend.take(backend.expand(one, (2, 1, 2**16)), 1, column[:, 0]),
        lambda: backend.matmul(column, column.T),
        lambda: backend.contract(square, column, one),
    ):
        with pytest.raises(NotImplementedError, match="fewer than 2..31 elements, not 4294967296"):
            huge()


def test_draws_follow_their_distributions_and_the_generator(backend):
    source, count = np.random.default_rng(0), 20001
    for dtype in map(np.dtype, ("float32", "float64")):
        for draw, name in ((backend.uniform, "uniform"), (backend.normal, "norm")):
            values = backend.to_host(draw(source, (count,), dtype))
            assert values.dtype == dtype and scipy.stats.kstest(values, name).pvalue > 1e-3
            assert abs(np.corrcoef(values[:-1:2], values[1::2])[0, 1]) < 0.04
    whole = backend.to_host(backend.integers(source, (count,), -3, 4))
    assert scipy.stats.chisquare(np.bincount(whole + 3, minlength=7)).pvalue > 1e-3 and whole.max() == 3
    mask = backend.to_host(backend.dropout_mask(source, (count,), np.dtype("bfloat16"), 0.75)).astype(float)
    assert set(mask) == {0, 4} and abs(mask.mean() - 1) < 0.05
    first, again, other = (
        backend.to_host(backend.permutation(np.random.default_rng(s), 99)).tolist() for s in (1, 1, 2)
    )
    assert first == again != other and sorted(first) == list(range(99))


def test_philox_gives_its_authors_known_answer(backend):
    zero_key = SimpleNamespace(bit_generator=SimpleNamespace(random_raw=lambda: 0))
    words = backend.to_host(backend.integers(zero_key, (2,), -(2**63), 2**63)).view("u8") ^ np.uint64(2**63)
    assert words.view("<u4").tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
