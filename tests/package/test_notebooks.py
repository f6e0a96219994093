"""Each notebook runs in a fresh kernel, passes its own assertions, and draws the pictures that its saved copy shows."""

from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "examples").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures(notebook):
    return [kind for output in outputs(notebook) for kind in output.get("data", ()) if kind.startswith("image/")]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_runs(path, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    saved = pictures(notebook)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert saved and pictures(notebook) == saved
    assert [output.text for output in outputs(notebook) if "Warning" in output.get("text", "")] == []
