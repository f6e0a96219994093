"""Recurrent layers and attention on the CPU's kernels."""

from microtorch._kernels.jobs import Job
from microtorch._kernels.sequences import attention, recurrent
from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sequences import Unrolling
from microtorch.backends.cpu.staging import Staging


def run_steps_backward(
    run: Unrolling, weight: Array, gates: Array, previous: Array, extra: Array, grad: Array, hidden: Array, cell: Array
) -> Job | None:
    staging = Staging()
    grad = None if grad is None else staging.contiguous(grad)
    return staging.then(recurrent.run_steps_backward(run, weight, gates, previous, extra, grad, hidden, cell))


attend, attend_backward, run_steps = attention.attend, attention.attend_backward, recurrent.run_steps
