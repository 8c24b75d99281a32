"""Train and validate with Lightning, save a checkpoint, and resume from it.

python examples/trainers/with_lightning.py [--way name]
"""

import argparse
import tempfile
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import foregrad

OPTIONS = {"fallback": False}


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def train(way: str, checkpoint: Path, epochs: int) -> float:
    lightning.seed_everything(0, verbose=False)
    model, x = Classifier(), torch.randn(100, 8)
    if way == "compile":
        model = foregrad.compile(model, options=OPTIONS)
    elif way == "name":
        model = torch.compile(model, backend="foregrad", options=OPTIONS)
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, (x.sum(1) > 0).long()), batch_size=16)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, enable_checkpointing=False, **quiet)
    trainer.fit(model, batches, batches, ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.save_checkpoint(checkpoint)
    return trainer.callback_metrics["loss"].item()


def main(way: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        return [train(way, Path(folder, "last.ckpt"), epochs) for epochs in (1, 3)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=["compile", "name", "eager"], default="compile")
    print(*(f"{loss:.4f}" for loss in main(parser.parse_args().way)))
