"""ONNX's branches, loops and random operators, and a speech model that needs the last."""

import copy
import pickle

import numpy as np
import pytest

import microtorch

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")
runtime = pytest.importorskip("onnxruntime")
backend, helper, FLOAT = microtorch.onnx.backend, onnx.helper, onnx.TensorProto.FLOAT


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')


NESTED = """
g (float[N] x, int64 n) => (float[N] y, float[?, 1] sums, float[?, N] all) <float[1] w = {1.5}, float[1] top = {9}> {
    none = SequenceEmpty()
    y, items, sums = Loop(n, , x, none) <body = step (int64 i, bool go, float[N] v, seq(float[N]) so_far)
        => (bool more, float[N] next, seq(float[N]) longer, float[1] sum) <float[1] shift = {0.25}> {
        sum = ReduceSum(v)
        zero = Constant<value = float[1] {0}>()
        up = Greater(sum, zero)
        next = If(up) <
            then_branch = a () => (float[N] r) { r = Mul(v, w) },
            else_branch = b () => (float[N] r) { t = Sub(shift, v) r = Add(t, x) }>
        more = Less(sum, top)
        longer = SequenceInsert(so_far, next)
    }>
    ended = SequenceInsert(items, x)
    all = ConcatFromSequence<axis = 0, new_axis = 1>(ended)
}"""
SCAN = """
g (float[2, N] x, int64 n) => (float[2] y, float[2, N] all) <float[2] start = {1, 2}> {
    y, all = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
        body = step (float[2] h, float[2] v) => (float[2] next, float[2] out) { next = Sub(v, h) out = Mul(next, h) }
    >(start, x)
}"""


@pytest.mark.parametrize(("text", "shape"), [(NESTED, (3,)), (SCAN, (2, 4))], ids=["Loop", "Scan"])
def test_each_call_takes_its_own_branches_and_trips(text, shape, device):
    model, rng = parsed(text), np.random.default_rng(0)
    session, prepared = runtime.InferenceSession(model.SerializeToString()), backend.prepare(model, device)
    loaded = pickle.loads(pickle.dumps(copy.deepcopy(microtorch.onnx.load(model)))).to(device)
    for n in (3, 3, 3, 3, 3, 0, 1, 50, 50):
        inputs = {"x": rng.standard_normal(shape, np.float32), "n": np.array(n)}
        tensors = loaded(**{name: microtorch.tensor(x, device=device) for name, x in inputs.items()})
        for found in prepared.run(inputs), [y.numpy(force=True) for y in tensors]:
            for ours, theirs in zip(found, session.run(None, inputs), strict=True):
                np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, strict=True)


def test_gradients_pass_through_a_loop_to_the_weights_outside_and_inside_it():
    model = microtorch.onnx.load(parsed(NESTED))
    model(microtorch.tensor([-1.0, -2.0]), microtorch.tensor(3))[0].sum().backward()  # twice `shift * w * w`
    grads = {name: p.grad.item() for name, p in model.named_parameters() if p.grad is not None}
    assert grads == {"w": 2 * 2 * 0.25 * 1.5, "body.shift": 2 * 1.5**2}


def test_statistics_that_a_branch_reads_do_not_train():
    text = """g (float[N, 2] x, bool c) => (float[N, 2] y) <float[2] w = {1, 2}, float[2] stat = {3, 4}> {
        y = If(c) <then_branch = a () => (float[N, 2] r) { r = BatchNormalization(x, w, w, stat, stat) },
                   else_branch = b () => (float[N, 2] r) { r = Identity(x) }> }"""
    model = microtorch.onnx.load(parsed(text))
    assert (model.w.requires_grad, model.stat.requires_grad) == (True, False)


def test_a_branch_does_not_hand_out_its_weights():
    branch = "b () => (float[1] r) <float[1] w = {2}> { r = Identity(w) }"
    text = f"g (bool c) => (float[1] y) {{ y = If(c) <then_branch = {branch}, else_branch = {branch}> }}"
    prepared = backend.prepare(parsed(text))
    for _ in range(4):
        (y,) = prepared.run([np.array(True)])
        assert y.tolist() == [2]
        y += 1


def loops(depth, op="Neg"):
    inner = f"v{depth} = {op}(x)"
    for i in reversed(range(depth)):
        ports = f"(int64 i{i}, bool c{i}, float u{i}) => (bool d{i}, float v{i + 1})"
        inner = f"v{i} = Loop(n, , x) <body = b {ports} {{ d{i} = Identity(c{i}) {inner} }}>"
    return parsed(f"g (float x, int64 n) => (float v0) {{ {inner} }}")


def test_trips_and_nesting_have_limits(monkeypatch):
    monkeypatch.setattr("microtorch.onnx.operators.control.MOST_TRIPS", 110)
    model, x = microtorch.onnx.load(loops(2)), microtorch.tensor(2.0)
    with pytest.raises(RuntimeError, match="more than 110 trips"):
        model(x, microtorch.tensor(11))
    assert model(x, microtorch.tensor(10)).item() == -2
    assert microtorch.onnx.load(loops(16))(x, microtorch.tensor(1)).item() == -2
    with pytest.raises(NotImplementedError, match="lack: branches and loops more than 16 deep$"):
        microtorch.onnx.load(loops(17))
    with pytest.raises(NotImplementedError, match="lack: Odd$"):
        microtorch.onnx.load(loops(2, "Odd"))


@pytest.mark.parametrize(
    ("node", "mean", "variance"),
    [
        ("RandomNormal<shape = [1, 9000], mean = 1.0, scale = 2.0>()", 1, 4),
        ("RandomUniform<shape = [1, 9000], low = 1.0, high = 7.0>()", 4, 3),
        ("RandomNormalLike(p)", 0, 1),
        ("RandomUniformLike(p)", 0.5, 1 / 12),
        ("Bernoulli(p)", 0.25, 3 / 16),
        ("Multinomial<sample_size = 9000>(logits)", 0.75, 3 / 16),
    ],
)
def test_random_operators_draw_afresh_from_our_stream(node, mean, variance, device):
    text = f"""g () => (float[1, 9000] y) <float[1, 2] logits = {{0, 1.0986}}, int64[2] shape = {{1, 9000}}> {{
        p = ConstantOfShape<value = float[1] {{0.25}}>(shape) drawn = {node} y = Cast<to = 1>(drawn) }}"""
    prepared, runs = backend.prepare(parsed(text), device), []
    for _ in range(2):
        microtorch.manual_seed(0)
        runs.append([prepared.run([]).y for _ in range(4)])
    np.testing.assert_array_equal(*runs)
    assert len({y.tobytes() for y in runs[0]}) == 4
    np.testing.assert_allclose([np.mean(runs[0]), np.var(runs[0])], [mean, variance], 0.03, 0.02)


def test_piper_speaks_as_in_the_runtime():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the model is not cached, and Hugging Face is out of reach")
    phonemes = np.array(
        [[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 3, 0, 35, 0, 120, 0, 62, 0, 24, 0, 17, 0, 2]]
    )
    inputs = {"input": phonemes, "input_lengths": np.array([27]), "scales": np.array([0.667, 1, 0.8], "f")}
    model = onnx.load(path)  # The runtime is given the noise that we drew.
    noises = [node for node in model.graph.node if node.op_type == "RandomNormalLike"]
    ports = [helper.make_tensor_value_info(node.output[0], FLOAT, [None] * 3) for node in noises]
    model.graph.output.extend(ports)
    sound, *drawn = backend.prepare(model).run(inputs)
    for node in noises:
        model.graph.node.remove(node)
    model.graph.input.extend(ports)
    given = inputs | {port.name: noise for port, noise in zip(ports, drawn, strict=True)}
    (wanted,) = runtime.InferenceSession(model.SerializeToString()).run(["output"], given)
    assert wanted.size > 10_000 and np.abs(wanted).max() > 0.1
    np.testing.assert_allclose(sound, wanted, 0, 1e-3, strict=True)


def doubling(levels, body, arguments="", first="b = Add(a, a)", given=""):
    """A model whose function at each level has this body, in which `F` is the function below."""
    header = '<domain: "own", opset_import: ["" : 17, "own" : 1]>'
    bodies = [first, *(body.replace("F", f"own.f{n}") for n in range(levels))]
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17, "own" : 1]> '
        f"g (float[1] x) => (float[1] y) {{ y = own.f{levels}{given}(x) }}"
        + "".join(f"{header} f{n} {arguments} (a) => (b) {{ {each} }}" for n, each in enumerate(bodies))
    )


def test_functions_are_written_out_up_to_a_limit():
    twice = "t = F(a) b = F(t)"
    assert microtorch.onnx.load(doubling(3, twice))(microtorch.ones(1)).item() == 2**8
    branches = "b = If<then_branch: graph = @g, else_branch: graph = @g>(a)"
    passed_on = f"b = F<g = inner () => (b) {{ {branches} }}>(a)"
    for model in (
        doubling(40, twice),
        doubling(40, passed_on, "<g>", branches, "<g = last () => (r) { r = Neg(x) }>"),
        doubling(16, twice, first=f"b = Constant<value_floats = {[0.5] * 10_000}>()"),
    ):
        with pytest.raises(ValueError, match="functions come to more than 1,000,000 nodes"):
            microtorch.onnx.load(model)
    with pytest.raises(ValueError, match="functions are malformed"):
        microtorch.onnx.load(doubling(0, "", first="b = own.f0(a)"))
