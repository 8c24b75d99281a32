"""Fine-tune a Hugging Face language model on a text file, compiled with foregrad.

    python examples/finetune.py my_text.txt --compare

It needs the transformers package, and downloads the model on first use.
"""

import argparse
import copy
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer


class InputError(Exception):
    """Something that the user gave cannot be used."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Fine-tune a language model on a text file, compiled with foregrad.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    default_text = Path(__file__).with_name("lighthouse.txt")
    parser.add_argument("text", nargs="?", type=Path, default=default_text, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=positive_int, default=30, help="AdamW steps")
    parser.add_argument("--batch-size", type=positive_int, default=2, help="blocks in a step")
    parser.add_argument("--block-size", type=positive_int, default=64, help="tokens in a block")
    parser.add_argument("--learning-rate", type=float, default=5e-5, help="for AdamW")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of blocks and for dropout")
    parser.add_argument("--compare", action="store_true", help="also train eagerly from the same seed")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the tuned model and its tokenizer here")
    arguments = parser.parse_args(argv)
    if arguments.block_size < 2:
        parser.error("--block-size must be at least 2: a token, and the next one to predict")
    if arguments.save and arguments.save.is_file():
        parser.error(f"--save takes a folder, and {arguments.save} is a file")
    return arguments


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")  # drops a byte order mark, and reads CRLF as LF
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start})") from error
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


def cut_into_blocks(tokens: list[int], block_size: int) -> Tensor:
    """Blocks of one length, so that the model is compiled once."""
    if len(tokens) < block_size:
        raise InputError(
            f"the text is too short: it has {len(tokens)} tokens, and a block needs {block_size}. "
            "Give a longer file or a smaller --block-size."
        )
    return torch.tensor(tokens).unfold(0, block_size, block_size)


def train(model: nn.Module, blocks: Tensor, arguments: argparse.Namespace, *, compiled: bool) -> Iterator[float]:
    """Trains the model in place, and yields the loss of each step."""
    torch.manual_seed(arguments.seed)
    model.train()  # turns dropout on; foregrad draws the same random numbers as eager
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate)
    forward = torch.compile(model, backend="foregrad") if compiled else model
    for choice in torch.randint(len(blocks), (arguments.steps, arguments.batch_size)):
        batch = blocks[choice]
        loss = forward(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def finetune(arguments: argparse.Namespace) -> None:
    text = read_text(arguments.text)
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the model {arguments.model}: {error}") from error
    longest = getattr(model.config, "max_position_embeddings", arguments.block_size)
    if arguments.block_size > longest:
        raise InputError(f"--block-size is {arguments.block_size}, and the model takes at most {longest} tokens")
    blocks = cut_into_blocks(tokenizer(text, verbose=False).input_ids, arguments.block_size)
    print(f"{arguments.text.name}: {len(blocks)} blocks of {arguments.block_size} tokens")

    eager_losses = []
    if arguments.compare:
        print("Training eagerly first, for comparison.", flush=True)
        eager_losses = list(train(copy.deepcopy(model), blocks, arguments, compiled=False))

    print("Training with foregrad. The first step compiles.", flush=True)
    losses = []
    for index, loss in enumerate(train(model, blocks, arguments, compiled=True)):
        losses.append(loss)
        beside = f"  eager {eager_losses[index]:.6f}" if arguments.compare else ""
        print(f"step {index + 1:3}  foregrad {loss:.6f}{beside}", flush=True)
    if arguments.compare:
        print(f"largest difference: {(torch.tensor(losses) - torch.tensor(eager_losses)).abs().max():.2e}")

    if arguments.save:
        model.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)
        print(f"Saved to {arguments.save}")


def main(argv: list[str] | None = None) -> None:
    try:
        finetune(parse_arguments(argv))
    except InputError as error:
        sys.exit(f"finetune.py: {error}")


if __name__ == "__main__":
    main()
