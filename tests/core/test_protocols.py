"""A tensor as an everyday Python object, and the names that scripts use in passing, against PyTorch."""

import copy
import itertools
import math
import operator
import pickle

import numpy as np
import pytest

import microtorch
from microtorch.backends import Backend

# Each is evaluated with `t` as either library. They must give the same value, or the same type of error.
EXPRESSIONS = """
len(t.ones(3, 2)) ; len(t.tensor(1)) ; list(t.arange(6).view(3, 2)) ; list(t.tensor(1)) ; reversed(t.arange(3))
[5, 6, 7][t.tensor(1)] ; [5, 6, 7][t.tensor([True])] ; [5][t.tensor(0.0)] ; [5][t.tensor([0, 0])]
list(range(t.tensor(2))) ; int(t.tensor([2.7])) ; float(t.tensor(2)) ; complex(t.tensor(1j)) ; float(t.ones(2))
bool(t.zeros(1, 1)) ; bool(t.ones(2)) ; bool(t.ones(0)) ; t.ones(2).item() ; t.tensor([True]).item()
t.ones(2, 1).bfloat16().tolist() ; t.tensor(3).tolist() ; 2 in t.arange(3) ; 5 in t.arange(3) ; t.ones(2) == None
t.ones(2) != "a" ; t.ones(2) + "a" ; t.ones(2) + [1, 2] ; f"{t.tensor(1.23456):.2f}" ; f"{t.tensor(3):03d}"
f"{t.tensor(1.5)}" ; f"{t.ones(2)}" ; f"{t.ones(2):.2f}" ; f"{t.tensor(0.5, requires_grad=True):.1%}"
"%.3f" % t.tensor(0.25) ; sum([t.ones(2), t.ones(2)]) ; math.exp(t.tensor(0.0)) ; max(t.tensor(1), t.tensor(2))
sorted([t.tensor(2), t.tensor(1)]) ; abs(t.tensor(-1)) ; +t.ones(1) ; ~t.tensor([True]) ; 2 ** t.arange(3)
7 // t.tensor([2, -2]) ; 7 % t.tensor([2.5]) ; 1 - t.ones(2) ; 1 / t.arange(1, 3) ; 1 << t.arange(3) ; t.arange(3) ** -1
t.arange(3) ** 0.5 ; t.tensor([True]) + t.tensor([True]) ; t.tensor([True]) - t.tensor([True]) ; -t.tensor([True])
t.ones(2) & t.ones(2) ; t.tensor([True]) * 2.5 ; t.tensor([True]).square() ; t.tensor([True]).sum()
t.tensor([200], dtype=t.uint8) + 100 ; t.tensor([2.0]).half() * 1e-6 ; t.arange(3).add_(0.5) ; t.ones(1).add_(t.ones(2))
np.float64(2) * t.ones(2) ; np.float32(2) + t.arange(2) ; np.int64(2) - t.ones(2) ; np.float64(2) < t.arange(4)
t.ones(2) * np.float64(2) ; t.ones(2) * np.ones(2) ; t.ones(2) / np.int32(2) ; np.exp(t.zeros(2))
np.mean([t.tensor(1.0)]) ; np.asarray(t.ones(2)) ; np.array([t.tensor(1), t.tensor(2)]) ; np.asarray(t.ones(2), np.int8)
np.ones(3)[t.tensor([0, 1])] ; np.asarray(t.ones(1, requires_grad=True)) ; t.ones(1, requires_grad=True).numpy()
np.concatenate([t.ones(1), t.ones(1)]) ; t.ones(2, 3).shape[1:] ; t.ones(2, 3).size(-1) ; t.ones(2, 3).size(2)
t.ones(2, 3).shape.numel() ; t.ones(2, 3).T.stride() ; t.ones(2).nbytes ; t.ones(2).get_device() ; t.ones(2).is_cpu
t.ones(2).is_pinned() ; t.numel(t.ones(2, 3)) ; t.Size([2]) + (1,) ; t.tensor([1, 2.5]) ; t.tensor([True, 2])
t.tensor([]) ; t.tensor([[], []]) ; t.tensor(1j) ; t.tensor(range(3)) ; t.tensor(np.ones(2))
t.tensor([np.ones(2), np.ones(2)]) ; t.tensor(np.float64(1)) ; t.tensor([np.int32(1), 2])
t.tensor([t.tensor(1.5), t.tensor([2.0])]) ; t.tensor([1.7], dtype=t.int64) ; t.tensor([1], dtype=float) ; t.tensor("a")
t.tensor([[1], [1, 2]]) ; t.tensor([1], requires_grad=True) ; t.tensor(np.array(["a"]))
t.as_tensor([1, 2], dtype=t.float32) ; t.zeros(2, 3) ; t.zeros((2, 3), dtype=t.bool) ; t.zeros(()) ; t.zeros(size=[2])
t.zeros(-1) ; t.zeros(2.0) ; t.zeros(t.tensor(2)) ; t.full((2,), 3) ; t.full((2,), True)
t.full((2,), 1.5, dtype=t.int32) ; t.full_like(t.arange(2), 2.5) ; t.full([1], 300, dtype=t.uint8)
t.ones_like(t.arange(2), dtype=t.float64) ; t.arange(2).new_zeros(2, 1) ; t.ones(1).double().new_tensor([1])
t.arange(2).new([4]) ; t.arange(5) ; t.arange(1, 2, 0.25) ; t.arange(5, 0, -2) ; t.arange(3.0) ; t.arange(0)
t.arange(1, 0) ; t.arange(0, 1, 0) ; t.arange(end=3) ; t.arange(t.tensor(3)) ; t.arange(0, 1, 0.1)
t.arange(3, dtype=t.float64) ; t.arange(0, 6, 2).float() ; t.linspace(0, 1, 5) ; t.linspace(2, 3, 1)
t.linspace(0, 1, 0) ; t.linspace(0, 1, -1) ; t.linspace(-5, 5, 4, dtype=t.int64) ; t.logspace(0, 2, 3)
t.logspace(0, 3, 4, base=2) ; t.eye(2) ; t.eye(2, 3, dtype=t.int32) ; t.eye(-1) ; t.empty(2, 0) ; t.Tensor([1, 2])
t.Tensor(2, 0) ; t.Tensor() ; t.Tensor(np.ones(2)) ; t.FloatTensor([[1]]) ; t.LongTensor([1.5])
t.DoubleTensor(2, 3).shape ; t.BoolTensor([0, 2]) ; t.ByteTensor(t.Size([0])) ; t.LongTensor(t.arange(2))
t.FloatTensor(np.arange(2)) ; isinstance(t.ones(1), t.FloatTensor) ; isinstance(t.ones(1), t.LongTensor)
isinstance(t.ones(1), t.autograd.Variable) ; t.ones(1).type() ; t.ones(1).cfloat().type() ; t.ones(1).type(t.LongTensor)
t.ones(1).type("torch.IntTensor") ; t.ones(1).type(t.float64) ; t.ones(1).type("Real") ; t.arange(2).type(t.Tensor)
t.arange(2).type_as(t.ones(1)) ; t.autograd.Variable(t.ones(1), requires_grad=True).requires_grad
t.ones(1, requires_grad=True).data.requires_grad ; t.ones(1).to("cpu", t.int64) ; t.ones(1).to(t.arange(1))
t.ones(1).to(device="cpu", non_blocking=True) ; t.ones(1).to("moon") ; t.tensor([-1.7, 2.7]).long()
t.tensor([0.0, t.nan]).bool() ; t.ones(1).view(t.int32) ; (t.pi, t.e, t.inf, t.newaxis)
t.allclose(t.ones(2), t.ones(2) + 1e-6) ; t.allclose(t.ones(2), t.ones(2).double()) ; t.equal(t.ones(2), t.ones(3))
t.ones(2, 3).max(1).indices ; t.max(input=t.ones(2, 3), dim=0).values ; t.ones(2, 3).sum(axis=1, keepdims=True)
t.ones(2, 3).max(axis=1)[0] ; t.cat([t.ones(1), t.arange(2)], axis=0) ; t.concat((t.ones(1).half(), t.ones(1).double()))
t.ones(4).split(split_size=3) ; t.ones(2, 2).repeat(t.Size([1, 2])) ; t.ones(2, 3).view(t.tensor(3), -1)
t.ones(3).clip(max=0) ; t.arange(3).clamp(0.5, 1.5) ; t.arange(3).clamp(min=1) ; t.tensor([True, False]).max()
t.tensor([True, False]).cumsum(0) ; t.arange(3).masked_fill(t.tensor([True, False, True]), 2.5)
t.arange(3).masked_fill(t.tensor(True), -t.inf) ; t.where(t.tensor([True, False]), 1, 0.5)
t.where(t.tensor([True, False]), 1, 0) ; t.where(t.arange(3) > 0) ; t.ones(1).var() ; t.ones(0).mean() ; t.ones(0).sum()
t.ones(0).prod() ; t.tensor([1, t.nan]).max() ; t.tensor([1, t.nan]).argmin() ; t.full((2,), -t.inf).logsumexp(0)
t.tensor([t.inf, 1]).logsumexp(0) ; t.ones(2).half().std() ; t.tensor([t.nan, 1, 2]).median(0)
t.arange(6).view(2, 3)[t.tensor(1), t.tensor(2)] ; t.arange(6)[t.tensor(1) : t.tensor(3)] ; t.arange(6)[np.int64(2)]
t.arange(6).view(2, 3)[range(2), [0, 2]] ; t.arange(3)[t.tensor([0.0])] ; t.arange(3)[1.0] ; t.tensor(1)[0]
t.tensor(1)[None] ; t.arange(24).view(2, 3, 4)[0, :, [1, 2]] ; t.arange(3)[t.tensor([], dtype=t.int64)]
t.arange(3)[t.tensor([[2], [-3]])] ; t.add(t.ones(2), 1, out=t.empty(0))
t.max(t.ones(2, 2), 0, out=(t.empty(2), t.empty(2, dtype=t.int64)))[1] ; t.broadcast_shapes((2, 1), (3,))
t.broadcast_shapes((2,), (3,)) ; t.compile(t.sin, backend="eager") is None ; t.finfo(t.float32).eps
t.finfo(t.bfloat16).max ; t.iinfo(t.int16).min ; str(t.get_default_device()) ; t.rand(2, 3).shape ; t.randn(()).shape
t.randint(3, 4, (2,)) ; t.randint(1, (2,)) ; t.randint(0, (2,)) ; t.randint(high=1, size=(2,)) ; t.randperm(1)
t.randperm(-1) ; t.rand(1, dtype=t.int64) ; t.randn_like(t.ones(0).double()) ; t.ones(2).uniform_(2, 2)
t.normal(3, 0, (2,)) ; t.normal(t.ones(2), 0.0) ; t.normal(1.0, t.zeros(2)) ; t.normal(0, -1, (1,))
t.ones(2).normal_(5, 0) ; t.bernoulli(t.tensor([0.0, 1.0])) ; t.bernoulli(t.tensor([2.0])) ; t.arange(2).bernoulli_(1)
t.arange(2).random_(4, 5) ; t.multinomial(t.tensor([0.0, 3, 0]), 1) ; t.multinomial(t.eye(3), 2, True)
t.multinomial(t.ones(2), 3) ; t.multinomial(t.zeros(2), 1) ; t.multinomial(t.tensor([-1.0, 2]), 1)
t.multinomial(t.tensor([t.nan, 2]), 1) ; t.empty(2**62) ; t.zeros(2**31, 2**31) ; t.ones(2**45) ; t.rand(2**45)
t.arange(2**45) ; t.ones(1).repeat(2**45) ; t.ones(1).expand(2**45) + 1 ; t.ones(1).expand(2**45).contiguous()
t.cat([t.ones(1).expand(2**45)] * 2)
t.ones(2, 1).squeeze(np.int64(1)) ; t.ones(2, 1).max(np.int64(0)) ; t.ones(2, 3).any(np.int64(0))
t.nn.functional.max_pool1d(t.arange(6.0)[None], 2, np.int64(3)) ; t.full((2,), 200).byte().sum_to_size(1)
t.isclose(t.tensor(2**40), t.tensor(2**40 + 1), 0, 0) ; t.isinf(t.tensor([3e38 + 3e38j, complex(t.nan, t.inf)]))
t.angle(t.tensor([-0.0, -1])) ; t.arange(8).view(2, 2, 2)[:, [0, 1], ..., [1, 1]] ; t.logit(t.tensor([3]).byte())
t.tensor([300], dtype=t.uint8) ; t.tensor(t.nan, dtype=t.int64) ; t.tensor([2**53 + 1, 1.0], dtype=t.int64)
t.tensor([2**70], dtype=t.float32) ; t.ones(1).byte().__setitem__(0, 300) ; t.linalg.vector_norm(t.tensor([t.nan]), 0)
t.arange(11.0).quantile(0.7, interpolation="lower") ; t.arange(11.0).quantile(0.1, interpolation="higher")
t.linalg.vector_norm(t.tensor([1j]), dtype=t.float32) ; (t.ones(2, 3).double() * 1e200).norm("nuc")
(t.ones(2, 3).double() * 1e-200).norm("nuc") ; t.nn.functional.l1_loss(t.ones(2), t.zeros(2), size_average=0)
t.zeros(1).half().addcmul(t.tensor([1e4]).half(), t.tensor([1e-4]).half(), value=100)
t.zeros(1).half().addcdiv(*[t.tensor([1e-5]).half()] * 2, value=1e-3) ; t.randint(3, 5) ; t.randperm(300, dtype=t.uint8)
t.tensor([-6e4]).half().lerp(t.tensor([6e4]).half(), 0.5) ; t.zeros(50).byte().random_(255, None)
t.autograd.grad(t.nn.functional.gelu(x := t.tensor(2e3).half().requires_grad_(), approximate="tanh"), x)
t.swapaxes(t.ones(1, 2), axis0=0, axis1=1) ; t.true_divide(t.ones(1), 2, rounding_mode="floor")
t.split(t.ones(4), split_size_or_sections=3) ; t.ones(1).max(0, other=t.ones(1))
t.ones(1).scatter(0, t.arange(1), t.ones(1), value=2) ; t.ones(2).index_put(t.arange(1), t.ones(1))
"""
PRINTED = """
t.tensor(1.5) ; t.tensor([1.0, 20.0]) ; t.tensor([[0.5, -1.25], [3, 100]]) ; t.tensor([1e-6, 1]) ; t.tensor([1e10])
t.tensor([]) ; t.tensor([t.nan, 1, -t.inf]) ; t.tensor([True, False]) ; t.arange(-2, 12) ; t.arange(8).view(2, 2, 2)
t.zeros(2, 0) ; t.zeros(2) ; t.arange(2000) ; t.arange(2000.0).view(50, 40) ; t.arange(30) / 7
t.arange(60).view(2, 30) ; t.ones(2, dtype=t.float64) ; t.ones(2).half() ; t.ones(1).bfloat16()
t.ones(2, requires_grad=True) ; t.arange(0) ; t.tensor([1 + 2j, 0.5j]) ; t.arange(2).int() ; t.ones(2).shape
t.device("cpu") ; t.float32 ; t.nn.Parameter(t.ones(2)) ; t.arange(9).double() / 7 ; t.zeros(1).expand(9, 9, 2, 9)
"""


def each(lines):
    return [expression for line in lines.strip().splitlines() for expression in line.strip().split(" ; ")]


def plain(value):
    if hasattr(value, "detach"):
        values = value.detach().float() if "bfloat16" in str(value.dtype) else value.detach()
        return "tensor", str(value.dtype).split(".")[1], tuple(value.shape), plain(values.tolist())
    if isinstance(value, np.ndarray):
        return "array", value.dtype.name, plain(value.tolist())
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return f"{value:.6g}" if isinstance(value, float) else (type(value), value)


def outcome(expression, library):
    try:
        return plain(eval(expression, {"t": library, "np": np, "math": math}))
    except Exception as error:
        return next(
            kind for kind in (IndexError, TypeError, ValueError, RuntimeError, type(error)) if isinstance(error, kind)
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", each(EXPRESSIONS))
def test_expressions_mean_what_they_do_in_pytorch(expression, torch):
    expected = outcome(expression, torch)
    assert expected not in (NameError, SyntaxError, AttributeError)
    assert outcome(expression, microtorch) == expected


@pytest.mark.parametrize("expression", each(PRINTED))
def test_tensors_print_as_in_pytorch(expression, torch):
    ours, theirs = (repr(eval(expression, {"t": library})) for library in (microtorch, torch))
    assert ours.replace("microtorch.", "torch.") == theirs


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_promotion_follows_pytorch(torch):
    names = [
        "bool",
        "uint8",
        "int8",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ]
    kinds = [*itertools.product(names, [(), (1,)]), True, 2, 2.5]

    def dtype_of(library, function, pair):
        operands = [library.ones(x[1], dtype=getattr(library, x[0])) if type(x) is tuple else x for x in pair]
        return str(function(*operands).dtype).split(".")[1]

    for pair in itertools.product(kinds[:-3], kinds):
        for function in (operator.mul, operator.truediv, operator.eq):
            if (expected := dtype_of(torch, operator.mul, pair)) != "complex32":  # a dtype that we lack
                expected = dtype_of(torch, function, pair)
                assert dtype_of(microtorch, function, pair) == expected, (function, pair)


@pytest.mark.parametrize("call", ["max(3)", "min(3)", "sort(3)", "median(3)", "kthvalue(1, 3)", "quantile(0.5, 3)"])
def test_an_error_names_the_op_that_was_called(call):
    with pytest.raises(IndexError, match=f"^{call.split('(')[0]}: dimension out of range"):
        eval(f"x.{call}", {"x": microtorch.ones(2)})


def test_a_numpy_scalar_on_the_left_keeps_the_history(device):
    x = microtorch.ones(2, device=device, requires_grad=True)
    y = np.float64(2) * x
    y.sum().backward()
    assert y.dtype is microtorch.float32 and x.grad.tolist() == [2, 2]


def test_repeated_indices_add_up(device):
    x = microtorch.ones(2, device=device, requires_grad=True)
    x[[0, 0]].sum().backward()
    assert x.grad.tolist() == [2, 0]


def test_data_shares_memory_outside_autograd(device):
    weight = microtorch.nn.Parameter(microtorch.ones(2, device=device))
    loss = (weight * weight).sum()
    weight.data -= 0.5
    weight.data[0] = 2
    loss.backward()
    assert weight.is_leaf and weight.tolist() == [2, 0.5] and weight.grad.tolist() == [4, 1]
    weight.data, weight.grad = microtorch.zeros(3, device=device), None
    weight.sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_copies_keep_what_a_tensor_is_and_share_nothing(duplicate, device):
    weight = microtorch.nn.Parameter(microtorch.rand(2, 3, device=device).T)
    weight.note = ["decay"]
    others = [microtorch.ones(2, device=device).to(dtype) for dtype in (microtorch.bfloat16, microtorch.bool)]
    others += [
        microtorch.tensor(3),
        microtorch.zeros(0, 2),
        microtorch.ones(1).expand(3),
        microtorch.ones(2, 2).max(0)[1],
    ]
    first, second, *twins = duplicate([weight, weight, *others])
    assert first is second and type(first) is type(weight) and first.requires_grad and first.is_leaf
    assert first.note == weight.note and first.note is not weight.note
    for twin, original in zip([first, *twins], [weight, *others], strict=True):
        microtorch.testing.assert_close(twin, original, rtol=0, atol=0)
        twin.data.zero_()
        assert original.any() or not original.numel() or original.dtype is microtorch.int64


def test_deepcopy_takes_the_gradient_and_refuses_history():
    x = microtorch.ones(2, requires_grad=True)
    x.sum().backward()
    twin = copy.deepcopy(x)
    assert twin.grad.tolist() == [1, 1] and twin.grad is not x.grad
    with pytest.raises(RuntimeError, match="leaves"):
        copy.deepcopy(x * 2)


def test_a_shallow_copy_shares_memory(device):
    x = microtorch.zeros(2, device=device)
    copy.copy(x).add_(1)
    assert x.tolist() == [1, 1]


def test_numpy_and_tensors_share_memory():
    array = np.zeros((2, 3), np.float32)
    for tensor in (microtorch.from_numpy(array), microtorch.as_tensor(array), microtorch.from_dlpack(array)):
        tensor += 1
        assert all(
            np.shares_memory(array, back) for back in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor))
        )
    assert (array == 3).all() and not np.shares_memory(microtorch.tensor(array).numpy(), array)
    assert not np.shares_memory(np.array(tensor), array)
    array.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        microtorch.from_numpy(array).zero_()


def test_dlpack_shares_memory_with_pytorch(torch):
    ours, theirs = microtorch.zeros(2, 3).T, torch.zeros(2, 3).T
    torch.from_dlpack(ours)[0] += 1
    microtorch.from_dlpack(theirs)[0] += 1
    assert ours.tolist() == theirs.tolist() == [[1, 1], [0, 0], [0, 0]]
    assert microtorch.as_tensor(theirs).tolist() == microtorch.tensor(theirs).tolist() == theirs.tolist()
    for refused in (microtorch.ones(1, requires_grad=True), microtorch.from_numpy(np.ones(2)[::-1])):
        with pytest.raises(BufferError):
            torch.from_dlpack(refused)


@pytest.mark.parametrize("path", ["", "nn", "nn.functional", "nn.init", "optim", "autograd", "linalg", "Tensor"])
def test_a_name_that_we_lack_points_to_the_table(path, torch):
    ours, theirs = (operator.attrgetter(path)(library) if path else library for library in (microtorch, torch))
    ours = microtorch.ones(1, 1).cfloat() if path == "Tensor" else ours
    lacking = [name for name in dir(theirs) if not name.startswith("_") and not hasattr(ours, name)]
    assert lacking and not {*lacking} & {*dir(ours)}
    for name in lacking:
        with pytest.raises(AttributeError, match=f"'{name}'.*docs/pytorch.md"):
            getattr(ours, name)


def test_tensors_need_no_attribute_hook_and_can_take_a_lacking_name():
    x = microtorch.ones(1)
    x.name = "bias"
    assert x.name == "bias" and not hasattr(microtorch.Tensor, "__getattr__")


def test_what_is_called_in_passing_says_what_it_does():
    model, x = microtorch.nn.Linear(1, 1), microtorch.ones(1)
    assert microtorch.compile(model, mode="max-autotune") is model and microtorch.compile(dynamic=True)(model) is model
    assert x.pin_memory() is x and not x.is_pinned()


def test_deterministic_mode_refuses_unordered_sums_off_the_cpu():
    def add_on(kind):
        Backend(np, kind, None).scatter_add(np.zeros(1), np.array([0, 0]), np.ones(2))

    try:
        microtorch.use_deterministic_algorithms(True)
        assert microtorch.are_deterministic_algorithms_enabled()
        add_on("cpu")
        with pytest.raises(RuntimeError, match="no fixed order"):
            add_on("cuda")
        microtorch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match="no fixed order"):
            add_on("cuda")
    finally:
        microtorch.use_deterministic_algorithms(False)
    add_on("cuda")


@pytest.mark.parametrize(
    "arguments",
    each("""
    t.ones(2), t.ones(2) + 1e-6 ; t.ones(2), t.ones(2) + 2e-5 ; t.ones(1).double(), t.ones(1).double() + 1e-6
    t.ones(1).half(), t.ones(1).half() + 0.001 ; t.arange(2), t.arange(2) + 1 ; t.ones(2), t.ones(1) ; 1.0, 1.0 + 1e-9
    t.ones(1), t.ones(1).double() ; t.ones(1), t.ones(1).double(), check_dtype=False
    t.ones(1), t.zeros(1), atol=1, rtol=0 ; t.ones(1), t.ones(1), atol=1 ; t.tensor(t.nan), t.tensor(t.nan)
    t.tensor(t.nan), t.tensor(t.nan), equal_nan=True ; {"a": [t.ones(1)]}, {"a": [t.ones(1)]}
    {"a": [t.ones(1)]}, {"a": [t.zeros(1)]} ; {"a": 1}, {"b": 1} ; [1], [1, 2]
    t.ones(2, 2), t.ones(2, 2).T, check_stride=True ; t.tensor([True]), t.tensor([False]) ; np.ones(2), np.ones(2)
    t.tensor([2**40]), t.tensor([2**40 + 1]) ; 1 + 1e-6j, 1 + 0j
    """),
)
def test_assert_close_agrees_with_pytorch(arguments, torch):
    expression = f"t.testing.assert_close({arguments})"
    assert outcome(expression, microtorch) == outcome(expression, torch)


def test_dtypes_are_fixed_and_their_limits_need_one():
    with pytest.raises(TypeError):
        microtorch.dtype("float32", 8, 2)
    for limits in (microtorch.finfo, microtorch.iinfo):
        with pytest.raises(TypeError, match=f"{limits.__name__}: dtype must be"):
            limits("float32")
    assert microtorch.finfo(float).bits == microtorch.iinfo(int).bits == 64


def test_asarray_and_frombuffer_share_memory_unless_told_to_copy():
    array, raw = np.zeros(2, np.float32), bytearray(8)
    microtorch.asarray(array).add_(1)
    microtorch.asarray(array, copy=True).add_(1)
    microtorch.frombuffer(raw, dtype=microtorch.int16, count=1, offset=2).fill_(1)
    assert array.tolist() == [1, 1] and microtorch.asarray(raw, dtype=microtorch.int16).tolist() == [0, 1, 0, 0]
    assert microtorch.asarray([1.0], requires_grad=True).requires_grad
    for source, dtype in ([1.0], None), (array, microtorch.float64):
        with pytest.raises(ValueError, match="copy=False"):
            microtorch.asarray(source, dtype=dtype, copy=False)
    assert microtorch.scalar_tensor(2).apply_(lambda n: n / 4).item() == 0.5


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_limits_of_the_dtypes_that_numpy_lacks(name):
    ours, theirs = microtorch.finfo(getattr(microtorch, name)), pytest.importorskip("ml_dtypes").finfo(name)
    for limit in "bits", "eps", "min", "max", "tiny", "smallest_normal":
        assert getattr(ours, limit) == float(getattr(theirs, limit))
    assert ours.resolution == 10.0**-theirs.precision
