"""What the tracer must know of an operator: what it aliases, what it writes, and its pure counterpart."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from foregrad import torch_compat
from foregrad.table.loader import builtin_table
from foregrad.torch_compat import Operator
from foregrad.torch_compat.redefining import watch_operator

# Schemas that do not tell the truth.
_HIDDEN_VIEWS = frozenset({"aten._unsafe_view", "aten.unsafe_split", "aten.unsafe_split_with_sizes"})
_HIDDEN_WRITES = {  # which arguments, and the flag that turns the writing on
    "aten.native_batch_norm": (("running_mean", "running_var"), "training"),
    "aten.cudnn_batch_norm": (("running_mean", "running_var"), "training"),
    "aten.miopen_batch_norm": (("running_mean", "running_var"), "training"),
    "aten.batch_norm_update_stats": (("running_mean", "running_var"), None),
    "aten.batch_norm_gather_stats": (("running_mean", "running_var"), None),
    "aten.batch_norm_gather_stats_with_counts": (("running_mean", "running_var"), None),
}
_UNTAGGED_POINTWISE = frozenset({"aten.hardshrink_backward.default", "aten.softshrink_backward.default"})
# Those whose precision in float32 a flag sets, with that flag's name.
PRECISION_KINDS = {"aten.convolution": "conv"} | {
    f"aten.{name}": "matmul" for name in ("mm", "bmm", "addmm", "addmm_", "addbmm", "baddbmm", "mv", "addmv")
}
_LINEAR_ALGEBRA = ("Linalg", "Cholesky", "Ormqr", "TriangularSolve")  # how the names of its autograd nodes begin
_BERNOULLI = torch.ops.aten.bernoulli_.float  # its probability is declared a constant, but is data


def differentiates_linear_algebra() -> bool:
    node = torch_compat.current_node()
    return node is not None and node.name().startswith(_LINEAR_ALGEBRA)


@dataclass(frozen=True)
class Facts:
    name: str
    packet: str
    is_composite: bool
    is_view: bool
    changes_metadata: bool
    is_pointwise: bool
    is_foreign: bool  # not ATen's, so it may have effects that no schema shows
    has_effects: bool  # that would show if it ran twice
    may_use_rng: bool
    may_change_arguments: bool  # be they tensors, generators or objects
    positions: Mapping[str, int]
    scalars: frozenset[int | str]  # the position and the name of each argument in which a number is data
    written: tuple[str, ...]
    returned: tuple[str | None, ...]  # for each result, the written argument that it is
    pure: Operator | None  # takes the same arguments, less any `out`

    def written_keys(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int | str]:
        """The position or keyword of each argument that this call overwrites."""
        names = self.written
        if self.packet in _HIDDEN_WRITES:
            hidden, flag = _HIDDEN_WRITES[self.packet]
            names += hidden if flag is None or args[self.positions[flag]] else ()
        keys = (self.key(name, args) for name in names)
        return [key for key in keys if (args[key] if isinstance(key, int) else kwargs.get(key)) is not None]

    def key(self, name: str, args: Sequence[Any]) -> int | str:
        return self.positions[name] if self.positions[name] < len(args) else name

    def uses_rng(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if self.may_use_rng and "dropout_p" in self.positions:
            return bool(torch_compat.bind(self.name, args, kwargs)["dropout_p"])
        return self.may_use_rng


@functools.cache
def facts_of(op: Operator) -> Facts:
    schema, packet = torch_compat.schema_of(op), str(op.overloadpacket)
    written = [parameter for parameter in schema.arguments if parameter.alias_info and parameter.alias_info.is_write]
    by_alias = {frozenset(parameter.alias_info.before_set): parameter.name for parameter in written}
    aliases = [result.alias_info for result in schema.returns]
    is_foreign = op.namespace not in ("aten", "prims")
    watch_operator(op)
    may_use_rng = torch.Tag.nondeterministic_seeded in op.tags
    takes_generator = any("Generator" in str(parameter.type) for parameter in schema.arguments)
    return Facts(
        name=str(op),
        packet=packet,
        is_composite=torch_compat.is_composite(op),
        is_view=packet in _HIDDEN_VIEWS or any(alias and not alias.is_write for alias in aliases),
        changes_metadata=torch.Tag.inplace_view in op.tags,
        is_pointwise=_is_pointwise(op) and not may_use_rng,
        is_foreign=is_foreign,
        has_effects=is_foreign or packet == "aten._print",
        may_use_rng=may_use_rng or is_foreign,
        may_change_arguments=bool(written) or packet in _HIDDEN_WRITES or is_foreign or takes_generator,
        positions={parameter.name: position for position, parameter in enumerate(schema.arguments)},
        scalars=frozenset(
            key
            for position, parameter in enumerate(schema.arguments)
            if "number" in str(parameter.type) or str(parameter.type) == "Tensor" or op is _BERNOULLI
            for key in (position, parameter.name)
        ),
        written=tuple(parameter.name for parameter in written),
        returned=tuple(by_alias.get(frozenset(alias.before_set)) if alias else None for alias in aliases),
        pure=_pure_counterpart(op) if written and not (may_use_rng or is_foreign) else None,
    )


torch_compat.on_redefinition.append(facts_of.cache_clear)


def _is_pointwise(op: Operator) -> bool:
    tags = builtin_table().tags.get(str(op))
    is_tagged = torch.Tag.pointwise in op.tags and op.namespace == "aten"
    return "pointwise" in tags if tags is not None else is_tagged or str(op) in _UNTAGGED_POINTWISE


def _pure_counterpart(op: Operator) -> Operator | None:
    """For an `out=` form, or an in-place form that could be fused. Other in-place operators are run on a copy."""

    has_out = any(parameter.is_out for parameter in torch_compat.schema_of(op).arguments)
    name = op.overloadpacket.__name__
    for candidate in pure_overloads(op, name if has_out else name.removesuffix("_")):
        if (
            _is_pointwise(candidate)
            or str(candidate) in builtin_table().operators
            or (has_out and name in _OUT_IS_PLAIN)
        ):
            return candidate
    return None


def pure_overloads(op: Operator, name: str) -> list[Operator]:
    """ATen's operators of that name that write nothing, and take the arguments of `op`, less any `out`."""

    def signature(candidate: Operator) -> list[tuple[str, bool]]:
        parameters = torch_compat.schema_of(candidate).arguments
        return [(str(parameter.type), parameter.kwarg_only) for parameter in parameters if not parameter.is_out]

    packet = getattr(torch.ops.aten, name, None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [
        other
        for other in candidates
        if not torch_compat.schema_of(other).is_mutable and signature(other) == signature(op)
    ]


# For others, the dtype of `out` can change what is computed.
_OUT_IS_PLAIN = frozenset({"mm", "bmm", "addmm", "cat", "stack"})
