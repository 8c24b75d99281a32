"""Sorts Python objects by what there is to guard of them.

Only `type` is asked here, never `isinstance`: that can run an object's own code, and symbolic numbers lie to it.
"""

import array
import collections
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from foregrad.ir.sizes import exact_repr
from foregrad.symbolic import SYMBOLIC

Result = TypeVar("Result")
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "absent"})()


class Kind(enum.Enum):
    VALUE = enum.auto()  # immutable, and compared by content
    FIXED = enum.auto()  # compared by identity: a class, a module, a native function, or one of torch's own objects
    SYMBOLIC = enum.auto()
    TENSOR = enum.auto()
    FUNCTION = enum.auto()
    METHOD = enum.auto()  # a bound one, or a partial application
    CELL = enum.auto()
    CONTAINER = enum.auto()
    BUFFER = enum.auto()
    OBJECT = enum.auto()  # all that it holds is in its attributes
    OPAQUE = enum.auto()  # native, with state that cannot be seen: a file, an iterator, a random number generator


CONTAINERS = (collections.OrderedDict, dict, list, tuple, set, collections.deque, types.MappingProxyType)
NATIVE_METHODS = (types.BuiltinMethodType, *types.BuiltinMethodType.__subclasses__(), types.MethodWrapperType)
UNBOUND_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_INEXACT = (float, complex, np.inexact, decimal.Decimal)
_VALUES = (
    *_INEXACT,
    *(type(None), int, str, bytes, range, slice, frozenset, type(...), type(NotImplemented), fractions.Fraction),
    *(np.number, np.bool_, np.dtype, re.Pattern, pathlib.PurePath, datetime.date, datetime.timedelta),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, types.GenericAlias, types.UnionType),
)
_FIXED = (
    *(type, types.ModuleType, types.CodeType, enum.Enum, np.ufunc, type(ABSENT), *UNBOUND_METHODS),
    *(property, staticmethod, classmethod, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.ClassMethodDescriptorType, torch.finfo, torch.iinfo),
    type(vars(collections.namedtuple("Named", "field"))["field"]),
)
_BY_BASE = (
    (_FIXED, Kind.FIXED),
    (_VALUES, Kind.VALUE),
    (SYMBOLIC, Kind.SYMBOLIC),
    ((torch.Tensor,), Kind.TENSOR),
    ((types.FunctionType,), Kind.FUNCTION),
    ((types.MethodType, functools.partial, *NATIVE_METHODS), Kind.METHOD),
    ((types.CellType,), Kind.CELL),
    (CONTAINERS, Kind.CONTAINER),
    ((np.ndarray, bytearray, array.array), Kind.BUFFER),
    ((torch.nn.Module, types.SimpleNamespace, threading.local, BaseException), Kind.OBJECT),
)
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9


def kind_of(value: Any) -> Kind:
    cls = type(value)
    if cls is tuple and all(type(item) in (int, bool, str, type(None)) for item in value):
        return Kind.VALUE  # a shape or the like. One with floats is a container, since they may vary
    if cls is types.BuiltinFunctionType and not is_bound(value):
        return Kind.FIXED
    return _kind_of_instances.results.get(id(cls)) or _kind_of_instances(cls)  # a trace asks at every instruction


class _ByClass(Generic[Result]):
    """A function's cache that keeps no class alive, nor so what its methods have closed over."""

    def __init__(self, function: Callable[[type], Result]) -> None:
        self.function, self.results = function, dict[int, Result]()

    def __call__(self, cls: type) -> Result:
        if id(cls) not in self.results:
            self.results[id(cls)] = self.function(cls)
            weakref.finalize(cls, self.results.pop, id(cls), None).atexit = False
        return self.results[id(cls)]


@_ByClass
def _kind_of_instances(cls: type) -> Kind:
    ancestors = set(cls.__mro__)  # `issubclass` with an abstract class crashes on a type that CPython has not readied
    if kind := next((kind for bases, kind in _BY_BASE if not ancestors.isdisjoint(bases)), None):
        return Kind.FIXED if kind is Kind.VALUE and takes_attributes(cls) else kind
    is_plain, module = native_base(cls) is object, str(cls.__module__)
    if module.startswith(("torch._", "torch.backends", "foregrad.", "typing")):
        return Kind.FIXED
    if is_plain:
        return Kind.OBJECT
    base = native_base(cls).__module__  # all of pybind11's classes have the same
    modules = [str(ancestor.__module__) for ancestor in ancestors] if base.startswith("pybind11") else [base]
    return Kind.FIXED if any(name.partition(".")[0] in ("torch", "functorch") for name in modules) else Kind.OPAQUE


@_ByClass
def takes_attributes(cls: type) -> bool:
    """Whether it is a user's own kind of enum or value, whose instances can hold more than what they stand for."""
    package = str(cls.__module__).partition(".")[0]
    is_users = package not in sys.stdlib_module_names and package not in ("torch", "numpy", "foregrad")
    return is_users and bool(cls.__dictoffset__) and not {type, types.ModuleType} & {*cls.__mro__}


def is_bound(native: Any) -> bool:
    """Whether a native function is a method of an object that may have state."""
    owner = type(native.__self__)
    return not (
        issubclass(owner, type | types.ModuleType | type(None)) or owner.__name__.startswith(("PyCa", "pybind"))
    )


def is_immutable(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE)


def native_base(cls: type) -> Any:
    """The nearest class that is not written in Python."""
    base: Any = cls
    while not (is_immutable(base) or type(vars(base).get("__new__")) is types.BuiltinFunctionType):
        base = base.__base__
    return base


@_ByClass
def container_base(cls: type) -> Any:
    """Whose methods show what a container really holds, whatever its own class overrides."""
    return next(base for base in CONTAINERS if issubclass(cls, base))


def is_mapping(container: Any) -> bool:
    return issubclass(type(container), dict | types.MappingProxyType)


def items_of(container: Any) -> list[tuple[Any, Any]]:
    """Each key or position, with what is there."""
    base = container_base(type(container))
    return [*base.items(container)] if is_mapping(container) else [*enumerate(base.__iter__(container))]


def is_native(attribute: Any) -> bool:
    """Of what was found on a class."""
    return type(attribute) in (*UNBOUND_METHODS, types.BuiltinFunctionType, types.ClassMethodDescriptorType)


def same(first: Any, second: Any) -> bool:
    """Whether no program could tell them apart, short of asking for a value's identity."""
    if first is second:
        return True
    if (cls := type(first)) is not type(second):
        return False
    if cls is tuple:
        return len(first) == len(second) and all(map(same, first, second))
    if issubclass(cls, _INEXACT):
        return exact_repr(first) == exact_repr(second)
    return _kind_of_instances(cls) is Kind.VALUE and bool(first == second)
