"""What check_package.py asks of an installed wheel. The first argument names a function below."""

import re
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np


def train(
    torch: Any, wrap_model: Callable[..., Any] = lambda x: x, wrap_step: Callable[..., Any] = lambda x: x
) -> float:
    """Learn scikit-learn's digits, and return the last loss."""
    pixels, labels = import_module("sklearn.datasets").load_digits(return_X_y=True)
    x, y, nn = torch.tensor(pixels / 16).float(), torch.tensor(labels), torch.nn
    torch.manual_seed(0)
    model = wrap_model(nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    @wrap_step
    def step() -> Any:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[:1500]), y[:1500])
        loss.backward()
        optimizer.step()
        return loss

    loss = [step().item() for _ in range(100)][-1]
    accuracy = (model(x[1500:]).argmax(1) == y[1500:]).float().mean().item()
    assert accuracy > 0.88, f"the held-out accuracy is {accuracy}"
    return loss


def own() -> None:
    import warnings

    import microtorch

    assert Path(microtorch.__file__).is_relative_to(sys.prefix)
    train(microtorch)
    warnings.simplefilter("error")  # `capture` warns if it falls back to eager mode
    losses = [train(microtorch), train(microtorch, microtorch.compile), train(microtorch, wrap_step=microtorch.capture)]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-3)
    print(f"eager mode, compile and capture all train to a loss of {losses[0]:.4f}")


def unedited() -> None:
    import torch

    assert torch.Tensor is import_module("microtorch").Tensor
    print(f"a PyTorch script trains to a loss of {train(torch):.4f}")


def together(more_packages: str, *order: str) -> None:
    """Each library's threads work in turn, with each library's own OpenMP."""
    sys.path.append(more_packages)
    for name in order:
        import_module(name)
    for name in order * 2:
        if name == "sklearn":
            points = np.random.default_rng(0).normal(size=(20_000, 8)) + 9 * (np.arange(20_000) % 2)[:, None]
            found = import_module("sklearn.cluster").KMeans(2, random_state=0).fit_predict(points)
            assert (found[::2] == found[0]).all() and (found[1::2] != found[0]).all()
        else:
            train(sys.modules[name])
    runtimes = set(re.findall(r"([^/]+)/(?:lib/)?lib[gi]?omp[^/]*$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    assert "microtorch.libs" in runtimes and len(runtimes) > 1, runtimes
    print(f"{', '.join(order)} work in one process, with the OpenMP of {', '.join(sorted(runtimes))}")


if __name__ == "__main__":
    {"own": own, "unedited": unedited, "together": together}[sys.argv[1]](*sys.argv[2:])
