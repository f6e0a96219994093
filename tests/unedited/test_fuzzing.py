"""What the launcher reads, when it is almost right, gives a sound result or a clear error."""

import hashlib
import io
import pickle
import re
import sys
import zipfile
from collections import defaultdict
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path

import pytest
from files.test_fuzzing import loads, parts_of, with_other_opcodes
from fuzzing import damaged, search

import microtorch as mt
from microtorch._stand_in import extensions, hub
from microtorch._stand_in.comparing import verdict
from microtorch._stand_in.loading import load, safe_globals
from microtorch._stand_in.saving import save
from unedited.test_files import Marker, Settings, Tagged, written


@pytest.mark.parametrize("is_zip", [True, False])
def test_files_with_allowed_classes_and_one_that_would_run_code(is_zip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tagged := mt.ones(2).as_subclass(Tagged)).note = 1
    values = [Settings(), tagged, mt.nn.Linear(2, 2), defaultdict(list, a=[mt.ones(1)]), Marker(Path("ran"))]
    files = [written(value, _use_new_zipfile_serialization=is_zip).getvalue() for value in values]
    with safe_globals([Settings, Tagged, mt.nn.Linear, defaultdict, list]):
        assert [loads(file, load) for file in files] == [True, True, True, True, False]
        files = list(map(parts_of, files))
        search(lambda source: loads(with_other_opcodes(source, files), load))
    assert not list(tmp_path.iterdir())


def test_downloaded_weights(tmp_path):
    """With `check_hash`, a damaged file is never read, nor kept in the cache."""
    save({"w": mt.arange(3.0)}, file := io.BytesIO())
    served = tmp_path / f"net-{hashlib.sha256(file.getvalue()).hexdigest()[:8]}.pth"

    def attempt(source):
        served.write_bytes(data := damaged(source, file.getvalue()))
        checks, kept = source.random() < 0.3, tmp_path / "cache" / served.name
        kept.unlink(missing_ok=True)
        try:
            found = hub.load_state_dict_from_url(served.as_uri(), kept.parent, check_hash=checks)
        except (RuntimeError, pickle.UnpicklingError) as error:
            assert served.name in str(error) and list(kept.parent.iterdir()) == [kept] * (not checks)
            return False
        assert found["w"].tolist() == [0, 1, 2] and (data == file.getvalue() or not checks)
        return True

    search(attempt)


def test_downloaded_repositories(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(hub, "ARCHIVES", tmp_path.as_uri() + "/{}-{}-{}.zip")
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("top/hubconf.py", "def net(): return 7")
        archive.writestr("top/notes/a.txt", "Some notes.")

    def attempt(source):
        (tmp_path / "a-b-c.zip").write_bytes(damaged(source, file.getvalue()))
        try:
            assert hub.load("a/b:c", "net", trust_repo=True, force_reload=True) == 7
        except RuntimeError as error:
            assert str(error).startswith(("hub: ", "hub.load: "))
            return False
        finally:
            assert {path.name for path in (tmp_path / "hub").iterdir()} <= {"a_b_c"}
        return True

    search(attempt)


@pytest.mark.skipif(sys.platform != "linux", reason="it damages an ELF file")
def test_libraries_that_are_checked_for_pytorchs(tmp_path, monkeypatch):
    """A library is refused, or left to Python's own loader, which here only says that it was reached."""
    monkeypatch.setattr(ExtensionFileLoader, "create_module", lambda self, spec: True)
    extensions.guard()
    library = min(Path(mt.__file__).parent.rglob("*.so"), key=lambda path: path.stat().st_size).read_bytes()
    library, path = library.replace(b"PyModuleDef", b"libtorch.so"), tmp_path / "fast.so"
    sections = int.from_bytes(library[40:48], "little")

    def attempt(source):
        start, end = source.choice([(0, 64), (sections, sections + 512)])
        path.write_bytes(library[:start] + damaged(source, library[start:end]) + library[end:])
        try:
            return ExtensionFileLoader("fast", str(path)).create_module(ModuleSpec("fast", None))
        except ImportError as error:
            assert "compiled for PyTorch" in str(error)
            return False

    search(attempt)


def test_outputs_that_are_compared():
    """Any output agrees with itself, and another whole number in its midst is found."""
    pieces = [*"0123456789.eE+- :,/s\t%٣²", "nan", "inf", "time", "loss ", " ms", " it/s", "1" * 5000, "e" + "9" * 5000]

    def attempt(source):
        before, after = (["".join(source.choices(pieces, k=source.randrange(9))) for _ in range(2)] for _ in range(2))
        first = source.choice([0, 7, 2**64, 10**400])
        second = first + source.randrange(2)
        found = verdict([*before, f"right {first}", *after], [*before, f"right {second}", *after])
        assert re.match(r"All \d+ printed" if first == second else "The printed numbers first part at line 3,", found)
        return first == second

    search(attempt)
