"""Tag sequences with a linear-chain CRF: trained in the log semiring, and decoded in the max-plus one.

The data come from a hidden Markov model whose observations are so noisy that a tag needs its neighbours.
"""

import argparse
from collections.abc import Sequence

import microtorch
from microtorch import Tensor, contract, nn

TAGS, FEATURES, LENGTH, BATCH = 6, 8, 20, 64


class CRF(nn.Module):
    """A sequence's score is the sum of each tag's emission score and each pair of neighbours' transition score."""

    def __init__(self, features: int, tags: int) -> None:
        super().__init__()
        self.emission = nn.Linear(features, tags)
        self.transitions = nn.Parameter(microtorch.zeros(tags, tags))

    def log_likelihood(self, x: Tensor, tags: Tensor) -> Tensor:
        emissions = self.emission(x)
        score = emissions.gather(2, tags[..., None]).sum((1, 2)) + self.transitions[tags[:, :-1], tags[:, 1:]].sum(1)
        prefixes, *later = emissions.unbind(1)
        for emission in later:
            prefixes = contract("bi,ij->bj", prefixes, self.transitions, semiring="log") + emission
        return score - contract("bj->b", prefixes, semiring="log")

    @microtorch.no_grad()
    def decode(self, x: Tensor) -> Tensor:
        """The best tags, by Viterbi's algorithm: the same recurrence, with a maximum for the sum."""
        best, *later = self.emission(x).unbind(1)
        pointers = []
        for emission in later:
            best, previous = contract("bi,ij->bj", best, self.transitions, semiring="max_plus", return_indices=True)
            best = best + emission
            pointers.append(previous)
        tags = [best.argmax(1, keepdim=True)]
        for previous in reversed(pointers):
            tags.append(previous.gather(1, tags[-1]))
        return microtorch.cat(tags[::-1], 1)


def sample(count: int, means: Tensor, device: str) -> tuple[Tensor, Tensor]:
    """Each tag is usually the one after the last, and is seen as its mean plus noise."""
    jumps = microtorch.randint(TAGS, (count, LENGTH))
    moves = microtorch.where(microtorch.rand(count, LENGTH) < 0.9, 1, jumps)
    moves[:, 0] = jumps[:, 0]
    tags = moves.cumsum(1) % TAGS
    return (means[tags] + 2 * microtorch.randn(count, LENGTH, FEATURES)).to(device), tags.to(device)


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="of training (%(default)s)")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (%(default)s)")
    args = parser.parse_args(arguments)
    microtorch.manual_seed(0)
    means = microtorch.randn(TAGS, FEATURES)
    model = CRF(FEATURES, TAGS).to(args.device)
    optimizer = microtorch.optim.Adam(model.parameters(), lr=0.05)
    for step in range(1, args.steps + 1):
        loss = -model.log_likelihood(*sample(BATCH, means, args.device)).mean() / LENGTH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f} a tag")

    x, tags = sample(1000, means, args.device)
    decoded, alone = ((guess == tags).float().mean().item() for guess in (model.decode(x), model.emission(x).argmax(2)))
    print(f"accuracy on new sequences: {decoded:.3f}, against {alone:.3f} from each position alone")
    return decoded, alone


if __name__ == "__main__":
    main()
