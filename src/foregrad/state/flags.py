"""torch's own flags, such as `torch.backends.cudnn.benchmark`. They live in native code, behind getters and setters."""

import contextlib
from collections.abc import Hashable
from typing import Any

from foregrad.state.heap import Heap
from foregrad.state.kinds import Kind, kind_of, same
from foregrad.torch_compat.accessors import getter_for, is_getter


class Flags:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.seen: set[Hashable] = set()
        self.written: dict[Hashable, tuple[Any, Any, list[Any], Any]] = {}  # getter, setter, arguments, first value

    def on_call(self, callee: Any, args: list[Any]) -> None:
        getter = getter_for(callee)
        if not (getter or is_getter(callee)) or any(kind_of(item) is not Kind.VALUE for item in args):
            return
        with contextlib.suppress(TypeError, RuntimeError):  # the two were no pair after all, or the call itself raises
            if getter:
                self.written.setdefault((getter, *args[:-1]), (getter, callee, args[:-1], getter(*args[:-1])))
            self._guard(getter or callee, args[:-1] if getter else args)

    def _guard(self, getter: Any, args: list[Any]) -> None:
        if (
            (getter, *args) not in self.seen
            and is_getter(getter)
            and not self.heap.witness
            and kind_of(value := getter(*args)) is Kind.VALUE
        ):
            self.seen.add((getter, *args))
            reads = self.heap.reads
            call = f"{reads.bind(getter)}({', '.join(map(reads.bind, args))})"
            reads.require(f"{call} == {reads.bind(value)}", f"torch's flag {_name(getter)}")

    def undo(self) -> str | None:
        """Gives the name of one that was left changed."""
        changed = None
        for getter, setter, args, first in reversed(self.written.values()):
            if not same(getter(*args), first):
                setter(*args, first)
                changed = _name(getter)
        self.written.clear()
        return changed


def _name(getter: Any) -> str:
    return getter.__name__.lstrip("_").partition("_")[2]
