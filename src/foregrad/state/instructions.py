"""What each of Python's instructions does to Python state. Those that are not in the table only move references."""

from __future__ import annotations

import builtins
import collections
import dis
import functools
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from foregrad.state import frames
from foregrad.state.frames import Instruction, Slots
from foregrad.state.heap import UNSEEN, Depth
from foregrad.state.kinds import ABSENT, Kind, is_mapping, is_native, kind_of
from foregrad.state.places import ITEM, Place
from foregrad.state.reads import cell_place, plain

if TYPE_CHECKING:
    from foregrad.state.observer import Observer

_OPERATORS = [sign for _, sign in dis._nb_ops]  # type: ignore[attr-defined]
_DONE_WITHOUT = {"==": ("__eq__", "__ne__"), "+=": ("__iadd__",), "-=": ("__isub__",), "*=": ("__imul__",)}


class Activation:
    """One frame, while it runs."""

    def __init__(self, observer: Observer, frame: types.FrameType, is_strict: bool) -> None:
        self.observer, self.heap, self.is_strict = observer, observer.heap, is_strict
        self.slots, self.globals, self.builtins = Slots(frame), frame.f_globals, frame.f_builtins
        self.result: tuple[int, Any] | None = None  # a slot, and what to put there once the instruction has run
        self.is_in_native_call = False

    def give(self, slot: int, seen: Any) -> None:
        if seen is not UNSEEN:
            self.result = slot, seen

    def replaced(self, slot: int, change: Callable[[Any], Any]) -> Any:
        if (new := change(old := self.slots[slot])) is not old:
            self.slots[slot] = new
        return new

    def holder(self, slot: int, name: str) -> Any:
        return self.replaced(slot, lambda owner: self.observer.holder_of(owner, name))

    def key(self, slot: int, container: Any) -> Any:
        if container not in self.heap.reads:
            if is_mapping(container) or type(container) is set:
                self.observer.used_identity(self.slots[slot])
                return self.replaced(slot, plain)
            return self.slots[slot]
        return self.replaced(slot, lambda key: self.observer.original(plain(key)))

    def load_global(self, own: Instruction) -> None:
        if self.is_strict:
            self.observer.know_globals(self.globals)
            seen = self.heap.read(Place(ITEM, self.globals, own.argument))
            if own.argument not in self.globals and own.argument not in _BUILT_IN:
                self.heap.reads.constant(self.builtins, "builtins.")
                seen = self.heap.read(Place(ITEM, self.builtins, own.argument))
            self._give_variable(own, seen)

    def _give_variable(self, own: Instruction, seen: Any) -> None:
        if own.name in ("LOAD_GLOBAL", "LOAD_DEREF"):
            self.give(frames.result_slot(own), seen)
        else:  # a class body may have a variable of its own under that name
            plain(seen)

    def store_global(self, own: Instruction) -> None:
        if self.is_strict:
            self.observer.know_globals(self.globals)
            self.heap.set_item(self.globals, own.argument, is_deleted=own.name == "DELETE_GLOBAL")

    def _cell(self, own: Instruction) -> Place | None:
        if self.is_strict:
            self.heap.reads.constant(self.slots[own.number], "")
        return cell_place(cell) if (cell := self.slots[own.number]) in self.heap.reads else None

    def load_cell(self, own: Instruction) -> None:
        if place := self._cell(own):
            seen = self.heap.read(place, own.argument)
            self._give_variable(own, seen)

    def store_cell(self, own: Instruction) -> None:
        if place := self._cell(own):
            self.heap.write(place)

    def make_cell(self, own: Instruction) -> None:
        self.result = own.number, NEW_CELL

    def load_attribute(self, own: Instruction) -> None:
        seen = self.heap.attribute(self.holder(own.top - 1, own.argument), own.argument)
        self.give(frames.result_slot(own), seen)

    def load_from_super(self, own: Instruction) -> None:
        function, cls, owner = (self.slots[own.top - below] for below in (3, 2, 1))
        if function is super:
            self.give(frames.result_slot(own), self.heap.attribute(super(cls, owner), own.argument))

    def store_attribute(self, own: Instruction) -> None:
        value = self.slots[own.top - 2] if own.name == "STORE_ATTR" else ABSENT
        self.heap.set_attribute(self.holder(own.top - 1, own.argument), own.argument, value)

    def _is_followed(self, container: Any, method: str) -> bool:
        """Whether it is known, and its class leaves this operation to native code."""
        if container not in self.heap.reads or kind_of(container) in (Kind.TENSOR, Kind.FIXED):
            return False
        return is_native(self.heap.lookup(type(container).__mro__, method))

    def load_item(self, own: Instruction) -> None:
        if self._is_followed(container := self.slots[own.top - 2], "__getitem__"):
            self.give(own.top - 2, self.heap.subscript(container, self.key(own.top - 1, container)))
        else:
            self.heap.consume(self.key(own.top - 1, container) if container not in self.heap.reads else None)

    def store_item(self, own: Instruction) -> None:
        is_deleted, container = own.name == "DELETE_SUBSCR", self.slots[own.top - 2]
        if self._is_followed(container, "__delitem__" if is_deleted else "__setitem__"):
            self.heap.set_item(container, self.key(own.top - 1, container), is_deleted)
        elif kind_of(container) is not Kind.OBJECT:
            self.heap.consume(self.key(own.top - 1, container))
        is_kept = kind_of(container) in (Kind.CONTAINER, Kind.OBJECT) and type(self.slots[own.top - 1]) is not slice
        if not (is_deleted or is_kept):
            self.heap.consume(self.slots[own.top - 3])

    def contains(self, own: Instruction) -> None:
        container = self.slots[own.top - 1]
        if kind_of(container) is not Kind.OBJECT:
            self.observer.used_identity(self.slots[own.top - 2])
            self.heap.contains(container, self.key(own.top - 2, container))

    def compare_identities(self, own: Instruction) -> None:
        first, second = self.slots[own.top - 2], self.slots[own.top - 1]
        if first is not second and kind_of(first) is kind_of(second) is not Kind.VALUE:
            first, second = (self.replaced(own.top - below, self.observer.original) for below in (2, 1))
            self.heap.compare_identities(first, second)

    def test_truth(self, own: Instruction) -> None:
        self.heap.length(self.slots[own.top - 1], only_truth=True)

    def measure(self, own: Instruction) -> None:
        plain(self.heap.length(self.slots[own.top - 1]))

    def iterate(self, own: Instruction) -> None:
        depth = Depth.KEYS if is_mapping(self.slots[own.top - 1]) else Depth.ITEMS
        self.replaced(own.top - 1, lambda value: self.heap.consume(value, depth, may_copy=True))

    def merge(self, own: Instruction) -> None:
        self.replaced(own.top - 1, lambda value: self.heap.consume(value, Depth.ITEMS, may_copy=True))

    def binary(self, own: Instruction) -> None:
        sign = _OPERATORS[own.number] if own.name == "BINARY_OP" else "=="
        left, right = self.slots[own.top - 2], self.slots[own.top - 1]
        if sign == "[]":
            return self.load_item(own)
        is_sequence = issubclass(type(left), list | collections.deque) and type(right) in (list, tuple)
        if sign == "+=" and is_sequence and left in self.heap.reads and right not in self.heap.reads:
            return self.heap.append(left, [*right])
        if sign == "==" and kind_of(left) is kind_of(right) is Kind.OBJECT:
            self.observer.used_identity(left)
            self.observer.used_identity(right)
        self.heap.special_methods(left, *_DONE_WITHOUT.get(sign, ()))
        self.heap.special_methods(right, *_DONE_WITHOUT.get(sign, ()))
        if self._may_raise(sign.removesuffix("="), left, right):
            left, right = self.replaced(own.top - 2, plain), self.replaced(own.top - 1, plain)
        is_joined = sign in ("+", "+=", "*") and kind_of(left) is Kind.CONTAINER
        is_namespace = types.SimpleNamespace in (type(left), type(right))
        for slot in (own.top - 2, own.top - 1):
            value = self.replaced(slot, plain) if type(left) is str else self.slots[slot]
            self.heap.consume(value, Depth.ATTRIBUTES if is_namespace else Depth.ITEMS if is_joined else Depth.NESTED)
        return None

    def _may_raise(self, sign: str, left: Any, right: Any) -> bool:
        """Or leave the real numbers. Asking this of a number that varies makes the answer a condition."""
        numbers = [item for item in (left, right) if kind_of(item) is Kind.SYMBOLIC]
        if not (
            numbers and all(type(item) in (int, float) or kind_of(item) is Kind.SYMBOLIC for item in (left, right))
        ):
            return False
        if sign == "**" and not (type(right) is int and right >= 0):
            return all(map(self.heap.reads.formula, numbers)) and not left > 0
        return sign in ("/", "//", "%") and right is numbers[-1] and bool(self.heap.reads.formula(right) and right == 0)

    def import_module(self, own: Instruction) -> None:
        level, names = self.slots[own.top - 2], self.slots[own.top - 1]
        if self.is_strict and not level and own.argument in sys.modules:
            self.heap.reads.constant(sys.modules, "sys.modules")
            self.heap.read(Place(ITEM, sys.modules, own.argument if names else own.argument.partition(".")[0]))

    def format(self, own: Instruction) -> None:
        has_spec = own.name == "FORMAT_WITH_SPEC" or (own.name == "FORMAT_VALUE" and own.number & 4)
        value = self.replaced(own.top - 1 - bool(has_spec), plain)
        self.heap.consume(value, Depth.ATTRIBUTES if type(value) is types.SimpleNamespace else Depth.NESTED)

    def consume(self, own: Instruction, count: int, depth: Depth) -> None:
        for slot in range(own.top - count, own.top):
            self.heap.consume(self.slots[slot], depth)

    def match_class(self, own: Instruction) -> None:
        subject, cls, names = (self.slots[own.top - below] for below in (3, 2, 1))
        self.heap.questions.on_class_of(subject)
        for name in (*getattr(cls, "__match_args__", ())[: own.number], *names):
            plain(self.heap.attribute(subject, name))

    def call(self, own: Instruction) -> None:
        slot, callee, args, kwargs = frames.call_at(self.slots, own)
        if own.name == "CALL_FUNCTION_EX":
            unpacked = next(slot for slot in (own.top - 2, own.top - 1) if self.slots[slot] is args)
            args = self.replaced(unpacked, lambda value: self.heap.consume(value, Depth.ITEMS, may_copy=True))
        substitute, self.is_in_native_call = self.observer.calls.on_call(callee, args, kwargs)
        if substitute:
            self.slots[slot] = substitute


NEW_CELL: Any = object()  # as a result, it asks that the slot's cell be noted as the function's own
_BUILT_IN = frozenset(vars(builtins))


def _consuming(count: int, depth: Depth) -> Callable[[Activation, Instruction], None]:
    return functools.partial(Activation.consume, count=count, depth=depth)


_HANDLERS: dict[str, Callable[[Activation, Instruction], None]] = {
    "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS": Activation.load_global,
    "STORE_GLOBAL DELETE_GLOBAL": Activation.store_global,
    "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF": Activation.load_cell,
    "STORE_DEREF DELETE_DEREF": Activation.store_cell,
    "MAKE_CELL": Activation.make_cell,
    "LOAD_ATTR LOAD_METHOD IMPORT_FROM": Activation.load_attribute,
    "LOAD_SUPER_ATTR": Activation.load_from_super,
    "STORE_ATTR DELETE_ATTR": Activation.store_attribute,
    "IMPORT_NAME": Activation.import_module,
    "BINARY_SUBSCR": Activation.load_item,
    "STORE_SUBSCR DELETE_SUBSCR": Activation.store_item,
    "CONTAINS_OP": Activation.contains,
    "IS_OP": Activation.compare_identities,
    "TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP "
    "POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE": (
        Activation.test_truth
    ),
    "GET_LEN": Activation.measure,
    "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND SET_UPDATE": Activation.iterate,
    "DICT_UPDATE DICT_MERGE": Activation.merge,
    "BINARY_OP COMPARE_OP": Activation.binary,
    "FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE": Activation.format,
    "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT BEFORE_WITH LOAD_SPECIAL GET_AWAITABLE": _consuming(1, Depth.NESTED),
    "MATCH_KEYS": _consuming(2, Depth.ITEMS),
    "BINARY_SLICE": _consuming(3, Depth.ITEMS),
    "STORE_SLICE": _consuming(4, Depth.ITEMS),
    "MATCH_CLASS": Activation.match_class,
    " ".join(frames.CALLS): Activation.call,
}
HANDLERS = {name: handler for names, handler in _HANDLERS.items() for name in names.split()}
