"""The operands of a running frame's instructions. All that depends on CPython's memory layout is here.

A trace function is told which instruction comes next, but not what it will be applied to. That lies on the frame's
value stack, whose depth at each instruction follows from the bytecode.
"""

import ctypes
import dis
import functools
import sys
import sysconfig
from _ctypes import Py_DECREF, Py_INCREF, PyObj_FromPtr
from types import CodeType, FrameType
from typing import Any, NamedTuple

NULL: Any = object()  # what an empty slot reads as
IS_SUPPORTED = (
    sys.implementation.name == "cpython"
    and sys.version_info < (3, 15)
    and not sysconfig.get_config_var("Py_GIL_DISABLED")  # its slots count references in another way
)

_WORDS = ctypes.POINTER(ctypes.c_size_t)
_DATA = object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p)  # in a frame object, the pointer that follows `f_back`
_BORROWED = 1  # since 3.14, the lowest bit of a slot that borrows its reference
_is_tagged = getattr(sys, "_is_immortal", lambda value: False)  # `is None` compares that bit too
_OPERANDS = {"LOAD_ATTR": 1, "LOAD_SUPER_ATTR": 3}
_JUMPS = frozenset(dis.hasjrel)
_ENDS = frozenset(
    {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
    | {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
)


class Instruction(NamedTuple):
    name: str
    number: int  # its argument as it is encoded
    argument: Any  # the name or the constant that this stands for
    top: int  # the first slot above the stack
    keywords: tuple[str, ...]  # of a call, before 3.13


class Slots:
    """A running frame's variables, and above them its stack."""

    __slots__ = ("_words",)

    def __init__(self, frame: FrameType) -> None:
        self._words = ctypes.cast(_data_of(frame) + _first_slot(), _WORDS)

    def __getitem__(self, slot: int) -> Any:
        word = self._words[slot]
        return PyObj_FromPtr(word & ~_BORROWED) if word > _BORROWED else NULL

    def __setitem__(self, slot: int, value: Any) -> None:
        word, old = self._words[slot], self[slot]
        Py_INCREF(value)
        self._words[slot] = id(value) | _is_tagged(value)
        if word and not word & _BORROWED:
            Py_DECREF(old)


def _data_of(frame: FrameType) -> int:
    return ctypes.c_size_t.from_address(id(frame) + _DATA).value


@functools.cache
def _first_slot(marker: object = object()) -> int:
    """Where `marker` lies in this very frame."""
    words = [word & ~_BORROWED for word in ctypes.cast(_data_of(sys._getframe()), _WORDS)[:16]]
    return words.index(id(marker)) * ctypes.sizeof(_WORDS)


def variable_names(code: CodeType) -> tuple[str, ...]:
    """In the order of their slots."""
    return *dict.fromkeys((*code.co_varnames, *code.co_cellvars)), *code.co_freevars


@functools.lru_cache(maxsize=4096)
def instructions_of(code: CodeType) -> dict[int, Instruction]:
    """By the `f_lasti` at which a trace function is first told of each."""
    bytecode = dis.Bytecode(code)
    listed = list(bytecode)
    depths, found = _depths(listed, bytecode.exception_entries), {}  # type: ignore[attr-defined]
    base, start, keywords = len(variable_names(code)), None, ()
    for item in listed:
        start = item.offset if start is None else start
        if item.opname == "EXTENDED_ARG":  # it is reported before the instruction that it extends, or in its place
            continue
        if item.offset in depths:
            # In 3.11 PRECALL is counted as popping the arguments, which CALL really does.
            uncounted = item.arg or 0 if item.opname == "CALL" and sys.version_info < (3, 12) else 0
            top = base + depths[item.offset] + uncounted
            found[start] = Instruction(item.opname, item.arg or 0, item.argval, top, keywords)
        if item.opname in ("KW_NAMES", "CALL"):
            keywords = code.co_consts[item.arg or 0] if item.opname == "KW_NAMES" else ()
        start = None
    return found


def _depths(listed: list[dis.Instruction], handlers: Any) -> dict[int, int]:
    """Of the stack before each instruction that can be reached, by its offset."""
    positions = {item.offset: position for position, item in enumerate(listed)}
    pending = [(next(item.offset for item in listed if item.opname == "RESUME"), 0)]
    pending += [(handler.target, handler.depth + handler.lasti + 1) for handler in handlers]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for position in range(positions[offset], len(listed)):
            if (item := listed[position]).offset in depths:
                break
            depths[item.offset] = depth
            if item.opcode in _JUMPS:
                pending.append((item.argval, depth + dis.stack_effect(item.opcode, item.arg, jump=True)))
            if item.opname in _ENDS:
                break
            depth += dis.stack_effect(item.opcode, item.arg, jump=False)
    return depths


def result_slot(instruction: Instruction) -> int:
    """Where a load leaves its value. One for a call leaves an empty slot too: below it, or since 3.13 above."""
    name, is_odd = instruction.name, instruction.number & 1
    if name == "LOAD_METHOD":
        return instruction.top
    has_flag = name == "LOAD_GLOBAL" or (name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and sys.version_info >= (3, 12))
    return instruction.top - _OPERANDS.get(name, 0) + (is_odd if has_flag and sys.version_info < (3, 13) else 0)


def gives_truth(instruction: Instruction) -> bool:
    """Since 3.13 a comparison may also convert its result, for a jump that takes nothing but a `bool`."""
    return instruction.name == "COMPARE_OP" and sys.version_info >= (3, 13) and bool(instruction.number & 16)


class Call(NamedTuple):
    slot: int  # of the callee
    callee: Any
    args: Any  # any iterable, if they are unpacked by the call
    kwargs: dict[str, Any]


CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


def call_at(slots: Slots, instruction: Instruction) -> Call:
    """Below the arguments are two slots: a method and its object, or the callee and an empty one in either order."""
    name, count, _, top, keywords = instruction
    if name == "CALL_KW":
        keywords, top = slots[top - 1], top - 1
    elif name == "CALL_FUNCTION_EX":
        count = 2 if count & 1 or sys.version_info >= (3, 14) else 1
    first = top - count - 2
    callee, *args = (slots[slot] for slot in range(first, top))
    if callee is NULL:
        first, callee = first + 1, args.pop(0)
    elif args[0] is NULL:
        del args[0]
    if name == "CALL_FUNCTION_EX":
        return Call(first, callee, args[0], args[1] if count == 2 and args[1] is not NULL else {})
    positional = len(args) - len(keywords)
    return Call(first, callee, args[:positional], dict(zip(keywords, args[positional:], strict=True)))
