"""A trace, with the variants of its backward, as JSON data."""

import functools
from collections.abc import Callable, Mapping
from itertools import repeat
from typing import Any

from foregrad import torch_compat
from foregrad.capture.backward import Backward, Types
from foregrad.capture.inputs import Edge, Input
from foregrad.capture.metadata import InputInfo, Metadata, OutputInfo, OutputKind
from foregrad.capture.placeholder import ViewCall
from foregrad.capture.regions import Region, StoredLeaf, StoredNode, is_leaf
from foregrad.capture.symbols import Reading, Symbols
from foregrad.capture.trace import Trace
from foregrad.capture.variants import Differentiable, StoredVariants, Variants
from foregrad.ir.sizes import Scope
from foregrad.ir.types import TensorType
from foregrad.serial import Decoder, Encoder, NotSerializable

Data = dict[str, Any]
_VALUE_LISTS = (
    "shapes_only",
    "unchecked",
    "as_objects",
    "as_both",
    "quiet",
)  # of a backward; each is left out if it is empty


def write_symbols(symbols: Symbols) -> Data:
    values = {name: Encoder().item(value) for name, value in symbols.values.items()}
    return {
        "enabled": symbols.enabled,
        "readings": symbols.readings,
        "measured": symbols.measured,
        "values": values,
        "lowest": symbols.lowest,
    }


def read_symbols(data: Data) -> Symbols:
    symbols = Symbols(data["enabled"])
    symbols.readings = {name: Reading(*reading) for name, reading in data["readings"].items()}
    symbols.values = {name: Decoder(Scope()).item(value) for name, value in data["values"].items()}
    symbols.measured, symbols.lowest = data["measured"], data["lowest"]
    return symbols


class TraceWriter(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.autograd_nodes: dict[Any, int] = {}
        self.operators: set[str] = set()

    def node(self, node: Any) -> Data:
        self.operators.add(node.op)
        return super().node(node)

    def trace(self, trace: Trace) -> Data:
        metadata = trace.metadata
        numbers: dict[Any, int] = {info.input: number for number, info in enumerate(metadata.inputs)}
        numbers |= {info: number for number, info in enumerate(metadata.tensors)}
        return {
            "grad_enabled": trace.grad_enabled,
            "forward": self.graph(trace.forward),
            "inputs": [self._input(info, numbers) for info in metadata.inputs],
            "tensors": [self._tensor(info, numbers) for info in metadata.tensors],
            "outputs": [numbers[info] for info in metadata.outputs],
            "regions": [self._region(region, trace.backwards.get(region)) for region in trace.regions],
            "real_edges": [[self._edge(edge), numbers[added]] for edge, added in trace.real_edges.items()],
            "conditions": self.item(trace.conditions),
            **({"spent": [*trace.spent], "spent_inputs": [*trace.spent.values()]} if trace.spent else {}),
        }

    def variants(self, trace: Trace, variants: Mapping[Region, Variants]) -> list[Data]:
        """For each region, all but the backward that the trace itself has."""
        return [
            {
                "final": [
                    self._backward(final)
                    for final in variants[region].complete().finals
                    if final is not trace.backwards.get(region)
                ],
                "differentiable": [*map(self._differentiable, variants[region].differentiables)],
            }
            for region in trace.regions
        ]

    def _edge(self, edge: Edge | None) -> list[Any] | None:
        return edge and [self._autograd_node(edge.node), edge.index, is_leaf(edge)]

    def _edges(self, edges: Any) -> list[Any]:
        return [*map(self._edge, edges)]

    def _autograd_node(self, node: Any) -> int:
        return self.autograd_nodes.setdefault(node, len(self.autograd_nodes))

    def _types(self, types: Types) -> list[Any]:
        if not all(isinstance(type, TensorType) for type in types.values()):
            raise NotSerializable("a tensor subclass")
        return [[self._edge(edge), self.item(type)] for edge, type in types.items()]

    def _input(self, info: InputInfo, numbers: dict[Any, int]) -> Data:
        added = info.input
        if added.hooks:
            raise NotSerializable("a hook on an input that the function differentiates by")
        return {
            **({"has_no_hooks": True} if added.hooks is not None else {}),
            "value": self.value(added.value),
            "live": self.value(added.live),
            "edge": self._edge(added.edge),
            "written_in_backward": added.written_in_backward,
            "reads_position": added.reads_position,
            "data": self.item(info.data),
            "bumps_version": info.bumps_version,
            "restrides": [self._call(call, numbers) for call in info.restrides],
            "rebound": numbers.get(info.rebound),
            "history": numbers.get(info.history),
            "detached": info.detached,
            "requires_grad": info.requires_grad,
            "new_edge": self._edge(info.edge),
        }

    def _tensor(self, info: OutputInfo, numbers: dict[Any, int]) -> Data:
        if info.wraps:
            raise NotSerializable("a tensor subclass")
        return {
            "kind": info.kind.name.lower(),
            "type": self.type(info.type),
            "edge": self._edge(info.edge),
            "retains_grad": info.retains_grad,
            "input": numbers.get(info.input),
            "place": self.item(info.place),
            "view": info.view and [numbers[info.view[0]], self._call(info.view[1], numbers)],
            **({"is_lone_view": True} if info.is_lone_view else {}),
        }

    def _call(self, call: ViewCall, numbers: dict[Any, int]) -> Data:
        return {
            "call": numbers.setdefault(id(call.kwargs), len(numbers)),
            "op": call.op and str(call.op),
            "args": self.item(call.args),
            "kwargs": {name: self.item(item) for name, item in call.kwargs.items()},
            "grad_enabled": call.grad_enabled,
            "position": call.position,
        }

    def _region(self, region: Region, backward: Backward | None) -> Data:
        nodes = [*map(self._autograd_node, region.nodes)]
        return {"nodes": nodes, "exits": self._edges(region.exits), "backward": backward and self._backward(backward)}

    def _backward(self, backward: Backward) -> Data:
        return {
            "graph": self.graph(backward.graph),
            "tangents": self._types(backward.tangents),
            "seeds": [self.value(seed) for (seed,) in backward.seeds.values()],
            "gradients": self._types(backward.gradients),
            "conditions": self.item(backward.conditions),
            "wanted": self._edges(backward.wanted),
            **{name: self.item(getattr(backward, name)) for name in _VALUE_LISTS if getattr(backward, name)},
        }

    def _differentiable(self, backward: Differentiable) -> Data:
        return {
            "tangents": self._types(backward.tangents),
            "need_grad": self._edges(backward.need_grad),
            "wanted": self._edges(backward.wanted),
            "trace": self.trace(backward.trace),
            "exits": self._edges(backward.exits),
            "variants": self.variants(backward.trace, backward.variants),
            **({"writes": self.item(backward.writes)} if backward.writes else {}),
        }


class TraceReader(Decoder):
    def __init__(self, symbols: Symbols, tables: Data) -> None:
        super().__init__(symbols, tables)
        self.symbols, self.autograd_nodes = symbols, dict[int, StoredNode]()
        self.input_edges: list[Edge | None] = []

    def trace(self, data: Data) -> Trace:
        inputs, calls = [*map(self._input, data["inputs"])], dict[int, Any]()
        self.input_edges = self.input_edges or [added.edge for added in inputs]
        tensors: list[OutputInfo] = []
        for record in data["tensors"]:
            tensors.append(self._tensor(record, inputs, tensors, calls))
        changes = tuple(self._change(*pair, tensors, calls) for pair in zip(data["inputs"], inputs, strict=True))
        metadata = Metadata(changes, tuple(tensors[n] for n in data["outputs"]), tuple(tensors), frozenset(), ())
        regions = {self._region(record): record["backward"] for record in data["regions"]}
        return Trace(
            None,
            self.symbols,
            self.item(data["grad_enabled"]),
            self.graph(data["forward"]),
            metadata,
            [*regions],
            {region: self._backward(record) for region, record in reversed(regions.items()) if record},
            {self._edge(edge): inputs[number] for edge, number in data["real_edges"]},
            self.input_edges,
            self.item(data["conditions"]),
            spent=dict(zip(data.get("spent", ()), data.get("spent_inputs", repeat(())), strict=False)),
        )

    def variants(self, trace: Trace, read: Callable[[], list[Data]]) -> dict[Region, Variants]:
        def add(position: int, variants: Variants) -> None:
            variants.finals += map(self._backward, read()[position]["final"])
            variants.differentiables += map(self._differentiable, read()[position]["differentiable"])

        numbered = enumerate(trace.regions)
        return {region: StoredVariants(trace, region, functools.partial(add, n)) for n, region in numbered}

    def _edge(self, data: list[Any] | None) -> Any:
        if data and data[0] not in self.autograd_nodes:
            self.autograd_nodes[data[0]] = StoredLeaf() if data[2] else StoredNode()
        return data and Edge(self.autograd_nodes[data[0]], data[1])

    def _types(self, data: list[Any]) -> Types:
        return {self._edge(edge): self.item(type) for edge, type in data}

    def _input(self, data: Data) -> Input:
        untraced: Any = None
        added = Input(self.value(data["value"]), None, untraced, self._edge(data["edge"]), 0, self.value(data["live"]))
        added.written_in_backward, added.reads_position = data["written_in_backward"], data["reads_position"]
        added.hooks = () if data.get("has_no_hooks") else None
        return added

    def _change(self, data: Data, added: Input, tensors: list[OutputInfo], calls: dict[int, Any]) -> InputInfo:
        return InputInfo(
            added,
            self.item(data["data"]),
            data["bumps_version"],
            tuple(self._call(call, calls) for call in data["restrides"]),
            _at(tensors, data["rebound"]),
            _at(tensors, data["history"]),
            data["detached"],
            data["requires_grad"],
            self._edge(data["new_edge"]),
        )

    def _tensor(self, data: Data, inputs: list[Input], earlier: list[OutputInfo], calls: dict[int, Any]) -> OutputInfo:
        return OutputInfo(
            OutputKind[data["kind"].upper()],
            self.type(data["type"]),
            self._edge(data["edge"]),
            data["retains_grad"],
            _at(inputs, data["input"]),
            self.item(data["place"]),
            data["view"] and (earlier[data["view"][0]], self._call(data["view"][1], calls)),
            is_lone_view=data.get("is_lone_view", False),
        )

    def _call(self, data: Data, calls: dict[int, Any]) -> ViewCall:
        kwargs = calls.setdefault(data["call"], {name: self.item(item) for name, item in data["kwargs"].items()})
        op = data["op"] and torch_compat.operator_named(data["op"])
        return ViewCall(op, self.item(data["args"]), kwargs, data["grad_enabled"], data["position"])

    def _region(self, data: Data) -> Region:
        nodes: Any = {self._edge([number, 0, False]).node: [] for number in data["nodes"]}
        return Region(nodes, {self._edge(edge): number for number, edge in enumerate(data["exits"])})

    def _backward(self, data: Data) -> Backward:
        tangents = self._types(data["tangents"])
        return Backward(
            self.graph(data["graph"]),
            tangents,
            {edge: [self.value(seed)] for edge, seed in zip(tangents, data["seeds"], strict=True)},
            self._types(data["gradients"]),
            self.item(data["conditions"]),
            frozenset(map(self._edge, data["wanted"])),
            **{name: self.item(data[name]) for name in _VALUE_LISTS if name in data},
        )

    def _differentiable(self, data: Data) -> Differentiable:
        trace = self.trace(data["trace"])
        return Differentiable(
            self._types(data["tangents"]),
            frozenset(map(self._edge, data["need_grad"])),
            frozenset(map(self._edge, data["wanted"])),
            trace,
            tuple(map(self._edge, data["exits"])),
            self.variants(trace, lambda: data["variants"]),
            self.item(data["writes"]) if "writes" in data else (),
        )


def _at(items: list[Any], number: int | None) -> Any:
    return None if number is None else items[number]
