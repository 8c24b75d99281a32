"""Keeps Python's garbage collector from walking the whole process again and again while a large graph is compiled."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**31 - 1


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """One takes a quarter of a second once torch is loaded. Young garbage is still collected."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], _NEVER)
    try:
        yield
    finally:
        if before[2] != _NEVER:  # or else the compilation that began first, on whichever thread, restores it
            gc.set_threshold(*before)
