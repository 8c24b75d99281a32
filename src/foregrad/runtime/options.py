"""The `options` that `torch.compile`, `aot_function` and `aot_module` accept."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Options:
    fallback: bool = True  # run eagerly, with a warning, what cannot be compiled


def parse_options(given: Mapping[str, Any] | None) -> Options:
    known = {field.name: type(field.default) for field in fields(Options)}
    for name, value in (given or {}).items():
        if name not in known:
            hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(str(name), known, n=1))
            raise ValueError(f"foregrad has no option {name!r}.{hint} Its options are: {', '.join(known)}.")
        if not isinstance(value, known[name]):
            raise TypeError(f"foregrad's option {name!r} must be a {known[name].__name__}, not {value!r}.")
    return Options(**(given or {}))
