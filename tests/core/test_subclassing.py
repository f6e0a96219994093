"""Subclasses that were written for PyTorch behave as they do there."""

import copy
import dis
import io
import pickle
import warnings
from abc import ABC
from collections import OrderedDict

import pytest

import microtorch as mt
from microtorch import nn


def facts(x):
    return type(x).__name__, x.tolist(), x.requires_grad, x.is_leaf, vars(x)


def tensors_of_subclasses(t):
    class Doubled(t.nn.Parameter):
        def __new__(cls, data):
            return super().__new__(cls, data * 2, requires_grad=False)

    class Both(t.nn.Parameter):
        def __new__(cls, size, *, tag):
            return super().__new__(cls, t.ones(size))

        def __init__(self, size, *, tag):
            super().__init__()
            self.tag = tag

    class OnlyInit(t.nn.Parameter):
        def __init__(self, data, requires_grad=True):
            self.tag = len(self)

    class Made(t.nn.Parameter):
        def __new__(cls, data=None, requires_grad=False, bits=8):
            self = t.Tensor._make_subclass(cls, data.to(t.int8), requires_grad)
            self.bits = bits
            return self

    class Shifted(t.Tensor):
        def __new__(cls, data, by):
            return super().__new__(cls, [x + by for x in data])

    class Viewed(t.Tensor):
        def __new__(cls, data, unit):
            return data.as_subclass(cls)

        def __init__(self, data, unit):
            self.unit = unit

    class Plain(t.Tensor):
        pass

    x, leaf = t.tensor([1.0, 2.0]), t.ones(2, requires_grad=True)
    Viewed(leaf * 3, "m").sum().backward()
    made = Doubled(x), Both(3, tag="a"), OnlyInit(x, False), Made(x, bits=4), Shifted([1], by=2), Viewed(leaf, "m")
    return [facts(each) for each in (*made, Plain([3]), Plain(x), leaf.grad)]


def test_tensor_subclasses_match_pytorch(torch):
    assert tensors_of_subclasses(mt) == tensors_of_subclasses(torch)


class Doubled(nn.Parameter):
    def __new__(cls, data, tag):
        self = super().__new__(cls, data * 2, requires_grad=False)
        self.tag = tag
        return self


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_class_the_values_and_the_attributes(copier):
    assert facts(copier(Doubled(mt.ones(1), "a"))) == ("Doubled", [2], False, True, {"tag": "a"})


def test_a_subclass_may_give_its_contents_in_init():
    class Filled(nn.Parameter):
        def __init__(self, size, value):
            super().__init__(mt.full((size,), value), requires_grad=False)

    class WithNew(nn.Parameter):
        def __new__(cls, data, tag):
            return super().__new__(cls)

        def __init__(self, data, tag):
            super().__init__(data)

    class Blank(nn.Parameter):
        def __init__(self, tag):
            super().__init__()

    assert facts(Filled(2, value=3.0)) == ("Filled", [3, 3], False, True, {})
    assert WithNew(mt.ones(2), "a").tolist() == [1, 1] and Blank("a").shape == (0,)
    with pytest.raises(TypeError, match="subclass"):
        mt.ones(1).as_subclass(int)


def test_subclasses_that_were_written_for_the_first_release_give_plain_tensors():
    class Measured(mt.Tensor):
        def __init__(self, data, unit):
            super().__init__(data)
            self.unit = unit

        def __repr__(self):
            return f"{super().__repr__()} {self.unit}"

    x, first, second = Measured([1.0, 2.0], "m"), type("A", (mt.Tensor,), {}), type("B", (mt.Tensor,), {})
    assert [repr(each) for each in (x, x + 1, x[0])] == ["tensor([1., 2.]) m", "tensor([2., 3.])", "tensor(1.)"]
    assert type(nn.Parameter(x)) is nn.Parameter
    assert facts(mt.cat([first([1.0]), second([2.0])])) == ("Tensor", [1, 2], False, True, {})
    assert type(first([1.0]) + type("C", (first,), {})([1.0])).__name__ == "C"


def test_sizes_stay_sizes():
    shape, leading, blank = mt.ones(3, 4).shape, (2,), (None,)
    for found, expected in (leading + shape, (2, 3, 4)), (shape * 2, (3, 4, 3, 4)), (0 * shape, ()):
        assert type(found) is mt.Size and found == expected
    assert type(blank + shape) is tuple
    for wrong in lambda: list(leading) + shape, lambda: shape * 1.5:
        with pytest.raises(TypeError):
            wrong()


def test_getattr_can_be_overridden():
    class Wrapper(nn.Module, ABC):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.bias = inner, nn.Parameter(mt.zeros(1))
            self.register_buffer("count", mt.ones(1))

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(nn.Module.__getattr__(self, "inner"), name)

    class Fallback:
        def __getattr__(self, name):
            return name

    class Mixed(nn.Linear, Fallback):
        pass

    model = copy.deepcopy(Wrapper(nn.Linear(2, 3)))
    assert model.in_features == 2 and model.weight is model.inner.weight and model.bias.shape == (1,)
    assert model.__getattr__("count") is model.count and not hasattr(model, "absent")
    assert Mixed(1, 1).absent == "absent"


def test_attribute_access_is_as_quick_as_on_a_plain_object():
    class Plain:
        pass

    def instruction_for(owner):
        read = eval("lambda owner: owner.weight")  # fresh code, which the interpreter has not specialised yet
        for _ in range(1000):
            read(owner)
        return next(each.opname for each in dis.get_instructions(read, adaptive=True) if each.argval == "weight")

    vars(plain := Plain()).update(vars(layer := nn.Linear(1, 1)))
    assert instruction_for(layer) == instruction_for(plain)


def state_history(t):
    log = []

    class Layer(t.nn.Linear):
        _version = 3

        def __init__(self):
            super().__init__(1, 1, bias=False)
            self.table, self.gain = t.ones(1), 1

        def _apply(self, fn, recurse=True):
            super()._apply(fn, recurse)
            self.table = fn(self.table)
            log.append([x.element_size() for x in (self.weight, self.table)])
            return self

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "gain"] = t.tensor(self.gain)

        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, unexpected, errors):
            log.append((list(state), prefix, dict(metadata), strict))
            self.gain = int(state.pop(prefix + "gain", 0))
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
            log.append((self.gain, self.weight.item() if prefix + "weight" in state else None))

    class Renamed(t.nn.Sequential):
        def _load_from_state_dict(self, state, prefix, *rest):
            if prefix + "old" in state:
                state[prefix + "0.weight"] = state.pop(prefix + "old")
            super()._load_from_state_dict(state, prefix, *rest)

    model = t.nn.ModuleDict({"a": Renamed(Layer()), "b": t.nn.BatchNorm1d(1)})
    model.double().half().to(t.float32).cpu()
    t.nn.init.constant_(model["a"][0].weight, 0.5)
    t.save(model.state_dict(), file := io.BytesIO())
    state = t.load(io.BytesIO(file.getvalue()))
    log.append((list(state), dict(state._metadata)))
    model.load_state_dict(state)
    old = {"a.old": t.full((1, 1), 7.0), "a.0.gain": t.tensor(5), "a.0.stray": t.ones(1), "c.weight": t.ones(1)}
    for assign in False, True:
        missing, unexpected = model.load_state_dict(old, strict=False, assign=assign)
        log.append((missing, unexpected, list(old)))
    return log


def test_overrides_of_moving_saving_and_loading_match_pytorch(torch):
    assert state_history(mt) == state_history(torch)


def test_a_load_that_fails_undoes_what_overrides_did():
    class Growing(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, strict, missing, unexpected, errors):
            self.bias, self.loaded = nn.Parameter(mt.zeros(5)), True
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
            errors.append("too old")

    model = nn.Sequential(nn.Linear(1, 1), Growing(1, 1))
    before, members = copy.deepcopy(model.state_dict()), list(model.parameters())
    with pytest.raises(RuntimeError, match="too old"):
        model.load_state_dict({**{key: x + 1 for key, x in before.items()}, "1.bias": mt.ones(5)}, strict=False)
    mt.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, members)) and model[1].bias is members[3]
    assert not hasattr(model[1], "loaded")


def test_a_cast_that_fails_changes_nothing():
    class Refusing(nn.Module):
        def _apply(self, fn):
            raise MemoryError

    model = nn.Sequential(nn.BatchNorm1d(1), Refusing())
    model[0](mt.randn(2, 1)).sum().backward()
    with pytest.raises(MemoryError):
        model.double()
    assert {x.dtype for x in (model[0].weight, model[0].weight.grad, model[0].running_mean)} == {mt.float32}


def test_assigning_a_state_keeps_its_parameters_themselves():
    model, weight = nn.Linear(1, 1, bias=False), Doubled(mt.ones(1, 1), "a")
    model.load_state_dict({"weight": weight}, assign=True)
    assert model.weight is weight and weight.requires_grad


WATCHED = """reset_parameters _reset_parameters _check_input_dim _conv_forward _get_name to _apply
append extend insert pop update clear __iadd__ __setitem__ __delitem__ add_module"""


def watched_calls(t, name, use):
    """The methods among WATCHED that a use of a subclass calls, in order."""
    base, calls = getattr(t.nn, name), []

    def logged(method):
        return lambda *args, **kwargs: calls.append(method) or getattr(base, method)(*args, **kwargs)

    kind = type("Sub", (base,), {method: logged(method) for method in WATCHED.split() if hasattr(base, method)})
    with warnings.catch_warnings(action="ignore"):
        result = use(t, kind)
    return calls, type(result).__name__


def relus(t, count=2):
    return [t.nn.ReLU() for _ in range(count)]


def adding(container, more):
    container += more
    return container


USES = [
    *[(name, lambda t, kind: kind()) for name in ("ModuleDict", "ModuleList", "ParameterDict", "ParameterList")],
    *[(name, lambda t, kind: kind(2, 2)) for name in ("Linear", "Embedding", "GroupNorm", "GRU", "LSTMCell")],
    *[(name, lambda t, kind: kind(2)) for name in ("LayerNorm", "RMSNorm", "PReLU")],
    *[(name, lambda t, kind: kind(2)(t.ones(2, 2, 2, 2))) for name in ("BatchNorm2d", "InstanceNorm2d")],
    *[(name, lambda t, kind: kind(2, 2, 1)(t.ones(2, 2))) for name in ("Conv1d", "ConvTranspose1d")],
    *[(name, lambda t, kind: kind(2, 2)) for name in ("MultiheadAttention", "TransformerDecoderLayer")],
    ("Linear", lambda t, kind: repr(kind(1, 1).cpu().double())),
    ("ModuleDict", lambda t, kind: kind({"a": t.nn.ReLU()}).pop("a")),
    ("ModuleDict", lambda t, kind: kind({"a": t.nn.ReLU()}).clear()),
    ("ModuleDict", lambda t, kind: kind({}).register_module("a", t.nn.ReLU())),
    ("ParameterDict", lambda t, kind: kind({"a": t.ones(1)}).pop("a")),
    ("ParameterDict", lambda t, kind: kind({"a": t.ones(1)}).clear()),
    ("ParameterList", lambda t, kind: adding(kind([t.ones(1)]), [t.ones(1)]).append(t.ones(1))),
    ("ModuleList", lambda t, kind: adding(kind(relus(t)), relus(t)).append(t.nn.ReLU())[1:]),
    ("ModuleList", lambda t, kind: (each := kind(relus(t)), each.insert(0, t.nn.ReLU()), each.pop(1))),
    ("Sequential", lambda t, kind: adding(kind(*relus(t)), t.nn.Sequential(*relus(t))).extend(relus(t))[1:]),
    ("Sequential", lambda t, kind: kind(OrderedDict(a=t.nn.ReLU())).append(t.nn.ReLU()).pop(0)),
]


@pytest.mark.parametrize(("name", "use"), USES)
def test_methods_call_the_overrides_that_they_call_in_pytorch(name, use, torch):
    assert watched_calls(mt, name, use) == watched_calls(torch, name, use)


def test_assignment_goes_through_the_registering_methods():
    class Frozen(nn.Linear):
        def register_parameter(self, name, param):
            super().register_parameter(name, param.requires_grad_(False))

        def register_buffer(self, name, tensor, persistent=True):
            super().register_buffer(name, tensor.double(), persistent)

    layer = Frozen(1, 1)
    layer.register_buffer("cache", mt.ones(1), persistent=False)
    layer.cache = mt.ones(2)
    assert not layer.weight.requires_grad and layer.cache.dtype is mt.float64 and "cache" not in layer.state_dict()


def test_a_slice_of_a_sequential_with_its_own_constructor():
    class Stack(nn.Sequential):
        def __init__(self, width, depth):
            super().__init__(*(nn.Linear(width, width) for _ in range(depth)))

    assert list((model := Stack(1, 3))[1:]) == list(model)[1:]
