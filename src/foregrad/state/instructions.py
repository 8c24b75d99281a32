"""What each of Python's instructions does to Python state. Those that are not in the table only move references."""

from __future__ import annotations

import builtins
import collections
import contextlib
import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from foregrad.capture.numbers import plain
from foregrad.state import frames
from foregrad.state.arrays import OPERATORS
from foregrad.state.frames import Instruction, Slots
from foregrad.state.heap import UNSEEN, Depth, size_hint
from foregrad.state.kinds import ABSENT, Kind, is_mapping, is_native, kind_of
from foregrad.state.places import ITEM, Place
from foregrad.state.reads import cell_place
from foregrad.state.texts import is_output

if TYPE_CHECKING:
    from foregrad.state.observer import Observer

_OPERATORS = [sign for _, sign in dis._nb_ops]  # type: ignore[attr-defined]
_DONE_WITHOUT = {"==": ("__eq__", "__ne__"), "+=": ("__iadd__",), "-=": ("__isub__",), "*=": ("__imul__",)}


class Activation:
    """One frame, while it runs."""

    def __init__(self, observer: Observer, frame: types.FrameType, is_strict: bool) -> None:
        self.observer, self.heap, self.is_strict = observer, observer.heap, is_strict
        self.attributes, self.inputs = observer.attributes, observer.inputs
        self.slots, self.globals, self.builtins = Slots(frame), frame.f_globals, frame.f_builtins
        self.code = frame.f_code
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
        return self.replaced(slot, lambda owner: self.attributes.holder_of(owner, name))

    def key(self, slot: int, container: Any) -> Any:
        if container not in self.heap.reads:
            if is_mapping(container) or type(container) is set:
                self.inputs.used_identity(self.slots[slot])
                return self.replaced(slot, plain)
            return self.slots[slot]
        return self.replaced(slot, lambda key: self.inputs.original(plain(key)))

    def load_global(self, instruction: Instruction) -> None:
        if self.is_strict:
            self.observer.know_globals(self.globals)
            seen = self.heap.read(Place(ITEM, self.globals, instruction.argument))
            if instruction.argument not in self.globals and instruction.argument not in _BUILT_IN:
                self.heap.reads.constant(self.builtins, "builtins.")
                seen = self.heap.read(Place(ITEM, self.builtins, instruction.argument))
            self._give_variable(instruction, seen)

    def _give_variable(self, instruction: Instruction, seen: Any) -> None:
        if instruction.name in ("LOAD_GLOBAL", "LOAD_DEREF"):
            self.give(frames.result_slot(instruction), seen)
        else:  # a class body may have a variable of its own under that name
            plain(seen)

    def store_global(self, instruction: Instruction) -> None:
        if self.is_strict:
            self.observer.know_globals(self.globals)
            self.heap.set_item(self.globals, instruction.argument, is_deleted=instruction.name == "DELETE_GLOBAL")

    def _cell(self, instruction: Instruction) -> Place | None:
        if self.is_strict:
            self.heap.reads.constant(self.slots[instruction.number], "")
        return cell_place(cell) if (cell := self.slots[instruction.number]) in self.heap.reads else None

    def load_cell(self, instruction: Instruction) -> None:
        if place := self._cell(instruction):
            seen = self.heap.read(place, instruction.argument)
            self._give_variable(instruction, seen)

    def store_cell(self, instruction: Instruction) -> None:
        if place := self._cell(instruction):
            self.heap.write(place)

    def make_cell(self, instruction: Instruction) -> None:
        self.result = instruction.number, NEW_CELL

    def load_attribute(self, instruction: Instruction) -> None:
        seen = self.attributes.get(self.holder(instruction.top - 1, instruction.argument), instruction.argument)
        self.give(frames.result_slot(instruction), seen)

    def load_from_super(self, instruction: Instruction) -> None:
        function, cls, owner = (self.slots[instruction.top - below] for below in (3, 2, 1))
        if function is super:
            self.give(frames.result_slot(instruction), self.attributes.get(super(cls, owner), instruction.argument))

    def store_attribute(self, instruction: Instruction) -> None:
        value = self.slots[instruction.top - 2] if instruction.name == "STORE_ATTR" else ABSENT
        self.attributes.set(self.holder(instruction.top - 1, instruction.argument), instruction.argument, value)

    def _is_followed(self, container: Any, method: str) -> bool:
        """Whether it is known, and its class leaves this operation to native code."""
        if container not in self.heap.reads or kind_of(container) in (Kind.TENSOR, Kind.FIXED):
            return False
        return is_native(self.heap.lookup(type(container).__mro__, method))

    def load_item(self, instruction: Instruction) -> None:
        container, key = self.slots[instruction.top - 2], self.slots[instruction.top - 1]
        if type(key) is slice:
            container = self.replaced(instruction.top - 2, self._sliceable)
        if kind_of(container) is Kind.TENSOR:
            self.replaced(instruction.top - 1, self.observer.arrays.as_index)
        elif container not in self.heap.reads:
            self.heap.on_array(container)
        elif (seen := self.heap.item_at_any(container, key)) is not UNSEEN:
            self.slots[instruction.top - 1] = size_hint(key)
            return self.give(instruction.top - 2, seen)
        if self._is_followed(container, "__getitem__"):
            self.give(instruction.top - 2, self.heap.subscript(container, self.key(instruction.top - 1, container)))
        else:
            self.heap.consume(self.key(instruction.top - 1, container) if container not in self.heap.reads else None)

    def _sliceable(self, value: Any) -> Any:
        """The numbers in a tuple may go on varying."""
        return self.heap.consume(value, Depth.ITEMS, may_copy=True) if type(value) is tuple else value

    def load_slice(self, instruction: Instruction) -> None:
        self.replaced(instruction.top - 3, self._sliceable)
        array, *bounds = (self.slots[slot] for slot in range(instruction.top - 3, instruction.top))
        if type(array) is np.ndarray and array in self.heap.reads and all(kind_of(b) is Kind.VALUE for b in bounds):
            self.give(instruction.top - 3, self.heap.item(array, slice(*bounds)))
        else:
            self.consume(instruction, 3, Depth.ITEMS)

    def store_item(self, instruction: Instruction) -> None:
        is_deleted, container = instruction.name == "DELETE_SUBSCR", self.slots[instruction.top - 2]
        if self._is_followed(container, "__delitem__" if is_deleted else "__setitem__"):
            self.heap.set_item(container, self.key(instruction.top - 1, container), is_deleted)
        elif kind_of(container) is not Kind.OBJECT:
            self.heap.consume(self.key(instruction.top - 1, container))
        is_kept = (
            kind_of(container) in (Kind.CONTAINER, Kind.OBJECT) and type(self.slots[instruction.top - 1]) is not slice
        )
        if not (is_deleted or is_kept):
            self.heap.consume(self.slots[instruction.top - 3])

    def contains(self, instruction: Instruction) -> None:
        container = self.slots[instruction.top - 1]
        if self.heap.surely_lacks(container, number := self.slots[instruction.top - 2]):
            self.slots[instruction.top - 2] = size_hint(number)
        elif kind_of(container) is not Kind.OBJECT:
            self.inputs.used_identity(self.slots[instruction.top - 2])
            self.heap.contains(container, self.key(instruction.top - 2, container))

    def compare_identities(self, instruction: Instruction) -> None:
        first, second = self.slots[instruction.top - 2], self.slots[instruction.top - 1]
        if first is not second and kind_of(first) is kind_of(second) is not Kind.VALUE:
            self.attributes.introspection.on_node(first)
            first, second = (self.replaced(instruction.top - below, self.inputs.original) for below in (2, 1))
            self.heap.compare_identities(first, second)

    def test_truth(self, instruction: Instruction) -> None:
        self.heap.length(self.slots[instruction.top - 1], only_truth=True)

    def measure(self, instruction: Instruction) -> None:
        plain(self.heap.length(self.slots[instruction.top - 1]))

    def iterate(self, instruction: Instruction) -> None:
        depth = Depth.KEYS if is_mapping(self.slots[instruction.top - 1]) else Depth.ITEMS
        self.replaced(instruction.top - 1, lambda value: self.heap.consume(value, depth, may_copy=True))

    def merge(self, instruction: Instruction) -> None:
        self.replaced(instruction.top - 1, lambda value: self.heap.consume(value, Depth.ITEMS, may_copy=True))

    def binary(self, instruction: Instruction) -> None:
        sign = _OPERATORS[instruction.number] if instruction.name == "BINARY_OP" else "=="
        left, right = self.slots[instruction.top - 2], self.slots[instruction.top - 1]
        if sign == "[]":
            return self.load_item(instruction)
        if np.ndarray in (type(left), type(right)) and self._compute_with_arrays(instruction, left, right):
            return None
        is_sequence = issubclass(type(left), list | collections.deque) and type(right) in (list, tuple)
        if sign == "+=" and is_sequence and left in self.heap.reads and right not in self.heap.reads:
            return self.heap.append(left, [*right])
        if sign == "==" and kind_of(left) is kind_of(right) is Kind.OBJECT:
            self.inputs.used_identity(left)
            self.inputs.used_identity(right)
        self.heap.special_methods(left, *_DONE_WITHOUT.get(sign, ()))
        self.heap.special_methods(right, *_DONE_WITHOUT.get(sign, ()))
        if self._may_raise(sign.removesuffix("="), left, right):
            left, right = self.replaced(instruction.top - 2, plain), self.replaced(instruction.top - 1, plain)
        is_joined = sign in ("+", "+=", "*") and kind_of(left) is Kind.CONTAINER
        is_namespace = types.SimpleNamespace in (type(left), type(right))
        for slot in (instruction.top - 2, instruction.top - 1):
            value = self.replaced(slot, plain) if type(left) is str else self.slots[slot]
            self.heap.consume(value, Depth.ATTRIBUTES if is_namespace else Depth.ITEMS if is_joined else Depth.NESTED)
        return None

    def _compute_with_arrays(self, instruction: Instruction, left: Any, right: Any) -> bool:
        """False unless one of them varies."""
        sign = _OPERATORS[instruction.number] if instruction.name == "BINARY_OP" else instruction.argument
        operands, kinds = [left, right], (Kind.BUFFER, Kind.VALUE, Kind.SYMBOLIC)
        self.observer.arrays.check_promotion(operands)
        if sign not in OPERATORS or frames.gives_truth(instruction) or any(kind_of(x) not in kinds for x in operands):
            return False
        if (seen := self.observer.arrays.compute(OPERATORS[sign], operands, operands, {})) is UNSEEN:
            return False
        self.replaced(instruction.top - 2, size_hint), self.replaced(instruction.top - 1, size_hint)
        self.give(instruction.top - 2, seen)
        return True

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

    def import_module(self, instruction: Instruction) -> None:
        level, names = self.slots[instruction.top - 2], self.slots[instruction.top - 1]
        if self.is_strict and not level and instruction.argument in sys.modules:
            self.heap.reads.constant(sys.modules, "sys.modules")
            self.heap.read(
                Place(ITEM, sys.modules, instruction.argument if names else instruction.argument.partition(".")[0])
            )

    def format(self, instruction: Instruction) -> None:
        has_spec = instruction.name == "FORMAT_WITH_SPEC" or (
            instruction.name == "FORMAT_VALUE" and instruction.number & 4
        )
        slot = instruction.top - 1 - bool(has_spec)
        if kind_of(self.slots[slot]) is Kind.SYMBOLIC and self._is_for_output(instruction, slot):
            self.replaced(slot, self.observer.calls.repeated.texts.marker)
            return
        value = self.replaced(slot, plain)
        self.heap.consume(value, Depth.ATTRIBUTES if type(value) is types.SimpleNamespace else Depth.NESTED)

    def _is_for_output(self, instruction: Instruction, slot: int) -> bool:
        if instruction.name == "CONVERT_VALUE" or (instruction.name == "FORMAT_VALUE" and instruction.number & 3):
            return False
        listed = frames.instructions_of(self.code).values()
        following = [*itertools.dropwhile(lambda other: other is not instruction, listed)][1:]
        return self.is_strict and is_output(self.slots, slot, following)

    def consume(self, instruction: Instruction, count: int, depth: Depth) -> None:
        for slot in range(instruction.top - count, instruction.top):
            self.heap.consume(self.slots[slot], depth)

    def enter(self, instruction: Instruction) -> None:
        # Before Python 3.12 a cached property takes a lock, only to compute its value once.
        if self.code is functools.cached_property.__get__.__code__:
            self.slots[instruction.top - 1] = contextlib.nullcontext()
        self.consume(instruction, 1, Depth.NESTED)

    def match_class(self, instruction: Instruction) -> None:
        subject, cls, names = (self.slots[instruction.top - below] for below in (3, 2, 1))
        self.attributes.questions.on_class_of(subject)
        for name in (*getattr(cls, "__match_args__", ())[: instruction.number], *names):
            plain(self.attributes.get(subject, name))

    def call(self, instruction: Instruction) -> None:
        slot, callee, args, kwargs = frames.call_at(self.slots, instruction)
        if instruction.name == "CALL_FUNCTION_EX":
            unpacked = next(slot for slot in (instruction.top - 2, instruction.top - 1) if self.slots[slot] is args)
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
    "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT LOAD_SPECIAL GET_AWAITABLE": _consuming(1, Depth.NESTED),
    "BEFORE_WITH": Activation.enter,
    "MATCH_KEYS": _consuming(2, Depth.ITEMS),
    "BINARY_SLICE": Activation.load_slice,
    "STORE_SLICE": _consuming(4, Depth.ITEMS),
    "MATCH_CLASS": Activation.match_class,
    " ".join(frames.CALLS): Activation.call,
}
HANDLERS = {name: handler for names, handler in _HANDLERS.items() for name in names.split()}
