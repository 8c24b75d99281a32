"""The Python state of one trace: from the arguments that the function is given, to the guard for later calls."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from foregrad import torch_compat
from foregrad.capture.subclasses import is_wrapper
from foregrad.capture.symbols import Labels
from foregrad.capture.tracer import Tracer
from foregrad.state import frames
from foregrad.state.backward import BackwardState
from foregrad.state.gradients import Gradients
from foregrad.state.guard import Call, Effects, Guarded, History
from foregrad.state.heap import Depth, Refusal
from foregrad.state.kinds import Kind, kind_of
from foregrad.state.numbers import as_tensor
from foregrad.state.observer import REMEDY, Observer
from foregrad.state.places import attributes_of
from foregrad.state.reads import Line
from foregrad.state.rebuild import NotRebuildable, Rebuilder
from foregrad.state.writes import ReplacesConstant
from foregrad.torch_compat import generator_id

ARGUMENT = "<argument"  # how the path of whatever is found through one begins


class Recorder:
    """For all the traces that one call makes."""

    def __init__(self, call: Call, history: History, sizes_vary: bool, adapts: bool = False) -> None:
        """`sizes_vary` is for the tensors that are found through arguments. If it `adapts`, a size of any other tensor
        varies once it has changed."""
        self.call, self.history, self.sizes_vary, self.adapts = call, history, sizes_vary, adapts
        self.first: Recording | None = None

    def record(self, tracer: Tracer, tensors: list[Tensor], labels: dict[int, Labels]) -> "Recording":
        uses = Counter[str]()  # several tensors may have one path

        def label(tensor: Tensor, path: str) -> None:
            uses[path] += 1
            with torch_compat.no_function_modes():
                if not (isinstance(tensor, nn.Parameter) or is_wrapper(tensor) or tensor.is_nested):
                    varying = [self._varies(f"{path}#{uses[path]}", *pair) for pair in enumerate(tensor.shape)]
                    if any(varying):
                        labels.setdefault(id(tensor), [object() if varies else None for varies in varying])

        recording = Recording(tracer, self.call, self.history, tensors)
        if self.sizes_vary or self.adapts:
            recording.reads.on_tensor = label
        self.first = self.first or recording
        return recording

    def _varies(self, path: str, dim: int, size: int) -> bool:
        if self.sizes_vary and path.startswith(ARGUMENT):
            return True
        return self.adapts and self.history.has_changed(f"{path}.shape[{dim}]", size)


class Recording:
    def __init__(self, tracer: Tracer, call: Call, history: History, tensors: list[Tensor]) -> None:
        self.tracer, self.call, self.observer = tracer, call, Observer(tracer, call, history, tensors)
        self.reads, self.heap, self.writes = self.observer.reads, self.observer.heap, self.observer.heap.writes
        self.inputs, self.tags = self.observer.inputs, self.observer.attributes.tags
        self.effects, self.has_writes, self.gradients = Effects(), False, Gradients(self.inputs)
        self.backward = tracer.python = BackwardState(self.observer)
        self._made: dict[int, tuple[str, Any]] = {}
        self.generators: list[Line] = []  # they store the new states
        tracer.generators.fetch = self._generator_state
        if tracer.transforms:
            tracer.transforms.is_callers = self.reads.__contains__

    def _generator_state(self, generator: torch.Generator) -> Tensor | None:
        given = torch_compat.tree_flatten((self.call.args, self.call.kwargs))[0]  # each is part of the variant's key
        known = (item for item in (*self.reads.objects.values(), *given) if type(item) is torch.Generator)
        found = next((item for item in known if generator_id(item) == generator_id(generator)), None)
        if found is None:
            return None
        self.reads.constant(found, "a generator")
        path, name = self.reads.path_of(found), self.reads.names[id(found)]
        state = self.reads.found(f"{name}.get_state()", path, found.get_state())
        self.generators.append(Line(f"{name}.set_state({self.reads.names[id(state)]})", path, False))
        self.effects.obstacle = "a generator"
        return state

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], copies: list[Any]) -> Any:
        """`copies` are the lists, dicts and objects among the arguments that were made anew around placeholders."""
        if not frames.IS_SUPPORTED:
            raise self.tracer.refuse(
                "cannot be traced directly by this Python.", 'Use torch.compile(backend="foregrad").'
            )
        self.inputs.copies = {id(copy): copy for copy in copies}
        self.observer.enter(function)
        self.heap.consume(self.reads.found("call.modes", "the function modes", self.call.modes), Depth.ITEMS)
        for position, argument in enumerate(self.call.objects):
            self.reads.found(f"call.objects[{position}]", f"{ARGUMENT} {type(argument).__name__}>", argument)
        return self.observer.run(lambda: function(*args, **kwargs))

    def has_written(self, part: Any) -> bool:
        """To a known container, or to an object's attributes."""
        return part in self.reads and any(map(self.writes.has_changed, (part, attributes_of(part))))

    def take_effects(self, result: Any, is_plain: bool, drops_tensors: bool) -> list[Tensor]:
        """Gives the further results that the program must have for them.

        `is_plain` says that the function's result could be rebuilt from its tensors alone. With `drops_tensors`, writes
        that would need such results are not repeated.
        """
        rebuilder = Rebuilder(self.reads, self.tags)
        try:
            self._repeat(rebuilder, result, is_plain, drops_tensors)
        except Refusal as error:
            raise self.tracer.refuse(f"{error}.", REMEDY) from None
        except ReplacesConstant as error:
            problem = f"reads and then assigns the tensor {error}, which is no argument, parameter or buffer."
            raise self.tracer.refuse(problem, "Make it one.") from None
        except NotRebuildable as error:
            problem = (
                f"stores or returns a new {type(error.args[0]).__name__}, which cannot be made again on each call."
            )
            raise self.tracer.refuse(problem, "Make it beforehand.") from None
        self.effects.count, self._made = len(rebuilder.results), rebuilder.made
        for _, value in self._made.values():  # the caller may change them before the backward, which may read them
            if kind_of(value) in (Kind.CONTAINER, Kind.OBJECT, Kind.CELL) and type(value) is not tuple:
                self.reads.fresh.pop(id(value), None)
                self.reads.constant(value, f"a new {type(value).__name__}")
        if self.effects.count != len(self.effects.assigned):
            self.effects.obstacle = self.effects.obstacle or "Python state in which it keeps numbers or several tensors"
        self.effects.is_journaled = self.inputs.first_journaled is not None
        return [value if kind_of(value) is Kind.TENSOR else as_tensor(value) for value in rebuilder.results]

    def _repeat(self, rebuilder: Rebuilder, result: Any, is_plain: bool, drops_tensors: bool) -> None:
        reads, writes, effects = self.reads, self.writes, self.effects
        if changed := writes.changed_buffers():
            raise Refusal(f"writes to the array {reads.path_of(changed[0])}")
        overwritten = (place.identity for place in writes.changed_places(reads.seen))
        self.inputs.history.changed.update(filter(None, map(reads.number_paths.get, overwritten)))
        lines = writes.replay(rebuilder, effects, drops_tensors)
        self.has_writes = bool(writes.places or writes.appended or lines)
        if self.gradients.are_used:
            assignments, effects.reads_gradients = self.gradients.assignments(rebuilder), True
            lines = [*assignments, *lines]
            if assignments or any(old is not None for old in self.gradients.first.values()):
                effects.obstacle = "a .grad that is there before or after the call. End the step with zero_grad()"
        if not self.inputs.copies.keys().isdisjoint(rebuilder.made):
            raise self.inputs.needs_references("stores a list, dict or object that is among its arguments.")
        if not (is_plain and self._stands_alone(result, rebuilder)):
            effects.result = rebuilder.expression(result)
            effects.obstacle = "an object that is not plain, or that is part of its Python state"
        self.observer.arrays.check_end(value for _, value in rebuilder.made.values())
        effects.lines = [*(Line(text, "", False) for text in rebuilder.lines), *lines, *self.generators]

    def _stands_alone(self, result: Any, stores: Rebuilder) -> bool:
        """Whether a copy of the result would serve as well."""
        alone = Rebuilder(self.reads, self.tags)
        alone.expression(result)
        shared = [*alone.needed, *(part for identity, (_, part) in alone.made.items() if identity in stores.made)]
        if any(id(part) in self.tags for part in shared):
            return False
        if not all(kind_of(part) in (Kind.TENSOR, Kind.FIXED) or type(part) is tuple for part in shared):
            return False
        return not any(part in self.reads and type(part) is tuple for part in shared)

    def state(self, reals: Sequence[Tensor]) -> Guarded:
        """`reals` are the tensors that the function reached."""
        reads, sources = self.reads, [*map(self.inputs.expression_for, reals)]
        lines = [*self._classes(), *reads.lines, *filter(None, [reads.distinct(with_containers=self.has_writes)])]
        lines += self.gradients.guard()
        self.effects.first = self.gradients.releases()
        if self.backward.runs_python:
            backward, names = reads.bind(self.backward), self.backward.complete(self._made)
            lines.append(Line(f"{backward}.begin_forward()", "what its backward reads"))
            variables = ", ".join(f"{name!r}: {name}" for name in names)
            self.effects.lines.append(Line(f"{backward}.end_forward({{{variables}}})", "", False))
        else:
            self.tracer.python = None
        return Guarded(lines, reads.constants, sources, self.effects)

    def state_until_failure(self) -> Guarded:
        """For calls that would fail in the same way. It makes no journaled call, since those run eagerly."""
        lines = [*self._classes(), *self.reads.lines[: self.inputs.first_journaled]]
        return Guarded(lines, self.reads.constants, [], Effects())

    def _classes(self) -> list[Line]:
        bind = self.reads.bind
        return [
            Line(f"{bind(vars(cls).keys())}.isdisjoint({bind(tuple(names))})", f"the class {cls.__qualname__}")
            for cls, names in self.reads.missing.items()
        ]
