"""Proximal policy optimisation (Schulman and others, 2017) learns to balance a pole on a cart.

It needs the extra `agents`. CartPole-v1 counts as solved at a mean of 475 steps, out of 500, over 100 episodes.
"""

import argparse

import gymnasium
import numpy as np

import microtorch as torch
from microtorch import nn
from microtorch.distributions import Categorical

ENVIRONMENTS, HORIZON, EPOCHS, BATCH = 16, 64, 8, 256
DISCOUNT, SMOOTHING, CLIP = 0.99, 0.95, 0.2
REWARD_SCALE = 0.05  # so that the values stay within easy reach of the critic


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def carts(count: int) -> gymnasium.vector.VectorEnv:
    """The step after an episode's last only resets that cart, and earns nothing."""
    return gymnasium.make_vec("CartPole-v1", count)


@torch.no_grad()
def collect(actor: nn.Module, critic: nn.Module, world: gymnasium.vector.VectorEnv, seen: torch.Tensor) -> tuple:
    """Play on from the observations `seen`. Return the last ones, and the columns that `improve` learns from."""
    rows = []
    for _ in range(HORIZON):
        policy = Categorical(logits=actor(seen))
        action = policy.sample()
        following, *outcome, _ = world.step(action.numpy())
        rows.append([seen, action, policy.log_prob(action), *(torch.tensor(x).float() for x in outcome)])
        seen = torch.tensor(following)
    states, actions, log_probs, rewards, fell, timed_out = map(torch.stack, zip(*rows))
    values = critic(torch.cat([states, seen[None]])).squeeze(-1)
    advantages = REWARD_SCALE * rewards + DISCOUNT * (1 - fell) * values[1:] - values[:-1]
    for t in reversed(range(HORIZON - 1)):
        advantages[t] += DISCOUNT * SMOOTHING * (1 - fell[t]) * (1 - timed_out[t]) * advantages[t + 1]
    return seen, [column[rewards > 0] for column in (states, actions, log_probs, advantages, advantages + values[:-1])]


def improve(actor: nn.Module, critic: nn.Module, optimizer: torch.optim.Optimizer, columns: list) -> None:
    count = len(columns[0])
    for _ in range(EPOCHS):
        for rows in torch.randperm(count).tensor_split(round(count / BATCH)):
            states, actions, log_probs, advantages, returns = (column[rows] for column in columns)
            ratio = (Categorical(logits=actor(states)).log_prob(actions) - log_probs).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
            optimizer.zero_grad()
            (nn.functional.mse_loss(critic(states).squeeze(-1), returns) - gain).backward()
            optimizer.step()


@torch.no_grad()
def score(actor: nn.Module, seed: int, episodes: int = 100) -> float:
    """The mean length of fresh episodes, in which the policy still draws its actions at random."""
    world, lengths, going = carts(episodes), np.zeros(episodes), np.ones(episodes, bool)
    seen, _ = world.reset(seed=seed)
    while going.any():
        seen, _, fell, timed_out, _ = world.step(Categorical(logits=actor(torch.tensor(seen))).sample().numpy())
        lengths += going
        going &= ~(fell | timed_out)
    return lengths.mean()


def train(rounds: int, seed: int) -> float:
    torch.manual_seed(seed)
    actor, critic, world = network(2), network(1), carts(ENVIRONMENTS)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, rounds)
    seen = torch.tensor(world.reset(seed=seed)[0])
    for done in range(rounds):
        if done % 20 == 0:
            print(f"after {done * HORIZON * ENVIRONMENTS:6} steps  mean length {score(actor, seed + 1):5.1f}")
        seen, columns = collect(actor, critic, world, seen)
        improve(actor, critic, optimizer, columns)
        schedule.step()
    return score(actor, seed + 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="of collecting and improving (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the random numbers (%(default)s)")
    print(f"mean length of 100 fresh episodes {train(**vars(parser.parse_args())):.1f}")
