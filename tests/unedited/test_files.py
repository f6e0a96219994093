"""`torch.save` and `torch.load` in PyTorch's place: each library reads what the other wrote."""

import collections
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from files.test_checkpoints import LAYOUTS, sparse, zipped

import microtorch as mt
from microtorch._stand_in.loading import get_safe_globals, load, safe_globals
from microtorch._stand_in.saving import save

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support", "ignore:.*enable_nested_tensor")


class Settings:
    def __init__(self):
        self.rate, self.weights = 0.5, mt.ones(2)


class Marker:
    """Its pickle calls a function, which leaves a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class Doubling:
    def __init__(self, values):
        self.values = 2 * values

    def __reduce__(self):
        return Doubling, (self.values,)


class Tagged(mt.Tensor):
    pass


def written(value, save=save, **options):
    save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def values(t, options=None):
    whole = t.arange(12.0).view(3, 4)
    kinds = t.bool, t.uint8, t.int64, t.bfloat16, t.float16, t.complex64
    kinds += () if options else (t.float8_e5m2, t.uint16)  # which PyTorch cannot read from its older format
    dense = [whole, whole.t()[1:], whole[1].expand(2, 4), t.zeros(0, 3), t.tensor(2), *map(whole.to, kinds)]
    return [*dense, t.nn.Parameter(t.ones(2)), t.ones(2, requires_grad=True) * 2, *(sparse(t, x) for x in LAYOUTS)]


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
def test_pytorch_reads_our_tensors_safely(torch, options):
    others = {"size": mt.Size([2]), "device": mt.device("cuda:1"), "dtype": mt.half, "meta": mt.ones(2, device="meta")}
    found, rest = torch.load(written((values(mt, options), others), **options), weights_only=True)
    for x, expected in zip(found, values(torch, options), strict=True):
        assert (type(x), x.dtype, x.layout, x.requires_grad) == (
            type(expected), expected.dtype, expected.layout, expected.requires_grad,
        )  # fmt: skip
        assert x.to_dense().tolist() == expected.to_dense().tolist()
    found[0].zero_()
    assert not found[1].any() and rest.pop("meta").is_meta
    assert rest == {"size": torch.Size([2]), "device": torch.device("cuda:1"), "dtype": torch.half}


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
@pytest.mark.parametrize("weights_only", [None, False])
def test_we_read_them_too(options, weights_only):
    given = [*values(mt), mt.from_numpy(np.arange(4)[::-1])]
    if weights_only is False:  # a layout is looked up in `torch`
        given = [x for x in given if x.layout is mt.strided and type(x) is mt.Tensor and x.itemsize > 2]
    found = load(written(given, **options), weights_only=weights_only)
    assert [x.to_dense().tolist() for x in found] == [x.to_dense().tolist() for x in given]


def test_pytorch_can_map_the_file(torch, tmp_path):
    save([mt.ones(3), mt.arange(5)], tmp_path / "x.pt")
    found = torch.load(tmp_path / "x.pt", mmap=True)
    assert found[1].tolist() == [0, 1, 2, 3, 4] and not any(x.data_ptr() % 64 for x in found)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    save(1, path := tmp_path / "x.pt")
    with pytest.raises((pickle.PicklingError, AttributeError)):
        save([mt.ones(3), lambda: 0], path)
    assert load(path) == 1 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("is_zip", [True, False])
def test_code_runs_only_when_asked(tmp_path, monkeypatch, is_zip):
    data = written([mt.ones(1), Marker(mark := tmp_path / "ran")], _use_new_zipfile_serialization=is_zip).getvalue()
    for options in {}, {"weights_only": True}, {"pickle_module": pickle}:
        with pytest.raises(pickle.UnpicklingError, match="could run code.*weights_only=False"):
            load(io.BytesIO(data), **options)
    with monkeypatch.context() as patch, pytest.raises(pickle.UnpicklingError):
        patch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
        load(io.BytesIO(data), weights_only=False)
    assert not mark.exists()
    assert load(io.BytesIO(data), weights_only=False)[0] == 1 and mark.exists()


def test_safe_globals_last_for_their_block():
    (tagged := mt.ones(2).as_subclass(Tagged)).note = "kept"
    with safe_globals([Settings, Tagged]):
        settings, found = load(written([Settings(), tagged]))
    assert (settings.rate, settings.weights.tolist(), type(found), found.note) == (0.5, [1, 1], Tagged, "kept")
    assert not get_safe_globals()
    for value in Settings(), tagged:
        with pytest.raises(pickle.UnpicklingError, match="could run code"):
            load(written(value))


def test_built_in_classes_can_be_allowed():
    with safe_globals([collections.defaultdict, int, list]):
        found = load(written([collections.defaultdict(int, a=1), collections.defaultdict(list)]))
    assert (found[0]["a"], found[0]["b"], found[1]["b"]) == (1, 0, [])


def test_an_allowed_class_is_given_its_tensors_in_the_older_format():
    with safe_globals([Doubling]):
        assert load(written(Doubling(mt.ones(1)), _use_new_zipfile_serialization=False)).values.item() == 4


def test_the_arguments_of_the_unpickler_are_honoured_or_refused():
    array = pickle.dumps(np.uint8([195, 169]), 3)[2:-1].replace(b"C\2\xc3\xa9", b"U\2\xc3\xa9")  # as Python 2 wrote it
    data = zipped(b"U\2\xc3\xa9" + array + b"\x86.")
    for options, expected in ({}, "é"), ({"encoding": "latin1"}, "Ã©"):
        text, values = load(io.BytesIO(data), **options)
        assert (text, values.tolist()) == (expected, [195, 169])
    with pytest.raises(TypeError, match="unexpected argument 'map_locaton'"):
        load(written(1), map_locaton="cpu")


def test_an_allowed_class_cannot_be_changed():
    named = pickle.dumps(Settings, 2)[:-1]
    with safe_globals([Settings]), pytest.raises(pickle.UnpicklingError, match="changes a type"):
        load(io.BytesIO(zipped(named + pickle.dumps((None, {"rate": 1}), 2)[2:-1] + b"b.")))


MODELS = """
    import pickle, sys, torch
    from torch import nn

    def doubled(module, args, kwargs, result):
        return 2 * result

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.image = nn.Sequential(
                nn.Conv2d(2, 4, (3, 1), padding=(1, 0), padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU6(),
                nn.ZeroPad2d(1), nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.PixelUnshuffle(2),
                nn.GroupNorm(2, 16), nn.ConvTranspose2d(16, 3, 2), nn.InstanceNorm2d(3), nn.AdaptiveAvgPool2d(2),
                nn.Flatten(2), nn.Softshrink(0.01),
            )
            self.lstm, self.cell = nn.LSTM(4, 2, 2, bidirectional=True), nn.RNNCell(4, 4, nonlinearity="relu")
            self.text = nn.Transformer(4, 2, 1, 1, 8, activation="gelu", batch_first=True)
            self.parts = nn.ModuleDict({"norm": nn.RMSNorm(4), "table": nn.Embedding(2, 4), "drop": nn.Dropout()})
            self.scales, self.named = nn.ParameterList([torch.rand(4)]), nn.ParameterDict({"a": torch.rand(4)})
            self.squash, self.tied = torch.tanh, self.cell
            self.register_buffer("shift", torch.rand(4), persistent=False)
            self.register_forward_hook(doubled, with_kwargs=True)

        def forward(self, x):
            x = self.lstm(self.image(x))[0]
            x = self.parts["drop"](self.parts["norm"](self.text(x, x))) + self.parts["table"].weight[0]
            return self.squash(self.tied(x[0]) * self.scales[0] + self.named["a"] + self.shift)

    x, mine, theirs = torch.linspace(-1, 1, 144).view(2, 2, 6, 6).sin(), *sys.argv[1:]
    for is_zip in True, False:
        net = Net().eval()
        torch.save({"net": net, "result": net(x)}, f"{mine}{is_zip}.pt", _use_new_zipfile_serialization=is_zip)
        saved = torch.load(f"{theirs}{is_zip}.pt", weights_only=False)
        torch.testing.assert_close(saved["net"](x), saved["result"], atol=1e-4, rtol=1e-4)
        assert saved["net"].tied is saved["net"].cell and saved["net"].state_dict().keys() == net.state_dict().keys()
        saved["net"].train()(x).sum().backward()
        repr(saved["net"])
    torch.save(nn.Sequential(nn.Conv1d(1, 2, 3), nn.ReLU()), f"{mine}.pt")
    with torch.serialization.safe_globals([nn.Sequential, nn.Conv1d, nn.ReLU]):
        assert torch.load(f"{theirs}.pt")(torch.ones(1, 3)).shape == (2, 1)
    open(f"{mine}.pkl", "wb").write(pickle.dumps(nn.Parameter(x[1, :, ::2])))
    if mine == "ours" and theirs == "theirs":
        assert torch.allclose(pickle.load(open("theirs.pkl", "rb")), x[1, :, ::2])
"""


def test_whole_modules_pass_both_ways(launch, torch):
    launch(MODELS, ["script.py", "ours", "ours"])
    launch(MODELS, ["script.py", "theirs", "ours"], launcher=())
    launch(MODELS, ["script.py", "ours", "theirs"])
