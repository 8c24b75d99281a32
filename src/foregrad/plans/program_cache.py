"""Keeps programs in the cache, under a digest of the trace that they were made from."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from foregrad import backends, torch_compat
from foregrad.capture.backward import Backward
from foregrad.capture.trace import Trace
from foregrad.ir.graph import Graph, Node, Value
from foregrad.ir.kinds import Kinds
from foregrad.ir.types import TensorType
from foregrad.native import cache
from foregrad.serial import Encoder, NotSerializable

Entry = dict[str, Any]


class ProgramCache:
    """The entries of one trace. One that calls Python objects cannot be described, and has none."""

    def __init__(self, trace: Trace, settings: list[str] | None, bundled: dict[str, bytes] | None = None) -> None:
        """`settings` are whatever else the programs depend on. With None, nothing is kept."""
        self.kinds, self.likeliest, self.forward_key = Kinds(), [*trace.backwards.values()], None
        self.encoder = _BriefEncoder(self.kinds)
        if settings:
            self.forward_key = _digest((settings, environment()), lambda: _describe(self.encoder, trace))
        # A saved program takes these along.
        self.used = dict(bundled) if bundled and self.forward_key in bundled else {}

    def backward_key(self, context: Any, backward: Backward, tangents: list[Value]) -> str | None:
        encoder, is_described = _BriefEncoder(self.kinds), any(backward is other for other in self.likeliest)
        encoder.values = dict(self.encoder.values)
        return self.forward_key and _digest(
            (self.forward_key, context),
            lambda: [is_described or _graph(encoder, backward.graph), encoder.item(tuple(tangents))],
        )

    def get(self, key: str | None) -> Entry | None:
        if not (key and (data := self.used.get(key) or cache.get(key))):
            return None
        self.used[key] = data
        return json.loads(data)

    def put(self, key: str, entry: Entry) -> None:
        self.used[key] = json.dumps(entry).encode()
        cache.put(key, self.used[key])


class _BriefEncoder(Encoder):
    """For a key. It spells out only the first node of each kind, and each type once."""

    def __init__(self, kinds: Kinds) -> None:
        super().__init__()
        self.kinds, self.spelt, self.types = kinds, dict[Hashable, int](), dict[TensorType, int]()

    def node(self, node: Node) -> Any:
        if (number := self.spelt.get(key := (self.kinds[node], node.origin[1:]))) is None:
            self.spelt[key] = len(self.spelt)
            return super().node(node)
        return number, [*map(super().value, (*node.inputs, *node.results))]

    def value(self, value: Value) -> Any:
        return super().value(value), self.type(value.type)

    def type(self, type: TensorType) -> Any:
        if (number := self.types.get(type)) is None:
            self.types[type] = len(self.types)
            return super().type(type)
        return number


def _digest(context: Any, describe: Callable[[], Any]) -> str | None:
    try:
        text = json.dumps([context, describe()], check_circular=False)
    except NotSerializable:
        return None
    return f"{hashlib.sha256(text.encode()).hexdigest()[:40]}.json"


def _describe(encoder: Encoder, trace: Trace) -> Any:
    """All that lowering reads of it."""
    inputs = [
        (info.input.value, info.input.live, info.data, info.changes_contents_or_layout, info.is_plain_update)
        for info in trace.metadata.inputs
    ]
    places = [info.place[0] for info in trace.metadata.tensors if info.place]
    backwards = [
        (
            trace.regions.index(region),
            _graph(encoder, backward.graph),
            encoder.item((backward.shapes_only, backward.unchecked, *map(tuple, backward.seeds.values()))),
        )
        for region, backward in trace.backwards.items()
    ]
    bounds = sorted((atom, bound) for atom, bound in trace.symbols.lowest.items() if atom in trace.symbols.values)
    return _graph(encoder, trace.forward), encoder.item((*inputs, *places)), backwards, len(trace.regions), bounds


def _graph(encoder: Encoder, graph: Graph) -> Any:
    """Operators are called by name, so of another library's only the schema matters."""
    foreign = sorted({node.op for node in graph.nodes if not node.op.startswith(("aten.", "prim."))})
    return encoder.graph(graph), [str(torch_compat.schema_of(torch_compat.operator_named(op))) for op in foreign]


def environment() -> list[str]:
    """All that lowering asks of the software and of the processor."""
    return [_package_digest(), torch.__version__, *backends.hardware()]


@functools.cache
def _package_digest() -> str:
    """It covers the operator table and the decompositions too."""
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):  # pathlib would take three times as long
        for name in sorted(name for name in names if name.endswith((".py", ".yaml", ".h"))):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(file.readall() + b"\0")
    return digest.hexdigest()
