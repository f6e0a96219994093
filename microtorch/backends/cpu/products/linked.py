"""Products of matrices that are picked from stacks, on the dense tiles."""

import numpy as np

from microtorch._kernels.jobs import Job
from microtorch._kernels.products import linked
from microtorch.backends.common.arrays import Array
from microtorch.backends.cpu.elementwise import COPY
from microtorch.backends.cpu.staging import Staging

VECTOR, NARROW = 8, 64  # columns: those of a usual vector, and of the widest tile
REVISITS = 3  # links for each matrix of a stack, from which copying the stack pays


def linked_matmul(
    a: Array, a_index: Array, b: Array, b_index: Array, index: Array, count: int, labels: tuple[str, str, str]
) -> Job | None:
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape)) | {"p": count}
    result, staging = np.empty([sizes[x] for x in labels[2]], a.dtype), Staging()
    (m, n), (k,) = [x for x in labels[2] if x != "p"], set(labels[0]) - set(labels[2])
    left, right = sorted([(a, a_index, labels[0]), (b, b_index, labels[1])], key=lambda factor: n in factor[2])
    # The right factor is packed for each sum, so it should be a single vector wide, or else narrow and used only once.
    is_used_once = left[1] is None and right[1] is not None
    if index is not None and sizes[n] > VECTOR and sizes[m] <= (NARROW if is_used_once else VECTOR):
        left, right, m, n = right, left, n, m
    a, b, out = _along(left[0], left[2], m + k), _along(right[0], right[2], k + n), _along(result, labels[2], m + n)
    if left[1] is not None and len(left[1]) >= REVISITS * len(a) and sizes[n] <= NARROW:
        # The tiles read the left factor in place, so what they keep coming back to is first made compact.
        if sizes[m] > sizes[k]:
            a = staging.contiguous(a)
        elif a.strides[2] != a.itemsize:
            a = staging.contiguous(a.mT).mT
    stored = out if sizes[n] == 1 or out.strides[2] == out.itemsize else np.empty(out.shape, out.dtype)
    a_index, b_index, index = (x if x is None else staging.contiguous(x) for x in (left[1], right[1], index))
    job = linked.multiply(a, a_index, b, b_index, stored, index)
    if job is None:
        return None
    if stored is not out:
        job.then(COPY(stored, out=out))
    job.result = result
    return staging.then(job)


def _along(stack: Array, labels: str, matrix: str) -> Array:
    return stack.transpose([labels.index(x) for x in "p" + matrix])
