"""The `options` that `torch.compile`, `aot_function` and `aot_module` accept."""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from typing import Any, Literal, get_args

from foregrad.errors import suggestion

Budget = int | Literal["min"]
_UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS |= {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_AMOUNT = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*([a-z]*)")


@dataclass(frozen=True)
class Options:
    fallback: bool = True  # run eagerly, with a warning, what cannot be compiled
    random: Literal["eager", "fused"] = "eager"  # eager's own numbers, or others that are drawn inside the kernels
    cuda_graphs: bool = False  # replay static steps
    gpu_backend: Literal["cuda", "triton"] = "cuda"  # what a GPU's kernels are written in. ROCm has only Triton
    profile: bool = False  # time each kernel, for `foregrad.kernel_times`
    memory_budget: Budget | None = None  # bytes, for the peak of a forward and its backward


_MODES = {
    "default": False,
    "lite": False,
    "max-autotune-no-cudagraphs": False,
    "max-autotune": True,
    "reduce-overhead": True,
}


def options_for_mode(mode: str) -> dict[str, Any]:
    """`torch.compile`'s modes differ here only in whether they replay."""
    if mode not in _MODES:
        hint = suggestion(str(mode), _MODES)
        raise ValueError(f"foregrad has no mode {mode!r}.{hint} Its modes are: {', '.join(_MODES)}.")
    return {"cuda_graphs": _MODES[mode]}


def parse_options(given: Mapping[str, Any] | None) -> Options:
    known = {field.name: field for field in fields(Options)}
    for name, value in (given or {}).items():
        if name not in known:
            hint = suggestion(str(name), known)
            raise ValueError(f"foregrad has no option {name!r}.{hint} Its options are: {', '.join(known)}.")
        if name == "memory_budget":
            continue
        kind, choices = type(known[name].default), get_args(known[name].type)
        if not isinstance(value, kind):
            raise TypeError(f"foregrad's option {name!r} must be a {kind.__name__}, not {value!r}.")
        if choices and value not in choices:
            raise ValueError(f"foregrad's option {name!r} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return replace(options := Options(**(given or {})), memory_budget=_budget(options.memory_budget))


def _budget(given: Any) -> Budget | None:
    forms = 'bytes, text such as "512MiB" or "2 GB", or "min"'
    problem = f"foregrad's option 'memory_budget' must be {forms}, not {given!r}."
    if given is None:
        return None
    if isinstance(given, str):
        if (text := given.strip().lower()) == "min":
            return "min"
        units, found = {name.lower(): size for name, size in _UNITS.items()} | {"": 1}, _AMOUNT.fullmatch(text)
        if not found or found[2] not in units:
            raise ValueError(f"{problem} The units are {', '.join(_UNITS)}.")
        given = float(Decimal(found[1]) * units[found[2]])
    elif isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(problem)
    if not 1 < given < math.inf:
        raise ValueError(f"{problem} It is no fraction: it bounds the peak of a step.")
    return int(given)


def bytes_as_text(size: int) -> str:
    """Rounded up to at least three digits, so that it can be given as a budget."""
    unit = next((name for name in ("TiB", "GiB", "MiB", "KiB") if size >= 100 * _UNITS[name]), "B")
    return f"{-(-size // _UNITS[unit])} {unit}"
