"""Has Python report each call on this thread, and each instruction of chosen frames.

Calls, returns and exceptions come from `sys.settrace`, and in 3.11 so do instructions. Later versions switch its
instruction events on and off for a whole code object, so another thread that ran the same code would silence them.
There they come from `sys.monitoring`.
"""

import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

Listener = Callable[[FrameType, str, Any], Any]  # a trace function

_monitoring: Any = getattr(sys, "monitoring", None)
_TOOL_IDS = (4, 3, 5, 2)  # first those that are set aside for no kind of tool


class Events:
    def __init__(self, on_call: Callable[[FrameType], Listener | None]) -> None:
        self._on_call = lambda frame, event, argument: on_call(frame)
        self._outer: Any = None
        self._listeners: dict[FrameType, Listener] = {}

    def run(self, function: Callable[[], Any]) -> Any:
        def reported() -> Any:
            try:
                sys.settrace(self._on_call)
                return function()
            finally:
                sys.settrace(self._outer)

        self._outer = sys.gettrace()
        try:
            if _monitoring:
                _tool.join(self)
            return sys.call_tracing(reported, ())  # a debugger's prompt has tracing switched off
        finally:
            self.stop()

    def follow(self, frame: FrameType, listener: Listener) -> Listener:
        """From now on the listener is told of the frame's instructions, exceptions and return."""
        frame.f_trace, frame.f_trace_lines, self._listeners[frame] = listener, False, listener
        if _monitoring:
            _tool.watch(frame.f_code)
        else:
            frame.f_trace_opcodes = True
        return listener

    def leave(self, frame: FrameType) -> None:
        """For when it returns or yields. A generator may go on when nobody is listening."""
        self._listeners.pop(frame, None)
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = None, True, False

    def stop(self) -> None:
        sys.settrace(self._outer)
        for frame in [*self._listeners]:
            self.leave(frame)
        if _monitoring:
            _tool.leave(self)


class _Tool:
    """Our place in `sys.monitoring`, which is held only while some thread needs it."""

    def __init__(self) -> None:
        self.lock, self.id = threading.RLock(), -1
        self.users: dict[Any, Events] = {}  # by their trace functions
        self.codes: dict[int, CodeType] = {}

    def join(self, user: Events) -> None:
        with self.lock:
            if self.id < 0:
                self.id = next(number for number in _TOOL_IDS if _monitoring.get_tool(number) is None)
                _monitoring.use_tool_id(self.id, "foregrad")
                _monitoring.register_callback(self.id, _monitoring.events.INSTRUCTION, self._on_instruction)
            self.users[user._on_call] = user

    def watch(self, code: CodeType) -> None:
        if id(code) not in self.codes:
            with self.lock:
                _monitoring.set_local_events(self.id, code, _monitoring.events.INSTRUCTION)
                self.codes[id(code)] = code

    def leave(self, user: Events) -> None:
        with self.lock:
            self.users.pop(user._on_call, None)
            if self.id >= 0 and not self.users:
                while self.codes:
                    _monitoring.set_local_events(self.id, self.codes.popitem()[1], 0)
                held, self.id = self.id, -1
                _monitoring.register_callback(held, _monitoring.events.INSTRUCTION, None)
                _monitoring.free_tool_id(held)

    def _on_instruction(self, code: CodeType, offset: int) -> None:
        """It is called on every thread. Python drops a trace function that raises, and that ends these events too."""
        user = self.users.get(trace) if type(trace := sys.gettrace()) is FunctionType else None
        if user and (listener := user._listeners.get(frame := sys._getframe(1))):
            listener(frame, "opcode", None)


_tool = _Tool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_tool, "lock", threading.RLock()))
