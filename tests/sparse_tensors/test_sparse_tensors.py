"""Making, converting, exchanging, printing and training sparse tensors."""

import copy
import inspect
import io
import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st

import microtorch
from microtorch import nn, optim, sparse, sparse_bsr_tensor, sparse_coo_tensor, sparse_csr_tensor, tensor
from sparse_tensors.samples import (
    DTYPES,
    LAYOUTS,
    SPARSE,
    assert_canonical,
    assert_close,
    dense,
    index_tensors,
    normal,
    stored,
    thinned,
)

A = thinned(np.random.default_rng(0), (4, 6), density=0.3)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(LAYOUTS, SPARSE)))
def test_conversions_keep_the_elements(source, target):
    rng = np.random.default_rng(1)
    for dtype, shape in zip([*DTYPES, "int32", "bool"], [(4, 6), (0, 6), (12, 12), (4, 0), (8, 6), (4, 2)]):
        array = thinned(rng, shape, dtype)
        for start, expected in [(stored(array, source), array), (stored(array.T, source).T, array)]:
            layout = getattr(microtorch, f"sparse_{target}")
            result = start.to_sparse(layout=layout, blocksize=(4, 2) if target[0] == "b" else None)
            assert result.layout is layout and result.dtype is start.dtype
            np.testing.assert_array_equal(dense(result), expected)
            if target != "coo":
                assert_canonical(result)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", SPARSE)
def test_parts_are_pytorchs(torch, layout):
    ours = stored(A, layout)
    block = (2, 3) if layout[0] == "b" else None
    theirs = torch.tensor(A).to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=block)
    for mine, other in [(ours, theirs), (ours.t(), theirs.t())]:
        if layout == "coo":
            assert mine.is_coalesced() == other.is_coalesced()
            mine, other = mine.coalesce(), other.coalesce()
        for name in [*microtorch.sparse.storage.INDEX_NAMES[mine.layout], "values"]:
            np.testing.assert_array_equal(getattr(mine, name)().numpy(), getattr(other, name)().numpy(), strict=True)
        assert (mine._nnz(), mine.is_sparse, mine.sparse_dim()) == (other._nnz(), other.is_sparse, other.sparse_dim())


@pytest.mark.parametrize("layout", SPARSE)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**32 - 1))
def test_unsorted_and_repeated_indices_are_sorted_and_summed(layout, seed):
    rng = np.random.default_rng(seed)
    count, block = rng.integers(12), (2, 3) if layout[0] == "b" else ()
    major, minor = np.sort(rng.integers(3, size=count)), rng.integers(3, size=count)
    values, (height, width) = tensor(normal(rng, (count, *block)), requires_grad=True), block or (1, 1)
    expected, pointers = np.zeros((3, 3, height, width)), np.searchsorted(major, range(4))
    np.add.at(
        expected, (minor, major) if layout[2] == "c" else (major, minor), dense(values).reshape(-1, height, width)
    )
    expected = expected.transpose(0, 2, 1, 3).reshape(3 * height, 3 * width)
    if layout == "coo":
        result = sparse_coo_tensor(np.stack([major, minor]), values, (3, 3))
    else:
        result = getattr(microtorch, f"sparse_{layout}_tensor")(pointers, minor, values, expected.shape)
        assert_canonical(result)
    assert_close(result, expected)
    result.sum().backward()
    assert (values.grad == 1).all()


def test_a_row_with_repeated_columns():
    row = sparse_csr_tensor([0, 3], [2, 0, 2], [1, 2, 3])
    assert (row.to_dense().tolist(), row.col_indices().tolist(), row.dtype) == ([[2, 0, 4]], [0, 2], microtorch.int64)


def test_index_width():
    def empty(width):
        return sparse_csr_tensor(np.zeros(2, np.int32), np.zeros(0, np.int32), [], (1, width))

    assert [part.dtype for part in index_tensors(empty(2**31))] == [microtorch.int64] * 2
    assert [part.dtype for part in index_tensors(empty(2**31 - 1))] == [microtorch.int32] * 2
    narrow = stored(A, "csr", index_dtype=microtorch.int32)
    assert (narrow @ narrow.T).col_indices().dtype is microtorch.int32
    assert (narrow @ stored(A.T, "csr")).col_indices().dtype is microtorch.int64


def test_coo_has_any_rank_and_any_size():
    cube = thinned(np.random.default_rng(0), (2, 3, 4))
    assert_close(stored(cube, "coo").permute(2, 0, 1), cube.transpose(2, 0, 1))
    assert_close(sparse.sum(stored(cube, "coo"), (0, 2)), cube.sum((0, 2)))
    vast = sparse_coo_tensor([[2**31], [7]], [1.0], (2**31 + 1, 2**31))
    assert (vast + vast * 2).T.coalesce().indices().tolist() == [[7], [2**31]]
    assert sparse_coo_tensor(size=(2, 3)).to_dense().tolist() == [[0] * 3] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sparse_csr_tensor([1, 2], [0, 1], [1, 1]), r"crow_indices\[0\] is 1, but must be 0"),
        (lambda: sparse_csr_tensor([0, 2, 1, 2], [0, 1], [1, 1]), r"crow_indices\[2\] is 1, less than"),
        (lambda: sparse_csr_tensor([0, 1, 3], [0, 1], [1, 1]), r"crow_indices\[2\] is 3, but must be .* 2"),
        (lambda: sparse_csr_tensor([0, 2], [0, 1], [1, 1], (2, 2)), "must have 3 elements"),
        (lambda: sparse_csr_tensor([], [], []), "must have 1 elements"),
        (lambda: sparse_csr_tensor([0, 2], [0, 1], [1]), "2 elements, but there are 1 values"),
        (lambda: sparse_csr_tensor([0, 2], [0, 2], [1, 1], (1, 2)), r"col_indices\[1\] is 2, which is out of range"),
        (lambda: sparse_csr_tensor([0, 1], [2**32], [1], (1, 2)), r"col_indices\[0\] is 4294967296"),
        (lambda: microtorch.sparse_csc_tensor([0, 1], [-1], [1], (2, 1)), r"row_indices\[0\] is -1"),
        (lambda: sparse_csr_tensor([0, 1], [0.5], [1]), "integers"),
        (lambda: sparse_csr_tensor([0, 1], [0], [1], (1, -1)), "none negative"),
        (lambda: sparse_csr_tensor([0, 1], [0], [[1, 2]]), "dense dimensions"),
        (lambda: sparse_bsr_tensor([0, 1], [0], np.ones((1, 2, 2)), (2, 3)), "do not divide .* dimension 1"),
        (lambda: sparse_bsr_tensor([0, 1], [1], np.ones((1, 2, 2)), (2, 2)), r"col_indices\[0\] is 1"),
        (lambda: sparse_bsr_tensor([0, 1], [0], np.ones((1, 0, 2))), "positive"),
        (lambda: sparse_coo_tensor([[0, 5], [0, 0]], [1, 1], (2, 2)), r"indices\[0, 1\] is 5, which is out of range"),
        (lambda: sparse_coo_tensor([[0], [0]], [1], (2**40, 2**40)), "overflows"),
        (lambda: sparse_coo_tensor([[0], [0]], [1], (2,)), "size must be 2 numbers"),
        (lambda: tensor(A).to_sparse_bsr((3, 3)), "do not divide .* dimension 0"),
        (lambda: tensor(A).to_sparse(1), "dense dimensions"),
        (lambda: tensor(A[None]).to_sparse_csr(), "3 dimensions"),
        (lambda: stored(A, "csc").crow_indices(), "has ccol_indices and row_indices"),
        (lambda: tensor(A).values(), "expected a sparse tensor"),
    ],
)
def test_bad_structure_is_refused(make, message):
    with pytest.raises(RuntimeError, match=message):
        make()


@pytest.mark.parametrize("layout", SPARSE)
def test_users_cannot_reach_the_indices_that_kernels_read(layout):
    model = stored(A, layout)
    given = [part.clone() for part in index_tensors(model)]
    a = getattr(microtorch, f"sparse_{layout}_tensor")(*given, model.values(), A.shape)
    for part in given:
        part.fill_(2**30)
    for part in index_tensors(a):
        with pytest.raises(RuntimeError, match="read-only"):
            part.fill_(2**30)
        owner = part.numpy()
        while owner.base is not None:
            owner = owner.base
        owner.flags.writeable = True
        owner[...] = 2**30
    assert_close(a @ tensor(np.eye(6)), A)
    assert_close(pickle.loads(pickle.dumps(a)), A)


@pytest.mark.parametrize("layout", SPARSE)
def test_transposes_share_their_values(layout):
    a = stored(A, layout)
    a.T.values().mul_(2)
    assert_close(a, 2 * A)
    assert a.T.T.layout is a.layout and a.mT.data_ptr() == a.data_ptr()


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "bsr_array", "coo_array"])
def test_scipy_shares_values_but_not_indices(kind):
    theirs = getattr(scipy.sparse, kind)(A)
    ours = sparse.from_scipy(theirs)
    back = sparse.to_scipy(ours)
    assert back.format == theirs.format == ours.layout.name.removeprefix("sparse_")
    theirs.data *= 2
    (theirs.coords[0] if kind == "coo_array" else theirs.indices)[:] = 99
    assert_close(ours, 2 * A)
    np.testing.assert_array_equal(back.toarray(), 2 * A)
    assert not any(
        part.flags.writeable for part in (back.coords if kind == "coo_array" else (back.indptr, back.indices))
    )
    np.testing.assert_allclose((back @ back.T + sparse.to_scipy(ours.T).T @ back.T).toarray(), 8 * A @ A.T)


def test_other_scipy_formats_and_bad_exchanges(run_python):
    assert_close(sparse.from_scipy(scipy.sparse.lil_array(A)), A)
    assert_close(sparse.from_scipy(scipy.sparse.csr_array(A[0])), A[0])
    with pytest.raises(TypeError, match="ndarray"):
        sparse.from_scipy(A)
    with pytest.raises(RuntimeError, match="requires grad"):
        sparse.to_scipy(stored(A, "csr").requires_grad_())
    assert run_python("import sys, microtorch.sparse; print('scipy' in sys.modules)").strip() == "False"


def test_printing():
    assert repr(sparse_csr_tensor([0, 1, 2], [1, 0], [1.5, 2], dtype=microtorch.float64, requires_grad=True)) == (
        "tensor(crow_indices=tensor([0, 1, 2]),\n"
        "       col_indices=tensor([1, 0]),\n"
        "       values=tensor([1.5000, 2.0000]),\n"
        "       size=(2, 2), nnz=2, layout=microtorch.sparse_csr, dtype=microtorch.float64, requires_grad=True)"
    )
    assert str(microtorch.eye(2).to_sparse()).startswith("tensor(indices=tensor([[0, 1],\n" + " " * 23 + "[0, 1]]),")


@pytest.mark.parametrize("layout", SPARSE)
def test_changes_in_place(layout):
    a, other = stored(A, layout), np.roll(A, 1)
    values = a.values()
    a *= 3
    assert_close(values, 3 * dense(stored(A, layout).values()))
    a.data.add_(stored(other, "csc"), alpha=2)
    assert_close(a, 3 * A + 2 * other)
    assert_close(tensor(A).add_(a), 4 * A + 2 * other)
    count = a._nnz()
    assert not dense(a.zero_()).any() and a._nnz() == microtorch.zeros_like(a)._nnz() == count
    with pytest.raises(RuntimeError, match="cannot write"):
        a += tensor(A)
    for target in (a, a.values()):
        with pytest.raises(RuntimeError, match="while history is recorded"):
            target.mul_(tensor(2.0, requires_grad=True))


def test_values_changed_after_construction_keep_gradients_true():
    leaf = tensor([1.0], requires_grad=True)
    computed = leaf * 2
    a = sparse_csr_tensor([0, 1], [0], computed)
    computed *= 3
    a.sum().backward()
    assert a.item() == leaf.grad.item() == 2


@pytest.mark.parametrize("layout", ["csr", "bsc", "coo"])
def test_every_method_works_or_refuses_clearly(layout):
    """Whatever does not refuse must agree with the dense tensor."""
    square = A[:, :4] + np.diag([0.5, 0.25, 0, 0])
    about_storage = {"data_ptr", "is_contiguous", "sparse_dim", "dense_dim", "is_sparse", "is_sparse_csr", "layout"}
    about_storage |= {"fill_", "sparse_mask", "new", "new_empty"}
    checked = 0
    for name in (name for name in dir(microtorch.Tensor) if name[0] != "_" and name not in about_storage):
        for arguments in [(), (1,), (2,), (0, 1), ("same",), ("dense",), ("dense", "same"), (0, "index")]:

            def call(x, name=name, arguments=arguments):
                microtorch.manual_seed(0)
                known = {"same": x.clone(), "dense": tensor(square), "index": tensor([1, 0])}
                member = getattr(x, name)
                return member(*(known.get(item, item) for item in arguments)) if inspect.ismethod(member) else member

            try:
                expected = call(tensor(square))
            except Exception:
                continue
            try:
                result = call(stored(square, layout))
            except (RuntimeError, TypeError) as error:
                assert "sparse" in str(error) and "SparseArray" not in str(error), (name, arguments)
                continue
            if isinstance(expected, microtorch.Tensor):
                checked += 1
                np.testing.assert_allclose(
                    dense(result.cdouble()), dense(expected.cdouble()), 1e-12, 1e-12, err_msg=name
                )
    assert checked > 100


def pruned_pair(layout, seed=0):
    microtorch.manual_seed(seed)
    linear = nn.Linear(6, 4, dtype=microtorch.float64)
    with microtorch.no_grad():
        linear.weight *= tensor(np.roll(A, seed) != 0)
    block = (2, 1) if layout[0] == "b" else None
    return linear, nn.SparseLinear.from_linear(linear, getattr(microtorch, f"sparse_{layout}"), block)


OPTIMISERS = {
    "csr": lambda p: optim.AdamW(p, 0.1, amsgrad=True),
    "csc": lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
    "bsr": lambda p: optim.RMSprop(p, momentum=0.5),
    "bsc": lambda p: optim.Adagrad(p, initial_accumulator_value=1),
    "coo": lambda p: optim.Adadelta(p),
}


@pytest.mark.parametrize("layout", SPARSE)
def test_sparse_linear_trains_as_a_masked_linear_does(layout):
    linear, layer = pruned_pair(layout)
    mask, x = layer.weight.detach().clone().fill_(1).to_dense(), microtorch.randn(2, 5, 6, dtype=microtorch.float64)
    linear.weight.register_hook(lambda grad: grad * mask)
    before = dense(layer.weight)
    for model in (linear, layer):
        optimizer = OPTIMISERS[layout](model.parameters())
        for step in range(4):
            optimizer.zero_grad(set_to_none=step % 2)
            model(x).sin().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert (dense(layer.weight) != before).any()
    assert_close(layer.weight, dense(linear.weight))
    assert_close(layer(x[0, 0]), dense(linear(x[0, 0])))


def test_lbfgs_fits_the_stored_values():
    weight, x = nn.Parameter(stored(A, "csr") * 0), tensor(normal(np.random.default_rng(0), (6, 20)))
    optimizer = optim.LBFGS([weight], line_search_fn="strong_wolfe", max_iter=50)

    def closure():
        optimizer.zero_grad()
        (loss := ((weight @ x - tensor(A) @ x) ** 2).sum()).backward()
        return loss

    optimizer.step(closure)
    np.testing.assert_allclose(dense(weight), A, atol=1e-4)


@pytest.mark.parametrize("layout", SPARSE)
def test_a_sparse_layer_is_copied_saved_and_cast(layout):
    (_, layer), (linear, other) = pruned_pair(layout), pruned_pair(layout, seed=1)
    x = microtorch.randn(3, 6, dtype=microtorch.float64)
    layer(x).sum().backward()
    microtorch.save(layer.state_dict(), file := io.BytesIO())
    other.load_state_dict(microtorch.load(io.BytesIO(file.getvalue())))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), other):
        assert type(twin.weight) is nn.Parameter and twin.weight.requires_grad
        assert twin.weight.layout is layer.weight.layout and twin.weight.data_ptr() != layer.weight.data_ptr()
        assert_close(twin(x), dense(layer(x)))
    with pytest.raises(RuntimeError, match="layout mismatch for weight"):
        layer.load_state_dict(linear.state_dict())
    assert layer.float().weight.grad.dtype is microtorch.float32
    assert_close(layer(x.float()), dense(other(x)))
    assert f"layout=sparse_{layout}, nnz={layer.weight._nnz()}" in repr(layer)


def test_state_for_another_pattern_is_refused():
    (_, layer), (_, other) = pruned_pair("csr"), pruned_pair("csr", seed=1)
    optimizer = optim.Adam(layer.parameters())
    layer.weight.sum().backward()
    optimizer.step()
    layer.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="does not have the pattern"):
        optimizer.step()
    assert_close(layer.weight, dense(other.weight))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_transposed_copies(instruction_set, dtype):
    for shape in [(8, 8), (9, 33), (70, 17), (130, 65)]:
        array = normal(np.random.default_rng(0), shape, dtype)
        result = tensor(array).T.contiguous()
        assert result.is_contiguous() and (result.numpy() == array.T).all()


def test_the_gcn_example_learns_two_communities(tmp_path):
    train_gcn = pytest.importorskip("train_gcn", reason="the examples need tqdm")
    rng, labels, nodes = np.random.default_rng(0), np.arange(200) % 2, np.arange(200)
    features = rng.random((200, 40)) < np.where(np.arange(40) % 2 == labels[:, None], 0.15, 0.05)
    edges = 2 * rng.integers(100, size=(2, 600)) + rng.integers(2, size=600)
    splits = {"train": nodes[:20], "validation": nodes[20:40], "test": nodes[40:]}
    np.savez(tmp_path / "graph.npz", features=features, labels=labels, edges=edges, **splits)
    graph = train_gcn.load_graph(tmp_path / "graph.npz")
    assert train_gcn.accuracy(train_gcn.train(graph, seed=0, epochs=60), graph, graph.test) > 0.95
