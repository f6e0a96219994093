"""Whole training runs: the examples reach their figures, and loss curves follow PyTorch's."""

import gc
import gzip
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from datasets import load_idx_folder

import microtorch
from microtorch._kernels import memory

EXAMPLES = Path(__file__).parents[2] / "examples"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts it


def figure_from(script, label, folder, *args):
    command = [sys.executable, EXAMPLES / script, *map(str, args)]
    printed = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    return float(re.search(rf"{label} ([\d.]+)", printed)[1])


def test_the_demo_learns_the_digits_and_saves_its_curves(tmp_path, device):
    assert figure_from("train_mlp.py", "accuracy", tmp_path, "--device", device) >= 0.95
    assert (tmp_path / "out" / "train_mlp.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_the_mlp_reaches_the_published_accuracy_on_fashion_mnist(tmp_path):
    assert figure_from("train_mlp.py", "accuracy", tmp_path, "--data", FASHION_MNIST, "--epochs", 6) >= 0.8833


def test_the_physics_informed_network_matches_the_exact_solution(tmp_path, device):
    assert figure_from("train_pinn.py", "exact solution", tmp_path, "--device", device) < 0.005


def test_the_fourier_operator_solves_burgers_equation_on_a_grid_that_it_has_not_seen(tmp_path, device):
    assert figure_from("train_fno.py", "on 256 points", tmp_path, "--device", device, "--epochs", 10) < 0.02


def write_idx_folder(folder, name="{part}-{kind}-idx{rank}-ubyte", pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for kind, array in (("images", np.full((2, 3, 4), 51, np.uint8)), ("labels", np.array([7, 1], np.uint8))):
            data = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()
            (folder / name.format(part=part, kind=kind, rank=array.ndim)).write_bytes(pack(data))


@pytest.mark.parametrize(
    ("below", "name", "pack"),
    [
        (".", "{part}-{kind}-idx{rank}-ubyte", bytes),
        (".", "{part}-{kind}-idx{rank}-ubyte.gz", gzip.compress),
        (".", "{part}-{kind}-idx{rank}-ubyte.gz", bytes),
        (".", "{part}-{kind}.idx{rank}-ubyte", bytes),
        ("FashionMNIST/raw", "{part}-{kind}-idx{rank}-ubyte", bytes),
    ],
)
def test_idx_files_read_the_same_however_they_were_saved(tmp_path, below, name, pack):
    write_idx_folder(tmp_path / below, name, pack)
    images, labels, _, test_labels = load_idx_folder(tmp_path)
    np.testing.assert_array_equal(images, np.full((2, 3, 4), 0.2, np.float32))
    assert labels.tolist() == test_labels.tolist() == [7, 1]


@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        (lambda data: data[:-1], "should hold 24 bytes"),
        (lambda data: gzip.compress(data)[:-9], "damaged gzip"),
        (lambda data: b"<html>", "not an IDX file"),
    ],
)
def test_a_bad_idx_file_is_named_with_the_cause(tmp_path, pack, cause):
    write_idx_folder(tmp_path, pack=pack)
    with pytest.raises(ValueError, match=f"train-images.*{cause}"):
        load_idx_folder(tmp_path)


def classifier(t, rng):
    model = t.nn.Sequential(t.nn.Linear(20, 32), t.nn.ReLU(), t.nn.Linear(32, 16), t.nn.GELU(), t.nn.Linear(16, 4))

    def loss():
        x = rng.standard_normal((24, 20), np.float32)
        return t.nn.functional.cross_entropy(model(t.from_numpy(x)), t.from_numpy(x[:, :4].argmax(1)))

    return model, loss


def variational_autoencoder(t, rng):
    encode, decode = t.nn.Linear(12, 6), t.nn.Sequential(t.nn.Linear(3, 16), t.nn.SiLU(), t.nn.Linear(16, 12))

    def loss():
        x, noise = (
            t.from_numpy(rng.random((16, 12), np.float32) ** 4),
            t.from_numpy(rng.standard_normal((16, 3), np.float32)),
        )
        mean, log_variance = encode(x).chunk(2, dim=1)
        rebuilt = t.sigmoid(decode(mean + noise * t.exp(0.5 * log_variance)))
        divergence = -0.5 * t.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
        return t.nn.functional.binary_cross_entropy(rebuilt, x, reduction="sum") + divergence

    return t.nn.ModuleList([encode, decode]), loss


def physics_informed(t, rng):
    model = t.nn.Sequential(t.nn.Linear(1, 16), t.nn.Tanh(), t.nn.Linear(16, 16), t.nn.Tanh(), t.nn.Linear(16, 1))

    def loss():
        x = t.from_numpy(rng.random((32, 1), np.float32)).requires_grad_()
        u = model(x)
        (slope,) = t.autograd.grad(u, x, t.ones_like(u), create_graph=True)
        (curvature,) = t.autograd.grad(slope, x, t.ones_like(u), create_graph=True)
        return t.mean((curvature + u - 1) ** 2)

    return model, loss


def critic_with_gradient_penalty(t, rng):
    first, second, score = t.nn.Conv2d(1, 4, 3, padding=1), t.nn.Conv2d(4, 4, 3, padding=1), t.nn.Conv2d(4, 1, 4)
    block = t.nn.Sequential(t.nn.InstanceNorm2d(4, affine=True), t.nn.Mish(inplace=True), second)

    def loss():
        images = t.from_numpy(rng.standard_normal((6, 1, 4, 4), np.float32)).requires_grad_()
        features = first(images)
        residual = block(features)
        residual += features
        (slope,) = t.autograd.grad(score(residual).sum(), images, create_graph=True)
        return ((slope.flatten(1).norm(2, dim=1) - 1) ** 2).mean()

    return t.nn.ModuleList([first, block, score]), loss


@pytest.mark.parametrize(
    "problem", [classifier, variational_autoencoder, physics_informed, critic_with_gradient_penalty]
)
def test_loss_curves_follow_pytorchs(torch, problem):
    curves, weights = [], None
    for t in (microtorch, torch):
        model, loss = problem(t, np.random.default_rng(0))
        weights = weights or {key: value.numpy().copy() for key, value in model.state_dict().items()}
        model.load_state_dict({key: t.from_numpy(value) for key, value in weights.items()})
        optimizer, curve = t.optim.Adam(model.parameters(), 3e-3), []
        for _ in range(100):
            optimizer.zero_grad()
            value = loss()
            value.backward()
            optimizer.step()
            curve.append(value.item())
        curves.append(curve)
    assert curves[0][-1] < 0.8 * curves[0][0]
    np.testing.assert_allclose(*curves, rtol=1e-3, atol=1e-6)


def test_memory_is_flat_over_many_steps():
    model, loss = classifier(microtorch, np.random.default_rng(0))
    optimizer, in_use = microtorch.optim.Adam(model.parameters()), []
    for step in range(10_001):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if step in (1000, 10_000):
            gc.collect()
            in_use.append((memory.usage()[0], sys.getallocatedblocks()))
    assert in_use[1][0] <= in_use[0][0] and in_use[1][1] < in_use[0][1] + 100
