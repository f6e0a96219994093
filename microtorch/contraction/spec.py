"""Reading a spec such as "bij,bjk->bik": a label for every axis, and an extent for every label."""

import operator
import string
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from microtorch.ops.arguments import Shape

LETTERS = string.ascii_uppercase + string.ascii_lowercase
UNNAMED = "".join(chr(ord("①") + i) for i in range(64))  # labels for the axes that an ellipsis covers
BROADCAST = "_"  # in place of the label of an axis of size 1, where the label is longer elsewhere

Extents = dict[str, int]


class Labelling(NamedTuple):
    inputs: tuple[str, ...]
    output: str
    extents: Extents  # in order of first appearance


def distinct(labels: Iterable[str]) -> str:
    """Each label once, in order of first appearance."""
    return "".join(label for label in dict.fromkeys(labels) if label != BROADCAST)


def among(labels: Iterable[str], others: str) -> str:
    return "".join(label for label in distinct(labels) if label in others)


def without(labels: Iterable[str], others: str) -> str:
    return "".join(label for label in distinct(labels) if label not in others)


def split_arguments(op: str, arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The spec and the operands, from `spec, a, b`, from `spec, [a, b]`, or from `a, [0, 1], b, [1, 2], [0, 2]`."""
    if len(arguments) < 2:
        raise ValueError(f"{op}: expected a spec and at least one operand, or an operand and its list of labels")
    if isinstance(arguments[0], str):
        listed = len(arguments) == 2 and isinstance(arguments[1], list | tuple)
        return arguments[0], arguments[1] if listed else arguments[1:]
    spec = ",".join(_spelled(op, labels) for labels in arguments[1::2])
    if len(arguments) % 2:
        return f"{spec}->{_spelled(op, arguments[-1])}", arguments[:-1:2]
    return spec, arguments[::2]


def _spelled(op: str, labels: Any) -> str:
    if not isinstance(labels, list | tuple | range):
        raise TypeError(f"{op}: expected a spec first, or a list of labels after each operand, got {type(labels)}")
    for label in labels:
        if label is not ... and not (hasattr(label, "__index__") and 0 <= label < len(LETTERS)):
            raise ValueError(f"{op}: label {label!r} is neither Ellipsis nor an integer from 0 to {len(LETTERS) - 1}")
    return "".join("..." if label is ... else LETTERS[operator.index(label)] for label in labels)


def parse(op: str, text: str, shapes: Sequence[Shape]) -> Labelling:
    """Check a spec against its operands' shapes."""
    try:
        return _parse(text, shapes)
    except ValueError as error:
        raise RuntimeError(f"{op}: in {text!r}, {error}") from None


def _parse(text: str, shapes: Sequence[Shape]) -> Labelling:
    left, arrow, right = text.partition("->")
    terms = [_term(term, f"operand {i}") for i, term in enumerate(left.split(","))]
    if len(terms) != len(shapes):
        raise ValueError(f"there are labels for {len(terms)} operands, but {len(shapes)} were given")
    covered = [len(shape) - len(term.replace(".", "")) for term, shape in zip(terms, shapes)]
    for i, (term, count) in enumerate(zip(terms, covered)):
        if count < 0 or (count and "." not in term):
            raise ValueError(f"the labels {term.replace('.', '...')!r} do not fit operand {i}, of shape {shapes[i]}")
    unnamed = UNNAMED[: max(covered)]
    inputs = [term.replace(".", unnamed[len(unnamed) - count :]) for term, count in zip(terms, covered)]
    extents = _extents(inputs, shapes)

    if arrow:
        output = _term(right, "the output").replace(".", unnamed)
    else:
        output = unnamed + "".join(label for label in LETTERS if left.count(label) == 1)
    for label in output:
        if label not in extents:
            raise ValueError(f"the output's label {label!r} is in no operand")
        if output.count(label) > 1:
            raise ValueError(f"the output has label {label!r} more than once")
    marked = [
        "".join(label if n == extents[label] else BROADCAST for label, n in zip(labels, shape))
        for labels, shape in zip(inputs, shapes)
    ]
    return Labelling(tuple(marked), output, extents)


def _term(text: str, owner: str) -> str:
    """One operand's labels, with a single dot for its ellipsis."""
    before, ellipsis, after = (part.replace(" ", "") for part in text.partition("..."))
    for label in before + after:
        if label not in LETTERS:
            raise ValueError(f"{owner} has {label!r}, but takes only letters and one '...'")
    return before + ellipsis[:1] + after


def _extents(inputs: Sequence[str], shapes: Sequence[Shape]) -> Extents:
    extents: Extents = {}
    for i, (labels, shape) in enumerate(zip(inputs, shapes)):
        for label, n in zip(labels, shape):
            name = "an axis under '...'" if label in UNNAMED else f"label {label!r}"
            if n != shape[labels.index(label)]:
                raise ValueError(f"{name} is repeated in operand {i}, of shape {shape}, with different sizes")
            if extents.setdefault(label, n) == 1:
                extents[label] = n
            elif n not in (1, extents[label]):
                raise ValueError(f"{name} has size {n} in operand {i}, of shape {shape}, but {extents[label]} before")
    return extents
