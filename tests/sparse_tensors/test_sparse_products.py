"""Sparse products, sums and solves, against dense NumPy, SciPy, finite differences and the reference backend."""

import itertools
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from hypothesis import given, settings, strategies as st

import microtorch
from microtorch import sparse, tensor
from microtorch._kernels import runtime
from microtorch.autograd import gradcheck, gradgradcheck
from microtorch.backends import CPU, Backend
from microtorch.core.tensor import wrap
from sparse_tensors.samples import (
    COMPRESSED,
    DTYPES,
    LAYOUTS,
    SPARSE,
    assert_canonical,
    assert_close,
    dense,
    normal,
    stored,
    thinned,
    with_values,
)

PAIRS = [pair for pair in itertools.product(LAYOUTS, repeat=2) if pair != ("dense", "dense")]
FLAGS = list(itertools.product([False, True], repeat=3))
NAN = float("nan")
seeds = st.integers(0, 2**32 - 1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def drawn_block(rng, shape):
    return tuple(int(rng.choice([size for size in (1, 2, 3, 4) if n % size == 0])) for n in shape)


@pytest.mark.parametrize(("left", "right"), PAIRS)
@settings(max_examples=8)
@given(seed=seeds)
def test_addmm_and_add_on_every_route(left, right, seed):
    rng = np.random.default_rng(seed)
    m, k, n = (int(size) for size in rng.choice([0, 1, 2, 6, 12, 17, 36], 3))
    dtype, density = str(rng.choice(DTYPES)), rng.choice([0, 0.1, 0.5, 1])
    alpha, beta = (0.5 - 1j, 2j) if "complex" in dtype else (-0.5, 2)

    def draw(shape, layout):
        array, width = thinned(rng, shape, dtype, density), [microtorch.int32, microtorch.int64][rng.integers(2)]
        return array, stored(array, layout, drawn_block(rng, shape), width)

    (a, ta), (b, tb), (other, t_other) = draw((m, k), left), draw((k, n), right), draw((m, k), right)
    both_sparse = "dense" not in (left, right)
    product = ta @ tb
    assert_close(product, a @ b)
    expected = "strided" if not both_sparse else "sparse_coo" if left == right == "coo" else "sparse_csr"
    assert product.layout.name == expected
    assert_close(tb.T @ ta.T, b.T @ a.T)
    for layout in ("dense", "csr", "csc"):
        c, tc = draw((m, n), layout)
        result = microtorch.addmm(tc, ta, tb, alpha=alpha, beta=beta)
        assert_close(result, beta * c + alpha * (a @ b))
        assert result.layout is (tc.layout if both_sparse else microtorch.strided)
        if result.layout is not microtorch.strided:
            assert_canonical(result)
    total = microtorch.add(ta, t_other, alpha=alpha)
    assert_close(total, a + alpha * other)
    assert total.layout is (ta.layout if both_sparse else microtorch.strided)
    if both_sparse and left != "coo":
        assert_canonical(total)
    assert_close(ta - t_other, a - other)
    assert_close(ta * t_other, a * other)


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernels_at_every_width(instruction_set, dtype, rng):
    a = thinned(rng, (23, 23), dtype) / 8 + np.eye(23, dtype=dtype)
    ta = stored(a, "csr")
    for n in [*range(1, 19), 31, 32, 33, 47, 64, 65, 81, 100, 127, 128, 129, 300]:
        b, c = normal(rng, (23, n), dtype), normal(rng, (23, n), dtype)
        for addend in (c, c[0], c[:, :1], c[0, 0]):
            assert_close(microtorch.addmm(tensor(addend), ta, tensor(b), alpha=2, beta=3), 2 * a @ b + 3 * addend)
        assert_close(ta.T @ tensor(b), a.T @ b)
        assert_close(sparse.sampled_addmm(ta, tensor(b), tensor(c).T), (a != 0) * (b @ c.T) + a)
        for upper in (False, True):
            expected = scipy.linalg.solve_triangular(a, b, lower=not upper)
            assert_close(microtorch.triangular_solve(tensor(b), ta, upper).solution, expected)


@pytest.mark.parametrize("layout", SPARSE)
def test_other_spellings_vectors_and_batches(layout, rng, device):
    a, v, w = thinned(rng, (4, 6)), normal(rng, 6), normal(rng, 4)
    ta, tv, tw = stored(a, layout, device=device), tensor(v, device=device), tensor(w, device=device)
    b = normal(rng, (6, 5))
    for function in (microtorch.mm, microtorch.matmul, microtorch.spmm, sparse.mm, microtorch.gemm):
        assert_close(function(ta, tensor(b, device=device)), a @ b)
    assert_close(sparse.addmm(tv[:5], ta, tensor(b, device=device), beta=2), a @ b + 2 * v[:5])
    assert_close(microtorch.gemm(ta, ta, trans_a=True, alpha=2), 2 * a.T @ a)
    assert_close(ta.mv(tv), a @ v)
    assert_close(tw @ ta, w @ a)
    assert_close(microtorch.addmv(tw, ta, tv, alpha=2, beta=-1), 2 * a @ v - w)
    for batch in [(3,), (2, 3), (0,), (1, 1)]:
        right, left = normal(rng, (*batch, 6, 5)), normal(rng, (*batch, 5, 4))
        results = ta @ tensor(right, device=device), tensor(left, device=device) @ ta
        assert_close(results[0], a @ right)
        assert_close(results[1], left @ a)
        assert all(result.is_contiguous() for result in results)


def test_mean_of_neighbours(rng):
    a, b = thinned(rng, (9, 6), density=0.2), normal(rng, (6, 2))
    counts = (a != 0).sum(1, keepdims=True)
    assert not counts.all()
    assert_close(sparse.mm(stored(a, "csr"), tensor(b), "mean"), a @ b / np.maximum(counts, 1))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_operands_with_any_strides(dtype, rng):
    a, big = thinned(rng, (6, 6), dtype) + 5 * np.eye(6, dtype=dtype), normal(rng, (12, 18), dtype)
    csr = stored(a, "csr")
    ta = with_values(csr, microtorch.from_numpy(np.repeat(csr.values().numpy(), 2)[::2]))
    repeats = [np.broadcast_to(part, (6, 6)) for part in (big[0, :6], big[:6, :1], big[0, 0])]
    for b in [big[::2, ::3], big[:6, :6].T, big[5::-1, 5::-1], big[5::-1, :6], big[:6, 3:4], big[:1, :6].T, *repeats]:
        tb = microtorch.from_numpy(b)
        assert_close(microtorch.addmm(tb, ta, tb), b + a @ b)
        assert_close(tb.T @ ta, b.T @ a)
        assert_close(sparse.sampled_addmm(ta, tb, tb.T, beta=0), (a != 0) * (b @ b.T))
        assert_close(microtorch.triangular_solve(tb, ta)[0], scipy.linalg.solve_triangular(a, b))


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_zero_beta_ignores_nan_and_no_entries_leave_c(left, right, rng):
    a, b, c = thinned(rng, (4, 6)), thinned(rng, (6, 6)), normal(rng, (4, 6))
    for layout in ("dense", "csr"):
        poisoned = stored(np.full((4, 6), NAN), layout)
        assert_close(microtorch.addmm(poisoned, stored(a, left), stored(b, right), beta=0), a @ b)
    a, b = (np.full(x.shape, NAN if layout == "dense" else 0.0) for x, layout in ((a, left), (b, right)))
    assert_close(microtorch.addmm(tensor(c), stored(a, left), stored(b, right), beta=3, alpha=np.inf), 3 * c)


def test_stored_zeros_count_and_cancelled_entries_stay():
    zero = microtorch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 2))
    assert np.isnan((zero @ tensor([NAN, 1])).item())
    assert (zero @ tensor([1, NAN])).item() == 0
    assert (tensor([[1.0, 1]]).to_sparse_csr() @ tensor([[1.0], [-1]]).to_sparse_csr()).values().tolist() == [0]


def test_out_chooses_the_layout_and_may_be_an_operand(rng):
    a = thinned(rng, (6, 6))
    for layout in LAYOUTS:
        out = stored(a, layout)
        assert microtorch.mm(stored(a, "csr"), out, out=out) is out
        assert out.layout is stored(a, layout).layout
        assert_close(out, a @ a)


@pytest.mark.parametrize("dtype", [microtorch.float16, microtorch.bfloat16])
def test_halves_are_summed_in_float32(dtype):
    ones = microtorch.ones(1, 4096, dtype=dtype)
    result = ones.to_sparse_csr() @ ones.T
    assert result.dtype is dtype and result.item() == 4096


@pytest.mark.parametrize(("upper", "transpose", "unit"), FLAGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_triangular_solve(layout, upper, transpose, unit, rng):
    for dtype, shape in zip(DTYPES, [(12, 1), (2, 12, 3), (12, 20), (12,)]):
        off_diagonal = thinned(rng, (12, 12), dtype) * (1 - np.eye(12, dtype=dtype)) / 2
        a, b = off_diagonal + np.diag(3 + normal(rng, 12, dtype) / 2), normal(rng, shape, dtype)
        triangle = np.triu(a) if upper else np.tril(a)
        if unit:
            np.fill_diagonal(triangle, 1)
        expected = np.linalg.solve(triangle.T if transpose else triangle, b)
        for matrix in (a, off_diagonal)[: 1 + unit]:
            result = microtorch.triangular_solve(tensor(b), stored(matrix, layout), upper, transpose, unit)
            assert_close(result.solution, expected)
            assert_close(result.cloned_coefficient, matrix)


@pytest.mark.parametrize(("upper", "transpose", "unit"), FLAGS)
@pytest.mark.parametrize("layout", ["csr", "bsr"])
@pytest.mark.parametrize("columns", [1, 5])
def test_triangular_solve_without_a_diagonal(layout, upper, transpose, unit, columns):
    b = microtorch.ones(6, columns, dtype=microtorch.float64)
    empty = microtorch.triangular_solve(b, stored(np.zeros((6, 6)), layout), upper, transpose, unit).solution
    assert_close(empty, np.full((6, columns), 1 if unit else NAN))
    last = 0 if upper != transpose else 5  # nothing depends on this unknown
    a = 2 * np.eye(6)
    a[last, last] = 0
    expected = np.full((6, columns), 1 if unit else 0.5)
    expected[last] = 1 if unit else np.inf
    assert_close(microtorch.triangular_solve(b, stored(a, layout), upper, transpose, unit).solution, expected)
    if not unit:
        expected[:], expected[last] = 0, NAN
        assert_close(microtorch.triangular_solve(b * 0, stored(a, layout), upper, transpose).solution, expected)


def check_gradients(function, *operands):
    """Finite differences, to second order, with respect to the stored values."""

    def of_values(*values):
        return function(*map(with_values, operands, values)).to_dense()

    values = [(x if x.layout is microtorch.strided else x.values()).clone().requires_grad_() for x in operands]
    assert gradcheck(of_values, values)
    assert gradgradcheck(of_values, values)


def small(rng, layout, dtype="float64", shape=(2, 3)):
    array = normal(rng, shape, dtype)
    array[0, -1] = array[-1, 0] = 0
    return stored(array, layout, (2, 1) if shape[0] == 2 else (1, 2))


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_gradients_of_addmm_and_add(left, right, rng):
    dtype, alpha = ("complex128", 0.5 + 1j) if {left, right} <= {"csr", "dense"} else ("float64", 0.5)
    a, b = small(rng, left, dtype), small(rng, right, dtype, (3, 2))
    c = small(rng, right if right[0] == "c" else "dense", dtype, (2, 2))
    check_gradients(lambda c, a, b: microtorch.addmm(c, a, b, alpha=alpha, beta=2 * alpha), c, a, b)
    check_gradients(lambda a, b: microtorch.add(a, b.T, alpha=alpha), a, b)


@pytest.mark.parametrize("layout", SPARSE)
def test_gradients_of_the_other_ops(layout, rng):
    dtype = "complex128" if layout == "csc" else "float64"
    a, v, w = small(rng, layout, dtype), tensor(normal(rng, 3, dtype)), tensor(normal(rng, 2, dtype))
    check_gradients(lambda w, a, v: microtorch.addmv(w, a, v, alpha=2, beta=3), w, a, v)
    check_gradients(microtorch.matmul, a, tensor(normal(rng, (2, 3, 1), dtype)))
    left, right = tensor(normal(rng, (2, 2), dtype)), tensor(normal(rng, (2, 3), dtype))
    check_gradients(lambda *x: sparse.sampled_addmm(*x, alpha=2, beta=3), a, left, right)
    check_gradients(lambda a, v, w: -(a * v) * w[0] / 3, a, v, w)
    check_gradients(lambda a: sparse.sum(a.T.to_sparse_bsr((1, 2)) ** 2, 0), a)
    check_gradients(lambda a: a.to_sparse_csc().to_sparse().sum(), a)


@pytest.mark.parametrize(("upper", "transpose", "unit"), FLAGS)
@pytest.mark.parametrize(("layout", "dtype"), [("csr", "complex128"), ("bsr", "float64")])
def test_gradients_of_triangular_solve(layout, dtype, upper, transpose, unit, rng):
    a, b = stored(normal(rng, (2, 2), dtype) + 4 * np.eye(2), layout), tensor(normal(rng, (2, 2), dtype))
    check_gradients(lambda b, a: microtorch.triangular_solve(b, a, upper, transpose, unit).solution, b, a)


@pytest.mark.parametrize("layout", SPARSE)
def test_a_sparse_leaf_has_a_gradient_on_its_pattern(layout, rng):
    a = stored(thinned(rng, (6, 6), density=0.15), layout).requires_grad_()
    twin, x = a.detach().to_dense().requires_grad_(), tensor(normal(rng, (6, 6)))
    for _ in range(2):
        for m in (a, twin):
            ((m @ x).sin().sum() + (x @ m.T).sum() + ((m @ m + m).to_dense() * x).sum()).backward()
    assert a.grad.layout is a.layout and a.grad._nnz() == a._nnz()
    assert_close(a.grad.values(), dense(twin.grad.sparse_mask(a).values()))


def test_gradients_cost_memory_by_the_entry():
    n = 400_000
    values, x = microtorch.ones(n, requires_grad=True), microtorch.ones(n, 1, requires_grad=True)
    a = microtorch.sparse_csr_tensor(microtorch.arange(n + 1), microtorch.arange(n), values, (n, n))
    tracemalloc.start()
    try:
        terms = [a @ x, a @ a, a + a.T, a * x, microtorch.triangular_solve(x, a)[0], sparse.sampled_addmm(a, x, x.T)]
        sum(term.sum() for term in terms).backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1000 * n
    assert (values.grad == 1 + 2 + 2 + 1 - 1 + 1).all()


def test_a_changed_factor_is_noticed():
    a, x = microtorch.eye(2).to_sparse_csr(), microtorch.ones(2, 2, requires_grad=True)
    for change in (lambda: a.values().mul_(2), lambda: a.T.mul_(2), lambda: a.add_(a.new_ones(2, 2).to_sparse())):
        loss = (a @ x).sum()
        change()
        with pytest.raises(RuntimeError, match="SparseMatMul.*modified by an inplace"):
            loss.backward()


def graph(rng, rows, columns, entries, dtype="float32", skew=3):
    where = (rows * rng.random(entries) ** skew).astype(int), rng.integers(columns, size=entries)
    return scipy.sparse.csr_array((normal(rng, entries, dtype), where), shape=(rows, columns))


@pytest.mark.parametrize(("shape", "skew"), [((700, 900), 3), ((40, 90_000), 12)], ids=["skewed", "one long row"])
def test_large_matrices_agree_with_scipy_at_any_thread_count(shape, skew, rng):
    a, other = graph(rng, *shape, 60_000, skew=skew), graph(rng, *shape, 30_000)
    b, c = normal(rng, (shape[1], 9), "float32"), normal(rng, (shape[0], 9), "float32")
    lower = (scipy.sparse.tril(graph(rng, 500, 500, 9000), -1) / 64 + scipy.sparse.eye_array(500)).astype("f").tocsr()
    sides = normal(rng, (500, 70), "float32")
    expected = [a @ b, a @ b[:, 0], a.T @ c, a.T @ c[:, 0], a @ other.T, a + other, (a != 0).multiply(c @ b.T)]
    expected.append(scipy.sparse.linalg.spsolve_triangular(lower, sides))

    def run(threads):
        microtorch.set_num_threads(threads)
        ta, t_other, tb, tc = sparse.from_scipy(a), sparse.from_scipy(other), tensor(b), tensor(c)
        results = [ta @ tb, ta @ tb[:, 0], ta.T @ tc, ta.T @ tc[:, 0], ta @ t_other.T, ta + t_other]
        results.append(sparse.sampled_addmm(ta, tc, tb.T, beta=0))
        results.append(microtorch.triangular_solve(tensor(sides), sparse.from_scipy(lower), upper=False)[0])
        (ta.requires_grad_() @ t_other.T).abs().sum().backward()
        return [*results, ta.grad]

    serial = run(1)
    for result, reference in zip(serial, expected):
        assert_close(result, reference.toarray() if scipy.sparse.issparse(reference) else reference)
    for result, same in zip(serial, run(3)):
        np.testing.assert_array_equal(dense(result), dense(same))


@pytest.mark.parametrize("width", [50, 5000, 300_000, 2**40])
def test_sparse_products_are_sorted_at_any_width(width, rng):
    a, b = graph(rng, 60, 300, 900, "float64"), graph(rng, 300, width, 40_000 if width > 5000 else 2000, "float64", 1)
    result = sparse.to_scipy(sparse.from_scipy(a) @ sparse.from_scipy(b))
    used, columns = np.unique(b.indices, return_inverse=True)
    expected = (a @ scipy.sparse.csr_array((b.data, columns, b.indptr))).sorted_indices()
    np.testing.assert_array_equal(result.indptr, expected.indptr)
    np.testing.assert_array_equal(result.indices, used[expected.indices])
    np.testing.assert_allclose(result.data, expected.data, atol=1e-12)


def test_a_product_too_large_to_make_room_for_uncounted(rng):
    microtorch.set_num_threads(3)
    a, b = np.ones((4200, 8), np.float32), np.zeros((8, 5000), np.float32)
    b[:, ::10] = rng.integers(1, 9, (8, 500))  # 4,000 multiplications a row, which fall on 500 columns
    result = stored(a, "csr") @ stored(b, "csr")
    assert (result.crow_indices().numpy() == 500 * np.arange(4201)).all()
    assert (result.col_indices().numpy().reshape(4200, 500) == np.arange(0, 5000, 10)).all()
    assert (result.values().numpy().reshape(4200, 500) == b[:, ::10].sum(0)).all()


def test_very_wide_matrices_need_little_memory():
    a = microtorch.sparse_csr_tensor([0, 2, 3], [5, 2**40, 2**40], [1.0, 2, 3], (2, 2**40 + 1), requires_grad=True)
    gram = a @ a.T
    assert dense(gram).tolist() == [[5, 6], [6, 9]]
    gram.sum().backward()
    assert a.grad.values().tolist() == [2, 10, 10]
    assert (a @ microtorch.ones(1).expand(2**40 + 1)).tolist() == [3, 3]
    assert (a + a.to_sparse() * 2).values().tolist() == [3, 6, 9]


@pytest.mark.parametrize("layout", COMPRESSED)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_reference_backend_agrees(layout, dtype, rng):
    a, b, x = thinned(rng, (6, 6), dtype) + 4 * np.eye(6), thinned(rng, (6, 6), dtype), normal(rng, (6, 6), dtype)

    def run(backend):
        ta, tb = (wrap(array, backend).to_sparse_bsr((2, 1)).to_sparse_csr() for array in (a, b))
        ta = ta.to_sparse(layout=stored(a, layout).layout, blocksize=(3, 2) if layout[0] == "b" else None)
        leaves = [part.requires_grad_() for part in (ta, tb, wrap(x, backend))]
        tx = leaves[2]
        results = [microtorch.addmm(tx, ta, tx, alpha=2), tx @ ta, ta @ tb, ta + tb, sparse.sampled_addmm(ta, tx, tx)]
        results += [microtorch.triangular_solve(tx, ta, *flags)[0] for flags in FLAGS]
        sum((result.to_dense().abs() ** 2).sum() for result in results).backward()
        return results + [leaf.grad for leaf in leaves]

    for result, reference in zip(run(CPU), run(Backend(np, "cpu", None))):
        assert_close(result, dense(reference))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_agrees_with_pytorch(torch, rng):
    a, b = thinned(rng, (6, 6), "complex128") + 4 * np.eye(6), normal(rng, (6, 6), "complex128")

    def run(t):
        ta, tb = t.tensor(a).to_sparse_csr().requires_grad_(), t.tensor(b).requires_grad_()
        product = t.sparse.addmm(tb, ta, tb, alpha=2, beta=3)
        product.abs().sum().backward()
        fixed, x = ta.detach(), tb.detach()
        return product, ta.grad, tb.grad, fixed @ fixed, t.sparse.sampled_addmm(fixed, x, x, alpha=2, beta=3)

    for ours, theirs in zip(run(microtorch), run(torch)):
        assert str(ours.layout).removeprefix("micro") == str(theirs.layout)
        assert_close(ours, theirs.detach().to_dense().numpy())


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda a, x: a @ x, RuntimeError, r"sparse_csr float32 \(2, 3\) and float32 \(2, 3\) cannot be multiplied"),
        (lambda a, x: x @ a, RuntimeError, "cannot be multiplied"),
        (lambda a, x: a @ a, RuntimeError, "cannot be multiplied"),
        (lambda a, x: a @ x[0, 0], RuntimeError, "cannot be multiplied"),
        (lambda a, x: a @ x.T.double(), RuntimeError, "one dtype"),
        (lambda a, x: a.long() @ x.T.long(), NotImplementedError, "int64"),
        (lambda a, x: x[None].to_sparse() @ x.T, NotImplementedError, "must be a matrix"),
        (lambda a, x: microtorch.addmm(x, a, x.T), RuntimeError, "cannot broadcast"),
        (lambda a, x: microtorch.addmm(x[:, :2], a, x.T, alpha=1j), RuntimeError, "alpha"),
        (lambda a, x: a + a.T, RuntimeError, "cannot broadcast"),
        (lambda a, x: a + 1, NotImplementedError, "would fill"),
        (lambda a, x: 1 / a, NotImplementedError, "divisor"),
        (lambda a, x: a**0, NotImplementedError, "exponent"),
        (lambda a, x: 2**a, NotImplementedError, "exponent"),
        (lambda a, x: sparse.mm(a, x.T, "amax"), NotImplementedError, "amax"),
        (lambda a, x: sparse.sampled_addmm(x, x, x.T), RuntimeError, "expected a sparse tensor"),
        (lambda a, x: sparse.sampled_addmm(a, x, x.T), RuntimeError, "cannot broadcast"),
        (lambda a, x: sparse.sampled_addmm(a, a, x.T), RuntimeError, "strided matrices"),
        (lambda a, x: microtorch.triangular_solve(x, a), RuntimeError, "square"),
        (lambda a, x: microtorch.triangular_solve(a, a @ a.T), NotImplementedError, "strided right-hand side"),
    ],
)
def test_bad_operands(call, kind, message):
    x = microtorch.ones(2, 3)
    with pytest.raises(kind, match=message):
        call(x.to_sparse_csr(), x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_crowded_and_lonely_rows_keep_entries_that_come_to_zero(instruction_set, dtype, rng):
    """Values of -1, -0, 0 and 1 give many sums of either zero, and all of them exactly."""
    patterns = [rng.random((60, 900)) < np.geomspace(0.001, 0.3, 60)[:, None], rng.random((900, 1003)) < 0.004]
    patterns[1][::50] = rng.random((18, 1003)) < 0.05
    factors = [scipy.sparse.csr_array(pattern.astype(dtype)) for pattern in patterns]
    for factor in factors:
        factor.data[:] = rng.choice([-1, -0.0, 0, 1], factor.nnz)
    a, b = (microtorch.sparse_csr_tensor(f.indptr, f.indices, f.data, f.shape) for f in factors)
    product = a @ b
    expected = scipy.sparse.csr_array(patterns[0].astype(float) @ patterns[1])
    assert product.crow_indices().tolist() == expected.indptr.tolist()
    assert product.col_indices().tolist() == expected.indices.tolist()
    np.testing.assert_array_equal(product.to_dense().numpy(), (factors[0] @ factors[1]).toarray())


def test_a_sum_that_is_flushed_to_minus_zero_keeps_its_entry(instruction_set):
    a, b = microtorch.ones(1, 2).to_sparse_csr(), microtorch.tensor([[2e-38, 1], [-2.1e-38, 1]]).to_sparse_csr()
    microtorch.set_flush_denormal(True)
    try:
        assert (a @ b).col_indices().tolist() == [0, 1]
    finally:
        microtorch.set_flush_denormal(False)


def test_a_sparse_addend_beside_dense_factors():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, 4)), rng.normal(size=(4, 3)), np.eye(3)
    result = microtorch.addmm(tensor(c).to_sparse_csr(), tensor(a), tensor(b), alpha=2, beta=3)
    np.testing.assert_allclose(result.to_dense().numpy(), 2 * a @ b + 3 * c)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("upper", [False, True])
def test_a_solve_by_levels_gives_the_bits_of_one_in_order(rng, dtype, upper):
    n = 20_000
    whole = scipy.sparse.random_array((n, n), density=4 / n, rng=rng) / 8 + scipy.sparse.eye_array(n)
    a, b = sparse.from_scipy(whole.astype(dtype).tocsr()), tensor(rng.standard_normal(n).astype(dtype))
    microtorch.set_num_threads(1)
    in_order = microtorch.triangular_solve(b, a, upper).solution
    triangle = (scipy.sparse.triu if upper else scipy.sparse.tril)(whole)
    np.testing.assert_allclose(triangle @ in_order.numpy(), b.numpy(), atol=1e-5)
    for threads in (2, 2, 3):
        microtorch.set_num_threads(threads)
        assert microtorch.triangular_solve(b, a, upper).solution.equal(in_order)
    if runtime.OPENMP:  # one thread has no use for levels
        assert isinstance(a._array.pattern.structure.derived["levels", upper], tuple)
