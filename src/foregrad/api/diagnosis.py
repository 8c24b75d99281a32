"""`explain` and `check`."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from foregrad import torch_compat
from foregrad.api.direct import aot_function
from foregrad.api.entry import original_of
from foregrad.capture.trace import Trace
from foregrad.errors import ForegradError, MismatchError, at_line
from foregrad.inspect import page, script
from foregrad.inspect.comparison import Comparison
from foregrad.inspect.dry_run import DryRun, Visitor
from foregrad.inspect.float64_run import Verdict
from foregrad.inspect.probe import Search
from foregrad.inspect.report import Report
from foregrad.jit.function import Compiled
from foregrad.jit.variant import Variant
from foregrad.options import Options
from foregrad.plans.plan import Plan
from foregrad.runtime.profile import Stopwatch
from foregrad.saving.program import SavedProgram

TIMED_CALLS = 3
MAX_LISTED = 8


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> page.Explanation:
    """Runs `fn` and its backward compiled, prints a summary, and writes a page into the working folder.

    `fn` is a function or a module, as it is or already compiled. docs/debugging.md describes the page.
    """
    original, compiled = _both_forms(fn, fallback=True)
    explainer = _Explainer(dry_run := DryRun(original, args, kwargs))
    with explainer.observing():
        for _ in range(TIMED_CALLS):
            with dry_run.undone():
                dry_run.run(compiled)
    if not (explainer.plans or explainer.fallbacks):
        raise ForegradError('Nothing reached foregrad. Give the function itself, or compile with backend="foregrad".')
    reports, fallbacks = [Report(*pair) for pair in explainer.plans], [*explainer.fallbacks]
    name = str(getattr(original, "__name__", type(original).__name__))
    path = Path(f"foregrad_explain_{'_'.join(re.findall(r'[A-Za-z0-9]+', name))[:80]}.html").absolute()
    explanation = page.Explanation(page.summary(reports, fallbacks), path, page.render(name, reports, fallbacks))
    print(explanation)
    path.write_text(explanation.html, encoding="utf-8", errors="backslashreplace")
    print(f"The page is {path}")
    return explanation


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Compares the outputs, gradients and mutations of `fn` compiled with eager's, both judged against float64.

    On a mismatch it raises `MismatchError`, which names the first kernel that differs and a script that shows it.
    """
    original, compiled = _both_forms(fn, fallback=False)
    comparison = Comparison(DryRun(original, args, kwargs), original)
    verdicts = comparison.verdicts(compiled)
    if problems := _problems(verdicts):
        more = [f"and {len(problems) - MAX_LISTED} more"] * (len(problems) > MAX_LISTED)
        listed = "".join(f"\n  {problem}" for problem in (*problems[:MAX_LISTED], *more))
        raise MismatchError(f"Compiled results differ from eager's:{listed}\n{_diagnosis(comparison, compiled)}")
    counts = f"outputs: {len(comparison.outputs)}, gradients: {len(comparison.gradients)}"
    print(f"foregrad agrees with eager ({counts}, written tensors: {len(comparison.written)}).")


def _both_forms(fn: Any, fallback: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The function as the user wrote it, and compiled."""
    if isinstance(fn, SavedProgram):
        raise TypeError("A saved program has no source to show or to compare with. Give the function that was saved.")
    if not callable(fn):
        raise TypeError(f"The first argument must be a function or a module, not a {type(fn).__name__}.")
    if (original := original_of(fn)) is not None:
        return original, fn
    if torch_compat.is_compiled_by_dynamo(fn):
        module = torch_compat.module_inside(fn)
        return inspect.unwrap(fn, stop=_is_users) if module is None else module, fn
    return fn, aot_function(fn, options={"fallback": fallback})


def _is_users(function: Any) -> bool:
    return not torch_compat.is_compiled_by_dynamo(function)


def _problems(verdicts: dict[str, Verdict | str]) -> list[str]:
    return [f"{name} {verdict}" for name, verdict in verdicts.items() if isinstance(verdict, str) or verdict.differs]


def _diagnosis(comparison: Comparison, compiled: Callable[..., Any]) -> str:
    with (search := Search()).observing():
        differs_again = _problems(comparison.verdicts(compiled))
    if search.has_fused_rng:
        return 'With random="fused" its random numbers are not eager\'s. Check it without that option.'
    if culprit := search.culprit:
        kernel = f"{culprit.kernel}, in the {culprit.origin.phase.value}"
        problem = f"leads to the first kernel that differs: {kernel}. Its result {culprit.verdict}."
        try:
            remedy = f"To reproduce it, run {script.write(culprit.piece, culprit.inputs, culprit.sizes)}"
        except OSError as error:
            remedy = f"A script that reproduces it cannot be written: {error}"
        return at_line(culprit.origin.source, problem, remedy)
    if not differs_again:
        return "Compiled anew, with each kernel called on its own, it agrees. Please report that."
    return (
        "No kernel of ours differs from the operators that were traced. Look at your own compiler or decompositions, "
        "and try foregrad.ops.check on custom operators."
    )


class _Explainer(Visitor):
    def __init__(self, dry_run: DryRun) -> None:
        super().__init__()
        self.dry_run, self.plans, self.fallbacks = dry_run, list[tuple[Compiled, Plan]](), dict[str, None]()

    def watcher(self, trace: Trace, options: Options) -> Stopwatch:
        return Stopwatch(is_reported=False)

    def compiled(self, function: Compiled, variant: Variant) -> Variant:
        assert variant.made_from and variant.run
        plan, self.functions[function] = variant.made_from[1], None
        self.plans.append((function, plan))
        if not any(info.is_written for info in plan.trace.metadata.inputs):
            return variant
        return dataclasses.replace(variant, run=functools.partial(self._protecting, variant.run))

    def fell_back(self, function: Compiled, reason: Exception) -> None:
        self.functions[function] = self.fallbacks[str(reason)] = None

    def _protecting(self, run: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
        for tensor in tensors:
            self.dry_run.protect(tensor)
        return run(tensors)
