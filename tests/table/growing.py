"""Large samples in several layouts, grown from a row's tiny ones. PyTorch says which of them are still valid."""

from importlib import import_module

import numpy as np

from table.row import call, substitute, x

LAYOUTS = ("tiny", "plain", "transposed", "expanded", "short")  # the last has a long first axis and short others


def operands_of(sample):
    found = []
    substitute(sample, found.append)
    return found


def grown(sample, factor, grows):
    """The sample, with each axis for which `grows(shape, axis)` holds made longer. Arrays are repeated to fit."""

    def grow(operand):
        times = [factor if n > 1 and grows(operand.shape, axis) else 1 for axis, n in enumerate(operand.shape)]
        if isinstance(operand, np.ndarray):
            return np.tile(operand, times)
        shape = [n * k for n, k in zip(operand.shape, times)]
        return x(*shape, low=operand.low, high=operand.high, grad=operand.grad)

    args, kwargs = substitute(sample, grow)
    return call(*args, **kwargs)


def result_size(row, sample, dtype):
    """None if PyTorch refuses the sample."""
    try:
        results = work_of(import_module("torch"), row, sample, "plain", dtype, False)()
    except Exception:
        return None
    return max([part.numel() for part in results], default=1)


def enlarged(row, sample, dtype, elements, grows):
    """The sample grown to about so many elements, if it stays valid. The factor is odd, as users' sizes may be."""
    factor, last = 3, 0
    while (size := result_size(row, larger := grown(sample, factor, grows), dtype)) is not None:
        operands = operands_of(larger)
        size = max([size, *(int(np.prod(operand.shape)) for operand in operands)])
        if size >= elements // 2 or size == last:
            return larger if size > last else None
        rank = max(1, *(sum(grows(each.shape, axis) for axis in range(len(each.shape))) for each in operands))
        factor, last = max(factor + 1, int(factor * min(8, (elements / size) ** (0.8 / rank)))) | 1, size
    return None


def samples_by_layout(row, dtype, elements):
    usable = [sample for sample in row.samples if operands_of(sample) and result_size(row, sample, dtype)]
    usable.sort(key=lambda sample: abs(len(operands_of(sample)[0].shape) - 2.4))  # most tensors have two or three axes
    yield from [("tiny", sample) for sample in usable[:1]]

    def first(grows):
        found = next(filter(None, (enlarged(row, each, dtype, elements, grows(each)) for each in usable)), None)
        return [found] if found else []

    def batch_axis(sample):
        return lambda shape, axis: axis == 0 and shape[:1] == operands_of(sample)[0].shape[:1]

    for sample in row.large or first(lambda _: lambda shape, axis: True):
        yield from [(layout, sample) for layout in ("plain", "transposed", "expanded")]
    yield from [("short", sample) for sample in first(batch_axis)]


def tensor_in(library, layout, array, dtype):
    tensor = library.from_numpy(array) if dtype is None else library.from_numpy(array).to(getattr(library, dtype))
    if layout == "transposed" and array.ndim > 1:  # a matrix by columns, and images with their channels last
        moved = int(array.ndim > 2)
        return tensor.movedim(moved, -1).contiguous().movedim(-1, moved)
    return tensor[:1].expand(array.shape) if layout == "expanded" and array.ndim > 1 and dtype else tensor


def work_of(library, row, sample, layout, dtype, backward):
    """A function that returns the op's results, or else its gradients. Every library gets the same values."""
    rng, variables = np.random.default_rng(0), []

    def make(operand):
        if not isinstance(operand, x):
            return tensor_in(library, layout, operand.copy(), None)
        values = operand.draw(rng, np.dtype("int64" if "int" in dtype else "float32"))
        tensor = tensor_in(library, layout, values, dtype)
        if backward and operand.grad:
            variables.append(tensor := tensor.detach().requires_grad_())
        return tensor

    (args, kwargs), function = substitute(sample, make), row.bind(library)

    def forward():
        result = function(*args, **kwargs)
        parts = result if isinstance(result, tuple | list) else [result]
        return [part for part in parts if isinstance(part, library.Tensor)]

    def tracked():
        return [part for part in forward() if part.requires_grad]

    if not backward:
        return forward
    seeds = [np.asarray(rng.random(part.shape, np.float32)) for part in tracked()]
    seeds = [tensor_in(library, layout, seed, dtype).to(part.dtype) for seed, part in zip(seeds, tracked())]
    return lambda: library.autograd.grad(tracked(), variables, seeds, materialize_grads=True)
