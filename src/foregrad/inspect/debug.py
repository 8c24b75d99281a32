"""With TORCH_COMPILE_DEBUG=1, writes each compilation's stages and page under torch_compile_debug/."""

import atexit
import functools
import itertools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from foregrad.backends.watching import Start, WatchedProgram
from foregrad.capture.trace import Trace
from foregrad.inspect import page
from foregrad.inspect.report import Report
from foregrad.ir.printer import print_graph
from foregrad.jit.function import Compiled
from foregrad.jit.variant import Variant
from foregrad.options import Options
from foregrad.plans.plan import FusedPlan, Plan
from foregrad.runtime.profile import Stopwatch, site_of
from foregrad.runtime.watching import Observer


class _Announcing(Stopwatch):
    announce: Callable[[], None] | None = None  # that a backward has been written

    def watch(self, program: WatchedProgram) -> Start:
        start = super().watch(program)
        if self.announce:
            self.announce()
        return start


class _Debugger(Observer):
    def __init__(self) -> None:
        run = f"run_{time.strftime('%Y_%m_%d_%H_%M_%S')}-pid_{os.getpid()}"
        self.root = Path(os.environ.get("TORCH_COMPILE_DEBUG_DIR", ""), "torch_compile_debug", run).absolute()
        self.numbers = itertools.count()

    def watcher(self, trace: Trace, options: Options) -> Stopwatch:
        return _Announcing(options.profile)

    def compiled(self, function: Compiled, variant: Variant) -> Variant:
        assert variant.made_from
        plan = variant.made_from[1]
        write = functools.partial(_write, self.root / "foregrad" / f"graph_{next(self.numbers)}", function, plan)
        if isinstance(plan.watcher, _Announcing):
            plan.watcher.announce = write
        atexit.register(write)  # by then there are times
        write()
        return variant


debugger = functools.cache(_Debugger)


def _write(folder: Path, function: Compiled, plan: Plan) -> None:
    report = Report(function, plan)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (*_stages(report), ("explain.html", page.render(folder.name, [report], []))):
            (folder / name).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        warnings.warn(f"foregrad cannot write what TORCH_COMPILE_DEBUG asks for: {error}", RuntimeWarning, stacklevel=1)


def _stages(report: Report) -> Iterator[tuple[str, str]]:
    trace = report.plan.trace
    yield "1_traced_forward.txt", print_graph(trace.forward, "forward")
    for number, backward in enumerate(trace.backwards.values(), 1):
        yield f"1_traced_backward_{number}.txt", print_graph(backward.graph, "backward")
    if isinstance(report.plan, FusedPlan):
        yield "2_decomposed_joint.txt", print_graph(report.plan.joint.graph, "joint")
    for number, (program, _) in enumerate(report.timed):
        name = f"backward_{number}" if number else "forward"
        yield f"3_partitioned_{name}.txt", print_graph(program.schedule.graph, name)
        yield f"4_fused_{name}.txt", "\n".join("  ".join(site_of(call)[1:]) for call in program.schedule.calls)
        yield f"5_step_{name}.txt", "\n".join(program.lines)
    yield "6_kernels.txt", "\n\n".join(report.codes)
