"""The answers that a trace's questions got, which a call must share for the trace to serve it."""

import collections
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from foregrad import torch_compat
from foregrad.capture.memory import Storage
from foregrad.capture.operators import facts_of
from foregrad.capture.questions import Questions
from foregrad.capture.trace import Trace
from foregrad.ir.graph import Node
from foregrad.ir.types import TensorType
from foregrad.jit.request import Capture
from foregrad.runtime import trees

_PLAIN_CONTAINERS = tuple, list, dict, collections.OrderedDict


@dataclass(frozen=True)
class Answers:
    """Each field is JSON data, and is empty if nothing depends on it. Tensors count as the trace's inputs do."""

    grad_mode: list[bool]  # and inference mode
    history: list[list[bool]]  # for each tensor, `requires_grad` and `is_leaf`
    strides: list[int]  # the tensors whose strides count
    order: bool  # the order of dimensions in memory counts, since it passes to the tensors that are computed
    identity: bool  # which tensors are the same object
    classes: list[str | None]  # for each object among the arguments
    keywords: list[str]  # those that go to a `**kwargs`, in their order

    def objection(self, arguments: trees.Tree | None, tensors: Sequence[Tensor]) -> str | None:
        if self.grad_mode and self.grad_mode != [torch.is_grad_enabled(), torch.is_inference_mode_enabled()]:
            return "it asks about grad mode or gradients, and grad mode or inference mode is set otherwise"
        if self.history and self.history != [[tensor.requires_grad, tensor.is_leaf] for tensor in tensors]:
            return "it asks whether a tensor needs a gradient, and requires_grad or is_leaf differs for one"
        if self.identity and len({*map(id, tensors)}) < len(tensors):
            return "it asks which tensor is which, and two that were different are now one and the same"
        given = map(_described, _classes(arguments)) if any(self.classes) else ()
        for traced, now in itertools.zip_longest(self.classes, given):
            if traced not in (None, now):
                return f"it uses the class of an argument, which is {now}, and not {traced}"
        return None

    def allows_copy(self, index: int, traced: TensorType, actual: TensorType) -> bool:
        """Whether the result is the same if that tensor is first copied into the traced layout."""
        return index not in self.strides and not (self.order and _order(traced) != _order(actual))


def answers_of(captured: Capture, function: Callable[..., Any], key: tuple[trees.Tree | None, Any]) -> Answers:
    """`key` has the call's arguments and global state."""
    (arguments, state), trace, guard = key, captured.trace, captured.guard
    assert trace.tracer
    asked, inputs = trace.tracer.questions, [info.input.storage for info in trace.metadata.inputs]
    laid_out = asked.strides | {*_shared_or_not(asked, trace, inputs)}
    kept = map(guard.facts.__getitem__, guard.unique.kept)
    return Answers(
        [trace.grad_enabled[0], state.inference_mode] if asked.grad_mode or asked.history else [],
        [[facts.requires_grad, facts.is_leaf] for facts in kept] if asked.history else [],
        [index for index, storage in enumerate(inputs) if storage in laid_out],
        bool(laid_out.difference(inputs)) or any(map(_draws_in_memory_order, trace.forward.nodes)),
        asked.identity,
        [_described(cls) if id(cls) in asked.classes else None for cls in _classes(arguments)],
        _loose_keywords(function, [*trees.unflatten(arguments, None)[1]] if arguments else []),
    )


def _shared_or_not(asked: Questions, trace: Trace, inputs: list[Storage]) -> Iterator[Storage]:
    """The sources of calls such as `contiguous()`, where a write or the caller can tell a copy from a view."""
    returned = {info.place[0] for info in trace.metadata.tensors if info.place}
    for source, source_root, result, result_root in asked.copies:
        is_written = source.root is not source_root or result.root is not result_root
        if is_written or (result.root in returned and (source in inputs or len(trace.metadata.tensors) > 1)):
            yield source


def _draws_in_memory_order(node: Node) -> bool:
    if not (node.ordered and node.op.startswith("aten.")) or node.origin.fuses_rng:
        return False
    return facts_of(torch_compat.operator_named(node.op)).uses_rng(node.args, node.kwargs)


def _order(type: TensorType) -> list[int | None]:
    """An expanded dimension has no place in it."""
    dims = sorted((dim for dim, size in enumerate(type.shape) if size != 1), key=lambda dim: type.strides[dim])
    return [dim if type.strides[dim] else None for dim in dims]


def _classes(tree: trees.Tree | None) -> list[type]:
    found: list[type] = []

    def note(part: Any) -> bool:
        if trees.is_plain_object(part) or (torch_compat.is_container(type(part)) or isinstance(part, tuple)):
            found.append(type(part))
        if trees.is_plain_object(part) and not torch_compat.is_container(type(part)):
            torch_compat.tree_flatten(vars(part), note)
        return False

    torch_compat.tree_flatten(tree and trees.unflatten(tree, None), note)
    return [cls for cls in found if cls not in _PLAIN_CONTAINERS]


def _described(cls: type) -> str:
    """By its name and its constants. Its module plays no part, since a script's classes are in `__main__`."""
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    constants = [f"{name}={value!r}" for name, value in sorted(members.items()) if name[0] != "_" and _is_plain(value)]
    return f"{cls.__name__}({', '.join(constants)})"


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, complex, str, torch.dtype)


def _loose_keywords(function: Callable[..., Any], keywords: list[str]) -> list[str]:
    named: Any = ()
    with contextlib.suppress(ValueError, TypeError):
        named = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    return [name for name in keywords if name not in named]
