"""What the op table does not reach: the graphs that splitting makes, and changes by index."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import special

import microtorch
from microtorch.backends import CPU
from microtorch.formulas import TABLE

seeds = st.integers(0, 2**32)


def assert_at_each_thread_count(compute, expected):
    for threads in (1, 3):
        microtorch.set_num_threads(threads)
        result = compute()
        assert result.flags.c_contiguous and (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_an_expanded_index_moves_whole_slices(dim):
    x = microtorch.rand(3, 3, 3, requires_grad=True)
    index = microtorch.tensor([2, 0, 2]).view(3, 1, 1).movedim(0, dim).expand(3, 3, 3)
    results = [x.gather(dim, places) for places in (index, index.contiguous())]
    microtorch.testing.assert_close(*results, rtol=0, atol=0)
    microtorch.testing.assert_close(*(microtorch.autograd.grad(y, x, x.detach()) for y in results), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="index 2"):
        x.narrow(dim, 0, 2).contiguous().gather(dim, index)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vector_functions_over_their_whole_range(instruction_set, dtype):
    limits = np.finfo(dtype)
    everywhere = np.geomspace(limits.smallest_subnormal, limits.max / 2, 5000)
    near_zeros = np.concatenate([np.arange(1, 4000), np.arange(1, 700_000, 173)]) * np.pi / 2
    x = np.concatenate([everywhere, near_zeros, -near_zeros, np.linspace(-5, 5, 9999)]).astype(dtype)
    for name, reference in {"sin": np.sin, "cos": np.cos, "log": np.log, "erf": special.erf}.items():
        inputs = np.abs(x[x != 0]) if name == "log" else x
        expected = reference(inputs.astype(np.float64))
        np.testing.assert_allclose(
            CPU.elementwise(TABLE[name])(inputs), expected, 4 * limits.eps, limits.tiny, err_msg=name
        )


def test_extremes_and_choices_keep_nan_and_infinity(instruction_set):
    a, b = np.meshgrid(*[np.array([np.nan, -np.inf, -1, 2, np.inf], np.float32)] * 2)
    np.testing.assert_array_equal(CPU.elementwise(TABLE["maximum"])(a, b), np.maximum(a, b))
    np.testing.assert_array_equal(CPU.elementwise(TABLE["minimum"])(a, b), np.minimum(a, b))
    np.testing.assert_array_equal(CPU.elementwise(TABLE["clamp"])(a, b, 1.0), np.minimum(np.maximum(a, b), 1))
    np.testing.assert_array_equal(CPU.where(a > b, a, b), np.where(a > b, a, b))


@pytest.mark.parametrize("cut", [lambda x: x.split(1), lambda x: x.chunk(4), microtorch.unbind, list])
def test_all_the_pieces_share_one_node(cut, device):
    x = microtorch.ones(4, 3, device=device, requires_grad=True)
    pieces = cut(x)
    assert len({id(piece.grad_fn) for piece in pieces}) == 1
    (2 * pieces[1] + pieces[3]).sum().backward()
    assert x.grad.tolist() == [[n] * 3 for n in (0, 2, 0, 1)]


def test_a_piece_can_be_changed_in_place(device):
    x = microtorch.ones(4, device=device, requires_grad=True)
    whole = x * 1
    first, second = whole.chunk(2)
    first.mul_(3)
    (whole.sum() + first.sum() + 10 * second.sum()).backward()
    assert whole.tolist() == [3, 3, 1, 1] and x.grad.tolist() == [6, 6, 11, 11]


def test_a_bad_index_changes_nothing():
    x, index = microtorch.zeros(3), microtorch.tensor([0, 3])
    others = lambda _, i, v: x.__setitem__(i, v), lambda _, i, v: x.index_put_((i,), v, True)
    for change in (x.index_add_, x.scatter_add_, x.scatter_, x.index_copy_, *others):
        with pytest.raises((IndexError, RuntimeError), match="3"):
            change(0, index, x.new_ones(2))
    assert not x.any()


BY_INDEX = {
    "index_add_": lambda x, i, v: x.index_add_(0, i, v),
    "index_copy_": lambda x, i, v: x.index_copy_(0, i, v),
    "index_fill_": lambda x, i, v: x.index_fill_(0, i, v[0]),
    "index_put_": lambda x, i, v: x.index_put_((i,), v),
    "index_put_-accumulate": lambda x, i, v: x.index_put_((i,), v, True),
    "scatter_": lambda x, i, v: x.scatter_(0, i, v),
    "scatter_add_": lambda x, i, v: x.scatter_add_(0, i, v),
}


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", BY_INDEX)
def test_a_change_by_index_copies_nothing_else(name):
    x, index, values = microtorch.zeros(1_000_000), microtorch.tensor([7, 9]), microtorch.full((2,), 3.0)
    assert peak_bytes(lambda: BY_INDEX[name](x, index, values)) < x.nbytes / 10
    assert x[6:11].tolist() == [0, 3, 0, 3, 0] and x.sum() == 6 and x._version == 1


@pytest.mark.parametrize("name", BY_INDEX)
def test_a_change_by_index_reads_its_own_elements_first(name, device):
    x, index = microtorch.arange(1.0, 5, device=device), microtorch.tensor([1, 2, 3], device=device)
    expected = BY_INDEX[name](x.clone(), index, x[:3].clone())
    assert BY_INDEX[name](x, index, x[:3]).equal(expected)


def test_distances_and_nuclear_norms_take_memory_in_proportion():
    a, b, wide = (microtorch.randn(shape, requires_grad=True) for shape in [(256, 512), (256, 512), (2, 4000)])
    assert peak_bytes(lambda: microtorch.cdist(a, b).sum().backward()) < len(a) * b.nbytes / 4
    plain = (a[-3:, None] - b).norm(dim=-1).sum()
    microtorch.testing.assert_close(a.grad[-3:], microtorch.autograd.grad(plain, a)[0][-3:])
    assert peak_bytes(lambda: wide.norm("nuc").backward()) < 100 * wide.nbytes


def test_corners_have_pytorchs_gradients(torch):
    cases = [
        lambda x: x.prod(), lambda x: x[1:].prod(), lambda x: x.cumprod(0), lambda x: x.max(), lambda x: x.amin(),
        lambda x: x.median(), lambda x: x.clamp(0, 2), lambda x: x.maximum(x.flip(0)), lambda x: x.norm(0.5),
        lambda x: x[:2].norm(), lambda x: x[:2].norm(3), lambda x: x[:2].std(), lambda x: x.norm(float("inf")),
        lambda x: x.norm(-1), lambda x: x.abs(), lambda x: x.logaddexp(x.flip(0)), lambda x: x.sort(stable=True)[0][0],
        lambda x: x.round() * float("inf"), lambda x: x.outer(x).norm("nuc").detach() * x,
    ]  # fmt: skip
    for i, case in enumerate(cases):
        found = []
        for library in (microtorch, torch):
            x = library.tensor([0, 0, 2, 3, 3, 2], dtype=library.float64, requires_grad=True)
            found.append(library.autograd.grad(case(x).sum(), x)[0].numpy())
        np.testing.assert_allclose(*found, 1e-12, 1e-12, err_msg=f"case {i}")


@pytest.mark.filterwarnings("error")
def test_a_list_that_pytorch_reads_as_a_tuple_is_one_index_and_warns():
    x = microtorch.arange(6).view(2, 3)
    assert x[[1, 0]].shape == (2, 3) and x[[[0]] * 32].shape == (32, 1, 3) and x[[[0]], :].shape == (1, 1, 3)
    with pytest.warns(UserWarning, match="one tensor here, but a tuple in PyTorch") as caught:
        assert x[[microtorch.tensor([0, 1]), microtorch.tensor([1, 0])]].shape == (2, 2, 3)
        x[[[0], [0]]] = 9
    assert [each.filename for each in caught] == [__file__] * 2 and x.tolist() == [[9, 9, 9], [3, 4, 5]]
