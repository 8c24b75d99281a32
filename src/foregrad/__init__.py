"""foregrad: an ahead-of-time compiler for PyTorch training."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from foregrad.api import hugging_face as _hugging_face
from foregrad.api.automatic import compile
from foregrad.api.backend import aot_module_simplified
from foregrad.api.diagnosis import check, explain
from foregrad.api.direct import aot_function, aot_module, load, save
from foregrad.api.export import (
    aot_compile_joint_with_descriptors,
    aot_export_joint_simple,
    aot_export_joint_with_descriptors,
    aot_export_module,
)
from foregrad.api.stages import aot_capture, aot_compile
from foregrad.api.toolchains import make_boxed_func
from foregrad.descriptors import (
    AOTInput,
    AOTOutput,
    BufferAOTInput,
    ClosureAOTInput,
    DifferentiableAOTInput,
    DifferentiableAOTOutput,
    DummyAOTOutput,
    GradAOTOutput,
    InputMutationAOTOutput,
    IntermediateBaseAOTOutput,
    ParamAOTInput,
    PlainAOTInput,
    PlainAOTOutput,
    SavedForBackwardsAOTOutput,
    SubclassGetAttrAOTInput,
    SubclassGetAttrAOTOutput,
    SyntheticBaseAOTInput,
    TangentAOTInput,
)
from foregrad.errors import DataDependentError, FallbackWarning, ForegradError, MemoryBudgetError, MismatchError
from foregrad.inspect import debug as _debug
from foregrad.interop.partitioners import default_partition, min_cut_rematerialization_partition
from foregrad.runtime import watching as _watching
from foregrad.runtime.profile import kernel_times

__all__ = [
    "AOTInput",
    "AOTOutput",
    "BufferAOTInput",
    "ClosureAOTInput",
    "DataDependentError",
    "DifferentiableAOTInput",
    "DifferentiableAOTOutput",
    "DummyAOTOutput",
    "FallbackWarning",
    "ForegradError",
    "GradAOTOutput",
    "InputMutationAOTOutput",
    "IntermediateBaseAOTOutput",
    "MemoryBudgetError",
    "MismatchError",
    "ParamAOTInput",
    "PlainAOTInput",
    "PlainAOTOutput",
    "SavedForBackwardsAOTOutput",
    "SubclassGetAttrAOTInput",
    "SubclassGetAttrAOTOutput",
    "SyntheticBaseAOTInput",
    "TangentAOTInput",
    "aot_capture",
    "aot_compile",
    "aot_compile_joint_with_descriptors",
    "aot_export_joint_simple",
    "aot_export_joint_with_descriptors",
    "aot_export_module",
    "aot_function",
    "aot_module",
    "aot_module_simplified",
    "check",
    "compile",
    "default_partition",
    "explain",
    "kernel_times",
    "load",
    "make_boxed_func",
    "min_cut_rematerialization_partition",
    "save",
]


def __getattr__(name: str) -> _ModuleType:
    """`ops` and `devices` are imported when they are first used."""
    if name not in ("ops", "devices"):
        raise AttributeError(f"module 'foregrad' has no attribute {name!r}")
    return _import_module(f"foregrad.{name}")


_hugging_face.register_with_accelerate()
_watching.debugger = _debug.debugger
