"""Data-parallel training across two "hosts": network namespaces of this one machine, joined by a rate-limited link.

It checks the weights against one process, ends a host in mid-run and resumes from the checkpoint, and sets the measured
efficiency beside the model in docs/distributed.md. It needs Linux, root, two cores and iproute2. The machine's own
interfaces and routes are left alone, and the namespaces are removed at the end.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import scaling
from products import normal
from training import labels

import microtorch as mt
import microtorch.distributed as dist

HOSTS = {address: f"microtorch-{os.getpid()}-{i}" for i, address in enumerate(["192.0.2.1", "192.0.2.2"])}
FIRST, SECOND = HOSTS.values()
LINK = "link0"
OVER_THE_LINK = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": LINK, "FI_PROVIDER": "tcp", "FI_TCP_IFACE": LINK}
STEPS, SAVED_EVERY, ENDED_AT, BATCH = 24, 5, 12, 8
TIMEOUT = 5  # seconds that a rank waits for the other


def run(command: str) -> str:
    return subprocess.check_output(command.split(), text=True)


def end(host: str) -> None:
    """Kill what runs in one of our namespaces, all of which we started."""
    for process in run(f"ip netns pids {host}").split():
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)


@contextmanager
def two_hosts() -> Iterator[None]:
    with ExitStack() as stack:
        for host in HOSTS.values():
            run(f"ip netns add {host}")
            stack.callback(run, f"ip netns delete {host}")
            stack.callback(end, host)
        run(f"ip -n {FIRST} link add {LINK} type veth peer name {LINK} netns {SECOND}")
        for address, host in HOSTS.items():
            for command in f"address add {address}/24 dev {LINK}", f"link set {LINK} up", "link set lo up":
                run(f"ip -n {host} {command}")
        yield


def limit(megabits: int) -> None:
    """In each direction. A burst is a fifth of a millisecond's worth, or one large segment."""
    bucket = f"rate {megabits}mbit burst {max(megabits * 25, 70_000)} latency 100ms"
    for host in HOSTS.values():
        run(f"tc -n {host} qdisc replace dev {LINK} root tbf {bucket}")


def bytes_sent() -> int:
    return json.loads(run(f"ip -n {SECOND} -json -stats link show {LINK}"))[0]["stats64"]["tx"]["bytes"]


def start(folder: Path, *arguments: Any) -> subprocess.Popen[str]:
    """Start a rank on each host. A script stands in for ssh, and gives each host a core of its own."""
    while not all("state UP" in run(f"ip -n {host} link show {LINK}") for host in HOSTS.values()):
        time.sleep(0.05)  # MPI passes over a link that the kernel has yet to mark as running
    cores, login = sorted(os.sched_getaffinity(0)), folder / "login"
    enter = [
        f'{address}) exec taskset -c {core} ip netns exec {host} sh -c "$*";;'
        for (address, host), core in zip(HOSTS.items(), cores)
    ]
    login.write_text(f"#!/bin/sh\nhost=$1; shift\ncase $host in {' '.join(enter)} esac\n")
    login.chmod(0o700)
    command = [
        "taskset",
        "-c",
        cores[0],
        "ip",
        "netns",
        "exec",
        FIRST,
        scaling.mpiexec(),
        "-launcher",
        "rsh",
        "-launcher-exec",
        login,
    ]
    command += ["-iface", LINK, "-hosts", ",".join(HOSTS), "-ppn", 1, sys.executable, *arguments]
    environment = os.environ | scaling.ENVIRONMENT | OVER_THE_LINK
    return subprocess.Popen(list(map(str, command)), env=environment, stdout=-1, stderr=subprocess.STDOUT, text=True)


def output_of(job: subprocess.Popen[str]) -> str:
    output = job.communicate(timeout=120)[0]
    if job.returncode:
        sys.exit(f"the job failed:\n{output}")
    return output


def train(checkpoint: Path | None) -> dict[str, Any]:
    """Train the CNN in float64: as a rank, from the checkpoint if it exists, or without one as a plain process."""
    mt.manual_seed(0)
    model = shared = scaling.make_model(mt.nn).double()
    rank, size, done = 0, 1, 0
    if checkpoint:
        dist.init_process_group(timeout=timedelta(seconds=TIMEOUT))
        rank, size, model = dist.get_rank(), dist.get_world_size(), mt.nn.SyncBatchNorm.convert_sync_batchnorm(model)
        shared = mt.nn.parallel.DistributedDataParallel(model)
    optimizer = mt.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    if checkpoint and checkpoint.exists():
        weights, state, done = mt.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step in range(done + 1, STEPS + 1):
        x, y = mt.from_numpy(normal((BATCH, 1, 28, 28), step)).double(), mt.from_numpy(labels(10, BATCH, seed=step))
        optimizer.zero_grad()
        mt.nn.functional.cross_entropy(shared(x[rank::size]), y[rank::size]).backward()
        optimizer.step()
        if checkpoint and rank == 0:
            if step % SAVED_EVERY == 0 or step == STEPS:
                mt.save([model.state_dict(), optimizer.state_dict(), step], checkpoint)
            print("step", step, flush=True)
    return model.state_dict()


def largest_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> float:
    return mt.stack([(ours[name] - x).abs().max().double() for name, x in theirs.items()]).max().item()


def check_weights(folder: Path) -> None:
    limit(1000)
    alone, before = train(None), bytes_sent()
    output_of(start(folder, __file__, "--rank-with", folder / "whole"))
    whole, carried = mt.load(folder / "whole")[0], (bytes_sent() - before) / STEPS
    apart = largest_difference(whole, alone)
    print(f"After {STEPS} steps the weights are within {apart:.0e} of one process's.")
    print(f"The second host sent {carried / 1e6:.1f} MB a step over the link.")

    job = start(folder, __file__, "--rank-with", folder / "broken")
    assert job.stdout is not None
    if f"step {ENDED_AT}\n" not in job.stdout:
        sys.exit("the job ended before its host did")
    run(f"ip -n {SECOND} link set {LINK} down")  # first, so that the host closes no connection as it goes
    end(SECOND)
    began = time.monotonic()
    gave_up = any("timed out" in line for line in job.stdout)
    print(f"That host was ended after step {ENDED_AT}, and the other gave up {time.monotonic() - began:.1f} s later.")
    end(FIRST)  # mpiexec itself would go on waiting for the lost host
    job.communicate()
    saved = mt.load(folder / "broken")[2]
    run(f"ip -n {SECOND} link set {LINK} up")
    output_of(start(folder, __file__, "--rank-with", folder / "broken"))
    resumed = largest_difference(mt.load(folder / "broken")[0], whole)
    print(f"Resumed from step {saved}, its weights differ from the unbroken run's by {resumed:g}.\n")
    if not (apart < 1e-10 and carried > 8 * parameters() and gave_up and saved < STEPS and resumed == 0):
        sys.exit("FAILED")


def parameters() -> int:
    return sum(parameter.numel() for parameter in scaling.make_model(mt.nn).parameters())


def measure(folder: Path, rates: list[int], batches: list[int], steps: int) -> None:
    """The model's `C` for two machines is the gradients' bytes over the rate. The latency is too small to count."""
    print("| Batch | Link, Mbit/s | 1 host, ms | 2 hosts, ms | Efficiency | The model's |\n|--:|--:|--:|--:|--:|--:|")
    for batch in batches:
        one = scaling.seconds_a_step("microtorch", 1, batch, steps)
        for megabits in rates:
            limit(megabits)
            job = start(
                folder, scaling.__file__, f"--batch={batch}", f"--steps={steps}", "--rank-of", "microtorch", folder
            )
            two, modelled = float(output_of(job)), one + 32 * parameters() / (megabits * 1e6)
            cells = batch, megabits, f"{1e3 * one:.1f}", f"{1e3 * two:.1f}", f"{one / two:.0%}", f"{one / modelled:.0%}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=int, nargs="*", default=[300, 1000, 10_000], help="in Mbit/s")
    parser.add_argument("--batches", type=int, nargs="*", default=[64, 256], help="of each rank")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rank-with", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_with:
        train(args.rank_with)
        return
    if sys.platform != "linux" or os.geteuid() or len(os.sched_getaffinity(0)) < 2:
        sys.exit("needs Linux, root, two cores and iproute2")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the namespaces are still removed
    with two_hosts(), tempfile.TemporaryDirectory() as folder:
        check_weights(Path(folder))
        measure(Path(folder), args.rates, args.batches, args.steps)


if __name__ == "__main__":
    main()
