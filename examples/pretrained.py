"""Fine-tunes pretrained models from Hugging Face for a few steps, eagerly and compiled, and compares the losses.

    python examples/pretrained.py [vit] [t5] [whisper]

It needs transformers, and downloads each model once. The batches are made up, and dropout is on.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

STEPS, TOLERANCE = 5, 1e-3
Task = tuple[torch.nn.Module, Callable[[int], dict[str, Any]]]  # a model, and the batch for each step


def vit() -> Task:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, lambda step: {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.randint(1000, (2,))}


def t5() -> Task:
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batch(step: int) -> dict[str, Any]:
        english = ["The lamp is lit.", "The ship comes " + "very " * step + "late."]
        german = ["Die Lampe brennt.", "Das Schiff kommt " + "sehr " * step + "spät."]
        prompts = [f"translate English to German: {sentence}" for sentence in english]
        return dict(tokenizer(prompts, text_target=german, padding=True, return_tensors="pt"))

    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), batch


def whisper() -> Task:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    return model, lambda step: {"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(50000, (1, 12))}


def train(model: Any, batch: Callable[[int], dict[str, Any]]) -> Iterator[tuple[float, float]]:
    """Each step's loss and seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    model.train()
    for step in range(STEPS):
        torch.manual_seed(step)
        inputs, start = batch(step), time.perf_counter()
        (loss := model(**inputs).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), time.perf_counter() - start


def main() -> int:
    tasks = {task.__name__: task for task in (vit, t5, whisper)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*tasks])
    names, worst = parser.parse_args().names, 0.0
    if unknown := {*names} - {*tasks}:
        parser.error(f"there is no model {unknown.pop()!r}")
    for name in names:
        model, batch = tasks[name]()
        compiled = torch.compile(copy.deepcopy(model), backend="foregrad", options={"fallback": False})
        for (want, eager), (got, ours) in zip(train(model, batch), train(compiled, batch), strict=True):
            print(f"{name:8} eager {want:.6f} in {eager:5.2f} s    foregrad {got:.6f} in {ours:5.2f} s", flush=True)
            worst = max(abs(got - want) / want, worst)
            if not worst < TOLERANCE:
                print(f"The losses differ by {worst:.1e}.", file=sys.stderr)
                return 1
    print(f"The losses differ by at most {worst:.1e}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
