"""Calls that are made again on each call: queries and journaled calls in the guard, and output after the program."""

from __future__ import annotations

import contextlib
import logging
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from foregrad import torch_compat
from foregrad.capture.numbers import plain
from foregrad.state import natives
from foregrad.state.heap import Refusal, size_hint
from foregrad.state.journal import once
from foregrad.state.kinds import Kind, kind_of
from foregrad.state.natives import is_among
from foregrad.state.places import ITEM, Place
from foregrad.state.rebuild import NotRebuildable
from foregrad.state.substitutes import Substitute, calling, giving
from foregrad.state.texts import Field, Texts, filled

if TYPE_CHECKING:
    from foregrad.state.observer import Observer

_LOG: Any = vars(logging.Logger)["_log"]


class _RefusingRandom(torch_compat.DispatchMode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Refusal(f"fills the cache of {self.name} with random numbers")
        return op(*args, **kwargs or {})


class RepeatedCalls:
    def __init__(self, observer: Observer) -> None:
        self.observer, self.heap, self.reads = observer, observer.heap, observer.reads
        self.journaled, self.texts = 0, Texts()
        self.clock_read_at: int | None = None  # how many operators had been recorded then

    def substitute(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        owner, is_known = (args[0], args[0] in self.reads) if args else (None, False)
        if callee is print or callee is _LOG:
            return self._deferred(callee, args, kwargs)
        with contextlib.suppress(NotRebuildable):
            if is_among(callee, natives.MAKES_RANDOM):
                return self._journaled(callee, args, kwargs, is_method=False)
            if is_among(callee, natives.CLOCKS):
                return self._clock(callee)
            if is_known and issubclass(type(owner), natives.GENERATORS) and _draws(callee, args, kwargs):
                return self._journaled(callee, args, kwargs, is_method=True)
            if is_known and callee is next and natives.is_plain_iterator(owner):
                return self._journaled(callee, args, kwargs, is_method=True)
            if issubclass(type(owner), np.ndarray) and is_among(callee, natives.FROM_ARRAYS):
                return self._from_array(callee, args, kwargs)
            if type(callee) is natives.CACHED and self.observer.tracer.rng.nodes:
                return self._cached_after_random(callee, args, kwargs)
            if type(callee) is natives.CACHED or is_among(callee, natives.QUERIES):
                return self.query(callee, *args, **kwargs)
        if type(callee) is natives.CACHED:  # its arguments are of this call alone, so the cache cannot have them
            self.observer.attributes.get(callee, "__wrapped__")
            return calling(callee.__wrapped__, args, kwargs)
        return giving(self.observer.arrays.call(callee, args, kwargs))

    def _cached_after_random(self, cached: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        """A guard runs before the kernels, so a miss must not take random numbers that eager gives them."""
        self.heap.expressions(*args, kwargs or None)  # it raises if they are of this call alone
        with torch_compat.no_function_modes(), torch_compat.only_mode(_RefusingRandom(cached.__qualname__)):
            cached(*map(size_hint, args), **{name: size_hint(item) for name, item in kwargs.items()})
        return self.query(cached, *args, **kwargs)

    def _from_array(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        array, arrays = args[0], self.observer.arrays
        if function is torch.tensor:
            arrays.check_read(array)
            is_input = array in self.reads and id(array) not in self.heap.writes.buffers
            return self.query(function, *args, **kwargs) if is_input else None
        if array in self.reads or function is torch.from_numpy:
            with contextlib.suppress(NotRebuildable):
                substitute = self.query(function, *args, **kwargs)
                arrays.share(array, None)
                return substitute
        self.heap.consume(args)
        return lambda *_, **__: arrays.share(array, function(*args, **kwargs))

    def query(self, function: Any, /, *args: Any, **kwargs: Any) -> Substitute:
        path = f"{getattr(function, '__qualname__', 'a weak reference')}()"
        with torch_compat.no_dispatch_modes(), torch_compat.no_function_modes():
            return giving(self.heap.query(function, path, *args, **kwargs))

    def _journaled(self, function: Any, args: list[Any], kwargs: dict[str, Any], is_method: bool) -> Substitute:
        args, kwargs = [*map(self._in_guard, args)], {name: self._in_guard(item) for name, item in kwargs.items()}
        *given, keywords = self.heap.expressions(*args, kwargs or None)
        args, kwargs = [*map(size_hint, args)], {name: size_hint(item) for name, item in kwargs.items()}
        path = f"{function.__qualname__}()"
        self.observer.inputs.check_so_far(path)
        leading, bind = (self.journaled, function, is_method), self.reads.bind
        self.journaled += 1
        try:
            value = once(self.observer.call.journal, *leading, *args, **kwargs)
        except Exception as error:
            raise Refusal(f"calls {path}, which raised {type(error).__name__}") from error
        listed = ", ".join(["call.journal", *map(bind, leading), *given, *[f"**{keywords}"] * bool(kwargs)])
        seen = self.reads.found(f"{bind(once)}({listed})", path, value, changes=True)
        return giving(self.observer.arrays.note_varying(seen))

    def _in_guard(self, argument: Any) -> Any:
        """A number stays symbolic if the guard can work it out, as it can the scale of noise that is annealed."""
        return argument if kind_of(argument) is Kind.SYMBOLIC and self.reads.formula(argument) else plain(argument)

    def _clock(self, clock: Any) -> Substitute:
        if self.clock_read_at not in (None, recorded := len(self.observer.tracer.memory.nodes)):
            raise Refusal("measures the time of its own operators, which a compiled function runs all at once")
        self.clock_read_at = recorded
        return self._journaled(clock, [], {}, is_method=False)

    def _deferred(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        """Output waits until the program has run. Whatever could change meanwhile is turned into text now."""
        calls, caller = self.heap.writes.calls, self.observer.frame_outside("logging")
        self.heap.consume(args[function is _LOG :])
        if function is print:
            fields = self.texts.fields_in([*args, *kwargs.values()])
            file = kwargs.get("file")
            if file is None and Place(ITEM, vars(sys), "stdout").identity in self.heap.writes.places:
                file, kwargs = sys.stdout, {**kwargs, "file": sys.stdout}  # the function has redirected it
            if file is not None and file not in self.reads:
                return calling(_print, [_as_constants(fields), *args], kwargs)
            return lambda *_, **__: calls.append((_print, (fields, *map(_fixed_text, args)), kwargs))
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
            calls.append((_emit, (self.texts.fields_in([message]), logger, level, *place, *text), {}))

        return log


def _draws(callee: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether it is one of a generator's own methods, and changes nothing but the generator."""
    name = getattr(callee, "__name__", "")
    is_its_method = any(vars(base).get(name) is callee for cls in natives.GENERATORS for base in cls.__mro__[:-1])
    is_python = type(callee) is types.FunctionType  # then following it keeps symbolic numbers as they are
    return is_its_method and name != "shuffle" and "out" not in kwargs and not (is_python and name == "uniform")


def _fixed_text(item: Any) -> Any:
    return item if kind_of(item) in (Kind.VALUE, Kind.SYMBOLIC) else str(item)


def _as_constants(fields: dict[int, Field]) -> dict[int, Field]:
    return {key: (plain(number), spec) for key, (number, spec) in fields.items()}


def _print(fields: dict[int, Field], /, *items: Any, **options: Any) -> None:
    print(*(filled(item, fields) for item in items), **{name: filled(item, fields) for name, item in options.items()})


def _emit(
    fields: dict[int, Field], logger: Any, level: int, file: str, line: int, function: str, message: Any, parts: Any
) -> None:
    logger.handle(logger.makeRecord(logger.name, level, file, line, filled(message, fields), parts, None, function))
