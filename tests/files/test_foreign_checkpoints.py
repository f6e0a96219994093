"""The rarer files that PyTorch opens, and our own once another tool has edited them."""

import io
import pickle
import time
import tracemalloc
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest

import microtorch as mt
from files.test_checkpoints import LAYOUTS, loaded, of_each_dtype, saved, sparse, summary, zipped

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support")


def repacked(data, compression):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file := io.BytesIO(), "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return file.getvalue()


def unchecked(value, torch, **options):
    torch.serialization.set_crc32_options(False)
    try:
        return saved(value, torch, **options)
    finally:
        torch.serialization.set_crc32_options(True)


WRITERS = {
    "zip": saved,
    "older": lambda value, torch, **options: saved(value, torch, _use_new_zipfile_serialization=False, **options),
    "deflated": lambda value, torch, **options: repacked(saved(value, torch, **options), zipfile.ZIP_DEFLATED),
    "unchecked": unchecked,
}
SETTINGS = Namespace(
    lr=0.1, data=Path("/a/é b"), paths=[PurePosixPath("c"), PureWindowsPath("C:/d"), Path()], inner=Namespace()
)
SCALARS = [np.float64(0.1), np.float64(2), np.float16(3), np.int8(-4), np.uint64(2**63), np.True_, np.complex64(1j)]
ARRAYS = [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2), np.int32), np.array(["ab", "é"]), np.str_("x"), np.str_("")]


def small(t):
    weight, tagged = t.nn.Parameter(t.arange(6.0).view(2, 3)), t.ones(2, requires_grad=True)
    weight.scale, tagged.name_of, tagged.partner = 2, "b", weight
    model = OrderedDict(weight=weight, turned=weight.detach().t()[1:], tagged=tagged, empty=t.ones(0, 2))
    return {"model": model, "args": SETTINGS, "best": SCALARS[:2], "array": ARRAYS[0], "csr": sparse(t, "sparse_csr")}


def everything(t):
    return small(t), of_each_dtype(t), [sparse(t, name) for name in LAYOUTS], SCALARS, ARRAYS, {np.int64(1): 2}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("form", WRITERS)
def test_every_form_of_pytorchs_files(form, protocol, torch):
    found = loaded(WRITERS[form](everything(torch), torch, pickle_protocol=protocol))
    assert summary(found) == summary(everything(mt))
    weight, turned, tagged, _ = found[0]["model"].values()
    assert turned.data_ptr() == weight.data_ptr() + 4
    assert vars(weight) == {"scale": 2} and tagged.name_of == "b" and tagged.partner is weight


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("form", ["zip", "older"])
def test_nothing_comes_back_as_something_else(form, torch):
    (planned := torch.ones(2, device="meta")).note = 1
    counts, planned = loaded(WRITERS[form]([Counter("aab"), planned], torch))
    assert counts.most_common(1) == [("a", 2)] and planned.is_meta and planned.note == 1
    with pytest.raises(RuntimeError, match="holds a storage by itself"):
        loaded(WRITERS[form]([x := torch.ones(2), x.storage()], torch))


def test_numpy_values_of_the_other_byte_order(torch):
    assert summary(loaded(saved(np.arange(3, dtype=">i4"), torch))) == summary(np.arange(3, dtype=np.int32))


def test_older_files_follow_one_another_in_a_stream(torch):
    file = io.BytesIO(b"".join(WRITERS["older"](torch.tensor([n]), torch) for n in (1, 2)))
    assert (mt.load(file).item(), mt.load(file).item(), file.read()) == (1, 2, b"")


@pytest.mark.filterwarnings("error")
def test_a_file_whose_line_endings_were_converted_is_noticed(tmp_path):
    for data in zipped(b"N."), older(FROM_PYTHON_2, bytes(12)), saved(mt.tensor([10, 1])):
        (path := tmp_path / "file").write_bytes(data)
        mt.load(path)
    path.write_bytes(data.replace(b"\n", b"\r\n"))
    with pytest.warns(UserWarning, match="goes on after the end"):
        mt.load(path)


def older(pickled, data, count=None):
    opening = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
    storage = (len(data) // 4 if count is None else count).to_bytes(8, "little") + data
    return b"".join(pickle.dumps(each, 2) for each in opening) + pickled + pickle.dumps(["7"], 2) + storage


# As Python 2 and PyTorch 0.3 wrote {"w": the last two of three floats}, where that is a part of a larger storage.
FROM_PYTHON_2 = (
    b"\x80\2ccollections\nOrderedDict\n]](U\1wctorch._utils\n_rebuild_tensor\n("
    b"(U\7storagectorch\nFloatStorage\nU\x017U\3cpuK\3U\x018K\1K\2\x87tQK\0K\2\x85K\1\x85tRea\x85R."
)


def test_a_file_from_python_2():
    found = loaded(older(FROM_PYTHON_2, np.float32([1, 2, 3]).tobytes()))
    assert summary(found) == summary(OrderedDict(w=mt.tensor([2.0, 3.0])))


def test_save_keeps_namespaces_and_paths_and_only_they_need_the_later_version():
    value = Namespace(args=SETTINGS, weight=mt.ones(1), **{"not a name": {Path("a"): 1}})
    assert summary(vars(loaded(data := saved(value)))) == summary(vars(value))
    assert b'version":"1.1"' in data and b'version":"1"' in saved(mt.nn.Linear(1, 1).state_dict())


@pytest.mark.parametrize("form", WRITERS)
def test_the_versions_of_modules_are_kept(form, torch):
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(1)).state_dict()
    found = loaded(saved([OrderedDict(), loaded(WRITERS[form](state, torch))]))
    assert found[1]._metadata == state._metadata and not hasattr(found[0], "_metadata")


def lying(data, name, size):
    """The zip file with another size for a member in its directory."""
    at = data.rindex(b"archive/" + name) - 22
    return data[:at] + size.to_bytes(4, "little") + data[at + 4 :]


def deflated(pickled, **members):
    return zipped(pickled, zipfile.ZIP_DEFLATED, **members)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lying(deflated(b"N."), b"data/0", 2**31), "unpacks to 2147483650 bytes, past the limit"),
        (lambda: deflated(b"N" * 20_000_000 + b"."), "data.pkl is too large"),
        (lambda: lying(deflated(b"N" * 20_000_000 + b"."), b"data.pkl", 100), "Bad CRC"),
        (lambda: zipped(b"K\1.").replace(b"K\1.", b"K\2."), "Bad CRC"),
        (lambda: older(FROM_PYTHON_2, bytes(12), 2**60), "truncated: storage 7"),
        (lambda: older(FROM_PYTHON_2, bytes(8)), "storage 7 has 2 elements, and should have 3"),
        (lambda: older(b"\x80\4\x8e" + (2**40).to_bytes(8, "little"), b""), "pickle is truncated"),
        (lambda: older(b"N.", b""), "list of storages"),
    ],
)
def test_a_bad_file_is_refused_quickly_and_names_its_fault(make, message, tmp_path):
    (path := tmp_path / "file").write_bytes(make())
    load, began = mt.load, time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(RuntimeError, match=f"load: cannot read.*{message}"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000 and time.process_time() - began < 2
    finally:
        tracemalloc.stop()


def test_a_deflated_file_of_zeros_is_no_bomb(torch):
    assert not loaded(WRITERS["deflated"](torch.zeros(2_000_000), torch)).any()


@pytest.mark.parametrize("form", ["zip", "older"])
def test_nothing_is_run_or_replaced(form, torch, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "made",)

    (shadowed := torch.ones(1)).numpy = 1
    for value, message in [
        (Namespace(a=Touches()), "it needs"),
        (np.array([Touches()]), "only numbers and text"),
        (np.zeros(1, "i4,i4"), "only numbers and text"),
        (shadowed, "gives a Tensor the attribute 'numpy'"),
    ]:
        with pytest.raises(pickle.UnpicklingError, match=message):
            loaded(WRITERS[form](value, torch))
    assert not list(tmp_path.iterdir())
    for data, message in (b".", "incomplete"), (b"q\0h\0.", "before it is complete"):
        with pytest.raises(pickle.UnpicklingError, match=message):
            loaded(zipped(b"cnumpy\ndtype\nU\2f8\x85R" + data))


def edited(value, **entries):
    """Our file after the safetensors package has rewritten it with these entries, or without those that are None."""
    library, data = pytest.importorskip("safetensors.numpy"), saved(value)
    metadata = mt.serialization.container.Reader(io.BytesIO(data), len(data)).metadata
    return library.save({key: x for key, x in (library.load(data) | entries).items() if x is not None}, metadata)


def test_a_tensor_that_another_tool_added_is_returned_or_refused():
    flat, extra = {"a": mt.ones(1)}, np.float32([2])
    assert summary(loaded(edited(flat, b=extra))) == summary({**flat, "b": mt.tensor([2.0])})
    with pytest.warns(UserWarning, match="another tool added 1 tensor.*'b'"):
        assert loaded(edited({"model": flat}, b=extra))["b"].item() == 2
    for value in [flat], {"b": 1}:
        with pytest.raises(RuntimeError, match="another tool added 1 tensor.*'b'"):
            loaded(edited(value, b=extra))
    with pytest.raises(RuntimeError, match="entry 'a' is missing"):
        loaded(edited(flat, a=None))


def test_tied_entries_that_another_tool_made_differ_come_apart():
    weight = mt.nn.Parameter(mt.tensor([1.0, float("nan")]))
    value = {"a": weight, "b": weight, "c": weight, "part": weight.detach()[:1]}
    found = loaded(edited(value, b=np.float32([3, 4]), part=np.float32([5])))
    changed = {"b": mt.nn.Parameter(mt.tensor([3.0, 4])), "part": mt.tensor([5.0])}
    assert summary(found) == summary(value | changed) and found["a"] is found["c"]
