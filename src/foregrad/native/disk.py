"""The cache's first level: a private folder of bounded size.

An entry is one file, which appears by a rename and ends in a checksum of its name and contents. So a reader needs no
lock, and any process may remove any file at any time.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import filelock

from foregrad.native import trouble

DEFAULT_LIMIT = 2**30
BLOCK = 4096  # sizes are rounded up to it, as file systems do
ABANDONED_AFTER = 3600  # seconds

# One byte is appended for each block that any process writes, so its length tells when the next sweep is due.
_TALLY = "foregrad.tally"
_OURS = re.compile(r"[0-9a-f]{32,}\.(so|c|cu|cubin|json|sha256|lock|\w+\.tmp)")
_CHECKSUM_BYTES = 66

_patience = 5.0  # seconds to wait for another process's build


def folder() -> Path:
    if not (root := os.environ.get("FOREGRAD_CACHE_DIR")):
        import platformdirs  # which `make gpu-check` does without

        root = platformdirs.user_cache_dir("foregrad")
    return Path(os.path.expanduser(root)).absolute() / "kernels"


def limit() -> int:
    """The most bytes to keep. Raises `ValueError` if the setting is not a size."""
    text = os.environ.get("FOREGRAD_CACHE_SIZE", "").strip()
    if not text:
        return DEFAULT_LIMIT
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.upper())):
        raise ValueError(f"FOREGRAD_CACHE_SIZE must be a size such as 500M or 2G, not {text!r}.")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def read(name: str) -> bytes | None:
    try:
        _check_private(folder().stat())
        with open(folder() / name, "rb") as file:
            _check_private(os.fstat(file.fileno()))  # the folder may have been swapped since
            stored = file.read()
    except OSError:
        return None
    data = stored[:-_CHECKSUM_BYTES]
    if stored[-_CHECKSUM_BYTES:] != _checksum(name, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder() / name)  # eviction goes by this time
    return data


def write(name: str, data: bytes) -> None:
    _store(name, data + _checksum(name, data))


def write_source(key: str, source: str, suffix: str = "c") -> Path | None:
    """Puts source text beside its binary, for people to read. Nothing reads it back, so it has no checksum."""
    return _store(f"{key}.{suffix}", source.encode())


@contextlib.contextmanager
def building(key: str) -> Iterator[None]:
    """Lets one process at a time build `key`. The lock only saves work, so a build goes ahead without it if it must."""
    global _patience
    with contextlib.ExitStack() as stack:
        try:
            path = private_folder() / f"{key}.lock"
            stack.enter_context(filelock.FileLock(path, timeout=_patience, mode=0o600))
            stack.callback(_remove, path)  # whoever still waits on it will find the entry
        except filelock.Timeout:
            _patience = 0.25  # the holder may be stopped, and may hold other locks too
        except (OSError, NotImplementedError, Warning):
            pass  # The folder cannot be written, or its file system has no locks.
        yield


def files() -> dict[Path, os.stat_result]:
    """What foregrad wrote. The folder may hold other things as well."""
    found = {}
    with contextlib.suppress(FileNotFoundError):
        for path in folder().iterdir():
            if _OURS.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    found[path] = path.lstat()
    return {path: status for path, status in found.items() if stat.S_ISREG(status.st_mode)}


def clear() -> None:
    for path in [*files(), folder() / _TALLY]:
        path.unlink(missing_ok=True)


def _store(name: str, stored: bytes) -> Path | None:
    try:
        most = limit()
    except ValueError as error:
        trouble.report(f"{error} The limit is {DEFAULT_LIMIT // 2**30}G instead.")
        most = DEFAULT_LIMIT
    slack = most // 10  # a sweep frees this much, so the limit holds until this much has been written
    if len(stored) > most - slack:
        return None
    try:
        path = private_folder() / name
        with open(path.with_name(_TALLY), "ab") as tally:
            tally.write(b"." * _blocks(len(stored)))
            written = tally.tell() * BLOCK
        _replace(path, stored)
        if written > slack:
            _sweep(most - slack)
    except OSError as error:
        trouble.report(
            f"foregrad cannot write to its cache, so the next process will compile again ({error}). "
            "Set FOREGRAD_CACHE_DIR to a folder of your own with free space."
        )
        return None
    return path


def _replace(path: Path, stored: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(prefix=f"{path.stem}.", suffix=".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(stored)
        with contextlib.suppress(FileNotFoundError):  # the cache was cleared meanwhile
            os.replace(draft, path)
    finally:
        _remove(Path(draft))


def _sweep(room: int) -> None:
    """Keeps the most recently used entries that fit in `room` bytes, and removes what killed writers left."""
    _remove(folder() / _TALLY)  # first, so that what is written during the sweep counts towards the next
    found = files()
    entries = defaultdict(list)  # a kernel's source and binary go together
    for path, status in found.items():
        if path.suffix not in (".tmp", ".lock"):
            entries[path.stem].append(path)
        elif time.time() - status.st_mtime > ABANDONED_AFTER:
            _remove(path)
    for paths in sorted(entries.values(), key=lambda paths: -max(found[path].st_mtime_ns for path in paths)):
        room -= sum(_blocks(found[path].st_size) for path in paths) * BLOCK
        if room < 0:
            for path in paths:
                _remove(path)


def private_folder() -> Path:
    path = folder()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(path.stat())
    return path


def _check_private(status: os.stat_result) -> None:
    """Whoever can write an entry can run code in this process."""
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder()}")


def _checksum(name: str, data: bytes) -> bytes:
    """The name is part of it, so one entry cannot pass for another."""
    digest = hashlib.sha256(name.encode() + b"\0" + data).hexdigest()
    return f"\n{digest}\n".encode()


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
