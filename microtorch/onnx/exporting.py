"""Writing a model as an ONNX file."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, helper

from microtorch.core import dtypes
from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, describe
from microtorch.nn import Module
from microtorch.onnx import layer_emitters, recurrent_emitters  # noqa: F401  (adds its rows)
from microtorch.onnx.building import Builder
from microtorch.onnx.exploring import Explorer
from microtorch.onnx.formula_emitters import emitter_for
from microtorch.onnx.loading import Imported
from microtorch.onnx.reading import FIRST_OPSET, LAST_OPSET
from microtorch.onnx.tensors import element_type_of
from microtorch.onnx.tracing import FittedSize, Noted, Run, Sizes, Trace, Untraceable, Wire, merged, trace
from microtorch.onnx.weights import BUFFERS
from microtorch.ops.making.creation import arange
from microtorch.serialization.files import File, write

Axes = list[dict[int, str]]  # for each input, the names of its open axes
MISFITS = (RuntimeError, IndexError, ValueError)  # what an op raises for sizes that do not fit
# A graph with one of these attributes rounds to 8 or 16 bits on the way, whatever the type of its results.
COARSE = {("accuracy_level", 4), ("to", onnx.TensorProto.FLOAT16), ("to", onnx.TensorProto.BFLOAT16)}
MOST_BYTES = 2**31 - 2**20  # protobuf's limit on a message, less room for the graph


def _leaves(tree: Any) -> list[Tensor]:
    if isinstance(tree, Mapping | tuple | list):
        return [leaf for item in (tree.values() if isinstance(tree, Mapping) else tree) for leaf in _leaves(item)]
    return [tree] if isinstance(tree, Tensor) else []


def _refilled(tree: Any, tensors: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _refilled(item, tensors) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([_refilled(item, tensors) for item in tree])
    return next(tensors) if isinstance(tree, Tensor) else tree


def _named(role: str, given: Sequence[str] | None, count: int) -> list[str]:
    if isinstance(given, str):
        raise TypeError(f"onnx.export: {role}_names must be a list of names, not {given!r}")
    given = list(given or ())
    if len(given) > count:
        raise RuntimeError(f"onnx.export: got {len(given)} {role}_names for {count} {role}s")
    return given + [role if count == 1 else f"{role}_{i}" for i in range(len(given), count)]


def _open_axes(spec: Any, name: str, rank: int) -> dict[int, str]:
    """From a list of axes, or a dictionary of their names, in which None or a size leaves an axis fixed."""
    named = spec if isinstance(spec, Mapping) else dict.fromkeys(spec or (), "")
    if wrong := [axis for axis in named if axis not in range(-rank, rank)]:
        raise ValueError(f"onnx.export: {name!r} has {rank} dimensions, so no axis {wrong[0]!r}")
    opened = {axis: label for axis, label in named.items() if not isinstance(label, int | None)}
    return {axis % rank: getattr(label, "__name__", label) or f"{name}_{axis}" for axis, label in opened.items()}


def _given_axes(inputs: list[Tensor], names: list[list[str]], by_name: Mapping[str, Any], by_place: Any) -> Axes:
    """Read `dynamic_axes`, or else `dynamic_shapes`, where a list has a name for each axis."""
    if unknown := [name for name in by_name if name not in names[0] + names[1]]:
        raise ValueError(f"onnx.export: dynamic_axes names {unknown[0]!r}, which is not among {names}")
    if not by_place:
        specs = [by_name.get(name) for name in names[0]]
    elif isinstance(by_place, Mapping) or len(by_place) != len(inputs):
        raise ValueError(f"onnx.export: dynamic_shapes must be a tuple with an entry for each of {names[0]}")
    else:
        specs = [dict(enumerate(spec)) if isinstance(spec, Sequence) else spec for spec in by_place]
    return [_open_axes(spec, name, x.ndim) for spec, name, x in zip(specs, names[0], inputs)]


def _probes(inputs: list[Tensor], axes: Axes) -> list[Sizes]:
    """Sizes to trace at: no larger than the example's unless that is tiny, since a model may have a longest input."""
    example = {label: x._shape[axis] for x, named in zip(inputs, axes) for axis, label in named.items()}
    base = {label: max(n, 5) for label, n in example.items()}
    smaller = [base | {label: n - 1} for label, n in base.items()]
    return [base, *smaller, {label: n - 2 for label, n in base.items()}] if base else [base, base]


def _resized(inputs: list[Tensor], axes: Axes, sizes: Sizes) -> list[Tensor]:
    resized = []
    for x, named in zip(inputs, axes):
        for axis, label in named.items():
            x = x.detach().index_select(axis, arange(sizes[label], device=x.device) % x._shape[axis])
        resized.append(x)
    return resized


def _needed(traced: Trace) -> list[Noted]:
    """The calls that the outputs depend on."""
    wanted, calls = {value.number for value in traced.outputs}, []
    for call in reversed(traced.calls):
        if any(result is not None and result.number in wanted for result in call.results):
            wanted |= {x.number for x in call.arguments if isinstance(x, Wire)}
            calls.append(call)
    return calls[::-1]


def _port(name: str, value: Wire) -> onnx.ValueInfoProto:
    def extent(n: Any) -> int | str | None:
        if isinstance(n, FittedSize) and (n.factor, len(n.axes), n.offset) == (1, 1, 0):
            return n.axes[0]
        return n if isinstance(n, int) else None

    return helper.make_tensor_value_info(name, element_type_of(value.dtype), [extent(n) for n in value.shape])


def _build(model: Module, traced: Trace, axes: Axes, names: list[list[str]], opset: int) -> ModelProto:
    calls = _needed(traced)
    emitters: dict[str, Any] = {name: emitter_for(name) for name in {call.name for call in calls}}
    if missing := sorted(name for name, found in emitters.items() if found is None):
        raise NotImplementedError(f"onnx.export: these ops have no ONNX form yet: {', '.join(missing)}")

    state = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    g = Builder(opset, [*names[0], *names[1], *state.values()])
    g.state = {key: name + "_" * (name in names[0] + names[1]) for key, name in state.items()}
    g.names = {value.number: name for value, name in zip(traced.inputs, names[0])}
    g.axes = {label: (value, axis) for value, named in zip(traced.inputs, axes) for axis, label in named.items()}
    for call in calls:
        g.op = call.name
        made = emitters[call.name](g, call.results[0], *call.arguments)
        g.names.update(
            zip((x.number for x in call.results if x is not None), [made] if isinstance(made, str) else made)
        )
    for value, name in zip(traced.outputs, names[1]):
        g.add("Identity", value)
        g.nodes[-1].output[0] = name
    if sum(len(tensor.raw_data) for tensor in g.initializers) > MOST_BYTES:
        raise NotImplementedError("onnx.export: the weights take more than 2 GiB, the most that one ONNX file holds")

    ports = [[_port(*pair) for pair in zip(*side)] for side in zip(names, (traced.inputs, traced.outputs))]
    opsets = [helper.make_opsetid("", opset)]
    version = helper.find_min_ir_version_for(opsets)
    opsets += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in g.nodes} - {""}]
    graph = helper.make_graph(g.nodes, type(model).__name__, ports[0], ports[1], g.initializers)
    exported = helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name="microtorch")
    helper.set_model_props(exported, {BUFFERS: "\n".join(g.state[id(buffer)] for buffer in model.buffers())})
    if g.inexact:
        nodes = ", ".join(sorted(g.inexact))
        warnings.warn(f"onnx.export: for ONNX Runtime to load it, the graph computes {nodes}", stacklevel=4)
    return exported


def _altered(x: Tensor) -> Tensor:
    """Other values within the same range. Whole numbers may be masks or indices, so they only change places."""
    x = x.detach().flip(tuple(range(x.ndim)))
    return x.where(x == x.round(), 0.75 * x) if x.dtype.is_floating_point and x.dtype.itemsize > 1 else x


def _agree(wanted: Tensor, found: Tensor, rounds: bool) -> bool:
    tolerance = 0.05 if rounds or wanted.dtype.itemsize == 2 else 1e-3
    a, b = (x.to(dtypes.float64).numpy(force=True) for x in (wanted, found))
    scale = np.abs(a[np.isfinite(a)]).max(initial=1e-3)
    return a.shape == b.shape and np.allclose(a, b, 0, tolerance * scale, equal_nan=True)


def _verify(exported: ModelProto, run: Run, inputs: list[Tensor], axes: Axes, others: list[Sizes]) -> None:
    """Compare on the example, then at other sizes with other values, which shows up values read in Python."""
    try:
        onnx.checker.check_model(exported, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise NotImplementedError(f"onnx.export: the opset cannot hold this model; try a later one. {error}") from None
    graph = Imported(exported, trainable=False).to(inputs[0].device)
    rounds = any((a.name, a.i) in COARSE for node in exported.graph.node for a in node.attribute)
    for given in inputs, *([_altered(x) for x in _resized(inputs, axes, sizes)] for sizes in others):
        try:
            wanted = run([x.clone() for x in given])
        except Exception:  # the model takes no such inputs, so its graph need not
            continue
        differs = Untraceable(
            f"onnx.export: on other inputs, {', '.join(map(describe, given))}, the graph does not give the model's "
            "results. The model may branch on its data, read values with item(), or round a size that is open"
        )
        try:
            found = _leaves(graph(*given))
        except MISFITS as error:
            raise differs from error
        if len(found) != len(wanted) or not all(_agree(a, b, rounds) for a, b in zip(wanted, found)):
            raise differs


def export(
    model: Module,
    args: Any = (),
    f: File | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamic_axes: Mapping[str, Any] | None = None,
    dynamic_shapes: Sequence[Any] | None = None,
    export_params: bool = True,
    verbose: bool | None = None,
    do_constant_folding: bool = True,
    dynamo: bool | None = None,
) -> ModelProto:
    """Trace `model(*args, **kwargs)` in evaluation mode, write it to `f` if that is given, and return it.

    The first axis of the inputs is left open, as "batch", where the model allows. `dynamic_axes` (by input name) or
    `dynamic_shapes` (by place) choose other open axes, and the outputs' follow from those. The default opset is 20.
    `do_constant_folding` and `dynamo` choose among PyTorch's ways to the same results, and change nothing here.
    """
    opset = 20 if opset_version is None else opset_version
    if not FIRST_OPSET <= opset <= LAST_OPSET:
        raise ValueError(f"onnx.export: opset_version must be from {FIRST_OPSET} to {LAST_OPSET}, got {opset}")
    if not export_params:
        raise NotImplementedError("onnx.export: export_params=False is not supported")
    call = (args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    if not isinstance(model, Module) or not (inputs := _leaves(call)):
        raise TypeError(f"onnx.export: expected a Module and tensors for it, got a {type(model).__name__} and {args!r}")

    def run(tensors: list[Tensor]) -> list[Tensor]:
        positional, keywords = _refilled(call, iter(tensors))
        return _leaves(model(*positional, **keywords))

    def attempt(axes: Axes) -> ModelProto:
        sizes = _probes(inputs, axes)
        try:
            traces = [trace(model, run, _resized(inputs, axes, at)) for at in sizes]
        except MISFITS as error:
            if isinstance(error, NotImplementedError):
                raise
            raise Untraceable(
                f"onnx.export: the model does not run at other sizes of the open axes: {error}"
            ) from error
        if sizes[0]:
            traced, doubted = Explorer(model, run, partial(_resized, inputs, axes), traces, sizes).explore()
        else:
            traced, doubted = merged(traces, sizes), []
        exported = _build(model, traced, axes, names, opset)
        near, half = {label: n - 1 for label, n in sizes[0].items()}, {k: max(n // 2, 3) for k, n in sizes[0].items()}
        others = {tuple(at.values()): at for at in (near, half, *doubted)}
        _verify(exported, run, inputs, axes, list(others.values()))
        return exported

    modes = {layer: layer.training for layer in model.modules()}
    try:
        with no_grad():
            model.eval()
            if not (count := len(run([x.clone() for x in inputs]))):
                raise ValueError("onnx.export: the model returns no tensor, nor a tuple, list or dictionary of them")
            names = [_named("input", input_names, len(inputs)), _named("output", output_names, count)]
            if len({*names[0], *names[1]}) < len(inputs) + count:
                raise ValueError(f"onnx.export: the names of the inputs and outputs must all differ, got {names}")
            axes = _given_axes(inputs, names, dynamic_axes or {}, dynamic_shapes)
            if dynamic_axes is not None or dynamic_shapes is not None:
                exported = attempt(axes)
            else:
                try:
                    exported = attempt(
                        [{0: "batch"} if x.ndim and x._shape[:1] == inputs[0]._shape[:1] else {} for x in inputs]
                    )
                except Untraceable as error:
                    exported = attempt(axes)
                    warnings.warn(f"{error}. So the batch size is fixed", stacklevel=2)
    finally:
        for layer, mode in modes.items():
            layer.training = mode

    if verbose:
        print(onnx.printer.to_text(exported.graph))
    if f is not None:
        write("onnx.export", f, [memoryview(exported.SerializeToString())])
    return exported
