"""The private names that register operators, withdraw them and inspect them. Only the toolkit imports this."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from foregrad.torch_compat import Operator, note_redefinition

_C: Any = torch._C

Packet = torch._ops.OpOverloadPacket
parse_native_schema = _C.parse_schema
is_in_alias_key = _C._dispatch_is_included_in_alias
registrations_of = _C._dispatch_dump
dispatcher_names = _C._dispatch_get_all_op_names
DISPATCH_KEYS: dict[str, Any] = {
    name: key for name, key in _C.DispatchKey.__members__.items() if _C._parse_dispatch_key(name) is not None
}
# The dispatcher remembers an operator's first Python object without owning it, so that object is kept and reused.
_handles: dict[str, tuple[Operator, Any, Any]] = {}


def registrar(namespace: str, file: str, line: int) -> Any:
    """What it registers is credited to that line, and lasts until its `reset()`."""
    return _C._dispatch_library("FRAGMENT", namespace, "", file, line)


def is_defined(name: str) -> bool:
    """`name` is like "aten::add.Tensor"."""
    packet, _, overload = name.partition(".")
    return any(schema.overload_name == overload for schema in _C._jit_get_schemas_for_operator(packet))


def lasting_handle(name: str, tags: list[Any]) -> Operator:
    """The handle of an operator that was just defined. It is the same for every definition of that name."""
    qualified, _, overload = name.partition(".")
    namespace, bare = qualified.split("::")
    space = getattr(torch.ops, namespace)
    if name in _handles:
        op, call, _ = _handles[name]
        vars(space).setdefault(bare, op.overloadpacket)
    packet = getattr(space, bare)
    torch._ops._refresh_packet(packet)
    if name in _handles:
        for attribute in set(vars(op)) - {"_op_dk"}:
            delattr(op, attribute)
        Operator.__init__(op, packet, call, op._op_dk, _C._get_schema(qualified, overload), tags)
        note_redefinition()
        setattr(packet, overload or "default", op)
    else:
        op = getattr(packet, overload or "default")
        # Handles point into the dispatcher's entry, which is freed with its last registration. This one never runs.
        keeper = registrar(namespace, __file__, 0)
        keeper.impl(name, "TESTING_ONLY_GenericMode", torch.library.fallthrough_kernel, False)
        _handles[name] = op, op._op, keeper
    op._defined_in_python = True
    return op


def retire_handle(op: Operator, refuse: Callable[..., Any]) -> None:
    """Takes an operator whose definition is gone out of `torch.ops`. Its handles call `refuse` from now on."""
    packet, space = op.overloadpacket, getattr(torch.ops, op.namespace)
    op._op = refuse
    vars(packet).pop(op._overloadname, None)
    packet._dir[:] = [name for name in packet._dir if name != op._overloadname]
    if _C._jit_get_schemas_for_operator(op._schema.name):
        torch._ops._refresh_packet(packet)
    else:
        packet._op, packet._overload_names = refuse, []
        vars(space).pop(packet.__name__, None)
        space._dir[:] = [name for name in space._dir if name != packet.__name__]


def operator_behind(item: Any) -> Any:
    """That of a `torch.library.custom_op`. Anything else is given back."""
    return item._opoverload if isinstance(item, torch.library.CustomOpDef) else item


def lacks_shape_rule(error: Exception) -> bool:
    from torch._subclasses.fake_tensor import UnsupportedOperatorException

    return isinstance(error, UnsupportedOperatorException) or "no fake impl registered" in str(error)


# Operators in C

# For `torch_functions` in native/c/operators/runtime.c. The C++ functions are for what the stable shim lacks. Where
# there are two spellings, the first that exists is used.
NATIVE_FUNCTIONS = (
    *("aoti_torch_is_defined", "aoti_torch_get_dim", "aoti_torch_get_dtype", "aoti_torch_get_device_type"),
    "aoti_torch_get_device_index",
    *("aoti_torch_get_sizes", "aoti_torch_get_strides", "aoti_torch_is_contiguous"),
    *("torch_get_const_data_ptr", "torch_get_mutable_data_ptr", "aoti_torch_empty_strided"),
    *("aoti_torch_copy_", "aoti_torch_new_tensor_handle", "aoti_torch_delete_tensor_object"),
    "torch_delete_stable_ivalue _ZdlPv",
    *("torch_new_list_reserve_size", "torch_list_push_back", "torch_delete_list"),
    *("torch_list_size", "torch_list_get_item", "aoti_torch_call_dispatcher", "torch_get_num_threads"),
    "aoti_torch_check",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
    "_ZN2at26assert_no_internal_overlapERKNS_10TensorBaseE",
    "_ZN2at25assert_no_partial_overlapERKNS_10TensorBaseES2_",
    "_ZN2at18get_overlap_statusERKNS_10TensorBaseES2_",
    " ".join(f"_ZN2at6native13resize_outputERKNS_6TensorEN3c108ArrayRefI{int64}EE" for int64 in "lx"),
    "_ZNK3c1010TensorImpl13requires_gradEv",
    " ".join(f"_ZNK3c1010TensorImpl8_fw_gradE{uint64}RKN2at10TensorBaseE" for uint64 in "my"),
    "_ZN5torch8autograd30autogradNotImplementedFallbackEv",
    "_ZN5torch8autograd35basicAutogradNotImplementedFallbackEv",
    "_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE",
    "_ZN5torch11CppFunctionD1Ev",
)


def library_at(namespace: str, file: str, line: int) -> torch.library.Library:
    """One whose definitions and kernels the dispatcher attributes to that line."""
    library = torch.library.Library(namespace, "FRAGMENT")
    library.m = registrar(namespace, file, line)
    return library


def withdraw_library(library: torch.library.Library) -> None:
    library._destroy()


def defined_operators(namespace: str) -> set[str]:
    """Their qualified names, with overloads."""
    return {name for name in dispatcher_names() if name.startswith(f"{namespace}::") and is_defined(name)}


def is_operator(namespace: str, name: str) -> bool:
    return isinstance(getattr(getattr(torch.ops, namespace, None), name, None), torch._ops.OpOverloadPacket)


class _DirectPacket(torch._ops.OpOverloadPacket):
    __call__: Any = property(operator.attrgetter("_op"))


def call_directly(namespace: str, name: str) -> None:
    """Spares calls of `torch.ops.<namespace>.<name>` a Python frame, which serves only torchbind arguments."""
    packet = getattr(getattr(torch.ops, namespace), name)
    if not packet._has_torchbind_op_overload:
        packet.__class__ = _DirectPacket


def refresh_operators(names: set[str]) -> None:
    """Makes `torch.ops` look these qualified names up again."""
    for namespace, _, bare in (name.partition(".")[0].partition("::") for name in names):
        space = getattr(torch.ops, namespace)
        vars(space).pop(bare, None)
        space._dir[:] = [name for name in space._dir if name != bare]
