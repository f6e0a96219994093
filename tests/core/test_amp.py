"""autocast and GradScaler."""

import itertools
import threading

import numpy as np
import pytest

import microtorch
from microtorch import nn
from microtorch.backends import Backend
from microtorch.backends.cuda import discovery


def tensor(library, *shape):
    return library.tensor(np.random.default_rng(len(shape)).standard_normal(shape).astype("float32"))


CALLS = {
    "linear": lambda t, F, x: F.linear(x.bfloat16(), tensor(t, 5, 4), tensor(t, 5)),
    "matmul": lambda t, F, x: x @ x.T,
    "double": lambda t, F, x: x.double() @ x.double().T,
    "baddbmm": lambda t, F, x: t.baddbmm(tensor(t, 3), x[None], x.T[None].bfloat16()),
    "conv": lambda t, F, x: F.conv1d(x[None].bfloat16(), tensor(t, 2, 3, 2), tensor(t, 2)),
    "einsum": lambda t, F, x: t.einsum("ij,kj->ik", x, x.bfloat16()),
    "attention": lambda t, F, x: F.scaled_dot_product_attention(x[None], x[None].bfloat16(), x[None], tensor(t, 3, 3)),
    "relu": lambda t, F, x: (x @ x.T).relu(),
    "residual": lambda t, F, x: x @ x.T @ x + x,
    "layer_norm": lambda t, F, x: F.layer_norm(x @ x.T, (3,), tensor(t, 3), tensor(t, 3)),
    "cross_entropy": lambda t, F, x: F.cross_entropy(x @ x.T, t.arange(3)),
    "weighted": lambda t, F, x: F.cross_entropy(x @ x.T, t.arange(3), tensor(t, 3).abs(), label_smoothing=0.1),
    "mse_loss": lambda t, F, x: F.mse_loss(x @ x.T, (x @ x.T).detach() * 2),
    "with_logits": lambda t, F, x: F.binary_cross_entropy_with_logits(x @ x.T, t.ones(3, 3)),
}


@pytest.mark.parametrize("name", CALLS)
def test_dtypes_values_and_gradients_match_pytorch(name, torch):
    found = []
    for library in (microtorch, torch):
        x = tensor(library, 3, 4).requires_grad_()
        with library.autocast("cpu"):
            result = CALLS[name](library, library.nn.functional, x)
        result.sum().backward()
        found.append([(str(t.dtype).split(".")[1], t.detach().double().numpy()) for t in (result, x.grad)])
    for (dtype, values), (expected_dtype, expected) in zip(*found):
        assert dtype == expected_dtype
        np.testing.assert_allclose(values, expected, atol=0.03 * abs(expected).max())


SPARSE_CALLS = {
    "matmul": lambda t, a, b: a @ b,
    "from_the_left": lambda t, a, b: b @ a,
    "mv": lambda t, a, b: t.mv(a, b[0]),
    "sparse.mm": lambda t, a, b: t.sparse.mm(a, b),
    "addmm": lambda t, a, b: t.addmm(t.ones(3, 3), a, b),
    "sparse.addmm": lambda t, a, b: t.sparse.addmm(t.ones(3, 3), a, b),
}


@pytest.mark.parametrize("name", SPARSE_CALLS)
@pytest.mark.parametrize("dtypes", list(itertools.product(["float32", "bfloat16"], repeat=2)), ids="-".join)
def test_sparse_products_are_lowered_as_pytorchs_are(name, dtypes, torch):
    found = []
    for library in (microtorch, torch):
        a, b = ((4 * tensor(library, 3, 3)).round().triu().to(getattr(library, dtype)) for dtype in dtypes)
        with library.autocast("cpu"):
            found.append(SPARSE_CALLS[name](library, a.to_sparse(), b))
    assert [result.dtype for result in found] == [microtorch.bfloat16, torch.bfloat16]
    assert found[0].tolist() == found[1].tolist()  # small whole numbers round nowhere


@pytest.mark.parametrize("layout", [microtorch.sparse_coo, microtorch.sparse_csr, microtorch.sparse_csc])
def test_sparse_weights_take_lowered_input_and_keep_float32_gradients(layout):
    weight, x = (2 * microtorch.eye(3)).to_sparse(layout=layout).requires_grad_(), microtorch.ones(3, 3).bfloat16()
    with microtorch.autocast("cpu"):
        results = [
            nn.functional.linear(x, weight),
            microtorch.sparse.mm(weight, x, "mean"),
            microtorch.sparse.sampled_addmm(weight, x, x).to_dense().diagonal(),
            microtorch.triangular_solve(x, weight).solution,
        ]
    assert [result.unique().tolist() for result in results] == [[2], [2], [5], [0.5]]
    results[0].sum().backward()
    assert microtorch.equal(weight.grad.to_dense(), 3 * microtorch.eye(3))
    assert weight.grad.dtype is microtorch.float32


def test_whole_layers_take_lowered_input_and_keep_float32_gradients(device):
    first, lstm, block = nn.Linear(4, 4), nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.0)
    model, x = nn.ModuleList([first, lstm, block]).to(device), tensor(microtorch, 3, 2, 4).to(device)
    with microtorch.autocast(device, microtorch.bfloat16):
        packed = lstm(nn.utils.rnn.pack_padded_sequence(first(x), [3, 2]))[0].data
        result = block(first(lstm(first(x))[0]), microtorch.zeros(3, 3, device=device))
    assert (result - block(first(lstm(first(x))[0]))).abs().max() < 0.1
    (result.sum() + packed.sum()).backward()
    assert {p.grad.dtype for p in model.parameters()} == {microtorch.float32}


def test_sparse_gradients_are_unscaled_and_checked():
    weight = microtorch.eye(2).to_sparse().requires_grad_()
    optimizer, scaler = microtorch.optim.SGD([weight]), microtorch.GradScaler("cpu")
    for factor in (3, np.inf):
        weight.grad = None
        scaler.scale((weight @ microtorch.ones(2, 1)).sum() * factor).backward()
        scaler.unscale_(optimizer), scaler.update()
        assert weight.grad.to_dense()[0, 0] == factor
    assert scaler.get_scale() == 2**15


def test_blocks_nest_decorate_and_belong_to_a_thread():
    x, seen = microtorch.ones(2, 2), []

    def note():
        seen.append(str((x @ x).dtype).split(".")[1])

    with microtorch.autocast("cpu"):
        with microtorch.autocast("cpu", enabled=False):
            note()
            microtorch.autocast("cpu", microtorch.float16)(note)()
        note()
        (thread := threading.Thread(target=note)).start(), thread.join()
    with pytest.raises(ZeroDivisionError), microtorch.autocast("cpu"):
        _ = 1 / 0
    note()
    assert seen == ["float32", "float16", "bfloat16", "float32", "float32"]


def test_a_block_governs_its_own_kind_of_device(as_cuda):
    as_cuda(Backend(np, "cuda", 0))
    here, there = microtorch.ones(2, 2), microtorch.ones(2, 2, device="cuda")
    with microtorch.cuda.amp.autocast():
        results = [here @ here, there @ there, (there @ there).softmax(0), (there @ there).sum()]
    assert [x.dtype for x in results] == [
        microtorch.float32,
        microtorch.float16,
        microtorch.float32,
        microtorch.float32,
    ]


def test_without_a_gpu_both_warn_and_step_aside(monkeypatch):
    monkeypatch.setattr(discovery, "survey", lambda: (0, ""))
    with pytest.warns(UserWarning, match="CUDA is not available"), microtorch.autocast("cuda"):
        assert not microtorch.is_autocast_enabled()
    with pytest.warns(UserWarning, match="CUDA is not available"):
        scaler = microtorch.cuda.amp.GradScaler()
    weight = microtorch.ones((), requires_grad=True)
    scaler.scale(weight * 2).backward()
    scaler.step(microtorch.optim.SGD([weight], 1)), scaler.update()
    assert (weight.item(), scaler.get_scale(), scaler.state_dict()) == (-1, 1, {})


@pytest.mark.parametrize("name, options", [("Adam", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})])
def test_scaling_follows_pytorch_step_for_step(torch, name, options):
    histories = []
    for library in (microtorch, torch):
        weight = tensor(library, 4).requires_grad_()
        optimizer, history = getattr(library.optim, name)([weight], lr=0.1, **options), []
        scaler = library.amp.GradScaler("cpu", 2.0**126, growth_interval=2)
        for factor in (np.nan, 1e-3, 1e-3, 1e-3, 1e-3, 1e-3, 1e-3, 9, 1e-3):
            optimizer.zero_grad()
            scaler.scale((weight**2).sum() * factor).backward()
            scaler.step(optimizer), scaler.update()
            state, scaler = scaler.state_dict(), library.amp.GradScaler("cpu")
            scaler.load_state_dict(state)
            history += [*weight.tolist(), *state.values()]
        histories.append(history)
    assert histories[0] == pytest.approx(histories[1], rel=1e-5)


def test_scaling_saves_gradients_that_float16_would_lose(device):
    found = []
    for enabled in (False, True):
        layer, scaler = nn.Linear(1, 1, device=device), microtorch.GradScaler(device, enabled=enabled)
        with microtorch.autocast(device, microtorch.float16):
            loss = layer(microtorch.ones(1, device=device)).float().sum() * 1e-8
        scaler.scale(loss).backward()
        scaler.unscale_(microtorch.optim.SGD(layer.parameters()))
        found.append(layer.weight.grad.item())
    assert found == pytest.approx([0, 1e-8], rel=1e-3)


def test_calls_out_of_order_are_refused():
    weight = microtorch.ones(1, requires_grad=True)
    optimizer, scaler = microtorch.optim.SGD([weight]), microtorch.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="call step"):
        scaler.update()
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    for again in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="already"):
            again(optimizer)
    assert weight.grad.item() == 1
