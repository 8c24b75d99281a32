"""The Python state around a directly traced function: the modules that it calls, and where it finds its tensors."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from foregrad import torch_private
from foregrad.capture.inputs import is_traced
from foregrad.errors import Unsupported
from foregrad.runtime import trees

_ABSENT = object()


class _Cell:
    """A closure cell, as a table with one entry."""

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def get(self, key: str, default: Any = None) -> Any:
        with contextlib.suppress(ValueError):
            return self.cell.cell_contents
        return default

    def __setitem__(self, key: str, value: Any) -> None:
        self.cell.cell_contents = value

    def __delitem__(self, key: str) -> None:
        del self.cell.cell_contents


class Slot(NamedTuple):
    table: Any
    key: str

    @property
    def identity(self) -> tuple[int, str]:
        """Equal for two slots that are the same place."""
        is_own = not self.key and isinstance(self.table, dict)  # made for a tensor whose place is unknown
        return id(self.table[""] if is_own else getattr(self.table, "cell", self.table)), self.key


class State:
    """Records while a function is traced. Afterwards it guards, and fetches each call's tensors."""

    def __init__(self) -> None:
        self.modules: dict[int, nn.Module] = {}
        self.before: list[tuple[Slot, Any]] = []
        self.tables: list[tuple[dict[str, Any], set[str]]] = []  # with the keys that each had
        self.pinned: list[tuple[Slot, nn.Module]] = []
        self.sources: list[Slot] = []
        self.assigned: list[Slot] = []
        self.structure = list(torch_private.GLOBAL_HOOK_TABLES)
        self.expected: Any = None

    @contextlib.contextmanager
    def watching(self, roots: Iterable[Any]) -> Iterator[None]:
        thread = threading.get_ident()
        for root in roots:
            self._watch(root)
        hook = nn.modules.module.register_module_forward_pre_hook
        with hook(lambda module, args: self._watch(module) if threading.get_ident() == thread else None):
            yield

    def _watch(self, item: Any) -> None:
        if isinstance(item, nn.Module):
            for module in item.modules() if id(item) not in self.modules else ():
                if id(module) not in self.modules:
                    self._watch_module(module)
        elif isinstance(item, functools.partial):
            for part in (item.func, *item.args, *item.keywords.values()):
                self._watch(part)
        elif hasattr(item, "__func__"):
            self._watch(item.__self__)
            self._watch(item.__func__)
        elif isinstance(item, FunctionType):
            slots = [Slot(_Cell(cell), "") for cell in item.__closure__ or ()]
            slots += [Slot(item.__globals__, name) for name in item.__code__.co_names if name in item.__globals__]
            for slot in slots:
                self.before.append((slot, value := slot.table.get(slot.key, _ABSENT)))
                if isinstance(value, nn.Module):
                    self.pinned.append((slot, value))
                    self._watch(value)

    def _watch_module(self, module: nn.Module) -> None:
        self.modules[id(module)] = module
        self.structure += [torch_private.child_table(module), *torch_private.hook_tables(module)]
        for table in torch_private.tensor_tables(module):
            self.tables.append((table, set(table)))
            self.before += [(Slot(table, key), value) for key, value in table.items()]

    def _changes(self) -> list[tuple[Slot, Any]]:
        """Each slot that the function assigned, with what it held before."""
        added = [(Slot(table, key), _ABSENT) for table, keys in self.tables for key in table if key not in keys]
        return [(slot, old) for slot, old in (*self.before, *added) if slot.table.get(slot.key, _ABSENT) is not old]

    def take_assignments(self) -> list[Tensor]:
        """The tensors that the function stored. They become extra results, which each call stores in turn."""
        stored, self.assigned = [], []
        for slot, old in self._changes():
            tensors: list[Tensor] = []
            trees.flatten(new := slot.table.get(slot.key), tensors)
            if isinstance(new, Tensor):
                self.assigned.append(slot)
                stored.append(new)
                _put(slot, old)
            elif any(is_traced(tensor) for tensor in tensors):
                raise Unsupported(f"The function stores a container of tensors in {slot.key or 'its closure'}.")
        return stored

    def undo(self) -> None:
        for slot, old in self._changes():
            _put(slot, old)

    def locate(self, reached: Iterable[Tensor]) -> list[Tensor]:
        """Notes every place where one of these tensors may have been found, and gives the tensor for each place."""
        slots: dict[int, list[Slot]] = {}
        for slot, value in self.before:
            if isinstance(value, Tensor):
                slots.setdefault(id(value), []).append(slot)
        self.sources = [slot for real in reached for slot in slots.get(id(real)) or [Slot({"": real}, "")]]
        return self.current()

    def current(self) -> list[Any]:
        return [table.get(key) for table, key in self.sources]

    def settle(self) -> None:
        self.before, self.tables = [], []
        self.expected = self._fingerprint()

    @staticmethod
    def restored(
        modules: Sequence[tuple[nn.Module, bool]], sources: list[Slot], assigned: Sequence[tuple[Slot, bool]]
    ) -> "State":
        """From what `flags` and `assignments` gave."""
        state = State()
        for module, _ in modules:
            state._watch_module(module)
        state.sources, state.assigned = sources, [slot for slot, _ in assigned]
        state.settle()
        state.expected = ([flag for _, flag in modules], *state.expected[1:3], [held for _, held in assigned])
        return state

    def flags(self) -> list[tuple[nn.Module, bool]]:
        """Each module, and the training flag that it must have."""
        return [*zip(self.modules.values(), self.expected[0], strict=True)]

    def assignments(self) -> list[tuple[Slot, bool]]:
        """Each slot that a call assigns, and whether it must hold a tensor before."""
        return [*zip(self.assigned, self.expected[3], strict=True)]

    @property
    def is_current(self) -> bool:
        """Its modules still have the children and hooks that it was traced with."""
        return self._fingerprint()[1:3] == self.expected[1:3]

    def _fingerprint(self) -> Any:
        return (
            [module.training for module in self.modules.values()],
            [[*table.items()] if table else None for table in self.structure],
            [slot.table.get(slot.key) is module for slot, module in self.pinned],
            [isinstance(slot.table.get(slot.key), Tensor) for slot in self.assigned],
        )

    def fetch(self) -> list[Tensor] | None:
        """The tensors as they are now, or None if something that the trace assumed has changed."""
        tensors = self.current()
        is_valid = self._fingerprint() == self.expected and all(isinstance(tensor, Tensor) for tensor in tensors)
        return tensors if is_valid else None

    def objection(self) -> str:
        """Why `fetch` gives None."""
        flipped = (type(module).__name__ for module, flag in self.flags() if module.training != flag)
        if name := next(flipped, None):
            return f"a {name} changed between train() and eval()"
        return "a module's attribute is another kind of thing" if self.is_current else "a module or a hook changed"

    def after(self, compiled: Callable[[list[Tensor]], list[Tensor]]) -> Callable[[list[Tensor]], list[Tensor]]:
        def storing(tensors: list[Tensor]) -> list[Tensor]:
            results = compiled(tensors)
            for slot in reversed(self.assigned):
                _put(slot, results.pop())
            return results

        return storing if self.assigned else compiled


def _put(slot: Slot, value: Any) -> None:
    if value is _ABSENT:
        del slot.table[slot.key]
    else:
        slot.table[slot.key] = value
