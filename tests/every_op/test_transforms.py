"""Every row of the op table under vmap, against a loop, and in forward mode, against finite differences."""

import numpy as np
import pytest
from table.row import substitute, x

import microtorch
from every_op.test_ops import assert_matches, differentiable_samples, of_variables, parts, rows
from microtorch.func import jvp, vjp, vmap

BATCH = 2
REFUSALS = {  # the ops that vmap refuses for some operands, by a part of the error
    "shape cannot depend on batched values": """Tensor.__getitem__ Tensor.__setitem__ argwhere bincount masked_scatter
        masked_select nn.functional.one_hot nonzero repeat_interleave unique unique_consecutive where-indices""",
    "cannot become a Python number": "allclose equal is_nonzero",
    "which all of them share": "Tensor.__setitem__ Tensor.copy_ Tensor.mul_-view as_strided_scatter",
    "no storage of their own": "as_strided_scatter",
}


def tensors_of(result):
    return [part for part in parts(result) if isinstance(part, microtorch.Tensor)]


def batches_and_function(row, sample, dtype, device):
    """A batch of each operand, and the op as a function of one sample of each. A fixed operand's second is reversed."""
    rng, operands = np.random.default_rng(0), []
    substitute(sample, operands.append)
    arrays = [
        np.stack(
            [each.draw(rng, np.dtype(dtype)) for _ in range(BATCH)] if isinstance(each, x) else [each, np.flip(each)]
        )
        for each in operands
    ]

    def function(*values):
        remaining = iter(values)
        args, kwargs = substitute(sample, lambda _: next(remaining))
        return tensors_of(row.bind(microtorch)(*args, **kwargs))

    learns = [isinstance(each, x) and each.grad and row.order > 0 and np.dtype(dtype).kind in "fc" for each in operands]
    return [microtorch.tensor(array, device=device) for array in arrays], function, learns


def with_gradients(function, learns):
    """The function's results, and then its gradients for fixed seeds."""

    def both(*values):
        def of_variables(*variables):
            remaining = iter(variables)
            found = function(*[next(remaining) if flag else value for value, flag in zip(values, learns)])
            return [y for y in found if y.is_floating_point() or y.is_complex()], found

        outputs, pull_back, found = vjp(of_variables, *[v for v, flag in zip(values, learns) if flag], has_aux=True)
        seeds = [microtorch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in outputs]
        return [*found, *pull_back(seeds)]

    return both if any(learns) else function


def looped(function, dims):
    def loop(*values):
        found = [function(*[v if dim is None else v[i] for v, dim in zip(values, dims)]) for i in range(BATCH)]
        return [microtorch.stack(column) for column in zip(*found)]

    return loop


@rows()
def test_vmap_matches_a_loop_with_gradients_inside_and_outside(row, device):
    if device == "cuda" and row.name in ("searchsorted", "bucketize"):
        pytest.skip("reversed boundaries are not sorted, so a GPU's two ways to search need not agree")
    dtype, refusals = row.dtypes[0], set()
    expected_refusals = {why for why, names in REFUSALS.items() if {row.name, str(row)} & {*names.split()}}
    for sample in row.samples:
        batches, function, learns = batches_and_function(row, sample, dtype, device)
        places = range(len(batches))
        for mapped in {tuple(places), *[(place,) for place in places]} - {()}:
            dims = tuple(0 if place in mapped else None for place in places)
            values = [batch if dim == 0 else batch[0] for batch, dim in zip(batches, dims)]
            inside = with_gradients(function, learns)
            try:
                found = vmap(inside, dims, randomness="same")(*values)
            except RuntimeError as error:
                if not (reasons := {why for why in expected_refusals if why in str(error)}):
                    raise
                refusals |= reasons
                continue
            assert_matches(found, looped(inside, dims)(*values), dtype, (sample, dims))
            outside = vmap(function, dims, randomness="same"), looped(function, dims)
            found, expected = (with_gradients(each, learns)(*values) for each in outside)
            assert [each.dtype for each in found] == [each.dtype for each in expected]
            assert_matches(found, expected, dtype, (sample, dims))
    assert refusals == expected_refusals


@rows(lambda row: row.order and {"float64", "complex128"} & {*row.dtypes})
def test_tangents_match_finite_differences(row, device):
    for dtype in sorted({"float64", "complex128"} & {*row.dtypes}):
        for sample in differentiable_samples(row):
            function, variables = of_variables(row, sample, dtype, device)
            primals = [variable.detach() for variable in variables]
            for moved in {tuple(range(len(primals))), *[(place,) for place in range(len(primals))]}:

                def of_some(*values, moved=moved, primals=primals, function=function):
                    given = dict(zip(moved, values))
                    found = tensors_of(function(*[given.get(place, each) for place, each in enumerate(primals)]))
                    return [y for y in found if y.is_floating_point() or y.is_complex()]

                start = tuple(primals[place] for place in moved)
                steps = tuple(map(microtorch.randn_like, start))
                above, below = (of_some(*[p + h * step for p, step in zip(start, steps)]) for h in (1e-6, -1e-6))
                for tangent, high, low in zip(jvp(of_some, start, steps)[1], above, below, strict=True):
                    assert (tangent.shape, tangent.dtype) == (high.shape, high.dtype), sample
                    slope = ((high - low) / 2e-6).numpy(force=True)
                    np.testing.assert_allclose(tangent.numpy(force=True), slope, 1e-3, 1e-5, err_msg=str(sample))
