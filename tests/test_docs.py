"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, run_python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python(code_of(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_importing_loads_nothing_heavy(run_python):
    heavy = {"torch", "scipy", "ml_dtypes", "cupy", "onnx", "mpi4py", "safetensors", "opt_einsum"}
    heavy |= {"dataclasses", "numpy.random", "microtorch.nn", "microtorch.optim", "microtorch.contraction"}
    assert heavy.isdisjoint(run_python("import sys, microtorch; print(*sys.modules)").split())
