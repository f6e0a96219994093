"""`nn.utils`: parametrisations, both spellings of weight and spectral norm, pruning, and converting parameters."""

import copy
import pickle
from importlib import import_module
from operator import attrgetter

import numpy as np
import pytest
from twins import assert_same_results_and_gradients, normal

import microtorch as mt
from microtorch import nn
from microtorch.nn.utils import parametrizations, parametrize, prune

LAYERS = {
    "linear": (lambda t: t.nn.Linear(4, 3), "weight", normal(2, 4)),
    "transposed": (lambda t: t.nn.ConvTranspose1d(2, 3, 2), "weight", normal(1, 2, 4)),
    "recurrent": (lambda t: t.nn.GRU(4, 3), "weight_hh_l0", normal(3, 2, 4)),
    "bias": (lambda t: t.nn.Linear(4, 3), "bias", normal(2, 4)),
}
NORMS = [
    *((f"{where}weight_norm", {"dim": dim}) for where in ("", "parametrizations.") for dim in (0, None)),
    *((f"{where}spectral_norm", {"n_power_iterations": 2}) for where in ("", "parametrizations.")),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("norm", "options"), NORMS, ids=str)
@pytest.mark.parametrize("kind", LAYERS)
def test_norms_store_and_train_as_pytorchs(torch, device, kind, norm, options):
    make, name, x = LAYERS[kind]

    def use(t, layer, put):
        once = t.nn.utils.parametrize.cached()  # each read of a weight improves its spectral norm
        return [once(layer.train(mode))(put(x)) for mode in (True, True, False)]

    def build(t):
        return attrgetter(norm)(t.nn.utils)(make(t), name, **options)

    assert_same_results_and_gradients(torch, build, use, device)


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_removing_a_hooked_norm_keeps_the_function(norm):
    layer, x = getattr(nn.utils, norm)(nn.Linear(4, 3)), mt.randn(2, 4)
    with pytest.raises(RuntimeError, match="already"):
        getattr(nn.utils, norm)(layer)
    expected = layer(x)
    getattr(nn.utils, f"remove_{norm}")(layer)
    assert layer(x).equal(expected) and set(layer.state_dict()) == {"weight", "bias"} and not layer._forward_pre_hooks
    with pytest.raises(ValueError, match="'weight'"):
        getattr(nn.utils, f"remove_{norm}")(layer)


def test_the_newer_weight_norm_loads_the_older_ones_state():
    older, newer = (norm(nn.Linear(4, 3)) for norm in (nn.utils.weight_norm, parametrizations.weight_norm))
    newer.load_state_dict(older.state_dict())
    assert newer.weight.equal(older.weight)
    with pytest.raises(ValueError, match="several originals"):
        parametrize.remove_parametrizations(newer, "weight", leave_parametrized=False)
    parametrize.remove_parametrizations(newer, "weight")
    assert dict(newer.named_parameters())["weight"].equal(older.weight) and newer.weight.requires_grad


def test_spectral_norm_finds_the_largest_singular_value():
    layer = parametrizations.spectral_norm(nn.Linear(5, 4), n_power_iterations=200)
    assert np.linalg.norm(layer.weight.detach().numpy(), 2) == pytest.approx(1, 1e-4)


MAPS = [
    (name, shape, trivial)
    for name in ("matrix_exp", "cayley", "householder")
    for shape in ((3, 3), (4, 2), (2, 4))
    for trivial in (True, False)
]


@pytest.mark.parametrize(("name", "shape", "trivial"), MAPS, ids=str)
def test_orthogonal_weights(torch, name, shape, trivial):
    def build(t):
        return t.nn.utils.parametrizations.orthogonal(t.nn.Linear(*shape), "weight", name, use_trivialization=trivial)

    assert_same_results_and_gradients(torch, build, lambda t, layer, put: layer(put(normal(2, shape[0]))), "cpu")
    layer = build(mt).double()
    if trivial or name == "householder":
        wanted = np.linalg.qr(normal(4, 4) if shape != (3, 3) else normal(3, 3))[0][: shape[1], : shape[0]]
        layer.weight = mt.tensor(wanted)
        np.testing.assert_allclose(layer.weight.detach().numpy(), wanted, atol=1e-12)


class Halved(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / 2

    def right_inverse(self, value):
        return value * 2


def test_a_parametrisation_is_assigned_stacked_cached_copied_and_removed():
    layer = nn.Linear(2, 2)
    weight, start = layer.weight, layer.weight.detach().clone()
    parametrize.register_parametrization(layer, "weight", halved := Halved())
    assert layer.parametrizations.weight.original is weight and layer.weight.equal(start) and weight.equal(2 * start)
    assert type(layer).__name__ == "ParametrizedLinear" and parametrize.type_before_parametrizations(layer) is nn.Linear
    layer.weight, halved.calls = mt.ones(2, 2), 0
    with parametrize.cached():
        assert layer.weight is layer.weight and halved.calls == 1 and (weight == 2).all()
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    with pytest.raises(RuntimeError, match="Tanh"):
        layer.weight = start
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    copies.append(parametrize.transfer_parametrizations_and_params(copies[0], nn.Linear(2, 2)))
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Linear and layer.weight is weight and not list(layer.children())
    assert all(parametrize.is_parametrized(each, "weight") and each.weight.equal(weight) for each in copies)
    assert (parametrize.remove_parametrizations(copies[1], "weight", False).weight == 2).all()


def test_a_parametrisation_that_is_refused_changes_nothing():
    class Flattened(Halved):
        def forward(self, x):
            return x.flatten()

    layer = nn.Linear(2, 2)
    start = layer.weight.detach().clone()
    with pytest.raises(ValueError, match=r"\(2, 2\).*\(4,\)"):
        parametrize.register_parametrization(layer, "weight", Flattened())
    with pytest.raises(ValueError, match="'other'"):
        parametrize.register_parametrization(layer, "other", Halved())
    assert type(layer) is nn.Linear and layer.weight.equal(start)
    assert parametrize.register_parametrization(layer, "weight", Flattened(), unsafe=True).weight.shape == (4,)


def test_pruning_again_and_again_leaves_pytorchs_masks(torch, device):
    def use(t, model, put):
        ways, (first, second) = import_module(f"{t.__name__}.nn.utils.prune"), model
        scores = t.tensor(normal(6, 2, 2), device=first.weight.device)
        ways.l1_unstructured(first, "weight", 0.2)
        ways.ln_structured(first, "weight", 2, 2, 0)
        ways.ln_structured(first, "weight", 0.3, 1, 0, importance_scores=scores)
        ways.custom_from_mask(first, "bias", scores[:, 0, 0] > 0)
        ways.identity(second, "bias")
        ways.global_unstructured([(first, "weight"), (second, "weight")], ways.L1Unstructured, amount=0.5)
        assert ways.is_pruned(model) and [len(hook) for hook in ways_on(first)] == [4]
        ways.remove(second, "weight")
        return model(put(normal(3, 2, 4))), first.weight_mask, second.weight, t.tensor([len(model.state_dict())])

    def ways_on(layer):
        hooks = [hook[0] if isinstance(hook, tuple) else hook for hook in layer._forward_pre_hooks.values()]
        return [hook for hook in hooks if hook._tensor_name == "weight"]

    assert_same_results_and_gradients(
        torch, lambda t: t.nn.Sequential(t.nn.Conv1d(2, 6, 2), t.nn.Linear(3, 5)), use, device
    )


def test_random_pruning_takes_its_amount_and_a_bad_amount_takes_nothing():
    layer = nn.Linear(10, 10)
    with pytest.raises(ValueError, match="101"):
        prune.random_unstructured(layer, "weight", 101)
    assert not prune.is_pruned(layer)
    assert (prune.random_structured(layer, "weight", 2, 1).weight == 0).all(0).sum() == 2
    with pytest.raises(ValueError, match=r"1\.5"):
        prune.random_unstructured(layer, "weight", 1.5)
    assert prune.random_unstructured(layer, "weight", 0.25).weight.count_nonzero() == 60
    assert prune.L1Unstructured(1).prune(mt.tensor([3.0, -1, 2])).tolist() == [3, 0, 2]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", ["Linear", "Conv2d", "ConvTranspose2d"])
def test_a_fused_batch_norm_gives_the_same_results(name, bias):
    is_linear, x = name == "Linear", mt.randn(5, 2) if name == "Linear" else mt.randn(5, 2, 4, 4)
    layer = getattr(nn, name)(2, 3, *[2] * (not is_linear), bias=bias)
    model = nn.Sequential(layer, nn.BatchNorm1d(3) if is_linear else nn.BatchNorm2d(3))
    nn.utils.vector_to_parameters(
        vector := mt.randn_like(nn.utils.parameters_to_vector(model.parameters())), model.parameters()
    )
    model(x)
    with pytest.raises(AssertionError, match="eval"):
        nn.utils.fuse_conv_bn_eval(*model)
    fused = (
        nn.utils.fuse_linear_bn_eval(*model.eval())
        if is_linear
        else nn.utils.fuse_conv_bn_eval(*model.eval(), layer.transposed)
    )
    mt.testing.assert_close(fused(x), model(x))
    assert nn.utils.parameters_to_vector(model.parameters()).equal(vector)


def test_clipping_in_two_steps_skipping_initialisation_and_relaying_weights():
    state, layer = mt.get_rng_state(), nn.utils.skip_init(nn.Conv2d, 2, 3, 2, bias=False)
    assert mt.get_rng_state().equal(state)
    nn.utils.convert_conv2d_weight_memory_format(layer, mt.channels_last)
    assert layer.weight.is_contiguous(memory_format=mt.channels_last)
    layer.weight.grad = mt.ones(3, 2, 2, 2)
    nn.utils.clip_grads_with_norm_(layer.parameters(), 6, total := nn.utils.get_total_norm([layer.weight.grad], 1))
    assert total == 24 and mt.allclose(layer.weight.grad, mt.tensor(0.25))
