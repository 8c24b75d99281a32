"""Tells compilers apart by their programs' contents, which two machines with the same compiler share.

Asking a compiler for its version would cost a process on every warm start.
"""

import functools
import hashlib
import os
import platform
import shutil

_LAUNCHERS = ("ccache", "distcc", "icecc", "sccache")


def identity(command: tuple[str, ...]) -> list[object]:
    parts: list[object] = [_word(word) for word in command]
    if any(word.endswith("=native") for word in command):  # code for this very processor may crash another
        parts.append(platform.node())
    return parts


def _word(word: str) -> object:
    if not (program := shutil.which(word)):
        return word
    name = os.path.basename(program)
    if _is_launcher(program):  # installed as `cc`, it runs the next `cc` on PATH
        others = filter(None, (shutil.which(name, path=folder) for folder in os.get_exec_path()))
        program = next((other for other in others if not _is_launcher(other)), program)
    status = os.stat(program)
    return name, _contents(program, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _is_launcher(program: str) -> bool:
    return os.path.basename(os.path.realpath(program)) in _LAUNCHERS


@functools.cache
def _contents(program: str, *version: int) -> object:
    try:
        with open(program, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # it may be run but not read
        return program, version
