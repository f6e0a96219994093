"""Reinforcement learning through `distributions`, beside PyTorch. Usage: python agents.py [a case's name]

The networks and batches are those usual for PPO on small control tasks. Both libraries validate their arguments.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from harness import Case, Work, main
from products import normal, on
from training import initial_value, labels, stack

OBSERVED, ACTIONS, WIDTH = 8, 4, 64


def agent_of(t: Any, is_discrete: bool) -> tuple[Any, Callable[[Any], Any]]:
    """The networks, and the function from observations to the distribution of actions."""
    agent = t.nn.ModuleDict(
        {
            name: stack(t, [OBSERVED, WIDTH, WIDTH, size], t.nn.Tanh)
            for name, size in (("actor", ACTIONS), ("critic", 1))
        }
    )
    with t.no_grad():
        for index, parameter in enumerate(agent.parameters()):
            parameter.copy_(t.from_numpy(initial_value(tuple(parameter.shape), index)))
    if is_discrete:
        return agent, lambda x: t.distributions.Categorical(logits=agent["actor"](x))
    agent.log_std = t.nn.Parameter(t.zeros(ACTIONS))
    return agent, lambda x: t.distributions.Independent(
        t.distributions.Normal(agent["actor"](x), agent.log_std.exp()), 1
    )


def update(library: str, is_discrete: bool, batch: int) -> Work:
    """One minibatch of the clipped objective, with a value loss, an entropy bonus, clipping and Adam."""
    t = import_module(library)
    agent, policy = agent_of(t, is_discrete)
    parameters = list(agent.parameters())
    optimizer = t.optim.Adam(parameters, lr=1e-5, eps=1e-5, fused=True)
    x, advantages, returns = (
        t.from_numpy(normal(shape, i)) for i, shape in enumerate([(batch, OBSERVED), (batch,), (batch,)])
    )
    actions = t.from_numpy(labels(ACTIONS, batch) if is_discrete else normal((batch, ACTIONS), 3))
    before = policy(x).log_prob(actions).detach() + t.from_numpy(normal((batch,), 4) * np.float32(0.2))

    def step() -> Any:
        choices = policy(x)
        ratio = (choices.log_prob(actions) - before).exp()
        scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = t.min(ratio * scaled, ratio.clamp(0.8, 1.2) * scaled).mean()
        error = t.nn.functional.mse_loss(agent["critic"](x).squeeze(-1), returns)
        optimizer.zero_grad()
        (0.5 * error - gain - 0.01 * choices.entropy().mean()).backward()
        t.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        return agent["actor"][0].weight.grad

    return step


def act(library: str, is_discrete: bool, environments: int) -> Work:
    """One step of collecting: an action for each environment, and its log-probability. The entropy is compared."""
    t = import_module(library)
    policy, x = agent_of(t, is_discrete)[1], t.from_numpy(normal((environments, OBSERVED)))

    def step() -> Any:
        with t.no_grad():
            choices = policy(x)
            choices.log_prob(choices.sample())
            return choices.entropy()

    return step


CASES = [
    Case("ppo/update-discrete", 3.0, on(lambda library: update(library, True, 64), "torch"), 1e-3),
    Case("ppo/update-continuous", 3.0, on(lambda library: update(library, False, 64), "torch"), 1e-3),
    Case("ppo/update-large-batch", 1.3, on(lambda library: update(library, True, 2048), "torch"), 1e-3),
    Case("ppo/act-discrete", 3.0, on(lambda library: act(library, True, 8), "torch")),
    Case("ppo/act-continuous", 3.0, on(lambda library: act(library, False, 8), "torch")),
]

if __name__ == "__main__":
    sys.exit(main(CASES))
