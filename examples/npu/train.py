"""Trains an MLP on the CPU and on the simulated device, eagerly and compiled, and compares the losses.

python examples/npu/train.py
"""

import gc

import torch
from npu import chip
from torch import nn

import foregrad

WAYS = {
    "eager": lambda model: model,
    "torch.compile": lambda model: torch.compile(model, backend="foregrad", options={"fallback": False}),
    "aot_module": lambda model: foregrad.aot_module(model, options={"fallback": False}),
}


def train(device, way="eager", steps=20):
    torch.manual_seed(0)
    inputs = torch.randn(64, 16).to(device)
    labels = inputs[:, :4].argmax(1)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    model = WAYS[way](model)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def main():
    expected = train("cpu")
    print(f"cpu, eager: loss {expected[0]:.4f} to {expected[-1]:.4f}")
    for way in WAYS:
        chip.executed.clear()
        torch.npu.reset_peak_memory_stats()
        losses = train("npu", way)
        torch.testing.assert_close(losses, expected)
        gc.collect()
        print(f"npu, {way}: loss {losses[0]:.4f} to {losses[-1]:.4f}")
        print(f"    instructions: {dict(chip.executed)}")
        print(f"    memory: {torch.npu.max_memory_allocated()} bytes at most, {chip.used} now")


if __name__ == "__main__":
    main()
