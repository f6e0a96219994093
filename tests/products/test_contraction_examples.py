import itertools

import crf
import shortest_paths
from scipy.sparse.csgraph import csgraph_from_dense, floyd_warshall

import microtorch


def test_shortest_paths_equal_scipys_and_can_be_walked(device, capsys):
    lengths = shortest_paths.random_graph(60, 2)
    distances, via = shortest_paths.all_pairs(lengths.to(device))
    assert distances.tolist() == floyd_warshall(csgraph_from_dense(lengths.numpy(), null_value=float("inf"))).tolist()
    for end in range(60):
        nodes = shortest_paths.path(via, 7, end)
        assert lengths[nodes[:-1], nodes[1:]].sum().item() == distances[7, end].item()
    shortest_paths.main(["--nodes", "50", "--device", device])
    assert "equal SciPy's" in capsys.readouterr().out


def test_the_crf_is_normalised_and_decodes_its_likeliest_tags():
    model, x = crf.CRF(2, 3), microtorch.randn(1, 4, 2)
    microtorch.nn.init.normal_(model.transitions)
    every = microtorch.tensor(list(itertools.product(range(3), repeat=4)))
    likelihoods = model.log_likelihood(x.expand(len(every), 4, 2), every)
    assert abs(likelihoods.exp().sum().item() - 1) < 1e-5
    assert model.decode(x)[0].equal(every[likelihoods.argmax()])


def test_the_crf_learns_from_neighbours(device):
    decoded, alone = crf.main(["--steps", "60", "--device", device])
    assert decoded > alone + 0.15
