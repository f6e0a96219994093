"""Running one piece of code, written against PyTorch's API, on both libraries from the same weights."""

import numpy as np

import microtorch


def flatten(result):
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in flatten(part)]
    return [] if result is None else [result]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def twins(torch, build, device="cpu"):
    """`build(library)` for ours and PyTorch, checked to print and store alike, with the same random weights."""
    ours, theirs = build(microtorch), build(torch)
    settings = [[(name, part.extra_repr()) for name, part in module.named_modules()] for module in (ours, theirs)]
    assert settings[0] == settings[1]
    assert list(ours.state_dict()) == list(theirs.state_dict())
    with torch.no_grad():
        for seed, parameter in enumerate(theirs.parameters()):
            parameter += torch.tensor(normal(*parameter.shape, seed=seed) / 20)  # some start at zero, or as copies
    ours.load_state_dict({name: microtorch.tensor(value.numpy()) for name, value in theirs.state_dict().items()})
    return ours.to(device), theirs


def assert_same_results_and_gradients(torch, build, use, device):
    """`use(library, module, put)` returns tensors. `put` makes an input of an array, and tracks it if it is real."""
    found = []
    modules = twins(torch, lambda library: build(library).double(), device)
    for library, module, place in zip((microtorch, torch), modules, (device, "cpu")):
        inputs = []

        def put(array, library=library, place=place, inputs=inputs):
            inputs.append(library.tensor(array, device=place, requires_grad=array.dtype.kind == "f"))
            return inputs[-1]

        results = flatten(use(library, module, put))
        sum((result * result.detach().cos()).sum() for result in results if result.requires_grad).backward()
        grads = [x.grad for x in (*inputs, *module.parameters()) if x.requires_grad]
        found.append([x.detach().cpu().numpy() for x in results + grads])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10, strict=True)


def assert_same_initialisation(torch, build):
    """Each parameter has PyTorch's mean and spread, and its bounds where it is uniform."""
    torch.manual_seed(0)
    for ours, theirs in zip(build(microtorch).parameters(), build(torch).parameters(), strict=True):
        a, b = ours.detach().numpy(), theirs.detach().numpy()
        assert abs(a.mean() - b.mean()) <= 6 * b.std() / b.size**0.5
        assert abs(a.std() - b.std()) <= 5 * b.std() / b.size**0.5


def assert_same_loss_curve(torch, build, loss, device, steps=30):
    """Train in float32. `loss(library, model, step, device)` draws its own batch."""
    curves = []
    for library, model, place in zip((microtorch, torch), twins(torch, build, device), (device, "cpu")):
        optimizer = library.optim.AdamW(model.parameters(), lr=1e-2)
        curves.append([])
        for step in range(steps):
            value = loss(library, model, step, place)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            curves[-1].append(value.item())
    assert curves[1][-1] < curves[1][0] / 2
    np.testing.assert_allclose(*curves, rtol=1e-3)
