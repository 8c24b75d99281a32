"""The profile hook of a trace, which notices the calls that reach no mode.

Those on streams, events, default generators and the autograd engine would be lost, and are refused before they are
made. A backward has no function mode, so its questions about strides are noticed here too.
"""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import has_torch_function

from foregrad import torch_compat
from foregrad.capture import fast_paths, rng
from foregrad.capture.inputs import is_traced
from foregrad.device_types import DeviceType, default_generators
from foregrad.ir.graph import Phase
from foregrad.torch_compat.profile_hook import Hook
from foregrad.torch_compat.redefining import OPERATOR_CALLS
from foregrad.torch_compat.streams import DEVICE_CALLS, STREAM_CALLS, STREAM_CODE, STREAM_TYPES

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer

USES_STREAMS = (
    "uses a stream or an event, or synchronises, which a compiled function would not repeat.",
    'Do that outside, or use torch.compile(backend="foregrad"), which splits the function there.',
)
_GENERATOR_CALLS = frozenset(name for name in vars(torch.Generator) if not name.startswith("_"))
_STRIDE_CALLS = frozenset({"stride", "is_contiguous", "as_strided"})
_CALLBACK = "queue_callback"  # of the autograd engine
_NAMES = {_CALLBACK} | _STRIDE_CALLS | _GENERATOR_CALLS | STREAM_CALLS | DEVICE_CALLS
_MARK_DIRTY = torch.autograd.function.FunctionCtx.mark_dirty.__code__
_CODE = (
    {id(fast_paths.ENCODER), id(_MARK_DIRTY), id(make_fx.__code__)}
    | STREAM_CODE
    | OPERATOR_CALLS
    | torch_compat.INFERENCE_SWITCHES
)


def hook_for(tracer: Tracer) -> Hook:
    generators, hidden_modes = [*default_generators().values()], list[Any]()

    def hook(frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            if argument.__name__ in _NAMES:
                _on_native_call(tracer, frame, argument, generators)
            elif argument is has_torch_function and id(frame.f_code) in fast_paths.CHOOSERS:
                hidden_modes.extend(torch_compat.pop_our_function_modes())
        elif hidden_modes:  # that call has ended
            while hidden_modes:
                torch_compat.push_function_mode(hidden_modes.pop())
        elif event == "call":
            if id(frame.f_code) in _CODE:
                _on_python_call(tracer, frame)
        elif event == "return" and frame.f_code is torch_compat.MODULE_CALL and argument is not None:
            fast_paths.on_module_result(frame, argument)

    return hook


def _on_native_call(tracer: Tracer, frame: FrameType, function: Any, generators: list[torch.Generator]) -> None:
    name, owner = function.__name__, function.__self__
    if name in _STRIDE_CALLS and not _is_ours(frame):
        tracer.backward_reads_strides |= tracer.phase == Phase.BACKWARD
    if name == _CALLBACK:
        raise tracer.refuse("queues a callback for the end of a backward.", "Do that in a hook outside.")
    if isinstance(owner, STREAM_TYPES) or name in DEVICE_CALLS:
        raise tracer.refuse(*USES_STREAMS)
    if isinstance(owner, torch.Generator) and owner in generators and not _manages_generators(frame):
        raise tracer.refuse(rng.PROBLEM, rng.REMEDY)


def _on_python_call(tracer: Tracer, frame: FrameType) -> None:
    code = frame.f_code
    if id(code) in STREAM_CODE:
        raise tracer.refuse(*USES_STREAMS)
    if id(code) in OPERATOR_CALLS:
        tracer.note_operator(frame.f_locals["self"])  # a composite one reaches no mode under its own name
    elif code is fast_paths.ENCODER:
        fast_paths.on_encoder_call(frame)
    elif code is make_fx.__code__:  # whose mode comes after ours, and would see no operator
        raise tracer.refuse("calls make_fx, as torch.func.linearize does.", "Use torch.func.jvp, or do that outside.")
    elif code is _MARK_DIRTY:  # `apply` reaches no mode either, so the caller's own tensor would get the history
        if not all(is_traced(tensor) or torch_compat.is_transformed(tensor) for tensor in frame.f_locals["args"]):
            raise tracer.refuse("marks a buffer or a closure's tensor as dirty.", "Pass it as an argument.")
    elif tracer.is_for_inference and not (frame.f_locals["mode"] or _is_ours(frame.f_back)):
        tracer.leaves_inference = True


def _manages_generators(frame: FrameType) -> bool:
    return frame.f_globals is vars(rng) or issubclass(type(frame.f_locals.get("self")), DeviceType)


def _is_ours(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith("foregrad.")
