"""`python -m microtorch`, and what a program that it runs can see."""

import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from microtorch._stand_in import names
from microtorch._stand_in.comparing import verdict

SURROUNDINGS = """
    import sys, os
    main = sys.modules["__main__"]
    print(sys.argv, sys.path[0], __name__, vars(main).get("__file__"), __spec__ and __spec__.name)
    print(vars(main) is globals())
    raise SystemExit(3)
"""


@pytest.mark.parametrize("command", [["script.py"], ["-m", "script"], ["-c", "import script"], ["folder"]])
def test_a_program_sees_what_python_would_show_it(launch, tmp_path, command):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/__main__.py").symlink_to(tmp_path / "script.py")
    plain = launch(SURROUNDINGS, [*command, "--compare", "-m"], 3, launcher=())
    assert launch(SURROUNDINGS, [*command, "--compare", "-m"], 3).stdout == plain.stdout


def test_errors(launch):
    assert launch("1 / 0", status=1).stderr == launch("1 / 0", status=1, launcher=()).stderr
    assert "there is no file 'absent.py'" in launch(command=["absent.py"], status=2).stderr
    assert launch(command=["-m"], status=2).stderr.startswith("usage")


def test_it_is_a_current_pytorch_with_its_module_paths(launch):
    launch("""
        import importlib.metadata, importlib.util, pickle, unittest.mock
        assert importlib.util.find_spec("torch") and not importlib.util.find_spec("torch.absent")
        import torch, microtorch, pytest
        from torch.multiprocessing.spawn import ProcessRaisedException
        from torch.nn.modules.batchnorm import BatchNorm2d
        from torch.optim.lr_scheduler import *

        assert torch.Tensor is microtorch.Tensor and BatchNorm2d is microtorch.nn.BatchNorm2d and StepLR
        assert callable(torch.multiprocessing.spawn) and not hasattr(torch, "core")
        assert importlib.metadata.version("torch") == torch.__version__ > "2.9.1" and torch.__version__ >= (2, 10)
        assert microtorch.__version__ != torch.__version__ and microtorch.save is not torch.save
        torch.manual_seed(0)
        assert f"{torch.rand(()):.4f}" == "0.4963"

        with unittest.mock.patch("torch.nn.init.uniform_", lambda x, *args: x.detach().fill_(7)):
            assert torch.nn.Linear(1, 1).weight.item() == 7
        assert torch.nn.Linear(1, 1).weight.item() < 7 and pickle.loads(pickle.dumps(torch.nn)) is torch.nn

        class Mine(torch.fx.Tracer): ...
        assert not isinstance(1, torch.fx.Proxy | torch.jit.ScriptModule) and torch.jit.script(len) is len
        for name, refusing in {"fx.Tracer": Mine, "jit.trace": torch.jit.trace, "ops.a.b": torch.ops.a.b}.items():
            with pytest.raises(NotImplementedError, match=f"torch.{name} is not in microtorch"):
                refusing()
    """)


def test_every_line_of_the_table_can_be_used(launch):
    launch("""
        import importlib
        from microtorch._stand_in import importing

        for path in importing.LISTED:
            dir(importlib.import_module(path))
        for path in [*importing.DEFINED, *importing.INERT, *importing.REFUSING]:
            module, _, name = path.rpartition(".")
            getattr(importlib.import_module(module), name)
    """)


def test_the_docs_list_what_is_inert():
    listed = set(re.findall(r"`([\w.]+)`", (Path(__file__).parents[2] / "docs/unedited.md").read_text()))
    assert not {path for paths in names.INERT.values() for path in paths.split()} - listed


def test_children_get_it_too(launch):
    done = launch("""
        import multiprocessing, subprocess, sys

        def report():
            import torch.nn
            print(torch.nn.Linear.__module__, f"{torch.rand((), generator=torch.manual_seed(0)):.4f}", flush=True)

        if __name__ == "__main__":
            subprocess.run([sys.executable, "-c", "import script; script.report()"], check=True)
            for method in "fork", "spawn", "forkserver":
                (child := multiprocessing.get_context(method).Process(target=report)).start()
                child.join()
    """)
    assert done.stdout.splitlines() == ["microtorch.nn.modules.linear 0.4963"] * 4


def test_plain_microtorch_loads_none_of_it(launch):
    code = """
        import sys
        from microtorch import *
        assert not [name for name in sys.modules if "_stand_in" in name or name == "torch"]
    """
    launch(code, launcher=())


def test_it_stops_if_pytorch_is_already_imported(launch, tmp_path):
    (tmp_path / "torch.py").touch()
    done = launch("import torch, microtorch; microtorch.stand_in()", status=1, launcher=())
    assert "PyTorch, which is already imported" in done.stderr


def test_a_notebook_asks_with_load_ext(launch):
    pytest.importorskip("IPython")
    code = """
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell().run_cell("%load_ext microtorch\\n%reload_ext microtorch\\nimport torch; print(torch.Size)")
    """
    assert "microtorch" in launch(code, launcher=(), IPYTHONDIR="ipython").stdout


def test_an_extension_for_pytorch_is_refused(launch, tmp_path):
    if not shutil.which("gcc") or sys.platform != "linux":
        pytest.skip("this builds a library with gcc")
    (tmp_path / "empty.c").write_text("int nothing;")
    build = ["gcc", "-shared", "empty.c", "-Wl,--no-as-needed", "-L.", "-o"]
    subprocess.run([*build, "libc10.so"], cwd=tmp_path, check=True)
    subprocess.run([*build, "fast.so", "-lc10"], cwd=tmp_path, check=True)
    assert "fast was compiled for PyTorch" in launch("import scipy.linalg, fast", status=1).stderr


def test_pip_installs_a_library_without_pytorch(launch, tmp_path):
    """In an environment that has NumPy and pip but no PyTorch, and with no index to fetch one from."""
    if not (pip := PathFinder.find_spec("pip")):  # an ordinary search for pip would break setuptools in this process
        pytest.skip("pip is not installed")
    with zipfile.ZipFile(tmp_path / "nets-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("nets.py", "import torch.nn\nprint(torch.nn.Linear(2, 3).weight.numel())")
        wheel.writestr(
            "nets-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: nets\nVersion: 1.0\nRequires-Dist: torch>=2.5"
        )
        wheel.writestr("nets-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr("nets-1.0.dist-info/RECORD", "")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (packages,) = tmp_path.glob("bare/lib/*/site-packages")
    for folder in [*Path(np.__file__).parents[1].glob("numpy*"), Path(pip.origin).parent]:
        (packages / folder.name).symlink_to(folder)
    bare = {"python": tmp_path / "bare/bin/python"}
    install = ["-m", "pip", "--isolated", "install", "--no-index", "nets-1.0-py3-none-any.whl"]
    plain = launch(command=install, status=1, launcher=(), **bare)
    assert "torch>=2.5" in plain.stdout + plain.stderr
    launch(command=[*install, "torch==2.13.0"], **bare)
    assert launch("import nets", **bare).stdout == "6\n" and not list(packages.glob("torch*"))
    assert "needs PyTorch" in launch(command=["--compare", "script.py"], status=2, **bare).stderr


def test_a_script_for_torchrun_runs_under_mpiexec(launch):
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    if not (mpiexec and find_spec("mpi4py")):
        pytest.skip("needs the extra named mpi")
    code = """
        import os, pytest, torch, torch.distributed as dist

        rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", init_method="env://", rank=int(os.environ["RANK"]), world_size=size)
        own, everyone, box = torch.tensor([rank + 1.0]), [None] * size, [f"from {rank}"]
        dist.all_gather_object(everyone, {"own": own}, group=dist.group.WORLD)
        dist.broadcast_object_list(box, src=1)
        assert [x["own"].item() for x in everyone] == [1, 2] and box == ["from 1"]
        dist.gather_object(rank, everyone if rank else None, dst=1)
        assert not rank or everyone == [0, 1]
        dist.all_gather_into_tensor(joined := torch.zeros(2), own)
        dist.gather(own, parts := None if rank else [torch.zeros(1), torch.zeros(1)])
        assert joined.tolist() == [1, 2] and (rank or torch.equal(torch.cat(parts), joined))
        dist.reduce(own, 0, group=dist.new_group([0, 1]))
        assert own.item() == [3, 2][rank]
        for call, arguments in {
            dist.gather: (own, None, rank), dist.gather_object: (1, None, rank), dist.scatter: (own, [own], rank),
            dist.all_gather_into_tensor: (own, own), lambda: dist.scatter(joined, [own, own], rank): (),
        }.items():
            with pytest.raises(ValueError, match=r"^\\w*(gather|scatter)"):
                call(*arguments)
        dist.scatter(own, None if rank else [torch.tensor([5.0]), torch.tensor([6.0])], async_op=True).wait()
        print(f"{own.item()}\\n", end="")
    """
    assert sorted(launch(code, before=[mpiexec, "-n", "2"]).stdout.split()) == ["5.0", "6.0"]


def test_compare(launch, torch):
    code = """
        import torch, time
        print("loss", torch.randn(20, generator=torch.manual_seed(1)).sum().item(), f"in {time.process_time():.5f}s")
        print("ours", int("micro" in torch.nn.ReLU.__module__))
    """
    done = launch(code, ["--compare", "script.py"])
    assert "runs twice" in done.stderr and "first part at line 2, 0 against 1, after 1 that agree" in done.stdout
    assert len(re.findall(r"^(?:PyTorch|microtorch) +[\d.]+ s +\d+ MiB$", done.stdout, re.MULTILINE)) == 2


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        ("loss 0.1234 acc 97", "loss 0.1235 acc 97", "All 2"),
        ("loss 0.1234", "loss 0.1236", "first part"),
        ("1.234567e-03", "1.234568e-03", "All 1"),
        ("100000 right", "100001 right", "first part"),
        ("loss nan", "loss 0.5", "first part"),
        ("12:00:01 step 1, time: 3.5, 40 it/s, 2.5 ms", "12:00:09 step 1, time: 1.5, 90 it/s, 0.5 ms", "All 1"),
        ("1 2", "1", "only PyTorch prints more"),
        ("done", "done", "no numbers"),
    ],
)
def test_where_numbers_part(theirs, ours, expected):
    assert expected in verdict([theirs], [ours])


def test_older_spellings_do_what_they_do_in_pytorch(launch, torch):
    code = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        from torch import nn

        class Twice(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x @ x

            @staticmethod
            @torch.amp.custom_bwd(device_type="cpu")
            def backward(ctx, grad):
                print(torch.is_autocast_enabled("cpu"), ctx.saved_variables[0].dtype)
                return grad

        with torch.autocast("cpu"):
            Twice.apply(torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
        torch.set_default_tensor_type(torch.DoubleTensor)
        x, y = nn.init.normal(torch.empty(2), generator=torch.manual_seed(0)), torch.ones(2)
        x._grad = y
        print(x.add_(2, y).sub_(0.5, y).addcmul_(3, y, x).addcdiv_(2, y, x), torch.tanh_(x), x.grad, x.dtype)
        print(torch.sparse.FloatTensor(torch.tensor([[0], [1]]), torch.ones(1).float(), (2, 2)).to_dense())
        print(nn.ModuleList([nn.ReLU(), nn.ReLU(), nn.Tanh()]), len(iter(torch.utils.data.DataLoader(range(5), 2))))
        print(torch.get_num_threads(), torch.cuda.max_memory_allocated())
    """
    assert launch(code).stdout == launch(code, launcher=()).stdout


def test_inference_mode_says_when_it_is_on(launch):
    launch("""
        from concurrent.futures import ThreadPoolExecutor
        import torch

        is_on = torch.is_inference_mode_enabled
        captured = torch.capture(is_on)
        with torch.no_grad():
            assert not is_on() and not captured()
        with torch.inference_mode():
            assert is_on() and captured() and torch.enable_grad()(is_on)() and not torch.inference_mode(False)(is_on)()
            assert is_on() and not ThreadPoolExecutor().submit(is_on).result()
        assert torch.inference_mode()(is_on)() and not is_on()
    """)


def test_no_other_dropout_is_a_dropout(launch):
    launch("""
        import torch
        from torch import nn

        for kind in (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout):
            assert not isinstance(kind(), nn.Dropout)
        assert isinstance(nn.TransformerEncoderLayer(4, 1).dropout, nn.Dropout)
        assert nn.Dropout2d(1.0)(torch.ones(1, 2, 1, 1)).sum() == 0
    """)


def test_a_short_list_of_indices_is_a_tuple(launch):
    launch("""
        import torch

        x = torch.arange(6).view(2, 3)
        assert x[[torch.tensor([0, 1]), [2, 0]]].tolist() == [2, 3] and x[[slice(None), 1]].tolist() == [1, 4]
        assert x[[1, 0]].shape == (2, 3) and x[[[0]] * 32].shape == (32, 1, 3)
        x[[[0, 1], [0, 1]]] = 9
        assert x.tolist() == [[9, 1, 2], [3, 9, 5]]
    """)
