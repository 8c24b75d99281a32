"""What takes the place of a callee on the stack, so that the call does something else."""

from collections.abc import Callable
from typing import Any

from foregrad.state.heap import UNSEEN

Substitute = Callable[..., Any] | None  # to be called in place of the callee, with the same arguments


def giving(value: Any) -> Substitute:
    return None if value is UNSEEN else lambda *args, **kwargs: value


def calling(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
    return lambda *_, **__: function(*args, **kwargs)
