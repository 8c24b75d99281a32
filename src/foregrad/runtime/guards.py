"""Checks, on each call, what a variant assumed about its tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends.source import SourceWriter
from foregrad.capture.subclasses import is_wrapper
from foregrad.capture.trace import Trace
from foregrad.errors import Unsupported
from foregrad.ir.sizes import Formula
from foregrad.runtime.aliasing import Overlap, OverlapFinder
from foregrad.runtime.watching import Observer, observing
from foregrad.runtime.wrappers import Deduplicate, first_positions
from foregrad.torch_compat.levels import current_levels


class GlobalState(NamedTuple):
    """The modes that change what a function traces to."""

    default_dtype: torch.dtype
    autocast: Any  # its settings, if it is on at all
    default_device: Any  # if there is a function mode, which is how one is set
    grad_mode: bool
    inference_mode: bool
    dispatch_modes: int
    transforms: Any  # the levels of torch.func and of forward mode, if there are any
    jit_trace: bool
    deterministic_algorithms: bool
    backend_flags: tuple[Any, ...]
    observer: Observer | None
    operator_definitions: int

    @property
    def numeric_modes(self) -> tuple[Any, ...]:
        """Those that a saved program records."""
        return self.default_dtype, *(self.autocast or (None, None))[:2], self.default_device or torch.device("cpu")

    def changes_in(self, other: "GlobalState") -> list[str]:
        changed = (name for name in self._fields if getattr(self, name) != getattr(other, name))
        return [_DESCRIPTIONS.get(name) or name.replace("_", " ") for name in changed]


_DESCRIPTIONS = {
    "default_dtype": "the default dtype",
    "default_device": "the default device",
    "dispatch_modes": "the stack of dispatch modes",
    "transforms": "the stack of transforms",
    "jit_trace": "whether torch.jit.trace is running",
    "deterministic_algorithms": "the setting for deterministic algorithms",
    "backend_flags": "the attention backend, the matmul precision or another flag of torch.backends",
    "observer": "the observer",
    "operator_definitions": "the definition of an operator",
}


def global_state() -> GlobalState:
    fields = (
        torch.get_default_dtype(),
        torch_compat.any_autocast() and torch_compat.autocast_settings(),
        torch_compat.function_mode_count() and torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch_compat.dispatch_mode_count(),
        (torch_compat.in_func_transform() or torch_compat.forward_mode_level() >= 0) and current_levels(),
        torch_compat.in_jit_trace(),
        torch_compat.is_deterministic(),
        torch_compat.backend_flags(),
        observing.get(),
        torch_compat.redefinitions,
    )
    return tuple.__new__(GlobalState, fields)  # every call comes here, and its own constructor is a Python frame


class Guard:
    def __init__(self, tensors: Sequence[Tensor], trace: Trace | None = None) -> None:
        """The trace is one of these tensors, without duplicates, that took them all to be apart in memory."""
        self.count, self.leaves_match = len(tensors), _leaf_guard(tensors)
        self.unique, self.facts = Deduplicate(tensors), [*map(_facts, tensors)]
        self.places: dict[int, Any] = {}  # by position, for the tensors whose place in their storage was assumed
        self.hooks: dict[int, tuple[Any, ...]] = {}  # likewise
        self.sizes_fit: Callable[[Sequence[Tensor]], bool] | None = None
        self.find_overlaps: OverlapFinder | None = None
        self.overlaps: list[Overlap] = []
        inputs = dict(zip(self.unique.kept, trace.metadata.inputs, strict=True)) if trace else {}
        types = [info.input.value.type for info in inputs.values()]
        unique = self.unique.inputs(tensors)
        layouts = [
            ([None] * tensor.dim(),) * 2 if is_wrapper(tensor) else type
            for tensor, type in zip(unique, types, strict=False)
        ]
        self.types_match = torch_compat.tensor_guard(unique, layouts)
        if trace is None:
            return
        self.places = {
            position: _place(tensors[position]) for position in inputs if inputs[position].input.reads_position
        }
        self.hooks = {position: info.input.hooks for position, info in inputs.items() if info.input.hooks is not None}
        if written := {index for index, info in enumerate(inputs.values()) if info.is_written}:
            self.find_overlaps = OverlapFinder(types, written, bool(trace.regions))
            self.overlaps = self.find_overlaps(unique)

    def assume(self, trace: Trace, others: Sequence[Formula]) -> None:
        """Adds the trace's conditions, and others on its symbols."""
        if conditions := (*trace.conditions, *others):
            writer = SourceWriter()
            writer.read_symbols(trace.symbols.readings, [f"inputs[{position}]" for position in self.unique.kept])
            writer.lines.append(f"try: return {' and '.join(map(str, conditions))}")
            writer.lines.append("except (ArithmeticError, ValueError): return False")  # as for a divisor of zero
            self.sizes_fit = writer.define("guard")

    def admits(self, tensors: Sequence[Tensor]) -> bool:
        if len(tensors) != self.count or (self.unique.is_needed and first_positions(tensors) != self.unique.first):
            return False
        unique = self.unique.inputs(tensors) if self.unique.is_needed else tensors
        if not (self.types_match(*unique) and self.leaves_match(tensors)):
            return False
        if self.places and any(_place(tensors[position]) != place for position, place in self.places.items()):
            return False
        if self.hooks and self.has_other_hooks(tensors):
            return False
        if self.sizes_fit and not self.sizes_fit(tensors):
            return False
        try:
            return not self.find_overlaps or self.find_overlaps(unique) == self.overlaps
        except Unsupported:
            return False

    def has_other_hooks(self, tensors: Sequence[Tensor]) -> bool:
        if not any(self.hooks.values()):
            return torch_compat.have_hooks([*map(tensors.__getitem__, self.hooks)])
        return any(torch_compat.hooks_of(tensors[position]) != hooks for position, hooks in self.hooks.items())

    def objection(self, tensors: Sequence[Tensor]) -> str:
        """Why it does not admit them."""
        if self.admits(tensors):
            return "a number that depends on the data changed"
        if first_positions(tensors) != self.unique.first:
            return "other arguments are the same tensor"
        for index, name in enumerate(Facts._fields):
            for position, (before, now) in enumerate(zip(self.facts, map(_facts, tensors), strict=True)):
                if before[index] != now[index]:
                    return f"tensor {position} has {name} {now[index]}, where it had {before[index]}"
        if self.sizes_fit and not self.sizes_fit(tensors):
            return "a number that varies has left the range that was compiled for"
        if self.has_other_hooks(tensors):
            return "the hooks of a tensor changed"
        return "tensors share their memory in another way"


def _leaf_guard(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """Of those that require grad, since all others are leaves."""
    writer, tests = SourceWriter(), list[str]()
    for at, tensor in enumerate(tensors):
        if tensor.requires_grad and tensor.is_leaf:
            tests.append(f"inputs[{at}].is_leaf and inputs[{at}].grad_dtype is {writer.bind(tensor.grad_dtype)}")
        elif tensor.requires_grad:
            tests.append(f"not inputs[{at}].is_leaf")
    writer.lines.append(f"return {' and '.join(tests) or True}")
    return writer.define("guard")


class Facts(NamedTuple):
    type: str
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    grad_dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _facts(tensor: Tensor) -> Facts:
    history = tensor.requires_grad, tensor.is_leaf, tensor.is_leaf and tensor.grad_dtype
    return Facts(type(tensor).__name__, tensor.dtype, tensor.device, *history, tuple(tensor.shape), tensor.stride())


def _place(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.untyped_storage().nbytes()
