"""A plan: the programs that run a trace's graphs, and what its forward saves for each region."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends import link_beside_replays
from foregrad.backends.program import Executable, Program, executing
from foregrad.backends.watching import Watch, Watcher
from foregrad.capture.backward import Backward, Types, record_backward
from foregrad.capture.inputs import Edge
from foregrad.capture.regions import Region
from foregrad.capture.saves import saves_of
from foregrad.capture.trace import Trace
from foregrad.capture.variants import Differentiable, Variants, variants_of
from foregrad.device_types import is_capturing
from foregrad.errors import Unsupported
from foregrad.ir.graph import Graph, Value
from foregrad.ir.sizes import Formula, Values
from foregrad.operators.bodies import promoting_to
from foregrad.partition import Joint, NotKept, Partition, backward_graph, default_partition, divide, min_cut_partition
from foregrad.partition.joint import path_to
from foregrad.passes.decompose import with_image_layouts
from foregrad.pipeline import Lowering, aten_program, program_of
from foregrad.plans.faults import LateFallback, reporting_faults
from foregrad.plans.inner_backwards import calls_backward, lowered_with_backwards
from foregrad.plans.interpreter import run_forward, run_nodes
from foregrad.plans.joint import Parent, join, needs_of, volatile_inputs, with_gradients_of_logits
from foregrad.plans.program_cache import Entry, ProgramCache
from foregrad.serial import Decoder, Encoder

Partitioner = Callable[[Joint], list[Value]]


class Final(NamedTuple):
    """A backward that will not be differentiated."""

    run: Executable
    gradients: Types
    saved: Sequence[int]  # which of the saved tensors it takes, before the tangents
    reads: Collection[int]  # which of them it uses
    checks: Collection[int]  # which of them eager would check
    conditions: Sequence[Formula] = ()


class Plan:
    forward: Executable
    inputs: Sequence[Value]  # of the forward
    outputs: Sequence[Value]  # those of the trace's forward, then the saved values that it computes
    saved: Mapping[Region, Sequence[Value]]
    conditions: Sequence[Formula] = ()  # that the programs assume, beyond the trace's
    has_spare_inputs = False  # it saves some that only a second derivative reads, and that may be overwritten
    watcher: Watcher | None = None
    late_fallback: LateFallback | None = None
    backend: str = "cuda"  # that was asked for
    why_no_kernels: str | None = None  # if a saved program's forward runs on ATen

    def __init__(self, trace: Trace, variants: Mapping[Region, Variants] | None = None) -> None:
        self.trace, self.variants = trace, variants or variants_of(trace)
        self.nested: list[FusedPlan] = []  # of its backwards under `create_graph`

    def final(self, region: Region, tangents: Types, wanted: set[Edge]) -> Final:
        raise NotImplementedError

    def is_joined(self, region: Region, tangents: Types) -> bool:
        """Whether these are handed over to it, so that its backward begins with another region's."""
        handover = self.trace.handover
        return bool(handover and region is handover.receiver and tangents == self.trace.backwards[region].tangents)

    def interpreted(self, region: Region, tangents: Types, wanted: set[Edge]) -> Final:
        """The backward as it was recorded, with no pass."""
        backward = self.variants[region].final(tangents, wanted)
        return self._on_aten(region, backward, [value for edge in tangents for value in backward.seeds[edge]])

    def recorded_afresh(self, region: Region, tangents: Types, wanted: set[Edge]) -> Final:
        """For one use, so it may read any tensor."""
        tracer, borrowed = self.trace.tracer, dict[int, Any]()
        assert tracer
        try:
            tracer.borrowed = borrowed
            backward = record_backward(tracer, region, tangents, wanted, self.trace.metadata.storages)
        finally:
            tracer.borrowed = None
        seeds = [value for edge in tangents for value in backward.seeds[edge]]
        final = self._on_aten(region, backward, seeds + [added.value for _, added in borrowed.values()])
        reals = [real.detach() for real, _ in borrowed.values()]
        return final._replace(run=lambda inputs, sizes: final.run(inputs + reals, sizes))

    def _on_aten(self, region: Region, backward: Backward, seeds: Sequence[Value]) -> Final:
        graph, saved = with_replay(self.partition(region), backward.graph, seeds)
        return self._finished(region, backward, functools.partial(run_nodes, graph), saved)

    def partition(self, region: Region) -> Partition:
        """How to get any value of the forward from `saved[region]`, which it lists in the same order."""
        raise NotImplementedError

    def position_of(self, region: Region, value: Value) -> int:
        """Among the saved tensors, for an input that a backward writes."""
        return self.saved[region].index(value)

    def visible(self, region: Region) -> list[int]:
        """Which of the saved tensors the caller can overwrite."""
        hidden = set(self.outputs[len(self.trace.forward.outputs) :])
        return [position for position, value in enumerate(self.saved[region]) if value not in hidden]

    def unchecked(self, region: Region) -> list[int]:
        """Which of them eager holds outside autograd, and reads as they then are."""
        values = {*self.trace.backwards[region].unchecked} if region in self.trace.backwards else ()
        return [position for position, value in enumerate(self.saved[region]) if value in values]

    def needed_by(self, region: Region, nodes: Collection[Any], done: Final) -> Collection[int]:
        """Which of them a backward through these traced nodes may still read, after another has run."""
        assert self.trace.tracer
        partition, saves = self.partition(region), saves_of(self.trace.tracer, nodes)
        paths = (path_to([value], partition.saved, partition.replayable) or () for value in saves.values)
        needed, spent = set().union(*paths), set(done.reads).difference(self.visible(region))
        return [position for position, value in enumerate(partition.saved) if value in needed or position not in spent]

    def parent_for(self, region: Region, edges: tuple[Edge, ...]) -> Parent:
        partition = self.partition(region)
        unchecked = {*self.unchecked(region)}
        volatile = volatile_inputs(self.trace)
        unsafe = [value for at, value in enumerate(partition.saved) if at in unchecked or value in volatile]
        return Parent(region, partition, edges, unsafe)

    def nest(self, backward: Differentiable, parent: Parent) -> "Plan":
        """The plan of a backward under `create_graph`."""
        settings: Any = {"link": link_beside_replays, "watcher": self.watcher, "late_fallback": self.late_fallback}
        try:
            self.nested.append(FusedPlan(backward.trace, backward.variants, parent, backend=self.backend, **settings))
        except Unsupported as error:
            if not self.late_fallback:
                raise
            self.late_fallback.warn(error)
            return InterpretedPlan(backward, parent)
        return self.nested[-1]

    def _finished(self, region: Region, backward: Backward, run: Executable, saved: Sequence[int]) -> Final:
        checked = set(backward.graph.inputs).difference(backward.shapes_only)
        checks = [position for position, value in enumerate(self.saved[region]) if value in checked]
        run = _writing_back(backward, run) if backward.written else run
        return Final(run, backward.gradients, saved, saved, checks, backward.conditions)


class InterpretedPlan(Plan):
    """For a backward under `create_graph` on which our passes failed, or whose tangents no kernel can take."""

    def __init__(self, backward: Differentiable, parent: Parent) -> None:
        super().__init__(trace := backward.trace, backward.variants)
        graphs = {region: backward.graph for region, backward in trace.backwards.items()}
        joint = join(trace, trace.forward, graphs, parent, lambda graph: graph)
        whole, self.shares = divide(joint, default_partition(joint), needs_of(trace, joint, graphs, parent))
        self.inputs, self.outputs = whole.forward.inputs, whole.forward.outputs
        self.saved = {region: [*share.saved.values()] for region, share in self.shares.items()}
        self.forward = functools.partial(run_forward, whole.forward)

    final = Plan.interpreted

    def nest(self, backward: Differentiable, parent: Parent) -> Plan:
        return InterpretedPlan(backward, parent)

    def partition(self, region: Region) -> Partition:
        return self.shares[region]


class _Partitioned(NamedTuple):
    backwards: Mapping[Region, Graph]  # the likeliest ones, decomposed
    joint: Joint
    cut: Sequence[Value]
    whole: Partition
    shares: Mapping[Region, Partition]
    scaled: Collection[Region]  # whose likeliest backward only scales gradients that the forward has computed


class FusedPlan(Plan):
    """Our own. A program that is in the cache needs no lowering, so that is put off until one is missing."""

    is_cached = rolls_loops = True

    def __init__(
        self,
        trace: Trace,
        variants: Mapping[Region, Variants] | None = None,
        parent: Parent | None = None,
        bundled: dict[str, bytes] | None = None,
        partitioner: Partitioner = min_cut_partition,
        dtype: torch.dtype | None = None,
        link: Callable[[Program], Executable] = Program.link,
        watcher: Watcher | None = None,
        late_fallback: LateFallback | None = None,
        replays: bool = False,
        backend: str = "cuda",
    ) -> None:
        """`dtype` is the default one that the trace was made under, if that is not the current one."""
        super().__init__(trace, variants)
        self.parent, self.partitioner, self.link, self.watcher = parent, partitioner, link, watcher
        self.repeatable, self.late_fallback = torch.are_deterministic_algorithms_enabled(), late_fallback
        self.programs, self.dtype, self.replays = list[Program](), dtype or torch.get_default_dtype(), replays
        settings = [partitioner.__name__, str(self.dtype), str(self.repeatable), str(replays), backend]
        self.cache = ProgramCache(trace, settings if self.is_cached and not (parent or watcher) else None, bundled)
        self.finals, self.backend = dict[Any, Final](), backend
        self.inputs = tuple(info.input.value for info in trace.metadata.inputs)
        self.entry = self.cache.get(self.cache.forward_key)
        if self.entry and (forward := self._linked(Program.decoded(self.entry["program"], trace.symbols))):
            self.forward = executing(forward)
            self._adopt(self.entry)
        else:
            with reporting_faults(self.trace.first_line):
                self._lower_forward()

    _partitioned: _Partitioned | None = None
    spare_bytes: int | None = None  # for overlapping collectives, under a budget

    @property
    def lowered(self) -> _Partitioned:
        """No `cached_property`: in Python 3.11 all instances share its lock, which would deadlock with ours."""
        with self.trace.symbols.lock:
            self._partitioned = self._partitioned or self._lower()
            return self._partitioned

    def _lower(self) -> _Partitioned:
        entry = self.entry
        hints = entry and dict(Decoder(self.trace.symbols).item(entry["hints"]))
        with self.trace.symbols.with_hints(hints), promoting_to(self.dtype):
            graphs, settings = [b.graph for b in self.trace.backwards.values()], (self.repeatable, self.rolls_loops)
            has_inner_backward = not self.parent and calls_backward(self.trace.forward)
            rolls_loops = self.rolls_loops and not has_inner_backward
            self.lowering = Lowering(self.trace.forward, graphs, self.repeatable, rolls_loops, self.cache.kinds)
            backwards = dict(zip(self.trace.backwards, self.lowering.backwards, strict=True))
            lower = (
                (lambda graph: lowered_with_backwards(graph, *settings))
                if has_inner_backward
                else self.lowering.lowered
            )
            joint = join(self.trace, self.lowering.forward, backwards, self.parent, lower)
            joint, backwards, scaled = with_gradients_of_logits(joint, backwards)
            cut = [*map(_candidates(joint).__getitem__, entry["cut"])] if entry else self.partitioner(joint)
            needs = needs_of(self.trace, joint, backwards, self.parent)
            return _Partitioned(backwards, joint, cut, *divide(joint, cut, needs), scaled)

    def partition(self, region: Region) -> Partition:
        return self.lowered.shares[region]

    def _lower_forward(self) -> None:
        _, joint, cut, whole, *_ = self.lowered
        self.inputs, self.outputs = whole.forward.inputs, whole.forward.outputs
        self.saved = {region: [*self.partition(region).saved.values()] for region in self.trace.regions}
        positions = {value: position for position, value in enumerate(self._holders())}
        numbers = {value: number for number, value in enumerate(_candidates(joint))}
        self.choices = {
            "hints": self.entry["hints"] if self.entry else Encoder().item(tuple(self.trace.symbols.values.items())),
            "cut": [numbers[value] for value in cut],
            "extra": [Encoder().type(value.type) for value in self.outputs[len(self.trace.forward.outputs) :]],
            "saved": [[positions[value] for value in saved] for saved in self.saved.values()],
        }
        updates = self.updates(whole.forward)
        program = self._compiled(self.trace.forward, whole.forward, updates, self.cache.forward_key, self.choices)
        self.forward = executing(program)
        self.why_no_kernels = None if self.programs else self.failure

    @property
    def joint(self) -> Joint:
        return self.lowered.joint

    def updates(self, forward: Graph) -> dict[int, Value]:
        written = (info for info in self.trace.metadata.inputs if info.is_plain_update and info.data in forward.outputs)
        return {forward.outputs.index(info.data): info.input.value for info in written}

    def _adopt(self, entry: Entry) -> None:
        self.choices = {name: item for name, item in entry.items() if name != "program"}
        extra = (Value(type) for type in map(Decoder(self.trace.symbols).type, entry["extra"]))
        self.outputs = (*self.trace.forward.outputs, *extra)
        holders = self._holders()
        shares = zip(self.trace.regions, entry["saved"], strict=True)
        self.saved = {region: [holders[position] for position in positions] for region, positions in shares}

    def _holders(self) -> list[Value]:
        return [*self.inputs, *(info.input.live for info in self.trace.metadata.inputs), *self.outputs]

    def final(self, region: Region, tangents: Types, wanted: set[Edge]) -> Final:
        try:
            return self._compiled_final(region, self.variants[region].final(tangents, wanted), tangents)
        except NotKept as error:  # such as what a hook's closure holds
            return self._compiled_final(region, self.variants[region].derived(tangents, wanted, error), tangents)

    def _compiled_final(self, region: Region, backward: Backward, tangents: Types) -> Final:
        seeds = [value for edge in tangents for value in backward.seeds[edge]]
        if (backward, *seeds) not in self.finals:
            try:
                with reporting_faults(self.trace.first_line):
                    self.finals[backward, *seeds] = self._final(region, backward, seeds)
            except Unsupported as error:
                final = self._on_aten(region, backward, seeds)
                self._tolerate(error)
                self.finals[backward, *seeds] = final
        return self.finals[backward, *seeds]

    def _final(self, region: Region, backward: Backward, seeds: list[Value]) -> Final:
        # Another process may have chosen to save other values for the same trace, as it would at other sizes.
        key = self.cache.backward_key((self.trace.regions.index(region), self.choices), backward, seeds)
        if (entry := self.cache.get(key)) and (
            program := self._linked(Program.decoded(entry["program"], self.trace.symbols))
        ):
            return self._guarded(region, backward, executing(program), entry["saved"], entry["is_scaled"])
        graph, saved = with_replay_and_layouts(self.partition(region), self._lowered_backward(region, backward), seeds)
        is_scaled = self._is_scaled(region, backward)
        program = self._compiled(backward.graph, graph, {}, key, {"saved": saved, "is_scaled": is_scaled})
        return self._guarded(region, backward, executing(program), saved, is_scaled)

    def _is_scaled(self, region: Region, backward: Backward) -> bool:
        return region in self.lowered.scaled and backward is self.trace.backwards[region]

    def _guarded(
        self, region: Region, backward: Backward, run: Executable, saved: Sequence[int], is_scaled: bool
    ) -> Final:
        """Scaling by a tangent that is not finite would put NaN in other places than eager does."""
        if not is_scaled:
            return self._finished(region, backward, run, saved)

        def run_if_finite(inputs: list[Tensor], sizes: Values) -> list[Tensor]:
            chosen, taken = run, saved
            if is_capturing() or not math.isfinite(inputs[-1]):  # a capture forbids reading it
                graph, taken = with_replay(self.partition(region), backward.graph, backward.all_seeds)
                chosen = functools.partial(run_nodes, graph)
            inputs[:-1] = [inputs[position] for position in taken]
            return chosen(inputs, sizes)

        return self._finished(region, backward, run_if_finite, range(len(self.saved[region])))

    def _lowered_backward(self, region: Region, backward: Backward) -> Graph:
        likeliest = self.lowered.backwards
        with promoting_to(self.dtype):
            return (
                likeliest[region]
                if backward is self.trace.backwards.get(region)
                else self.lowering.backward(backward.graph)
            )

    def _private(self, graph: Graph) -> set[Value]:
        """The inputs of a backward that the forward made only to save them."""
        whole = self.lowered.whole
        hidden = set(whole.forward.outputs[len(self.trace.forward.outputs) :]) if graph is not whole.forward else ()
        return {value for value in graph.inputs if whole.saved.get(value) in hidden}

    def _compiled(
        self, traced: Graph, graph: Graph, updates: Mapping[int, Value], key: str | None, details: Entry
    ) -> Executable:
        hidden = len(details.get("extra", ()))
        try:
            with reporting_faults(self.trace.first_line):
                settings = self._private(graph), self.replays, self.backend, self.spare_bytes
                program = program_of(graph, updates, hidden, self._watch(traced), *settings)
                function = self.link(program)
        except Unsupported as error:
            self._tolerate(error)
            return aten_program(graph).link()
        self.programs.append(program)
        if key:
            self.cache.put(key, {"program": program.encoded(), **details})
        return function

    def _watch(self, traced: Graph) -> Watch | None:
        return (self.watcher, traced) if self.watcher else None

    def _linked(self, program: Program) -> Executable | None:
        try:
            function = self.link(program)
        except Unsupported as error:
            return self._tolerate(error)
        self.programs.append(program)
        return function

    def _tolerate(self, error: Unsupported) -> Any:
        """A backward or a saved program has no eager function to fall back to, so it goes on without kernels."""
        if self.late_fallback and (self.parent or self.programs):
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


def with_replay_and_layouts(partition: Partition, backward: Graph, seeds: Sequence[Value]) -> tuple[Graph, list[int]]:
    graph, saved = with_replay(partition, backward, seeds)
    return with_image_layouts(graph), saved


def _writing_back(backward: Backward, run: Executable) -> Executable:
    """The outputs after the gradients are pairs of an input and its new contents."""
    bumps = [value not in backward.quiet for value in backward.written]

    def writing_back(inputs: list[Tensor], sizes: Values) -> list[Tensor]:
        results = run(inputs, sizes)
        pairs = results[-2 * len(bumps) :]
        with torch_compat.outside_transforms():
            for target, contents, is_seen in zip(pairs[::2], pairs[1::2], bumps, strict=True):
                (target if is_seen else target.data).copy_(contents)
        return results

    return writing_back
