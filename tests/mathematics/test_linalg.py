"""What the rows of `linalg` leave out: failures, large and empty operands, threads, and the form that a GPU runs."""

import threading

import numpy as np
import pytest
import scipy.linalg
from every_op.test_ops import assert_matches, on, precise, rows, run
from reducing.test_sums_and_softmax import at_each_thread_count

import microtorch as mt
from microtorch import linalg
from microtorch.backends import Backend


def normal(*shape, dtype="float64"):
    parts = np.random.default_rng(0).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)


@rows(lambda row: row.family in ("linalg", "fourier") and "ldl" not in row.name)
def test_the_reference_forms_give_the_same_values(row, as_cuda):
    as_cuda(Backend(np, "cuda", 0))
    for dtype in {"float32", "complex128"} & {*row.dtypes}:
        for sample in row.samples:
            found = run(row.bind(mt), sample, dtype, on("cuda"))
            assert_matches(found, run(row.reference, sample, dtype, precise), dtype, sample)


@pytest.mark.parametrize(
    ("function", "fault", "message"),
    [
        (linalg.cholesky, -1, "not positive definite.*order 2"),
        (linalg.cholesky, np.nan, "not positive definite.*order 2"),
        *((each, 0, "singular: element 2") for each in (linalg.inv, linalg.lu_factor, mt.cholesky_inverse)),
        (lambda a: linalg.solve(a, a), 0, "singular: element 2"),
        *((each, np.inf, "infinity or NaN") for each in (linalg.svd, linalg.eigh, linalg.eig, linalg.pinv)),
    ],
)
def test_a_failure_names_its_batch_element(function, fault, message, each_backend):
    a = np.tile(np.eye(3), (2, 4, 1, 1))
    a[1, 2, 1, 1] = fault
    for index, name in ((), r"batch element \(1, 2\)"), (1, "batch element 2"), ((1, 2), "the matrix"):
        with pytest.raises(linalg.LinAlgError, match=f"{name} .*{message}"):
            function(mt.tensor(a[index], device=each_backend))


def test_the_ex_forms_give_numbers_in_place_of_errors(device):
    a = mt.tensor([[1.0, 1, 1], [1, 0, 1], [1, 1, 0]], device=device).diag_embed()
    for function in linalg.cholesky_ex, linalg.inv_ex, linalg.lu_factor_ex, lambda a: linalg.solve_ex(a, a):
        assert function(a).info.tolist() == [0, 2, 3] and function(a).info.dtype is mt.int32


@pytest.mark.parametrize("pivots", [[0, 2], [1, 3], [1, -2], [2**40, 2], [-1, 2]])
def test_pivots_that_would_lead_outside_the_matrix_are_refused(pivots):
    for function in linalg.lu_solve, linalg.ldl_solve, lambda a, pivots, _: mt.lu_unpack(a, pivots):
        with pytest.raises(RuntimeError, match="pivots"):
            function(mt.eye(2), mt.tensor(pivots), mt.eye(2))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(("batch", "sides"), [((), ()), ((), (3,)), ((3,), ()), ((2, 1), (3,)), ((1,), (2, 1))])
def test_many_columns_are_shared_out_with_the_same_bits_at_any_thread_count(batch, sides, dtype):
    a, b = normal(*batch, 40, 40, dtype=dtype) + 20 * np.eye(40, dtype=dtype), normal(*sides, 40, 300, dtype=dtype)
    ta, tb = mt.tensor(a), mt.tensor(b)
    assert_matches(at_each_thread_count(lambda: linalg.solve(ta, tb)), np.linalg.solve(a, b), dtype, "solve")
    found = at_each_thread_count(lambda: linalg.solve_triangular(ta, tb, upper=True))
    assert_matches(found, np.linalg.solve(np.triu(a), b), dtype, "triangular")


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(5, 90, 70), (2, 30, 150), (300, 4, 3), (2, 0, 3), (2, 3, 0), (0, 3, 3)])
def test_factors_multiply_back(shape, dtype):
    a = mt.tensor(normal(*shape, dtype=dtype))
    (u, s, vh), gram = linalg.svd(a, False), a @ a.mH / 100
    (values, v), (roots, w) = linalg.eigh(gram), linalg.eig(square := a[..., : min(shape[1:]), : min(shape[1:])])
    for found, wanted in [
        (u * s[..., None, :] @ vh, a),
        (mt.matmul(*linalg.qr(a, "complete")), a),
        ((parts := linalg.lu(a)).P @ parts.L @ parts.U, a),
        (v * values[..., None, :] @ v.mH, gram),
        (w * roots[..., None, :], square.to(w.dtype) @ w),
    ]:
        assert_matches(found, wanted, dtype, shape)
    at_each_thread_count(lambda: linalg.svd(a).U)


def test_scipys_pool_has_one_thread_during_our_calls_and_its_own_number_after():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    pools, a, seen = threadpoolctl.ThreadpoolController().select(user_api="blas"), mt.randn(200, 200), set()
    with pools.limit(limits=2):
        callers = [threading.Thread(target=lambda: [linalg.svdvals(a) for _ in range(10)]) for _ in range(2)]
        for caller in callers:
            caller.start()
        while any(caller.is_alive() for caller in callers):
            seen |= {pool["num_threads"] for pool in pools.info()}
        assert 1 in seen and {pool["num_threads"] for pool in pools.info()} == {2}


@pytest.mark.parametrize("a", [[[1, 2, 3], [2, 4, 6], [1, 0, 1]], [[0, 1, 0], [0, 0, 1], [0, 0, 0]], [[0] * 3] * 3])
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_the_gradient_of_a_singular_determinant_is_the_cofactors(a, scale):
    a = np.array(a) * scale
    cofactors = [np.cross(a[i - 2], a[i - 1]) for i in range(3)]
    (x := mt.tensor(a, dtype=mt.float64, requires_grad=True)).det().backward()
    np.testing.assert_allclose(x.grad, cofactors, atol=1e-13 * (scale**2 if a.any() else 1))


def test_repeated_values_leave_these_gradients_finite():
    for function, wanted in (linalg.eigvalsh, np.eye(3)), (linalg.svdvals, np.eye(3)), (linalg.pinv, -np.ones((3, 3))):
        function(a := mt.eye(3, requires_grad=True)).sum().backward()
        np.testing.assert_allclose(a.grad, wanted, atol=1e-6)


@pytest.mark.parametrize("function", [linalg.eigh, linalg.eig, linalg.svd])
def test_a_loss_that_depends_on_arbitrary_phases_is_refused(function):
    vectors = function(mt.tensor(normal(3, 3, dtype="complex128"), requires_grad=True))[-1]
    with pytest.raises(RuntimeError, match="phases"):
        (vectors.real + vectors.imag).sum().backward()


def test_a_gradient_that_we_lack_is_refused():
    a = mt.eye(3, requires_grad=True)
    for result in linalg.ldl_factor(a).LD, mt.geqrf(a).a, linalg.qr(a[:, :2], "complete").Q, mt.igamma(a + 1, a):
        with pytest.raises(RuntimeError, match="gradient"):
            result.sum().backward()


def test_each_exponential_of_a_batch_is_scaled_by_its_own_norm():
    a = normal(4, 6, 6) * np.array([1e-9, 1, 30, np.nan])[:, None, None]
    found = linalg.matrix_exp(mt.tensor(a)).numpy()
    for i in range(3):
        assert_matches(found[i], scipy.linalg.expm(a[i]), "float64", i)
    assert np.isnan(found[3]).all()


@pytest.mark.parametrize("stored", [lambda a: a, mt.Tensor.to_sparse_csr])
def test_random_projections_recover_a_matrix_of_low_rank(stored):
    a = mt.tensor(normal(30, 3) @ normal(3, 12) + 5)
    for (u, s, v), wanted in (mt.svd_lowrank(stored(a), 4), a), (mt.pca_lowrank(stored(a), 3), a - a.mean(0)):
        assert_matches(u * s @ v.T, wanted, "float64", "")


@pytest.mark.parametrize("shapes", [((40, 30), (30, 5)), ((2, 30), (3, 30, 50)), ((3, 1, 4, 0), (2, 0, 3))])
@pytest.mark.parametrize("order", "CF")
def test_complex_products_in_any_layout(shapes, order):
    a, b = (normal(*shape, dtype="complex128").copy(order) for shape in shapes)
    for product in mt.matmul, lambda a, b: mt.einsum("...ij,...jk->...ki", a, b).mT.contiguous():
        found = product(mt.from_numpy(a), mt.from_numpy(b))
        assert found.is_contiguous()
        assert_matches(found, a @ b, "complex128", shapes)


def test_least_squares_drops_only_the_singular_values_that_it_is_told_to():
    a = mt.stack([mt.ones(20000), 1e-3 * mt.randn(20000)], 1)  # the default rcond is 2e-3 for so many rows
    for options in {"driver": "gels"}, {"rcond": -1}:
        assert mt.allclose(linalg.lstsq(a, a.sum(1), **options).solution, mt.ones(2), atol=1e-2)
    assert linalg.lstsq(mt.tensor([[1, 0], [0, 1e-9]]), mt.ones(2), -1).rank == 1


@pytest.mark.parametrize("function", [linalg.pinv, linalg.matrix_rank])
def test_two_spellings_of_a_tolerance_are_refused(function):
    with pytest.raises(TypeError, match="not both"):
        function(mt.eye(2), 1e-3, rtol=0.5)
