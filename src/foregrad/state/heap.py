"""Python's operations on classes and containers, and what native code sees, as reads and writes of the known ones.

Each is told of before it happens. A read gives what the function is to see, which differs from what is there only for a
number that varies.
"""

import collections
import enum
import gc
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np

from foregrad.capture.numbers import disguised, is_numpy_float
from foregrad.ir.sizes import evaluate
from foregrad.state.kinds import (
    ABSENT,
    NATIVE_METHODS,
    Kind,
    container_base,
    is_mapping,
    is_native,
    items_of,
    kind_of,
    same,
)
from foregrad.state.natives import is_pure, is_stateless
from foregrad.state.places import ITEM, MEMBER, ON_CLASS, Place, native_getattr
from foregrad.state.reads import Line, Reads, pin
from foregrad.state.rebuild import NotRebuildable, Rebuilder, members_of
from foregrad.state.writes import Writes, same_buffer

UNSEEN: Any = object()  # a read gives it where the function may simply have what Python finds
MAX_COMPARED = 64
_DEFAULT_FACTORY = vars(collections.defaultdict)["default_factory"]


class Depth(enum.IntEnum):
    """How far native code looks into what it is given."""

    KEYS = enum.auto()  # as iteration does: a mapping's values do not count
    ITEMS = enum.auto()
    NESTED = enum.auto()
    ATTRIBUTES = enum.auto()


class Refusal(Exception):
    """The function is about to do what could be neither guarded nor repeated. The message says what."""


class Witness(Protocol):
    """Is told of every read while a backward is recorded, guarded already or not."""

    def saw(self, place: Place, seen: Any, path: str) -> Any: ...

    def saw_whole(self, value: Any, path: str, only_length: bool) -> None: ...


class Heap:
    def __init__(self, reads: Reads) -> None:
        self.reads, self.writes = reads, Writes()
        self.copied: set[int] = set()  # containers that native code was given a copy of, with symbolic numbers
        self.is_strict = True  # false in torch's own code, whose classes and modules are not ours to guard
        self.witness: Witness | None = None
        self.on_array: Callable[[Any], None] = lambda array: None  # before its contents are read

    def read(self, place: Place, label: str | None = None) -> Any:
        """Of a place in a known holder."""
        seen = self._read(place, label)
        if self.witness:
            seen = self.witness.saw(place, seen, path := self.reads.path_to(place, label))
            if seen is not UNSEEN and kind_of(seen) not in (Kind.SYMBOLIC, Kind.TENSOR):
                self.reads.constant(seen, path)
        return seen

    def _read(self, place: Place, label: str | None) -> Any:
        identity, reads = place.identity, self.reads
        if identity in self.writes.places or id(place.holder) in self.writes.exposed:
            return UNSEEN
        if identity not in reads.seen:
            reads.read(place, self._key(place.key), place.get(), label)
        return seen if kind_of(seen := reads.seen[identity]) is Kind.SYMBOLIC else UNSEEN

    def write(self, place: Place) -> None:
        if id(place.holder) in self.copied:
            raise Refusal(f"changes {self.reads.path_of(place.holder)} after going through all of it")
        if self.witness:  # no backward repeats a write, so it must be one that leaves things as they were
            self.read(place)
        self.writes.note(place)

    def _show_whole(self, value: Any, only_length: bool = False) -> None:
        if self.witness and kind_of(value) in (Kind.CONTAINER, Kind.BUFFER) and value in self.reads:
            self.witness.saw_whole(value, self.reads.path_of(value), only_length)

    def _key(self, key: Any) -> str:
        if kind_of(key) is not Kind.VALUE:
            self.consume(key)
        return self.expressions(key)[0]

    def expressions(self, *values: Any) -> list[str]:
        """For the guard, as they are when the call begins. It may raise NotRebuildable."""
        rebuilder = Rebuilder(self.reads)
        formulas = (kind_of(value) is Kind.SYMBOLIC and self.reads.formula(value, in_guard=True) for value in values)
        found = [formula or rebuilder.expression(value) for formula, value in zip(formulas, values, strict=True)]
        if changed := [part for part in rebuilder.needed if self.writes.has_changed(part)]:
            raise NotRebuildable(changed[0])
        self.reads.lines += [Line(text, "", False) for text in rebuilder.lines]
        return found

    # Classes

    def lookup(self, classes: tuple[type, ...], name: str) -> Any:
        """What the first of these classes has under a name, with no descriptor applied."""
        for cls in classes:
            seen = self.read(Place(ON_CLASS, cls, name), name) if self.reads.is_tracked(cls) else UNSEEN
            if name in vars(cls):
                return vars(cls)[name] if seen is UNSEEN else seen
        return ABSENT

    # Containers

    def item(self, container: Any, key: Any) -> Any:
        """Of a known container or array."""
        if issubclass(type(container), np.ndarray) and not self.writes.changed_buffers():
            self._show_whole(container)
            self.on_array(container)
            try:
                return self.query(np.ndarray.__getitem__, f"{self.reads.path_of(container)}[...]", container, key)
            except (NotRebuildable, IndexError):
                pass
        elif place := self._place(container, key):
            try:
                return self.read(place)
            except NotRebuildable:
                pass
        elif type(key) is int and -len(self._appended(container)) <= key < 0:
            return UNSEEN
        self.consume(key)
        self._consume_items(container)
        return UNSEEN

    def item_at_any(self, sequence: Any, index: Any) -> Any:
        """At an index that varies, as a schedule is read. UNSEEN if the index must be a constant."""
        is_fixed = self.witness or id(sequence) in self.writes.images or type(sequence) not in (list, tuple, np.ndarray)
        if is_fixed or self.writes.changed_buffers() or kind_of(index) is not Kind.SYMBOLIC:
            return UNSEEN
        self.on_array(sequence)
        try:
            return self.query(operator.getitem, f"{self.reads.path_of(sequence)}[...]", sequence, index, changes=True)
        except (NotRebuildable, IndexError, TypeError):
            return UNSEEN

    def _consume_items(self, container: Any) -> None:
        """An object's items are its attributes, where its class has `__getitem__ = object.__getattribute__`."""
        self.consume(container, Depth.ATTRIBUTES if kind_of(container) is Kind.OBJECT else Depth.ITEMS)

    def _appended(self, container: Any) -> list[Any]:
        """To a list, if that is the only way in which its length has changed."""
        is_known = type(container) is list and id(container) not in self.writes.exposed
        return self.writes.appended.get(id(container), []) if is_known else []

    def subscript(self, container: Any, key: Any) -> Any:
        """Like `item`, but a `defaultdict` makes what is missing."""
        seen = self.item(container, key)
        place = self._place(container, key) if issubclass(type(container), collections.defaultdict) else None
        if place and place.get() is ABSENT:
            self.read(Place(MEMBER, container, _DEFAULT_FACTORY), "default_factory")
            self.consume(container.default_factory)
            self.write(place)
        return seen

    def set_item(self, container: Any, key: Any, is_deleted: bool = False) -> None:
        if kind_of(container) is Kind.CONTAINER and not is_mapping(container):
            self.reads.layout(container, self.writes.image(container))
            key = key + len(container) if type(key) is int and key < 0 else key
        place = self._place(container, key)
        if place is None or (not is_mapping(container) and (is_deleted or place.get() is ABSENT)):
            self._consume_items(container)
            return
        if is_deleted:  # it raises if there is nothing
            self.item(container, key)
            if place.get() is not ABSENT and place.identity not in self.writes.places:
                self.consume(container, Depth.ITEMS)  # undoing it must restore the order too
        self.write(place)

    def _place(self, container: Any, key: Any) -> Place | None:
        """None unless the key leads to one place whatever else the container holds."""
        if kind_of(container) is not Kind.CONTAINER or id(container) in self.writes.appended:
            return None
        if is_mapping(container):
            try:
                hash(key)
            except TypeError:
                return None
        elif type(key) is not int or container_base(type(container)) is set:
            return None
        elif key < 0 and (id(container), Reads.layout) in self.reads.seen:
            key += len(container)
        return Place(ITEM, container, key)

    def contains(self, container: Any, key: Any) -> None:
        if kind_of(container) is Kind.CONTAINER and container in self.reads and is_mapping(container):
            self.item(container, key)
        else:
            self.consume(key)
            self.consume(container, Depth.KEYS if is_mapping(container) else Depth.NESTED)

    def surely_lacks(self, container: Any, number: Any) -> bool:
        """Assumes that a varying number is none of a few integers, as between milestones. Hashing it would fix it."""
        if kind_of(number) is not Kind.SYMBOLIC or type(container) not in (dict, set, frozenset, collections.Counter):
            return False
        if len(container) > MAX_COMPARED or any(type(member) is not int for member in container):
            return False
        self.consume(container, Depth.KEYS)
        return not any(number == member for member in container)

    def append(self, container: Any, values: list[Any]) -> None:
        """It needs nothing of what the list or deque holds."""
        if id(container) in self.copied:
            raise Refusal(f"changes {self.reads.path_of(container)} after going through all of it")
        self.writes.image(container)
        self.writes.appended.setdefault(id(container), []).extend(values)

    def special_methods(self, value: Any, *names: str) -> None:
        """Python does without these where a class has none, so adding one changes what an operator does."""
        for name in names if self.is_strict and kind_of(value) is Kind.OBJECT else ():
            self.lookup(type(value).__mro__, name)

    def length(self, value: Any, only_truth: bool = False) -> Any:
        self.special_methods(value, "__bool__", "__len__")
        if value not in self.reads or kind_of(value) in (Kind.OBJECT, Kind.TENSOR, Kind.FUNCTION, Kind.METHOD):
            return UNSEEN
        reads, name = self.reads, self.reads.names[id(value)]
        self._show_whole(value, only_length=True)
        if kind_of(value) is Kind.OPAQUE and not hasattr(type(value), "__len__"):
            return UNSEEN
        if kind_of(value) is not Kind.CONTAINER:
            if kind_of(value) is Kind.BUFFER and not only_truth:
                return self.query(len, f"len({reads.paths[name]})", value)
            self.consume(value, Depth.KEYS)
        elif appended := self._appended(value):
            before = UNSEEN if only_truth else self._first_length(value, len(self.writes.image(value)))
            return before if before is UNSEEN else before + len(appended)
        elif id(value) in self.writes.images:
            reads.layout(value, self.writes.image(value))
        elif not is_native(self.lookup(type(value).__mro__, "__len__")):
            reads.layout(value, items_of(value))
        elif not only_truth:
            return self._first_length(value, len(value))
        elif (id(value), bool) not in reads.seen:
            reads.require(name if len(value) else f"not {name}", reads.paths[name])
            reads.seen[id(value), bool] = UNSEEN
        return UNSEEN

    def _first_length(self, container: Any, length: int) -> Any:
        reads, name = self.reads, self.reads.names[id(container)]
        if (identity := (id(container), len)) not in reads.seen:
            reads.seen[identity] = if_symbolic(reads.found(f"len({name})", f"len({reads.paths[name]})", length))
        return reads.seen[identity]

    # Native code

    def query(self, function: Any, path: str, *args: Any, changes: bool = False, **kwargs: Any) -> Any:
        """Calls a function that only looks, and has the guard call it too. It may raise NotRebuildable."""
        *given, keywords = self.expressions(*args, kwargs or None)
        value = function(*map(size_hint, args), **{name: size_hint(item) for name, item in kwargs.items()})
        call = f"{self.reads.bind(function)}({', '.join([*given, *[f'**{keywords}'] * bool(kwargs)])})"
        return self.reads.found(call, path, value, changes=changes)

    def consume(self, value: Any, depth: Depth = Depth.NESTED, may_copy: bool = False) -> Any:
        """Guards all that native code could see of a value. Gives what to pass in its place.

        With `may_copy`, the code changes nothing, and so may be given a container with symbolic numbers.
        """
        if may_copy and type(value) in (list, tuple, dict) and value in self.reads and depth > Depth.KEYS:
            self._show_whole(value)
            seen = self._read_whole(value)
            if id(value) not in self.writes.exposed and any(kind_of(item) is Kind.SYMBOLIC for item in seen):
                self.copied.add(id(value))
                items = [(key, _either(self.read(Place(ITEM, value, key)), item)) for key, item in items_of(value)]
                value = dict(items) if type(value) is dict else type(value)(item for _, item in items)
        pending, done = [value], set()
        while pending:
            if id(item := pending.pop()) not in done and kind_of(item) not in (Kind.VALUE, Kind.SYMBOLIC):
                done.add(id(item))
                pending += self._consume_one(item, depth)
        return value

    def _consume_one(self, value: Any, depth: Depth) -> Iterator[Any]:
        """Gives the parts that are to be consumed as well."""
        kind, reads, cls = kind_of(value), self.reads, type(value)
        is_known = value in reads
        self._show_whole(value)
        if kind is Kind.BUFFER:
            self.on_array(value)
        if depth is Depth.ATTRIBUTES and kind in (Kind.OBJECT, Kind.CONTAINER):
            if is_known:
                yield reads.attributes(value)
                pin(self.read(Place(MEMBER, value, member), member.__name__) for member in members_of(cls))
            yield from (MEMBER.get(value, member) for member in members_of(cls))
            yield native_getattr(value, "__dict__") if cls.__dictoffset__ else None
        if kind is Kind.CONTAINER:
            if is_known and depth is Depth.KEYS and is_mapping(value):
                reads.layout(value, self.writes.image(value))
            elif is_known and id(value) not in self.writes.exposed:
                pin(self._read_whole(value))
                self.writes.exposed.add(id(value))
            if cls is types.MappingProxyType and not is_known:
                yield from (mapping for mapping in gc.get_referents(value) if mapping in reads)
            if depth >= Depth.NESTED:
                yield from (part for item in items_of(value) for part in item)
        elif kind is Kind.BUFFER and is_known and id(value) not in self.writes.buffers:
            if getattr(value, "dtype", None) == object:  # noqa: E721
                self._refuse(value)
            contents = reads.bind(self.writes.keep(value))
            reads.require(f"{reads.bind(same_buffer)}({reads.names[id(value)]}, {contents})", reads.path_of(value))
        elif depth >= Depth.NESTED and kind is Kind.METHOD and cls is not types.MethodType:
            if cls not in NATIVE_METHODS:
                yield from () if kind_of(value.func) is Kind.FUNCTION else (value.func, value.args, value.keywords)
            else:
                yield value.__self__
        elif cls is types.BuiltinFunctionType and self.is_strict and not is_pure(value):
            raise Refusal(f"has {value.__qualname__} called, which may have effects")
        elif kind is Kind.OPAQUE and is_known and not is_stateless(value):
            self._refuse(value)
        elif kind is Kind.OPAQUE and depth >= Depth.NESTED and _is_iterator_or_view(cls):
            yield from gc.get_referents(value)

    def _read_whole(self, container: Any) -> list[Any]:
        reads, items = self.reads, self.writes.image(container)
        reads.layout(container, items)
        if container_base(type(container)) is set:
            return []
        return [reads.read(Place(ITEM, container, key), reads.bind(key), value) for key, value in items]

    def _refuse(self, value: Any) -> NoReturn:
        raise Refusal(f"uses {self.reads.path_of(value)}, a {type(value).__name__} whose state cannot be guarded")

    def compare_identities(self, first: Any, second: Any) -> None:
        if first in self.reads and second in self.reads and not same(first, second) and type(first) is type(second):
            names = self.reads.names[id(first)], self.reads.names[id(second)]
            self.reads.require("{} is not {}".format(*names), self.reads.path_of(first))


def _is_iterator_or_view(cls: type) -> bool:
    is_running_code = cls in (types.GeneratorType, types.FrameType, types.TracebackType, super)
    return cls.__module__ in ("builtins", "itertools") and not is_running_code


def if_symbolic(value: Any) -> Any:
    return value if kind_of(value) is Kind.SYMBOLIC else UNSEEN


def _either(seen: Any, value: Any) -> Any:
    return value if seen is UNSEEN else seen


def size_hint(value: Any) -> Any:
    return disguised(evaluate(value.node.number), is_numpy_float(value)) if kind_of(value) is Kind.SYMBOLIC else value
