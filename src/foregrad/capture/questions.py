"""What a traced function asked about its call, beyond sizes and dtypes.

Guards check all of that anyway. A function that cannot be traced again also serves calls that differ from the traced
one, and must know which differences could have changed its result.
"""

import types
from typing import Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.compiler_paths import CompilerPaths
from foregrad.capture.memory import Memory, Storage
from foregrad.capture.placeholder import Placeholder
from foregrad.ir.graph import Value

_ABOUT_STRIDES = frozenset(
    {"stride", "is_contiguous", "dim_order", "is_set_to", "resize_", "resize_as_"}
    | {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}
)
_MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})  # as the strides decide
_ABOUT_HISTORY = frozenset({"requires_grad", "requires_grad_", "grad_fn", "is_leaf", "is_inference"})
_ABOUT_GRAD_MODE = (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.enable_grad, torch.set_grad_enabled)


class Questions:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.compiler_paths = memory, CompilerPaths()
        self.grad_mode = self.history = self.identity = self.compiler = False
        self.classes: dict[int, type] = {}  # by identity, of the objects that were asked for more than their fields
        self.strides: set[Storage] = set()
        self.copies: list[tuple[Storage, Value, Storage, Value]] = []  # a source and a result, with their roots then

    def on_compiler(self, frame: types.FrameType) -> bool:
        self.compiler = True
        return self.compiler_paths.answer(frame)

    def on_attribute(self, owner: Any, name: str) -> None:
        if issubclass(cls := type(owner), Tensor):
            self.history |= name in _ABOUT_HISTORY
            if name in _ABOUT_STRIDES and cls is Placeholder:
                self.strides.add(self._storage(owner))
        elif id(cls) not in self.classes and not _is_field(owner, name):
            self.on_class_of(owner)

    def on_class_of(self, value: Any) -> None:
        self.classes[id(type(value))] = type(value)

    def on_call(self, callee: Any, args: list[Any]) -> None:
        if (callee is isinstance or callee is type) and args:
            self.on_class_of(args[0])
        elif type(callee) in (types.BuiltinFunctionType, type):
            self.grad_mode |= callee in _ABOUT_GRAD_MODE

    def on_torch_function(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "").partition(".")[0]
        if name in _ABOUT_STRIDES or name in _MAY_COPY or "memory_format" in kwargs:
            source = args[0] if args else kwargs.get("input")
            if type(source) is Placeholder and name in _ABOUT_STRIDES:
                self.strides.add(self._storage(source))
            elif type(source) is type(result) is Placeholder:
                old, new = self._storage(source), self._storage(result)
                self.copies.append((old, old.root, new, new.root))

    def _storage(self, tensor: Tensor) -> Storage:
        with torch_compat.no_function_modes():
            return self.memory.storage(tensor)


def _is_field(owner: Any, name: str) -> bool:
    """It runs none of the owner's code."""
    if issubclass(cls := type(owner), tuple):
        return name in getattr(cls, "_fields", ())
    try:
        return name in object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return False
