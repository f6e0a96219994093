"""New tensors hold what NumPy's do, at sizes that threads share."""

import numpy as np
import pytest

import microtorch

DTYPES = ["bool", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex128"]


def assert_same(tensor, array):
    assert (tensor.numpy().dtype, tensor.shape) == (array.dtype, array.shape)
    assert tensor.numpy().tobytes() == array.tobytes()


@pytest.mark.parametrize("name", DTYPES)
def test_full_and_eye(instruction_set, name):
    dtype = getattr(microtorch, name)
    for shape in [(), (0, 3), (1, 1), (3, 23), (701, 523)]:
        for number in (0, -0.0, 1, 2.75, True):
            assert_same(microtorch.full(shape, number, dtype=dtype), np.full(shape, number).astype(dtype._numpy))
        if shape:
            assert_same(microtorch.eye(*shape, dtype=dtype), np.eye(*shape).astype(dtype._numpy))


@pytest.mark.parametrize("name", ["int16", "int32", "int64", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("count", [0, 1, 2, 7, 200_003])
def test_arange_and_linspace(instruction_set, name, count):
    dtype = getattr(microtorch, name)
    for start, step in [(0, 1), (7, -3), (0.25, 0.125), (2**24 + 1, 5), (2**60 + 1, 3)]:
        wanted = (start + step * np.arange(count)).astype(dtype._numpy)
        assert_same(microtorch.arange(start, start + step * count, step, dtype=dtype), wanted)
    for ends in [(0, 1), (9.7, -300.1), (2, 2)]:
        assert_same(microtorch.linspace(*ends, count, dtype=dtype), np.linspace(*ends, count).astype(dtype._numpy))


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (True, "bool"),
        ([[True], [2]], "int64"),
        (([1, 2], (3, 0.5)), "float32"),
        ([[], []], "float32"),
        ([1, np.float64(2)], "float64"),
        ([1.0, 2j], "complex64"),
        (np.arange(90_000, dtype=np.int32).reshape(300, 300).T, "int32"),
        (np.arange(90_000).astype(">f8"), "float64"),
    ],
    ids=range(8),
)
def test_tensor_infers_the_dtype_and_copies(data, name):
    made = microtorch.tensor(data)
    assert_same(made, np.array(data, name, order="C"))
    assert made.is_contiguous() and not np.shares_memory(made.numpy(), data)
    assert_same(microtorch.tensor(data, dtype=complex), np.array(data, complex, order="C"))


def test_bad_arguments_are_refused():
    endless = []
    endless.append(endless)
    for attempt, kind, pattern in [
        (lambda: microtorch.zeros(2, -1), RuntimeError, "zeros: negative"),
        (lambda: microtorch.ones(2**40, 2**40), RuntimeError, "ones"),
        (lambda: microtorch.eye(-1), RuntimeError, "eye: negative"),
        (lambda: microtorch.full((2,), 300, dtype=microtorch.uint8), RuntimeError, "full.*300"),
        (lambda: microtorch.full((2,), 1j, dtype=float), RuntimeError, "cannot convert"),
        (lambda: microtorch.linspace(0, 1, -1), RuntimeError, "linspace.*-1"),
        (lambda: microtorch.tensor([300], dtype=microtorch.int8), RuntimeError, "300"),
        (lambda: microtorch.tensor(endless), RecursionError, "recursion"),
        (lambda: microtorch.zeros_like(3), TypeError, "zeros_like.*int"),
    ]:
        with pytest.raises(kind, match=pattern):
            attempt()
