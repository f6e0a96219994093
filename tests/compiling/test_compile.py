"""`compile` fuses, and changes nothing else that a program can see."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import microtorch as mt
from microtorch import nn
from microtorch._kernels import memory
from microtorch.compiler import explain
from microtorch.nn import functional
from microtorch.testing import assert_close

CALLS = 7


def same_as_eager(scenario):
    """`scenario(wrap)` gives the same observations with and without compiling."""
    mt.manual_seed(0)
    expected = list(scenario(lambda function: function))
    mt.manual_seed(0)
    found = list(scenario(mt.compile))
    assert len(found) == len(expected) >= CALLS
    for got, wanted in zip(found, expected):
        assert_close(got, wanted)


def chain(x):
    return (x * 2 + 1).tanh() * 3


@mt.compile
def decorated(x):
    """Its docstring."""
    return chain(x)


def test_forward_and_backward_are_fused():
    function, x = mt.compile(lambda x: ((x * 2 + 1).sin() * 3 - 4).sum()), mt.randn(50, requires_grad=True)
    for _ in range(CALLS):
        x.grad = None
        function(x).backward()
    assert_close(x.grad, 6 * (x.detach() * 2 + 1).cos())
    report = explain(function)
    assert "Mul + Add -> (50,)" in report and "Sin + Mul + Sub + Sum -> ()" in report
    assert "Mul + SinBackward + Mul -> (50,)" in report


def test_a_function_with_nothing_to_fuse_is_left_to_eager_mode():
    function = mt.compile(lambda x: x.softmax(0))
    for _ in range(100):
        function(mt.ones(3))
    assert "run 46 times" in explain(function) and "nothing to fuse" in explain(function)


def test_the_report_says_what_was_not_deferred():
    function = mt.compile(lambda x: (x + 1).sum().item())
    assert "Nothing" in explain(function)
    function(mt.ones(2))
    assert "item: it reads or checks values" in explain(function)
    with pytest.raises(TypeError, match="compile or capture"):
        explain(chain)


def test_attributes_globals_side_effects_and_branches():
    def scenario(wrap):
        state, log = {"scale": 1.0, "flip": False}, []

        def function(x):
            y = (x * state["scale"]).exp() + 1
            log.append(float(y.sum()))
            y = y - 5 if y.mean() > 2.5 else y * y
            return -y if state["flip"] else y

        function = wrap(function)
        for call in range(20):
            state.update(scale=0.5 if call < 8 else -0.0 if call == 8 else call / 10, flip=call % 5 == 0)
            yield function(mt.randn(3 + call % 2, 4)), log[-1]

    same_as_eager(scenario)


def test_writes_through_numpy_and_in_place():
    def scenario(wrap):
        shared, total = np.zeros(4, np.float32), mt.zeros(4)
        x, own = mt.from_numpy(shared), mt.ones(4)

        def function():
            before = x * 2 + own
            shared[:] += 1
            after, old = x * 2, own + 0
            own.numpy()[0] += 1
            total.add_(before)
            seen = total.numpy().copy()
            after.numpy()[1] = 9
            return before, after + 1, old, seen

        function = wrap(function)
        return [function() for _ in range(CALLS)]

    same_as_eager(scenario)


def test_hooks_retained_gradients_and_higher_orders():
    def scenario(wrap):
        model, seen = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), []
        model[0].register_forward_hook(lambda _, inputs, output: seen.append(output.sum().item()))

        def loss(x):
            hidden = model(x) * 2
            hidden.retain_grad()
            hidden.register_hook(lambda grad: grad * 3)
            (slope,) = mt.autograd.grad(hidden.sin().sum(), x, create_graph=True)
            return (slope**2).mean(), hidden

        loss = wrap(loss)
        for _ in range(CALLS):
            value, hidden = loss(mt.randn(5, 3, requires_grad=True))
            value.backward()
            yield value, hidden.grad, [p.grad.clone() for p in model.parameters()], seen[-1]

    same_as_eager(scenario)


@pytest.mark.parametrize("autocast", [False, True])
def test_training_with_dropout_batch_norm_and_modes(autocast):
    def scenario(wrap):
        layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(64, 3)
        model = wrap(nn.Sequential(*layers))
        optimizer = mt.optim.SGD(model.parameters(), 0.1, 0.9)
        for call in range(12):
            model.train(call % 4 != 3)
            with mt.autocast("cpu", enabled=autocast):
                first, second = model(mt.randn(5, 2, 6, 6)), model(mt.randn(5, 2, 6, 6))
            optimizer.zero_grad()
            functional.cross_entropy(first + second, mt.randint(3, (5,))).backward()
            optimizer.step()
            yield first, copy.deepcopy(model.state_dict())

    same_as_eager(scenario)


def test_errors_come_where_they_would_and_leave_earlier_work_done():
    table, count = mt.randn(3, 2), mt.zeros(())

    @mt.compile
    def function(index, other):
        count.add_(1)
        try:
            rows = (table * 2)[index]
        except IndexError:
            return None
        return rows + other

    for _ in range(CALLS):
        function(mt.tensor([1]), mt.ones(2))
    assert function(mt.tensor([7]), mt.ones(2)) is None
    with pytest.raises(RuntimeError, match=r"\(5,\)"):
        function(mt.tensor([1]), mt.ones(5))
    assert count.item() == CALLS + 2


def test_a_saved_tensor_that_is_changed_is_still_refused():
    @mt.compile
    def function(x):
        y = x.exp()
        return y.sum(), y.mul_(2)

    for _ in range(CALLS):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            function(mt.ones(3, requires_grad=True))[0].backward()


def test_results_that_are_kept_are_never_overwritten():
    function, inputs = mt.compile(lambda x: chain(x)[1:]), mt.randn(12, 5)
    for x in inputs[:6]:
        function(x)
    kept = [function(x).numpy() for x in inputs]
    assert_close(mt.tensor(np.stack(kept)), chain(inputs)[:, 1:])


@pytest.mark.parametrize("change", ["nothing", "in place", "numpy", "data", "compiled", "captured", "read", "write it"])
def test_saved_values_that_are_computed_again_are_those_of_the_forward_pass(change):
    def scenario(wrap):
        x, shift = mt.randn(300, 200), mt.randn(200, requires_grad=True)
        hidden, bump = [], {"compiled": wrap, "captured": mt.capture}.get(change, lambda f: f)(lambda: x.add_(1))

        @wrap
        def function():
            hidden[:] = [(x + shift) * 0.5]  # neither `x` nor `shift` is saved, so both may change
            return (hidden[0].sin() * 2).sum()

        for call in range(12):
            loss = function()
            if call > 5 and change in ("in place", "compiled", "captured"):
                bump()
            elif call > 5 and change in ("numpy", "data"):
                x.numpy().fill(call) if change == "numpy" else shift.data.mul_(2)
            shift.grad = None
            loss.backward()
            if call > 5 and change == "write it":
                hidden[0].detach()[0].add_(1)
            yield loss / x.numel(), shift.grad / 300, hidden[0].detach() if call > 5 and change != "nothing" else 0
        assert wrap is not mt.compile or change != "nothing" or "again" in explain(function)

    same_as_eager(scenario)


def test_a_saved_value_is_not_computed_again_after_a_write_that_waits():
    def scenario(wrap):
        x = mt.randn(300, 200)

        @wrap
        def function():
            doubled = x * 2
            doubled.square().mean().item()
            x.add_(1)
            return doubled * 3

        return [function() for _ in range(CALLS)]

    same_as_eager(scenario)


def test_plans_for_many_shapes_take_bounded_memory():
    model = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(32, 32), nn.ELU())])
    loss, start = mt.compile(lambda x: (model(x) * 2 + 1).sum()), memory.usage()[0]
    for size in range(400, 600):
        for _ in range(4):
            loss(mt.ones(size, 32)).backward()
    assert memory.usage()[1] - start < 48 << 20


def test_a_deferred_write_reaches_packed_weights():
    weights = mt.ones(4, 4)
    plan, double = mt.fused.Plan(mt.fused.Spec((1, 4), mt.float32), weights), mt.compile(lambda: weights.t().mul_(2))
    for call in range(CALLS):
        assert plan(mt.ones(1, 4))[0, 0] == 4 * 2**call
        double()


def test_other_threads_see_values_and_their_writes_wait():
    x = mt.ones(4)

    def in_thread(function):
        thread = threading.Thread(target=function)
        thread.start()
        thread.join()

    @mt.compile
    def function(seen):
        y = x * 2 + 1
        in_thread(lambda: x.add_(1))
        z = y * x
        in_thread(lambda: seen.append((z + 0).tolist()))
        return z

    for call in range(1, CALLS):
        assert function(seen := []).tolist() == seen[0] == [(2 * call + 1) * (call + 1)] * 4


def test_threads_share_a_compiled_function():
    function, inputs, found = mt.compile(chain), mt.randn(4, 40_000), {}

    def work(i):
        found[i] = [function(inputs[i]) for _ in range(30)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_close(mt.stack([mt.stack(found[i]) for i in range(4)], 1), chain(inputs).expand(30, -1, -1))


def test_a_thread_may_be_waiting_when_the_function_returns():
    x, done = mt.randn(300, 300), threading.Event()

    def ask_for_memory():
        while not done.is_set():
            x.data_ptr()

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask_for_memory)
        try:
            for _ in range(10):
                function = mt.compile(lambda: chain(x @ x))
                found = [function() for _ in range(3)]
        finally:
            done.set()
    asking.result()
    assert_close(found[-1], chain(x @ x), rtol=1e-4, atol=1e-4)


def test_finalisers_may_compute_at_any_moment(run_python):
    run_python("""
        import gc
        import microtorch as mt

        class Garbage:
            def __init__(self):
                self.cycle = self

            def __del__(self):
                if len(made) < 5000:
                    made.append(ones + 1)
                    Garbage()

        def function(x):
            for _ in range(5):
                x = (x * 2 + 1).tanh().split(2)[0]
            return x

        ones, made, total = mt.ones(2), [], 0
        for threshold in (1, 5, 20):
            compiled = mt.compile(function)
            gc.set_threshold(threshold, 1, 10**6)
            made.clear()
            Garbage()
            assert all(compiled(ones * -i).allclose(function(ones * -i)) for i in range(6))
            assert all(x.tolist() == [2, 2] for x in made[:])
            total += len(made)
        assert total > 100
    """)


def test_transforms_inside_and_outside():
    def scenario(wrap):
        inside = wrap(lambda x: mt.func.vmap(mt.func.grad(lambda row: chain(row).sum()))(x))
        outside = mt.func.vmap(mt.func.jacfwd(wrap(chain)))
        for _ in range(CALLS):
            yield inside(x := mt.randn(3, 4)), outside(x)

    same_as_eager(scenario)


def test_a_module_stays_itself():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    keys, x = list(model.state_dict()), mt.randn(3, 2)
    assert mt.compile(model) is model and list(model.state_dict()) == keys and model.compile() is None
    results = [model(x) for _ in range(CALLS)]
    assert "graph 1" in explain(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(x), results[-1])
    assert b"graphs" not in pickle.dumps(model)
    reference = weakref.ref(model)
    del model, results
    gc.collect()
    assert reference() is None


def test_functions_methods_and_other_callables():
    class Scaler:
        factor = 2

        def __call__(self, x):
            return x * self.factor

        @mt.compile(mode="reduce-overhead", fullgraph=True)
        def method(self, x, *, more=0):
            return x * self.factor + more

    scaler, x = mt.compile(Scaler()), mt.ones(2)
    scaler.factor = 3
    assert scaler(x).tolist() == [3, 3] and scaler.method(x, more=1).tolist() == [4, 4]
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Its docstring.")
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_close(pickle.loads(pickle.dumps(mt.compile(chain)))(x), chain(x))
    assert mt.compile(chain, disable=True) is chain and mt.compile(Scaler) is Scaler


@pytest.mark.parametrize("wrap", [mt.compile, mt.capture])
def test_peak_memory_is_no_more_than_eager(wrap):
    def peak(wrap):
        model = nn.Sequential(
            *[layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU())]
        )
        x, optimizer = mt.randn(1024, 256), mt.optim.Adam(model.parameters())

        def step():
            optimizer.zero_grad()
            (model(x) * 2 + 1).square().mean().backward()
            optimizer.step()

        step, start = wrap(step), memory.usage()[0]
        for _ in range(5):
            step()
        return memory.usage()[1] - start

    assert peak(wrap) <= peak(lambda step: step) + (256 << 10)  # a plan's jobs take a little


def test_a_large_product_finishes_its_followers_in_its_epilogue():
    def layer(x, weight, bias, gate):
        return gate * nn.functional.leaky_relu(nn.functional.linear(x, weight, bias), 0.2)

    compiled = mt.compile(layer)
    for _ in range(4):
        operands = mt.randn(512, 8), mt.randn(512, 8), mt.randn(512), mt.randn(512, 512)
        x, weight, bias, gate = (each.double().numpy() for each in map(mt.clone, operands))
        sums = x @ weight.T + bias
        np.testing.assert_allclose(compiled(*operands).numpy(), gate * np.maximum(sums, 0.2 * sums), 1e-4, 1e-4)
    ((program, _),) = compiled._deferral.programs()
    assert len(program.graph.calls) == 1
