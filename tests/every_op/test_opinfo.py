"""The outside check: PyTorch's own OpInfo samples, from the installed package, for values and gradients.

`python tools/count_coverage.py --check NAME` runs the same comparison for one operator.
"""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARES = 8
DIFFERING = {  # these do not count towards the coverage
    "as_strided_scatter": "PyTorch's gradient for the input is not that of finite differences",
    **dict.fromkeys(
        ["cholesky_inverse", "cholesky_solve"], "PyTorch gives a gradient to the triangle that is not read"
    ),
    "istft": "on two samples PyTorch gives the window no gradient",
    "linalg.norm": "at a matrix of zeros, the nuclear norm has many subgradients, and we take zero",
    "cov": "PyTorch sums float32 weights in single precision, which shows where hardly a degree of freedom is left",
    "nn.functional.hardsigmoid": "PyTorch's gradient has its 1/6 in single precision",
    "sparse.mm": "the reductions amax and amin are refused",
    **dict.fromkeys(
        [f"special.{name}" for name in ("airy_ai", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1")],
        "PyTorch's values are right to only seven or eight digits",
    ),
    "to_sparse": "dense dimensions are refused",
}


@pytest.fixture(scope="module")
def tool(torch):
    pytest.importorskip("expecttest", reason="PyTorch's OpInfo samples need expecttest")
    return runpy.run_path(str(ROOT / "tools" / "count_coverage.py"))


@pytest.mark.parametrize("share", range(SHARES))
def test_every_operator_that_we_have_agrees_on_pytorchs_own_samples(share, tool):
    present = [(name, infos) for name, infos in sorted(tool["operators"]().items()) if tool["find"](name) is not None]
    results = {name: tool["check"](infos) for name, infos in present[share::SHARES]}
    assert results and all(count for count, _ in results.values())
    differing = {name: failures[0] for name, (_, failures) in results.items() if failures}
    assert differing.keys() == DIFFERING.keys() & results.keys(), differing


def test_nine_in_ten_operators_and_documented_names_are_there(tool):
    names = [f"{space}.{name}" for space in tool["NAMESPACES"].split() for name in tool["documented_names"](space)]
    for listed in (names, tool["operators"]()):
        covered = [name for name in listed if tool["find"](name) is not None]
        assert len(set(covered) - DIFFERING.keys()) >= 0.9 * len(listed) > 500
