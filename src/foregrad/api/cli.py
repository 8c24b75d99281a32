"""The `foregrad` command."""

import argparse
from importlib.metadata import version


def step_count(text: str) -> int:
    # The first step compiles, so it takes a second one to have a step time.
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 2, got {text!r}")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="foregrad", description="An ahead-of-time compiler for PyTorch training.")
    parser.add_argument("--version", action="version", version=f"foregrad {version('foregrad')}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train a small transformer eagerly and compiled, and compare the two"
    demo_parser = commands.add_parser("demo", help=summary, description=summary)
    demo_parser.add_argument("--steps", type=step_count, default=100, help="training steps (default: %(default)s)")
    arguments = parser.parse_args(argv)

    from foregrad.api import demo  # loads torch, which --help should not wait for

    return demo.run(arguments.steps)
