"""What native functions do besides giving a result. One that is not known here is taken to have effects."""

import copyreg
import functools
import gc
import logging
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from typing import Any

import numpy as np
import torch

from foregrad.state.kinds import Kind, kind_of, native_base

# Their functions look only at their arguments, and change nothing else. What torch's do is the tracer's concern.
_PURE_PACKAGES = frozenset(
    {"builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "contextvars", "abc", "typing"}
    | {"types", "weakref", "re", "sre", "string", "struct", "json", "heapq", "bisect", "decimal", "array", "binascii"}
    | {"hashlib", "zlib", "codecs", "unicodedata", "statistics", "warnings", "datetime", "numpy", "scipy", "torch"}
    | {"pybind11_builtins", "foregrad", "thread", "io", "asyncio"}
)
_PURE_FUNCTIONS = frozenset(
    {sys._getframe, sys.exc_info, sys.intern, sys.getsizeof, sys.is_finalizing, sys.getrecursionlimit, sys.audit}
    | {os.fspath, gc.isenabled, gc.collect}
)
_IMPURE_NAMES = frozenset(
    {"open", "open_code", "FileIO", "input", "print", "breakpoint", "next", "now", "utcnow", "today"}
    | {"fromfile", "tofile", "dump", "start_new_thread", "start_joinable_thread", "interrupt_main"}
)
# Callable objects, and others, with nothing to them that can change.
_STATELESS = (operator.attrgetter, operator.itemgetter, operator.methodcaller, type(np.mean), type(np.random.seed))

# They only look, so a guard can call them too.
QUERIES = frozenset(
    {os.getpid, os.getcwd, os.cpu_count, threading.get_ident, torch.get_num_threads}
    | {logging.getLogger, logging.Logger.isEnabledFor}
)
# They make a tensor of an array, which for all but the first may share its memory.
FROM_ARRAYS = frozenset(
    {torch.tensor, torch.from_numpy, torch.as_tensor, torch.asarray, torch.Tensor}
    | {getattr(torch, f"{name}Tensor") for name in ("Float", "Double", "Long", "Int", "Byte", "Bool")}
)
# torch's Python is trusted, apart from these.
HAVE_EFFECTS = frozenset({torch.save, torch.load, torch.jit.save, torch.jit.load, torch.set_printoptions})
CACHED: Any = type(functools.cache(int))
CLOCKS = frozenset(
    getattr(time, name + unit) for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")
)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
MAKES_RANDOM = frozenset({*GENERATORS, np.random.default_rng, np.random.seed, os.urandom})

READ_ATTRIBUTES = (operator.attrgetter, operator.methodcaller)  # by their classes
READS_ATTRIBUTES = frozenset({"__reduce_ex__", "__reduce__", "__getstate__", "__dir__", "dir", "format_map", "getattr"})
BY_NAME = frozenset({getattr, hasattr, setattr, delattr, vars})
LOOK_AT_CLASS = frozenset({isinstance, issubclass, callable, type, super, locals, weakref.ref, copyreg.constructor})
LOOK_AT_ITEMS = frozenset({iter, list, tuple, zip, enumerate, reversed, set, frozenset})
CHANGE_NOTHING = LOOK_AT_ITEMS | {sum, min, max, any, all, sorted, map, filter, dict}


def is_among(callee: Any, functions: Any) -> bool:
    """A callable object may have a hash of its own, or none."""
    is_hashable = kind_of(callee) in (Kind.FIXED, Kind.FUNCTION, Kind.OPAQUE) and type(callee).__hash__ is not None
    return is_hashable and not issubclass(type(callee), weakref.ref) and callee in functions


def package_of(native: Any) -> str:
    if (owner := getattr(native, "__objclass__", None)) is not None:
        module = owner.__module__
    elif issubclass(type(native), type):
        module = native_base(native).__module__
    elif type(native) is types.BuiltinFunctionType and not native.__module__:
        bound: Any = native.__self__
        module = native_base(bound if issubclass(type(bound), type) else type(bound)).__module__
    else:
        module = getattr(native, "__module__", None) or type(native).__module__
    return "" if module.startswith("numpy.random") else module.partition(".")[0].lstrip("_")


def is_pure(native: Any) -> bool:
    if type(native) is types.BuiltinFunctionType and native in _PURE_FUNCTIONS:
        return True
    package = package_of(native)
    return package == "torch" or (package in _PURE_PACKAGES and getattr(native, "__name__", "") not in _IMPURE_NAMES)


def is_stateless(opaque: Any) -> bool:
    return issubclass(type(opaque), _STATELESS) and is_pure(opaque)


def is_plain_iterator(iterator: Any) -> bool:
    """Whether it is native all the way down, so that advancing it runs no code of the user's."""
    cls = type(iterator)
    if cls.__module__ not in ("builtins", "itertools", "_collections") or cls is types.GeneratorType:
        return False
    parts = gc.get_referents(iterator)
    parts += [source for part in parts if type(part) is tuple and cls in (zip, map) for source in part]
    inner = (
        part for part in parts if kind_of(part) not in (Kind.VALUE, Kind.CONTAINER, Kind.BUFFER) and part is not cls
    )
    return hasattr(cls, "__next__") and all(map(is_plain_iterator, inner))
