import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import microtorch


@pytest.fixture
def launch(tmp_path):
    """Run `python -m microtorch` in a folder of its own, with this code as script.py. Returns the finished process."""

    def run(
        code="",
        command=("script.py",),
        status=0,
        before=(),
        launcher=("-m", "microtorch"),
        python=sys.executable,
        **variables,
    ):
        (tmp_path / "script.py").write_text(textwrap.dedent(code))
        environment = {**os.environ, "PYTHONPATH": str(Path(microtorch.__file__).parents[1]), **variables}
        words = [*before, python, *launcher, *command]
        done = subprocess.run(words, capture_output=True, text=True, timeout=120, cwd=tmp_path, env=environment)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
