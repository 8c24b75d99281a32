"""What surrounds each compilation of a forward or a backward."""

import contextlib
import ctypes
import gc
import logging
import os
import threading
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0
_NEVER = 2**31 - 1
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)  # only glibc has it


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    """Puts off full garbage collections, each of which takes a quarter of a second once torch is loaded."""
    before, start, done, progress = gc.get_threshold(), time.perf_counter(), threading.Event(), None
    is_outermost = before[2] != _NEVER  # or else the compilation that began first, on whichever thread, tidies up
    try:
        gc.set_threshold(*before[:2], _NEVER)
        if is_outermost and os.isatty(2):
            (progress := threading.Thread(target=_show_progress, args=(what, done), daemon=True)).start()
        yield
        log.info("Compiled %s in %.2f s.", what, time.perf_counter() - start)
    finally:
        done.set()
        if is_outermost:
            gc.set_threshold(*before)
            _trim_heap(0)
        if progress:
            progress.join()


def _show_progress(what: str, done: threading.Event) -> None:
    if done.wait(QUIET_SECONDS):
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("foregrad is compiling {task.description}", markup=False), TimeElapsedColumn()
    untouched = {"redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=Console(stderr=True), transient=True, **untouched) as progress:  # type: ignore[arg-type]
        progress.add_task(what, total=None)
        done.wait()
