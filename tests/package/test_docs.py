"""The manual's code runs, its links lead somewhere, and the names that it gives exist."""

import pkgutil
import re
import shutil
from pathlib import Path

import pytest

import microtorch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, run_python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python(code_of(page))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)?(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
    for script in re.findall(r"\b(?:benchmarks|examples|tests|tools)/[\w/]+\.py\b", page.read_text()):
        assert (ROOT / script).exists()


def exists(name):
    try:
        pkgutil.resolve_name(f"microtorch.{name}")
    except AttributeError:
        return False
    return True


def names_called_missing():
    """The names in the table of what is missing. Those in links are what microtorch has instead."""
    section = (ROOT / "docs/pytorch.md").read_text().split("## What is missing")[1].split("\n## ")[0]
    return set(re.findall(r"(?<!\[)`([a-z][\w.]+)`", section))


def test_what_is_called_missing_is_missing():
    missing = names_called_missing()
    assert len(missing) > 10
    assert [name for name in missing if exists(name)] == []


def test_the_other_names_in_the_topics_exist():
    packages = "amp|autograd|compiler|cuda|distributed|fft|func|fused|linalg|nn|optim|quant|sparse|special|utils"
    on_other_things = {"architecture.md", "libraries.md", "reference.md", "unedited.md"}  # files, and PyTorch's names
    text = "".join(page.read_text() for page in PAGES if page.name not in on_other_things)
    names = set(re.findall(rf"`((?:{packages})(?:\.\w+)+)[`(]", text)) - names_called_missing()
    assert len(names) > 40
    assert [name for name in names if not name.endswith(".py") and not exists(name)] == []


def test_importing_loads_nothing_heavy(run_python):
    heavy = {"torch", "scipy", "ml_dtypes", "cupy", "onnx", "mpi4py", "safetensors", "opt_einsum"}
    heavy |= {"dataclasses", "numpy.random", "microtorch.nn", "microtorch.optim", "microtorch.contraction"}
    heavy |= {"microtorch.autograd", "microtorch.sparse", "microtorch._kernels.sequences.attention"}
    assert heavy.isdisjoint(run_python("import sys, microtorch; print(*sys.modules)").split())
    assert (
        "microtorch.sparse"
        not in run_python("import sys, microtorch.nn, microtorch.optim; print(*sys.modules)").split()
    )


def test_help_and_completion_need_no_extras(run_python):
    printed = run_python("""
        import pydoc, rlcompleter, sys
        sys.modules["onnx"] = None
        import microtorch
        print(hasattr(microtorch, "onnx"), rlcompleter.Completer(globals()).attr_matches("microtorch.ones_"))
        nn = microtorch.nn
        for module, name in (microtorch, "matmul("), (nn, "class Linear"), (nn.functional, "relu("):
            print(name in pydoc.plain(pydoc.render_doc(module)))
    """)
    assert printed.split() == ["False", "['microtorch.ones_like(']", "True", "True", "True"]


def test_source_that_is_not_compiled_says_so(run_python, tmp_path):
    shutil.copytree(microtorch.__path__[0], tmp_path / "microtorch", ignore=shutil.ignore_patterns("*.so"))
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import microtorch"
    with pytest.raises(AssertionError, match="has not been compiled"):
        run_python(code)


def test_methods_that_load_later_are_there_from_the_start(run_python):
    printed = run_python("""
        import microtorch
        from microtorch.ops.binding import BOUND
        waiting = set(vars(microtorch.Tensor)) - set(BOUND)
        early = set(BOUND)
        print(microtorch.eye(2).to_sparse().values().tolist())
        for name in dir(microtorch):
            name == "onnx" or getattr(microtorch, name)
        microtorch.eye(2).is_shared()  # its module has only methods
        print(sorted(set(BOUND) - early - waiting))
        print([name for name, value in vars(microtorch.Tensor).items() if type(value).__name__ == "_Deferred"])
    """)
    assert printed.splitlines() == ["[1.0, 1.0]", "[]", "[]"]
