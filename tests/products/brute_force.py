"""Contraction by its definition: form every term, then reduce. And random problems to try it on."""

from contextlib import contextmanager
from functools import reduce

import numpy as np
import pytest
from scipy.special import logsumexp

import microtorch
from microtorch.backends import CPU
from microtorch.backends.reference.products import semirings
from microtorch.contraction import virtual

TROPICAL = ["min_plus", "max_plus", "max_product"]
DIFFERENTIABLE = ["sum_product", "log", *TROPICAL]
SEMIRINGS = [*DIFFERENTIABLE, "boolean"]
ALGEBRAS = {
    "sum_product": (np.multiply, lambda x: x.sum(-1)),
    "min_plus": (np.add, lambda x: x.min(-1, initial=np.inf)),
    "max_plus": (np.add, lambda x: x.max(-1, initial=-np.inf)),
    "max_product": (np.multiply, lambda x: x.max(-1, initial=0)),
    "log": (np.add, lambda x: logsumexp(x, -1) if x.size else np.full(x.shape[:-1], -np.inf)),
    "boolean": (np.logical_and, lambda x: x.any(-1)),
}


def all_terms(spec, arrays, semiring):
    """An array with an axis for each of the output's labels, then one for each summed label."""
    left, output = spec.split("->")
    axes = list(dict.fromkeys(output + left.replace(",", "")))
    factors = []
    for labels, array in zip(left.split(","), arrays, strict=True):
        shapes = [[-1 if axis == label else 1 for axis in axes] for label in labels]
        index = tuple(np.arange(n).reshape(shape) for n, shape in zip(array.shape, shapes))
        factors.append(array[index] if labels else array.reshape([1] * len(axes)))
    with np.errstate(all="ignore"):
        return reduce(ALGEBRAS[semiring][0], factors), len(output)


def brute_force(spec, *arrays, semiring="sum_product"):
    terms, kept = all_terms(spec, arrays, semiring)
    with np.errstate(all="ignore"):
        return ALGEBRAS[semiring][1](terms.reshape(*terms.shape[:kept], int(np.prod(terms.shape[kept:]))))


def first_winners(spec, *arrays, semiring):
    terms, kept = all_terms(spec, arrays, semiring)
    flat = (np.argmin if semiring == "min_plus" else np.argmax)(terms.reshape(*terms.shape[:kept], -1), -1)
    found = np.unravel_index(flat, terms.shape[kept:]) if terms.ndim > kept else ()
    return found[0] if len(found) == 1 else np.stack(found, -1) if found else np.empty((*flat.shape, 0), int)


def random_problem(rng, operands, extents=(1, 2, 3, 5), labels="abcde"):
    """A spec and shapes, with diagonals, broadcast axes, outer products and lone labels among them."""
    sizes = {label: int(rng.choice(extents)) for label in labels}
    terms = ["".join(rng.choice(list(labels), rng.integers(0, 5))) for _ in range(operands)]
    used = list(dict.fromkeys("".join(terms)))
    output = "".join(rng.permutation(used)[: rng.integers(0, len(used) + 1)])
    shapes = []
    for term in terms:
        own = {label: 1 if rng.random() < 0.1 else n for label, n in sizes.items()}
        shapes.append(tuple(own[label] for label in term))
    return f"{','.join(terms)}->{output}", shapes


def values_for(rng, shape, semiring="sum_product", dtype="float64", whole=False):
    """An array with its axes in a random order in memory. Whole numbers give exact sums, and ties."""
    order = rng.permutation(len(shape))
    stored = [shape[axis] for axis in order]
    array = np.asarray(rng.integers(-4, 5, stored) if whole else rng.standard_normal(stored))
    array = array > 0.5 if semiring == "boolean" else (abs(array) if semiring == "max_product" else array).astype(dtype)
    return np.asarray(array).transpose(np.argsort(order))


@contextmanager
def computing(block=semirings.BLOCK, by_reference=False):
    """In blocks of this many elements, and perhaps in the reference form that a device without kernels takes."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (semirings, virtual):
            patch.setattr(module, "BLOCK", block)
        for name in ("contract", "_reduce_terms", "contract_factored") if by_reference else ():
            patch.setattr(CPU, name, getattr(CPU, name).reference)
        if by_reference and block < 100:  # as on a GPU, where no operand is resolved while it is packed
            patch.setattr(virtual, "is_packed", lambda pair: False)
        yield


def on(device, array, requires_grad=False):
    return microtorch.from_numpy(np.asarray(array)).to(device).requires_grad_(requires_grad)


def assert_close(result, expected, tolerance=1e-10):
    result = result.numpy(force=True)
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result, expected, tolerance, tolerance)
