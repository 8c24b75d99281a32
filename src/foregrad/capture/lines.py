"""Finds the user's line in a stack."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from foregrad.ir.graph import Source

_LIBRARIES = (
    str(Path(torch.__file__).parent / "_")[:-1],
    str(Path(__file__).parents[1] / "_")[:-1],
    contextlib.__file__,
    "<",
)


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def run_traced(function: Callable[[], Any], caller: Source | None) -> Any:
    """Marks where the traced part of the stack begins. `caller` is blamed for what no line of the user's explains."""
    return function()


def running_line() -> Source | None:
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not run_traced.__code__:
        if not is_library(frame.f_code.co_filename):
            return Source(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return frame and frame.f_locals["caller"]


def raising_line(error: Exception) -> Source | None:
    lines = [Source(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if not is_library(line.file)), None)
