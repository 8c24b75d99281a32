"""`foregrad run`: an unchanged script, with `foregrad.compile` in place of `torch.compile`, and then a summary."""

import functools
import runpy
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from foregrad.api import automatic
from foregrad.options import Options
from foregrad.runtime import usage

MAX_REASONS = 5  # for each function


def run(script: Path, arguments: Sequence[str]) -> None:
    """The summary goes to stderr, however the script ends."""
    original, start = torch.compile, time.perf_counter()
    sys.argv, sys.path[0] = [str(script), *arguments], str(script.resolve().parent)
    torch.compile, usage.current = _in_place_of(original), (used := usage.Usage())
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        torch.compile, usage.current = original, None
        print(_summary(used, time.perf_counter() - start), file=sys.stderr)


def _in_place_of(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def compile(model: Any = None, **settings: Any) -> Any:
        if settings.get("backend", "inductor") not in ("inductor", "foregrad"):  # torch's own calls name another
            return original(model, **settings)
        known = {field.name for field in fields(Options)}
        options = {name: value for name, value in (settings.get("options") or {}).items() if name in known}
        ours = {name: settings[name] for name in ("fullgraph", "dynamic", "mode", "disable") if name in settings}
        return automatic.compile(model, options=options, **ours)

    return compile


def _summary(used: usage.Usage, whole: float) -> str:
    if not used.calls:
        return "foregrad: the script called nothing that it had given to torch.compile, so nothing was compiled."
    lines = ["foregrad:"]
    for function, count in used.calls.items():
        variants = sum(variant.run is not None for known in function.variants.values() for variant in known)
        place = f"{function.source.file}:{function.source.line}" if function.source else "a function"
        kind = "direct traces" if function.watches_state else "traces of Dynamo's graph"
        lines.append(f"  {place}: calls {count}, {kind} {variants}")
        lines += [f"    {reason.splitlines()[0]}" for reason in [*function.history][:MAX_REASONS]]
    lines += [f"  It ran eagerly: {str(reason).splitlines()[0]}" for reason in used.fallbacks]
    parts = {**used.seconds, "the rest": whole - sum(used.seconds.values())}
    return "\n".join(
        [*lines, f"  Of {whole:.1f} s: " + ", ".join(f"{name} {parts[name]:.1f} s" for name in parts if parts[name])]
    )
