"""What only a GPU can show: CuPy, cuBLAS, graphs, streams and memory. `make gpu` runs these with the rest."""

import numpy as np
import pytest

import microtorch
from devices.test_cuda import training
from microtorch import cuda

pytestmark = pytest.mark.gpu


def test_the_gpu_is_described():
    assert cuda.get_device_name() and cuda.get_device_capability() >= (5, 0)
    assert microtorch.ones(1).cuda().device == microtorch.device("cuda", cuda.current_device())


@pytest.mark.parametrize("dtype", [microtorch.float16, microtorch.bfloat16])
def test_half_products_add_up_in_float32(dtype):
    ones = microtorch.ones(64, 16384, dtype=dtype, device="cuda")
    assert (ones @ ones.T == 16384).all()


def test_tf32_is_used_only_when_allowed(monkeypatch):
    a, identity = microtorch.full((512, 512), 1 + 2**-15, device="cuda"), microtorch.eye(512, device="cuda")
    assert (a @ identity == a).all()
    monkeypatch.setattr(microtorch.backends.cuda.matmul, "allow_tf32", True)
    assert (a @ identity == (1 if cuda.get_device_capability() >= (8, 0) else a)).all()


def test_a_broadcast_gradient_has_no_batch_sized_temporary():
    weight = microtorch.randn(512, 512, device="cuda", requires_grad=True)
    loss = (weight @ microtorch.randn(512, 512, 2, device="cuda")).sum()
    cuda.empty_cache()
    before = cuda.memory_reserved()
    loss.backward()
    assert cuda.memory_reserved() - before < 2**25  # a product for each of the batch would take 2**29


def test_replays_match_eager_steps():
    (eager, _), (step, optimizer) = training("cpu"), training("cuda")
    side = cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        step(), eager()
    cuda.current_stream().wait_stream(side)
    with cuda.graph(graph := cuda.CUDAGraph()):
        loss = step()
    for _ in range(5):
        cuda.empty_cache()
        bystander = microtorch.ones(16, 8, device="cuda")
        graph.replay()
        assert loss.item() == pytest.approx(eager().item(), rel=1e-4) and (bystander == 1).all()
    assert [state["step"].item() for state in optimizer.state.values()] == [6] * 4


def test_dropout_draws_afresh_at_each_replay():
    x = microtorch.ones(256, device="cuda")
    with cuda.graph(graph := cuda.CUDAGraph()):
        y = microtorch.nn.functional.dropout(x)
    assert len({graph.replay() or tuple(y.tolist()) for _ in range(4)}) == 4


def test_a_failed_capture_leaves_the_process_usable():
    x = microtorch.ones(2, device="cuda")
    for wrong in (lambda: x.sum().item(), lambda: microtorch.ones(2).cuda(), training("cuda")[0]):
        with pytest.raises(RuntimeError, match="captur"), cuda.graph(cuda.CUDAGraph()):
            wrong()
        assert (x @ x).item() == 2


def test_memory_is_counted_and_running_out_is_survived():
    before = cuda.memory_allocated()
    x = microtorch.ones(2**20, device="cuda")
    assert cuda.memory_allocated() - before == 2**22
    with pytest.raises(cuda.OutOfMemoryError, match="out of memory"):
        microtorch.empty(cuda.mem_get_info()[1], device="cuda")
    assert x.sum().item() == 2**20


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("dtype", [microtorch.float32, microtorch.bfloat16, microtorch.int64])
def test_dlpack_shares_memory_both_ways(library, dtype):
    other = pytest.importorskip(library)
    if not other.cuda.is_available():
        pytest.skip(f"{library} is built without CUDA")
    x = microtorch.zeros(2, 3, dtype=dtype, device="cuda").T
    theirs = other.from_dlpack(x)
    theirs[2, 1] = 5
    back = microtorch.from_dlpack(theirs)
    assert (back.data_ptr(), back.stride(), back.dtype, x[2, 1].item()) == (x.data_ptr(), x.stride(), dtype, 5)


def test_events_time_work():
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    start.record(), microtorch.ones(2**20, device="cuda").exp(), end.record(), end.synchronize()
    assert end.query() and 0 < start.elapsed_time(end) < np.inf
