"""Runs a function and its backward as a training step would, and then takes back what that changed."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture.rng import save_generators
from foregrad.inspect.surroundings import Surroundings
from foregrad.jit.function import Compiled
from foregrad.runtime import trees, watching


def has_storage(tensor: Tensor) -> bool:
    is_ordinary = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    return is_ordinary and not torch_compat.overrides_operators(type(tensor)) and bool(tensor.data_ptr())


def whole_storage(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


class Snapshot:
    """Of a tensor, and of all the memory that it lies in."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.alias, self.had_history = tensor, tensor.detach(), tensor.requires_grad
        self.memory = whole_storage(tensor, torch.uint8)
        self.contents = self.memory.clone()

    @property
    def has_changed(self) -> bool:
        return not self.memory.equal(self.contents)

    def restore(self) -> None:
        if self.has_changed:  # it may be a file that is mapped for reading
            self.memory.copy_(self.contents)
        if self.tensor.grad_fn and not self.had_history and torch_compat.base_of(self.tensor) is None:
            self.tensor.detach_()
        if not self.tensor.is_set_to(self.alias):
            self.tensor.data = self.alias


class Outcome(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[Tensor, Tensor | None]


class DryRun:
    def __init__(self, original: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """`original` is the function before it was compiled."""
        self.args, self.kwargs, self.around = args, kwargs, Surroundings([original, *args, *kwargs.values()])
        self.snapshots: dict[int, Snapshot] = {}  # by storage
        self.names = {**self.around.names(), **_named("args", args), **_named("kwargs", kwargs)}

    def protect(self, tensor: Tensor) -> None:
        """Call it before the tensor may be written."""
        if has_storage(tensor) and torch_compat.storage_id(tensor) not in self.snapshots:
            self.snapshots[torch_compat.storage_id(tensor)] = Snapshot(tensor)

    def name_of(self, tensor: Tensor) -> str:
        return self.names.get(tensor) or f"a tensor of shape {list(tensor.shape)}"

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        restore_generators = save_generators()
        try:
            yield
        finally:
            restore_generators()
            self.around.restore()
            for snapshot in self.snapshots.values():
                snapshot.restore()

    def run(self, function: Callable[..., Any]) -> Outcome:
        """The backward starts from the scalar outputs, or from all if there is none. It leaves `.grad` alone."""
        first_node = torch_compat.next_sequence_number()
        args, kwargs = torch_compat.map_tensors(lambda tensor: tensor, (self.args, self.kwargs))  # lists of its own
        result = function(*args, **kwargs)
        tree, names = trees.flatten(result, tensors := list[Tensor]()), _named("output", result)
        outputs = {names.get(tensor, f"output tensor {position}"): tensor for position, tensor in enumerate(tensors)}
        numbers = (literal.value for literal in tree.literals() if isinstance(literal.value, int | float))
        outputs |= {f"output number {position}": torch.tensor(number) for position, number in enumerate(numbers)}
        differentiable = [tensor for tensor in dict.fromkeys(tensors) if tensor.grad_fn]
        roots = [tensor for tensor in differentiable if not tensor.dim()] or differentiable
        nodes = _nodes_behind(roots)
        if not (leaves := [node.variable for node in nodes if hasattr(node, "variable")]):
            return Outcome(outputs, {})
        is_callers = any(torch_compat.sequence_number(node) < first_node for node in nodes)
        gradients = torch.autograd.grad(roots, leaves, [*map(_tangent, roots)], is_callers, allow_unused=True)
        return Outcome(outputs, dict(zip(leaves, gradients, strict=True)))


def _tangent(output: Tensor) -> Tensor:
    if not output.dim():
        return torch.ones_like(output)
    drawn = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.empty_like(output).copy_(drawn)


def _nodes_behind(outputs: Sequence[Tensor]) -> list[Any]:
    nodes: list[Any] = [*dict.fromkeys(output.grad_fn for output in outputs)]
    seen = {None, *nodes}
    for node in nodes:  # grows as the loop goes
        children = dict.fromkeys(child for child, _ in node.next_functions)
        nodes += (new := [child for child in children if child not in seen])
        seen.update(new)
    return nodes


def _named(prefix: str, item: Any) -> dict[Tensor, str]:
    found = reversed(torch_compat.tree_flatten_with_path(item)[0])
    return {leaf: prefix + torch_compat.key_text(path) for path, leaf in found if isinstance(leaf, Tensor)}


class Visitor(watching.Observer):
    """An observer that leaves no variant behind."""

    def __init__(self) -> None:
        self.functions: dict[Compiled, None] = {}

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        token = watching.observing.set(self)
        try:
            yield
        finally:
            watching.observing.reset(token)
            for function in self.functions:
                function.forget(self)
