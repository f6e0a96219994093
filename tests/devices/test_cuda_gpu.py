"""What only a GPU can show: CuPy, cuBLAS, graphs, streams and memory. `make gpu` runs these with the rest."""

import itertools
import re
import threading

import numpy as np
import pytest
from every_op import test_ops

import microtorch
from devices.test_cuda import training
from microtorch import cuda, nn, quant

pytestmark = pytest.mark.gpu
F = nn.functional
NAN_AT_INFINITY = r"group_norm|\bi[01]$|\.(modified_)?bessel_[ijy]"  # on the CPU, where a GPU has the true limit
SPECIAL = {
    "float32": [np.nan, np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 0.1, -3.0, 1e10],
    "int64": [0, 1, -1, 10, 2**62 + 1, -(2**62) - 1],
}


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


def test_the_branches_of_a_graph_share_no_memory():
    x, side = microtorch.ones(256, device="cuda"), cuda.Stream()
    with cuda.graph(cuda.CUDAGraph()):
        side.wait_stream(cuda.current_stream())
        here = (x + 1).data_ptr()
        with cuda.stream(side):
            there = (x + 2).data_ptr()
        cuda.current_stream().wait_stream(side)
    assert here != there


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


def with_special_values(row, sample, dtype, device):
    rng, choices = np.random.default_rng(1), np.array(SPECIAL[dtype], dtype)
    if re.search(NAN_AT_INFINITY, row.name):
        choices = choices[abs(choices) != np.inf]

    def make(operand):
        if isinstance(operand, test_ops.x):
            values = operand.draw(rng, np.dtype(dtype))
            chosen = rng.random(values.shape) < min(0.5, 4 / max(values.size, 1))
            operand = np.where(chosen, rng.choice(choices, values.shape), values)
        return microtorch.tensor(operand, device=device)

    args, kwargs = test_ops.substitute(sample, make)
    return test_ops.as_arrays(row.bind(microtorch)(*args, **kwargs))


@test_ops.rows(lambda row: row.is_on_gpus and {*SPECIAL} & {*row.dtypes} and "gumbel" not in row.name)  # which draws
def test_special_values_give_what_the_cpu_gives(row):
    for dtype, sample in itertools.product(sorted({*SPECIAL} & {*row.dtypes}), row.samples):
        try:
            wanted = with_special_values(row, sample, dtype, "cpu")
        except (RuntimeError, ValueError, IndexError):  # such as a probability above 1
            continue
        for got, expected in zip(with_special_values(row, sample, dtype, "cuda"), wanted, strict=True):
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(got, expected, str(sample))
            else:
                test_ops.assert_matches(got, expected, "float32", sample)


@test_ops.rows(lambda row: not row.is_on_gpus)
def test_what_cupy_lacks_is_refused(row):
    with pytest.raises(NotImplementedError, match="cuda"):
        test_ops.run(row.bind(microtorch), row.samples[0], row.dtypes[0], test_ops.on("cuda"))


@pytest.mark.parametrize("name", ["i0e", "i1e", "scaled_modified_bessel_k0", "scaled_modified_bessel_k1"])
@pytest.mark.parametrize("dtype, tolerance", [(microtorch.float32, 1e-5), (microtorch.float64, 1e-13)])
def test_scaled_bessel_functions_do_not_overflow(name, dtype, tolerance):
    function, x = getattr(microtorch.special, name), microtorch.tensor([49, 51, -51, 100, -800, 1e30], dtype=dtype)
    microtorch.testing.assert_close(function(x.cuda()).cpu(), function(x), rtol=tolerance, atol=0, equal_nan=True)


def test_arithmetic_is_numpys_where_cupys_is_not():
    a, b = np.array([1.0, 5.0, 1e10]), np.array([0.1, np.inf, 3.0])
    x, y = (microtorch.tensor(each, device="cuda") for each in (a, b))
    assert ((x // y).tolist(), (x % y).tolist()) == ((a // b).tolist(), (a % b).tolist())
    for zero in (microtorch.full((2,), -0.0, device="cuda"), microtorch.tensor(-0.0).cuda(), x.clone().fill_(-0.0)):
        assert np.signbit(zero.tolist()).all()
    row = microtorch.arange(5000.0, device="cuda")
    row[[700, 4000, 4001]] = np.nan
    assert row.argmax().item() == row.argmin().item() == row.max(0).indices.item() == 700
    assert row.topk(4).indices.tolist() == [700, 4000, 4001, 4999] and row.topk(2, largest=False).values.tolist() == [
        0,
        1,
    ]


def test_an_assignment_by_index_may_read_what_it_writes():
    x = microtorch.arange(5000, device="cuda")
    x[microtorch.arange(1, 5000, device="cuda")] = x[:-1]
    assert x.tolist() == [0, *range(4999)]
    square = microtorch.arange(4, device="cuda").view(2, 2)
    square[[1, 1], [0, 1]] = square.view(-1)[1:3]
    assert square.tolist() == [[0, 1], [1, 2]]


def test_a_misaligned_view_is_refused():
    x = microtorch.ones(5, device="cuda")
    for view in (lambda: microtorch.view_as_complex(x[1:].view(2, 2)), lambda: x[1:].view(microtorch.float64)):
        with pytest.raises(RuntimeError, match="whole elements"):
            view()
    assert (microtorch.view_as_complex(x[1:].clone().view(2, 2)) * 2).tolist() == [2 + 2j] * 2
    z = microtorch.ones(2, dtype=microtorch.complex64, device="cuda", requires_grad=True)
    microtorch.cat([x[:1], microtorch.view_as_real(z * 2).flatten()]).backward(x)  # its gradient starts at x[1]
    assert z.grad.tolist() == [2 + 2j] * 2


def test_streams_and_threads_keep_no_workspace():
    x = microtorch.ones(8, 8, device="cuda")
    x @ x
    before = cuda.memory_allocated()
    for _ in range(3):
        with cuda.stream(side := cuda.Stream()):
            side.wait_stream(cuda.default_stream())
            assert (x @ x).sum().item() == 512
        (thread := threading.Thread(target=x.matmul, args=(x,))).start()
        thread.join()
    assert cuda.memory_allocated() <= before


def _clipped(x):
    parameters = [nn.Parameter(part) for part in x.flatten(0, 1)]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    return nn.utils.clip_grad_norm_(parameters, 1.0) + parameters[-1].grad


def _quantized():
    model = quant.quantize_model(nn.Sequential(nn.Linear(32, 8)), "int4").cuda()
    return lambda x: model(x[..., :4].flatten(-2))


IN_GRAPHS = {
    "clipping": lambda: _clipped,
    "interpolate": lambda: lambda x: F.interpolate(x, (5, 11), mode="bilinear"),
    "interpolate-bytes": lambda: lambda x: F.interpolate(x.abs().byte(), (3, 13)),
    "pooling": lambda: lambda x: F.adaptive_avg_pool2d(x, 3) + F.adaptive_max_pool2d(x, 3),
    "quantised": _quantized,
    "one_hot": lambda: lambda x: F.one_hot(x.argmax(-1), 7),
    "repeat_interleave": lambda: lambda x: x.repeat_interleave(2, 1),
    "cat": lambda: lambda x: microtorch.cat([x] * 20),
}


@pytest.mark.parametrize("name", IN_GRAPHS)
def test_ops_that_need_no_values_can_be_captured(name):
    function, x = IN_GRAPHS[name](), microtorch.randn(3, 4, 8, 7, device="cuda")
    with cuda.graph(graph := cuda.CUDAGraph()):
        result = function(x)
    x.normal_()
    graph.replay()
    microtorch.testing.assert_close(result, function(x))
