import io
import json
import math
import os
import pickle
import random
import signal
import subprocess
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import microtorch as mt
from microtorch import nn
from microtorch.core.dtypes import BY_NAME

FIXTURE = Path(__file__).parents[1] / "fixtures" / "version1.safetensors"
LAYOUTS = ["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"]


def saved(value, t=mt, **options):
    t.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def loaded(data, *args):
    return mt.load(io.BytesIO(data), *args)


def summary(value):
    """Everything about a value that a checkpoint keeps, in a form that compares."""
    if isinstance(value, mt.Tensor):
        bits = value.detach().to_dense().numpy(force=True).tobytes()
        return type(value), value.dtype, value.shape, value.layout, value.device, value.requires_grad, bits
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict | list | tuple):
        return type(value), [summary(item) for item in (value.items() if isinstance(value, dict) else value)]
    return type(value), repr(value)


def of_each_dtype(t):
    values = t.tensor([[0, 1.5, 3], [2, 0.25, 7]])
    return {name: (values * (1 + 2j) if "complex" in name else values).to(getattr(t, name)) for name in BY_NAME}


def sparse(t, name):
    dense = t.tensor([[0, 1.0, 0, 0], [0, 2, 0, 0], [0, 0, 0, 3], [0, 0, 4, 0]])
    return dense.to_sparse(layout=getattr(t, name), blocksize=(2, 2) if "_b" in name else None)


def of_every_kind():
    """What the fixture holds, so this must never change."""
    weight = nn.Parameter(mt.arange(6.0).view(2, 3))
    return {
        "model": OrderedDict(weight=weight, tied=weight.detach(), column=weight.detach()[:, 1]),
        "dtypes": [mt.tensor([1, 2]).to(getattr(mt, name)) for name in ("bfloat16", "float8_e5m2", "cdouble", "bool")],
        "sparse": [sparse(mt, "sparse_coo"), sparse(mt, "sparse_bsr")],
        "plain": (None, True, 2**70, -0.0, math.inf, math.nan, 1 - 2j, "é\n", b"\0\xff", {3}, frozenset(), [()]),
        "ours": [mt.Size([2, 0]), mt.float16, mt.device("cuda:1"), mt.tensor(2.5, requires_grad=True), mt.ones(0, 2)],
        "numpy": [np.arange(3, dtype=np.uint32), np.float64(0.1), np.bool_(True), np.array(1j)],
        (1, "a"): {0: {}, None: 1.5},
    }


def test_every_kind_of_value_comes_back(tmp_path):
    mt.save(value := of_every_kind(), tmp_path / "a.pt")
    assert summary(mt.load(tmp_path / "a.pt")) == summary(value)
    assert os.listdir(tmp_path) == ["a.pt"]
    for item in [*value.values(), *value["ours"], *value["plain"], {}]:
        assert summary(loaded(saved(item))) == summary(item)


def test_a_file_from_version_1_still_loads():
    found = mt.load(FIXTURE)
    assert summary(found) == summary(of_every_kind())
    assert found["model"]["tied"].data_ptr() == found["model"]["weight"].data_ptr()


def test_a_pickle_from_version_1_still_loads():
    """Pickles name our internal modules, classes and attributes, so moving one needs a migration."""
    values, model, optimizer, quantized, x, outputs = pickle.loads(FIXTURE.with_suffix(".pickle").read_bytes())
    assert summary(values) == summary(of_every_kind())
    mt.testing.assert_close([model(x), quantized(x)], outputs)
    model(x).sum().backward()
    optimizer.step()
    assert {float(state["step"]) for state in optimizer.state.values()} == {2}
    assert not mt.allclose(model(x), outputs[0])


def test_every_dtype_and_stride(device):
    for x in of_each_dtype(mt).values():
        x = x.to("cpu" if "float8" in str(x.dtype) else device)  # CuPy cannot hold 8-bit floats
        for view in x, x.t(), x[:, ::2], x[1, 1], x[:1].expand(4, 3), x[:0], x.flip(0):
            assert summary(loaded(saved(view))) == summary(view)
    backwards = mt.from_numpy((array := np.arange(4.0))[::-1])
    assert [x.tolist() for x in loaded(saved([mt.from_numpy(array), backwards]))] == [[0, 1, 2, 3], [3, 2, 1, 0]]


def test_names_that_clash():
    value = {
        "a.b": mt.tensor(1),
        "a": {"b": mt.tensor(2)},
        "__metadata__": mt.tensor(3),
        1: mt.tensor(4),
        "1": mt.ones(1),
    }
    assert summary(loaded(saved(value))) == summary(value)


def test_ties_and_views_stay_and_are_stored_once(device):
    whole, other = mt.arange(10_000.0, device=device).view(100, 100), mt.ones(9, 4, device=device).t()
    value = [whole[3, 2:5], whole, whole, whole.detach(), whole.t(), other, other.detach()]
    data = saved(value)
    assert len(data) < 42_000
    row, first, same, alias, turned, other, other_alias = found = loaded(data)
    assert summary(found) == summary(value) and first is same
    first[3, 2], other[0, 0] = -1, -1
    assert row[0] == alias[3, 2] == turned[2, 3] == other_alias[0, 0] == -1
    assert row._version == first._version


@pytest.mark.parametrize("name", LAYOUTS)
def test_sparse_tensors(name):
    weight = nn.Parameter(sparse(mt, name))
    value = {"weight": weight, "tied": weight.detach(), "turned": sparse(mt, name).t()}
    assert summary(found := loaded(saved(value))) == summary(value)
    assert found["weight"].data_ptr() == found["tied"].data_ptr()
    with pytest.raises(RuntimeError, match="out of range|must have"):
        loaded(saved(weight).replace(b'\\"shape\\":[4,4]', b'\\"shape\\":[2,2]'))


def test_other_tools_read_ours_and_we_read_theirs(torch):
    library = pytest.importorskip("safetensors.torch")
    ours, theirs = of_each_dtype(mt), of_each_dtype(torch)
    ours["tied"], theirs["tied"] = ours["float32"], theirs["float32"].clone()
    theirs["complex128"] = torch.view_as_real(theirs["complex128"])
    found = library.load(saved(ours))
    assert found.keys() == theirs.keys()
    assert all(found[key].dtype == x.dtype and found[key].tolist() == x.tolist() for key, x in theirs.items())
    del ours["complex128"], theirs["complex128"]
    assert summary(sorted(loaded(library.save(theirs, {"format": "pt"})).items())) == summary(sorted(ours.items()))


def test_a_nested_checkpoint_is_valid_safetensors():
    entries = dict(pytest.importorskip("safetensors").deserialize(saved(of_every_kind())))
    assert entries["model.weight"]["shape"] == [2, 3]


def test_file_objects():
    file = io.BytesIO()
    for value in mt.ones(3), "next":
        mt.save(value, file)
    file.seek(0)
    assert (mt.load(file).tolist(), mt.load(file), file.read()) == ([1, 1, 1], "next", b"")
    reading, writing = os.pipe()
    with open(writing, "wb", buffering=0) as pipe:
        mt.save(mt.ones(2), pipe)
    with open(reading, "rb") as pipe:
        assert mt.load(pipe).tolist() == [1, 1]
    with pytest.raises(TypeError, match="binary"):
        mt.load(io.StringIO())
    for value, wrong in (1, io.StringIO()), ("the wrong way round.pt", {}):
        with pytest.raises(TypeError, match="save: f must be a path or a file opened in binary mode"):
            mt.save(value, wrong)


def test_map_location(device):
    data = saved(mt.ones(2)).replace(b'\\"cpu\\"}]}"', b'\\"cuda:99\\"}]}"')
    data = (int.from_bytes(data[:8], "little") + 4).to_bytes(8, "little") + data[8:]
    with pytest.raises(RuntimeError, match="map_location='cpu'.*cuda:99"):
        loaded(data)
    for where in device, mt.device(device), {"cuda:99": device}, lambda tensor, saved_on: tensor.to(device):
        assert summary(loaded(data, where)) == summary(mt.ones(2, device=device))


def test_a_fault_in_placing_a_tensor_is_not_put_down_to_the_file():
    def full(tensor, saved_on):
        raise mt.OutOfMemoryError("no room")

    for where, error, message in [
        (lambda tensor: tensor, RuntimeError, "map_location raised TypeError"),
        (lambda tensor, saved_on: "cpu", RuntimeError, "map_location must return a Tensor or None, not str"),
        (full, mt.OutOfMemoryError, "^no room"),
    ]:
        with pytest.raises(error, match=message):
            loaded(saved(mt.ones(2)), where)


def test_what_cannot_be_saved_leaves_the_file_alone(tmp_path):
    mt.save(1, path := tmp_path / "a")
    (cycle := []).append(cycle)
    for value, error, message in [
        (nn.Linear(1, 1), TypeError, r"Linear.*state_dict\(\)"),
        ({"run": [1, {"f": abs}]}, TypeError, "run.1.f"),
        (np.array([None]), TypeError, "ndarray"),
        (cycle, ValueError, "contains itself"),
    ]:
        with pytest.raises(error, match=message):
            mt.save(value, path)
    assert mt.load(path) == 1 and os.listdir(tmp_path) == ["a"]
    with pytest.raises(FileNotFoundError, match="nowhere/b"):
        mt.save(1, tmp_path / "nowhere" / "b")


@pytest.mark.parametrize("killed", [False, True])
def test_a_kill_or_a_full_disk_leaves_the_previous_file(killed, tmp_path):
    """Past a limit on file size, a write fails, or by default the process is killed."""
    mt.save("previous", path := tmp_path / "a")
    code = f"""if True:
        import resource, signal, microtorch
        save = microtorch.save
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        save(microtorch.ones(100_000), {str(path)!r})
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False, timeout=120)
    assert mt.load(path) == "previous"
    if killed:
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "File too large" in done.stderr and os.listdir(tmp_path) == ["a"]


def test_saving_follows_a_link_and_keeps_permissions(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    mt.save(7, link)
    assert link.is_symlink() and mt.load(real) == 7 and real.stat().st_mode & 0o777 == 0o600


def safetensors_file(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def ours(value, *tensors):
    metadata = {"microtorch.version": "1", "microtorch.contents": json.dumps({"value": value, "tensors": tensors})}
    return safetensors_file({"__metadata__": metadata, "a": entry([2], 0, 8)}, bytes(8))


def zipped(pickled, compression=zipfile.ZIP_STORED, **members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in {"data.pkl": pickled, "data/0": bytes(16), **members}.items():
            archive.writestr(f"archive/{name}", data)
    return file.getvalue()


def pickled_tensor(offset, shape, strides):
    """Four float32 zeros as PyTorch describes them, seen through this view."""
    sizes = pickle.dumps((offset, shape, strides, False, None), 2)[3:].rpartition(b"t")[0]
    storage = b"(X\1\0\0\0sctorch\nFloatStorage\nX\1\0\0\x000X\3\0\0\0cpuK\4tQ"
    return zipped(b"\x80\2ctorch._utils\n_rebuild_tensor_v2\n(" + storage + sizes + b"tR.")


BAD_FILES = {
    "truncated: it has only 0 bytes": b"",
    "neither a safetensors file nor": b"<!DOCTYPE html><html>",
    "a pickle": pickle.dumps({"weights": [1, 2, 3]}),
    "header is too large": (2**62).to_bytes(8, "little") + b"{}",
    "truncated: its header": (10**7).to_bytes(8, "little") + b"{}",
    "not valid JSON": (10**6).to_bytes(8, "little") + b'{"a":' + b"[" * 10**6,
    "truncated: it should have": safetensors_file({"a": entry([2**40], 0, 2**42)}),
    "but has 4 bytes": safetensors_file({"a": entry([2], 0, 4)}, bytes(4)),
    "overlap": safetensors_file({"a": entry([1], 0, 4), "b": entry([1], 0, 4)}, bytes(4)),
    "not a whole number": safetensors_file({"a": entry([-1, -1], 0, 4)}, bytes(4)),
    "'F4', which is not supported": safetensors_file({"a": entry([2], 0, 1, "F4")}, bytes(1)),
    "version 2.*upgrade": safetensors_file({"__metadata__": {"microtorch.version": "2"}}),
    "offset 1 leave": ours(0, {"data": "a", "device": "cpu", "view": [1, [2], [1]]}),
    "KeyError": ours([{"array": {"data": "a"}}] * 2),
    "same hash": ours({"set": [i * (2**61 - 1) for i in range(200)]}),
    "zip archive is truncated": zipped(b"")[:-9],
    "a method other than deflate": zipped(bytes(1000), zipfile.ZIP_BZIP2),
    "big-endian": zipped(b"", byteorder=b"big"),
    "TorchScript": zipped(b"", **{"constants.pkl": b""}),
    "offset 3 leave": pickled_tensor(3, (2,), (1,)),
    "offset 0 leave": pickled_tensor(0, (2, 2), (2**62, 2**62)),
    "whole number in range": pickled_tensor(3, (2,), (-1,)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_names_its_fault(message):
    with pytest.raises(RuntimeError, match=f"load: cannot read.*{message}"):
        loaded(BAD_FILES[message])


def test_pickles_neither_run_code_nor_run_away(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    doubling = b")" + b"q\0h\0\x86" * 80  # a tuple that has 2**80 leaves
    copying = b"ccollections\nCounter\nq\0" + pickle.dumps(dict.fromkeys(range(5000)), 2)[2:-1].replace(b"q\0", b"", 1)
    for data, message in [
        (pickle.dumps(Runs(), 2), "mkdir"),
        (pickle.dumps(Runs(), 4), "mkdir"),
        (b"(iposix\nmkdir\n.", "opcode INST"),
        (b"ctorch\nfloat32\n}b.", "changes a dtype"),
        (b"}" + doubling + b"Ns.", "nested tuple"),
        (copying + b"\x85q\1" + b"h\0h\1R" * 5000 + b".", "far more work"),
    ]:
        with pytest.raises(pickle.UnpicklingError, match=message):
            loaded(zipped(data))
    assert not os.listdir(tmp_path)
    assert loaded(zipped(b"Nr\xff\xff\xff\x7f.")) is None  # a memo of two thousand million places
    assert loaded(pickled_tensor(1, (3, 2), (1, 0))).tolist() == [[0, 0]] * 3


@pytest.mark.parametrize("protocol", [2, 4])
def test_pytorch_files(protocol, torch):
    def value(t):
        weight = t.nn.Parameter(t.arange(12.0).view(3, 4))
        return {
            "model": OrderedDict(weight=weight, turned=weight.detach().t()[1:], wide=t.ones(1).expand(3)),
            "dtypes": of_each_dtype(t),
            "sparse": [sparse(t, name) for name in LAYOUTS],
            "edges": [t.tensor(1.0, requires_grad=True), t.ones(0, 3), t.Size([1, 2]), t.float16, t.device("cuda:0")],
            3: (None, True, 2**70, -1.5, "é", b"\xff", b"", 1j, {1}, [[]], t.device("cpu")),
        }

    found = loaded(saved(value(torch), torch, pickle_protocol=protocol))
    assert summary(found) == summary(value(mt))
    assert found["model"]["turned"].data_ptr() == found["model"]["weight"].data_ptr() + 4
    with pytest.raises(pickle.UnpicklingError, match="Linear.*state_dict"):
        loaded(saved(torch.nn.Linear(1, 1), torch, pickle_protocol=protocol))
    with pytest.raises(RuntimeError, match="conjugated"):
        loaded(saved(torch.tensor([1j]).conj(), torch))


def test_a_run_begun_in_pytorch_goes_on_here(torch):
    def build(t):
        model = t.nn.Sequential(t.nn.Linear(3, 4), t.nn.BatchNorm1d(4), t.nn.Tanh(), t.nn.Linear(4, 1)).double()
        optimiser = t.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        return model, optimiser, t.optim.lr_scheduler.MultiStepLR(optimiser, [2, 5])

    def train(t, model, optimiser, scheduler):
        for seed in range(3):
            optimiser.zero_grad()
            (loss := (model(t.tensor(np.random.default_rng(seed).normal(size=(8, 3)))) ** 2).mean()).backward()
            optimiser.step(), scheduler.step()
        return loss.item(), *scheduler.get_last_lr()

    train(torch, *(theirs := build(torch)))
    for part, state in zip(here := build(mt), loaded(saved([part.state_dict() for part in theirs], torch))):
        part.load_state_dict(state)
    assert train(mt, *here) == pytest.approx(train(torch, *theirs), rel=1e-10)


def test_a_resumed_run_equals_the_uninterrupted_one(device, tmp_path):
    dataset = mt.utils.data.TensorDataset(mt.randn(40, 5, device=device), mt.randint(3, (40,), device=device))

    def build(seed):
        mt.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)).to(device)
        optimiser = mt.optim.AdamW(model.parameters())
        return model, optimiser, mt.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, 20)

    def train(model, optimiser, scheduler):
        for _ in range(2):
            for x, y in mt.utils.data.DataLoader(dataset, 8, shuffle=True):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimiser.step(), scheduler.step()
        return {"parts": [part.state_dict() for part in (model, optimiser, scheduler)], "random": mt.get_rng_state()}

    mt.save(train(*(first := build(1))), tmp_path / "run")
    uninterrupted, second, checkpoint = summary(train(*first)), build(2), mt.load(tmp_path / "run")
    for part, state in zip(second, checkpoint["parts"]):
        part.load_state_dict(state)
    mt.set_rng_state(checkpoint["random"])
    assert summary(train(*second)) == uninterrupted


def test_random_states_of_python_and_numpy():
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    states = loaded(saved([python.getstate(), legacy.get_state(), modern.bit_generator.state]))
    drawn = python.random(), legacy.rand(), modern.random()
    python.setstate(states[0]), legacy.set_state(states[1])
    modern.bit_generator.state = states[2]
    assert (python.random(), legacy.rand(), modern.random()) == drawn
