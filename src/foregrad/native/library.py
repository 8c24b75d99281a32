"""Loads a shared library from its bytes.

What runs is then the very bytes that were checked, and nothing that happens to the cache later can touch them.
"""

import ctypes
import itertools
import tempfile

MFD_CLOEXEC = 1
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Python lacks `os.memfd_create`
_serial = itertools.count(1)


class Library(ctypes.CDLL):
    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(path)
        self.data = data


def load(name: str, data: bytes) -> Library:
    """`name` is for profilers to show. Raises `OSError` if the library cannot be loaded."""
    try:
        with tempfile.NamedTemporaryFile(prefix=f"foregrad-{name}-", suffix=".so") as file:
            file.write(data)
            file.flush()
            return Library(file.name, data)
    except OSError:  # The temporary folder may be full, read-only or mounted noexec.
        if not _memfd_create or (descriptor := _memfd_create(f"foregrad-{name}".encode(), MFD_CLOEXEC)) < 0:
            raise
        with open(descriptor, "wb") as memory:
            memory.write(data)
            memory.flush()
            # The dynamic linker knows a library by its path, and descriptors are reused, so spell each path anew.
            detour = f"{next(_serial):b}".replace("0", "/").replace("1", "./")
            return Library(f"/proc/self/fd/{detour}{memory.fileno()}", data)
