"""Time a step of nn.LSTM beside oneDNN's fused kernel, which eager uses, and of the gru workload beside JAX's scan.

All ways of one model take turns in one process, and the median of their samples is reported.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from more_workloads import gru
from torch import Tensor, nn
from workloads import Built, Loss

import foregrad

ROUNDS, SAMPLE_SECONDS = 11, 0.25
Weights = dict[str, Any]


def lstm() -> Built:
    return Loss(nn.LSTM(128, 128, 2), lambda model, x: model(x)[0].square().mean()), (torch.randn(200, 32, 128),)


def gru_layer(weights: Weights, layer: int, inputs: Any) -> Any:
    def linear(side: str, x: Any) -> Any:
        return x @ weights[f"gru.weight_{side}_l{layer}"].T + weights[f"gru.bias_{side}_l{layer}"]

    def cell(state: Any, fresh: Any) -> tuple[Any, Any]:
        (a, b, c), (d, e, f) = jnp.split(fresh, 3, -1), jnp.split(linear("hh", state), 3, -1)
        new, kept = jnp.tanh(c + jax.nn.sigmoid(a + d) * f), jax.nn.sigmoid(b + e)
        return (new + kept * (state - new),) * 2

    size = weights[f"gru.weight_hh_l{layer}"].shape[1]
    return jax.lax.scan(cell, jnp.zeros((inputs.shape[1], size)), linear("ih", inputs))[1]


def gru_loss(weights: Weights, ids: Any) -> Any:
    states = gru_layer(weights, 1, gru_layer(weights, 0, weights["embed.weight"][ids.T[:-1]]))
    logits = states @ weights["head.weight"].T + weights["head.bias"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids.T[1:, :, None], -1).mean()


def in_jax(model: nn.Module, ids: Tensor) -> Callable[[], float]:
    weights = {name: jnp.asarray(weight.detach().numpy()) for name, weight in model.named_parameters()}
    step, tokens = jax.jit(jax.value_and_grad(gru_loss)), jnp.asarray(ids.numpy())
    return lambda: float(jax.block_until_ready(step(weights, tokens))[0])


def in_torch(model: nn.Module, *inputs: Tensor) -> Callable[[], float]:
    def step() -> float:
        model.zero_grad()
        (loss := model(*inputs)).backward()
        return loss.item()

    return step


def sample(step: Callable[[], float]) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SAMPLE_SECONDS:
        step()
        count += 1
    return 1e3 * elapsed / count


def main() -> None:
    for build in (lstm, gru):
        model, inputs = build()
        steps = {
            "eager": in_torch(model, *inputs),
            "foregrad": in_torch(foregrad.compile(model, fullgraph=True), *inputs),
        }
        steps |= {"JAX": in_jax(model, *inputs)} if build is gru else {}
        losses = [step() for step in steps.values()]
        assert max(losses) - min(losses) < 1e-4, losses
        samples = zip(*([sample(step) for step in steps.values()] for _ in range(ROUNDS)), strict=True)
        print(
            build.__name__,
            *(f"{name} {statistics.median(times):.1f} ms" for name, times in zip(steps, samples, strict=True)),
            sep="; ",
        )


if __name__ == "__main__":
    main()
