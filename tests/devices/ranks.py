"""What each rank runs in test_distributed.py: `python ranks.py NAME ARGUMENTS`."""

import copy
import os
import signal
import sys
import time
from datetime import timedelta

import numpy as np
import pytest

import microtorch as mt
import microtorch.distributed as dist
from microtorch import nn
from microtorch.nn.parallel import DistributedDataParallel
from microtorch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Network(nn.Module):
    """It has tied, frozen and idle parameters, and one that few batches use."""

    def __init__(self):
        super().__init__()
        self.idle, self.rare, self.frozen = nn.Linear(2, 2), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        self.first, self.second, self.scale = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(mt.ones(()))
        self.second.weight = self.first.weight

    def forward(self, x):
        chosen, y = x[:, :1] > 1, self.second(self.frozen(self.first(x).tanh())) * self.scale
        return y + self.rare(x) * chosen if chosen.any() else y


def build(seed, device="cpu"):
    mt.manual_seed(seed)
    model = Network().double().to(device)
    return model, mt.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)


def train(model, optimiser, epochs, rank=0, size=1):
    """Each step adds up two joint batches of four."""
    device = next(model.parameters()).device
    dataset = TensorDataset(*mt.tensor(np.random.default_rng(0).normal(size=(2, 32, 4)), device=device))
    sampler = DistributedSampler(dataset, size, rank)
    for epoch in epochs:
        sampler.set_epoch(epoch)
        batches = iter(DataLoader(dataset, 4 // size, sampler=sampler))
        for (x, y), (more_x, more_y) in zip(batches, batches):
            optimiser.zero_grad()
            with getattr(model, "no_sync", mt.enable_grad)():
                nn.functional.mse_loss(model(x), y).backward()
            nn.functional.mse_loss(model(more_x), more_y).backward()
            optimiser.step()


def gathered(tensor):
    dist.all_gather(parts := [mt.empty_like(tensor) for _ in range(SIZE)], tensor)
    return [part.tolist() for part in parts]


def check_collectives(device):
    values = np.array([[[1, 2, 0], [rank, 3 - rank, rank % 2]] for rank in range(SIZE)])
    for dtype in mt.bool, mt.uint8, mt.int64, mt.float16, mt.bfloat16, mt.float32, mt.float64, mt.complex64:
        every = mt.tensor(values, dtype=dtype, device=device)
        for name, function in {"SUM": np.sum, "PRODUCT": np.prod, "MIN": np.min, "MAX": np.max, "AVG": np.mean}.items():
            x, op = every[RANK].clone().t(), dist.ReduceOp[name]
            if name in ("MIN", "MAX") * dtype.is_complex + ("AVG",) * (dtype in (mt.bool, mt.uint8, mt.int64)):
                with pytest.raises(ValueError, match=name):
                    dist.all_reduce(x, op)
            else:
                dist.all_reduce(x, op)
                assert x.tolist() == mt.tensor(function(values, 0).T, dtype=dtype).tolist()
        assert gathered(every[RANK].t()) == every.transpose(1, 2).tolist()
        dist.broadcast(every[RANK, 1, ::2], SIZE - 1)
        assert every[RANK, 1, ::2].tolist() == every[-1, 1, ::2].tolist()
    tensors = [mt.ones(shape, device=device) for shape in ((), (0, 2), (300_000,))]
    for work in [dist.all_reduce(x, async_op=True) for x in tensors]:
        work.wait()
    assert all((x == SIZE).all() for x in tensors)
    work = dist.all_reduce(tensors[0], async_op=True)
    while not work.is_completed():
        os.sched_yield()
    assert tensors[0].item() == SIZE**2
    dist.barrier()


def check_special_values(device):
    """The first and the last rank hold every pair of these. All ranks must get NumPy's answer, and the same zeros."""
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 2.0, -2.0, -0.5]
    values = np.ones((SIZE, len(special) ** 2))
    values[0], values[-1] = (grid.ravel() for grid in np.meshgrid(special, special))
    for dtype in [mt.float8_e5m2] * (device == "cpu") + [mt.float16, mt.bfloat16, mt.float32, mt.float64]:
        for name, function in {"SUM": np.sum, "PRODUCT": np.prod, "MIN": np.min, "MAX": np.max, "AVG": np.mean}.items():
            dist.all_reduce(x := mt.tensor(values[RANK], dtype=dtype, device=device), dist.ReduceOp[name])
            with np.errstate(invalid="ignore"):
                expected = mt.tensor(function(values, 0), dtype=dtype)
            np.testing.assert_array_equal(x.double().tolist(), expected.double().tolist(), f"{name} of {dtype}")
            assert len(set(map(repr, gathered(x)))) == 1, (name, dtype)
    dist.all_reduce(x := mt.tensor(np.nan if RANK == SIZE - 1 else 1.0, device=device), dist.ReduceOp.MAX)
    assert x.isnan()


def check_gradients(device):
    for dtype in mt.float16, mt.bfloat16, mt.complex64:
        model = nn.Linear(3, 1, bias=False).to(device, dtype)
        shared, big = copy.deepcopy(DistributedDataParallel(model)), 2**15  # a sum of two overflows float16
        with shared.no_sync():
            shared(x := mt.tensor([[RANK, 1, big]], dtype=dtype, device=device)).sum().real.backward()
        assert shared.module.weight.grad.tolist() == [[RANK, 1, big]]
        shared.zero_grad()
        shared(x).sum().real.backward()
        assert shared.module.weight.grad.tolist() == [[(SIZE - 1) / 2, 1, big]]

    # Buckets set out before backward has reached the first layer, and a pass that fails does not spoil the next.
    shared = DistributedDataParallel(nn.Sequential(*(nn.Linear(1, 1) for _ in range(3))).to(device), bucket_cap_mb=0)
    x, started = mt.full((1, 1), float(RANK), device=device), []
    failing = shared.module[0].weight.register_hook(lambda grad: started.append(len(shared._averager.works)) or 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        shared(x).backward()
    shared.zero_grad()
    shared(x).backward()
    slope = (shared.module[1].weight * shared.module[2].weight).item() * (SIZE - 1) / 2
    assert shared.module[0].weight.grad.item() == pytest.approx(slope) and (SIZE == 1 or started[0] >= 4)


def check_buffers(device):
    norm = nn.BatchNorm1d(1, momentum=0.5).to(device)
    norm.running_mean.fill_(8 + RANK)
    shared, x = DistributedDataParallel(norm), mt.tensor([[-1.0], [1.0]], device=device) + 2 * RANK
    assert norm.running_mean.item() == 8
    (shared(x) + shared(x)).sum().backward()
    assert norm.running_mean.item() == 2 + RANK
    if RANK == 0:  # evaluation needs no other rank
        with mt.no_grad():
            shared.eval()(x)


def check_refusals():
    for odd, message in [
        (nn.Sequential(nn.Linear(2, 3)), r"rank 0 has 0.weight: float32 \(2, 2\).*\(3, 2\)"),
        (nn.Sequential(nn.Linear(2, 2)).double(), "float64"),
        (nn.Linear(2, 2), "has weight"),
        (nn.Sequential(nn.Linear(2, 2, bias=False)), "nothing more"),
    ] * (SIZE > 1):
        with pytest.raises(RuntimeError, match=message):
            DistributedDataParallel(odd if RANK == SIZE - 1 else nn.Sequential(nn.Linear(2, 2)))
    shared = DistributedDataParallel(Network())
    with pytest.raises(RuntimeError, match="unfrozen"):
        shared.requires_grad_()(mt.ones(1, 4))
    with pytest.raises(ValueError, match="already"):
        dist.init_process_group()


def check_synchronized_batch_norm(device):
    """Ranks with batches of different sizes get their parts of what one process gets from the joint batch."""
    mt.manual_seed(0)
    plain = nn.Sequential(nn.BatchNorm1d(3, momentum=None)).to(device, mt.float64)
    shared = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    x, seed = (mt.randn(SIZE**2, 3, 2, dtype=mt.float64, device=device) for _ in range(2))
    mine, found = slice(RANK**2, (RANK + 1) ** 2), []
    for model, rows in ((plain, slice(None)), (shared, mine)):
        y = model(x.requires_grad_()[rows])
        grad, weight_grad = mt.autograd.grad(y, [x, model[0].weight], seed[rows])
        if model is shared:
            dist.all_reduce(weight_grad)
        found.append([y if model is shared else y[mine], grad[mine], weight_grad, *model.buffers(), model.eval()(x)])
    mt.testing.assert_close(*found)


def check_compiling(device):
    """Compiled inside the wrapper, outside it or as a whole step, a model learns what it does in eager mode."""
    runs = []
    for form in ("eager", "inside", "outside", "step"):
        mt.manual_seed(0)
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)
        model = nn.Sequential(*layers).to(device, mt.float64)
        shared = DistributedDataParallel(mt.compile(model, disable=form != "inside"), bucket_cap_mb=1e-4)
        shared, optimiser = mt.compile(shared, disable=form != "outside"), mt.optim.SGD(model.parameters(), 0.1)

        def step(x, shared=shared, optimiser=optimiser):
            optimiser.zero_grad()
            with shared.no_sync():
                shared(-x).square().mean().backward()
            nn.functional.mse_loss(shared(x), x).backward()
            optimiser.step()

        step = mt.compile(step, disable=form != "step")
        for x in mt.tensor(np.random.default_rng(RANK).normal(size=(6, 5, 4)), device=device):
            step(x)
        assert all(gathered(p) == [p.tolist()] * SIZE for p in model.parameters()), form
        runs.append(model.state_dict())
        mt.testing.assert_close(runs[-1], runs[0], rtol=1e-10, atol=1e-12, msg=form)
    if SIZE > 1:  # a replay would leave each rank with its own gradients
        plain = DistributedDataParallel(nn.Linear(4, 1).to(x))
        with pytest.raises(RuntimeError, match="capture: DistributedDataParallel"):
            mt.capture(lambda x: plain(x).sum().backward())(x)


def session(path, epoch, device):
    """Check everything that needs no fault, then go on with the run in the checkpoint for one epoch."""
    assert mt.get_num_threads() <= max(1, len(os.sched_getaffinity(0)) // SIZE)
    check_collectives(device), check_special_values(device)
    check_gradients(device), check_buffers(device), check_synchronized_batch_norm(device), check_refusals()
    check_compiling(device)
    model, optimiser = build(RANK, device)
    if os.path.exists(path):
        for part, state in zip((model, optimiser), mt.load(path)):
            part.load_state_dict(state)
    train(DistributedDataParallel(model, bucket_cap_mb=1e-4), optimiser, [int(epoch)], RANK, SIZE)
    assert all(gathered(p) == [p.tolist()] * SIZE for p in model.parameters()) and model.idle.weight.grad is None
    if RANK == 0:
        mt.save([model.state_dict(), optimiser.state_dict()], path)
    dist.destroy_process_group()
    assert not dist.is_initialized()


def fault(kind):
    shared = DistributedDataParallel(nn.Linear(1, 1))
    faults = {
        "exception": lambda: {}["lost"],
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "exit": lambda: sys.exit("had enough"),
        "strays": dist.barrier,
        "sizes": lambda: dist.all_reduce(mt.ones(100_000)),
        "stalls": lambda: time.sleep(1000),
    }
    if kind == "stalls":
        dist.destroy_process_group()
        dist.init_process_group(timeout=timedelta(seconds=0.3))
    try:
        if RANK == 1:
            faults[kind]()
        shared(mt.ones(1)).backward()
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    dist.init_process_group()
    RANK, SIZE = dist.get_rank(), dist.get_world_size()
    globals()[sys.argv[1]](*sys.argv[2:])
