"""The hub, trees, TensorBoard's logs and shared memory."""

import collections
import functools
import hashlib
import http.server
import io
import multiprocessing
import os
import threading
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest

import microtorch as mt
from microtorch._stand_in import hub, processes, pytree
from microtorch._stand_in.saving import save


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a folder, and gives it and its address. The hub's cache and its archives are pointed here."""
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{running.server_port}"
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hub, "ARCHIVES", address + "/{}-{}-{}.zip")
        yield folder, address
        running.shutdown()


def test_weights_are_checked_and_kept(server, tmp_path):
    folder, address = server
    save({"w": mt.ones(2)}, file := io.BytesIO())
    name = f"net-{hashlib.sha256(file.getvalue()).hexdigest()[:8]}.pth"
    for each in name, "net-0badbeef.pth":
        (folder / each).write_bytes(file.getvalue())
    with pytest.raises(RuntimeError, match="SHA-256 of .* not 0badbeef"):
        hub.load_state_dict_from_url(f"{address}/net-0badbeef.pth", check_hash=True)
    for _ in range(2):  # the second time it is no longer served
        assert hub.load_state_dict_from_url(f"{address}/{name}?a=b", check_hash=True)["w"].tolist() == [1, 1]
        (folder / name).unlink(missing_ok=True)
    assert os.listdir(tmp_path / "cache/hub/checkpoints") == [name]


def test_a_repository_is_fetched_only_on_trust(server, tmp_path):
    with zipfile.ZipFile(server[0] / "someone-nets-master.zip", "w") as archive:
        archive.writestr("top/hubconf.py", "dependencies = ['numpy']\ndef net(a, b=1): return a * b")
    for repository in "someone/nets", "pytorch/nets:0badbeef", "pytorch/nets:refs/pull/1/head":
        with pytest.raises(RuntimeError, match="trust_repo=True"):
            hub.load(repository, "net", 2)
    with pytest.raises(ValueError, match="owner/name"):
        hub.load("pytorch/nets:../../someone/nets", "net", 2)
    (server[0] / "pytorch-nets-0badbeef.zip").symlink_to("someone-nets-master.zip")
    assert hub.load("pytorch/nets:0badbeef", "net", 2, skip_validation=True) == 2
    assert hub.load("someone/nets", "net", 2, b=3, trust_repo=True) == 6 and hub._list("someone/nets") == ["net"]
    assert hub.load("someone/nets:master", "net", 2, trust_repo=True, force_reload=True) == 2
    with pytest.raises(RuntimeError, match="no function 'other'"):
        hub.load(tmp_path / "cache/hub/someone_nets_master", "other", source="local")


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_trees_are_pytorchs(torch):
    point = collections.namedtuple("point", "x y")
    tree = {"b": [1, (2, None)], "a": point(3, collections.deque([4], 5)), 0: collections.defaultdict(list, c={5})}

    def results(m):
        leaves, spec = m.tree_flatten(tree)
        paths = [m.keystr(path) for path, _ in m.tree_flatten_with_path(tree)[0]]
        pairs = m.tree_map(lambda *both: both, {"a": 1, "b": [2]}, {"b": [[3]], "a": 4})
        with pytest.raises(ValueError):
            m.tree_map(max, [1, 2], (1, 2))
        with pytest.raises(ValueError):
            m.tree_unflatten(leaves[1:], spec)
        assert [isinstance(m.tree_structure(x), m.LeafSpec) for x in (1, [1])] == [True, False]
        whole = m.tree_leaves(tree, lambda x: type(x) is list)
        return leaves, m.tree_unflatten(leaves[::-1], spec), paths, pairs, whole, m.tree_map_only(int, str, tree)

    assert repr(results(pytree)) == repr(results(torch.utils._pytree))


def test_transforms_see_a_registered_class():
    @dataclass
    class Pair:
        a: object
        b: object

    pytree.register_pytree_node(Pair, lambda pair: ([pair.a, pair.b], None), lambda items, _: Pair(*items))
    found = mt.vmap(lambda pair: Pair(pair.a + pair.b, pair.a), (Pair(0, None),))(Pair(mt.arange(2), mt.tensor(5)))
    assert pytree.tree_map(mt.Tensor.tolist, found) == Pair([5, 6], [0, 1])


def test_tensorboard_reads_the_same_from_both(torch, tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pictures = pytest.importorskip("PIL.Image")

    def logged(t):
        folder = tmp_path / t.__name__
        with pytest.importorskip(f"{t.__name__}.utils.tensorboard").SummaryWriter(folder) as writer:
            writer.add_scalar("loss", t.tensor([0.25], requires_grad=True), 3)
            writer.add_scalars("a/b", {"c": 2}, 4)
            writer.add_histogram("weights", t.linspace(-1, 3, 50, dtype=t.float64), 5)
            writer.add_images("batch", t.arange(120).view(10, 1, 3, 4) / 128, 6)
            writer.add_image("one", np.arange(24, dtype=np.uint8).reshape(2, 4, 3), dataformats="HWC")
            writer.add_text("note", "é")
            writer.add_hparams({"rate": 0.1, "kind": "a"}, {"best": 7}, run_name="run")
        main, shared, run = (reading.EventAccumulator(str(folder / x)).Reload() for x in ("", "a_b_c", "run"))
        scalars = [x[0] for x in (main.Scalars("loss"), shared.Scalars("a/b"), run.Scalars("best"))]
        histogram = main.Histograms("weights")[0].histogram_value
        images = [pictures.open(io.BytesIO(main.Images(tag)[0].encoded_image_string)) for tag in ("batch", "one")]
        assert "_hparams_/session_start_info" in run.PluginTagToContent("hparams")
        return (
            [(x.step, x.value) for x in scalars], [np.asarray(x).tolist() for x in images], histogram.bucket,
            np.float32([*histogram.bucket_limit, histogram.sum]).tolist(),
            main.Tensors("note/text_summary")[0].tensor_proto,
        )  # fmt: skip

    assert logged(mt) == logged(torch)


def test_views_follow_a_storage_into_shared_memory():
    x = mt.arange(6.0).view(2, 3).requires_grad_()
    column, other = x.detach()[:, 1], x.clone()
    x.data.share_memory_()
    column.zero_()
    assert x.tolist() == [[0, 0, 2], [3, 0, 5]] and x.requires_grad and column.storage_offset() == 1
    assert x.is_shared() and x[1].is_shared() and not other.is_shared()


def change(number, model, view, copied, queue):
    with mt.no_grad():
        model.weight[number].fill_(number)
    view[number] = copied[number] = 7
    queue.get().add_(1)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_change_what_is_shared(method):
    model, shared, copied = mt.nn.Linear(64, 64).share_memory(), mt.zeros(2, 3).share_memory_(), mt.zeros(2)
    queue, x = processes.get_context(method).Queue(), mt.ones(64, 64)
    with mt.no_grad():
        model(x), model(x)  # so that weights that were packed for these would now be stale
        queue.put(shared[0, 0]), queue.put(shared[1, 0])
        processes.spawn(change, (model, shared[:, 2], copied, queue), 2, start_method=method)
        np.testing.assert_allclose((model(x) - model.bias)[0, :2], [0, 64], atol=1e-5)
    assert shared.tolist() == [[1, 0, 7]] * 2 and not copied.any()


def test_sending_a_shared_tensor_imports_nothing(run_python):
    """A queue's own thread does the sending, and a child that is forked meanwhile would inherit its import lock."""
    run_python("""
        import multiprocessing, sys
        from multiprocessing.reduction import ForkingPickler
        import microtorch

        x, queue = microtorch.zeros(2).share_memory_(), multiprocessing.get_context("fork").Queue()
        before = set(sys.modules)
        ForkingPickler.dumps(x)
        assert set(sys.modules) == before, set(sys.modules) - before
    """)


def fail(number, how):
    if number:
        raise KeyError("lost") if how == "raises" else SystemExit(3)
    threading.Event().wait()


@pytest.mark.parametrize(("how", "message"), [("raises", "(?s)process 1 .*KeyError: 'lost'"), ("exits", "exit code 3")])
def test_a_failure_ends_the_other_processes(how, message):
    before = multiprocessing.active_children()
    with pytest.raises(processes.ProcessException, match=message):
        processes.spawn(fail, (how,), 2, start_method="fork")
    assert set(multiprocessing.active_children()) <= set(before)
