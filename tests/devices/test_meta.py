"""The meta device, and the default device. The reference is the same program on the CPU."""

import copy
import threading

import pytest

import microtorch as mt
from microtorch import nn
from microtorch.nn import functional


def form(x):
    return x.shape, x.dtype, x.stride(), x.requires_grad


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2), nn.Dropout(),
        nn.TransformerEncoderLayer(16, 2, 32), nn.LayerNorm(16), nn.Flatten(), nn.Linear(128, 5),
    )  # fmt: skip


def test_a_training_step_has_the_forms_that_it_has_on_the_cpu():
    forms = {}
    for device in "cpu", "meta":
        with mt.device(device):
            model = network()
            scores = model(mt.randn(4, 3, 10, 10))
            functional.cross_entropy(scores, mt.randint(5, (4,))).backward()
        mt.optim.Adam(model.parameters()).step()
        tensors = [scores, *scores.topk(2), *model.state_dict().values(), *(p.grad for p in model.parameters())]
        assert {x.device.type for x in tensors} == {device}
        forms[device] = list(map(form, tensors))
    assert forms["meta"] == forms["cpu"]


def test_a_model_larger_than_any_memory_is_made_and_draws_nothing():
    state = mt.get_rng_state()
    with mt.device("meta"):
        layers = nn.Linear(2**20, 2**20), nn.Embedding(2**20, 2**20, dtype=mt.bfloat16)
        mt.rand(3), mt.randperm(3), nn.init.trunc_normal_(mt.empty(3)), functional.dropout(mt.ones(3))
    assert layers[0].weight.untyped_storage().nbytes() == 2**42 and layers[1].weight.T[1].stride() == (2**20,)
    assert mt.get_rng_state().equal(state)


@pytest.mark.parametrize("read", [mt.Tensor.item, mt.Tensor.cpu, mt.Tensor.tolist, mt.nonzero, mt.unique, bool])
def test_there_are_no_values_to_read(read):
    with pytest.raises(NotImplementedError, match="meta device has no values"):
        read(mt.ones(1, device="meta"))


def test_a_model_gets_its_values_later():
    model, x = network().eval(), mt.randn(2, 3, 10, 10)
    hollow = copy.deepcopy(model).to("meta")
    filled = copy.deepcopy(hollow).to_empty(device="cpu")
    assert repr(hollow[-1].bias.detach()) == "tensor(..., device='meta', size=(5,))"
    with pytest.raises(RuntimeError, match="one device"):
        hollow(x)
    filled.load_state_dict(model.state_dict())
    hollow.load_state_dict(model.state_dict(), assign=True)
    assert filled(x).equal(model(x)) and hollow(x).equal(model(x))


def test_the_innermost_default_holds_in_its_own_thread_unless_a_device_is_given():
    on_cpu, made = mt.ones(1), []
    try:
        with mt.device("cpu"):
            mt.set_default_device("meta")
            assert mt.zeros(1).is_cpu and mt.get_default_device().type == "cpu"
        assert mt.tensor([1]).is_meta and mt.arange(2).is_meta and mt.get_default_device().type == "meta"
        assert mt.ones(1, device="cpu").is_cpu and mt.ones_like(on_cpu).is_cpu and on_cpu.softmax(0).item() == 1
        thread = threading.Thread(target=lambda: made.append(mt.ones(1)))
        thread.start()
        thread.join()
    finally:
        mt.set_default_device(None)
    with pytest.raises(RuntimeError, match="and not 'mps'"):
        mt.set_default_device("mps")
    assert made[0].is_cpu and mt.ones(1).is_cpu
