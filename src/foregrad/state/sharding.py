"""What stands in for the hooks of FSDP2's modules, and the state that it reads and writes."""

from typing import Any

from foregrad import torch_compat
from foregrad.capture.sharding import Unit
from foregrad.capture.tracer import Tracer
from foregrad.state.heap import Heap, Refusal
from foregrad.state.substitutes import Substitute, calling
from foregrad.torch_compat import fsdp


class ShardedModules:
    def __init__(self, tracer: Tracer, heap: Heap) -> None:
        self.tracer, self.heap, self.reads = tracer, heap, heap.reads
        self.units, self.finished = dict[Any, Unit](), list[Unit]()

    def substitute(self, hook: Any, args: list[Any]) -> Substitute:
        kind = fsdp.hook_kind(hook)
        return None if kind is None else (self._before if kind == "before" else self._after)(*args)

    def _before(self, state: Any, module: Any, args: Any, kwargs: Any) -> Substitute:
        if state in self.units:
            raise Refusal("calls a module of FSDP2 twice")
        unit = self.units[state] = Unit(self.tracer, state, self.finished)
        reads, path = self.reads, f"the sharding of {self.reads.path_of(module)}"
        reads.constant(state, path)
        reads.require(f"{reads.names[id(state)]} is {reads.bind(state)}", path)
        reads.require(f"{reads.bind(fsdp.settings_of)}({reads.bind(state)}) == {reads.bind(unit.settings)}", path)
        reads.require(f"not {reads.bind(torch_compat.has_saved_tensor_hooks)}()", "whether a checkpoint surrounds it")
        for table, name in (place for weight in unit.weights for place in weight.places):
            reads.constant(table, path)
            self.heap.item(table, name)
            self.heap.set_item(table, name)
        self.heap.consume((args, kwargs))
        return calling(unit.before, [args, kwargs], {})

    def _after(self, state: Any, module: Any, args: Any, result: Any) -> Substitute:
        def after(*_: Any) -> Any:
            made = (unit := self.units[state]).after(result)
            self.finished.append(unit)
            return made

        self.heap.consume(result)
        return after
