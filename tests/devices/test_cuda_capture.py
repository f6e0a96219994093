"""`capture` on a GPU replays as one CUDA graph where that gives what eager mode gives, and otherwise call by call."""

import re

import pytest
from compiling.test_capture import batch, network, same_as_eager, training_step

import microtorch as mt
from microtorch import cuda, optim
from microtorch.backends.cuda import discovery
from microtorch.compiler import explain

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:capture")]


def launches(step):
    return sum(map(int, re.findall(r"launched (\d+) times as one CUDA graph", explain(step))))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
@pytest.mark.parametrize("inside", [False, True])
def test_the_rate_and_the_momentum_change_between_launches(name, inside):
    def scenario(wrap):
        model = network("cuda")
        optimizer = getattr(optim, name)(model.parameters(), **({"momentum": 0.9} if name == "SGD" else {"eps": 1e-3}))
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 12)
        step = wrap(training_step(model, optimizer, schedule.step if inside else lambda: None))
        for _ in range(10):
            result = step(*batch(6, "cuda"))
            inside or schedule.step()
            yield result, model.state_dict(), [p.grad for p in model.parameters()]

    assert launches(same_as_eager(scenario, 1)) == 8  # one call is traced, and one compiles the kernels


def test_a_rate_that_no_kernel_reads_from_memory_is_still_followed():
    def scenario(wrap):
        w = mt.ones(3, 2, device="cuda").T.requires_grad_()
        optimizer = optim.SGD([w], 0.5)
        step = wrap(lambda: (optimizer.zero_grad(), w.square().sum().backward(), optimizer.step()))
        for rate in (0.1, 0.1, 0.1, 0.2, 0.3, 0.1):
            optimizer.param_groups[0]["lr"] = rate
            yield step(), w

    assert launches(same_as_eager(scenario, 1)) == 2


@pytest.mark.parametrize(
    "hold", [lambda g: g, lambda g: g[1:], lambda g: g.expand(2, 3), lambda g: discovery.gpu().xp.from_dlpack(g)]
)
def test_results_and_gradients_that_are_kept_stay_as_they_were(hold):
    w, kept = mt.ones(3, device="cuda", requires_grad=True), []

    @mt.capture
    def step(x):
        w.grad = None
        (loss := (w * x).sum()).backward()
        return loss

    for i in range(8):
        loss = step(mt.full((3,), float(i), device="cuda"))
        kept += [(i, loss, hold(w.grad))] if i > 3 else []
    for i, loss, grad in kept:
        assert loss.item() == 3 * i and grad.min().item() == grad.max().item() == i
    assert launches(step) == 6


def test_arguments_that_are_written_or_that_share_written_memory():
    def scenario(wrap):
        state, own, other = (mt.zeros(4, device="cuda") for _ in range(3))
        step = wrap(lambda total, x: total.add_(state.add_(1) * x).sum())
        for total, x in [(own, mt.ones(4, device="cuda"))] * 4 + [
            (other, own),
            (own, state),
            (own, own[:]),
            (own, other),
        ]:
            yield step(total, x), state, own, other

    assert launches(same_as_eager(scenario, 1)) == 3


def test_gradients_accumulate_and_arguments_may_be_strided():
    def scenario(wrap):
        w = mt.ones(4, device="cuda", requires_grad=True)
        step = wrap(lambda x: (w * x).square().sum().backward())
        for _ in range(7):
            yield step(mt.randn(3, 9, device="cuda")[:, 1::2]), w.grad

    assert launches(same_as_eager(scenario, 2)) == 4


def test_a_scaled_step_that_overflows_is_skipped():
    def scenario(wrap):
        w, scaler = mt.ones(3, device="cuda", requires_grad=True), mt.GradScaler()
        optimizer = optim.Adam([w], 0.1)

        def step(x):
            optimizer.zero_grad()
            scaler.scale((w * x).sum()).backward()
            scaler.step(optimizer), scaler.update()

        step = wrap(step)
        for x in (1, 1, float("inf"), 1, 1, float("inf"), 1):
            yield step(mt.full((3,), float(x), device="cuda")), w, scaler.get_scale()

    assert launches(same_as_eager(scenario, 2)) == 4


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x: x.sort().values + mt.rand_like(x), "sorting"),
        (lambda x: x.cpu() * 2, "on the CPU"),
        (lambda x: mt.manual_seed(3) and x * mt.rand_like(x), "manual_seed"),
    ],
)
def test_what_cannot_be_a_graph_is_replayed_call_by_call(function, reason):
    def scenario(wrap):
        step = wrap(function)
        return [step(mt.randn(5, device="cuda")) for _ in range(5)]

    assert re.search(f"no CUDA graph, since .*{reason}", explain(same_as_eager(scenario, 1)))


def test_a_bad_label_is_raised_and_the_graph_goes_on():
    step = mt.capture(mt.nn.functional.cross_entropy)
    x, good = mt.zeros(1, 2, device="cuda"), mt.tensor([1], device="cuda")
    for _ in range(3):
        step(x, good)
    with pytest.raises(IndexError, match="target 2"):
        step(x, good + 1).item()
    assert step(x, good).item() == pytest.approx(0.693147) and launches(step) == 3


def test_a_captured_step_joins_a_graph_of_the_users():
    step, x = mt.capture(lambda x: x * 2 + 1), mt.zeros(2, device="cuda")
    for _ in range(3):
        step(x)
    with cuda.graph(graph := cuda.CUDAGraph()):
        y = step(x)
    x.fill_(3), graph.replay()
    assert y.tolist() == [7, 7]
