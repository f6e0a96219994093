"""The cuSPARSE route, with SciPy standing in for CuPy. This checks what we pass and expect, and not a GPU."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import microtorch
from microtorch.backends.cuda import sparse as route
from microtorch.core.tensor import wrap
from sparse_tensors.samples import assert_close, normal, thinned


def spmv(a, x, transa=False):
    assert x.ndim == 1 and x.flags.c_contiguous
    return (a.T if transa else a) @ x


def spmm(a, b, transa=False, transb=False):
    assert b.flags.f_contiguous
    return np.asfortranarray((a.T if transa else a) @ (b.T if transb else b))


def spsm(a, b, lower=True, unit_diag=False):
    assert b.flags.f_contiguous and type(lower) is type(unit_diag) is bool
    assert not (scipy.sparse.triu(a, 1) if lower else scipy.sparse.tril(a, -1)).nnz
    return np.asfortranarray(scipy.linalg.solve_triangular(a.toarray(), b, lower=lower, unit_diagonal=unit_diag))


@pytest.fixture
def backend(monkeypatch):
    routines = SimpleNamespace(spmv=spmv, spmm=spmm, spsm=spsm, spgemm=lambda a, b: (a @ b).sorted_indices())
    monkeypatch.setattr(route, "import_module", {"cupyx.cusparse": routines, "cupyx.scipy.sparse": scipy.sparse}.get)
    backend = route.CudaSparse(np, "cpu", None)
    backend.capture = None
    return backend


@pytest.mark.parametrize("layout", [microtorch.sparse_csr, microtorch.sparse_csc])
def test_products_and_solves(backend, layout):
    rng = np.random.default_rng(0)
    a, x = thinned(rng, (6, 6)) + 4 * np.eye(6), normal(rng, (6, 3))
    ta, tx = wrap(a, backend).to_sparse(layout=layout), wrap(x, backend)
    assert_close(microtorch.addmm(tx, ta, tx, alpha=2, beta=3), 2 * a @ x + 3 * x)
    assert_close(ta @ tx[:, 1], a @ x[:, 1])
    assert_close(tx.T @ ta, x.T @ a)
    assert_close(ta @ ta.T, a @ a.T)
    for upper, transpose, unit in itertools.product([False, True], repeat=3):
        expected = scipy.linalg.solve_triangular(a, x, int(transpose), not upper, unit)
        assert_close(microtorch.triangular_solve(tx, ta, upper, transpose, unit).solution, expected)
    empty = wrap(a * 0, backend).to_sparse(layout=layout)
    assert_close(empty @ ta @ tx, x * 0)
    assert_close(microtorch.triangular_solve(tx, empty).solution, x * np.nan)
    assert_close(microtorch.triangular_solve(tx, empty, unitriangular=True).solution, x)


def test_refusals_name_the_routine(backend):
    a, x = wrap(np.diag([1.0, 0.0]), backend).to_sparse_csr(), wrap(np.ones((2, 2)), backend)
    with pytest.raises(NotImplementedError, match="spsm needs every diagonal entry"):
        microtorch.triangular_solve(x, a)
    backend.capture = object()
    with pytest.raises(NotImplementedError, match="spgemm cannot run while a graph"):
        a @ a
    assert (a @ x).tolist() == [[1, 1], [0, 0]]
