"""Wrong receivers, forks, bound threads and short memory. Most run in a process of their own, which they could end."""

import os
import sys

import numpy as np
import pytest

import microtorch as mt
from microtorch._kernels import runtime

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and limits the address space")
with_threads = pytest.mark.skipif(
    not runtime.OPENMP or runtime.default_thread_count() < 2, reason="needs OpenMP and two cores"
)
PRELUDE = """
        import os, resource, threading, time
        import microtorch as mt
        MIB = 1 << 20

        def status(key):
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key))

        def leave_room(mib):
            resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") * 1024 + int(mib * MIB), resource.RLIM_INFINITY))
"""


@pytest.fixture
def run_with_limits(run_python):
    """Run code that calls `leave_room`.

    By default glibc reserves 64 MiB of addresses when a thread first allocates. A thread that did so just as
    `leave_room` measured would take all of the room, so here they all share one arena.
    """
    return lambda code, **env: run_python(PRELUDE + code, {**os.environ, "MALLOC_ARENA_MAX": "1", **env})


def test_no_compiled_method_or_function_crashes_on_the_wrong_arguments(run_python):
    code = """
        import contextlib, importlib, itertools, pkgutil
        import numpy as np
        import microtorch as mt

        def attempt(function, *arguments):
            with contextlib.suppress(Exception):
                return function(*arguments)

        count = 0
        for found in pkgutil.walk_packages(mt.__path__, "microtorch."):
            if not found.module_finder.find_spec(found.name).origin.endswith(".so"):
                continue
            for kind in vars(importlib.import_module(found.name)).values():
                if isinstance(kind, type) and kind.__module__ == found.name:
                    for name, method in vars(kind).items():
                        if not hasattr(method, "__get__") or name in ("__new__", "__class__", "__dict__"):
                            continue
                        for receiver, extra in itertools.product([0.5, np.zeros(2), None], range(4)):
                            try:
                                attribute = method if callable(method) else method.__get__
                                result = attribute(receiver, *[mt.ones(1)] * extra)
                            except TypeError:
                                count += 1
                            else:  # with no receiver, a property gives itself
                                assert result is method or not found.name.endswith("tensor"), (kind, name)
                        for extra in range(4):  # an instance that nothing has filled in
                            if (bare := attempt(kind.__new__, kind)) is not None:
                                attempt(attempt(getattr, bare, name), *[mt.ones(1)] * extra)
        print(count)
    """
    assert int(run_python(code)) > 500


@pytest.mark.parametrize("call", [lambda: mt.Tensor.retain_grad(0.5), lambda: mt.Tensor.detach(np.zeros(2))])
def test_a_method_checks_its_receiver(call):
    with pytest.raises(TypeError):
        call()


@pytest.mark.parametrize("work", ["(w * 2).backward(seed)", "mt.rand(1 << 21)"])
def test_a_child_does_not_wait_for_a_thread_that_the_fork_left_behind(run_python, work):
    code = f"""
        import os, signal, threading, time
        import microtorch as mt

        w, seed = mt.ones(1 << 22, requires_grad=True), mt.ones(1 << 22)

        def busy():
            while True:
                {work}

        {work}
        threading.Thread(target=busy, daemon=True).start()
        for turn in range(15):
            time.sleep(0.001 * turn)
            if not (child := os.fork()):
                signal.alarm(20)
                {work}
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
    """
    run_python(code)


@on_linux
@with_threads
@pytest.mark.parametrize(
    "setting", ["OMP_PROC_BIND=true", "OMP_PROC_BIND=spread", "OMP_PLACES=cores", "OMP_PLACES=threads"]
)
def test_bound_threads_are_all_used(run_python, setting):
    code = """
        x, before = mt.ones(1 << 22), status("Threads")
        x + x
        print(mt.get_num_threads(), status("Threads") - before)
    """
    env = {**os.environ, **dict([setting.split("=")])}
    threads, started = map(int, run_python(PRELUDE + code, env).split())
    assert threads == runtime.default_thread_count() and started >= threads - 1


@on_linux
@pytest.mark.parametrize("room, sizes", [(1200, (896, 1000)), (1200, (400, 300, 200, 1000)), (2300, (896, 2060))])
def test_the_cache_gives_way_before_memory_is_refused(run_with_limits, room, sizes):
    code = f"""
        leave_room({room})
        for size in {sizes}:
            mt.empty(size * MIB, dtype=mt.uint8)
    """
    run_with_limits(code)


@on_linux
def test_idle_memory_goes_back_to_the_system_with_no_further_call(run_python):
    code = """
        before = status("VmRSS")
        held = [mt.ones(64 * MIB), *[mt.ones(5000) for _ in range(5000)]]
        assert status("VmRSS") > before + 300 * 1024
        del held
        deadline = time.monotonic() + 60
        while status("VmRSS") > before + 50 * 1024:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    """
    run_python(PRELUDE + code)


@on_linux
@with_threads
@pytest.mark.parametrize("env, room", [({}, 1), ({"OMP_STACKSIZE": "2G"}, 1000)])
def test_work_goes_on_when_threads_cannot_start(run_with_limits, env, room):
    code = f"""
        import numpy as np
        x, y = mt.from_numpy(np.ones(1 << 20, "f")), mt.from_numpy(np.ones(1 << 20, "f"))
        x[:1] + 1  # loads the kernels, and starts no thread
        leave_room({room})
        x += y
        assert x[-1].item() == 2
    """
    run_with_limits(code, **env)


@on_linux
@pytest.mark.parametrize("make", ["Adam(groups)", "SGD(groups, momentum=0.9, dampening=0.5)", "RMSprop(groups)"])
def test_a_step_that_runs_out_of_memory_changes_nothing(run_with_limits, make):
    code = f"""
        import copy
        small, large = mt.ones(3, requires_grad=True), mt.ones(32 * MIB, dtype=mt.bfloat16, requires_grad=True)
        small.grad, large.grad = mt.ones_like(small), mt.ones_like(large)
        groups = [{{"params": [small]}}, {{"params": [large], "lr": 0.5}}]
        optimizer, alone = mt.optim.{make}, copy.deepcopy(small)
        (large.grad + 1).sum()  # starts the threads
        held = [mt.empty(32 * MIB, dtype=mt.bfloat16) for _ in range(3)]  # and empties the cache
        leave_room(30)
        try:
            optimizer.step()
        except mt.OutOfMemoryError:
            assert small.tolist() == [1, 1, 1] and not any(state.get("step") for state in optimizer.state.values())
        else:
            raise AssertionError("there was room")
        del held
        optimizer.step()  # needs no more room than its state
        groups = [alone]
        mt.optim.{make}.step()
        assert mt.equal(small, alone) and large[-1] < 1
    """
    run_with_limits(code)


def test_a_memory_error_with_no_reason_still_names_the_op(run_python):
    code = """
        from microtorch.core.primitive import Primitive
        try:
            Primitive("hungry", lambda backend, x: bytearray(1 << 62))(mt.ones(3))
        except mt.OutOfMemoryError as error:
            print(error)
    """
    assert run_python(PRELUDE + code) == "hungry: out of memory (operands: float32 (3,))\n"


OPTIMIZERS = [
    lambda parameters: mt.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    lambda parameters: mt.optim.Adam(parameters, 0.1, weight_decay=0.1),
    lambda parameters: mt.optim.Adagrad(parameters, 0.1, weight_decay=0.1),
]


@pytest.mark.filterwarnings("ignore:.*duplicate")
@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize(
    "parts",
    [
        lambda x: [x[:300_000], x[100_001:]],
        lambda x: [x[1:], x.view(2, -1).T, x[::2]],
        lambda x: [x.requires_grad_()] * 2,
    ],
)
def test_parameters_that_overlap_are_stepped_in_turn_at_any_thread_count(make, parts):
    results = []
    for threads in (1, 2, 5):
        mt.set_num_threads(threads)
        mt.manual_seed(0)
        whole = mt.randn(400_000)
        parameters = [x.requires_grad_() for x in parts(whole)]
        optimizer = make(parameters)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = mt.randn_like(parameter)
            optimizer.step()
        results.append(whole.detach())
    assert mt.equal(results[0], results[1]) and mt.equal(results[0], results[2])


@pytest.mark.filterwarnings("ignore:.*duplicate")
@pytest.mark.parametrize("options", [{"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.9, "nesterov": True}])
def test_a_parameter_listed_twice_moves_as_in_pytorch(torch, options):
    found = []
    for library in (mt, torch):
        p = library.ones(1, requires_grad=True)
        p.grad, optimizer = library.ones(1), library.optim.SGD([p, p], 0.1, weight_decay=0.1, **options)
        found.append([optimizer.step() or p.item() for _ in range(3)])
    assert found[0] == pytest.approx(found[1], rel=1e-6)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_an_expanded_parameter_is_refused_before_anything_moves(make, device):
    plain, expanded = (x.requires_grad_() for x in (mt.ones(3, device=device), mt.ones(1, device=device).expand(3)))
    plain.grad = expanded.grad = mt.ones(3, device=device)
    with pytest.raises(RuntimeError, match="share one memory location"):
        make([{"params": [plain]}, {"params": [expanded]}]).step()
    assert plain.tolist() == expanded.tolist() == [1, 1, 1]


def unscale(parameters):
    scaler = mt.GradScaler(parameters[0].device.type)
    scaler.scale(parameters[0])  # which moves the scale to their device
    scaler.unscale_(mt.optim.SGD(parameters))


@pytest.mark.parametrize(
    "change",
    [
        lambda parameters: sum(x.sum() for x in parameters).backward(),
        lambda parameters: mt.nn.utils.clip_grad_norm_(parameters, 0.1),
        lambda parameters: mt.nn.utils.clip_grad_norm_(parameters, 0.1, 1),
        lambda parameters: mt.nn.utils.clip_grad_value_(parameters, 0.1),
        unscale,
    ],
)
@pytest.mark.parametrize("place", [0, 2])
def test_an_expanded_grad_can_be_read_and_is_never_written(change, place, device):
    parameters = [mt.ones(3, device=device, requires_grad=True) for _ in range(3)]
    for i, parameter in enumerate(parameters):
        parameter.grad = mt.ones(1 if i == place else 3, device=device).expand(3)
    with pytest.raises(RuntimeError, match="share one memory location"):
        change(parameters)
    mt.optim.SGD(parameters, 0.5).step()
    assert [x.tolist() for x in parameters] == [[0.5] * 3] * 3


def test_grad_fills_the_retained_gradients_on_its_way():
    leaf = mt.ones(2, requires_grad=True)
    middle = leaf * 2
    late = middle * 3
    for tensor in (middle, late):
        tensor.retain_grad()
    (found,) = mt.autograd.grad(late.sum(), middle, retain_graph=True)
    assert (leaf.grad, middle.grad.tolist(), late.grad.tolist()) == (None, [3, 3], [1, 1])
    mt.autograd.grad(late.sum(), leaf)
    assert (leaf.grad, middle.grad.tolist(), found.tolist()) == (None, [6, 6], [3, 3])
