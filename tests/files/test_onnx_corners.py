"""Thousands of corner cases of single nodes give ONNX Runtime's results, or else the specification's."""

import numpy as np
import pytest

import microtorch
from files.onnx_corner_cases import FAMILIES, INT64_MAX, Case, data, ints, reals

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")
runtime = pytest.importorskip("onnxruntime")
helper = onnx.helper


def model_and_inputs(case):
    attributes = dict(case.attributes)
    opset, outputs = attributes.pop("opset", 21), [f"y{i}" for i in range(attributes.pop("outputs", 1))]
    names = ["" if x is None else f"x{i}" for i, x in enumerate(case.inputs)]
    inputs = {name: x for name, x in zip(names, case.inputs) if name}
    ports = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if name == "x0" else x.shape
        )
        for name, x in inputs.items()
    ]
    node = helper.make_node(case.op, names, outputs, **attributes)
    graph = helper.make_graph([node], "case", ports, list(map(helper.make_empty_tensor_value_info, outputs)))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), inputs


def ours(case):
    return microtorch.onnx.backend.run_model(*model_and_inputs(case))


def the_runtimes(case):
    """None if it refuses the case, as it does invalid ones and the types that it lacks."""
    model, inputs = model_and_inputs(case)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        return runtime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    except Exception:
        return None


def is_a_known_difference(case):
    """Those that docs/onnx.md lists. The test below gives the specification's answer to each."""
    op, (x, *others), attributes = case
    is_same = attributes.get("auto_pad", "").startswith("SAME")
    gap = attributes.get("dilations", [1])[0]
    if op == "ConvTranspose" and is_same and "output_shape" not in attributes:
        return any(step > (n - 1) * gap + 1 for step, n in zip(attributes.get("strides", []), others[0].shape[2:]))
    if op in ("MaxPool", "AveragePool") and x.ndim == 3:
        (step,), reach = attributes["strides"], (attributes["kernel_shape"][0] - 1) * gap + 1
        if is_same:
            return gap > 1
        return not attributes["ceil_mode"] and -step < x.shape[2] + sum(attributes.get("pads", [])) - reach < 0
    if op == "Slice" and len(others) == 4:
        return others[3][0] < 0 and others[1][0] in (INT64_MAX, 2**31 - 1)
    return (
        (op == "Sign" and x.dtype == np.float16 and x.size > 1)
        or (op == "Squeeze" and others[0] is not None and not others[0].size)
        or (op == "NonZero" and not x.ndim)
        or (op == "ReduceMean" and not x.size)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_corner_cases_give_the_runtimes_results(family):
    compared = 0
    for case in family():
        if not is_a_known_difference(case) and (results := the_runtimes(case)):
            compared += 1
            for found, wanted in zip(ours(case), results, strict=True):
                tolerance = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-7}.get(wanted.dtype.name)
                if tolerance:
                    np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=repr(case), strict=True)
                else:
                    np.testing.assert_array_equal(found, wanted, repr(case), strict=True)
    assert compared > 50


ROW = np.array([[[1, 2, 3]]], "f4")


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "wanted"),
    [
        ("ConvTranspose", [ROW, ROW[..., :1]], {"strides": [2], "auto_pad": "SAME_UPPER"}, [[[1, 0, 2, 0, 3, 0]]]),
        ("MaxPool", [ROW], {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}, [[[2, 3, 2]]]),
        ("MaxPool", [ROW], {"kernel_shape": [4], "strides": [2]}, [[[]]]),
        ("Slice", [ROW[0, 0], *ints([2], [INT64_MAX], [0], [-1])], {}, []),
        ("Sign", ints([np.nan, -2], dtype="f2"), {}, [np.nan, -1]),
        ("Squeeze", [ROW, *ints([])], {}, ROW),
        ("NonZero", reals(1), {}, np.zeros((0, 1))),
        ("ReduceMean", [data(0)], {}, [np.nan]),
    ],
)
def test_where_the_runtime_differs_we_follow_the_specification(op, inputs, attributes, wanted):
    (found,) = ours(Case(op, inputs, attributes))
    np.testing.assert_array_equal(found, np.array(wanted, found.dtype), strict=True)


@pytest.mark.parametrize(("op", "inputs", "attributes"), [("Squeeze", ints([2]), {}), ("Flatten", [], {"axis": 4})])
def test_an_axis_that_makes_no_sense_is_refused(op, inputs, attributes):
    with pytest.raises((RuntimeError, IndexError), match=rf"{op}: .*\(1, 1, 3\)"):
        ours(Case(op, [ROW, *inputs], attributes))
