"""Lets Ctrl-C end a compilation at any moment, and leaves the process as it was.

Python can raise between any two instructions, so a `finally` is no promise. Two things make up for that. The signal is
held back while a module is imported or a context manager is half way. And whatever state the interrupt still leaves
behind is put back from a copy.
"""

import _thread
import contextlib
import inspect
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from foregrad.torch_compat.thread_state import save_thread_state

RETRY_SECONDS = 0.01
MAX_DELAY_SECONDS = 30.0  # in case the user's own import or context manager never ends

# Each copies some state, and gives the function that puts it back.
SAVERS: list[Callable[[], Callable[[], Any]]] = [save_thread_state]
_DELICATE_FUNCTIONS = frozenset({"__enter__", "__exit__", "__del__", "_find_and_load", "on_collection"})
_DELICATE_MODULES = "foregrad.capture.", "contextlib", "threading", "weakref", "torch.utils.weak", "concurrent.futures."
_WAITS = "wait", "_wait_for_tstate_lock", "join"
_LIBRARIES = "foregrad.", "torch.", "contextlib"


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    restorers, before = [save() for save in SAVERS], signal.getsignal(signal.SIGINT)
    is_first = (
        callable(before) and type(before) is not _Handler and threading.current_thread() is threading.main_thread()
    )
    handler = _Handler(before, _caller()) if is_first else None
    try:
        if handler:
            signal.signal(signal.SIGINT, handler)
        yield
        if handler and handler.raised:  # a finalizer or a bare `except` swallowed it
            raise handler.raised
    except BaseException as error:
        raised = getattr(handler or before, "raised", None)
        if isinstance(error, Exception) and not raised:
            raise
        _close_abandoned(error)
        for restore in restorers:
            restore()
        if raised and raised is not error:  # C++ may have turned it into another error
            raise raised from None
        raise
    finally:
        if handler:
            handler.retire()


def _caller() -> FrameType | None:
    """The frame whose `with` this is, beyond any context manager that this one is a part of."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__enter__":
        frame = frame.f_back
    return frame


def _close_abandoned(error: BaseException | None) -> None:
    """A traceback keeps context managers alive that were never left. They would undo their change some time later."""
    while error:
        for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
            if frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__


class _Handler:
    def __init__(self, before: Any, outermost: FrameType | None) -> None:
        self.before, self.outermost = before, outermost
        self.pending: dict[int, bool] = {}  # whoever takes the item delivers the signal
        self.since: float | None = None
        self.raised: BaseException | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.since = self.since or time.monotonic()
        if self._is_delicate(frame) and time.monotonic() < self.since + MAX_DELAY_SECONDS:
            self.pending[number] = True
            _thread.start_new_thread(self._send_again, ())  # `threading` takes locks that we may hold
            return
        self.since = None
        self._take()
        try:
            self.before(number, frame)
        except BaseException as error:
            self.raised = error
            raise

    def _is_delicate(self, innermost: FrameType | None) -> bool:
        frame = innermost
        while frame and frame is not self.outermost:
            if frame.f_code.co_name in _DELICATE_FUNCTIONS:
                return True
            frame = frame.f_back
        if innermost is None or innermost.f_code.co_name in _WAITS:
            return False
        return innermost.f_globals.get("__name__", "").startswith(_DELICATE_MODULES)

    def _send_again(self) -> None:
        time.sleep(RETRY_SECONDS)
        if self._take():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _take(self) -> bool:
        return self.pending.pop(signal.SIGINT, False)

    def retire(self) -> None:
        current: object = signal.getsignal(signal.SIGINT)
        if current is self:
            signal.signal(signal.SIGINT, self.before)
        self.outermost = None
        if self._take():
            self.before(signal.SIGINT, None)
