"""What a function has changed of the known objects: a trace takes that back, and each call repeats it."""

import copy
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from foregrad.state.guard import Effects
from foregrad.state.kinds import ABSENT, Kind, container_base, items_of, kind_of, same
from foregrad.state.places import ITEM, MEMBER, Place, fill
from foregrad.state.reads import Line, Origin
from foregrad.state.rebuild import Rebuilder


class ReplacesConstant(Exception):
    """The next call would read a tensor whose write was dropped. Its argument is the path."""


class Marks(NamedTuple):
    """How things stood at one moment."""

    items: dict[int, list[tuple[Any, Any]]]
    appended: dict[int, int]
    calls: int


class Writes:
    def __init__(self) -> None:
        self.places: dict[Hashable, tuple[Place, Any]] = {}  # with what each held before
        self.images: dict[int, tuple[Any, list[tuple[Any, Any]]]] = {}  # containers, with their first items
        self.appended: dict[int, list[Any]] = {}
        self.exposed: set[int] = set()  # containers that native code was given whole, and may have changed anyhow
        self.buffers: dict[int, tuple[Any, Any]] = {}  # with a copy of each
        self.calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []  # put off until the program has run
        self._since_marks: dict[Hashable, tuple[Place, Any]] = {}

    def image(self, container: Any) -> list[tuple[Any, Any]]:
        """Its items when the call began. The first request must come before any change."""
        if id(container) not in self.images:
            self.images[id(container)] = container, items_of(container)
        return self.images[id(container)][1]

    def note(self, place: Place) -> None:
        """Call it before the place is written."""
        if place.access is ITEM:
            self.image(place.holder)
        self.places.setdefault(place.identity, (place, place.get()))
        self._since_marks.setdefault(place.identity, (place, place.get()))

    def forget(self, place: Place) -> None:
        self.places.pop(place.identity, None)

    def marks(self) -> Marks:
        self._since_marks.clear()
        items = {identity: items_of(whole) for identity, (whole, _) in self.images.items()}
        return Marks(items, {identity: len(added) for identity, added in self.appended.items()}, len(self.calls))

    def changed_since(self, marks: Marks) -> Any:
        """An object that has, `calls` if that has grown, or else None. Other threads' changes mostly do not count."""
        for place, before in self._since_marks.values():
            if not same(place.get(), before):
                return place.holder
        for identity, (container, before) in self.images.items():
            has_grown = len(self.appended.get(identity, ())) > marks.appended.get(identity, 0)
            if identity in self.exposed:
                if not same(tuple(items_of(container)), tuple(marks.items.get(identity, before))):
                    return container
            elif has_grown:
                return container
        return self.calls if len(self.calls) > marks.calls else next(iter(self.changed_buffers()), None)

    def has_changed(self, container: Any) -> bool:
        if id(container) not in self.images:
            return False
        before, now = self.image(container), items_of(container)
        return len(before) != len(now) or not all(map(same, before, now))

    def changed_buffers(self) -> list[Any]:
        return [buffer for buffer, before in self.buffers.values() if not same_buffer(buffer, before)]

    def changed_places(self, seen: dict[Hashable, Any]) -> Iterator[Place]:
        """A place that ends as it began needs no write, but only if its beginning is guarded."""
        for identity, (place, before) in self.places.items():
            is_kept = identity in seen and same(seen[identity], place.get()) and same(before, seen[identity])
            if id(place.holder) not in self.exposed and not is_kept:
                yield place

    def replay(self, rebuilder: Rebuilder, effects: Effects, drops_tensors: bool) -> list[Line]:
        """The statements that repeat them, after those of the rebuilder."""
        reads, expression, lines = rebuilder.reads, rebuilder.expression, []
        for place in self.changed_places(reads.seen):
            if drops_tensors and rebuilder.needs_results(place.get()):
                if kind_of(reads.seen.get(place.identity)) is Kind.TENSOR:
                    raise ReplacesConstant(reads.path_to(place, None))
                continue
            holder, key, value = expression(place.holder), expression(place.key), place.get()
            if kind_of(value) is Kind.TENSOR and place.access in (ITEM, MEMBER):
                stored = rebuilder.separately(value)
                effects.assigned.append(Origin(place.access, holder, key))
            else:
                stored = expression(value)
                if place.identity in reads.seen:
                    effects.obstacle = f"Python state that it changes, in {reads.name_of(place.holder)}"
            is_entry = place.access is ITEM and value is not ABSENT and type(place.holder) is dict
            text = f"{holder}[{key}] = {{}}" if is_entry else f"{reads.bind(place.access.put)}({holder}, {key}, {{}})"
            lines.append(Line(text.format(stored), reads.path_of(place.holder), False))
        for identity, (container, _) in self.images.items():
            added = items_of(container) if identity in self.exposed else self.appended.get(identity)
            if drops_tensors and rebuilder.needs_results(added):
                continue
            if identity in self.exposed and self.has_changed(container):
                text = f"{reads.bind(fill)}({expression(container)}, {rebuilder.items(container)})"
            elif identity in self.appended and identity not in self.exposed:
                extend = reads.bind(container_base(type(container)).extend)
                text = f"{extend}({expression(container)}, [{', '.join(map(expression, self.appended[identity]))}])"
            else:
                continue
            effects.obstacle = f"Python state that it changes, in {reads.path_of(container)}"
            lines.append(Line(text, reads.path_of(container), False))
        for function, args, kwargs in self.calls:
            if drops_tensors and rebuilder.needs_results((args, kwargs)):
                continue
            text = f"{reads.bind(function)}(*{expression(args)}, **{expression(kwargs)})"
            effects.obstacle = "printing or logging"
            lines.append(Line(text, "what is printed", False))
        return lines

    def undo(self) -> None:
        """It touches as little as it can, since other threads may have written to the same objects."""
        for buffer in self.changed_buffers():
            buffer[... if isinstance(buffer, np.ndarray) else slice(None)] = self.buffers[id(buffer)][1]
        for identity, (container, before) in self.images.items():
            is_list = isinstance(container, list) and identity not in self.exposed
            for item in reversed(self.appended.get(identity, ())) if is_list else ():
                positions = [position for position, held in items_of(container) if held is item]
                list.__delitem__(container, slice(positions[-1], positions[-1] + 1) if positions else slice(0))
            is_reordered = identity in self.exposed or (identity in self.appended and not is_list)
            if is_reordered and self.has_changed(container):
                fill(container, before)
        for place, before in self.places.values():
            if id(place.holder) not in self.exposed and place.get() is not before:
                place.put(before)
        for record in (self.places, self.images, self.appended, self.buffers, self._since_marks):
            record.clear()

    def keep(self, buffer: Any) -> Any:
        """Gives a copy of its first contents."""
        if id(buffer) not in self.buffers:
            self.buffers[id(buffer)] = buffer, copy.copy(buffer)
        return self.buffers[id(buffer)][1]


def same_buffer(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and (first.dtype != second.dtype or first.shape != second.shape):
        return False
    return bytes(first) == bytes(second) if isinstance(first, bytearray) else first.tobytes() == second.tobytes()
