"""The real tensors that a trace reached, and their placeholders."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foregrad import torch_compat
from foregrad.capture.memory import Memory, Storage
from foregrad.capture.placeholder import Placeholder, ViewCall, with_history
from foregrad.capture.subclasses import Shell, is_wrapper, parts_of, put_together, shell_of
from foregrad.ir.graph import Source, Value
from foregrad.ir.types import FLOAT32, TensorType


class Edge(NamedTuple):
    """Where autograd sends a tensor's gradient."""

    node: Any
    index: int  # type: ignore[assignment]


def edge_of(tensor: Tensor) -> Edge | None:
    if not tensor.requires_grad:
        return None
    if tensor.grad_fn is not None:
        return Edge(tensor.grad_fn, tensor.output_nr)
    if torch_compat.base_of(tensor) is not None and not _is_marked_leaf(tensor):
        return None
    # torch finds the node by taking a view, which the tracer need not see unless its sizes are symbolic.
    is_plain = type(tensor) is Placeholder and not torch_compat.has_symbolic_sizes(tensor)
    with torch.enable_grad(), torch_compat.no_dispatch_modes() if is_plain else contextlib.nullcontext():
        return Edge(torch.autograd.graph.get_gradient_edge(tensor).node, 0)


def _is_marked_leaf(view: Tensor) -> bool:
    """A view taken under no_grad claims to require grad if its base does, but collects none."""
    with torch.enable_grad():
        grad_fn = view.view_as(view).grad_fn
    return grad_fn is not None and grad_fn.next_functions[0][0] is not None


@dataclass(eq=False)
class Input:
    value: Value
    tensor: Any  # a placeholder, or a wrapper of placeholders
    storage: Storage
    edge: Edge | None
    version: int
    live: Value  # what the caller's tensor holds once the forward has run
    restrides: list[ViewCall] = field(default_factory=list)
    parts: list["Input"] = field(default_factory=list)  # of a wrapper
    shell: Shell | None = None  # likewise
    is_inference: bool = False  # the caller's tensor
    written_with_grad: bool = False
    written_in_backward: bool = False
    written_at: Source | None = None
    restrided_at: Source | None = None
    reads_position: bool = False  # the trace assumed where it lies in its storage
    hooks: tuple[Any, ...] | None = None  # the caller's, if the trace depends on them


def make_input(memory: Memory, type: TensorType, offset: int, requires_grad: bool, is_leaf: bool) -> Input:
    value = Value(type)
    tensor = memory.new_tensor(value, offset, requires_grad and is_leaf)
    if requires_grad and not is_leaf:
        tensor = with_history(tensor)
    return Input(value, tensor, memory.storage(tensor), edge_of(tensor), torch_compat.version_of(tensor), value)


def make_wrapper_input(shell: Shell, parts: list[Input], requires_grad: bool, is_leaf: bool) -> Input:
    """Its value is empty, and no node reads it."""
    value = Value(TensorType((0,), (1,), FLOAT32))
    tensor = put_together(shell, (part.tensor for part in parts)).requires_grad_(requires_grad and is_leaf)
    if requires_grad and not is_leaf:
        tensor = with_history(tensor)
    version = torch_compat.version_of(tensor)
    return Input(
        value, tensor, Storage(value, 0, 0), edge_of(tensor), version, value, parts=parts, shell=shell_of(tensor)
    )


def has_other_attributes(added: Input) -> bool:
    """Whether a wrapper was given other parts or values. It may gain a cache, as a jagged tensor does."""
    if not (added.shell and (shell := shell_of(added.tensor))):
        return False
    holds_parts = {id(part.tensor) for part in added.parts} <= {*map(id, parts_of(added.tensor))}
    return not (holds_parts and (shell.context, shell.others) == (added.shell.context, added.shell.others))


def is_traced(tensor: Tensor) -> bool:
    try:
        return type(tensor) is Placeholder or (is_wrapper(tensor) and Placeholder in map(type, parts_of(tensor)))
    except AttributeError:  # a wrapper whose `__init__` is still running
        return False


def unsupported_kind(tensor: Tensor) -> str | None:
    """What sort of tensor this is, if it is none that a graph can take."""
    if is_wrapper(tensor) and not torch_compat.is_transformed(tensor):
        return next(filter(None, map(unsupported_kind, parts_of(tensor))), None)
    if torch_compat.overrides_operators(type(tensor)):
        return f"a tensor of the subclass {type(tensor).__name__} without __tensor_flatten__"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return "a sparse, nested, quantized or meta tensor"
    if torch_compat.is_transformed(tensor):
        return "a tensor from vmap or another torch.func transform"
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated or negated tensor"
    return None


def is_plain(tangent: Tensor) -> bool:
    return not (unsupported_kind(tangent) or torch_compat.is_zero_tensor(tangent) or is_dual(tangent))


def is_dual(tensor: Tensor) -> bool:
    return torch_compat.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None
