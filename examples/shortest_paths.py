"""All-pairs shortest paths, by squaring a graph's matrix in the min-plus semiring. SciPy checks the answer."""

import argparse
import math
from collections.abc import Sequence

import numpy as np
from scipy.sparse.csgraph import csgraph_from_dense, shortest_path

import microtorch
from microtorch import Tensor


def random_graph(nodes: int, degree: int) -> Tensor:
    """The length of each directed edge: a whole number, so that sums are exact, or infinity where there is none."""
    lengths = microtorch.randint(1, 100, (nodes, nodes)).float()
    lengths = microtorch.where(microtorch.rand(nodes, nodes) < degree / nodes, lengths, math.inf)
    return microtorch.where(microtorch.eye(nodes).bool(), 0, lengths)


def all_pairs(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each distance, and a node that a shortest path passes through, or -1 where it is a single edge or none."""
    distances, via = lengths, microtorch.full_like(lengths, -1, dtype=microtorch.int64)
    for _ in range(len(lengths).bit_length()):  # each squaring doubles the edges that a path may have
        distances, middle = microtorch.contract(
            "ik,kj->ij", distances, distances, semiring="min_plus", accumulate=distances, return_indices=True
        )
        if (middle < 0).all():
            break
        via = microtorch.where(middle < 0, via, middle)
    return distances, via


def path(via: Tensor, start: int, end: int) -> list[int]:
    middle = int(via[start, end])
    return [start, end] if middle < 0 else path(via, start, middle) + path(via, middle, end)[1:]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000, help="in the graph (%(default)s)")
    parser.add_argument("--degree", type=int, default=4, help="edges from a node, on average (%(default)s)")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (%(default)s)")
    args = parser.parse_args(arguments)
    microtorch.manual_seed(0)
    lengths = random_graph(args.nodes, args.degree)
    distances, via = (x.cpu() for x in all_pairs(lengths.to(args.device)))

    expected = shortest_path(csgraph_from_dense(lengths.numpy(), null_value=math.inf))
    np.testing.assert_array_equal(distances.numpy(), expected)
    start, end = divmod(int(microtorch.where(distances.isfinite(), distances, 0).argmax()), args.nodes)
    print(f"all {distances.numel():,} distances equal SciPy's")
    print(f"the longest is {distances[start, end].item():.0f}, along {path(via, start, end)}")


if __name__ == "__main__":
    main()
