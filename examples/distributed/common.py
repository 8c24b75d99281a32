"""What the three scripts here share: a small language model, and a training loop that runs beside an eager twin."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

VOCABULARY, WIDTH, HEAD = 128, 256, 32
STRICT = {"fallback": False}  # an error, and no warning, if anything is left uncompiled


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        h = self.first_norm(x)
        heads = [layer(h).unflatten(2, (-1, HEAD)).transpose(1, 2) for layer in (self.query, self.key, self.value)]
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)  # the same weights on every rank, and in the twin
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    dist.init_process_group("gloo")
    yield
    dist.barrier()
    dist.destroy_process_group()


def train_beside_eager(compiled: nn.Module, eager: nn.Module, lengths: Sequence[int], seed: int) -> None:
    """Raises if a gradient of the two ever differs by more than rounding."""
    data = torch.Generator().manual_seed(seed)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (compiled, eager)]
    for step, length in enumerate(lengths):
        tokens = torch.randint(VOCABULARY, (4, length), generator=data)
        losses = [compiled(tokens), eager(tokens)]
        for loss in losses:
            loss.backward()
        for ours, theirs in zip(compiled.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(_own_share(ours.grad), _own_share(theirs.grad))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: length {length}, loss {losses[0].item():.4f}, eager {losses[1].item():.4f}")
    if dist.get_rank() == 0:
        print("The gradients matched eager's at every step.")


def _own_share(gradient: Tensor | None) -> Tensor | None:
    return gradient.to_local() if isinstance(gradient, DTensor) else gradient
