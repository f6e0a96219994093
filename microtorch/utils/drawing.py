"""Drawing a recorded graph as SVG, in rows from the leaves down to the results."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from html import escape
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from microtorch.core.grad_mode import enable_grad
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import AccumulateGrad, Node, Tensor, describe, type_name
from microtorch.nn.modules.module import Module

FILLS = {"leaf": "#cfe5fb", "op": "#eeeeee", "result": "#d3f0cf", "cut": "#fdf0c8"}
LETTER, HEIGHT, PITCH, GAP = 7.3, 36, 64, 16  # in pixels: a letter's width, a box's height, a row's, and between boxes
LONGEST_LINE = 60

_touch = Primitive("Touch", lambda backend, x: x, view=True, sparse=True, x=lambda grad: grad)


@dataclass(eq=False)
class Box:
    """A node, or without a kind, the place where a long arrow crosses a row."""

    kind: str = ""
    title: str = ""
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of each output that is used
    inputs: list["Box"] = field(default_factory=list)
    users: list["Box"] = field(default_factory=list)
    row: int = 0  # counted from the bottom
    x: float = 0

    @property
    def lines(self) -> list[str]:
        whole = self.title, ", ".join(str(shape) for _, shape in sorted(self.shapes.items()))
        short = (line if len(line) <= LONGEST_LINE else line[: LONGEST_LINE - 3] + "..." for line in whole)
        return ["".join(letter if letter.isprintable() else "?" for letter in line) for line in short]

    @property
    def width(self) -> float:
        return max(map(len, self.lines)) * LETTER + GAP if self.kind else 0


def _explore(outputs: list[Tensor], names: dict[int, str], max_nodes: int) -> list[Box]:
    """The boxes nearest to the outputs. One box stands for all that is left out."""
    boxes: dict[Node, Box] = {}
    queue: list[Node] = []
    cut = Box("cut", f"cut at {max_nodes} nodes")

    def box_for(node: Node, output: int, shape: tuple[int, ...]) -> Box:
        if node not in boxes:
            if len(boxes) >= max_nodes:
                return cut
            if isinstance(node, AccumulateGrad):
                boxes[node] = Box("leaf", names.get(id(node.variable), "leaf"))
            else:
                boxes[node] = Box("op", node.name())
            queue.append(node)
        boxes[node].shapes[output] = shape
        return boxes[node]

    for tensor in outputs:
        with enable_grad():  # the new node's one edge says which node made the tensor, and as which of its outputs
            ((node, output),) = _touch(tensor).grad_fn.next_functions
        box = box_for(node, output, tensor._shape)
        if box.kind == "op":
            box.kind = "result"
    for node in queue:  # which grows meanwhile
        edges = zip(node.next_functions, node._input_shapes)
        found = [box_for(source, output, shape) for (source, output), shape in edges if source and shape is not None]
        boxes[node].inputs = list(dict.fromkeys(found))
    return [*boxes.values(), *[cut] * any(cut in box.inputs for box in boxes.values())]


def _in_rows(boxes: list[Box]) -> list[list[Box]]:
    """Put each box just above its highest user, and give longer arrows a place in each row that they cross."""
    for box in reversed(list(TopologicalSorter({box: box.inputs for box in boxes}).static_order())):
        for source in box.inputs:
            source.row = max(source.row, box.row + 1)
    rows: list[list[Box]] = [[] for _ in range(max(box.row for box in boxes) + 1)]
    crossings: dict[tuple[Box, int], Box] = {}  # the arrows from one box share a line, as far as they can
    for box in boxes:
        for place, source in enumerate(box.inputs):
            above = source
            for row in range(source.row - 1, box.row, -1):
                above = crossings.setdefault((source, row), Box(inputs=[above], row=row))
            box.inputs[place] = above
    for box in [*boxes, *crossings.values()]:
        rows[box.row].append(box)
        for source in box.inputs:
            source.users.append(box)
    return rows


def _settle(row: list[Box], wanted: list[float]) -> None:
    """Move the boxes as near as they can be to where they want to be, without touching."""
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + GAP)
    groups: list[list[float]] = []  # of boxes that push on each other, and so move as one
    for x, offset in zip(wanted, offsets):
        groups.append([x - offset])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    for box, offset, start in zip(row, offsets, (fmean(group) for group in groups for _ in group)):
        box.x = start + offset


def _arrange(rows: list[list[Box]]) -> None:
    """Put each box above its users. The small term keeps operands in their order."""
    for row in rows:
        wanted = {box: fmean([user.x + user.inputs.index(box) / 100 for user in box.users] or [0]) for box in row}
        row.sort(key=wanted.__getitem__)
        _settle(row, [wanted[box] for box in row])
        drift = fmean([box.x - wanted[box] for box in row if box.kind and box.inputs] or [0])
        for box in row:  # so that a chain of ops runs straight, with its leaves beside it
            box.x -= drift


def _svg(rows: list[list[Box]]) -> str:
    boxes = [box for row in rows for box in row]
    left = min(box.x - box.width / 2 for box in boxes) - GAP
    width = max(box.x + box.width / 2 for box in boxes) + GAP - left
    height = (len(rows) - 1) * PITCH + HEIGHT + 2 * GAP
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" text-anchor="middle" '
        f'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for box in boxes:
        x, top = round(box.x - left), GAP + (len(rows) - 1 - box.row) * PITCH
        for place, source in enumerate(sorted(box.inputs, key=lambda source: source.x), 1):
            start, end = round(source.x - left), round(x + box.width * (place / (len(box.inputs) + 1) - 0.5))
            bottom, middle = top - PITCH + HEIGHT, top - (PITCH - HEIGHT) // 2 - 2
            curve = f"M{start} {bottom}C{start} {middle} {end} {middle} {end} {top - 5}"
            ending = "v5m-3 -5l3 5l3 -5" if box.kind else f"v{HEIGHT + 5}"
            parts.append(f'<path d="{curve}{ending}" fill="none" stroke="#555"/>')
        if box.kind:
            parts.append(
                f'<rect x="{x - box.width / 2:.0f}" y="{top}" width="{box.width:.0f}" height="{HEIGHT}" rx="5" '
                f'fill="{FILLS[box.kind]}" stroke="#555"/>'
            )
            parts += [f'<text x="{x}" y="{top + y}">{escape(line)}</text>' for y, line in zip((15, 29), box.lines)]
    return "\n".join([*parts, "</svg>"])


@dataclass(repr=False)
class Drawing:
    svg: str

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "<drawing of a graph: display it in Jupyter, or save(path) it as SVG>"


def draw_graph(
    outputs: Tensor | Iterable[Tensor], names: Module | Mapping[str, Tensor] | None = None, *, max_nodes: int = 100
) -> Drawing:
    """Return a drawing of the history of `outputs`, which displays in Jupyter, and has `svg` and `save(path)`.

    Each box is an op with the shapes of its results, or a leaf that requires grad. `names`, a dictionary or a model,
    labels the leaves. A larger graph is cut to the `max_nodes` that are nearest to the outputs.
    """
    tensors = [outputs] if isinstance(outputs, Tensor) or not isinstance(outputs, Iterable) else list(outputs)
    if not tensors or not 1 <= max_nodes <= 500:
        raise ValueError(f"draw_graph: expected outputs and 1 to 500 nodes, got {len(tensors)} and {max_nodes}")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"draw_graph: expected tensors, got {type_name(tensor)}")
        if not tensor.requires_grad:
            raise RuntimeError(f"draw_graph: {describe(tensor)} does not require grad, so it has no history")
    named = names.named_parameters() if isinstance(names, Module) else (names or {}).items()
    rows = _in_rows(_explore(tensors, {id(tensor): str(name) for name, tensor in named}, max_nodes))
    _arrange(rows)
    return Drawing(_svg(rows))
