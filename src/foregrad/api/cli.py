"""The `foregrad` command."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from foregrad.api import demo, doctor, run
from foregrad.errors import ForegradError
from foregrad.native import disk, remote


def step_count(text: str) -> int:
    # The first step compiles, so it takes a second one to have a step time.
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 2, got {text!r}")
    return int(text)


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return Path(text)


def show_cache() -> None:
    files = disk.files()
    suffixes = [path.suffix for path in files]
    print(f"folder   {disk.folder()}")
    print(f"kernels  {suffixes.count('.so') + suffixes.count('.cubin')}")
    print(f"steps    {suffixes.count('.json')}")
    print(f"size     {_megabytes(sum(status.st_size for status in files.values()))} of {_megabytes(disk.limit())}")
    server = remote.configured()
    print(f"redis    {len(server.keys(remote.team_prefix()))} entries" if server else "redis    not set")


def clear_cache(redis: bool) -> None:
    server = remote.configured()
    if redis and not server:
        raise ValueError("--redis needs FOREGRAD_REDIS_URL.")
    size = sum(status.st_size for status in disk.files().values())
    disk.clear()
    print(f"Removed {_megabytes(size)} from {disk.folder()}")
    if redis and server:
        print(f"Removed {server.clear()} entries from Redis")


def _megabytes(size: int) -> str:
    return f"{size / 2**20:.1f}M"


def add_ops_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    summary = "build a wheel of operators that installs and runs with no compiler"
    build = actions.add_parser("build", help=summary, description=summary)
    build.add_argument("files", nargs="+", type=Path, help="YAML tables, and C, C++ or CUDA sources")
    build.add_argument("--namespace", required=True, help="the operators will be torch.ops.NAMESPACE")
    build.add_argument("--name", help="what to install and import it as (default: the namespace)")
    build.add_argument("--version", default="0.1.0", help="the wheel's version (default: %(default)s)")
    build.add_argument("--out", type=Path, default="dist", help="the folder to write to (default: %(default)s)")
    summary = "print an operator's schema, table entry and kernels, and whether foregrad fuses it"
    actions.add_parser("show", help=summary, description=summary).add_argument("name", help="such as aten::relu")
    summary = "print Python type stubs for a table's operators"
    actions.add_parser("stubs", help=summary, description=summary).add_argument("table", type=Path)


def run_ops_action(arguments: argparse.Namespace) -> object:
    from foregrad.toolkit import show, tables, wheel  # the other commands work even if the toolkit cannot load

    if arguments.action == "show":
        return show.describe(arguments.name)
    if arguments.action == "stubs":
        return tables.stubs(arguments.table).rstrip()
    name = arguments.name or arguments.namespace
    return wheel.build(arguments.files, arguments.namespace, name, arguments.version, arguments.out)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="foregrad", description="An ahead-of-time compiler for PyTorch training.")
    parser.add_argument("--version", action="version", version=f"foregrad {version('foregrad')}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train a small transformer eagerly and compiled, and compare the two"
    demo_parser = commands.add_parser("demo", help=summary, description=summary)
    demo_parser.add_argument("--steps", type=step_count, default=100, help="training steps (default: %(default)s)")
    summary = "run a script with foregrad.compile in place of torch.compile, and sum up what it compiled"
    run_parser = commands.add_parser("run", help=summary, description=summary)
    run_parser.add_argument("script", type=existing_file)
    run_parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    summary = "check that this machine has what foregrad needs"
    commands.add_parser("doctor", help=summary, description=summary)
    summary = "show or empty the cache of compiled code"
    actions = commands.add_parser("cache", help=summary, description=summary).add_subparsers(
        dest="action", required=True
    )
    actions.add_parser("info", help="show where the cache is and what it holds")
    clear_parser = actions.add_parser("clear", help="remove what foregrad has stored on disk")
    clear_parser.add_argument("--redis", action="store_true", help="also remove its entries from Redis, for everyone")
    summary = "build or look up operators"
    add_ops_actions(commands.add_parser("ops", help=summary, description=summary))
    arguments = parser.parse_args(argv)

    if arguments.command == "run":
        run.run(arguments.script, arguments.arguments)
        return 0

    if arguments.command == "ops":
        try:
            print(run_ops_action(arguments))
        except (OSError, ForegradError) as error:
            print(f"foregrad: {error}", file=sys.stderr)
            return 1
        return 0

    if arguments.command == "cache":
        try:
            if arguments.action == "info":
                show_cache()
            else:
                clear_cache(arguments.redis)
        except (OSError, ValueError, remote.Unavailable) as error:
            print(f"foregrad: {error}", file=sys.stderr)
            return 1
        return 0

    return doctor.run() if arguments.command == "doctor" else demo.run(arguments.steps)
