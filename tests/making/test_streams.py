"""A seed gives the numbers that NumPy's own generator does, and leaves the same state."""

import threading

import numpy as np
import pytest

import microtorch
from microtorch.backends import CPU, Backend

REFERENCE = Backend(np, "cpu", None)  # which calls NumPy's Generator
F16, BF16, F32, F64 = FLOATS = [getattr(microtorch, name)._numpy for name in ("half", "bfloat16", "float", "double")]
BOOL, I8, I32, I64 = map(np.dtype, (bool, np.int8, np.int32, np.int64))
COUNTS = [0, 1, 2, 3, 1, 1023, 1024, 1025, 2048, 7, 50_001]  # odd ones leave half a word waiting
BOUNDS = [(5, 6), (-3, 7), (0, 3 << 30), (-(2**31), 2**31), (0, 2**32 + 1), (-(2**63), 2**62), (-(2**63), 2**63)]


def chances(count, dtype):
    return np.linspace(0, 1, count).astype(dtype)


def weights(shape, dtype):
    return np.maximum(np.random.default_rng(0).normal(size=shape), 0).astype(dtype)


def redrawn(backend, source, count, dtype, arguments):
    backend.redraw(array := np.empty(count, dtype), source, *arguments)
    return array


DRAWS = {
    **{
        f"{'uniform' if uniform else 'normal'} {dtype}": lambda on, s, n, dtype=dtype, uniform=uniform: on.draw_reals(
            dtype, (n,), s, uniform
        )
        for dtype in [*FLOATS, np.dtype(np.complex64)]
        for uniform in (False, True)
    },
    **{
        f"again {arguments} {dtype}": lambda on, s, n, x=(dtype, arguments): redrawn(on, s, n, *x)
        for dtype in FLOATS
        for arguments in [("uniform", 0.3, -1.7), ("normal", 0.3, -1.7), ("integers", -9, 999), ("trials", 0.2, 0)]
    },
    **{
        f"choices {dtype} {shape}": lambda on, s, n, x=(shape, dtype): on.draw_choices(weights(*x), s, n % 1100)
        for dtype, shape in zip(FLOATS, [(1,), (3, 7), (40, 1501), (5000,)])
    },
    **{f"integers {ends}": lambda on, s, n, ends=ends: on.draw_integers(I64, (n,), s, *ends) for ends in BOUNDS},
    **{
        f"integers {dtype}": lambda on, s, n, dtype=dtype, ends=ends: on.draw_integers(dtype, (n,), s, *ends)
        for dtype, ends in [(BOOL, (0, 2)), (I8, (-128, 100)), (I32, (-9, 2**31)), (F32, (0, 9))]
    },
    "permutation": lambda on, s, n: on.permutation(s, n),
    **{f"mask {dtype}": lambda on, s, n, dtype=dtype: on.dropout_mask(s, (n,), dtype, 0.1) for dtype in FLOATS},
    **{f"trials {x}": lambda on, s, n, x=x: on.draw_trials(x, (n,), s, 0.3) for x in [*FLOATS, BOOL, I64]},
    **{f"uneven trials {x}": lambda on, s, n, x=x: on.draw_trials(x, (n,), s, chances(n, x)) for x in FLOATS},
}


def pair(seed):
    return [np.random.Generator(np.random.SFC64(seed)) for _ in range(2)]


@pytest.mark.parametrize("name", DRAWS)
def test_numbers_and_state_equal_numpys(instruction_set, name):
    ours, theirs = pair(len(name))
    for count in COUNTS:
        got, wanted = DRAWS[name](CPU, ours, count), DRAWS[name](REFERENCE, theirs, count)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape) and got.tobytes() == wanted.tobytes()
        assert str(ours.bit_generator.state) == str(theirs.bit_generator.state)
        if count == 3:
            assert ours.random(dtype=F32) == theirs.random(dtype=F32)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_the_rare_steps_of_normal_numbers_equal_numpys(dtype):
    """Short draws often need words past their block, and long ones reach the tails."""
    ours, theirs = pair(1)
    got = np.concatenate([CPU.draw_reals.prepare(dtype, (n,), ours, False).run() for n in [1, 2] * 2000 + [1 << 20]])
    assert got.tobytes() == theirs.standard_normal(len(got), dtype).tobytes()
    assert str(ours.bit_generator.state) == str(theirs.bit_generator.state)


@pytest.mark.parametrize(("dtype", "low", "high"), [(BF16, 257, 1000), (F16, -4099, 5000), (F32, 2**25, 2**25 + 64)])
def test_integers_do_not_round_out_of_their_range(dtype, low, high):
    got = CPU.draw_integers(dtype, (50_000,), pair(0)[0], low, high).astype(F64)
    assert low <= got.min() and got.max() < high


def test_choices_invert_the_running_shares():
    (ours, theirs), given = pair(5), weights((777,), F64)
    wanted = np.searchsorted(given.cumsum() / given.cumsum()[-1], theirs.random(5000), "right")
    assert CPU.draw_choices(given, ours, 5000).tolist() == wanted.tolist()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exponential_numbers_are_logarithms_of_uniform_ones(instruction_set, dtype):
    ours, theirs = pair(6)
    wanted = (-np.log(theirs.random(3001)) / 3).astype(dtype).astype(F64)
    np.testing.assert_allclose(redrawn(CPU, ours, 3001, dtype, ("exponential", 3.0, 0)).astype(F64), wanted, 1e-15)
    assert str(ours.bit_generator.state) == str(theirs.bit_generator.state)


@pytest.mark.parametrize("wrong", [-1, np.nan, np.inf])
def test_a_wrong_weight_leaves_the_generator_as_it_was(wrong):
    given, before = microtorch.ones(300, 200), microtorch.get_rng_state()
    given[-1, 3] = wrong
    with pytest.raises(RuntimeError, match=r"multinomial.*inf, nan"):
        given.multinomial(4, True)
    assert microtorch.get_rng_state().equal(before)


@pytest.mark.parametrize(("dtype", "ends"), [(BOOL, (0, 3)), (I8, (-129, 0)), (I8, (0, 129)), (I64, (2, 2))], ids=str)
def test_integers_must_fit_their_dtype(dtype, ends):
    with pytest.raises(RuntimeError, match=f"random_: cannot draw {dtype} numbers from {ends[0]} up to {ends[1]}"):
        microtorch.from_numpy(np.zeros(3, dtype)).random_(*ends)


def test_each_run_of_a_job_draws_afresh():
    ours, theirs = pair(2)
    job = CPU.draw_reals.prepare(F32, (5,), ours, True)
    assert [job.run().tolist() for _ in range(3)] == theirs.random((3, 5), F32).tolist()


def test_other_generators_are_left_to_numpy():
    assert CPU.permutation(np.random.default_rng(0), 9).tolist() == np.random.default_rng(0).permutation(9).tolist()


def test_threads_share_a_stream_without_repeating_it():
    generator, found = microtorch.Generator().manual_seed(3), []

    def draw():
        found.extend(microtorch.rand(50_000, dtype=float, generator=generator).numpy() for _ in range(10))

    threads = [threading.Thread(target=draw) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert {x.tobytes() for x in found} == {x.tobytes() for x in pair(3)[0].random((30, 50_000))}


@pytest.mark.parametrize("p", [1.5, microtorch.tensor([0.5, 1.5]), microtorch.tensor([0.5, np.nan])], ids=str)
def test_a_wrong_probability_changes_nothing(p):
    x, before = microtorch.full((2,), 7.0), microtorch.get_rng_state()
    with pytest.raises(RuntimeError, match=r"bernoulli.*between 0 and 1, got (1.5|nan)"):
        x.bernoulli_(p)
    assert x.tolist() == [7, 7] and microtorch.get_rng_state().equal(before)


def test_a_view_is_refilled_in_the_order_of_its_indices():
    x, generator = microtorch.zeros(4, 3), microtorch.Generator().manual_seed(4)
    x[1:].T.uniform_(1, 3, generator=generator)
    assert x[1:].T.tolist() == (pair(4)[0].random((3, 3), F32) * 2 + 1).tolist()
    assert not x[0].any() and x._version == 1
