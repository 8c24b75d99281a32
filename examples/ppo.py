"""Trains PPO on Gymnasium's CartPole until it is solved. Each update is one compiled call.

pip install gymnasium
python examples/ppo.py
"""

import argparse
import collections
import statistics
import time

import gymnasium
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import foregrad

ENVIRONMENTS, HORIZON, EPOCHS, MINIBATCH, MOST_ROUNDS = 8, 128, 10, 128, 300
DISCOUNT, SMOOTHING = 0.99, 0.95

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--eager", action="store_true", help="compile nothing")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
torch.manual_seed(arguments.seed)

actor, critic = (
    nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
    for outputs in (2, 1)
)
parameters = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(parameters, 1e-3)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, MOST_ROUNDS)


@torch.no_grad()
def act(state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    policy = Categorical(logits=actor(state))
    action = policy.sample()
    return action, policy.log_prob(action), critic(state)[:, 0]


def update(state: Tensor, action: Tensor, old_log_prob: Tensor, advantage: Tensor, target: Tensor) -> None:
    policy = Categorical(logits=actor(state))
    ratio = (policy.log_prob(action) - old_log_prob).exp()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    loss = 0.5 * nn.functional.mse_loss(critic(state)[:, 0], target) - gain - 0.01 * policy.entropy().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, 0.5)
    optimizer.step()
    optimizer.zero_grad()


if not arguments.eager:
    act, update = (foregrad.aot_function(function, options={"fallback": False}) for function in (act, update))

world = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS, "sync", {"autoreset_mode": "SameStep"})
state, goal = torch.from_numpy(world.reset(seed=arguments.seed)[0]), world.spec.reward_threshold
scores, latest = torch.zeros(ENVIRONMENTS), collections.deque[float](maxlen=100)
for number in range(1, MOST_ROUNDS + 1):
    steps = []
    for _ in range(HORIZON):
        action, log_prob, value = act(state)
        following, reward, fell, timed_out = map(torch.from_numpy, world.step(action.numpy())[:4])
        scores += reward
        latest.extend(scores[fell | timed_out].tolist())
        scores[fell | timed_out] = 0
        # An episode that only ran out of time would have gone on to earn about its value.
        earned = 0.1 * reward.float() + DISCOUNT * value * timed_out
        steps.append((state, action, log_prob, value, earned, ~(fell | timed_out)))
        state = following

    advantages, advantage, next_value = [], torch.zeros(ENVIRONMENTS), act(state)[2]
    for *_, value, earned, goes_on in reversed(steps):
        advantage = earned + DISCOUNT * goes_on * (next_value + SMOOTHING * advantage) - value
        advantages.insert(0, advantage)
        next_value = value
    states, actions, log_probs, values, *_ = map(torch.cat, zip(*steps, strict=True))
    batch = states, actions, log_probs, torch.cat(advantages), torch.cat(advantages) + values

    start = time.perf_counter()
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(states)).split(MINIBATCH):
            update(*(column[rows] for column in batch))
    updating = time.perf_counter() - start
    scheduler.step()
    if len(latest) == latest.maxlen and statistics.mean(latest) >= goal:
        break
    if number % 10 == 0:
        print(f"round {number}: the latest episodes scored {statistics.mean(latest):.0f}")
else:
    raise SystemExit(f"Not solved in {MOST_ROUNDS} rounds.")
print(f"Solved in {number} rounds. The last one's {EPOCHS * len(states) // MINIBATCH} updates took {updating:.3f} s.")
