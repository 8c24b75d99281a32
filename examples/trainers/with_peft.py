"""Fine-tune LoRA adapters with Hugging Face's Trainer, save a checkpoint halfway, and resume from it.

    python examples/trainers/with_peft.py [--way name] [--checkpointing]

Batches are padded to their longest passage, so their length varies. The model is downloaded on first use.
"""

import argparse
import random
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import transformers

import foregrad

STORY = Path(__file__).parents[1] / "lighthouse.txt"
BACKENDS = {"compile": None, "name": "foregrad", "eager": None, "inductor": "inductor"}


def passages(tokenizer: Any, count: int, seed: int) -> list[Any]:
    words, chance = STORY.read_text("utf-8").split(), random.Random(seed)
    spans = [(chance.randrange(len(words) - 80), chance.randint(20, 80)) for _ in range(count)]
    return [tokenizer(" ".join(words[start : start + length])) for start, length in spans]


def trainer_for(way: str, name: str, steps: int, checkpointing: bool, folder: str) -> transformers.Trainer:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05))
    if way == "compile":
        model = foregrad.compile(model, options={"fallback": False})
    settings = transformers.TrainingArguments(
        folder,
        torch_compile_backend=BACKENDS[way],
        gradient_checkpointing=checkpointing,
        max_steps=steps,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=0.5,
        save_steps=0.5,
        use_cpu=True,
    )
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, settings, collate, passages(tokenizer, 400, 1), passages(tokenizer, 10, 2))
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


def main(way: str, name: str, steps: int, checkpointing: bool = False, resumes: bool = True) -> list[float]:
    """Each step's loss, and two evaluations'."""
    with tempfile.TemporaryDirectory() as folder:
        (trainer := trainer_for(way, name, steps, checkpointing, folder)).train()
        if resumes:
            trainer = trainer_for(way, name, steps, checkpointing, folder)
            trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-{(steps + 1) // 2}")
    return [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=[*BACKENDS], default="compile")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpointing", action="store_true", help="compute each layer again in the backward")
    parser.add_argument("--once", action="store_true", help="do not resume, and so time a single run")
    given, start = parser.parse_args(), time.perf_counter()
    print(*(f"{loss:.4f}" for loss in main(given.way, given.model, given.steps, given.checkpointing, not given.once)))
    print(f"{time.perf_counter() - start:.0f} s, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
