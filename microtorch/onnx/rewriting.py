"""Puts back together the layers that exporters take apart, so that each runs as one op.

A pattern is a tuple of an operator and the patterns of its inputs, a number that must be a constant of that value,
or a label that stands for any value, the same one wherever it occurs.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.onnx.operators.table import Step

Labels = dict[str, str]
Replacement = tuple[str, list[str], dict[str, Any]] | None  # an operator, its inputs and its keywords

CENTRED = ("Sub", "x", ("ReduceMean", "x"))
DEVIATION = ("Sqrt", ("Add", ("ReduceMean", ("Pow", CENTRED, 2)), "epsilon"))
LAYER_NORM = ("Add", ("Mul", ("Div", CENTRED, DEVIATION), "scale"), "bias")
GATE = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1)
GELUS = [("Mul", ("Mul", "x", GATE), 0.5), ("Mul", ("Mul", "x", 0.5), GATE), ("Mul", "x", ("Mul", GATE, 0.5))]
LINEAR = ("Add", ("MatMul", "a", "b"), "bias")
INTEGER_LINEAR = ("Add", ("Mul", ("Cast", ("MatMulInteger", "a", "b", "a_zero", "b_zero")), "scale"), "bias")
# The attributes, less those at their defaults, that an operator must have wherever a pattern names it.
ATTRIBUTES: dict[str, dict[str, Any]] = {"ReduceMean": {"axes": [-1]}, "Cast": {"to": TensorProto.FLOAT}}
DEFAULTS = {"keepdims": 1, "approximate": "none", "saturate": 1, "kept": None}


class Rewriter:
    def __init__(self, steps: list[Step], outputs: list[str], constants: dict[str, Tensor]) -> None:
        self.steps, self.outputs, self.constants = steps, outputs, constants

    def apply(self, pattern: Any, replace: Callable[[Labels], Replacement]) -> None:
        """Replace each match of which nothing else reads the values in between."""
        self.makers = {step.outputs[0]: step for step in self.steps}
        reads = Counter([name for step in self.steps for name in step.inputs] + self.outputs)
        changes: dict[str, Step | None] = {}
        for root in self.steps:
            result = root.outputs[0]
            for labels, steps in self.matches(pattern, result, {}):
                inner = {step.outputs[0]: step for step in steps}
                inner_reads = Counter(name for step in inner.values() for name in step.inputs)
                is_alone = all(name == result or reads[name] == inner_reads[name] for name in inner)
                if is_alone and inner.keys().isdisjoint([*labels.values(), *changes]) and (new := replace(labels)):
                    changes |= dict.fromkeys(inner)
                    changes[result] = Step(new[0], root.name, new[1], [result], new[2], [], [])
                    break
        self.steps = [kept for step in self.steps if (kept := changes.get(step.outputs[0], step))]

    def matches(self, pattern: Any, name: str, labels: Labels) -> Iterator[tuple[Labels, list[Step]]]:
        """Each way in which the value of this name fits a pattern: its labels, and the steps that it covers."""
        if isinstance(pattern, str):
            if labels.get(pattern, name) == name:
                yield labels | {pattern: name}, []
        elif not isinstance(pattern, tuple):
            if self.is_number(name) and (x := self.constants[name]).item() == np.array(pattern, x.dtype._numpy):
                yield labels, []
        elif (step := self.makers.get(name)) and step.kind == pattern[0] and len(step.inputs) == len(pattern) - 1:
            attributes = {key: x for key, x in step.keywords.items() if key not in DEFAULTS or x != DEFAULTS[key]}
            if attributes == ATTRIBUTES.get(step.kind, {}):
                for inputs in [step.inputs, step.inputs[::-1]][: 1 + (step.kind in ("Add", "Mul"))]:
                    found = [(labels, [step])]
                    for part, source in zip(pattern[1:], inputs):
                        found = [
                            (new, old + more) for known, old in found for new, more in self.matches(part, source, known)
                        ]
                    yield from found

    def is_number(self, name: str) -> bool:
        return name in self.constants and not self.constants[name].ndim and self.constants[name].is_floating_point()

    def layer_norm(self, labels: Labels) -> Replacement:
        if not self.is_number(labels["epsilon"]):
            return None
        keywords = {"epsilon": self.constants[labels["epsilon"]].item(), "outputs": 1}
        return "LayerNormalization", [labels[key] for key in ("x", "scale", "bias")], keywords

    def linear(self, labels: Labels, activation: str | None) -> Replacement:
        b, bias = self.constants.get(labels["b"]), self.constants.get(labels["bias"])
        if b is None or bias is None or b.ndim != 2 or bias._shape != b._shape[1:] or bias.dtype is not dtypes.float32:
            return None
        kind, keys = "MatMul+Add", ["a", "b", "bias"]
        if "scale" in labels:
            kind, keys = "MatMulInteger+Mul+Add", ["a", "b", "a_zero", "b_zero", "scale", "bias"]
        return kind, [labels[key] for key in keys], {"activation": activation, "kept": None}


def rewritten(steps: list[Step], outputs: list[str], constants: dict[str, Tensor], trainable: bool) -> list[Step]:
    """Steps that give the same outputs. `constants` are the values that neither training nor a call can change."""
    graph = Rewriter(steps, outputs, constants)
    # The fused form differs in its last bits, and rounding to 8 bits afterwards can grow those through the layers.
    if not any(step.kind == "DynamicQuantizeLinear" for step in steps):
        graph.apply(LAYER_NORM, graph.layer_norm)
    for pattern in GELUS:
        graph.apply(pattern, lambda labels: ("Gelu", [labels["x"]], {}))
    for layer in () if trainable else (LINEAR, INTEGER_LINEAR):
        for activation in ("Gelu", "Relu", None):
            graph.apply((activation, layer) if activation else layer, partial(graph.linear, activation=activation))
    return graph.steps
