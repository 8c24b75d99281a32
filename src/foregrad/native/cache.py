"""The disk cache of built kernels.

An entry is `<key>.c`, `<key>.so` and `<key>.sha256`. Each file appears by a rename, and the checksum comes last, so a
reader needs no lock. A writer holds `<key>.lock`, so that processes which start together compile a kernel once.
"""

import ctypes
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from foregrad.errors import Unsupported

Compile = Callable[[Path, Path], None]
"""Builds the C file at the first path into a shared library at the second."""


def folder() -> Path:
    root = os.environ.get("FOREGRAD_CACHE_DIR") or platformdirs.user_cache_dir("foregrad")
    return Path(root).expanduser().absolute() / "kernels"


def load(folder: Path, key: str, source: str, compile_: Compile) -> ctypes.CDLL:
    """Loads the library stored under `key`, and builds it first if it is missing or damaged."""
    try:
        _make_private(folder)
        return _load_from(folder, key, source, compile_)
    except (OSError, NotImplementedError):
        pass  # The folder is read-only, full, someone else's or mounted noexec, or its file system has no locks.
    try:
        with tempfile.TemporaryDirectory(prefix="foregrad-") as temporary:
            return _load_from(Path(temporary), key, source, compile_)
    except OSError as error:
        raise Unsupported(f"A kernel could not be loaded from {folder} or from a temporary folder: {error}") from error


def _make_private(folder: Path) -> None:
    """Whoever can write to the folder can run code in this process."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder}")


def _load_from(folder: Path, key: str, source: str, compile_: Compile) -> ctypes.CDLL:
    binary = folder / f"{key}.so"
    if not _is_intact(binary):
        with filelock.FileLock(binary.with_suffix(".lock")):
            if not _is_intact(binary):
                _write_entry(binary, source, compile_)
    return ctypes.CDLL(str(binary))


def _write_entry(binary: Path, source: str, compile_: Compile) -> None:
    with tempfile.TemporaryDirectory(dir=binary.parent) as scratch:
        draft = Path(scratch) / binary.name
        draft.with_suffix(".c").write_text(source, encoding="utf-8")
        # The source goes in first, so that a compiler error names a file that is still there.
        compile_(draft.with_suffix(".c").replace(binary.with_suffix(".c")), draft)
        draft.with_suffix(".sha256").write_bytes(_checksum(draft))
        draft.replace(binary)
        draft.with_suffix(".sha256").replace(binary.with_suffix(".sha256"))


def _is_intact(binary: Path) -> bool:
    try:
        return binary.with_suffix(".sha256").read_bytes() == _checksum(binary)
    except OSError:
        return False


def _checksum(binary: Path) -> bytes:
    """A line as `sha256sum` prints it. The name is part of it, so one entry cannot pass for another."""
    return f"{hashlib.sha256(binary.read_bytes()).hexdigest()}  {binary.name}\n".encode()
