import subprocess
import sys
import textwrap

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import pytest
from hypothesis import HealthCheck, settings

import microtorch
from microtorch._kernels import runtime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DEVICES = ["cpu"]


@pytest.fixture(autouse=True)
def fresh_state():
    threads, instruction_set = microtorch.get_num_threads(), runtime.get_instruction_set()
    microtorch.manual_seed(0)
    yield
    microtorch.set_num_threads(threads)
    runtime.set_instruction_set(instruction_set)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=runtime.INSTRUCTION_SETS)
def instruction_set(request, fresh_state):
    runtime.set_instruction_set(request.param)
    return request.param


@pytest.fixture(scope="session")
def torch():
    """PyTorch itself, as an independent reference."""
    return pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.fixture
def run_python():
    """Run code in a process of its own, where a crash or a hang fails one test. Returns what it printed."""

    def run(code, env=None, timeout=120):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
