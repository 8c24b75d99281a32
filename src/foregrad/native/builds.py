"""The builds that this process has started, and the threads that run them."""

import concurrent.futures
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import filelock  # noqa: F401  (fork handlers run latest first, and its own would stop the builds that ours waits for)

Built = TypeVar("Built")


class _Builds:
    def __init__(self) -> None:
        self._futures: dict[str, Future[Any]] = {}
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None
        os.register_at_fork(
            before=self._finish_and_hold, after_in_parent=self._lock.release, after_in_child=self._restart
        )

    def at_once(self, key: str, attempt: Callable[[], Built | None]) -> Future[Built] | None:
        """Remembers what an attempt on this thread gives, if anything."""
        with self._lock:
            if key not in self._futures and (built := attempt()):
                (done := Future[Built]()).set_result(built)
                self._futures[key] = done
            return self._futures.get(key)

    def start(self, key: str, work: Callable[[], Built]) -> Future[Built]:
        return self.start_together([key], lambda missing: [[key]] * len(missing), lambda batch: work())[key]

    def start_together(
        self,
        keys: Collection[str],
        split: Callable[[set[str]], Iterable[list[str]]],
        work: Callable[[list[str]], Built],
    ) -> dict[str, Future[Built]]:
        """`split` puts the keys that are not started yet into batches. Those of one batch share its future."""
        with self._lock:
            for batch in split({key for key in keys if not self._is_started(key)}):
                self._pool = self._pool or ThreadPoolExecutor(core_count(), thread_name_prefix="foregrad-build")
                self._futures |= dict.fromkeys(batch, self._pool.submit(work, batch))
            return {key: self._futures[key] for key in keys}

    def _is_started(self, key: str) -> bool:
        """A failure may have been passing (a full disk, a killed compiler), so it is not remembered."""
        future = self._futures.get(key)
        return not (future is None or future.cancelled() or (future.done() and future.exception()))

    def _finish_and_hold(self) -> None:
        # A child inherits no threads, so a future that was pending at the fork would never finish there.
        self._lock.acquire()
        concurrent.futures.wait([future for future in self._futures.values() if not future.done()])

    def _restart(self) -> None:
        self._pool = None
        self._lock.release()


def core_count() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


builds = _Builds()
