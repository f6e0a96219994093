"""Real MPI processes, on this host alone."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import microtorch as mt
from devices import ranks
from microtorch.utils.data import DistributedSampler

LOOPBACK = {"FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo", "UCX_TLS": "self,sm"}


@pytest.fixture
def launch():
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if not (mpiexec and mt.distributed.is_available()):
        pytest.skip("the extra `mpi` is not installed")

    def run(count, *arguments, **variables):
        environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "", **variables}
        launcher = [mpiexec, "-localhost", "127.0.0.1", "-n", str(count)] if count else []
        command = [*launcher, sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, env=environment, stdout=-1, stderr=subprocess.STDOUT, text=True) as job:
            try:
                return job.communicate(timeout=120)[0], job.returncode
            finally:
                job.terminate()  # which mpiexec passes on to the ranks

    return run


def test_ranks_give_the_weights_of_one_process_and_resume_at_any_size(launch, device, tmp_path):
    model, optimiser = ranks.build(0)
    for epoch, count in enumerate([2, 4, None]):
        output, code = launch(count, ranks.__file__, "session", tmp_path / "run", epoch, device)
        assert code == 0, output
        ranks.train(model, optimiser, [epoch])
        found = mt.load(tmp_path / "run", "cpu")[0]
        for name, expected in model.state_dict().items():
            np.testing.assert_allclose(found[name].numpy(), expected.numpy(), rtol=1e-11, atol=1e-13, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "messages"),
    [
        ("exception", ["Rank 1 of 2 failed", "KeyError: 'lost'"]),
        ("kill", ["signal 9"]),
        ("exit", ["had enough", "rank 1 has exited"]),
        ("strays", ["different collective"]),
        ("sizes", ["different collective"]),
        ("stalls", ["timed out"]),
    ],
)
def test_a_fault_on_one_rank_ends_the_job(kind, messages, launch):
    output, code = launch(2, ranks.__file__, "fault", kind)
    assert code != 0 and all(message in output for message in messages), output


def test_another_launcher_is_refused(launch):
    output, code = launch(None, "-c", "import microtorch; microtorch.distributed.init_process_group()", WORLD_SIZE="2")
    assert code != 0 and "WORLD_SIZE is 2, but MPI makes this rank 0 of 1" in output


def test_the_example(launch, tmp_path):
    pytest.importorskip("tqdm")
    labels = np.arange(256, dtype=np.uint8) % 2
    images = np.random.default_rng(0).integers(100, size=(256, 8, 8), dtype=np.uint8) + 150 * labels[:, None, None]
    for part in "train", "t10k":
        for kind, array in ("images", images), ("labels", labels):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (tmp_path / f"{part}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())
    script = Path(__file__).parents[2] / "examples" / "train_distributed.py"
    output, code = launch(2, script, "--data", tmp_path, "--batch-size", 16, "--checkpoint", tmp_path / "run")
    assert code == 0 and output.endswith("test accuracy 1.0000\n"), output
    assert mt.load(tmp_path / "run")["epoch"] == 3


def test_nothing_works_before_init():
    with pytest.raises(ValueError, match="init_process_group"):
        mt.distributed.get_rank()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("length", "size"), [(10, 4), (8, 2), (2, 5), (0, 2)])
def test_the_sampler_shares_as_pytorch_does(length, size, drop_last, torch):
    for rank in range(size):
        arguments = range(length), size, rank, False, 0, drop_last
        assert list(DistributedSampler(*arguments)) == list(torch.utils.data.DistributedSampler(*arguments))


def test_shuffled_shares_cover_the_data_anew_each_epoch():
    samplers, orders = [DistributedSampler(range(30), 3, rank) for rank in range(3)], []
    for epoch in 0, 1, 0:
        for sampler in samplers:
            sampler.set_epoch(epoch)
        orders.append([index for sampler in samplers for index in sampler])
    assert orders[0] == orders[2] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == list(range(30))
