import copy
import pickle

import numpy as np
import pytest

import microtorch as mt
from microtorch import optim


def cases(name, fixed, **options):
    """The optimiser with no option, each option alone, and all together."""
    choices = [{}, *({key: value} for key, value in options.items()), options]
    return [pytest.param(name, {**fixed, **c}, id=f"{name}-{'-'.join({**fixed, **c})}") for c in choices]


SHARED = {"weight_decay": 0.1, "maximize": True}
EVERY = [
    *cases("SGD", {"lr": 0.1}, **SHARED),
    *cases("SGD", {"momentum": 0.9}, dampening=0.3, **SHARED),
    *cases("SGD", {"momentum": 0.8, "nesterov": True}, **SHARED),
    *cases("Adam", {}, betas=(0.5, 0.6), eps=0.1, amsgrad=True, decoupled_weight_decay=True, **SHARED),
    *cases("AdamW", {"lr": 0.1}, betas=(0.0, 0.5), amsgrad=True, **SHARED),
    *cases("RMSprop", {}, alpha=0.7, eps=0.1, momentum=0.5, centered=True, **SHARED),
    *cases("Adagrad", {}, lr_decay=0.2, initial_accumulator_value=0.5, eps=0.1, **SHARED),
    *cases("Adadelta", {}, rho=0.5, eps=0.1, lr=0.5, **SHARED),
]
FULLEST = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, **SHARED},
    "Adam": {"lr": 0.1, "amsgrad": True, "betas": (0.5, 0.6), **SHARED},
    "AdamW": {"lr": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True, **SHARED},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.5, **SHARED},
    "Adadelta": {"eps": 0.01, **SHARED},
}
each_optimiser = pytest.mark.parametrize(("name", "options"), FULLEST.items(), ids=FULLEST)
SHAPES = [(), (0, 2), (3,), (5, 7), (131,)]
STEPS = 5


def draw(shape, seed, dtype="float64"):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return np.array(real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def by_hand(name, options, p, grads):
    """The published rules, one element at a time in effect, in float64."""
    o = getattr(optim, name)([mt.zeros(1)], **options).defaults
    lr, a, b, c = o["lr"], o.get("initial_accumulator_value", 0), 0, 0
    for n, g in enumerate(grads, 1):
        g = -g if o["maximize"] else g
        if o.get("decoupled_weight_decay"):
            p = p - lr * o["weight_decay"] * p
        else:
            g = g + o["weight_decay"] * p
        if name == "SGD":
            a = g if n == 1 or not o["momentum"] else o["momentum"] * a + (1 - o["dampening"]) * g
            change = g + o["momentum"] * a if o["nesterov"] else a
        elif name in ("Adam", "AdamW"):
            b1, b2 = o["betas"]
            a, b = b1 * a + (1 - b1) * g, b2 * b + (1 - b2) * g**2
            c = np.maximum(c, b) if o["amsgrad"] else b
            change = a / (1 - b1**n) / (np.sqrt(c / (1 - b2**n)) + o["eps"])
        elif name == "RMSprop":
            a, b = o["alpha"] * a + (1 - o["alpha"]) * g**2, o["alpha"] * b + (1 - o["alpha"]) * g
            change = c = o["momentum"] * c + g / (np.sqrt(a - o["centered"] * b**2) + o["eps"])
        elif name == "Adagrad":
            a = a + g**2
            change = g / (np.sqrt(a) + o["eps"]) / (1 + (n - 1) * o["lr_decay"])
        else:
            a = o["rho"] * a + (1 - o["rho"]) * g**2
            change = np.sqrt(b + o["eps"]) / np.sqrt(a + o["eps"]) * g
            b = o["rho"] * b + (1 - o["rho"]) * change**2
        p = p - lr * change
    return p


def expected(name, options, shapes=SHAPES, dtype="float64"):
    def wide(shape, seed):
        return draw(shape, seed, dtype).astype("float64")

    return [by_hand(name, options, wide(s, 0), [wide(s, 1 + n) for n in range(STEPS)]) for s in shapes]


def parameters_of(t, dtype="float64", shapes=SHAPES, device="cpu"):
    return [t.tensor(draw(shape, 0, dtype), device=device, requires_grad=True) for shape in shapes]


def advance(t, optimiser, steps=range(STEPS), layout=lambda x: x):
    parameters = [p for group in optimiser.param_groups for p in group["params"]]
    for n in steps:
        for p in parameters:
            p.grad = layout(t.tensor(draw(p.shape, 1 + n, str(p.dtype).split(".")[1]), device=p.device))
        optimiser.step()
    return [p.detach().cpu().numpy().copy() for p in parameters]


def assert_all_close(actual, desired, tolerance):
    for a, d in zip(actual, desired, strict=True):
        np.testing.assert_allclose(np.asarray(a, np.asarray(d).dtype), d, rtol=tolerance, atol=tolerance)


def transposed(x):
    return x.t().contiguous().t()


@pytest.mark.parametrize(("name", "options"), EVERY)
def test_every_option_follows_the_published_rule(name, options, device):
    wanted = expected(name, options)
    optimiser = getattr(optim, name)(parameters_of(mt, device=device), **options)
    assert_all_close(advance(mt, optimiser), wanted, 1e-12)
    strided = [transposed(p.detach()) for p in parameters_of(mt, device=device)]  # these take the reference form
    assert_all_close(advance(mt, getattr(optim, name)(strided, **options)), wanted, 1e-12)


@pytest.mark.parametrize(("name", "options"), EVERY)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_every_option_matches_pytorch(name, options, dtype, torch):
    ours, theirs = (getattr(t.optim, name)(parameters_of(t, dtype), **options) for t in (mt, torch))
    assert_all_close(advance(mt, ours), advance(torch, theirs), 1e-11)
    state, other = ours.state_dict()["state"], theirs.state_dict()["state"]
    assert state.keys() == other.keys()
    for number, entry in other.items():
        assert state[number].keys() == entry.keys()
        assert_all_close([state[number][key].numpy() for key in entry], [x.numpy() for x in entry.values()], 1e-11)


@each_optimiser
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
def test_kernels_on_each_instruction_set_and_thread_count(name, options, dtype, tolerance, instruction_set):
    shapes, results = [(40_001,), (17,), (1,)], []
    for threads in (1, 3):
        mt.set_num_threads(threads)
        results.append(advance(mt, getattr(optim, name)(parameters_of(mt, dtype, shapes), **options)))
    assert_all_close(results[0], expected(name, options, shapes, dtype), tolerance)
    assert_all_close(*results, 0)


@each_optimiser
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("bfloat16", 3e-2)])
def test_half_parameters(name, options, dtype, tolerance, device):
    found = advance(mt, getattr(optim, name)(parameters_of(mt, dtype, device=device), **options))
    assert {x.dtype.name for x in found} == {dtype}
    assert_all_close(found, expected(name, options, dtype=dtype), tolerance)


@each_optimiser
def test_gaps_in_a_parameter_are_left_alone_and_gradients_may_have_any_strides(name, options):
    whole = mt.full((5, 14), 9.0, dtype=mt.float64)
    whole[:, ::2] = mt.tensor(draw((5, 7), 0))
    optimiser = getattr(optim, name)([whole[:, ::2], *parameters_of(mt, shapes=[(5, 7)])], **options)
    assert_all_close(advance(mt, optimiser, layout=transposed), expected(name, options, [(5, 7)] * 2), 1e-12)
    assert (whole[:, 1::2] == 9).all()


@each_optimiser
def test_groups_have_their_own_settings_and_parameters_their_own_counts(name, options):
    first, second, late, unused = parameters_of(mt, shapes=[(3,)] * 4)
    optimiser = getattr(optim, name)([{"params": [first]}, {"params": second, "lr": 0.03}], **options)
    found = advance(mt, optimiser)
    optimiser.zero_grad()
    optimiser.add_param_group({"params": [late, unused], "weight_decay": 0.5})
    for n in range(STEPS):
        late.grad = mt.tensor(draw((3,), 1 + n))
        optimiser.step()
    wanted = [expected(name, {**options, **own}, [(3,)])[0] for own in ({}, {"lr": 0.03}, {"weight_decay": 0.5})]
    assert_all_close([x.detach().numpy() for x in (first, second, late, unused)], [*wanted, draw((3,), 0)], 1e-12)
    assert_all_close(found, wanted[:2], 1e-12)
    assert unused not in optimiser.state


@each_optimiser
def test_backward_through_a_graph_from_before_the_step_is_an_error(name, options):
    weight = mt.ones(3, requires_grad=True)
    loss = (weight * weight).sum()
    loss.backward(retain_graph=True)
    getattr(optim, name)([weight], **options).step()
    with pytest.raises(RuntimeError, match="Mul.*modified by an inplace operation"):
        loss.backward()


@each_optimiser
@pytest.mark.parametrize("way", ["state_dict", "pickle", "deepcopy"])
def test_a_copy_goes_on_alike_and_shares_nothing(name, options, way, device):
    optimiser = getattr(optim, name)(parameters_of(mt, "float32", device=device), **options)
    advance(mt, optimiser, range(2))
    if way == "state_dict":
        twin = getattr(optim, name)(copy.deepcopy(optimiser.param_groups[0]["params"]), lr=7.0)
        twin.load_state_dict(optimiser.state_dict())
    else:
        twin = copy.deepcopy(optimiser) if way == "deepcopy" else pickle.loads(pickle.dumps(optimiser))
    assert_all_close(advance(mt, twin, range(2, 5)), advance(mt, optimiser, range(2, 5)), 0)


@each_optimiser
def test_loaded_state_takes_the_dtype_of_the_parameters(name, options):
    source = getattr(optim, name)(parameters_of(mt), **options)
    advance(mt, source)
    target = getattr(optim, name)(parameters_of(mt, "float16"))
    target.load_state_dict(source.state_dict())
    for entry in target.state.values():
        assert {key: x.dtype for key, x in entry.items()} == {
            key: mt.float32 if key == "step" else mt.float16 for key in entry
        }


def test_a_state_that_does_not_fit_changes_nothing():
    def stepped(kind, shapes, **options):
        advance(mt, optimiser := kind(parameters_of(mt, shapes=shapes), **options))
        return optimiser

    optimiser, twin = (stepped(optim.Adam, [(2,), (3,)]) for _ in range(2))
    negative = twin.state_dict()
    negative["param_groups"][0]["lr"] = -1
    for state, message in [
        (stepped(optim.Adam, [(2,)], lr=5).state_dict(), r"groups of \[1\] parameters"),
        (stepped(optim.Adam, [(2,), (4,)], lr=5).state_dict(), r"'exp_avg' to fit.*\(3,\).*\(4,\)"),
        (stepped(optim.SGD, [(2,), (3,)], momentum=0.5).state_dict(), "'exp_avg' to fit"),
        (negative, "invalid lr"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimiser.load_state_dict(state)
    assert_all_close(advance(mt, optimiser), advance(mt, twin), 0)


def test_a_subclass_written_for_pytorch():
    class Sign(optim.Optimizer):
        def __init__(self, params, lr=0.5):
            super().__init__(params, {"lr": lr})

        def __setstate__(self, state):
            super().__setstate__(state)
            self.restored = True

        @mt.no_grad()
        def step(self, closure=None):
            self.state["calls"] = self.state.get("calls", 0) + 1
            for group in self.param_groups:
                for p in group["params"]:
                    self.state[p]["step"] = self.state[p].get("step", 0) + 1
                    self.state[p].setdefault("seen", []).append(p.grad.clone())
                    p.add_(p.grad.sgn(), alpha=-group["lr"])

    weight = mt.tensor([1.0, -2.0], requires_grad=True)
    optimiser, twin = Sign([weight]), Sign([weight], 9)
    (weight**2).sum().backward()
    optimiser.step()
    twin.load_state_dict(optimiser.state_dict())
    twin.step()
    assert weight.tolist() == [0, -1] and twin.restored
    assert (twin.state["calls"], twin.state[weight]["step"], len(optimiser.state[weight]["seen"])) == (2, 2, 1)


def test_closure_and_zero_grad():
    weight = mt.ones(2, requires_grad=True)
    optimiser = optim.SGD([weight], lr=0.25)

    def closure():
        (loss := (weight**2).sum()).backward()
        return loss

    with mt.no_grad():
        assert optimiser.step(closure).item() == 2
    assert weight.tolist() == [0.5, 0.5]
    optimiser.zero_grad(set_to_none=False)
    assert weight.grad.tolist() == [0, 0]
    optimiser.zero_grad()
    assert weight.grad is None


def test_bad_arguments():
    weight = mt.ones(2, requires_grad=True)
    for kind, params, options, error, message in [
        (optim.SGD, weight, {}, TypeError, "one Tensor"),
        (optim.SGD, [], {}, ValueError, "empty"),
        (optim.SGD, [weight * 2], {}, ValueError, "not a leaf"),
        (optim.SGD, [{"params": [weight]}] * 2, {}, ValueError, "more than one group"),
        (optim.SGD, [weight], {"nesterov": True}, ValueError, "Nesterov"),
        (optim.Adam, [weight], {"betas": (0.9, 1)}, ValueError, "betas"),
        (optim.RMSprop, [weight], {"alpha": -1}, ValueError, "alpha"),
        (optim.Adagrad, [weight], {"lr_decay": -1}, ValueError, "lr_decay"),
        (optim.Adadelta, [weight], {"rho": 2}, ValueError, "rho"),
        (optim.LBFGS, [weight], {"line_search_fn": "armijo"}, ValueError, "strong_wolfe"),
        (optim.LBFGS, [{"params": [weight]}, {"params": [mt.ones(1)]}], {}, ValueError, "one parameter group"),
    ]:
        with pytest.raises(error, match=message):
            kind(params, **options)


def test_a_group_is_the_dictionary_that_was_given():
    weight = mt.ones(1, requires_grad=True)
    optimiser = optim.SGD([group := {"params": iter([weight])}], lr=0.5)
    group["lr"], weight.grad = 3, mt.ones(1)
    optimiser.step()
    assert weight.item() == -2


def test_a_parameter_listed_twice_is_warned_of():
    with pytest.warns(UserWarning, match="SGD: .*duplicate parameters"):
        optim.SGD([mt.ones(1)] * 2)


def test_adamw_stays_itself_with_adams_state():
    weight = mt.ones(1, requires_grad=True)
    optimiser, weight.grad = optim.AdamW([weight]), mt.zeros(1)
    optimiser.load_state_dict(optim.Adam([weight], 0.5, weight_decay=0.5).state_dict())
    optimiser.step()
    assert weight.item() == 0.75


def rosenbrock(x, y):
    return (100 * (y - x**2) ** 2 + (1 - x) ** 2).sum()


def minimiser(t, function=rosenbrock, start=([-1.2, 0.5, 2.0], [1.0, -0.3, 0.7]), device="cpu", **options):
    """An L-BFGS optimiser, its closure, and the list of the losses that it has seen."""
    points = [t.tensor(np.array(x), device=device, requires_grad=True) for x in start]
    optimiser, losses = t.optim.LBFGS([*points, t.zeros(2, dtype=points[0].dtype, device=device)], **options), []

    def closure():
        optimiser.zero_grad()
        (loss := function(*points)).backward()
        losses.append(loss.item())
        return loss

    return optimiser, closure, losses


@pytest.mark.parametrize(("search", "lr"), [(None, 1), (None, 0.01), *(("strong_wolfe", lr) for lr in (1, 0.01, 3))])
@pytest.mark.parametrize(
    "limits",
    [{"max_iter": 6}, {"max_iter": 5, "max_eval": 30, "history_size": 2}, {"max_iter": 1}, {"tolerance_change": 1}],
)
def test_lbfgs_evaluates_the_points_that_pytorch_does(search, lr, limits, torch):
    def bumpy(x, y):
        return ((x * y - 1) ** 2 + (x - y).tanh() + x**2 / 5).sum()

    for function in rosenbrock, bumpy:
        paths = []
        for t in mt, torch:
            optimiser, closure, losses = minimiser(t, function, lr=lr, line_search_fn=search, **limits)
            returned = [optimiser.step(closure).item() for _ in range(3)]
            paths.append([*returned, *losses[:20]])
        np.testing.assert_allclose(*paths, rtol=1e-6, atol=1e-9)


def test_lbfgs_finds_the_minimum(device):
    optimiser, closure, _ = minimiser(
        mt, device=device, max_iter=300, line_search_fn="strong_wolfe", tolerance_change=0
    )
    optimiser.step(closure)
    assert_all_close([p.tolist() for p in optimiser.param_groups[0]["params"][:2]], np.ones((2, 3)), 1e-6)


def test_lbfgs_with_complex_parameters():
    optimiser, closure, _ = minimiser(
        mt, lambda z: ((z * mt.tensor([1, 3]) - 3j).abs() ** 2).sum(), [[1 + 1j, 2j]], tolerance_change=0
    )
    optimiser.step(closure)
    np.testing.assert_allclose(optimiser.param_groups[0]["params"][0].tolist(), [3j, 1j], atol=1e-5)


def test_lbfgs_backs_away_from_nan():
    options = {"lr": 50, "line_search_fn": "strong_wolfe"}
    optimiser, closure, losses = minimiser(mt, lambda x: (x - x.log()).sum(), [[5.0]], max_eval=200, **options)
    optimiser.step(closure)
    assert np.isnan(losses).any()
    assert optimiser.param_groups[0]["params"][0].item() == pytest.approx(1, abs=1e-2)


def test_lbfgs_resumes_exactly():
    (first, closure, losses), (second, other, resumed) = (minimiser(mt, max_iter=4, lr=0.5) for _ in range(2))
    first.step(closure)
    second.load_state_dict(first.state_dict())
    for target, source in zip(second.param_groups[0]["params"], first.param_groups[0]["params"]):
        target.data.copy_(source.data)
    losses.clear()
    first.step(closure), second.step(other)
    assert losses == resumed and len(losses) == 4


def with_gradients(t, dtype="float64", device="cpu"):
    parameters = parameters_of(t, dtype, [(), (3,), (5, 7), (2,)], device)
    for seed, p in enumerate(parameters[:-1]):
        p.grad = t.tensor(draw(p.shape, seed, dtype), device=device)
    return parameters


@pytest.mark.parametrize("order", [2, 1, 3.5, "inf"])
@pytest.mark.parametrize("limit", [0.5, 1000])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_clip_grad_norm(order, limit, dtype, device):
    parameters = with_gradients(mt, dtype, device)
    before = [p.grad.cpu().numpy().copy() for p in parameters[:-1]]
    norm = np.linalg.norm(np.concatenate([g.ravel() for g in before]), float(order))
    total = mt.nn.utils.clip_grad_norm_(iter(parameters), limit, order)
    assert total.shape == () and total.item() == pytest.approx(norm, rel=1e-6)
    wanted = [g * min(1, limit / (norm + 1e-6)) for g in before]
    assert_all_close([p.grad.cpu().numpy() for p in parameters[:-1]], wanted, 1e-6 if limit < norm else 0)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14), ("float16", 1e-3), ("bfloat16", 1e-2)]
)
def test_clipping_long_gradients(dtype, tolerance, instruction_set):
    parameters = parameters_of(mt, dtype, [(100_003,), (0,), (513,), (4, 5)])
    for p in parameters:
        p.grad = p.detach() * 100
    before = [p.grad.double().numpy().copy() for p in parameters]
    norm = np.sqrt(sum((g**2).sum() for g in before))
    total = mt.nn.utils.clip_grad_norm_(parameters, 300)
    assert total.dtype is parameters[0].dtype and total.item() == pytest.approx(norm, rel=tolerance)
    assert_all_close([p.grad.numpy() for p in parameters], [g * 300 / (norm + 1e-6) for g in before], tolerance)


def test_clipping_sparse_and_mixed_gradients():
    sparse, double = mt.eye(2).to_sparse_csr().requires_grad_(), mt.ones(1, dtype=mt.float64, requires_grad=True)
    sparse.grad, double.grad = sparse.detach() * 9, mt.ones_like(double)
    mt.nn.utils.clip_grad_value_([sparse, double], 2)
    assert mt.nn.utils.clip_grad_norm_([sparse, double], 1.5).item() == pytest.approx(3)
    assert_all_close([sparse.grad.to_dense().numpy(), double.grad.numpy()], [np.eye(2), [0.5]], 1e-6)


def test_clipping_matches_pytorch(torch):
    found = []
    for t in mt, torch:
        parameters = with_gradients(t)
        t.nn.utils.clip_grad_value_(parameters, 0.7)
        total = t.nn.utils.clip_grad_norm_(parameters, 1.5)
        found.append([total.numpy(), *(p.grad.numpy() for p in parameters[:-1])])
    assert_all_close(*found, 1e-14)


def test_clipping_without_gradients_or_with_infinite_ones():
    weight = mt.ones(2, requires_grad=True)
    assert mt.nn.utils.clip_grad_norm_(weight, 1).item() == 0
    weight.grad = mt.tensor([float("inf"), -3])
    with pytest.raises(RuntimeError, match="non-finite"):
        mt.nn.utils.clip_grad_norm_(weight, 1, error_if_nonfinite=True)
    mt.nn.utils.clip_grad_value_(weight, 2)
    assert weight.grad.tolist() == [2, -2]
    weight.grad[0] = float("nan")
    assert mt.nn.utils.clip_grad_norm_(weight, 1).isnan() and weight.grad.isnan().all()


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop"]
)
def test_differentiable_must_be_false(name):
    kind, weight = getattr(optim, name), mt.ones(1, requires_grad=True)
    assert kind([weight], differentiable=False).defaults["differentiable"] is False
    with pytest.raises(NotImplementedError, match=f"{name}: .* differentiable must be False"):
        kind([weight], differentiable=True)


def test_lbfgs_steps_a_complex_number_as_two_real_ones():
    def stepped(point, parts):
        def closure():
            optimiser.zero_grad()
            (loss := ((parts(point) - 1) ** 4).sum()).backward()
            return loss

        (optimiser := optim.LBFGS([point.requires_grad_()], max_iter=3)).step(closure)
        return parts(point).detach()

    start = mt.tensor([[3.0, -2.0], [0.5, 4.0]], dtype=mt.float64)
    assert stepped(mt.view_as_complex(start.clone()), mt.view_as_real).allclose(stepped(start, mt.clone))
