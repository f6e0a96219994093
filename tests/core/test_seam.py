"""The seam: that all work passes it, and how transforms see it."""

import copy
import importlib
import pkgutil
import threading

import pytest
from tapes import Tape, watched

import microtorch as mt
from microtorch import nn
from microtorch._transforms import batching, tangents
from microtorch.amp.precisions import RULES
from microtorch.core.primitive import Primitive
from microtorch.core.seam import OPERATIONS, SPARSE, Transform, composite
from microtorch.formulas import TABLE
from microtorch.nn import functional as F
from microtorch.ops.elementwise.primitives import key_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(11, 8), nn.BatchNorm2d(3)
        self.images = nn.Sequential(nn.Conv2d(1, 3, 3), self.norm, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.reader, self.attention = (
            nn.GRU(8, 8, batch_first=True),
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        )
        self.head = nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 4))

    def forward(self, words, images):
        text = self.attention(self.reader(self.words(words))[0])
        seen = self.images(images + 0.1 * mt.randn_like(images))
        joined = mt.cat([mt.einsum("btd,t->bd", text, mt.arange(5.0)), seen], 1)
        joined[:, 0] = 0
        joined[mt.tensor([1, 2]), 3] = 1
        joined += 0.5
        return self.head(joined)


OPTIMIZERS = [
    lambda parameters: mt.optim.AdamW(parameters, 0.01),
    lambda parameters: mt.optim.SGD(parameters, 0.1, momentum=0.9),
    lambda parameters: mt.optim.RMSprop(parameters, centered=True),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_whole_training_step_can_be_run_again_from_what_was_seen(make):
    model, scaler = Net(), mt.GradScaler("cpu")
    optimizer = make(model.parameters())

    def step(words, images, labels):
        optimizer.zero_grad()
        for _ in range(2):  # so that gradients accumulate
            scaler.scale(F.cross_entropy(model(words, images), labels, label_smoothing=0.1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()

    def state():
        moments = [x for entry in optimizer.state.values() for x in entry.values()]
        return [*model.parameters(), *model.buffers(), *moments, scaler._scale, scaler._good_steps]

    def batch():
        return mt.randint(11, (6, 5)), mt.randn(6, 1, 6, 6), mt.randint(4, (6,))

    step(*batch())
    first, second = batch(), batch()
    tape = watched(lambda: step(*first))
    assert {"Draw", "DrawMask", "Arange", "Write", "Accumulate", "clip_grad_norm_", "unscale_"} <= set(tape.keys())

    # The tape is run on other data and on later weights, so that nothing can be right by being remembered.
    twins, seed = [x.detach().clone() for x in state()], mt.get_rng_state()
    tape.replay([*zip(state(), twins), *zip(first, second)])
    assert not any(mt.equal(x, twin) for x, twin in zip(model.parameters(), twins) if x.ndim > 1)
    mt.set_rng_state(seed)
    step(*second)
    assert all(mt.equal(x, twin) for x, twin in zip(state(), twins))


def test_profiling_does_not_change_what_runs():
    model, words, images = Net().eval(), mt.randint(11, (6, 5)), mt.randn(6, 1, 6, 6)

    def step(model):
        model(words, images).sum().backward()
        mt.optim.SGD(model.parameters()).step()

    plain, profiled = copy.deepcopy(model), copy.deepcopy(model)
    alone, tape = watched(lambda: step(plain)), Tape()
    with Transform({}, tape.note), mt.profiler.profile():
        step(profiled)
    assert tape.keys() == alone.keys() and {"ActivatedGemm", "LateRelu"} <= set(tape.keys())


def test_a_key_can_be_taken_once():
    with pytest.raises(ValueError, match="already an operation with the key 'MatMul'"):
        Primitive("MatMul", lambda backend, x: x)


def test_every_rule_in_every_table_is_for_an_operation_that_exists():
    emitters = pytest.importorskip("microtorch.onnx.emitters", exc_type=ImportError).EMITTERS
    for module in pkgutil.walk_packages(mt.__path__, "microtorch."):
        if not module.name.endswith(".gpu"):
            importlib.import_module(module.name)
    known = OPERATIONS.keys() | map(key_of, TABLE.values())  # a formula's primitive is made when it is first needed
    tables = RULES, SPARSE.rules, emitters, batching.RULES, batching.COMPOSED, batching.DRAWS, tangents.RULES
    assert not set().union(*tables) - known


def noting(log, label):
    return Transform({}, lambda primitive, *arguments: log.append((label, primitive.key)) or primitive(*arguments))


def test_what_a_rule_calls_is_seen_only_by_outer_transforms():
    log, x = [], mt.ones(2)
    with noting(log, "outer"), Transform({"Add": lambda _, a, b: a * b}), noting(log, "inner"):
        result = x + 3
    assert result.tolist() == [3, 3]
    assert log == [("inner", "Add"), ("outer", "Mul")]


double_and_add = composite("test.double_and_add")(lambda x, *, more: x * 2 + more)


def test_a_composites_rule_and_body_are_seen_by_a_transform_that_sees_every_primitive():
    log, x = [], mt.ones(2)
    with Transform({"test.double_and_add": lambda operation, x, more: operation(-x, more=more)}), noting(log, "inner"):
        result = double_and_add(x, more=5)
    assert result.tolist() == [3, 3]
    assert log == [("inner", "Neg"), ("inner", "Mul"), ("inner", "Add")]


def test_transforms_belong_to_a_thread_and_may_end_in_any_order():
    log, x = [], mt.ones(2)
    first, second = noting(log, "first").__enter__(), noting(log, "second").__enter__()
    thread = threading.Thread(target=lambda: x * x)
    thread.start()
    thread.join()
    first.__exit__()
    x + x
    second.__exit__()
    x - x
    assert log == [("second", "Add")]


def test_a_rule_that_raises_leaves_its_transform_working():
    log = []
    with noting(log, "outer"):
        with pytest.raises(RuntimeError, match="do not broadcast"):
            mt.ones(2) + mt.ones(3)
        assert log.pop() == ("outer", "Add")
        mt.ones(2)
    assert len(log) == 3
