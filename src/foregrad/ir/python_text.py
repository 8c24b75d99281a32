"""Parses Python on one thread at a time: before 3.11.8, two that build syntax trees at once get a SystemError."""

import ast
import threading
from typing import Any

_lock = threading.RLock()


def parse(text: str, mode: str = "exec") -> Any:
    with _lock:
        return ast.parse(text, mode=mode)
