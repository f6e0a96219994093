"""What is public stays, with its signature, and is in the reference."""

import inspect
import runpy
from pathlib import Path

import pytest

import microtorch


@pytest.fixture(scope="module")
def tool():
    pytest.importorskip("onnx", reason="listing microtorch.onnx needs onnx")
    return runpy.run_path(str(Path(__file__).parents[2] / "tools" / "write_reference.py"))


def test_public_names_and_signatures_are_as_pinned(tool):
    before, now = set(tool["PINNED"].read_text().splitlines()), set(tool["pinned"]().splitlines())
    assert sorted(before - now) == [], "these are gone or changed, which breaks users' code"
    assert sorted(now - before) == [], "if these are meant to be public for good, run `make pin`"


def test_the_reference_is_current(tool):
    assert tool["REFERENCE"].read_text() == tool["reference"](), "run `make reference`"


def test_every_public_function_and_class_is_ours_and_described(tool):
    things = [entry for entry in tool["entries"]() if "." not in entry[1] and entry[2]]
    assert [name for _, name, _, value in things if not value.__module__.startswith("microtorch")] == []
    assert [name for _, name, _, value in things if not tool["description"](value)] == []


def test_completion_offers_what_is_lazy_and_nothing_internal(tool):
    offered = {name for name in dir(microtorch) if not name.startswith("_")}
    packages = {name for name in offered if inspect.ismodule(getattr(microtorch, name))}
    assert packages == {module.split(".")[1] for module in tool["MODULES"][1:]}
    assert {"save", "load"} <= offered


def test_a_strict_type_checker_knows_every_public_name_and_no_other(tool, tmp_path, monkeypatch):
    mypy = pytest.importorskip("mypy.api", reason="mypy is not installed")
    names = [line.partition("(")[0] for line in tool["pinned"]().splitlines()]
    (tmp_path / "script.py").write_text("\n".join(["import microtorch", *names, "microtorch.zeroes"]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(tool["ROOT"]))
    complaints = mypy.run(["--strict", "--follow-imports=silent", "--no-error-summary", "script.py"])[0].splitlines()
    assert len(complaints) == 1 and "zeroes" in complaints[0], complaints
