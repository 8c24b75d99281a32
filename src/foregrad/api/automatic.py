"""`foregrad.compile`: a direct trace where that is possible, and Dynamo where it is not."""

import functools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foregrad import torch_compat
from foregrad.api.backend import backend as our_backend
from foregrad.api.entry import definition, entry_for
from foregrad.api.stand_in import stand_in
from foregrad.capture.subclasses import is_wrapper, with_parts
from foregrad.errors import DataDependentError, EagerOnly, NotSetUp, Unsupported
from foregrad.jit.function import Compiled
from foregrad.jit.misses import Key
from foregrad.jit.request import Request
from foregrad.jit.variant import Variant
from foregrad.options import Options, options_for_mode, parse_options
from foregrad.runtime import trees, usage
from foregrad.runtime.guards import global_state
from foregrad.state.guard import Call
from foregrad.state.recording import Recorder

log = logging.getLogger(__name__)
_torch_compile = torch.compile  # `foregrad run` replaces it
MAX_PATHS = 2  # through branches on data that get a direct trace each
MAX_IN_A_ROW = 12  # of like calls that are each compiled anew


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """Compiles a module or a function, with `torch.compile`'s arguments. `backend` is ignored.

    It is traced directly, as by `aot_module` and `aot_function`. What that cannot follow, such as branches on data
    that keep changing, goes through Dynamo. Unless `dynamic` says otherwise, a size or a number may vary once it has
    changed.
    """
    if model is None:
        settings = {"fullgraph": fullgraph, "dynamic": dynamic, "mode": mode, "options": options, "disable": disable}
        return functools.partial(compile, **settings)  # type: ignore[arg-type]
    if not callable(model):
        raise TypeError(f"compile needs a module or a function, not {type(model).__name__}")
    chosen = parse_options({**options_for_mode(mode or "default"), **(options or {})})
    compiling = functools.partial(
        _compile, replace(chosen, fallback=chosen.fallback and not fullgraph), dynamic, fullgraph
    )
    return model if disable else stand_in(model, compiling) if isinstance(model, nn.Module) else compiling(model)


def _compile(
    options: Options, dynamic: bool | None, fullgraph: bool, function: Callable[..., Any]
) -> Callable[..., Any]:
    again = functools.partial(_compile, options, dynamic, fullgraph)
    return entry_for(function, Automatic(function, options, dynamic, fullgraph), again)


class Automatic(Compiled):
    def __init__(self, function: Callable[..., Any], options: Options, dynamic: bool | None, fullgraph: bool) -> None:
        super().__init__(function, options, definition(function), True, bool(dynamic))
        self.adapts, self.assumes_branches = dynamic is None, not fullgraph
        self.text_counts: dict[int, int] = {}  # of the strings among the arguments, by the number of other leaves
        self.calls, self.misses = 0, 0
        self.latest_miss: tuple[int, Any] = 0, None  # the number of that call, and its key and shapes
        self.shapes: dict[Hashable, list[list[int | None]]] = {}  # by the kind of call. None where a size has changed
        self.first_arguments: dict[trees.Tree, trees.Tree] = {}  # by what is left without their numbers and strings
        settings: Any = {"backend": our_backend, "fullgraph": fullgraph, "dynamic": dynamic, "options": asdict(options)}
        self.through_dynamo = functools.cache(lambda: _torch_compile(function, **settings))

    @torch_compat.hidden_from_dynamo
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, self.calls = Call(args, kwargs), self.calls + 1
        if torch_compat.is_forced_eager():
            return self._run_eagerly(call)
        return usage.current.call(self, self._serve, call) if usage.current else self._serve(call)

    def _compile_and_run(self, key: Key, request: Request, call: Call, is_last_try: bool = False) -> Any:
        if key[1] in self.refusals:
            return self._run_refused(call)
        if self.latest_miss[0] != self.calls:
            kind = key, [tensor.shape for tensor in request.tensors]
            goes_on = self.latest_miss == (self.calls - 1, kind) or (bool(call.journal) and self.misses > MAX_IN_A_ROW)
            self.latest_miss, self.misses = (self.calls, kind), 1 + self.misses * goes_on
        if self.adapts and not is_last_try:
            if key[0] and self._adapt_to_literals(key[0], call):
                return self._serve(call)
            python = Recorder(call, self.numbers, sizes_vary=False, adapts=True)
            request = replace(request, python=python, labels=self._labels(key[0], request.tensors))
        variants = self.variants.get(key, [])
        assuming = [variant for variant in variants if _assumes_branch(variant) and _admits(variant, request, call)]
        if len(assuming) >= MAX_PATHS:  # which have all just given this call up
            self.variants[key], self.assumes_branches = [v for v in variants if not _assumes_branch(v)], False
        request = replace(request, assumes_branches=self.assumes_branches)
        return super()._compile_and_run(key, request, call, is_last_try)

    def _adapt_to_literals(self, arguments: trees.Tree, call: Call) -> bool:
        """Whether calls are taken apart in another way from now on, so that what has changed can go on changing."""
        first = self.first_arguments.setdefault(_without_values(arguments), arguments)
        changed = [new for old, new in zip(first.literals(), arguments.literals(), strict=True) if old != new]
        before, direct = (self.numbers_vary, self.takes_references), (*call.args, *call.kwargs.values())
        texts = sum(type(literal.value) is str for literal in arguments.literals())
        is_longer = self.text_counts.setdefault(len([*arguments.flat_leaves()]) - texts, texts) != texts
        self.takes_references |= is_longer  # as a list of file names is, in a batch of another size
        for literal in changed:
            if type(literal.value) is not str and any(leaf is literal for leaf in arguments.leaves):
                self.numbers_vary = True
            elif not any(item is literal.value for item in direct):
                self.takes_references = True  # so that what the function does not read, like a file's name, is free
        return before != (self.numbers_vary, self.takes_references)

    def _labels(self, arguments: trees.Tree | None, tensors: list[Tensor]) -> list[list[Any]]:
        plain = (tensor for tensor in tensors if not is_wrapper(tensor))
        if not all(type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested for tensor in plain):
            return []
        shapes = [_free_sizes(part, tensor) for tensor in tensors for part in with_parts([tensor])]
        known = self.shapes.setdefault((arguments, *map(len, shapes)), [[*shape] for shape in shapes])
        for sizes, shape in zip(known, shapes, strict=True):
            sizes[:] = (old if old == new else None for old, new in zip(sizes, shape, strict=True))
        return [[None if size is not None else object() for size in sizes] for sizes in known]

    def _fall_back(self, reason: Unsupported, call: Call) -> Any:
        """What stands in the way of any compiler runs eagerly."""
        is_hopeless = isinstance(reason, EagerOnly) or self._exhaustion(None)
        if is_hopeless or global_state().transforms or self.obstacle(self.take_apart(call)[1]):
            return super()._fall_back(reason, call)
        if (state := global_state()) in self.refusals:
            return self._run_refused(call)
        if isinstance(reason, NotSetUp) and not self.has_waited:
            return self._run_eagerly(call)
        self.refusals[state] = reason
        try:  # Dynamo would put an error of the function's into its own words
            result = self._run_eagerly(call) if _may_be_at_fault(reason) else self._run_refused(call)
        except Exception:  # a call that is itself at fault says nothing of later ones
            self.refusals.pop(state, None)
            raise
        self.history.append(f"It goes through Dynamo, because {reason}")
        log.info("Dynamo takes over. %s", reason)
        return result

    def _exhaustion(self, why: str | None) -> Unsupported | None:
        if self.misses <= MAX_IN_A_ROW:
            return super()._exhaustion(why)
        problem = (
            f"has been compiled in {MAX_IN_A_ROW} calls in a row, and would be again{f' because {why}' if why else ''}."
        )
        return self._refusal(problem, "Keep what changes in a tensor, and branch with torch.where.")

    def _remember_refusal(self, key: Key, variant: Variant) -> None:
        """Its guard would take the function's random numbers before Dynamo could."""
        if key[1] not in self.refusals:
            super()._remember_refusal(key, variant)

    def _run_refused(self, call: Call) -> Any:
        """If the direct trace has taken this call's random numbers, only an eager run can be given them."""
        if call.journal or global_state() not in self.refusals:
            return self._run_eagerly(call)
        with torch_compat.dynamo_seeing_more(), usage.timing(usage.OUTSIDE), torch_compat.under_modes(call.modes):
            return self.through_dynamo()(*call.args, **call.kwargs)


def _free_sizes(part: Tensor, whole: Tensor) -> Sequence[int]:
    """A wrapper's follow from its parts'. Those after a ragged one read as 0, as torch needs them to be constants."""
    if is_wrapper(part):
        return ()
    return [0 if whole.is_nested and dim else size for dim, size in enumerate(part.shape)]


def _may_be_at_fault(reason: Unsupported) -> bool:
    return reason.__cause__ is not None and not isinstance(reason, DataDependentError)


def _assumes_branch(variant: Variant) -> bool:
    tracer = variant.made_from and variant.made_from[1].trace.tracer
    return bool(tracer and tracer.has_assumed_branch)


def _admits(variant: Variant, request: Request, call: Call) -> bool:
    return (tensors := variant.inputs(request.tensors, call)) is not None and variant.guard.admits(tensors)


def _without_values(tree: trees.Tree) -> trees.Tree:
    def erased(leaf: Any) -> Any:
        if isinstance(leaf, tuple):
            return leaf[0], _without_values(leaf[1])
        return (
            type(leaf.value)
            if isinstance(leaf, trees.Literal) and type(leaf.value) in (int, float, np.float64, str)
            else leaf
        )

    return tree._replace(leaves=tuple(map(erased, tree.leaves)))
