"""Records a call of an operator as a pure node, whatever it overwrites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.capture import special
from foregrad.capture.decompositions import decomposed
from foregrad.capture.operators import Facts, facts_of
from foregrad.capture.overlap import may_overlap, overlaps_itself
from foregrad.capture.shapes import predict
from foregrad.ir.graph import Node, Value, values_in
from foregrad.ir.types import TensorType
from foregrad.operators.random import MAX_ELEMENTS
from foregrad.symbolic import to_torch
from foregrad.tensor_types import offset_of, tensors_in, type_of
from foregrad.torch_compat import Operator

if TYPE_CHECKING:
    from foregrad.capture.tracer import Tracer


def check_writable(tracer: Tracer, target: Tensor, operands: Sequence[Any], may_be_same: bool) -> None:
    """Where memory overlaps, eager raises or gives a result that depends on the order of its loop."""
    type, storage = type_of(target), tracer.memory.storage(target)
    if overlaps_itself(type):
        raise NotImplementedError("it writes to a tensor whose elements share memory")
    start = offset_of(target) * target.itemsize
    for operand in tensors_in(operands):
        if tracer.memory.storage(operand) is storage:
            other, other_start = type_of(operand), offset_of(operand) * operand.itemsize
            same = start == other_start and type.same_layout(other) and type.dtype == other.dtype
            if not (same and may_be_same) and may_overlap(type, start, other, other_start):
                raise NotImplementedError("it writes to memory that it also reads")


def through_pure(tracer: Tracer, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    assert facts.pure
    has_out = facts.written[0] in kwargs
    targets = [kwargs.pop(name) for name in facts.written] if has_out else [args[0]]
    results = decomposed(tracer, facts.pure, args, kwargs) if facts.pure in tracer.decompositions else NotImplemented
    results = record_call(tracer, facts.pure, args, kwargs) if results is NotImplemented else results
    is_pointwise = facts_of(facts.pure).is_pointwise
    for target, result in zip(targets, tensors_in(results), strict=True):
        if not (
            torch.can_cast(result.dtype, target.dtype) if is_pointwise and not has_out else result.dtype == target.dtype
        ):
            raise NotImplementedError(f"its result is {result.dtype}, and is to be stored as {target.dtype}")
        if has_out and target.numel() == 0 and target.shape != result.shape:
            special.resize(tracer, target, type_of(result))
        if target.shape != result.shape:
            raise NotImplementedError(f"its result has shape {list(result.shape)}, not {list(target.shape)}")
        is_accumulated = facts.packet == "aten.addmm" and args[0] is target
        check_writable(tracer, target, (*args[is_accumulated:], *kwargs.values()), may_be_same=is_pointwise)
        tracer.write(target, tracer.memory.read(result))
    return targets[0] if len(targets) == 1 else tuple(targets)


def _without_generator(op: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Operator, Any, dict[str, Any]]:
    """Overloads such as `randn.generator` have no shape rule that takes symbols."""
    if "generator" not in kwargs or not (name := facts_of(op).name).startswith("aten.rand") or "generator" not in name:
        return op, args, kwargs
    plain = torch_compat.operator_named(name.replace(".generator", ".default").replace("_generator", ""))
    return plain, args, {key: item for key, item in kwargs.items() if key != "generator"}


def _written(tracer: Tracer, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments without a generator, its state, and the keys and the tensors of all that the call overwrites."""
    state = None
    if args and isinstance(args[-1], torch.Generator):
        args, kwargs = args[:-1], {**kwargs, "generator": args[-1]}
    if not facts.is_foreign and (generator := kwargs.get("generator")):
        state, kwargs = tracer.generators.state_of(generator), {**kwargs, "generator": None}
    arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    writes = tuple(facts.written_keys(args, kwargs))
    targets = list(tensors_in([arguments[key] for key in writes]))
    if state is not None:
        writes, targets = (*writes, "generator"), [*targets, state]
    others = [item for key, item in arguments.items() if key not in writes]
    for position, target in enumerate(targets):
        check_writable(tracer, target, others + targets[:position], may_be_same=False)
    if facts.returned and any(isinstance(item, torch.Generator | torch.ScriptObject) for item in others):
        raise NotImplementedError("it takes a generator or another object with state of its own")
    return args, kwargs, state, writes, targets


def record_call(tracer: Tracer, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Records one node. Arguments that the operator overwrites are copied first, and written back after."""
    facts, state, writes, targets = facts_of(op), None, tuple[int | str, ...](), list[Tensor]()
    if facts.may_change_arguments:
        args, kwargs, state, writes, targets = _written(tracer, facts, args, kwargs)
    inputs, options = tracer.values(args), {name: tracer.values(item) for name, item in kwargs.items()}
    if any(value.type.sparse for value in values_in((*inputs, *options.values()))):
        raise NotImplementedError("it reads a sparse tensor")
    try:
        has_types = facts.returned or not facts.has_effects
        predicted: Any = predict(*_without_generator(op, inputs, options), tracer.symbols) if has_types else None
    except Exception as error:
        if writes or not tracer.preview.is_possible or (facts.is_foreign and not torch_compat.is_data_dependent(error)):
            raise
        return tracer.preview.call(op, inputs, options)
    tracer.has_acted |= facts.has_effects
    results = list(predicted) if len(facts.returned) > 1 else [predicted][: len(facts.returned)]
    fresh = [
        item if name is None else None
        for name, result in zip(facts.returned, results, strict=True)
        for item in _leaves(result)
    ]
    if facts.is_foreign and any(item is not None and not isinstance(item, TensorType) for item in fresh):
        raise NotImplementedError("it returns something other than tensors")
    types = [item if isinstance(item, TensorType) else None for item in fresh] + [*map(type_of, targets)]
    uses_rng = state is None and facts.uses_rng(args, kwargs)
    options |= {} if state is None else {"generator": tracer.values(state)}
    # A checkpoint's replay serves every region, whichever one sets it off.
    is_replay = uses_rng and not tracer.rng.undisturbed
    if uses_rng and tracer.fuses_rng and not all(type is None or type.numel < MAX_ELEMENTS for type in types):
        tracer.memory.origin = tracer.memory.origin._replace(fuses_rng=False)
    ordered = is_replay or ((uses_rng or not (types or writes)) and tracer.is_wanted())
    node = Node(
        facts.name,
        inputs,
        tuple(type and Value(type) for type in types),
        tracer.memory.origin,
        options,
        writes,
        ordered,
    )
    outputs = iter(tracer.record(node, uses_rng and ordered).outputs)

    def tensors(result: Any) -> Any:
        if type(result) is list:
            return [*map(tensors, result)]
        value = next(outputs)
        return tracer.memory.new_tensor(value) if value else to_torch(result)

    results = [*map(tensors, results)]
    for target, value in zip(targets, outputs, strict=True):
        assert value
        tracer.write(target, value)
    for position, name in enumerate(facts.returned):
        if name:
            results[position] = args[key] if isinstance(key := facts.key(name, args), int) else kwargs[key]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def _leaves(result: Any) -> list[Any]:
    return result if type(result) is list else [result]
