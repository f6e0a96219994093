"""A damaged ONNX file is refused with a plain error, at load or at the first call."""

import random

import numpy as np
import pytest

import microtorch

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")

TEXT = """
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
TRIES = 600


def with_damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        data[at] = rng.choice([0, 255, rng.randrange(256), data[at] ^ 1 << rng.randrange(8)])
    return bytes(data)


def with_a_damaged_field(data, rng):
    """Most damaged bytes no longer parse, so this reaches further."""
    model, fields = onnx.load_from_string(data), []

    def collect(message):
        for field, content in message.ListFields():
            fields.append((message, field.name, content))
            if field.type == field.TYPE_MESSAGE:
                for item in [content] if hasattr(content, "ListFields") else content:
                    collect(item)

    collect(model)
    message, name, content = rng.choice(fields)
    choices = {int: range(-1, 12), str: ["", "x", "b", "rows", "Relu", "Constant", "Gather", "axis", "value"]}
    if type(content) in choices and name != "type":
        setattr(message, name, rng.choice(choices[type(content)]))
    elif name == "type" and type(content) is int:
        message.type = rng.randrange(12)
    elif hasattr(content, "append") and type(content[0]) in choices:
        content[rng.randrange(len(content))] = rng.choice(choices[type(content[0])])
    else:
        message.ClearField(name)
    return model.SerializeToString()


@pytest.mark.parametrize("damage", [with_damaged_bytes, with_a_damaged_field])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_damage_gives_a_raw_error(damage):
    data, rng, x = onnx.parser.parse_model(TEXT).SerializeToString(), random.Random(0), microtorch.ones(1, 2, 4)
    assert microtorch.onnx.load(data)(x).shape == (1, 4)
    refused = 0
    for _ in range(TRIES):
        damaged = damage(data, rng)
        try:
            microtorch.onnx.backend.prepare(damaged)
            model = microtorch.onnx.load(damaged)
        except (ValueError, NotImplementedError) as error:
            assert str(error).startswith("onnx.load: ")
            refused += 1
            continue
        if len(model.input_names) == 1:
            try:
                model(x)
            except (ValueError, RuntimeError, IndexError, MemoryError) as error:  # sizes that do not fit each other
                assert "node" in f"{error} {getattr(error, '__notes__', '')}" or "input" in str(error)
    assert TRIES / 2 < refused < TRIES


@pytest.mark.parametrize("key", ["offset", "length", "location"])
@pytest.mark.parametrize("value", ["", "-1", "x", "9" * 30, "\0"])
def test_damaged_external_data_is_a_value_error(tmp_path, key, value):
    model, path = onnx.parser.parse_model(TEXT), tmp_path / "model.onnx"
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((2, 2, 2), "f"), "w"))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="onnx.load"):
        microtorch.onnx.load(path)
