"""Telling a file's weights from the constants that it also stores as initialisers.

ONNX has no mark for a weight. Where the exporter has recorded what each initialiser was, that decides. Elsewhere an
initialiser is a weight unless it looks like a constant. A mask or a setting is never a weight.
"""

import math
import re
from collections import defaultdict
from typing import Any

from onnx import ModelProto

from microtorch.core.tensor import Tensor
from microtorch.onnx.operators import OPERATORS
from microtorch.onnx.operators.table import Step

BUFFERS = "microtorch.buffers"  # our export lists them under this key, one a line
SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"  # PyTorch's default exporter lists its inputs' kinds
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"  # and, for what it computed ahead, the names of the sources
MASKING = -1e4  # the mildest number that is in use for hiding a score from softmax


def _notes(proto: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


def is_setting(step: Step, place: int) -> bool:
    if place >= len(step.inputs) - len(outer := step.keywords.get("outer", ())):  # the node's own graphs read it
        name = outer[place - len(step.inputs)]
        bodies = [x for x in step.keywords.values() if hasattr(x, "run_within")]
        return all(name in body._settings for body in bodies if name in body.input_names)
    return place in OPERATORS[step.kind].frozen


class Initialisers:
    def __init__(self, model: ModelProto, steps: list[Step]) -> None:
        self.model = model
        self.reads: dict[str, list[tuple[Step, int]]] = defaultdict(list)  # through any Identity nodes
        sources: dict[str, str] = {}
        for step in steps:
            names = [sources.get(name, name) for name in step.inputs]
            if step.kind == "Identity":
                sources[step.outputs[0]] = names[0]
            else:
                for place, name in enumerate(names):
                    self.reads[name].append((step, place))
        self.buffers = _notes(model).get(BUFFERS)
        self.kinds = {
            name: kind for kind, name in re.findall(r": (\w+) target='(.*?)'", _notes(model.graph).get(SIGNATURE, ""))
        }
        self.folded = {info.name: _notes(info).get(FOLDED_FROM) for info in model.graph.value_info}

    def is_only_a_setting(self, name: str) -> bool:
        return bool(self.reads[name]) and all(is_setting(*read) for read in self.reads[name])

    def is_weight(self, name: str, value: Tensor) -> bool:
        if self.is_only_a_setting(name) or _is_mask(value.detach()):
            return False
        if self.buffers is not None:
            return name not in self.buffers.split("\n")
        if name in self.kinds:
            return self.kinds[name] == "PARAMETER"
        if self.kinds and (sources := self.folded.get(name)):
            return any(self.kinds.get(source) == "PARAMETER" for source in re.findall(r"'(.*?)'", sources))
        return not self._looks_constant(name, value)

    def _looks_constant(self, name: str, value: Tensor) -> bool:
        if re.search(r"(^|/)Constant(OfShape)?(_\d+)?_output_0$", name):  # a Constant node that an optimiser has moved
            return True
        if value.numel() != 1:
            return False
        sums = [step.outputs[0] for step, _ in self.reads[name] if step.kind == "Add"]
        is_epsilon = any(step.kind == "Sqrt" for total in sums for step, _ in self.reads[total])
        # These two keep the numbers of a formula in Constant nodes, so a scalar among their initialisers was state.
        producer = self.model.producer_name
        stores_only_state = producer == "microtorch" or (producer == "pytorch" and self.model.ir_version < 10)
        is_anonymous = re.fullmatch(r"val_\d+", name) is not None
        return is_epsilon or is_anonymous or not (value.ndim or stores_only_state)


def _is_mask(value: Tensor) -> bool:
    """It has an infinity, which no training could move, or only zeros and numbers that hide a score."""
    if not value.numel():
        return False
    low, high = value.min().item(), value.max().item()
    if not -math.inf < low <= high < math.inf:
        return True
    return low <= MASKING + 16 and bool(((value == 0) | (value == low)).all())  # bfloat16 rounds it up by 16
