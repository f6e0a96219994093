"""Every row of the op table, checked for values, dtypes, layouts, gradients and errors."""

import inspect
import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from table import all_rows
from table.row import HALVES, substitute, x

import microtorch
from microtorch.autograd import gradcheck, gradgradcheck

ROWS = all_rows()
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "complex64": 1e-5}  # of the largest value
WITHOUT_A_ROW = {
    **dict.fromkeys(
        ["bernoulli", "binomial", "multinomial", "normal", "poisson", "rand_like", "randint_like", "randn_like"],
        "no reference can give its random values, so test_random.py checks their distribution",
    ),
    "set_rng_state": "it returns nothing, and its tensor is a generator's state",
}
RESHAPED_IN_PLACE = {"squeeze", "unsqueeze", "swapaxes"}  # only their in-place forms change the first operand's shape
OTHER_DTYPE_UNDER_AUTOCAST = {
    **dict.fromkeys(["nn.RNN", "nn.GRU", "nn.LSTM"], "ours run in float32; PyTorch's dtype varies with its kernel"),
    "linalg.pinv": "all of ours runs in float32, but PyTorch lowers the product that ends it",
    "nn.functional.l1_loss": "every loss is float32, but PyTorch's weighted form of this one escapes its autocast",
    "nn.functional.local_response_norm": "it keeps its dtype; PyTorch's does for three dimensions and not for more",
    "nn.functional.max_pool3d_with_indices": "it is float32 like max_pool3d, but PyTorch's escapes its autocast",
}


def rows(condition=lambda row: True):
    return pytest.mark.parametrize("row", [row for row in ROWS if condition(row)], ids=str)


def arguments(sample, dtype, make):
    """`make(array, takes_gradient)` for each operand. The values are the same at every call."""
    rng = np.random.default_rng(0)
    return substitute(
        sample, lambda v: make(v.draw(rng, np.dtype(dtype)), v.grad) if isinstance(v, x) else make(v, False)
    )


def precise(array, _=None):
    return (
        array.astype(np.float64)
        if array.dtype.name in ("float32", *HALVES)
        else array.astype(np.complex128)
        if array.dtype.kind == "c"
        else array
    )


def on(device, track=False):
    return lambda array, grad: microtorch.tensor(array, device=device, requires_grad=track and grad)


def parts(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def as_arrays(result):
    return [np.asarray(part.numpy(force=True) if hasattr(part, "numpy") else part) for part in parts(result)]


def assert_matches(result, expected, dtype, sample):
    for got, wanted in zip(as_arrays(result), as_arrays(expected), strict=True):
        assert got.shape == wanted.shape, sample
        tolerance = max(TOLERANCE.get(dtype, 1e-11), TOLERANCE.get(got.dtype.name, 0))
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(precise(got), precise(wanted), 0, tolerance * scale, err_msg=str(sample))


def run(function, sample, dtype, make):
    args, kwargs = arguments(sample, dtype, make)
    return function(*args, **kwargs)


@rows()
def test_values_match_the_reference_in_every_dtype(row, device):
    for dtype in row.dtypes:
        for sample in row.samples:
            result = run(row.bind(microtorch), sample, dtype, on(device))
            assert_matches(result, run(row.reference, sample, dtype, precise), dtype, (dtype, sample))
            assert all(part.device.type == device for part in parts(result) if hasattr(part, "device"))


@rows()
def test_strides_do_not_matter_and_inputs_are_not_written(row):
    def scattered(array, _):
        reverse = (*[slice(None, None, -2)] * array.ndim, ...)
        view = np.zeros([2 * n for n in array.shape], array.dtype, order="F")[reverse]
        view[...] = array
        view.flags.writeable = False
        return microtorch.from_numpy(view)

    for sample in row.samples:
        expected = run(row.reference, sample, row.dtypes[0], precise)
        assert_matches(run(row.bind(microtorch), sample, row.dtypes[0], scattered), expected, row.dtypes[0], sample)


def drawn_operands(sample):
    found = []
    substitute(sample, found.append)
    return [operand for operand in found if isinstance(operand, x)]


def differentiable_samples(row):
    samples = [sample for sample in row.samples if any(operand.grad for operand in drawn_operands(sample))]
    assert samples, "a row with an order above 0 needs a sample that takes gradients"
    return samples


def of_variables(row, sample, dtype, device):
    """The op as a function of the operands that take gradients, and those operands."""
    variables = []

    def function(*values):
        remaining = iter(values)
        return run(
            row.bind(microtorch),
            sample,
            dtype,
            lambda array, grad: next(remaining) if grad else on(device)(array, False),
        )

    arguments(sample, dtype, lambda array, grad: variables.append(on(device, True)(array, True)) if grad else None)
    return function, variables


@rows(lambda row: row.order and {"float64", "complex128"} & {*row.dtypes})
def test_gradients_match_finite_differences(row, device):
    for dtype in sorted({"float64", "complex128"} & {*row.dtypes}):
        for sample in differentiable_samples(row):
            function, variables = of_variables(row, sample, dtype, device)
            for check in (gradcheck, gradgradcheck)[: row.order]:
                assert check(function, variables), (dtype, sample)


@rows(lambda row: row.order and {"float64", "float32"} <= {*row.dtypes})
def test_narrow_gradients_match_double_ones(row, device):
    for dtype in sorted({"float32", *HALVES} & {*row.dtypes}):
        for sample in differentiable_samples(row):
            function, narrow = of_variables(row, sample, dtype, device)
            wide_function, _ = of_variables(row, sample, "float64", device)
            wide = [variable.detach().double().requires_grad_() for variable in narrow]
            found = gradients(microtorch, function(*narrow), narrow)
            assert [grad.dtype for grad in found] == [variable.dtype for variable in narrow]
            assert_matches(found, gradients(microtorch, wide_function(*wide), wide), dtype, (dtype, sample))


def gradients(library, result, variables):
    outputs = [part for part in parts(result) if getattr(part, "requires_grad", False)]
    seeds = [np.cos(np.arange(output.numel())).reshape(output.shape).round(1) for output in outputs]
    seeds = [library.tensor(seed).to(output.device, output.dtype) for seed, output in zip(seeds, outputs)]
    return library.autograd.grad(outputs, variables, seeds, materialize_grads=True)


@rows(lambda row: row.in_pytorch)
def test_values_dtypes_and_gradients_match_pytorch(row, torch):
    for dtype in [name for name in row.dtypes if name not in HALVES]:
        for sample in row.samples:
            found = []
            for library in (microtorch, torch):
                variables = []

                def make(array, grad, library=library, variables=variables):
                    tensor = library.tensor(array, requires_grad=grad and row.order > 0 and array.dtype.kind in "fc")
                    variables += [tensor] * tensor.requires_grad
                    return tensor

                result = run(row.bind(library), sample, dtype, make)
                found.append([*parts(result), *(gradients(library, result, variables) if variables else ())])
            assert [a.dtype for a in as_arrays(found[0])] == [a.dtype for a in as_arrays(found[1])], (dtype, sample)
            assert_matches(*found, dtype, (dtype, sample))


def dtypes_under_autocast(row, library, sample, narrowed):
    """The results' dtypes, where `narrowed` says which of the drawn operands are bfloat16 and not float32."""
    rng, flags = np.random.default_rng(0), iter(narrowed)

    def make(operand):
        if not isinstance(operand, x):
            return library.tensor(operand)
        tensor = library.tensor(operand.draw(rng, np.dtype("float32")))
        return tensor.bfloat16() if next(flags) else tensor

    args, kwargs = substitute(sample, make)
    with library.autocast("cpu"):
        result = row.bind(library)(*args, **kwargs)
    return [str(getattr(part, "dtype", type(part))).split(".")[-1] for part in parts(result)]


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch warns of slow paths for mixed dtypes
@rows(lambda row: row.in_pytorch and {"float64", "float32"} & {*row.dtypes})
def test_autocast_takes_what_pytorchs_takes_and_gives_its_dtypes(row, torch):
    compared, differing = 0, []
    for sample in row.samples:
        for narrowed in itertools.product((False, True), repeat=len(drawn_operands(sample))):
            try:
                expected = dtypes_under_autocast(row, torch, sample, narrowed)
            except RuntimeError:  # where PyTorch refuses a mixture, we may take it or not
                continue
            compared += 1
            if (found := dtypes_under_autocast(row, microtorch, sample, narrowed)) != expected:
                differing.append((sample, narrowed, found, expected))
    assert compared
    assert bool(differing) == (row.name in OTHER_DTYPE_UNDER_AUTOCAST), differing


@rows(lambda row: row.function is None and hasattr(microtorch.Tensor, f"{row.name}_"))
def test_in_place_forms_give_the_same_values_and_gradients(row, device):
    dtype, compared = row.dtypes[0], 0
    for sample in row.samples:
        (first, *rest), kwargs = arguments(sample, dtype, on(device, row.order > 0))
        expected = row.bind(microtorch)(first, *rest, **kwargs)
        if not isinstance(first, microtorch.Tensor) or not microtorch.can_cast(expected.dtype, first.dtype):
            continue
        if expected.shape != first.shape and row.name not in RESHAPED_IN_PLACE:
            continue
        compared, expected = compared + 1, expected.to(first.dtype)
        changed = first.clone()
        assert getattr(changed, f"{row.name}_")(*rest, **kwargs) is changed
        assert_matches(changed, expected, dtype, sample)
        if first.requires_grad:
            assert_matches(gradients(microtorch, changed, first), gradients(microtorch, expected, first), dtype, sample)
        with microtorch.no_grad():
            assert_matches(getattr(first.clone(), f"{row.name}_")(*rest, **kwargs), expected, dtype, sample)
    assert compared, "no sample's result fits its first operand"


@rows(lambda row: row.bad)
def test_bad_input_is_refused_with_its_values(row, device):
    for sample, kind, pattern in row.bad:
        with pytest.raises(kind, match=pattern):
            run(row.bind(microtorch), sample, "float64", on(device))
            microtorch.zeros((), device=device).item()  # a GPU reports bad values when it is next waited for


@rows(lambda row: row.bad and row.in_pytorch)
def test_pytorch_raises_the_same_type(row, torch):
    for sample, kind, _ in row.bad:
        with pytest.raises(kind):
            run(row.bind(torch), sample, "float64", lambda array, _: torch.tensor(array))


def test_every_op_has_a_row():
    """An op is a public function whose first argument is a tensor."""
    named = {row.name for row in ROWS}
    tabled = {id(row.bind(microtorch)) for row in ROWS if row.function is None}
    missing = [
        prefix + name
        for prefix, module in (("", microtorch), ("nn.functional.", microtorch.nn.functional))
        for name in dir(module)
        if inspect.isroutine(function := getattr(module, name, None))
        and function.__module__.startswith(("microtorch.ops", "microtorch.nn"))
        and "Tensor" in str(function.__annotations__.get(next(iter(inspect.signature(function).parameters), "")))
        and prefix + name not in named
        and id(function) not in tabled
    ]
    assert sorted(missing) == sorted(WITHOUT_A_ROW)


def test_the_method_stub_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "write_method_stub.py"))
    assert tool["STUB"].read_text() == tool["stub"](), "run `make stubs`"
