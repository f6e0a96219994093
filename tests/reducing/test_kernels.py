"""Folds, line kernels and distances, in any layout and on any threads, against NumPy, SciPy and PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import special
from scipy.spatial import distance

import microtorch
from microtorch.backends import CPU, Backend
from microtorch.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REFERENCE = Backend(np, "cpu", None)
FLOATS = ["float32", "float32", "float64", "bfloat16", "float16"]
INTEGERS = ["bool", "uint8", "int8", "int16", "int32", "int64"]
EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
many = settings(max_examples=60)


def some_shape(rng, least_rank=1):
    """Sides about the widths of vectors, bundles and tiles, with enough elements at times to reach the threads."""
    while True:
        shape = rng.choice([1, 2, 3, 8, 13, 32, 45, 70, 150, 600, 1100, 20_000], rng.integers(least_rank, 5))
        if np.prod(shape, dtype=float) < 150_000:
            return tuple(shape.tolist())


def laid_out(rng, values):
    """The same values with their axes in any order in memory, at times reversed or with gaps."""
    order, steps = rng.permutation(values.ndim), rng.choice([1, 1, 1, 1, 1, -1, 2], values.ndim)
    order = np.sort(order) if rng.random() < 0.4 else order
    whole = np.zeros([values.shape[axis] * abs(steps[axis]) for axis in order], values.dtype)
    view = whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    return view


def drawn(rng, shape, dtype, awkward=False):
    """`awkward` values have ties, zeros, NaN and infinities, or integers up to the ends of their range."""
    if dtype == "bool":
        values = rng.random(shape) < rng.choice([0.001, 0.5, 0.999])
    elif dtype in INTEGERS:
        limits = np.iinfo(dtype)
        low, high = (limits.min, limits.max) if rng.random() < 0.5 else (max(limits.min, -3), 3)
        values = rng.integers(low, high, shape, dtype, endpoint=True)
    else:
        values = rng.normal(size=shape)
        if awkward:
            values = values.round(rng.choice([0, 1, 9]))
            values.flat[rng.integers(values.size, size=3)] = rng.choice([np.nan, np.inf, -np.inf, -0.0], 3)
    values = laid_out(rng, values.astype(dtype))
    return np.broadcast_to(values[:1], shape) if rng.random() < 0.1 else values


def some_axes(rng, rank):
    return tuple(axis for axis in range(rank) if rng.random() < 0.5)


def exact(x):
    return x.astype(float) if x.dtype.name in EPS else x


def by_kernel(name, *arguments):
    """The kernel's results, which must be the same on any threads and when its job runs again."""
    found = []
    for threads in (1, 3):
        microtorch.set_num_threads(threads)
        job = getattr(CPU, name).prepare(*arguments)
        for _ in range(1 + (threads == 1)):
            results = job.run()
            assert results is not None
            found.append([each.tobytes() for each in (results if isinstance(results, tuple) else [results])])
    assert found[0] == found[1] == found[2]
    return results


def assert_close(found, expected, dtype, roundings=8, scale=None):
    """Within some roundings of float32 or float64, or one of a 16-bit float, of the scale or the largest value."""
    assert found.shape == np.shape(expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30) if scale is None else scale
    tolerance = EPS[dtype] * (1 if "16" in dtype else roundings) * scale + (2.0**-24 if dtype == "float16" else 0)
    np.testing.assert_allclose(exact(found), expected, 0, tolerance)


@many
@given(st.sampled_from(FLOATS + INTEGERS), seeds)
def test_extremes_and_counts_are_exact(instruction_set, dtype, rng):
    x = drawn(rng, some_shape(rng), dtype, awkward=True)
    axes, keep = some_axes(rng, x.ndim), bool(rng.integers(2))
    for how, function in {
        "max": np.max,
        "min": np.min,
        "any": np.any,
        "all": np.all,
        "count": np.count_nonzero,
    }.items():
        found = by_kernel("reduce", x, axes, keep, how)
        np.testing.assert_array_equal(exact(found), function(exact(x), axes, keepdims=keep))
        assert found.dtype == REFERENCE.reduce(x, axes, keep, how).dtype
    axis = None if rng.random() < 0.3 else int(rng.integers(x.ndim))
    for largest, find, function in (True, np.argmax, np.max), (False, np.argmin, np.min):
        values, places = by_kernel("extreme", x, tuple(range(x.ndim)) if axis is None else (axis,), keep, largest)
        np.testing.assert_array_equal(places, find(exact(x), axis, keepdims=keep))
        np.testing.assert_array_equal(exact(values), function(exact(x), axis, keepdims=keep))


@given(st.sampled_from(INTEGERS), seeds)
@settings(max_examples=30)
def test_integer_sums_products_and_scans_wrap_round(instruction_set, dtype, rng):
    x = drawn(rng, some_shape(rng), dtype)
    axes, axis = some_axes(rng, x.ndim), int(rng.integers(x.ndim))
    odd = laid_out(rng, x | x.dtype.type(1))  # whose products never become zero
    np.testing.assert_array_equal(by_kernel("reduce", x, axes, False, "sum"), x.sum(axes, np.int64))
    np.testing.assert_array_equal(by_kernel("reduce", odd, axes, False, "prod"), odd.prod(axes, np.int64))
    if dtype != "bool":
        np.testing.assert_array_equal(by_kernel("scan", x, axis, False, False), x.cumsum(axis, dtype))
        np.testing.assert_array_equal(by_kernel("scan", odd, axis, True, False), odd.cumprod(axis, dtype))


@many
@given(st.sampled_from(FLOATS), seeds)
def test_norms_variances_and_sums_of_numbers(instruction_set, dtype, rng):
    x = drawn(rng, some_shape(rng), dtype)
    axes, working = some_axes(rng, x.ndim), "float64" if dtype == "float64" else "float32"
    precise, count = exact(x).astype(np.longdouble), np.prod([x.shape[axis] for axis in axes])
    for order in 1, 2, np.inf, -np.inf, 3:
        expected = abs(precise).max(axes) if order == np.inf else abs(precise).min(axes)
        expected = expected if np.isinf(order) else (abs(precise) ** order).sum(axes) ** (np.longdouble(1) / order)
        assert_close(by_kernel("norm", x, axes, False, order), expected.astype(float), working, 16)
    shifted = laid_out(rng, (exact(x) + rng.choice([0, 1000])).astype(dtype))
    precise = exact(shifted).astype(np.longdouble)
    variance, mean, _ = by_kernel("variance", shifted, axes, True, count, False)
    assert_close(variance, precise.var(axes, keepdims=True).astype(float), working, 16, max(variance.max(), 1e-6))
    assert_close(mean, precise.mean(axes, keepdims=True).astype(float), working, 4, abs(exact(shifted)).max())
    holed = laid_out(rng, np.where(rng.random(x.shape) < 0.2, np.nan, exact(x)).astype(dtype))
    scale = np.abs(exact(x)).sum(axes).max()
    assert_close(by_kernel("reduce", holed, axes, False, "nansum"), np.nansum(exact(holed), axes), dtype, 8, scale)


@many
@given(st.sampled_from(FLOATS), seeds)
def test_scans_products_and_their_gradients(instruction_set, dtype, rng):
    x = drawn(rng, some_shape(rng), dtype)
    axis, grad = int(rng.integers(x.ndim)), drawn(rng, x.shape, dtype)
    roundings = 4 + (x.shape[axis] if dtype == "float64" else 0)
    assert_close(by_kernel("scan", x, axis, False, False), exact(x).cumsum(axis), dtype, roundings)
    backwards = np.flip(np.flip(exact(x), axis).cumsum(axis), axis)
    assert_close(by_kernel("scan", x, axis, False, True), backwards, dtype, roundings)
    factors = np.sign(exact(x)) + exact(x) / (4 * x.shape[axis])
    factors.flat[rng.integers(x.size, size=2)] = 0
    x, one = laid_out(rng, factors.astype(dtype)), grad.take([0], axis)
    assert_close(by_kernel("scan", x, axis, True, False), exact(x).cumprod(axis), dtype, roundings)
    assert_close(by_kernel("reduce", x, (axis,), False, "prod"), exact(x).prod(axis), dtype, roundings)
    for name, seed in ("cumprod_backward", grad), ("prod_backward", one):
        expected = getattr(REFERENCE, name)(exact(seed), exact(x), axis)
        assert_close(by_kernel(name, seed, x, axis), expected, dtype, roundings)


@many
@given(st.sampled_from(FLOATS), seeds)
def test_softmax_and_logsumexp_along_any_axis(instruction_set, dtype, rng):
    scores = exact(drawn(rng, some_shape(rng), dtype)) * 3
    scores.flat[rng.integers(scores.size, size=2)] = rng.choice([-np.inf, -np.inf, np.inf, np.nan, -95], 2)
    x, grad, axis = laid_out(rng, scores.astype(dtype)), drawn(rng, scores.shape, dtype), int(rng.integers(scores.ndim))
    for log in False, True:
        result = by_kernel("softmax", x, axis, log)
        assert_close(result, REFERENCE.softmax(exact(x), axis, log), dtype, 16)
        expected = REFERENCE.softmax_backward(exact(grad), exact(result), axis, log)
        scale = np.abs(exact(grad)).sum(axis).max() if log else np.abs(exact(grad)).max()
        assert_close(by_kernel("softmax_backward", grad, result, axis, log), expected, dtype, 16, scale)
    assert_close(by_kernel("logsumexp", x, axis, False), special.logsumexp(exact(x), axis), dtype)
    expected = REFERENCE.logsumexp_backward(exact(one := grad.take([0], axis)), exact(x), axis)
    assert_close(by_kernel("logsumexp_backward", one, x, axis), expected, dtype, 16)


@many
@given(st.sampled_from(FLOATS + INTEGERS), seeds)
def test_sorting_and_selection_are_stable(instruction_set, dtype, rng):
    x = drawn(rng, some_shape(rng), dtype, awkward=True)
    axis = int(rng.integers(x.ndim))
    length = x.shape[axis]

    def assert_chosen(found, indices):
        np.testing.assert_array_equal(found[1], indices)
        np.testing.assert_array_equal(exact(found[0]), exact(np.take_along_axis(x, indices, axis)))

    for largest in True, False:
        order = REFERENCE.argsort(x, axis, largest)
        for k in {length, min(length, 3), int(rng.integers(length)) // int(rng.choice([1, 20])) + 1}:
            assert_chosen(by_kernel("top", x, axis, k, largest), order.take(range(k), axis))
    rank = int(rng.integers(length))
    assert_chosen(by_kernel("select", x, axis, rank, True, False), order.take([rank], axis))
    assert_chosen(by_kernel("select", x, axis, rank, True, True), REFERENCE.select(x, axis, rank, True, True)[1])


@given(st.sampled_from(FLOATS + INTEGERS[1:]), st.sampled_from([1, 5, 900, 70_000]), seeds)
@settings(max_examples=40)
def test_searching_and_counting(dtype, count, rng):
    x, few = drawn(rng, (count,), dtype, awkward=True), drawn(rng, (2, rng.choice([1, 6, 300])), dtype, awkward=True)
    rows, twice = np.sort(exact(few)).astype(dtype), np.stack([x, x[::-1]])
    for side in "left", "right":
        expected = [np.searchsorted(exact(row), exact(values), side) for row, values in zip(rows, twice)]
        np.testing.assert_array_equal(by_kernel("search", rows[0], x, side == "right"), expected[0])
        np.testing.assert_array_equal(by_kernel("search", rows, twice, side == "right"), expected)
        np.testing.assert_array_equal(REFERENCE.search(rows, twice, side == "right"), expected)
    np.testing.assert_array_equal(by_kernel("isin", x, few), np.isin(exact(x), exact(few)))

    numbers = x[exact(x) == exact(x)]
    found = microtorch.tensor(numbers).unique(return_inverse=True, return_counts=True)
    for ours, expected in zip(found, np.unique(exact(numbers), return_inverse=True, return_counts=True)):
        np.testing.assert_array_equal(exact(ours.numpy()), expected)
    labels, weights = rng.integers(rng.choice([3, 5000]), size=count), rng.random(count)
    np.testing.assert_array_equal(by_kernel("tally", labels, None, 5000), np.bincount(labels, None, 5000))
    np.testing.assert_allclose(by_kernel("tally", labels, weights, 5000), np.bincount(labels, weights, 5000), 1e-12)


def test_a_search_among_many_nans():
    row = np.full(300_000, np.nan, "float32")  # a scan for each value would take a minute
    row[:7] = np.arange(7)
    np.testing.assert_array_equal(by_kernel("search", row, row, False), np.searchsorted(row, row))


def results_and_gradients(library, function, arrays, grad=None):
    variables = [library.from_numpy(array).requires_grad_() for array in arrays]
    result = function(library, *variables)
    seed = library.ones_like(result) if grad is None else library.from_numpy(grad)
    return [each.detach().numpy() for each in (result, *library.autograd.grad(result, variables, seed))]


def assert_as_in_pytorch(torch, function, arrays, grad, dtype, roundings):
    """PyTorch computes in float64. Ours gives the same bits on any threads."""
    found = []
    for threads in (1, 3):
        microtorch.set_num_threads(threads)
        found.append(results_and_gradients(microtorch, function, arrays, grad))
    precise = [np.ascontiguousarray(exact(each)).copy() for each in (*arrays, *([] if grad is None else [grad]))]
    expected = results_and_gradients(torch, function, precise[: len(arrays)], *precise[len(arrays) :])
    for ours, again, theirs in zip(*found, expected):
        assert ours.dtype == dtype and ours.tobytes() == again.tobytes()
        assert_close(ours, theirs, dtype, roundings, np.abs(np.nan_to_num(theirs)).max(initial=roundings > 99) or 1)


@many
@given(st.sampled_from(FLOATS), st.sampled_from(["layer", "rms", "group", "batch", "fixed"]), seeds)
def test_normalisation_in_any_layout(instruction_set, torch, dtype, kind, rng):
    shape = some_shape(rng, 2)
    groups = int(rng.choice([n for n in (1, 2, 5, shape[1]) if shape[1] % n == 0]))
    last = shape[-int(rng.integers(1, 3)) :]
    size = np.prod(last) if kind in ("layer", "rms") else np.prod(shape) / shape[1]
    if (np.prod(shape[1:]) / groups if kind == "group" else size) < 8:  # such groups can be all but constant
        return
    running = rng.normal(size=shape[1]).astype(dtype), rng.uniform(0.5, 2, shape[1]).astype(dtype)

    def function(library, x, weight, bias):
        F = library.nn.functional
        if kind == "fixed":
            return F.batch_norm(x, *[library.tensor(exact(each)).to(x.dtype) for each in running], weight, bias)
        if kind == "rms":
            return F.rms_norm(x, last, weight, 1e-3)
        if kind == "layer":
            return F.layer_norm(x, last, weight, bias)
        if kind == "group":
            return F.group_norm(x, groups, weight, bias)
        return F.batch_norm(x, None, None, weight, bias, True)

    affine = last if kind in ("layer", "rms") else shape[1:2]
    arrays = [laid_out(rng, rng.normal(1, size=each).astype(dtype)) for each in (shape, affine, affine)]
    if kind == "rms":
        arrays, function = arrays[:2], lambda library, x, weight, whole=function: whole(library, x, weight, None)
    assert_as_in_pytorch(torch, function, arrays, laid_out(rng, rng.normal(1, size=shape).astype(dtype)), dtype, 2000)


@many
@given(st.sampled_from(FLOATS), st.sampled_from(["mean", "sum", "none"]), st.sampled_from([None, 0, 0.2]), seeds)
def test_losses_over_classes_in_any_layout(instruction_set, torch, dtype, reduction, smoothing, rng):
    x = drawn(rng, some_shape(rng, 2), dtype)
    labels = rng.integers(-1, x.shape[1], x.shape[:1] + x.shape[2:])
    weight = None if rng.random() < 0.5 else rng.integers(1, 9, x.shape[1]) / 8
    if dtype == "float16" and reduction == "sum":  # which would overflow
        return
    layouts = {microtorch: laid_out(rng, labels), torch: labels}

    def function(library, x):
        target, weights = library.from_numpy(layouts[library]), weight is not None and library.tensor(weight)
        options = {
            "ignore_index": -1,
            "reduction": reduction,
            "weight": None if weight is None else weights.to(x.dtype),
        }
        if smoothing is None:
            return library.nn.functional.nll_loss(x - 8, target, **options)
        return library.nn.functional.cross_entropy(x, target, label_smoothing=smoothing, **options)

    assert_as_in_pytorch(torch, function, [x], None, dtype, 200 if dtype == "float64" else 32)


@given(st.sampled_from(["float32", "float64"]), st.sampled_from([1, 2, 2, np.inf, 1.5]), seeds)
@settings(max_examples=30)
def test_distances_and_their_gradients(instruction_set, torch, dtype, order, rng):
    features, batch = int(rng.choice([1, 2, 9, 40, 45])), [(), (), (2,)][rng.integers(3)]
    a, b = (drawn(rng, (*lead, int(rng.choice([1, 5, 37, 300])), features), dtype) for lead in (batch, ()))
    b = laid_out(rng, np.concatenate([b, a.reshape(-1, features)[:1]]))  # one distance is zero
    grad, mode = (
        drawn(rng, (*batch, a.shape[-2], len(b)), dtype),
        [None, None, "donot_use_mm_for_euclid_dist"][rng.integers(3)],
    )

    def function(library, a, b):
        return library.cdist(a, b, order, mode if library is microtorch else "donot_use_mm_for_euclid_dist")

    assert_as_in_pytorch(torch, function, [a, b], grad, dtype, 100)


@pytest.mark.parametrize(("centre", "spread"), [(1000, 1e-2), (0, 1), (0, 1e-30), (0, 1e30)])
def test_distances_lose_little_to_cancellation_or_range(centre, spread, instruction_set):
    x = np.random.default_rng(0).normal(centre, spread, (60, 20)).astype("float32")
    x[1] = x[0] * np.float32(1.0001)
    a, expected = microtorch.tensor(x, requires_grad=True), distance.cdist(x, x)
    found = microtorch.cdist(a, a.detach(), compute_mode="use_mm_for_euclid_dist")
    np.testing.assert_allclose(found.detach(), expected, 1e-6)
    found.sum().backward()
    directions = np.nan_to_num((exact(x)[:, None] - x) / expected[..., None])
    np.testing.assert_allclose(a.grad, directions.sum(1), 0, 2e-5)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("features", [1024, 1025, 300_000])
def test_distances_of_long_rows_keep_their_digits(order, features, instruction_set):
    x = np.random.default_rng(0).standard_normal((5, features), "float32")
    x[1] = x[0] + np.float32(0.1)
    found = by_kernel("distances", x[None], x[None], order)[0]
    np.testing.assert_allclose(found, distance.cdist(x, x, "minkowski", p=order), 2e-5)


def test_an_unknown_compute_mode_is_refused():
    with pytest.raises(ValueError, match="cdist.*'fast'"):
        microtorch.cdist(microtorch.ones(2, 2), microtorch.ones(2, 2), compute_mode="fast")


def test_threads_with_no_task_get_no_working_space():
    x = microtorch.arange(2e6).view(1, 1, -1)
    microtorch.set_num_threads(1024)  # room for each would come to over 60 GB
    assert F.adaptive_max_pool1d(x, 1).item() == microtorch.cdist(x, x * 0, np.inf).item() == 2e6 - 1


def test_a_loss_may_be_scaled_in_place_before_backward():
    x = microtorch.zeros(2, 4, requires_grad=True)
    loss = F.cross_entropy(x, microtorch.tensor([0, 1]))
    loss /= 2
    loss.backward()
    assert x.grad[0].tolist() == [-3 / 16, 1 / 16, 1 / 16, 1 / 16]


@pytest.mark.parametrize("shape", [(30, 20), (2, 20, 30)])
def test_the_nuclear_norm_of_float32_and_its_gradient(shape):
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    a, (left, values, right) = microtorch.tensor(x, requires_grad=True), np.linalg.svd(exact(x), False)
    found = microtorch.linalg.matrix_norm(a, "nuc")
    found.sum().backward()
    np.testing.assert_allclose(found.detach(), values.sum(-1), 2e-7)
    np.testing.assert_allclose(a.grad, left @ right, 0, 2e-7)


def test_a_matrix_that_is_not_finite_spoils_only_its_own_nuclear_norm():
    x = microtorch.tensor([[[np.nan, 0], [0, 1]], [[-3, 0], [0, 4]]])
    np.testing.assert_allclose(microtorch.linalg.matrix_norm(x, "nuc"), [np.nan, 7])


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: CPU.reduce(x, (2,), False, "max"),
        lambda x: CPU.variance(x, (1, 1), False, 1, False),
        lambda x: CPU.logsumexp_backward(x[:2, :1], x, 1),
        lambda x: CPU.prod_backward(x[:2, :1], x, 1),
        lambda x: CPU.cross_entropy(x, np.array([0, 1, 4]), None, -100, "mean", 0),
        lambda x: CPU.nll_loss(x, np.array([0, 1, -1]), None, -100, "mean"),
        lambda x: CPU.distances(x[None], x[None, :, :3], 2),
    ],
)
def test_kernels_refuse_operands_that_do_not_fit(attempt):
    with pytest.raises((ValueError, IndexError)):
        attempt(np.ones((3, 4), "float32"))
