"""The whole steps of mlp and ppo in JAX, from the same weights and batch as whole_step.py's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from workloads import Built

Weights = dict[str, jax.Array]


def _network(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    for layer in (0, 2, 4):
        x = (jnp.tanh(x) if layer else x) @ weights[f"{name}.{layer}.weight"].T + weights[f"{name}.{layer}.bias"]
    return x


def mlp(weights: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(_network(weights, "model", x)), y[:, None], 1).mean()


def ppo(weights: Weights, state: Any, action: Any, old_log_prob: Any, advantage: Any, target: Any) -> jax.Array:
    log_std, log_root = weights["log_std"], math.log(2 * math.pi) / 2
    log_prob = -jnp.square((action - _network(weights, "actor", state)) / jnp.exp(log_std)) / 2 - log_std - log_root
    ratio = jnp.exp(log_prob.sum(-1) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)
    gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
    error = jnp.square(_network(weights, "critic", state)[:, 0] - target).mean()
    return 0.5 * error - gain - 0.01 * (0.5 + log_root + log_std).mean()


def make_step(workload: str, built: Built, lr: float, decay: float) -> Callable[[], Any]:
    weights = {name: jnp.array(tensor.detach().numpy()) for name, tensor in built[0].named_parameters()}
    batch = [jnp.array(tensor.numpy()) for tensor in built[1]]
    state = weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.zeros(())

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, batch: Any) -> Any:
        weights, means, squares, count = state
        loss, gradients = jax.value_and_grad({"mlp": mlp, "ppo": ppo}[workload])(weights, *batch)
        norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in gradients.values()))
        gradients = jax.tree.map(lambda g: g * jnp.minimum(1, 1 / (norm + 1e-6)), gradients)
        rate, count = lr * decay**count, count + 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)

        def moved(w: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
            return w * (1 - rate * 0.01) - rate * m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)

        return (jax.tree.map(moved, weights, means, squares), means, squares, count), loss

    def step() -> Any:
        nonlocal state
        state, loss = update(state, batch)
        return loss.block_until_ready()

    return step
