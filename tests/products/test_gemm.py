"""Properties of the blocked driver, over shapes, strides, dtypes, thread counts and instruction sets."""

import itertools
import os
import threading

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import microtorch
from microtorch._kernels import memory, runtime
from microtorch._kernels.products import dense
from microtorch.backends import CPU, Backend

REFERENCE = Backend(np, "cpu", None)
FLOATS = ["float32", "float64", "float16", "bfloat16"]
DTYPES = [*FLOATS, "int32", "int64", "complex64", "complex128", "int8", "uint8"]
LAYOUTS = ["rows", "columns", "gaps", "reversed", "repeated"]
extents = st.one_of(st.integers(0, 20), st.sampled_from([1, 31, 32, 49, 64, 65, 130]))
depths = st.one_of(extents, st.sampled_from([513, 1030, 2500]))
seeds = st.integers(0, 2**32 - 1)


def operand(rng, shape, dtype, layout="rows"):
    """A read-only array in the given layout. Integers span their whole range, so that sums wrap."""
    dtype = np.dtype(dtype)
    stored = tuple(2 * n for n in shape) if layout == "gaps" else shape
    if dtype.kind in "iu":
        array = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, stored, dtype)
    else:
        array = rng.standard_normal(stored) + (1j * rng.standard_normal(stored) if dtype.kind == "c" else 0)
    array = np.asarray(array).astype(dtype, order="F" if layout == "columns" else "C")
    if layout in ("gaps", "reversed"):
        array = array[(*[slice(None, None, 2 if layout == "gaps" else -1)] * len(shape), ...)]
    if layout == "repeated" and array.size and shape:
        array = np.broadcast_to(array.take([0], rng.integers(len(shape))), shape)
    array.flags.writeable = False
    return array


def wide(array):
    return array if array.dtype.kind in "iu" else array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def assert_product(result, expected, magnitude, dtype):
    """Exact for integers. Otherwise within a few roundings of the accumulator, and one of the result's dtype."""
    assert result.dtype == dtype and result.shape == expected.shape
    if result.dtype.kind in "iu":
        np.testing.assert_array_equal(result, expected)
        return
    accumulator = np.finfo("float64" if dtype in ("float64", "complex128") else "float32").eps
    stored = {"float16": 2**-11, "bfloat16": 2**-8}.get(dtype, 0)
    bound = 32 * accumulator * magnitude + stored * np.abs(expected) + (6e-8 if stored else 0)
    assert (np.abs(wide(result) - expected) <= bound).all()


@st.composite
def batches(draw):
    full = draw(st.lists(st.integers(1, 3), max_size=3))
    return [tuple(draw(st.sampled_from([1, n])) for n in full)[draw(st.integers(0, len(full))) :] for _ in range(2)]


@settings(max_examples=300)
@given(extents, extents, depths, batches(), st.sampled_from(DTYPES), st.tuples(*[st.sampled_from(LAYOUTS)] * 2), seeds)
def test_matmul_agrees_with_numpy_and_with_itself_at_any_thread_count(
    instruction_set, m, n, k, batch, dtype, layouts, seed
):
    rng = np.random.default_rng(seed)
    batch = [shape[-1:] if k > 200 else shape for shape in batch]
    a, b = operand(rng, (*batch[0], m, k), dtype, layouts[0]), operand(rng, (*batch[1], k, n), dtype, layouts[1])
    results = []
    for threads in (1, 2, 5):
        microtorch.set_num_threads(threads)
        results.append((microtorch.from_numpy(a) @ microtorch.from_numpy(b)).numpy())
    assert_product(results[0], wide(a) @ wide(b), np.abs(wide(a)) @ np.abs(wide(b)), dtype)
    assert len({result.tobytes() for result in results}) == 1


@settings(max_examples=200)
@given(
    extents, extents, depths, st.sampled_from(FLOATS), st.tuples(*[st.booleans()] * 4), st.sampled_from(LAYOUTS), seeds
)
def test_the_epilogue_scales_and_adds(instruction_set, m, n, k, dtype, flags, layout, seed):
    rng = np.random.default_rng(seed)
    trans_a, trans_b, by_row, by_column = flags
    a, b = operand(rng, (k, m) if trans_a else (m, k), dtype), operand(rng, (n, k) if trans_b else (k, n), dtype)
    c = operand(rng, (m if by_row else 1, n if by_column else 1), dtype, layout)
    result = CPU.matmul(a, b, trans_a, trans_b, None, c, -0.5, 3.0)
    a, b = wide(a.T if trans_a else a), wide(b.T if trans_b else b)
    assert_product(result, -0.5 * a @ b + 3 * wide(c), np.abs(a) @ np.abs(b) + 3 * np.abs(wide(c)), dtype)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 3, 7, 33]), st.sampled_from(["abc", "ab", "ac", "bc", "a"])), max_size=4),
    st.sampled_from(["float32", "float64", "int32", "complex128"]),
    st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
    st.sampled_from("CF"),
    seeds,
)
def test_contract_takes_any_grouping_of_axes(instruction_set, axes, dtype, layouts, order, seed):
    rng = np.random.default_rng(seed)
    shapes = [tuple(n if name in holders else 1 for n, holders in axes) for name in "abc"]
    a, b = (operand(rng, shape, dtype, layout) for shape, layout in zip(shapes, layouts))
    summed = tuple(axis for axis, n in enumerate(shapes[2]) if n == 1)
    with np.errstate(over="ignore"):
        terms = np.asarray(wide(a) * wide(b))
    expected, magnitude = terms.sum(summed, terms.dtype, keepdims=True), np.abs(terms).sum(summed, keepdims=True)
    for backend in (CPU, REFERENCE):
        assert_product(backend.contract(a, b, np.empty(shapes[2], dtype, order)), expected, magnitude, dtype)


@given(extents, extents, extents, batches(), st.sampled_from(["float32", "float64", "complex128"]), seeds)
def test_broadcast_gradients_are_summed(instruction_set, m, n, k, batch, dtype, seed):
    rng = np.random.default_rng(seed)
    arrays = operand(rng, (*batch[0], m, k), dtype), operand(rng, (*batch[1], k, n), dtype)
    a, b = (microtorch.from_numpy(array).requires_grad_() for array in arrays)
    result = a @ b
    upstream = operand(rng, result.shape, dtype)
    result.backward(microtorch.from_numpy(upstream))
    assert result.grad_fn.name() == "MatMul"
    left, right, upstream = wide(arrays[0]).conj().mT, wide(arrays[1]).conj().mT, wide(upstream)
    for tensor, factors in ((a, (upstream, right)), (b, (left, upstream))):
        expected, magnitude = (
            REFERENCE.matmul(*pair, batch=tensor.shape[:-2]) for pair in (factors, map(np.abs, factors))
        )
        assert_product(tensor.grad.numpy(), expected, magnitude, dtype)


@pytest.mark.parametrize("shape", [(700, 1100, 600), (1, 9000, 300), (3, 700, 2100), (64, 20000, 64), (1500, 40, 5)])
@pytest.mark.parametrize("form", ["CC", "CF", "FC", "FF"])
def test_products_of_many_blocks(instruction_set, shape, form):
    rng, (m, k, n) = np.random.default_rng(0), shape
    a, b = (rng.standard_normal(size, np.float32).copy(order) for size, order in zip([(m, k), (k, n)], form))
    results = []
    for threads in (1, 2, 3, 8):
        microtorch.set_num_threads(threads)
        results.append(CPU.matmul(a, b))
    assert_product(results[0], wide(a) @ wide(b), np.abs(a) @ np.abs(b), "float32")
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("shape", [(1, 3000, 70), (3, 1100, 201), (300, 700, 290), (70, 9, 1500)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_large_products_of_16_bit_floats(instruction_set, shape, dtype):
    rng, (m, k, n) = np.random.default_rng(0), shape
    for layouts in itertools.product(LAYOUTS[:2], repeat=2):
        a, b, c = map(operand, [rng] * 3, [(m, k), (k, n), (n,)], [dtype] * 3, [*layouts, "rows"])
        magnitude = np.abs(wide(a)) @ np.abs(wide(b)) + np.abs(wide(c))
        assert_product(CPU.matmul(a, b, addend=c), wide(a) @ wide(b) + wide(c), magnitude, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_widens_and_rounds_as_numpy_does(instruction_set, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)[:, None]
    for factor in np.array([1, 1.5, 0.3, 1.001, 100], dtype):
        with np.errstate(all="ignore"):
            expected = (every.astype(np.float32) * np.float32(factor)).astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(CPU.matmul(every, np.full((1, 1), factor)).astype(np.float32), expected)


THIN = [
    *[(m, k, n) for m in (1, 2, 3, 5, 8, 13) for k, n in [(3, 1), (9, 7), (21, 37), (70, 90)]],
    (3000, 3, 1), (3000, 4, 3), (2500, 7, 34), (1500, 70, 5), (900, 30, 20), (200, 600, 9),  # tall
    (1, 300, 4100), (3, 150, 2100), (7, 90, 2500), (2, 40, 5000),  # wide
    (1, 40000, 1), (1, 20000, 3), (2, 9000, 2), (13, 5000, 20), (50, 1100, 30),  # deep
]  # fmt: skip


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_thin_products_scale_and_add_in_place_at_any_thread_count(instruction_set, dtype):
    rng = np.random.default_rng(0)
    for (m, k, n), form in itertools.product(THIN, ["CCC", "CFC", "FCF", "FFC"]):
        a, b, c = (rng.standard_normal(s, dtype).copy(order) for s, order in zip([(m, k), (k, n), (m, n)], form))
        results = []
        for threads in (1, 3):
            microtorch.set_num_threads(threads)
            out = c.copy("K")[:, None]
            results.append(CPU.contract(a[..., None], b, out, out, -0.5, 3)[:, 0])
        assert_product(results[0], -0.5 * wide(a) @ wide(b) + 3 * wide(c), abs(a) @ abs(b) + 3 * abs(c), dtype)
        assert results[0].tobytes() == results[1].tobytes()


@settings(max_examples=80)
@given(
    st.tuples(*[st.integers(1, 8)] * 3),
    st.sampled_from([(32,), (5, 9), (1100,)]),
    st.sampled_from([*FLOATS, "int32", "int64"]),
    st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    seeds,
)
def test_long_batches_of_tiny_matrices(instruction_set, sides, batch, dtype, layouts, seed):
    rng, (m, k, n) = np.random.default_rng(seed), sides
    a, b, c = map(operand, [rng] * 3, [(*batch, m, k), (*batch, k, n), (*batch, m, 1)], [dtype] * 3, layouts)
    magnitude = 2 * np.abs(wide(a)) @ np.abs(wide(b)) + np.abs(wide(c))
    assert_product(CPU.matmul(a, b, addend=c, alpha=2), 2 * wide(a) @ wide(b) + wide(c), magnitude, dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "int64"])
def test_a_long_dot_product(instruction_set, dtype):
    a, b = (operand(np.random.default_rng(seed), (1, 70001), dtype) for seed in (0, 1))
    assert_product(CPU.matmul(a, b.T), wide(a) @ wide(b).T, np.abs(wide(a)) @ np.abs(wide(b)).T, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
@pytest.mark.parametrize("repeated", [(0,), (1,), (2,), (0, 1), (0, 1, 2)])
def test_results_that_repeat_are_right(repeated, dtype):
    """The gradient of a sum is such an operand. Its products are computed once and copied."""
    rng, shape = np.random.default_rng(0), (3, 50, 40)
    x = np.broadcast_to(operand(rng, [1 if d in repeated else n for d, n in enumerate(shape)], dtype), shape)
    w, y = operand(rng, (40, 60), dtype), operand(rng, (3, 50, 60), dtype)
    for a, b, batch in ((x, w, None), (w.T, x.mT, None), (x.mT, y, None), (x.mT, y, ()), (y.mT, x, (1,))):
        expected, magnitude = (REFERENCE.matmul(f(wide(a)), f(wide(b)), batch=batch) for f in (np.asarray, np.abs))
        result = CPU.matmul(a.mT, b, True, False, batch)
        assert_product(result, expected, magnitude, dtype)
        assert result.flags.c_contiguous


@pytest.mark.parametrize("shape", [(4, 5, 3), (1, 9000, 40), (200, 300, 150), (64, 5000, 64)])
def test_a_prepared_product_runs_again_on_new_values(shape):
    rng, (m, k, n) = np.random.default_rng(0), shape
    a, b = np.zeros((m, k), np.float32), np.zeros((k, n), np.float32)
    job = dense.matmul(a, b)
    for _ in range(2):
        a[...], b[...] = rng.integers(-3, 4, a.shape), rng.integers(-3, 4, b.shape)
        np.testing.assert_array_equal(job.run(), a @ b)


def test_a_broadcast_gradient_needs_no_batch_sized_temporary():
    a, b = microtorch.randn(2000, 2, 64), microtorch.randn(64, 64, requires_grad=True)
    result, upstream = a @ b, microtorch.randn(2000, 2, 64)
    before, _, _ = memory.usage()
    result.backward(upstream)
    assert memory.usage()[1] - before < 2000 * b.numel() * 4 / 20


def test_offsets_past_two_to_the_31():
    """The pages are never touched, so this takes little memory."""
    huge = np.zeros((3, 2**30 + 8), np.float16)
    huge[:, -4:] = np.arange(12).reshape(3, 4)
    corner = microtorch.from_numpy(huge)[:, -4:]
    assert (corner @ corner.T).tolist() == (huge[:, -4:] @ huge[:, -4:].T).tolist()
    assert (corner.T @ corner).tolist() == (huge[:, -4:].T @ huge[:, -4:]).tolist()


def test_a_sum_of_more_than_two_to_the_31_terms():
    ones = microtorch.ones(2**16, dtype=microtorch.float64).expand(2**15 + 1, 2**16).numpy()
    assert CPU.contract(ones, ones, np.empty((1, 1))).item() == 2**31 + 2**16


def test_python_threads_do_not_disturb_each_other():
    pairs = [(microtorch.randn(90 + i, 300), microtorch.randn(300, 70 + i)) for i in range(4)]
    expected, agreed = [a @ b for a, b in pairs], []

    def work(i):
        agreed.append(all(microtorch.equal(pairs[i][0] @ pairs[i][1], expected[i]) for _ in range(50)))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 4


def test_a_forked_child_finishes(run_python):
    printed = run_python("""
        import os, microtorch
        microtorch.set_num_threads(2)
        a = microtorch.randn(300, 300)
        before = a @ a
        if not os.fork():
            os._exit(0 if microtorch.equal(a @ a, before) else 1)
        print(os.wait()[1])
    """)
    assert printed == "0\n"


def test_denormals_are_kept_unless_flushed_in_every_thread():
    microtorch.set_num_threads(3)
    tiny, ones = microtorch.full((120, 64), 1e-40), microtorch.ones(64, 200)
    assert (tiny @ ones).numpy().view(np.int32).all()
    try:
        assert microtorch.set_flush_denormal(True)
        assert not (tiny @ ones).numpy().view(np.int32).any()
    finally:
        microtorch.set_flush_denormal(False)
    assert (tiny @ ones).numpy().view(np.int32).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_are_not_skipped_and_beta_zero_reads_nothing(dtype, device):
    def filled(value, *shape):
        return microtorch.full(shape, value, dtype=getattr(microtorch, dtype), device=device)

    assert (filled(0, 1, 1) @ filled(np.nan, 1, 1)).isnan().item()
    assert microtorch.baddbmm(filled(np.nan, 1, 1, 1), filled(1, 1, 1, 1), filled(1, 1, 1, 1), beta=0).item() == 1


def test_out_may_be_an_operand(device):
    a = microtorch.tensor([[1.0, 2], [4, 5]], device=device)
    assert microtorch.mm(a, a, out=a) is a
    assert a.tolist() == [[9, 12], [24, 33]]


def test_out_is_checked_before_it_is_written():
    a, out = microtorch.ones(2, 2), microtorch.zeros(3)
    assert microtorch.addmm(a, a, a, out=microtorch.empty(0)).tolist() == [[3, 3], [3, 3]]
    with pytest.raises(RuntimeError, match=r"mm.*\(2, 2\).*\(3,\)"):
        microtorch.mm(a, a, out=out)
    with pytest.raises(RuntimeError, match="requires grad"):
        microtorch.mv(microtorch.ones(3, 2, requires_grad=True), a[0], out=out)
    assert not out.any()


def test_known_gradients(device):
    a, b = (
        microtorch.arange(1.0, 9, device=device).view(2, 2, 2),
        microtorch.ones(2, 2, device=device, requires_grad=True),
    )
    (a @ b).sum().backward()
    assert b.grad.tolist() == [[16, 16], [20, 20]]
    x = microtorch.randn(3, 2, device=device, requires_grad=True)
    (x @ microtorch.ones(2, device=device)).sum().backward()
    assert x.grad.tolist() == [[1, 1]] * 3


def test_the_environment_picks_instruction_set_and_threads(run_python):
    env = {**os.environ, "MICROTORCH_ISA": runtime.INSTRUCTION_SETS[0], "OMP_NUM_THREADS": "3"}
    printed = run_python("import microtorch; microtorch.show_config()", env)
    assert f"instruction set: {runtime.INSTRUCTION_SETS[0]} " in printed
    assert f"threads: {3 if runtime.OPENMP else 1}" in printed


def test_a_blank_thread_count_counts_as_none(run_python):
    code = "import microtorch; x = microtorch.ones(500, 500); print((x @ x).sum().item())"
    assert float(run_python(code, {**os.environ, "OMP_NUM_THREADS": " "})) == 500**3


@pytest.mark.parametrize(("text", "cores"), [("150000 100000\n", 2), ("max 100000\n", None)])
def test_the_container_quota_is_read(tmp_path, text, cores):
    (tmp_path / "cpu.max").write_text(text)
    assert runtime.cgroup_cores(tmp_path) == cores


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_a_senseless_thread_count_is_refused(count):
    with pytest.raises(RuntimeError, match=f"set_num_threads.*{count}"):
        microtorch.set_num_threads(count)


def test_nothing_is_read_past_an_operand(instruction_set, run_python):
    """Each operand ends where a page that cannot be read begins, and has NaN in its gaps."""
    code = """
        import ctypes, itertools, mmap
        import numpy as np
        from microtorch.backends import CPU

        SIZE = 1 << 20
        protect, pages = ctypes.CDLL(None).mprotect, [mmap.mmap(-1, 2 * SIZE) for _ in range(2)]
        for memory in pages:
            start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            assert protect(ctypes.c_void_p(start + SIZE), ctypes.c_size_t(SIZE), 0) == 0

        def at_the_end(memory, batch, rows, columns, gap, turned):
            if turned:
                return at_the_end(memory, batch, columns, rows, gap, False).mT
            whole = np.frombuffer(memory, np.float32, SIZE // 4)[-batch * rows * (columns + gap) :]
            whole[:] = np.nan
            array = whole.reshape(batch, rows, columns + gap)[..., gap:]
            array[...] = np.random.default_rng(0).integers(-3, 4, array.shape)
            return array

        sizes = itertools.product((1, 3, 33), (1, 9, 50), (1, 3, 19, 600), (1, 3, 17, 70), (0, 1), (0, 1), (0, 1))
        for batch, m, k, n, gap, a_turned, b_turned in (size for size in sizes if size[0] * size[2] < 5000):
            a, b = at_the_end(pages[0], batch, m, k, gap, a_turned), at_the_end(pages[1], batch, k, n, gap, b_turned)
            assert (CPU.matmul(a, b) == a @ b).all(), (a.strides, b.strides)
    """
    run_python(code, env={**os.environ, "MICROTORCH_ISA": instruction_set})


def test_a_coefficient_or_axis_in_a_tensor_is_read_at_every_call():
    x = microtorch.ones(2, 2)
    for i in range(12):
        assert microtorch.addmm(x, x, x, alpha=microtorch.tensor(float(i)))[0, 0] == 1 + 2 * i
        assert microtorch.tensordot(x, x, microtorch.tensor(i % 3)).ndim == 4 - 2 * (i % 3)
