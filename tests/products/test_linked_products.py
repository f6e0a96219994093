"""Block-sparse and routed products on the dense tiles, against dense NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import microtorch
from microtorch import einsum, from_numpy, nn, quant, sparse
from microtorch.autograd import gradcheck, gradgradcheck
from microtorch.backends import CPU
from microtorch.contraction import Routed


def whole(rng, shape, dtype="float32"):
    """Small integers, whose sums are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def leaf(array):
    return from_numpy(array).requires_grad_()


def blocked(rng, grid, block, dtype, values=whole):
    """A matrix with an empty row of blocks, a full one and an empty column, and which of its elements are stored."""
    cells = rng.random(grid) < 0.5
    cells[1], cells[0], cells[:, 0] = True, False, False
    mask = np.kron(cells, np.ones(block, bool))
    matrix = values(rng, mask.shape, dtype) * mask
    matrix[:: block[0], :: block[1]] = cells  # so that no block is dropped
    return matrix, mask


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layout", [microtorch.sparse_bsr, microtorch.sparse_bsc], ids=str)
@pytest.mark.parametrize(
    ("grid", "block", "count"),
    [
        ((3, 4), (8, 8), 1),
        ((9, 20), (16, 16), 37),
        ((4, 30), (9, 21), 7),
        ((2, 3), (80, 70), 3),
        ((8, 3), (8, 12), 600),
    ],
)
def test_blocks_and_their_gradients(instruction_set, dtype, layout, grid, block, count):
    rng = np.random.default_rng(0)
    matrix, mask = blocked(rng, grid, block, dtype)
    x, grad = (whole(rng, (n, count), dtype) for n in matrix.shape[::-1])
    forms = [
        lambda a, b: a @ b,
        lambda a, b: nn.functional.linear(b.mT.contiguous(), a).mT,
        lambda a, b: sparse.addmm(from_numpy(matrix @ x), a, b, beta=-1, alpha=2),
    ]
    for scale, form in zip([1, 1, 2], forms):
        a, b = from_numpy(matrix).to_sparse(layout=layout, blocksize=block).requires_grad_(), leaf(x)
        result = form(a, b)
        assert_array_equal(result.numpy(force=True), matrix @ x)
        result.backward(from_numpy(grad))
        assert a.grad.layout == layout
        assert_array_equal(a.grad.to_dense().numpy(), scale * (grad @ x.T) * mask)
        assert_array_equal(b.grad.numpy(), scale * matrix.T @ grad)
    sampled = sparse.sampled_addmm(a.detach(), from_numpy(grad), from_numpy(x).mT, beta=2)
    assert_array_equal(sampled.to_dense().numpy(), 2 * matrix + (grad @ x.T) * mask)


def test_an_absent_block_does_not_meet_a_nan():
    matrix, _ = blocked(np.random.default_rng(0), (3, 3), (8, 8), "float32")
    x = np.ones((24, 20), "float32")
    x[:8] = np.nan
    assert_array_equal((from_numpy(matrix).to_sparse_bsr((8, 8)) @ from_numpy(x)).numpy(), matrix @ np.ones_like(x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("stored", ["kn", "nk"])
@pytest.mark.parametrize(
    ("m", "experts", "k", "n"), [(1, 3, 1, 1), (20, 9, 5, 3), (700, 2, 9, 17), (150, 4, 300, 290), (12, 3, 70, 1)]
)
def test_routes_and_their_gradients(instruction_set, dtype, stored, m, experts, k, n):
    rng = np.random.default_rng(0)
    x, stack, grad = (whole(rng, shape, dtype) for shape in ((m, k), (experts + 1, k, n), (m, 2, n)))
    routes = rng.integers(experts, size=(m, 2))  # the last matrix is never chosen, and a row may choose one twice
    turned = (lambda w: w) if stored == "kn" else (lambda w: w.mT.copy())
    a, b = leaf(x), leaf(turned(stack))
    result = einsum(f"mk,mt{stored}->mtn", a, Routed(b, from_numpy(routes)))
    result.backward(from_numpy(grad))
    shares = grad * (routes == np.arange(experts + 1)[:, None, None])[..., None]
    assert_array_equal(result.numpy(force=True), (x @ stack)[routes, np.arange(m)[:, None]])
    assert_array_equal(a.grad.numpy(), (shares.sum(2) @ stack.mT).sum(0))
    assert_array_equal(b.grad.numpy(), turned(x.T @ shares.sum(2)))


def test_second_derivatives_match_finite_differences():
    rng = np.random.default_rng(0)
    pointers, columns, routes = (microtorch.tensor(x) for x in ([0, 1, 3], [1, 0, 1], [[0, 1], [1, 1], [0, 2]]))

    def block_sparse(values, x):
        a = microtorch.sparse_bsr_tensor(pointers, columns, values, (16, 16))
        return (a @ x).mT @ a

    def routed(stack, x):
        return einsum("mk,mtkn->mn", x, Routed(stack, routes))

    for function, shapes in ((block_sparse, [(3, 8, 8), (16, 1)]), (routed, [(3, 2, 4), (3, 2)])):
        inputs = [leaf(rng.standard_normal(shape)) for shape in shapes]
        assert gradcheck(function, inputs)
        assert gradgradcheck(function, inputs)


@pytest.mark.parametrize("sums", [False, True])
def test_a_job_follows_new_indices_and_gives_the_same_bits_on_any_threads(sums):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((40, 30, 50), "float32"), rng.standard_normal((3, 50, 130), "float32")
    indices = [np.zeros(60, np.int64) for _ in range(3)]
    arguments = a, indices[0], b, indices[1], indices[2] if sums else None, 2 if sums else 60, ("pmk", "pkn", "pmn")
    jobs = []
    for threads in (1, 2, 5):
        microtorch.set_num_threads(threads)
        jobs.append(CPU.linked_matmul.prepare(*arguments))
        jobs[-1].run()
    for index, limit in zip(indices, (40, 3, 2)):
        index[:] = rng.integers(limit, size=60)
    assert_allclose(jobs[0].run(), CPU.linked_matmul.reference(*arguments), atol=1e-3)
    for job in jobs[1:]:
        assert_array_equal(job.run(), jobs[0].result)
    indices[1][7] = 3
    assert jobs[0].run() is None


def test_layers_under_capture_and_the_function_transforms():
    linear = nn.Linear(32, 16)
    linear.weight.data[:8, 8:] = 0
    blocks = nn.SparseLinear.from_linear(linear, microtorch.sparse_bsr, (8, 8))
    small = quant.quantize_model(linear, "int8").requires_grad_(False)
    for layer, weight in ((blocks, linear.weight), (small, small.weight)):
        captured = microtorch.capture(layer)
        with microtorch.no_grad():
            for x in microtorch.randn(4, 3, 32):
                assert captured(x).allclose(x @ weight.mT + linear.bias, atol=1e-5)
        assert microtorch.func.vmap(layer)(x).allclose(x @ weight.mT + linear.bias, atol=1e-5)
        assert microtorch.func.jvp(layer, (x,), (x,))[1].allclose(x @ weight.mT, atol=1e-5)
