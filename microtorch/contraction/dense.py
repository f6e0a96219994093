"""The steps of a contraction, for tensors: views, sums, and sums of products."""

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import is_real_float
from microtorch.backends.common.semirings import REUSED
from microtorch.contraction.layout import as_matmul, lay_out
from microtorch.contraction.spec import among
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor
from microtorch.formulas import arithmetic
from microtorch.ops.arguments import Shape

Inputs = tuple[str, str]


def relabelled(backend: Backend, x: Array, labels: str, output: str) -> Array:
    """A view with these axes. Axes that share a label give their diagonal; those left out must have size 1."""
    shape = [x.shape[labels.index(label)] for label in output]
    strides = [sum(stride for own, stride in zip(labels, x.strides) if own == label) for label in output]
    return backend.strided(x, shape, strides)


def _embedded(backend: Backend, x: Array, labels: str, output: str, shape: Shape) -> Array:
    whole = backend.xp.zeros(shape, x.dtype)
    backend.assign(relabelled(backend, whole, labels, output), x)
    return whole


def _gradient_of_view(grad: Tensor, labels: str, output: str, x_shape: Shape) -> Tensor:
    return relabel(grad, output, labels) if len(labels) == len(output) else _embed(grad, labels, output, x_shape)


relabel: Primitive = Primitive("Relabel", relabelled, view=True, x=_gradient_of_view)
_embed: Primitive = Primitive("Embed", _embedded, x=lambda grad, labels, output: relabel(grad, labels, output))

# Each takes the backend first.
filled = Primitive(
    "Filled", lambda backend, shape, value, dtype: backend.xp.full(shape, value, dtype._numpy), creates=True
)
counting = Primitive(
    "Counting",
    lambda backend, start, stop, shape: backend.xp.arange(start, stop, dtype="int64").reshape(shape),
    creates=True,
)


def aligned(x: Tensor, labels: str, output: str) -> Tensor:
    """A view that broadcasts against a tensor labelled `output`, which has all of `labels`."""
    if labels == output:
        return x
    extents = dict(zip(labels, x._shape))
    return relabel(x, labels, among(output, labels)).reshape([extents.get(label, 1) for label in output])


def sum_labels(x: Tensor, labels: str, output: str) -> Tensor:
    kept = among(labels, output)
    if kept != labels:
        x = x.sum([axis for axis, label in enumerate(labels) if label not in output], dtype=x.dtype)
    return relabel(x, kept, output)


def _multiplied(backend: Backend, a: Array, b: Array, inputs: Inputs, output: str) -> Array:
    if form := as_matmul(inputs, output):  # the commonest pair needs no views, which a small one would notice
        return backend.matmul(b, a, form[1], form[2]) if form[0] else backend.matmul(a, b, form[1], form[2])
    layout = lay_out(inputs, output, a.shape, a.strides, b.shape, b.strides)
    a, b = layout.left.of(a), layout.right.of(b)
    if layout.route != "elementwise":
        stored = backend.contract(a, b, layout.allocate(backend, a.dtype))
    elif layout.summed and is_real_float(a.dtype):
        stored = backend.sum_of(arithmetic.mul, (a, b), layout.summed, True, 1)
    elif layout.summed:  # the products are no more than an operand's elements
        stored = backend.sum(backend.mul(a, b), layout.summed, True)
    else:
        stored = layout.allocate(backend, a.dtype)
        a, b = (
            x if x.flags.c_contiguous or REUSED * x.size > stored.size else backend.contiguous_copy(x) for x in (a, b)
        )
        backend.mul(a, b, out=stored)
    return layout.result.of(stored)


def gradient_of_factor(grad: Tensor, other: Tensor, inputs: Inputs, output: str) -> Tensor:
    """For the first of two factors, labelled `inputs`."""
    return sum_products(grad, other.conj() if other.dtype.is_complex else other, (output, inputs[1]), inputs[0])


# Each label is in two of the three terms at least, so that the gradients are contractions of the same kind.
sum_products: Primitive = Primitive(
    "Contract",
    _multiplied,
    a=lambda grad, b, inputs, output: gradient_of_factor(grad, b, inputs, output),
    b=lambda grad, a, inputs, output: gradient_of_factor(grad, a, inputs[::-1], output),
)
