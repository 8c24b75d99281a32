"""What a backend is. Each is a subclass of `Backend`, and one entry in `backends/__init__.py`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from foregrad.backends.buffers import BufferWriter
from foregrad.ir.graph import Value
from foregrad.ir.schedule import Call, Kernel, LibraryCall, Schedule
from foregrad.ir.types import TensorType
from foregrad.passes.lifetimes import Lifetimes
from foregrad.targets import Target

MAX_HELD_BYTES = 1 << 23  # by which calls that a `CallWriter` holds back may raise a program's peak


class Placement(NamedTuple):
    """Of the buffers that need no tensor of their own."""

    pooled: Collection[Value] = ()  # in memory that is kept from call to call
    pool_bytes: int = 0
    reused: Mapping[Value, Value] = {}  # the operand that a result takes over


class BackwardStreams(Protocol):
    """For a backward on streams that autograd's engine would not set."""

    def after_forward(self) -> tuple[Tensor, Any]:
        """The node's token, and the function that gives the context for its backward."""


class CallWriter:
    """Writes one backend's lines of a program."""

    def __init__(self, writer: BufferWriter, private: Collection[Value]) -> None:
        self.writer, self.private = writer, private

    def start(self) -> None:
        """Before the first call."""

    def add(self, call: Kernel | LibraryCall) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Writes the calls that it has held back, since other lines follow."""

    def free(self, buffers: list[Value]) -> list[Value]:
        """Gives those that it leaves to the caller."""
        return buffers

    def end(self) -> None:
        """After the last call."""

    def allocator(self, type: TensorType) -> str:
        """An expression for a function of a shape, strides and a dtype."""
        raise NotImplementedError

    def is_replayable(self) -> bool:
        """Whether all the program's work goes to one of its devices, and is the same in every call."""
        return False

    def part(self) -> Any:
        """What `Backend.link` needs, as JSON's types. None if the program has no line of this backend's."""
        raise NotImplementedError


class Backend(Target):
    name: str
    has_kernels = True
    call_writer: type[CallWriter]

    # Passes on a schedule. Each leaves other backends' calls alone.

    def finish(self, schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
        """Puts in library kernels, and fuses what it can into them."""
        return schedule

    def prepare_for_replay(self, schedule: Schedule, updates: Mapping[int, Value]) -> Schedule:
        """After `finish`, if programs are to be replayed."""
        return schedule

    def library_calls(self, call: Call) -> Sequence[Call]:
        """What to run in its place, where `finish` is not applied."""
        return [call]

    def library_rule(self, op: str) -> Callable[..., Any] | None:
        """The function that puts library kernels in place of the calls of an ATen operator that they suit."""
        return None

    # Memory

    def place(self, lifetimes: Lifetimes, private: Collection[Value]) -> Placement:
        return Placement()

    def overwritable(self, kernel: Kernel, operands: Sequence[Value]) -> Iterable[tuple[Value, Value]]:
        """Each result with each of the operands that it could be stored over."""
        return ()

    def scratch_bytes(self, call: LibraryCall, threads: int) -> int:
        return 0

    recycles_buffers = False  # its allocator gives fresh pages, so a memory plan should hand dead buffers on

    # Running

    def link(self, part: Any, scope: dict[str, Any]) -> Callable[[], None]:
        """Starts the builds, and gives the function that waits for them. Both add names to the program's scope."""
        raise NotImplementedError

    def stored_sources(self, part: Any) -> Iterable[str]:
        """Those whose binaries a saved program holds. Other kernels are built where they run."""
        return ()

    def stand_in(self, op: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """For an ATen operator, which `function` calls."""
        return function

    def backward_streams(self, shown: Sequence[str], used: Sequence[str]) -> BackwardStreams | None:
        """From the devices of a node's outputs, and those that its backward works on."""
        return None

    def hardware(self) -> list[str]:
        """All that a program's text depends on, for the cache's key."""
        return []
