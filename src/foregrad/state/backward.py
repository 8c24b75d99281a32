"""The Python that runs in a backward: custom Functions, hooks, and the recomputation of a checkpoint.

It is traced right after the forward, so the forward's guard covers what it reads. But eager would read that only when
the backward runs. So each call notes what those places hold when its forward ends, and its backward compares.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from foregrad.state.guard import Call, History
from foregrad.state.heap import UNSEEN, Refusal
from foregrad.state.kinds import ABSENT, Kind, items_of, kind_of, same
from foregrad.state.observer import Observer
from foregrad.state.places import ITEM, Place

_REMEDY = "Do that in a hook that is registered outside the function."
_STRAYED = "has a backward that reads {}, which changes between forward and backward."


class Look(NamedTuple):
    """At one thing that a backward has read."""

    get: Callable[[Any, Any], Any]
    holder: Any  # that of the traced call
    key: Any
    variable: str | None  # the guard's name for the holder
    path: str

    def value(self, variables: Mapping[Any, Any]) -> Any:
        return self.get(variables.get(self.variable, self.holder), self.key)


class Pending:
    """A call whose backward may still come."""

    __slots__ = ("values", "variables")

    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}
        self.values: tuple[Any, ...] | None = None


class _Running(threading.local):
    call: Pending | None = None
    has_changed = False


class BackwardState:
    def __init__(self, observer: Observer) -> None:
        self.tracer, self.history = observer.tracer, observer.history
        self.first: Observer | None = observer  # until its trace is complete
        self.runs_python = False
        self.variables: dict[int, str] = {}  # of the objects that differ from call to call, by their identities
        self.looks: dict[Hashable, Look] = {}  # of the backwards that were traced with the forward
        self.later: dict[Hashable, Look] = {}  # only of others. No guard covers them, so they must stay as they were
        self.given: dict[Hashable, Any] = {}  # what the recordings saw there
        self._known: list[tuple[Any, str]] = []
        self._fresh: dict[int, Any] = {}
        self._running = _Running()

    # Recording

    def record(self, engine: Callable[[], Any]) -> None:
        observer = self.first or self._new_observer()
        heap, frames = observer.heap, observer.frames_followed
        marks, heap.witness = heap.writes.marks(), self
        try:
            observer.run(engine)
        finally:
            heap.witness, changed = None, heap.writes.changed_since(marks)
            if observer is not self.first:
                heap.writes.undo()
        self.runs_python |= observer.frames_followed > frames
        if changed is not None:
            what = "prints" if changed is heap.writes.calls else f"changes {heap.reads.name_of(changed)}"
            raise self.tracer.refuse(f"{what} in its backward.", _REMEDY)
        if self.first and self.looks and self.history.strayed:
            raise self.tracer.refuse(_STRAYED.format(self.history.strayed), "Pass that to the forward.")

    def _new_observer(self) -> Observer:
        observer = Observer(self.tracer, Call((), {}), History(), [])
        observer.reads.fresh |= self._fresh
        for value, path in self._known:
            observer.reads.constant(value, path)
        return observer

    def saw(self, place: Place, seen: Any, path: str) -> Any:
        """Gives what the backward is to see in a place, in the way of `Heap.read`."""
        get = _entry if place.access is ITEM and type(place.holder) is dict else place.access.get
        value = self._look(place.identity, get, place.holder, place.key, path, seen)
        if self.first:
            return seen
        if same(value, there := place.get()):
            return UNSEEN
        if value is ABSENT or there is ABSENT:
            raise Refusal(_STRAYED.format(path).rstrip("."))
        return value

    def saw_whole(self, value: Any, path: str, only_length: bool) -> None:
        get = _length if only_length else _items if kind_of(value) is Kind.CONTAINER else _contents
        if not same(self._look((id(value), get), get, value, None, path, UNSEEN), get(value, None)) and not self.first:
            raise Refusal(_STRAYED.format(path).rstrip("."))

    def _look(self, identity: Hashable, get: Any, holder: Any, key: Any, path: str, seen: Any) -> Any:
        look, call = Look(get, holder, key, self.variables.get(id(holder)), path), self._running.call
        if self._running.has_changed or identity not in self.given:
            value = look.value(call.variables if call and not self.first else {}) if seen is UNSEEN else seen
            if self._running.has_changed:
                return value
            (self.looks if self.first else self.later)[identity], self.given[identity] = look, value
        return self.given[identity]

    def complete(self, made: Mapping[int, tuple[str, Any]]) -> list[str]:
        """Ends the first recordings, and gives the variables that `end_forward` takes.

        `made` are the objects that each call makes anew and leaves behind, with their variables.
        """
        assert self.first
        reads, self.first = self.first.reads, None
        kept = {name: value for name, value in reads.objects.items() if kind_of(value) is not Kind.TENSOR}
        self._known, self._fresh = [(value, reads.paths[name]) for name, value in kept.items()], reads.fresh
        self.variables = {id(value): name for name, value in kept.items() if name not in reads.constants}
        self.variables |= {identity: name for identity, (name, value) in made.items() if value in reads}
        for identity, look in self.looks.items():
            self.looks[identity] = look._replace(variable=self.variables.get(id(look.holder)))
        return [*self.variables.values()]

    # Calls

    def begin_forward(self) -> bool:
        """False once a backward has found that the state changed after its forward."""
        self._running.call = Pending()
        return not (self.history.strayed and self.looks)

    def end_forward(self, variables: dict[str, Any]) -> None:
        call, self._running.call = self._running.call, None
        assert call
        call.variables, call.values = variables, _values(self.looks.values(), variables)

    @property
    def call(self) -> Pending | None:
        return self._running.call

    @contextlib.contextmanager
    def resuming(self, call: Pending | None) -> Iterator[bool]:
        """Around a call's backward. Says whether the state is still that which the recorded backwards assume."""
        running, changed = self._running, self._changed(call) if call and call.values is not None else None
        outer = running.call, running.has_changed
        if changed:
            self.history.strayed = changed.path or "Python state"
        running.call, running.has_changed = call, bool(changed)
        try:
            yield not changed
        finally:
            running.call, running.has_changed = outer

    def _changed(self, call: Pending) -> Look | None:
        looks = [*self.looks.values(), *self.later.values()]
        expected = (*(call.values or ()), *map(self.given.__getitem__, self.later))
        triples = zip(looks, expected, _values(looks, call.variables), strict=False)
        return next((look for look, old, new in triples if old is not new and not same(old, new)), None)


def _values(looks: Iterable[Look], variables: Mapping[Any, Any]) -> tuple[Any, ...]:
    return tuple([get(variables.get(variable, holder), key) for get, holder, key, variable, _ in looks])


def _entry(table: dict[Any, Any], key: Any) -> Any:
    return table.get(key, ABSENT)


def _length(container: Any, key: None) -> int:
    return len(container)


def _items(container: Any, key: None) -> tuple[Any, ...]:
    return tuple(items_of(container))


def _contents(buffer: Any, key: None) -> bytes:
    return bytes(buffer) if isinstance(buffer, bytearray) else buffer.tobytes()
