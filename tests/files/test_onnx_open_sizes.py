"""Whatever Python does with an open size, the exported graph is right at every size, or there is no graph."""

import math
import threading

import numpy as np
import pytest

import microtorch
from microtorch import nn
from microtorch.nn import functional

pytest.importorskip("onnx", reason="the onnx extra is not installed")
runtime = pytest.importorskip("onnxruntime")


class Sized(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, x.shape[1])


def export(function, axes=(1,)):
    return microtorch.onnx.export(Sized(function), microtorch.randn(2, 12, 3), dynamic_axes={"input": list(axes)})


def checked(x, n):
    assert x.size(1) <= 100_000
    if n > 64:
        raise ValueError("too long")
    return x.reshape(-1, n * 3)


TABLE = microtorch.arange(192.0).view(64, 3)
HIDDEN_CHANGES = {
    "pad to a multiple": lambda x, n: functional.pad(x, (0, 0, 0, -n % 16)).view(2, -1, 16, 3).sum(2),
    "pad by ceil": lambda x, n: functional.pad(x, (0, 0, 0, math.ceil(n / 512) * 512 - n)),
    "pad by bits": lambda x, n: functional.pad(x, (0, 0, 0, ((n + 255) & ~255) - n)),
    "min": lambda x, n: x[:, : min(n, 32)],
    "min the other way": lambda x, n: x[:, : min(32, n)],
    "min that no value shows": lambda x, n: x[:, : min(n, 5000)].amax(1),
    "min too far to try": lambda x, n: x[:, : min(n, 10**9)],
    "min of int": lambda x, n: x[:, : min(int(n), 5000)],
    "min of float": lambda x, n: x * min(float(n) / 5000 // 1, 1),
    "min of len": lambda x, n: x[:, : min(len(x[0]), 5000)],
    "min of size": lambda x, n: x[:, : min(x.detach().size(1), 5000)],
    "min of numel": lambda x, n: x.flatten()[: min(x.numel(), 5000)],
    "min of a new tensor's size": lambda x, n: x[:, : min(microtorch.arange(n).shape[0], 5000)],
    "min of a later size": lambda x, n: x[:, : min(microtorch.cat([x, x], 1).shape[1], 5000) // 2],
    "NumPy's minimum": lambda x, n: x[:, : np.minimum(n, 5000)],
    "NumPy's min": lambda x, n: x[:, : np.min([n, 40])],
    "max": lambda x, n: x[:, max(0, n - 700) :],
    "max below the example": lambda x, n: x / max(n, 3),
    "one size": lambda x, n: x * 2 if n == 777 else x,
    "one small size": lambda x, n: x * 2 if n == 2 else x,
    "one shape": lambda x, n: x * 2 if x.shape == (2, 777, 3) else x,
    "a band": lambda x, n: x * (2 if 300 < n < 303 else 3),
    "a branch in a branch": lambda x, n: x * (2 if n > 50 and n % 97 == 0 else 3),
    "a branch that fails at first": lambda x, n: x.view(2, -1, 48) if n > 32 else x,
    "truth": lambda x, n: x * (2 if n % 1000 else 3),
    "a float on the left": lambda x, n: x * (2 if 0.001 * n > 1.0 else 3),
    "floor division": lambda x, n: x + n // 1000,
    "remainder": lambda x, n: x + n % 1000,
    "divmod": lambda x, n: x + divmod(n, 1000)[0],
    "round": lambda x, n: x + round(n / 1000),
    "logarithm": lambda x, n: x + int(math.log(n + 1000, 1000)),
    "bit_length": lambda x, n: x + (n + 1024).bit_length(),
    "range": lambda x, n: sum(x[:, i : i + 1000].amax(1) for i in range(0, n, 1000)),
    "a repeated list": lambda x, n: microtorch.cat([x] * (n // 1000 + 1)),
    "a set": lambda x, n: x * (2 if n in {777, 778} else 3),
    "an index": lambda x, n: x * [2, 3][n // 1000],
    "a slice's end": lambda x, n: x[:, :1000].sum(1) / x[:, :1000].shape[1],
    "a slice's start": lambda x, n: x[:, -1000:].flatten(1),
    "a slice's step": lambda x, n: x[:, ::1000].flatten(1),
    "split": lambda x, n: microtorch.stack([part.amax(1) for part in x.split(1000, 1)]),
    "arange's step": lambda x, n: x[:, microtorch.arange(0, n, 1000)],
    "a stride": lambda x, n: functional.max_pool1d(x.mT, 2, 1000).flatten(1),
    "a branch on a strided size": lambda x, n: x * (2 if functional.max_pool1d(x.mT, 2, 50).size(2) > 9 else 3),
    "squeeze": lambda x, n: x.squeeze(),
}


@pytest.mark.parametrize("name", HIDDEN_CHANGES)
def test_a_change_that_the_example_does_not_show_is_refused(name):
    export(HIDDEN_CHANGES[name], axes=())
    with pytest.raises(NotImplementedError, match="onnx.export"):
        export(HIDDEN_CHANGES[name])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * (2 if n > 100 and len(x) > 100 else 3),
        lambda x, n: x * (2 if len(x) == 1 and n > 100 else 3),
        lambda x, n: x * (2 if len(x) > 40 * n else 3),
    ],
)
def test_a_change_that_takes_two_axes_is_refused(function):
    with pytest.raises(NotImplementedError, match="Mul depends on the open axes"):
        export(function, axes=(0, 1))


HARMLESS = {
    "arithmetic": lambda x, n: x.reshape(len(x), 6 * n // 2) / (2 * n - 1),
    "int and len": lambda x, n: x.view(int(x.shape[0]), len(x[0]) * 3) + isinstance(n, int),
    "checks of the input": checked,
    "a table of positions": lambda x, n: x + TABLE[:n],
    "a slice that stops by itself": lambda x, n: x[:, :32] * 2,
    "a slice from the end": lambda x, n: x[:, -32:].sum(1),
    "a strided pool": lambda x, n: functional.max_pool1d(x.mT, 1, 16).relu(),
    "a shortcut for one element": lambda x, n: x.cumsum(1) if n > 1 else x,
    "a bound that always holds": lambda x, n: x[:, : max(n, 1)] if n else None,
    "equal shapes": lambda x, n: x + 1 if x.shape == x.exp().shape else None,
    "new tensors": lambda x, n: x * microtorch.arange(n)[:, None] + microtorch.ones(n, n).tril() @ x,
    "sizes as data": lambda x, n: x.clamp(max=n) + microtorch.arange(1, n + 1).view(n, 1),
    "a message": lambda x, n: x + bool(f"{n:4d} of {x.shape}"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_use_is_exported_and_right_at_every_size(name):
    session = runtime.InferenceSession(export(HARMLESS[name], axes=(0, 1)).SerializeToString())
    for n in range(1, 65):
        x = microtorch.randn(1 + n % 7, n, 3)
        np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], HARMLESS[name](x, n).numpy(), 1e-5, 1e-5)


def test_a_default_batch_that_is_bounded_is_fixed_with_a_warning():
    with pytest.warns(UserWarning, match="batch size is fixed"):
        exported = microtorch.onnx.export(Sized(lambda x, n: x[: min(len(x), 100)]), microtorch.randn(2, 3))
    assert exported.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2


def test_plans_that_were_cached_during_an_export_still_work():
    def function(x, n):
        factor = 2 if n < 21 else 3 - 1  # this has the model watched at 21 and 22, where no plan exists yet
        return microtorch.einsum("bnd,bmd,bmk->bnk", x, x, x) * factor

    export(function, axes=(0, 1))
    for n in (21, 22):
        x = microtorch.randn(5, n, 3, requires_grad=True)
        found, wanted = function(x, n), 2 * x @ x.mT @ x
        gradients = [microtorch.autograd.grad(y.sum(), x)[0] for y in (found, wanted)]
        np.testing.assert_allclose(*gradients, 1e-4, 1e-4)
    microtorch.onnx.export(Sized(lambda x, n: function(x, 1)), x, dynamic_axes={"input": [0, 1]})


def test_other_threads_and_later_code_see_plain_sizes():
    kinds, before = set(), dict(vars(microtorch.Tensor))

    def function(x, n):
        thread = threading.Thread(target=lambda: kinds.update(map(type, x.shape)))
        thread.start()
        thread.join()
        return x / int(n)

    export(function)
    assert kinds == {int} and not {"int", "float", "len"} & globals().keys()
    assert all(vars(microtorch.Tensor).get(name) is before.get(name) for name in ("shape", "_shape", "__len__"))
