"""Each call of a captured step has the effect of one call of the step, with none of its Python."""

import copy
import inspect
from collections import Counter, OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest.mock import ANY

import numpy as np
import pytest

import microtorch as mt
from microtorch import nn, optim
from microtorch._kernels import memory
from microtorch._transforms.trees import REGISTERED, mapped
from microtorch.compiler import explain
from microtorch.nn import functional
from microtorch.optim import lr_scheduler
from microtorch.testing import assert_close
from microtorch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("error:capture")


class Counted:
    """`capture`, counting how often the step's Python runs."""

    runs = 0

    def __call__(self, step):
        def counted(*args, **kwargs):
            self.runs += 1
            return step(*args, **kwargs)

        self.step = mt.capture(counted)
        return self.step


def same_as_eager(scenario, traces):
    def observed(wrap):
        mt.manual_seed(0)
        return [copy.deepcopy(mapped(detached, x)) for x in scenario(wrap)]

    expected, found = observed(lambda step: step), observed(wrap := Counted())
    assert wrap.runs == traces
    for got, wanted in zip(found, expected, strict=True):
        assert_close(got, wanted, rtol=1e-4, atol=1e-5)
    return wrap.step


def detached(x):
    return x.detach() if isinstance(x, mt.Tensor) else x


def network(device="cpu"):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3)).to(device)


def batch(size=6, device="cpu"):
    return mt.randn(size, 4, device=device), mt.randint(3, (size,), device=device)


def training_step(model, optimizer, then=lambda: None):
    def step(x, y):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        then()
        return {"loss": loss, "norm": norm}

    return step


OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5},
    **{name: {"eps": 1e-3} for name in ("Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "NAdam", "RAdam", "Adamax")},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_is_traced_once(name, device):
    def scenario(wrap):
        model = network(device)
        step = wrap(training_step(model, optimizer := getattr(optim, name)(model.parameters(), **OPTIMIZERS[name])))
        for _ in range(8):
            yield step(*batch(6, device)), model.state_dict(), [p.grad for p in model.parameters()]
        yield optimizer.state_dict()["state"]

    same_as_eager(scenario, 1)


@pytest.mark.parametrize("inside", [False, True])
def test_schedulers_take_effect(inside, device):
    def scenario(wrap):
        model = network(device)
        optimizer = optim.SGD([{"params": model[0].parameters()}, {"params": model[4].parameters()}], 0.1, 0.9)
        model[1].requires_grad_(False)
        schedule = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.5], 12)
        step = wrap(training_step(model, optimizer, schedule.step if inside else lambda: None))
        for _ in range(10):
            step(*batch(6, device))
            inside or schedule.step()
            yield model.state_dict(), schedule.get_last_lr()

    same_as_eager(scenario, 1)


def test_an_optimiser_without_a_kernel_is_traced_again_for_a_new_rate():
    def scenario(wrap):
        model = network("cpu")
        step = wrap(training_step(model, optimizer := optim.NAdam(model.parameters(), eps=1e-3)))
        schedule = lr_scheduler.StepLR(optimizer, 3)
        for _ in range(9):
            yield step(*batch(6, "cpu")), model.state_dict()
            schedule.step()

    same_as_eager(scenario, 3)


def test_a_scheduler_may_read_the_loss_inside_the_step():
    def scenario(wrap):
        optimizer = optim.SGD([w := mt.ones(2, requires_grad=True)], 1.1)
        schedule = lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)

        @wrap
        def step():
            optimizer.zero_grad()
            (loss := w.square().sum()).backward()
            optimizer.step()
            schedule.step(loss.detach())

        for _ in range(10):
            yield step(), w, optimizer.param_groups[0]["lr"]

    same_as_eager(scenario, 1)


def test_what_makes_it_trace_again():
    def scenario(wrap):
        model = network()
        optimizer = optim.Adam(model.parameters(), eps=1e-3)
        step, saved = wrap(training_step(model, optimizer)), None
        changes = [
            lambda: None, model.eval, model.train,  # the first mode's trace is kept
            lambda: model.load_state_dict(saved[0]), lambda: optimizer.load_state_dict(saved[1]),
            lambda: model[0].weight.requires_grad_(False), lambda: setattr(model[4].bias, "data", mt.ones(3)),
            lambda: model.load_state_dict(copy.deepcopy(saved[0]), assign=True), lambda: mt.set_num_threads(1),
        ]  # fmt: skip
        for change in changes:
            change()
            for size in (6, 6, 5, 6, 5):
                model.zero_grad()
                yield step(*batch(size)), model.state_dict()
            saved = saved or copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    same_as_eager(scenario, 2 * 6)  # both sizes: at first, for `eval`, and after each of four changes


def test_a_composed_optimiser_is_traced_again_for_a_new_rate():
    def scenario(wrap):
        model = network()
        step = wrap(training_step(model, optimizer := optim.Adamax(model.parameters(), eps=1e-3)))
        for call in range(9):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + call // 3)
            yield step(*batch()), model.state_dict()

    same_as_eager(scenario, 3)


def test_gradients_accumulate_over_calls():
    def scenario(wrap):
        model = nn.Linear(4, 3)
        optimizer, step = optim.SGD(model.parameters(), 0.1), wrap(lambda x: model(x).square().sum().backward())
        for call in range(12):
            yield step(mt.randn(2, 4)), model.weight.grad
            if call % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=call < 8)

    same_as_eager(scenario, 2)


def test_arguments_containers_and_plain_values():
    Pair = namedtuple("Pair", "first second")

    def scenario(wrap):
        start = mt.randn(3)
        step = wrap(lambda pair, scale, *, more: Pair([pair.first * scale + start], (more["x"] - pair.second, "text")))
        for call in range(9):
            first = start if call < 3 else mt.randn(3)  # which it also reaches by name
            result = step(Pair(first, mt.randn(3)), [2, 2.0, -0.0][call % 3], more={"x": mt.randn(3)})
            assert type(result) is Pair and result.second[1] == "text"
            yield result.first, result.second[0]

    same_as_eager(scenario, 3)


def test_registered_containers_and_subclasses_of_dict(monkeypatch):
    class Batch:
        def __init__(self, x, scale):
            self.x, self.scale = x, scale

    monkeypatch.setitem(REGISTERED, Batch, (lambda b: ([b.x], [b.scale]), lambda items, rest: Batch(*items, *rest)))

    def scenario(wrap):
        step, given = wrap(lambda batch: Counter(total=batch.x * batch.scale)), Batch(None, None)
        for given.x, given.scale in zip(list(mt.randn(6, 3)), [2, 2, 2, 3, 3, 2]):
            yield step(given)["total"]

    same_as_eager(scenario, 2)


def test_a_moment_that_is_replaced_while_the_old_one_is_kept():
    def scenario(wrap):
        model, old = network(), []
        optimizer = optim.SGD([OrderedDict(params=model.parameters())], 0.1, momentum=0.9)
        step = wrap(training_step(model, optimizer))
        for call in range(6):
            yield step(*batch()), model.state_dict()
            if call == 2:
                old.append((state := optimizer.state[model[0].weight])["momentum_buffer"])
                state["momentum_buffer"] = mt.zeros_like(old[0])

    same_as_eager(scenario, 2)


def test_arguments_are_written_and_get_gradients():
    def scenario(wrap):
        @wrap
        def step(x, total):
            x.requires_grad_()
            x.sin().sum().backward()
            return total.add_(x.grad), x

        total = mt.zeros(3)
        for _ in range(6):
            yield step(x := mt.randn(3), total), x.grad, x.requires_grad, total, total._version

    same_as_eager(scenario, 1)


@pytest.mark.parametrize(("pattern", "traces"), [("fffff", 1), ("ffnnff", 2), ("nnffnn", 2)])
def test_a_leaf_that_is_passed_and_is_also_reached_by_name(pattern, traces):
    def scenario(wrap):
        named = mt.randn(3, requires_grad=True)

        @wrap
        def step(x):
            named.grad = x.grad = None
            (x * named.sin()).sum().backward()

        for kind in pattern:
            step(x := named if kind == "n" else mt.randn(3, requires_grad=True))
            yield x.grad, named.grad

    same_as_eager(scenario, traces)


def test_a_cleared_optimiser_and_a_generator_that_the_step_makes():
    def scenario(wrap):
        optimizer, saved = optim.Adam([w := mt.ones(2, requires_grad=True)], 0.1), []

        @wrap
        def step():
            optimizer.zero_grad()
            (w * mt.randn(2, generator=mt.Generator())).square().sum().backward()
            optimizer.step()

        for call in range(8):
            if call == 4:
                saved.append(optimizer.state_dict())
                optimizer.state.clear()
            yield step(), w

    same_as_eager(scenario, 2)


def test_results_and_gradients_are_fresh():
    w = mt.ones(3, requires_grad=True)

    @mt.capture
    def step(x):
        w.grad = None
        (y := w * x).sum().backward()
        return y, y[1:], w

    for _ in range(4):
        step(mt.zeros(3))
    kept = [(*step(mt.full((3,), float(i))), w.grad) for i in range(5)]
    for i, (y, part, held, grad) in enumerate(kept):
        assert y.tolist() == grad.tolist() == [i] * 3 and part.tolist() == [i] * 2 and not y.requires_grad
        assert held.data_ptr() != w.data_ptr()


def test_a_tensor_that_is_only_returned():
    held = mt.zeros(2)
    step = mt.capture(lambda: held)
    for i in range(1, 4):
        assert step().add_(5).tolist() == [i + 4] * 2
        held.add_(1)


def test_constants_start_afresh_and_shared_memory_is_read_again():
    shared = np.zeros(2, np.float32)
    step = mt.capture(lambda: mt.tensor([1.0, 2.0]).add_(mt.from_numpy(shared)).mul_(mt.tensor(3).item()))
    for i in range(5):
        shared[:] = i
        assert step().tolist() == [3 + 3 * i, 6 + 3 * i]


def test_bad_labels_and_indices_raise_before_anything_is_stepped():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3))
    step = mt.capture(training_step(model, optim.Adam(model.parameters())))
    for _ in range(3):
        step(mt.tensor([0, 4]), mt.tensor([1, 2]))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(IndexError, match="CrossEntropy.*3"):
        step(mt.tensor([0, 4]), mt.tensor([1, 3]))
    with pytest.raises(IndexError, match="Embedding.*5"):
        step(mt.tensor([0, 5]), mt.tensor([1, 2]))
    assert_close(model.state_dict(), before)
    assert step(mt.tensor([0, 4]), mt.tensor([1, 2]))["loss"].isfinite()


@pytest.mark.parametrize("read", [mt.Tensor.item, bool, float, mt.Tensor.tolist, mt.Tensor.numpy, str])
def test_reading_a_value_points_at_the_line(read):
    def step(x):
        return read(x.sum())

    line = inspect.getsourcelines(step)[1] + 1
    with pytest.raises(RuntimeError, match=rf'(?s)reads values.*test_capture.py", line {line}.*read\(x.sum\(\)\)'):
        mt.capture(step)(mt.ones(2))
    assert mt.capture(mt.neg)(mt.ones(())) == -1 and "training" not in vars(nn.Module)


def test_a_shape_that_depends_on_values_must_stay():
    step = mt.capture(lambda x: x[x > 0].sum())
    assert [step(mt.tensor(x)).item() for x in ([1.0, -1], [-1.0, 2], [3.0, 0])] == [1, 2, 3]
    with pytest.raises(RuntimeError, match=r"(?s)depends on values.*\(1,\).*\(2,\).*x\[x > 0\]"):
        step(mt.ones(2))


class Marked(mt.Tensor):
    pass


class CountsInPython(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @mt.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["count"] = self.state[p].get("count", 0) + 1
            p.sub_(1 / self.state[p]["count"])


@pytest.mark.parametrize(
    "kind",
    ["rebinds", "returns and rebinds", "data", "counts", "rate", "object", "resets", "scratch", "thread", "subclass"],
)
def test_a_step_that_cannot_be_replayed_warns_and_runs_in_python(kind):
    def scenario(wrap):
        state, w = {"h": mt.ones(2)}, mt.ones(2, requires_grad=True)
        counting, sgd = CountsInPython([w]), optim.SGD([w], 1.0)

        def step():
            if "rebinds" in kind:
                state["h"] = state["h"] * 2
            elif kind == "data":
                w.data = w.data * 2
            elif kind == "counts":
                counting.step()
            elif kind == "rate":
                sgd.param_groups[0]["lr"] /= 2
            elif kind == "resets":
                state["h"] = w.detach() * 1 if state.pop("resets", None) else state["h"] + 1
            elif kind == "scratch":
                w.data.add_(mt.from_numpy(np.zeros(2, np.float32)).add_(1))
            elif kind == "thread":
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(w.data.add_, w.data * 2).result()
            elif kind == "subclass":
                return (w * 2).as_subclass(Marked)
            return state["h"] if "returns" in kind else [range(2)] if kind == "object" else None

        step = wrap(step)
        for call in range(5):
            state["resets"] = call < 2
            step()
            yield state["h"], w, sgd.param_groups[0]["lr"]

    with pytest.warns(UserWarning, match="will run in Python at every call, since"):
        assert "runs in Python" in explain(same_as_eager(scenario, 5))


def test_state_that_is_made_at_first_use():
    def scenario(wrap):
        layer, cache = nn.LazyLinear(3), {}

        @wrap
        def step(x):
            if not cache:
                cache["offset"] = mt.randn(3)
            return layer(x) + cache["offset"]

        return [step(mt.randn(2, 4)) for _ in range(5)]

    same_as_eager(scenario, 2)


def test_checkpoints_generators_autocast_and_transforms():
    def scenario(wrap):
        model, generator = network()[2:], mt.Generator()

        @wrap
        def step(x):
            model.zero_grad()
            checkpoint(model, x, use_reentrant=False).sum().backward()
            with mt.random.fork_rng():
                noise = mt.rand(2)
            with mt.autocast("cpu"):
                low = model(x)
            slopes = mt.func.vmap(mt.func.grad(lambda row: row.sin().sum()))(x)
            return noise, low, slopes, mt.rand(2, generator=generator), mt.distributions.Normal(x, 1.0).rsample()

        for call in range(6):
            generator.manual_seed(call // 2)
            yield step(mt.randn(5, 8)), model[2].weight.grad

    same_as_eager(scenario, 1)


def test_sparse_and_quantised_operands():
    def scenario(wrap):
        graph, layer = mt.randn(6, 6).relu().to_sparse_csr(), nn.Linear(32, 32)
        quantised, other = (mt.quant.quantize_model(nn.Sequential(nn.Linear(32, 4)), "int8") for _ in range(2))

        @wrap
        def step(x):
            layer.zero_grad()
            (hidden := graph @ layer(x)).square().sum().backward()
            codes = mt.fused.QuantizedTensor(x.mul(9).to(mt.int8), scale=x.abs().amax(1, keepdim=True))
            return quantised(hidden.detach()), mt.fused.matmul(codes, layer.weight.detach())

        for call in range(8):
            if call == 5:
                quantised.load_state_dict(other.state_dict())
            yield step(mt.randn(6, 32)), layer.weight.grad

    same_as_eager(scenario, 2)


@pytest.mark.parametrize("zero", [None, mt.uint8, mt.int32])
@pytest.mark.parametrize("scale", [None, (), (3, 1)])
@pytest.mark.parametrize("codes", ["float32", "int8"])
def test_a_plans_open_operands_are_read_at_each_replay(codes, scale, zero):
    def scenario(wrap):
        weights = mt.fused.QuantizedTensor(mt.randint(-9, 9, (32, 8), dtype=mt.int8), mt.rand(8))
        steps = [mt.fused.Binary("add", mt.fused.Spec((8,), mt.float64)), "relu"]
        plan = mt.fused.Plan(mt.fused.Spec((3, 32), getattr(mt, codes)), weights, post_ops=steps, dtype=mt.float32)
        step = wrap(lambda x, s, z, b: plan(x if s is z is None else mt.fused.QuantizedTensor(x, s, z), b))
        for _ in range(5):
            s = None if scale is None else mt.rand(scale)
            z = None if zero is None or codes != "int8" else mt.randint(9, (), dtype=zero)
            yield step(mt.randint(-9, 9, (3, 32)).to(getattr(mt, codes)), s, z, mt.randn(8).double())

    same_as_eager(scenario, 1)


def test_a_fused_product_whose_result_is_packed():
    def scenario(wrap):
        weights, scale = mt.randint(-2, 3, (8, 4)).float(), mt.tensor(3.0)
        step = wrap(lambda x: mt.fused.matmul(x * 2 + 1, weights, dtype="int4", dst_scale=scale).data)
        return (step(mt.randint(-2, 3, (3, 8)).float()) for _ in range(4))

    same_as_eager(scenario, 1)


def test_an_onnx_model_is_replayed_unless_its_shapes_depend_on_values():
    helper = pytest.importorskip("onnx").helper

    def prepared(*nodes):
        ports = [helper.make_tensor_value_info("x", 1, ["n"])], [helper.make_empty_tensor_value_info("y")]
        nodes = [helper.make_node(kind, inputs.split(), [output]) for kind, inputs, output in nodes]
        return mt.onnx.backend.prepare(helper.make_model(helper.make_graph(nodes, "model", *ports)))

    fixed = prepared(("Shape", "x", "s"), ("Neg", "x", "a"), ("Exp", "a", "b"), ("Reshape", "b s", "y"))
    varying = prepared(("Relu", "x", "a"), ("NonZero", "a", "y"))
    for length in [3, 3, 3, 3, 4, 4, 4, 3]:
        x = mt.randn(length).numpy()
        np.testing.assert_allclose(fixed.run([x]).y, np.exp(-x), 1e-6)
        np.testing.assert_array_equal(varying.run([x]).y, np.nonzero(x > 0))
    assert explain(fixed._compute).count("Neg + Exp") == 2 and "depend on values" in explain(varying._compute)


@pytest.mark.filterwarnings("ignore:capture")
@pytest.mark.parametrize("kind", ["values", "pattern", "product", "to_sparse", "embedding"])
def test_sparse_tensors_that_change(kind):
    def scenario(wrap):
        matrix, table = mt.randn(5, 5).relu().to_sparse(), nn.Embedding(5, 2, sparse=True)
        optimizer = optim.SGD(table.parameters(), 0.1)

        @wrap
        def step(x):
            if kind == "embedding":
                optimizer.zero_grad()
                table(x.argmax(1)).sum().backward()
                return optimizer.step()
            other = x.relu().to_sparse() if kind == "to_sparse" else matrix @ matrix if kind == "product" else matrix
            return (other * 2) @ x

        for _ in range(6):
            matrix.add_(mt.randn(5, 5).sub(1).relu().to_sparse()) if kind == "pattern" else matrix.mul_(0.5)
            yield step(mt.randn(5, 5)), table.weight

    try:
        same_as_eager(scenario, ANY)
    except RuntimeError as error:
        assert kind in ("to_sparse", "embedding") and str(error).startswith("capture: ")


def test_the_cache_is_bounded_and_thrashing_is_reported():
    step = mt.capture(lambda x, n: x + n)
    with pytest.warns(UserWarning, match="hardly ever replayed"):
        assert [step(mt.ones(()), n).item() for n in range(100)] == list(range(1, 101))
    assert sum(map(len, step._replays.values())) <= 32


def test_traces_do_not_keep_an_optimisers_old_states():
    model = network()
    step = mt.capture(training_step(model, optimizer := optim.Adam(model.parameters())))
    for _ in range(5):
        step(*batch())
        optimizer.load_state_dict(optimizer.state_dict())
    assert sum(map(len, step._replays.values())) == 1


def test_bad_arguments():
    step = mt.capture(lambda x: x)
    with pytest.raises(TypeError, match="ndarray"):
        step(np.ones(2))
    with pytest.raises(RuntimeError, match="history"):
        step(mt.ones(2, requires_grad=True) * 2)
    with pytest.raises(RuntimeError, match="changed a list"):
        mt.capture(lambda items: items.append(1))([])
    with pytest.raises(TypeError, match="expected a function"):
        mt.capture(3)


def test_memory_stays_flat_and_the_report_counts_jobs():
    model = network()
    step = mt.capture(training_step(model, optim.Adam(model.parameters())))
    used = []
    for _ in range(3):
        for _ in range(200):
            step(*batch())
        used.append(memory.usage()[0])
    assert used[1] == used[2]
    assert "trace 1, run 599 times" in explain(step) and "dropout: " in explain(step)


def test_a_forked_child_and_nesting(run_python):
    run_python("""
        import os, microtorch as mt
        inner = mt.capture(lambda: mt.rand(2))
        outer = mt.capture(mt.compile(lambda: inner() * 2))
        [outer() for _ in range(3)]
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        mt.manual_seed(1)
        found = [outer().tolist() for _ in range(3)]
        mt.manual_seed(1)
        assert found == [(mt.rand(2) * 2).tolist() for _ in range(3)]
    """)


def test_a_scaler_on_the_cpu_is_refused_since_it_reads_whether_to_skip():
    w, scaler = mt.ones(3, requires_grad=True), mt.GradScaler("cpu")
    optimizer = optim.Adam([w])
    with pytest.raises(RuntimeError, match="reads values"):
        mt.capture(lambda: (scaler.scale(w.sum()).backward(), scaler.step(optimizer)))()


STORAGE_USES = {
    "as_strided": lambda x: x.as_strided((2,), (1,), 2) * 1,
    "as_strided of a view": lambda x: x[1:].as_strided((2,), (1,), 2) * 1,
    "as_strided_scatter": lambda x: x.as_strided_scatter(-x[:1], (1,), (1,), 2),
    "storage_offset": lambda x: x + x.storage_offset(),
    "set_": lambda x: x.new_empty(0).set_(x.untyped_storage(), 2, (2,)) * 1,
}


@pytest.mark.parametrize("name", STORAGE_USES)
def test_the_storage_of_a_sliced_argument_is_refused(name):
    use, whole = STORAGE_USES[name], mt.arange(8.0)
    step, compiled = (wrap := Counted())(use), mt.compile(use)
    for _ in range(3):
        x = mt.randn(4)
        assert_close(step(x), use(x))
        assert_close(compiled(whole[2:6]), use(whole[2:6]))
    assert wrap.runs == 1
    for each in step, mt.capture(use):
        for part in whole[:4], whole[2:6]:
            with pytest.raises(RuntimeError, match="capture: the step uses the storage of an argument that is a slice"):
                each(part)


def test_as_strided_follows_a_slice_from_its_own_offset_and_a_held_one_from_any():
    def scenario(wrap):
        held = (whole := mt.arange(8.0))[3:]
        step = wrap(lambda x: x.as_strided((2,), (2,)) + held.as_strided((2,), (1,), 1))
        return [step(whole[start : start + 3]) for start in range(4)]

    same_as_eager(scenario, 1)


@contextmanager
def switched(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


class Doubling(mt.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {}) * 2 if func is mt.ones else func(*args, **kwargs or {})


SWITCHES = {
    "dtype": lambda: switched(mt.set_default_dtype, mt.float64, mt.float32),
    "device": lambda: switched(mt.set_default_device, "meta", None),
    "device block": lambda: mt.device("meta"),
    "mode": Doubling,
    "deterministic": lambda: switched(mt.use_deterministic_algorithms, True, False),
    "precision": lambda: switched(mt.set_float32_matmul_precision, "high", "highest"),
    "autocast": lambda: mt.autocast("cpu"),
    "grad": mt.no_grad,
    "numbers": lambda: switched(mt.random.use_pytorch_numbers, True, False),
}


@pytest.mark.parametrize("wrap", [mt.capture, mt.compile])
@pytest.mark.parametrize("name", SWITCHES)
def test_a_global_switch_takes_effect(name, wrap):
    def step(x):
        read = mt.are_deterministic_algorithms_enabled(), mt.get_float32_matmul_precision(), mt.is_grad_enabled()
        return read, mt.ones(2) + mt.rand(2), x / 3 + 1, x.float() @ x.float()

    def outcomes(function):
        for block in nullcontext, SWITCHES[name], nullcontext:
            with block():
                mt.manual_seed(0)
                results = [function(mt.eye(2, dtype=mt.int64, device="cpu")) for _ in range(3)]
            yield [(read, *[(x.dtype, x.is_meta or x.tolist()) for x in tensors]) for read, *tensors in results]

    before, during, after = outcomes(step)
    assert before != during and list(outcomes(wrap(step))) == [before, during, after]
