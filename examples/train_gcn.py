"""Train a two-layer graph convolutional network (Kipf and Welling, 2017) on the Cora citation graph.

The data is an .npz file of `features` (nodes by words), `labels`, `edges` (2 by their number), and the node indices
`train`, `validation` and `test`. Cora is by Sen et al. (2008), and its split by Yang, Cohen and Salakhutdinov (2016).
"""

import argparse
import statistics
import sys
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import microtorch as torch
from microtorch import Tensor, nn
from microtorch.nn import functional


class Graph(NamedTuple):
    adjacency: Tensor
    features: Tensor
    labels: Tensor
    train: Tensor
    validation: Tensor
    test: Tensor


def normalised_adjacency(edges: Tensor, nodes: int) -> Tensor:
    """The links in both directions, with a loop at each node, divided by the root of the degree at each end."""
    both_ways = torch.cat([edges, edges.flip(0), torch.arange(nodes).expand(2, nodes)], 1)
    links = torch.sparse_coo_tensor(both_ways, torch.ones(both_ways.shape[1]), (nodes, nodes)).coalesce().sgn()
    scale = torch.sparse.sum(links, 1).to_dense().rsqrt()
    return (links * scale[:, None] * scale).to_sparse_csr()


def load_graph(path: Path) -> Graph:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not an .npz file")
    with np.load(path) as arrays:
        words = torch.tensor(arrays["features"], dtype=torch.float32)
        edges, *rest = (torch.tensor(arrays[name], dtype=torch.int64) for name in ("edges", *Graph._fields[2:]))
    if words.ndim != 2 or edges.ndim != 2 or len(edges) != 2 or rest[0].shape != (len(words),):
        raise ValueError("expected features of (nodes, words), a label for each node, and edges of (2, links)")
    frequencies = words / words.abs().sum(1, keepdim=True).clamp(min=1e-12)
    return Graph(normalised_adjacency(edges, len(words)), frequencies.to_sparse_csr(), *rest)


class GCN(nn.Module):
    def __init__(self, features: int, classes: int, hidden: int = 16, dropout: float = 0.5) -> None:
        super().__init__()
        self.first = nn.Parameter(nn.init.xavier_uniform_(torch.empty(features, hidden)))
        self.second = nn.Parameter(nn.init.xavier_uniform_(torch.empty(hidden, classes)))
        self.dropout = nn.Dropout(dropout)

    def forward(self, adjacency: Tensor, features: Tensor) -> Tensor:
        kept = self.dropout(features.values())  # the zeros need no dropping
        x = torch.sparse_csr_tensor(features.crow_indices(), features.col_indices(), kept, features.shape)
        x = (adjacency @ (x @ self.first)).relu()
        return adjacency @ (self.dropout(x) @ self.second)


@torch.no_grad()
def accuracy(model: GCN, graph: Graph, nodes: Tensor) -> float:
    scores = model.eval()(graph.adjacency, graph.features)
    return (scores[nodes].argmax(1) == graph.labels[nodes]).float().mean().item()


def train(graph: Graph, seed: int, epochs: int = 200) -> GCN:
    """The paper's settings: Adam at 0.01, with weight decay on the first layer only."""
    torch.manual_seed(seed)
    model = GCN(graph.features.shape[1], int(graph.labels.max()) + 1).to(graph.labels.device)
    groups = [{"params": [model.first], "weight_decay": 5e-4}, {"params": [model.second]}]
    optimizer = torch.optim.Adam(groups, lr=0.01)
    for _ in range(epochs):
        scores = model(graph.adjacency, graph.features)
        optimizer.zero_grad()
        functional.cross_entropy(scores[graph.train], graph.labels[graph.train]).backward()
        optimizer.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FILE", help="the graph, such as cora.npz")
    parser.add_argument("--seeds", type=int, default=10, help="how many runs to average (%(default)s)")
    parser.add_argument("--epochs", type=int, default=200, help="of each run (%(default)s)")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (%(default)s)")
    args = parser.parse_args()
    if min(args.seeds, args.epochs) < 1:
        parser.error("--seeds and --epochs must be at least 1")
    try:
        graph = load_graph(args.data)
    except (OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
        sys.exit(f"cannot read the data: {error}")

    graph, start = Graph(*(part.to(args.device) for part in graph)), time.perf_counter()
    models = [train(graph, seed, args.epochs) for seed in tqdm(range(args.seeds), unit="seed")]
    print(f"trained in {time.perf_counter() - start:.1f} s")
    for name in ("validation", "test"):
        found = [accuracy(model, graph, getattr(graph, name)) for model in models]
        mean, spread = statistics.fmean(found), statistics.pstdev(found)
        print(f"{name} accuracy {mean:.4f} (mean of {args.seeds} seeds, standard deviation {spread:.4f})")


if __name__ == "__main__":
    main()
