"""Follows a traced function's Python, instruction by instruction, on the thread that traces it."""

import contextlib
import enum
import functools
import gc
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_private
from foregrad.capture.inputs import is_traced
from foregrad.capture.numbers import disguised
from foregrad.capture.symbols import Reading
from foregrad.capture.tracer import Tracer
from foregrad.errors import Unsupported
from foregrad.ir import sizes
from foregrad.state import frames
from foregrad.state.calls import Calls
from foregrad.state.events import Events
from foregrad.state.guard import Call, History
from foregrad.state.heap import Heap, Refusal
from foregrad.state.instructions import HANDLERS, NEW_CELL, Activation
from foregrad.state.kinds import Kind, kind_of
from foregrad.state.numbers import as_tensor
from foregrad.state.reads import Line, Reads
from foregrad.symbolic import to_torch
from foregrad.tensor_types import type_of

REMEDY = 'Do that outside, or use torch.compile(backend="foregrad"), which splits the function there.'
_local = threading.local()


class Role(enum.Enum):
    """How a frame is followed."""

    STRICT = enum.auto()  # in all that it does
    LENIENT = enum.auto()  # only in what it does to known objects: its own globals and native calls are trusted
    AS_CALLER = enum.auto()
    OURS = enum.auto()  # not at all, though what it calls may be
    UNSEEN = enum.auto()  # not at all, nor anything that it calls


# The first prefix that fits a module's name decides. Any other module is strict.
_ROLES = (
    (("foregrad.api.demo.",), Role.STRICT),
    (("foregrad.", "torch.nn.functional.", "torch.overrides.", "torch._tensor.", "torch._ops."), Role.OURS),
    (("torch.nn.modules.", "torch.nn.utils.", "torch.distributions.", "torch.utils.data."), Role.STRICT),
    (("torch.", "re.", "abc.", "typing.", "inspect.", "enum.", "linecache."), Role.LENIENT),
    (("importlib.", "_frozen_importlib", "warnings.", "_py_warnings."), Role.UNSEEN),
    (("namedtuple_", *(f"{name}." for name in sys.stdlib_module_names)), Role.AS_CALLER),
)


_LAZY_SET_UP = frozenset({"torch.fx._lazy_graph_module.real_recompile"})  # like an import, it is done once and stays


class NeedsReferences(Unsupported):
    """The function cannot be given copies of its arguments' lists, dicts and objects."""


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
        self.tracer, self.call, self.history, self.tensors = tracer, call, history, tensors
        self.reads, self.call_is_inference = Reads(self._vary), torch.is_inference_mode_enabled()
        self.heap = Heap(self.reads, tracer.questions)
        self.calls = Calls(self)
        self.copies: dict[int, Any] = {}  # the containers and objects among the arguments that were made anew
        self.first_journaled: int | None = None  # the number of the guard's lines before that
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

        def on_collection(phase: str, info: Any) -> None:
            """Finalizers are no part of the function."""
            if threading.get_ident() == thread:
                collecting.append(self._unseen)
                self._unseen = sys._getframe() if phase == "start" else collecting[-2]

        around = active_observer()
        try:
            _local.observer = self
            gc.callbacks.append(on_collection)
            result = self._events.run(function)
        except _Stop:
            assert self.tracer.failure
            raise self.tracer.failure from None
        finally:
            _local.observer, self._frame = around, None
            with contextlib.suppress(ValueError):
                gc.callbacks.remove(on_collection)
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
            module = "foregrad." if code.co_filename.startswith("<foregrad") else f"{scope.get('__name__')}."
            role = next((role for prefixes, role in _ROLES if module.startswith(prefixes)), Role.STRICT)
            is_unseen = code is Tracer.__torch_dispatch__.__code__ or module + code.co_name in _LAZY_SET_UP
            self._codes[id(code)] = code, Role.UNSEEN if is_unseen else role
        return self._codes[id(code)][1]

    def follows(self, function: types.FunctionType) -> bool:
        """Whether all that it does with its arguments is seen. torch may hand them on to native code or to a mode."""
        return self._role(function.__code__, function.__globals__) in (Role.STRICT, Role.AS_CALLER)

    def _on_call(self, frame: types.FrameType) -> Any:
        if self._unseen:
            return None
        code, caller = frame.f_code, self._running.get(frame.f_back)  # type: ignore[arg-type]
        role = self._role(code, frame.f_globals)
        if role is Role.OURS or not (role in (Role.STRICT, Role.UNSEEN) or caller or id(code) in self.reads.codes):
            return None
        if role is Role.UNSEEN or _is_uncalled(frame):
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
            stack.enter_context(torch_private.no_dispatch_modes())
            stack.enter_context(torch_private.no_function_modes())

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

    def frame_outside(self, package: str) -> types.FrameType:
        frame = self._frame
        while frame.f_globals.get("__name__") == package:
            frame = frame.f_back
        return frame

    def know_globals(self, scope: dict[str, Any] | None = None) -> None:
        self.reads.constant(self._frame.f_globals if scope is None else scope, "")

    # Arguments

    def used_identity(self, value: Any) -> None:
        if id(value) in self.copies:
            raise self.needs_references("asks which object one of its arguments is.")

    def needs_references(self, problem: str) -> Unsupported:
        return self.tracer.refuse(problem, kind=NeedsReferences)

    def original(self, value: Any, is_compared: bool = True) -> Any:
        """The caller's own tensor, if this one stands for it. For where only its identity counts."""
        self.used_identity(value)
        if kind_of(value) is not Kind.TENSOR or not is_traced(value):
            return value
        self.tracer.questions.identity |= is_compared
        pairs = zip(self.tracer.inputs, self.tracer.reals or (), strict=False)
        real = next((real for added, real in pairs if added.tensor is value), value)
        if real not in self.reads and (expression := self._argument(real)):
            self.reads.found(expression, "a tensor argument", real)
        return real

    def _argument(self, tensor: Tensor) -> str | None:
        return next((f"tensors[{position}]" for position, own in enumerate(self.tensors) if own is tensor), None)

    def holder_of(self, owner: Any, name: str) -> Any:
        """A placeholder lacks the attributes that were set on the tensor that it stands for."""
        if kind_of(owner) is Kind.TENSOR and not hasattr(type(owner), name) and self.heap.is_strict:
            return owner if name in vars(owner) else self.original(owner, is_compared=False)
        return owner

    # Numbers

    def _vary(self, path: str, value: Any, changes: bool) -> tuple[Tensor, Any] | None:
        tracer = self.tracer
        has_changed = self.history.has_changed(path, value) or (changes and type(value) is not int)
        if not (has_changed and tracer.symbols.enabled and tracer.reals is not None) or tracer.for_fx:
            return None
        if type(value) is int and abs(value) >= 2**63:
            return None
        with torch_private.no_dispatch_modes(), torch_private.no_function_modes(), torch_private.outside_transforms():
            tensor = as_tensor(value)
            tracer.lift(tensor)
            number = tracer.symbols.read(Reading(len(tracer.inputs) - 1, "item"), tensor.item())
        return tensor, disguised(to_torch(number))

    # Journaled calls

    def recorded_operators(self) -> int:
        return len(self.tracer.memory.nodes)

    def expression_for(self, real: Tensor) -> str:
        """In the guard, for a tensor that the tracer has made an input."""
        if number := next((own for own in self.reads.numbers if own.tensor is real), None):
            return f"{self.reads.bind(as_tensor)}({number.name})"
        return self.reads.names.get(id(real)) or self.reads.bind(real)

    def check_so_far(self, path: str) -> None:
        """Has the guard check here what the tracer has assumed of tensors and numbers up to now."""
        tracer, reads = self.tracer, self.reads
        if tracer.symbols.measured or any(added.parts for added in tracer.inputs) or tracer.phase.value != "forward":
            raise Refusal(f"calls {path} at a point that a call cannot know beforehand that it will reach")
        if self.first_journaled is None:
            self.first_journaled = len(reads.lines)
        reals, traced_types = [*(tracer.reals or ())], tuple(added.value.type for added in tracer.inputs)
        with torch_private.no_function_modes():
            traced_kinds = [*map(_sort_of, reals)]
        readings, conditions_hold = dict(tracer.symbols.readings), sizes.checker(tracer.conditions)

        def holds(*tensors: Tensor) -> bool:
            values = {name: _read(tensors, *reading) for name, reading in readings.items()}
            is_alike = [*map(_sort_of, tensors)] == traced_kinds and conditions_hold(values)
            return is_alike and tuple(map(type_of, tensors)) == sizes.evaluate(traced_types, values)

        listed = ", ".join(self._argument(real) or self.expression_for(real) for real in reals)
        reads.lines += filter(None, [reads.distinct(with_containers=True)])
        reads.lines.append(Line(f"{reads.bind(holds)}({listed})", f"what leads to {path}"))


def _sort_of(tensor: Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.requires_grad, tensor.is_leaf


def _read(tensors: tuple[Tensor, ...], position: int, method: str, dim: int | None) -> Any:
    return getattr(tensors[position], method)(*[dim] * (dim is not None))


def _is_uncalled(frame: types.FrameType) -> bool:
    """Whether Python started it by itself: a finalizer, a weak reference's callback, or a signal's handler."""
    code, slots = frame.f_code, frames.Slots(frame)
    arguments = (slots[slot] for slot in range(min(code.co_argcount, 3)))
    return code.co_name == "__del__" or any(
        own is frame.f_back or (issubclass(type(own), weakref.ref) and weakref.ref.__call__(own) is None)
        for own in arguments
    )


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
