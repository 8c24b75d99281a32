"""Two levels of cache for whatever holds code: the disk, then Redis. See docs/cache.md.

A name is a hex digest of at least 32 digits, then `.json`, `.so` or `.cubin`. Trouble with a level is a miss, never an
error.
"""

from foregrad.native import disk, remote


def get(name: str) -> bytes | None:
    data = disk.read(name)
    if data is None and (data := remote.read(name)) is not None:
        disk.write(name, data)
    return data


def put(name: str, data: bytes) -> None:
    disk.write(name, data)
    remote.write(name, data)
