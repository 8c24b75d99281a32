"""The callable that stands in for a user's function: it finds or compiles the variant for each call, or falls back."""

import contextlib
import logging
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from foregrad import torch_compat
from foregrad.backends.support import Miss
from foregrad.capture.inputs import is_dual, unsupported_kind
from foregrad.capture.subclasses import with_parts
from foregrad.capture.symbols import Labels
from foregrad.capture.tracer import active_tracer
from foregrad.capture.transforms import Stack, why_not_compiled
from foregrad.device_types import is_capturing
from foregrad.errors import DataDependentError, FallbackWarning, NotSetUp, Unsupported, at_line
from foregrad.ir.graph import Source
from foregrad.ir.sizes import is_symbolic
from foregrad.jit.misses import Key, reason_to_compile
from foregrad.jit.request import Request, Toolchain
from foregrad.jit.variant import Variant, compile_variant
from foregrad.options import Options
from foregrad.runtime import trees, usage, watching
from foregrad.runtime.guards import Guard, global_state
from foregrad.runtime.recovery import effects_before, skipping_effects
from foregrad.state.guard import Call, Constants, Guarded, History
from foregrad.state.inputs import NeedsReferences
from foregrad.state.journal import replaying
from foregrad.state.observer import active_observer
from foregrad.state.recording import Recorder
from foregrad.torch_compat.levels import current_levels, innermost

log = logging.getLogger(__name__)

MAX_VARIANTS = 64
MAX_MISSES = 8  # variants that one call may start, and give up for its data


class Compiled:
    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        source: Source | None,
        watches_state: bool,
        dynamic: bool | Sequence[Labels] = False,
        toolchain: Toolchain | None = None,
        static_count: int = 0,
    ) -> None:
        """`dynamic` labels the sizes that may vary, for each tensor. If True all may, and so may numbers, except in
        parameters and in the first `static_count` tensors."""
        self.dynamic, self.static_count, self.toolchain = dynamic, static_count, toolchain or Toolchain()
        self.takes_transforms = not self.toolchain.for_fx
        self.function, self.options, self.source, self.watches_state = function, options, source, watches_state
        self.variants: dict[Key, list[Variant]] = {}
        self.definitions = torch_compat.redefinitions  # when the variants' keys were last brought up to date
        self.has_waited = False  # for the function to set itself up in an eager call
        self.has_warned, self.numbers = False, History()
        self.takes_references = False  # lists, dicts and objects among the arguments are passed as they are
        self.numbers_vary = dynamic is True
        self.refusals: dict[Hashable, Unsupported] = {}  # for the modes in which Dynamo takes new kinds of call
        self.unsettled: tuple[Key, Request, bool] | None = None
        self.history = deque[str](maxlen=MAX_VARIANTS)  # why it was compiled again, or is only part of a function

    def positional(self) -> Callable[..., Any]:
        """`call`, with a shortcut to the variant that it would try first. Not for a function whose state is watched.

        On a small model each Python frame costs as much as a kernel does.
        """
        shortcut: tuple[Any, ...] = None, (), None

        @torch_compat.hidden_from_dynamo
        def call(*args: Any) -> Any:
            nonlocal shortcut
            state, (expected, held, variant) = global_state(), shortcut
            if state == expected and variant.guard.admits(args + held):
                try:
                    return tuple(variant.run(args + held))
                except Exception as error:
                    return self._recover(error, Call(args, {}))
            for first in self.variants.get((None, state), ())[:1]:
                if first.is_bare and not torch_compat.function_mode_count():
                    shortcut = state, tuple(first.state.tensors if isinstance(first.state, Constants) else ()), first
            return self.call(args, {})

        return call

    @torch_compat.hidden_from_dynamo
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._serve(Call(args, kwargs))

    def _serve(self, call: Call) -> Any:
        if torch_compat.function_mode_count() and torch_compat.has_callers_modes() and not active_tracer():
            with torch_compat.without_callers_modes() as modes:
                call.modes = modes if self.watches_state else None  # Dynamo has put their work into its graph
                return self._serve(call)
        arguments, tensors = self.take_apart(call)
        key, misses = (arguments, global_state()), 0
        for variant in self.variants.get(key, ()):
            if variant.shapes and variant.shapes != [tensor.shape for tensor in tensors]:
                continue
            everything = variant.inputs(tensors, call)
            if everything is not None and variant.guard.admits(everything):
                try:
                    return self._run(variant, everything, call)
                except Miss:
                    misses += 1
                if misses == MAX_MISSES:
                    self.variants[key].insert(0, Variant(None, Guard(tensors), None))
                    return self._fall_back(self._unstable(), call)
        if active_tracer():  # part of a larger function that is being traced
            if observer := active_observer():
                observer.enter(self.function)
            return self.function(*call.args, **call.kwargs)
        if key not in self.variants and key in self.current_variants():
            return self._serve(call)
        if any(map(torch_compat.is_zero_tensor, tensors)):
            real = (tensor.clone() if torch_compat.is_zero_tensor(tensor) else tensor for tensor in tensors)
            args, kwargs = trees.unflatten(arguments, real, iter(call.objects)) if arguments else (tuple(real), {})
            with torch_compat.under_modes(call.modes):
                return self.call(args, kwargs)
        return self._compile_and_run(key, self.request(arguments, tensors, call), call)

    def take_apart(self, call: Call) -> tuple[trees.Tree | None, list[Tensor]]:
        args, kwargs = call.args, call.kwargs
        tensors = [item for item in args if isinstance(item, Tensor)]
        if not kwargs and len(tensors) == len(args):
            return None, tensors
        if self.takes_references:
            args, kwargs = trees.by_reference(args), {name: trees.by_reference(item) for name, item in kwargs.items()}
        call.objects, tensors = [], []
        return trees.flatten((args, kwargs), tensors, self.numbers_vary, call.objects), tensors

    def request(self, arguments: trees.Tree | None, tensors: list[Tensor], call: Call) -> Request:
        labels = _every_size(tensors, self.static_count) if self.dynamic is True else self.dynamic or ()
        python = Recorder(call, self.numbers, self.dynamic is True) if self.watches_state else None
        request = Request(self.function, arguments, tensors, python, self.source, self.options, self.toolchain, labels)
        return replace(request, stack=Stack()) if self.takes_transforms and global_state().transforms else request

    def _run(self, variant: Variant, tensors: list[Tensor], call: Call) -> Any:
        if variant.run is None:
            return self._run_refused(call)
        if not self.takes_transforms and torch_compat.in_forward_mode() and any(map(is_dual, tensors)):
            return self._fall_back(self._refusal("is given a dual tensor, and forward mode is not compiled."), call)
        if call.begin:
            call.begin()
        try:
            results = variant.run(tensors)
        except Exception as error:
            return self._recover(error, call)
        if call.finish:
            made = call.finish(results)
            if variant.state and variant.state.makes_result:
                return made
        return tuple(results) if variant.results is None else trees.unflatten(variant.results, iter(results))

    def _recover(self, error: Exception, call: Call) -> Any:
        """Makes a call that failed again eagerly, if it has done nothing that must not be done twice."""
        if (effects := effects_before(error)) is None:
            raise error
        traceback.clear_frames(error.__traceback__)  # which hold the program's tensors
        try:
            with skipping_effects(effects):
                result = self._run_eagerly(call)
        except Exception as eager_error:
            eager_error.__suppress_context__ |= eager_error.__context__ is error
            raise
        reason = self._refusal(f"raised an error when compiled that it catches or avoids in eager: {error}")
        if not self.options.fallback:
            raise reason from error
        self._warn(reason)
        return result

    def _run_refused(self, call: Call) -> Any:
        """One like an earlier call that could not be compiled."""
        return self._run_eagerly(call)

    def _run_eagerly(self, call: Call) -> Any:
        with usage.timing(usage.OUTSIDE), torch_compat.under_modes(call.modes):
            if call.journal:
                return replaying(call.journal, lambda: self.function(*call.args, **call.kwargs))
            return self.function(*call.args, **call.kwargs)

    def _compile_and_run(self, key: Key, request: Request, call: Call, is_last_try: bool = False) -> Any:
        reason = self.obstacle(request.tensors)
        is_silent = self.has_warned and self._exhaustion(None)  # finding out why takes far longer than a call
        is_again = not (reason or is_silent) and self.variants and not watching.observing.get()
        why = reason_to_compile(self.variants, key, request.tensors, call) if is_again else None
        if reason := reason or self._exhaustion(why):
            return self._fall_back(reason, call)
        if why:
            self.history.append(f"It was compiled again because {why}.")
            log.info("%s", at_line(self.source, f"is compiled again because {why}."))
        guard = Guard(request.tensors)
        try:
            variant = compile_variant(request)
        except Unsupported as error:
            reason = error
        if isinstance(reason, NeedsReferences) and not self.takes_references:
            self.takes_references = True
            return self._serve(call)
        if not reason and (tensors := variant.inputs(request.tensors, call)) is None:
            if not is_last_try:  # another thread has changed something, or a library has filled a cache
                return self._compile_and_run(key, request, call, is_last_try=True)
            changed = variant.state and variant.state.objection(request.tensors, call)
            reason = self._refusal(f"cannot be guarded, since {changed} while it was traced.")
        if reason:  # outside the handler, so that an error in the user's code is raised on its own
            failed = request.python and request.python.first
            eager = Variant(failed.state_until_failure() if failed else None, guard, None)
            result = self._fall_back(reason, call)
            if self.has_waited or not isinstance(reason, NotSetUp):
                self._remember_refusal(key, eager)
            self.has_waited |= isinstance(reason, NotSetUp)
            return result
        if observer := watching.observer():
            variant = observer.compiled(self, variant)
        # On some GPUs torch's first choice of an attention kernel reorders its preferences.
        key = key[0], key[1]._replace(backend_flags=torch_compat.backend_flags())
        _insert(self.variants.setdefault(key, []), variant, len(request.tensors))
        with contextlib.suppress(Miss):  # our kernels may round otherwise than the preview did
            result = self._run(variant, tensors or [], call)
            is_spent = isinstance(variant.state, Guarded) and variant.state.has_spoilt_itself(request.tensors, call)
            self.unsettled = (key, request, torch.is_grad_enabled()) if is_spent else None
            return result
        return self._fall_back(self._unstable(), call)

    def _remember_refusal(self, key: Key, variant: Variant) -> None:
        self.variants.setdefault(key, []).append(variant)

    def settle(self) -> None:
        """Compiles the latest call again if it changed what it had read, as a model does that sets itself up."""
        if self.unsettled:
            (key, request, grad_mode), self.unsettled = self.unsettled, None
            with torch.set_grad_enabled(grad_mode), contextlib.suppress(Unsupported):
                if key[1] == global_state() and request.python:
                    request = self.request(request.arguments, request.tensors, request.python.call)
                    self.variants.setdefault(key, []).insert(0, compile_variant(request))

    def _unstable(self) -> Unsupported:
        problem = "needs numbers that depend on its data to stay the same, and they keep changing."
        return DataDependentError(at_line(self.source, problem, "Use torch.where, or pad to a fixed size."))

    def obstacle(self, tensors: list[Tensor]) -> Unsupported | None:
        if torch_compat.in_func_transform():
            problem = why_not_compiled(current_levels()) if self.takes_transforms else "is called inside torch.func."
            if problem:
                return self._refusal(problem, "Compile the transformed function instead.")
            tensors = [*map(innermost, tensors)]
        if torch_compat.dispatch_mode_count():
            return self._refusal("is called under a TorchDispatchMode, which must see every operator.")
        if torch_compat.in_jit_trace():
            return self._refusal("is called under torch.jit.trace, which must see every operator.")
        if is_capturing():
            return self._refusal("is first called while a CUDA graph is being captured.", "Call it once before that.")
        if kind := next(filter(None, map(unsupported_kind, tensors)), None):
            return self._refusal(f"is given {kind}, which cannot be compiled.")
        return None

    def current_variants(self) -> dict[Key, list[Variant]]:
        """Once an operator has been defined again, only those that call no custom operator are kept."""
        if (latest := torch_compat.redefinitions) != self.definitions:
            current: dict[Key, list[Variant]] = {}
            for (arguments, state), variants in [*self.variants.items()]:
                if kept := [v for v in variants if state.operator_definitions == latest or v.has_only_aten]:
                    current.setdefault((arguments, state._replace(operator_definitions=latest)), []).extend(kept)
            self.variants, self.definitions = current, latest
        return self.variants

    def forget(self, observer: watching.Observer) -> None:
        self.variants = {key: kept for key, kept in self.variants.items() if key[1].observer is not observer}

    def _exhaustion(self, why: str | None) -> Unsupported | None:
        if sum(map(len, self.current_variants().values())) < MAX_VARIANTS:
            return None
        problem = f"has been compiled {MAX_VARIANTS} times, and would be again{f' because {why}' if why else ''}."
        return self._refusal(problem, "Pass dynamic=True, pad to a few shapes, or keep what changes in a tensor.")

    def _refusal(self, problem: str, remedy: str = "") -> Unsupported:
        return Unsupported(at_line(self.source, problem, remedy))

    def _fall_back(self, reason: Unsupported, call: Call) -> Any:
        if not self.options.fallback:
            raise reason
        if observer := watching.observer():
            observer.fell_back(self, reason)
        result = self._run_eagerly(call)  # if eager raises too, its error is the one to show
        self._warn(reason)
        return result

    def _warn(self, reason: Unsupported) -> None:
        if not self.has_warned:
            self.has_warned = True
            if usage.current:
                usage.current.fallbacks.append(reason)
            warnings.warn(f"foregrad runs this eagerly. {reason}", FallbackWarning, stacklevel=3)


def _insert(variants: list[Variant], new: Variant, count: int) -> None:
    """The newest is tried first. But one for fixed sizes is faster, and after a short last batch they come back."""
    first = variants[0] if variants and _varies(new, count) else None
    if first and first.made_from and first.made_from[0].is_plain and not _varies(first, count):
        variants[:1] = replace(first, shapes=[facts.shape for facts in first.guard.facts[:count]]), new
    else:
        variants.insert(0, new)


def _varies(variant: Variant, count: int) -> bool:
    """In the sizes of its first inputs."""
    inputs = variant.made_from[1].trace.metadata.inputs[:count] if variant.made_from else ()
    return any(is_symbolic(info.input.value.type.shape) for info in inputs)


def _every_size(tensors: list[Tensor], static_count: int) -> list[Labels]:
    """A label of its own for each size but a parameter's. torch needs those after a ragged one to be constants."""
    is_static = [position < static_count or isinstance(tensor, Parameter) for position, tensor in enumerate(tensors)]
    return [
        [None if is_static[position] or (tensor.is_nested and dim) else object() for dim in range(part.dim())]
        for position, tensor in enumerate(tensors)
        for part in with_parts([tensor])
    ]
