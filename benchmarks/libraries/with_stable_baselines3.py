"""Learn to balance a pole by PPO and to swing a pendulum up by SAC, then save and load each agent."""

import tempfile

from material import show
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy

for agent, steps in (
    (PPO("MlpPolicy", "CartPole-v1", n_steps=1024, seed=0, device="cpu"), 3072),
    (SAC("MlpPolicy", "Pendulum-v1", batch_size=64, policy_kwargs={"net_arch": [64, 64]}, seed=0, device="cpu"), 300),
):
    name = type(agent).__name__
    agent.learn(steps)
    with tempfile.TemporaryDirectory() as folder:
        agent.save(f"{folder}/agent")
        loaded = type(agent).load(f"{folder}/agent")
    show(f"{name} weights", [p.norm().item() for p in loaded.policy.parameters()])
    show(f"{name} reward", evaluate_policy(loaded, agent.get_env(), n_eval_episodes=2)[0])
