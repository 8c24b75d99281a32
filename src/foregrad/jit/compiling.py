"""What surrounds each compilation of a forward or a backward."""

import contextlib
import ctypes
import gc
import logging
import os
import threading
import time
from collections.abc import Iterator

from foregrad.capture.interrupts import interruptible
from foregrad.runtime import usage

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0
_BLIND_THREADS = "foregrad-", "tqdm_monitor"  # they run no code of the user's. FX starts the second
_NEVER = 2**31 - 1
_first: dict[None, threading.Event] = {}  # the compilation that shows progress, and tidies up
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)  # only glibc has it


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    start, done = time.perf_counter(), threading.Event()
    progress = threading.Thread(target=_show_progress, args=(what, done), name="foregrad-progress", daemon=True)
    with interruptible(), _no_full_collections(), usage.timing(usage.COMPILING):
        is_outermost = _first.setdefault(None, done) is done  # on whichever thread
        try:
            if is_outermost and os.isatty(2):
                progress.start()
            yield
            log.info("Compiled %s in %.2f s.", what, time.perf_counter() - start)
        finally:
            done.set()
            if is_outermost:
                _first.clear()
                _trim_heap(0)
            if progress.is_alive():
                progress.join()


@contextlib.contextmanager
def _no_full_collections() -> Iterator[None]:
    """Each takes a quarter of a second once torch is loaded, and is due when enough objects have grown old. So those
    of the passes stay young until most have died. The setting is shared, so other threads rule this out."""
    before, others = gc.get_threshold(), {*threading.enumerate()} - {threading.current_thread()}
    if not all(thread.name.startswith(_BLIND_THREADS) for thread in others):
        yield
        return
    try:
        gc.set_threshold(before[0], _NEVER, _NEVER)
        yield
    finally:
        gc.set_threshold(*before)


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
