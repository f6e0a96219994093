"""Of a file's initialisers, the weights train and the constants do not."""

import io
import math

import numpy as np
import pytest

import microtorch
from microtorch import nn

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")


def block_of(torch):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.conv = torch.nn.Linear(4, 4), torch.nn.Conv1d(3, 3, 1, bias=False)
            self.norm = torch.nn.BatchNorm1d(3)
            self.temperature = torch.nn.Parameter(torch.tensor(0.7))
            self.positions = torch.nn.Parameter(torch.randn(5, 4))
            self.register_buffer("mask", torch.full((5, 5), -math.inf).triu(1))
            self.register_buffer("offset", torch.randn(4))
            self.norm(torch.randn(8, 3, 4))
            torch.nn.init.normal_(self.norm.weight)

        def forward(self, x):
            x = self.linear(x + self.positions[:3]) - self.offset
            x = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * torch.arange(4.0).cos()
            scores = x @ x.transpose(1, 2) * self.temperature / 3 + self.mask[:3, :3]
            return self.norm(self.conv(scores.softmax(-1) @ x))

    return Block().eval()


def trained(model, x):
    """The shapes of the tensors that some steps with weight decay change."""
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = microtorch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := (model(x) - 1).square().mean()).backward()
        optimizer.step()
    assert loss.isfinite()
    after = model.state_dict()
    return sorted(tuple(value.shape) for name, value in before.items() if not microtorch.equal(value, after[name]))


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_files_from_pytorch(tmp_path, dynamo):
    torch = pytest.importorskip("torch")
    if dynamo:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    torch.onnx.export(block_of(torch), (torch.randn(2, 3, 4),), tmp_path / "block.onnx", dynamo=dynamo, verbose=False)
    weights = [(), (3,), (3, 3, 1), (3, 4), (4,), (4, 4)]
    unmarked_buffers = [] if dynamo else [(4,)]
    found = trained(microtorch.onnx.load(tmp_path / "block.onnx"), microtorch.randn(2, 3, 4))
    assert found == sorted(weights + unmarked_buffers)


def test_our_own_files():
    block, x, file = block_of(microtorch), microtorch.randn(2, 3, 4), io.BytesIO()
    microtorch.onnx.export(block, x, file)
    assert trained(microtorch.onnx.load(file.getvalue()), x) == sorted(tuple(p.shape) for p in block.parameters())


def file_of(body, stored, **fields):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g (float[2, 2] x) => (y) {{{body}}}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(x, "f"), name) for name, x in stored.items())
    for key, value in fields.items():
        setattr(model, key, value)
    return model


def learners(model):
    return {name for name, parameter in microtorch.onnx.load(model).named_parameters() if parameter.requires_grad}


def test_the_record_of_pytorchs_default_exporter_decides():
    stored = {"t": 2, "table": [1, 2], "val_1": [3, 4], "slice_1": [5, 6], "val_2": [7]}
    model = file_of(f"y = Sum(x, {', '.join(stored)})", stored)
    signature = "\n# inputs\np_t: PARAMETER target='t'\np_a_w: PARAMETER target='a.w'\nb_table: BUFFER target='table'\n"
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    for name, sources in {"val_1": "['a.w', 'val_0']", "slice_1": "['table', 'val_0']"}.items():
        model.graph.value_info.add(name=name).metadata_props.add(
            key="pkg.onnxscript.optimizer.folded_from", value=sources
        )
    assert learners(model) == {"t", "val_1"}
    assert list(microtorch.onnx.load(model).state_dict()) == list(stored)


@pytest.mark.parametrize("hidden", [-math.inf, np.finfo("f").min, -1e9, -1e4])
def test_without_a_record_masks_and_numbers_are_constants(hidden):
    stored = {"mask": [[0, hidden], [0, 0]], "half": 0.5, "eps": [1e-6], "zeros": [0, 0], "bias": [1], "w": [-2e4, 1]}
    model = file_of("v = Add(x, eps) d = Sqrt(v) y = Sum(d, mask, half, zeros, bias, w)", stored)
    assert learners(model) == {"zeros", "bias", "w"}


def test_a_weight_that_shares_its_storage_with_a_statistic_trains_alone():
    body = "mean = Identity(zeros) y = BatchNormalization <epsilon = 0.0> (x, ones, zeros, mean, ones)"
    model, x = microtorch.onnx.load(file_of(body, {"ones": [1, 1], "zeros": [0, 0]})), microtorch.randn(2, 2)
    assert list(model.state_dict()) == ["ones", "zeros"] and trained(model, x) == [(2,), (2,)]
    np.testing.assert_allclose(model(x).detach(), (x * model.ones + model.zeros).detach(), 1e-6)


def test_a_constant_can_be_trained_on_request():
    model = microtorch.onnx.load(file_of("y = Mul(x, gain)", {"gain": 2}))
    assert isinstance(model.gain, nn.Parameter) and not model.gain.requires_grad
    assert trained(model.requires_grad_(), microtorch.randn(2, 2)) == [()]
