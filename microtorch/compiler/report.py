"""`explain`: what `compile` or `capture` has made of a function."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from microtorch._kernels.jobs import Accelerated
from microtorch.backends import CPU
from microtorch.compiler.capturing import Captured
from microtorch.compiler.launching import Launcher
from microtorch.core.tensor import type_name
from microtorch.graphs.executor import Executable, Instruction
from microtorch.graphs.planning import LARGEST_COPIED


def _why_in_python(step: Instruction) -> str | None:
    """None for a native job: one that is prepared ahead, or at each run because its tensors are large or move."""
    call = step.call
    if call.backend is None:
        return "it changes Python's own state"
    if call.backend is not CPU:
        return "it launches a GPU kernel"
    if step.job or call.formula or call.is_product or (not call.written and all(x.root is not x for x in call.makes())):
        return None if call.makes() or step.job or call.written else "it checks values"
    if type(call.kernel) is not Accelerated and call.prepare is None:
        return "it is not one native job"
    is_large = any(x.form.nbytes > LARGEST_COPIED for x in call.makes())
    return None if step.holes or is_large else "its kernel has no job for these operands"


def _counted(lines: Counter[str], heading: str) -> Iterator[str]:
    if lines:
        yield f"  {heading}:"
        yield from (f"    {count:4} x {line}" for line, count in lines.most_common())


def _described(name: str, program: Executable, runs: int, launcher: Launcher | None = None) -> Iterator[str]:
    steps = [step for step in (program.plan.steps if program.plan else ()) if step.call.labels != ["settings"]]
    fused, left = Counter[str](), Counter[str]()
    for step in steps:
        labels = step.call.labels
        if len(labels) > 1:
            fused[f"{' + '.join(labels)} -> {(step.call.makes() or step.call.written)[0].form.shape}"] += 1
        if reason := _why_in_python(step):
            left[f"{' + '.join(labels)}: {reason}"] += 1
    ops, jobs = sum(len(step.call.labels) for step in steps), sum(step.job is not None for step in steps)
    heading = f"{name}, run {runs} times: {ops} ops in {len(steps)} steps"
    if launcher is None:
        yield f"{heading}, of which {jobs} are prepared ahead"
    elif launcher.obstacle:
        yield f"{heading}, which are no CUDA graph, since {launcher.obstacle}"
    else:
        yield f"{heading}, launched {launcher.launches} times as one CUDA graph"
        left.clear()
    yield from _counted(fused, "fused")
    yield from _counted(left, "in Python")


def explain(function: Any) -> str:
    """Describe what `compile` or `capture` has made of the calls so far: the fused groups, and what stayed in Python.

    Call the function or module a few times first, with `backward` if that is to be shown.
    """
    if isinstance(function, Captured):
        if function._obstacle:
            return f"It runs in Python at every call, since {function._obstacle}."
        replays = [each for replays in function._replays.values() for each in replays]
        programs, kind, stops = [(x.program, x.runs, x.launcher) for x in replays if x.program], "trace", []
    elif deferral := getattr(function, "_deferral", None):
        programs, kind = deferral.programs(), "graph"
        stops = [f"  {label}: {reason}" for label, reason in deferral.stops.items()]
        stops += ["  everything, after a trial: it has found nothing to fuse"] if programs and not deferral.pays else []
    else:
        raise TypeError(f"compiler.explain: expected what compile or capture returned, got {type_name(function)}")
    lines = [line for i, each in enumerate(programs) for line in _described(f"{kind} {i + 1}", *each)]
    lines += ["not deferred:", *stops] if stops else []
    return "\n".join(lines) or "Nothing has been called often enough to be made a graph."
