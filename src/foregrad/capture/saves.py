"""What eager keeps for some autograd nodes, as values of the trace.

A backward that is recorded later may read what the first one did not: `det` uses its LU factors, but its input under
`create_graph`. It can reach only what the nodes hold, so the forward keeps all of that, or the means to rebuild it.
"""

import functools
import gc
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from foregrad import torch_compat
from foregrad.capture.inputs import is_traced
from foregrad.capture.subclasses import parts_of
from foregrad.capture.tracer import Tracer
from foregrad.ir import prims
from foregrad.ir.graph import Node, Value, free_values


class Saves(NamedTuple):
    values: tuple[Value, ...]
    shapes_only: tuple[Value, ...]  # no derivative of any order depends on their contents
    unchecked: tuple[Value, ...]  # held outside autograd, which lets them be overwritten and reads what is there
    as_objects: tuple[Value, ...]  # an input is saved itself, and not as a view, so assigning to its `.data` shows
    as_both: tuple[Value, ...]  # those of them of which a view is saved too


_HOOKS = "foregrad_hooks"  # in a node's metadata
_STATISTICS = "running_mean", "running_var"


def _batch_norm(node: Any) -> Collection[str]:
    if torch_compat.is_training_node(node):
        return _STATISTICS
    return () if node.next_functions[1][0] else ("input",)


_SIZED_BY_SELF = (
    "Gather MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D AvgPool2D AvgPool3D "
    "AdaptiveAvgPool2D AdaptiveAvgPool3D ReflectionPad1D ReflectionPad2D ReflectionPad3D ReplicationPad1D "
    "ReplicationPad2D ReplicationPad3D NllLoss NllLoss2D Take"
)
# The saved tensors that a node needs only for their shapes. An entry that is missing here costs memory, and no more.
_SHAPES_ONLY: dict[str, Callable[[Any], Collection[str]]] = {
    **{f"{name}Backward0": lambda node: ("self",) for name in _SIZED_BY_SELF.split()},
    **{f"{name}Backward0": _batch_norm for name in ("NativeBatchNorm", "NativeBatchNormLegit", "CudnnBatchNorm")},
    "NativeBatchNormBackwardBackward0": lambda node: _STATISTICS if torch_compat.is_training_node(node) else (),
    "NativeLayerNormBackward0": lambda node: ("bias",),
    "ConvolutionBackward0": lambda node: () if node.next_functions[1][0] else ("input",),
}


def saves_of(
    tracer: Tracer, nodes: Iterable[Any], recorded: Sequence[Node] = (), written: Sequence[Value] = ()
) -> Saves:
    """`recorded` is their backward with its dead code, which shows all that a checkpoint's replay reads. It overwrites
    the inputs in `written`."""
    checked, shaped, held = list[Tensor](), list[Tensor](), [*tracer.reached_in_backward.values()]
    loose, checkpoints = list[Tensor](), set[Any]()
    for node in nodes:
        rule = _SHAPES_ONLY.get(type(node).__name__)
        slots, sized = torch_compat.saved_slots(node), rule(node) if rule else ()
        for name, item, unpack in slots:  # grows as the loop goes
            if unpack is None:
                (shaped if name in sized else checked).append(item)
            elif (arguments := torch_compat.checkpoint_slots(unpack)) is None:
                loose += _tensors_behind(item)
            elif unpack not in checkpoints:
                checkpoints.add(unpack)
                slots += arguments
        if tracer.has_hooks:
            loose += _tensors_behind(hooks_on(node))
        if torch_compat.is_python_node(node):
            loose += _tensors_behind([*vars(node).values()])
    values = functools.partial(_values, tracer)
    roots, shapes_only = prims.view_roots([*recorded]), dict.fromkeys(values(shaped))
    read = (roots.get(value, value) for node in recorded if _may_read_contents(node) for value in node.inputs)
    for value in (*values(checked), *values(loose), *read):
        shapes_only.pop(value, None)
    needed = dict.fromkeys([*values(checked), *values(loose), *free_values(recorded), *written])
    unchecked = {*values([*held, *loose]), *written}.difference(values([*checked, *shaped]))
    inputs = {id(added.tensor) for added in tracer.inputs}
    objects = {*values(item for item in (*checked, *shaped) if id(item) in inputs or not is_traced(item))}
    both = objects.intersection(values(item for item in checked if id(item) not in inputs and is_traced(item)))
    chosen = (tuple(value for value in needed if value in kind) for kind in (unchecked, objects, both))
    return Saves((*(needed | shapes_only),), (*shapes_only,), *chosen)


def note_hook(tracer: Tracer, tensor: Tensor, hook: Callable[..., Any]) -> None:
    """Its closure may hold tensors that it reads only in some backwards."""
    node: Any = tensor.grad_fn
    if node:
        node.metadata.setdefault(_HOOKS, []).append(hook)
        tracer.has_hooks = True


def hooks_on(node: Any) -> list[Callable[..., Any]]:
    """Those that the function has put on its results."""
    return node.metadata.get(_HOOKS, [])


def saves_tensors(node: Any) -> bool:
    """Whether a backward that does not retain the graph leaves the node unable to run again."""
    return type(node).__name__ == "CopySlices" or bool(torch_compat.saved_slots(node))


def checkpoints_of(nodes: Iterable[Any]) -> set[Any]:
    hooks = {unpack for node in nodes for _, _, unpack in torch_compat.saved_slots(node) if unpack}
    return {unpack for unpack in hooks if torch_compat.checkpoint_slots(unpack) is not None}


def _may_read_contents(node: Node) -> bool:
    return node.op != prims.VIEW and "_backward" not in node.op


def _values(tracer: Tracer, tensors: Iterable[Tensor]) -> Iterator[Value]:
    """Those from before the latest recording. A real tensor that the trace never used has none."""
    memory = tracer.memory
    for tensor in tensors:
        traced = tensor if is_traced(tensor) else tracer.lifted.get(id(tensor))
        for part in () if traced is None else parts_of(traced):
            storage = memory.storages.get(torch_compat.storage_id(part))
            if storage and storage.recording < memory.recording:
                yield storage.whole or storage.root


def _tensors_behind(root: Any) -> Iterator[Tensor]:
    """In containers, objects and closures. A module's own are found when a backward uses them."""
    stack, seen = [root], dict[int, Any]()
    while stack:
        if id(item := stack.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, types.FunctionType):
            stack += [item.__closure__, item.__defaults__]
        elif not isinstance(item, type | types.ModuleType | types.FrameType | nn.Module | Tracer):
            stack += gc.get_referents(item)
