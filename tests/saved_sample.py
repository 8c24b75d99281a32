"""The model in tests/data/format_*.fg, which every later release must open. Run this to write a new sample."""

import sys
from collections import namedtuple

import torch
from torch import nn

import foregrad

Output = namedtuple("Output", "loss logits first_row rows")


class Sample(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        for position, parameter in enumerate(self.parameters()):
            parameter.data = torch.arange(parameter.numel()).view_as(parameter).add(position).sin()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, tokens, *, seen):
        self.calls = self.calls + 1
        seen[0] += 1
        logits = self.head(self.norm(self.embed(tokens)).tanh()) * torch.tensor([1.0, 2, 3, 4, 5]) / self.calls
        return Output(nn.functional.cross_entropy(logits, tokens), logits, logits[0], tokens.shape[0])


def exercise(model, rows):
    seen, optimizer = torch.zeros(2), torch.optim.SGD(model.parameters(), lr=0.1)
    tokens = torch.arange(rows) % 5
    for _ in range(2):
        optimizer.zero_grad()
        output = model.train()(tokens, seen=seen)
        output.loss.backward()
        optimizer.step()
    with torch.no_grad():
        return output, model.eval()(tokens, seen=seen), seen, [*model.state_dict().values()]


if __name__ == "__main__":
    compiled = foregrad.aot_module(Sample(), dynamic=True, options={"fallback": False})
    exercise(compiled, 6)
    compiled.orig_module.load_state_dict(Sample().state_dict())
    compiled.orig_module.calls.zero_()
    foregrad.save(compiled, sys.argv[1])
