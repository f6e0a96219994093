"""Module's bookkeeping, the containers, and the simple layers."""

import copy
import pickle
import warnings
import weakref

import numpy as np
import pytest

import microtorch
from microtorch import nn


def build(t):
    class Net(t.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = t.nn.Parameter(t.ones(1))
            self.register_buffer("count", t.zeros((), dtype=t.int64))
            self.register_buffer("cache", t.zeros(2), persistent=False)
            self.body = t.nn.Sequential(t.nn.Linear(3, 3), t.nn.LeakyReLU(0.2), t.nn.Dropout(0.1), t.nn.GELU())
            self.heads = t.nn.ModuleDict({"a": t.nn.Linear(3, 3, bias=False), "b": t.nn.ModuleList([t.nn.Flatten()])})
            self.heads["a"].weight = self.body[0].weight
            self.again = self.body

    return Net()


def test_names_and_repr_are_pytorchs(torch):
    ours, theirs = build(microtorch), build(torch)
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for listing in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert [name for name, _ in getattr(ours, listing)()] == [name for name, _ in getattr(theirs, listing)()]


def test_ties_count_once_and_survive_conversion_and_copying(device):
    model = build(microtorch)
    before = list(model.parameters())
    (model.body[0].weight * 2).sum().backward()
    model.to(device, microtorch.float64)
    assert len(before) == 3 and all(a is b for a, b in zip(before, model.parameters()))
    assert {p.dtype for p in before} == {model.cache.dtype, model.body[0].weight.grad.dtype} == {microtorch.float64}
    assert model.count.dtype is microtorch.int64
    for twin in (copy.deepcopy(model.body), pickle.loads(pickle.dumps(model.body))):
        assert twin[0].weight is next(twin.parameters()) and isinstance(twin[0].weight, nn.Parameter)
        assert (
            twin[0].weight.tolist() == model.body[0].weight.tolist()
            and twin[0].weight.data_ptr() != before[1].data_ptr()
        )
    twin = copy.deepcopy(model)
    assert twin.heads["a"].weight is twin.body[0].weight


def test_members_can_be_replaced_and_removed():
    model = build(microtorch)
    model.count, model.scale = microtorch.ones(()), None
    del model.again, model.heads["b"]
    assert list(model.state_dict()) == ["count", "body.0.weight", "body.0.bias", "heads.a.weight"]
    assert model.state_dict()["count"].item() == 1
    with pytest.raises(TypeError, match="'weight' must be a Parameter"):
        model.body[0].weight = microtorch.ones(3, 3)


@pytest.mark.parametrize("remake", [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_attributes_follow_writes_to_pytorchs_private_tables(remake):
    model, layer = remake(nn.Sequential(nn.Tanh(), nn.ReLU())), remake(nn.Linear(1, 1))
    layer._parameters["weight"] = microtorch.full((1, 1), 2.0)
    layer._parameters.update(bias=microtorch.ones(1))
    assert layer(microtorch.ones(1)).item() == 3
    model._modules["0"] = layer
    assert model.get_submodule("0") is layer and model._modules.popitem()[0] == "1" and not hasattr(model, "1")
    assert layer._parameters.pop("bias").item() == 1 and not hasattr(layer, "bias")
    layer._parameters.clear()
    assert not hasattr(layer, "weight")


def test_a_shallow_copy_changes_alone_and_a_model_is_freed_at_once():
    layer = nn.Linear(1, 1)
    twin = copy.copy(layer)
    twin.weight = nn.Parameter(microtorch.ones(1, 1))
    assert twin.bias is layer.bias and next(layer.parameters()) is layer.weight is not twin.weight
    reference = weakref.ref(twin)
    del twin
    assert reference() is None


@pytest.mark.parametrize("name", ["float", "double", "half", "bfloat16"])
def test_casts_by_name_leave_complex_members_alone(name):
    model = nn.ParameterList([microtorch.tensor([1 + 2j]), microtorch.ones(1, dtype=microtorch.float64)])
    getattr(model, name)()
    assert model[0].tolist() == [1 + 2j] and model[1].dtype is getattr(microtorch.ones(1), name)().dtype


def test_a_parameter_kept_as_a_buffer_stays_one():
    loss = nn.CrossEntropyLoss(nn.Parameter(microtorch.ones(2))).cpu()
    assert not list(loss.parameters()) and next(loss.buffers()) is loss.weight


def test_extra_state_is_saved_and_loaded():
    class Extra(nn.Module):
        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    first, second = nn.Sequential(Extra()), nn.Sequential(Extra())
    first[0].count = 3
    second.load_state_dict(state := first.state_dict())
    assert state == {"0._extra_state": {"count": 3}} and second[0].count == 3
    with pytest.raises(RuntimeError, match=r"Missing.*0\._extra_state"):
        second.load_state_dict({})


def test_parameter_containers_keep_none():
    listed, keyed = nn.ParameterList([None, microtorch.ones(2)]), nn.ParameterDict({"a": None})
    assert listed[-2] is keyed["a"] is None and repr(listed) == "ParameterList((1): float32 (2,))"


def test_resetting_attention_leaves_added_parameters_alone():
    layer = nn.MultiheadAttention(4, 2)
    layer.position_bias = nn.Parameter(microtorch.ones(1))
    layer._reset_parameters()
    assert layer.position_bias.item() == 1


def test_a_forgotten_base_init_is_named():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(1, 1)

    with pytest.raises(AttributeError, match=r"before Module.__init__\(\)"):
        Forgetful()


def test_containers_behave_as_lists():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    for modules in (nn.Sequential(a, b), nn.ModuleList([a, b])):
        modules.insert(1, c)
        assert (list(modules), list(modules[1:]), modules[-1]) == ([a, c, b], [c, b], b)
        assert modules.pop(0) is a and list(modules.append(a).children()) == [c, b, a]
        with pytest.raises(IndexError, match="3"):
            modules[3]
    assert list(nn.ParameterList([microtorch.ones(1), nn.Parameter(microtorch.ones(2))]).state_dict()) == ["0", "1"]


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"1.bias": microtorch.ones(5)}, r"size mismatch for 1.bias.*\(5,\).*\(2,\)"),
        ({"extra": microtorch.ones(1)}, "Unexpected.*extra"),
        ({"1.bias": [0, 0]}, "list"),
    ],
)
def test_a_failed_load_changes_nothing(change, pattern):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = [p.tolist() for p in model.parameters()]
    with pytest.raises(RuntimeError, match=pattern):
        model.load_state_dict({key: value * 0 for key, value in model.state_dict().items()} | change)
    assert [p.tolist() for p in model.parameters()] == before


def test_loading_copies_even_from_the_module_itself():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    state, before = model.state_dict(), [layer.bias.tolist() for layer in model]
    keys = model.load_state_dict({"0.bias": state["1.bias"], "1.bias": state["0.bias"]}, strict=False)
    assert keys.missing_keys == ["0.weight", "1.weight"] and [layer.bias.tolist() for layer in model] == before[::-1]


def test_forward_hooks_see_and_replace_values():
    layer, x = nn.Identity(), microtorch.ones(())
    layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
    layer.register_forward_hook(lambda module, args, result: result * 10)
    with layer.register_forward_hook(lambda module, args, kwargs, result: result + 3, prepend=True, with_kwargs=True):
        assert layer(x).item() == 50
    assert layer(x).item() == 20


def test_dropout_keeps_the_mean_and_only_acts_in_training(device):
    layer, x = nn.Dropout(0.25), microtorch.ones(100_000, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.01) and y.mean().item() == pytest.approx(1, 0.02)
    assert microtorch.equal(x.grad, y) and not microtorch.equal(y, layer(x))
    assert layer.eval()(x) is x and not nn.Dropout(1)(x).any()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("trunc_normal_", {"mean": 1, "std": 2}),
        ("orthogonal_", {"gain": 3}),
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 2, "std": 0.5}),
    ],
)
def test_initialisers_draw_from_pytorchs_distributions(torch, name, options):
    torch.manual_seed(0)
    ours, theirs = (getattr(t.nn.init, name)(t.empty(300, 40, 5), **options).numpy() for t in (microtorch, torch))
    levels = [0.02, 0.2, 0.5, 0.8, 0.98]
    np.testing.assert_allclose(np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.06 * theirs.std())


def test_linear_starts_within_its_bound():
    for parameter in nn.Linear(100, 900).parameters():
        assert 0.099 < np.abs(parameter.detach().numpy()).max() <= 0.1


LAYERS = [
    ("ReLU", (True,)), ("Tanh", ()), ("Sigmoid", ()), ("GELU", ("tanh",)), ("SiLU", ()), ("ELU", (0.5,)),
    ("LeakyReLU", (0.3, True)), ("Softplus", (2, 1)), ("LogSigmoid", ()), ("Softmax", (0,)), ("LogSoftmax", (1,)),
    ("Flatten", (0, 1)), ("Hardtanh", (-0.5, 2, True)), ("ReLU6", (True,)), ("Hardsigmoid", ()), ("Hardswish", ()),
    ("Mish", ()), ("SELU", ()), ("GLU", (1,)), ("PReLU", (4, 0.5)), ("PixelShuffle", (2,)),
    ("ZeroPad2d", ((1, 0, 2, 1),)), ("ReflectionPad2d", (1,)), ("InstanceNorm2d", (4,)),
    ("InstanceNorm2d", (4, 0.1, 0.1, True)),
]  # fmt: skip


@pytest.mark.parametrize(("name", "args"), LAYERS)
def test_simple_layers_match_pytorch(torch, name, args):
    x = np.random.default_rng(0).standard_normal((3, 4, 4, 2))
    ours, theirs = (getattr(t.nn, name)(*args).double() for t in (microtorch, torch))
    assert repr(ours) == repr(theirs)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    found, expected = ours(microtorch.tensor(x)).detach(), theirs(torch.tensor(x)).detach()
    np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-12)


@pytest.mark.parametrize("name", ["ReLU6", "Hardtanh", "Hardsigmoid", "Hardswish", "SELU", "PReLU"])
def test_gradients_at_the_corners_are_pytorchs(torch, name):
    inputs = [t.tensor([-3.0, -1, 0, 1, 3, 6], requires_grad=True) for t in (microtorch, torch)]
    for library, x in zip((microtorch, torch), inputs):
        getattr(library.nn, name)()(x).sum().backward()
    np.testing.assert_allclose(*(x.grad.numpy() for x in inputs), 1e-6)


def test_a_parameter_dict_is_ordered_as_pytorchs(torch):
    ours, theirs = (t.nn.ParameterDict({"b": t.ones(1), "a": t.nn.Parameter(t.ones(2))}) for t in (microtorch, torch))
    for library, held in ((microtorch, ours), (torch, theirs)):
        held.update([("z", library.ones(1)), ("c", library.ones(3))])
        del held["b"]
    assert list(ours) == list(ours.state_dict()) == list(theirs.state_dict()) and "b" not in ours
    assert [p.shape for p in ours.parameters()] == [p.shape for p in theirs.parameters()] and ours["c"].requires_grad


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MSELoss", {"size_average": False}),
        ("L1Loss", {"reduction": "none"}),
        ("HuberLoss", {"delta": 0.2}),
        ("SmoothL1Loss", {"beta": 0.2}),
        ("KLDivLoss", {"reduction": "batchmean", "log_target": True}),
        ("BCELoss", {"weight": [1.0, 2, 3]}),
        ("BCEWithLogitsLoss", {"weight": [1.0, 2, 3], "pos_weight": [3.0, 1, 2]}),
        ("NLLLoss", {"weight": [1.0, 2, 3], "ignore_index": 0}),
        ("CrossEntropyLoss", {"weight": [1.0, 2, 3], "ignore_index": 0, "label_smoothing": 0.1}),
    ],
)
@pytest.mark.filterwarnings("ignore:size_average")
def test_loss_modules_match_pytorch(torch, name, options):
    x, y = np.random.default_rng(0).random((2, 4, 3), np.float32)
    target = y.argmax(1) if "ignore_index" in options else y
    ours, theirs = (
        getattr(t.nn, name)(**{key: t.tensor(v) if isinstance(v, list) else v for key, v in options.items()})(
            t.tensor(x), t.tensor(target)
        )
        for t in (microtorch, torch)
    )
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-5)


def test_a_state_may_lack_the_count_of_batches():
    model = nn.Sequential(nn.BatchNorm1d(2))
    state = {key: value + 1 for key, value in model.state_dict().items() if "batches" not in key}
    assert model.load_state_dict(state).missing_keys == []
    assert model[0].running_var.tolist() == [2, 2] and model[0].num_batches_tracked == 0
    del state["0.running_var"]
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state)


def test_a_sequential_runs_what_its_subclass_iterates():
    class Backwards(nn.Sequential):
        def __iter__(self):
            return reversed(self._modules.values())

    assert Backwards(nn.Linear(3, 5)).extend(sequential=[nn.Linear(2, 3)])(microtorch.ones(1, 2)).shape == (1, 5)


def test_a_copy_of_a_model_starts_without_gradients():
    model, x = nn.Linear(1, 1), microtorch.ones(1, requires_grad=True)
    model(x).backward()
    twin = copy.deepcopy(model)
    assert twin.bias.grad is None and model.bias.grad.item() == 1 and copy.deepcopy(x).grad is not None


def test_an_import_that_was_left_unchanged_is_named(torch):
    theirs, ours = torch.nn.Linear(2, 2), nn.Linear(2, 2)
    for slip in (
        lambda: ours(torch.ones(2)),
        lambda: microtorch.add(ours.bias, theirs.bias),
        lambda: ours.load_state_dict(theirs.state_dict()),
        lambda: microtorch.optim.Adam(theirs.parameters()),
        lambda: nn.Sequential(torch.nn.ReLU()),
    ):
        with pytest.raises((TypeError, RuntimeError), match="PyTorch's .*import microtorch"):
            slip()
    for member in theirs, theirs.bias:
        with pytest.warns(UserWarning, match="'extra' will not be trained"):
            ours.extra = member
    with warnings.catch_warnings(action="error"):
        ours.extra, ours.kind = theirs.requires_grad_(False), torch.float32


def test_a_new_buffer_says_whether_it_is_saved_and_a_plain_tensor_does_not():
    module = nn.Module()
    module.mask = nn.Buffer(microtorch.ones(1), persistent=False)
    module.mask = microtorch.ones(2)
    assert not module.state_dict()
    module.mask = nn.Buffer(microtorch.ones(3))
    assert list(module.state_dict()) == ["mask"]


def test_a_slice_of_modules_can_be_popped():
    layers = [nn.ReLU(), nn.Tanh(), nn.ELU()]
    for container in nn.Sequential(*layers), nn.ModuleList(layers):
        assert list(container.pop(slice(2))) == layers[:2] and list(container) == layers[2:]


def test_a_sequential_is_repeated_with_the_same_modules():
    model = same = nn.Sequential(*(layers := [nn.ReLU(), nn.Linear(1, 1)]))
    assert list(model * 2) == list(2 * model) == layers * 2 and list(model) == layers
    model *= 3
    assert model is same and list(model) == layers * 3 and list(model.state_dict())[-1] == "5.bias"
    with pytest.raises(ValueError, match="Sequential: can only be repeated a positive number of times"):
        model * 0


def test_a_parameter_dict_has_a_dictionarys_methods(torch):
    def outcomes(t):
        held, other = t.nn.ParameterDict([("b", t.ones(1)), ("a", t.ones(2))]), t.nn.ParameterDict({"c": t.ones(3)})
        assert held.copy()["a"] is held["a"] is held.setdefault("a") and held.setdefault("z", t.ones(4)).requires_grad
        made = [held.copy(), held | other, {"y": t.ones(5)} | held, held.fromkeys("qp", t.ones(6))]
        last = held.popitem()[0]
        held |= other
        return last, list(reversed(held)), [[(key, len(x)) for key, x in each.items()] for each in (*made, held)]

    assert outcomes(microtorch) == outcomes(torch)
