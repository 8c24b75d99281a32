"""Threads take turns to trace, since two traces of one module would meet each other's placeholders in its attributes.

The thread whose turn it is may be waiting for one that waits here. So it keeps the others out only while it
records.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from foregrad.capture.memory import Memory
from foregrad.native.frames import current_frames

POLL = 0.005  # seconds
PATIENCE = 100  # polls without a new node

_tracing: dict[int, tuple[Memory, Any]] = {}  # by thread, in the order of arrival
os.register_at_fork(after_in_child=_tracing.clear)


@contextlib.contextmanager
def taking_turn(memory: Memory) -> Iterator[None]:
    if (thread := threading.get_ident()) in _tracing:
        yield
        return
    with (busy := threading.Lock()):
        try:
            _tracing[thread] = memory, busy
            queue = _tracing.copy()
            for earlier in [*queue][: [*queue].index(thread)]:
                _wait_for(earlier, *queue[earlier])
            yield
        finally:
            _tracing.pop(thread, None)


def _wait_for(thread: int, memory: Memory, busy: Any) -> None:
    seen, polls = len(memory.nodes), 0
    while polls < PATIENCE and not _waits_for_a_thread(thread):
        if busy.acquire(timeout=POLL):
            return busy.release()
        seen, polls = len(memory.nodes), (polls + 1) * (seen == len(memory.nodes))


def _waits_for_a_thread(thread: int) -> bool:
    """Joins, events, futures and queues all wait in that module."""
    frame = current_frames().get(thread)
    return frame is not None and frame.f_globals is vars(threading)
