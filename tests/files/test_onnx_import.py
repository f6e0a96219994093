"""Loading ONNX models: the standard's own node tests, ONNX Runtime's answers, and bad files."""

import ast
import functools
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import microtorch
from microtorch.backends import CPU, Backend

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")
helper, numpy_helper, backend = onnx.helper, onnx.numpy_helper, microtorch.onnx.backend

PRODUCTS = {"Gemm", "MatMul", "Einsum", "GroupedMatMul", "MatMulInteger", "QLinearMatMul"}
DIFFERING = re.compile(  # docs/onnx.md gives the reasons
    r"test_(training_dropout(_default)?(_mask)?$|logsoftmax_small_log_probability_float(32|64)"
    r"|bernoulli|sce_small_loss_float(32|64)|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True)"
)


@functools.cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if case.model and len(case.model.graph.node) == 1]


def as_array(value):
    array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    return array.dtype, array if array.dtype.kind in "biu" else array.astype(np.float64)


def check_case(case, device="cpu"):
    for inputs, expected in case.data_sets:
        prepared = backend.prepare(case.model, device)
        first, _traced, replayed = (prepared.run(inputs) for _ in range(3))
        for found, wanted in zip([*first, *replayed], [*expected, *expected], strict=True):
            (dtype, found), (wanted_dtype, wanted) = as_array(found), as_array(wanted)
            rtol = max(case.rtol, 2**-6) if dtype.name == "bfloat16" else case.rtol  # as ONNX's own runner allows
            assert (dtype, found.shape) == (wanted_dtype, wanted.shape)
            np.testing.assert_allclose(found, wanted, rtol if dtype.kind not in "biu" else 0, case.atol)


@pytest.mark.parametrize("operator", sorted(PRODUCTS))
def test_every_standard_case_of_a_product_passes(operator, device):
    cases = [case for case in node_cases() if case.model.graph.node[0].op_type == operator]
    assert cases
    for case in cases:
        check_case(case, device)


def test_every_other_standard_case_passes_or_is_refused_at_load():
    passed, wrong = 0, {}
    for case in node_cases():
        if backend.is_compatible(case.model) and not DIFFERING.match(case.name):
            try:
                check_case(case)
                passed += 1
            except Exception as error:
                wrong[case.name] = " ".join(str(error).split())[:200]
    assert not wrong, "\n".join(map(str, wrong.items()))
    stated = re.search(r"\*\*([\d,]+) of", (Path(__file__).parents[2] / "docs" / "onnx.md").read_text())
    assert passed >= int(stated[1].replace(",", ""))


def model_of(nodes, inputs, constants, opset=17, outputs=("y",)):
    ports = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), [None] * v.ndim)
        for k, v in inputs.items()
    ]
    stored = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", ports, list(map(helper.make_empty_tensor_value_info, outputs)), stored)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def assert_like_the_runtime(op, x, constants, opset=17, tolerance=1e-5, **attributes):
    runtime = pytest.importorskip("onnxruntime")
    model = model_of([helper.make_node(op, ["x", *constants], ["y"], **attributes)], {"x": x}, constants, opset)
    (wanted,) = runtime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    prepared = backend.prepare(model)
    with microtorch.no_grad():
        results = [
            prepared.run([x])[0],
            prepared.run({"x": x}).y,
            microtorch.onnx.load(model)(microtorch.tensor(x)).numpy(),
        ]
    for found in results:
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, 0, tolerance * np.abs(wanted).max())


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("op", "opset", "attributes"),
    [
        ("Softmax", 11, {}),
        ("LogSoftmax", 12, {"axis": 0}),
        ("Softmax", 13, {"axis": 1}),
        ("Squeeze", 11, {"axes": [-1]}),
        ("Unsqueeze", 11, {"axes": [5, 1]}),
        ("ReduceSum", 11, {"axes": [0, 2], "keepdims": 0}),
        ("ReduceMean", 17, {"axes": [-2]}),
        ("Split", 11, {"split": [3], "axis": 1}),
        ("Dropout", 11, {"ratio": 0.3}),
        ("Relu", 7, {}),
        ("AveragePool", 19, {"kernel_shape": [3, 1], "strides": [2, 1], "ceil_mode": 1, "count_include_pad": 1}),
    ],
)
def test_older_forms_of_operators(op, opset, attributes):
    assert_like_the_runtime(op, normal(2, 3, 4, 1), {}, opset, **attributes)


@pytest.mark.parametrize("shape", [(5, 70), (2, 3, 70), (70,)])
def test_constant_weights(shape):
    rng = np.random.default_rng(0)
    assert_like_the_runtime("MatMul", normal(*shape), {"w": normal(70, 9)})
    assert_like_the_runtime("Gemm", normal(70, 4), {"w": normal(9, 70), "c": normal(9)}, transA=1, transB=1)
    codes = {
        "w": rng.integers(256, size=(70, 9), dtype=np.uint8),
        "zx": np.array(3, "u1"),
        "zw": np.arange(9, dtype="u1"),
    }
    assert_like_the_runtime("MatMulInteger", rng.integers(256, size=shape, dtype=np.uint8), codes, tolerance=0)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("k", "block"), [(64, 32), (75, 16)])
@pytest.mark.parametrize(("zeros", "level"), [(None, 0), ("codes", 1), ("codes", 4), (None, 4)])
def test_matmul_n_bits(bits, k, block, zeros, level):
    rng, blocks = np.random.default_rng(0), -(-k // block)
    constants = {
        "w": rng.integers(256, size=(9, blocks, block * bits // 8), dtype=np.uint8),
        "scales": normal(9, blocks),
    }
    if zeros:
        constants["zeros"] = rng.integers(256, size=(9, -(-blocks * bits // 8)), dtype=np.uint8)
    attributes = {"K": k, "N": 9, "bits": bits, "block_size": block, "accuracy_level": level, "domain": "com.microsoft"}
    assert_like_the_runtime(
        "MatMulNBits", normal(2, 3, k), constants, tolerance=2e-2 if level == 4 else 1e-5, **attributes
    )


def test_matmul_n_bits_with_fractional_zero_points():
    constants = {"w": np.arange(96, dtype=np.uint8).reshape(3, 2, 16), "scales": normal(6), "zeros": normal(6) + 7}
    assert_like_the_runtime(
        "MatMulNBits", normal(2, 64), constants, K=64, N=3, bits=4, block_size=32, domain="com.microsoft"
    )


def written(text, x, opset=17, **constants):
    """A model from lines like `y = Softmax(x, axis=1)`. An input that is a number becomes a float32 constant."""
    nodes, constants = [], dict(constants)
    for line in ast.parse(text.replace("; ", "\n")).body:
        inputs, outputs = list(map(ast.unparse, line.value.args)), ast.unparse(line.targets[0]).strip("()").split(", ")
        constants |= {name: np.array(name, "f") for name in inputs if name[0].isdigit()}
        attributes = {keyword.arg: ast.literal_eval(keyword.value) for keyword in line.value.keywords}
        nodes.append(helper.make_node(line.value.func.id, inputs, outputs, **attributes))
    return model_of(nodes, {"x": x}, constants, opset)


NORM = (
    "m = ReduceMean(x, axes=[-1]); c = Sub(x, m); p = Pow(c, 2); v = ReduceMean(p, axes=[-1]); e = Add(v, 0.1); "
    "d = Sqrt(e); n = Div(c, d); s = Mul(gain, n); y = Add(s, bias)"
)
GATE = "h = MatMul(x, w); z = Add(bias, h); r = Div(z, 1.4142135); e = Erf(r); g = Add(e, 1); "
DYNAMIC = (
    "q, step, zero = DynamicQuantizeLinear(x); s = Mul(step, gain); i = MatMulInteger(q, codes, zero, zeros); "
    "f = Cast(i, to=1); h = Mul(f, s); z = Add(h, bias); y = Relu(z)"
)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        (NORM, 1),
        (NORM.replace("axes=[-1]", "axes=[1]"), 9),
        (NORM.replace("Pow(c, 2)", "Pow(c, 4)"), 9),
        (NORM.replace("Sub(x, m)", "Sub(m, x)"), 9),
        (NORM.replace("Add(s, bias)", "Add(s, c)"), 9),
        (NORM.replace("y =", "t =") + "; y = Add(t, d)", 10),
        (GATE + "t = Mul(z, g); y = Mul(t, 0.5)", 1),
        (GATE + "t = Mul(0.5, z); y = Mul(g, t)", 1),
        (GATE + "t = Mul(g, 0.5); u = Mul(z, t); y = Add(u, z)", 3),
        (GATE + "t = Mul(z, g); y = Mul(t, 0.51)", 6),
        (GATE + "t = Mul(h, g); y = Mul(t, 0.5)", 7),
        (DYNAMIC, 3),
        (DYNAMIC.replace("Mul(step, gain)", "Mul(step, x)"), 3),
    ],
)
def test_layers_that_were_taken_apart_are_fused_and_near_misses_are_not(text, steps):
    runtime, x = pytest.importorskip("onnxruntime"), normal(2, 6, 6)
    integers = {"codes": (normal(6, 6) * 20).astype("i1"), "zeros": np.arange(6, dtype="i1")}
    model = written(text, x, w=normal(6, 6), gain=normal(6) + 2, bias=normal(6), **integers)
    node_by_node = runtime.SessionOptions()
    node_by_node.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, prepared = runtime.InferenceSession(model.SerializeToString(), node_by_node), backend.prepare(model)
    assert len(prepared._graph._steps) == steps
    for given in (x, x * 3 + 1, x[:1]):
        np.testing.assert_allclose(prepared.run([given]).y, session.run(None, {"x": given})[0], 2e-5, 2e-5)


def test_a_dynamically_quantised_layer_is_the_same_in_composed_form(as_cuda):
    as_cuda(Backend(np, "cuda", 0))
    x, integers = normal(2, 6), {"codes": (normal(6, 6) * 20).astype("i1"), "zeros": np.arange(6, dtype="i1")}
    model = written(DYNAMIC, x, gain=normal(6) + 2, bias=normal(6), **integers)
    np.testing.assert_array_equal(*(backend.run_model(model, x, device).y for device in ("CPU", "CUDA")), strict=True)


def test_what_follows_from_shapes_is_current_and_not_handed_out():
    prepared = backend.prepare(
        written("n = Shape(x); f = Cast(n, to=1); t = Neg(w); y = Mul(f, t)", normal(1), w=np.ones(1, "f"))
    )
    for length in (2, 2, 2, 5, 2):
        (y,) = prepared.run([normal(length)])
        assert y.tolist() == [-length]
        y += 1


@pytest.mark.parametrize("size", [0, 1, 37, 100_003])
def test_dynamic_quantisation_is_the_standards_formula(instruction_set, size):
    node = helper.make_node("DynamicQuantizeLinear", ["x"], ["codes", "scale", "zero"])
    for x in (normal(2 * size)[::2], abs(normal(size)), -abs(normal(size)), 0 * normal(size)):
        low, high = x.min(initial=0), x.max(initial=0)
        scale = (high - low) / 255 or np.float32(1)
        zero = np.rint(-low / scale)
        wanted = np.clip(np.rint(x / scale) + zero, 0, 255).astype("u1"), scale, zero.astype("u1")
        for found in (backend.run_node(node, [x]), Backend.spread_over_bytes(CPU, x)):
            for part, wanted_part in zip(found, wanted, strict=True):
                np.testing.assert_array_equal(part, wanted_part, strict=True)


def small_network():
    nodes = [
        helper.make_node("MatMul", ["x", "layer.0/weight"], ["h"]),
        helper.make_node("BatchNormalization", ["h", "scale", "bias", "mean", "training"], ["y"]),
    ]
    constants = {"layer.0/weight": normal(40, 40), "scale": normal(40), "bias": normal(40), "mean": normal(40)}
    return model_of(nodes, {"x": normal(1, 40)}, constants | {"training": np.ones(40, "f")})


def test_a_loaded_model_trains_all_but_its_statistics(device):
    model, x = microtorch.onnx.load(small_network()).to(device), microtorch.randn(30, 40, device=device)
    learns = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    assert learns == {"layer_0_weight": True, "scale": True, "bias": True, "mean": False, "training_": False}
    optimizer, losses = microtorch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(60):
        optimizer.zero_grad()
        (loss := model(x=x).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.02 * losses[0]


def test_inputs_are_checked_and_errors_name_the_node():
    model = microtorch.onnx.load(small_network())
    with pytest.raises(RuntimeError, match=r"'x' is int64 \(2, 40\)"):
        model(microtorch.ones(2, 40).long())
    with pytest.raises(TypeError, match=r"takes \['x'\]"):
        model()
    with pytest.raises(RuntimeError, match=r"(?s)\(2, 3\).*in the MatMul node"):
        model(microtorch.ones(2, 3))


def test_one_message_lists_all_that_is_missing():
    nodes = [
        helper.make_node("Col2Im", ["x"], ["a"]),
        helper.make_node("Mine", ["a"], ["b"], domain="example"),
        helper.make_node("Pad", ["b", "b"], ["c"], mode="mirror"),
        helper.make_node("Relu", ["c"], ["y"], slope=2),
    ]
    with pytest.raises(NotImplementedError, match="Col2Im, Pad with mode='mirror', Relu with slope=2, example.Mine"):
        microtorch.onnx.load(model_of(nodes, {"x": normal(2)}, {}))
    reordered = helper.make_node("MatMulNBits", ["x", "x", "x", "", "x"], ["y"], domain="com.microsoft")
    with pytest.raises(NotImplementedError, match="MatMulNBits with g_idx"):
        microtorch.onnx.load(model_of([reordered], {"x": normal(2)}, {}))
    with pytest.raises(NotImplementedError, match="Clip of opset 5"):
        microtorch.onnx.load(model_of([helper.make_node("Clip", ["x"], ["y"])], {"x": normal(2)}, {}, 5))


def test_resize_refuses_what_it_would_get_wrong():
    x, scales = np.arange(4, dtype="u1"), np.array([2], "f")
    with pytest.raises(NotImplementedError, match="Resize: expected a floating-point tensor"):
        backend.run_node(helper.make_node("Resize", ["x", "", "s"], ["y"], mode="linear"), [x, scales])
    with pytest.raises(NotImplementedError, match="Resize with nearest_mode='odd'"):
        backend.run_node(helper.make_node("Resize", ["x", "", "s"], ["y"], nearest_mode="odd"), [x, scales])


def test_every_truncation_is_named(tmp_path):
    data, path = small_network().SerializeToString(), tmp_path / "cut.onnx"
    for length in [*range(0, len(data) - 40, 97), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="cut.onnx is truncated"):
            microtorch.onnx.load(path)


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    path, x = tmp_path / "model" / "network.onnx", microtorch.ones(1, 40)
    path.parent.mkdir()
    onnx.save(small_network(), path, save_as_external_data=True, location="weights.bin")
    assert microtorch.equal(microtorch.onnx.load(path)(x), microtorch.onnx.load(small_network())(x))
    bare = onnx.load(path, load_external_data=False)
    with pytest.raises(ValueError, match="pass the model's path"):
        microtorch.onnx.load(bare)

    (tmp_path / "outside.bin").write_bytes((path.parent / "weights.bin").read_bytes())
    (path.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    (path.parent / "short.bin").write_bytes(b"1234")
    for location in ("../outside.bin", str(tmp_path / "outside.bin"), "link.bin", "absent.bin", "short.bin"):
        bare.graph.initializer[0].external_data[0].value = location
        path.write_bytes(bare.SerializeToString())
        with pytest.raises(ValueError, match="external data"):
            microtorch.onnx.load(path)


SENTENCES = [
    "A cat sits on the mat.",
    "Gradients of broadcast products are summed inside the matrix product.",
    "Yes",
    *(f"The train at {hour} o'clock is late." for hour in range(1, 9)),
]


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm_gives_the_runtimes_embeddings(file):
    runtime, hub, tokenizers = map(pytest.importorskip, ("onnxruntime", "huggingface_hub", "tokenizers"))
    try:
        path, vocabulary = (
            hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in (f"onnx/{file}", "tokenizer.json")
        )
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the model is not cached, and Hugging Face is out of reach")
    tokenizer = tokenizers.Tokenizer.from_file(vocabulary).compile()
    # A difference in a value's last bit can change its 8-bit code, and one such code can move the embedding as far as
    # quantising does. So each value that is quantised is compared as an output, and then taken from the runtime.
    theirs, ours = onnx.load(path), onnx.load(path)
    rounding = [node for node in ours.graph.node if node.op_type == "DynamicQuantizeLinear"]
    assert bool(rounding) == ("quantized" in file)
    for number, node in enumerate(rounding):
        for model in (theirs, ours):
            model.graph.output.append(helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, [None] * 3))
        node.input[0] = f"given {number}"
        ours.graph.input.append(helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, [None] * 3))
    session, prepared = runtime.InferenceSession(theirs.SerializeToString()), backend.prepare(ours)
    for sentences in (SENTENCES[:3], *([sentence] for sentence in SENTENCES)):
        rows = [[token for token in tokenizer.encode(sentence).ids if token] for sentence in sentences]
        ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
        inputs = {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": 0 * ids}
        wanted = session.run(None, inputs)
        found = prepared.run(inputs | {f"given {number}": x for number, x in enumerate(wanted[1:])})
        assert max(np.abs(x - y).max() for x, y in zip(found, wanted, strict=True)) < 1e-4
