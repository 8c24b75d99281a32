"""The one warning that a process gives about its cache."""

import logging
import threading
import warnings

log = logging.getLogger("foregrad")

_warned = threading.Lock()  # taken once and never released


def report(problem: str) -> None:
    """Warns of the first problem and logs the later ones. The caller carries on without the cache."""
    if not _warned.acquire(blocking=False):
        log.info("%s", problem)
        return
    try:
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # Warnings are errors here, but a cache is no reason to stop training.
        log.warning("%s", problem)
