"""All of the "cuda" device that needs no GPU. Backends on host memory stand in for it: CuPy takes no part."""

import dataclasses
import gc
from types import SimpleNamespace

import numpy as np
import pytest
from every_op import test_ops

import microtorch
from microtorch import cuda, nn
from microtorch.backends import Backend, backend_for
from microtorch.backends.common.sparse import Rows
from microtorch.backends.cuda import discovery
from microtorch.backends.cuda.capturing import Capture


@pytest.fixture
def reference(as_cuda):
    return as_cuda(Backend(np, "cuda", 0))


@pytest.fixture
def kernels(as_cuda, on_host):
    on_host.launches.clear()
    yield as_cuda(on_host)
    on_host.capture = None


@test_ops.rows(lambda row: "ldl_" not in row.name)  # which only the CPU has
@pytest.mark.parametrize("stand_in", ["reference", "kernels"])
def test_the_op_table(row, stand_in, request):
    request.getfixturevalue(stand_in)
    test_ops.test_values_match_the_reference_in_every_dtype(row, "cuda")
    if row.order and {"float64", "float32"} <= {*row.dtypes}:
        for sample in row.samples:
            found = []
            for device in ("cuda", "cpu"):
                function, variables = test_ops.of_variables(row, sample, "float64", device)
                found.append(test_ops.gradients(microtorch, function(*variables), variables) if variables else ())
            test_ops.assert_matches(*found, "float64", sample)
    if stand_in == "kernels":  # but for indices, which NumPy would refuse by itself
        bad = [case for case in row.bad if not any(isinstance(x, np.ndarray | list) for x in case[0].args)]
        test_ops.test_bad_input_is_refused_with_its_values(dataclasses.replace(row, bad=bad), "cuda")


@pytest.mark.parametrize(
    "index, wrong",
    [
        (([3, -5],), "-5 .* size 4"),
        ((..., [True]), "does not match dimension 2"),
        ((..., [6]), "6 .* size 6"),
        ((np.ones((4, 5), bool), [7]), "7 .* size 6"),
    ],
)
def test_each_index_is_checked_against_its_own_axis(kernels, index, wrong):
    kernels.checked(np.empty((4, 5, 6)), (np.array([-4, 3]), ..., np.array([5])))
    kernels.synchronize()
    with pytest.raises(IndexError, match=wrong):
        kernels.checked(np.empty((4, 5, 6)), tuple(item if item is ... else np.array(item) for item in index))
        kernels.synchronize()


def test_switches_and_scaling_import_no_cupy(run_python):
    code = """
        import sys
        class Refuse:
            def find_spec(self, name, *rest):
                assert name not in ("cupy", "nvmath", "cuda"), name
        sys.meta_path.insert(0, Refuse())
        import microtorch as torch
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
        print(torch.get_float32_matmul_precision(), torch.backends.mps.is_available(), torch.cuda.memory_allocated())
        torch.set_float32_matmul_precision("highest")
        torch.cuda.empty_cache(), torch.GradScaler("cpu"), torch.cuda.amp.autocast(enabled=False)
        print(torch.backends.cuda.matmul.allow_tf32)
    """
    assert run_python(code).split() == ["high", "False", "0", "False"]
    with pytest.raises(ValueError, match="'low'"):
        microtorch.set_float32_matmul_precision("low")


def test_without_cupy_the_error_says_what_to_install(run_python):
    code = """
        import sys
        sys.modules["cupy"] = None
        import microtorch
        microtorch.cuda.manual_seed_all(1)
        print(microtorch.cuda.is_available(), microtorch.cuda.device_count())
        try:
            microtorch.nn.Linear(1, 1).to("cuda")
        except RuntimeError as error:
            print(error)
    """
    printed = run_python(code)
    assert printed.startswith("False 0\n") and "CuPy is not installed" in printed and '".[cuda13]"' in printed


def test_with_cupy_but_no_gpu_the_error_says_so():
    pytest.importorskip("cupy", reason="CuPy is not installed")
    pytest.importorskip("microtorch.backends.cuda.gpu", reason="NVIDIA's bindings are not installed")
    if cuda.is_available():
        pytest.skip("there is a GPU")
    for ask in (lambda: microtorch.ones(1, device="cuda"), cuda.synchronize, cuda.get_device_name, cuda.Stream):
        with pytest.raises(RuntimeError, match="CuPy is installed, but finds no GPU"):
            ask()


def test_a_process_uses_one_gpu_that_exists(monkeypatch):
    monkeypatch.setattr(discovery, "survey", lambda: (2, ""))
    monkeypatch.setattr(discovery, "in_use", None)
    with pytest.raises(RuntimeError, match="cuda:2.*the number of GPUs is 2"):
        backend_for("cuda", 2)
    monkeypatch.setattr(discovery, "in_use", SimpleNamespace(index=0))
    with pytest.raises(RuntimeError, match="cuda:1.*uses cuda:0"):
        backend_for("cuda", 1)
    monkeypatch.undo()


@pytest.mark.parametrize(
    "mix",
    [microtorch.add, microtorch.matmul, microtorch.Tensor.mul_, nn.functional.mse_loss, lambda *xs: microtorch.cat(xs)],
)
def test_mixing_devices_is_an_error_that_names_both(reference, mix):
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        mix(microtorch.ones(2, 2, device="cuda"), microtorch.ones(2, 2))


def test_gradients_cross_devices_and_numpy_refuses(reference):
    x = microtorch.ones(2, requires_grad=True)
    (x.cuda() * microtorch.tensor(3.0)).sum().backward()
    assert x.grad.device.type == "cpu" and x.grad.tolist() == [3, 3]
    with pytest.raises(TypeError, match="cpu"):
        x.detach().cuda().numpy()


def test_running_out_of_memory_has_its_own_error():
    with pytest.raises(cuda.OutOfMemoryError, match="empty: out of memory"):
        microtorch.empty(2**58)


def training(device, dropout=0.0):
    microtorch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(dropout), nn.Linear(8, 3)).to(device)
    x, y = microtorch.randn(16, 4).to(device), microtorch.randint(3, (16,)).to(device)
    optimizer = microtorch.optim.Adam(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step, optimizer


def test_training_matches_the_cpu_and_never_waits(kernels):
    here, there = training("cpu")[0], training("cuda")[0]
    waits = kernels.waits
    losses = [there() for _ in range(5)]
    assert kernels.waits == waits
    assert sum("Adam" in launch[1].type for launch in kernels.launches if launch[0] == kernels.launch) == 5
    assert [loss.item() for loss in losses] == pytest.approx([here().item() for _ in range(5)], rel=1e-5)


LAYERS = {  # with an input's shape, and the launches of our kernels and cuBLAS's; CuPy's copies are not seen here
    "cnn": (lambda: nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.MaxPool2d(2)), (4, 2, 6, 6), 15),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0), (5, 3, 8), 38),
    "lstm": (lambda: nn.LSTM(4, 6), (5, 3, 4), 27),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_match_the_cpu_in_few_launches(kernels, name):
    make, shape, most = LAYERS[name]
    model, x, gradients = make(), microtorch.randn(shape), []
    for device in ("cpu", "cuda"):
        result = model.to(device)(x.to(device))
        loss = (result[0] if name == "lstm" else result).sin().sum()
        gradients.append(microtorch.autograd.grad(loss, list(model.parameters())))
    assert len(kernels.launches) <= most
    microtorch.testing.assert_close([each.cpu() for each in gradients[1]], list(gradients[0]), rtol=1e-4, atol=1e-4)


def test_a_parameter_that_is_listed_twice_takes_two_steps(each_backend):
    weight = microtorch.ones(3, device=each_backend, requires_grad=True)
    weight.grad = microtorch.ones_like(weight)
    with pytest.warns(UserWarning, match="duplicate"):
        microtorch.optim.Adam([weight, weight], 0.1).step()
    assert weight.tolist() == pytest.approx([0.8] * 3)


@pytest.mark.parametrize("second, launches", [(slice(4, 8), 1), (slice(2, 2), 1), (slice(0, 4), 2), (slice(3, 8), 2)])
def test_arrays_that_overlap_are_not_written_by_one_launch(kernels, second, launches):
    x = np.ones(8, "float32")
    kernels.unscale(np.array(0.5, "float32"), np.zeros((), "float32"), x[second], x[:4])
    assert len(kernels.launches) == launches


def test_recorded_updates_read_their_settings_at_each_replay(kernels):
    weights = [microtorch.zeros(3, device="cuda", requires_grad=True) for _ in range(40)]  # more than one Store holds
    optimizer = microtorch.optim.SGD([{"params": [weight]} for weight in weights], 1.0)
    sum(weights).sum().backward()
    capture = kernels.capture = Capture(kernels, None)
    kernels.launches.clear()
    kernels.launch = lambda *arguments: recorded.append(arguments)
    recorded = []
    try:
        optimizer.step()
    finally:
        kernels.capture = None
        del kernels.launch
    for rate in (1.0, 0.25):
        capture.settings = [(rate, *settings[1:]) for settings in capture.settings]
        capture.renew()
        for arguments in recorded:
            kernels.launch(*arguments)
    assert microtorch.cat(weights).tolist() == [-1.25] * 120


def test_a_fused_chain_is_one_launch_with_its_sum(kernels):
    def chain(x, y):
        return microtorch.where(x > 0, (x * y + 1).tanh(), y.exp()).mean(1)

    step, x, y = microtorch.capture(chain), *microtorch.randn(2, 3, 5)
    for _ in range(2):
        kernels.launches.clear()
        result = step(x.cuda(), y.cuda())
    assert len(kernels.launches) == 1
    microtorch.testing.assert_close(result.cpu(), chain(x, y))


def test_a_scaled_step_is_skipped_without_waiting(kernels):
    weight = microtorch.ones(3, device="cuda", requires_grad=True)
    optimizer, scaler = microtorch.optim.Adam([weight], 0.1), microtorch.GradScaler()
    waits = kernels.waits
    for factor in (np.inf, 1):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert kernels.waits == waits
    assert weight.grad.tolist() == [1] * 3 and weight.tolist() == pytest.approx([0.9] * 3)
    assert (optimizer.state[weight]["step"].item(), scaler.get_scale()) == (1, 2**15)


def test_recorded_draws_are_fresh_at_each_replay_and_follow_the_seed(kernels):
    capture = kernels.capture = Capture(kernels, None)
    first, second = microtorch.rand(8, device="cuda"), microtorch.rand(8, device="cuda")
    with pytest.raises(RuntimeError, match="being captured"):
        first.sum().item()
    kernels.capture, recorded = None, kernels.launches[:2]

    def replay():
        capture.renew()
        for launch, *arguments in recorded:
            launch(*arguments)
        return first.tolist() + second.tolist()

    microtorch.manual_seed(5)
    draws = replay() + replay()
    microtorch.manual_seed(5)
    assert len(set(draws)) == 32 and replay() == draws[:16]


def test_a_capture_reuses_freed_blocks_and_keeps_them_all(reference):
    blocks = []

    def allocate(size):
        blocks.append(np.empty(size, np.uint8))
        return SimpleNamespace(ptr=reference.address(blocks[-1]))

    capture = Capture(reference, allocate)
    held, freed = capture.lease(8, 0), capture.lease(8, 0).block
    gc.collect()
    assert capture.lease(8, 0).block is freed is not held.block and len(blocks) == 2
    assert capture.lease(8, 1).block is not freed  # another stream's launches may run at the same time
    assert capture.made(blocks[0]) and not capture.made(np.empty(8))


def test_capturing_an_optimisers_first_step_is_refused(kernels):
    step, _ = training("cuda")
    kernels.capture = SimpleNamespace(made=lambda array: True)
    with pytest.raises(RuntimeError, match="take one step before capturing"):
        step()


def test_forms_for_graphs_match_the_reference(kernels):
    parts = [np.arange(2.0 * n).reshape(2, n) for n in (3, 0, 1)]
    kernels.capture = Capture(kernels, None)
    np.testing.assert_array_equal(kernels.concatenate(parts, 1), np.concatenate(parts, 1))
    assert kernels.row_numbers(Rows(np.array([0, 0, 2, 2, 3, 3]), np.zeros(3), 1)).tolist() == [1, 1, 3]
    with pytest.raises(RuntimeError, match="would repeat at each replay"):
        kernels.fused_matmul(None, None, SimpleNamespace(seed=1), False)


def test_an_empty_graph_cannot_be_replayed():
    with pytest.raises(RuntimeError, match="nothing has been captured"):
        cuda.CUDAGraph().replay()


def test_the_device_line_of_pytorchs_tutorials():
    accelerator = microtorch.accelerator
    chosen = accelerator.current_accelerator().type if accelerator.is_available() else "cpu"
    assert chosen == ("cuda" if microtorch.cuda.is_available() else "cpu")
    assert (accelerator.current_accelerator(check_available=True) is None) == (chosen == "cpu")
