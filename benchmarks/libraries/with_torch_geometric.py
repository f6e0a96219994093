"""Classify the members of a karate club with four kinds of graph layer, and digits as graphs of their pixels."""

import torch
from material import digits, show
from torch.nn.functional import cross_entropy
from torch_geometric import nn, utils
from torch_geometric.data import Data
from torch_geometric.datasets import KarateClub
from torch_geometric.loader import DataLoader


def step(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> torch.Tensor:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


torch.manual_seed(0)
club = KarateClub()[0]
for kind in nn.GCN, nn.GAT, nn.GraphSAGE, nn.GIN:
    model = kind(club.num_features, 16, 2, 4, dropout=0.2, act="tanh")
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for _ in range(100):
        loss = step(optimizer, cross_entropy(model(club.x, club.edge_index)[club.train_mask], club.y[club.train_mask]))
    show(kind.__name__, loss)

edges, places = utils.grid(8, 8)
graphs = [
    Data(torch.cat([pixels[:, None], places / 8], 1), edges, y=label)
    for pixels, label in zip(*(torch.from_numpy(part[:512]) for part in digits()))
]
first, second, last = model = torch.nn.ModuleList([nn.GraphConv(3, 32, "mean"), nn.GCNConv(32, 32), nn.Linear(32, 10)])
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for epoch in range(3):
    for batch in DataLoader(graphs, 32, shuffle=True):
        nodes = second(first(batch.x, batch.edge_index).tanh(), batch.edge_index)
        loss = step(optimizer, cross_entropy(last(nn.global_max_pool(nodes, batch.batch)), batch.y))
    show(f"epoch {epoch}", loss)
