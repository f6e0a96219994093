"""What a release wrote still opens, and goes on to the numbers that the release gave.

Pickles name our internal modules, classes and attributes, so moving one needs a migration.
"""

import io
import json
import os
import pickle
import pkgutil
import tarfile
from collections import defaultdict
from pathlib import Path

import pytest
from devices.test_distributed import LOOPBACK
from kept_objects import CASES, outcome, parts_of

import microtorch as mt

with tarfile.open(Path(__file__).parents[1] / "fixtures" / "release-0.1.0.tar.xz") as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}
PICKLES, CHECKPOINTS = (
    [name.removesuffix(suffix) for name in FILES if name.endswith(suffix)] for suffix in (".pickle", ".safetensors")
)
PARALLEL = "nn.parallel.DistributedDataParallel"


def needs_extras(name):
    if "onnx." in name:
        pytest.importorskip("onnx")


def check(name, value):
    """Float32 sums may be taken in another order on another processor. Runs are in float64, and kept to 8 digits."""
    tolerance = {"rel": 1e-7} if name.startswith("optim.") else {"rel": 1e-5, "abs": 1e-5}
    expected = [pytest.approx(x, **tolerance) if type(x) is float else x for x in json.loads(FILES[f"{name}.json"])]
    assert outcome(name, value) == expected


def check_checkpoint(name):
    value = saved = mt.load(io.BytesIO(FILES[f"{name}.safetensors"]))
    if CASES[name].saved_as == "state":
        mt.manual_seed(2)  # so that it starts from other weights
        for part, state in zip(parts_of(value := CASES[name].make()), saved, strict=True):
            part.load_state_dict(state)
    check(name, value)


@pytest.mark.parametrize("name", PICKLES)
def test_pickles(name):
    needs_extras(name)
    check(name, pickle.loads(FILES[f"{name}.pickle"]))


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name != PARALLEL])
def test_checkpoints(name):
    check_checkpoint(name)


@pytest.mark.skipif(not mt.distributed.is_available(), reason="the extra `mpi` is not installed")
def test_a_parallel_models_checkpoint(run_python):
    code = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[1])!r})
        from files import test_release_fixtures as here
        here.mt.distributed.init_process_group()
        here.check_checkpoint(here.PARALLEL)
    """
    run_python(code, {**os.environ, **LOOPBACK})


@pytest.mark.parametrize("of_onnx", [False, True])
def test_references_to_public_functions_and_classes(of_onnx):
    aliases = defaultdict(list)
    for name, text in json.loads(FILES["references.json"]).items():
        aliases[text].append(name)
    for text, names in aliases.items():
        if ("onnx." in names[0]) == of_onnx:
            needs_extras(names[0])
            assert pickle.loads(text.encode()) in map(pkgutil.resolve_name, names), names


def test_every_module_optimiser_scheduler_and_loading_class_of_the_release_is_covered():
    classes = {pkgutil.resolve_name(name) for name in json.loads(FILES["classes.json"])}
    stateful = mt.nn.Module, mt.optim.Optimizer, mt.optim.lr_scheduler.LRScheduler, mt.GradScaler
    others = "microtorch.utils.data", "microtorch.fused", "microtorch.contraction"
    covered = {name: pkgutil.resolve_name(f"microtorch.{name.split()[0]}") for name in PICKLES if "onnx." not in name}
    for cls in classes - {mt.cuda.amp.GradScaler}:  # which only gives its base other defaults
        if issubclass(cls, stateful) or cls.__module__.startswith(others):
            names = [name for name in covered if covered[name] is cls]
            assert names and (names[0] in CHECKPOINTS or not issubclass(cls, stateful)), cls
            assert any(isinstance(part, cls) for part in parts_of(pickle.loads(FILES[f"{names[0]}.pickle"]))), cls
