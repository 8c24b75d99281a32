"""What each input and output of an FX graph means. They are found in `node.meta["desc"]`, and have PyTorch's names."""

from dataclasses import dataclass, fields
from typing import ClassVar


@dataclass(frozen=True)
class _Descriptor:
    _template: ClassVar[str]

    def expr(self) -> str:
        """A Python-like expression for the tensor."""
        parts = (getattr(self, field.name) for field in fields(self))
        return self._template.format(*(part.expr() if isinstance(part, _Descriptor) else part for part in parts))

    def _stands_for(self, kind: type) -> bool:
        is_part = isinstance(self, SubclassGetAttrAOTInput | SubclassGetAttrAOTOutput)
        return vars(self)["base"]._stands_for(kind) if is_part else isinstance(self, kind)


class AOTInput(_Descriptor):
    def is_param(self) -> bool:
        return self._stands_for(ParamAOTInput)

    def is_buffer(self) -> bool:
        return self._stands_for(BufferAOTInput)

    def is_tangent(self) -> bool:
        return self._stands_for(TangentAOTInput)


class AOTOutput(_Descriptor):
    def is_grad(self) -> bool:
        return self._stands_for(GradAOTOutput)


class DifferentiableAOTInput(AOTInput):
    """One that can have a `GradAOTOutput`."""


class DifferentiableAOTOutput(AOTOutput):
    """One that can have a `TangentAOTInput`."""


@dataclass(frozen=True)
class PlainAOTInput(DifferentiableAOTInput):
    """An argument, by its position among the flat arguments."""

    idx: int
    _template = "args[{}]"


@dataclass(frozen=True)
class ParamAOTInput(DifferentiableAOTInput):
    """A parameter, by its name."""

    target: str
    _template = "self.get_parameter({!r})"


@dataclass(frozen=True)
class BufferAOTInput(DifferentiableAOTInput):
    """A buffer, by its name."""

    target: str
    _template = "self.get_buffer({!r})"


@dataclass(frozen=True)
class ClosureAOTInput(DifferentiableAOTInput):
    """Any other tensor that the function reaches. PyTorch has no such kind."""

    idx: int
    _template = "__closure{}"


@dataclass(frozen=True)
class SyntheticBaseAOTInput(DifferentiableAOTInput):
    """The memory that a written input shares with others. It stands in for them all."""

    base_of: AOTInput
    _template = "__make_synthetic_base({})"


@dataclass(frozen=True)
class TangentAOTInput(DifferentiableAOTInput):
    """The gradient that arrives at an output."""

    output: AOTOutput
    _template = "__output_tangent({})"


@dataclass(frozen=True)
class SubclassGetAttrAOTInput(AOTInput):
    """A tensor inside a subclass."""

    base: AOTInput
    attr: str
    _template = "{}.{}"


@dataclass(frozen=True)
class PlainAOTOutput(DifferentiableAOTOutput):
    """A result, by its position among the flat results."""

    idx: int
    _template = "output[{}]"


@dataclass(frozen=True)
class InputMutationAOTOutput(DifferentiableAOTOutput):
    """The new contents of an input."""

    mutated_input: AOTInput
    _template = "__input_mutation({})"


@dataclass(frozen=True)
class IntermediateBaseAOTOutput(DifferentiableAOTOutput):
    """The tensor that several results are views of."""

    base_of: AOTOutput
    _template = "__intermediate_base({})"


@dataclass(frozen=True)
class GradAOTOutput(DifferentiableAOTOutput):
    """The gradient of an input."""

    grad_of: AOTInput
    _template = "__grad({})"


@dataclass(frozen=True)
class SubclassGetAttrAOTOutput(AOTOutput):
    """A tensor inside a subclass."""

    base: AOTOutput
    attr: str
    _template = "{}.{}"


@dataclass(frozen=True)
class SavedForBackwardsAOTOutput(AOTOutput):
    """What the forward hands to the backward."""

    idx: int
    _template = "__saved_for_backwards_{}"


@dataclass(frozen=True)
class DummyAOTOutput(AOTOutput):
    """A value that only foregrad's run time reads."""

    idx: int
    _template = "__dummy{}"
