"""The `options` that `torch.compile`, `aot_function` and `aot_module` accept."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from foregrad.errors import suggestion


@dataclass(frozen=True)
class Options:
    fallback: bool = True  # run eagerly, with a warning, what cannot be compiled
    random: Literal["eager", "fused"] = "eager"  # eager's own numbers, or others that are drawn inside the kernels
    cuda_graphs: bool = False  # replay static steps
    profile: bool = False  # time each kernel, for `foregrad.kernel_times`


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
        kind, choices = type(known[name].default), get_args(known[name].type)
        if not isinstance(value, kind):
            raise TypeError(f"foregrad's option {name!r} must be a {kind.__name__}, not {value!r}.")
        if choices and value not in choices:
            raise ValueError(f"foregrad's option {name!r} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return Options(**(given or {}))
