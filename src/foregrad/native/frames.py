"""What each of the process's threads is running."""

import gc
import operator
import sys
from types import FrameType
from typing import Any


def current_frames() -> dict[int, FrameType]:
    """In Python 3.11 a collection can begin inside `sys._current_frames`, and deadlock if it frees a tensor.

    `map` makes the three calls with no bytecode between them, so no other thread finds the collector off.
    """
    calls: Any = gc.disable, sys._current_frames, gc.enable if gc.isenabled() else gc.disable
    return [*map(operator.call, calls)][1]
