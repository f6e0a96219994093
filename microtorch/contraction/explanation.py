"""What a contraction will do, without doing it."""

from typing import Any, NamedTuple

from microtorch.backends.common.arrays import contiguous_strides
from microtorch.contraction.execution import pair_for, result_dtype, setting_for
from microtorch.contraction.functions import checked_plan
from microtorch.contraction.layout import lay_out
from microtorch.contraction.operands import Virtual
from microtorch.contraction.pair import Labelled
from microtorch.contraction.spec import distinct
from microtorch.contraction.steps import routed_side
from microtorch.contraction.virtual import is_packed
from microtorch.ops.arguments import Shape


class Stage(NamedTuple):
    sources: tuple[int, ...]  # the operands are numbered first, and each stage's result takes the next number
    spec: str
    route: str
    sizes: Shape  # batch, M, N and K
    cost: int  # terms, each a multiplication and an addition
    elements: int  # of the result


class Explanation(NamedTuple):
    """The stages of a contraction, in order. Print it for a table."""

    stages: tuple[Stage, ...]

    @property
    def cost(self) -> int:
        return sum(stage.cost for stage in self.stages)

    def __str__(self) -> str:
        rows = [("takes", "spec", "route", "batch x M x N x K", "terms", "elements")]
        for sources, spec, route, sizes, cost, elements in self.stages:
            takes, box = ", ".join(map(str, sources)), " x ".join(map(str, sizes))
            rows.append((takes, spec, route, box, f"{cost:,}", f"{elements:,}"))
        rows.append(("in all", "", "", "", f"{self.cost:,}", ""))
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(spec: str, *operands: Any, semiring: str = "sum_product", return_indices: bool = False) -> Explanation:
    """Return the order, routes and cost of `contract` on these arguments."""
    plan = checked_plan("explain", spec, operands, semiring, return_indices)
    setting = setting_for("explain", plan, semiring, result_dtype("explain", semiring, operands), operands)
    terms, strides = [], []
    for x, labels in zip(operands, plan.spec.inputs):
        own = contiguous_strides(x.shape) if isinstance(x, Virtual) else x._array.strides
        terms.append(Labelled(x, labels if isinstance(x, Virtual) else distinct(labels)))
        strides.append(tuple(sum(s for s, mine in zip(own, labels) if mine == label) for label in distinct(labels)))

    stages = []
    for step in () if plan.empty else plan.steps:
        pair = pair_for(setting, step, terms)
        (left, right), first, last = pair.inputs, strides[step.sources[0]], strides[step.sources[-1]]
        last = last if len(step.sources) == 2 else (0,) * len(right)
        layout = lay_out(pair.inputs, step.output, pair.shape(left), first, pair.shape(right), last, return_indices)
        if routed_side(pair, return_indices) is not None:
            route = "routed"
        elif pair.left.is_virtual or pair.right.is_virtual:
            route = "packed" if is_packed(pair) else "blocks"
        else:
            route = layout.route if len(step.sources) == 2 else "reduce" if pair.summed else "view"
        text, cost = f"{','.join(step.inputs)}->{step.output}", 0 if route == "view" else pair.size(left + right)
        stages.append(Stage(step.sources, text, route, layout.sizes, cost, pair.size(step.output)))
        terms.append(Labelled(None, step.output))
        strides.append(layout.strides)
    return Explanation(tuple(stages))
