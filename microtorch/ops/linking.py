"""Products of matrices that are picked from stacks, which serve both block-sparse and routed operands.

Each link adds the product of `a[a_index]` and `b[b_index]` to `result[index]`, where an index of None picks by the
link's own number. `labels` names the three axes of each of those in their stored order, as an einsum would, with "p"
for the axis along the stack. The gradients are then products of the same kind.
"""

from typing import Any

from microtorch.backends import CPU
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import Shape

FILLS_A_TILE = 8  # rows or columns


def has_linked_kernel(x: Tensor) -> bool:
    return x._backend is CPU and x.dtype in (dtypes.float32, dtypes.float64)


def _gradient(
    grad: Tensor,
    index: Any,
    other: Tensor,
    other_index: Any,
    own_index: Any,
    shape: Shape,
    labels: tuple[str, str, str],
) -> Tensor:
    """For the factor of this shape. The labels are those of the result, the other factor and this one."""
    sizes, axis = dict(zip(labels[0], grad._shape)), labels[2].index("p")
    own, foreign = (next(sizes[x] for x in part if x != "p" and x in sizes) for part in (labels[2], labels[1]))
    if index is None and own_index is not None and own < min(FILLS_A_TILE, foreign):
        # Thin matrices fill a tile only together with others, so they are multiplied first and added up afterwards.
        each = linked_product(grad, None, other, other_index, None, len(own_index), labels)
        return grad.new_zeros(shape).index_add(axis, own_index, each)
    return linked_product(grad, index, other, other_index, own_index, shape[axis], labels)


linked_product: Primitive = Primitive(
    "LinkedMatMul",
    "linked_matmul(a, a_index, b, b_index, index, count, labels)",
    a=lambda grad, index, b, b_index, a_index, a_shape, labels: _gradient(
        grad, index, b, b_index, a_index, a_shape, labels[::-1]
    ),
    b=lambda grad, index, a, a_index, b_index, b_shape, labels: _gradient(
        grad, index, a, a_index, b_index, b_shape, (labels[2], labels[0], labels[1])
    ),
)
