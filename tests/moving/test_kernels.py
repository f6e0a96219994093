"""The kernels that view, join, gather and scatter, against NumPy: in any layout, and at any thread count."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import microtorch
from microtorch._kernels.moving import assembling, indexed, masks, views
from microtorch.backends import CPU, Backend
from microtorch.backends.cpu import moving

NUMPY = Backend(np, "cpu", None)
shapes = st.lists(st.sampled_from([0, 1, 2, 3, 17, 70, 130, 700]), min_size=1, max_size=4)
shapes = shapes.filter(lambda shape: np.prod(np.maximum(shape, 1)) < 1e5)
filled_shapes, seeds = shapes.filter(all), st.integers(0, 2**32)
DTYPES = "bool uint8 int16 float16 bfloat16 float32 int32 float64 int64 complex64 complex128"
any_dtype = st.sampled_from(DTYPES.split())


def laid_out(rng, shape, dtype, high=100, repeats=True):
    """Random values, whose axes may lie in any order and step forwards, backwards, by two or not at all."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, -1, 2, 0 if repeats else 1], len(shape))
    if rng.random() < 0.3:
        order, steps = np.arange(len(shape)), np.ones(len(shape), int)
    whole = rng.integers(0, high, [shape[d] * abs(steps[d]) if steps[d] else 1 for d in order])
    whole = (whole if np.dtype(dtype).kind in "iu" else whole % 2 if dtype == "bool" else whole / 7).astype(dtype)
    view = whole.transpose(np.argsort(order))[tuple(slice(None, None, n or 1) for n in steps)]
    return np.broadcast_to(view, shape) if repeats else view


def assert_same(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tobytes() == expected.tobytes()


def assert_job_gives(expected, prepare, *arguments):
    """The kernel itself takes the arguments, and its job can be run again."""
    for threads in (1, 3):
        microtorch.set_num_threads(threads)
        job = prepare(*arguments)
        for _ in range(2):
            assert_same(result := job.run(), expected)
            assert result.flags.owndata
            result[...] = 1


def assert_changes_alike(x, change):
    """`change(backend, x)` does on the kernels what it does in NumPy."""
    before = x.copy()
    change(NUMPY, expected := x.copy())
    for threads in (1, 3):
        microtorch.set_num_threads(threads)
        x[...] = before
        change(CPU, x)
        assert_same(x, expected)


@settings(max_examples=50)
@given(shapes, any_dtype, seeds)
def test_copies_and_joins(instruction_set, shape, dtype, seed):
    rng = np.random.default_rng(seed)
    axis = int(rng.integers(len(shape)))
    parts = [laid_out(rng, (*shape[:axis], n, *shape[axis + 1 :]), dtype) for n in (shape[axis], 1, 0, 5)]
    assert_same(CPU.contiguous_copy(parts[0]), parts[0])
    assert_job_gives(np.concatenate(parts, axis), assembling.concatenate, parts, axis)
    alike = [parts[0], laid_out(rng, shape, dtype)]
    assert_job_gives(np.stack(alike, axis + 1), assembling.stack, axis + 1, *alike)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64", "complex128"])
def test_short_rows_are_copied_filled_reversed_and_interleaved(instruction_set, dtype):
    for n in [*range(1, 19), 31, 33, 64, 67, 257, 300]:
        x = (np.arange(3 * n).reshape(3, n) % 251).astype(dtype)
        for source in x, x[:, ::-1], x[:, :1], x[0, 0], x[:2].T, np.broadcast_to(x[0], (2, n)).T:
            shape = source.shape if source.shape[1:] == (2,) else x.shape
            for gap in (0, 1):
                whole = np.ones((shape[0] + 1, shape[1] + gap), dtype)
                expected = whole.copy()
                expected[:-1, gap:] = source
                CPU.assign(whole[:-1, gap:], np.asarray(source))
                assert_same(whole, expected)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_narrow_elements_are_transposed(instruction_set, dtype):
    x = np.random.default_rng(0).integers(2**16, size=(150, 200)).astype(dtype)
    for part in x, x[:64, :64], x[1:34, 3:70], x[::-1]:
        assert_same(CPU.contiguous_copy(part.T), part.T)


def test_very_many_parts_are_all_copied():
    parts = [np.full(n % 7, n, np.int32) for n in range(20_000)]
    assert_job_gives(np.concatenate(parts), assembling.concatenate, parts, 0)


@given(filled_shapes, any_dtype, seeds)
def test_margins_and_triangles(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    x, margins, one = laid_out(rng, shape, dtype), rng.integers(3, size=(len(shape), 2)), np.ones((), dtype)
    padded = np.pad(x, margins, constant_values=one)
    assert_job_gives(padded, assembling.pad, x, padded.shape, tuple(margins[:, 0]), one)
    assert_job_gives(np.pad(x, margins), assembling.pad, x, padded.shape, tuple(margins[:, 0]))
    runs = tuple(((n - 1, min(n, 2), -1), (0, n, 1), (n // 2, 2, 0))[: rng.integers(1, 4)] for n in shape)
    places = [np.concatenate([start + step * np.arange(count) for start, count, step in along]) for along in runs]
    assert_job_gives(x[np.ix_(*places)], assembling.splice, x, runs)
    assert_same(NUMPY.splice(x, runs), x[np.ix_(*places)])
    assert_job_gives(np.flip(x, axes := tuple(np.flatnonzero(margins[:, 0]))), assembling.flip, x, axes)
    matrices, diagonal = x[None], int(rng.integers(-20, 20))
    assert_job_gives(np.tril(matrices, diagonal), moving.triangle, matrices, diagonal, True)
    assert_job_gives(np.triu(matrices, diagonal), moving.triangle, matrices, diagonal, False)


@given(shapes, seeds)
def test_views_are_numpys(shape, seed):
    rng = np.random.default_rng(seed)
    x, axis = laid_out(rng, (*shape, 4), "int32"), int(rng.integers(len(shape)))
    for new in (x.size,), (*shape, 2, 1, 2), (1, *shape[:-1], 2 * shape[-1], 2), (*x.shape[::-1],):
        try:
            expected = x.reshape(new, copy=False)
        except ValueError:
            assert views.view(x, new) is None
        else:
            assert_same(CPU.view(x, new), expected)
    assert_same(CPU.expand(x, (2, *x.shape)), np.broadcast_to(x, (2, *x.shape)))
    assert_same(CPU.diagonal(x, offset := int(rng.integers(-4, 5)), axis, x.ndim - 1), x.diagonal(offset, axis, -1))
    assert_same(CPU.unfold(x, x.ndim - 1, 2, 2), x.reshape(*shape, 2, 2))
    cut = shape[axis] // 3
    for got, wanted in zip(CPU.split(x, axis, (cut, shape[axis] - cut)), np.split(x, [cut], axis), strict=True):
        assert_same(got, wanted)
        assert not got.flags.writeable
    for got, wanted in zip(CPU.unbind(x, x.ndim - 1), np.unstack(x, axis=-1), strict=True):
        assert_same(got, wanted)


@given(filled_shapes, any_dtype, st.sampled_from(["int32", "int64"]), seeds)
def test_gathers(shape, dtype, index_dtype, seed):
    rng = np.random.default_rng(seed)
    x, axis = laid_out(rng, shape, dtype), int(rng.integers(len(shape)))
    index = laid_out(rng, (2, shape[axis]), index_dtype, 2 * shape[axis]) - shape[axis]
    assert_job_gives(x.take(index, axis), indexed.take, x, axis, index, True)
    places = laid_out(rng, shape, index_dtype, shape[axis])
    assert_job_gives(np.take_along_axis(x, places, axis), indexed.gather, x, axis, places)


@settings(max_examples=200)
@given(filled_shapes, any_dtype, st.booleans(), st.booleans(), seeds)
def test_scatters_take_their_terms_in_order(shape, dtype, slices, adds, seed):
    rng = np.random.default_rng(seed)
    axis, extent = int(rng.integers(len(shape))), int(rng.choice([1, 5, 40]))
    x = laid_out(rng, (*shape[:axis], extent, *shape[axis + 1 :]), dtype, repeats=False)
    index = laid_out(rng, shape[axis : axis + 1] if slices else shape, rng.choice(["int32", "int64"]), extent)
    values = laid_out(rng, shape, dtype)
    assert moving.scatter(x, axis, index, values, False, slices, adds) is not None

    def change(backend, x):  # NumPy assigns in the order of memory, and ours is that of the index
        given = (index, values) if backend is CPU else (index.copy(), values.copy())
        backend.scatter(x, axis, *given, False, slices, adds)

    assert_changes_alike(x, change)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("slices", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_large_sums_of_16_bit_floats_are_rounded_once(instruction_set, dtype, slices, axis):
    rng = np.random.default_rng(0)
    x, values = (rng.normal(size=(301, 1100)).astype(dtype) for _ in range(2))
    index = rng.integers(-9, 9, x.shape[axis] if slices else x.shape)
    assert_changes_alike(x, lambda backend, x: backend.scatter(x, axis, index, values, True, slices, True))


@given(filled_shapes.filter(lambda shape: len(shape) > 1), any_dtype, seeds)
def test_several_indices_and_masks(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    x, axis = laid_out(rng, shape, dtype, repeats=False), int(rng.integers(len(shape) - 1))
    before, mask = (slice(None),) * axis, laid_out(rng, shape[axis : axis + 2], "bool")
    first, last = (rng.integers(-shape[d], shape[d], size) for d, size in [(axis, (3, 1)), (-1, 9)])
    between = (slice(None),) * (len(shape) - axis - 2)
    for indices in (*before, first, *between, last), (*before, mask), (..., x[(0,) * axis] != 0), (*before, first):
        picked = x[indices]
        assert_same(CPU.pick(x, *indices), picked)
        for values, adds in (laid_out(rng, picked.shape, dtype).copy(), True), (np.ones((), dtype), False):
            assert_changes_alike(x, lambda backend, x: backend.put(x, values, indices, adds))  # noqa: B023


@given(shapes, any_dtype, st.sampled_from([0, 0.01, 0.5, 1]), seeds)
def test_where_a_mask_holds(shape, dtype, share, seed):
    rng = np.random.default_rng(seed)
    x = (rng.random(shape[::-1]) < share).astype(dtype).T
    for threads in (1, 3):
        microtorch.set_num_threads(threads)
        assert_same(moving.argwhere(x), np.argwhere(x))
    counts = rng.integers(7, size=shape[0])
    assert_same(masks.repeated_indices(counts), np.arange(shape[0]).repeat(counts))


@pytest.mark.parametrize("width", [1, 3, 8, 40])
def test_slices_that_are_planes_with_gaps(width):
    rng = np.random.default_rng(0)
    x, values = (rng.random((n, 5, 2 * width), np.float32)[..., :width] for n in (50, 3000))
    index = rng.integers(50, size=3000)
    assert_job_gives(x[index], indexed.take, x, 0, index)
    for adds in (False, True):
        assert_changes_alike(x, lambda backend, x: backend.scatter(x, 0, index, values, False, True, adds))  # noqa: B023


def test_any_byte_but_zero_holds():
    assert_same(masks.argwhere(np.arange(256, dtype=np.uint8).view(bool)), np.arange(1, 256)[:, None])


@pytest.mark.parametrize("bad", [300, -301, 2**62, -(2**63)])
@pytest.mark.parametrize("slices", [False, True])
def test_a_job_declines_a_bad_index_whenever_it_comes(bad, slices):
    x, index = np.zeros((300, 300), np.float32), np.zeros(301 if slices else (301, 300), np.int64)
    gathering = (indexed.take if slices else indexed.gather)(x, 0, index, True)
    scattering = indexed.scatter(x, 0, index, np.ones((), np.float32), True, slices, True)
    index.flat[-1] = bad
    assert gathering.run() is None and scattering.run() is None
    assert not x.any()


def test_kernels_decline_arrays_that_do_not_suit():
    x, index, things = np.zeros((3, 4)), np.zeros((3, 5), np.int64), np.zeros((3, 4), object)
    declined = [
        indexed.take(x, 2, index), indexed.take(x, 0, x), indexed.take(things, 0, index), indexed.gather(x, 0, index),
        indexed.scatter(x, 1, index, x, False, False, False), indexed.scatter(x, 0, index[0, :3], x, False, True, True),
        indexed.locate(x, {2: index}, 8, index.copy()), assembling.concatenate([x, x.T], 0), assembling.stack(3, x, x),
        assembling.concatenate([x, index], 1), assembling.pad(x, (3, 4), (0, 1)), assembling.pad(x, (2, 4), (0, 0)),
        assembling.splice(x, (((0, 4, 1),), ((0, 4, 1),))), assembling.splice(x, (((0, 2, -1),), ((0, 4, 1),))),
        views.split(x, 0, (2, 2)), views.expand(x, (3, 5)), views.view(x, (13,)), views.unfold(x, 0, 4, 1),
        masks.triangle(x, 0, True, np.zeros((3, 3))), masks.repeated_indices(np.array([-1])),
    ]  # fmt: skip
    assert declined == [None] * len(declined)


def test_a_destination_that_overlaps_itself_gets_every_term():
    microtorch.set_num_threads(3)
    memory = np.zeros(3000, np.int64)
    windows = np.lib.stride_tricks.sliding_window_view(memory, 1000, writeable=True)
    CPU.scatter(windows, 0, np.arange(2001), np.ones((), np.int64), False, True, True)
    assert_same(memory, np.convolve(np.ones(2001, np.int64), np.ones(1000, np.int64)))


@pytest.mark.parametrize("side", [4, 50])
def test_assigning_through_a_mask_reads_what_the_destination_held_before(side):
    x, odd = microtorch.arange(2 * side**2), microtorch.arange(2 * side**2) % 2 == 1
    x[odd] = x[: side**2]
    assert x[odd].tolist() == list(range(side**2))
    flags = microtorch.ones(side, side, dtype=microtorch.bool)
    flags[flags.t()] = False
    assert not flags.any()
