"""The graph drawing, the model summary and the profiler."""

import itertools
import threading
from xml.etree import ElementTree

import pytest

import microtorch
from microtorch import nn, profiler
from microtorch.profiler import profile, record_function
from microtorch.utils import draw_graph, summary

MARKUP = '<script>"&\0'


def parts(drawing, tag):
    return ElementTree.fromstring(drawing.svg).findall(f"{{*}}{tag}")


def boxes(drawing):
    lines = [text.text for text in parts(drawing, "text")]
    return sorted(zip(lines[::2], lines[1::2]), key=str)


def leaf(*shape):
    return microtorch.randn(shape, requires_grad=True)


def test_a_drawing_has_each_node_once_with_its_shapes(tmp_path):
    a, b = leaf(4, 2, 3), leaf(3, 5)
    first, second = (a @ b).split([1, 3])
    total = (first * first).sum()
    with microtorch.no_grad():
        drawing = draw_graph([total, second], {"a": a})
    assert boxes(drawing) == [
        ("MatMul", "(4, 2, 5)"), ("Mul", "(1, 2, 5)"), ("Split", "(1, 2, 5), (3, 2, 5)"), ("Sum", "()"),
        ("a", "(4, 2, 3)"), ("leaf", "(3, 5)"),
    ]  # fmt: skip
    assert len(parts(drawing, "path")) == 5
    drawing.save(tmp_path / "graph.svg")
    assert (tmp_path / "graph.svg").read_text() == drawing._repr_svg_()
    assert boxes(draw_graph(a)) == [("leaf", "(4, 2, 3)")]


def test_no_two_boxes_overlap_or_leave_the_picture():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    drawing = draw_graph(layer(microtorch.randn(3, 2, 8)), layer)
    assert {name for name, _ in layer.named_parameters()} <= {title for title, _ in boxes(drawing)}
    spans = sorted(tuple(int(box.get(key)) for key in ("y", "x", "width")) for box in parts(drawing, "rect")[1:])
    assert all(a[0] < b[0] or a[1] + a[2] < b[1] for a, b in itertools.pairwise(spans))
    assert all(0 < x < x + width < int(ElementTree.fromstring(drawing.svg).get("width")) for _, x, width in spans)


def test_a_long_history_is_cut():
    y = leaf(1)
    for _ in range(20_000):
        y = y * 1
    assert boxes(draw_graph(y, max_nodes=3)) == [*[("Mul", "(1,)")] * 3, ("cut at 3 nodes", None)]


def test_names_stay_text():
    x = leaf(1)
    assert boxes(draw_graph(x, {MARKUP: x})) == [('<script>"&?', "(1,)")]
    page = summary(nn.ModuleDict({MARKUP: nn.ReLU()}))._repr_html_()
    assert "&lt;script&gt;" in page and "<script" not in page


@pytest.mark.parametrize(
    ("call", "kind", "pattern"),
    [
        (lambda: draw_graph(microtorch.ones(2)), RuntimeError, r"\(2,\) does not require grad"),
        (lambda: draw_graph(nn.ReLU()), TypeError, "ReLU"),
        (lambda: draw_graph(leaf(1), max_nodes=10**6), ValueError, "1000000"),
        (lambda: summary(leaf(1)), TypeError, "Tensor"),
        (lambda: profile().key_averages().table("speed"), ValueError, "speed"),
    ],
)
def test_bad_input_is_named(call, kind, pattern):
    with pytest.raises(kind, match=pattern):
        call()


def test_a_summary_counts_parameters_and_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False).eval(), nn.LSTMCell(3, 2))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    assert str(summary(model, microtorch.randn(5, 3))).splitlines() == [
        "Layer    Type         Output          Parameters",
        "-------  -----------  --------------  ----------",
        "(model)  Sequential   (5, 2), (5, 2)",
        "0        Linear       (5, 3)                  12",
        "1        BatchNorm1d  (5, 3)                   6",
        "2        Linear       (5, 3)                   9",
        "3        LSTMCell     (5, 2), (5, 2)          56",
        "74 parameters, 68 trainable",
    ]
    with pytest.raises(RuntimeError):
        summary(model, microtorch.randn(5, 4))
    assert [layer.training for layer in model] == [True, True, False, True] and model[1].num_batches_tracked == 0
    assert not any(layer._forward_hooks for layer in model.modules())
    assert summary(nn.SparseLinear(microtorch.eye(4).to_sparse_csr())).parameters == 4


def counts(session, **options):
    return {row.key: row.count for row in session.key_averages(**options)}


def test_a_profile_counts_each_part_of_a_step(device):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(device), microtorch.ones(2, 3).to(device)
    optimizer = microtorch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(x).sum().backward()
        optimizer.step()

    step()
    with profile(activities=[profiler.ProfilerActivity.CPU], record_shapes=True) as session:
        step(), step()
    step()
    assert (
        counts(session).items() >= {"Gemm": 4, "Gemm backward": 4, "Sum backward": 2, "Optimizer.step#sgd": 2}.items()
    )
    assert "TanhBackward" not in counts(session)
    by_shape = [row.input_shapes for row in session.key_averages(group_by_input_shape=True) if row.key == "Gemm"]
    assert by_shape == [((2, 3), (4, 3), (4,)), ((2, 4), (1, 4), (1,))]


def test_time_goes_to_the_innermost_row(monkeypatch):
    x, clock = leaf(2), itertools.count()
    monkeypatch.setattr(profiler, "_now", lambda: 100.0 * next(clock))
    with profile() as session, record_function("block"):
        x.exp().exp()
    assert str(session).splitlines() == [
        "Name           Self %      Self     Total      Each  Calls",
        "-------------  ------  --------  --------  --------  -----",
        "block           42.9%  300.0 us  500.0 us  500.0 us      1",
        "Exp             28.6%  200.0 us  200.0 us  100.0 us      2",
        "(outside ops)   28.6%  200.0 us  200.0 us  200.0 us      1",
        "In all: 700.0 us",
    ]
    assert session.key_averages().table("count", row_limit=1).splitlines()[2].startswith("Exp")


def test_a_gpu_is_waited_for_around_each_op(monkeypatch):
    x, waits = leaf(2), []
    monkeypatch.setattr(microtorch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(microtorch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(microtorch.cuda, "synchronize", lambda: waits.append(None))
    with profile():
        x.exp()
        assert len(waits) == 3


def test_a_profile_keeps_to_its_thread_and_its_block():
    x = leaf(2)
    with pytest.raises(RuntimeError, match="already running"), profile() as session:
        other = threading.Thread(target=lambda: x.exp().add_(microtorch.ones(2)))
        other.start(), other.join()
        profile().start()
    with record_function("late"):
        x.exp().sum().backward()
    assert counts(session) == {"(outside ops)": 1}


def test_profiling_and_anomaly_detection_work_together():
    x = microtorch.zeros(1, requires_grad=True)
    with profile() as session:
        assert not microtorch.autograd.is_anomaly_enabled()
        with pytest.raises(RuntimeError, match="gradient of Sqrt returned nan"), microtorch.autograd.detect_anomaly():
            (x.sqrt() * 0).backward()
        x.exp().backward()
    assert {"Sqrt backward", "Exp backward"} <= counts(session).keys()
