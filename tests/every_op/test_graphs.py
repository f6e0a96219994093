"""Every row of the op table under `compile` and `capture`, forward and backward, on new values at every call."""

import warnings

import numpy as np
import pytest
from table.row import substitute, x

import microtorch
from every_op.test_ops import assert_matches, gradients, parts, rows

CALLS = 4  # one to learn the forms, one to see the graph, one to plan it, and one to run that plan again
READS_VALUES = "allclose equal is_nonzero"  # they return a bool


def operands_and_function(row, sample, device):
    """What makes the operands for a seed, and the op with its gradients as a function of those."""
    dtype, templates = np.dtype("float32" if "float32" in row.dtypes else row.dtypes[0]), []
    substitute(sample, templates.append)

    def operands(seed):
        rng, learns = np.random.default_rng(seed), row.order > 0 and dtype.kind in "fc"
        return [
            microtorch.tensor(each.draw(rng, dtype), device=device, requires_grad=learns and each.grad)
            if isinstance(each, x)
            else microtorch.tensor(each, device=device)
            for each in templates
        ]

    def function(*values):
        remaining, variables = iter(values), [each for each in values if each.requires_grad]
        args, kwargs = substitute(sample, lambda _: next(remaining))
        result = row.bind(microtorch)(*args, **kwargs)
        results = [part for part in parts(result) if isinstance(part, microtorch.Tensor)]
        return [*results, *(gradients(microtorch, result, variables) if variables else ())]

    return operands, function, dtype.name


def compare(row, wrap, device):
    for sample in row.samples:
        operands, function, dtype = operands_and_function(row, sample, device)
        wrapped = wrap(function)
        for seed in range(CALLS):
            microtorch.manual_seed(seed)
            found = wrapped(*operands(seed))
            microtorch.manual_seed(seed)
            expected = function(*operands(seed))
            assert [each.dtype for each in found] == [each.dtype for each in expected], sample
            assert_matches(found, expected, dtype, sample)
            del found


@rows()
def test_compile_gives_eager_results(row):
    compare(row, microtorch.compile, "cpu")


@rows()
def test_capture_gives_eager_results(row, device):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "capture")
        if str(row) not in READS_VALUES.split():
            return compare(row, microtorch.capture, device)
        with pytest.raises(RuntimeError, match=r"capture: .*(reads values|depends on values)"):
            compare(row, microtorch.capture, device)
