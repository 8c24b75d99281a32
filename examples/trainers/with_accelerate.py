"""Train with Accelerate, save its state, and resume from it.

python examples/trainers/with_accelerate.py [--way name]
"""

import argparse
import tempfile

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import TorchDynamoPlugin, set_seed
from torch import nn

import foregrad

OPTIONS = {"fallback": False}


def train(way: str, folder: str, resumes: bool) -> list[float]:
    set_seed(0)
    plugin = TorchDynamoPlugin(backend="foregrad", options=OPTIONS) if way == "name" else None
    accelerator = Accelerator(cpu=True, dynamo_plugin=plugin, gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 1))
    if way == "compile":
        model = foregrad.compile(model, options=OPTIONS)
    x = torch.randn(100, 8)
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)), batch_size=16)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.02), batches)
    if resumes:
        accelerator.load_state(folder)
    losses = []
    for inputs, targets in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss := F.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    accelerator.save_state(folder)
    return losses


def main(way: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        return train(way, folder, resumes=False) + train(way, folder, resumes=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=["compile", "name", "eager"], default="compile")
    print(*(f"{loss:.4f}" for loss in main(parser.parse_args().way)))
