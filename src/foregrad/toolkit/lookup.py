"""Finds registered operators by what a user calls them."""

import difflib
from typing import Any

from foregrad import torch_compat
from foregrad.errors import ForegradError
from foregrad.torch_compat import Operator, registry


def overloads_of(given: Any) -> list[Operator]:
    """Those of a packet or of a name without an overload, else the one that is meant."""
    given = registry.operator_behind(given)
    if isinstance(given, Operator | registry.Packet):
        given = str(given)
    if not isinstance(given, str):
        raise ForegradError(f"{given!r} is not an operator. Pass one like torch.ops.aten.relu or 'aten::relu'.")
    text = given.strip().removeprefix("torch.ops.")
    # This leaves out TorchScript's own overloads, such as `aten::add.int`.
    names = registry.dispatcher_names()
    for spelling in [text] if "::" in text else [text.replace(".", "::", 1), f"aten::{text}"]:
        exact = spelling.removesuffix(".default")
        found = [name for name in names if name == exact or name.partition(".")[0] == spelling]
        if found := sorted(filter(registry.is_defined, found)):
            return [*map(torch_compat.operator_qualified, found)]
    raise ForegradError(f"There is no operator {given!r}.{_close_matches(text, names)}")


def _close_matches(text: str, names: list[str]) -> str:
    wanted = text if "::" in text else text.replace(".", "::", 1) if "." in text else f"aten::{text}"
    bare = wanted.partition("::")[2]
    # Compared without the namespace, which would make all of ATen look alike.
    spellings: dict[str, set[str]] = {}
    for name in names:
        shown = name if "." in bare else name.partition(".")[0]
        spellings.setdefault(shown.partition("::")[2], set()).add(shown)
    matches = [name for match in difflib.get_close_matches(bare, spellings) for name in sorted(spellings[match])]
    matches = [
        match
        for match in matches
        if any(registry.is_defined(name) for name in names if match in (name, name.partition(".")[0]))
    ]
    if matches:
        return f" Did you mean {' or '.join(matches[:4])}?"
    return " Names look like 'aten::relu' or 'aten::add.Tensor', and a library's exist once it is imported."
