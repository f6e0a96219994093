import math
from importlib import import_module

import numpy as np
import pytest

import microtorch as mt
from microtorch.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")  # PyTorch says so of its own nested schedules
EPOCHS = 20
METRICS = [5, 4, 4, 4, 4.1, 3.9, 3.9, 3.89, math.nan, 6, 7, 7, 7, -1, -1, -1.01, -1, 0, 0, 0]


def averaging(schedulers):
    return import_module(f"{schedulers.__package__}.swa_utils")


def warm_then_cosine(s, o):
    parts = [s.LinearLR(o, 0.1, total_iters=4), s.ConstantLR(o, 0.5, 2), s.CosineAnnealingLR(o, 12)]
    return s.SequentialLR(o, parts, [4, 8])


def halving_after_a_warm_up(s, o):
    class Halving(s.LRScheduler):
        def get_lr(self):
            return [group["lr"] / (2 if self.last_epoch else 1) for group in self.optimizer.param_groups]

        def _get_closed_form_lr(self):
            return [lr / 2**self.last_epoch for lr in self.base_lrs]

    return s.SequentialLR(o, [s.LinearLR(o), Halving(o)], [3])


SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multi-step": lambda s, o: s.MultiStepLR(o, [0, 4, 4, 9], 0.5),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "constant": lambda s, o: s.ConstantLR(o, 0.25, 4),
    "linear": lambda s, o: s.LinearLR(o, 0.8, 0.2, 6),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 6, 0.01),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, eta_min=0.01),
    "growing restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 2, 2),
    "lambda": lambda s, o: s.LambdaLR(o, lambda n: 1 / (1 + n)),
    "lambdas": lambda s, o: s.LambdaLR(o, [lambda n: 0.5**n, lambda n: n + 2]),
    "one cycle": lambda s, o: s.OneCycleLR(o, [1, 2], EPOCHS),
    "three phases": lambda s, o: s.OneCycleLR(
        o, 1, None, 4, 5, 0.22, "linear", True, [0.1, 0.2], 0.7, 10, 100, three_phase=True
    ),
    "no momentum": lambda s, o: s.OneCycleLR(o, 1, EPOCHS, cycle_momentum=False),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, [lambda n: 0.9, lambda n: n / (n + 1)]),
    "polynomial": lambda s, o: s.PolynomialLR(o, 12, 1.5),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.1, [1.1, 2], 4),
    "cyclic halving": lambda s, o: s.CyclicLR(o, [0.01, 0.02], 1, 2, 5, "triangular2", base_momentum=[0.1, 0.2]),
    "cyclic decay": lambda s, o: s.CyclicLR(o, 0.01, 1, 3, mode="exp_range", gamma=0.9, cycle_momentum=False),
    "cyclic by function": lambda s, o: s.CyclicLR(o, 0.01, 1, 3, scale_fn=lambda n: 1 / n),
    "chained": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.5, 4), s.ExponentialLR(o, 0.9)]),
    "averaging": lambda s, o: averaging(s).SWALR(o, [0.01, 0.8], 6),
    "averaging in a line": lambda s, o: averaging(s).SWALR(o, 0.02, 8, "linear"),
    "averaging at once": lambda s, o: averaging(s).SWALR(o, 0.02, 0),
    "sequence": warm_then_cosine,
    "restarts in sequence": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingWarmRestarts(o, 2, 2)], [3]
    ),
    "a subclass in sequence": halving_after_a_warm_up,
    "one cycle in sequence": lambda s, o: s.SequentialLR(o, [s.LinearLR(o), s.OneCycleLR(o, 0.5, 30)], [3]),
    "averaging in sequence": lambda s, o: s.SequentialLR(o, [s.LinearLR(o), averaging(s).SWALR(o, 0.02, 4)], [3]),
    "factors in sequence": lambda s, o: s.SequentialLR(o, [s.LinearLR(o), s.MultiplicativeLR(o, lambda n: 0.9)], [3]),
    "a sequence in sequence": lambda s, o: s.SequentialLR(o, [warm_then_cosine(s, o), s.StepLR(o, 2)], [12]),
    "a chain in sequence": lambda s, o: s.SequentialLR(o, [SCHEDULES["chained"](s, o), s.StepLR(o, 2)], [6]),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=1, factor=0.5),
    "plateau up": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 0, 1.5, "abs", cooldown=2, min_lr=[0.02, 0]),
    "plateau eps": lambda s, o: s.ReduceLROnPlateau(o, patience=0, threshold=0.05, eps=0.005),
}


def optimiser_of(t, kind="SGD"):
    groups = [{"params": [t.zeros(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.4)]
    return getattr(t.optim, kind)(groups)


def follow(optimiser, schedulers, epochs=range(EPOCHS)):
    seen = []
    for n in epochs:
        groups = optimiser.param_groups
        assert schedulers[-1].get_last_lr() == [group["lr"] for group in groups]
        seen.append([x for g in groups for x in (g["lr"], g.get("momentum", 0), *g.get("betas", ()))])
        optimiser.step()
        for scheduler in schedulers:
            scheduler.step(*[METRICS[n]] * ("Plateau" in type(scheduler).__name__))
    return np.array(seen)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize("names", [*SCHEDULES, "step+exponential", "cosine+multi-step", "linear+plateau"])
def test_matches_pytorch(names, kind, torch):
    found = []
    for t in mt, torch:
        optimiser = optimiser_of(t, kind)
        found.append(follow(optimiser, [SCHEDULES[name](t.optim.lr_scheduler, optimiser) for name in names.split("+")]))
    np.testing.assert_allclose(*found, rtol=1e-12, atol=1e-15)


N = np.arange(EPOCHS)
RATES = {
    "step": 0.1 * 0.5 ** (N // 3),
    "multi-step": 0.05 * 0.25 ** (N >= 4) * 0.5 ** (N >= 9),
    "exponential": 0.1 * 0.9**N,
    "constant": np.where(N < 4, 0.025, 0.1),
    "linear": np.interp(N, [0, 6], [0.08, 0.02]),
    "cosine": 0.01 + 0.045 * (1 + np.cos(np.pi * N / 6)),
    "restarts": 0.01 + 0.045 * (1 + np.cos(np.pi * (N % 3) / 3)),
    "polynomial": 0.1 * np.maximum(1 - N / 12, 0) ** 1.5,
    "cyclic": np.interp(N % 8, [0, 4, 8], [0.1, 1.1, 0.1]),
    "chained": np.where(N < 4, 0.05, 0.1) * 0.9**N,
    "averaging in a line": np.interp(N, [0, 8], [0.1, 0.02]),
    "lambda": 0.1 / (1 + N),
    "three phases": np.interp(N, [0, 3.4, 6.8, 19], [0.1, 1, 0.1, 0.001]),
    "plateau": 0.1 * 0.5 ** np.searchsorted([3, 9, 11, 17, 19], N),
}


@pytest.mark.parametrize("name", RATES)
def test_matches_its_formula(name):
    optimiser = optimiser_of(mt)
    np.testing.assert_allclose(follow(optimiser, [SCHEDULES[name](lr_scheduler, optimiser)])[:, 0], RATES[name])


@pytest.mark.parametrize("name", SCHEDULES)
def test_resumes_exactly_and_shares_nothing(name):
    first, second = optimiser_of(mt), optimiser_of(mt)
    scheduler, twin = (SCHEDULES[name](lr_scheduler, optimiser) for optimiser in (first, second))
    follow(first, [scheduler], range(5))
    second.load_state_dict(first.state_dict())
    twin.load_state_dict(scheduler.state_dict())
    assert twin.get_last_lr() is not scheduler.get_last_lr()
    assert (follow(second, [twin], range(5, EPOCHS)) == follow(first, [scheduler], range(5, EPOCHS))).all()


def test_a_step_takes_no_epoch_but_none():
    scheduler = lr_scheduler.StepLR(optimiser_of(mt), 1)
    scheduler.step(None)
    with pytest.raises(TypeError, match=r"StepLR\.step: cannot go to an epoch"):
        scheduler.step(3)
    assert scheduler.last_epoch == 1


OTHERWISE_SET = {
    "growing restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 7),
    "one cycle": lambda s, o: s.OneCycleLR(o, 3, 99, pct_start=0.5),
    "three phases": lambda s, o: s.OneCycleLR(o, 3, 99),
    "plateau up": lambda s, o: s.ReduceLROnPlateau(o),
}


@pytest.mark.parametrize("stop", [0, 3, 7, 14])
@pytest.mark.parametrize("name", SCHEDULES)
def test_resumes_from_pytorchs_state_whatever_it_was_built_with(name, stop, torch):
    theirs, ours = optimiser_of(torch), optimiser_of(mt)
    for group in ours.param_groups:
        group["lr"] = 5.0
    scheduler = SCHEDULES[name](torch.optim.lr_scheduler, theirs)
    twin = (SCHEDULES | OTHERWISE_SET)[name](lr_scheduler, ours)
    follow(theirs, [scheduler], range(stop))
    ours.load_state_dict(theirs.state_dict())
    twin.load_state_dict(scheduler.state_dict())
    rest = range(stop, EPOCHS)
    np.testing.assert_allclose(follow(ours, [twin], rest), follow(theirs, [scheduler], rest), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("last", [0, 3, 4, 8, 15])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[("StepLR", (2,)), ("MultiStepLR", ([4, 9],)), ("ExponentialLR", (0.5,)), ("CosineAnnealingLR", (9,))],
        *[("LinearLR", ()), ("ConstantLR", ()), ("LambdaLR", (lambda n: 1 / (1 + n),)), ("OneCycleLR", (1, 40))],
        *[("CosineAnnealingWarmRestarts", settings) for settings in [(3,), (2, 2), (5, 3), (1, 2)]],
    ],
)
def test_last_epoch_matches_pytorch(name, arguments, last, torch):
    found = []
    for t in mt, torch:
        optimiser, kind = optimiser_of(t), getattr(t.optim.lr_scheduler, name)
        with pytest.raises(KeyError, match="initial_lr"):
            kind(optimiser, *arguments, last_epoch=last)
        follow(optimiser, [kind(optimiser, *arguments)], range(last))
        found.append(follow(optimiser, [kind(optimiser, *arguments, last_epoch=last)]))
    np.testing.assert_allclose(*found, rtol=1e-12, atol=1e-15)


def test_restarts_at_a_fractional_epoch():
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimiser_of(mt), 1, 3)
    scheduler.step(2.5)
    assert scheduler.get_last_lr() == pytest.approx([0.05, 0.2])


def test_restarts_go_on_from_an_epoch_that_was_given(torch):
    found = []
    for t in mt, torch:
        scheduler = t.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimiser := optimiser_of(t), 2, 2)
        scheduler.step(4.5)
        found.append([*follow(optimiser, [scheduler]).ravel(), scheduler.T_cur, scheduler.T_i])
    np.testing.assert_allclose(*found, rtol=1e-12, atol=1e-15)


def test_a_callable_object_keeps_its_attributes():
    class Decay:
        def __init__(self, rate):
            self.rate = rate

        def __call__(self, epoch):
            return self.rate**epoch

    scheduler, twin = (lr_scheduler.LambdaLR(optimiser_of(mt), Decay(rate)) for rate in (0.5, 1))
    twin.load_state_dict(scheduler.state_dict())
    twin.step()
    assert twin.get_last_lr() == [0.05, 0.2]


def test_a_group_that_the_schedule_cannot_cover_is_refused():
    scheduler = lr_scheduler.LambdaLR(optimiser := optimiser_of(mt), lambda n: 0.5**n)
    optimiser.add_param_group({"params": [mt.zeros(1)]})
    with pytest.raises(ValueError, match="LambdaLR: .* each of 3 parameter groups"):
        scheduler.step()


def test_bad_input():
    optimiser = optimiser_of(mt)
    for make, message in [
        (lambda: lr_scheduler.StepLR(optimiser, 0), "step_size"),
        (lambda: lr_scheduler.LambdaLR(optimiser, [abs]), "each of 2"),
        (lambda: lr_scheduler.OneCycleLR(optimiser, 1), "total_steps"),
        (lambda: lr_scheduler.OneCycleLR(optimiser_of(mt, "Adagrad"), 1, 5), "momentum"),
        (lambda: lr_scheduler.ReduceLROnPlateau(optimiser, "least"), "mode"),
        (lambda: follow(optimiser, [lr_scheduler.OneCycleLR(optimiser, 1, 5)]), "at most 5 steps"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    scheduler = lr_scheduler.StepLR(optimiser, 2)
    before = scheduler.state_dict()
    with pytest.raises(ValueError, match="lacks step_size"):
        scheduler.load_state_dict(lr_scheduler.ExponentialLR(optimiser_of(mt), 0.5).state_dict())
    assert scheduler.state_dict() == before
