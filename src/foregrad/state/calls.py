"""What a call does to Python state. Python code is followed where it runs, so the work here is for native code."""

from __future__ import annotations

import abc
import bisect
import builtins
import collections
import contextlib
import contextvars
import functools
import math
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch

from foregrad import torch_compat
from foregrad.capture import data_parallel, triton_kernels
from foregrad.capture.numbers import is_numpy_float, plain
from foregrad.capture.placeholder import Placeholder
from foregrad.device_types import default_generators
from foregrad.state import natives
from foregrad.state.arithmetic import keeping_symbols
from foregrad.state.flags import Flags
from foregrad.state.heap import UNSEEN, Depth, Refusal
from foregrad.state.journal import unbound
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
from foregrad.state.natives import is_among
from foregrad.state.places import IN_CONTEXT, Place
from foregrad.state.rebuild import NotRebuildable
from foregrad.state.repeated import RepeatedCalls
from foregrad.state.roles import UNTRACEABLE
from foregrad.state.sharding import ShardedModules
from foregrad.state.substitutes import Substitute, calling, giving

if TYPE_CHECKING:
    from foregrad.state.observer import Observer


_TAKE_SYMBOLIC = frozenset(
    {abs, bool, divmod, max, min, pow, round, sum, sorted, isinstance, slice, math.floor, math.ceil, math.trunc}
    | {bisect.bisect_left, bisect.bisect_right}
)
_ASK_IF_INFERENCE = frozenset({torch.is_inference, torch.Tensor.is_inference})
_STORES_ONLY = frozenset({"append", "appendleft", "insert", "__setitem__", "setdefault", "get", "pop"})
_COMPARES = frozenset({"index", "count", "remove", "sort", "__contains__", "__eq__", "__ne__", "__repr__"})


class Calls:
    def __init__(self, observer: Observer) -> None:
        self.observer, self.heap, self.reads = observer, observer.heap, observer.heap.reads
        self.attributes, self.repeated, self.flags = observer.attributes, RepeatedCalls(observer), Flags(self.heap)
        self.sharded = ShardedModules(observer.tracer, self.heap)

    def on_call(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Substitute, bool]:
        """Also says whether native code will see what Python callbacks return."""
        if type(args) not in (list, tuple):  # they are about to be unpacked
            if kind_of(args) is not Kind.CONTAINER:
                self.heap.consume(callee)
                return None, kind_of(callee) is not Kind.FUNCTION
            args = [item for _, item in items_of(args)]
        callee, args = unbound(callee, args)
        if type(callee) is functools.partial and not self._python_function(callee):
            args, kwargs = [*callee.args, *args], {**callee.keywords, **kwargs}
            substitute, is_native_call = self.on_call(callee.func, args, kwargs)
            return substitute and calling(substitute, args, kwargs), is_native_call
        if type(callee) is torch.ScriptMethod and torch_compat.is_script_module(callee.owner):
            raise Refusal("calls a TorchScript module, whose state cannot be guarded")
        if type(callee) is types.FunctionType and triton_kernels.is_launch(callee):
            return self._triton_launch(args, kwargs), False
        if callee is torch.manual_seed or callee is torch.random.manual_seed:
            return self.observer.tracer.generators.seed_defaults, False
        if callee is data_parallel.FORWARD and args and args[0] in self.reads:
            return self._data_parallel(args, kwargs), False
        if self.heap.is_strict and is_among(callee, natives.HAVE_EFFECTS):
            raise Refusal(f"calls torch.{callee.__name__}")
        if callee is torch.is_tensor:  # which looks only at the class
            return None, False
        if self.heap.is_strict and is_among(callee, _ASK_IF_INFERENCE) and [*map(type, args)] == [Placeholder]:
            return giving(self.attributes.introspection.is_inference(args[0])), False
        if self.heap.is_strict and (substitute := self.repeated.substitute(callee, args, kwargs)):
            return substitute, False
        if function := self._python_function(callee):
            if (module := f"{function.__globals__.get('__name__')}.").startswith(UNTRACEABLE):
                if substitute := self.sharded.substitute(function, args):
                    return substitute, False
                raise Refusal(f"calls {'.'.join(module.split('.')[:3])}, which manages parameters as it runs")
            torch_compat.finish_hiding(function)
            if not self.observer.follows(function):
                return self._consuming(callee, args, kwargs, Depth.NESTED, may_copy=True), False
            return None, False
        if type(callee) in UNBOUND_METHODS and args:
            handled = self._native_method(callee, args, kwargs)
        else:
            handled = self._native_function(callee, args, kwargs)
        return (self._other_native(callee, args, kwargs), True) if handled is NotImplemented else (handled, False)

    def _triton_launch(self, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        kernel = args[0]
        for item in (*args, *kwargs.values()):  # the recorded launch holds these very objects
            if item in self.reads and (item is kernel or type(item).__module__.startswith("triton.")):
                self.reads.require(f"{self.reads.names[id(item)]} is {self.reads.bind(item)}", self.reads.path_of(item))
            self.heap.consume(item if type(item) in (tuple, list) else None)
        return calling(triton_kernels.record_launch, [self.observer.tracer, *args], kwargs)

    def _data_parallel(self, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        ddp, reads = args[0], self.reads
        reads.require(f"{reads.names[id(ddp)]} is {reads.bind(ddp)}", reads.path_of(ddp))
        self.attributes.get(ddp, "require_backward_grad_sync")
        given = [self.observer.tracer, ddp.require_backward_grad_sync, *args]
        return calling(data_parallel.record_forward, given, kwargs)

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

    # Native code that is known to look at little

    def _native_function(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        heap, attributes, observer = self.heap, self.attributes, self.observer
        self.flags.on_call(callee, args)
        if heap.is_strict:
            attributes.questions.on_call(callee, args)
        if (callee is getattr or callee is hasattr) and len(args) > 1 and type(args[1]) is str:
            owner = attributes.holder_of(args[0], args[1])
            seen = attributes.get(owner, args[1])
            if seen is not UNSEEN and callee is getattr:
                return giving(seen)
            return None if owner is args[0] else calling(callee, [owner, *args[1:]], kwargs)
        if (callee is setattr or callee is delattr) and len(args) > 1 and type(args[1]) is str:
            owner = attributes.holder_of(args[0], args[1])
            attributes.set(owner, args[1], args[2] if len(args) > 2 else ABSENT)
            return None if owner is args[0] else calling(callee, [owner, *args[1:]], kwargs)
        if callee is builtins.__build_class__ or (callee is type and len(args) == 3):
            return functools.partial(self._new_class, callee)
        needs_plain = not heap.is_strict or observer.function_name in ("__float__", "__int__", "__index__")
        if not kwargs and (substitute := keeping_symbols(callee, args, takes_tensors=not needs_plain)):
            return substitute
        if len(args) == 1 and not kwargs:
            (only,) = args
            if callee is vars:
                seen = attributes.get(owner := attributes.holder_of(only, "__dict__"), "__dict__")
                return giving(seen) if owner is only else calling(vars, [owner], {})
            if callee is len or callee is bool:
                return giving(heap.length(only, only_truth=callee is bool))
            if callee is type and kind_of(only) is Kind.SYMBOLIC:
                return giving(only.__class__ if is_numpy_float(only) else only.node.pytype)
            if callee is type and heap.is_strict and (cls := attributes.introspection.class_of(only)) is not type(only):
                return giving(cls)
            if callee is id and (only := observer.inputs.original(only)) in self.reads:
                self.reads.require(f"{self.reads.names[id(only)]} is {self.reads.bind(only)}", self.reads.path_of(only))
                return giving(id(only))
        if (callee is isinstance or callee is issubclass) and len(args) == 2 and heap.is_strict:
            self._abstract_classes(args[0] if callee is issubclass else type(args[0]), args[1])
            if args[1] is torch.nn.Buffer:  # which looks for an attribute
                attributes.get(owner := attributes.holder_of(args[0], "_is_buffer"), "_is_buffer")
                return calling(callee, [owner, args[1]], {})
        if callee is torch_compat.is_alias_of and heap.is_strict:
            raise Refusal("asks whether two tensors share their memory")
        if callee is torch.is_inference_mode_enabled and heap.is_strict:  # a trace runs outside that mode
            return giving(observer.tracer.is_for_inference or callee())
        if callee is map and len(args) == 2 and args[0] is type and heap.is_strict:
            return calling(map, [attributes.introspection.class_of, heap.consume(args[1], Depth.ITEMS)], kwargs)
        if callee is torch.Generator:
            return observer.tracer.generators.new
        if callee is globals:
            observer.know_globals()
            return None
        if callee is next and args:
            heap.consume(args[0], Depth.ITEMS)
            return None
        if type(callee) is weakref.ref and callee in self.reads:
            return self.repeated.query(weakref.ref.__call__, callee)
        bound: Any = callee.__self__ if type(callee) is types.BuiltinFunctionType else None
        if heap.is_strict and issubclass(type(bound), type) and issubclass(bound, torch.autograd.Function):
            for name in ("forward", "backward", "setup_context"):
                heap.lookup(bound.__mro__, name)
        return None if callee is id or is_among(callee, natives.LOOK_AT_CLASS) else NotImplemented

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
            return giving(self.attributes.get(owner, rest[0], is_native_call=True))
        if name in ("__setattr__", "__delattr__") and rest:
            return self.attributes.set(owner, rest[0], rest[1] if rest[1:] else ABSENT, is_native_call=True)
        if type(owner) is torch.Generator and owner not in default_generators().values() and name[0] != "_":
            return calling(self.observer.tracer.generators.call_method, [name, *args], kwargs)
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
            self.observer.inputs.used_identity(rest[0])
        return None

    def _known_container(self, method: Any, owner: Any, rest: list[Any]) -> Any:
        heap, name = self.heap, method.__name__
        if rest and is_mapping(owner) and (key := self.observer.inputs.original(rest[0])) is not rest[0]:
            substitute = self._known_container(method, owner, [key, *rest[1:]])
            return substitute or calling(method, [owner, key, *rest[1:]], {})
        if name == "__getitem__" and rest:
            return giving(heap.subscript(owner, rest[0]))
        if name == "__contains__" and rest:
            return heap.contains(owner, rest[0])
        if name in ("__setitem__", "__delitem__") and rest:
            return heap.set_item(owner, rest[0], is_deleted=name == "__delitem__")
        if name == "__len__":
            return giving(heap.length(owner))
        if is_mapping(owner):
            if name in ("get", "setdefault") and rest:
                seen = heap.item(owner, rest[0])
                if name == "setdefault" and not dict.__contains__(owner, rest[0]):
                    heap.set_item(owner, rest[0])
                return giving(seen)
            if name in ("keys", "__iter__"):
                heap.consume(owner, Depth.KEYS)
                return None
            if name == "update" and rest and type(rest[0]) is dict:
                heap.consume(rest[0], Depth.ITEMS)
                for key in rest[0]:
                    heap.set_item(owner, key)
                return NotImplemented if rest[1:] else None
            if name in ("values", "items", "copy") and (copy := heap.consume(owner, Depth.ITEMS, True)) is not owner:
                return calling(method, [copy], {})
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
        return giving(seen)

    def _other_native(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Substitute:
        heap, given = self.heap, (*args, *kwargs.values())
        if kind_of(callee) in (Kind.METHOD, Kind.OPAQUE):
            heap.consume(callee)
        if heap.is_strict and kind_of(callee) is not Kind.METHOD and not natives.is_pure(callee):
            raise Refusal(f"calls {getattr(callee, '__qualname__', callee)}, which may have effects")
        is_torchs = natives.package_of(callee) == "torch"
        if Kind.SYMBOLIC in map(kind_of, given) and not (is_torchs or is_among(callee, _TAKE_SYMBOLIC)):
            if heap.is_strict and all(kind_of(item) in (Kind.VALUE, Kind.SYMBOLIC) for item in given):
                with contextlib.suppress(NotRebuildable, ArithmeticError, ValueError):
                    if natives.package_of(callee) in ("math", "numpy"):
                        return self.repeated.query(callee, *args, changes=True, **kwargs)
            if heap.is_strict:
                args, kwargs = [*map(plain, args)], {name: plain(item) for name, item in kwargs.items()}
                return self._other_native(callee, args, kwargs) or calling(callee, args, kwargs)
        name = getattr(callee, "__name__", "")
        if name in natives.READS_ATTRIBUTES or any(_reads_attributes(item) for item in (callee, *given)):
            return self._consuming(callee, args, kwargs, Depth.ATTRIBUTES, may_copy=False)
        if is_among(callee, natives.LOOK_AT_ITEMS):
            depth = Depth.KEYS if all(map(is_mapping, args)) else Depth.ITEMS
            return self._consuming(callee, args, kwargs, depth, may_copy=True)
        if name in ("__new__", "__init__") and getattr(callee, "__objclass__", None) in (None, object):
            is_wrapping = args and issubclass(type(args[0]), type) and native_base(args[0]) is not object
            return self._consuming(callee, args, kwargs, Depth.ITEMS, may_copy=False) if is_wrapping else None
        return self._consuming(
            callee, args, kwargs, Depth.NESTED, is_torchs or is_among(callee, natives.CHANGE_NOTHING)
        )

    def _consuming(
        self, callee: Any, args: list[Any], kwargs: dict[str, Any], depth: Depth, may_copy: bool
    ) -> Substitute:
        given = [*args, *kwargs.values()]
        passed = [self.heap.consume(item, depth, may_copy) for item in given]
        if all(old is new for old, new in zip(given, passed, strict=True)):
            return None
        return calling(callee, passed[: len(args)], dict(zip(kwargs, passed[len(args) :], strict=True)))


def _reads_attributes(value: Any) -> bool:
    is_format = type(value) is str and "{" in value and "." in value.partition("{")[2]
    return is_format or is_among(value, natives.BY_NAME) or type(value) in natives.READ_ATTRIBUTES


def _unguarded_lookup(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), ABSENT)
