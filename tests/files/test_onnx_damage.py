"""A damaged ONNX file is refused with a plain error, at load or at the first call."""

import numpy as np
import pytest
from fuzzing import damaged, search

import microtorch

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")

LAYERS = """
<ir_version: 10, opset_import: ["" : 20, "own" : 1]>
network (float[N, 2, 4] x) => (y)
<float[2, 2, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[2] b = {1, 2}, int64[2] rows = {0, -1}, float[3] s = {1, 1, 2}>
{
    c = Conv <pads = [1, 0], strides = [1], auto_pad = "NOTSET", group = 1> (x, w, b)
    p = MaxPool <kernel_shape = [2], strides = [2]> (c)
    r = Resize <mode = "linear"> (p, "", s)
    left, right = Split <axis = 2, num_outputs = 2> (r)
    n = LayerNormalization <epsilon = 0.1> (left, b, b)
    two = Constant <value = float {2}> ()
    q = Pow (n, two)
    t = Transpose <perm = [0, 2, 1]> (right)
    e = Einsum <equation = "bij,bjk->bik"> (q, t)
    f = own.Twice (e)
    g = Reshape (f, rows)
    y = Cast <to = 11> (g)
}
<domain: "own", opset_import: ["" : 20]>
Twice (a) => (d) { d = Add (a, a) }
"""
CONTROL = """
<ir_version: 10, opset_import: ["" : 20]>
network (float[N, 2, 4] x) => (y, all, sums) <float[1] w = {1.5}, int64 n = {3}, bool b = {1}> {
    none = SequenceEmpty()
    last, items, sums = Loop(n, b, x, none) <body = step (int64 i, bool go, float[N, 2, 4] v, seq(float) so_far)
        => (bool more, float[N, 2, 4] next, seq(float) longer, float sum) <float top = {99}> {
        sum = ReduceSum <keepdims = 0> (v)
        more = Less(sum, top)
        next = If(more) <
            then_branch = up () => (float[N, 2, 4] r) { r = Mul(v, w) },
            else_branch = down () => (float[N, 2, 4] r) { r = RandomUniformLike(x) }>
        longer = SequenceInsert(so_far, next, i)
    }>
    all = ConcatFromSequence <axis = 0, new_axis = 1> (items)
    total, y = Scan <num_scan_inputs = 1, scan_input_axes = [2], scan_output_directions = [1],
        body = row (float[1] h, float[N, 2] a) => (float[N, 2] c, float[N, 2] d) { c = Sub(a, h) d = Mul(c, h) }
    > (w, last)
}
"""
SEQUENCES = """
<ir_version: 10, opset_import: ["" : 23]>
network (float[N, 2, 4] x) => (y, picked)
<float[1, 3, 4] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2}, float[1, 3, 1] r = {1, 2, 3}, int32[2] n = {1, 1},
 int64[4] rows = {1, 1, 2, 4}, int64[4] sizes = {1, 1, 4, 4}, float[1, 1, 2] b = {1, 2}, int64 two = {2}>
{
    steps, state = GRU <hidden_size = 1, direction = "reverse"> (x, w, r, "", n)
    heads = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (x, x, x)
    image = Reshape (heads, rows)
    large = Resize <mode = "cubic", antialias = 1> (image, "", "", sizes)
    deep = SpaceToDepth <blocksize = 2> (large)
    spectrum = DFT <onesided = 0> (deep, two)
    y = Add (spectrum, state)
    picked = NonMaxSuppression (x, b, two)
}
"""
NAMES = ["", "x", "b", "rows", "items", "Relu", "Constant", "Gather", "Loop", "Twice", "own", "axis", "value", "body"]
CHOICES = {int: [*range(-1, 12), *range(-1, 28), 2**40], str: NAMES}


def with_a_damaged_field(source, data):
    """Most damaged bytes no longer parse, so this reaches further."""
    model, fields = onnx.load_from_string(data), []

    def collect(message):
        for field, content in message.ListFields():
            fields.append((message, field, content))
            if field.type == field.TYPE_MESSAGE:
                for item in [content] if hasattr(content, "ListFields") else content:
                    collect(item)

    def other(field, old):
        if field.enum_type:
            return source.choice(field.enum_type.values).number
        new = source.choice(CHOICES[type(old)])
        return new % 2**31 if field.type in (field.TYPE_INT32, field.TYPE_UINT64) else new

    collect(model)
    message, field, content = source.choice(fields)
    if type(content) in CHOICES:
        setattr(message, field.name, other(field, content))
    elif hasattr(content, "append") and type(content[0]) in CHOICES:
        content[source.randrange(len(content))] = other(field, content[0])
    elif hasattr(content, "append") and source.random() < 0.8:
        del content[source.randrange(len(content))]
    else:
        message.ClearField(field.name)
    return model.SerializeToString()


def runs(file):
    """Whether the model is taken and runs. If so, as a Module and as a prepared model it gives the same."""
    x = microtorch.linspace(-1, 1, 8).view(1, 2, 4)
    try:
        model, prepared = microtorch.onnx.load(file), microtorch.onnx.backend.prepare(file)
    except (ValueError, NotImplementedError) as error:
        assert str(error).startswith("onnx.load: ")
        return False
    if len(model.input_names) != 1:
        return False
    try:
        microtorch.manual_seed(0)
        found = model(x)
        microtorch.manual_seed(0)
        arrays = prepared.run([x.numpy()])
    except (ValueError, RuntimeError, IndexError, MemoryError) as error:  # sizes that do not fit each other
        assert "node" in f"{error} {getattr(error, '__notes__', '')}" or "put " in str(error)
        return False
    for tensor, array in zip(found if isinstance(found, tuple) else [found], arrays, strict=True):
        np.testing.assert_allclose(tensor.numpy(force=True).astype(complex), array.astype(complex), 1e-3, 1e-3)
    return True


@pytest.mark.parametrize("damage", [damaged, with_a_damaged_field])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_damage_gives_a_raw_error(damage, monkeypatch):
    monkeypatch.setattr("microtorch.onnx.operators.control.MOST_TRIPS", 100)
    files = [onnx.parser.parse_model(text).SerializeToString() for text in (LAYERS, CONTROL, SEQUENCES)]
    assert all(map(runs, files))
    search(lambda source: runs(damage(source, source.choice(files))))


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Ignoring unknown external data key")
def test_weights_of_each_kind_in_a_file_of_their_own(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 21]> network (float[1, 2, 4] x) => (y) {
        scaled = DequantizeLinear <axis = 0> (nibbles, scale)
        wide = Cast <to = 1> (half)
        y = If(b) <then_branch = up () => (r) { r = Where(mask, x, scaled) }, else_branch = down () => (wide) {}> }"""
    model, path, weights = onnx.parser.parse_model(text), tmp_path / "model.onnx", tmp_path / "x"
    kinds = {"nibbles": "int4", "scale": "float32", "half": "bfloat16", "mask": "bool"}
    arrays = {name: np.arange(4).astype(kind) for name, kind in kinds.items()} | {"b": np.array(True)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, path, save_as_external_data=True, location=weights.name, size_threshold=0)
    graph, values = path.read_bytes(), weights.read_bytes()

    def attempt(source):
        damage = source.choice([damaged, with_a_damaged_field, None])
        path.write_bytes(damage(source, graph) if damage else graph)
        weights.write_bytes(values if damage else damaged(source, values))
        return runs(path)

    search(attempt)


def test_faults_that_only_a_long_search_finds():
    text = '<ir_version: 10, opset_import: ["" : 20]> g (float x) => (y) { y = SequenceConstruct(x) }'
    model = onnx.parser.parse_model(text)
    prepared = microtorch.onnx.backend.prepare(model)
    assert [prepared.run([np.float32(n)]).y for n in range(4)] == [[0], [1], [2], [3]]
    model.graph.output[0].name = ""
    with pytest.raises(ValueError, match="nothing makes the output ''"):
        microtorch.onnx.load(model)
    model.opset_import[0].version = 2**40
    with pytest.raises(ValueError, match="its opset is"):
        microtorch.onnx.load(model)


@pytest.mark.parametrize("key", ["offset", "length", "location"])
@pytest.mark.parametrize("value", ["", "-1", "x", "9" * 30, "\0"])
def test_damaged_external_data_is_a_value_error(tmp_path, key, value):
    model, path = onnx.parser.parse_model(LAYERS), tmp_path / "model.onnx"
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((2, 2, 2), "f"), "w"))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="onnx.load"):
        microtorch.onnx.load(path)
