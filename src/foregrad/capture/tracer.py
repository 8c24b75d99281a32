"""The dispatch mode that records ATen calls, below autograd, as pure nodes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
from torch import Tensor

from foregrad import device_types, torch_compat
from foregrad.capture import calls, nodes, special, turns, views
from foregrad.capture.decompositions import decomposed
from foregrad.capture.derivatives import Derivatives, replaced_check
from foregrad.capture.generators import Generators
from foregrad.capture.inputs import Edge, Input, is_traced, make_input, make_wrapper_input, unsupported_kind
from foregrad.capture.lines import raising_line, running_line
from foregrad.capture.memory import Memory, Storage
from foregrad.capture.operators import PRECISION_KINDS, Facts, differentiates_linear_algebra, facts_of
from foregrad.capture.placeholder import Placeholder
from foregrad.capture.preview import Interpreter, Preview
from foregrad.capture.questions import Questions
from foregrad.capture.regions import Region
from foregrad.capture.repeats import Repeats, may_have_state
from foregrad.capture.rng import RngOps
from foregrad.capture.subclasses import WrapperType, is_wrapper, parts_of, put_together, shell_of
from foregrad.capture.symbols import Labels, Symbols
from foregrad.capture.varying import VaryingSizes
from foregrad.errors import DataDependentError, ForegradError, NotSetUp, Unsupported, at_line
from foregrad.ir import prims
from foregrad.ir.graph import Node, Origin, Phase, Source, Value, producers
from foregrad.ir.sizes import Formula
from foregrad.ir.types import TensorType
from foregrad.passes.failures import is_collective
from foregrad.symbolic import SYMBOLIC, from_torch
from foregrad.table.loader import builtin_table
from foregrad.tensor_types import offset_of, tensors_in, type_of
from foregrad.torch_compat import Operator
from foregrad.torch_compat.detours import as_compiler, detoured
from foregrad.torch_compat.profile_hook import hooked
from foregrad.torch_compat.redefining import watch_operator

if TYPE_CHECKING:
    from foregrad.capture.transforms import Transforms

_RECORD_STREAM, _LIFT_FRESH = torch.ops.aten.record_stream.default, torch.ops.aten.lift_fresh.default
_DATA_REMEDY = 'Use torch.where, or torch.compile(backend="foregrad"), which splits the function there.'
_thread = threading.local()


def active_tracer() -> Tracer | None:
    return getattr(_thread, "tracer", None)


class BackwardPython(Protocol):
    """Looks after the Python that a direct trace runs in its backward."""

    def record(self, engine: Callable[[], Any]) -> None:
        """Runs the autograd engine."""

    @property
    def call(self) -> Any:
        """The one whose forward or backward this thread is running."""

    def resuming(self, call: Any) -> contextlib.AbstractContextManager[bool]:
        """Around a call's backward. Says whether the recorded backwards hold for it."""


class Tracer(torch_compat.DispatchMode):
    """It outlives the forward's recording: each backward is recorded later, on the autograd graph that is left."""

    def __init__(
        self,
        symbols: Symbols,
        labels: Mapping[int, Labels],
        interpret: Interpreter,
        fuses_rng: bool = False,
        decompositions: Mapping[Any, Callable[..., Any]] | None = None,
        for_fx: bool = False,
    ) -> None:
        """`labels` says which sizes of a real tensor may vary, by its identity."""
        super().__init__()
        self.memory, self.rng, self.preview = Memory(for_fx), RngOps(), Preview(self, interpret)
        self.questions = Questions(self.memory)
        self.generators, self.transforms = Generators(self), cast("Transforms | None", None)
        self.detours = {**as_compiler(self.questions.on_compiler)}
        self.derivatives, self.repeats = Derivatives(), Repeats(self)
        self.symbols, self.labels, self.decompositions = symbols, labels, decompositions or {}
        self.conditions: dict[Formula, None] = {}  # what the latest recording assumed
        self.may_measure, self.has_restrided = True, False
        self.assumes_branches = self.has_assumed_branch = False  # on computed data
        self.unwaited: dict[Any, Source | None] = {}  # what collectives with `async_op=True` gave, and their lines
        self.has_scans = self.checkpoints_time = False  # in those
        self.reads_strides = False  # the function's Python code has asked for a layout
        self.backward_reads_strides = False  # likewise, that of a custom Function or a hook
        self.has_custom_operators = False  # so a new definition of one may outdate the trace
        self.has_acted = False  # it has recorded an effect that could be neither previewed nor undone
        self.inputs: list[Input] = []
        self.input_at: dict[Storage, Input] = {}
        self.input_named: dict[int, Input] = {}  # by the identity of its placeholder
        self.reals: list[Tensor] | None = []  # one for each input; None once no input may be added
        self.lifted: dict[int, Placeholder] = {}  # by the identity of the real tensor
        self.reached: dict[int, Tensor] = {}  # the real tensors that were asked for
        self.reached_in_backward: dict[int, Tensor] = {}
        self.borrowed: dict[int, tuple[Tensor, Input]] | None = None  # by a backward that is recorded for one use
        self.constants: dict[Value, Tensor] = {}
        self.made_by: dict[Value, Node] = {}  # filled in when an RNG op is repeated
        self.recordings: list[list[Node]] = []
        self.phase, self.fuses_rng = Phase.FORWARD, fuses_rng
        self.is_recomputed: Callable[[Operator, Any, Any], bool] | None = None  # set inside a checkpoint
        self.stateful_calls = 0  # of operators that `is_recomputed` chose, and that only a real replay can call again
        self.source: Source | None = None  # set by a front end that knows better than the Python stack
        self.sources: dict[int, Source | None] = {}  # by the sequence number of an autograd node
        self.is_wanted: Callable[[], bool] = lambda: True
        self.python: BackwardPython | None = None
        self.failure: Unsupported | None = None
        self.streams: list[int] = []  # each GPU's, when the latest recording began
        self.reduced: set[tuple[str, str]] = set()  # likewise, where ATen was allowed less precision
        self.unhooked: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self.runs_users_code = True  # and not only a table's body
        self.has_hooks = False  # the function has put one on an intermediate
        self.regions: list[Region] = []  # of every order so far
        self.first_node = torch_compat.next_sequence_number()  # autograd's nodes before it are the caller's
        self.is_in_backward = False  # one that the function itself has called
        self.spent: set[Any] = set()  # the autograd nodes whose saved tensors such a backward has freed
        self.freed: set[Any] = set()  # likewise by `torch.autograd.grad`, which may leave other paths usable
        self.reducers: dict[Any, list[Tensor]] = {}  # the parameters of each DDP module that awaits a backward
        self.has_outer_hooks = torch_compat.has_saved_tensor_hooks()  # the caller's, which a recording hides
        self.is_for_inference = torch.is_inference_mode_enabled()  # the call is. A trace runs outside that mode
        self.leaves_inference = False  # the function then turns it off itself
        self.undivided: set[Any] = set()  # autograd nodes that must be in one region, to keep their collectives' order
        self.communicating: set[Any] = set()  # the autograd nodes whose backward has a collective
        self.gathered: dict[Any, Tensor] = {}  # the weights of FSDP2's modules, for each backward
        # Only for FX: the caller's flat arguments, and the values of each result's parts.
        self.for_fx, self.arguments, self.results = for_fx, list[Any](), list[list[Value]]()

    @contextlib.contextmanager
    def recording(self, phase: Phase) -> Iterator[list[Node]]:
        if device_types.is_capturing():
            problem = "must be traced, which cannot be done while a CUDA graph is being captured."
            raise Unsupported(at_line(self.memory.origin.source, problem, "Run the same step once before the capture."))
        dispatcher = torch_compat.taking_symbolic_sizes if self.symbols.has_integers else contextlib.nullcontext
        assuming = self.symbols.sending(self._assume)
        builtin_table()  # reading it takes three times as long under the hook
        with (
            self.symbols.lock,
            turns.taking_turn(self.memory),
            torch.autograd.set_multithreading_enabled(False),  # a device's backward would leave the tracer's thread
            torch_compat.no_saved_tensor_hooks(),
            detoured({**self.detours, **self.rng.start(self.refuse, self.repeats.on_restore)}, self.runs_users_code),
            assuming,
            dispatcher(),
            VaryingSizes(self.for_fx) if self.symbols.has_integers else contextlib.nullcontext(),
            self,
            hooked(calls.hook_for(self)) as self.unhooked,
        ):
            memory, self.streams = self.memory, device_types.current_streams()
            memory.nodes, memory.overwritten, memory.recording = [], {}, memory.recording + 1
            self.recordings.append(memory.nodes)
            self.phase, self.failure, self.conditions = phase, None, {}
            self.repeats.interrupted.clear()
            self.reduced = torch_compat.reduced_precisions()
            outer, _thread.tracer = active_tracer(), self
            try:
                yield memory.nodes
            except Exception as error:
                problem = f"raised {type(error).__name__} in the traced {phase.value}: {error}"
                unsupported = error if isinstance(error, Unsupported) else None
                reason = (
                    self.failure
                    or unsupported
                    or Unsupported(at_line(raising_line(error) or self.source or self.memory.origin.source, problem))
                )
                raise reason from (reason.__cause__ if reason is error else error)
            finally:
                _thread.tracer = outer
            if self.failure:  # the function caught it
                raise self.failure
            for source in self.unwaited.values():
                raise Unsupported(at_line(source, "starts a collective that it does not wait for.", "Call wait()."))
            if not self.rng.undisturbed:
                raise self.refuse("was followed by restoring a random number generator.")

    def latest_first(self) -> Iterator[Node]:
        """The nodes of all recordings, since a checkpoint's replay reads what the forward made."""
        return (node for recording in reversed(self.recordings) for node in reversed(recording))

    def _assume(self, condition: Formula) -> None:
        if condition in self.conditions:
            return
        if self.symbols.depends_on_data(condition):
            fixes_float = condition.difference is not None and condition.difference.kind is float
            if fixes_float or (self.phase == Phase.FORWARD and self.has_acted):
                raise self.refuse_reading()
            if self.phase == Phase.FORWARD:
                self.memory.fence(prims.ASSUME, condition)
        self.conditions[condition] = None
        self.symbols.learn(condition)

    def refuse(self, problem: str, remedy: str = "", kind: type[Unsupported] = Unsupported) -> Unsupported:
        error = kind(at_line(self.current_source() or self.memory.origin.source, problem, remedy))
        self.failure = self.failure or error
        return error

    def refuse_reading(self, what: str = "the value of a tensor") -> Unsupported:
        return self.refuse(f"needs {what}, which is unknown while tracing.", _DATA_REMEDY, DataDependentError)

    def current_source(self) -> Source | None:
        node = torch_compat.current_node()
        if self.phase == Phase.BACKWARD or (self.is_in_backward and node):
            return node and self.sources.get(torch_compat.sequence_number(node))
        return self.source or running_line()

    def add_input(self, type: TensorType, offset: int = 0, requires_grad: bool = False, is_leaf: bool = True) -> Input:
        with torch_compat.outside_transforms():  # a closure's tensor may first be met inside `torch.func.grad`
            added = make_input(self.memory, type, offset, requires_grad, is_leaf)
        self.input_at[added.storage] = self.input_named[id(added.tensor)] = added
        return added

    def add_tangent(self, edge: Edge, type: TensorType | WrapperType, requires_grad: bool = False) -> Input:
        if isinstance(type, TensorType):
            return self.add_input(type, 0, requires_grad, is_leaf=False)
        parts = [*map(self.add_input, type.parts)]
        if (first := put_together(type.shell, (part.tensor for part in parts))).is_nested:
            torch_compat.share_ragged_size(first, torch_compat.gradient_shape(*edge))
        return make_wrapper_input(type.shell, parts, requires_grad, is_leaf=False)

    def lift(self, real: Tensor) -> Any:
        """What stands for a real tensor, which becomes an input when it is first met."""
        if self.borrowed is not None and id(real) not in self.lifted and not (unsupported_kind(real) or shell_of(real)):
            if id(real) not in self.borrowed:
                self.borrowed[id(real)] = real, self.add_input(type_of(real), offset_of(real))
            return self.borrowed[id(real)][1].tensor
        self.reached[id(real)] = real
        if self.phase == Phase.BACKWARD:
            self.reached_in_backward[id(real)] = real
        with torch.inference_mode(False):  # in which the function may first meet a parameter
            return self._lift(real, may_vary=True)

    def _lift(self, real: Tensor, may_vary: bool) -> Any:
        if id(real) not in self.lifted:
            if kind := unsupported_kind(real):
                error = NotSetUp if torch.nn.parameter.is_lazy(real) else Unsupported
                raise self.refuse(f"uses {kind}, which cannot be compiled.", kind=error)
            if self.reals is None:
                raise self.refuse("uses a tensor in this backward that no earlier backward used.")
            if shell := shell_of(real):
                parts: Any = [self.input_of(self._lift(part, shell.is_resizable)) for part in parts_of(real)]
                added = make_wrapper_input(shell, parts, real.requires_grad, real.is_leaf)
            else:
                labels = self.labels.get(id(real), ()) if may_vary else ()
                type = self.symbols.input_type(len(self.inputs), type_of(real), labels)
                added = self.add_input(type, offset_of(real), real.requires_grad, real.is_leaf)
            added.storage.recording = 1  # an input belongs to the forward, even if a backward meets it first
            added.is_inference = real.is_inference()
            if real.is_leaf and real.grad_dtype is not real.dtype:
                added.tensor.grad_dtype = real.grad_dtype
            if isinstance(real, torch.nn.Parameter):
                torch_compat.mark_as_parameter(added.tensor)
            self.inputs.append(added)
            self.reals.append(real)
            self.lifted[id(real)] = added.tensor
        return self.lifted[id(real)]

    def is_outside(self, edge: Edge) -> bool:
        """Whether it leads into the history of a tensor of the caller's."""
        is_older = torch_compat.sequence_number(edge.node) < self.first_node
        return is_older or (torch_compat.is_python_node(edge.node) and any(edge == a.edge for a in self.inputs))

    def forget_reals(self) -> None:
        """Keeps only the real tensors that a backward uses directly, since a later variant will meet them again."""
        self.reals, self.reached = None, self.reached_in_backward
        self.generators, self.transforms = Generators(self), None
        self.preview.known.clear()
        self.preview.constants.clear()
        self.lifted = {identity: self.lifted[identity] for identity in self.reached}

    def note_operator(self, op: Any) -> None:
        self.has_custom_operators |= watch_operator(op)

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.unhooked:
            facts, kwargs = facts_of(op), kwargs or {}
            self.questions.compiler_paths.on_operator(facts)
            if facts.is_foreign:
                self.note_operator(op)
            is_passed = op.namespace == "profiler" or torch_compat.in_fake_mode()  # DTensor works out shapes so
            # In a backward it is autograd that switches streams.
            is_forward = self.streams and self.phase == Phase.FORWARD
            has_switched = (is_forward and self.streams != device_types.current_streams()) or op is _RECORD_STREAM
            has_wrapper = any(map(is_wrapper, types))
        if is_passed:
            return op(*args, **kwargs)
        if has_switched:
            raise self.refuse(*calls.USES_STREAMS)
        if has_wrapper:
            self.sources.setdefault(torch_compat.next_sequence_number() - 1, self.current_source())
            return NotImplemented  # the subclass goes first, and calls operators on its parts
        if facts.is_composite:  # only reached where autograd is off altogether, as in inference mode
            with self:
                return torch_compat.call_composite(op, args, kwargs)
        with self.unhooked, torch_compat.no_function_modes(), torch_compat.no_python_dispatcher():
            source = self.current_source()
            self.sources.setdefault(torch_compat.next_sequence_number() - 1, source)
            recompute = bool(self.is_recomputed and self.is_recomputed(op, args, kwargs))
            phase = Phase.BACKWARD if self.is_in_backward else self.phase
            self.memory.origin = Origin(source, phase, recompute, self.fuses_rng, differentiates_linear_algebra())
            try:
                if op is _LIFT_FRESH and not isinstance(args[0], Placeholder):
                    return special.constant(self, args[0])
                args, kwargs = (
                    self.placeholders(args),
                    {name: self.placeholders(item) for name, item in kwargs.items()},
                )
                self.derivatives.note(op, args, results := self._dispatch(op, facts, args, kwargs))
                return results
            except ForegradError:
                raise
            except Exception as error:
                if torch_compat.is_data_dependent(error):
                    raise self.refuse_reading(f"the result of {facts.packet}") from error
                raise self.refuse(f"calls {facts.packet}, which cannot be traced: {error}") from error

    def placeholders(self, item: Any) -> Any:
        if type(item) in (Placeholder, int):  # the usual ones, for which isinstance is slow
            return item
        if isinstance(item, Tensor):
            return self.lift(item)
        if isinstance(item, SYMBOLIC):
            return from_torch(item)
        return tuple([self.placeholders(part) for part in item]) if isinstance(item, list | tuple) else item

    def _dispatch(self, op: Operator, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = PRECISION_KINDS.get(facts.packet)
        flag = kind and args[0].dtype == torch.float32 and (args[0].device.type, kind)
        if flag in self.reduced and flag not in torch_compat.reduced_precisions():
            raise self.refuse("raises the precision of float32, which a compiled call would not.", "Set it outside.")
        if self.phase == Phase.BACKWARD and (leaf := torch_compat.accumulating_leaf()) is not None:
            self.check_grad_in_backward(leaf)
        if facts.changes_metadata:
            views.note_restride(self, args[0])
        if op in self.decompositions and (result := decomposed(self, op, args, kwargs)) is not NotImplemented:
            return result
        if (result := replaced_check(self, op, args, kwargs)) is not NotImplemented:
            return result
        if handler := special.handler_for(facts.packet):
            result = handler(self, op, args, kwargs)
            if result is not NotImplemented:
                return result
        if facts.is_view:
            return views.view(self, op, args, kwargs)
        if facts.changes_metadata:
            return views.restride(self, op, args, kwargs)
        if facts.pure:
            return nodes.through_pure(self, facts, args, kwargs)
        return self.call(op, args, kwargs)

    def input_of(self, tensor: Tensor) -> Input | None:
        """The input that this very tensor stands for, even if it has been pointed at other memory."""
        if is_wrapper(tensor):
            return next((added for added in self.inputs if added.tensor is tensor), None)
        return self.input_named.get(id(tensor))

    def check_grad_in_backward(self, tensor: Tensor) -> None:
        """Only a forward can use the `.grad` of a caller's tensor, through its function mode."""
        with torch_compat.no_function_modes():
            if not is_traced(tensor) or self.input_of(tensor):
                raise self.refuse("uses the .grad of one of its inputs in its backward.", "Return that gradient.")

    def keep(self, tensors: Sequence[Tensor]) -> None:
        """Lets the results of a checkpoint region be saved, so that a later region need not replay this one."""
        with torch_compat.no_function_modes():
            for storage in {
                self.memory.storage(part) for tensor in tensors for part in parts_of(tensor)
            } - self.input_at.keys():
                self.memory.origin = Origin(self.source, self.phase)
                storage.root = self.memory.emit(prims.DUPLICATE, (storage.root,), storage.root.type)

    def values(self, item: Any) -> Any:
        if type(item) is Placeholder:
            return self.memory.read(item)
        return tuple([self.values(part) for part in item]) if type(item) is tuple else item

    def write(self, tensor: Tensor, value: Value) -> None:
        views.check_history(self, tensor, is_written=True)
        if self.memory.storage(tensor).recording == self.memory.recording or self.is_wanted():
            self.memory.write(tensor, value)
            if owner := self.input_at.get(self.memory.storage(tensor)):
                owner.written_with_grad |= torch.is_grad_enabled()
                if owner.is_inference and not (self.is_for_inference or torch.is_inference_mode_enabled()):
                    raise self.refuse("writes to an inference tensor outside inference mode.", "Write to a clone.")
                owner.written_at = owner.written_at or self.memory.origin.source

    def call(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return nodes.record_call(self, op, args, kwargs)

    def check_writable(self, target: Tensor, operands: Sequence[Any], may_be_same: bool) -> None:
        nodes.check_writable(self, target, operands, may_be_same)

    def call_later(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], writes: bool = False) -> None:
        """Records a Python call that is made for its effect. It may overwrite its first argument."""
        if not self.is_wanted():
            return
        with torch_compat.no_function_modes():
            self.memory.origin, self.has_acted = Origin(self.current_source(), self.phase), True
            self.stateful_calls += bool(self.is_recomputed and not writes)
            targets = list(tensors_in(self.placeholders(args[:writes])))
            inputs, options = self.values(self.placeholders((args, tuple(kwargs.values()))))
            outputs, keywords = (
                tuple(Value(type_of(target)) for target in targets),
                dict(zip(kwargs, options, strict=True)),
            )
            origin = self.memory.origin
            self._append(Node(prims.CALL, (function, *inputs), outputs, origin, keywords, (1,) * writes, True))
            for target, value in zip(targets, outputs, strict=True):
                self.write(target, value)

    def record(self, node: Node, uses_rng: bool) -> Node:
        if uses_rng and not self.rng.undisturbed:
            self.made_by = producers(earlier for recording in self.recordings for earlier in recording)
        recorded = self.rng.record(node, self.made_by) if uses_rng else node
        if recorded is not node and not self.repeats.calls_again(recorded):
            return recorded
        self.stateful_calls += node.origin.recompute and node.ordered and may_have_state(node)
        self._append(node)
        return node

    def _append(self, node: Node) -> None:
        self.memory.nodes.append(node)
        if self.phase == Phase.BACKWARD and is_collective(node) and (running := torch_compat.current_node()):
            self.communicating.add(running)
