"""Notices the calls that reach no mode, so that a trace would lose them: on streams, events, generators and the engine.

A backward has no function mode, so its questions about strides are noticed here too. So are those of `fast_paths`.
"""

from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch
from torch.overrides import has_torch_function

from foregrad import torch_compat
from foregrad.capture import draws, fast_paths, stream_use
from foregrad.torch_compat.profile_hook import Hook
from foregrad.torch_compat.redefining import OPERATOR_CALLS
from foregrad.torch_compat.streams import DEVICE_CALLS, STREAM_CALLS, STREAM_CODE, STREAM_TYPES

_GENERATOR_CALLS = frozenset(name for name in vars(torch.Generator) if not name.startswith("_"))
_STRIDE_CALLS = frozenset({"stride", "is_contiguous", "as_strided"})
_CALLBACK = "queue_callback"  # of the autograd engine
_NAMES = {_CALLBACK} | _STRIDE_CALLS | _GENERATOR_CALLS | STREAM_CALLS | DEVICE_CALLS
_CODE = STREAM_CODE | OPERATOR_CALLS


def refusing(
    refuse: Callable[[str, str], Exception],
    generators: Collection[torch.Generator],
    note_strides: Callable[[], None],
    note_operator: Callable[[Any], None],
) -> Hook:
    """The hook raises before such a call is made."""
    hidden_modes: list[Any] = []

    def hook(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            if function.__name__ in _NAMES:
                if function.__name__ in _STRIDE_CALLS and not frame.f_globals.get("__name__", "").startswith(
                    "foregrad."
                ):
                    note_strides()
                if function.__name__ == _CALLBACK:
                    raise refuse("queues a callback for the end of a backward.", "Do that in a hook outside.")
                owner = function.__self__
                if isinstance(owner, STREAM_TYPES) or function.__name__ in DEVICE_CALLS:
                    raise refuse(stream_use.PROBLEM, stream_use.REMEDY)
                if isinstance(owner, torch.Generator) and owner in generators and frame.f_globals is not vars(draws):
                    raise refuse(draws.PROBLEM, draws.REMEDY)
            elif function is has_torch_function and id(frame.f_code) in fast_paths.CHOOSERS:
                hidden_modes.extend(torch_compat.pop_our_function_modes())
        elif hidden_modes:  # that call has ended
            while hidden_modes:
                torch_compat.push_function_mode(hidden_modes.pop())
        elif event == "call" and id(frame.f_code) in _CODE:
            if id(frame.f_code) in STREAM_CODE:
                raise refuse(stream_use.PROBLEM, stream_use.REMEDY)
            note_operator(frame.f_locals["self"])  # a composite one reaches no mode under its own name
        elif event == "return" and frame.f_code is fast_paths.ENCODER and function is not None:
            fast_paths.blank_padding(frame.f_locals, function)

    return hook
