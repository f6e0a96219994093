import shutil
import subprocess
import sys
import textwrap

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import pytest
from cuda_host import OnHost
from hypothesis import HealthCheck, settings

import microtorch
from microtorch._kernels import runtime
from microtorch.backends import Backend
from microtorch.backends.cuda import discovery

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DEVICES = ["cpu"] + [pytest.param("cuda", marks=pytest.mark.gpu)] * microtorch.cuda.is_available()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs CuPy and a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not microtorch.cuda.is_available():
        pytest.skip(f"needs a GPU: {discovery.survey()[1]}")


@pytest.fixture(scope="session")
def on_host(tmp_path_factory):
    """The CUDA backend with its kernels built for the host."""
    if not shutil.which("g++"):
        pytest.skip("running CUDA kernels on the host needs g++")
    return OnHost().build("g++", tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def as_cuda(monkeypatch):
    """Call it with a backend on host memory, to make that the device "cuda" for one test."""

    def install(backend):
        monkeypatch.setattr(discovery, "gpu", lambda index=None: backend)
        monkeypatch.setattr(discovery, "survey", lambda: (1, ""))
        return backend

    return install


@pytest.fixture(autouse=True)
def fresh_state():
    threads, instruction_set = microtorch.get_num_threads(), runtime.get_instruction_set()
    microtorch.manual_seed(0)
    yield
    microtorch.set_num_threads(threads)
    runtime.set_instruction_set(instruction_set)
    if microtorch.cuda.is_initialized():
        microtorch.cuda.synchronize()  # so that a bad index fails the test that used it, and not the next


@pytest.fixture(params=DEVICES)
def device(request):
    row = request.node.callspec.params.get("row")
    if request.param == "cuda" and not getattr(row, "is_on_gpus", True):
        pytest.skip("a GPU refuses this op")
    return request.param


@pytest.fixture(params=["kernels", "reference", "cuda_on_host"])
def each_backend(request, as_cuda):
    """A device for each way to compute that needs no GPU. The last two stand in for "cuda"."""
    if request.param == "kernels":
        return "cpu"
    as_cuda(Backend(np, "cuda", 0) if request.param == "reference" else request.getfixturevalue("on_host"))
    return "cuda"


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
