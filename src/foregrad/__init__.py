"""foregrad: an ahead-of-time compiler for PyTorch training."""

import os as _os
import typing as _typing
from importlib import import_module as _import_module

from foregrad.api import hugging_face as _hugging_face
from foregrad.api.automatic import compile
from foregrad.errors import DataDependentError, FallbackWarning, ForegradError, MemoryBudgetError, MismatchError
from foregrad.runtime import watching as _watching
from foregrad.runtime.profile import kernel_times

if _typing.TYPE_CHECKING:
    from foregrad.api.diagnosis import check, explain
    from foregrad.api.direct import aot_function, aot_module, load, save
    from foregrad.api.export import (
        aot_compile_joint_with_descriptors,
        aot_export_joint_simple,
        aot_export_joint_with_descriptors,
        aot_export_module,
    )
    from foregrad.api.simplified import aot_module_simplified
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
    from foregrad.interop.partitioners import default_partition, min_cut_rematerialization_partition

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


# Compiling needs none of these, so each is imported when it is first used.
_SUBMODULES = "ops", "devices", "descriptors"
_DEFINED_IN = (
    "descriptors",
    "api.toolchains",
    "api.direct",
    "api.simplified",
    "api.diagnosis",
    "api.stages",
    "api.export",
)


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _import_module(f"foregrad.{name}")
    for module in _DEFINED_IN if name in __all__ else ():
        if name in (names := vars(_import_module(f"foregrad.{module}"))):
            return globals().setdefault(name, names[name])
    raise AttributeError(f"module 'foregrad' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*{*globals(), *__all__}]


def _debugger() -> _watching.Observer | None:
    is_asked_for = _os.environ.get("TORCH_COMPILE_DEBUG") == "1"
    return _import_module("foregrad.inspect.debug").debugger() if is_asked_for else None


_hugging_face.register_with_accelerate()
_watching.debugger = _debugger
