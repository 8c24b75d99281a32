"""Fine-tune a text classifier with Hugging Face's Trainer, eagerly and then with foregrad, and compare the losses.

    python examples/trainer.py

Batches are padded to their longest passage, so their length varies. The task is to tell which half of a story a passage
comes from. It needs the transformers and accelerate packages, and downloads the model on first use.
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import transformers

import foregrad  # noqa: F401  (makes the name known to accelerate, which Trainer uses)


def passages(tokenizer: Any, count: int, seed: int) -> list[dict[str, Any]]:
    words, generator = Path(__file__).with_name("lighthouse.txt").read_text("utf-8").split(), random.Random(seed)
    spans = [(generator.randrange(len(words) - 4), generator.randint(4, 40)) for _ in range(count)]
    return [
        {**tokenizer(" ".join(words[start : start + length])), "label": 2 * start // len(words)}
        for start, length in spans
    ]


def losses(name: str, steps: int, backend: str | None) -> list[tuple[str, float]]:
    """Each step's training loss, and now and then an evaluation's."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            torch_compile_backend=backend,
            max_steps=steps,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=max(steps // 3, 1),
            save_strategy="no",
            use_cpu=True,
        )
        data = {"train_dataset": passages(tokenizer, 150, 1), "eval_dataset": passages(tokenizer, 20, 2)}
        trainer = transformers.Trainer(model, settings, processing_class=tokenizer, **data)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    return [(key, entry[key]) for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=24)
    arguments = parser.parse_args(argv)
    eager, compiled = (losses(arguments.model, arguments.steps, backend) for backend in (None, "foregrad"))
    for (kind, ours), (_, theirs) in zip(compiled, eager, strict=True):
        print(f"{kind:9}  foregrad {ours:.6f}  eager {theirs:.6f}")


if __name__ == "__main__":
    main()
