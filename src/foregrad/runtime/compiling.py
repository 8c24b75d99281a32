"""What surrounds each compilation of a forward or a backward."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_NEVER = 2**31 - 1
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: None)  # only glibc has it


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Puts off full garbage collections, each of which takes a quarter of a second once torch is loaded."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], _NEVER)
    try:
        yield
    finally:
        if before[2] != _NEVER:  # or else the compilation that began first, on whichever thread, restores it
            gc.set_threshold(*before)
            _trim_heap(0)
