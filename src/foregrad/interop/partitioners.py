"""Our partitioners for a joint FX graph, with the interface of PyTorch's.

The choice is made on a sketch of the graph in our IR, which has only what a partitioner looks at.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from foregrad import partition, torch_compat
from foregrad.capture.operators import facts_of
from foregrad.descriptors import SavedForBackwardsAOTOutput
from foregrad.interop.joint import EXPOSED, must_run
from foregrad.ir import prims
from foregrad.ir.graph import Graph, Node, Origin, Value
from foregrad.ir.types import TensorType
from foregrad.plans.plan import Partitioner
from foregrad.symbolic import SYMBOLIC
from foregrad.tensor_types import from_torch_dtype

Halves = tuple[fx.GraphModule, fx.GraphModule]
_RECOMPUTED = (True, CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def default_partition(
    joint_module: fx.GraphModule, _joint_inputs: Any, *, num_fwd_outputs: int, static_lifetime_input_indices: Any = None
) -> Halves:
    """Saves what the backward reads, as eager does."""
    return _split(joint_module, num_fwd_outputs, partition.default_partition)


def min_cut_rematerialization_partition(
    joint_module: fx.GraphModule,
    _joint_inputs: Any,
    compiler: str = "inductor",
    *,
    num_fwd_outputs: int,
    static_lifetime_input_indices: Any = None,
) -> Halves:
    """Saves the fewest bytes from which pointwise work can rebuild the rest. `compiler` makes no difference."""
    return _split(joint_module, num_fwd_outputs, partition.min_cut_partition)


OWN: dict[Callable[..., Halves], Partitioner] = {
    default_partition: partition.default_partition,
    min_cut_rematerialization_partition: partition.min_cut_partition,
}


def outputs_of(module: fx.GraphModule) -> list[Any]:
    return torch_compat.tree_flatten(module.graph.output_node().args)[0]


def effects_of(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call") and must_run(node)]


def _split(module: fx.GraphModule, count: int, partitioner: Partitioner) -> Halves:
    nodes, outputs = [node for node in module.graph.nodes if node.op != "output"], outputs_of(module)
    tangents = [node for node in nodes if node.op == "placeholder" and "tangents" in str(node.target)]
    primals = [node for node in nodes if node.op == "placeholder" and node not in tangents]
    needed, late = ancestors(outputs[:count], ()), set(tangents)
    for node in nodes:
        is_tagged = "backward" in node.meta.get("partitioner_tag", "") and node not in needed
        if is_tagged or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    early_effects, late_effects = (
        [node for node in effects_of(module) if (node in late) == is_late] for is_late in (False, True)
    )

    sketch = _Sketch(nodes, late, outputs, count)
    cut = set(partitioner(sketch.joint))
    saved = [node for node in nodes if sketch.values.get(node) in cut]
    numbers = {node for node in nodes if node not in late and isinstance(node.meta.get("val"), SYMBOLIC)}
    replayed = ancestors([*outputs[count:], *late_effects], {*saved, *numbers})
    saved = [node for node in saved if node in replayed]
    # A compiler must be able to bind every symbol in a saved tensor's sizes.
    passed = [node for node in nodes if node in numbers and (node in replayed or _is_symbol(node))]

    descs = module.graph.output_node().meta.get("desc") or [None] * len(outputs)
    saved_descs = map(SavedForBackwardsAOTOutput, range(len(saved) + len(passed)))
    forward = extract(
        module, primals, [*outputs[:count], *saved, *passed], early_effects, [*descs[:count], *saved_descs]
    )
    return forward, extract(module, [*passed, *saved, *tangents], outputs[count:], late_effects, descs[count:])


def ancestors(roots: Iterable[Any], stops: Collection[fx.Node]) -> set[fx.Node]:
    found, stack = set(), [root for root in roots if isinstance(root, fx.Node)]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += () if node in stops else node.all_input_nodes
    return found


def extract(
    module: fx.GraphModule,
    inputs: Sequence[fx.Node],
    outputs: Sequence[Any],
    effects: Sequence[fx.Node],
    descs: Any,
    names: Sequence[str] = (),
) -> fx.GraphModule:
    """The part of a graph that leads from some of its nodes to others."""
    graph, copies = fx.Graph(), {}
    for node, name in zip(inputs, names or [node.name for node in inputs], strict=True):
        copies[node] = graph.placeholder(name)
        copies[node].meta = dict(node.meta)
    wanted = ancestors([*outputs, *effects], copies)
    for node in module.graph.nodes:
        if node in wanted and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(tuple(outputs), copies.__getitem__)).meta["desc"] = descs
    return fx.GraphModule(module, graph)


class _Sketch:
    def __init__(self, nodes: Sequence[fx.Node], late: Collection[fx.Node], outputs: Sequence[Any], count: int) -> None:
        self.values = {
            node: Value(_bulk(node.meta["val"])) for node in nodes if isinstance(node.meta.get("val"), Tensor)
        }
        early, later = (
            tuple(part for node in nodes if (node in late) == side for part in self._nodes(node))
            for side in (False, True)
        )
        inputs = [node for node in nodes if node.op == "placeholder"]
        primals, tangents = (self._listed(node for node in inputs if (node in late) == side) for side in (False, True))
        forward = Graph(primals, early, self._listed(outputs[:count]))
        whole = Graph((*primals, *tangents), (*early, *later), self._listed(outputs))
        exposed = self._listed(node for node in inputs if EXPOSED in node.meta)
        self.joint = partition.Joint(whole, forward, frozenset(tangents), frozenset(), frozenset(exposed))

    def _listed(self, nodes: Iterable[Any]) -> tuple[Value, ...]:
        return tuple(self.values[node] for node in nodes if isinstance(node, fx.Node) and node in self.values)

    def _results(self, node: fx.Node) -> tuple[Value, ...]:
        if isinstance(node.meta.get("val"), list | tuple):
            return tuple(value for user in node.users for value in self._results(user))
        return self._listed([node])

    def _nodes(self, node: fx.Node) -> list[Node]:
        if node.op == "placeholder" or node.target is operator.getitem or isinstance(node.meta.get("val"), SYMBOLIC):
            return []
        facts = facts_of(node.target) if isinstance(node.target, torch_compat.Operator) else None
        operands, results = self._listed(node.all_input_nodes), self._results(node)
        origin = Origin(recompute=node.meta.get("recompute") in _RECOMPUTED)
        if facts and facts.is_view:
            return [Node(prims.VIEW, (operands[0], 0), (result,), origin) for result in results]
        is_ordered = must_run(node)
        is_cheap = facts and (facts.is_pointwise or facts.packet in ("aten._to_copy", "aten.full")) and not is_ordered
        op = prims.CONSTANT if node.op == "get_attr" else prims.COPY if is_cheap else "opaque"
        return [Node(op, operands, results, origin, ordered=is_ordered)]


def _bulk(fake: Tensor) -> TensorType:
    return TensorType((torch_compat.hint_of(fake.numel()),), (1,), from_torch_dtype(fake.dtype))


def _is_symbol(node: fx.Node) -> bool:
    return torch_compat.symbol_of(node.meta["val"]).is_symbol
