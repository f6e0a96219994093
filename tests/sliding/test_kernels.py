"""The CPU's kernels for convolution and pooling beside the reference backend, in every layout, dtype and scheme."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import microtorch
from microtorch._kernels.sliding import pooling
from microtorch.backends import CPU, Backend
from microtorch.backends.common.sliding import Geometry, Slide, Taps, TapsCache, taps_of
from microtorch.backends.cpu import sliding

REFERENCE = Backend(np, "cpu", None)
DTYPES = [np.float32, np.float32, np.float32, np.float64, np.float16, bfloat16]


def laid_out(rng, array):
    """An array of this shape, as it is or with its channels last, reversed, spaced out or repeated along some axes."""
    axis = rng.integers(array.ndim)
    match rng.integers(8):
        case 0 | 1 if array.ndim > 1:
            return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
        case 2:
            return np.flip(array, axis)
        case 3:
            return array.repeat(2, axis)[(*[slice(None)] * axis, slice(None, None, 2))]
        case 4:
            return np.broadcast_to(array[tuple(slice(rng.choice([1, None])) for _ in array.shape)], array.shape)
    return array


def whole_numbers(rng, shape, dtype):
    """Their products add up exactly in any order, so results must be equal."""
    return laid_out(rng, rng.integers(-2, 3, shape, np.int8).astype(dtype))


def assert_equal(found, expected):
    assert found.dtype == expected.dtype and found.flags.c_contiguous
    np.testing.assert_array_equal(found.astype(float), expected.astype(float), strict=True)


def geometry_of(extents, sizes, strides=1, paddings=0, dilations=1, groups=1):
    settings = zip(extents, *(np.broadcast_to(x, len(extents)).tolist() for x in (sizes, strides, dilations, paddings)))
    slides = tuple(Slide((n + 2 * p - (k - 1) * d - 1) // s + 1, k, s, d, p) for n, k, s, d, p in settings)
    return Geometry(tuple(extents), slides, groups)


def three_products(draw, samples, inputs, outputs, geometry):
    """Each backend method with its arguments. The channels are those of one group."""
    inputs_in_all, outputs_in_all = inputs * geometry.groups, outputs * geometry.groups
    x = draw((samples, inputs_in_all, *geometry.extents))
    weight = draw((outputs_in_all, inputs, *(slide.size for slide in geometry.slides)))
    grad = draw((samples, outputs_in_all, *(slide.windows for slide in geometry.slides)))
    return {
        "convolve": (x, weight, draw((outputs_in_all,)), geometry),
        "convolve_transposed": (grad, weight, draw((inputs_in_all,)), geometry),
        "convolve_weight": (x, grad, geometry),
    }


def check_products(rng, dtype, *problem):
    for name, arguments in three_products(lambda shape: whole_numbers(rng, shape, dtype), *problem).items():
        job, expected = getattr(sliding, name)(*arguments), getattr(REFERENCE, name)(*arguments)
        for _ in range(2):  # a job may be run again
            assert_equal(job.run(), expected)
            job.result[...] = np.nan


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_of_any_geometry_layout_and_dtype(seed, instruction_set):
    rng = np.random.default_rng(seed)
    rank, groups = rng.choice([1, 2, 2, 3]), int(rng.choice([1, 1, 1, 2, 5, 19]))
    sizes, strides, paddings, dilations = (
        rng.choice(choices, rank) for choices in ([1, 2, 3, 3, 5], [1, 1, 2, 3, 5], [0, 1, 3], [1, 1, 1, 2])
    )
    extents = np.maximum((sizes - 1) * dilations + 1 - 2 * paddings, 1) + rng.integers(
        [1500, 40, 9][rank - 1], size=rank
    )
    inputs, outputs = rng.choice([1, 1, 2, 3, 7, 16, 35][: 7 if groups < 5 else 4], 2).tolist()
    geometry = geometry_of(extents.tolist(), sizes, strides, paddings, dilations, groups)
    microtorch.set_num_threads(int(rng.integers(1, 4)))
    check_products(rng, DTYPES[seed % len(DTYPES)], int(rng.integers(1, 5)), inputs, outputs, geometry)


SCHEMES = {  # samples, a group's inputs and outputs, and the geometry
    "Winograd": (9, 16, 40, geometry_of((14, 14), 3, 1, 1)),
    "Winograd, with ragged squares and channels": (2, 19, 17, geometry_of((13, 71), 3, 1, (0, 3))),
    "Winograd, in parts of rows": (1, 17, 16, geometry_of((4, 701), 3, 1, 1)),
    "Winograd, in blocks of outputs": (9, 70, 300, geometry_of((4, 4), 3, 1, 1)),
    "Winograd, in groups": (3, 16, 24, geometry_of((12, 12), 3, 1, 1, 1, 2)),
    "Winograd, in pieces": (2, 18, 16, geometry_of((20, 23), (5, 7), 1, 2)),
    "Winograd, in pieces, with depth": (1, 16, 17, geometry_of((3, 25, 22), (2, 8, 10), 1, (0, 3, 5))),
    "Winograd, with depth": (1, 17, 18, geometry_of((7, 12, 14), (2, 3, 3), (2, 1, 1), 1, (2, 1, 1))),
    "depthwise": (5, 1, 1, geometry_of((40, 37), 3, 1, 1, 1, 21)),
    "depthwise, strided": (5, 1, 1, geometry_of((70, 67), 5, 2, 2, 1, 9)),
    "depthwise, long": (2, 1, 1, geometry_of((3000,), 31, 1, 15, 1, 9)),
    "depthwise, on small planes": (50, 1, 1, geometry_of((5, 5), 3, 1, 1, 1, 21)),
    "few outputs, in parts of planes": (1, 5, 2, geometry_of((70, 1100), (7, 2), (1, 2), (2, 3))),
    "few outputs, dilated": (3, 2, 1, geometry_of((41, 30), (5, 3), (4, 2), 1, (2, 3), 2)),
    "few outputs, on few rows": (2, 3, 2, geometry_of((3, 2500), (2, 70), (1, 2), 1)),
    "taps far apart": (2, 17, 9, geometry_of((33, 35), 3, (2, 1), (36, 12), (36, 12))),
    "taps far apart along a row": (2, 9, 9, geometry_of((4000,), 3, 1, 700, 1200)),
    "one long filter": (2, 1, 1, geometry_of((5000,), 301, 1, 7)),
    "stem": (2, 3, 20, geometry_of((61, 75), 7, 2, 3)),
    "long kernel": (1, 1, 9, geometry_of((9000,), 131, 3)),
    "tall planes, several in a band": (64, 1, 16, geometry_of((1000, 3), (9, 3), (4, 1))),
    "patches": (2, 3, 40, geometry_of((50, 64), 16, 16)),
    "pointwise": (3, 300, 270, geometry_of((7, 9), 1)),
    "pointwise, as a plain product": (3, 20, 30, geometry_of((8, 10), 1)),
    "pointwise, on single pixels": (70, 2, 40, geometry_of((1, 1), 1)),
    "strided, in blocks": (2, 270, 30, geometry_of((21, 20), 3, 2, 1)),
    "bands of nothing but padding": (1, 9, 9, geometry_of((2, 300), 2, (1, 2), (9, 0))),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_is_exact_on_whole_numbers(name, instruction_set):
    check_products(np.random.default_rng(len(name)), np.float32, *SCHEMES[name])


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_rounds_alike_at_any_thread_count(name):
    rng = np.random.default_rng(0)
    for method, arguments in three_products(lambda shape: rng.random(shape, np.float32), *SCHEMES[name]).items():
        results = []
        for threads in (1, 2, 7):
            microtorch.set_num_threads(threads)
            results.append(getattr(CPU, method)(*arguments).tobytes())
        assert len(set(results)) == 1


@pytest.mark.parametrize("name", SCHEMES)
@np.errstate(invalid="ignore")
def test_each_scheme_keeps_an_infinity_to_its_own_sums(name):
    rng = np.random.default_rng(0)
    products = three_products(lambda shape: rng.integers(1, 3, shape).astype(np.float32), *SCHEMES[name])
    for method, arguments in products.items():
        spoilt = arguments[int(method == "convolve_transposed")]  # the input, or the weight for its gradient
        spoilt.flat[rng.integers(spoilt.size, size=3)] = np.inf
        assert_equal(getattr(CPU, method)(*arguments), getattr(REFERENCE, method)(*arguments))


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_pointwise_convolution_of_plain_planes(dtype):
    draw, problem = np.random.default_rng(0).integers, SCHEMES["pointwise, as a plain product"]
    for name, arguments in three_products(lambda shape: draw(-2, 3, shape).astype(dtype), *problem).items():
        assert_equal(getattr(sliding, name)(*arguments).run(), getattr(REFERENCE, name)(*arguments))


def test_convolution_declines_arrays_that_do_not_match_their_geometry():
    for name, (first, second, *rest) in three_products(np.ones, 2, 3, 4, geometry_of((5, 6), 3)).items():
        prepare = getattr(sliding, name)
        assert prepare(first, second, *rest) is not None
        for wrong in (second[1:], second[..., 1:], second[0], second.astype(np.float32)):
            assert prepare(first, wrong, *rest) is None
        assert prepare(first[..., 1:], second, *rest) is None


def pooled_problem(seed):
    """The random numbers, the shape of an input, and a slide for each of its last axes."""
    rng = np.random.default_rng(seed)
    rank = int(rng.choice([1, 2, 2, 3]))
    slides = tuple(
        Slide(
            int(rng.integers(1, [700, 40, 10][rank - 1])), *map(int, rng.integers(1, [5, 4])), 1, int(rng.integers(2))
        )
        for _ in range(rank)
    )
    extents = [max(1, slide.reach - slide.padding + int(rng.integers(-1, 2))) for slide in slides]
    microtorch.set_num_threads(int(rng.integers(1, 4)))
    return rng, (*[2][: rng.integers(2)], int(rng.choice([1, 3, 8, 21])), *extents), slides


@pytest.mark.parametrize("seed", range(60))
def test_max_pooling_of_any_geometry_layout_and_dtype(seed, instruction_set):
    (rng, shape, slides), dtype = pooled_problem(seed), DTYPES[seed % len(DTYPES)]
    shape, slides = (shape[:-1], slides[:-1]) if len(slides) == 3 else (shape, slides)
    slides = tuple(slide._replace(dilation=int(rng.choice([1, 1, 3]))) for slide in slides)
    if seed % 5 == 0:
        slides = tuple(Slide(max(n // 2, 1), 2, 2) for n in shape[-len(slides) :])
    x = laid_out(rng, rng.choice([-np.inf, np.nan, 0, 1, 2], shape, p=[0.5, 0.05, 0.15, 0.15, 0.15]).astype(dtype))
    (values, indices), expected = sliding.max_pool(x, slides, True).run(), REFERENCE.max_pool(x, slides, True)
    assert_equal(values, expected[0])
    assert_equal(sliding.max_pool(x, slides, False).run(), expected[0])
    np.testing.assert_array_equal(indices, expected[1])
    arguments = whole_numbers(rng, values.shape, dtype), indices, shape[-len(slides) :]
    assert_equal(sliding.unpool(*arguments).run(), REFERENCE.unpool(*arguments))


@pytest.mark.parametrize("seed", range(60))
def test_weighted_taps_and_their_transposes_in_any_layout_and_dtype(seed, instruction_set):
    (rng, shape, slides), dtype, axes = pooled_problem(seed), DTYPES[seed % len(DTYPES)], []
    for slide, extent in zip(slides, shape[-len(slides) :]):
        starts = np.minimum(np.arange(slide.windows) * slide.stride // rng.integers(1, 4), extent - 1)
        taps = Taps.of_ones(extent, starts, np.minimum(slide.size, extent - starts))
        if seed % 2:
            axes.append(taps.replaced(divisors=2 ** rng.integers(3, size=slide.windows)))
        else:
            axes.append(taps.replaced(offsets=rng.integers(9, size=slide.windows), weights=rng.integers(-4, 5, 13) / 2))
    x, transposes = whole_numbers(rng, shape, dtype), tuple(taps.transposed for taps in axes)
    y = sliding.weigh_taps(x, tuple(axes)).run()
    assert_equal(y, REFERENCE.weigh_taps(x, tuple(axes)))
    grad = whole_numbers(rng, y.shape, dtype)
    back = sliding.weigh_taps(grad, transposes).run()
    assert_equal(back, REFERENCE.weigh_taps(grad, transposes))
    if y.itemsize > 2:
        assert (y.astype(float) * grad).sum() == (back.astype(float) * x).sum()


@pytest.mark.parametrize(
    "change", [{"extent": 5}, {"gap": 2}, {"weights": np.ones(1)}, {"starts": np.array([-1, 0, 0])}]
)
def test_taps_that_leave_their_arrays_are_refused(change):
    taps = taps_of(Slide(3, 2, 2), 6)
    assert pooling.weigh(np.ones((1, 5)), (pooling.TapTable(taps),)) is None
    with pytest.raises(ValueError, match="do not lie within"):
        pooling.TapTable(taps.replaced(**change))


@pytest.mark.parametrize("size", [3, 7, 11])
def test_the_mean_of_ones_is_exactly_one(size, each_backend):
    x = microtorch.ones(1, 2, 20, 20, device=each_backend)
    assert (microtorch.nn.functional.avg_pool2d(x, size, 1, size // 2, count_include_pad=False) == 1).all()
    assert (microtorch.nn.functional.adaptive_avg_pool2d(x, size) == 1).all()


def test_an_infinity_reaches_only_its_own_means(each_backend):
    x = microtorch.tensor([[1, 1, 1, 1, math.inf, 1, 1]], device=each_backend)
    assert microtorch.nn.functional.adaptive_avg_pool1d(x, 5).tolist() == [[1, 1, math.inf, math.inf, 1]]


def test_the_taps_of_long_axes_do_not_pile_up():
    cache = TapsCache(lambda extent: (taps_of(Slide(1, 2), extent),))
    assert cache[(5,)] is cache[(5,)]
    for extent in range(10**6, 10**6 + 9):
        assert cache[(extent,)][0].extent == extent
    assert len(cache) <= 2
