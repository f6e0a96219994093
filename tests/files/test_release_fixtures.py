"""What each release wrote still opens, and goes on to the numbers that the release gave.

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

FIXTURES = Path(__file__).parents[1] / "fixtures"
PARALLEL = "nn.parallel.DistributedDataParallel"


def unpacked(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


RELEASES = {path.name.removesuffix(".tar.xz"): unpacked(path) for path in sorted(FIXTURES.glob("release-*.tar.xz"))}


def written_as(suffix):
    """Each release, with the name of each case for which it wrote such a file."""
    return [(key, name.removesuffix(suffix)) for key in RELEASES for name in RELEASES[key] if name.endswith(suffix)]


def needs_extras(name):
    if "onnx." in name:
        pytest.importorskip("onnx")


def check(release, name, value):
    """Float32 sums may be taken in another order on another processor. Runs are in float64, and kept to 8 digits."""
    tolerance = {"rel": 1e-7} if name.startswith("optim.") else {"rel": 1e-5, "abs": 1e-5}
    given = json.loads(RELEASES[release][f"{name}.json"])
    assert outcome(name, value) == [pytest.approx(x, **tolerance) if type(x) is float else x for x in given]


def check_checkpoint(release, name):
    value = saved = mt.load(io.BytesIO(RELEASES[release][f"{name}.safetensors"]))
    if CASES[name].saved_as == "state":
        mt.manual_seed(2)  # so that it starts from other weights
        for part, state in zip(parts_of(value := CASES[name].make()), saved, strict=True):
            part.load_state_dict(state)
    check(release, name, value)


@pytest.mark.parametrize(("release", "name"), written_as(".pickle"))
def test_pickles(release, name):
    needs_extras(name)
    check(release, name, pickle.loads(RELEASES[release][f"{name}.pickle"]))


@pytest.mark.parametrize(("release", "name"), [each for each in written_as(".safetensors") if each[1] != PARALLEL])
def test_checkpoints(release, name):
    check_checkpoint(release, name)


@pytest.mark.skipif(not mt.distributed.is_available(), reason="the extra `mpi` is not installed")
def test_a_parallel_models_checkpoint(run_python):
    code = f"""
        import sys
        sys.path.append({str(Path(__file__).parents[1])!r})
        from files import test_release_fixtures as here
        here.mt.distributed.init_process_group()
        for release in here.RELEASES:
            here.check_checkpoint(release, here.PARALLEL)
    """
    run_python(code, {**os.environ, **LOOPBACK})


@pytest.mark.parametrize("of_onnx", [False, True])
@pytest.mark.parametrize("release", RELEASES)
def test_references_to_public_functions_and_classes(release, of_onnx):
    aliases = defaultdict(list)
    for name, text in json.loads(RELEASES[release]["references.json"]).items():
        aliases[text].append(name)
    for text, names in aliases.items():
        if ("onnx." in names[0]) == of_onnx:
            needs_extras(names[0])
            assert pickle.loads(text.encode()) in map(pkgutil.resolve_name, names), names


def classes_in(cases):
    """The class of everything that these cases' pickles would hold. A class of their own stands for its base."""
    found = set()

    class Collecting(pickle.Pickler):
        def reducer_override(self, value):
            found.update(type(value).__bases__ if type(value).__module__ == "kept_objects" else [type(value)])
            return NotImplemented

    for case in cases:
        Collecting(io.BytesIO()).dump(case.make())
    return found


def test_the_next_release_will_write_every_public_kind_that_users_keep():
    names = [line.partition("(")[0] for line in (FIXTURES / "public_names.txt").read_text().splitlines()]
    public = [pkgutil.resolve_name(name) for name in names if "onnx." not in name and PARALLEL not in name]
    classes = {x for x in public if isinstance(x, type) and not issubclass(x, property)}
    classes -= {mt.cuda.amp.GradScaler, mt.distributions.ExponentialFamily}  # neither has a state of its own
    stateful = mt.nn.Module, mt.optim.Optimizer, mt.optim.lr_scheduler.LRScheduler, mt.GradScaler
    probable = mt.distributions.Distribution, mt.distributions.Transform, mt.distributions.constraints.Constraint
    kept = *stateful, *probable, mt.Tensor, mt.UntypedStorage, mt.nn.utils.prune.BasePruningMethod
    homes = "microtorch.utils.data", "microtorch.fused", "microtorch.contraction"
    cases = [case for name, case in CASES.items() if "onnx." not in name and name != PARALLEL]
    assert {x for x in classes if issubclass(x, kept) or x.__module__.startswith(homes)} - classes_in(cases) == set()
    with_checkpoints = classes_in(case for case in cases if case.saved_as)
    assert {x for x in classes if issubclass(x, stateful)} - with_checkpoints == set()
