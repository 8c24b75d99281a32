"""Orders a trace's inputs and outputs as AOTAutograd does, and gives each its descriptor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from foregrad import descriptors as d
from foregrad import torch_compat
from foregrad.capture.inputs import Edge, Input
from foregrad.capture.metadata import OutputInfo
from foregrad.capture.numbers import undisguised
from foregrad.capture.regions import Region
from foregrad.capture.subclasses import Shell, WrapperType, shell_of
from foregrad.capture.trace import Trace
from foregrad.capture.tracer import active_tracer
from foregrad.ir.graph import Value
from foregrad.runtime import trees
from foregrad.symbolic import from_torch

Named = tuple[d.AOTInput, Any]


class Slot(NamedTuple):
    desc: Any
    item: Any  # a value, a formula or a constant


def named_state(module: nn.Module) -> list[Named]:
    parameters = ((d.ParamAOTInput(name), tensor) for name, tensor in module.named_parameters(remove_duplicate=False))
    return [
        *parameters,
        *((d.BufferAOTInput(name), tensor) for name, tensor in module.named_buffers(remove_duplicate=False)),
    ]


def announcing(function: Callable[..., Any], leading: Sequence[d.AOTInput], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function, and tells a tracer what its graph is to take: a module's state, then the flat arguments.

    `leading` describes the first of those.
    """
    tracer = active_tracer()
    if tracer and tracer.for_fx and not tracer.arguments:
        state = named_state(function) if isinstance(function, nn.Module) else []
        leaves = torch_compat.tree_flatten((args, kwargs))[0]
        plain = (d.PlainAOTInput(position) for position in range(len(leaves) - len(leading)))
        with torch_compat.no_function_modes():
            tracer.arguments = [(desc, tracer.lift(real)) for desc, real in state]
        tracer.arguments += zip([*leading, *plain], (from_torch(undisguised(leaf)) for leaf in leaves), strict=True)
    return function(*args, **kwargs)


class Signature:
    def __init__(self, trace: Trace, results: trees.Tree, keeps_mutations: bool, takes_closures: bool = True) -> None:
        """With `keeps_mutations`, a graph that has no backward writes to its inputs itself. Without `takes_closures`,
        tensors that are no arguments are left out."""
        self.trace, self.tracer = trace, trace.tracer
        self.primals: list[Slot] = []
        self.desc_of: dict[Input, Any] = {}
        self._add_primals()
        if not takes_closures:
            self.primals = [slot for slot in self.primals if not isinstance(slot.desc, d.ClosureAOTInput)]
        changes = {info.input: info for info in trace.metadata.inputs if info.data}
        written = [changes[added] for added in self.desc_of if added in changes]
        self.kept = [info for info in written if keeps_mutations and info.is_plain_update and not trace.regions]
        self.outputs = [
            Slot(d.InputMutationAOTOutput(self.desc_of[info.input]), info.data)
            for info in written
            if info not in self.kept
        ]
        self.desc_at: dict[Edge | None, Any] = {  # of what each tangent arrives at
            info.history.edge: d.InputMutationAOTOutput(self.desc_of[info.input]) for info in written if info.history
        }
        self._add_outputs(results)
        self.tangents = [*self._tangents()]
        self.gradients: list[Slot] = []
        self.positions = {region: self._add_gradients(region) for region in trace.regions}

    def _add_primals(self) -> None:
        assert self.tracer
        overlapping = []
        for desc, item in self.tracer.arguments:
            if not isinstance(item, Tensor):
                self.primals.append(Slot(desc, item))
            elif added := self.tracer.input_of(item):
                self._add_input(desc, added)
            else:
                overlapping.append((self.tracer.input_at.get(self.tracer.memory.storage(item)), desc))
        bases = dict(reversed(overlapping))
        numbers = {reading.position for reading in self.trace.symbols.readings.values() if reading.method == "item"}
        read = {value for nodes in self.tracer.recordings for node in nodes for value in node.inputs}
        read.update(value for values in self.tracer.results for value in values)
        read.update(value for backward in self.trace.backwards.values() for value in backward.graph.inputs)
        parts = {part for added in self.tracer.inputs for part in added.parts}
        for position, added in enumerate(self.tracer.inputs):
            if added not in self.desc_of and added not in parts and (position not in numbers or added.value in read):
                desc = d.SyntheticBaseAOTInput(bases[added]) if added in bases else d.ClosureAOTInput(position)
                self._add_input(desc, added)

    def _add_input(self, desc: Any, added: Input) -> None:
        self.desc_of.setdefault(added, desc)
        descs = _parts(desc, shell_of(added.tensor), d.SubclassGetAttrAOTInput)
        for part_desc, part in zip(descs, added.parts or [added], strict=True):
            self.desc_of.setdefault(part, part_desc)
            self.primals.append(Slot(part_desc, part.value))

    def _add_outputs(self, results: trees.Tree) -> None:
        """Results that are no tensors are returned too, so that positions are those among the flat results."""
        assert self.tracer
        traced = iter(zip(self.trace.metadata.outputs, self.tracer.results, strict=True))
        placeholders = dict(zip(self.trace.metadata.tensors, self.trace.metadata.placeholders, strict=False))
        literals: list[Any] = [*results.flat_leaves()]
        literals += [None] * (len(self.tracer.results) - literals.count(None))  # assignments to the module
        for position, literal in enumerate(literals):
            if literal is not None:
                is_plain = isinstance(literal.value, int | float | str)
                self.outputs.append(Slot(d.PlainAOTOutput(position), literal.value if is_plain else None))
                continue
            (info, values), desc = next(traced), d.PlainAOTOutput(position)
            shell = shell_of(placeholders[info])
            self.outputs += map(Slot, _parts(desc, shell, d.SubclassGetAttrAOTOutput), values)
            if info.owns_history:
                self.desc_at.setdefault(info.edge, desc)
        bases = {}
        for position, info in enumerate(self.trace.metadata.outputs):
            base = _base(info)
            if base.place and base.place[0] not in bases:
                bases[base.place[0]] = d.IntermediateBaseAOTOutput(d.PlainAOTOutput(position))
                self.desc_at.setdefault(base.edge, bases[base.place[0]])
        listed = {*(slot.item for slot in self.outputs), *(info.data for info in self.kept)}
        for value in self.trace.forward.outputs:
            if value not in listed:
                self.outputs.append(Slot(bases.get(value) or d.DummyAOTOutput(len(self.outputs)), value))

    def _tangents(self) -> Iterator[Slot]:
        seeds = [(edge, backward) for backward in self.trace.backwards.values() for edge in backward.seeds]
        order = {edge: position for position, edge in enumerate(self.desc_at)}
        for position, (edge, backward) in enumerate(sorted(seeds, key=lambda seed: order.get(seed[0], len(order)))):
            desc = d.TangentAOTInput(self.desc_at.get(edge) or d.DummyAOTOutput(position))
            type = backward.tangents[edge]
            descs = _parts(desc, type.shell if isinstance(type, WrapperType) else None, d.SubclassGetAttrAOTInput)
            yield from map(Slot, descs, backward.seeds[edge])

    def _add_gradients(self, region: Region) -> list[int]:
        """One for each primal, then the others. Gives the position of each output of the region's backward."""
        backward, start = self.trace.backwards[region], len(self.gradients)
        self.gradients += [Slot(None, None)] * len(self.primals)
        owners = {added.edge: added for added in self.desc_of if added.edge} | dict(self.trace.real_edges)
        places = {
            slot.item: place for place, slot in reversed([*enumerate(self.primals)]) if isinstance(slot.item, Value)
        }
        labels: list[tuple[Any, int | None]] = []
        for edge, type in backward.gradients.items():
            added, shell = owners.get(edge), type.shell if isinstance(type, WrapperType) else None
            descs = [*_parts(added and d.GradAOTOutput(self.desc_of[added]), shell, d.SubclassGetAttrAOTOutput)]
            parts = (added.parts or [added]) if added else []
            is_aligned = len(parts) == len(descs)
            labels += [
                (added and desc, places[parts[index].value] if is_aligned else None) for index, desc in enumerate(descs)
            ]
        labels += [(None, None)] * (len(backward.graph.outputs) - len(labels))
        positions = []
        for (desc, place), value in zip(labels, backward.graph.outputs, strict=True):
            if place is None or self.gradients[start + place].item:
                place = len(self.gradients) - start
                self.gradients.append(Slot(None, None))
            self.gradients[start + place] = Slot(desc or d.DummyAOTOutput(start + place), value)
            positions.append(start + place)
        return positions


def _base(info: OutputInfo) -> OutputInfo:
    return _base(info.view[0]) if info.view else info


def _parts(desc: Any, shell: Shell | None, kind: Any) -> Iterator[Any]:
    if shell is None:
        yield desc
    for name, inner in shell.inner if shell else ():
        yield from _parts(kind(desc, name), inner, kind)
