"""How a pair of strided arrays is shown to the blocked driver: as views whose axes line up, with no copy."""

import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import contiguous_strides
from microtorch.contraction.plan import MOST_PLANS
from microtorch.contraction.spec import among, distinct, without
from microtorch.ops.arguments import Shape

SHORT_RUN = 256  # elements: dot products shorter than this cost more to set up than to compute


class View(NamedTuple):
    """A transpose, then a reshape that only adds and drops axes of size 1."""

    order: Shape
    shape: Shape

    def of(self, array: Array) -> Array:
        return array.transpose(self.order).reshape(self.shape)


class Layout(NamedTuple):
    axes: str  # the result's labels as they lie in memory, then the summed ones; none has size 1
    left: View
    right: View
    stored: Shape  # of the result along `axes`, with 1 for each that is summed
    result: View  # from `stored` to the result
    strides: Shape  # of the result, in elements
    summed: Shape  # positions in `axes`
    sizes: Shape  # batch, M, N and K
    route: str  # "direct", "strided" or "elementwise"

    def allocate(self, backend: Backend, dtype: object) -> Array:
        return backend.xp.empty(self.stored, dtype)


@lru_cache(maxsize=4 * MOST_PLANS)
def lay_out(
    inputs: tuple[str, str],
    output: str,
    a_shape: Shape,
    a_strides: Shape,
    b_shape: Shape,
    b_strides: Shape,
    in_order: bool = False,
) -> Layout:
    """Order a pair's axes for speed. With `in_order`, summed labels stay in order of first appearance."""
    left, right = inputs
    extents = dict(zip(left + right, a_shape + b_shape))
    strides = [dict(zip(left, a_strides)), dict(zip(right, b_strides))]
    long = "".join(label for label, n in extents.items() if n != 1)
    kept, summed = among(output, long), without(long, output)
    batch, m, n = among(among(kept, left), right), without(kept, right), without(kept, left)

    # Tiles write along M or N, so a result that ends in a batch axis is stored in another order.
    if (m or n) and kept[-1] in batch:
        kept = distinct(batch + kept)
    if not in_order:
        # The operand that gives the result its last axis is packed, and packing is quick along adjacent elements.
        ranked = strides if kept[-1:] in m else strides[::-1]
        guide = next((steps for steps in ranked if _nearest(steps, long) in summed), ranked[0])
        summed = "".join(sorted(summed, key=lambda label: -abs(guide.get(label, 0))))
    axes = kept + summed

    def view(labels: str) -> View:
        order = tuple(map(labels.index, distinct(among(axes, labels) + labels)))
        return View(order, tuple(extents[label] if label in labels else 1 for label in axes))

    def size(labels: str) -> int:
        return math.prod(extents[label] for label in labels)

    in_result = dict(zip(kept, contiguous_strides([extents[label] for label in kept])))
    merges = all(
        steps.get(outer, 0) == steps.get(inner, 0) * extents[inner]
        for group in (batch, m, n, summed)
        for outer, inner in pairwise(group)
        for steps in (*strides, in_result)
    )
    dots = size(summed[-1:]) >= SHORT_RUN and all(_nearest(steps, long) == summed[-1] for steps in strides)
    elementwise = not summed or not (m or n or dots)
    return Layout(
        axes,
        view(left),
        view(right),
        tuple(extents[label] if label in kept else 1 for label in axes),
        View(tuple(map(axes.index, among(output, kept) + summed)), tuple(extents[label] for label in output)),
        tuple(in_result.get(label, 0) for label in output),
        tuple(range(len(kept), len(axes))),
        tuple(map(size, (batch, m, n, summed))),
        "elementwise" if elementwise else "direct" if merges else "strided",
    )


@lru_cache(maxsize=MOST_PLANS)
def as_matmul(inputs: tuple[str, str], output: str) -> tuple[bool, bool, bool] | None:
    """If a pair is a plain or batched matrix product: whether its operands swap, and whether each is transposed."""
    batch, m, n, k = output[:-2], output[-2:-1], output[-1:], without(inputs[0], output)
    for swaps, (left, right) in ((False, inputs), (True, inputs[::-1])):
        if m and len(k) == 1 and left in (batch + m + k, batch + k + m) and right in (batch + k + n, batch + n + k):
            return swaps, left[-1] == m, right[-1] == k
    return None


def _nearest(strides: dict[str, int], long: str) -> str:
    """The label along which an operand's elements lie closest together."""
    return min(among(strides, long), key=lambda label: abs(strides[label]) or math.inf, default="?")
