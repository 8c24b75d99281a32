"""A plan: the steps that run a trace's graphs, and what its forward saves for each region."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad.capture.backward import Backward, Types
from foregrad.capture.inputs import Edge
from foregrad.capture.regions import Region
from foregrad.capture.subclasses import WrapperType
from foregrad.capture.trace import Trace
from foregrad.capture.variants import Variants, variants_of
from foregrad.codegen.attention import FusedAttention
from foregrad.codegen.bodies import promoting_to
from foregrad.codegen.decompose import decompose, with_image_layouts
from foregrad.errors import Unsupported
from foregrad.ir.graph import Graph, Source, Value
from foregrad.ir.sizes import Formula, Values
from foregrad.partition import Joint, Partition, backward_graph, min_cut_partition, split
from foregrad.partition.budget import FusedStep
from foregrad.partition.tasks import BackwardPart
from foregrad.runtime.executor import Watch, aten_step, fused_step, schedule_of
from foregrad.runtime.faults import LateFallback, reporting_faults
from foregrad.runtime.lowering import Parent, join, share
from foregrad.runtime.step import Executable, Step, execute, executing
from foregrad.runtime.step_cache import Entry, StepCache
from foregrad.runtime.watching import Watcher
from foregrad.serial import Decoder, Encoder

Partitioner = Callable[[Joint], list[Value]]


class Final(NamedTuple):
    """A backward that will not be differentiated."""

    run: Executable
    gradients: Types
    saved: Sequence[int]  # which of the saved tensors it takes, before the tangents
    conditions: Sequence[Formula] = ()


class Plan:
    forward: Executable
    inputs: Sequence[Value]  # of the forward
    outputs: Sequence[Value]  # those of the trace's forward, then the saved values that it computes
    saved: Mapping[Region, Sequence[Value]]
    conditions: Sequence[Formula] = ()  # that the steps assume, beyond the trace's
    watcher: Watcher | None = None
    late_fallback: LateFallback | None = None
    why_no_kernels: str | None = None  # if a saved program's forward runs on ATen

    def __init__(self, trace: Trace, variants: Mapping[Region, Variants] | None = None) -> None:
        self.trace, self.variants = trace, variants or variants_of(trace)
        self.nested: list[FusedPlan] = []  # of its backwards under `create_graph`

    def final(self, region: Region, tangents: Types, wanted: set[Edge]) -> Final:
        raise NotImplementedError

    def partition(self, region: Region) -> Partition:
        """How to get any value of the forward from `saved[region]`, which it lists in the same order."""
        raise NotImplementedError


class FusedPlan(Plan):
    """Our own. A step that is in the cache needs no lowering, so that is put off until one is missing."""

    is_cached = True

    def __init__(
        self,
        trace: Trace,
        variants: Mapping[Region, Variants] | None = None,
        parent: Parent | None = None,
        bundled: dict[str, bytes] | None = None,
        partitioner: Partitioner = min_cut_partition,
        dtype: torch.dtype | None = None,
        link: Callable[[Step], Executable] = Step.link,
        watcher: Watcher | None = None,
        late_fallback: LateFallback | None = None,
    ) -> None:
        """`dtype` is the default one that the trace was made under, if that is not today's."""
        super().__init__(trace, variants)
        self.parent, self.partitioner, self.link, self.watcher = parent, partitioner, link, watcher
        self.repeatable, self.late_fallback = torch.are_deterministic_algorithms_enabled(), late_fallback
        self.steps, self.dtype = list[Step](), dtype or torch.get_default_dtype()
        settings = [partitioner.__name__, str(self.dtype), str(self.repeatable)]
        self.cache = StepCache(trace, settings if self.is_cached and not (parent or watcher) else None, bundled)
        self.finals: dict[Any, Final] = {}
        self.inputs = tuple(info.input.value for info in trace.metadata.inputs)
        self.entry = self.cache.get(self.cache.forward_key)
        if self.entry and (forward := self._linked(Step.decoded(self.entry["step"], trace.symbols))):
            self.forward = executing(forward)
            self._adopt(self.entry)
        else:
            with reporting_faults(self.first_line):
                self._lower_forward()

    @property
    def first_line(self) -> Source | None:
        return next(filter(None, (node.origin.source for node in self.trace.forward.nodes)), None)

    _lowering: tuple[Mapping[Region, Graph], Joint, Partition] | None = None

    @property
    def _lowered(self) -> tuple[Mapping[Region, Graph], Joint, Partition]:
        """No `cached_property`: in Python 3.11 all instances share its lock, which would deadlock with ours."""
        with self.trace.symbols.lock:
            self._lowering = self._lowering or self._lower()
            return self._lowering

    def _lower(self) -> tuple[Mapping[Region, Graph], Joint, Partition]:
        entry = self.entry
        today = entry and dict(Decoder(self.trace.symbols).item(entry["today"]))
        with self.trace.symbols.today(today), promoting_to(self.dtype):
            self.attention = FusedAttention(self.trace.forward, [own.graph for own in self.trace.backwards.values()])
            backwards = {region: self._decomposed(own) for region, own in self.trace.backwards.items()}
            joint = join(self.trace, self.attention.forward, backwards, self.parent, self.repeatable)
            cut = [*map(_candidates(joint).__getitem__, entry["cut"])] if entry else self.partitioner(joint)
            return backwards, joint, split(joint, cut)

    def _decomposed(self, backward: Backward) -> Graph:
        return decompose(self.attention.backward(backward.graph), self.repeatable)

    def partition(self, region: Region) -> Partition:
        backwards, joint, whole = self._lowered
        return share(whole, backwards.get(region), joint)

    def _lower_forward(self) -> None:
        _, joint, whole = self._lowered
        self.inputs, self.outputs = whole.forward.inputs, whole.forward.outputs
        self.saved = {region: [*self.partition(region).saved.values()] for region in self.trace.regions}
        positions = {value: position for position, value in enumerate(self._holders())}
        numbers = {value: number for number, value in enumerate(_candidates(joint))}
        self.choices = {
            "today": self.entry["today"] if self.entry else Encoder().item(tuple(self.trace.symbols.values.items())),
            "cut": [numbers[value] for value in whole.saved],
            "extra": [Encoder().type(value.type) for value in self.outputs[len(self.trace.forward.outputs) :]],
            "saved": [[positions[value] for value in saved] for saved in self.saved.values()],
        }
        updates = self._updates(whole.forward)
        step = self._compiled(self.trace.forward, whole.forward, updates, self.cache.forward_key, self.choices)
        self.forward = executing(step)
        self.why_no_kernels = None if self.steps else self.failure

    @property
    def joint(self) -> Joint:
        return self._lowered[1]

    def whole_step(self) -> FusedStep:
        """The forward and the likeliest backwards, fused, as the model of memory takes them."""
        backwards, joint, whole = self._lowered
        parts, made = list[BackwardPart](), dict[Any, list[tuple[int, int]]]()
        for region, backward in self.trace.backwards.items():
            pairs = (zip(seeds, made.get(edge, ()), strict=False) for edge, seeds in backward.seeds.items())
            links = dict(pair for own in pairs for pair in own)
            parts.append(self._part(region, backwards[region], backward.all_seeds)._replace(links=links))
            positions = iter(range(len(backward.graph.outputs)))
            for edge, type in backward.gradients.items():
                made[edge] = [(len(parts) - 1, next(positions)) for _ in getattr(type, "parts", [type])]
        forward = schedule_of(whole.forward, len(whole.forward.outputs) - len(joint.forward.outputs))
        return FusedStep(joint, whole, forward, self._updates(whole.forward), parts)

    def _part(self, region: Region, lowered: Graph, seeds: Sequence[Value]) -> BackwardPart:
        usual = FusedPlan.partition(self, region)
        return BackwardPart(schedule_of(self._with_replay(usual, lowered, seeds)[0]), seeds)

    def _updates(self, forward: Graph) -> dict[int, Value]:
        written = (info for info in self.trace.metadata.inputs if info.is_plain_update and info.data in forward.outputs)
        return {forward.outputs.index(info.data): info.input.value for info in written}

    def _adopt(self, entry: Entry) -> None:
        self.choices = {name: item for name, item in entry.items() if name != "step"}
        extra = (Value(type) for type in map(Decoder(self.trace.symbols).type, entry["extra"]))
        self.outputs = (*self.trace.forward.outputs, *extra)
        holders = self._holders()
        shares = zip(self.trace.regions, entry["saved"], strict=True)
        self.saved = {region: [holders[position] for position in positions] for region, positions in shares}

    def _holders(self) -> list[Value]:
        return [*self.inputs, *(info.input.live for info in self.trace.metadata.inputs), *self.outputs]

    def final(self, region: Region, tangents: Types, wanted: set[Edge]) -> Final:
        backward = self.variants[region].final(tangents, wanted)
        seeds = [value for edge in tangents for value in backward.seeds[edge]]
        if (backward, *seeds) not in self.finals:
            with reporting_faults(self.first_line):
                self.finals[backward, *seeds] = self._final(region, backward, seeds)
        return self.finals[backward, *seeds]

    def _final(self, region: Region, backward: Backward, seeds: list[Value]) -> Final:
        # Another process may have chosen to save other values for the same trace, as it would at other sizes.
        key = self.cache.backward_key((self.trace.regions.index(region), self.choices), backward, seeds)
        if (entry := self.cache.get(key)) and (step := self._linked(Step.decoded(entry["step"], self.trace.symbols))):
            return finished(backward, step, entry["saved"])
        graph, saved = self._with_replay(self.partition(region), self._lowered_backward(region, backward), seeds)
        return finished(backward, self._compiled(backward.graph, graph, {}, key, {"saved": saved}), saved)

    def _lowered_backward(self, region: Region, backward: Backward) -> Graph:
        likeliest, _, _ = self._lowered
        with promoting_to(self.dtype):
            return likeliest[region] if backward is self.trace.backwards.get(region) else self._decomposed(backward)

    @staticmethod
    def _with_replay(partition: Partition, lowered: Graph, seeds: Sequence[Value]) -> tuple[Graph, list[int]]:
        graph, saved = with_replay(partition, lowered, seeds)
        return with_image_layouts(graph), saved

    def _private(self, graph: Graph) -> set[Value]:
        """The inputs of a backward that the forward made only to save them."""
        whole = self._lowered[2]
        hidden = set(whole.forward.outputs[len(self.trace.forward.outputs) :]) if graph is not whole.forward else ()
        return {value for value in graph.inputs if whole.saved.get(value) in hidden}

    def _compiled(
        self, traced: Graph, graph: Graph, updates: Mapping[int, Value], key: str | None, details: Entry
    ) -> Executable:
        hidden = len(details.get("extra", ()))
        try:
            with reporting_faults(self.first_line):
                step = fused_step(graph, updates, hidden, self._watch(traced), self._private(graph))
                function = self.link(step)
        except Unsupported as error:
            self._tolerate(error)
            return aten_step(graph).link()
        self.steps.append(step)
        if key:
            self.cache.put(key, {"step": step.encoded(), **details})
        return function

    def _watch(self, traced: Graph) -> Watch | None:
        return (self.watcher, traced) if self.watcher else None

    def _linked(self, step: Step) -> Executable | None:
        try:
            function = self.link(step)
        except Unsupported as error:
            return self._tolerate(error)
        self.steps.append(step)
        return function

    def _tolerate(self, error: Unsupported) -> Any:
        """A backward or a saved program has no eager function to fall back to, so it goes on without kernels."""
        if self.late_fallback and (self.parent or self.steps):
            self.late_fallback.warn(error)
        elif self.trace.tracer:
            raise error
        self.failure = str(error)


def _candidates(joint: Joint) -> list[Value]:
    return [*joint.graph.inputs, *(value for node in joint.forward.nodes for value in node.results)]


def with_replay(partition: Partition, backward: Graph, seeds: Sequence[Value]) -> tuple[Graph, list[int]]:
    """The graph that starts from saved values, and the position of each one that it takes."""
    graph = backward_graph(partition, backward, seeds)
    positions = {value: position for position, value in enumerate(partition.saved)}
    return graph, [positions[value] for value in graph.inputs if value in positions]


def finished(backward: Backward, step: Executable, saved: Sequence[int]) -> Final:
    """The outputs after the gradients are pairs of an input and its new contents."""
    count = sum(len(type.parts) if isinstance(type, WrapperType) else 1 for type in backward.gradients.values())

    def writing_back(inputs: list[Tensor], sizes: Values) -> list[Tensor]:
        results = execute(step, inputs, sizes)
        for target, contents in zip(results[count::2], results[count + 1 :: 2], strict=True):
            target.copy_(contents)
        return results

    run = executing(step) if len(backward.graph.outputs) == count else writing_back
    return Final(run, backward.gradients, saved, backward.conditions)
