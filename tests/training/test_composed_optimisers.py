"""The optimisers that are written with formulas, sparse steps, hooks, and averaged models."""

import copy
import pickle

import numpy as np
import pytest
from tapes import watched

import microtorch as mt
from microtorch import nn, optim
from microtorch.optim import swa_utils
from training.test_optim import SHAPES, SHARED, advance, assert_all_close, cases, draw, parameters_of

ADAM = {"betas": (0.5, 0.9), "eps": 0.1, **SHARED}
EVERY = [
    *cases("Adamax", {"lr": 0.1}, **ADAM),
    *cases("NAdam", {"lr": 0.1}, momentum_decay=0.3, decoupled_weight_decay=True, **ADAM),
    *cases("RAdam", {"lr": 0.1}, decoupled_weight_decay=True, **ADAM),
    *cases("ASGD", {"lr": 0.1}, lambd=0.2, alpha=0.5, t0=2, **SHARED),
    *cases("Rprop", {}, etas=(0.3, 2), step_sizes=(0.005, 0.02), maximize=True),
    *cases("Adafactor", {"lr": 0.4}, beta2_decay=-0.5, eps=(0.5, 2.0), d=1.1, **SHARED),
]
NAMES = ["Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "Adafactor", "Muon"]
MATRICES = [(5, 7), (9, 4)]


def shapes_for(name):
    return {"Muon": MATRICES, "Adafactor": [(), (3,), (5, 7), (2, 3, 4)]}.get(name, SHAPES)


def made(t, name, dtype="float64", device="cpu", **options):
    return getattr(t.optim, name)(parameters_of(t, dtype, shapes_for(name), device), **options)


def state_of(optimiser):
    return [np.asarray(entry[key].cpu()) for entry in optimiser.state.values() for key in sorted(entry)]


@pytest.mark.parametrize(("name", "options"), EVERY)
def test_steps_and_state_match_pytorch(name, options, device, torch):
    ours, theirs = made(mt, name, device=device, **options), made(torch, name, **options)
    tolerance = 1e-7 if name in ("NAdam", "ASGD") else 1e-12  # these two keep a number in float32
    assert_all_close(advance(mt, ours, range(9)), advance(torch, theirs, range(9)), tolerance)
    assert_all_close(state_of(ours), state_of(theirs), tolerance)


@pytest.mark.parametrize("name", NAMES[:5])
@pytest.mark.parametrize(("dtype", "tolerance"), [("complex128", 1e-7), ("float32", 1e-5), ("float16", 1e-2)])
def test_other_dtypes(name, dtype, tolerance, torch):
    options = {"eps": 1e-2} if "Ada" in name else {}
    ours, theirs = (made(t, name, dtype, lr=0.1, **options) for t in (mt, torch))
    assert_all_close(advance(mt, ours, range(7)), advance(torch, theirs, range(7)), tolerance)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "ns_steps": 3}, {"adjust_lr_fn": "match_rms_adamw"}])
def test_muon_moves_as_pytorchs_does_in_bfloat16(options, torch):
    for ours, theirs, shape in zip(*(advance(t, made(t, "Muon", lr=0.1, **options)) for t in (mt, torch)), MATRICES):
        assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs - draw(shape, 0))


def test_muon_applies_its_polynomial_to_the_singular_values():
    for found, shape in zip(advance(mt, made(mt, "Muon", lr=0.1), [0]), MATRICES):
        u, s, v = np.linalg.svd(draw(shape, 1), full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        np.testing.assert_allclose(found, 0.99 * draw(shape, 0) - 0.1 * max(1, shape[0] / shape[1]) ** 0.5 * u * s @ v)


@pytest.mark.parametrize("name", NAMES)
def test_a_recorded_step_replays_as_the_following_steps(name):
    """So nothing that changes from step to step is a Python number."""
    plain, replayed = (made(mt, name, lr=0.1) for _ in range(2))
    advance(mt, replayed, [0])
    tape = watched(replayed.step)
    assert not any(primitive.inspects for primitive, _, _ in tape.calls)
    parameters = replayed.param_groups[0]["params"]
    tensors = [x for p in parameters for x in (p, p.grad, *replayed.state[p].values())]
    for _ in range(6):
        tape.replay([(x, x) for x in tensors])
    assert_all_close([p.detach().numpy() for p in parameters], advance(mt, plain, [0] * 8), 0)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_resumes_from_pytorchs_state(name, torch, tmp_path):
    ours, theirs = made(mt, name), made(torch, name, lr=0.1)
    with mt.no_grad():
        for parameter, value in zip(ours.param_groups[0]["params"], advance(torch, theirs)):
            parameter.copy_(mt.tensor(value))
    torch.save(theirs.state_dict(), tmp_path / "state")
    ours.load_state_dict(mt.load(tmp_path / "state"))
    assert_all_close(advance(mt, pickle.loads(pickle.dumps(ours))), advance(torch, theirs), 1e-7)


@pytest.mark.parametrize("name", [*NAMES, "SparseAdam"])
def test_a_gradient_of_the_wrong_layout_changes_nothing(name):
    parameters = [mt.ones(2, 2, requires_grad=True) for _ in range(2)]
    grads = [mt.ones(2, 2), mt.ones(2, 2).to_sparse()]
    parameters[0].grad, parameters[1].grad = grads[::-1] if name == "SparseAdam" else grads
    with pytest.raises(RuntimeError, match=f"{name}: expected a strided parameter"):
        getattr(optim, name)(parameters).step()
    assert all((p == 1).all() for p in parameters)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {"lr": -1}) for name in [*NAMES, "SparseAdam"]],
        ("NAdam", {"momentum_decay": -1}),
        ("RAdam", {"betas": (0.9, 1)}),
        ("Rprop", {"etas": (0.5, 1)}),
        ("Adafactor", {"d": 0.5}),
        ("Muon", {"adjust_lr_fn": "other"}),
    ],
)
def test_bad_settings(name, options):
    with pytest.raises(ValueError, match=name):
        made(mt, name, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *cases("SparseAdam", {"lr": 0.1}, betas=(0.5, 0.6), eps=0.1, maximize=True),
        *cases("SGD", {"lr": 0.1}, momentum=0.5, maximize=True),
        *cases("Adagrad", {"lr": 0.1}, lr_decay=0.1, maximize=True),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients(name, options, torch):
    found = []
    for t in mt, torch:
        table = t.tensor(draw((6, 3), 0), requires_grad=True)
        optimiser = getattr(t.optim, name)([table], **options)
        for n in range(5):
            places = np.random.default_rng(n).integers([[5], [3]], size=(2, 8))  # with repeats, and never the last row
            table.grad = t.sparse_coo_tensor(t.tensor(places), t.tensor(draw((8,), n)), (6, 3))
            optimiser.step()
        found.append([table.detach().numpy()])
    assert_all_close(*found, 1e-12)


@pytest.mark.parametrize("name", ["SparseAdam", "SGD", "Adagrad"])
def test_a_sparse_step_makes_nothing_as_large_as_the_table(name):
    table = mt.ones(1000, 4, requires_grad=True)
    table.grad = mt.sparse_coo_tensor([[7], [2]], [1.0], (1000, 4))
    optimiser = getattr(optim, name)([table])
    saved = table.square().sum()
    optimiser.step()
    with pytest.raises(RuntimeError, match="in.?place"):
        saved.backward()
    tape = watched(optimiser.step)
    new = [x for primitive, _, results in tape.calls if not primitive.view for x in results if isinstance(x, mt.Tensor)]
    assert max(x.numel() for x in new if x.layout is mt.strided) < 10
    assert (table != 1).nonzero().tolist() == [[7, 2]]


def test_a_chain_of_schedules_starts_afresh_within_a_sequence():
    s, optimiser, rates = optim.lr_scheduler, made(mt, "SGD", lr=1), []
    chain = s.ChainedScheduler([s.ConstantLR(optimiser, 0.5, 2), s.ExponentialLR(optimiser, 0.5)])
    sequence = s.SequentialLR(optimiser, [s.ConstantLR(optimiser, 0.25), chain], [2])
    for _ in range(6):
        rates += sequence.get_last_lr()
        sequence.step()
    assert rates == [0.25, 0.25, 0.5, 0.25, 0.25, 0.125]


def test_hooks_run_as_pytorchs_do(torch):
    def run(t):
        seen, optimiser = [], made(t, "SGD")
        handle = optimiser.register_step_pre_hook(lambda o, args, kwargs: (args, {"closure": lambda: 7}))
        optimiser.register_step_post_hook(lambda o, args, kwargs: seen.append((o is args[0], list(kwargs))))
        optimiser.register_state_dict_pre_hook(lambda o: seen.append("second"))
        optimiser.register_state_dict_pre_hook(lambda o: seen.append("first"), prepend=True)
        optimiser.register_state_dict_post_hook(lambda o, state: {"inner": state})
        optimiser.register_load_state_dict_pre_hook(lambda o, state: state["inner"])
        optimiser.register_load_state_dict_post_hook(lambda o: seen.append("loaded"))
        seen.append(optimiser.step())
        handle.remove()
        seen.append(optimiser.step())
        optimiser.load_state_dict(optimiser.state_dict())
        pickle.loads(pickle.dumps(optimiser)).step()
        return seen

    assert run(mt) == run(torch)


AVERAGES = {
    "even": lambda s: {},
    "even by function": lambda s: {"avg_fn": s.get_swa_avg_fn()},
    "decaying": lambda s: {"multi_avg_fn": s.get_ema_multi_avg_fn(0.7)},
    "decaying by function": lambda s: {"avg_fn": s.get_ema_avg_fn(0.7)},
    "own": lambda s: {"avg_fn": lambda old, new, n: (old * n + 2 * new) / (n + 2)},
    "own for lists": lambda s: {"multi_avg_fn": lambda olds, news, n: [a.add_(b * n) for a, b in zip(olds, news)]},
    "ours, called by the user": lambda s: {"avg_fn": lambda *arguments: s.get_ema_avg_fn(0.5)(*arguments)},
    "with buffers": lambda s: {"multi_avg_fn": s.get_ema_multi_avg_fn(0.5), "use_buffers": True},
}


@pytest.mark.parametrize("name", AVERAGES)
def test_averaged_models_match_pytorch(name, torch):
    found = []
    for t in mt, torch:
        model = t.nn.Sequential(t.nn.Linear(3, 2), t.nn.BatchNorm1d(2)).double()
        averaged = t.optim.swa_utils.AveragedModel(model, **AVERAGES[name](t.optim.swa_utils))
        batches = [t.tensor(draw((5, 3), n)) for n in range(4)]
        for n, batch in enumerate(batches):
            for parameter in model.parameters():
                parameter.data = t.tensor(draw(parameter.shape, n))
            model(batch)
            averaged.update_parameters(model)
        before = copy.deepcopy(averaged.state_dict())
        t.optim.swa_utils.update_bn([(batch, None) for batch in batches], averaged.eval())
        assert averaged.module[1].momentum == 0.1 and not averaged.training
        found.append([x.detach().numpy() for x in (*before.values(), averaged(batches[0]))])
    assert_all_close(*found, 1e-7)  # PyTorch divides by the count in float32


def test_an_average_reads_no_value_and_refuses_another_model():
    averaged = swa_utils.AveragedModel(model := nn.Linear(2, 2), multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
    assert not any(call[0].inspects for call in watched(lambda: averaged.update_parameters(model)).calls)
    with pytest.raises(ValueError, match="not those of the averaged"):
        averaged.update_parameters(nn.Linear(2, 3))
    assert averaged.n_averaged == 1


@pytest.mark.parametrize(("name", "key"), [("NAdam", "mu_product"), ("ASGD", "eta")])
def test_loading_does_not_round_a_lone_number_to_16_bits(name, key):
    weight = mt.ones(2, dtype=mt.bfloat16, requires_grad=True)
    weight.grad, (first, second) = mt.ones_like(weight), (getattr(mt.optim, name)([weight]) for _ in range(2))
    first.step()
    second.load_state_dict(first.state_dict())
    assert second.state[weight][key].item() == first.state[weight][key].item()
