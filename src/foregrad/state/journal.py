"""Calls that must happen exactly once, such as `random.random()` and `next(iterator)`.

One call of a compiled function may try several guards, trace more than once, and still end up running eagerly.
Whichever comes to such a call first makes it, and the others get the same result. That is right because a guard makes
it only after checking all that the trace had assumed by then, so eager would have made it too.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from foregrad.state import frames
from foregrad.state.events import Events
from foregrad.state.kinds import NATIVE_METHODS, UNBOUND_METHODS, is_bound


class Entry(NamedTuple):
    function: Any
    owner: int | None  # the identity of its first argument, if it is a method
    result: Any
    error: Exception | None

    def outcome(self, *args: Any, **kwargs: Any) -> Any:
        if self.error:
            raise self.error
        return self.result


Journal = list[Entry]


def once(journal: Journal, position: int, function: Any, is_method: bool, /, *args: Any, **kwargs: Any) -> Any:
    if position == len(journal):
        owner = id(args[0]) if is_method else None
        try:
            journal.append(Entry(function, owner, function(*args, **kwargs), None))
        except Exception as error:
            journal.append(Entry(function, owner, None, error))
    if journal[position].function is not function:
        raise LookupError("another call came first")
    return journal[position].outcome()


def unbound(callee: Any, args: Any) -> tuple[Any, list[Any]]:
    """A bound method as its class's function, with the object as the first argument."""
    args = [*args]
    while type(callee) is types.MethodType:
        callee, args = callee.__func__, [callee.__self__, *args]
    if type(callee) in NATIVE_METHODS and is_bound(callee):
        found = (vars(cls).get(callee.__name__) for cls in type(callee.__self__).__mro__)
        if method := next((entry for entry in found if type(entry) in UNBOUND_METHODS), None):
            return method, [callee.__self__, *args]
    return callee, args


def replaying(journal: Journal, function: Callable[[], Any]) -> Any:
    """Runs a function eagerly, with the journal's results in place of the calls that have already been made."""
    pending = journal[::-1]

    def on_event(frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "return":
            events.leave(frame)
        instruction = frames.instructions_of(frame.f_code).get(frame.f_lasti) if event == "opcode" else None
        if instruction and instruction.name in frames.CALLS:
            call = frames.call_at(slots := frames.Slots(frame), instruction)
            callee, args = unbound(call.callee, call.args if type(call.args) in (list, tuple) else ())
            if callee is pending[-1].function and pending[-1].owner in (None, id(args[0]) if args else None):
                slots[call.slot] = pending.pop().outcome
            if not pending:
                events.stop()

    events: Events = Events(lambda frame: events.follow(frame, on_event))
    return events.run(function)
