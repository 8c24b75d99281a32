"""Train PPO with Stable-Baselines3, save it, and go on from the file.

python examples/trainers/with_stable_baselines.py [--way name]
"""

import argparse
import functools
import tempfile
from pathlib import Path

import torch
from stable_baselines3 import PPO

import foregrad

OPTIONS = {"fallback": False}
WAYS = {
    "compile": functools.partial(foregrad.compile, options=OPTIONS),
    "name": functools.partial(torch.compile, backend="foregrad", options=OPTIONS),
    "eager": lambda function: function,
}


def train(way: str, file: Path) -> float:
    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=128, n_epochs=2, seed=0, device="cpu")
    if file.exists():
        agent = PPO.load(file, agent.get_env(), device="cpu")
    # PPO acts through the policy's forward, and learns through this method.
    agent.policy = WAYS[way](agent.policy)
    agent.policy.evaluate_actions = WAYS[way](agent.policy.evaluate_actions)
    agent.learn(256, reset_num_timesteps=False)
    agent.policy = getattr(agent.policy, "_orig_mod", agent.policy)  # torch.compile renames its parameters
    agent.save(file)
    return agent.logger.name_to_value["train/loss"]


def main(way: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        return [train(way, Path(folder, "agent.zip")) for _ in range(2)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=[*WAYS], default="compile")
    print(*(f"{loss:.4f}" for loss in main(parser.parse_args().way)))
