"""Registers the operators of built libraries, all or none, in place of the ones that they supersede."""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Collection
from types import ModuleType

import torch

from foregrad import torch_compat
from foregrad.errors import ForegradError
from foregrad.native import units
from foregrad.toolkit import boxed, c_autograd, c_meta
from foregrad.torch_compat import registry


class _COperator:
    def __init__(self, kernel: boxed.Kernel, namespace: str, origin: object, siblings: Collection[str]) -> None:
        self.kernel, self.namespace, self.origin = kernel, namespace, origin
        self.names = {f"{namespace}::{kernel.name}"}
        self.derivatives = c_autograd.Derivatives(kernel, namespace, siblings) if kernel.derivatives else None

    def register(self) -> None:
        kernel = self.kernel
        if self.names & registry.defined_operators(self.namespace):
            raise kernel.error(f"{self.namespace}::{kernel.name} is already defined, and not by a C or C++ source.")
        with contextlib.ExitStack() as undo:
            library = registry.library_at(self.namespace, kernel.file, kernel.line)
            undo.callback(registry.withdraw_library, library)
            undo.callback(kernel.withdraw)
            try:
                library.define(kernel.text)
            except (RuntimeError, ValueError) as error:
                raise kernel.error(f"torch refuses the schema. {error}") from None
            registry.refresh_operators(self.names)
            op = torch_compat.operator_qualified(f"{self.namespace}::{kernel.name}")
            kernel.register(self.namespace)
            library.impl(kernel.name, c_meta.meta_kernel(op, kernel), "Meta")
            if self.derivatives:
                autograd = c_autograd.differentiating_kernel(op, self.derivatives)
                library.impl(kernel.name, autograd, "Autograd", with_keyset=True)
            elif kernel.written and (not kernel.schema.returns or kernel.homes != kernel.written or kernel.homes[1:]):
                library.impl(kernel.name, c_autograd.refusing_kernel(op), "Autograd", with_keyset=True)
            else:
                kernel.forbid_derivatives(self.namespace)
            self.withdraw = undo.pop_all().close


class CppLibrary:
    """See native/c/operators/deferred.hpp. Its operators' names are known only once it has been registered."""

    def __init__(self, binary: bytes, origin: object) -> None:
        self.library, self.origin = units.load(binary), origin
        self.library.fg_register.restype = self.library.fg_namespace.restype = ctypes.c_char_p
        found = itertools.takewhile(bool, map(self.library.fg_namespace, itertools.count()))
        self.namespaces = [name.decode() for name in dict.fromkeys(found)]  # those that it defines operators in
        self.names: set[str] = set()

    def module(self, name: str) -> ModuleType | None:
        """Its PYBIND11_MODULE. The file is gone, but the dynamic linker still knows the library by that path."""
        if not hasattr(self.library, f"PyInit_{name}"):
            return None
        loader = importlib.machinery.ExtensionFileLoader(name, self.library._name)
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=loader.path))
        loader.exec_module(module)
        return module

    def _defined(self) -> set[str]:
        return {name for namespace in self.namespaces for name in registry.defined_operators(namespace)}

    def register(self) -> None:
        before = self._defined()
        if reason := self.library.fg_register():
            raise ForegradError(f"The C++ operators cannot be registered: {reason.decode(errors='replace')}")
        self.names = self._defined() - before

    def withdraw(self) -> None:
        self.library.fg_withdraw()


_Entry = _COperator | CppLibrary
_entries: dict[str, list[_Entry]] = defaultdict(list)
_retired: list[_Entry] = []  # another thread may still be running one
_keepers: dict[str, torch.library.Library] = {}
_lock = threading.Lock()


def register(namespace: str, origin: object, *, c: tuple[units.Unit, bytes] | None, cpp: CppLibrary | None) -> None:
    """`origin` tells which files the libraries came from, or is None."""
    with _lock:
        new = checked_operators(*c, namespace, origin, may_be_empty=bool(cpp)) if c else []
        if cpp:
            new.append(cpp)
            _learn_names(new[-1], _entries[namespace])
        old = [e for e in _entries[namespace] if (origin and e.origin == origin) or _packets([e]) & _packets(new)]
        _swap(old, new)
        _entries[namespace] = [entry for entry in _entries[namespace] if entry not in old] + new
        _retired.extend(old)
        for entry in _entries[namespace]:
            if isinstance(entry, _COperator):
                registry.call_directly(namespace, entry.kernel.schema.name)


def checked_operators(
    unit: units.Unit, binary: bytes, namespace: str, origin: object, may_be_empty: bool = False
) -> list[_Entry]:
    """Those of a C library, not yet registered."""
    if not (kernels := boxed.kernels_in(binary, unit)) and not may_be_empty:
        raise ForegradError("The source defines no operator. Use FG_OPERATOR, or TORCH_LIBRARY in C++.")
    counts = Counter(kernel.name for kernel in kernels)
    if twice := [kernel for kernel in kernels if counts[kernel.name] > 1]:
        raise twice[-1].error(f"{twice[-1].name} is defined twice. Give one an overload name, as in `f.out`.")
    siblings = {kernel.schema.name for kernel in kernels}
    return [_COperator(kernel, namespace, origin, siblings) for kernel in kernels]


def _learn_names(entry: _Entry, present: list[_Entry]) -> None:
    """It registers the entry while those that it may clash with are withdrawn."""
    if present:
        _swap(present, [entry])
        _swap([entry], present)


def _swap(old: list[_Entry], new: list[_Entry]) -> None:
    with contextlib.ExitStack() as undo:
        undo.callback(_refresh, [*old, *new])
        for entry in reversed(old):
            for name in entry.names:
                _keep_entry(name)
            entry.withdraw()
            undo.callback(entry.register)
        for entry in new:
            entry.register()
            undo.callback(entry.withdraw)
        undo.pop_all()
    _refresh([*old, *new])


def _keep_entry(name: str) -> None:
    """Python may still hold the old operator, which points into the dispatcher's table. A kernel for a key that
    nothing uses keeps that entry alive, so the old object calls the new operator, or raises if there is none."""
    if name not in _keepers:
        _keepers[name] = torch.library.Library(name.partition("::")[0], "IMPL")
        _keepers[name].impl(name, torch.library.fallthrough_kernel, "FPGA")


def _packets(entries: list[_Entry]) -> set[str]:
    return {name.partition(".")[0] for entry in entries for name in entry.names}


def _refresh(entries: list[_Entry]) -> None:
    registry.refresh_operators(_packets(entries))
