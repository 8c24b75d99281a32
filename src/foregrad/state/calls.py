"""What a call does to Python state. Python code is followed where it runs, so the work here is for native code."""

from __future__ import annotations

import abc
import builtins
import collections
import contextlib
import contextvars
import functools
import logging
import math
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from foregrad import torch_private
from foregrad.capture.draws import default_generators
from foregrad.capture.numbers import disguised, undisguised
from foregrad.state import natives
from foregrad.state.flags import Flags
from foregrad.state.heap import UNSEEN, Depth, Refusal
from foregrad.state.journal import once, unbound
from foregrad.state.kinds import (
    ABSENT,
    UNBOUND_METHODS,
    Kind,
    is_mapping,
    is_native,
    items_of,
    kind_of,
    native_base,
)
from foregrad.state.places import IN_CONTEXT, Place
from foregrad.state.reads import plain
from foregrad.state.rebuild import NotRebuildable

if TYPE_CHECKING:
    from foregrad.state.observer import Observer

Substitute = Callable[..., Any] | None  # to be called in place of the callee, with the same arguments

_SYMBOLIC_FORMS: dict[Any, Any] = {float: torch.sym_float, int: torch.sym_int}
_TAKE_SYMBOLIC = frozenset(
    {abs, bool, divmod, max, min, pow, round, sum, sorted, isinstance, slice, math.floor, math.ceil, math.trunc}
)
_STORES_ONLY = frozenset({"append", "appendleft", "insert", "__setitem__", "setdefault", "get", "pop"})
_COMPARES = frozenset({"index", "count", "remove", "sort", "__contains__", "__eq__", "__ne__", "__repr__"})
_LOG: Any = vars(logging.Logger)["_log"]


class Calls:
    def __init__(self, observer: Observer) -> None:
        self.observer, self.heap, self.reads = observer, observer.heap, observer.heap.reads
        self.journaled, self.flags = 0, Flags(self.heap)
        self.clock_read_at: int | None = None  # how many operators had been recorded then

    def on_call(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Substitute, bool]:
        """Also says whether native code will see what Python callbacks return."""
        if type(args) not in (list, tuple):  # they are about to be unpacked
            if kind_of(args) is not Kind.CONTAINER:
                self.heap.consume(callee)
                return None, kind_of(callee) is not Kind.FUNCTION
            args = [own for _, own in items_of(args)]
        callee, args = unbound(callee, args)
        if type(callee) is torch.ScriptMethod and torch_private.is_script_module(callee.owner):
            raise Refusal("calls a TorchScript module, whose state cannot be guarded")
        if self.heap.is_strict and (substitute := self._repeated(callee, args, kwargs)):
            return substitute, False
        if function := self._python_function(callee):
            if not self.observer.follows(function):
                return self._consuming(callee, args, kwargs, Depth.NESTED, may_copy=True), False
            return None, False
        if type(callee) in UNBOUND_METHODS and args:
            handled = self._native_method(callee, args, kwargs)
        else:
            handled = self._native_function(callee, args, kwargs)
        return (self._other_native(callee, args, kwargs), True) if handled is NotImplemented else (handled, False)

    def _python_function(self, callee: Any) -> Any:
        """That which takes the arguments, if it is written in Python."""
        cls, lookup = type(callee), self.heap.lookup if self.heap.is_strict else _unguarded_lookup
        if cls is types.FunctionType:
            return callee
        if issubclass(cls, functools.partial):
            return self._python_function(unbound(callee.func, ())[0])
        found = lookup(cls.__mro__, "__call__")
        if issubclass(cls, type) and is_native(found):
            new, found = lookup(callee.__mro__, "__new__"), lookup(callee.__mro__, "__init__")
            found = new.__func__ if is_native(found) and type(new) is staticmethod else found
        return found if type(found) is types.FunctionType else None

    # Calls that each later call makes too

    def _repeated(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        owner, is_known = (args[0], args[0] in self.reads) if args else (None, False)
        if callee is print or callee is _LOG:
            return self._deferred(callee, args, kwargs)
        with contextlib.suppress(NotRebuildable):
            if _is_among(callee, natives.MAKES_RANDOM):
                return self._journaled(callee, args, kwargs, is_method=False)
            if _is_among(callee, natives.CLOCKS):
                return self._clock(callee)
            if is_known and issubclass(type(owner), natives.GENERATORS) and _draws(callee, args, kwargs):
                return self._journaled(callee, args, kwargs, is_method=True)
            if is_known and callee is next and natives.is_plain_iterator(owner):
                return self._journaled(callee, args, kwargs, is_method=True)
            is_array = is_known and issubclass(type(owner), np.ndarray) and id(owner) not in self.heap.writes.buffers
            if is_array if _is_among(callee, natives.FROM_ARRAYS | {torch.from_numpy}) else _is_query(callee):
                return self._query(callee, *args, **kwargs)
        if type(callee) is natives.CACHED:  # its arguments are of this call alone, so the cache cannot have them
            self.heap.attribute(callee, "__wrapped__")
            return _calling(callee.__wrapped__, args, kwargs)
        return None

    def _query(self, function: Any, /, *args: Any, **kwargs: Any) -> Substitute:
        path = f"{getattr(function, '__qualname__', 'a weak reference')}()"
        with torch_private.no_dispatch_modes(), torch_private.no_function_modes():
            return _giving(self.heap.query(function, path, *args, **kwargs))

    def _journaled(self, function: Any, args: list[Any], kwargs: dict[str, Any], is_method: bool) -> Substitute:
        args, kwargs = [*map(plain, args)], {name: plain(item) for name, item in kwargs.items()}
        *given, keywords = self.heap.expressions(*args, kwargs or None)
        path = f"{function.__qualname__}()"
        self.observer.check_so_far(path)
        leading, bind = (self.journaled, function, is_method), self.reads.bind
        self.journaled += 1
        try:
            value = once(self.observer.call.journal, *leading, *args, **kwargs)
        except Exception as error:
            raise Refusal(f"calls {path}, which raised {type(error).__name__}") from error
        listed = ", ".join(["call.journal", *map(bind, leading), *given, *[f"**{keywords}"] * bool(kwargs)])
        return _giving(self.reads.found(f"{bind(once)}({listed})", path, value, changes=True))

    def _clock(self, clock: Any) -> Substitute:
        if self.clock_read_at not in (None, recorded := self.observer.recorded_operators()):
            raise Refusal("measures the time of its own operators, which a compiled function runs all at once")
        self.clock_read_at = recorded
        return self._journaled(clock, [], {}, is_method=False)

    def _deferred(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        """Output waits until the step has run. Whatever could change meanwhile is turned into text now."""
        calls, caller = self.heap.writes.calls, self.observer.frame_outside("logging")
        self.heap.consume(args[function is _LOG :])
        if function is print:
            file = kwargs.get("file")
            if file is not None and file not in self.reads:
                return _calling(print, args, kwargs)
            return lambda *_, **__: calls.append((print, tuple(map(_fixed_text, args)), kwargs))
        if kwargs.keys() - {"stacklevel"} or len(args) > 4:
            raise Refusal("logs with more than a message")
        logger, level, message, parts = args
        place = caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name

        def log(*_: Any, **__: Any) -> None:
            is_fixed = all(kind_of(part) in (Kind.VALUE, Kind.SYMBOLIC) for part in (message, *parts))
            text = (
                (message, parts)
                if is_fixed
                else (logging.LogRecord("", 0, "", 0, message, parts, None).getMessage(), ())
            )
            calls.append((_emit, (logger, level, *place, *text), {}))

        return log

    # Native code that is known to look at little

    def _native_function(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        heap, observer = self.heap, self.observer
        self.flags.on_call(callee, args)
        if heap.is_strict:
            heap.questions.on_call(callee, args)
        if (callee is getattr or callee is hasattr) and len(args) > 1 and type(args[1]) is str:
            owner = observer.holder_of(args[0], args[1])
            seen = heap.attribute(owner, args[1])
            if seen is not UNSEEN and callee is getattr:
                return _giving(seen)
            return None if owner is args[0] else _calling(callee, [owner, *args[1:]], kwargs)
        if (callee is setattr or callee is delattr) and len(args) > 1 and type(args[1]) is str:
            owner = observer.holder_of(args[0], args[1])
            heap.set_attribute(owner, args[1], args[2] if len(args) > 2 else ABSENT)
            return None if owner is args[0] else _calling(callee, [owner, *args[1:]], kwargs)
        if callee is builtins.__build_class__ or (callee is type and len(args) == 3):
            return functools.partial(self._new_class, callee)
        if len(args) == 1 and not kwargs:
            (only,) = args
            if callee is vars:
                return _giving(heap.attribute(only, "__dict__"))
            if callee is len or callee is bool:
                return _giving(heap.length(only, only_truth=callee is bool))
            if callee is type and kind_of(only) is Kind.SYMBOLIC:
                return _giving(only.node.pytype)
            if callee is id and (only := observer.original(only)) in self.reads:
                self.reads.require(f"{self.reads.names[id(only)]} is {self.reads.bind(only)}", self.reads.path_of(only))
                return _giving(id(only))
            if _is_among(callee, _SYMBOLIC_FORMS) and kind_of(only) is Kind.SYMBOLIC:
                return lambda number: disguised(_SYMBOLIC_FORMS[callee](undisguised(number)))
        if (callee is isinstance or callee is issubclass) and len(args) == 2 and heap.is_strict:
            self._abstract_classes(args[0] if callee is issubclass else type(args[0]), args[1])
        if callee is torch.is_inference_mode_enabled and heap.is_strict:  # a trace runs outside that mode
            return _giving(observer.call_is_inference or callee())
        if callee is globals:
            observer.know_globals()
            return None
        if callee is next and args:
            heap.consume(args[0], Depth.ITEMS)
            return None
        if type(callee) is weakref.ref and callee in self.reads:
            return self._query(weakref.ref.__call__, callee)
        cls: Any = callee.__self__ if type(callee) is types.BuiltinFunctionType else None
        if heap.is_strict and issubclass(type(cls), type) and issubclass(cls, torch.autograd.Function):
            for name in ("forward", "backward", "setup_context"):
                heap.lookup(cls.__mro__, name)
        return None if callee is id or _is_among(callee, natives.LOOK_AT_CLASS) else NotImplemented

    def _abstract_classes(self, cls: Any, classes: Any) -> None:
        """One may have `cls` registered with it later."""
        for base in classes if type(classes) is tuple else getattr(classes, "__args__", (classes,)):
            is_open = type(base) is abc.ABCMeta and base.__module__ not in ("collections.abc", "numbers", "os")
            if is_open and issubclass(type(cls), type) and (cls, base) not in self.reads.seen:
                self.reads.seen[cls, base] = self.heap.query(issubclass, f"the class {base.__qualname__}", cls, base)

    def _new_class(self, make: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        self.reads.fresh[id(made)] = made
        return made

    def _native_method(self, method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        heap, name, (owner, *rest) = self.heap, method.__name__, args
        if name == "__getattribute__" and rest:
            return _giving(heap.attribute(owner, rest[0], is_native_call=True))
        if name in ("__setattr__", "__delattr__") and rest:
            return heap.set_attribute(owner, rest[0], rest[1] if rest[1:] else ABSENT, is_native_call=True)
        if type(owner) is torch.Generator and owner in self.reads and owner not in default_generators().values():
            raise Refusal(f"uses the state of the generator {self.reads.path_of(owner)}")
        if type(owner) is contextvars.ContextVar:
            return self._context_variable(owner, name)
        if kind_of(owner) is not Kind.CONTAINER or method.__objclass__ is object:
            return NotImplemented
        if owner in self.reads and (handled := self._known_container(method, owner, rest)) is not NotImplemented:
            return handled
        heap.consume(owner, Depth.NESTED if name in _COMPARES else Depth.ITEMS)
        for item in (*rest, *kwargs.values()) if name not in _STORES_ONLY else ():
            heap.consume(item, Depth.ITEMS if name in ("extend", "update", "add") and not kwargs else Depth.NESTED)
        if name in ("add", "__contains__", "get", "index", "count") and rest:
            self.observer.used_identity(rest[0])
        return None

    def _known_container(self, method: Any, owner: Any, rest: list[Any]) -> Any:
        heap, name = self.heap, method.__name__
        if rest and is_mapping(owner) and (key := self.observer.original(rest[0])) is not rest[0]:
            substitute = self._known_container(method, owner, [key, *rest[1:]])
            return substitute or _calling(method, [owner, key, *rest[1:]], {})
        if name == "__getitem__" and rest:
            return _giving(heap.subscript(owner, rest[0]))
        if name == "__contains__" and rest:
            return heap.contains(owner, rest[0])
        if name in ("__setitem__", "__delitem__") and rest:
            return heap.set_item(owner, rest[0], is_deleted=name == "__delitem__")
        if name == "__len__":
            return _giving(heap.length(owner))
        if is_mapping(owner):
            if name in ("get", "setdefault") and rest:
                seen = heap.item(owner, rest[0])
                if name == "setdefault" and not dict.__contains__(owner, rest[0]):
                    heap.set_item(owner, rest[0])
                return _giving(seen)
            if name in ("keys", "__iter__"):
                heap.consume(owner, Depth.KEYS)
                return None
            if name == "update" and rest and type(rest[0]) is dict:
                heap.consume(rest[0], Depth.ITEMS)
                for key in rest[0]:
                    heap.set_item(owner, key)
                return NotImplemented if rest[1:] else None
            if name in ("values", "items", "copy") and (copy := heap.consume(owner, Depth.ITEMS, True)) is not owner:
                return _calling(method, [copy], {})
        elif issubclass(type(owner), list | collections.deque) and len(rest) == 1:
            if name == "append":
                return heap.append(owner, rest)
            if name == "extend" and type(rest[0]) in (list, tuple) and rest[0] not in self.reads:
                return heap.append(owner, [*rest[0]])
        return NotImplemented

    def _context_variable(self, variable: Any, name: str) -> Substitute:
        if variable not in self.reads:
            return None
        seen = self.heap.read(place := Place(IN_CONTEXT, variable), "get()")
        if name != "get":
            self.heap.write(place)
            return None
        if place.get() is ABSENT:
            with contextlib.suppress(LookupError):
                self.reads.constant(variable.get(), variable.name)
        return _giving(seen)

    def _other_native(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        heap, given = self.heap, (*args, *kwargs.values())
        if kind_of(callee) in (Kind.METHOD, Kind.OPAQUE):
            heap.consume(callee)
        if heap.is_strict and kind_of(callee) is not Kind.METHOD and not natives.is_pure(callee):
            raise Refusal(f"calls {getattr(callee, '__qualname__', callee)}, which may have effects")
        is_torchs = natives.package_of(callee) == "torch"
        if Kind.SYMBOLIC in map(kind_of, given) and not (is_torchs or _is_among(callee, _TAKE_SYMBOLIC)):
            if heap.is_strict and all(kind_of(item) in (Kind.VALUE, Kind.SYMBOLIC) for item in given):
                with contextlib.suppress(NotRebuildable, ArithmeticError, ValueError):
                    if natives.package_of(callee) in ("math", "numpy"):
                        return self._query(callee, *args, changes=True, **kwargs)
            if heap.is_strict:
                args, kwargs = [*map(plain, args)], {name: plain(item) for name, item in kwargs.items()}
                return self._other_native(callee, args, kwargs) or _calling(callee, args, kwargs)
        name = getattr(callee, "__name__", "")
        if name in natives.READS_ATTRIBUTES or any(_reads_attributes(own) for own in (callee, *given)):
            return self._consuming(callee, args, kwargs, Depth.ATTRIBUTES, may_copy=False)
        if _is_among(callee, natives.LOOK_AT_ITEMS):
            depth = Depth.KEYS if all(map(is_mapping, args)) else Depth.ITEMS
            return self._consuming(callee, args, kwargs, depth, may_copy=True)
        if name in ("__new__", "__init__") and getattr(callee, "__objclass__", None) in (None, object):
            is_wrapping = args and issubclass(type(args[0]), type) and native_base(args[0]) is not object
            return self._consuming(callee, args, kwargs, Depth.ITEMS, may_copy=False) if is_wrapping else None
        return self._consuming(
            callee, args, kwargs, Depth.NESTED, is_torchs or _is_among(callee, natives.CHANGE_NOTHING)
        )

    def _consuming(
        self, callee: Any, args: list[Any], kwargs: dict[str, Any], depth: Depth, may_copy: bool
    ) -> Substitute:
        given = [*args, *kwargs.values()]
        passed = [self.heap.consume(item, depth, may_copy) for item in given]
        if all(old is new for old, new in zip(given, passed, strict=True)):
            return None
        return _calling(callee, passed[: len(args)], dict(zip(kwargs, passed[len(args) :], strict=True)))


def _is_among(callee: Any, functions: Any) -> bool:
    """A callable object may have a hash of its own, or none."""
    is_hashable = kind_of(callee) in (Kind.FIXED, Kind.FUNCTION, Kind.OPAQUE) and type(callee).__hash__ is not None
    return is_hashable and callee in functions


def _is_query(callee: Any) -> bool:
    return type(callee) is natives.CACHED or callee is logging.Logger.isEnabledFor or _is_among(callee, natives.QUERIES)


def _draws(callee: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether it is one of a generator's own methods, and changes nothing but the generator."""
    name = getattr(callee, "__name__", "")
    is_own = any(vars(base).get(name) is callee for cls in natives.GENERATORS for base in cls.__mro__[:-1])
    is_python = type(callee) is types.FunctionType  # then following it keeps symbolic numbers as they are
    return is_own and name != "shuffle" and "out" not in kwargs and not (is_python and name == "uniform")


def _reads_attributes(value: Any) -> bool:
    is_format = type(value) is str and "{" in value and "." in value.partition("{")[2]
    return is_format or value is getattr or value is vars or type(value) in natives.READ_ATTRIBUTES


def _unguarded_lookup(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), ABSENT)


def _giving(value: Any) -> Substitute:
    return None if value is UNSEEN else lambda *args, **kwargs: value


def _calling(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
    return lambda *_, **__: function(*args, **kwargs)


def _fixed_text(item: Any) -> Any:
    return item if kind_of(item) in (Kind.VALUE, Kind.SYMBOLIC) else str(item)


def _emit(logger: logging.Logger, level: int, file: str, line: int, function: str, message: Any, parts: Any) -> None:
    logger.handle(logger.makeRecord(logger.name, level, file, line, message, parts, None, function))
