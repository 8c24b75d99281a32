"""Follows a traced function's Python, instruction by instruction, on the thread that traces it."""

import contextlib
import functools
import gc
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.tracer import Tracer
from foregrad.errors import Unsupported
from foregrad.state import frames
from foregrad.state.arrays import Arrays
from foregrad.state.attributes import Attributes
from foregrad.state.calls import Calls
from foregrad.state.events import Events
from foregrad.state.guard import Call, History
from foregrad.state.heap import Heap, Refusal
from foregrad.state.inputs import Inputs
from foregrad.state.instructions import HANDLERS, NEW_CELL, Activation
from foregrad.state.kinds import Kind, kind_of
from foregrad.state.roles import Role, is_uncalled, role_of

REMEDY = 'Do that outside, or use torch.compile(backend="foregrad"), which splits the function there.'
_PLACEHOLDER_REPR = Placeholder.__repr__.__code__
_local = threading.local()


class _Stop(BaseException):
    """Unwinds the function. Raised by the trace function itself, it would end the observation too."""


class _Poison:
    """Takes the place of the operands of an instruction that must not run."""

    def _stop(self, *args: Any, **kwargs: Any) -> Any:
        raise _Stop

    __call__ = __iter__ = __bool__ = __len__ = __getitem__ = __setitem__ = __delitem__ = __contains__ = _stop
    __getattr__ = __setattr__ = __delattr__ = __enter__ = __exit__ = __format__ = _stop


def active_observer() -> "Observer | None":
    return getattr(_local, "observer", None)


class Observer:
    def __init__(self, tracer: Tracer, call: Call, history: History, tensors: list[Tensor]) -> None:
        """`tensors` are those among the arguments."""
        self.tracer, self.call, self.history = tracer, call, history
        self.inputs = Inputs(tracer, history, tensors)
        self.reads, self.heap = self.inputs.reads, Heap(self.inputs.reads)
        self.attributes, self.arrays = Attributes(self.heap, self.inputs), Arrays(self.heap, self.inputs)
        self.calls = Calls(self)
        self.frames_followed = 0  # strictly
        self._running: dict[types.FrameType, Activation] = {}
        self._codes: dict[int, tuple[types.CodeType, Role]] = {}
        self._methods: set[tuple[type, int]] = set()
        self._unseen: types.FrameType | None = None
        self._frame: Any = None
        self._is_entering = False
        self._events = Events(self._on_call)

    def run(self, function: Callable[[], Any]) -> Any:
        thread, collecting = threading.get_ident(), list[Any]()

        def on_collection(awaited: str, phase: str, info: Any) -> None:
            """Finalizers and the collector's other callbacks are no part of the function."""
            if phase == awaited and threading.get_ident() == thread:
                collecting.append(self._unseen)
                self._unseen = sys._getframe() if phase == "start" else collecting[-2]

        around = active_observer()
        first, last = (functools.partial(on_collection, phase) for phase in ("start", "stop"))
        try:
            _local.observer = self
            gc.callbacks[:] = first, *gc.callbacks, last
            result = self._events.run(function)
        except _Stop:
            assert self.tracer.failure
            raise self.tracer.failure from None
        finally:
            _local.observer, self._frame = around, None
            with contextlib.suppress(ValueError):
                gc.callbacks.remove(first)
                gc.callbacks.remove(last)
            flag = self.calls.flags.undo()
        if flag:
            raise self.tracer.refuse(f"leaves torch's flag {flag} changed.", "Set it outside.")
        return result

    def enter(self, function: Any) -> None:
        """Makes known a function that our own code is about to call."""
        self.heap.is_strict = self._is_entering = True
        self.reads.constant(function, "self" if kind_of(function) is Kind.OBJECT else getattr(function, "__name__", ""))
        self.heap.lookup(type(function).__mro__, "__call__")

    # Frames

    def _role(self, code: types.CodeType, scope: dict[str, Any]) -> Role:
        if id(code) not in self._codes:
            self._codes[id(code)] = code, role_of(code, scope)
        return self._codes[id(code)][1]

    def follows(self, function: types.FunctionType) -> bool:
        """Whether all that it does with its arguments is seen. torch may hand them on to native code or to a mode."""
        role = self._role(function.__code__, function.__globals__)
        return role in (Role.STRICT, Role.AS_CALLER) or torch_compat.only_hides_from_dynamo(function)

    def _on_call(self, frame: types.FrameType) -> Any:
        if self._unseen:
            return None
        code, caller = frame.f_code, self._running.get(frame.f_back)  # type: ignore[arg-type]
        role = self._role(code, frame.f_globals)
        if code is _PLACEHOLDER_REPR:  # which a debugger may call, so it does not raise itself
            self.tracer.refuse_reading("a tensor's data")
        if role is Role.OURS or not (role in (Role.STRICT, Role.UNSEEN) or caller or id(code) in self.reads.codes):
            return None
        if role is Role.UNSEEN or is_uncalled(frame):
            return self._look_away(frame)
        is_strict = role is Role.STRICT or (
            role is Role.AS_CALLER and (caller.is_strict if caller else self._is_entering)
        )
        self._is_entering, self.frames_followed = False, self.frames_followed + is_strict
        activation = self._running[frame] = Activation(self, frame, is_strict)
        for slot, name in enumerate(frames.variable_names(code) if code.co_cellvars else ()):
            if name in code.co_cellvars and type(cell := activation.slots[slot]) is types.CellType:
                self._note_cell(cell)
        if is_strict:
            self._guard_special_method(code, activation)
        return self._events.follow(frame, functools.partial(self._on_event, activation, frames.instructions_of(code)))

    def _note_cell(self, cell: types.CellType) -> None:
        if cell not in self.reads:
            self.reads.fresh[id(cell)] = cell

    def _guard_special_method(self, code: types.CodeType, activation: Activation) -> None:
        """An operator finds it on the class, with no instruction that names it."""
        first = activation.slots[0] if code.co_argcount else None
        first = first.cell_contents if type(first) is types.CellType else first
        if (pair := (type(first), id(code))) in self._methods:
            return
        self._methods.add(pair)
        self.heap.is_strict = True
        for cls in type(first).__mro__ if kind_of(first) in (Kind.OBJECT, Kind.CONTAINER) else ():
            for name, method in vars(cls).items() if self.reads.is_tracked(cls) else ():
                if type(method) is types.FunctionType and method.__code__ is code and name.startswith("__"):
                    self.heap.lookup(type(first).__mro__, name)
                    self.tracer.questions.on_class_of(first)

    def _look_away(self, frame: types.FrameType) -> Any:
        self._unseen, frame.f_trace_lines, stack = frame, False, contextlib.ExitStack()
        if frame.f_code.co_filename.startswith("<frozen importlib"):  # a module's own tensors must be real ones
            stack.enter_context(torch_compat.no_dispatch_modes())
            stack.enter_context(torch_compat.no_function_modes())

        def on_event(frame: types.FrameType, event: str, argument: Any) -> Any:
            if event == "return":
                self._unseen = None
                stack.close()
            return on_event

        return on_event

    def _on_event(
        self, activation: Activation, instructions: Any, frame: types.FrameType, event: str, argument: Any
    ) -> Any:
        if event == "opcode" and frame.f_lasti not in instructions:  # it has been reported, at its prefix
            return None
        if activation.result:
            (slot, value), activation.result = activation.result, None
            if event == "opcode" and value is NEW_CELL:
                self._note_cell(activation.slots[slot])
            elif event == "opcode":
                activation.slots[slot] = value
        if event == "opcode":
            activation.is_in_native_call = False
            if handler := HANDLERS.get((instruction := instructions[frame.f_lasti]).name):
                self.heap.is_strict, self._frame = activation.is_strict, frame
                try:
                    handler(activation, instruction)
                except Exception as error:
                    self._refuse(error)
                    _poison(activation, instruction)
        elif event == "return":
            del self._running[frame]
            self._events.leave(frame)
            if (caller := self._running.get(frame.f_back)) and caller.is_in_native_call:  # type: ignore[arg-type]
                try:
                    self.heap.consume(argument)
                except Refusal as error:
                    self._refuse(error)
                    raise _Stop from None
        return None

    def _refuse(self, error: Exception) -> None:
        if isinstance(error, Refusal):
            self.tracer.refuse(f"{error}.", REMEDY)
        elif isinstance(error, Unsupported):
            self.tracer.failure = self.tracer.failure or error
        else:
            self.tracer.refuse(f"does something that cannot be followed: {error!r}.", REMEDY).__cause__ = error

    @property
    def function_name(self) -> str:
        return self._frame.f_code.co_name

    def frame_outside(self, package: str) -> types.FrameType:
        frame = self._frame
        while frame.f_globals.get("__name__") == package:
            frame = frame.f_back
        return frame

    def know_globals(self, scope: dict[str, Any] | None = None) -> None:
        self.reads.constant(self._frame.f_globals if scope is None else scope, "")


def _poison(activation: Activation, instruction: frames.Instruction) -> None:
    slots, top = activation.slots, instruction.top
    if instruction.name in frames.CALLS:
        slots[frames.call_at(slots, instruction).slot] = _Poison()
    elif instruction.name.endswith(("_SUBSCR", "_OP")):
        slots[top - 2], slots[top - 1] = _Poison(), _Poison()
    elif instruction.name.endswith(("_GLOBAL", "_DEREF", "_NAME", "_SLICE", "_CLASS", "_KEYS", "_SPEC", "_VALUE")):
        raise _Stop
    else:
        slots[top - 1] = _Poison()
