"""What a function did to its inputs, and how its outputs relate to them and to each other."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from foregrad.capture.inputs import Edge, Input
from foregrad.capture.memory import Storage
from foregrad.capture.placeholder import ViewCall
from foregrad.capture.subclasses import Shell, WrapperType
from foregrad.ir.graph import Value
from foregrad.ir.sizes import Size
from foregrad.ir.types import TensorType


class OutputKind(Enum):
    FRESH = auto()
    INPUT = auto()
    VIEW_OF_INPUT = auto()
    VIEW_OF_INTERMEDIATE = auto()


@dataclass(frozen=True, eq=False)
class OutputInfo:
    """A tensor that is handed to the caller, or that one is rebuilt from. One of `input` to `wraps` is set."""

    kind: OutputKind
    type: TensorType
    edge: Edge | None
    retains_grad: bool = False
    input: Input | None = None
    place: tuple[Value, Size] | None = None  # a root and an offset; autograd does not know it for a view
    view: tuple[OutputInfo, ViewCall] | None = None  # taken again at run time, so that autograd knows
    wraps: tuple[Shell, tuple[OutputInfo, ...]] | None = None  # for a subclass, with its parts
    is_lone_view: bool = False  # with a `place`: in eager it is a view, of memory that nothing else shows

    @property
    def owns_history(self) -> bool:
        """Its history is that of a region, and does not come from an input or from taking a view again."""
        return bool(self.edge and (self.place or self.wraps))

    @property
    def likely_tangent(self) -> TensorType | WrapperType:
        if self.wraps:
            return WrapperType(self.wraps[0], tuple(part.type.densified() for part in self.wraps[1]))
        return self.type.densified()


@dataclass(frozen=True)
class InputInfo:
    input: Input
    data: Value | None = None  # its new contents, in its original layout
    bumps_version: bool = False  # not so for a write through `.data`, or to batch norm's statistics
    restrides: tuple[ViewCall, ...] = ()
    rebound: OutputInfo | None = None  # the memory that `set_` or `.data =` pointed it at
    history: OutputInfo | None = None  # its new contents, if they were written under grad mode and need a gradient
    detached: bool = False
    requires_grad: bool | None = None  # if the function set it
    edge: Edge | None = None  # afterwards

    @property
    def is_written(self) -> bool:
        """A change of strides counts, since it advances the version that all views of one base share."""
        return bool(self.data or self.input.written_in_backward or (self.restrides and self.bumps_version))

    @property
    def changes_contents_or_layout(self) -> bool:
        return bool(self.data or self.restrides or self.rebound or self.bumps_version)

    @property
    def is_plain_update(self) -> bool:
        """Its new contents may be stored straight into it."""
        return bool(self.data and not (self.history or self.restrides or self.rebound))

    @property
    def is_mutated(self) -> bool:
        return self.changes_contents_or_layout or self.edge != self.input.edge


@dataclass(frozen=True)
class Metadata:
    inputs: tuple[InputInfo, ...]
    outputs: tuple[OutputInfo, ...]
    tensors: tuple[OutputInfo, ...]  # the outputs, and all that they or changed inputs are rebuilt from
    storages: frozenset[Storage]  # those that the caller will hold
    placeholders: tuple[object, ...]  # they own the traced autograd graph
