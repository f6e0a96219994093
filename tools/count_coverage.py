"""Count how much of PyTorch microtorch has, and print what is missing. It needs `torch` and `expecttest`.

With no arguments, count the documented names of each namespace, and the OpInfo operators that are present. With
`--check`, also compare those operators with PyTorch's on its own samples, in value and gradient, as the tests do.
"""

import argparse
import inspect
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np
import torch

import microtorch

NAMESPACES = """
nn nn.functional nn.init nn.utils optim optim.lr_scheduler linalg fft special distributions func autograd.functional
utils.data
"""
# These operators cannot be compared by value, or are no part of PyTorch's documented interface.
RANDOM = """
bernoulli cauchy exponential geometric log_normal multinomial normal pca_lowrank rand_like randint randint_like randn
randn_like svd_lowrank uniform nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d
nn.functional.dropout3d nn.functional.feature_alpha_dropout nn.functional.rrelu
"""
INTERNAL = re.compile(r"_[a-z]|torch\.|native_|jiterator_|grid_sampler_|.*_backward$|(slice|constant_pad_nd)$")
# The vectors that these return are fixed only up to their signs, which each sample has a function to remove.
UP_TO_SIGNS = {"linalg.eig", "linalg.eigh", "linalg.svd", "svd"}
DTYPES = ("float64", "complex128", "int64", "float32")  # an operator is compared in the first that it takes


def find(name: str) -> Any:
    """Our function, method or class of this dotted name, or None."""
    for root in (microtorch, microtorch.Tensor):
        with suppress(AttributeError):
            found = attrgetter(name.replace("__rdiv__", "__rtruediv__"))(root)
            if not isinstance(found, microtorch.dtype):  # `float` and its kin are methods too
                return found
    return None


def documented_names(namespace: str) -> Iterator[str]:
    """PyTorch's own functions and classes there that have a docstring and are not deprecated."""
    module = import_module(f"torch.{namespace}")
    for name in getattr(module, "__all__", dir(module)):
        value = getattr(module, name)
        is_own = callable(value) and (getattr(value, "__module__", None) or "").startswith("torch")
        if is_own and name[0] != "_" and value.__doc__ and "eprecated" not in value.__doc__.strip()[:200]:
            yield name


def operators() -> dict[str, list[Any]]:
    """The OpInfos of each operator that can be compared by value, one for each of its variants."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    found = defaultdict(list)
    for info in op_db:
        if info.name in RANDOM.split() or INTERNAL.match(info.name) or info.has_nondeterministic_output:
            continue
        if info.supported_dtypes("cpu"):
            found[info.name].append(info)
    return dict(found)


def translate(value: Any, leaves: dict[int, tuple[Any, Any]]) -> Any:
    """A sample's argument for microtorch. `leaves` gathers the pairs of tensors, PyTorch's and ours."""
    if isinstance(value, torch.Tensor):
        if id(value) not in leaves:
            leaves[id(value)] = value, twin_of(value.detach()).requires_grad_(value.requires_grad)
        return leaves[id(value)][1]
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return getattr(microtorch, str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, torch.nn.Module):  # a distance or an activation, whose settings are plain attributes
        twin = getattr(microtorch.nn, type(value).__name__)()
        vars(twin).update({key: item for key, item in vars(value).items() if not key.startswith("_")})
        return twin
    if isinstance(value, dict):
        return {key: translate(item, leaves) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(translate(item, leaves) for item in value)
    if isinstance(value, FunctionType):  # a wrapper from the tests, which now finds microtorch under the name `torch`
        names = {**value.__globals__, "torch": microtorch, "wrapper_set_seed": lambda op, *a, **k: op(*a, **k)}
        return FunctionType(value.__code__, names, None, value.__defaults__, value.__closure__)
    return value


def twin_of(tensor: torch.Tensor) -> microtorch.Tensor:
    """The same values with the same strides, in a copy of all of the memory that the tensor is a view of."""
    if tensor.layout is torch.sparse_coo:
        return microtorch.sparse_coo_tensor(twin_of(tensor._indices()), twin_of(tensor._values()), tensor.shape)
    if tensor.layout is torch.sparse_csr:
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        return microtorch.sparse_csr_tensor(*map(twin_of, parts), tensor.shape)
    if tensor.dtype is torch.bfloat16:  # which NumPy lacks
        return twin_of(tensor.float()).bfloat16()
    tensor = tensor.resolve_conj().resolve_neg()
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).numpy().copy()
    return microtorch.from_numpy(memory).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def flattened(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [each for part in result for each in flattened(part)]
    return [result.to_dense() if "sparse" in str(getattr(result, "layout", "")) else result]


def assert_same(got: Any, wanted: Any, operands: list[Any]) -> None:
    """To 9 digits, or to 5 where the result or one of the operands has only single precision."""
    assert str(getattr(got, "dtype", "")).split(".")[-1] == str(getattr(wanted, "dtype", "")).split(".")[-1], "dtype"
    if getattr(wanted, "dtype", None) is torch.bfloat16:
        got, wanted = got.double(), wanted.double()
    got, wanted = (x.numpy(force=True) if hasattr(x, "numpy") else np.asarray(x) for x in (got, wanted))
    if wanted.dtype == object:
        assert got == wanted
    else:
        is_single = wanted.dtype in (np.float32, np.complex64) or any(x.dtype is torch.float32 for x in operands)
        tolerance = 1e-5 if is_single else 1e-9
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


def compare(info: Any, sample: Any) -> None:
    """Raise unless our operator gives PyTorch's values and gradients on this sample."""
    if "dropout_p" in sample.kwargs:  # random streams are our own
        sample.kwargs["dropout_p"] = 0.0
    if "multi_head_attention" in info.name:  # whose `dropout_p` is positional
        sample.kwargs["training"] = False
    if "fractional_max_pool" in info.name:
        planes = sample.input.shape[: -(rank := int(info.name[-2]))]
        sample.kwargs["_random_samples"] = torch.rand((1, *planes, rank)[-3:], dtype=sample.input.dtype)
    leaves: dict[int, tuple[Any, Any]] = {}
    args, kwargs = translate([(sample.input, *sample.args), sample.kwargs], leaves)
    is_wrapper = inspect.isfunction(info.op) and info.op.__module__.startswith("torch.testing")
    ours = (translate(info.op, {}) if is_wrapper else find(info.name))(*args, **kwargs)
    theirs = info.op(sample.input, *sample.args, **sample.kwargs)
    if info.name in UP_TO_SIGNS:
        ours, theirs = translate(sample.output_process_fn_grad, {})(ours), sample.output_process_fn_grad(theirs)
    operands = [tensor for tensor, _ in leaves.values()]
    pairs = list(zip(flattened(ours), flattened(theirs), strict=True))
    for got, wanted in pairs:
        assert_same(got, wanted, operands)
    outputs = [pair for pair in pairs if getattr(pair[1], "requires_grad", False)]
    inputs = [pair for pair in leaves.values() if pair[0].requires_grad]
    if outputs and inputs:
        seeds = [torch.randn_like(wanted) for _, wanted in outputs]
        expected = torch.autograd.grad([y for _, y in outputs], [x for x, _ in inputs], seeds, materialize_grads=True)
        seeds = translate(seeds, {})
        found = microtorch.autograd.grad([y for y, _ in outputs], [x for _, x in inputs], seeds, materialize_grads=True)
        for got, wanted in zip(flattened(found), flattened(expected), strict=True):
            assert_same(got, wanted, operands)


def brief(sample: Any) -> str:
    return re.sub(
        r"""SampleInput|, device="cpu"|, broadcasts_input=.*|torch\.|size=|dtype=(?=torch)""", "", sample.summary()
    )


def check(infos: Iterable[Any], dtypes: Iterable[str] = DTYPES) -> tuple[int, list[str]]:
    """How many samples an operator has, and a line for each on which we differ."""
    count, failures = 0, []
    for info in infos:
        for dtype in [each for name in dtypes if (each := getattr(torch, name)) in info.supported_dtypes("cpu")][:1]:
            torch.manual_seed(0)
            tracked = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            with warnings.catch_warnings(action="ignore"):
                for sample in info.sample_inputs("cpu", dtype, requires_grad=tracked):
                    count += 1
                    try:
                        compare(info, sample)
                    except Exception as error:
                        failures.append(" ".join(f"{info.variant_test_name} {brief(sample)}: {error!r}".split()))
    return count, failures


def report(title: str, total: int, missing: list[str]) -> None:
    print(f"{title}: {total - len(missing)} of {total} ({1 - len(missing) / max(total, 1):.1%})")
    print(
        textwrap.fill(" ".join(missing), 120, initial_indent="    ", subsequent_indent="    "), end="\n" * bool(missing)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", nargs="?", const=".*", metavar="PATTERN", help="the operators to compare, or all")
    parser.add_argument("--dtype", help="compare in this dtype")
    parser.add_argument("--show", type=int, default=3, help="how many of an operator's failures to print")
    options = parser.parse_args()
    if options.check is None:
        names = {space: list(documented_names(space)) for space in NAMESPACES.split()}
        missing = {space: [name for name in names[space] if find(f"{space}.{name}") is None] for space in names}
        for space in names:
            report(space, len(names[space]), missing[space])
        total, lacking = (sum(map(len, each.values())) for each in (names, missing))
        print(f"Documented names: {total - lacking} of {total} ({1 - lacking / total:.1%})\n")
    chosen = {name: infos for name, infos in operators().items() if re.fullmatch(options.check or ".*", name)}
    absent = sorted(name for name in chosen if find(name) is None)
    report("OpInfo operators that are present", len(chosen), absent)
    if options.check:
        samples, differing = 0, []
        for name in sorted(chosen.keys() - absent):
            count, failures = check(chosen[name], [options.dtype] if options.dtype else DTYPES)
            samples += 0 if failures else count
            if failures:
                differing.append(name)
                print(
                    f"{name}: {len(failures)} of {count} differ",
                    *[f"    {x:.600}" for x in failures[: options.show]],
                    sep="\n",
                )
        report(f"Operators that agree on every sample, {samples} in all", len(chosen), absent + differing)


if __name__ == "__main__":
    main()
