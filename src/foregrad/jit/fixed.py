"""A function that cannot be traced again, because its source is elsewhere or its graph was edited.

It serves every call that one of its traces is right for, and says what is wrong with any other.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from foregrad import torch_compat
from foregrad.backends.support import Miss
from foregrad.capture.metadata import OutputKind
from foregrad.capture.overlap import overlaps_itself
from foregrad.capture.subclasses import is_wrapper
from foregrad.capture.trace import Trace
from foregrad.errors import FallbackWarning, Unsupported
from foregrad.ir.sizes import Values, checker, evaluate
from foregrad.ir.types import TensorType
from foregrad.jit.answers import Answers, answers_of
from foregrad.jit.function import Compiled
from foregrad.jit.misses import Key
from foregrad.jit.request import Capture, Request
from foregrad.jit.variant import Variant, assemble
from foregrad.options import Options
from foregrad.plans.plan import Plan
from foregrad.runtime import trees
from foregrad.runtime.guards import Guard
from foregrad.runtime.wrappers import SyntheticBases
from foregrad.state.guard import Call, State
from foregrad.tensor_types import allocate, type_of

_UNKNOWN_ANSWERS = (
    "was traced with other strides, grad mode or requires_grad, and a file from foregrad 0.1.0 does not say whether "
    "the function asks about them. If it does, it gets the traced answers. Save it again from its source."
)


@dataclass(frozen=True)
class Prepared:
    """A trace whose inputs are plain tensors that do not overlap, with all that its calls are checked against."""

    arguments: Any  # as `Fixed.describe` gives them
    modes: tuple[Any, ...]  # numeric ones
    state: State | None
    first: Sequence[int]  # for each tensor, where that same object first stands
    places: dict[int, Any]
    trace: Trace
    results: trees.Tree
    plan: Callable[[], Plan]
    answers: Answers | None  # None in a file from 0.1.0, which kept none


def prepared_from(captured: Capture, function: Any, key: Key, described: Any, plan: Plan) -> Prepared:
    guard, modes, answers = captured.guard, key[1].numeric_modes, answers_of(captured, function, key)
    first, places = guard.unique.first, guard.places
    return Prepared(
        described, modes, captured.state, first, places, plan.trace, captured.results, lambda: plan, answers
    )


class _Mismatch(Exception):
    def __init__(self, problem: Any, tensor: Tensor | None = None) -> None:
        super().__init__(problem)
        self.tensor = tensor


class Fixed(Compiled):
    def __init__(
        self,
        prepared: Sequence[Prepared],
        dynamic: bool,
        describe: Callable[[trees.Tree | None], Any],
        keywords: Sequence[tuple[str, ...]],
        name: str,
        remedy: str,
    ) -> None:
        """`keywords` are those of each traced call, in their order."""
        super().__init__(self._refuse_tracing, Options(fallback=False), None, watches_state=False, dynamic=dynamic)
        self.takes_transforms = False
        self.prepared, self.describe, self.name, self.remedy = prepared, describe, name, remedy
        self.keywords, self.orders = {(), *keywords}, {frozenset(order): order for order in keywords}
        self.loose = {name for variant in prepared if variant.answers for name in variant.answers.keywords}

    @torch_compat.hidden_from_dynamo
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if tuple(kwargs) not in self.keywords:
            order = self.orders.get(frozenset(kwargs), kwargs)
            if [*filter(self.loose.__contains__, order)] == [*filter(self.loose.__contains__, kwargs)]:
                kwargs = {name: kwargs[name] for name in order}
        return super().call(args, kwargs)

    def _refuse_tracing(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(f"{self.name} cannot be traced as part of another function.")

    def _recover(self, error: Exception, call: Call) -> NoReturn:
        raise error  # there is no function to run eagerly

    def _compile_and_run(self, key: Key, request: Request, call: Call, is_last_try: bool = False) -> Any:
        if obstacle := self.obstacle(request.tensors):
            raise obstacle
        if any(map(is_wrapper, request.tensors)):
            raise Unsupported(f"{self.name} was not made for these tensor subclasses.\n{self.remedy}")
        arguments, reasons = self.describe(request.arguments), list[str]()
        for prepared in sorted(
            self.prepared, key=lambda variant: variant.trace.grad_enabled[0] != torch.is_grad_enabled()
        ):
            try:
                if prepared.arguments != arguments:
                    raise _Mismatch(_other_arguments(prepared.arguments, arguments))
                if prepared.modes != key[1].numeric_modes:
                    raise _Mismatch("autocast, the default dtype or the default device is set otherwise")
                if (fetched := prepared.state.fetch(request.tensors, call) if prepared.state else []) is None:
                    raise _Mismatch(prepared.state and prepared.state.objection(request.tensors, call))
                variant = _adopt(prepared, request.arguments, tensors := request.tensors + fetched)
                if not prepared.answers and _differs(prepared, tensors):
                    warnings.warn(f"{self.name} {_UNKNOWN_ANSWERS}", stacklevel=2)
                result = self._run(variant, tensors, call)
            except (_Mismatch, Miss) as error:
                reasons.append(f"{error}{_holder(error, call)}" or "a number that depends on the data is not as it was")
            else:
                self.variants.setdefault(key, []).append(variant)
                if (reason := prepared.plan().why_no_kernels) and not self.has_warned:
                    self.has_warned, problem = True, "runs on ATen, since its kernels could not be built again here."
                    warnings.warn(f"{self.name} {problem} {reason}", FallbackWarning, stacklevel=2)
                return result
        listed = "".join(f"\n- {reason}" for reason in dict.fromkeys(reasons))
        raise Unsupported(f"{self.name} was not made for this call:{listed}\n{self.remedy}")


def _other_arguments(traced: Any, given: Any) -> str:
    """Both are as `describe` gives them."""
    problem = "the arguments are nested or ordered otherwise, or one has another value"
    if not (isinstance(traced, dict) and isinstance(given, dict)):
        return problem
    old, new = (
        {**dict(enumerate(args["tuple"])), **{name["literal"]: item for name, item in keywords["dict"]}}
        for args, keywords in (traced["tuple"], given["tuple"])
    )
    names = [repr(name) for name in old | new if old.get(name) != new.get(name)]
    return f"{problem}: see the argument {', '.join(names)}" if names else problem


def _holder(error: Exception, call: Call) -> str:
    tensor = getattr(error, "tensor", None)
    arguments = (*enumerate(call.args), *call.kwargs.items())
    names = (name for name, item in arguments if any(leaf is tensor for leaf in torch_compat.tree_flatten(item)[0]))
    return next((f". It is in the argument {name!r}" for name in names if tensor is not None), "")


def _differs(prepared: Prepared, tensors: list[Tensor]) -> bool:
    """From the traced call, in what a function may ask about."""
    trace, given = prepared.trace, [tensors[position] for position in sorted(set(prepared.first))]
    values = _symbol_values(trace, given)
    return torch.is_grad_enabled() != trace.grad_enabled[0] or any(
        (tensor.stride(), tensor.requires_grad)
        != (evaluate(info.input.value.type.strides, values), bool(info.input.edge))
        for tensor, info in zip(given, trace.metadata.inputs, strict=True)
    )


def _adopt(prepared: Prepared, arguments: trees.Tree | None, tensors: list[Tensor]) -> Variant:
    trace, first = prepared.trace, prepared.first
    if len(tensors) != len(first):
        raise _Mismatch(f"it is given {len(tensors) - len(first):+} tensors")
    if any(tensor is not tensors[position] for tensor, position in zip(tensors, first, strict=True)):
        raise _Mismatch("two tensors that were one and the same are now different ones")
    kept = sorted(set(first))
    types = _checked_types(trace, prepared.answers, {position: tensors[position] for position in kept})
    if objection := prepared.answers and prepared.answers.objection(arguments, [tensors[place] for place in kept]):
        raise _Mismatch(objection)
    taken = _converted(tensors, first, types)
    guard = Guard(taken, trace)
    if guard.overlaps or guard.places != prepared.places:
        raise _Mismatch("a tensor that it writes overlaps another, or lies elsewhere in its storage")
    if guard.has_other_hooks(tensors):
        raise _Mismatch("a tensor that it takes a gradient by has other hooks, or retains that gradient")
    captured = Capture(trace, prepared.results, prepared.state, guard, SyntheticBases(taken, []), ())
    variant = assemble(captured, prepared.plan())
    if guard.sizes_fit and not guard.sizes_fit(taken):
        raise _Mismatch("its sizes or numbers are not those that its graphs, or its memory budget, were planned for")
    if all(a is b for a, b in zip(taken, tensors, strict=True)) and guard.admits(tensors):
        return variant
    run: Any = variant.run

    def converting(tensors: list[Tensor]) -> list[Tensor]:
        if not guard.admits(taken := _converted(tensors, first, types)):
            raise Miss
        return run(taken)

    return replace(variant, guard=Guard(tensors), run=converting)


def _checked_types(trace: Trace, answers: Answers | None, tensors: dict[int, Tensor]) -> dict[int, TensorType]:
    """The layout in which each tensor must be passed."""
    infos, given = trace.metadata.inputs, [*tensors.values()]
    for (position, tensor), info in zip(tensors.items(), infos, strict=True):
        expected, actual = info.input.value.type, type_of(tensor)
        if (len(expected.shape), *expected[2:]) != (len(actual.shape), *actual[2:]):
            raise _Mismatch(f"tensor {position} is {actual}, and not {expected}", tensor)
        if tensor.requires_grad and torch.is_grad_enabled() and not (info.input.edge and trace.grad_enabled[0]):
            raise _Mismatch(f"tensor {position} needs a gradient, and none was traced for it", tensor)
    values = _symbol_values(trace, given)
    has_aliases = any(info.kind in (OutputKind.INPUT, OutputKind.VIEW_OF_INPUT) for info in trace.metadata.tensors)
    types = {}
    for index, ((position, tensor), info) in enumerate(zip(tensors.items(), infos, strict=True)):
        type, actual = evaluate(info.input.value.type, values), type_of(tensor)
        is_pinned = has_aliases or info.is_mutated or info.is_written or overlaps_itself(type)
        if type.shape != actual.shape or (is_pinned and type != actual):
            raise _Mismatch(f"tensor {position} is {actual}, and not {type}", tensor)
        if answers and not type.same_layout(actual) and not answers.allows_copy(index, type, actual):
            problem = f"tensor {position} has the strides {list(actual.strides)}, and not {list(type.strides)}"
            raise _Mismatch(f"{problem}, which can change its result", tensor)
        types[position] = type
    if not checker(trace.conditions)(values):
        raise _Mismatch(f"its sizes or numbers break an assumption: {' and '.join(map(str, trace.conditions))}")
    return types


def _symbol_values(trace: Trace, tensors: Sequence[Tensor]) -> Values:
    """Strides are those that the tensors would have in the traced layout."""
    values = {}
    for name, (position, method, dim) in trace.symbols.readings.items():
        values[name] = getattr(tensors[position], method)(*[dim] * (dim is not None))
    for name, (position, method, dim) in trace.symbols.readings.items():
        if method == "stride" and dim is not None:
            values[name] = evaluate(trace.metadata.inputs[position].input.value.type.strides[dim], values)
    return values


def _converted(tensors: list[Tensor], first: Sequence[int], types: dict[int, TensorType]) -> list[Tensor]:
    """Each in its traced layout, and an object of its own."""
    taken: dict[int, Tensor] = {}
    seen: set[int] = set()
    for position, type in types.items():
        tensor = tensors[position]
        if tensor.stride() != type.strides:
            tensor = allocate(type).copy_(tensor)
        taken[position] = tensor.view_as(tensor) if id(tensor) in seen else tensor
        seen.add(id(tensor))
    return [taken[position] for position in first]
