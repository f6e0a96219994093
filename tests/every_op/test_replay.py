"""All of every op's work passes the seam, forward and backward, and each primitive declares its effects."""

from contextlib import suppress

import numpy as np
from table.row import substitute, x
from tapes import Diverged, watched

import microtorch
from every_op.test_ops import gradients, parts, rows


def operands_and_work(row, sample, seed):
    rng, operands = np.random.default_rng(seed), []
    dtype = np.dtype("float32" if "float32" in row.dtypes else row.dtypes[0])

    def make(operand):
        drawn = isinstance(operand, x)
        tracked = drawn and operand.grad and row.order > 0 and dtype.kind in "fc"
        operands.append(microtorch.tensor(operand.draw(rng, dtype) if drawn else operand, requires_grad=tracked))
        return operands[-1]

    args, kwargs = substitute(sample, make)

    def work():
        result, variables = row.bind(microtorch)(*args, **kwargs), [each for each in operands if each.requires_grad]
        results = [part for part in parts(result) if isinstance(part, microtorch.Tensor)]
        return [*results, *(gradients(microtorch, result, variables) if variables else ())]

    return operands, work


@rows()
def test_what_was_seen_gives_the_ops_results_on_other_values(row):
    compared = 0
    for sample in row.samples:
        (first, work), (second, other_work) = (operands_and_work(row, sample, seed) for seed in (0, 1))
        microtorch.manual_seed(0)
        tape = watched(work)
        microtorch.manual_seed(0)
        with suppress(Diverged):
            twin = tape.replay(zip(first, [each.detach().clone() for each in second]))
            microtorch.manual_seed(0)
            for found, expected in zip(map(twin, tape.result), other_work(), strict=True):
                np.testing.assert_array_equal(found.numpy(force=True), expected.numpy(force=True), str(sample))
            compared += 1
    assert compared or any(primitive.inspects for primitive, _, _ in tape.calls)
