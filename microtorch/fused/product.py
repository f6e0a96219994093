"""The fused product as a primitive, and its gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import Shape
from microtorch.backends.common.fused import FORMATS, Coded, Finish, Format, PostStep, plain
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor
from microtorch.formulas import arithmetic
from microtorch.fused.operands import dequantize
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.primitives import primitive_of
from microtorch.ops.making.sampling import source_of
from microtorch.ops.multiplying import MATMUL

ADD: PostStep = (arithmetic.add, 0, 0)


class Recipe(NamedTuple):
    """All of a product but its tensors. `src` and `weights` describe those that are more than plain arrays."""

    src: Coded | None
    weights: Coded | None
    shape: Shape
    format: Format
    steps: Sequence[PostStep] = ()
    seed: int = 0
    stochastic: bool = False
    round_src: bool = False
    may_round: bool = False


def _multiply(backend: Backend, recipe: Recipe, src: Array, weights: Array, *operands: Array) -> Any:
    a, b, shape, form, steps, seed, stochastic, round_src, may_round = recipe
    finish = Finish(shape, form, steps, operands, seed, stochastic, may_round)
    found = backend.fused_matmul(a or plain(src), b or plain(weights), finish, round_src)
    return (backend.pack_pairs(found[0]), found[1]) if form.bits == 4 else found


def _widened(grad: Tensor) -> Tensor:
    return grad if grad.dtype is dtypes.float64 else grad.float()


def _gradient_of_src(grad: Tensor, recipe: Recipe, weights: Tensor, src_shape: Shape) -> Tensor:
    grad = _widened(grad)
    if recipe.weights is None or (recipe.weights.format.bits > 8 and not recipe.weights.scale):
        return MATMUL(grad, weights.to(grad.dtype), None, 1, 1, False, True, src_shape[:-2])
    turned = Recipe(None, recipe.weights.mT, (*recipe.shape[:-1], src_shape[-1]), FORMATS[grad.dtype._name])
    return product(turned, grad, weights)[0]


def _gradient_of_weights(grad: Tensor, recipe: Recipe, src: Tensor, weights_shape: Shape) -> Tensor:
    grad = _widened(grad)
    values = src.to(grad.dtype) if recipe.src is None else dequantize(src, recipe.src, grad.dtype)
    return MATMUL(values, grad, None, 1, 1, True, False, weights_shape[:-2])


# Gives the result and the dropout mask. Its gradients are right only where the steps are no more than a bias.
product = Primitive(
    "FusedMatMul", _multiply, src=_gradient_of_src, weights=_gradient_of_weights, operands=lambda grad: [grad]
)

# The seed of a product's dropout and stochastic rounding, as a Python integer.
draw_seed = Primitive(
    "DrawSeed",
    lambda backend: int(source_of(None).integers(2**63)),
    creates=True,
    draws=True,
    inspects=True,
    opaque=True,
)


def _rounded_rows(backend: Backend, src: Array, group: int) -> Array:
    return backend.dequantize(backend.round_rows(plain(src), group), np.float32)


# What `quantize_src` does to the source, for a product whose weights are no longer integers.
round_rows = Primitive("RoundRows", _rounded_rows, src=lambda grad: grad)


def _recorded_step(step: PostStep, x: Tensor, operand: Tensor | None) -> Tensor:
    formula, alpha, beta = step
    given = (x, alpha, beta) if operand is None else (x, operand.to(x.dtype), alpha, beta)
    result = primitive_of(formula)(*given[: len(formula.parameters)])
    # A comparison stays in the graph, with a gradient of zero, as `round` does.
    return where(x.new_zeros((), dtype=bool), x, result.to(x.dtype)) if formula.is_truth else result


def recorded_product(
    recipe: Recipe, src: Tensor, weights: Tensor, operands: Sequence[Any]
) -> tuple[Tensor, Tensor | None]:
    """The same result and mask, with each step after the bias as ops of its own, which keep what gradients need."""
    fused = int(bool(recipe.steps) and recipe.steps[0] == ADD)
    types = (src.dtype._name, weights.dtype._name, recipe.format.name)
    work = FORMATS["float64" if "float64" in types else "float32"]
    first = recipe._replace(format=work, steps=recipe.steps[:fused])
    x, mask = product(first, src, weights, *operands[:fused])[0], None
    # The kernel's dropout and rounding are reached through a product that sums nothing.
    nothing = x.new_empty((*x.shape[:-1], 0)), x.new_empty((0, x.shape[-1]))
    recipe = recipe._replace(src=None, weights=None, round_src=False)
    for step, operand in zip(recipe.steps[fused:], operands[fused:]):
        if step[0].name == "dropout":
            mask = product(recipe._replace(format=work, steps=[step]), *nothing, None)[1]
            x = where(mask, x * step[2], 0)
        else:
            x = _recorded_step(step, x, operand)
    if recipe.format is not work:
        x = product(recipe._replace(steps=[ADD]), *nothing, x)[0]
    return x, mask
