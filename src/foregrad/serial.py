"""Graphs, types and literals as JSON data. docs/saved-programs.md gives the format, which saved files depend on."""

import base64
import math
from typing import Any

import torch
from torch import Tensor

from foregrad.ir.graph import Graph, Node, Origin, Phase, Value
from foregrad.ir.sizes import Formula, Scope
from foregrad.ir.types import TensorType
from foregrad.tensor_types import from_torch_dtype, reinterpret, type_of

_KINDS = {kind.__name__: kind for kind in (int, float, bool)}
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


class NotSerializable(Exception):
    """Its message names the thing."""


class Encoder:
    """Values are numbered as they are met. `tables` gives their types."""

    def __init__(self) -> None:
        self.values: dict[Value, int] = {}

    def tables(self) -> dict[str, Any]:
        types: dict[TensorType, int] = {}
        values = [types.setdefault(value.type, len(types)) for value in self.values]
        return {"values": values, "types": [*map(self.type, types)]}

    def value(self, value: Value) -> int:
        return self.values.setdefault(value, len(self.values))

    def type(self, type: TensorType) -> list[Any]:
        return [self.item(type.shape), self.item(type.strides), type.dtype.name, type.device, type.sparse]

    def graph(self, graph: Graph) -> dict[str, Any]:
        inputs = [*map(self.value, graph.inputs)]
        return {"inputs": inputs, "nodes": [*map(self.node, graph.nodes)], "outputs": [*map(self.value, graph.outputs)]}

    def node(self, node: Node) -> dict[str, Any]:
        optional = {
            "kwargs": node.kwargs and {name: self.item(item) for name, item in node.kwargs.items()},
            "writes": node.writes,
            "ordered": node.ordered,
            "backward": node.origin.phase is Phase.BACKWARD,
            "recompute": node.origin.recompute,
            "fuses_draws": node.origin.fuses_rng,
            "sensitive": node.origin.is_sensitive,
        }
        args, outputs = self.item(node.args), [value and self.value(value) for value in node.outputs]
        return {
            "op": node.op,
            "args": args,
            "outputs": outputs,
            **{key: field for key, field in optional.items() if field},
        }

    def item(self, item: Any) -> Any:
        kind = type(item)
        if item is None or kind in (int, bool, str):
            return item
        if kind is Value:
            return {"value": self.value(item)}
        if kind in (tuple, torch.Size):
            return [self.item(part) for part in item]
        if kind is float:
            return item if math.isfinite(item) else {"float": "-" * (math.copysign(1, item) < 0) + repr(abs(item))}
        if kind is complex:
            return {"complex": self.item((item.real, item.imag))}
        if kind is TensorType:
            return {"type": self.type(item)}
        if kind is Graph:
            return {"graph": self.graph(item)}
        if kind is Formula:
            return {"formula": [item.kind.__name__, item.terms]}
        if kind in _NAMED:
            return {"torch": str(item).removeprefix("torch.")}
        if kind is torch.device:
            return {"device": str(item)}
        if kind is Tensor and type_of(item).is_dense:
            flat = reinterpret(item.cpu(), type_of(item)._replace(shape=(item.numel(),), strides=(1,)), 0)
            return {
                "tensor": [self.type(type_of(item)), base64.b64encode(flat.view(torch.uint8).numpy().data).decode()]
            }
        raise NotSerializable(f"a {kind.__name__}")


class Decoder:
    def __init__(self, scope: Scope, tables: dict[str, Any] | None = None) -> None:
        self.scope, self.values = scope, dict[int, Value]()
        self.types = [*map(self.type, tables["types"])] if tables else []
        self.type_numbers = tables["values"] if tables else []

    def value(self, number: int) -> Value:
        if number not in self.values:
            self.values[number] = Value(self.types[self.type_numbers[number]])
        return self.values[number]

    def type(self, data: list[Any]) -> TensorType:
        shape, strides, dtype, device, sparse = data
        return TensorType(self.item(shape), self.item(strides), from_torch_dtype(_named(dtype)), device, sparse)

    def graph(self, data: dict[str, Any]) -> Graph:
        inputs, outputs = (tuple(map(self.value, data[key])) for key in ("inputs", "outputs"))
        return Graph(inputs, tuple(map(self.node, data["nodes"])), outputs)

    def node(self, data: dict[str, Any]) -> Node:
        phase = Phase.BACKWARD if "backward" in data else Phase.FORWARD
        return Node(
            data["op"],
            self.item(data["args"]),
            tuple([None if number is None else self.value(number) for number in data["outputs"]]),
            Origin(None, phase, "recompute" in data, "fuses_draws" in data, "sensitive" in data),
            {name: self.item(item) for name, item in data.get("kwargs", {}).items()},
            tuple(data.get("writes", ())),
            "ordered" in data,
        )

    def item(self, data: Any) -> Any:
        if type(data) is list:
            return tuple([self.item(part) for part in data])
        if type(data) is not dict:
            return data
        match next(iter(data.items())):
            case "value", number:
                return self.value(number)
            case "graph", fields:
                return self.graph(fields)
            case "float", text:
                return float(text)
            case "complex", parts:
                return complex(*self.item(parts))
            case "type", fields:
                return self.type(fields)
            case "formula", [kind, terms]:
                return Formula(self.item(terms), self.scope, _KINDS[kind])
            case "torch", name:
                return _named(name)
            case "device", name:
                return torch.device(name)
            case "tensor", [fields, text]:
                layout = self.type(fields)
                raw = torch.UntypedStorage.from_buffer(base64.b64decode(text), dtype=torch.uint8)
                empty = torch.empty(0, dtype=_named(layout.dtype.name), device="cpu")
                return empty.set_(raw, 0, layout.shape, layout.strides).to(layout.device)
        raise ValueError(f"{data} is no literal")


def _named(name: str) -> Any:
    if not isinstance(item := vars(torch).get(name), _NAMED):
        raise ValueError(f"torch has no dtype, layout or memory format {name!r}")
    return item
